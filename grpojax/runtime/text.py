"""Text in and out: decoding users' files, and showing users' words safely in a terminal."""

import io
import json
import re
from collections.abc import Iterator
from typing import IO

from grpojax.errors import Refusal

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def read_lines(file: IO[bytes], name: str, longest: int = -1) -> Iterator[str]:
    """Decode UTF-8, UTF-16 or UTF-32 with any line ending. Other encodings cannot be told apart.

    A line of over `longest` characters comes in pieces.
    """
    encoding, number = json.detect_encoding(file.read(4)), 1
    file.seek(0)
    text = io.TextIOWrapper(file, encoding)
    try:
        while line := text.readline(longest):
            yield line.lstrip("\ufeff").removesuffix("\x1a")
            number += line.endswith("\n")
    except UnicodeDecodeError as error:
        number += error.object.count(b"\n", 0, error.start)
        raise Refusal(
            f"{name}, line {number}: byte 0x{error.object[error.start]:02x} is not "
            f"{error.encoding.upper()}. Save the file with the UTF-8 encoding."
        ) from None


def decode(content: bytes, name: str) -> str:
    """Decode a whole small file."""
    return "".join(read_lines(io.BytesIO(content), name))


def printable(text: str) -> str:
    """Spell out control characters, so that no text can steer a terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def ends_of(text: str, most: int) -> str:
    """Keep `most` characters of a longer text: its beginning and its end."""
    if len(text) <= most:
        return text
    return f"{text[: most - most // 2]}\n[…]\n{text[len(text) - most // 2 :]}"


def clock(seconds: float) -> str:
    """Write a duration as hours:minutes:seconds."""
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
