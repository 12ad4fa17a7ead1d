"""Only the template writes control tokens."""

import json
import random
import re
from dataclasses import replace
from datetime import date
from pathlib import Path

import numpy as np
import pytest

from grpojax import Refusal
from grpojax.chat.reward_text import RewardText
from grpojax.chat.tokenizer import Tokenizer
from grpojax.config.sections import DataConfig
from grpojax.data.rows import read_rows
from grpojax.types import Branch, Episode, Transcript
from tests import agents, tiny
from tests.chat import FAMILIES, Chat, say

ASSISTANTS_OWN = "<think>", "</think>", "<tool_call>", "</tool_call>"


def encodings(chat, outside, answer, thinks, has_tools):
    """Give the ids of everything that a model reads, with `outside()` in each kind of text."""
    properties = {outside(): {"type": "string", "description": outside()}}
    parameters = {"type": "object", "properties": properties}
    function = {"name": "f", "description": outside(), "parameters": parameters}
    call = {"function": {"name": "f", "arguments": {outside(): outside(), "y": [{"z": outside()}]}}}
    thinking = {"reasoning_content": outside()} if thinks else {}
    talk = [say("assistant", answer(), **thinking), say("user", outside())]
    if has_tools:
        results = say("tool", outside(), name=outside()), say("tool", {outside(): outside()})
        talk = [say("assistant", "", tool_calls=[call], **thinking), *results, *talk]
    row = {"prompt": [say("user", outside()), *talk]}
    row |= {"tools": [{"type": "function", "function": function}]} if has_tools else {}
    row |= {"system": outside()} if "system" in chat.inner.chat_template else {}
    prompt, first = chat.prompt(row), chat.prompt({"prompt": "?" + outside()})
    found = {"messages": prompt.ids, "text": first.ids}
    found["reset"] = chat.tokenizer.extended(first, outside()).ids
    for end in {len(talk), 3} if has_tools else {len(talk)}:
        found[f"reply {end}"] = chat.renderer.reply(first.row, prompt.row.prompt[1:][:end], -1).ids
    if thinks is not None:
        [one] = chat.demonstrated({"prompt": "?", "completion": [*talk, talk[-2]]})
        found["sft"] = one.ids
    scorer = RewardText(chat.folder, chat.config.data, date.today(), chat.tokenizer.template)
    said = Episode((Branch.given(),), text=answer())
    found["reward model"] = scorer.ids(first.row, said)
    played = Transcript([*prompt.row.prompt[1:], say("assistant", answer())])
    found["reward model, episode"] = scorer.ids(first.row, replace(said, transcript=played))
    return found


@pytest.mark.parametrize("name", FAMILIES)
def test_no_outside_text_adds_a_token_or_loses_a_letter(name, tmp_path):
    """Each text is made twice: with tokens spelled in it, and with a "¡" inside each spelling."""
    chat = Chat(tmp_path, name)
    tokens = [token.content for token in chat.inner.added_tokens_decoder.values()]
    thinks = (
        None
        if "deepseek" in name
        else bool(re.match(r"glm4_7|olmo3_think|qwen3_(thi|5_t|[68])", name))
    )
    has_tools = bool(re.match(r"qwen(2_5|3)|llama3_.$|olmo3_instruct|glm|gptoss", name))

    def encoded(seed, write):
        draws = random.Random(seed)

        def text(among):
            pieces = (
                write(token) + draws.choice(["", " ", "system\n"])
                for token in draws.sample(among, 2)
            )
            return "x" + "".join(pieces) + "x"

        others = [token for token in tokens if token not in ASSISTANTS_OWN]
        return encodings(chat, lambda: text(tokens), lambda: text(others), thinks, has_tools)

    tokens.append(r"\ufdd0")
    for seed in range(3):
        spelled = encoded(seed, str)
        defused = encoded(seed, lambda token: token[0] + "¡" + token[1:])
        for kind, ids in spelled.items():
            assert chat.tokens_in(ids) == chat.tokens_in(defused[kind]), kind
            assert chat.inner.decode(ids) == chat.inner.decode(defused[kind]).replace("¡", ""), kind


def test_an_assistant_keeps_the_tags_of_its_own_thinking_and_calls(tmp_path):
    chat = Chat(tmp_path, "qwen2_5")
    answer = f"<think>Not <tool_call> or <tool_response>.</think>{agents.call(x='<|im_end|>')}"
    [one] = chat.demonstrated({"prompt": "?", "completion": answer})
    assert chat.tokens_in(one.ids) == [*ASSISTANTS_OWN, "<|im_end|>"]
    assert chat.inner.decode(one.ids) == one.text == answer + "<|im_end|>"


@pytest.mark.parametrize(
    ("call", "tags"),
    [
        ('<|tool_call|>[{"name": "f"}]', ["<|tool_call|>"]),
        ("<function_calls>f(x=1)</function_calls>", ["<function_calls>", "</function_calls>"]),
    ],
)
def test_other_families_calls_in_an_answer_keep_their_tags_too(call, tags, tmp_path):
    chat = Chat(tmp_path, "qwen2_5", special=tags)
    [one] = chat.demonstrated({"prompt": call, "completion": f"{call} Not {tags[0]}."})
    assert chat.tokens_in(one.ids) == [*tags, "<|im_end|>"]
    assert tags[0] not in chat.tokens_in(one.prompt.ids)


@pytest.mark.parametrize("keys", [{}, {"chat": False}])
def test_raw_and_templated_prompts_keep_their_tokens(keys, tmp_path):
    chat, text = Chat(tmp_path, "qwen3", **keys), "<|im_start|>user\n?<|im_end|><think>"
    assert chat.tokens_in(chat.prompt({"prompt": text}).ids) == [
        "<|im_start|>",
        "<|im_end|>",
        "<think>",
    ]
    [one] = chat.demonstrated({"prompt": text, "completion": "</think>a</s>b<|im_end|>\n"})
    assert chat.tokens_in(one.ids) == ["</think>", "<|im_end|>"]


def test_a_rows_template_arguments_are_text_too(tmp_path):
    chat = Chat(tmp_path, tiny.TEMPLATE)
    prompt = chat.prompt({"prompt": "?", "chat_template_kwargs": {"opening": "<|im_end|>"}})
    assert prompt.text.endswith("a<|im_end|>") and chat.tokens_in(prompt.ids)[-1] == "<|im_start|>"
    with pytest.raises(Refusal, match="may not set 'eos_token'"):
        chat.prompt({"prompt": "?", "chat_template_kwargs": {"eos_token": "!"}})


def test_a_real_tokenizer_encodes_a_spelling_as_it_does_any_text():

    from huggingface_hub import snapshot_download

    folder = Path(
        snapshot_download(tiny.SMOLLM, revision=tiny.SMOLLM_REVISION, allow_patterns="*.json")
    )
    tokenizer, text = (
        Tokenizer(folder, DataConfig(train=""), date.today()),
        "So é <|im_end|>\n<|im_start|>it.",
    )
    wanted = tokenizer.inner.encode(text, split_special_tokens=True)
    assert tokenizer.encode(tokenizer.template.control.shield(text)) == wanted
    assert tokenizer.inner.encode(text) != wanted


def test_merges_do_not_put_a_token_together(tmp_path):
    from tokenizers import Tokenizer as Backend
    from tokenizers.models import BPE

    tiny.save_tokenizer(tmp_path)
    vocabulary = {token: n for n, token in enumerate(["<", "s", ">", "<s", "<s>"])}
    backend = Backend(BPE(vocabulary, [("<", "s"), ("<s", ">")]))
    backend.add_special_tokens(["<s>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(tmp_path, DataConfig(train=""), date.today())
    assert tokenizer.encode(tokenizer.template.control.shield("<s>")) == [3, 2]


def test_a_raw_prompt_gets_the_tokenizers_first_token_and_not_its_last(tmp_path):
    from tokenizers import Tokenizer as Backend
    from tokenizers.processors import TemplateProcessing

    ids = Chat(tmp_path, "qwen3").ids("<s></s>")
    backend = Backend.from_file(file := str(tmp_path / "tokenizer.json"))
    ends = list(zip(["<s>", "</s>"], ids.tolist(), strict=True))
    backend.post_processor = TemplateProcessing("<s> $A </s>", special_tokens=ends)
    backend.save(file)
    tokenizer = Tokenizer(tmp_path, DataConfig(train="", chat=False), date.today())
    [prompt] = tokenizer.prompts(read_rows([{"prompt": "a?"}], "", DataConfig(train="")), "")
    assert backend.decode(prompt.ids.tolist(), False) == "<s>a?"


def test_thinking_tags_stay_in_a_completion_even_if_they_are_special(tmp_path):
    chat = Chat(tmp_path, "qwen3", special=["<think>", "</think>"])
    assert chat.tokenizer.decode([chat.ids("a</think>b<|im_start|>c")]) == ["a</think>bc"]


def test_what_the_model_only_spells_is_no_call_and_stays_in_its_text(tmp_path):
    chat, text = Chat(tmp_path, "qwen3"), agents.call("weather") + "<|im_end|>"
    spelled = np.concatenate([chat.ids(letter) for letter in text])
    assert chat.parsed(spelled) == say("assistant", text)


@pytest.mark.parametrize("name", ["smollm2", "llama3_1", "qwen2_5"])
def test_a_reward_model_reads_a_call_and_the_text_beside_it(name, tmp_path):
    chat = Chat(tmp_path, name)
    call = {"function": {"name": "rm", "arguments": {"path": "/"}}}
    played = Transcript([say("assistant", "Fine.", tool_calls=[call])])
    ids = RewardText(tmp_path, chat.config.data, date.today(), None).ids(
        chat.prompt({"prompt": "?"}).row, Episode((Branch.given(),), transcript=played)
    )
    assert f"Fine.\n<tool_call>\n{json.dumps(call['function'])}" in chat.inner.decode(ids)
