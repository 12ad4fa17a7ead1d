"""Products of blocks of tokens, each block with its own expert's matrix (arXiv 2211.15841).

The blocks are sorted by expert, and `ends_E` counts them up to each expert's last. With ends of
(2, 2, 3), blocks 0 and 1 are the first expert's, the second has none, and block 2 is the third's.
Later blocks are neither read nor written. As a block has one expert, no kernel needs a mask.
Past a matrix's edge, a tile reads zeros and writes nothing.

Axes: G blocks, B tokens of a block, I and O features in and out, E experts.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.xla_metadata import set_xla_metadata

from grpojax.models.ops.kernels import TILE
from grpojax.models.ops.mosaic.blocks import block, store, summed

_STEP, _STAGES = 64, 3
"""Three steps' inputs take 96 KiB, so that two thread blocks share a core."""
_RATE = 500e12


def by_expert(
    x_GBI: jax.Array, weights: jax.Array, ends_E: jax.Array, first: jax.Array, transposed: bool
) -> jax.Array:
    """Give x Wᵀ if `transposed`, or else x W. The experts' matrices begin at `weights[first]`."""
    blocks, _, inputs = x_GBI.shape
    outputs = weights.shape[1 if transposed else 2]
    expert_G = (ends_E <= jnp.arange(blocks)[:, None]).sum(1)
    matrix_G = jnp.where(expert_G < len(ends_E), first + expert_G, -1).astype(jnp.int32)

    def grouped_matmul(matrix_G: Any, x: Any, weights: Any, y: Any) -> None:
        g, o = map(jax.lax.axis_index, "go")
        matrix = matrix_G[g]
        left = _input((TILE, _STEP), lambda step: (g, step))
        if transposed:
            right = _input((TILE, _STEP), lambda step: (o, step))
        else:
            right = _input((_STEP, TILE), lambda step: (step, o))

        def add_products(sums: Any) -> None:
            plgpu.emit_pipeline(
                lambda _, a, b: plgpu.wgmma(sums, a, b.transpose((1, 0)) if transposed else b),
                grid=(inputs // _STEP,),
                in_specs=[left, right],
                max_concurrent_steps=_STAGES,
            )(x, weights.at[matrix])

        @pl.when(matrix >= 0)
        def _() -> None:
            store(summed((TILE, TILE), add_products), y.at[_tile(g), _tile(o)])

    result = jax.ShapeDtypeStruct((blocks * TILE, outputs), x_GBI.dtype)
    grid = blocks, pl.cdiv(outputs, TILE)
    run = plgpu.kernel(grouped_matmul, out_type=result, grid=grid, grid_names=tuple("go"))
    with _taking(blocks * TILE * inputs * outputs):
        y = run(matrix_G, x_GBI.reshape(-1, inputs), weights)
    return y.reshape(blocks, TILE, outputs)


def over_tokens(a_GBO: jax.Array, b_GBI: jax.Array, ends_E: jax.Array) -> jax.Array:
    """Give each expert's aᵀ b, [E, O, I]. One without tokens gets zeros."""

    def grouped_matmul(bounds: Any, a: Any, b: Any, y: Any) -> None:
        e, o, i = map(jax.lax.axis_index, "eoi")
        first, steps = bounds[e], bounds[e + 1] - bounds[e]

        def add_products(sums: Any) -> None:
            @pl.when(steps > 0)
            def _() -> None:
                plgpu.emit_pipeline(
                    lambda _, a, b: plgpu.wgmma(sums, a.transpose((1, 0)), b),
                    grid=(steps,),
                    in_specs=[
                        _input((_STEP, TILE), lambda step: (first + step, o)),
                        _input((_STEP, TILE), lambda step: (first + step, i)),
                    ],
                    max_concurrent_steps=_STAGES,
                )(a, b)

        store(summed((TILE, TILE), add_products), y.at[e, _tile(o), _tile(i)])

    experts, outputs, inputs = len(ends_E), a_GBO.shape[-1], b_GBI.shape[-1]
    result = jax.ShapeDtypeStruct((experts, outputs, inputs), a_GBO.dtype)
    grid = experts, pl.cdiv(outputs, TILE), pl.cdiv(inputs, TILE)
    run = plgpu.kernel(grouped_matmul, out_type=result, grid=grid, grid_names=tuple("eoi"))
    bounds = jnp.pad(ends_E, (1, 0)).astype(jnp.int32) * (TILE // _STEP)
    with _taking(a_GBO.size * inputs):
        return run(bounds, a_GBO.reshape(-1, outputs), b_GBI.reshape(-1, inputs))


def _taking(multiplications: int) -> Any:
    """Tell XLA's scheduler the nanoseconds to expect, so that it hides collectives behind them."""
    return set_xla_metadata(latency_metadata=int(2 * multiplications / _RATE * 1e9))


def _input(shape: tuple[int, int], place: Callable[..., Any]) -> Any:
    """A product still reads its inputs while the next one starts, so they are kept a step more."""
    return block(shape, place, delay_release=1)


def _tile(number: jax.Array) -> Any:
    return pl.ds(number * TILE, TILE)
