"""A checkpoint's arrays in a bucket: each host moves only its own shards, and needs no disk.

orbax cannot write there under our lease, so this writes its plain layout, which is zarr's. An array
is a grid of equal pieces: `params.w/2.0` has the bytes of the third down and the first across.
No piece crosses a shard's edge. orbax reads a downloaded copy as it reads its own.
"""

import itertools
import json
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import numpy as np

from grpojax.records import files
from grpojax.records.folder import GRID, RunFolder

_PIECE_BYTES = 2**24
_THREADS = 16
Region = tuple[slice, ...]
_name = partial(jax.tree_util.keystr, simple=True, separator=".")


def on_host(arrays: Any, is_leader: bool) -> dict[str, np.ndarray]:
    """Copy this host's pieces from the devices, by their names. The leader also describes them."""
    found, described, tree = {}, {}, {}
    for keys, array in jax.tree.leaves_with_path(arrays):
        piece = _piece_shape(array.sharding.shard_shape(array.shape), array.dtype.itemsize)
        own = [shard for shard in array.addressable_shards if shard.replica_id == 0]
        for shard, values in zip(own, jax.device_get([one.data for one in own]), strict=True):
            for name, part in _covering(shard.index, array.shape, piece)[0].items():
                found[f"{_name(keys)}/{name}"] = values[part]
        described[f"{_name(keys)}/{GRID}"] = {
            "zarr_format": 2,
            "shape": array.shape,
            "chunks": piece,
            "dtype": array.dtype.name if array.dtype.kind == "V" else array.dtype.str,
            "order": "C",
        } | dict.fromkeys(["compressor", "fill_value", "filters"])
        tree[str(tuple(key.key for key in keys))] = {
            "key_metadata": [{"key": key.key, "key_type": 2} for key in keys],
            "value_metadata": {"value_type": "np.ndarray", "skip_deserialize": False},
        }
    described["_METADATA"] = {"tree_metadata": tree, "use_ocdbt": False, "use_zarr3": False}
    if is_leader:
        for name, record in described.items():
            found[name] = np.frombuffer(json.dumps(record).encode(), np.uint8)
    return found


def write(folder: RunFolder, step: int, pieces: dict[str, np.ndarray]) -> dict[str, str]:
    """Upload them, and give their hashes for the seal."""

    def one(name: str) -> tuple[str, str]:
        whole, content = f"checkpoints/{step}/arrays/{name}", pieces[name].tobytes()
        folder.write(whole, content)
        return whole, files.sha256(content)

    with ThreadPoolExecutor(_THREADS) as threads:
        return dict(threads.map(one, pieces))


def read(folder: RunFolder, step: int, wanted: Any) -> Any:
    """Load the arrays that `wanted` describes, whatever mesh saved them."""

    def array(keys: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
        prefix = f"checkpoints/{step}/arrays/{_name(keys)}"
        grid = folder.read(f"{prefix}/{GRID}")
        if grid.get("shape") != list(like.shape):
            raise ValueError(f"{_name(keys)} has the shape {grid.get('shape')}, not {like.shape}")

        def shard(region: Any) -> np.ndarray:
            parts, shape, inner = _covering(region, like.shape, grid["chunks"])
            block = np.empty(shape, grid["dtype"])

            def fill(name: str) -> None:
                values = np.frombuffer(folder.content(f"{prefix}/{name}") or b"", block.dtype)
                block[parts[name]] = values.reshape(grid["chunks"])

            list(threads.map(fill, parts))
            return block[inner]

        return jax.make_array_from_callback(like.shape, like.sharding, shard)

    with ThreadPoolExecutor(_THREADS) as threads:
        return jax.tree.map_with_path(array, wanted)


def _piece_shape(shard: Sequence[int], item_bytes: int) -> list[int]:
    """Divide a shard evenly, from its first axis on, into pieces of at least `_PIECE_BYTES`."""
    piece = list(shard)
    for axis, length in enumerate(shard):
        least = math.ceil(_PIECE_BYTES * length / (math.prod(piece) * item_bytes))
        piece[axis] = next((n for n in range(least, length) if length % n == 0), length)
    return piece


def _covering(
    region: Region, shape: Sequence[int], piece: Sequence[int]
) -> tuple[dict[str, Region], list[int], Region]:
    """Give the pieces that cover a region, their block's shape, and the region within that block.

    With pieces of 4, the region 6:10 gives {"1": 0:4, "2": 4:8}, the shape [8], and 2:6.
    """
    axes, block, inner = [], [], []
    for part, length, size in zip(region, shape, piece, strict=True):
        start, stop, _ = part.indices(length)
        numbers = range(start // size, math.ceil(stop / size))
        axes.append({str(n): slice(at * size, (at + 1) * size) for at, n in enumerate(numbers)})
        block.append(len(numbers) * size)
        inner.append(slice(start % size, start % size + stop - start))
    parts = {
        ".".join(numbers) or "0": tuple(axis[n] for axis, n in zip(axes, numbers, strict=True))
        for numbers in itertools.product(*axes)
    }
    return parts, block, tuple(inner)
