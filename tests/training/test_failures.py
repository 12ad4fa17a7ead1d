"""Each failure gives a clear message, and the same command then ends as an unbroken run does."""

import errno
import itertools
import os
import signal
import time

import pytest

from grpojax import RunFailure
from grpojax.engines.jax.engine import JaxEngine
from grpojax.learner import learner
from grpojax.learner.totals import Totals
from grpojax.records.explain import explain
from grpojax.records.folder import RunFolder
from grpojax.records.storage import LocalStorage
from tests.numpy_learner import stand_ins  # noqa: F401

pytestmark = pytest.mark.slow


def reward_that(fault):
    def reward(completions, trainer_state):
        scores = [len(set(text)) for text in completions]
        return fault(scores) if fault and trainer_state.global_step == 2 else scores

    return [{"function": reward, "timeout_seconds": 2}]


def hang(scores):
    try:
        time.sleep(999)
    except BaseException:
        return scores  # Even a function that swallows the deadline gives no score.


def assert_recovers(job):
    assert job.run().read("status.json")["state"] == "failed"
    for name in ("run", "other"):
        job.train(name, rewards=reward_that(None))
    assert (job.difference(), job.broken_link()) == (None, None)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda scores: 1 / 0, r"ZeroDivisionError.*test_failures.py, line"),
        (lambda scores: [float("nan"), *scores[1:]], "returned nan"),
        (lambda scores: scores[1:], "must return 8 numbers"),
        (hang, "deadline of 2 s"),
    ],
    ids=["raises", "nan", "short", "hangs"],
)
def test_a_failing_reward_saves_and_stops(job, fault, message, request):
    if "ZeroDivision" not in message:  # One is tried on a real learner and engine.
        request.getfixturevalue("stand_ins")
    with pytest.raises(RunFailure, match=message):
        job.train(rewards=reward_that(fault))
    assert (job.run().saved_steps(), job.run().read("proof.json")["status"]) == ([2], "failed")
    assert_recovers(job)


def test_a_gradient_that_is_not_finite_never_reaches_the_weights(job):
    (job.folder / "own.py").write_text(
        "def loss(logprobs, old_logprobs, advantages):\n    return logprobs * (5 - advantages) "
        "** 0.5\n"
    )
    keys = {"algorithm": {"loss": f"{job.folder}/own.py:loss", "scale": "none"}}
    rewards = reward_that(lambda scores: [99, *scores[1:]])
    with pytest.raises(RunFailure, match="not finite") as failure:
        job.train(rewards=rewards, **keys)
    [culprit] = str(failure.value).splitlines()[1:]
    assert "rows.jsonl, line " in culprit and "completion 0, with a reward of 99" in culprit
    assert explain(job.run())[0] == ("gradient_spike", 3, str(failure.value))
    job.train("other", rewards=rewards, run__stop_after=2, **keys)
    assert job.difference() is None


@pytest.mark.parametrize("place", ["metrics.jsonl", "checkpoint"])
@pytest.mark.usefixtures("stand_ins")
def test_a_full_disk_leaves_the_saved_state(job, monkeypatch, place):
    append, seal = LocalStorage.append, RunFolder.seal

    def full_log(storage, name, content):
        append(storage, "full" if name == place and b'"step": 2' in content else name, content)

    def full_checkpoint(folder, step, known):
        if step == 2 and place == "checkpoint":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        seal(folder, step, known)

    (job.folder / "run").mkdir()
    (job.folder / "run/full").symlink_to("/dev/full")
    with monkeypatch.context() as patch, pytest.raises(RunFailure, match="No space left"):
        patch.setattr(LocalStorage, "append", full_log)
        patch.setattr(RunFolder, "seal", full_checkpoint)
        job.train(
            rewards=reward_that(None),
            checkpoint={"every_steps": 1, "keep_latest": 1},
            run__stop_after=2,
        )
    assert job.run().saved_steps() == [1]
    assert_recovers(job)


def test_an_engine_on_other_weights_stops_the_run(job, monkeypatch):
    def publish_once(self, params, version):
        self.params, self.version = (
            self.params or {name: x.copy() for name, x in params.items()},
            version,
        )

    monkeypatch.setattr(JaxEngine, "publish", publish_once)
    with pytest.raises(RunFailure, match="not sampling the learner's policy"):
        job.train()


def test_equal_rewards_are_no_useful_update_though_decay_moves_the_weights(job, capsys):
    keys = {"train__steps": 10, "train__weight_decay": 0.1, "rollout__max_new_tokens": 2}
    job.train(rewards=[lambda completions: [0.35] * len(completions)], **keys)
    proof, warnings = job.run().read("proof.json"), capsys.readouterr().err
    assert (proof["useful_updates"], proof["unchanged_tensors"], proof["changed_tensors"]) == (
        0,
        0,
        21,
    )
    assert "nothing to learn from" in warnings
    assert "raise rollout.max_new_tokens" in warnings


@pytest.fixture
def at_update(monkeypatch):
    """Make something happen just before the optimizer's nth update."""

    def arrange(number, event):
        def check(*arguments):
            if next(updates) == number:
                event()
            return real(*arguments)

        updates, real = itertools.count(1), Totals.check_gap
        monkeypatch.setattr(Totals, "check_gap", check)

    return arrange


@pytest.mark.usefixtures("stand_ins")
def test_a_failure_between_a_steps_updates_goes_back_to_the_checkpoint(job, at_update, capsys):
    def fail():
        raise RunFailure("a fault")

    keys = {"train__passes": 2, "train__steps": 4, "checkpoint__every_steps": 2}
    at_update(8, fail)
    with pytest.raises(RunFailure, match="a fault"):
        job.train(**keys)
    assert "goes back to the checkpoint of step 2" in capsys.readouterr().err
    assert job.run().saved_steps() == [2]
    job.train(**keys)
    job.train("other", **keys)
    assert (job.difference(), job.broken_link()) == (None, None)


def test_a_signal_between_a_steps_updates_waits_for_its_end(job, at_update, monkeypatch):
    monkeypatch.delattr(learner, "park")  # Nothing is copied to the host to be able to go back.
    at_update(4, lambda: signal.raise_signal(signal.SIGTERM))
    result = job.train(train__passes=3)
    assert (result.status, result.step, job.run().saved_steps()) == ("interrupted", 2, [2])
    assert job.arrays()["adam/count"] == 6
    job.train(train__passes=3)
    job.train("other", train__passes=3)
    assert job.difference() is None
