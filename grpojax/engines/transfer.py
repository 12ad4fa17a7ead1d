"""Moving a sharded array into host memory, without ever assembling it anywhere else."""

from collections import defaultdict
from typing import Any

import jax
from jax.sharding import NamedSharding

from grpojax.models.sharding import replicated

Index = tuple[slice, ...]


def start_fetching(array: jax.Array, pinned: bool) -> list[tuple[Index, jax.Array]]:
    """Give shards that cover the array. If `pinned`, each is on its way to pinned host memory.

    Each GPU then sends its own part, at the speed of its link, and NumPy reads it where it lands.
    With several hosts, all must ask together.
    """
    held: dict[int, set[str]] = defaultdict(set)
    placed: Any = array.sharding.devices_indices_map(array.shape)
    for device, index in placed.items():
        held[device.process_index].add(str(index))
    if any(parts != set.union(*held.values()) for parts in held.values()):
        assert isinstance(array.sharding, NamedSharding)
        array = jax.device_put(array, replicated(array.sharding.mesh))  # type: ignore[arg-type]

    def moved(part: Any) -> jax.Array:
        return jax.device_put(part, part.sharding.with_memory_kind("pinned_host"))

    shards = {str(shard.index): shard for shard in array.addressable_shards}.values()
    return [(shard.index, moved(shard.data) if pinned else shard.data) for shard in shards]
