"""gpt-oss from MXFP4 files, against transformers' own dequantizing."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from grpojax import Refusal
from grpojax.cli.main import main
from grpojax.config.loading import load
from grpojax.models import mxfp4
from grpojax.planning.plan import make_plan
from tests import naive, tiny
from tests.families import model_of
from tests.parts import make_algorithm, make_groups, pairs_of, score, state_of, train_on

pytestmark = pytest.mark.slow
DOWN = "model.layers.1.mlp.experts.down_proj"


@pytest.fixture
def folder(models, tmp_path):
    """The experts are random codes and scales, named and shaped as in the released files."""
    folder = shutil.copytree(model_of(models, "gpt_oss"), tmp_path / "model")
    tensors, draws = load_file(folder / "model.safetensors"), np.random.default_rng(0)
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = experts, outputs, inputs // 32
        tensors[f"{name}_blocks"] = draws.integers(0, 256, (*blocks, 16), np.uint8)
        tensors[f"{name}_scales"] = draws.integers(120, 124, blocks, np.uint8)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    tiny.edit_config(
        folder, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": kept}
    )
    return folder


def dequantized(folder):
    from transformers import AutoModelForCausalLM, Mxfp4Config

    keys = {"quantization_config": Mxfp4Config(dequantize=True), "attn_implementation": "eager"}
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32", **keys).float()
    model.get_input_embeddings().padding_idx = None
    return model


def test_every_code_under_every_scale_is_what_transformers_makes_of_it():
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = np.tile(np.arange(256, dtype=np.uint8).reshape(16, 16), (2, 125, 1, 1))
    scales = np.arange(2, 252, dtype=np.uint8).reshape(2, 125, 1).repeat(16, axis=2)
    wanted = convert_moe_packed_tensors(*map(torch.tensor, (blocks, scales)), dtype=torch.float32)
    np.testing.assert_array_equal(mxfp4.unpacked(blocks, scales).astype(np.float32), wanted.mT)


def test_log_probabilities_and_two_updates_match_on_a_mesh(folder):
    keys = {"train__learning_rate": 3e-3, "train__epsilon": 1e-3, "train__weight_decay": 0.1}
    algorithm = make_algorithm(folder, mesh=(2, 2), tokens=320, **keys)
    reference = naive.Trainer(dequantized(folder), algorithm.config)
    pairs = pairs_of(make_groups())
    np.testing.assert_allclose(
        score(algorithm.learner, pairs), naive.logprobs(reference.model, pairs), atol=2e-4, rtol=0
    )
    for groups in (make_groups(seed) for seed in (0, 1)):
        loss = train_on(algorithm, groups, 3e-3)["loss"]
        assert loss == pytest.approx(reference.step(groups), abs=1e-4)
    wanted = reference.state("params")
    tiny.assert_close(naive.shaped_as(state_of(algorithm, "params"), wanted), wanted, 1e-4)


@pytest.mark.extra
def test_the_export_is_unpacked(folder, tmp_path):
    tiny.Job(folder, tmp_path).train(train__steps=1, model__lora={"rank": 2})
    words = [str(tmp_path / "run"), str(tmp_path / "out"), "--step", "0", "--dtype", "float32"]
    assert main(["export", *words]) == 0
    models = naive.load(tmp_path / "out"), dequantized(folder)
    found, wanted = ({n: x.numpy() for n, x in m.state_dict().items()} for m in models)
    tiny.assert_close(found, wanted, 0)


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("_scales", None, f"lack the tensor {DOWN}_scales"),
        ("_blocks", None, f"lack the tensor {DOWN}"),
        ("_scales", lambda x: x[:, :, :1].copy(), f"{DOWN}_scales has the shape"),
        ("_blocks", lambda x: x.astype(np.float32), "must hold bytes"),
    ],
)
def test_damaged_files_are_refused_by_the_tensors_name(name, change, named, folder, tmp_path):
    tensors = load_file(folder / "model.safetensors")
    stored = tensors.pop(DOWN + name)
    save_file(
        tensors | ({DOWN + name: change(stored)} if change else {}), folder / "model.safetensors"
    )
    with pytest.raises(Refusal, match=named):
        make_plan(load(tiny.Job(folder, tmp_path).file))
