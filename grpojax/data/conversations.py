"""Whole conversations in a row: ShareGPT's and Alpaca's columns, and what is to be learnt."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from grpojax.chat.embedded import parsed_if_possible
from grpojax.chat.messages import is_trained, own_fields, read_prompt, text_of
from grpojax.data.tables import plain_name
from grpojax.errors import Refusal
from grpojax.runtime.plain_data import digest
from grpojax.types import Messages, Row, as_messages

FORMAT_FIELDS = ("conversations", "conversation", "instruction", "output")
_ROLES = (
    "system",
    "developer",
    "user",
    "assistant",
    "tool",
    "ipython",
    "environment",
    "tool_response",
)


def usual_columns(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Give ShareGPT's row as `messages`, Alpaca's as `prompt` and `completion`, or else nothing."""
    named = {plain_name(name): value for name, value in columns.items()}

    def first(*names: str) -> Any:
        found = (named.get(name) for name in names)
        return next((value for value in found if value not in (None, "") and value == value), "")

    if messages := first("conversations", "conversation"):
        return {"messages": messages}
    if "instruction" not in named or not named.keys() & {"output", "response"}:
        return {}
    parts = {name: first(name) for name in ("instruction", "input", "context")}
    if odd := [name for name, part in parts.items() if not isinstance(part, str | int | float)]:
        raise ValueError(f"{odd[0]!r} must be text, not {parts[odd[0]]!r:.60}.")
    prompt: str | Messages = "\n\n".join(filter(str.strip, map(str, parts.values())))
    if history := parsed_if_possible(first("history")):
        if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
            raise ValueError(f"'history' must be pairs of question and answer: {history!r:.60}.")
        earlier = [
            {"role": role, "content": text}
            for pair in history
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
        prompt = [*earlier, *as_messages(prompt)]
    return {"prompt": prompt, "completion": first("output", "response")}


def split(row: Row, is_needed: bool = True) -> Row:
    """End the prompt before the assistant's first message, and put the rest in `completion`.

    With a `completion` column, the assistant's messages inside the prompt are only context. What
    follows the last message to be learnt is left out.
    """
    try:
        prompt, rest = _parts(row)
        if is_needed:
            check_answer([*as_messages(prompt), *rest], rest)
    except ValueError as problem:
        raise Refusal(f"{row.origin}: {problem}") from None
    own = [n for n, message in enumerate(rest) if message["role"] == "assistant"]
    if not own:
        return row
    if own[0]:
        prompt = [*as_messages(prompt), *rest[: own[0]]]
    if not prompt:
        raise Refusal(f"{row.origin}: the first message is the assistant's, so nothing prompts it.")
    rest = answer_of(rest[own[0] :])
    columns = {**row.columns, "completion": rest}
    return replace(row, id=digest([prompt, rest])[:16], prompt=prompt, columns=columns)


def answer_of(messages: Messages) -> Messages:
    """Leave out what follows the last message to be learnt. The first is the assistant's."""
    last = max((n for n, message in enumerate(messages) if is_trained(message)), default=0)
    return [{"content": "", **message} for message in messages[: last + 1]]


def as_text(value: Any, name: str) -> Any:
    """Make text of a column's number, the same for 7 and 7.0. Leave any other value as it is."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return text_of(value, repr(name)) if isinstance(value, int | float) else value


def _parts(row: Row) -> tuple[str | Messages, Messages]:
    completion = as_text(row.columns.get("completion"), "completion")
    messages = row.columns.get("messages") or row.columns.get("conversations")
    if completion is not None and not (completion == "" and messages):
        read = read_prompt(completion, "completion", isinstance(completion, list), row.is_padded)
        return row.prompt, as_messages(read, "assistant")
    whole = read_prompt(messages, "messages", False, row.is_padded) if messages else row.prompt
    return (row.prompt, []) if isinstance(whole, str) else ([], whole)


def check_answer(whole: Messages, rest: Messages, may_be_empty: bool = False) -> None:
    """Raise ValueError for a row that would teach nothing, or not what it means to."""
    if strange := [message["role"] for message in whole if message["role"] not in _ROLES]:
        raise ValueError(
            f"it is not known whether to learn a message of {strange[0]!r}. Have data.transform "
            "give it the role `system`, `user`, `assistant` or `tool`."
        )
    if not any(message["role"] == "assistant" for message in rest):
        raise ValueError(
            "sft needs `messages` with one of the assistant's, or `prompt` and `completion`. "
            "data.transform can make those of other columns."
        )
    if not (trained := list(filter(is_trained, rest))):
        raise ValueError("all the assistant's messages are marked as not to be trained.")
    if not may_be_empty and any(map(_is_empty, trained)):
        raise ValueError("an answer is empty, and would teach the model to say nothing.")


def _is_empty(message: Mapping[str, Any]) -> bool:
    has_text = message.get("content", "").strip()
    return not (has_text or "tool_calls" in message or own_fields(message))
