"""Harmony, and the calls of GLM, Mistral and OLMo, as the templates and the models write them."""

import pytest

from grpojax.chat.parser import Parser
from tests.chat import WEATHER, Chat, calling, say

ODD = 'a, b) </tool_call> "c"\n</function_calls> [TOOL_CALLS] <|end|> \\ é 😀'
LISTS_ITS_CALLS = (
    "{% for m in messages %}{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]"
    "{% elif m.tool_calls %}[TOOL_CALLS][{% for c in m.tool_calls %}"
    "{% if c.id|length != 9 %}{{ raise_exception('No id.') }}{% endif %}"
    "{{ dict(c.function, id=c.id)|tojson }}{{ ', ' if not loop.last }}{% endfor %}]</s>"
    "{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.content }} for {{ m.tool_call_id }}"
    "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)
"""It asks of calls what the templates of Mistral 7B and Nemo do, which TRL does not ship."""
THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
CALLING = "<|channel|>commentary to=functions.weather"
DAYS = "<arg_key>days</arg_key><arg_value>2</arg_value>"


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    made, special = {}, {"gptoss": ["<|constrain|>"]}

    def get(name):
        if name not in made:
            made[name] = Chat(tmp_path_factory.mktemp("chat"), name, special.get(name, ()))
        return made[name]

    return get


def functions(message):
    return [call["function"] for call in message.get("tool_calls", ())]


@pytest.mark.parametrize(
    "name", ["gptoss", "glm4moe", "glm4_7", "mistral_medium_3_5", "olmo3_instruct", "listed"]
)
def test_calls_and_thinking_round_trip_and_a_result_follows(name, chats):
    chat = chats(LISTS_ITS_CALLS if name == "listed" else name)
    calls = calling(city=ODD, days=2)
    if name != "gptoss":  # Its turn ends with its one call.
        calls += calling() + calling(city="7")
    thinks = {} if name in ("olmo3_instruct", "listed") else {"reasoning_content": "Hm."}
    message = say("assistant", "", tool_calls=calls, **thinks)
    [shown] = chat.demonstrated({"messages": [say("user", "Hi."), message]})
    found = chat.parsed(shown.ids)
    assert functions(found) == functions(message)
    assert found | {"tool_calls": calls} == message

    [row] = chat.rows({"prompt": "Hi."})
    closing, text = chat.renderer.between(row, [found, say("tool", "Rain.", name="weather")])
    assert "Rain." in text and closing in chat.renderer.closings


@pytest.mark.parametrize(
    ("name", "turn"),
    [
        ("gptoss", CALLING + ' <|constrain|>json<|message|>{"days": 2}'),
        ("gptoss", THOUGHT + CALLING + '<|message|>{"days": "2"}'),
        ("glm4moe", f"<tool_call>weather\n{DAYS}</tool_call>"),
        ("mistral_medium_3_5", '[TOOL_CALLS]weather[CALL_ID]abc123XYZ[ARGS]{"days": 2}'),
        ("mistral_medium_3_5", '[TOOL_CALLS] [{"name": "weather", "arguments": {"days": 2}}]'),
        ("olmo3_instruct", "<function_calls>\nweather( days = '2' )\n</function_calls>"),
    ],
)
def test_other_spellings_of_a_call_are_read(name, turn, chats):
    assert functions(chats(name).parsed(turn)) == [{"name": "weather", "arguments": {"days": 2}}]


@pytest.mark.parametrize(
    ("name", "turn"),
    [
        ("gptoss", ' to=functions.weather<|channel|>commentary<|message|>{"days": 2'),
        ("gptoss", ' to=functions.weather<|channel|>commentary<|message|>{"days": 2, "days": 3}'),
        ("gptoss", " to=python<|channel|>analysis<|message|>print(1)"),
        ("gptoss", '<|channel|>final<|message|>to=functions.weather {"days": 2}'),
        ("glm4moe", "<tool_call>weather<arg_key>days</arg_key><arg_value>2</tool_call>"),
        ("glm4moe", f"<tool_call>weather{DAYS}{DAYS}</tool_call>"),
        ("glm4moe", "<think><tool_call>weather</tool_call></think>"),
        ("mistral_medium_3_5", "[TOOL_CALLS]weather[ARGS][2]"),
        ("mistral_medium_3_5", "[TOOL_CALLS][]"),
        ("mistral_medium_3_5", "[THINK][TOOL_CALLS]weather[ARGS]{}[/THINK]"),
        ("olmo3_instruct", "<function_calls>weather(2)</function_calls>"),
        ("olmo3_instruct", "<function_calls>weather(days=1, days=2)</function_calls>"),
        ("olmo3_instruct", "<function_calls>weather(days=len('a'))</function_calls>"),
        ("olmo3_instruct", '<function_calls>weather(city="Lund)</function_calls>'),
        ("olmo3_instruct", "<function_calls>weather()"),
    ],
)
def test_what_is_malformed_or_only_thought_is_no_call(name, turn, chats):
    assert "tool_calls" not in chats(name).parsed(turn)


@pytest.mark.parametrize(
    ("name", "turn", "text", "answer"),
    [
        ("gptoss", f"{THOUGHT}<|channel|>final<|message|>12", "<think>Hm.</think>12", "12"),
        ("gptoss", "<|channel|>analysis<|message|>Hm.", "<think>Hm.", ""),
        ("mistral_medium_3_5", "[THINK]Hm.[/THINK]12", "<think>Hm.</think>12", "12"),
        ("gemma4", "<|channel>thought\nHm.<channel|>12", "<think>Hm.</think>12", "12"),
    ],
)
def test_rewards_and_messages_get_the_thinking_apart_from_the_answer(
    name, turn, text, answer, tmp_path
):
    chat = Chat(tmp_path, name, ["<|channel>", "<channel|>"] if name == "gemma4" else ())
    assert chat.tokenizer.decode([chat.ids(turn)]) == [text]
    parser = Parser(chat.tokenizer, chat.renderer.closings, None)
    found = parser.parse(chat.prompt({"prompt": "Hi."}).ids, chat.ids(turn), [WEATHER])
    assert found == say("assistant", answer, reasoning_content="Hm.")


def test_a_turn_in_harmony_goes_on_after_its_thinking(chats):
    assert sorted(chats("gptoss").renderer.closings) == ["<|call|>", "<|return|>"]


def test_a_result_gets_the_id_of_its_call_where_the_template_demands_one(chats):
    calls = [*calling(), calling()[0] | {"id": "abc123XYZ"}, calling()[0] | {"id": "call_3"}]
    results = [say("tool", "A"), say("tool", "C", tool_call_id="call_3")]
    results.append(say("tool", "B", tool_call_id="abc123XYZ"))
    talk = [say("user", "Hi."), say("assistant", "", tool_calls=calls), *results]
    text = chats(LISTS_ITS_CALLS).prompt({"prompt": talk}).text
    assert text.split("[TOOL_RESULTS]")[1:] == [
        "A for call00001",
        "C for call00003",
        "B for abc123XYZ",
    ]
