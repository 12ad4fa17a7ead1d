"""The frame of attention's kernels: a thread block keeps some tokens, and sweeps over others.

It keeps 128 tokens of one head, 64 in each of two warpgroups. A third warpgroup fetches the blocks
that they meet. Past the row's end, blocks read zeros and write nothing.

Matrices are [tokens, heads, features]. Vectors are [heads, tokens] or [tokens], padded to `KEPT`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from grpojax.models.ops.mosaic.blocks import SWIZZLED, block
from grpojax.models.ops.mosaic.softmax import ROWS, for_rows

_GROUPS = 2
KEPT = _GROUPS * ROWS
_AHEAD = 256
"""The swept tokens that shared memory holds."""
APART, PARTLY, WHOLLY = range(3)
"""How a kept block and a swept one see each other."""

Hide = Callable[[jax.Array, jax.Array], jax.Array]
"""From products [kept, swept] and the first swept token, to those with −∞ where they are hidden."""


@dataclass
class Group:
    """A warpgroup's part: its 64 tokens from the `first`, with their `kept` matrices."""

    first: jax.Array
    kept: Sequence[Any]
    vectors: Sequence[Any]
    pipeline: Any = None
    step: Any = None

    def own(self, vector: Any) -> jax.Array:
        """Load its tokens' part of one of the `vectors`."""
        return for_rows(vector.at[pl.ds(self.first, ROWS)])

    def sweep(self, step: Callable[..., Any], carry: Any = ()) -> Any:
        """Call `step(masked, *blocks, carry)` for each block that it meets.

        `masked(hide, products)` applies a `Hide` unless the whole block is visible.
        """
        self.step = step
        return self.pipeline(carry)


def sweep(
    work: Callable[[Group], Sequence[jax.Array]],
    meetings: jax.Array,
    kept: Sequence[jax.Array],
    swept: Sequence[jax.Array],
    vectors: Sequence[jax.Array] = (),
    results: Sequence[int] = (2,),
) -> list[jax.Array]:
    """Run `work` for every head and kept block. `meetings` is [kept blocks, swept blocks].

    `work` gives matrices for its tokens, and then perhaps a vector. `results` counts their axes.
    """
    tokens, _, features = kept[0].shape
    heads, dtype = max(x.shape[1] for x in (*kept, *swept) if x.ndim == 3), kept[0].dtype
    size = KEPT * len(meetings) // meetings.shape[1]

    def attention(lines: Any, kept: Any, swept: Any, vectors: Any, *rest: Any) -> None:
        *outputs, staged, arrived = rest
        line, head, number = map(jax.lax.axis_index, ("line", "head", "group"))
        first, met, partly = lines[line, 0] * KEPT + number * ROWS, lines[line, 1], lines[line, 2]
        places = [staged.at[n * _GROUPS + number] for n in range(len(kept))]

        def of_head(x: Any) -> Any:
            if x.dtype != dtype:
                return x.at[head] if x.ndim == 2 else x
            own = jax.lax.div(head, heads * features // x.shape[1])
            return x.at[:, pl.ds(own * features, features)]

        def other(step: jax.Array) -> jax.Array:
            return lines[line, 3 + step]

        def masked(step: jax.Array, hide: Hide, products: jax.Array) -> jax.Array:
            return jax.lax.cond(
                step < partly, lambda: hide(products, other(step) * size), lambda: products
            )

        def compute(pipeline: Any) -> None:
            def when_arrived(carry: Any) -> Any:
                plgpu.barrier_wait(arrived.at[number])
                return pipeline(carry)

            group.pipeline, rows = when_arrived, pl.ds(first, ROWS)
            for matrix, place in zip(kept, places, strict=True):
                plgpu.copy_gmem_to_smem(of_head(matrix).at[rows], place, arrived.at[number])
            for n, values in enumerate(work(group)):
                if values.ndim == 1:
                    outputs[n][head, rows] = values
                else:
                    places[n][...] = values.astype(dtype)
                    plgpu.commit_smem()
                    plgpu.copy_smem_to_gmem(places[n], of_head(outputs[n]).at[rows])
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

        group = Group(first, places, list(map(of_head, vectors)))
        matrix = block((size, features), lambda step: (other(step), 0))
        vector = plgpu.BlockSpec((size,), lambda step: (other(step),))
        plgpu.emit_pipeline_warp_specialized(
            lambda index, *rest: group.step(partial(masked, index[0]), *rest),
            grid=(met,),
            in_specs=[matrix if x.dtype == dtype else vector for x in swept],
            max_concurrent_steps=_AHEAD // size,
            num_compute_wgs=_GROUPS,
            memory_registers=40,
            wg_axis="group",
            compute_context=compute,
        )(*map(of_head, swept))

    def flat(x: jax.Array) -> jax.Array:
        return x.reshape(tokens, -1) if x.ndim == 3 else x

    attention.__name__ = work.__name__.strip("_")
    shapes = [(tokens, heads * features), (heads, KEPT * len(meetings))]
    kinds = list(map(jax.ShapeDtypeStruct, shapes, (dtype, jnp.float32)))
    found = plgpu.kernel(
        attention,
        out_type=[kinds[ndim == 1] for ndim in results],
        scratch_types=[
            plgpu.SMEM((len(kept) * _GROUPS, ROWS, features), dtype, transforms=SWIZZLED),
            plgpu.Barrier(num_arrivals=len(kept), num_barriers=_GROUPS),
        ],
        grid=(len(meetings), heads),
        grid_names=("line", "head"),
        num_threads=_GROUPS + 1,
        thread_name="group",
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )(_lines(meetings), *jax.tree.map(flat, (kept, swept)), vectors)
    return [x.reshape(tokens, heads, features) if x.dtype == dtype else x for x in found]


def _lines(meetings: jax.Array) -> jax.Array:
    """Give a line for each kept block, the busiest first, so that none is left to run alone.

    A line has the block's number, how many blocks it meets, how many of those partly, and then
    their numbers, beginning with those.
    """
    met, partly = (meetings != APART).sum(1), (meetings == PARTLY).sum(1)
    others = jnp.argsort(jnp.where(meetings == APART, WHOLLY + 1, meetings), axis=1)
    return jnp.column_stack([jnp.arange(len(met)), met, partly, others])[jnp.argsort(-met)]
