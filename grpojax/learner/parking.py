"""Copies of device arrays in host memory: each process keeps its own shards."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from grpojax.models.unloading import to_pinned

_THREADS = 16


@dataclass(frozen=True)
class _Parked:
    shape: tuple[int, ...]
    sharding: Any
    shards: list[tuple[Any, np.ndarray]]


def park(tree: Any) -> Any:
    """Copy a tree's arrays to the host, once, and with no memory on the devices.

    One array at a time passes through pinned memory, which XLA would never give back. Many threads
    copy it on, because fresh pages are slow to touch.
    """

    def kept(pinned: jax.Array) -> np.ndarray:
        source = np.asarray(pinned)
        target = np.empty(source.shape, source.dtype)
        parts = (np.array_split(x.reshape(-1), _THREADS) for x in (target, source))
        list(threads.map(np.copyto, *parts))
        return target

    def copy(array: jax.Array) -> _Parked:
        shards = [(shard.device, kept(shard.data)) for shard in to_pinned(array).addressable_shards]
        return _Parked(array.shape, array.sharding, shards)

    with ThreadPoolExecutor(_THREADS) as threads:
        return jax.tree.map(copy, tree)


def unpark(tree: Any) -> Any:
    """Put parked arrays back where they were."""

    def place(parked: _Parked) -> jax.Array:
        shards = [jax.device_put(shard, device) for device, shard in parked.shards]
        return jax.make_array_from_single_device_arrays(parked.shape, parked.sharding, shards)

    return jax.tree.map(place, tree)
