"""Users' own advantages and losses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import grpojax
from grpojax import Refusal, RunFailure
from grpojax.cli.main import main
from grpojax.learner.own_loss import OwnLoss
from grpojax.learner.packing import Shapes, pack
from grpojax.learner.sample import TrainingSample
from tests import tiny
from tests.numpy_learner import stand_ins  # noqa: F401

pytestmark = pytest.mark.slow
OWN = """
import jax.numpy as jnp

def gspo(logprobs, old_logprobs, advantages, mask, low, high):
    ratio = jnp.exp(((logprobs - old_logprobs) * mask).sum(-1, keepdims=True) / mask.sum())
    loss = -jnp.minimum(ratio * advantages, jnp.clip(ratio, 1 - low, 1 + high) * advantages)
    return loss, {"length": mask.sum()}

def regularized(logprobs, advantages, entropy, reference_logprobs):
    kl = (logprobs - reference_logprobs) ** 2 / 2
    return -advantages * logprobs + 0.5 * kl - 0.1 * entropy, {"kl": kl}

def centred(logprobs, advantages):
    return -(advantages - advantages.mean()) * logprobs

def running(logprobs, old_logprobs, advantages):
    return -advantages * jnp.exp(jnp.cumsum(logprobs - old_logprobs, -1))

def needy(logprobs, old_logprobs, advantages, values):
    return logprobs
"""


@pytest.fixture
def own(job):
    (job.folder / "own.py").write_text(OWN)
    return f"{job.folder}/own.py"


def weights(job, name):
    return {key: x for key, x in job.arrays(name).items() if key.startswith("adam/mu")}


def test_gspo_as_a_users_loss_equals_the_built_in_one_at_two_sizes(job, own):
    train = {"steps": 2, "passes": 2, "learning_rate": 3e-5}
    keys = {"rollout__max_new_tokens": 24, "algorithm": {"name": "gspo"}}
    bounds = {"algorithm__clip_low": 0.002, "algorithm__clip_high": 0.003}
    wanted = job.train("built_in", train=train, **keys, **bounds).metrics
    assert 0 < wanted[0]["clip_ratio/region_mean"] < 0.5
    loss = {"function": f"{own}:gspo", "args": {"low": 0.002, "high": 0.003}}
    for tokens in (64, 256):
        name, sized = f"own{tokens}", train | {"microbatch_tokens": tokens}
        found = job.train(name, train=sized, **keys, algorithm__loss=loss).metrics
        tiny.assert_close(weights(job, name), weights(job, "built_in"), 1e-3)
        assert [m["loss"] for m in found] == pytest.approx([m["loss"] for m in wanted], abs=1e-5)
        lengths = np.array([len(sample["completion_ids"]) for sample in job.samples(1, name)])
        assert found[0]["loss/length"] == pytest.approx((lengths**2).sum() / lengths.sum())


def test_a_loss_with_entropy_and_the_reference_equals_the_built_in_terms(job, own):
    found = job.train(algorithm__loss=f"{own}:regularized", checkpoint__metric="loss/kl").metrics
    terms = {"kl_coef": 0.5, "kl_estimator": "k2", "entropy_coef": 0.1}
    wanted = job.train("other", algorithm=terms).metrics
    tiny.assert_close(weights(job, "run"), weights(job, "other"), 1e-3)
    assert found[-1]["loss/kl"] == pytest.approx(wanted[-1]["kl"], rel=1e-2)
    assert wanted[-1]["kl"] > 0


@pytest.mark.parametrize(
    ("name", "message"),
    [("centred", "depends on other"), ("running", "depends on other"), ("needy", "'values'")],
)
def test_a_loss_that_cannot_work_is_refused_before_training(job, own, name, message, capsys):
    with pytest.raises(Refusal, match=message):
        job.train(algorithm__loss=f"{own}:{name}")
    assert main(["check", str(job.file), f"algorithm.loss={own}:{name}"]) == 2
    assert message in capsys.readouterr().err


def test_a_row_of_many_short_sequences_shows_each_whole_and_holds_no_more_than_allowed():
    def place(logprobs, mask, **_):
        return jnp.cumsum(mask, axis=1) + 100 * mask.sum()

    loss = OwnLoss(place, frozenset({"mask"}), length=3, sequences=5)
    prefix = np.array([1])
    samples = [TrainingSample.of(0, prefix, np.arange(n % 3 + 1)) for n in range(12)]
    seen = []
    for [row], batch in pack(samples, Shapes(1, (64,), sequences=loss.sequences_a_row)):
        inputs = {"logprobs": np.zeros((1, 64)), "mask": batch.used}
        found = jax.jit(loss)(inputs, batch.sequence, batch.used)[0][batch.used]
        assert found.tolist() == [100 * len(s.ids) + n + 1 for s in row for n in range(len(s.ids))]
        seen += row
    assert len(seen) == 12


def test_an_advantage_sees_lengths_rewards_and_rows_and_can_go_by_token(job):
    seen = {}

    def by_token(rewards, lengths, function_rewards, rows, completion_mask, slope):
        seen.update(lengths=lengths, scores=function_rewards, rows=rows, mask=completion_mask)
        return (rewards[:, None] + 1) * (1 + slope * np.arange(completion_mask.shape[1]))

    def by_completion(rewards):
        return rewards + 1

    steps = {"train__steps": 1}
    advantage = {"function": by_token, "args": {"slope": 0}}
    [flat] = job.train(algorithm__advantage=advantage, **steps).metrics
    samples = job.samples(1)
    assert seen["lengths"].tolist() == [len(s["completion_ids"]) for s in samples]
    assert seen["mask"].sum(axis=1).tolist() == seen["lengths"].tolist()
    assert seen["scores"]["digits"].tolist() == [s["reward"] for s in samples]
    assert all(row["prompt"] in s["prompt"] for row, s in zip(seen["rows"], samples, strict=True))
    job.train("other", algorithm__advantage=by_completion, **steps)
    assert job.difference() is None

    advantage["args"] = {"slope": 1}
    [sloped] = job.train("sloped", algorithm__advantage=advantage, **steps).metrics
    lengths, rewards = seen["lengths"], seen["scores"]["digits"]
    wanted = -((rewards + 1) * lengths * (lengths + 1) / 2).sum() / lengths.sum()
    assert sloped["loss"] == pytest.approx(wanted) != flat["loss"]


def test_an_advantage_of_the_wrong_shape_stops_the_run(job):
    with pytest.raises(RunFailure, match="one number for each reward"):
        job.train(algorithm__advantage=lambda rewards: rewards[1:])


def test_a_callback_has_a_step_saved(job, stand_ins):  # noqa: F811
    def at_the_second(step, control):
        control.should_save = step == 2

    overrides = {"train.steps": 4, "checkpoint.keep_latest": 4}
    grpojax.train(job.file, callbacks=[at_the_second], overrides=overrides)
    assert job.run().saved_steps() == [2, 4]
