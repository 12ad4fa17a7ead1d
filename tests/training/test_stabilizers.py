"""Importance weights, DPPO, SAPO, GDPO and a target for the entropy, in whole updates and runs."""

from dataclasses import replace

import numpy as np
import pytest

from grpojax import Refusal
from grpojax.config.loading import load
from grpojax.planning.plan import make_plan
from grpojax.types import Score
from tests import naive, tiny
from tests.learner.test_update import assert_matches_naive
from tests.numpy_learner import stand_ins  # noqa: F401
from tests.parts import make_groups

OWN = """
import jax.numpy as jnp

def corrected(logprobs, engine_logprobs, advantages, step):
    metrics = {"step": jnp.full_like(logprobs, step), "engine": engine_logprobs}
    return -advantages * jnp.exp(logprobs - engine_logprobs), metrics

def big(completions, **kwargs):
    return [None if len(x) % 4 == 3 else 100 * x.count("a") + len(x) for x in completions]
"""


def in_branches(episode):
    """The second branch is shown what the first one sampled."""
    [whole] = episode.branches
    if len(whole.ids) < 6:
        return episode
    first = replace(
        whole, ids=whole.ids[:3], logprobs=whole.logprobs[:3], sampled=whole.sampled[:3]
    )
    second = replace(whole, sampled=np.arange(len(whole.ids)) >= 3)
    return replace(episode, branches=(first, second))


@pytest.mark.parametrize(
    "keys",
    [
        {"name": "dppo", "clip_low": 0.01, "clip_high": 0.005},
        {"name": "sapo", "importance_level": "sequence", "importance_mask": [0.05, 3]},
        pytest.param(
            {"importance_level": "geometric", "importance_cap": 0.9}, marks=pytest.mark.extra
        ),
    ],
    ids=["dppo", "sapo by sequence", "geometric"],
)
def test_two_steps_on_episodes_of_several_branches_match_pytorch(models, keys):
    batches = [
        [replace(g, episodes=tuple(map(in_branches, g.episodes))) for g in make_groups(seed)]
        for seed in (0, 1)
    ]
    keys = {f"algorithm__{name}": value for name, value in keys.items()}
    assert_matches_naive(models(), naive.load(models()), batches, train__minibatches=2, **keys)


@pytest.mark.usefixtures("stand_ins")
def test_gdpo_goes_by_each_functions_rewards_and_weight(job):
    (job.folder / "own.py").write_text(OWN)
    job.edit(rewards=["rewards.py:digits", {"function": "own.py:big", "weight": -0.5}])
    job.train(algorithm__name="gdpo", train__steps=1)
    lines, groups = job.samples(1), make_groups(prompt_lengths=(1, 1))
    assert any(line["rewards"]["big"] is None for line in lines)
    scores = (Score(0, line["rewards"], {}, {"digits": 1, "big": -0.5}) for line in lines)
    groups = [
        replace(g, episodes=[replace(e, score=next(scores)) for e in g.episodes]) for g in groups
    ]
    wanted = naive.decoupled_advantages(groups)
    assert [line["advantage"] for line in lines] == pytest.approx(wanted, abs=1e-4)


@pytest.mark.usefixtures("stand_ins")
def test_the_entropys_weight_is_resumed_and_a_fork_may_start_it_anew(job):
    job.edit(algorithm={"entropy_target": 1, "entropy_coef": 0.1, "entropy_coef_delta": 0.2})
    job.train(run__stop_after=2)
    job.train()
    logged = [line["entropy_coef"] for line in job.run().records("metrics.jsonl")]
    assert logged == pytest.approx([0, 0.3, 0.5])
    keys = {"run__resume_from": job.folder / "run", "algorithm__entropy_coef": 0, "train__steps": 5}
    forked = [line["entropy_coef"] for line in job.train("fork", **keys).metrics]
    assert forked[-2:] == pytest.approx([0, 0.2])


@pytest.mark.slow
def test_a_users_loss_gets_the_engines_logprobs_and_the_step_without_compiling_again(job):
    (job.folder / "own.py").write_text(OWN)
    metrics = job.train(algorithm__loss=f"{job.folder}/own.py:corrected").metrics
    assert [line["loss/step"] for line in metrics] == [1, 2, 3]
    assert metrics[2]["compiles"] == 0
    sampled = np.concatenate([line["logprobs"] for line in job.samples(3)])
    assert metrics[2]["loss/engine"] == pytest.approx(sampled.mean())


@pytest.mark.parametrize(
    ("keys", "cap", "through_entropy"),
    [
        ({}, 2, False),
        ({"name": "dppo"}, None, False),
        ({"importance_mask": [0.5, 5]}, None, False),
        ({"name": "dppo", "importance_level": "sequence", "entropy_target": 1}, 2, True),
    ],
)
def test_the_plan_adds_a_cap_and_the_entropys_gradient_where_needed(
    job, keys, cap, through_entropy
):
    job.edit(algorithm=keys, rollout={"max_staleness": 1})
    plan = make_plan(load(job.file))
    assert load(plan.config.model_dump()).algorithm.importance_cap == cap
    assert plan.memory_plan.forward(tiny.mesh_of(1, 1), None).entropy_gradient == through_entropy


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"importance_mask": [2, 0.5]}, "first number must be the smaller"),
        ({"importance_mask": 3}, "algorithm.importance_mask"),
        (
            {"importance_level": "sequence", "importance_cap": None},
            "needs algorithm.importance_cap",
        ),
        ({"name": "rloo", "scale": "each_reward"}, "needs algorithm.baseline: group_mean"),
        ({"name": "sapo", "dual_clip": 3}, "only to the objectives clip"),
        ({"entropy_target": 1, "entropy_coef": 2}, "cannot start above"),
        ({"vllm_importance_sampling_mode": "token_mask"}, "is algorithm.importance_level here"),
    ],
)
def test_settings_that_cannot_work_are_refused(keys, message):
    with pytest.raises(Refusal, match=message):
        load({"model": {"name": "m"}, "data": {"train": "d"}, "algorithm": keys})
