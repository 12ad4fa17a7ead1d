"""Conversations as people save them give one form, or are refused by line and field."""

import csv
import json

import pyarrow
import pyarrow.parquet
import pytest

from grpojax import Refusal
from grpojax.chat.messages import opens_thinking, read_prompt
from grpojax.data.conversations import split
from grpojax.data.prompts import Prompts
from grpojax.runtime.views import View
from tests.chat import WEATHER, Chat, calling, say

LUND = {"city": "Lund"}
CALLED = say("assistant", "", tool_calls=calling(**LUND))
ASKED, ANSWERED = say("user", "A?"), say("assistant", "B.")
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAgAAAAI"


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return Chat(tmp_path_factory.mktemp("chat"), "qwen3")


def saved(folder, suffix, rows, write=json.dumps):
    path = folder / f"rows.{suffix}"
    if suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif suffix == "csv":
        with path.open("w", newline="") as file:
            cells = [[x if isinstance(x, str) else write(x) for x in row.values()] for row in rows]
            csv.writer(file).writerows([[name.title() for name in rows[0]], *cells])
    else:
        path.write_text(json.dumps(rows) if suffix == "json" else "\n".join(map(json.dumps, rows)))
    return path


@pytest.mark.parametrize(
    "message",
    [
        say("assistant", "", function_call={"name": "weather", "arguments": json.dumps(LUND)}),
        say("AI", "", tool_calls=[{"name": "weather", "args": LUND, "type": "tool_call"}]),
        say("assistant", "", tool_calls=[{"name": "weather", "parameters": LUND}], refusal=None),
        say("assistant", "", tool_calls=json.dumps(CALLED["tool_calls"])),
        say("assistant", [{"type": "tool_use", "name": "weather", "input": LUND}]),
        {"from": "function_call", "value": json.dumps({"name": "weather", "arguments": LUND})},
        {"type": "function_call", "name": "weather", "arguments": json.dumps(LUND)},
    ],
)
def test_a_call_has_one_form(message):
    assert {"content": "", **read_prompt([ASKED, message], "prompt")[1]} == CALLED


@pytest.mark.parametrize(
    ("message", "wanted"),
    [
        (say("function", {"é": None}), [say("tool", '{"é": null}')]),
        ({"from": "observation", "value": [1, 2]}, [say("tool", "[1, 2]")]),
        ({"type": "function_call_output", "output": "4"}, [say("tool", "4")]),
        (
            say("user", [{"type": "tool_result", "tool_use_id": "c", "content": "4"}, "So?"]),
            [say("tool", "4", tool_call_id="c"), say("user", "So?")],
        ),
        (say("assistant", "B.", reasoning="Hm."), [ANSWERED | {"reasoning_content": "Hm."}]),
        (
            say("assistant", [{"type": "thinking", "thinking": "Hm."}, {"text": "B."}]),
            [ANSWERED | {"reasoning_content": "Hm."}],
        ),
        ({"role": "model", "parts": [{"text": "B."}]}, [ANSWERED]),
        (say("assistant", None, refusal="B."), [ANSWERED]),
    ],
)
def test_results_and_thinking_have_one_form(message, wanted):
    assert read_prompt([ASKED, message], "prompt")[1:] == wanted


def test_calls_that_are_listed_one_by_one_are_one_turn():
    item = {"type": "function_call", "name": "weather", "arguments": json.dumps(LUND)}
    wanted = [ASKED, ANSWERED | {"tool_calls": calling(**LUND) * 2}]
    assert read_prompt([ASKED, ANSWERED, item, item], "prompt") == wanted


def test_a_system_column_may_have_parts(chat):
    parts = [{"type": "text", "text": "S."}]
    assert "system\nS.<|im_end|>" in chat.prompt({"system": parts, "prompt": "A?"}).text


SHAREGPT = [{"from": "human", "value": 'A?\n\nIt\'s "x", y'}, {"from": "gpt", "value": "B."}]


@pytest.mark.parametrize(
    ("suffix", "write"),
    [("jsonl", None), ("json", None), ("parquet", None), ("csv", json.dumps), ("csv", repr)],
)
@pytest.mark.parametrize(
    "row",
    [
        {"messages": [say("system", "S."), say("user", SHAREGPT[0]["value"]), ANSWERED]},
        {"system": "S.", "conversations": SHAREGPT},
        {"system_prompt": "S.", "prompt": SHAREGPT[0]["value"], "completion": [ANSWERED]},
        {"system": "S.", "instruction": "A?", "input": 'It\'s "x", y', "output": "B."},
    ],
    ids=["openai", "sharegpt", "trl", "alpaca"],
)
def test_each_format_in_each_kind_of_file_teaches_the_same(chat, row, suffix, write, tmp_path):
    assert chat.lessons(saved(tmp_path, suffix, [row | {"enable_thinking": False}], write)) == [
        '<|im_start|>system\nS.<|im_end|>\n<|im_start|>user\nA?\n\nIt\'s "x", y<|im_end|>\n'
        "<|im_start|>assistant\n<think>\n\n</think>\n\n«B.<|im_end|>»"
    ]


def test_alpacas_history_is_context(chat):
    [row] = chat.rows({"instruction": "C?", "input": "", "output": 4, "history": [["A?", "B."]]})
    assert split(row).prompt == [ASKED, ANSWERED, say("user", "C?")]
    assert split(row).columns["completion"] == [say("assistant", "4")]


@pytest.mark.parametrize(
    "mark", [{"weight": 0.0}, {"train": False}, {"trainable": "false"}, {"step_loss_mask": 0}]
)
def test_an_answer_that_is_marked_off_is_only_context(chat, mark):
    wrong = say("assistant", "Wrong.", **mark)
    row = {"messages": [ASKED, wrong, ASKED, ANSWERED, ASKED, wrong], "enable_thinking": False}
    [whole] = chat.lessons(row)
    assert whole.count("Wrong.") == whole.count("«") == 1 and whole.endswith("«B.<|im_end|>»")


def test_a_stored_run_can_tell_rows_whose_prompts_alone_do_not_show_how_they_are_read(chat):
    def read(*answers):
        rows = chat.rows([{"messages": [ASKED, answer, ASKED, ANSWERED]} for answer in answers])
        found = Prompts(View.of(list(map(split, rows))), "", chat.tokenizer, chat.demonstrations)
        return found.digests.first_delicate_row, found.digests.answers

    others = ANSWERED, ANSWERED | {"weight": 0}, say("assistant", "<|im_end|>")
    origins, digests = zip(*(read(ANSWERED, other) for other in others), strict=True)
    assert origins == ("", "rows, row 2", "rows, row 2") and len(set(digests)) == 3


def test_real_nulls_stay_and_arrows_go(chat, tmp_path):
    def row(name, schema, value):
        tool = {"name": "weather", "parameters": {"properties": {name: schema}}}
        called = say("assistant", "", tool_calls=calling(**{name: value}))
        return {"tools": [tool], "messages": [ASKED, called]}

    [text] = chat.lessons(row("city", {"type": "string", "default": None, "title": None}, None))
    assert '{"type": "string", "default": null}' in text and '"arguments": {"city": null}' in text
    rows = [row("city", {"type": "string"}, "Lund"), row("days", {"type": "integer"}, 2)]
    for form in (list, json.dumps, lambda tools: None):
        listed = [one | {"tools": form(one["tools"])} for one in rows]
        padded, wanted = pyarrow.Table.from_pylist(listed).to_pylist(), chat.lessons(listed)
        assert chat.lessons(saved(tmp_path, "parquet", listed)) == wanted
        assert chat.lessons(saved(tmp_path, "jsonl", padded)) == wanted


def test_a_rows_template_arguments_come_before_the_configs(tmp_path):
    chat = Chat(tmp_path, "qwen3_5_nothink", template_args={"enable_thinking": False})
    row = {"prompt": "A?", "completion": [ANSWERED | {"thinking": "Hm."}]}
    with pytest.raises(Refusal, match="`enable_thinking`"):
        chat.trained(row)
    own = row | {"chat_template_kwargs": '{"enable_thinking": true}'}
    assert chat.trained(own) == ["Hm.\n</think>\n\nB.<|im_end|>"]
    with pytest.raises(Refusal, match="reads 'enable_thinking', not 'enable_thinkin'"):
        Chat(tmp_path, "qwen3", template_args={"enable_thinkin": False})
    with pytest.raises(Refusal, match="always opens <think>"):
        Chat(tmp_path, "olmo3_think", template_args={"enable_thinking": False})


def test_a_field_that_only_the_template_knows_is_used(tmp_path, chat):
    row = {"messages": [ASKED, say("assistant", None, function_calls="f(x=1)")]}
    assert Chat(tmp_path, "olmo3_instruct").trained(row) == [
        "<function_calls>f(x=1)</function_calls></s>"
    ]
    with pytest.raises(Refusal, match="leaves 'function_calls' out"):
        chat.trained(row)


def answered(**fields):
    return {"messages": [ASKED, ANSWERED | fields]}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (answered(content=" "), "an answer is empty"),
        (answered(role=""), "has the role ''"),
        (answered(content=[1, 2]), "only text"),
        ({"instruction": "A?", "input": ["a", "b"], "output": "B."}, "'input' must be text"),
        (answered(weight=0), "all the assistant's messages are marked"),
        (answered(weight=0.5), "'weight' in message 2 of 'messages' is 0.5"),
        (answered(weight=1, train=False), "'weight' and 'train' disagree"),
        (answered(train_detail=[{"train": False}]), "leaves 'train_detail' out"),
        (answered(content=[{"text": "B.", "train": False}]), "the field 'train'"),
        (answered(reasoning="a", thinking="b"), "different thinking"),
        (answered(tool_calls=[{"name": "f", "kwargs": LUND}]), "the field 'kwargs'"),
        (answered(tool_calls=[{"name": "f", "arguments": "[1]"}]), "no JSON object"),
        ({"messages": [ASKED | {"context": "C."}, ANSWERED]}, "leaves 'context' out"),
        ({"messages": [ASKED, say("asistant", "C."), ASKED, ANSWERED]}, "of 'asistant'"),
        ({"messages": json.dumps([ASKED, ANSWERED])[:-9]}, "written as text"),
        ({"messages": json.dumps([ASKED, ANSWERED]).replace('"', "”")}, "written as text"),
        ({"messages": json.dumps(answered())}, "list of messages"),
        ({"prompt": json.dumps([ASKED, ASKED])[:-9], "completion": "B."}, "written as text"),
        ({"system": "S.", "messages": [say("system", "T."), ASKED, ANSWERED]}, "`system` column"),
        (answered() | {"enable_thinking": "maybe"}, "`enable_thinking` is 'maybe'"),
        (answered() | {"tools": json.dumps([WEATHER])[:-9]}, "`tools` holds schemas"),
        ({"messages": [ASKED | {"images": [PNG]}, ANSWERED]}, "has 'images'"),
        (answered() | {"x": PNG}, "'x' holds an image"),
        (answered() | {"x": [{"bytes": b"\x89PNG"}]}, "'x' holds an image"),
        (answered() | {"image_url": "https://example.invalid/7"}, "'image_url' holds an image"),
        (answered() | {"screenshot": "['1.png']"}, "'screenshot' holds an image"),
        ({"prompt": "<image>?", "completion": "B.", "x": "a.jpg?w=1"}, "'x' holds an image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_be_lost_is_refused_by_name(chat, row, cause):
    with pytest.raises(Refusal, match=f"row 2.*{cause}"):
        chat.lessons([answered(), row])


def test_what_is_harmless_is_not_refused(chat):
    row = answered(id="1", weight=1, annotations=[], metadata={"by": "me"}, extra={}, audio=None)
    row |= {"file": "a.png", "image": "python:3.12", "extra_info": {"image": PNG}}
    assert chat.lessons(row) == chat.lessons(answered())
    question = json.dumps([ASKED]) + " What is wrong with it?"
    assert chat.rows({"prompt": question})[0].prompt == question


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("Use <think> tags. Q: 2? <think>\n", True),
        ("Assistant: <think> Well,", True),
        ("Q: 2? Use <think> tags.", False),
        ("<|im_start|>assistant\n<think>\n\n</think>\n\n", False),
    ],
)
def test_whether_a_raw_prompt_opens_thinking(text, wanted):
    assert opens_thinking(text) == wanted


def test_a_prefill_may_open_thinking():
    assert opens_thinking("", [ASKED, say("assistant", "<think>a\nb")])
    assert not opens_thinking("", [ASKED, say("assistant", "<think>a</think>")])
