"""Many episodes and calls at once: bounds, deadlines, slots, tasks, and what is left afterwards."""

import asyncio
import json
import os
import signal
import subprocess
import threading
import time
from collections import Counter

import anyio
import pytest

from grpojax import Environment, RunFailure
from grpojax.environments import calling
from grpojax.environments.calling import Caller, Calls
from grpojax.environments.runners import CallFailed
from grpojax.rollout.agents import _auto_episodes
from grpojax.runtime.awaiting import begun
from grpojax.training.build import trainer
from tests import agents, tiny
from tests.numpy_learner import NumpyLearner
from tests.waiting import soon

pytestmark = pytest.mark.slow


def outcomes(calls, *episodes):
    """Make each episode's calls in order, all episodes at once, and give results or errors."""

    async def play(works):
        caller, found = Caller(calls), []
        for work in works:
            try:
                found.append(await caller("The tool", work))
            except CallFailed as failure:
                found.append(str(failure))
        caller.close()
        return found

    async def together():
        return await asyncio.gather(*map(play, episodes))

    playing = begun(together(), "episodes")
    while not playing.done():
        calls.check()
        time.sleep(0.01)
    return playing.result()


async def blocks():
    time.sleep(0.1)
    return "ok"


async def blocks_in_a_task():
    return await asyncio.create_task(blocks())


def computes():
    until = time.thread_time() + 0.1
    while time.thread_time() < until:
        pass
    return "ok"


@pytest.mark.parametrize("work", [blocks, blocks_in_a_task, computes])
def test_a_deadline_leaves_out_the_time_that_other_calls_take(work):
    async def hangs():
        await asyncio.sleep(3600)

    found = outcomes(Calls(0.6), [hangs], *[[work]] * 12)
    assert found == [["No result came within 0.6 s."], *[["ok"]] * 12]


def test_a_call_that_blocks_the_loop_too_long_fails_alone():
    async def long():
        time.sleep(1.5)

    found = outcomes(Calls(0.5), [long, blocks], [blocks])
    assert found == [["No result came within 0.5 s.", "ok"], ["ok"]]


def test_a_deadline_leaves_out_the_wait_for_a_busy_core():
    core = {min(os.sched_getaffinity(0))}

    def crowded():
        os.sched_setaffinity(0, core)  # This thread's, and its children's.
        rivals.extend(subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(9))
        return computes()

    rivals = []
    try:
        assert outcomes(Calls(0.5), [crowded]) == [["ok"]]
    finally:
        for rival in rivals:
            rival.kill()
            rival.wait()


def test_a_call_that_timed_out_keeps_its_slot():
    running, seen = threading.Lock(), []

    def slow():
        seen.append(running.acquire(blocking=False))
        time.sleep(0.3)
        running.release()

    assert outcomes(Calls(0.1, 1), [slow], [slow, slow])[1] == ["No result came within 0.1 s."] * 2
    assert seen == [True] * 3


@pytest.mark.parametrize("cause", ["blocks the event loop", "hold all of"])
def test_a_call_that_keeps_all_others_waiting_stops_the_run(cause, monkeypatch):
    async def blocking():
        freed.wait()

    freed, calls = threading.Event(), Calls(0.05, 1 if "hold" in cause else None)
    monkeypatch.setattr(calling, "_LEAST_PATIENCE_SECONDS", 0)
    try:
        with pytest.raises(RunFailure, match=f"The tool .*{cause}"):
            outcomes(calls, [freed.wait if "hold" in cause else blocking], [blocks])
    finally:
        freed.set()


def test_a_timeout_kills_that_calls_children_and_no_others():
    started = []

    def starts():
        started.append(subprocess.Popen(["sleep", "100"]))

    def waits():
        starts()
        started[-1].wait()

    outcomes(Calls(0.5), [starts, waits])
    try:
        assert (started[1].wait(10), started[0].poll()) == (-signal.SIGKILL, None)
    finally:
        started[0].kill()


def test_async_methods_share_a_task_that_outlasts_a_timeout_and_a_failed_task_group():
    class Session:
        async def reset(self):
            self.group = await anyio.create_task_group().__aenter__()

        async def hang(self):
            await anyio.sleep(3600)

        async def crash(self):
            self.group.start_soon(self.fail)
            return "started"

        async def fail(self):
            raise OSError

        async def close(self):
            with pytest.raises(ExceptionGroup):
                await self.group.__aexit__(None, None, None)
            return "closed"

    one = Session()
    [found] = outcomes(Calls(0.3), [one.reset, one.hang, one.crash, one.close])
    assert found == [None, "No result came within 0.3 s.", "started", "closed"]


@pytest.fixture
def job(models, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "Learner", NumpyLearner)
    job = agents.make_job(models, tmp_path)
    job.edit(environment={"tools": []}, rewards=[], rollout={"prompts_per_step": 3})
    agents.script(monkeypatch, job, ["a", "b"], ["c"])
    return job


class Counted(Environment):
    def __init__(self, counts):
        self.counts, self.is_open = counts, False

    def reset(self):
        self.is_open = True
        self.counts["live"] += 1
        self.counts["most"] = max(self.counts["most"], self.counts["live"])

    def step(self, message):
        return "?" if message["content"] == "a" else None

    def close(self):
        self.counts["live"] -= self.is_open
        self.is_open = False


@pytest.mark.parametrize("most", [1, 5])
@pytest.mark.parametrize("is_named", [False, True])
def test_live_episodes_are_bounded_and_open_for_a_reward_that_names_them(job, most, is_named):
    def named(completions, environments):
        return [len(c) + 10 * one.is_open for c, one in zip(completions, environments, strict=True)]

    counts = Counter()
    keys = {"factory": lambda: Counted(counts), "max_episodes": most}
    reward = (
        named if is_named else lambda **given: named(given["completions"], given["environments"])
    )
    job.train(rewards=[reward], environment=keys)
    assert [sample["reward"] - 10 * is_named for sample in job.samples(1)] == [3, 1] * 3
    assert (counts["live"], counts["most"]) == (0, 4 if is_named and most == 5 else most)


def test_the_default_bound_leaves_each_episode_a_few_files(monkeypatch):
    for files, wanted in [(1024, [256, 256]), (400, [100, 100]), (2**20, [256, 8192])]:
        monkeypatch.setattr("resource.getrlimit", lambda _, files=files: (files, files))
        assert [_auto_episodes(gpus) for gpus in (0, 64)] == wanted


def test_out_of_lockstep_episodes_share_fewer_sessions_than_a_group_has(job):
    session = asyncio.Lock()

    class Pooled(Environment):
        has_it = False

        async def reset(self):
            self.has_it = await session.acquire()

        def step(self, message):
            return None

        async def close(self):
            if self.has_it:
                session.release()

    rollout = {"lockstep": False, "prompts_per_step": 1}
    [metrics] = job.train(rewards=["length"], environment__factory=Pooled, rollout=rollout).metrics
    assert metrics["environment/failure_ratio"] == 0


class Levels(Environment):
    def __init__(self, prize=0):
        self.prize = prize

    def reset(self, prompt):
        if prompt == "bad":
            raise KeyError("no such level")
        return [{"role": "user", "content": "Hi."}] if prompt == "odd" else None

    def step(self, message):
        return None

    def reward(self):
        return self.prize


def test_a_bad_row_is_named_and_replaced_and_is_no_wrong_answer(job, capsys):
    rows = [{"prompt": prompt} for prompt in ("bad", "odd", "good")]
    (job.folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = job.train(
        environment={"factory": Levels, "args": {"prize": 1}},
        rollout__prompts_per_step=1,
        data__validation=[{"prompt": "bad", "level": 1}],
    )
    [metrics] = result.metrics
    assert [metrics[name] for name in ("reward", "pass@1", "pass@2", "turns/mean")] == [1] * 4
    assert metrics["environment/failure_ratio"] == pytest.approx(2 / 3)
    assert result.validation[0]["validation/environment/failure_ratio"] == 1
    assert f"every episode failed: {job.folder}/rows.jsonl, line 2" in capsys.readouterr().err
    log = (job.folder / "run/logs/trainer_0.log").read_text()
    assert "reset must return text or None" in log


def test_a_tools_children_end_with_the_run_and_the_callers_do_not(job):
    class Server(Levels):
        def reset(self):
            orphan = "sleep 100 >/dev/null & echo $!"
            pids.append(
                int(subprocess.check_output(orphan, shell=True, start_new_session=True, env={}))
            )

    def upload(**_):
        own.append(subprocess.Popen(["sleep", "100"]))

    pids, own = [], [subprocess.Popen(["sleep", "100"])]
    try:
        job.train(environment__factory=Server, callbacks=[upload])
        assert len(pids) == 6 and all_end(pids)
        assert [process.poll() for process in own] == [None, None]
    finally:
        for process in own:
            process.kill()


KILLED = """
import os, subprocess
from grpojax.environments import children
with children.marking():
    print(subprocess.Popen(["sleep", "100"], stdout=-3, stderr=-3).pid, flush=True)
    os.kill(os.getpid(), 9)
"""


def test_they_end_even_if_the_trainer_is_killed():
    output = tiny.finish(tiny.grpojax_command(program=["-c", KILLED]), -signal.SIGKILL)
    assert all_end([int(output)])


def all_end(pids):
    return soon(lambda: not any(map(tiny.is_alive, pids)))
