"""A row's images: read from TRL's and verl's columns, and marked where they go.

    {"prompt": "Is <image> like <image>?", "images": ["a.png", {"bytes": ...}]}

becomes a prompt with two marks (`runtime/pictures.py`), and two `Picture`s in `images`.
"""

import re
from collections.abc import Mapping
from os.path import isfile
from pathlib import Path
from typing import Any

from grpojax.chat.embedded import parsed_if_possible
from grpojax.chat.media import holds_media
from grpojax.chat.messages import read_prompt
from grpojax.runtime.pictures import Picture, read_picture, with_marks

COLUMNS = "images", "image"
_PLACE = re.compile(r"<image>|<\|vision_start\|><\|image_pad\|><\|vision_end\|>")
_ANSWERS = "completion", "chosen", "rejected"


def marked(
    columns: Mapping[str, Any], field: str, prompt: Any, folder: Path
) -> tuple[dict[str, Any], tuple[Picture, ...]]:
    """Give the columns that images change, and those images, or raise ValueError.

    The `prompt` is from `field`. A path begins at `folder`.
    """
    pictures: list[Picture] = []
    empty_parts = 0

    def read(given: Any, what: str) -> Picture:
        try:
            pictures.append(read_picture(given, folder))
        except ValueError as problem:
            raise ValueError(f"{what} holds an image that cannot be used: {problem}") from None
        return pictures[-1]

    def mark_of(given: Any) -> str:
        nonlocal empty_parts
        empty_parts += given is None
        return "<image>" if given is None else read(given, "a message").mark

    texts = {name: columns[name] for name in ("messages", *_ANSWERS) if name in columns}
    texts = {k: with_marks(_unpacked(x), mark_of) for k, x in (texts | {field: prompt}).items()}
    column, given = _given(columns, texts, folder)
    if not (pictures or given or empty_parts):
        return {}, ()
    listed = [read(one, repr(column)) for one in given]
    if listed or empty_parts:
        fill = _in_places if _PLACE.search(str(texts)) else _in_front
        texts = fill(texts, field, [picture.mark for picture in listed])
    if listed:
        texts |= dict.fromkeys(_names(columns))
        texts[column] = listed[0] if column.lower() == "image" and len(listed) == 1 else listed
    return texts, tuple(pictures)


def _names(columns: Mapping[str, Any]) -> list[str]:
    return [name for usual in COLUMNS for name in columns if str(name).lower() == usual]


def _unpacked(value: Any) -> Any:
    """A table's cell holds its messages as text."""
    has_parts = isinstance(value, str) and re.search(r"""type["']:\s*["'](input_)?image""", value)
    return parsed_if_possible(value) if has_parts else value


def _given(columns: Mapping[str, Any], texts: Any, folder: Path) -> tuple[str, list[Any]]:
    """List what the first of the `COLUMNS` holds. `image: python:3.12` is only a text."""
    for name in _names(columns):
        value = parsed_if_possible(columns[name])
        if value is None or (isinstance(value, str | list | tuple) and not value):
            continue
        listed = list(value) if isinstance(value, list | tuple) else [value]
        paths = (folder / one for one in listed if isinstance(one, str))
        if holds_media(name, value) or _PLACE.search(str(texts)) or any(map(isfile, paths)):
            return name, listed
    return "", []


def _in_places(texts: dict[str, Any], field: str, marks: list[str]) -> dict[str, Any]:
    """An answer may go on from the prompt, or be the whole conversation again."""
    counts = {name: len(_PLACE.findall(str(text))) for name, text in texts.items()}
    asked, filled = counts[field], {}
    for name, count in counts.items():
        first = asked if name in _ANSWERS and asked + count == len(marks) else 0
        is_continued = name == field and any(counts.get(x) for x in _ANSWERS) and count < len(marks)
        if count and first + count != len(marks) and not is_continued:
            raise ValueError(
                f"it has {len(marks)} images in `images` or `image`, and {name!r} has places for "
                f"{count}. A place is <image>, or an image's part with nothing in it."
            )
        filled[name] = _substituted(texts[name], marks[first:])
    return filled


def _in_front(texts: dict[str, Any], field: str, marks: list[str]) -> dict[str, Any]:
    """Begin the first user's message with the marks, in each column that may have that message."""
    fronted: dict[str, Any] = {}
    for name, text in texts.items():
        if name == field or (name != "completion" and text and isinstance(text, list)):
            messages = read_prompt(text, name, may_be_blank=True)
            if isinstance(messages, str):
                fronted[name] = "".join(marks) + messages
            elif first := next((one for one in messages if one["role"] == "user"), None):
                first["content"], fronted[name] = "".join(marks) + first["content"], messages
    if not fronted:
        raise ValueError("it has images, and no message of the user's for them.")
    return texts | fronted


def _substituted(value: Any, marks: list[str]) -> Any:
    """Use up the marks, in order."""
    if isinstance(value, Mapping):
        return {key: _substituted(item, marks) for key, item in value.items()}
    if isinstance(value, list):
        return [_substituted(item, marks) for item in value]
    return _PLACE.sub(lambda _: marks.pop(0), value) if isinstance(value, str) else value
