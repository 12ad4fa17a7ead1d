"""A row's prompt to the text that the model sees, with none of it lost on the way."""

import difflib
import logging
import re
import string
from collections.abc import Callable, Iterator, Mapping
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple

from grpojax.chat.call_formats import as_hermes
from grpojax.chat.control import ESCAPED_SHIELD, SHIELD, ControlTokens
from grpojax.chat.dialects import as_the_template_wants
from grpojax.chat.embedded import parsed_if_possible
from grpojax.chat.messages import as_flag, opens_thinking, own_fields
from grpojax.chat.schemas import Schema
from grpojax.chat.vision import BLIND, Vision
from grpojax.config.sections import DataConfig
from grpojax.errors import Refusal
from grpojax.runtime.masking import masked
from grpojax.runtime.pictures import MARKS
from grpojax.types import Messages, Row, as_messages, with_system_prompt

_READ_BY_TRANSFORMERS = ("chat_template", "tools", "documents")
_NOT_FOR_A_ROW = re.compile(
    r"chat_template|tools|messages|conversation|add_generation_prompt|continue_final_message"
    r"|tokenize|first_day|\w+_token"
)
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
ASKED = as_messages("?")
log = logging.getLogger(__name__)


class Rendered(NamedTuple):
    """A prompt's shielded text. Unless it `has_frame`, it gets the tokenizer's first tokens."""

    text: str
    has_frame: bool


class Template:
    """A tokenizer's chat template under a run's settings. Its clock stands still on `day`.

    `tools_of` gives the tools that a row's prompt shows. All that it renders is shielded
    (`control.py`). With `calls_as_text`, calls go into a message's text in Hermes' format. They
    also do if the template speaks of that format and writes no calls itself, as SmolLM3's.
    An image's mark ends up wherever the template writes the `vision`'s place for it.
    """

    def __init__(
        self,
        tokenizer: Any,
        data: DataConfig,
        day: date,
        tools_of: Callable[[Row], list[Schema]] = lambda row: [],
        calls_as_text: bool = False,
        vision: Vision = BLIND,
    ) -> None:
        self._place = vision.place
        self._tokenizer, self._data, self.day, self.tools_of = tokenizer, data, day, tools_of
        self.control = ControlTokens(tokenizer)
        self._keywords = dict(data.template_args)
        self.source = str(self._keywords.get("chat_template") or tokenizer.chat_template)
        self._words = set(re.findall(r"\w+", self.source))
        if "strftime_now" in self.source:
            source = tokenizer.get_chat_template(
                *map(self._keywords.get, ("chat_template", "tools"))
            )
            self._keywords["chat_template"] = _CLOCK + source
            self._keywords["first_day"] = [(code, day.strftime(code)) for code in _DIRECTIVES]
        self._calls_as_text = calls_as_text or (
            "<tool_call>" in self.source and not self.writes_calls
        )
        self._sound_roles: set[tuple[str, ...]] = set()
        self._warned: set[str] = set()
        self._check_are_read(data.template_args, "data.template_args")

    def render(self, row: Row) -> Rendered:
        """Give a row's text, or refuse the row."""
        if isinstance(row.prompt, str) and not self.is_chat(row):
            return self._as_it_stands(row.prompt, row, self._wraps_text and not row.is_plain)
        turns, tools = self.turns(row), self.tools_of(row)
        if tools and not self.shows_tools:
            raise Refusal(
                f"{row.origin} has tools, and the chat template does not show any. Name a template "
                "that does in data.chat_template."
            )
        arguments = self.arguments(row)
        try:
            return Rendered(self._prompt(turns, tools, arguments), True)
        except Exception as error:
            raise Refusal(f"{row.origin}: the chat template failed: {error}") from None

    def is_chat(self, row: Row) -> bool:
        """Tell whether a row's prompt goes through the template. Text may be in it already."""
        if not isinstance(row.prompt, str):
            return True
        is_as_it_stands = row.is_plain or row.prompt.lstrip().startswith(self._markers)
        return self._wraps_text and not is_as_it_stands

    def check(self, row: Row, text: str) -> None:
        """Refuse a row if the template has left any of its messages out of `text`."""
        if not self.is_chat(row):
            return
        turns = self.turns(row)
        try:
            if dropped := self._dropped_role(turns, self.arguments(row)):
                raise ValueError(_left_out(dropped))
            self.check_shown(turns, text)
            may_have_images = self._place and row.columns.keys() & {"image", "images"}
            if may_have_images and not row.pictures and "<image>" in str(turns):
                raise ValueError("it has the place <image>, and no image.")
        except ValueError as problem:
            raise Refusal(f"{row.origin}: {problem}") from None
        if any(turn.get("content", "").lstrip().startswith(self._markers) for turn in turns):
            self._warn_once(
                row,
                "a message holds the chat template's own markers, which the model reads as "
                "text. If it is the whole prompt already, store it as text and not as a message.",
            )

    def check_shown(self, messages: Messages, text: str, with_thinking: bool = False) -> None:
        """Raise ValueError, with the field's name, if `text` lacks a part of these messages.

        Templates may trim, escape or rearrange a message, and drop an earlier turn's thinking.
        """
        for message in map(self._prepared, messages):
            unread = [field for field in own_fields(message) if not self.reads_field(field)]
            if "tool_calls" in message and not self.writes_calls:
                unread.append("tool_calls")
            parts = _parts(message, with_thinking)
            lost = (field for field, part in parts if not _shows_all_words(part, text))
            if (field := next(iter(unread), None) or next(lost, None)) == "content":
                raise ValueError(_left_out(message["role"]))
            if field:
                raise ValueError(
                    f"the chat template leaves {field!r} out of a {message['role']!r} message. "
                    "Name a template that shows it in data.chat_template, or move it into the "
                    "message's `metadata`."
                )

    def apply(
        self,
        turns: Messages,
        tools: list[Schema] | None = None,
        asks: bool = True,
        arguments: Mapping[str, Any] | None = None,
    ) -> str:
        """Render a conversation, which `asks` for the model's next turn or ends with its last."""
        return self._applied(turns, tools, {**(arguments or {}), "add_generation_prompt": asks})

    def arguments(self, row: Row) -> dict[str, Any]:
        """Give a row's own arguments for the template, from TRL's column and from verl's."""
        stored = parsed_if_possible(row.columns.get("chat_template_kwargs")) or {}
        if not isinstance(stored, Mapping):
            raise Refusal(f"{row.origin}: `chat_template_kwargs` is no object: {stored!r:.60}.")
        found = {str(name): value for name, value in stored.items() if value is not None}
        if taken := list(filter(_NOT_FOR_A_ROW.fullmatch, found)):
            raise Refusal(f"{row.origin}: `chat_template_kwargs` may not set {taken[0]!r}.")
        try:
            given = found.get("enable_thinking"), row.columns.get("enable_thinking")
            flags = {as_flag(x, "`enable_thinking`") for x in given if x not in (None, "")}
            if len(flags) > 1:
                raise ValueError("`enable_thinking` and `chat_template_kwargs` disagree.")
        except ValueError as problem:
            raise Refusal(f"{row.origin}: {problem}") from None
        if flags:
            found["enable_thinking"] = flags.pop()
        self._check_are_read(found, row.origin)
        return dict(self.control.shield(found))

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
        turns = with_system_prompt(turns, row.system or data.system_prompt)
        if row.system.strip() not in turns[0].get("content", ""):
            raise Refusal(f"{row.origin} has a system message, and another in a `system` column.")
        return turns

    def reads(self, name: str) -> bool:
        """Tell whether the template's source has this word."""
        return name in self._words

    def reads_field(self, name: str) -> bool:
        """Tell whether it looks for this field in a message."""
        return bool(re.search(r"""\.{0}\b|["']{0}["']""".format(re.escape(name)), self.source))

    @cached_property
    def writes_calls(self) -> bool:
        """Whether the template itself shows a message's `tool_calls`."""
        call = {"type": "function", "function": {"name": MARK, "arguments": {"x": MARK[::-1]}}}
        turns = [*ASKED, {"role": "assistant", "content": "", "tool_calls": [call]}]
        try:
            keywords = self._keywords | {"tools": [TRIAL_TOOL]}
            return MARK[::-1] in self._tokenizer.apply_chat_template(
                turns, tokenize=False, **keywords
            )
        except Exception:  # Rendering a real row names the fault.
            return True

    @property
    def _wraps_text(self) -> bool:
        return bool(self._data.chat and self._tokenizer.chat_template)

    @cached_property
    def shows_tools(self) -> bool:
        """Whether it tells the model of its tools."""
        return MARK in self._tried(ASKED, [TRIAL_TOOL], otherwise=MARK)

    @cached_property
    def _markers(self) -> tuple[str, ...]:
        """The tokens, or else the tags, that the template writes before a user's first words."""
        opening = self._tried(as_messages("\0")).partition("\0")[0]
        added = (token.content for token in self._tokenizer.added_tokens_decoder.values())
        tokens = [token for token in added if token.strip() and token in opening]
        return *tokens, *re.findall(r"<\|\w+\|>|\[INST\]", opening)

    def _tried(
        self, turns: Messages, tools: list[Schema] | None = None, otherwise: str = ""
    ) -> str:
        try:
            return self.apply(turns, tools)
        except Exception:  # Rendering a real row names the fault.
            return otherwise

    def _as_it_stands(self, prompt: str, row: Row, is_templated: bool) -> Rendered:
        if self._data.system_prompt or row.system.strip() not in prompt:
            what = "data.system_prompt" if self._data.system_prompt else "a `system` column"
            raise Refusal(
                f"{row.origin}: {what} needs data.chat, a model with a chat template, and a prompt "
                "that is not in that template yet."
            )
        if is_templated:
            self._warn_once(
                row,
                "the prompt is in the chat template already, so it is used as it stands, like any "
                "other such row. data.chat: false does that for all rows.",
            )
        start = self._tokenizer.bos_token
        return Rendered(masked(prompt), bool(start) and prompt.startswith(start))

    def _prompt(
        self, turns: Messages, tools: list[Schema] | None, arguments: Mapping[str, Any]
    ) -> str:
        continues = turns[-1]["role"] == "assistant"
        how = {"add_generation_prompt": not continues, "continue_final_message": continues}
        return self._applied(turns, tools, {**arguments, **how})

    def _applied(self, turns: Messages, tools: list[Schema] | None, how: dict[str, Any]) -> str:
        keywords = self._keywords | how
        if tools:  # Llama's template takes even an empty list for tools.
            keywords["tools"] = self.control.shield(tools)
        prepared = as_the_template_wants(list(map(self._prepared, turns)), self.source)
        marks = []
        if self._place:
            for message in prepared:
                marks += (found := MARKS.findall(message["content"]))
                if found or self._needs_parts:
                    message["content"] = _as_parts(message["content"])
        text: str = self._tokenizer.apply_chat_template(prepared, tokenize=False, **keywords)
        if marks and text.count(self._place) != len(marks):
            raise ValueError(f"it does not write {self._place} once for each image")
        for mark in marks:
            text = text.replace(self._place, mark, 1)
        return text.replace(ESCAPED_SHIELD, SHIELD)

    @cached_property
    def _needs_parts(self) -> bool:
        """Whether it passes over a content that is a plain text, as the first SmolVLM's does."""
        asked = as_messages(MARK)
        return MARK not in self._tokenizer.apply_chat_template(
            asked, tokenize=False, **self._keywords
        )

    def _prepared(self, message: Mapping[str, Any]) -> dict[str, Any]:
        """Give a message as the template gets it."""
        prepared = {"content": "", **self.control.shield(message)}
        if message["role"] == "assistant":
            prepared["content"] = self.control.shield_answer(message.get("content", ""))
        if "tool_calls" in prepared and self._calls_as_text:
            pieces = prepared["content"], *map(as_hermes, prepared.pop("tool_calls"))
            prepared["content"] = "\n".join(filter(None, pieces))
        return prepared

    def _dropped_role(self, turns: Messages, arguments: Mapping[str, Any]) -> str | None:
        """Render marked messages, as the words of a dropped one may stand elsewhere by chance."""
        roles = tuple(turn["role"] if turn.get("content") else "" for turn in turns)
        shape = *roles, *(str(n) for n, turn in enumerate(turns) if "tool_calls" in turn)
        if shape in self._sound_roles:
            return None
        marks = {n: f"7{n}4902861537" for n, role in enumerate(roles) if role}
        marked = [
            {**turn, "content": f"{turn['content']} {marks[n]}"} if n in marks else turn
            for n, turn in enumerate(turns)
        ]
        text = self._prompt(marked, None, arguments)
        if dropped := [roles[n] for n, mark in marks.items() if mark not in text]:
            return dropped[0]
        self._sound_roles.add(shape)
        return None

    def _check_are_read(self, arguments: Mapping[str, Any], place: str) -> None:
        """One config may serve several templates, so an unread argument need not be a fault."""
        for name, value in arguments.items():
            if name in _READ_BY_TRANSFORMERS or self.reads(name):
                continue
            if name == "enable_thinking" and not value and opens_thinking(self._tried(ASKED)):
                raise Refusal(
                    f"{place}: `enable_thinking` is false, but the chat template always opens "
                    "<think>. Remove it, or name another template in data.chat_template."
                )
            if name not in self._warned:
                variables = [word for word in self._words if "_" in word]
                if meant := difflib.get_close_matches(name, variables, 1, cutoff=0.85):
                    raise Refusal(f"{place}: the chat template reads {meant[0]!r}, not {name!r}.")
                self._warned.add(name)
                log.warning("%s: the chat template never reads %r.", place, name)

    def _warn_once(self, row: Row, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s: %s", row.origin, message)


def _as_parts(content: str) -> list[dict[str, str]]:
    pieces = list(filter(None, MARKS.split(content))) or [""]
    return [{"type": "image"} if MARKS.match(x) else {"type": "text", "text": x} for x in pieces]


def _parts(message: Mapping[str, Any], with_thinking: bool) -> Iterator[tuple[str, str]]:
    """Yield each text that a message must show, with its field."""
    content = message["content"]
    if with_thinking:
        yield "reasoning_content", message.get("reasoning_content", "")
    elif message["role"] == "assistant":
        content = content.rpartition("</think>")[2]
    yield "content", re.sub("</?think>", " ", content)
    for call in message.get("tool_calls", ()):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        texts = (name, *arguments, *arguments.values())
        yield from (("tool_calls", text) for text in texts if isinstance(text, str))
    yield from ((key, message[key]) for key in own_fields(message) if isinstance(message[key], str))


def _shows_all_words(content: str, text: str) -> bool:
    """Tell whether `text` has all of `content`, if not in one piece."""
    return content.strip() in text or all(word in text for word in re.findall(r"\w+", content))


def _left_out(role: str) -> str:
    return (
        f"the chat template leaves out a {role!r} message's text. Give it a role that the template "
        "shows, merge it into another, or name another template in data.chat_template."
    )
