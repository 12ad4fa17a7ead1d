"""Image files: checked once, known by their content, and opened as a person sees them.

A message's content is always text. An image stands in it as its *mark*: its digest, between two
characters that Unicode never assigns. So whatever hashes or compares messages goes by the images'
content too. A mark counts only beside its `Picture`, and is otherwise just text.
"""

import base64
import hashlib
import io
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from grpojax.errors import RunFailure
from grpojax.runtime.text import ends_of

MARKS = re.compile("(\ufdd1[0-9a-f]{32}\ufdd2)")
MAX_BYTES, MAX_PIXELS = 2**26, 2**26
_FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"
_PARTS = "image", "image_url", "input_image"
_HOLDERS = "bytes", "data", "base64", "image", "image_url", "source", "url", "path", "file_id"
_BASE64 = re.compile(r"data:[^,]*;base64,|(?=iVBORw0KGg|/9j/|R0lGOD|UklGR)")


@dataclass(frozen=True, slots=True, repr=False)
class Picture:
    """An image that was whole when it was read. `size` is its width and height, when upright."""

    mark: str
    size: tuple[int, int]
    source: Path | bytes

    def __repr__(self) -> str:
        return self.mark

    def content(self) -> bytes:
        """Give its file's bytes."""
        if isinstance(self.source, bytes):
            return self.source
        if not self.source.is_file() or _mark(content := self.source.read_bytes()) != self.mark:
            raise RunFailure(f"The image {self.source} has changed or gone since the run began.")
        return content

    def open(self) -> Any:
        """Give it as an upright PIL image in RGB."""
        return _decoded(self.content())

    def thumbnail(self) -> str:
        """Give a small copy, as a data URL."""
        (image := self.open()).thumbnail((160, 160))
        image.save(file := io.BytesIO(), "JPEG")
        return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def with_marks(value: Any, mark_of: Callable[[Any], str]) -> Any:
    """Copy messages, or their parts, with a part of text in place of each image's.

    `mark_of` gets what that part holds, or None if it only says where an image goes.
    """
    if isinstance(value, list | tuple):
        return [with_marks(item, mark_of) for item in value]
    if not isinstance(value, Mapping):
        return value
    if value.get("type") in _PARTS:
        return {"type": "text", "text": mark_of(_held(value))}
    inner = [key for key in ("content", "value", "parts", "output") if key in value]
    return {**value, **{key: with_marks(value[key], mark_of) for key in inner}}


def read_parts(value: Any, pictures: dict[str, Picture], refusal: str) -> Any:
    """Mark the images that a tool or an agent shows, and add them to `pictures`.

    Raise ValueError for a bad one, or for any if the run has a `refusal`.
    """

    def mark_of(given: Any) -> str:
        if refusal:
            raise ValueError(f"It holds an image, and {refusal}")
        try:
            picture = read_picture(given, known=pictures)
        except ValueError as problem:
            raise ValueError(f"An image cannot be used: {problem}") from None
        pictures[picture.mark] = picture
        return picture.mark

    return with_marks(value, mark_of)


def cut(text: str, most: int) -> str:
    """Keep a text's two ends, as `ends_of` does. An image stays whole, or goes."""
    return re.sub(f"{MARKS.pattern}|\ufdd1[0-9a-f]*|[0-9a-f]*\ufdd2", r"\1", ends_of(text, most))


def is_image_file(path: Path) -> bool:
    """Tell by its name whether a file is one that a row may name as its image."""
    return path.suffix[1:].upper() in (*_FORMATS, "JPG", "TIF")


def read_picture(
    given: Any, folder: Path | None = None, known: Mapping[str, Picture] = {}
) -> Picture:
    """Check an image in any of its usual forms, or raise ValueError. No URL is ever fetched.

    Only with a `folder` may it be a path. One that is `known` by its mark is not decoded again.
    """
    if isinstance(given := _held(given), Picture):
        return given
    if not find_spec("PIL"):
        raise ValueError("images need the `vision` extra.")
    if hasattr(given, "getpixel"):  # PIL's images have that. Their encoding varies by version.
        (image := _decoded(given)).save(file := io.BytesIO(), "PNG", compress_level=1)
        return Picture(
            _mark(f"{image.size}".encode() + image.tobytes()), image.size, file.getvalue()
        )
    source = _source(given, folder)
    try:
        if (len(source) if isinstance(source, bytes) else source.stat().st_size) > MAX_BYTES:
            raise ValueError(f"it has over {MAX_BYTES:,} bytes.")
        content = source if isinstance(source, bytes) else source.read_bytes()
        mark = _mark(content)
        return known.get(mark) or Picture(mark, _decoded(content).size, source)
    except (OSError, ValueError) as problem:
        raise ValueError(f"{source}: {problem}" if isinstance(source, Path) else problem) from None


def _mark(content: bytes) -> str:
    return f"\ufdd1{hashlib.sha256(content).hexdigest()[:32]}\ufdd2"


def _held(given: Any) -> Any:
    """Look inside the objects of `datasets`, transformers, OpenAI, Anthropic and MCP."""
    while isinstance(given, Mapping):
        key = next((key for key in _HOLDERS if given.get(key) is not None), "")
        if isinstance(given := given.get(key), str) and key in ("data", "base64"):
            given = given if _BASE64.match(given) else f"data:;base64,{given}"
    return given


def _source(given: Any, folder: Path | None) -> Path | bytes:
    if isinstance(given, bytes | bytearray):
        return bytes(given)
    if not (isinstance(given, str | Path) and (text := str(given).strip())):
        raise ValueError(f"{given!r:.60} is no image.")
    if start := _BASE64.match(text):
        try:
            return base64.b64decode(text[start.end() :])
        except ValueError as problem:
            raise ValueError(f"its base64 is broken: {problem}.") from None
    if folder is None:
        raise ValueError("no URL is fetched and no file is read. Give its own bytes, in base64.")
    if re.match(r"\w+://", text := text.removeprefix("file://")):
        raise ValueError(
            "a URL is not fetched. Download it, or have data.transform give its bytes."
        )
    if not os.path.isfile(path := (folder / text).absolute()):
        raise ValueError(f"there is no file {path!s:.300}.")
    return path


def _decoded(given: Any) -> Any:
    """Give a file's first frame upright, in 8 bits, and on white where it is transparent."""
    from PIL import Image, ImageOps

    too_large = f"it has over {MAX_PIXELS:,} pixels."
    try:
        image = Image.open(io.BytesIO(given), "r", _FORMATS) if isinstance(given, bytes) else given
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        image = ImageOps.exif_transpose(image)
    except Image.DecompressionBombError:
        raise ValueError(too_large) from None
    except Image.UnidentifiedImageError:
        raise ValueError(f"it is broken, or none of {', '.join(_FORMATS)}.") from None
    except Exception as error:  # Pillow's decoders raise errors of many types.
        raise ValueError(f"it is broken: {error}.") from None
    if image.mode in ("I", "F"):
        raise ValueError("it holds signed or 32-bit numbers, which have no set brightness.")
    if image.mode.startswith("I;16"):  # Pillow would clip these at 255.
        levels = np.asarray(image)
        is_clear = levels == image.info.get("transparency", -1)
        image = Image.fromarray(np.where(is_clear, 255, levels >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
