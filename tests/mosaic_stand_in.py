"""JAX's interpreter for Mosaic GPU, with the one product that it lacks. It needs JAX 0.11."""

from contextlib import contextmanager
from unittest import mock

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu


def wgmma(sums, left, right, real=plgpu.wgmma):
    """Also take a left side that lies in registers."""
    if not isinstance(left, jax.Array):
        return real(sums, left, right)
    more = jax.lax.dot(left, right[...], preferred_element_type=jnp.float32)
    plgpu.commit_smem()  # The real product reads `right` as the copies write it, with no fence.
    return jax.ref.set(sums, ..., jax.ref.get(sums) + more)


@contextmanager
def interpreting(**options):
    interpreter = plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(**options))
    with interpreter, mock.patch.object(plgpu, "wgmma", wgmma):
        yield
