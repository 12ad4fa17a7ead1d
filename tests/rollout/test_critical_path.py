"""Work that a step does not wait for."""

import threading
import time

import pytest

from grpojax import RunFailure
from grpojax.records.journal import Journal
from grpojax.rollout.sampler import Sampler
from tests.numpy_learner import stand_in
from tests.waiting import soon


@pytest.fixture(autouse=True)
def without_compiling(monkeypatch):
    stand_in(monkeypatch.setattr)


NOTING = """
from pathlib import Path

def noting(data_source, solution_str, ground_truth, extra_info):
    with Path(__file__).with_name("calls").open("a") as calls:
        calls.write(".")
    return sum(map(str.isdigit, solution_str))
"""


def test_a_reward_in_processes_scores_groups_while_the_engine_samples(job, monkeypatch):
    (job.folder / "noting.py").write_text(NOTING)
    calls, finish, seen = job.folder / "calls", Sampler.finish, []
    function = f"{job.folder}/noting.py:noting"
    job.train("other", rewards=[{"function": function, "workers": 0}], train__steps=1)
    calls.write_text("")

    def lingering(*given):
        before = len(calls.read_text())
        finish(*given)
        soon(lambda: len(calls.read_text()) >= before + 8)
        seen.append((len(calls.read_text()) - before, len(calls.read_text())))

    monkeypatch.setattr(Sampler, "finish", lingering)
    job.train(rewards=[{"function": function, "workers": 2}], train__steps=1)
    assert seen == [(8, len(calls.read_text()))] and job.difference() is None


def test_the_next_step_samples_while_a_step_is_written(job, monkeypatch):
    finish, add_step, overlapped = Sampler.finish, Journal.add_step, []
    has_sampled = [threading.Event() for _ in range(3)]

    def sampling(self, *given):
        has_sampled[self.version].set()
        finish(self, *given)

    def writing(self, metrics, *rest):
        if metrics["step"] < 3:
            overlapped.append(has_sampled[metrics["step"]].wait(30))
        add_step(self, metrics, *rest)

    monkeypatch.setattr(Sampler, "finish", sampling)
    monkeypatch.setattr(Journal, "add_step", writing)
    assert len(job.train().metrics) == 3
    assert overlapped == [True, True] and job.broken_link() is None


def test_no_checkpoint_is_saved_past_a_write_that_fails_late(job, monkeypatch):
    add_step = Journal.add_step

    def failing(self, metrics, *rest):
        if metrics["step"] == 2:
            time.sleep(0.5)
            raise RunFailure("No room.")
        add_step(self, metrics, *rest)

    with monkeypatch.context() as patch, pytest.raises(RunFailure, match="No room"):
        patch.setattr(Journal, "add_step", failing)
        job.train(checkpoint__every_steps=1)
    assert job.run().saved_steps() == [1]
    assert job.train().status == "finished" and job.broken_link() is None
