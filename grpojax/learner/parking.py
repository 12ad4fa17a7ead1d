"""Copies of device arrays in host memory: each process keeps its own shards."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np


@dataclass(frozen=True)
class _Parked:
    shape: tuple[int, ...]
    sharding: Any
    shards: list[tuple[Any, np.ndarray]]


def park(tree: Any) -> Any:
    """Copy a tree's arrays to the host, once, and with no memory on the devices."""

    def copy(array: jax.Array) -> _Parked:
        shards = [(shard.device, np.asarray(shard.data)) for shard in array.addressable_shards]
        return _Parked(array.shape, array.sharding, shards)

    return jax.tree.map(copy, jax.copy_to_host_async(tree))


def unpark(tree: Any) -> Any:
    """Put parked arrays back where they were."""

    def place(parked: _Parked) -> jax.Array:
        shards = [jax.device_put(shard, device) for device, shard in parked.shards]
        return jax.make_array_from_single_device_arrays(parked.shape, parked.sharding, shards)

    return jax.tree.map(place, tree)
