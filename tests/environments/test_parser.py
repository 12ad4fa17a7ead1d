"""A turn's text, thinking and calls. No call is run with other arguments than the model wrote."""

import json

import pytest

from tests import tiny
from tests.chat import WEATHER, Chat, calling, say


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    names = {"hermes": "qwen3", "llama": "llama3_1", "xml": "qwen3_coder"}
    return {key: Chat(tmp_path_factory.mktemp(key), name) for key, name in names.items()}


def hermes(inside):
    return f"<tool_call>\n{inside}\n</tool_call>"


def xml(*lines):
    return hermes("\n".join(["<function=weather>", *lines, "</function>"]))


LUND, CITY, DAYS, END = '{"city": "Lund"}', "<parameter=city>", "<parameter=days>", "</parameter>"
SOUND = hermes(f'{{"name": "weather", "arguments": {LUND}}}')


@pytest.mark.parametrize("form", ["hermes", "llama"])
@pytest.mark.parametrize(
    "written",
    [
        f'{{"name": "weather", "parameters": {LUND}}}',
        f'{{"arguments": {LUND}, "name": "weather"}}',
        f'{{"type": "function", "name": "weather", "parameters": {LUND}}}',
        f'{{"type": "function", "function": {{"name": "weather", "args": {json.dumps(LUND)}}}}}',
    ],
)
def test_the_order_and_the_usual_names_of_keys_mean_nothing(chats, form, written):
    turn = hermes(written) if form == "hermes" else "<|python_tag|>" + written
    assert chats[form].parsed(turn) == say("assistant", "", tool_calls=calling(city="Lund"))


@pytest.mark.parametrize(
    ("form", "turn"),
    [
        ("hermes", hermes('{"name": "weather", "city": "Lund"}')),
        ("hermes", hermes(f'{{"name": "weather", "arguments": {{}}, "parameters": {LUND}}}')),
        ("hermes", hermes('{"name": "weather", "arguments": {"city": "a", "city": "b"}}')),
        ("hermes", hermes('{"name": "weather", "arguments": ["Lund"]}')),
        ("hermes", hermes('{"name": "weather", "arguments": {"days": NaN}}')),
        ("hermes", hermes(f'{{"name": "weather", "arguments": {{}}}} {LUND}')),
        ("hermes", SOUND + SOUND.removesuffix("</tool_call>")),
        ("llama", '{"name": "Ada"}'),
        ("llama", f'Write {{"name": "weather", "parameters": {LUND}}} for that.'),
        ("llama", f'{{"name": "a", "parameters": {{"name": "weather", "parameters": {LUND}}}'),
        ("xml", xml(CITY, "Lund")),
        ("xml", xml(CITY, "Lund", DAYS, "2", END)),
        ("xml", xml(f"{CITY}Lund{DAYS}2{END}")),
        ("xml", xml(CITY, "Lund") + xml(CITY, "Oslo", END)),
        ("xml", xml(CITY, "Lund", END, CITY, "Oslo", END)),
        ("xml", xml("<city>Lund</city>")),
        ("xml", xml(LUND)),
    ],
)
def test_a_malformed_call_is_text(chats, form, turn):
    assert chats[form].parsed(turn) == say("assistant", turn)


@pytest.mark.parametrize(
    "city", ["a </tool_call> b", "a </parameter> b", "use <parameter=x>", " 12\n", "<think>", ""]
)
def test_an_argument_may_hold_tags(chats, city):
    written = hermes(json.dumps({"name": "weather", "arguments": {"city": city}}))
    assert chats["hermes"].parsed(written)["tool_calls"] == calling(city=city)
    assert chats["xml"].parsed(xml(CITY, city, END))["tool_calls"] == calling(city=city)


@pytest.mark.parametrize(
    ("schema", "text", "wanted"),
    [
        ({"type": "integer"}, "3.0", 3),
        ({"type": "integer"}, "3.5", "3.5"),
        ({"type": "number"}, "inf", "inf"),
        ({"type": "boolean"}, "True", True),
        ({"type": "string"}, "null", "null"),
        ({"type": "integer", "nullable": True}, "None", None),
        ({"anyOf": [{"type": "array"}, {"type": "null"}]}, '[1, "a"]', [1, "a"]),
        ({"type": "object"}, "[1]", "[1]"),
    ],
)
def test_xmls_texts_get_the_types_of_the_schema(chats, schema, text, wanted):
    tool = {"name": "weather", "parameters": {"properties": {"city": schema}}}
    [call] = chats["xml"].parsed(xml(CITY, text, END), tools=[tool])["tool_calls"]
    assert repr(call["function"]["arguments"]["city"]) == repr(wanted)


@pytest.mark.parametrize(
    ("turn", "wanted"),
    [
        (f"A.\n{SOUND}\nB.", {"content": "A.\nB.", "tool_calls": calling(city="Lund")}),
        (
            "A. <think>x</think> B.<think>y</think>",
            {"content": "A. B.", "reasoning_content": "x\ny"},
        ),
        ("<think>x</think><tool_call>{", {"content": "<tool_call>{", "reasoning_content": "x"}),
    ],
)
def test_no_piece_of_a_turn_is_lost(chats, turn, wanted):
    assert chats["hermes"].parsed(turn) == {"role": "assistant", **wanted}


LEAVING_CALLS = "{{ tools | tojson if tools }}" + tiny.TEMPLATE


def test_a_template_may_leave_calls_to_the_text(tmp_path):
    chat = Chat(tmp_path, LEAVING_CALLS)
    message, row = (
        chat.parsed(SOUND, "hermes"),
        chat.prompt({"prompt": "?", "tools": [WEATHER]}).row,
    )
    reply = chat.renderer.reply(row, [message, say("tool", "Rain.")], -1).ids
    assert chat.inner.decode(reply) == "<|im_end|><|im_start|>tRain.<|im_end|><|im_start|>a"

    chat = Chat(tmp_path, "Write calls in <tool_call>." + LEAVING_CALLS)
    assert chat.parsed(SOUND) == message
    assert chat.trained({"prompt": "?", "completion": [message]}) == [SOUND + "<|im_end|>"]


def test_a_tokenizers_own_response_template_reads_what_ours_cannot(tmp_path):
    calls = "{% for c in m.tool_calls or [] %}(({{ c.function | tojson }})){% endfor %}"
    chat = Chat(tmp_path, LEAVING_CALLS.replace("{{ m.content }}", "{{ m.content }}" + calls))
    transform = {"type": "function", "function": "{content}"}
    read = {"open": "((", "close": "))", "repeats": True, "content": "json", "transform": transform}
    fields = {"content": {"close": "<|im_end|>"}, "tool_calls": read}
    chat.inner.response_template = {"start_anchor": "<|im_start|>a", "fields": fields}
    turn = f'A. (({{"name": "weather", "parameters": {LUND}}})) B.<|im_end|>'
    assert chat.parsed(chat.ids(turn)) == say(
        "assistant", "A.\nB.", tool_calls=calling(city="Lund")
    )
