from datetime import date

import numpy as np
import pytest

from grpojax import Refusal
from grpojax.chat.tokenizer import Tokenizer
from grpojax.config.sections import DataConfig
from grpojax.data.rows import read_rows
from tests import tiny

PREFILLED = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "so"}]


def load(folder, **keys):
    return Tokenizer(folder, DataConfig(train="", **keys), date(2031, 5, 6))


def render(folder, *prompts, **keys):
    rows = read_rows([{"prompt": p} for p in prompts], "rows", DataConfig(train=""))
    return load(folder, **keys).prompts(rows, "rows")


def with_template(folder, template):
    tiny.save_tokenizer(folder, template)
    return folder


def turns(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


@pytest.mark.parametrize(
    ("prompt", "keys", "wanted"),
    [
        ("hi", {}, "<|im_start|>uhi<|im_end|><|im_start|>a"),
        ("hi", {"chat": False}, "hi"),
        (
            "hi",
            {"system_prompt": "be", "template_args": {"opening": "x"}},
            "<|im_start|>sbe<|im_end|><|im_start|>uhi<|im_end|><|im_start|>ax",
        ),
        (turns(("Human ", "hi")), {}, "<|im_start|>uhi<|im_end|><|im_start|>a"),
        (
            turns(("user", [{"type": "text", "text": "h"}, {"type": "text", "text": "i"}])),
            {},
            "<|im_start|>uhi<|im_end|><|im_start|>a",
        ),
        (str(turns(("user", "hi"))), {}, "<|im_start|>uhi<|im_end|><|im_start|>a"),
        ('[{"role": "user", "content": "hi"}]', {}, "<|im_start|>uhi<|im_end|><|im_start|>a"),
        (
            "<|im_start|>uhi<|im_end|><|im_start|>aso",
            {},
            "<|im_start|>uhi<|im_end|><|im_start|>aso",
        ),
        (PREFILLED, {"prefill": True}, "<|im_start|>uhi<|im_end|><|im_start|>aso"),
    ],
)
def test_rendering(models, prompt, keys, wanted):
    from transformers import AutoTokenizer

    [found] = render(models(), prompt, **keys)
    assert (found.text, list(found.ids)) == (
        wanted,
        AutoTokenizer.from_pretrained(models()).encode(wanted),
    )


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (PREFILLED, r"data\.prefill"),
        (turns(("User", "hi"), ("Assistant", "4")), r"data\.prefill"),
        (turns(("human", "hi"), ("gpt", "4")), r"data\.prefill"),
        (turns(("user", None)), "message 1 of 'prompt' is empty"),
        (turns(("system", "be"), ("user", " ")), "message 2 of 'prompt' is empty"),
        (turns(("user", [])), "is empty"),
        (turns(("user", float("nan"))), "holds nan"),
        (turns(("system", "")), "every message"),
        (turns(("user", [{"type": "image"}, {"type": "text", "text": "hi"}])), "0 images"),
        (str(turns(("system", "be"), ("user", "hi"))).replace("}, {", "}\n {"), "written as text"),
    ],
)
def test_a_prompt_that_would_reach_the_model_changed_is_refused(models, prompt, message):
    with pytest.raises(Refusal, match=f"row 2: .*{message}"):
        render(models(), "fine", prompt)


@pytest.mark.parametrize(
    ("shown", "prompt", "keys"),
    [
        ("m.content if m.role == 'user'", turns(("developer", "hi"), ("user", "hi")), {}),
        ("m.content if m.role == 'user'", "hi", {"system_prompt": "be"}),
        ("m.content if loop.last", turns(("user", "1"), ("assistant", "1"), ("user", "1")), {}),
        ("m.content[:20]", "a question that goes on for long", {}),
    ],
)
def test_a_message_that_the_template_drops_is_refused(tmp_path, shown, prompt, keys):
    folder = with_template(tmp_path, "{% for m in messages %}{{ " + shown + " }}.{% endfor %}")
    with pytest.raises(Refusal, match="row 2: the chat template leaves"):
        render(folder, turns(("system", ""), ("user", "hi")), prompt, **keys)


def test_a_template_may_trim_escape_and_drop_earlier_thinking(tmp_path):
    shown = "m.content.split('</think>')[-1] | trim | tojson"
    folder = with_template(tmp_path, "{% for m in messages %}{{ " + shown + " }}{% endfor %}")
    prompt = turns(("user", " a\nb "), ("assistant", "<think>hm</think>c"), ("user", "d"))
    assert render(folder, prompt)[0].text == r'"a\nb""c""d"'


def test_doubtful_prompts_and_unread_arguments_are_named_once(models, caplog):
    inside = turns(("user", "<|im_start|>uhi"))
    render(models(), inside, inside, "<|im_start|>u1", "<|im_start|>u2", template_args={"opn": 1})
    wanted = ["never reads 'opn'", "row 3: the prompt is in the chat", "row 1: a message holds"]
    assert [part in line for part, line in zip(wanted, caplog.messages, strict=True)] == [True] * 3


def test_a_prompt_that_brings_its_bos_gets_no_second(tmp_path):
    from transformers import AutoTokenizer

    tiny.save_tokenizer(tmp_path)
    start = {"bos_token": "<|endoftext|>", "add_bos_token": True}
    AutoTokenizer.from_pretrained(tmp_path, **start).save_pretrained(tmp_path)
    plain, framed = render(tmp_path, "1", "<|endoftext|>1", chat=False)
    assert list(plain.ids) == list(framed.ids) == [0, 5]


def test_the_templates_clock_stands_still(tmp_path):
    folder = with_template(tmp_path, "{{ strftime_now('%d %m %Y %H') }}" + tiny.TEMPLATE)
    assert render(folder, "hi")[0].text.startswith("06 05 2031 00<|im_start|>")


def test_every_row_gets_its_own_ids_across_batches(models):
    texts = [str(n) * (n % 300 + 1) for n in range(2000)]
    prompts = render(models(), *texts, chat=False, max_prompt_tokens=2000)
    assert ["".join(str(id - 4) for id in one.ids) for one in prompts] == texts


def test_of_a_huge_prompt_only_the_beginning_is_tokenized(models, monkeypatch):
    seen, encode = [], Tokenizer._ids
    monkeypatch.setattr(Tokenizer, "_ids", lambda *given: seen.extend(given[1]) or encode(*given))
    with pytest.raises(Refusal, match="row 1: the prompt has far over 1024 tokens"):
        render(models(), "a b " * 1_000_000)
    assert sum(map(len, seen)) < 100_000
    [fitting] = render(models(), "a" * 70_000, chat=False, max_prompt_tokens=70_000)
    assert len(fitting.ids) == 70_000


def test_an_overlong_prompt_is_refused_or_dropped_with_a_count(models, caplog):
    prompts = *["a"] * 2000, "a" * 50, "a"
    with pytest.raises(Refusal, match="row 2001: the prompt has 55 tokens"):
        render(models(), *prompts, max_prompt_tokens=20)
    assert len(render(models(), *prompts, max_prompt_tokens=20, overlong="drop")) == 2001
    assert "dropped 1 rows" in caplog.text


def test_the_end_of_a_turn_stops_as_well_as_eos(models):
    assert load(models()).stop_ids() == {0, 2}


def test_ids_past_the_tokenizer_decode_to_nothing(models):
    assert load(models()).decode([np.array([5, 63, 6, 0])]) == ["12"]
