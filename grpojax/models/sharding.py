"""One table from logical axes to the mesh."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from grpojax.models.tensors import Architecture, Tensor

MESH_AXES = {
    "hidden": ("fsdp",),
    "blocks": ("fsdp",),
    "layer_inputs": ("fsdp",),
    "rows": ("replica", "fsdp"),
    "heads": ("tensor",),
    "kv_heads": ("tensor",),
    "gated_heads": ("tensor",),
    "latent_heads": ("tensor",),
    "value_heads": ("tensor",),
    "delta_values": ("tensor",),
    "mlp": ("tensor",),
    "expert_rows": ("tensor", "fsdp"),
    "expert_outputs": ("tensor", "fsdp"),
    "expert_ranks": ("fsdp",),
    "vocabulary": ("tensor",),
}


@dataclass(frozen=True, kw_only=True)
class MeshShape:
    """The devices along each axis. Neighbours share a layer, and hosts differ by replica.

    Weights are split along `context` as along `fsdp`, so the mesh that is built has one axis for
    the two. Only the learner tells them apart, in `learner/split_rows.py`.
    """

    replica: int = 1
    fsdp: int = 1
    context: int = 1
    tensor: int = 1

    @property
    def sizes(self) -> dict[str, int]:
        """The axes of the mesh that is built."""
        return {"replica": self.replica, "fsdp": self.fsdp * self.context, "tensor": self.tensor}

    @property
    def size(self) -> int:
        """All its devices."""
        return math.prod(self.sizes.values())

    def build(self, devices: Sequence[Any] | None = None) -> Mesh:
        """Arrange the first devices."""
        chosen = np.array((devices or jax.devices())[: self.size])
        return Mesh(chosen.reshape(*self.sizes.values()), tuple(self.sizes))


def rows_of(mesh: Mesh) -> int:
    """Count the parts into which it splits the axis `rows`."""
    return mesh.shape["replica"] * mesh.shape["fsdp"]


def partition(
    axes: Sequence[str], shape: Sequence[int], sizes: Mapping[str, int], whole: Collection[str] = ()
) -> PartitionSpec:
    """Split each axis over its mesh axes, but not over those in `whole`, twice or unevenly."""
    taken, splits = set(whole), []
    for axis, length in zip(axes, shape, strict=True):
        names = tuple(name for name in MESH_AXES.get(axis, ()) if name not in taken)
        is_split = names and length % math.prod(sizes[name] for name in names) == 0
        splits.append(names if is_split else None)
        taken.update(splits[-1] or ())
    return PartitionSpec(*splits)


def stored_as(
    architecture: Architecture, tensor: Tensor, sizes: Mapping[str, int]
) -> PartitionSpec:
    """Say how a tensor is split among a replica's devices."""
    is_whole = architecture.whole_base and not tensor.trainable
    return partition(tensor.axes, tensor.shape, sizes, ["fsdp"] if is_whole else [])


def shard_bytes(architecture: Architecture, tensor: Tensor, sizes: Mapping[str, int]) -> int:
    """Give one device's part of a tensor."""
    axes = jax.tree.leaves(tuple(stored_as(architecture, tensor, sizes)))
    return tensor.nbytes // math.prod(sizes[axis] for axis in axes)


def shardings(architecture: Architecture, mesh: Mesh) -> dict[str, NamedSharding]:
    """Say where each tensor is stored."""
    return {
        name: NamedSharding(mesh, stored_as(architecture, tensor, mesh.shape))
        for name, tensor in architecture.tensors.items()
    }


def constrain(x: jax.Array, mesh: Mesh, *axes: str, whole: Collection[str] = ()) -> jax.Array:
    """Pin an array's sharding inside a jitted function. Axes left unnamed at the end are whole."""
    spec = partition(axes, x.shape[: len(axes)], mesh.shape, whole)
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, spec))


def replicated(mesh: Mesh) -> NamedSharding:
    """Put a copy on every device."""
    return NamedSharding(mesh, PartitionSpec())


def split_as(shape: Sequence[int], mesh: Mesh, *axes: str) -> NamedSharding:
    """Give the sharding of an array whose first axes have these names."""
    return NamedSharding(mesh, partition(axes, shape[: len(axes)], mesh.shape))


def from_host(array: np.ndarray, mesh: Mesh, *axes: str) -> jax.Array:
    """Place an array that every process holds, with no traffic between them."""
    sharding = split_as(array.shape, mesh, *axes)
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])


def on_every_host(sharding: NamedSharding) -> NamedSharding:
    """Split an array along the same axes, but among each host's own devices.

    Columns that lie on the 16 GPUs of two hosts come to lie on the 8 of either. No GPU holds more
    than an eighth, and each host can fetch the whole over all its GPUs' links.
    """
    mesh = sharding.mesh
    assert isinstance(mesh, Mesh)
    hosts = len({device.process_index for device in mesh.devices.flat})
    if mesh.shape["replica"] >= hosts:
        return sharding
    local = mesh.size // hosts
    tensor = math.gcd(mesh.shape["tensor"], local)
    by_host = MeshShape(replica=hosts, fsdp=local // tensor, tensor=tensor)
    return NamedSharding(by_host.build(list(mesh.devices.flat)), sharding.spec)


def to_host(array: jax.Array) -> np.ndarray:
    """Fetch an array that is replicated, or all on this host. Weights go through `unloading`."""
    if array.is_fully_addressable:
        # An array remembers its host copy for life, so a second handle on it does the fetching.
        parts = [shard.data for shard in array.addressable_shards]
        array = jax.make_array_from_single_device_arrays(array.shape, array.sharding, parts)
    return np.asarray(array)
