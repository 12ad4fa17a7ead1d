"""Every template that TRL ships for our families. What is expected is the template's own text."""

import re

import pytest

from grpojax import Refusal
from grpojax.chat.messages import opens_thinking
from grpojax.chat.parser import Parser
from tests.chat import FAMILIES, WEATHER, Chat, calling, say

WITHOUT_CALLS = r"deepseek|gemma|llama3(_1_v2)?$|mistral(_v\d)?$|olmo3_think|qwen2(_base)?$|smollm2"
ALWAYS_THINKING = r"glm4_7|olmo3_think|qwen3_thinking|qwen3_5_think|qwen3_[68]"
DROPPING_ALL_THINKING = "deepseek_r1_distill"


@pytest.fixture(scope="module", params=FAMILIES)
def chat(request, tmp_path_factory):
    chat = Chat(tmp_path_factory.mktemp("chat"), request.param)
    chat.is_ = lambda pattern: bool(re.match(pattern, request.param))
    return chat


def own_text(chat, messages, **keys):
    keys |= {"date_string": "06 May 2031"} if chat.is_("llama3_2") else {}
    text = chat.inner.apply_chat_template(messages, tokenize=False, **keys)
    return re.sub(r"(?<=Current date: )[\d-]+", "2031-05-06", text)


def test_all_the_families_are_there():
    assert len(FAMILIES) > 30 and {"qwen3_5_think", "olmo3_instruct", "mistral"} < {*FAMILIES}


def test_only_the_answers_that_are_not_marked_off_are_trained_each_with_its_own_end(chat):
    if chat.is_(DROPPING_ALL_THINKING):
        with pytest.raises(Refusal, match="chat template"):
            chat.lessons({"prompt": "A?", "completion": "<think>\nHm.\n</think>\n\nOne."})
        return
    more = {"reasoning": "Hm."} if chat.is_(ALWAYS_THINKING) else {}
    talk = [
        message
        for answer, weight in [("One.", 1), ("Wrong.", 0), ("Two.", 1)]
        for message in (say("user", "A?"), say("assistant", answer, weight=weight, **more))
    ]
    [whole], wanted = chat.lessons({"messages": talk}), own_text(chat, talk)
    if chat.is_("glm"):  # Only the next message's role ends a turn.
        wanted += chat.inner.eos_token
    if chat.is_("gptoss"):  # Each turn ends as a sampled one does.
        wanted = re.sub(r"(One|Wrong)\.", r"\g<0><|return|>", wanted)
    ends = [re.search(rf"{answer}\s*<.*?>", wanted)[0] for answer in ("One.", "Two.")]
    trained = chat.trained({"messages": talk})
    assert [text.endswith(end) for text, end in zip(trained, ends, strict=True)] == [True, True]
    assert "Wrong." in whole and "Wrong." not in "".join(trained)
    assert all(text.count("Hm.") == len(more) for text in trained)
    if "<think>" not in whole:
        assert re.sub("[«»]", "", whole) == wanted.partition(ends[1])[0] + ends[1]


def test_a_call_is_shown_as_the_template_writes_it_or_is_refused(chat):
    def talk(**call):
        return [
            say("user", "A?"),
            say("assistant", "", **call),
            say("tool", "Rain."),
            say("user", "B?"),
        ]

    old = {"name": "weather", "arguments": '{"city": "Lund", "days": 2}'}
    row = {"prompt": talk(function_call=old), "functions": [WEATHER]}
    if chat.is_(WITHOUT_CALLS):
        for refused in (row, {"prompt": row["prompt"]}):
            with pytest.raises(Refusal, match="chat template"):
                chat.prompt(refused)
        return
    plain = talk(tool_calls=calling(city="Lund", days=2))
    assert chat.prompt(row).text == own_text(
        chat, plain, tools=[WEATHER], add_generation_prompt=True
    )


def test_a_trained_call_is_read_back(chat):
    if chat.is_(WITHOUT_CALLS):
        return
    calls = calling(city='a </tool_call> "b"\n<think> {7}', days=2)
    row = {"messages": [say("user", "Hi."), say("assistant", "", tool_calls=calls)]}
    if chat.is_(ALWAYS_THINKING):
        row["messages"][1]["reasoning_content"] = "Hm."
    assert chat.parsed(chat.demonstrated(row)[0].ids) == row["messages"][1]


def test_thinking_that_the_prompt_opens_is_known_as_such(chat):
    prompt = chat.prompt({"prompt": "Answer after\n<think>\nand so on"})
    is_opened = chat.is_(f"{ALWAYS_THINKING}|{DROPPING_ALL_THINKING}$")
    assert opens_thinking(prompt.text, prompt.row.messages) == is_opened
    assert (
        Parser(chat.tokenizer, chat.renderer.closings, None).opens_thinking(prompt.ids) == is_opened
    )
    wanted = {"content": "", "reasoning_content": "12"} if is_opened else {"content": "12"}
    assert chat.parsed("12", None) == {"role": "assistant", **wanted}
