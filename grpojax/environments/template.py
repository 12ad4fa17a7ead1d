"""A row's prompt to the text that the model sees, with none of it lost on the way."""

import logging
import re
import string
from collections.abc import Callable
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple

from grpojax.config.sections import DataConfig
from grpojax.environments.schemas import Schema
from grpojax.errors import Refusal
from grpojax.samples import Messages, Row, with_system_prompt

_READ_BY_TRANSFORMERS = ("chat_template", "tools", "documents")
# transformers turns a function among a template's arguments into text, so a macro hides its own.
_CLOCK = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}"
    "{% for code, value in first_day %}{% set date.text = date.text.replace(code, value) %}"
    "{% endfor %}{{ date.text }}{% endmacro %}\n"
)
_DIRECTIVES = [f"%{flag}{letter}" for flag in ("", "-") for letter in string.ascii_letters]
MARK = "m7490286153"
"""Stands for some text in a conversation, so that its place can be found in the rendered one."""
TRIAL_TOOL: Schema = {
    "type": "function",
    "function": {
        "name": MARK,
        "description": "A tool.",
        "parameters": {
            "type": "object",
            "properties": {"x": {"type": "integer", "description": "A number."}},
            "required": ["x"],
        },
    },
}
log = logging.getLogger(__name__)


class Rendered(NamedTuple):
    """A prompt's text. Unless it `has_frame`, the tokenizer adds its own special tokens."""

    text: str
    has_frame: bool


class Template:
    """A tokenizer's chat template under a run's settings. Its clock stands still on `day`.

    `tools_of` gives the tools that a row's prompt shows.
    """

    def __init__(
        self, tokenizer: Any, data: DataConfig, day: date, tools_of: Callable[[Row], list[Schema]]
    ) -> None:
        self._tokenizer, self._data, self.day, self.tools_of = tokenizer, data, day, tools_of
        self._keywords = dict(data.template_args)
        if "strftime_now" in str(self._keywords.get("chat_template") or tokenizer.chat_template):
            source = tokenizer.get_chat_template(
                *map(self._keywords.get, ("chat_template", "tools"))
            )
            self._keywords["chat_template"] = _CLOCK + source
            self._keywords["first_day"] = [(code, day.strftime(code)) for code in _DIRECTIVES]
        self._sound_roles: set[tuple[str, ...]] = set()
        self._warned: set[str] = set()
        for name in data.template_args:
            if name not in _READ_BY_TRANSFORMERS and name not in str(tokenizer.chat_template):
                log.warning("data.template_args: the chat template never reads %r.", name)

    def render(self, row: Row) -> Rendered:
        """Give a row's text, or refuse the row."""
        if isinstance(row.prompt, str) and not self.is_chat(row):
            return self._as_it_stands(row.prompt, row, is_templated=self._wraps_text)
        turns, tools = self.turns(row), self.tools_of(row)
        if tools and not self._shows_tools:
            raise Refusal(
                f"{row.origin} has tools, and the chat template does not show any. Name a template "
                "that does in data.chat_template."
            )
        try:
            return Rendered(self._prompt(turns, tools), True)
        except Exception as error:
            raise Refusal(f"{row.origin}: the chat template failed: {error}") from None

    def is_chat(self, row: Row) -> bool:
        """Tell whether a row's prompt goes through the template. Text may be in it already."""
        if not isinstance(row.prompt, str):
            return True
        return self._wraps_text and not row.prompt.lstrip().startswith(self._markers)

    def check(self, row: Row, text: str) -> None:
        """Refuse a row if the template has left any of its messages out of `text`."""
        if text is row.prompt:
            return
        turns = self.turns(row)
        dropped = self._dropped_role(turns) or next(
            (turn["role"] for turn in turns if not is_shown(turn, text)), None
        )
        if dropped:
            raise Refusal(
                f"{row.origin}: the chat template leaves the text of a {dropped!r} message out of "
                "the prompt. Give it a role that the template shows, or merge it into another."
            )
        if any(marker in turn.get("content", "") for turn in turns for marker in self._markers):
            self._warn_once(
                row,
                "a message holds the chat template's own markers, and gets the template again. If "
                "it is the whole prompt already, store it as text and set data.chat: false.",
            )

    def apply(self, turns: Messages, tools: list[Schema] | None = None, asks: bool = True) -> str:
        """Render a conversation, which `asks` for the model's next turn or ends with its last."""
        return self._applied(turns, tools, add_generation_prompt=asks)

    @property
    def _wraps_text(self) -> bool:
        return bool(self._data.chat and self._tokenizer.chat_template)

    @cached_property
    def _shows_tools(self) -> bool:
        try:
            return MARK in self.apply([{"role": "user", "content": "?"}], [TRIAL_TOOL])
        except Exception:  # Rendering a real row names the fault.
            return True

    @cached_property
    def _markers(self) -> tuple[str, ...]:
        """The tokens, or else the tags, that the template writes before a user's first words."""
        try:
            opening = self._prompt([{"role": "user", "content": "\0"}]).partition("\0")[0]
        except Exception:  # Rendering a real row names the fault.
            return ()
        added = (token.content for token in self._tokenizer.added_tokens_decoder.values())
        tokens = [token for token in added if token.strip() and token in opening]
        return *tokens, *re.findall(r"<\|\w+\|>|\[INST\]", opening)

    def _as_it_stands(self, prompt: str, row: Row, is_templated: bool) -> Rendered:
        if self._data.system_prompt:
            raise Refusal(
                f"{row.origin}: data.system_prompt needs data.chat, a model with a chat template, "
                "and a prompt that is not in that template yet."
            )
        if is_templated:
            self._warn_once(
                row,
                "the prompt is in the chat template already, so it is used as it stands, like any "
                "other such row. data.chat: false does that for all rows.",
            )
        start = self._tokenizer.bos_token
        return Rendered(prompt, bool(start) and prompt.startswith(start))

    def turns(self, row: Row) -> Messages:
        """Give the messages of a row's prompt."""
        if not self._tokenizer.chat_template:
            raise Refusal(f"{row.origin} holds messages, but the model has no chat template.")
        turns, data = row.messages, self._data
        if turns[-1]["role"] == "assistant" and not data.prefill:
            raise Refusal(
                f"{row.origin}: the last message is the assistant's, and may be the answer. "
                "Remove it, or set data.prefill=true to continue it."
            )
        return with_system_prompt(turns, data.system_prompt)

    def _prompt(self, turns: Messages, tools: list[Schema] | None = None) -> str:
        continues = turns[-1]["role"] == "assistant"
        how = {"add_generation_prompt": not continues, "continue_final_message": continues}
        return self._applied(turns, tools, **how)

    def _applied(self, turns: Messages, tools: list[Schema] | None, **how: bool) -> str:
        # Llama's template takes even an empty list for tools.
        keywords = self._keywords | ({"tools": tools} if tools else {})
        return str(self._tokenizer.apply_chat_template(turns, tokenize=False, **how, **keywords))

    def _dropped_role(self, turns: Messages) -> str | None:
        """Render marked messages, as the words of a dropped one may stand elsewhere by chance."""
        roles = tuple(turn["role"] if turn.get("content") else "" for turn in turns)
        if roles in self._sound_roles:
            return None
        marks = {n: f"7{n}4902861537" for n, role in enumerate(roles) if role}
        marked = [
            {**turn, "content": f"{turn['content']} {marks[n]}"} if n in marks else turn
            for n, turn in enumerate(turns)
        ]
        text = self._prompt(marked)
        if dropped := [roles[n] for n, mark in marks.items() if mark not in text]:
            return dropped[0]
        self._sound_roles.add(roles)
        return None

    def _warn_once(self, row: Row, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s: %s", row.origin, message)


def is_shown(turn: dict[str, Any], text: str) -> bool:
    """Templates may trim, escape or rearrange a message, and drop an earlier turn's thinking."""
    content = turn.get("content", "")
    if turn["role"] == "assistant":
        content = content.rpartition("</think>")[2]
    return shows_all_words(content, text)


def shows_all_words(content: str, text: str) -> bool:
    """Tell whether `text` has all of `content`, if not in one piece."""
    return content.strip() in text or all(word in text for word in re.findall(r"\w+", content))
