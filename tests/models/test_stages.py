"""What only the families with several stages have: DeepSeek's, GLM's and Gemma 4's."""

import json
import shutil
from contextlib import closing

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from benchmarks.models import MODELS
from grpojax import Refusal
from grpojax.engines.publisher import Publisher
from grpojax.models import export
from grpojax.models.families import read_spec
from grpojax.models.folder import Weights, weight_files
from grpojax.models.loading import load
from grpojax.models.ops.tiles import Kernel
from grpojax.models.sharding import MeshShape
from grpojax.training.build.engines import _vllm_config
from tests import naive, tiny
from tests.engines.test_jax_engine import assert_samples_from, make_engine
from tests.families import SETTINGS, model_of
from tests.parts import make_groups, make_learner, open_model, pairs_of, score

GEMMA, FLASH = MODELS["google/gemma-4-E4B-it"], MODELS["zai-org/GLM-4.7-Flash"]
BIAS = "model.layers.2.mlp.gate.e_score_correction_bias"
PAIRS = [((4, 5, 6), (7, 8, 9))]


def with_tensors(folder, copy, change):
    shutil.copytree(folder, copy)
    tensors = load_file(copy / "model.safetensors")
    save_file(tensors | change(tensors), copy / "model.safetensors", {"format": "pt"})
    return copy


def with_large_biases(tensors):
    """Around 100, bfloat16 would make all of them equal."""
    return {name: x + 100 for name, x in tensors.items() if name.endswith("correction_bias")}


def exported(folder, out, dtype="float32", **keys):
    _, architecture, weights = open_model(folder, **keys)
    out.mkdir()
    params = load(architecture, weights, MeshShape().build())
    export.write_model(params, architecture, folder, out, dtype)
    return Weights(weight_files(out))


def test_the_released_sizes_have_few_stacks_and_cache_only_the_keys_that_are_made():
    gemma, flash = read_spec(GEMMA), read_spec(FLASH)
    assert [(len(stage), len(stage[0].layers)) for stage in gemma.stages] == [(6, 4), (6, 3)]
    assert gemma.cached_layers() == {(2, 256): 20, (2, 512): 4}
    assert [stack.layers for stack in flash.stacks] == [range(1), range(1, 47)]


def test_vllm_is_told_of_the_router_and_the_dense_layers_that_a_config_leaves_unsaid():
    told = _vllm_config(FLASH, read_spec(FLASH))
    assert (told["scoring_func"], told["topk_method"]) == ("sigmoid", "noaux_tc")
    assert told["first_k_dense_replace"] == 1


def test_gemmas_older_settings_mean_what_transformers_makes_of_them():
    from transformers import AutoConfig

    older = GEMMA | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    newer = json.loads(AutoConfig.for_model(**older).to_json_string())
    assert "per_layer_config" in newer and read_spec(newer) == read_spec(older)
    assert read_spec(older).cached_layers()[1, 512] == 4


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (GEMMA | {"enable_moe_block": True}, "enable_moe_block"),
        (GEMMA | {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        (GEMMA | {"num_kv_shared_layers": 38}, "num_kv_shared_layers"),
        (GEMMA | {"num_kv_shared_layers": 42}, "num_kv_shared_layers"),
        (GEMMA | {"vocab_size_per_layer_input": 9}, "vocab_size_per_layer_input"),
        (GEMMA | {"per_layer_config": {"05": {"sliding_window": 3}}}, "sliding_window in per_"),
        (GEMMA | {"per_layer_config": {"05": {"head_dim": 64}}}, "must be alike"),
        (FLASH | {"n_group": 3}, "n_group"),
        (FLASH | {"n_group": 32, "topk_group": 1}, "topk_group"),
        (FLASH | {"mlp_layer_types": ["sparse", "dense"]}, "mlp_layer_types"),
        (FLASH | {"scoring_func": "softmax"}, "scoring_func"),
        (FLASH | {"moe_layer_freq": 2}, "moe_layer_freq"),
        (FLASH | {"v_head_dim": 512}, "v_head_dim"),
        (FLASH | {"final_logit_softcapping": 30}, "final_logit_softcapping"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(config, named):
    with pytest.raises(Refusal, match=named):
        read_spec(config)


def test_the_routers_bias_is_never_rounded_and_a_layer_for_prediction_is_carried(models, tmp_path):
    further = {"model.layers.3.eh_proj.weight": np.arange(6, dtype=np.float32)}
    source = model_of(models, "deepseek_v3")
    folder = with_tensors(source, tmp_path / "model", lambda x: with_large_biases(x) | further)
    wanted = Weights(weight_files(folder)).read(BIAS)
    after = exported(folder, tmp_path / "out", "bfloat16", model__dtype="bfloat16")
    np.testing.assert_array_equal(after.read(BIAS), wanted)
    assert all(np.array_equal(after.read(name), x) for name, x in further.items())

    _, architecture, weights = open_model(folder, model__dtype="bfloat16")
    with closing(Publisher(architecture)) as publisher:
        publisher.write("full", load(architecture, weights, MeshShape().build()), 0)
        assert set(publisher.latest["full"].expected[BIAS]) <= set(wanted.tolist())


@pytest.mark.extra
@pytest.mark.parametrize("layout", ["inline", "separate"])
def test_in_bfloat16_the_jax_engine_chooses_the_learners_experts(layout, models, tmp_path):
    folder = with_tensors(model_of(models, "deepseek_v3"), tmp_path / "model", with_large_biases)
    keys = {"model__dtype": "bfloat16", "rollout__layout": layout, "train__steps": 2}
    metrics = tiny.Job(folder, tmp_path).train(**keys).metrics
    assert max(record["experts/replay_mismatch"] for record in metrics) < 0.1


@pytest.mark.extra
@pytest.mark.parametrize(("mesh", "unstacked"), [((1, 1), True), ((2, 2), False)])
def test_shared_keys_that_begin_within_a_period_are_cached_and_read(models, mesh, unstacked):
    kinds = ["sliding_attention", "sliding_attention", "full_attention"] * 2
    changes = {"layer_types": kinds, "attention_k_eq_v": False, "tie_word_embeddings": True}
    folder = model_of(models, "gemma4_text", **changes, global_head_dim=32)
    assert_samples_from(naive.load(folder), make_engine(folder, mesh), unstacked)


@pytest.mark.extra
@pytest.mark.parametrize(
    ("family", "changes"), [("deepseek_v3", {}), ("gemma4_text", {"global_head_dim": 512})]
)
def test_narrow_values_and_wide_heads_are_right_beside_the_kernel(family, changes, models):
    folder, pairs = model_of(models, family, **changes), pairs_of(make_groups())
    learner = make_learner(folder, tokens=128, kernel=Kernel(True, (0, 9), sizes=(16,)))
    wanted = naive.logprobs(naive.load(folder), pairs)
    np.testing.assert_allclose(score(learner, pairs), wanted, atol=2e-4, rtol=0)


def save_with_a_tower(folder, family):
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    torch.manual_seed(0)
    tower = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16}
    tower |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
    text = tiny.SHAPE | SETTINGS[f"{family}_text"] | {"tie_word_embeddings": True}
    config = AutoConfig.for_model(family, text_config=text, vision_config=tower)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tiny.save_tokenizer(folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", pytest.param("gemma4", marks=pytest.mark.extra)])
def test_a_gemma_with_a_tower_is_read_as_text_and_its_adapter_goes_in_and_out(family, tmp_path):
    from peft import LoraConfig, PeftModel, get_peft_model
    from transformers import AutoModelForImageTextToText

    idle = {"model.language_model.layers.5.self_attn.k_proj.weight": np.ones(3, np.float32)}
    folder = with_tensors(
        save_with_a_tower(tmp_path / "saved", family),
        tmp_path / "model",
        lambda _: idle if family == "gemma4" else {},
    )
    before, after = Weights(weight_files(folder)), exported(folder, tmp_path / "out")
    assert before.shapes == after.shapes and any("vision_tower" in name for name in after.shapes)
    assert all(np.array_equal(before.read(name), after.read(name)) for name in after.shapes)

    shape = LoraConfig(r=2, target_modules=r".*language_model.*up_proj", init_lora_weights=False)
    model = get_peft_model(AutoModelForImageTextToText.from_pretrained(folder), shape)
    model.save_pretrained(tmp_path / "peft")
    wanted, keys = naive.logprobs(model, PAIRS), {"model__lora": {"init": tmp_path / "peft"}}
    learner = make_learner(folder, tokens=64, **keys)
    np.testing.assert_allclose(score(learner, PAIRS), wanted, atol=2e-4)

    (out := tmp_path / "adapter").mkdir()
    params = learner.arrays["params"]
    export.write_adapter(params, learner.architecture, str(folder), out, "float32", folder)
    assert open_model(folder, model__lora={"init": out})[1].lora == learner.architecture.lora
    base = AutoModelForImageTextToText.from_pretrained(folder)
    assert not np.allclose(naive.logprobs(base, PAIRS), wanted, atol=1e-3)
    found = naive.logprobs(PeftModel.from_pretrained(base, out), PAIRS)
    np.testing.assert_allclose(found, wanted, atol=1e-5)


@pytest.mark.extra
@pytest.mark.filterwarnings("error:Found missing adapter keys")
@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("deepseek_v3", ["experts"]),
        ("glm4_moe", []),
        ("glm4_moe_lite", ["kv_b_proj"]),
        ("gemma4_text", []),
    ],
)
def test_peft_makes_of_an_exported_adapter_what_merging_does(family, more, models, tmp_path):
    from peft import PeftModel

    folder = model_of(models, family)
    lora = {"rank": 2, "targets": ["all-linear", *more]}
    _, architecture, weights = open_model(folder, model__lora=lora)
    params = load(architecture, weights, MeshShape().build())
    params |= {name: x + 0.02 for name, x in params.items() if "lora_B" in name}
    for name in ("adapter", "merged"):
        (tmp_path / name).mkdir()
    export.write_adapter(params, architecture, "base", tmp_path / "adapter", "float32", folder)
    export.write_model(params, architecture, folder, tmp_path / "merged", "float32")
    wanted = naive.logprobs(naive.load(tmp_path / "merged"), PAIRS)
    base = naive.load(folder)
    assert not np.allclose(naive.logprobs(base, PAIRS), wanted, atol=1e-3)
    found = naive.logprobs(PeftModel.from_pretrained(base, tmp_path / "adapter"), PAIRS)
    np.testing.assert_allclose(found, wanted, atol=1e-4)
    again = open_model(folder, model__lora={"init": tmp_path / "adapter"})[1]
    assert again.tensors.keys() == params.keys()
