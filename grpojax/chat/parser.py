"""A sampled turn to a message, with its thinking and its tool calls apart from its text."""

import re
from collections.abc import Iterable, Sequence
from os.path import commonprefix
from typing import Any

import numpy as np

from grpojax.chat.call_formats import FORMATS, CallFormat, Parameters
from grpojax.chat.calls import read_calls
from grpojax.chat.control import unshielded
from grpojax.chat.dialects import with_think_tags
from grpojax.chat.schemas import Schema, name_of, parameters_of
from grpojax.chat.template import ASKED, MARK, TRIAL_TOOL
from grpojax.chat.tokenizer import Tokenizer
from grpojax.errors import Refusal
from grpojax.types import Messages

_CALL = {"type": "function", "function": {"name": MARK, "arguments": {"x": 7}}}
_CALLED: Messages = [*ASKED, {"role": "assistant", "content": "", "tool_calls": [_CALL]}]
_THINKING = re.compile(r"(.*?)(?:</think>\s*|\Z)", re.S)
_MALFORMED = ValueError, TypeError, LookupError, RecursionError


class Parser:
    """Reads calls in the format `name`, or none if that is None.

    `auto` is the first format that reads back a call which the chat template has written. After
    ours comes the tokenizer's own response template, which transformers reads.
    """

    def __init__(self, tokenizer: Tokenizer, closings: Sequence[str], name: str | None) -> None:
        self._inner, self._control = tokenizer.inner, tokenizer.template.control
        self._apply, self._closings = tokenizer.template.apply, tuple(closings)
        asking = re.sub(r"<think>\s*(</think>\s*)?\Z", "", self._apply(ASKED))
        bare = self._apply(ASKED, asks=False)
        self._header = asking[len(commonprefix([asking, bare])) :] or asking[-8:]  # noqa: RUF071
        self._format: CallFormat | dict[str, Any] | None = FORMATS.get(name or "")
        if name == "auto":
            formats = filter(None, [*FORMATS.values(), _own_format(self._inner)])
            self._format = next(filter(self._reads_back, formats), None)
            if not self._format:
                raise Refusal(
                    "No known format reads the tool calls that this chat template writes. Set "
                    f"environment.parser to one of {', '.join(FORMATS)}, or name another template "
                    "in data.chat_template."
                )

    def parse(self, before: np.ndarray, ids: np.ndarray, tools: list[Schema]) -> dict[str, Any]:
        """Read a turn that follows `before`. If a call is malformed, all are text, as in TRL."""
        try:
            return self._parsed(self._format, before.tolist(), ids.tolist(), tools)
        except _MALFORMED:
            return self._parsed(None, before.tolist(), ids.tolist(), tools)

    def opens_thinking(self, before: np.ndarray) -> bool:
        """Tell whether the turn that follows these tokens begins inside `<think>`."""
        begun = self._begun(before.tolist())
        return begun.rfind("<think>") > begun.rfind("</think>")

    def _begun(self, before: list[int]) -> str:
        """Give what the template or a prefill has already written of the coming turn."""
        _, header, begun = self._control.decode(before).rpartition(self._header)
        return begun if header and not any(end in begun for end in self._closings) else ""

    def _parsed(
        self, form: Any, before: list[int], ids: list[int], tools: list[Schema]
    ) -> dict[str, Any]:
        if isinstance(form, dict):
            found = self._inner.parse_response(ids, form, prefix=before, tools=tools or None)
            texts = [self._unclosed(text) for text in found.get("content") or ()]
            thoughts = [found.get("reasoning_content") or found.get("thinking") or ""]
            calls = read_calls(found.get("tool_calls", []), False)
        else:
            text = self._unclosed(self._begun(before) + self._control.decode(ids))
            text = with_think_tags(text, self._control.tokens)
            parameters = {name_of(tool): parameters_of(tool) for tool in tools}
            texts, thoughts, calls = _pieces(text, form, parameters)
        content = self._control.without_unseen(_joined(texts))
        if form not in (FORMATS["hermes"], None):  # The other templates trim a message's text.
            content = content.strip()
        message: dict[str, Any] = {"role": "assistant", "content": content}
        if thinking := self._control.without_unseen(_joined(thoughts)).strip():
            message["reasoning_content"] = thinking
        if calls:
            message["tool_calls"] = calls
        return dict(unshielded(message))

    def _unclosed(self, text: str) -> str:
        return next((text[: -len(end)] for end in self._closings if text.endswith(end)), text)

    def _reads_back(self, form: Any) -> bool:
        try:
            whole = self._apply(_CALLED, [TRIAL_TOOL], asks=False).rstrip()
            start = whole.rindex(self._header) + len(self._header)
            before, ids = (
                self._inner.encode(text, add_special_tokens=False)
                for text in (whole[:start], whole[start:])
            )
            parsed = self._parsed(form, before, ids, [TRIAL_TOOL])
        except Exception:  # The template or the format does not fit, in whatever way.
            return False
        return [call["function"] for call in parsed.get("tool_calls", ())] == [_CALL["function"]]


def _pieces(
    text: str, form: CallFormat | None, tools: Parameters
) -> tuple[list[str], list[str], list[dict[str, Any]]]:
    """Part a turn into its texts, its thoughts and its calls. A call inside thinking is no call."""
    texts, thoughts, calls, position = [], [], [], 0
    opening = re.compile(f"<think>|{form.opening}" if form else "<think>")
    while found := opening.search(text, position):
        texts.append(text[position : found.start()])
        if form and found[0] != "<think>":
            more, position = form.read(text, found.end(), tools)
            calls += more
        elif thought := _THINKING.match(text, found.end()):
            thoughts.append(thought[1])
            position = thought.end()
    return [*texts, text[position:]], thoughts, calls


def _joined(pieces: Iterable[str]) -> str:
    """Join what stood on both sides of a call or a thought, without making one word of two."""
    whole = ""
    for piece in pieces:
        whole += f"\n{piece}" if whole[-1:].strip() and piece[:1].strip() else piece
    return whole


def _own_format(tokenizer: Any) -> dict[str, Any] | None:
    """Give any response template of the tokenizer's, made to keep every piece of the text."""
    if not (own := getattr(tokenizer, "response_template", None)):
        return None
    content = {**own["fields"].get("content", {}), "repeats": True}
    return {**own, "fields": {**own["fields"], "content": content}}
