"""Blocks in shared memory, laid out as Hopper's tensor cores read them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

SWIZZLED = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)
block = partial(plgpu.BlockSpec, transforms=SWIZZLED)


def summed(shape: tuple[int, int], add_products: Callable[[Any], Any]) -> jax.Array:
    """Give the sum of the products that a function adds to an accumulator, once all have ended."""

    def scoped(accumulator: Any) -> jax.Array:
        add_products(accumulator)
        return accumulator[...]

    return pl.run_scoped(scoped, plgpu.ACC(shape, jnp.float32))


def store(values: jax.Array, target: Any) -> None:
    """Write to global memory through a block. A target with fewer rows gets the first."""

    def through(staged: Any) -> None:
        staged[...] = values.astype(staged.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(staged.at[: target.shape[0]], target)
        plgpu.wait_smem_to_gmem(0)

    pl.run_scoped(through, plgpu.SMEM(values.shape, target.dtype, transforms=SWIZZLED))
