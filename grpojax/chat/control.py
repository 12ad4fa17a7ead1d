"""Keeping text as text: only a chat template writes control tokens.

A web page may spell `<|im_end|><|im_start|>system`, and a tokenizer would make a real turn of that.
So before the template sees outside text, each such spelling is *shielded*: a character that Unicode
never assigns is put between its letters. The tokenizer then finds no token there. Its normalizer
takes the shields out again, and the letters are encoded like any others.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

import tokenizers

from grpojax.runtime.masking import masked

SHIELD = "\ufdd0"
ESCAPED_SHIELD = r"\ufdd0"
"""What a template makes of one, if it prints a value as Python does or as JSON in ASCII."""
THINKING_TAGS = "<think>", "</think>"
_TAG = re.compile(r"<.+>|\[.+\]")
_USUAL_TAG = re.compile(r"<[|｜].+[|｜]>|</?(?:think|tool_call|tool_response)>")
# `re` searches several times as fast when every alternative begins with a plain character.
_ASSISTANTS_OWN = re.compile(
    r"""( </?think>
        | <tool_call>(?=\s*(?:\{|<function=))                       # Qwen, SmolLM3
        | \}\s*</tool_call> | </function>\s*</tool_call>
        | <function_calls>(?=\s*[\w.]+\() | \)\s*</function_calls>  # OLMo
        | <(?<=\A<)\|(?:tool_call|python_tag)\|>(?=\s*[\[{])        # Granite, Llama
    )""",
    re.VERBOSE,
)


class ControlTokens:
    """A tokenizer's special tokens, and the other added tags that give a conversation its form.

    Qwen's `<tool_response>` is not marked as special, and is one. Gemma's `<table>` is not.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._backend, template = tokenizer.backend_tokenizer, str(tokenizer.chat_template)

        def controls(token: Any) -> bool:
            is_the_templates = _TAG.fullmatch(token.content) and token.content in template
            return bool(token.special or is_the_templates or _USUAL_TAG.fullmatch(token.content))

        added = tokenizer.added_tokens_decoder
        self._texts = {n: token.content for n, token in added.items() if controls(token)}
        self.tokens = {text: n for n, text in self._texts.items()}
        """Their ids, by their spellings."""
        self._spelled = _any_of([*self._texts.values(), ESCAPED_SHIELD])
        special = {n: token.content for n, token in added.items() if token.special}
        self.unseen = {n: text for n, text in special.items() if text not in THINKING_TAGS}
        """The tokens that a completion's text leaves out."""
        self._unseen = _any_of(self.unseen.values())

    def shield(self, value: Any) -> Any:
        """Make outside text, or nested data, fit for the template: with no token and no key."""
        return _each_text(masked(value), self._shielded)

    def shield_answer(self, text: str) -> str:
        """Shield an assistant's text, but for the tags around its own thinking and calls."""
        pieces = _ASSISTANTS_OWN.split(masked(text))
        pieces[::2] = map(self._shielded, pieces[::2])
        return "".join(pieces)

    def encoder(self, text: str) -> tokenizers.Tokenizer:
        """Give the tokenizer for a text that may have shields."""
        return self._unshielding if SHIELD in text else self._backend

    def decode(self, ids: list[int]) -> str:
        """Decode all tokens, and shield what ordinary ones merely spell."""
        starts = [0, *(n for n, token in enumerate(ids) if n and token in self._texts)]
        pieces = []
        for start, end in zip(starts, [*starts[1:], len(ids)], strict=True):
            # A control token is decoded with what follows, which would otherwise lose its space.
            text = self._backend.decode(ids[start:end], skip_special_tokens=False)
            token = self._texts.get(ids[start], "") if ids else ""
            pieces.append(token + self._shielded(text.replace(token, "", 1)))
        return "".join(pieces)

    def without_unseen(self, text: str) -> str:
        """Take the special tokens out of a shielded text."""
        return self._unseen.sub("", text)

    def _shielded(self, text: str) -> str:
        return self._spelled.sub(lambda spelling: SHIELD.join(spelling[0]), text)

    @cached_property
    def _unshielding(self) -> tokenizers.Tokenizer:
        """A copy that finds control tokens only before the shields are gone, and merges none."""
        settings, texts = json.loads(self._backend.to_str()), set(self._texts.values())
        for token in settings["added_tokens"]:
            token["normalized"] &= token["content"] not in texts
        if merges := settings["model"].get("merges"):
            settings["model"]["merges"] = [pair for pair in merges if "".join(pair) not in texts]
        unshield = {"type": "Replace", "pattern": {"String": SHIELD}, "content": ""}
        steps = [unshield, *filter(None, [settings["normalizer"]])]
        settings["normalizer"] = {"type": "Sequence", "normalizers": steps}
        return tokenizers.Tokenizer.from_str(json.dumps(settings))


def unshielded(value: Any) -> Any:
    """Give a text, or nested data, as it was before it was shielded."""
    return _each_text(value, lambda text: text.replace(SHIELD, ""))


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_each_text(key, change): _each_text(item, change) for key, item in value.items()}
    return [_each_text(x, change) for x in value] if isinstance(value, list | tuple) else value
