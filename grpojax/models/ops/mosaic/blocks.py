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
