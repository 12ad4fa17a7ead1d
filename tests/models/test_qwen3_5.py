"""What only Qwen3.5 has: a state in place of a cache, and a vision tower around it."""

from functools import partial

import numpy as np
import pytest

from grpojax.cli.main import main
from grpojax.engines.engine import Request, SamplingSettings
from grpojax.models import export
from grpojax.models.folder import Weights, weight_files
from grpojax.models.loading import load
from grpojax.models.sharding import MeshShape
from tests import naive, tiny
from tests.engines.test_jax_engine import assert_samples_from, make_engine
from tests.families import SETTINGS, model_of
from tests.parts import make_learner, open_model, score

pytestmark = pytest.mark.slow
USUAL = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]


def test_each_sequence_of_a_row_starts_afresh_wherever_chunks_end(models):
    folder, draws = model_of(models, "qwen3_5_text"), np.random.default_rng(0)
    learner, model = make_learner(folder, tokens=512), naive.load(folder)
    shapes = [
        (64, [2, 65, 3]),
        (2, [1, 70, 2]),
        (63, [66, 2]),
        (1, [130]),
        (3, [2, 2]),
        (130, [3, 64]),
    ]
    for _ in range(3):
        chosen = [
            (draws.integers(0, 64, shapes[n][0]), shapes[n][1]) for n in draws.permutation(6)[:3]
        ]
        pairs = [
            (prompt, draws.integers(0, 64, size)) for prompt, sizes in chosen for size in sizes
        ]
        np.testing.assert_allclose(score(learner, pairs), naive.logprobs(model, pairs), atol=3e-4)


@pytest.mark.parametrize(("mesh", "unstacked"), [((1, 1), True), ((2, 2), False)])
def test_the_engine_hands_a_prompts_state_to_each_completion(mesh, unstacked, models):
    folder = model_of(models, "qwen3_5_moe_text")
    assert_samples_from(naive.load(folder), make_engine(folder, mesh), unstacked, 3e-4)


@pytest.mark.parametrize("ends_by", ["a token", "a string", "its limit"])
def test_a_later_turn_goes_on_from_the_state_at_the_end_of_the_last(ends_by, models):
    folder = model_of(models, "qwen3_5_text")
    engine, prompt = (
        make_engine(folder, stop_ids=range(8 * (ends_by == "a token"))),
        np.arange(9, 30),
    )
    # The engine sees a string only after it has decoded further.
    limits = {"a string": {"stop": (*"abcdefgh",)}, "its limit": {"max_tokens": 5}}.get(ends_by, {})
    ask = partial(Request, prompt, keeps_cache=True, **limits)
    with engine.open(SamplingSettings(120, 21, 1, 4)) as exchange:
        first = exchange([ask((0, 1, 2, 3), numbers=(0, 1, 2, 3))])
        so_far = {n: np.append(turn.ids, [20, 21, 22]) for n, turn in first.items()}
        second = exchange([ask((9,), earlier=(ids,), numbers=(n,)) for n, ids in so_far.items()])
    assert len(second) == 4
    for n, turn in second.items():
        wanted = naive.logprobs(naive.load(folder), [([*prompt, *so_far[n]], turn.ids)])
        np.testing.assert_allclose(turn.logprobs, wanted, atol=3e-4)


def save_with_a_tower(folder, family):
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    torch.manual_seed(0)
    tower = {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 2,
        "out_hidden_size": 64,
    }
    text = (
        tiny.SHAPE
        | SETTINGS[f"{family}_text"]
        | {"tie_word_embeddings": False, "initializer_range": 0.1}
    )
    config = AutoConfig.for_model(family, text_config=text, vision_config=tower)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tiny.save_tokenizer(folder)
    return folder


@pytest.mark.parametrize(
    "family", ["qwen3_5", pytest.param("qwen3_5_moe", marks=pytest.mark.extra)]
)
def test_a_checkpoint_with_a_tower_trains_as_text_and_its_export_keeps_the_tower(family, tmp_path):
    from transformers import AutoModelForImageTextToText

    folder, out = save_with_a_tower(tmp_path / "model", family), tmp_path / "out"
    job = tiny.Job(folder, tmp_path)
    job.train(train__steps=2, checkpoint__every_steps=1)
    assert (
        main(["export", str(tmp_path / "run"), str(out), "--step", "1", "--dtype", "float32"]) == 0
    )
    before, after = (Weights(weight_files(one)) for one in (folder, out))
    assert before.shapes == after.shapes
    same = {name for name in after.shapes if np.array_equal(before.read(name), after.read(name))}
    assert same == {name for name in after.shapes if name.startswith("model.visual.")} != set()
    model, samples = AutoModelForImageTextToText.from_pretrained(out), job.samples(2)
    wanted = naive.logprobs(model, [(one["prompt_ids"], one["completion_ids"]) for one in samples])
    np.testing.assert_allclose(np.concatenate([s["logprobs"] for s in samples]), wanted, atol=3e-4)


@pytest.mark.parametrize(("targets", "count"), [(None, 12), ("all-linear", 12), (USUAL, 7)])
def test_adapters_go_on_every_projection_unless_some_are_named(targets, count, models):
    lora = {"rank": 4} | ({"targets": targets} if targets else {})
    _, architecture, _ = open_model(model_of(models, "qwen3_5_text"), model__lora=lora)
    assert len(architecture.lora.targets) == count


def test_an_adapter_goes_in_and_out_for_either_class_and_float32_stays(tmp_path):
    import torch
    from peft import LoraConfig, PeftModel, get_peft_model
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    folder, pairs = save_with_a_tower(tmp_path / "model", "qwen3_5"), [((4, 5, 6), (7, 8, 9))]
    shape = LoraConfig(r=2, target_modules=["q_proj", "in_proj_z"], init_lora_weights=False)
    model = get_peft_model(AutoModelForImageTextToText.from_pretrained(folder), shape)
    model.save_pretrained(tmp_path / "peft")
    wanted = naive.logprobs(model, pairs)
    config, architecture, weights = open_model(folder, model__lora={"init": tmp_path / "peft"})
    params = load(architecture, weights, MeshShape().build())

    (out := tmp_path / "adapter").mkdir()
    export.write_adapter(params, architecture, config.model.name, out, "float32", folder)
    for kind in (AutoModelForImageTextToText, AutoModelForCausalLM):
        base = kind.from_pretrained(folder, dtype=torch.float32)
        assert not np.allclose(naive.logprobs(base, pairs), wanted, atol=1e-3)
        found = naive.logprobs(PeftModel.from_pretrained(base, out), pairs)
        np.testing.assert_allclose(found, wanted, atol=1e-5)
    again = load(
        architecture, open_model(folder, model__lora={"init": out})[2], MeshShape().build()
    )
    assert all(np.array_equal(again[name], params[name]) for name in params)

    (out := tmp_path / "merged").mkdir()
    export.write_model(params, architecture, folder, out, "bfloat16")
    before, after = (Weights(weight_files(one)) for one in (folder, out))
    kept = [name for name in after.shapes if "visual" not in name and after.is_float32(name)]
    assert {name.partition("linear_attn.")[2] for name in kept} == {"A_log", "norm.weight"}
    assert all(np.array_equal(before.read(name), after.read(name)) for name in kept)
