"""Attention on a packed row, in three kernels that read the row's own mask (arXiv 2307.08691).

One keeps queries and makes the result, one keeps them and makes their gradient, and one keeps keys
and values and makes theirs. No two thread blocks add to one place, so every run has the same bits.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from grpojax.models.ops.attention import HIDDEN, PackedMask, sinks_gradient
from grpojax.models.ops.mosaic.softmax import (
    LOG2_E,
    Running,
    counting,
    for_columns,
    product,
    spread,
)
from grpojax.models.ops.mosaic.sweep import APART, KEPT, PARTLY, WHOLLY, Group, Hide, sweep
from grpojax.models.ops.products import ATTENDED

_KEYS, _NARROW = 128, 64
"""The tokens of a swept block. The backward pass has registers only for narrow ones."""


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    who: PackedMask,
    window: jax.Array,
    sinks: jax.Array | None = None,
) -> jax.Array:
    """Attend within one row. The arrays are as for `packed_attention`."""
    return _attended(_Sight.of(who, window), sinks, q, k, v)


class _Sight(NamedTuple):
    """A query sees the keys from `own` up to itself, and those from `start` up to before `end`."""

    own: Any
    start: Any
    end: Any

    @staticmethod
    def of(who: PackedMask, window: jax.Array) -> "_Sight":
        """Queries past the row's end see nothing. (Appending an empty array would crash Shardy.)"""
        tokens = len(who.position)
        own = jnp.maximum(who.own_start, jnp.arange(tokens) - window + 1)
        start = who.prompt_start + jnp.maximum(who.position - window + 1, 0)
        padded = partial(jnp.pad, pad_width=(0, -tokens % KEPT), constant_values=tokens + KEPT)
        return _Sight(*map(padded, (own, start, who.prompt_end)))

    def hiding(self, products: jax.Array, *firsts: jax.Array, axis: int) -> jax.Array:
        """The queries lie along `axis`. `firsts` are the tokens of the first row and column."""
        query, key = (firsts[n] + counting(products, n) for n in (axis, 1 - axis))
        own, start, end = (spread(x, products, axis) for x in self)
        is_seen = ((key >= own) & (key <= query)) | ((key >= start) & (key < end))
        return jnp.where(is_seen, products, -jnp.inf)

    def meetings(self, queries: int, keys: int) -> jax.Array:
        """Say how each block of so many queries sees each block of so many keys."""
        token = jnp.arange(len(self.own))
        own, start, end, query = (x.reshape(-1, queries, 1) for x in (*self, token))
        first, last = token[::keys], token[keys - 1 :: keys]
        in_prompt = jnp.maximum(start, first) < jnp.minimum(end, last + 1)
        some = ((own <= last) & (first <= query)) | in_prompt
        whole = ((own <= first) & (last <= query)) | ((start <= first) & (last < end))
        return jnp.where(whole.all(1), WHOLLY, jnp.where(some.any(1), PARTLY, APART))


def _hiding_keys(group: Group, sight: Sequence[Any]) -> Hide:
    def hide(products: jax.Array, key: jax.Array) -> jax.Array:
        return _Sight(*map(group.own, sight)).hiding(products, group.first, key, axis=0)

    return hide


def _weights(products: jax.Array, size: int, log_mass: jax.Array, axis: int) -> jax.Array:
    return jnp.exp2(products * (LOG2_E * size**-0.5) - spread(log_mass, products, axis))


def _attention(group: Group) -> Sequence[jax.Array]:
    (q,), (sinks, *sight) = group.kept, group.vectors
    hide, size = _hiding_keys(group, sight), q.shape[1]

    def step(masked: Any, k: Any, v: Any, running: Running) -> Running:
        return running.add(masked(hide, product(q, k.T)), size, v)

    running = group.sweep(step, Running.start(group.own(sinks), size))
    return running.result(), running.peak + jnp.log(running.mass) * LOG2_E


def _attention_d_q(group: Group) -> Sequence[jax.Array]:
    (q, d_mixed), (log_mass, mean, *sight) = group.kept, group.vectors
    log_mass, mean = group.own(log_mass), group.own(mean)
    hide, size = _hiding_keys(group, sight), q.shape[1]

    def step(d_q: Any, masked: Any, k: Any, v: Any, _: Any) -> tuple[()]:
        weights = _weights(masked(hide, product(q, k.T)), size, log_mass, axis=0)
        d_scores = weights * (product(d_mixed, v.T) - spread(mean, weights))
        plgpu.wgmma(d_q, d_scores.astype(k.dtype), k)
        plgpu.wgmma_wait(0)
        return ()

    def summed(d_q: Any) -> Sequence[jax.Array]:
        group.sweep(partial(step, d_q))
        return [d_q[...] * size**-0.5]

    return pl.run_scoped(summed, plgpu.ACC(q.shape, jnp.float32))


def _attention_d_kv(group: Group) -> Sequence[jax.Array]:
    """Here a product has a row for each key, and a column for each query."""
    k, v = group.kept
    size = k.shape[1]

    def step(d_k: Any, d_v: Any, masked: Any, q: Any, d_mixed: Any, *vectors: Any) -> tuple[()]:
        log_mass, mean, *sight, _ = vectors

        def hide(products: jax.Array, query: jax.Array) -> jax.Array:
            return _Sight(*map(for_columns, sight)).hiding(products, group.first, query, axis=1)

        weights = _weights(masked(hide, product(k, q.T)), size, for_columns(log_mass), axis=1)
        plgpu.wgmma(d_v, weights.astype(q.dtype), d_mixed)
        d_scores = weights * (product(v, d_mixed.T) - spread(for_columns(mean), weights, 1))
        plgpu.wgmma(d_k, d_scores.astype(q.dtype), q)
        plgpu.commit_smem()  # The vectors have been read, and may be replaced.
        plgpu.wgmma_wait(0)
        return ()

    def summed(d_k: Any, d_v: Any) -> Sequence[jax.Array]:
        group.sweep(partial(step, d_k, d_v))
        return d_k[...] * size**-0.5, d_v[...]

    return pl.run_scoped(summed, *[plgpu.ACC(k.shape, jnp.float32)] * 2)


def _by_head(x_TH: jax.Array) -> jax.Array:
    return jnp.pad(x_TH.T, [(0, 0), (0, -len(x_TH) % KEPT)])


def _forward(sight: _Sight, sinks: Any, q: jax.Array, k: jax.Array, v: jax.Array) -> Any:
    peaks = jnp.full(len(sight.own), HIDDEN) if sinks is None else _by_head(sinks[..., 0] * LOG2_E)
    meetings = sight.meetings(KEPT, _KEYS)
    found = sweep(_attention, meetings, [q], [k, v], [peaks, *sight], results=(2, 1))
    mixed, log_mass = checkpoint_name(found, ATTENDED)
    return mixed, (sight, sinks, q, k, v, mixed, log_mass)


def _backward(saved: Any, d_mixed: jax.Array) -> Any:
    sight, sinks, q, k, v, mixed, log_mass = saved
    mean = (mixed.astype(jnp.float32) * d_mixed).sum(-1)
    vectors = [log_mass, _by_head(mean), *sight]
    (d_q,) = sweep(_attention_d_q, sight.meetings(KEPT, _NARROW), [q, d_mixed], [k, v], vectors)
    meetings = sight.meetings(_NARROW, KEPT).T
    by_head = sweep(_attention_d_kv, meetings, [k, v], [q, d_mixed, *vectors], results=(2, 2))
    d_kv = (x.reshape(*k.shape[:2], -1, k.shape[2]).sum(2, jnp.float32) for x in by_head)
    d_sinks = sinks_gradient(sinks, log_mass.T[: len(q), :, None] / LOG2_E, mean[..., None])
    return None, d_sinks, d_q, *(x.astype(k.dtype) for x in d_kv)


@jax.custom_vjp
def _attended(sight: _Sight, sinks: Any, *qkv: jax.Array) -> jax.Array:
    return _forward(sight, sinks, *qkv)[0]


_attended.defvjp(_forward, _backward)
