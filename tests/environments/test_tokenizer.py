import numpy as np
import pytest

from grpojax import Refusal
from grpojax.config.sections import DataConfig
from grpojax.data.rows import read_rows
from grpojax.environments.tokenizer import Tokenizer

PREFILLED = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "so"}]


def render(folder, *prompts, **keys):
    data = DataConfig(train="", **keys)
    return Tokenizer(folder).prompts(
        read_rows([{"prompt": p} for p in prompts], "rows", data), data, "rows"
    )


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


def test_a_final_assistant_message_may_be_the_answer(models):
    with pytest.raises(Refusal, match=r"data\.prefill"):
        render(models(), PREFILLED)


def test_an_overlong_prompt_is_refused_or_dropped_with_a_count(models, caplog):
    prompts = *["a"] * 2000, "a" * 50, "a"
    with pytest.raises(Refusal, match="row 2001: the prompt has 55 tokens"):
        render(models(), *prompts, max_prompt_tokens=20)
    assert len(render(models(), *prompts, max_prompt_tokens=20, overlong="drop")) == 2001
    assert "dropped 1 rows" in caplog.text


def test_the_end_of_a_turn_stops_as_well_as_eos(models):
    assert Tokenizer(models()).stop_ids() == {0, 2}


def test_ids_past_the_tokenizer_decode_to_nothing(models):
    assert Tokenizer(models()).decode([np.array([5, 63, 6, 0])]) == ["12"]
