"""Attention on a packed row through cuDNN: one call for each set of tiles, merged.

A call gives each query an output o and a log-sum-exp l over the keys of its tile. Two such parts
merge as (o₁ e^l₁ + o₂ e^l₂) / (e^l₁ + e^l₂). Given the merged o and l, a call's backward pass
computes the true softmax weights of its tiles, so the calls' gradients simply add up
(arXiv 2307.08691, algorithm 2). A sink is one more part, with o = 0 and its score for l.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from grpojax.models.ops.attention import HIDDEN, sinks_gradient
from grpojax.models.ops.cudnn import Call
from grpojax.models.ops.products import ATTENDED
from grpojax.models.ops.tiles import Kernel, Kind, Tile

Arrays = tuple[jax.Array, ...]


def fused_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    table: jax.Array,
    window: jax.Array,
    kernel: Kernel,
    sinks: jax.Array | None = None,
) -> jax.Array:
    """Attend within one row, by the tiles of `Kernel.table`.

    The arrays are as for `packed_attention`. Padding tokens get zeros.
    """
    # A window that the kernel does not list is one that no sequence reaches: the first, 0.
    lines = table[jnp.argmax(jnp.array(kernel.windows) == window)]
    return _merged(kernel, lines, sinks, q, k, v)


def _over_calls(
    kernel: Kernel,
    lines: jax.Array,
    compute: Callable[..., Arrays],
    inputs: Arrays,
    add: Callable[[Arrays, Arrays], Arrays],
    sums: Arrays,
) -> Arrays:
    """Run `compute(call, *inputs)` for each call of the table, and `add` its results to `sums`."""
    kinds = kernel.kinds(tokens := len(inputs[0]))
    lines = jnp.pad(lines, [(0, max(kind.count for kind in kinds)), (0, 0)], constant_values=-1)

    def one_call(kind: Kind, state: tuple[jax.Array, Arrays]) -> tuple[jax.Array, Arrays]:
        at, sums = state
        _, counts, *tiles = jax.lax.dynamic_slice_in_dim(lines, at, kind.count).T
        in_use = jnp.arange(kind.count) < counts[0]
        unused = Tile(tokens, 0, tokens, 0)
        call = Call(kind, Tile(*map(partial(jnp.where, in_use), tiles, unused)), kernel.packed)
        order = slice(None, None, -1 if kind.mask == "backwards" else 1)
        found = compute(call, *(x[order] for x in inputs))
        return at + counts[0], add(sums, tuple(x[order] for x in found))

    def is_next(number: int, state: tuple[jax.Array, Arrays]) -> jax.Array:
        return lines[state[0], 0] == number

    state = jnp.int32(0), sums
    for number, kind in enumerate(kinds):
        state = jax.lax.while_loop(partial(is_next, number), partial(one_call, kind), state)
    return state[1]


def _empty_sum(kernel: Kernel, x: jax.Array) -> jax.Array:
    """With whole tiles a token is in two or three calls, so rounding after each does no harm."""
    return jnp.zeros(x.shape, x.dtype if kernel.whole else jnp.float32)


def _merge(one: Arrays, other: Arrays) -> Arrays:
    log_mass = jnp.logaddexp(one[1], other[1])
    a, b = (mixed * jnp.exp(own - log_mass)[..., None] for mixed, own in (one, other))
    return (a + b).astype(one[0].dtype), log_mass


def _forward(
    kernel: Kernel, lines: jax.Array, sinks: Any, *qkv: jax.Array
) -> tuple[jax.Array, Any]:
    q = qkv[0]
    start = HIDDEN if sinks is None else sinks[..., 0]
    nothing = _empty_sum(kernel, q), jnp.full(q.shape[:2], start, jnp.float32)
    mixed, log_mass = _over_calls(kernel, lines, Call.forward, qkv, _merge, nothing)
    mixed, log_mass = checkpoint_name((mixed.astype(q.dtype), log_mass), ATTENDED)
    return mixed, (lines, sinks, *qkv, mixed, log_mass)


def _backward(kernel: Kernel, saved: Arrays, d_mixed: jax.Array) -> tuple[jax.Array | None, ...]:
    lines, sinks, *inputs = saved
    zeros = tuple(_empty_sum(kernel, x) for x in inputs[:3])
    add = partial(jax.tree.map, jnp.add)
    sums = _over_calls(kernel, lines, Call.backward, (*inputs, d_mixed), add, zeros)
    mixed, log_mass = inputs[3:]
    mean = (mixed.astype(jnp.float32) * d_mixed).sum(-1, keepdims=True)
    d_sinks = sinks_gradient(sinks, log_mass[..., None], mean)
    return None, d_sinks, *(x.astype(d_mixed.dtype) for x in sums)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _merged(kernel: Kernel, lines: jax.Array, sinks: Any, *qkv: jax.Array) -> jax.Array:
    return _forward(kernel, lines, sinks, *qkv)[0]


_merged.defvjp(_forward, _backward)
