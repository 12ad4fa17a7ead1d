"""Rows that several devices share, against one device. `mesh` counts those devices as `fsdp`."""

from dataclasses import replace

import numpy as np
import pytest

from grpojax.learner.sample import TrainingSample
from grpojax.models.ops.tiles import Kernel
from tests import naive
from tests.families import model_of
from tests.learner.test_update import assert_matches_naive
from tests.parts import make_algorithm, make_groups, make_learner, state_of, train_on
from tests.tiny import assert_close

RATE = 3e-3


def assert_matches_one_device(folder, layout, **keys):
    keys = {"tokens": 256, "train__epsilon": 1e-4, "train__passes": 2} | keys
    alone, shared = (make_algorithm(folder, **own, **keys) for own in ({}, layout))
    wanted, found = (train_on(one, make_groups(), RATE) for one in (alone, shared))
    for name in ("loss", "entropy", "grad_norm"):
        assert found[name] == pytest.approx(wanted[name], rel=1e-3, abs=1e-5)
    assert_close(state_of(shared, "mu"), state_of(alone, "mu"), 5e-4)
    assert_close(state_of(shared, "params"), state_of(alone, "params"), 1e-4)


def cases():
    usual = {("qwen3", 4, "gspo"), ("qwen3_5_moe_text", 2, "ppo")}
    for family in ("qwen3", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text"):
        for case in ((family, n, name) for n in (2, 4) for name in ("grpo", "gspo", "ppo")):
            yield pytest.param(*case, marks=[] if case in usual else pytest.mark.extra)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "context", "name"), list(cases()))
def test_an_update_matches_one_device(models, family, context, name):
    folder = models(family) if family == "qwen3" else model_of(models, family)
    layout = {"mesh": (4, 1), "context": context}
    assert_matches_one_device(folder, layout, algorithm__name=name)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        {"mesh": (4, 2), "kernel": Kernel(True, (0, 9), sizes=(16,)), "rematerialize": "offload"},
        pytest.param(
            {"mesh": (2, 1, 2), "kernel": Kernel(False, (0, 9), False, (16,))}
            | {"rematerialize": "fully"},
            marks=pytest.mark.extra,
        ),
    ],
    ids=["packed tiles, tensor and offloading", "padded tiles, replicas and recomputing"],
)
def test_tiles_and_windows_span_the_devices_whatever_is_kept(models, layout):
    folder = models("qwen2", use_sliding_window=True, sliding_window=9, max_window_layers=1)
    layout = layout | {"context": 2, "tokens": 128}
    assert_matches_naive(folder, naive.load(folder), [make_groups()], layout)


@pytest.mark.extra
@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe", "gemma4_text", "gpt_oss", "olmo3"])
def test_other_kinds_of_layer_match_one_device(models, family):
    layout = {"mesh": (4, 1), "context": 2, "rematerialize": "offload"}
    assert_matches_one_device(model_of(models, family), layout)


@pytest.mark.extra
def test_every_loop_of_ouro_is_scored(models):
    layout, keys = {"mesh": (4, 1), "context": 2}, {"model__loops": 2, "algorithm__name": "rltt"}
    keys |= {"algorithm__loop_weights": "exit_pdf", "train__passes": 1}
    assert_matches_one_device(models("ouro"), layout, **keys)


@pytest.mark.extra
def test_replayed_experts_stay_with_their_tokens(models):
    folder, draws = model_of(models, "qwen3_moe"), np.random.default_rng(0)
    routes = np.array([[draws.permutation(8)[:3] for _ in range(2)] for _ in range(59)], np.uint8)
    sample = TrainingSample.of(0, *draws.integers(0, 64, (2, 30), np.int32))
    wanted, found = (
        make_learner(folder, routes=(2, 3), tokens=64, mesh=(n, 1), context=n).forward(
            [replace(sample, routes=routes)]
        )
        for n in (1, 4)
    )
    np.testing.assert_allclose(found[0].logprobs, wanted[0].logprobs, atol=1e-4)
