"""Conversations as data sets store them, brought into the one form that templates expect."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from grpojax.samples import Messages

_OTHER_NAMES = {"human": "user", **dict.fromkeys(["gpt", "model", "bot", "ai"], "assistant")}
_MESSAGES_AS_TEXT = re.compile(
    r"""\s*\[\s*\{(?=.*["']role["']\s*:)(?=.*["']content["']\s*:)""", re.S
)
_MEDIA_COLUMN = re.compile(r"image|img|picture|video|audio", re.IGNORECASE)
_MEDIA_FILE = re.compile(r"^data:\w+/|\.(png|jpe?g|gif|webp|bmp|tiff?|mp[34]|wav|flac)$", re.I)


def read_prompt(value: Any, field: str, may_be_blank: bool = False) -> str | Messages:
    """Give a prompt as text, or as messages whose contents are text, or raise ValueError."""
    if isinstance(value, str) and _MESSAGES_AS_TEXT.match(value) and value.rstrip()[-1] in "]}":
        value = _parsed(value, field)
    if isinstance(value, str) and (may_be_blank or value.strip()):
        return value
    if not (isinstance(value, list | tuple) and value and all(map(_is_message, value))):
        raise ValueError(
            f"{field!r} must be text or a list of messages with role and content, "
            f"not {value!r:.60}."
        )
    messages = [
        _message(turn, f"message {n} of {field!r}", may_be_blank) for n, turn in enumerate(value, 1)
    ]
    if not (may_be_blank or any(turn.get("content", "").strip() for turn in messages)):
        raise ValueError(f"every message of {field!r} is empty.")
    return messages


def refuse_media(columns: Mapping[str, Any]) -> None:
    """Raise ValueError for a row whose question may be about what the model never sees."""
    for name, value in columns.items():
        if _MEDIA_COLUMN.search(name) and _is_media(value):
            raise ValueError(
                f"{name!r} holds an image, a video or a sound, and the model is given only text. "
                f"If the text is enough, have data.transform return {{{name!r}: None}}."
            )


def without_nulls(value: Any) -> Any:
    """Undo what Parquet does to objects: it gives each every key that any of them has."""
    if isinstance(value, Mapping):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def _is_media(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_media, value))
    if isinstance(value, Mapping):
        return any(map(_is_media, value.values()))
    if isinstance(value, str):
        return bool(_MEDIA_FILE.search(value))
    return not isinstance(value, int | float | None)  # Bytes, or a decoded picture.


def _parsed(text: str, field: str) -> Any:
    """Read a list that was written into a cell, as JSON or as Python prints it."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text.strip())
    raise ValueError(
        f"{field!r} holds messages written as text, which is neither JSON nor a Python list. "
        "Save the rows as JSONL or Parquet."
    )


def _is_message(value: Any) -> bool:
    has_role = isinstance(value, Mapping) and isinstance(value.get("role"), str)
    return has_role and ("content" in value or "tool_calls" in value)


def _message(turn: Mapping[str, Any], place: str, may_be_blank: bool) -> dict[str, Any]:
    # Parquet gives every message every key that any of them has.
    message = {key: item for key, item in turn.items() if item is not None}
    role = turn["role"].strip().lower()
    message["role"] = role = _OTHER_NAMES.get(role, role)
    if "content" in message:
        message["content"] = text_of(message["content"], place)
    elif message.get("tool_calls"):
        return message
    # An empty system message turns a template's own off, and an empty prefill is harmless.
    is_blank = role == "user" and not message.get("content", "").strip()
    if "content" not in message or (is_blank and not may_be_blank):
        raise ValueError(f"{place} is empty.")
    return message


def text_of(content: Any, place: str) -> str:
    """Join the parts of a message's content with nothing between them, as templates do."""
    if isinstance(content, str | int | float) and content == content:  # A missing value may be NaN.
        return str(content)
    if isinstance(content, list | tuple):
        return "".join(text_of(part, place) for part in content)
    is_part = isinstance(content, Mapping) and content.get("type") in (None, "text", "input_text")
    if is_part and isinstance(content.get("text"), str):
        return content["text"]
    raise ValueError(f"{place} holds {content!r:.60}, and the model is given only text.")
