"""Finding the pictures, videos and sounds in a row that the model would never see."""

import re
from collections.abc import Mapping
from typing import Any

from grpojax.errors import Refusal
from grpojax.runtime.pictures import Picture
from grpojax.types import Episode, Row

_NAME = re.compile(
    r"image|img|picture|photo|screenshot|thumbnail|pixel_values|video|audio", re.IGNORECASE
)
_PLACEHOLDER = re.compile(r"<\|?(?:image|img|video|audio)(?:[ _]?(?:\d+|pad))?\|?>", re.IGNORECASE)
_FILE = re.compile(
    r"\.(?:png|jpe?g|gif|webp|avif|heic|bmp|tiff?|svg|mp[34]|mov|avi|mkv|webm|wav|flac|ogg|m4a)"
    r"(?:[?#]\S*)?\W{0,4}$",
    re.IGNORECASE,
)
_URL = re.compile(r"\W{0,4}(?:https?|s3|gs|file)://")
# A data URL, then the first bytes of PNG, JPEG, GIF and RIFF: in base64, or as Python prints them.
_ENCODED = re.compile(
    r"\W{0,4}(?:data:(?:image|video|audio)/|(?:b')?(?:iVBORw0KGg|/9j/|R0lGOD|UklGR)[\w+/]{16}"
    r"|(?:bytes': )?b['\"]\\x(?:89PNG|ff\\xd8))"
)
_RAW = b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF"
_SHOWN = "prompt", "messages", "question", "problem", "instruction", "conversations"
_NOT_MEDIA = *_SHOWN, "completion", "tools", "functions"


def refuse_media(columns: Mapping[str, Any]) -> None:
    """Raise ValueError for a row whose question may be about what the model never sees.

    A picture's own bytes count wherever they are. A path or a URL counts under a name such as
    `screenshot`, and a picture's path also where the prompt has a place such as `<image>`. Without
    such a place, `extra_info` is left to rewards and tools.
    """
    has_place = any(_has_place(columns.get(name)) for name in _SHOWN)
    for name, value in columns.items():
        is_left = name in _NOT_MEDIA or (name == "extra_info" and not has_place)
        if not is_left and holds_media(name, value, has_place):
            raise ValueError(
                f"{name!r} holds an image, a video or a sound, which the model would not see. "
                "Images go in `image` or `images`. "
                f"If the text is enough, have data.transform return {{{name!r}: None}}. One that "
                "only a reward or a tool needs may stand in `extra_info`."
            )


def refuse_images(reader: str, row: Row, episode: Episode | None = None) -> None:
    """Keep what reads only text from scoring an answer about an image."""
    if row.pictures or (episode and episode.pictures):
        raise Refusal(f"{row.origin}: the policy is shown an image, and {reader} reads only text.")


def holds_media(name: str, value: Any, has_place: bool = False) -> bool:
    """Look through a value that stands under `name`."""
    if isinstance(value, int | float | Picture | None):
        return False
    if isinstance(value, list | tuple):
        return any(holds_media(name, item, has_place) for item in value)
    if isinstance(value, Mapping):
        return any(holds_media(f"{name}.{key}", item, has_place) for key, item in value.items())
    is_named = bool(_NAME.search(name))
    if isinstance(value, str):
        is_wanted = is_named or has_place
        is_a_link = is_wanted and (_FILE.search(value) or _URL.match(value))
        return bool(is_a_link or _ENCODED.match(value))
    is_raw = isinstance(value, bytes) and value.startswith(_RAW)
    return is_named or is_raw or hasattr(value, "getpixel")  # PIL's pictures have that.


def _has_place(value: Any) -> bool:
    if isinstance(value, list | tuple | Mapping):
        return any(map(_has_place, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, str) and bool(_PLACEHOLDER.search(value))
