"""Images as a model's tokens and pixels, just as transformers' processor for it gives them.

An image's tokens follow from its size alone. Its pixels are made when they are first loaded.
"""

import json
import math
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import psutil

from grpojax.errors import Refusal
from grpojax.model_input import Media
from grpojax.runtime.pictures import MARKS, Picture
from grpojax.runtime.plain_data import digest

if TYPE_CHECKING:
    from grpojax.models.tower import Tower

_FAKE = "<fake_token_around_image>"
_CACHED_SHARE = 1 / 16
"""So much of the host's memory may hold pixels."""


@dataclass(frozen=True, slots=True)
class Tile:
    """The `load` of a `Media`, as plain data. `settings` are the processor's, as JSON."""

    settings: str
    picture: Picture
    number: int

    def __call__(self) -> np.ndarray:
        """Give the pixels."""
        pixels: np.ndarray = _cached_tiles()(self.settings, self.picture)[self.number]
        return pixels


class Vision:
    """The images of a run that takes none, for the reason in `refusal`.

    `place` is what a chat template writes for one, and `token` what the tower's output replaces.
    """

    place = token = ""

    def __init__(self, refusal: str) -> None:
        self.refusal = refusal

    def expanded(self, text: str, pictures: Iterable[Picture]) -> tuple[str, list[Media]]:
        """Write out the tokens for these pictures' marks. The media have no `start` yet."""
        if not (known := {picture.mark: picture for picture in pictures}):
            return text, []
        pieces, media = MARKS.split(text), []
        for number, piece in enumerate(pieces):
            if piece in known:
                pieces[number], tiles = self._shown(known[piece])
                media += tiles
        return "".join(pieces), media

    def _shown(self, picture: Picture) -> tuple[str, list[Media]]:
        raise ValueError(f"it has an image, and {self.refusal}")


BLIND = Vision("the model is given only text.")


class _Processed(Vision):
    """Subclasses name transformers' class, and the `arguments` that leave the tower fitting."""

    kind: str
    arguments: tuple[str, ...]

    def __init__(self, folder: Path, given: Mapping[str, Any], tower: "Tower") -> None:
        super().__init__("")
        self._folder, self._given, self._tower = folder, given, tower
        if unknown := sorted(given.keys() - self.arguments):
            takes = ", ".join(self.arguments)
            raise Refusal(f"data.processor_args: this model takes {takes}, not {unknown[0]!r}.")

    @cached_property
    def _settings(self) -> str:
        """They are read at the first image, which spares a run on text the imports."""
        import transformers

        try:
            stored, _ = getattr(transformers, self.kind).get_image_processor_dict(self._folder)
            settings = json.dumps([self.kind, stored | dict(self._given)], sort_keys=True)
            _, count, grid = self._layout(processor := _processor(settings), 70, 50)
            shape = count, *grid, self._tower.merge**2, *self._tower.kernel
            if _tiles(processor, np.zeros((50, 70, 3), np.uint8)).size != math.prod(shape):
                raise ValueError("its pixels do not fit the model's tower.")
        except Exception as error:
            raise Refusal(
                f"The image processor in {self._folder} cannot be used with data.processor_args "
                f"{dict(self._given)}: {error}"
            ) from None
        return settings

    def _shown(self, picture: Picture) -> tuple[str, list[Media]]:
        text, count, grid = self._layout(_processor(settings := self._settings), *picture.size)
        name, length = digest([settings, picture.mark])[:32], grid[0] * grid[1]
        tiles = (Tile(settings, picture, number) for number in range(count))
        return text, [Media(0, length, f"{name}-{x.number}", grid, x) for x in tiles]

    def _layout(self, processor: Any, width: int, height: int) -> tuple[str, int, tuple[int, int]]:
        """Give an image's text, the number of its tiles, and each one's grid of tokens."""
        raise NotImplementedError


class TiledVision(_Processed):
    """SmolVLM's: rows of square tiles, and then the whole image as one more."""

    place = token = "<image>"
    kind, arguments = "Idefics3ImageProcessorPil", ("do_image_splitting", "size", "resample")

    def _layout(self, processor: Any, width: int, height: int) -> tuple[str, int, tuple[int, int]]:
        _, rows, columns = processor.get_number_of_image_patches(height, width, {})
        side = self._tower.side // self._tower.merge
        tile, text = self.token * side**2, ""
        for row in range(1, rows + 1):
            text += "".join(f"{_FAKE}<row_{row}_col_{n + 1}>{tile}" for n in range(columns))
            text += "\n\n" if row == rows else "\n"
        return f"{text}{_FAKE}<global-img>{tile}{_FAKE}", rows * columns + 1, (side, side)


class PatchedVision(_Processed):
    """Qwen's: one grid of any shape."""

    place, token = "<|vision_start|><|image_pad|><|vision_end|>", "<|image_pad|>"
    kind, arguments = "Qwen2VLImageProcessorPil", ("min_pixels", "max_pixels", "size", "resample")

    def _layout(self, processor: Any, width: int, height: int) -> tuple[str, int, tuple[int, int]]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        side, size = processor.patch_size * processor.merge_size, processor.size
        height, width = smart_resize(height, width, side, size.shortest_edge, size.longest_edge)
        rows, columns = height // side, width // side
        return self.place.replace(self.token, self.token * rows * columns), 1, (rows, columns)


def placed(media: Sequence[Media], ids: np.ndarray, token: int) -> tuple[Media, ...]:
    """Find where the media of a text start in its ids, in which they are runs of that token."""
    lengths, places = [one.length for one in media], np.flatnonzero(ids == token)
    if len(places) != sum(lengths):
        raise ValueError("it spells an image's token where there is no image.")
    starts = places[np.cumsum(lengths) - lengths].tolist()
    return tuple(replace(one, start=start) for one, start in zip(media, starts, strict=True))


@cache
def _processor(settings: str) -> Any:
    import transformers

    kind, keywords = json.loads(settings)
    return getattr(transformers, kind).from_dict(keywords)


def _tiles(processor: Any, image: Any) -> np.ndarray:
    pixels = processor([image], return_tensors="np")["pixel_values"]
    tiles: np.ndarray = pixels[0] if pixels.ndim == 5 else pixels[None]
    tiles.flags.writeable = False
    return tiles


@cache
def _cached_tiles() -> Any:
    from cachetools import LRUCache, cached

    room = psutil.virtual_memory().total * _CACHED_SHARE
    kept = LRUCache[Any, np.ndarray](room, lambda tiles: tiles.nbytes)
    once = cached(kept, lambda x, picture: (x, picture.mark), condition=threading.Condition())
    return once(lambda settings, picture: _tiles(_processor(settings), picture.open()))
