"""A sampled turn to a message, with its thinking and its tool calls apart from its text."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from grpojax.config.environment import CALL_FORMATS
from grpojax.environments.call_formats import response_template
from grpojax.environments.schemas import Schema
from grpojax.environments.template import MARK, TRIAL_TOOL
from grpojax.environments.tokenizer import Tokenizer
from grpojax.errors import Refusal
from grpojax.samples import Messages

_ASKED: Messages = [{"role": "user", "content": "?"}]
_CALL = {"type": "function", "function": {"name": MARK, "arguments": {"x": 7}}}
_CALLED: Messages = [*_ASKED, {"role": "assistant", "content": "", "tool_calls": [_CALL]}]


class Parser:
    """Reads calls in the format `name`, or none if that is None.

    `auto` is the tokenizer's own response template or a built-in format: the first that reads back
    a call which the chat template has written.
    """

    def __init__(self, tokenizer: Tokenizer, closings: Sequence[str], name: str | None) -> None:
        self._inner, self._apply = tokenizer.inner, tokenizer.template.apply
        self._closings = tuple(closings)
        asking, bare = (self._apply(_ASKED, asks=asks) for asks in (True, False))
        opening = asking[_shared(asking, bare) :]
        header = opening.partition("<think>")[0] or asking[-8:]
        if name != "auto":
            self._format = response_template(name, header, closings)
            return
        formats = [response_template(name, header, closings) for name in CALL_FORMATS]
        own = getattr(self._inner, "response_template", None)
        if not (found := next(filter(self._reads_back, filter(None, [own, *formats])), None)):
            raise Refusal(
                "No known format reads the tool calls that this chat template writes. Set "
                f"environment.parser to one of {', '.join(CALL_FORMATS)}, or name another template "
                "in data.chat_template."
            )
        self._format = found

    def parse(self, before: np.ndarray, ids: np.ndarray, tools: list[Schema]) -> dict[str, Any]:
        """Read a turn that follows `before`. One with a malformed call is all text, as in TRL."""
        try:
            return self._parsed(self._format, before.tolist(), ids.tolist(), tools)
        except (ValueError, TypeError, LookupError, RecursionError):
            return {
                "role": "assistant",
                "content": self._inner.decode(ids, skip_special_tokens=True),
            }

    def _parsed(self, form: Any, before: Any, turn: Any, tools: list[Schema]) -> dict[str, Any]:
        found = self._inner.parse_response(turn, form, prefix=before, tools=tools or None)
        # NaN is valid to Python's JSON, and not to the logs.
        message = dict(json.loads(json.dumps(found), parse_constant=str))
        message["content"] = message.get("content") or ""
        for closing in self._closings:
            message["content"] = message["content"].removesuffix(closing)
        for call in message.get("tool_calls", ()):
            if not isinstance(call["function"]["name"], str):
                raise TypeError("A tool's name is text.")
            if call["function"].get("arguments") is None:
                call["function"]["arguments"] = {}
        return message

    def _reads_back(self, form: Any) -> bool:
        try:
            asking, whole = (self._apply(m, [TRIAL_TOOL], m is _ASKED) for m in (_ASKED, _CALLED))
            # A template may leave out the thinking that its generation prompt opens.
            start = _shared(asking.removesuffix("<think>\n"), whole)
            parsed = self._parsed(form, whole[:start], whole[start:], [TRIAL_TOOL])
        except Exception:  # The template or the format does not fit, in whatever way.
            return False
        return [call["function"] for call in parsed.get("tool_calls", ())] == [_CALL["function"]]


def _shared(one: str, other: str) -> int:
    """Count the characters that two texts begin with alike."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((n for n, (a, b) in pairs if a != b), min(len(one), len(other)))
