"""Rows that several devices share, against one device. `mesh` counts those devices as `fsdp`."""

import pytest

from tests.families import model_of
from tests.parts import make_algorithm, make_groups, state_of, train_on
from tests.tiny import assert_close

RATE = 3e-3


def assert_matches_one_device(folder, layout, groups=None, tokens=256, **keys):
    keys |= {"tokens": tokens, "train__epsilon": 1e-4, "train__passes": 2}
    alone, shared = (make_algorithm(folder, **own, **keys) for own in ({}, layout))
    wanted, found = (train_on(one, groups or make_groups(), RATE) for one in (alone, shared))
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
