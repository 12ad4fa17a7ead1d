"""The official clients before a real conversation: what they send back keeps the sampled ids."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

from grpojax.chat.requests import Requests
from grpojax.engines.engine import SamplingSettings
from grpojax.rollout.client import Client, Service
from grpojax.rollout.conversation import Conversation
from grpojax.rollout.sampler import Key, Sampler
from tests.chat import Chat
from tests.scripted_engine import ScriptedEngine
from tests.served import AGENTS, REFUSED, on_loop, serving

SAMPLING = SamplingSettings(max_new_tokens=600, prompt_tokens=2000, groups=1, group_size=1)
# No template would write these again as they are: see the spaces, and the escaped letter.
CALLS = {
    "qwen3": '<tool_call>{"arguments":{"days":2,  "city":"Malm\\u00f6"},'
    '"name":"weather"}</tool_call>',
    "qwen3_5_think": "<tool_call><function=weather><parameter=days>2</parameter>"
    "<parameter=city>Malmö</parameter></function></tool_call>",
}


@contextmanager
def playing(chat, turns):
    """Give the access to an episode in which the model says these, and the episode's client."""
    turns = iter(turns)
    engine = ScriptedEngine(lambda *_: chat.tokenizer.encode(next(turns) + "<|im_end|>"))
    engine.publish({}, 0)
    sampler = Sampler(engine, seed=0)
    client = Client(Service(sampler, SAMPLING, 4096, chat.inner.backend_tokenizer), 0, Key(0, 0))
    talk = Conversation(client, Requests(chat.tokenizer, chat.tokenizer.stop_ids(), "auto"), 3)
    sampler.begin(SAMPLING, clients=[0], live=1)
    with ThreadPoolExecutor(1) as pool, serving(talk) as (access, _):
        driving = pool.submit(sampler.finish)
        try:
            yield access, client
        finally:
            on_loop(talk.close)
        driving.result()


@pytest.fixture(scope="module", params=CALLS)
def chat(request, tmp_path_factory):
    made = Chat(tmp_path_factory.mktemp("chat"), request.param)
    made.call = CALLS[request.param]
    made.opening = "" if "think" in request.param else "<think>"
    return made


@pytest.mark.parametrize("agent", AGENTS)
@pytest.mark.parametrize("streams", [False, True])
def test_three_turns_are_one_branch_of_the_sampled_tokens(chat, agent, streams):
    said = [f"Hm. </think>Wait.  {chat.call}", f"</think>{chat.call}{chat.call}", "So.</think>Yes."]
    said = [chat.opening + turn for turn in said]
    with playing(chat, said) as (access, client):
        own = agent(access)
        answers = [own.say(streams) for _ in said]
        own.history.append({"role": "user", "content": "More."})
        with pytest.raises(REFUSED, match="max_turns"):
            own.say(streams)
    call = "weather", {"city": "Malmö", "days": 2}
    trimmed = [(text.strip(), thinking, calls) for text, thinking, calls in answers]
    assert trimmed == [("Wait.", "Hm.", [call]), ("", "", [call, call]), ("Yes.", "So.", [])]
    [branch] = client.branches
    sampled = chat.inner.decode(branch.ids[np.asarray(branch.sampled, bool)])
    assert sampled == "".join(f"{turn}<|im_end|>" for turn in said)
    assert sum(own.usage) == len(branch.prompt) + len(branch.ids)


@pytest.mark.parametrize("agent", AGENTS)
def test_an_agent_goes_on_after_its_context_was_full(chat, agent):
    with playing(chat, [f"{chat.opening}</think>Yes."]) as (access, client):
        own = agent(access)
        own.history.append({"role": "user", "content": "word " * 600})
        with pytest.raises(REFUSED, match=r"context length is 2600|tokens > 2600 maximum"):
            own.say()
        assert not client.branches
        own.history.pop()
        assert own.say()[0] == "Yes."
