"""An agent's requests to token ids, and the model's turns to replies."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from grpojax.chat.asking import Ask, BadAsk, ContextFull
from grpojax.chat.messages import own_fields, read_prompt
from grpojax.chat.parser import Parser
from grpojax.chat.renderer import Renderer
from grpojax.chat.schemas import row_schemas
from grpojax.chat.tokenizer import Tokenizer
from grpojax.errors import Refusal
from grpojax.model_input import ModelInput
from grpojax.runtime.pictures import Picture, read_parts
from grpojax.types import Messages, Row, with_thinking_opened

_TAIL_TOKENS = 256
"""All that a template writes ahead of a turn lies in so many of a prompt's last tokens."""


@dataclass(frozen=True)
class Asked:
    """A request in our one form: a `row` with its tools, and what follows the first user's turn."""

    row: Row
    later: Messages


class Requests:
    """Reads and renders what agents ask, under one template. Faults are raised as BadAsk.

    `parser` names the format of calls. A model with no known one serves requests without tools.
    """

    def __init__(self, tokenizer: Tokenizer, stop_ids: Collection[int], parser: str) -> None:
        self._tokenizer, self._template = tokenizer, tokenizer.template
        self._renderer = renderer = Renderer(tokenizer, stop_ids, lambda row: row.columns["tools"])
        self._of_text, self._no_tools = Parser(tokenizer, renderer.closings, None), ""
        try:
            self._of_calls = Parser(tokenizer, renderer.closings, parser)
        except Refusal as refusal:
            self._no_tools = str(refusal)
        if not self._template.shows_tools:
            self._no_tools = "The chat template shows no tools. See data.chat_template."

    def read(self, ask: Ask, known: Sequence[Picture] = ()) -> Asked:
        """Check a request. As on a server, fields and arguments that nothing reads are dropped.

        It may show the `known` pictures by their marks, and any others by their bytes.
        """
        pictures = {picture.mark: picture for picture in known}
        try:
            marked = read_parts(ask.messages, pictures, self._tokenizer.vision.refusal)
            given = read_prompt(marked, "messages", may_be_blank=True)
            tools = row_schemas(Row("", "The request", "", None, {"tools": list(ask.tools)}))
        except (Refusal, ValueError, TypeError) as problem:
            raise BadAsk(str(problem)) from None
        assert isinstance(given, list)
        if len(tools) != len(ask.tools):
            raise BadAsk("Each tool must be a function's schema, with a name and parameters.")
        if tools and self._no_tools:
            raise BadAsk(self._no_tools)
        if "assistant" in (given[0]["role"], given[-1]["role"]):
            raise BadAsk("The first and the last message cannot be the assistant's.")
        if ask.max_tokens is not None and not (type(ask.max_tokens) is int and ask.max_tokens > 0):
            raise BadAsk(f"max_tokens must be a whole number above 0, not {ask.max_tokens!r:.40}.")
        messages = _with_tools_named(list(map(self._without_unread, given)))
        first = next((n for n, one in enumerate(messages) if one["role"] == "assistant"), None)
        arguments = {k: x for k, x in ask.template_args.items() if self._template.reads(k)}
        columns = {"tools": tools, "chat_template_kwargs": arguments}
        row = Row(
            "", "The request", messages[:first], None, columns, pictures=(*pictures.values(),)
        )
        return Asked(row, messages[first:] if first else [])

    def whole(self, asked: Asked, limit: int) -> ModelInput:
        """Encode all of it anew. What is far over the `limit` is refused without that."""
        try:
            text = self._renderer.whole(asked.row, asked.later)
            self._template.check_shown([*asked.row.messages, *asked.later], text)
        except (Refusal, ValueError) as problem:
            raise BadAsk(str(problem)) from None
        return self._encoded(asked, text, limit)

    def added(self, asked: Asked, last_token: int, limit: int) -> ModelInput:
        """Encode what follows the model's last turn, which ended with that token."""
        try:
            closing, text = self._renderer.between(asked.row, asked.later)
        except (Refusal, ValueError) as problem:
            raise BadAsk(str(problem)) from None
        is_closed = self._renderer.is_closed(closing, last_token)
        return self._encoded(asked, closing + text, limit).after(is_closed)

    def answer(
        self, asked: Asked, prompt: np.ndarray, ids: np.ndarray, stop: Sequence[str]
    ) -> tuple[dict[str, Any], str, str | None]:
        """Give a turn's message, its text, and the string of `stop` before which both end."""
        tail, tools, found = prompt[-_TAIL_TOKENS:], asked.row.columns["tools"], None
        text = self._template.control.decode(ids.tolist()) if stop else ""
        if ends := [(text.index(string), string) for string in stop if string in text]:
            end, found = min(ends)
            ids = self._renderer.encoded(text[:end]).ids
        message = (self._of_calls if tools else self._of_text).parse(tail, ids, tools)
        [text] = self._tokenizer.decode([self._renderer.unclosed(ids, "stop")])
        if self._of_text.opens_thinking(tail):
            text = with_thinking_opened(text)
        return message, text, found

    def _encoded(self, asked: Asked, text: str, limit: int) -> ModelInput:
        if self._tokenizer.is_far_too_long(text.encode(errors="replace").decode(), limit):
            raise ContextFull(max(len(text) // 4, limit + 1), limit)
        try:
            return self._renderer.encoded(text, asked.row.pictures)
        except ValueError as problem:
            raise BadAsk(f"An image cannot be used: {problem}") from None

    def _without_unread(self, message: Mapping[str, Any]) -> dict[str, Any]:
        unread = [field for field in own_fields(message) if not self._template.reads_field(field)]
        return {field: value for field, value in message.items() if field not in unread}


def _with_tools_named(messages: Messages) -> Messages:
    """The APIs tie a result to its call by an id, and some templates want the tool's name."""
    names = {}
    for message in messages:
        for call in message.get("tool_calls", ()):
            names[str(call.get("id"))] = call["function"]["name"]
        if message["role"] == "tool" and (name := names.get(str(message.get("tool_call_id")))):
            message.setdefault("name", name)
    return messages
