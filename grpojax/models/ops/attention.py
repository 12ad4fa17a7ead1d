"""Attention block by block, with an online softmax (arXiv 2205.14135), in plain JAX.

It works in any type on any device, holds no tokens × tokens array, and visits only the blocks
that matter. Axes: N key-value heads, Q queries of one such head, S keys, E a head's features.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from grpojax.models.ops.products import COSTLY

HIDDEN = -1e30
"""The score of a key that may not be seen. It is finite, so that no row of scores gives NaN."""


def _product(formula: str, a: jax.Array, b: jax.Array) -> jax.Array:
    precision = "highest" if b.dtype == jnp.float32 else None
    return jnp.einsum(
        formula, a.astype(b.dtype), b, precision=precision, preferred_element_type=jnp.float32
    )


def scores_of(q: jax.Array, k: jax.Array, visible: jax.Array, key_axes: str = "se") -> jax.Array:
    """Score keys [..., S, E], or else [..., E, S]; `visible` broadcasts to [..., Q, S]."""
    scores = _product(f"...qe,...{key_axes}->...qs", q, k)
    return jnp.where(visible, scores * q.shape[-1] ** -0.5, HIDDEN)


class Softmax(NamedTuple):
    """Attention over the keys seen so far, not yet normalized."""

    peak: jax.Array
    mass: jax.Array
    mixed: jax.Array

    @staticmethod
    def empty(q: jax.Array, sinks: jax.Array | None = None) -> "Softmax":
        """Start for queries [..., Q, E].

        A query's sink, in [..., Q, 1], is the score of one more key, whose value is 0.
        """
        zeros, mixed = jnp.zeros((*q.shape[:-1], 1)), jnp.zeros(q.shape)
        if sinks is None:
            return Softmax(zeros + HIDDEN, zeros, mixed)
        return Softmax(zeros + sinks, zeros + 1, mixed)

    def add(self, scores: jax.Array, v: jax.Array) -> "Softmax":
        """Take in scores [..., Q, S] and their values [..., S, E]."""
        peak = jnp.maximum(self.peak, scores.max(-1, keepdims=True))
        fade, weights = jnp.exp(self.peak - peak), jnp.exp(scores - peak)
        mixed = self.mixed * fade + _product("...qs,...se->...qe", weights, v)
        return Softmax(peak, self.mass * fade + weights.sum(-1, keepdims=True), mixed)


def sinks_gradient(sinks: Any, log_mass: jax.Array, mean: jax.Array) -> jax.Array | None:
    """A score's gradient is its weight × (its value · d_mixed − `mean`). A sink's value is 0."""
    return None if sinks is None else -jnp.exp(sinks - log_mass) * mean


class PackedMask(NamedTuple):
    """Who sees whom in a packed row. Each field has one entry per token.

    A token sees its own stretch up to itself, and its group's prompt. Padding sees only itself.
    """

    position: Any
    own_start: Any
    prompt_start: Any
    prompt_end: Any


class PageLists(NamedTuple):
    """For each reader of a paged cache: its `tokens` from the `first`, and the `pages` they read.

    The first pages hold the `shared` positions of a prompt. The positions after those begin a page.
    """

    first: Any
    tokens: Any
    shared: Any
    pages: Any


def least_block(longest: int) -> int:
    """Give the block for sequences of up to `longest`. Larger ones run faster, but skip less."""
    return 192 if longest >= 768 else 64


def packed_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    who: PackedMask,
    window: jax.Array,
    block: int,
    sinks: jax.Array | None = None,
) -> jax.Array:
    """Attend within one packed row.

    `q` is [T, heads, E], `k` and `v` are [T, N, E], and `sinks` is [T, heads, 1] in float32.
    """
    tokens, heads, _ = q.shape
    # Long rows take larger blocks still, which keep a GPU busy.
    block = max([block, *(b for b in (128, 256, 512) if tokens >= 16 * b)])
    extra = -tokens % block

    def to_blocks(x: jax.Array) -> jax.Array:
        split, size = jnp.pad(x, [(0, extra), (0, 0), (0, 0)]), x.shape[2]
        split = split.reshape(-1, block, k.shape[1], x.shape[1] // k.shape[1], size)
        return split.transpose(0, 2, 3, 1, 4).reshape(len(split), k.shape[1], -1, size)

    zeros = jnp.zeros(extra, jnp.int32)
    padding = PackedMask(zeros, tokens + jnp.arange(extra), zeros, zeros)
    who = jax.tree.map(lambda *parts: jnp.concatenate(parts).reshape(-1, block), who, padding)
    mixed = _blockwise(who, window, *jax.tree.map(to_blocks, (q, k, v, sinks)))
    split = mixed.reshape(len(mixed), k.shape[1], -1, block, v.shape[2])
    return split.transpose(0, 3, 1, 2, 4).reshape(-1, heads, v.shape[2])[:tokens]


def _visible(who: PackedMask, window: jax.Array, i: Any, j: Any, repeats: int) -> jax.Array:
    """Mask query block i against key block j: [Q, S]."""
    block = who.position.shape[1]
    query, key = i * block + jnp.arange(block)[:, None], j * block + jnp.arange(block)
    position, own_start, prompt_start, prompt_end = (field[i][:, None] for field in who)
    related = (key >= own_start) | ((key >= prompt_start) & (key < prompt_end))
    mask = related & (key <= query) & (position - who.position[j] < window)
    return jnp.tile(mask, (repeats, 1))


def _key_blocks(who: PackedMask) -> tuple[jax.Array, jax.Array]:
    """List for each query block the key blocks that it can see, and count them."""
    count, block = who.position.shape
    first, last = jnp.arange(count) * block, jnp.arange(1, count + 1) * block - 1
    _, own_start, prompt_start, prompt_end = (field[..., None] for field in who)
    touches = (own_start <= last) | ((prompt_start <= last) & (prompt_end > first))
    live = jnp.tril(touches.any(axis=1))
    return jnp.argsort(~live, axis=1, stable=True), live.sum(axis=1)


def _forward(who: PackedMask, window: jax.Array, *inputs: Any) -> tuple[jax.Array, Any]:
    q, k, v, sinks = inputs
    order, counts = _key_blocks(who)
    visible = partial(_visible, who, window, repeats=q.shape[2] // k.shape[2])

    def one_block(queries: tuple[Any, ...]) -> tuple[jax.Array, jax.Array]:
        i, q_i, sinks_i = queries

        def add(n: jax.Array, softmax: Softmax) -> Softmax:
            j = order[i, n]
            return softmax.add(scores_of(q_i, k[j], visible(i, j)), v[j])

        start = Softmax.empty(q_i, sinks_i)
        peak, mass, mixed = jax.lax.fori_loop(0, counts[i], add, start)
        return (mixed / mass).astype(q.dtype), peak + jnp.log(mass)

    blocks = jnp.arange(len(q)), q, sinks
    mixed, log_mass = checkpoint_name(jax.lax.map(one_block, blocks), COSTLY)
    return mixed, (*inputs, who, window, mixed, log_mass)


def _backward(saved: Any, d_mixed: jax.Array) -> tuple[Any, ...]:
    q, k, v, sinks, who, window, mixed, log_mass = saved
    order, counts = _key_blocks(who)
    visible = partial(_visible, who, window, repeats=q.shape[2] // k.shape[2])
    mean = (mixed.astype(jnp.float32) * d_mixed).sum(-1, keepdims=True)
    scale = q.shape[-1] ** -0.5

    def one_block(d_kv: Any, inputs: tuple[jax.Array, ...]) -> tuple[Any, jax.Array]:
        i, q_i, d_mixed_i, log_mass_i, mean_i = inputs
        # One transposed copy serves all the key blocks, whose products are then of the fast kind.
        q_NEQ, d_mixed_NEQ = jax.lax.optimization_barrier((q_i.mT, d_mixed_i.mT))

        def add(n: jax.Array, sums: Any) -> Any:
            d_q, d_k, d_v = sums
            j = order[i, n]
            weights = jnp.exp(scores_of(q_i, k[j], visible(i, j)) - log_mass_i)
            d_weights = _product("nqe,nse->nqs", d_mixed_i, v[j])
            d_scores = weights * (d_weights - mean_i)
            return (
                d_q + scale * _product("nqs,nse->nqe", d_scores, k[j]),
                d_k.at[j].add(_product("neq,nqs->nes", q_NEQ, d_scores.astype(q.dtype))),
                d_v.at[j].add(_product("neq,nqs->nes", d_mixed_NEQ, weights.astype(q.dtype))),
            )

        d_q, *d_kv = jax.lax.fori_loop(0, counts[i], add, (jnp.zeros(q_i.shape), *d_kv))
        return d_kv, d_q.astype(q.dtype)

    inputs = jnp.arange(len(q)), q, d_mixed, log_mass, mean
    (d_k, d_v), d_q = jax.lax.scan(one_block, [jnp.zeros(x.mT.shape) for x in (k, v)], inputs)
    d_k, d_v = (scale * d_k.mT).astype(k.dtype), d_v.mT.astype(v.dtype)
    return None, None, d_q, d_k, d_v, sinks_gradient(sinks, log_mass, mean)


@jax.custom_vjp
def _blockwise(who: PackedMask, window: jax.Array, *inputs: Any) -> jax.Array:
    return _forward(who, window, *inputs)[0]


_blockwise.defvjp(_forward, _backward)
