"""Rows, turns and replies under a real chat template, with a tokenizer of bytes and no model."""

import json
import re
from datetime import date
from itertools import groupby

import numpy as np

from grpojax.chat.demonstrations import Demonstrations
from grpojax.chat.parser import Parser
from grpojax.chat.renderer import Renderer
from grpojax.chat.schemas import row_schemas
from grpojax.chat.tokenizer import Tokenizer
from grpojax.config.loading import load
from grpojax.data.conversations import split
from grpojax.data.rows import read_rows
from tests import agents

_OURS = r"deepseek_r1|gemma3|glm4|gptoss|llama3|mistral(_v\d|_medium_3_5)?$|olmo3|qwen[23]|smollm"
FAMILIES = sorted(
    path.stem
    for path in agents.TRL_TEMPLATES.glob("*.jinja")
    if re.match(_OURS, path.stem) and not re.search("training|_vl", path.stem)
)
"""The templates that TRL ships for the families that are trained here."""
_ENDS = {
    "gptoss": "<|return|>",
    "llama3": "<|eot_id|>",
    "gemma": "<end_of_turn>",
    "qwen": "<|im_end|>",
}
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Give it.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
        },
    },
}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(**arguments):
    return [{"type": "function", "function": {"name": "weather", "arguments": arguments}}]


def save_tokenizer(folder, template, end="</s>", special=()):
    """The template's markers are special tokens. Its tags are only added ones, as in Qwen."""
    from tokenizers import Tokenizer, decoders, pre_tokenizers
    from tokenizers.models import BPE

    markers = re.findall(r"<[|｜][\w▁]+[|｜]>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]", template)
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(BPE({letter: n for n, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(sorted({"<s>", "</s>", end, *markers, *special}))
    tokenizer.add_tokens([tag for tag in agents.TAGS if tag not in special])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    settings |= {"eos_token": end, "bos_token": "<s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text("{}")


class Chat:
    """`template` is the name of one of TRL's, or Jinja. `data` are that section's keys."""

    def __init__(self, folder, template, special=(), **data):
        end = next((x for family, x in _ENDS.items() if template.startswith(family)), "</s>")
        save_tokenizer(
            folder, template if "{" in template else agents.template(template), end, special
        )
        keys = {"data": {"train": "rows.jsonl", "max_prompt_tokens": 9999, **data}}
        keys |= {"algorithm": {"name": "sft"}, "rollout": {"max_new_tokens": 9999}}
        self.folder, self.config = folder, load({"model": {"name": "none"}, **keys})
        self.tokenizer = Tokenizer(folder, self.config.data, date(2031, 5, 6), None, row_schemas)
        self.inner, stops = self.tokenizer.inner, self.tokenizer.stop_ids()
        if template.startswith("glm"):  # As its generation_config.json says.
            stops |= set(self.ids("<|observation|><|user|>"))
        self.renderer = Renderer(self.tokenizer, stops)
        self.demonstrations = Demonstrations(self.tokenizer, self.renderer, self.config, 999)

    def rows(self, source):
        return read_rows([source] if isinstance(source, dict) else source, "rows", self.config.data)

    def prompt(self, row):
        return self.tokenizer.prompts(self.rows(row), "rows")[0]

    def demonstrated(self, source):
        prompts = self.tokenizer.prompts([split(row) for row in self.rows(source)], "rows")
        return list(map(self.demonstrations.completion, prompts))

    def lessons(self, source):
        """Give each row's whole text, with «the trained tokens» marked."""
        found = []
        for one in self.demonstrated(source):
            found.append(self.inner.decode(one.prompt.ids))
            [branch] = one.branches
            for own, part in groupby(
                zip(branch.ids, branch.sampled, strict=True), lambda pair: pair[1]
            ):
                text = self.inner.decode([token for token, _ in part])
                found[-1] += f"«{text}»" if own else text
        return found

    def trained(self, row):
        """Give the stretches that are trained."""
        return re.findall("«(.*?)»", self.lessons(row)[0], re.S)

    def ids(self, text):
        return np.array(self.inner.encode(text, add_special_tokens=False))

    def parsed(self, turn, parser="auto", tools=(WEATHER,)):
        """Read a turn, which is ids, or text that gets its closing token."""
        ids = self.ids(turn + self.inner.eos_token) if isinstance(turn, str) else turn
        before = self.prompt({"prompt": "Hi."}).ids
        return Parser(self.tokenizer, self.renderer.closings, parser).parse(
            before, ids, list(tools)
        )

    def tokens_in(self, ids):
        """List the added tokens among these."""
        added = self.inner.added_tokens_decoder
        return [added[token].content for token in map(int, ids) if token in added]
