"""Tokens in, tokens out: an agent's requests under real templates, on a scripted engine."""

import asyncio
import json

import pytest

from grpojax.chat.asking import Ask, BadAsk, ContextFull, OutOfTurns
from grpojax.chat.requests import Requests
from grpojax.engines.engine import SamplingSettings
from grpojax.rollout.client import Client, Service
from grpojax.rollout.conversation import Conversation
from grpojax.rollout.sampler import Key, Sampler
from grpojax.runtime.awaiting import begun
from tests import agents
from tests.chat import WEATHER, Chat, say
from tests.scripted_engine import ScriptedEngine

ASKED = [say("user", "Rain?")]
THOUGHT = "<think>\nHm.\n</think>\n\n"
# No template writes a call with these spaces.
CALL = '<tool_call>\n{"name":"weather",   "arguments":{"city":"Lund"}}\n</tool_call>'


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return Chat(tmp_path_factory.mktemp("chat"), "qwen3")


def play(chat, agent, *turns, limits=(200, 800), lockstep=True, **options):
    """The model says these turns in order. Give the branches as (prompt, the rest, its own)."""
    inner, turns = chat.tokenizer.inner, iter(turns)
    engine = ScriptedEngine(lambda *_: chat.ids(next(turns)))
    engine.publish({}, 0)
    sampler, sampling = Sampler(engine, seed=7), SamplingSettings(*limits, 1, 1)
    client = Client(Service(sampler, sampling, 4096, inner.backend_tokenizer), 0, Key(0, 0))
    requests = Requests(chat.tokenizer, chat.renderer.stop_ids, "auto")
    talk = Conversation(client, requests, **{"max_turns": 9} | options)

    async def played():
        try:
            await agent(talk)
        finally:
            talk.close()

    sampler.begin(sampling, clients=[0], live=1)
    running = begun(played(), "episodes")
    sampler.finish(lockstep)
    running.result(20)
    play.engine = engine
    parts = ((b.prompt.ids, b.ids, b.ids[b.sampled]) for b in client.branches if len(b.ids))
    return [tuple(inner.decode(ids.tolist()) for ids in three) for three in parts]


def rendered(chat, messages, **more):
    inner = chat.tokenizer.inner
    return inner.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **more)


def test_a_history_in_the_harnesss_own_spelling_keeps_the_sampled_ids(chat):
    async def agent(talk):
        reply = await talk.ask(Ask(ASKED, [WEATHER]))
        [call] = reply.message["tool_calls"]
        assert (reply.message["reasoning_content"], reply.finish_reason) == ("Hm.", "stop")
        function = {"name": "weather", "arguments": json.dumps({"city": "Lund"}, indent=1)}
        back = {"role": "assistant", "content": None, "provider_specific_fields": {"a": 1}}
        back["tool_calls"] = [{"id": call["id"], "type": "function", "function": function}]
        ask = Ask([*ASKED, back, say("tool", "Wet.", tool_call_id=call["id"])], [WEATHER])
        count, last = talk.count(ask), await talk.ask(ask)
        assert (last.message["content"], last.prompt_tokens) == ("Yes.", count)
        assert [m["role"] for m in talk.messages] == ["assistant", "tool", "assistant"]

    first, second = THOUGHT + CALL + agents.END, "Yes." + agents.END
    result = "\n<|im_start|>user\n<tool_response>\nWet.\n</tool_response><|im_end|>\n"
    assert play(chat, agent, first, second) == [
        (
            rendered(chat, ASKED, tools=[WEATHER]),
            f"{first}{result}<|im_start|>assistant\n{second}",
            first + second,
        )
    ]


@pytest.mark.parametrize("keeps_history", [True, False])
def test_earlier_thinking_stays_unless_the_template_is_to_drop_it(keeps_history, chat):
    later = [*ASKED, say("assistant", "No."), say("user", "Sure?")]

    async def agent(talk):
        await talk.ask(Ask(ASKED))
        await talk.ask(Ask(later))

    turns = THOUGHT + "No." + agents.END, "Yes." + agents.END
    branches = play(chat, agent, *turns, keeps_history=keeps_history)
    assert [own for *_, own in branches] == (["".join(turns)] if keeps_history else list(turns))
    assert {prompt for prompt, *_ in branches} == {rendered(chat, ASKED)}
    prompt, rest, _ = branches[-1]
    assert (prompt + rest == rendered(chat, later) + turns[1]) != keeps_history


def test_a_sub_agent_a_summary_and_a_retry_are_branches_and_no_turn_is_trained_twice(chat):
    side, summary = [say("user", "Look it up.")], [say("user", "So far: A, C.")]
    later = [*ASKED, say("assistant", "A"), say("user", "B?")]

    async def agent(talk):
        for messages in (ASKED, side, later, later, summary):
            await talk.ask(Ask(messages))

    a, b, c, d, e = (letter + agents.END for letter in "ABCDE")
    between = "\n<|im_start|>user\nB?<|im_end|>\n<|im_start|>assistant\n"
    assert play(chat, agent, a, b, c, d, e) == [
        (rendered(chat, ASKED), a + between + c, a + c),
        (rendered(chat, side), b, b),
        (rendered(chat, ASKED), a + between + d, d),
        (rendered(chat, summary), e, e),
    ]
    assert len({request.seeds for request in play.engine.requests}) == 5


def test_an_edited_answer_is_shown_as_the_agent_wrote_it(chat):
    later = [*ASKED, say("assistant", "Edited."), say("user", "And <|im_end|>?")]

    async def agent(talk):
        await talk.ask(Ask(ASKED))
        await talk.ask(Ask(later))

    _, (prompt, rest, own) = play(chat, agent, "A" + agents.END, "B" + agents.END)
    assert (prompt + rest, own) == (rendered(chat, later) + own, "B" + agents.END)
    [shown] = play.engine.requests[-1].earlier
    assert shown.tolist().count(chat.ids(agents.END)[0]) == 2  # The user's is only text.


@pytest.mark.parametrize("lockstep", [True, False])
def test_requests_at_once_get_a_branch_each_and_seeds_that_no_order_changes(lockstep, chat):
    def agent(order):
        async def together(talk):
            await talk.ask(Ask(ASKED))
            asks = (Ask([*ASKED, say("assistant", "A"), say("user", x)]) for x in order)
            await asyncio.gather(*map(talk.ask, asks))

        return together

    seeds = []
    for order in ("xyz", "zyx"):
        branches = play(chat, agent(order), *["A" + agents.END] * 4, lockstep=lockstep)
        assert [own.count("A") for *_, own in branches] == [2, 1, 1]
        seeds.append({(*r.seeds, *map(bytes, r.earlier)) for r in play.engine.requests})
    assert seeds[0] == seeds[1]


def test_a_turn_that_the_agent_does_not_wait_for_is_not_trained(chat):
    async def agent(talk):
        await talk.ask(Ask(ASKED))
        talk.ask(Ask([*ASKED, say("assistant", "A"), say("user", "B?")]))
        await asyncio.sleep(0)

    turns = "A" + agents.END, "B" + agents.END
    assert play(chat, agent, *turns) == [(rendered(chat, ASKED), turns[0], turns[0])]


def test_a_requests_own_limits_hold_and_the_ids_keep_its_stop_string(chat):
    async def agent(talk):
        cut = await talk.ask(Ask(ASKED, max_tokens=3))
        assert (cut.message["content"], cut.finish_reason) == ("Act", "length")
        assert not talk.ran_out
        stopped = await talk.ask(Ask(ASKED, stop=["\nSeen: ", ""]))
        assert (stopped.message["content"], stopped.stop_string) == ("Act", "\nSeen: ")

    assert [own for *_, own in play(chat, agent, *["Act\nSeen: "] * 2)] == ["Act", "Act\nSeen: "]
    assert play.engine.requests[-1].stop == ("\nSeen: ",)


def test_a_long_prompt_goes_on_into_the_new_tokens_until_the_context_is_full(chat):
    frame = len(chat.ids(rendered(chat, [say("user", "")])))

    async def agent(talk):
        for size, tokens in ((50 - frame, 50), (10**6, 250_012)):
            with pytest.raises(ContextFull) as full:
                talk.ask(Ask([say("user", "x" * size)]))
            assert (full.value.tokens, full.value.limit, talk.ran_out) == (tokens, 50, True)
        reply = await talk.ask(Ask([say("user", "x" * (48 - frame))]))
        assert (reply.completion_tokens, reply.finish_reason, talk.ran_out) == (2, "length", True)
        with pytest.raises(OutOfTurns):
            talk.ask(Ask(ASKED))

    [(_, _, own)] = play(chat, agent, "Long.", limits=(20, 30), max_turns=1)
    [request] = play.engine.requests
    assert (len(request.prompt), len(request.earlier[0]), own) == (30, 18, "Lo")


@pytest.mark.parametrize(
    ("ask", "cause"),
    [
        (Ask([]), "list of messages"),
        (Ask([*ASKED, say("assistant", "So")]), "cannot be the assistant's"),
        (Ask([say("narrator", "Once."), *ASKED]), "leaves out a 'narrator'"),
        (Ask([say("user", [{"type": "image_url", "image_url": {}}])]), "only text"),
        (Ask(ASKED, [{"type": "web_search"}]), "function's schema"),
        (Ask(ASKED, max_tokens=0), "above 0"),
    ],
)
def test_what_cannot_be_asked_is_refused_and_costs_no_turn(ask, cause, chat):
    async def agent(talk):
        with pytest.raises(BadAsk, match=cause):
            talk.ask(ask)
        assert (talk.turns, talk.ran_out) == (0, False)

    assert play(chat, agent) == []
