"""Root-mean-square normalization (arXiv 1910.07467), computed in float32."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp


def _forward(x: jax.Array, weight: jax.Array, epsilon: float) -> tuple[jax.Array, Any]:
    wide = x.astype(jnp.float32)
    scale = jax.lax.rsqrt((wide**2).mean(-1, keepdims=True) + epsilon)
    return (wide * scale).astype(x.dtype) * weight.astype(x.dtype), (x, weight, scale)


def _backward(_: float, saved: Any, d_y: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Both sums are products with one array, which is several times faster than reducing two."""
    x, weight, scale = saved
    wide, gain, d_y = (array.astype(jnp.float32) for array in (x, weight, d_y))
    both = d_y * wide
    d_weight = jnp.einsum("...,...d->d", scale[..., 0], both, precision="highest")
    along = jnp.einsum("...d,d->...", both, gain, precision="highest")[..., None]
    d_x = scale * (d_y * gain - wide * (scale**2 * along / len(gain)))
    return d_x.astype(x.dtype), d_weight.astype(weight.dtype)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def rms_norm(x: jax.Array, weight: jax.Array, epsilon: float) -> jax.Array:
    """Compute weight × x / sqrt(mean(x²) + epsilon) over the last axis."""
    return _forward(x, weight, epsilon)[0]


rms_norm.defvjp(_forward, _backward)
