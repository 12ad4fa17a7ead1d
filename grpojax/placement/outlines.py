"""Arrays as a compiler needs them, by shape, type and sharding, and a program called on such."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from grpojax.models.sharding import shardings, split_as
from grpojax.models.tensors import Architecture

Outlines = dict[str, Any]
"""A `jax.ShapeDtypeStruct` for each parameter, which stands wherever `Params` are wanted."""


class Call(NamedTuple):
    """One of a run's programs on its largest inputs.

    `beside` counts a device's bytes that are held meanwhile, apart from the program's own results
    and temporaries and from the trainer's state. For Adam's update, that is the gradient.
    `makes_state` says that the results are a part of that state.
    """

    name: str
    program: Any
    arguments: tuple[Any, ...]
    beside: int = 0
    makes_state: bool = False


def weights(architecture: Architecture, mesh: Mesh, trainable: bool) -> Outlines:
    """Outline the trainable tensors, or the others, as `load` places them."""
    places = shardings(architecture, mesh)
    return {
        name: jax.ShapeDtypeStruct(tensor.shape, tensor.dtype, sharding=places[name])
        for name, tensor in architecture.tensors.items()
        if tensor.trainable == trainable
    }


def put(mesh: Mesh, array: np.ndarray, *axes: str) -> jax.ShapeDtypeStruct:
    """Outline what `from_host` makes of an array."""
    sharding = split_as(array.shape, mesh, *axes)
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    return jax.ShapeDtypeStruct(array.shape, dtype, sharding=sharding)


def device_bytes(tree: Any) -> int:
    """Count one device's part of a tree of outlines."""
    return sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf in jax.tree.leaves(tree)
    )
