"""A row for supervised training: its prompt, and the messages that the model is to learn from."""

import json
from dataclasses import replace
from typing import Any

from grpojax.data.messages import read_prompt, text_of, without_nulls
from grpojax.errors import Refusal
from grpojax.samples import Messages, Row, as_messages, digest


def split(row: Row, is_needed: bool = True) -> Row:
    """End the prompt before the first message to be learnt, and put the rest in `completion`.

    With a `completion` column, the assistant's messages inside the prompt are only context.
    """
    try:
        prompt, rest = _parts(row)
        rest = list(map(_with_plain_calls, rest))
    except ValueError as problem:
        raise Refusal(f"{row.origin}: {problem}") from None
    own = [n for n, message in enumerate(rest) if message["role"] == "assistant"]
    if not (own or is_needed):
        return row
    if not own:
        raise Refusal(
            f"{row.origin}: sft needs `messages` with one of the assistant's, or `prompt` and "
            "`completion`. data.transform can make those of other columns."
        )
    if own[0]:
        prompt = as_messages(prompt)
        prompt = [*prompt, *rest[: own[0]]]
    if not prompt:
        raise Refusal(f"{row.origin}: the first message is the assistant's, so nothing prompts it.")
    rest = rest[own[0] : own[-1] + 1]
    columns = {**row.columns, "completion": rest}
    return replace(row, id=digest([prompt, rest])[:16], prompt=prompt, columns=columns)


def _parts(row: Row) -> tuple[str | Messages, Messages]:
    completion, messages = row.columns.get("completion"), row.columns.get("messages")
    if isinstance(completion, float) and completion.is_integer():
        completion = int(completion)
    if isinstance(completion, int | float):
        completion = text_of(completion, "'completion'")
    if completion is not None and not (completion == "" and messages):
        read = read_prompt(completion, "completion", may_be_blank=isinstance(completion, list))
        return row.prompt, [{"role": "assistant", "content": read}] if isinstance(
            read, str
        ) else read
    whole = read_prompt(messages, "messages") if messages else row.prompt
    return (row.prompt, []) if isinstance(whole, str) else ([], whole)


def _with_plain_calls(message: dict[str, Any]) -> dict[str, Any]:
    """Templates want arguments as objects, where OpenAI's format has them as JSON text."""
    message, calls = {**message, "content": message.get("content", "")}, []
    for call in without_nulls(message.pop("tool_calls", None) or []):
        function = call.get("function", call) if isinstance(call, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise ValueError(f"a tool call needs a `name`, and this is {call!r:.60}.")
        arguments = function.get("arguments") or {}
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            json.dumps(arguments, allow_nan=False)
        except (ValueError, TypeError):
            raise ValueError(f"a tool call's arguments are not JSON: {arguments!r:.60}.") from None
        named = {"id": call["id"]} if "id" in call else {}
        calls.append(
            {
                **named,
                "type": "function",
                "function": {"name": function["name"], "arguments": arguments},
            }
        )
    return message | ({"tool_calls": calls} if calls else {})
