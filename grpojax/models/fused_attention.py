"""Attention on packed rows through cuDNN, which wants ordinary right-padded causal sequences.

Everything else in a layer runs on the shared tokens. Only Q, K and V are spread out, so that each
completion stands behind a copy of its prompt.
"""

import logging
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from grpojax.models.decoder import NO_WINDOW
from grpojax.models.spec import Spec

Kernel = Literal["cudnn", "xla"]
log = logging.getLogger(__name__)


class Sequences(NamedTuple):
    """`source[s, p]` is the row's token at position p of sequence s. `home[t]` is where token t is
    read back, in the flattened sequences. Out-of-range entries stand for padding."""

    source: Any
    home: Any


def fused_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    sequences: Sequences,
    window: jax.Array,
    spec: Spec,
    kernel: Kernel,
) -> jax.Array:
    """Attend within one packed row. `q` is [T, heads, E]; `k` and `v` are [T, kv_heads, E]."""
    take = partial(jnp.take, axis=0, mode="fill", fill_value=0)
    spread = [take(x, sequences.source) for x in (q, k, v)]
    full, sliding = (partial(_causal, size, kernel) for size in (0, max(spec.windows)))
    if len(set(spec.windows)) == 1:
        mixed = sliding(*spread)
    else:
        mixed = jax.lax.cond(window < NO_WINDOW, sliding, full, *spread)
    return take(mixed.reshape(-1, *q.shape[1:]), sequences.home)


def _causal(window: int, kernel: Kernel, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    local = (window - 1, 0) if 0 < window < q.shape[1] else None
    return jax.nn.dot_product_attention(
        q, k, v, is_causal=True, local_window_size=local, implementation=kernel
    )


def choose_kernel(spec: Spec, dtype: str) -> Kernel | None:
    """Pick cuDNN if it runs here and agrees with plain attention, forward and backward."""
    if jax.default_backend() != "gpu" or dtype != "bfloat16":
        return None
    try:
        error = kernel_error(spec, "cudnn")
    except Exception as failure:
        log.warning("cuDNN attention does not run here (%s). Using slower attention.", failure)
        return None
    if not error < 0.05:
        log.warning("cuDNN attention is off by %.3f of its result. Using slower attention.", error)
        return None
    return "cudnn"


def kernel_error(spec: Spec, kernel: Kernel) -> float:
    """Measure a kernel's largest relative error in bfloat16 on a small input."""
    draws = np.random.default_rng(0)
    q, k, v, d_mixed = (
        jnp.asarray(draws.normal(size=(2, 128, heads, spec.head_size)), jnp.bfloat16)
        for heads in (spec.heads, spec.kv_heads, spec.kv_heads, spec.heads)
    )

    @partial(jax.jit, static_argnums=(0, 1, 2))
    def both_ways(window: int, kernel: Kernel, dtype: str) -> list[jax.Array]:
        mixed, backward = jax.vjp(
            partial(_causal, window, kernel), *(x.astype(dtype) for x in (q, k, v))
        )
        return [x.astype(jnp.float32) for x in (mixed, *backward(d_mixed.astype(dtype)))]

    errors = [
        jnp.linalg.norm(got - wanted) / jnp.linalg.norm(wanted)
        for window in {8 if size else 0 for size in spec.windows}
        for got, wanted in zip(
            both_ways(window, kernel, "bfloat16"), both_ways(window, "xla", "float32"), strict=True
        )
    ]
    return float(np.max(errors))
