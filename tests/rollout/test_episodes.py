"""Episodes on the real engines, with a small model that `sft` has taught to call a tool."""

import json
import os
import signal
import threading
import time

import numpy as np
import pytest

from grpojax import Environment
from grpojax.cli.main import main
from grpojax.config.loading import load
from grpojax.engines.jax.lanes import Lane
from grpojax.placement.engine_memory import EngineMemory
from grpojax.planning.plan import make_plan
from grpojax.training.metric_check import metric_names
from tests import agents, naive, tiny
from tests.training.test_hosts import train_pair

pytestmark = pytest.mark.slow

CODE = '''
import os, random, signal, time
from pathlib import Path

class Counter:
    def reset(self, **row):
        self.count = 0
        return "!" * (row["answer"] % 4)

    def add(self, x: int) -> int:
        """Add one.

        Args:
            x: A number.
        """
        time.sleep(random.random() / 50)
        self.count += 1
        if (fuse := Path(__file__).with_name("fuse")).exists():
            if (fuse.with_name("run") / "checkpoints/1/seal.json").exists():
                fuse.unlink()
                os.kill(os.getpid(), signal.SIGKILL)
        return x + 1

    def get_reward(self):
        return self.count
'''


@pytest.fixture(scope="module")
def taught(models, tmp_path_factory):
    return agents.teach_calls(models, tmp_path_factory.mktemp("teaching"))


@pytest.fixture
def job(taught, tmp_path):
    job = tiny.Job(taught, tmp_path)
    (tmp_path / "counter.py").write_text(CODE)
    job.edit(
        data={"max_prompt_tokens": 64},
        environment={"factory": "counter.py:Counter", "max_turns": 4},
        rewards=[],
        rollout={"max_new_tokens": 200},
        train={"learning_rate": 1e-4, "microbatch_tokens": 256},
    )
    return job


def assert_sampled_by_the_model(job, taught, name="run"):
    """Whatever the engine has kept of a prefix, it gives what transformers does from scratch."""
    model, samples = naive.load(taught), job.samples(1, name)
    for sample in samples:
        wanted = naive.logprobs(model, [(sample["prompt_ids"], sample["completion_ids"])])
        np.testing.assert_allclose(sample["logprobs"], wanted * sample["sampled"], atol=2e-4)
    assert max(len(sample["messages"]) for sample in samples) > 4


def test_a_later_turn_prefills_only_what_is_new(job, taught, monkeypatch):
    prefilled, take = [], Lane.next_prefill

    def counting(lane, room):
        tokens = take(lane, room)
        prefilled.append((tokens.places != lane._nowhere).sum())
        return tokens

    monkeypatch.setattr(Lane, "next_prefill", counting)
    job.train(train__steps=1)
    assert_sampled_by_the_model(job, taught)
    samples = job.samples(1)
    prompts = sum(len(sample["prompt_ids"]) - 1 for sample in samples[::4])
    assert sum(prefilled) == prompts + sum(sample["sampled"].count(False) for sample in samples)


@pytest.mark.parametrize("lockstep", [True, False])
def test_episodes_wait_for_room_in_a_small_cache(lockstep, job, taught, monkeypatch):
    monkeypatch.setattr(EngineMemory, "cached_groups", lambda *_: 1)
    job.train(train__steps=1, rollout__lockstep=lockstep)
    assert_sampled_by_the_model(job, taught)


def test_episodes_that_take_each_others_places_repeat_in_lockstep(job, taught):
    for name in ("run", "other"):
        job.train(name, train__steps=1, environment__max_episodes=3)
    assert_sampled_by_the_model(job, taught)
    assert job.difference() is None


@pytest.mark.parametrize("layout", ["inline", "separate"])
def test_out_of_lockstep_an_episode_ends_while_another_waits_for_its_tool(layout, job):
    class Waiting(Environment):
        def reset(self):
            self.turns, self.is_slow = 0, not next(made, None)

        def step(self, message):
            self.turns += 1
            if self.turns == 3:
                another_has_ended.set()
            return "?" if not self.is_slow or another_has_ended.wait(20) else None

    made, another_has_ended = iter([1]), threading.Event()
    keys = {"environment__factory": Waiting, "rollout": {"layout": layout, "lockstep": False}}
    keys |= {"rollout__stop": [*"<abcdefghijklmnopqrstuvwxyz"]}
    [metrics] = job.train(rewards=["length"], train__steps=1, **keys).metrics
    assert metrics["turns/mean"] > 2


@pytest.mark.parametrize(
    "words",
    [[], ["rollout.max_staleness=1", "algorithm.name=ppo", "train.passes=1"]],
    ids=["grpo", "ppo ahead"],
)
@pytest.mark.extra
def test_a_run_that_is_killed_inside_a_tool_resumes_to_the_same_bits(words, job):
    words = [*words, "checkpoint.every_steps=1", "train.steps=5"]
    tiny.finish(job.start("other", *words))
    (job.folder / "fuse").touch()
    tiny.finish(job.start("run", *words), -signal.SIGKILL)
    assert "Resuming after step" in tiny.finish(job.start("run", *words))
    assert (job.difference(), job.broken_link()) == (None, None)
    assert job.samples(5) == job.samples(5, "other")
    assert job.run().read("proof.json")["useful_updates"] > 1


def killing_a_worker(job, name):
    """Give a tool that kills an engine at its third call."""
    calls = iter(range(10**6))

    def add(x: int) -> int:
        """Add one.

        Args:
            x: A number.
        """
        if next(calls) == 2 and name == "run":
            while not (pids := job.run().read("status.json").get("worker_pids")):
                time.sleep(0.1)
            os.kill(pids[-1], signal.SIGKILL)
        return x + 1

    return {"environment": {"factory": None, "tools": [add]}, "rewards": ["length"]}


@pytest.mark.parametrize("lockstep", [True, False])
def test_episodes_survive_a_lost_replica_and_in_lockstep_keep_their_bits(lockstep, job, taught):
    for name in ("run", "other")[: 1 + lockstep]:
        keys = {"rollout": {"devices": 2, "lockstep": lockstep}, "train__steps": 1}
        job.train(name, **keys, **killing_a_worker(job, name))
    assert "Restarting" in (job.folder / "run/logs/trainer_0.log").read_text()
    assert_sampled_by_the_model(job, taught)
    assert not lockstep or job.difference() is None


@pytest.mark.extra
@pytest.mark.vllm
def test_vllm_plays_episodes_that_repeat_in_lockstep_and_go_on_without_it(job, taught, vllm):
    for name in ("run", "other"):
        job.train(name, run__stop_after=2, **vllm)
    assert job.difference() is None
    metrics = job.train(rollout__lockstep=False, **vllm).metrics
    assert_sampled_by_the_model(job, taught)
    assert metrics[2]["sampling/logprob_gap"] < 1e-4 and metrics[2]["turns/mean"] > 1


@pytest.mark.extra
def test_two_hosts_play_the_leaders_episodes(job, taught):
    (job.folder / "own.py").write_text("def held(environments): return [1] * len(environments)")
    in_waves = f"rewards=[{job.folder}/own.py:held]", "environment.max_episodes=4"
    words = "train.steps=1", "rollout.layout=separate", "rollout.lockstep=false"
    train_pair(job, "run", *words, *in_waves)
    assert_sampled_by_the_model(job, taught)


def test_validation_and_eval_play_episodes_and_every_metric_is_declared(job, capsys):
    from grpojax.config.functions import load_function

    keys = {"data__validation": 3, "validation__temperature": 1, "train__steps": 1}
    result = job.train(
        environment__factory=load_function(f"{job.folder}/counter.py:Counter", ""), **keys
    )
    assert result.validation[-1]["validation/tools/call_frequency"] > 0
    named = load(
        job.folder / "run/config.yaml", {"environment.factory": f"{job.folder}/counter.py:Counter"}
    )
    named = named.changed("run", dir=str(job.folder / "other"))
    assert set(metric_names(make_plan(named))) == {*result.metrics[0], *result.validation[0]}
    capsys.readouterr()
    factory = f"environment.factory={job.folder}/counter.py:Counter"
    assert main(["eval", str(job.folder / "run"), "--json", factory]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert figures["reward"] == result.validation[-1]["validation/reward"]
    with open(figures["completions"]) as lines:
        assert "tool" in {m["role"] for line in lines for m in json.loads(line)["messages"]}
