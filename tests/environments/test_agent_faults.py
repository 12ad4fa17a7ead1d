"""Agents that go wrong, each beside one that does not, against a model that only takes its time."""

import asyncio
import json
import logging
import os
import subprocess
import sys
import threading
import time

import pytest

from grpojax import RunFailure
from grpojax.chat.asking import OutOfTurns, Reply
from grpojax.config.environment import EnvironmentConfig
from grpojax.config.functions import standing_for
from grpojax.environments import calling, children
from grpojax.environments.calling import Calls
from grpojax.environments.own_agent import OwnAgent
from grpojax.environments.runners import EnvironmentFailed
from grpojax.runtime.awaiting import begun
from grpojax.types import Row
from tests.tiny import is_alive
from tests.waiting import soon

ASKED = [{"role": "user", "content": "?"}]
URL, KEY = "http://127.0.0.1:1/v1", "sk-of-this-episode"


class SlowSpeaker:
    def __init__(self, seconds=0.0, most=99, stored=()):
        self.seconds, self.most, self.stored = seconds, most, dict(stored)
        self.turns, self.is_waiting, self.ran_out = 0, False, False

    def ask(self, ask):
        async def turn():
            await asyncio.sleep(self.seconds)
            self.is_waiting = False
            return Reply("a", {"role": "assistant", "content": "ok"}, "stop", 1, 1)

        if self.turns == self.most:
            self.ran_out = True
            raise OutOfTurns("No more.")
        self.turns, self.is_waiting = self.turns + 1, True
        return asyncio.ensure_future(turn())

    async def call(self, name, work):
        if name not in self.stored:
            self.stored[name] = await work()
        return self.stored[name]


def playing(agent, calls, speaker=None, **columns):
    with standing_for({"<python>:agent": agent}):
        own = OwnAgent(EnvironmentConfig(agent="<python>:agent" if callable(agent) else agent))
    row = Row("id", "rows:1", "", None, columns)
    return own.play(speaker or SlowSpeaker(), row, URL, KEY, calls)


def play(*agents, seconds=30, speaker=None, **columns):
    """Play them side by side. Give each one's reward, or why it failed."""

    async def one(played):
        try:
            return (await played).rewards.get("agent", "ran out")
        except EnvironmentFailed as failure:
            return str(failure)

    async def together():
        calls = Calls(seconds)
        return await asyncio.gather(*(one(playing(a, calls, speaker, **columns)) for a in agents))

    return begun(together(), "episodes").result(60)


def shell(script):
    return ["sh", "-c", script]


@pytest.fixture(autouse=True)
def a_run():
    with children.ended_with_the_run(), children.marking():
        yield


async def good(client, row):
    await asyncio.sleep(0.05)
    return float((await client.chat(ASKED))["content"] == "ok")


async def exits_in_a_task(client, row):
    async def leave():
        sys.exit("gone")

    await asyncio.gather(leave())


async def hangs(client, row):
    await asyncio.sleep(3600)


async def blocks_the_loop(client, row):
    while True:
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("agent", "why"),
    [
        (lambda client, row: 1 / 0, "ZeroDivisionError"),
        (lambda client, row: sys.exit("gone"), "SystemExit: gone"),
        (exits_in_a_task, "SystemExit: gone"),
        (hangs, "No request or result came within 0.5 s"),
        (blocks_the_loop, "No request or result came"),
        (lambda client, row: "1", "returned '1', but a reward is a finite number"),
        (lambda client, row: float("nan"), "a reward is a finite number"),
        (lambda client, row: 10**400, "too large"),
        (lambda client, row: [1], "returned [1]"),
        (lambda client, row: {"reward": 1}, "a dict needs `score`"),
        (shell("echo 1; echo broken >&2; exit 3"), "exit status was 3. broken"),
        (shell("echo 1; kill -9 $$"), "exit status was -9"),
        (shell("echo inf"), "a reward is a finite number"),
        (shell("echo 1; sleep 3600"), "No request or result came"),
        (shell("exec >&- 2>&-; sleep 3600"), "No request or result came"),
        (["yes", "1"], "No request or result came"),
    ],
)
def test_an_agent_that_goes_wrong_loses_only_its_own_episode(agent, why):
    lost, kept = play(agent, good, seconds=0.5)
    assert why in lost and kept == 1


def test_a_thread_that_spins_is_ended():
    ended = threading.Event()

    def spins(client, row):
        try:
            while True:
                pass
        finally:
            ended.set()

    assert "No request" in play(spins, seconds=0.2)[0] and ended.wait(20)


def test_the_deadline_starts_anew_at_each_turn_and_leaves_out_the_wait_for_it():
    async def works(client, row):
        for _ in range(row["turns"]):
            await asyncio.sleep(0.1)
            await client.chat(ASKED)
        return 1

    assert play(works, seconds=0.5, turns=10) == [1]
    assert play(works, seconds=0.5, turns=1, speaker=SlowSpeaker(1)) == [1]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells")
def test_the_deadline_leaves_out_a_commands_wait_for_a_core():
    """Each needs 0.15 s of the one core, so together they need far more than the deadline."""
    work = "import time\nwhile time.process_time() < 0.15: pass\nprint(1)"
    core = str(min(os.sched_getaffinity(0)))
    command = ["taskset", "-c", core, sys.executable, "-S", "-c", work]
    assert play(*[command] * 16, seconds=1) == [1] * 16


def test_a_plain_client_in_an_async_agent_stops_the_run_with_its_remedy(monkeypatch):
    monkeypatch.setattr(calling, "_LEAST_PATIENCE_SECONDS", 0.3)
    calls, freed = Calls(1), threading.Event()

    async def blocks(client, row):
        asked = client.chat(ASKED)
        freed.wait()
        await asked

    played = begun(playing(blocks, calls, SlowSpeaker(30)), "episodes")
    with pytest.raises(RunFailure, match="use an async client"):
        soon(calls.check)
    freed.set()
    played.cancel()


def test_an_agent_that_dies_of_a_refusal_has_not_failed():
    def rambles(client, row):
        while True:
            client.chat(ASKED)

    def gives_up(client, row):
        with pytest.raises(ValueError):
            rambles(client, row)
        return row["reward"]

    assert play(rambles, speaker=SlowSpeaker(most=2)) == ["ran out"]
    assert play(gives_up, speaker=SlowSpeaker(most=2), reward=None) == ["ran out"]
    assert play(gives_up, speaker=SlowSpeaker(most=2), reward=0.5) == [0.5]


@pytest.mark.parametrize("ending", ["returns", "is cancelled"])
@pytest.mark.parametrize("kind", ["plain", "async", "command"])
def test_nothing_of_an_agents_is_left_running(kind, ending, tmp_path):
    file, tasks, wait = tmp_path / "pid", [], 0 if ending == "returns" else 3600
    script = f"echo $$ > {file}.new; mv {file}.new {file}; exec sleep 3600"

    def plain(client, row):
        child = subprocess.Popen(shell(script))
        soon(file.exists)
        return child.wait() if wait else None

    async def with_tasks(client, row):
        tasks.append(asyncio.create_task(asyncio.sleep(3600)))
        await asyncio.create_task(asyncio.create_subprocess_shell(script))
        await asyncio.to_thread(soon, file.exists)
        await asyncio.sleep(wait)

    escapes = f"sleep 0.1; (setsid env -i sh -c '{script}' &)"
    command = shell(f"{escapes}; until [ -e {file} ]; do sleep 0.02; done; sleep {wait}")
    agent = {"plain": plain, "async": with_tasks, "command": command}[kind]
    played = begun(playing(agent, Calls(30)), "episodes")
    assert soon(file.exists)
    played.cancel() if wait else played.result(30)
    assert soon(lambda: not is_alive(int(file.read_text())))
    assert soon(lambda: all(task.cancelled() for task in tasks))


def test_async_agents_and_commands_need_no_thread_each():
    before, counts = threading.active_count(), []

    async def counting(client, row):
        await asyncio.sleep(0.2)
        counts.append(threading.active_count())
        return 1

    assert play(*[counting, shell("sleep 0.5; echo 1")] * 60) == [1] * 120
    assert max(counts) - before < 40  # asyncio's own pool has up to 32.


@pytest.mark.parametrize(
    ("script", "reward"),
    [
        ("echo thinking; echo ' -2.5 '; echo; echo 7 >&2", -2.5),
        ("echo 1; echo done", None),
        ("head -c 50000000 /dev/zero; printf '\\n0.5'", 0.5),
        ("printf x; head -c 9000 /dev/zero | tr '\\0' 0", None),
        ("sleep 3600 & echo 1", 1),
    ],
)
def test_a_commands_reward_is_the_last_line_that_it_prints(script, reward):
    assert play(shell(script), never_read="x" * 2**20) == [reward]


def test_a_command_gets_its_row_and_its_own_key_alone(monkeypatch, tmp_path, caplog):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "ANTHROPIC_AUTH_TOKEN"):
        monkeypatch.setenv(name, "sk-the-users-own-0123")
    monkeypatch.setenv("SEARCH_API_KEY", "search-0123456789")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    caplog.set_level(logging.DEBUG, "grpojax")
    script = f"cd {tmp_path}; cat > row; env > env; echo a $OPENAI_API_KEY b $SEARCH_API_KEY"
    assert play(shell(script), question="é\n", tests=[1]) == [None]
    assert json.loads((tmp_path / "row").read_text()) == {"question": "é\n", "tests": [1]}
    variables = (tmp_path / "env").read_text()
    wanted = {"OPENAI_AGENTS_DISABLE_TRACING=1", "SEARCH_API_KEY=search-0123456789"}
    for api in ("OPENAI", "ANTHROPIC"):
        wanted |= {f"{api}_BASE_URL={URL}", f"{api}_API_KEY={KEY}"}
    assert wanted <= set(variables.splitlines()) and "the-users-own" not in variables
    assert "a [key] b [key]" in caplog.text


def test_a_stored_call_is_not_made_again_by_either_kind_of_function():
    made = []

    def work():
        made.append(threading.current_thread())
        return 2

    def plain(client, row):
        with pytest.raises(ZeroDivisionError):
            client.call("broken", lambda: 1 / 0)
        total = client.call("old", work) + client.call("new", work)
        assert made.pop() is threading.current_thread() and not made
        return total

    async def awaits(client, row):
        with pytest.raises(ZeroDivisionError):
            await client.call("broken", lambda: 1 / 0)
        old = await client.call("old", work)
        return old + await client.call("new", lambda: asyncio.sleep(0, 2)) + len(made)

    def wraps(client, row):
        return asyncio.run(awaits(client, row))

    for agent in (plain, awaits, wraps, lambda client, row: awaits(client, row)):
        speaker = SlowSpeaker(stored={"old": 10})
        assert play(agent, speaker=speaker) == [12] and speaker.stored == {"old": 10, "new": 2}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the mark")
def test_a_command_ends_with_a_trainer_that_is_killed():
    trainer = (
        "import os, sys; from grpojax.environments import children\n"
        "print(children.start_command(['sleep', '3600'], os.environ, sys.stdin).pid, flush=True)\n"
        "os.kill(os.getpid(), 9)"
    )
    pid = int(
        subprocess.run([sys.executable, "-c", trainer], stdout=subprocess.PIPE, check=False).stdout
    )
    assert soon(lambda: not is_alive(pid))
