"""The sampler, its clients and the tool loop, on an engine that compiles nothing."""

import asyncio
import hashlib
import threading
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from grpojax.config.loading import load
from grpojax.engines.engine import SamplingSettings
from grpojax.environments.tool_loop import Chat
from grpojax.model_input import ModelInput
from grpojax.planning.plan import make_plan
from grpojax.rewards.conventions import Position
from grpojax.rollout.agents import Agents, AgentSettings
from grpojax.rollout.client import Client, Service
from grpojax.rollout.sampler import Key, Sampler
from grpojax.rollout.scorer import Scorer
from grpojax.runtime.awaiting import begun
from grpojax.types import Group
from tests import agents
from tests.scripted_engine import ScriptedEngine

SAMPLING = SamplingSettings(max_new_tokens=400, prompt_tokens=128, groups=2, group_size=2)


def tokens(*ids):
    return ModelInput(np.array(ids, np.int32))


def sampler_on(engine):
    engine.publish({}, 0)
    return Sampler(engine, seed=7)


def play(engine, *agents, lockstep=True):
    """Run each agent on a client of its own, all of one group, and give the clients."""
    sampler = sampler_on(engine)
    clients = [
        Client(Service(sampler, SAMPLING, 1024, None), n, Key(0, n)) for n in range(len(agents))
    ]

    async def played(agent, client):
        with closing(client):
            await agent(client)

    sampler.begin(SAMPLING, clients=range(len(clients)), live=len(clients))
    running = [begun(played(*pair), "episodes") for pair in zip(agents, clients, strict=True)]
    sampler.finish(lockstep)
    for one in running:
        one.result(20)
    return clients


def batches(engine):
    """Give the numbers of each request, for each exchange that brought any."""
    return [[request.numbers for request in add] for add, _, _ in engine.calls if add]


@pytest.mark.parametrize(
    ("key", "hashed"),
    [
        (Key(3, 0), "[7, 3, 0]"),
        (Key(3, 0, 2), "[7, 3, 0, 2]"),
        (Key(3, 1, 0, 8), "[7, 3, 1, 0, 8]"),
    ],
)
def test_a_seed_leaves_out_a_trailing_turn_or_offset_of_zero(key, hashed):
    assert key.seed(7) == int(hashlib.sha256(hashed.encode()).hexdigest()[:8], 16)


def test_a_group_is_one_request_and_is_previewed_only_when_it_is_whole():
    lengths, shown = [3, 1, 2, 2], []
    engine = ScriptedEngine(lambda request, number, *_: [number] * lengths[number])
    sampler = sampler_on(engine)
    sampler.begin(SAMPLING, previews=True)
    slow, quick = (sampler.sample(tokens(9), [Key(draw, 0), Key(draw, 1)]) for draw in (0, 1))
    preview = sampler.send()
    engine.each_step = lambda: shown.append(list(preview()))
    sampler.finish()
    assert batches(engine) == [[(0, 1), (2, 3)]]
    assert (shown, list(preview())) == ([[], [], [quick]], [slow])
    assert [one.ids.tolist() for one in slow.result()] == [[0, 0, 0], [1]]


@pytest.mark.parametrize("slow", [0, 1])
def test_in_lockstep_turns_go_out_together_and_sorted_whichever_tool_answers_first(slow):
    def agent(seconds):
        async def two_turns(client):
            await asyncio.sleep(seconds)
            first = await client.generate(tokens(1, 2))
            await asyncio.sleep(seconds)
            await client.generate(tokens(1, 2, *first.ids, 3))

        return two_turns

    play(engine := ScriptedEngine(), *(agent(0.05 if n == slow else 0) for n in (0, 1)))
    assert batches(engine) == [[(0, 1)], [(0,), (1,)]]


def test_out_of_lockstep_a_client_plays_to_its_end_while_another_is_away():
    has_ended = asyncio.Event()

    async def away(client):
        await asyncio.wait_for(has_ended.wait(), 20)
        await client.generate(tokens(1))

    async def quick(client):
        first = await client.generate(tokens(1))
        await client.generate(tokens(1, *first.ids, 3))
        has_ended.set()

    play(engine := ScriptedEngine(), away, quick, lockstep=False)
    assert batches(engine) == [[(1,)], [(1,)], [(0,)]]


def test_a_turn_goes_to_the_branch_that_its_prompt_extends_or_opens_one():
    replies = iter([[10, 11], [20], [30], [40]])
    engine = ScriptedEngine(lambda *_: next(replies))

    async def agent(client):
        await client.generate(tokens(1))
        await client.generate(tokens(1, 10, 11, 2))
        await client.generate(tokens(1, 10, 5))  # The first turn is rewritten.
        await client.generate(tokens(1, 10, 11, 2, 20))

    [client] = play(engine, agent)
    assert [(b.prompt.ids.tolist(), b.ids.tolist(), b.turn_ends) for b in client.branches] == [
        ([1], [10, 11, 2, 20, 40], (2, 4, 5)),
        ([1], [10, 5, 30], (3,)),
    ]
    assert client.branches[0].sampled.tolist() == [True, True, False, True, True]
    assert client.branches[0].logprobs.tolist() == [-1, -1, 0, -1, -1]
    assert [r.seeds for r in engine.requests] == [(Key(0, 0, turn).seed(7),) for turn in range(4)]


WAITING = '''
import asyncio

async def wait(centiseconds: int) -> int:
    """Wait.

    Args:
        centiseconds: How long.
    """
    await asyncio.sleep(centiseconds / 100)
    return centiseconds
'''


def test_results_keep_the_order_of_their_calls_and_episodes_that_of_their_seats(models, tmp_path):
    job = agents.make_job(models, tmp_path)
    (tmp_path / "waiting.py").write_text(WAITING)
    keys = {"environment.tools": [f"{tmp_path}/waiting.py:wait"], "data.max_prompt_tokens": 512}
    plan, waits = make_plan(load(job.file, keys)), [[9, 0], [0, 3]]

    def reply(request, number, seed, earlier):
        calls = "".join(agents.call("wait", centiseconds=x) for x in waits[number])
        return job.tokenizer.encode(("Done." if len(earlier) else calls) + agents.END).ids

    meters = SimpleNamespace(add=lambda part, seconds: None)
    engine, scorer = ScriptedEngine(reply), Scorer(None, None, None, meters, Position())
    chat = Chat(plan.catalog, plan.tokenizer, plan.renderer, plan.parser, positions=1024)
    parts = sampler_on(engine), scorer, chat, AgentSettings(lockstep=True)
    with closing(Agents(*parts, lambda: None, threading.Event())) as playing:
        [group] = playing.play(SAMPLING)([Group(0, plan.train[0])], 0)()
    results = [[m["content"] for m in one.transcript.messages[1:]] for one in group.episodes]
    assert results == [["9", "0", "Done."], ["0", "3", "Done."]]
    assert batches(engine) == [[(0, 1)], [(0,), (1,)]]
