"""A vision tower's shape: a transformer over one image's patches (arXiv 2010.11929).

Each square of `merge` by `merge` patches becomes one token of the text model. Patches are listed
square by square, so that merging is a reshape. With a merge of 2, an image of two tokens has

    0 1 4 5
    2 3 6 7
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from grpojax.errors import Refusal
from grpojax.model_input import Media

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu_pytorch_tanh": jax.nn.gelu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "silu": jax.nn.silu,
}
_LEAST_TOKENS = 64


class TowerNames(NamedTuple):
    """What a family's files call the parts. Those after `layers` are within each layer."""

    patches: str
    table: str
    layers: str
    attention_norm: str
    qkv: tuple[str, ...]
    output: str
    mlp_norm: str
    up: str
    down: str


class Merger(NamedTuple):
    """From the patches after some `layers` to tokens: a norm, and maps with a GELU between them."""

    layers: int
    norm: str
    maps: tuple[str, ...]
    bias: bool = True
    norms_whole_token: bool = False


class Patches(NamedTuple):
    """An image for the tower, padded to P patches, of which it has `count`.

    Each patch has a row and a column in the image, and others in the table of learned positions.
    """

    pixels_PV: Any
    in_image_P2: Any
    in_table_P2: Any
    count: Any


@dataclass(frozen=True, kw_only=True)
class Tower:
    """`kernel` is a patch's shape, channels first. The learned positions are `side` by `side`.

    The first merger's tokens replace the text model's embeddings. Those of any others are added
    after its first layers, one to each (DeepStack, arXiv 2406.04334). With a `rope_base` the tower
    takes images of any size: it has rotary positions, and interpolates the learned ones. Without,
    it takes square tiles. With `sections`, the text model's positions have three axes (M-RoPE,
    arXiv 2409.12191). No image has more than `largest` tokens, if that is known.
    """

    layers: int
    width: int
    mlp: int
    heads: int
    kernel: tuple[int, ...]
    merge: int
    side: int
    activation: str
    epsilon: float
    names: TowerNames
    mergers: tuple[Merger, ...]
    image_token: int
    rope_base: float = 0
    sections: tuple[int, ...] = ()
    trained: bool = False
    largest: int | None = None

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS:
            raise Refusal(
                f"config.json: the tower's hidden_act {self.activation!r} is not implemented."
            )

    def layer_shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """List one layer's tensors."""
        names, width = self.names, self.width
        for name in (names.attention_norm, names.mlp_norm):
            yield from _with_bias(name, width)
        for name in names.qkv:
            yield from _with_bias(name, 3 * width // len(names.qkv), width)
        yield from _with_bias(names.output, width, width)
        yield from _with_bias(names.up, self.mlp, width)
        yield from _with_bias(names.down, width, self.mlp)

    def other_shapes(self, hidden: int) -> Iterator[tuple[str, tuple[int, ...]]]:
        """List the tensors outside the layers, as files have them, for a text model's `hidden`."""
        yield from _with_bias(self.names.patches, self.width, *self.kernel)
        yield f"{self.names.table}.weight", (self.side**2, self.width)
        merged = self.width * self.merge**2
        for merger in self.mergers:
            yield from _with_bias(merger.norm, merged if merger.norms_whole_token else self.width)
            for name in merger.maps:
                outputs = hidden if name == merger.maps[-1] else merged
                yield f"{name}.weight", (outputs, merged)
                if merger.bias:
                    yield f"{name}.bias", (outputs,)

    def room(self, tokens: int) -> int:
        """Give the tokens to which an image is padded, so that few sizes need compiling."""
        if not self.rope_base:
            return tokens
        return max(_LEAST_TOKENS, 1 << (tokens - 1).bit_length())

    def patches(self, image: Media | None, room: int) -> Patches:
        """Load an image's patches, padded to `room` tokens. None gives padding alone."""
        size = room * self.merge**2
        pixels = np.zeros((size, math.prod(self.kernel)), np.float32)
        in_image, in_table = np.zeros((2, size, 2), np.float32)
        if image is None:
            return Patches(pixels, in_image, in_table, np.int32(0))
        rows, columns, *within = np.indices((*image.grid, self.merge, self.merge)).reshape(4, -1)
        places = np.stack([rows, columns], 1) * self.merge + np.stack(within, 1)
        count, lengths, loaded = len(places), np.multiply(image.grid, self.merge), image.load()
        in_image[:count] = places
        if self.rope_base:
            pixels[:count] = loaded
            in_table[:count] = places * (self.side - 1) / np.maximum(lengths - 1, 1)
        else:
            channels, height, width = self.kernel
            used = loaded[:, : lengths[0] * height, : lengths[1] * width]
            cut = used.reshape(channels, lengths[0], height, lengths[1], width)
            pixels[:count] = cut[:, places[:, 0], :, places[:, 1]].reshape(count, -1)
            in_table[:count] = places * self.side // lengths
        return Patches(pixels, in_image, in_table, np.int32(count))

    def shifts(self, media: Sequence[Media], length: int) -> np.ndarray:
        """Give each token's positions in time, row and column, less its index: [length, 3].

        An image takes as many positions as its longer side has tokens. With one of 2 by 2:

            token    a  □  □  □  □  b
            time     0  1  1  1  1  3
            row      0  1  1  2  2  3
            column   0  1  2  1  2  3
        """
        shifts = np.zeros((length, 3), np.int32)
        if not self.sections:
            return shifts
        for image in media:
            places = np.indices((1, *image.grid)).reshape(3, -1) - np.arange(image.length)
            shifts[image.start : image.end] += places.T[: max(length - image.start, 0)]
            shifts[image.end :] += self.text_shift([image])
        return shifts

    def text_shift(self, media: Sequence[Media]) -> int:
        """Give the position less the index, for a token after these images."""
        return sum(max(image.grid) - image.length for image in media) if self.sections else 0


def _with_bias(name: str, *shape: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    yield f"{name}.weight", shape
    yield f"{name}.bias", shape[:1]
