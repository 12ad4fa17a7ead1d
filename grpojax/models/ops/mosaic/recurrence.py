"""The delta rule's walk along a row's chunks as one kernel. `delta_rule.Steps` says what it does.

A value's features do not mix. So a thread block takes 64 of them for one head, and keeps that part
of both states in its registers from the first chunk to the last.
"""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from grpojax.models.ops.mosaic.blocks import SWIZZLED, block, summed

if TYPE_CHECKING:
    from grpojax.models.ops.delta_rule import Steps

_FEATURES, _STAGES = 64, 3


def walk(steps: "Steps", backwards: bool) -> tuple[jax.Array, jax.Array]:
    """Give the state at each chunk's start, [M, N, E, F], and its news, [M, N, C, F]."""
    chunks, heads, tokens, key_size = steps.read.shape
    value_size, dtype = steps.given.shape[-1], steps.given.dtype
    added = [] if steps.added is None else [steps.added]

    def recurrence(handover: Any, fade: Any, *matrices: Any) -> None:
        *inputs, states, news, staged_state, staged_news = matrices
        head, part = map(jax.lax.axis_index, ("head", "part"))

        def chunk_of(step: jax.Array) -> jax.Array:
            return chunks - 1 - step if backwards else step

        def send(values: jax.Array, staged: Any, result: Any, chunk: jax.Array) -> None:
            """A result's place in shared memory also feeds the next product."""
            plgpu.wait_smem_to_gmem(1, wait_read_only=True)  # The other result may be on its way.
            staged[...] = values.astype(dtype)
            plgpu.commit_smem()
            rows = pl.ds((chunk * heads + head) * len(values), len(values))
            plgpu.copy_smem_to_gmem(staged, result.at[rows, pl.ds(part * _FEATURES, _FEATURES)])

        def one_chunk(index: tuple[jax.Array], *blocks: Any) -> tuple[jax.Array, jax.Array]:
            read, written, given, *more, (running, held) = blocks
            chunk = chunk_of(index[0])
            state, held = (
                handover[chunk, row, 0] * running + handover[chunk, row, 1] * held for row in (0, 1)
            )
            send(state, staged_state, states, chunk)
            # The next `send` orders these reads before the pipeline's reuse of their buffers.
            kept = fade[chunk, head] * state
            if more:
                kept += more[0][...].astype(jnp.float32)
            recalled = summed(given.shape, lambda sums: plgpu.wgmma(sums, read, staged_state))
            send(recalled + given[...].astype(jnp.float32), staged_news, news, chunk)
            keys = written.transpose((1, 0))
            learned = summed(state.shape, lambda sums: plgpu.wgmma(sums, keys, staged_news))
            return kept + learned, held

        keys = block((tokens, key_size), lambda step: (chunk_of(step) * heads + head, 0))
        values, whole = (
            block((rows, _FEATURES), lambda step: (chunk_of(step) * heads + head, part))
            for rows in (tokens, key_size)
        )
        empty = plgpu.layout_cast(jnp.zeros((key_size, _FEATURES), jnp.float32), plgpu.Layout.WGMMA)
        plgpu.emit_pipeline(
            one_chunk,
            grid=(chunks,),
            in_specs=[keys, keys, values, *(whole for _ in added)],
            max_concurrent_steps=_STAGES,
            init_carry=(empty, empty),
        )(*inputs)
        plgpu.wait_smem_to_gmem(0)

    heights = key_size, tokens
    run = plgpu.kernel(
        recurrence,
        out_type=[jax.ShapeDtypeStruct((chunks * heads * h, value_size), dtype) for h in heights],
        scratch_types=[plgpu.SMEM((h, _FEATURES), dtype, transforms=SWIZZLED) for h in heights],
        grid=(heads, value_size // _FEATURES),
        grid_names=("head", "part"),
    )
    flat = (x.reshape(-1, x.shape[-1]) for x in (steps.read, steps.written, steps.given, *added))
    states, news = run(steps.handover, steps.fade, *flat)
    return states.reshape(chunks, heads, key_size, value_size), news.reshape(steps.given.shape)
