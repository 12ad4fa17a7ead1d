"""The endpoint before a speaker whose turns the test decides, and when they come."""

import asyncio
import gzip
import http.client
import json
import os
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace
from urllib.parse import urlsplit

import aiohttp
import anthropic
import openai
import pytest
from pydantic import BaseModel

from grpojax.chat.asking import BadAsk, ContextFull, OutOfTurns, Reply
from grpojax.chat.messages import read_prompt
from grpojax.errors import Refusal
from grpojax.rollout.endpoint import query, responses, server
from grpojax.runtime.awaiting import begun
from tests.chat import WEATHER, say
from tests.served import (
    AGENTS,
    QUESTION,
    REFUSED,
    ChatAgent,
    MessagesAgent,
    ResponsesAgent,
    on_loop,
    serving,
)
from tests.waiting import soon

ARGUMENTS = [{"city": 'Malmö "S"\n', "days": 2}, {"city": None, "deep": {"a": [1.5, True]}}]
CALLS = [
    {"id": f"call_{n}", "type": "function", "function": {"name": "weather", "arguments": one}}
    for n, one in enumerate(ARGUMENTS)
]
TURNS = {
    "text": say("assistant", " Kallt 🥶\n\ndata: [DONE]\n"),
    "nothing": say("assistant", ""),
    "only thinking": say("assistant", "", reasoning_content="Hm."),
    "only calls": say("assistant", "", tool_calls=CALLS),
    "everything": say("assistant", "Wait.\n", reasoning_content="Hm.", tool_calls=CALLS),
}
PATHS = ["chat/completions", "responses", "messages"]
BODY = {"messages": [QUESTION], "input": [QUESTION]}
each_api = pytest.mark.parametrize("agent", AGENTS)
each_way = pytest.mark.parametrize("streams", [False, True])


class Speaker:
    """Answers at once, unless it `holds` its turns."""

    def __init__(self):
        self.reply = Reply("r", TURNS["text"], "stop", 11, 7)
        self.asks, self.turns, self.holds, self.problem = [], [], False, None

    def ask(self, ask):
        self.count(ask)
        self.asks.append(replace(ask, messages=read_prompt(ask.messages, "messages", True)))
        self.turns.append(asyncio.get_running_loop().create_future())
        if not self.holds:
            self.finish()
        return self.turns[-1]

    def count(self, ask):
        if self.problem:
            raise self.problem
        return 10 * len(ask.messages) + len(ask.tools)

    def finish(self):
        for number, turn in enumerate(self.turns):
            if not turn.done():
                turn.set_result(replace(self.reply, id=f"r{number}"))

    def wait_for(self, turns):
        assert soon(lambda: len(self.turns) >= turns)


@pytest.fixture
def episode():
    query.warn_once.cache_clear()
    with serving(speaker := Speaker()) as (access, end):
        yield SimpleNamespace(speaker=speaker, access=access, end=end)


def connect(access, path, body, method="POST", **headers):
    connection = http.client.HTTPConnection(urlsplit(access.base_url).netloc, timeout=30)
    body = json.dumps(body) if isinstance(body, dict) else body
    headers = {"Authorization": f"Bearer {access.api_key}"} | headers
    connection.request(method, f"/v1/{path}", body, headers)
    return closing(connection)


def send(*arguments, **keys):
    with connect(*arguments, **keys) as connection:
        response = connection.getresponse()
        return response.status, json.loads(response.read())


@each_api
@each_way
@pytest.mark.parametrize("turn", TURNS.values(), ids=TURNS)
def test_a_turn_reaches_the_client_and_comes_back_as_it_was(episode, agent, streams, turn):
    episode.speaker.reply = replace(episode.speaker.reply, message=turn)
    client, calls = agent(episode.access), turn.get("tool_calls", [])
    called = [("weather", one) for one in ARGUMENTS] if calls else []
    assert client.say(streams) == (turn["content"], turn.get("reasoning_content", ""), called)
    assert client.usage == (11, 7)
    reasons = {ChatAgent: ("stop", "tool_calls"), MessagesAgent: ("end_turn", "tool_use")}
    assert client.reason == reasons.get(agent, ["completed"] * 2)[bool(calls)]
    client.say(streams)
    ask = episode.speaker.asks[1]
    system, question, back, *results = ask.messages
    assert [system, question, {"content": ""} | back] == [
        say("system", "Be brief."),
        QUESTION,
        turn,
    ]
    assert results == [say("tool", "Yes.", tool_call_id=call["id"]) for call in calls]
    assert json.dumps(ask.tools) == json.dumps([WEATHER])


@each_way
def test_every_field_that_the_clients_types_require_is_there(episode, streams):
    episode.speaker.reply = replace(episode.speaker.reply, message=TURNS["everything"])
    for agent in AGENTS:
        agent(episode.access, _strict_response_validation=True).say(streams)
    assert len(episode.speaker.asks) == 3


@pytest.mark.parametrize("agent", [ChatAgent, ResponsesAgent])
def test_half_a_character_in_a_calls_arguments_can_be_sent_back(episode, agent):
    call = CALLS[0] | {"function": {"name": "weather", "arguments": {"city": "\ud83e"}}}
    turn = say("assistant", "Wait.", tool_calls=[call])
    episode.speaker.reply, client = (
        replace(episode.speaker.reply, message=turn),
        agent(episode.access),
    )
    client.say()
    client.say()
    assert episode.speaker.asks[1].messages[2] == turn


def test_limits_and_stop_strings_hold(episode):
    speaker, (chat, response, message) = episode.speaker, [x(episode.access) for x in AGENTS]
    speaker.reply = replace(speaker.reply, finish_reason="length")
    chat.say(max_tokens=5, stop="END", temperature=0)
    chat.say(max_completion_tokens=6, stop=["a", "b"])
    response.say(max_output_tokens=7)
    message.say(max_tokens=8, stop_sequences=["END"])
    limits = [(ask.max_tokens, list(ask.stop)) for ask in speaker.asks]
    assert limits == [(5, ["END"]), (6, ["a", "b"]), (7, []), (8, ["END"])]
    assert (chat.reason, response.reason, message.reason) == ("length", "incomplete", "max_tokens")
    assert response.answer.incomplete_details.reason == "max_output_tokens"
    speaker.reply = replace(speaker.reply, finish_reason="stop", stop_string="END")
    message.say(True)
    assert (message.reason, message.answer.stop_sequence) == ("stop_sequence", "END")


def test_a_request_turns_thinking_on_or_off(episode):
    episode.speaker.reply = replace(episode.speaker.reply, message=TURNS["everything"])
    chat, response, message = (agent(episode.access) for agent in AGENTS)
    chat.say()
    chat.say(reasoning_effort="none")
    chat.say(extra_body={"chat_template_kwargs": {"style": "terse"}})
    response.say(reasoning={"effort": "high"})
    assert not message.say(thinking={"type": "disabled"})[1]
    message.say(thinking=anthropic.omit)
    assert message.answer.content[0].text == "Wait.\n"
    on, off = {"enable_thinking": True}, {"enable_thinking": False}
    asked = [ask.template_args for ask in episode.speaker.asks]
    assert asked == [{}, off, {"style": "terse"}, on, off, {}]


def test_models_are_listed_and_tokens_counted_without_a_turn(episode):
    ours, theirs = ChatAgent(episode.access).api, MessagesAgent(episode.access).api
    for api in (ours, theirs):
        assert [model.id for model in api.models.list()] == ["grpojax"]
        assert api.models.retrieve("some/name").id == "some/name"
    assert ours.responses.input_tokens.count(input="Hi", instructions="Do.").input_tokens == 20
    assert theirs.beta.messages.count_tokens(model="m", messages=[QUESTION]).input_tokens == 10
    assert not episode.speaker.asks


def test_a_response_goes_on_from_an_earlier_one_with_the_same_key(episode, monkeypatch):
    monkeypatch.setattr(responses, "KEPT_RESPONSES", 2)
    episode.speaker.reply = replace(episode.speaker.reply, message=TURNS["everything"])
    client = ResponsesAgent(episode.access)
    client.say()
    first, results, whole = client.answer.id, client.results, list(client.history)
    client.say(input=results, previous_response_id=first, instructions="New.", store=False)
    unstored = client.answer.id
    client.say(input=whole, instructions="New.")
    assert episode.speaker.asks[1] == episode.speaker.asks[2]
    client.say()
    for gone in (first, unstored):
        with pytest.raises(openai.BadRequestError) as caught:
            client.say(previous_response_id=gone)
        assert caught.value.code == "previous_response_not_found"


def test_claude_codes_billing_line_and_late_instructions_leave_one_system_message(episode):
    system = ["x-anthropic-billing-header: cc_version=2; cch=9f1;", "You code.", "Be brief."]
    cached = {"type": "text", "cache_control": {"type": "ephemeral"}}
    body = {
        "system": [cached | {"text": text} for text in system],
        "messages": [QUESTION, say("system", "There are agents.")],
    }
    assert send(episode.access, "messages?beta=true", body)[0] == 200
    assert episode.speaker.asks[0].messages == [
        say("system", "You code.\n\nBe brief."),
        QUESTION,
        say("user", "There are agents."),
    ]


def test_a_tool_choice_decides_what_is_shown_and_says_once_that_it_forces_nothing(episode, caplog):
    tools = [WEATHER, {"type": "function", "function": {"name": "clock"}}]
    for choice in ("required", "none", {"type": "function", "function": {"name": "clock"}}):
        ChatAgent(episode.access).say(tools=tools, tool_choice=choice)
    shown = [[tool["function"]["name"] for tool in ask.tools] for ask in episode.speaker.asks]
    assert shown == [["weather", "clock"], [], ["clock"]]
    assert caplog.text.count("may answer without one") == 1


def test_a_hosted_tool_among_functions_is_left_out_with_a_warning(episode, caplog):
    tools = [{"type": "web_search"}, {"type": "function", **WEATHER["function"]}]
    ResponsesAgent(episode.access).say(tools=tools)
    assert episode.speaker.asks[0].tools == [WEATHER] and "left out" in caplog.text


def test_a_schema_for_the_answer_is_shown_to_the_model(episode, caplog):
    class Forecast(BaseModel):
        degrees: int

    speaker, ours = episode.speaker, ChatAgent(episode.access).api
    speaker.reply = replace(speaker.reply, message=say("assistant", '{"degrees": -3}'))
    keys = {"model": "m", "messages": [QUESTION], "max_tokens": 9}
    parsed = [
        ours.chat.completions.parse(**keys, response_format=Forecast).choices[0].message.parsed,
        ours.responses.parse(model="m", input="Hi", text_format=Forecast).output_parsed,
        MessagesAgent(episode.access)
        .api.messages.parse(**keys, output_format=Forecast)
        .parsed_output,
    ]
    assert parsed == [Forecast(degrees=-3)] * 3
    assert all('"degrees"' in ask.messages[0]["content"] for ask in speaker.asks)
    assert caplog.text.count("may write something else") == 1


@each_api
@each_way
def test_a_refusal_has_the_form_that_harnesses_look_for(episode, agent, streams):
    client, speaker = agent(episode.access), episode.speaker
    speaker.problem = ContextFull(4100, 4096)
    with pytest.raises(REFUSED) as caught:
        client.say(streams)
    if agent is MessagesAgent:
        message = "prompt is too long: 4100 tokens > 4096 maximum"
        error = {"type": "invalid_request_error", "message": message}
        assert caught.value.body == {"type": "error", "error": error}
    else:
        assert caught.value.code == "context_length_exceeded"
        assert "This model's maximum context length is 4096 tokens" in caught.value.message
    for speaker.problem in (OutOfTurns("No turn is left."), BadAsk("The template says no.")):
        with pytest.raises(REFUSED, match=str(speaker.problem)):
            client.say(streams)


IMAGE = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        ("chat/completions", {"n": 2}, "`n`"),
        ("chat/completions", {"messages": None}, "`messages` is missing"),
        ("chat/completions", {"messages": ["Hi"]}, "`messages` holds 'Hi'"),
        ("chat/completions", {"messages": [{"content": "Hi"}]}, "`role`"),
        ("chat/completions", {"messages": [say("user", [{"type": "image_url"}])]}, "only text"),
        ("chat/completions", {"max_tokens": 0}, "greater than 0"),
        ("chat/completions", {"stop": [1]}, "`stop`"),
        ("chat/completions", {"stop": ["a"] * 65}, "at most 64"),
        ("chat/completions", {"stream": "yes"}, "`stream`"),
        ("chat/completions", {"tools": [{"function": {}}]}, "`name`"),
        ("chat/completions", {"tool_choice": {"type": "allowed_tools"}}, "`tool_choice`"),
        ("chat/completions", {"functions": [{"name": "f"}]}, "`functions`"),
        ("responses", {"input": [{"type": "item_reference", "id": "x"}]}, "item_reference"),
        ("responses", {"input": [say("user", [{"type": "input_image"}])]}, "only text"),
        ("responses", {"conversation": "c"}, "`conversation`"),
        ("responses", {"tool_choice": {"type": "function", "name": "f"}}, "not among"),
        ("messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "only functions"),
        ("messages", {"messages": [say("user", [IMAGE])]}, "only text"),
        (
            "messages",
            {"messages": [say("user", [{"type": "tool_result", "content": [IMAGE]}])]},
            "only text",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(episode, path, fields, cause):
    status, answer = send(episode.access, path, BODY | fields)
    assert status == 400 and cause in answer["error"]["message"]
    assert not episode.speaker.asks


@pytest.mark.parametrize("path", PATHS)
def test_a_bad_key_or_body_gets_its_status_and_changes_nothing(episode, path, caplog):
    caplog.set_level("DEBUG")
    access, text = episode.access, json.dumps(BODY)
    broken = [b"", b"[]", text[:-1], b"[" * 100_000, text.encode().replace(b"cold", b"\xff")]
    broken += [text.replace("cold", r"\ud800"), text[:-1] + ', "top_p": NaN}']
    assert [send(access, path, body)[0] for body in broken] == [400] * len(broken)
    over = server.MAX_BODY_BYTES + 1
    assert send(access, path, b"", **{"Content-Length": str(over)})[0] == 413  # None is sent.
    assert send(access, path, iter([b" " * over]))[0] == 413
    assert (
        send(access, path, gzip.compress(b" " * over, 1), **{"Content-Encoding": "gzip"})[0] == 413
    )
    assert send(access, path, b"no gzip", **{"Content-Encoding": "gzip"})[0] == 400
    assert send(access, path, BODY, "GET")[0] == 405
    assert send(access, "embeddings", BODY)[0] == 404
    assert send(replace(access, api_key="sk-wrong"), path, BODY)[0] == 401
    assert send(access, "models", None, "GET", Authorization="")[0] == 401
    with connect(access, path, BODY, Authorization=f"Bearer {access.api_key}\0") as connection:
        assert connection.getresponse().status == 400
    assert not episode.speaker.asks
    assert send(access, path, BODY)[0] == 200
    episode.end()
    status, answer = send(access, path, BODY)
    kind = "authentication_error" if path == "messages" else "invalid_request_error"
    assert (status, answer["error"]["type"], len(episode.speaker.asks)) == (401, kind, 1)
    assert access.api_key not in caplog.text + repr(access) + json.dumps(answer)


def test_an_episode_that_ends_while_a_body_arrives_gets_no_turn(episode):
    def slowly():
        yield b" "
        assert send(episode.access, "models", None, "GET")[0] == 200
        episode.end()
        yield json.dumps(BODY).encode()

    assert send(episode.access, "responses", slowly())[0] == 401
    assert not episode.speaker.asks


@each_api
@each_way
def test_a_turn_may_take_longer_than_the_client_waits(episode, agent, streams, monkeypatch):
    monkeypatch.setattr(server, "KEEP_ALIVE_SECONDS", 0.02)
    client = agent(episode.access, max_retries=0)
    client.say(streams)  # The library loads its types.
    client.api, episode.speaker.holds = client.api.with_options(timeout=1), True
    with ThreadPoolExecutor() as pool:
        said = pool.submit(client.say, streams)
        episode.speaker.wait_for(2)
        time.sleep(1.3)
        on_loop(episode.speaker.finish)
        assert said.result()[0] == TURNS["text"]["content"]


@pytest.mark.parametrize("has_headers", [False, True])
@pytest.mark.parametrize("is_whole", [False, True])
def test_a_retry_gets_the_turn_that_was_begun(episode, monkeypatch, has_headers, is_whole):
    monkeypatch.setattr(server, "KEEP_ALIVE_SECONDS", 0.02 if has_headers else 60)
    access, speaker = episode.access, episode.speaker
    speaker.holds = True
    with connect(access, "messages", BODY | {"stream": True}) as connection:
        speaker.wait_for(1)
        if has_headers:
            connection.getresponse().close()
    send(access, "models", None, "GET")  # By now the server has seen the client leave.
    speaker.holds = False
    if is_whole:
        on_loop(speaker.finish)
    with connect(access, "messages", BODY) as connection:
        send(access, "models", None, "GET")
        on_loop(speaker.finish)
        assert json.loads(connection.getresponse().read())["id"] == "msg_r0"
    assert send(access, "messages", BODY)[1]["id"] == "msg_r1"


@pytest.mark.parametrize("has_headers", [False, True])
@pytest.mark.parametrize("status", [401, 500])
def test_a_client_learns_why_its_turn_never_came(episode, monkeypatch, has_headers, status):
    monkeypatch.setattr(server, "KEEP_ALIVE_SECONDS", 0.02 if has_headers else 60)
    episode.speaker.holds = True
    with connect(episode.access, "responses", BODY) as connection:
        episode.speaker.wait_for(1)
        [turn], early = episode.speaker.turns, has_headers and connection.getresponse()
        if status == 401:
            episode.end()
            on_loop(turn.cancel)
        else:
            on_loop(turn.set_exception, RuntimeError("The engine died."))
        if early:
            with pytest.raises(http.client.IncompleteRead):
                early.read()
            assert send(episode.access, "responses", BODY)[0] == status
        else:
            assert connection.getresponse().status == status


def test_a_thousand_equal_requests_wait_at_once_on_no_further_thread():
    async def ask_all(access):
        url, key = f"{access.base_url}/responses", {"x-api-key": access.api_key}
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            sent = await asyncio.gather(
                *(session.post(url, json=BODY, headers=key) for _ in range(1000))
            )
            return {(await one.json())["id"] for one in sent}

    speaker, limits = Speaker(), resource.getrlimit(resource.RLIMIT_NOFILE)
    speaker.holds = True
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        with serving(speaker) as (access, _):
            threads = set(threading.enumerate())
            answers = begun(ask_all(access), "episodes")
            speaker.wait_for(1000)
            assert set(threading.enumerate()) <= threads
            on_loop(speaker.finish)
            assert len(answers.result(60)) == 1000
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_users_proxy_is_not_sent_the_requests(monkeypatch):
    with serving(Speaker()) as (proxy, _):  # It knows no key of the other's.
        own = {"HTTP_PROXY": proxy.base_url.removesuffix("/v1"), "NO_PROXY": "example.test"}
        monkeypatch.setattr(os, "environ", own)
        with serving(Speaker()) as (access, _):
            assert ChatAgent(access, max_retries=0).say()[0] == TURNS["text"]["content"]
    assert own["NO_PROXY"] == "example.test,127.0.0.1"


def test_it_listens_on_loopback_and_names_a_port_that_is_taken(episode):
    url = urlsplit(episode.access.base_url)
    assert url.hostname == "127.0.0.1"
    with pytest.raises(Refusal, match=f"port {url.port}"), serving(Speaker(), port=url.port):
        pass
