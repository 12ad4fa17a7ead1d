"""An online softmax in a warpgroup's registers, for 64 queries at a time.

Scores are in base 2, for which a GPU has an instruction. A hidden score is −∞, and a peak is always
finite, so a query may find a whole block hidden.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from grpojax.models.ops.mosaic.blocks import summed

ROWS = 64
"""The rows of a warpgroup's product."""
LOG2_E = math.log2(math.e)
BY_ROW = plgpu.Layout.WGMMA.reduce(1)
_load: Any = plgpu.load  # JAX 0.10 declares one more argument.
for_rows = partial(_load, layout=BY_ROW, optimized=False)
"""Loads a value for each row of a product, from global memory."""
for_columns = partial(_load, layout=plgpu.Layout.WGMMA.reduce(0))
"""Loads one for each column, from shared memory."""


def product(left: Any, right: Any) -> jax.Array:
    """Multiply by a matrix in shared memory."""
    return summed((ROWS, right.shape[1]), lambda sums: plgpu.wgmma(sums, left, right))


def spread(vector: jax.Array, like: jax.Array, axis: int = 0) -> jax.Array:
    """Repeat a value for each row, or else each column, over a matrix."""
    return jax.lax.broadcast_in_dim(vector, like.shape, [axis])


def counting(like: jax.Array, axis: int) -> jax.Array:
    """Number a matrix's rows or columns."""
    return plgpu.broadcasted_iota(jnp.int32, like.shape, axis, layout=plgpu.Layout.WGMMA)


class Running(NamedTuple):
    """As `attention.Softmax`."""

    peak: jax.Array
    mass: jax.Array
    mixed: jax.Array

    @staticmethod
    def start(sinks: jax.Array, size: int) -> "Running":
        """Begin with one key, whose value is 0."""
        ones = plgpu.layout_cast(jnp.ones(ROWS, jnp.float32), BY_ROW)
        zeros = plgpu.layout_cast(jnp.zeros((ROWS, size), jnp.float32), plgpu.Layout.WGMMA)
        return Running(sinks, ones, zeros)

    def add(self, products: jax.Array, size: int, v: Any) -> "Running":
        """Take in the queries' products with keys of `size` features, and those keys' values."""
        scale = LOG2_E * size**-0.5
        peak = jnp.maximum(self.peak, products.max(axis=1) * scale)
        fade = jnp.exp2(self.peak - peak)
        weights = jnp.exp2(products * scale - spread(peak, products))
        mass = self.mass * fade + weights.sum(axis=1)
        more = product(weights.astype(v.dtype), v)
        return Running(peak, mass, self.mixed * spread(fade, more) + more)

    def result(self) -> jax.Array:
        """Normalize."""
        return self.mixed * spread(1 / self.mass, self.mixed)
