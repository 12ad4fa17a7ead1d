"""Choosing the attention kernel at the start, by trying each against plain attention."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from grpojax.hosts import Hosts
from grpojax.learner.packing import Shapes, lay_out
from grpojax.learner.sample import TrainingSample
from grpojax.models.decoder import NO_WINDOW
from grpojax.models.ops.attention import packed_attention
from grpojax.models.ops.fused_attention import fused_attention
from grpojax.models.ops.tiles import Kernel
from grpojax.models.spec import Spec

TOLERANCE = 0.05
"""The relative error allowed. Rounding to bfloat16 gives about a tenth of it."""
log = logging.getLogger(__name__)


def choose_kernel(candidates: Sequence[Kernel], spec: Spec) -> Kernel | None:
    """Give the first kernel that runs and is right, or None for plain attention."""
    for kernel, following in zip(candidates, [*candidates[1:], "plain attention"], strict=False):
        if not (fault := kernel_fault(kernel, spec)):
            return kernel
        log.warning("Attention through %s %s. Using %s, which is slower.", kernel, fault, following)
    return None


def agreed_kernel(candidates: Sequence[Kernel], spec: Spec, hosts: Hosts) -> Kernel | None:
    """All hosts run one program, so a kernel that fails on any is used on none."""
    kernel = choose_kernel(candidates, spec)
    return kernel if set(hosts.gather(lambda: kernel)) == {kernel} else None


def kernel_fault(kernel: Kernel, spec: Spec) -> str | None:
    """Say what is wrong with a kernel on this host, if anything is."""
    try:
        error = kernel_error(kernel, spec)
    except Exception as failure:
        return f"does not run here ({failure!s:.300})"
    return None if error < TOLERANCE else f"is off by {error:.3f} of its result"


def kernel_error(kernel: Kernel, spec: Spec) -> float:
    """Measure a kernel's largest relative error in bfloat16, in the output and the gradients.

    The row has two shared prompts, ragged completions for every size of tile, and padding. It is
    measured in stretches, so that a fault in a short completion is not lost among the long ones.
    """
    small, large = kernel.sizes[0], kernel.sizes[-1]
    longest = max(large, kernel.windows[-1]) + small // 2
    pieces = {small // 2 + 1: [longest, small + 3, 1], small - 1: [small // 2, 2, small // 4]}
    members = [(prompt, length) for prompt, lengths in pieces.items() for length in lengths]
    samples = [
        TrainingSample.of(p, np.zeros(p, int), np.zeros(length, int)) for p, length in members
    ]
    used = sum(pieces) + sum(length - 1 for _, length in members)
    tokens = kernel.span(used + len(members))
    batch = lay_out([samples], tokens, Shapes(1, (tokens,), kernel))
    who, table = jax.tree.map(lambda rows: rows[0], (batch.who, batch.tiles))

    draws = np.random.default_rng(0)
    *qkv, d_mixed = (
        draws.standard_normal((tokens, heads, spec.head_size), np.float32).astype(jnp.bfloat16)
        for heads in (spec.heads, spec.kv_heads, spec.kv_heads, spec.heads)
    )
    d_mixed[used:] = 0

    def both_ways(attend: Callable[..., jax.Array], dtype: str, *inputs: Any) -> list[jax.Array]:
        qkv, d_mixed, *rest = inputs
        mixed, backward = jax.vjp(lambda *x: attend(*x, *rest), *(x.astype(dtype) for x in qkv))
        return [x[:used].astype(jnp.float32) for x in (mixed, *backward(d_mixed.astype(dtype)))]

    fused = jax.jit(partial(both_ways, partial(fused_attention, kernel=kernel), "bfloat16"))
    plain = jax.jit(partial(both_ways, partial(packed_attention, block=64), "float32"))
    errors = []
    for window in (np.int32(window or NO_WINDOW) for window in kernel.windows):
        results = fused(qkv, d_mixed, table, window), plain(qkv, d_mixed, who, window)
        for found, wanted in zip(*jax.device_get(results), strict=True):
            stretches = (np.array_split(x, used // small) for x in (found - wanted, wanted))
            errors += [
                np.linalg.norm(a) / np.linalg.norm(b) for a, b in zip(*stretches, strict=True)
            ]
    return float(np.max(errors))
