"""Attention over a cache of pages, which are read where they lie (arXiv 2309.06180).

A reader is a run of neighbouring tokens: one while decoding, and up to 64 in a prefill. A thread
block takes 64 of its queries for one key-value head, and walks the pages that they can see. The
completions of a group are neighbours, so their prompt's pages come from the GPU's own cache.

Axes: T tokens, C readers, N key-value heads, R queries of one such head, E a head's features,
P pages, B tokens of a page.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from grpojax.models.ops.attention import HIDDEN, PageLists
from grpojax.models.ops.kernels import PAGE
from grpojax.models.ops.mosaic.blocks import SWIZZLED, block, store
from grpojax.models.ops.mosaic.softmax import (
    BY_ROW,
    LOG2_E,
    ROWS,
    Running,
    counting,
    for_rows,
    product,
)

_STAGES = 3
"""With heads of 128 features, two thread blocks then share a core."""


def attend(
    q_TNRE: jax.Array,
    position_T: jax.Array,
    pools: tuple[jax.Array, jax.Array],
    lists: PageLists,
    depth: jax.Array,
    window: jax.Array,
    sinks_NR: jax.Array | None = None,
) -> jax.Array:
    """The pools have keys [depth, P, N, E, B] and values [depth, P, N, B, E].

    With as many readers as tokens, each token is its own.
    """
    tokens, heads, repeats, size = q_TNRE.shape
    seats = 1 if len(lists.first) == tokens else ROWS
    if seats == 1:
        q_CNQE, position_C = (
            jnp.pad(q_TNRE, [(0, 0), (0, 0), (0, -repeats % 8), (0, 0)]),
            position_T,
        )
    else:
        taken = q_TNRE.at[lists.first[:, None] + jnp.arange(seats)].get(mode="clip")
        q_CNQE = jnp.moveaxis(taken, 1, 3).reshape(len(taken), heads, -1, size)
        position_C = position_T.at[lists.first].get(mode="clip")
    sinks = []
    if sinks_NR is not None:
        by_row = (sinks_NR * LOG2_E).repeat(seats, axis=1)
        sinks = [jnp.pad(by_row, [(0, 0), (0, -by_row.shape[1] % ROWS)])]
    scalars = jnp.reshape(depth, 1), jnp.reshape(window, 1)
    mixed = _walk(seats, q_CNQE, *pools, position_C, *scalars, *lists[1:], *sinks)
    if seats == 1:
        return mixed[:, :, :repeats]
    token = jnp.arange(tokens)
    reader = jnp.maximum(((lists.first <= token[:, None]) & (lists.tokens > 0)).sum(1) - 1, 0)
    by_seat = mixed.reshape(len(mixed), heads, repeats, seats, size)
    return by_seat.at[reader, :, :, token - lists.first[reader]].get(mode="clip")


def _walk(seats: int, q_CNQE: jax.Array, keys: jax.Array, values: jax.Array, *rest: Any) -> Any:
    """Query number r × `seats` + s is that of the reader's token s."""
    readers, heads, queries, size = q_CNQE.shape
    pages, rows = keys.shape[1], min(queries, ROWS)
    features = 128 if size % 128 == 0 else 64  # More would not fit in the registers.
    parts = size // features

    def paged_attention(q: Any, keys: Any, values: Any, *refs: Any) -> None:
        position, depth, window, tokens, shared, table, *sinks, result, staged, arrived = refs
        reader, head, tile = map(jax.lax.axis_index, ("reader", "head", "tile"))
        own, part = jax.lax.div(tile, parts), jax.lax.rem(tile, parts)
        position, depth, window = position[reader], depth[0], window[0]
        tokens, shared = tokens[reader], shared[reader]
        own_rows, own_features = pl.ds(own * rows, rows), pl.ds(part * features, features)
        # Any further rows hold what they held. They mix with no others, and are not stored.
        in_use = staged.at[:rows]
        plgpu.copy_gmem_to_smem(q.at[reader, head, own_rows], in_use, arrived)
        shared_pages = jax.lax.div(shared + PAGE - 1, PAGE)

        def entry_of(position: jax.Array) -> jax.Array:
            skipped = jnp.where(position < shared, 0, shared_pages * PAGE - shared)
            return jax.lax.div(position + skipped, PAGE)

        first = entry_of(jnp.maximum(position - window + 1, 0))
        count = jnp.where(tokens > 0, entry_of(position + tokens - 1) + 1 - first, 0)

        def matrix(step: jax.Array) -> jax.Array:
            return (depth * pages + table[reader, first + step]) * heads + head

        def one_page(index: tuple[jax.Array], k: Any, v: Any, running: Running) -> Running:
            entry, products = first + index[0], product(staged, k)
            is_shared = entry < shared_pages
            start = jnp.where(is_shared, entry * PAGE, shared + (entry - shared_pages) * PAGE)
            key = start + counting(products, 1)
            age = position - key if seats == 1 else position + counting(products, 0) - key
            end = jnp.where(is_shared, shared, position + tokens)
            is_seen = (age >= 0) & (age < window) & (key < end)
            return running.add(jnp.where(is_seen, products, -jnp.inf), size, v)

        peak = plgpu.layout_cast(jnp.full(ROWS, HIDDEN, jnp.float32), BY_ROW)
        if sinks:
            peak = for_rows(sinks[0].at[head, pl.ds(own * ROWS, ROWS)])
        plgpu.barrier_wait(arrived)
        running = plgpu.emit_pipeline(
            one_page,
            grid=(count,),
            in_specs=[
                block((size, PAGE), lambda step: (matrix(step), 0)),
                block((PAGE, features), lambda step: (matrix(step), part)),
            ],
            max_concurrent_steps=_STAGES,
            init_carry=Running.start(peak, features),
        )(keys, values)
        store(running.result(), result.at[reader, head, own_rows, own_features])

    return plgpu.kernel(
        paged_attention,
        out_type=jax.ShapeDtypeStruct(q_CNQE.shape, q_CNQE.dtype),
        scratch_types=[
            plgpu.SMEM((ROWS, size), q_CNQE.dtype, transforms=SWIZZLED),
            plgpu.Barrier(),
        ],
        grid=(readers, heads, queries // rows * parts),
        grid_names=("reader", "head", "tile"),
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )(q_CNQE, keys.reshape(-1, PAGE), values.reshape(-1, size), *rest)
