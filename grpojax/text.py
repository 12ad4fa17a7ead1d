"""Text in and out: decoding users' files, and showing users' words safely in a terminal."""

import json
import re

from grpojax.errors import Refusal

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def decode(content: bytes, name: str) -> str:
    """Decode UTF-8, UTF-16 or UTF-32 with any line ending. Other encodings cannot be told apart."""
    encoding = json.detect_encoding(content)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise Refusal(
            f"{name}, line {line}: byte 0x{error.object[error.start]:02x} is not "
            f"{error.encoding.upper()}. Save the file with the UTF-8 encoding."
        ) from None
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def printable(text: str) -> str:
    """Spell out control characters, so that no text can steer a terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def clock(seconds: float) -> str:
    """Write a duration as hours:minutes:seconds."""
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
