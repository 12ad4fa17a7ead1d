"""Looking rows up, with a backward pass that has no scatter.

JAX's own would add the rows' gradients by a scatter. Under `run.deterministic`, XLA turns that into
a sort of every element. And from JAX 0.11, a mesh gathers an index for every element first.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp


@jax.custom_vjp
def look_up(table: jax.Array, indices: jax.Array) -> jax.Array:
    """Give `table[indices]`, for a vector of indices."""
    return table[indices]


def _backward(saved: Any, d_rows: jax.Array) -> tuple[jax.Array, None]:
    """Sort the rows by index, sum each run of equal indices, and read each run's last sum."""
    table, indices = saved
    place, entry = jnp.arange(len(indices)), jnp.arange(len(table))
    indices, order = jax.lax.sort_key_val(indices, place)
    keep_rows = partial(jnp.expand_dims, axis=range(1, table.ndim))

    def double_reach(step: jax.Array, sums: jax.Array) -> jax.Array:
        earlier = jnp.maximum(place - 2**step, 0)
        is_same = (place >= 2**step) & (indices[earlier] == indices)
        return sums + jnp.where(keep_rows(is_same), sums[earlier], 0)

    steps = (len(indices) - 1).bit_length()
    sums = jax.lax.fori_loop(0, steps, double_reach, d_rows[order].astype(jnp.float32))
    last = jnp.maximum(jnp.searchsorted(indices, entry, side="right") - 1, 0)
    return jnp.where(keep_rows(indices[last] == entry), sums[last], 0).astype(table.dtype), None


look_up.defvjp(lambda table, indices: (table[indices], (table, indices)), _backward)
