"""Products with weights, and what the backward pass keeps of them.

On GPUs an input has its weight's type. On CPUs it stays float32 and is rounded here, because XLA
uses a CPU's bfloat16 instructions only for a product with a float32 result and a left side that
lies row by row. Every other operation on bfloat16, even a slice, first widens its whole array.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

COSTLY = "costly"
"""Names the values that the backward pass keeps, unless it rematerializes whole layers."""
ALWAYS_KEPT = "always kept"
"""Names those that it keeps in any case."""
ATTENDED = "attended"
"""Names fused attention's results, which are small and slow to make, and so the last to go."""
OFFLOADED = "offloaded"
"""Names a layer's input. It stays on the device unless this name is kept, and then on the host."""
_VECTOR = 16


def linear(x: jax.Array, weight: jax.Array, dtype: Any = None) -> jax.Array:
    """Compute x Wᵀ in the weight's type. float32 means full precision, on GPUs too."""
    if x.dtype != weight.dtype:
        return _rounded(x.reshape(-1, x.shape[-1]), weight).reshape(*x.shape[:-1], -1)
    precision = "highest" if x.dtype == jnp.float32 else None
    return jnp.einsum("...i,oi->...o", x, weight, precision=precision, preferred_element_type=dtype)


def thin_linear(x_TI: jax.Array, weight_OI: jax.Array) -> jax.Array:
    """Compute (W xᵀ)ᵀ in float32. A CPU repacks a product's right side, here the smaller one.

    The tokens then lie side by side in vectors of 16. Twelve take longer than sixteen, because a
    rest goes in pieces of 8 and 4, so they are padded.
    """
    tokens, fence = len(x_TI), jax.lax.optimization_barrier
    if tokens > _VECTOR // 2:
        x_TI = jnp.pad(x_TI, [(0, -tokens % _VECTOR), (0, 0)])
    x_IT = fence(x_TI.astype(weight_OI.dtype).T.ravel()).reshape(x_TI.shape[::-1])
    return fence(jax.lax.dot(weight_OI, x_IT, preferred_element_type=jnp.float32)).T[:tokens]


def keeping(names: Sequence[str]) -> Any:
    """Give the policy by which `jax.checkpoint` keeps the values of these names."""
    return jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved={ALWAYS_KEPT, *names} - {OFFLOADED},
        names_which_can_be_offloaded={*names} & {OFFLOADED},
        offload_src="device",
        offload_dst="pinned_host",
    )


def costly(y: jax.Array, dtype: Any) -> jax.Array:
    """Have the backward pass keep `y`, in the bytes of `dtype`."""
    return checkpoint_name(y, COSTLY) if y.dtype == dtype else _as_bits(y)


@jax.custom_jvp
def _as_bits(y: jax.Array) -> jax.Array:
    bits = checkpoint_name(y.astype(jnp.bfloat16).view(jnp.uint16), COSTLY)
    return bits.view(jnp.bfloat16).astype(y.dtype)


_as_bits.defjvp(lambda primals, tangents: (_as_bits.fun(*primals), tangents[0]))


def _fenced(formula: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """Keep XLA from folding a transposition into the product, which it then could not run."""
    fence = jax.lax.optimization_barrier
    return fence(jnp.einsum(formula, fence(a), b, preferred_element_type=jnp.float32))


def _forward(x_TI: jax.Array, weight_OI: jax.Array) -> tuple[jax.Array, Any]:
    x_TI = x_TI.astype(weight_OI.dtype)
    return _fenced("ti,oi->to", x_TI, weight_OI), (x_TI, weight_OI)


def _backward(saved: Any, d_y: jax.Array) -> tuple[jax.Array, jax.Array]:
    x_TI, weight_OI = saved
    d_y = d_y.astype(weight_OI.dtype)
    return _fenced("to,oi->ti", d_y, weight_OI), _over_tokens(d_y, x_TI).astype(weight_OI.dtype)


def _over_tokens(a: jax.Array, b: jax.Array) -> jax.Array:
    """Compute aᵀ b, with the narrower side on the left, copied row by row."""
    if a.shape[1] > b.shape[1]:
        return _over_tokens(b, a).T
    rows = jax.lax.optimization_barrier(a.T.ravel()).reshape(a.shape[::-1])
    return _fenced("at,tb->ab", rows, b)


@jax.custom_vjp
def _rounded(x_TI: jax.Array, weight_OI: jax.Array) -> jax.Array:
    return _forward(x_TI, weight_OI)[0]


_rounded.defvjp(_forward, _backward)
