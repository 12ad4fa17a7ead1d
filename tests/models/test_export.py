"""Exports, adapters and 4-bit weights, against transformers, PEFT and bitsandbytes."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from grpojax.cli.main import main
from grpojax.models import export, unloading
from grpojax.models.ops import nf4
from tests import naive
from tests.parts import make_learner, score
from tests.tiny import Job

pytestmark = pytest.mark.slow
LORA = {"model__lora": {"rank": 4, "alpha": 12}, "train__learning_rate": 1e-2}


def trained(job, *options, **keys):
    """Export step 2, and give what the policy of that step sampled, with its log-probabilities."""
    job.train(checkpoint__every_steps=1, **keys)
    assert (
        main(["export", str(job.folder / "run"), str(job.folder / "out"), "--step", "2", *options])
        == 0
    )
    samples = job.samples(3)
    pairs = [(sample["prompt_ids"], sample["completion_ids"]) for sample in samples]
    return job.folder / "out", pairs, np.concatenate([sample["logprobs"] for sample in samples])


@pytest.mark.parametrize(
    ("family", "settings", "keys"),
    [
        ("llama", {}, {}),
        ("mistral", {"sliding_window": 9}, {}),
        ("qwen2", {}, LORA),
        ("qwen3", {"tie_word_embeddings": True}, {}),
        ("llama", {}, LORA | {"model__quantize": "nf4", "algorithm__name": "ppo"}),
    ],
)
def test_transformers_loads_an_export_and_it_is_the_policy(
    models, tmp_path, monkeypatch, family, settings, keys
):
    from transformers import AutoTokenizer

    monkeypatch.setattr(export, "_SHARD_BYTES", 200_000 if family == "mistral" else 2**30)
    out, pairs, wanted = trained(Job(models(family, **settings), tmp_path), **keys)
    assert (out / "model.safetensors.index.json").exists() == (family == "mistral")
    np.testing.assert_allclose(naive.logprobs(naive.load(out), pairs), wanted, atol=1e-4, rtol=0)
    assert (
        np.abs(naive.logprobs(naive.load(models(family, **settings)), pairs) - wanted).max() > 1e-2
    )
    assert AutoTokenizer.from_pretrained(out).chat_template


def test_an_ouro_export_keeps_the_gate_the_extra_files_and_the_trained_loops(models, tmp_path):
    out, pairs, wanted = trained(Job(models("ouro"), tmp_path), model__loops=3, **LORA)
    assert json.loads((out / "config.json").read_text())["total_ut_steps"] == 3
    assert (out / "configuration_ouro.py").exists()
    gates = (
        load_file(folder / "model.safetensors")["model.early_exit_gate.weight"]
        for folder in (out, models("ouro"))
    )
    np.testing.assert_array_equal(*gates)
    np.testing.assert_allclose(naive.logprobs(naive.Ouro(out, 3), pairs), wanted, atol=1e-4, rtol=0)


def test_peft_loads_an_exported_adapter_and_checkpoints_hold_nothing_else(job, models):
    from peft import PeftModel

    out, pairs, wanted = trained(job, "--adapter", **LORA)
    model = PeftModel.from_pretrained(naive.load(models()), out)
    np.testing.assert_allclose(naive.logprobs(model, pairs), wanted, atol=1e-4, rtol=0)
    assert all("lora_" in name for name in job.arrays() if name != "adam/count")
    assert (
        job.run().read("fingerprints/after.json").keys()
        == load_file(out / "adapter_model.safetensors").keys()
    )


def test_a_run_starts_from_a_peft_adapter_which_is_its_reference(job, models, tmp_path):
    from peft import LoraConfig, get_peft_model

    shape = LoraConfig(
        r=2,
        lora_alpha=3,
        target_modules=["k_proj", "down_proj"],
        use_rslora=True,
        init_lora_weights=False,
    )
    model = get_peft_model(naive.load(models()), shape)
    model.save_pretrained(tmp_path / "adapter")
    metrics = job.train(model__lora={"init": tmp_path / "adapter"}, algorithm__kl_coef=0.1).metrics
    for sample in job.samples(1):
        wanted = naive.logprobs(model, [(sample["prompt_ids"], sample["completion_ids"])])
        np.testing.assert_allclose(sample["logprobs"], wanted, atol=1e-4, rtol=0)
    assert metrics[0]["kl"] < 1e-9 < 1e-6 < metrics[2]["kl"]


def test_quantizing_and_dequantizing_equal_bitsandbytes():
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    weight = torch.randn(24, 96, generator=torch.Generator().manual_seed(0))
    packed, state = quantize_4bit(weight, blocksize=64, quant_type="nf4")
    codes, absmax = nf4.quantize(weight.numpy())
    np.testing.assert_array_equal(codes.ravel(), packed.ravel())
    # With AVX-512, bitsandbytes misreads blocks that span two rows, so it gets a row for each.
    state.shape = torch.Size([36, 64])
    wanted = dequantize_4bit(packed, state).reshape(24, 96)
    np.testing.assert_array_equal(nf4.dequantize(codes, absmax), wanted)


@pytest.mark.parametrize("double", [False, True])
def test_a_bitsandbytes_checkpoint_loads_as_it_is_in_at_most_4_6_bits(models, tmp_path, double):
    from bitsandbytes.functional import dequantize_4bit
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    settings = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=double
    )
    model = AutoModelForCausalLM.from_pretrained(
        models(), quantization_config=settings, device_map="cpu"
    )
    model.save_pretrained(tmp_path)
    wanted = {
        n: dequantize_4bit(p.data, p.quant_state)
        for n, p in model.named_parameters()
        if hasattr(p, "quant_state")
    }
    learner = make_learner(tmp_path, mesh=(2, 2), model__lora={})
    found = dict(unloading.named(learner.architecture, learner.frozen, "float32"))
    assert len(wanted) == 14
    for name, weight in wanted.items():
        np.testing.assert_array_equal(found[name], weight)
    packed = sum(array.nbytes for name, array in learner.frozen.items() if "_proj" in name)
    assert 8 * packed / sum(weight.numel() for weight in wanted.values()) <= 4.6

    plain, pairs = naive.load(models()), [((4, 5, 6), (7, 8, 9))]
    plain.load_state_dict(wanted, strict=False)
    np.testing.assert_allclose(score(learner, pairs), naive.logprobs(plain, pairs), atol=1e-4)


def test_export_overwrites_nothing(job, capsys):
    job.train()
    assert main(["export", str(job.folder / "run"), str(job.folder)]) == 2
    assert "is in use" in capsys.readouterr().err
