"""From parameters to named host tensors: the conversion behind publishing, export and hashes."""

import hashlib
from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from grpojax.models.ops import nf4
from grpojax.models.ops.products import linear
from grpojax.models.sharding import to_host
from grpojax.models.tensors import Architecture, Params, Tensor


def dense(
    architecture: Architecture, params: Params, dtype: str
) -> Iterator[tuple[Tensor, jax.Array]]:
    """Yield each tensor in `dtype`, dequantized if it is packed, making one at a time."""
    for name, array in sorted(params.items()):
        tensor = architecture.tensors[name]
        if not tensor.is_packed:
            yield tensor, array.astype(dtype)
        elif tensor.role == "codes":
            scales = params[str(architecture.name_of(tensor.part, "absmax"))]
            matrix = architecture.dense.tensors[
                str(architecture.dense.name_of(tensor.part, "weight"))
            ]
            yield matrix, _dequantized(array, scales, dtype)


def named(tensor: Tensor, array: jax.Array) -> Iterator[tuple[str, np.ndarray]]:
    """Fetch a tensor, and yield its layers under their public names."""
    host = to_host(array)
    return zip(tensor.public, host if tensor.is_stacked else host[None], strict=True)


def fingerprints(architecture: Architecture, params: Params) -> dict[str, str]:
    """Hash each public tensor's bytes with SHA-256. Sharding plays no part."""
    return {
        public: hashlib.sha256(part.view(np.uint8).data).hexdigest()
        for name, array in sorted(params.items())
        for public, part in named(architecture.tensors[name], array)
    }


@partial(jax.jit, static_argnames="stacked")
def checksums(array: jax.Array, stacked: bool = False) -> jax.Array:
    """Sum each layer's bits on the device, as `worker.segment.checksum` does on the host.

    Integer sums do not depend on their order, so any sharding gives the same. Each row has an odd
    factor of its own, so that any single changed bit, and rows that swap places, change the sum.
    """
    words = jax.lax.bitcast_convert_type(array, f"uint{8 * array.dtype.itemsize}")
    words = words if stacked else words[None]
    rows_LR = _row_sums(jnp.atleast_2d(words).astype(jnp.uint32))
    rows_LR = rows_LR.reshape(len(words), -1)
    return (rows_LR * (2 * jnp.arange(rows_LR.shape[1], dtype=jnp.uint32) + 1)).sum(-1)


def _row_sums(words: jax.Array) -> jax.Array:
    """Sum the last axis, in two parts: XLA's CPU backend is many times slower at a single sum."""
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


@jax.jit
def merged(weight: jax.Array, down: jax.Array, up: jax.Array, scale: float) -> jax.Array:
    """Fold stacked adapters into their stacked weights: W + scale × B A."""
    return weight + scale * jax.vmap(linear)(up, down.mT)


@partial(jax.jit, static_argnames="dtype")
def _dequantized(codes: jax.Array, absmax: jax.Array, dtype: str) -> jax.Array:
    return jax.lax.map(lambda layer: nf4.dequantize(*layer).astype(dtype), (codes, absmax))
