"""4-bit NormalFloat weights (arXiv 2305.14314), in the layout that bitsandbytes uses.

A matrix is cut, in row order, into blocks of 64. Each block keeps its largest magnitude, and each
weight the nearest of 16 levels of that. Two codes share a byte, the first in the high half.
"""

import jax
import jax.numpy as jnp
import numpy as np

BLOCK = 64
LEVELS = np.array(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ],
    np.float32,
)


@jax.jit
def quantize(weight: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Turn [out, in] into codes [out, in / 2] and one float32 magnitude for each block."""
    blocks = jnp.pad(weight.astype(jnp.float32).ravel(), (0, -weight.size % BLOCK)).reshape(
        -1, BLOCK
    )
    absmax = jnp.abs(blocks).max(axis=1)
    unit = blocks * (1 / jnp.maximum(absmax, 1e-30))[:, None]
    codes = sum((unit > edge).astype(jnp.uint8) for edge in (LEVELS[1:] + LEVELS[:-1]) / 2)
    pairs = jnp.ravel(codes)[: weight.size].reshape(weight.shape[0], -1, 2)
    return pairs[..., 0] << 4 | pairs[..., 1], absmax


def dequantize(codes: jax.Array, absmax: jax.Array) -> jax.Array:
    """Undo `quantize`, to float32."""
    pairs = np.stack([LEVELS.repeat(16), np.tile(LEVELS, 16)], axis=1)
    unit = jnp.asarray(pairs).at[codes].get(mode="promise_in_bounds").ravel()
    blocks = jnp.pad(unit, (0, -unit.size % BLOCK)).reshape(-1, BLOCK) * absmax[:, None]
    return blocks.ravel()[: unit.size].reshape(codes.shape[0], -1)
