"""From parameters to named host tensors: the conversion behind publishing, export and hashes.

A stack of layers can be larger than a device: all of Qwen3-30B-A3B's `gate_up_proj` is 72 GiB. So
whatever leaves the devices is cut into pieces of a few layers, and converted a piece at a time.
"""

import hashlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from grpojax.models import expert_mlps
from grpojax.models.ops import nf4
from grpojax.models.ops.numerics import Numerics
from grpojax.models.ops.products import linear
from grpojax.models.sharding import on_every_host, to_host
from grpojax.models.tensors import Architecture, Params, Role, Tensor

Index = tuple[slice, ...]
Adapters = Literal["apart", "scaled", "merged"]
PIECE_BYTES = 2**29
"""The most that a piece holds, unless one layer alone is more."""
_ADAPTERS_OF: dict[Role, tuple[Role, Role]] = {
    "weight": ("lora_A", "lora_B"),
    "gate_up": ("gate_up_A", "gate_up_B"),
    "down": ("down_A", "down_B"),
}


class Piece(NamedTuple):
    """Some layers of a tensor, on the devices, and their public names. Every host has all of it."""

    names: tuple[str, ...]
    array: jax.Array


class Sources(NamedTuple):
    """What a dense tensor is made from. With `absmax`, `array` has 4-bit codes."""

    array: Any
    absmax: Any = None
    lora_a: Any = None
    lora_b: Any = None


@dataclass(frozen=True)
class Conversion:
    """How a dense tensor's pieces are made: with so many `layers` each, and split by `sharding`.

    `scale` multiplies the adapter that is merged in or, if there is none, the array itself.
    """

    tensor: Tensor
    sources: Sources
    dtype: str
    layers: int
    sharding: NamedSharding
    scale: float

    @property
    def program(self) -> jax.stages.Wrapped:
        """It gives the piece that begins at a layer, from `(sources, first)`."""
        layers = self.layers if self.tensor.is_stacked else None
        stored = self.sources.array.sharding
        return _converter(self.dtype, layers, self.scale, stored, self.sharding)

    @property
    def piece(self) -> jax.ShapeDtypeStruct:
        """What the program gives."""
        layers = (self.layers,) if self.tensor.is_stacked else ()
        shape = *layers, *self.tensor.public_shape
        return jax.ShapeDtypeStruct(shape, self.dtype, sharding=self.sharding)

    @property
    def changes_nothing(self) -> bool:
        """Whether the array is its own only piece, so that no program need copy it."""
        array = self.sources.array
        is_whole = self.layers == len(self.tensor.public)
        is_as_wanted = array.dtype == self.dtype and array.sharding == self.sharding
        return is_whole and is_as_wanted and self.scale == 1 and self.sources.lora_a is None

    def pieces(self) -> Iterator[Piece]:
        """Start each piece's program when the piece is asked for."""
        tensor, sources = self.tensor, self.sources
        for first in range(0, len(tensor.public), self.layers):
            array = sources.array if self.changes_nothing else self.program(sources, first)
            yield Piece(tensor.public[first : first + self.layers], array)


def conversions(
    architecture: Architecture,
    params: Mapping[str, Any],
    dtype: str | None = None,
    adapters: Adapters = "apart",
) -> Iterator[Conversion]:
    """Plan each dense tensor in `dtype`, or else in its own. `params` may be mere shapes.

    `adapters` stay `apart`, are `scaled` so that B includes alpha / rank, or are `merged` into
    their weights as W + alpha / rank × B A.
    """
    lora = architecture.lora
    for name, array in sorted(params.items()):
        tensor, sources, scale = architecture.tensors[name], Sources(array), 1.0
        if tensor.role == "absmax" or (tensor.is_adapter and adapters == "merged"):
            continue
        if tensor.role == "codes":
            sources = Sources(array, params[str(architecture.name_of(tensor.part, "absmax"))])
            tensor = architecture.dense.tensors[name.removesuffix(".codes")]
        if lora and adapters == "scaled" and tensor.role == "lora_B":
            scale = lora.scale
        if lora and adapters == "merged" and tensor.role in _ADAPTERS_OF:
            a, b = (architecture.name_of(tensor.part, role) for role in _ADAPTERS_OF[tensor.role])
            if a and b:
                sources, scale = sources._replace(lora_a=params[a], lora_b=params[b]), lora.scale
        wanted = dtype or (tensor.dtype if sources.absmax is not None else array.dtype.name)
        wanted = tensor.copied_as(wanted)
        layers, sharding = _layers_a_piece(tensor, wanted), on_every_host(array.sharding)
        yield Conversion(tensor, sources, wanted, layers, sharding, scale)


def start_fetching(array: jax.Array, numerics: Numerics) -> list[tuple[Index, jax.Array]]:
    """Give this host's shards of a piece, each once. From GPUs they set out for pinned memory.

    Each GPU then sends its own part, at the speed of its link, and NumPy reads it where it lands.
    """
    shards = {str(shard.index): shard for shard in array.addressable_shards}.values()
    return [(one.index, one.data if numerics.on_cpus else to_pinned(one.data)) for one in shards]


def fetched(array: jax.Array, numerics: Numerics) -> np.ndarray:
    """Copy an array, of which this host's devices have every part, to the host."""
    host = np.empty(array.shape, array.dtype)
    for index, shard in start_fetching(array, numerics):
        host[index] = to_host(shard)
    return host


def to_pinned(array: Any) -> jax.Array:
    """Start copying an array into the host's pinned memory."""
    return jax.device_put(array, array.sharding.with_memory_kind("pinned_host"))


def named(
    architecture: Architecture,
    params: Params,
    dtype: str | None = None,
    adapters: Adapters = "apart",
) -> Iterator[tuple[str, np.ndarray]]:
    """Fetch each layer of those tensors, under its public name. All hosts must ask together."""
    for conversion in conversions(architecture, params, dtype, adapters):
        for names, array in conversion.pieces():
            host = fetched(array, architecture.numerics)
            yield from zip(names, host if conversion.tensor.is_stacked else [host], strict=True)


def fingerprints(architecture: Architecture, params: Params) -> dict[str, str]:
    """Hash each public tensor's bytes with SHA-256. Sharding plays no part."""
    return {
        public: hashlib.sha256(part.view(np.uint8).data).hexdigest()
        for public, part in named(architecture, params)
    }


@partial(jax.jit, static_argnames="stacked")
def checksums(array: jax.Array, stacked: bool = False) -> jax.Array:
    """Sum each layer's bits on the device, as `worker.segment.checksum` does on the host.

    Integer sums do not depend on their order, so any sharding gives the same. Each row has an odd
    factor of its own, so that any single changed bit, and rows that swap places, change the sum.
    """
    words = jax.lax.bitcast_convert_type(array, f"uint{8 * array.dtype.itemsize}")
    words = words if stacked else words[None]
    rows_LR = jax.lax.platform_dependent(
        jnp.atleast_2d(words).astype(jnp.uint32),
        cpu=_row_sums_in_two_parts,
        default=lambda x: x.sum(-1, dtype=jnp.uint32),
    ).reshape(len(words), -1)
    return (rows_LR * (2 * jnp.arange(rows_LR.shape[1], dtype=jnp.uint32) + 1)).sum(-1)


def _row_sums_in_two_parts(words: jax.Array) -> jax.Array:
    """XLA's CPU backend is many times slower at one sum. GPUs would gather every shard's sums."""
    parts, zeros = (words & 0xFF, words - (words & 0xFF)), (np.uint32(0), np.uint32(0))
    low, high = jax.lax.reduce(
        parts, zeros, lambda a, b: (a[0] + b[0], a[1] + b[1]), [words.ndim - 1]
    )
    return low + high


def tree_checksums(tree: object) -> dict[str, int]:
    """Give one checksum for each array of a tree, by its path."""
    # Each sum is awaited: dozens of collectives in flight at once can deadlock the CPU backend.
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): _checksum(array)
        for path, array in jax.tree.leaves_with_path(tree)
    }


def _checksum(array: jax.Array) -> int:
    """Adam's count is its own checksum, so that the first save has nothing to compile."""
    return int(to_host(checksums(array))[0] if array.ndim else to_host(array))


def _layers_a_piece(tensor: Tensor, dtype: str) -> int:
    """Take a divisor of the layers, so that one program makes every piece."""
    count, size = len(tensor.public), math.prod(tensor.public_shape) * jnp.dtype(dtype).itemsize
    fitting = (n for n in range(1, count + 1) if count % n == 0 and n * size <= PIECE_BYTES)
    return max(fitting, default=1)


@lru_cache(maxsize=256)
def _converter(
    dtype: str, layers: int | None, scale: float, stored: NamedSharding, wanted: NamedSharding
) -> jax.stages.Wrapped:
    def convert(sources: Sources, first: jax.Array) -> jax.Array:
        if layers:
            sources = jax.tree.map(
                lambda x: jax.lax.dynamic_slice_in_dim(x, first, layers), sources
            )
        array, absmax, lora_a, lora_b = sources
        if absmax is not None:
            array = jax.lax.map(lambda layer: nf4.dequantize(*layer), (array, absmax))
        if lora_a is not None and lora_b.shape[1] < array.shape[1]:  # The rows of many experts.
            merged = jax.vmap(partial(expert_mlps.merged, scale=scale))
            array = merged(array.astype(dtype), lora_a, lora_b)
        elif lora_a is not None:
            array = array + scale * jax.vmap(linear)(lora_b, lora_a.mT)
        elif scale != 1:
            array = scale * array
        # Left to itself, XLA would move the whole stack first, and then cut the piece out of it.
        return jax.lax.with_sharding_constraint(array.astype(dtype), stored)

    return jax.jit(convert, out_shardings=wanted)
