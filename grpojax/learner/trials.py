"""For each operation with a fast kernel: inputs that reach all its cases, at a model's sizes."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from grpojax.learner.forward import attention_by
from grpojax.learner.packing import Shapes, lay_out, round_up
from grpojax.learner.sample import TrainingSample
from grpojax.models.decoder import NO_WINDOW
from grpojax.models.ops.attention import PackedMask, PageLists, packed_attention
from grpojax.models.ops.delta_rule import CHUNK, Inputs, packed_delta_rule
from grpojax.models.ops.experts import Blocking, through_experts
from grpojax.models.ops.kernels import PAGE, TILE, Kernels
from grpojax.models.ops.numerics import Numerics
from grpojax.models.ops.tiles import Kernel
from grpojax.models.spec import Spec

_WINDOW = 150
"""For our own kernels, which take any window, and ends inside a block."""
_ONCE: dict[str, Any] = {"xla_gpu_autotune_level": 0}
"""A trial's programs run too seldom to be worth tuning."""


class Trial(NamedTuple):
    """Two calls that should give the same result and gradients: in bfloat16, and in float32.

    Each array is compared in so many `parts` of its first axis, so that a fault in a short
    completion is not lost among the long ones.
    """

    fast: Callable[[], Sequence[jax.Array]]
    plain: Callable[[], Sequence[jax.Array]]
    parts: int


def attention(kernel: Kernel | str, spec: Spec) -> Iterator[Trial]:
    """The row has two shared prompts, ragged completions for every size of tile, and padding."""
    cudnn = Kernels(kernel).cudnn
    tiling = cudnn or Kernel(True, (0, _WINDOW), sizes=(256, 512))
    small, large = tiling.sizes[0], tiling.sizes[-1]
    longest = max(large, tiling.windows[-1]) + small // 2
    pieces = {small // 2 + 1: [longest, small + 3, 1], small - 1: [small // 2, 2, small // 4]}
    samples = _samples(pieces)
    used = sum(pieces) + sum(len(sample.ids) - 1 for sample in samples)
    tokens = round_up(used + len(samples), 64)
    batch = lay_out([samples], tokens, Shapes(1, (tokens,), cudnn))

    heads = spec.heads, spec.kv_heads, spec.kv_heads, spec.heads
    *qkv, d_mixed = _noise(*((tokens, count, spec.head_size) for count in heads))
    d_mixed[used:] = 0

    def form(kernel: Kernel | str | None, dtype: str) -> Callable[..., Sequence[jax.Array]]:
        function, masks = attention_by(kernel, batch, block=64)
        inputs = jax.device_put((qkv, d_mixed, jax.tree.map(lambda rows: rows[0], masks)))
        return partial(_both_ways(function, dtype, used), *inputs)

    fast, plain = form(kernel, "bfloat16"), form(None, "float32")
    for window in (np.int32(window or NO_WINDOW) for window in tiling.windows):
        yield Trial(partial(fast, window), partial(plain, window), parts=used // small)


def paged_attention(_: str, spec: Spec) -> Iterator[Trial]:
    """A completion follows a prompt that ends inside a page. Its tokens read alone, and in runs.

    The pages lie backwards, in the second of two layers.
    """
    from grpojax.models.ops.mosaic.paged import attend

    shared, tokens = PAGE + 9, 5 * PAGE
    position = np.arange(tokens, dtype=np.int32)
    place = position + (position >= shared) * (-shared % PAGE)
    pages = np.arange(tokens // PAGE + 1, dtype=np.int32)[::-1]
    who = PackedMask(position, *np.zeros((3, tokens), np.int32))
    heads = spec.heads, spec.kv_heads, spec.kv_heads
    q, k, v, sinks = _noise(*((tokens, n, spec.head_size) for n in heads), (1, spec.heads, 1))
    keys, values = np.ones((2, 2, len(pages), spec.kv_heads, PAGE, spec.head_size), q.dtype)
    for pool, x in (keys, k), (values, v):
        pool[1, pages[place // PAGE], :, place % PAGE] = x

    @partial(jax.jit, compiler_options=_ONCE)
    def plain(window: jax.Array, *inputs: jax.Array) -> jax.Array:
        q, k, v, sinks = (x.astype(jnp.float32) for x in inputs)
        return packed_attention(q, k, v, who, window, 64, sinks.repeat(tokens, 0))

    def trial(window: int, runs: list[range]) -> Trial:
        own, counts = np.concatenate(runs), np.array([*map(len, runs)], np.int32)
        each = np.full_like(counts, shared), np.tile(pages, (len(runs), 1))
        lists = PageLists(counts.cumsum(dtype=np.int32) - counts, counts, *each)
        by_head = q[own].reshape(len(own), spec.kv_heads, -1, spec.head_size)
        own_sinks = sinks.reshape(by_head.shape[1:3]).astype(np.float32)
        inputs = by_head, position[own], (keys.mT, values), lists, 1, window, own_sinks
        return Trial(
            lambda: [jax.jit(attend)(*inputs).reshape(q[own].shape).astype(jnp.float32)],
            lambda: [plain(window, q, k, v, sinks)[own]],
            parts=len(runs),
        )

    for window in NO_WINDOW, _WINDOW:
        yield trial(window, [range(at, at + 1) for at in (shared, shared + PAGE, tokens - 1)])
        yield trial(window, [range(9, shared), range(shared, shared + 5), range(256, tokens)])


def experts(_: str, spec: Spec) -> Iterator[Trial]:
    """Of four experts, one takes every token, one none, and two share them unevenly.

    Some tokens also choose an expert that another device holds.
    """
    assert spec.experts
    tokens, size, hidden = TILE + TILE // 4, spec.experts.size, spec.hidden
    chosen = np.stack([np.full(tokens, 2), np.resize([0, 3, 0, 4, 0], tokens)], axis=1)
    x, weights, gate_up, down, d_y = _noise(
        (tokens, hidden), (tokens, 2), (4, 2 * size, hidden), (4, hidden, size), (tokens, hidden)
    )
    inputs = jax.device_put(([x, weights, gate_up / hidden**0.5, down / size**0.5], d_y))

    def form(dtype: str, by_kernel: bool) -> Callable[[], Sequence[jax.Array]]:
        sizes = Blocking(tokens, 2, 4, Numerics(dtype), learn=True, by_kernel=by_kernel)

        def run(x: jax.Array, weights: jax.Array, *matrices: jax.Array) -> jax.Array:
            weights = weights.astype(jnp.float32)
            return through_experts(sizes, x, chosen, weights, *matrices, jnp.int32(0))

        return partial(_both_ways(run, dtype), *inputs)

    yield Trial(form("bfloat16", by_kernel=True), form("float32", by_kernel=False), parts=4)


def delta_rule(_: str, spec: Spec) -> Iterator[Trial]:
    """The row has two prompts that start inside a chunk, and completions of one chunk or two.

    States fade slowly, so that one that is handed to the wrong chunk shows.
    """
    delta = spec.delta_net
    assert delta
    tokens, heads = 8 * CHUNK, delta.value_heads
    samples = _samples({CHUNK + 9: [CHUNK + 20, 30], 40: [CHUNK, 33]})
    batch = lay_out([samples], tokens, Shapes(1, (tokens,), alignment=CHUNK))
    who = jax.tree.map(lambda rows: rows[0], batch.who)
    sizes = [(delta.key_size,)] * 2 + [(delta.value_size,), (), (), (delta.value_size,)]
    q, k, *rest, d_results = _noise(*((tokens, heads, *size) for size in sizes))
    inputs = jax.device_put(([q / delta.key_size**0.5, k / delta.key_size**0.5, *rest], d_results))

    def form(dtype: str, by_kernel: bool) -> Callable[[], Sequence[jax.Array]]:
        def run(q: jax.Array, k: jax.Array, v: jax.Array, *gates: jax.Array) -> jax.Array:
            g, beta = (jax.nn.sigmoid(gate.astype(jnp.float32)) for gate in gates)
            return packed_delta_rule(Inputs(q, k, v, -g / CHUNK, beta), who, by_kernel)

        return partial(_both_ways(run, dtype), *inputs)

    yield Trial(form("bfloat16", by_kernel=True), form("float32", by_kernel=False), parts=8)


def _samples(pieces: dict[int, list[int]]) -> list[TrainingSample]:
    """Make samples from each prompt's length and those of its completions."""
    return [
        TrainingSample.of(prompt, np.zeros(prompt, int), np.zeros(length, int))
        for prompt, lengths in pieces.items()
        for length in lengths
    ]


def _noise(*shapes: tuple[int, ...]) -> list[np.ndarray]:
    draws = np.random.default_rng(0)
    return [draws.standard_normal(shape, np.float32).astype(jnp.bfloat16) for shape in shapes]


def _both_ways(function: Callable[..., jax.Array], dtype: str, rows: int | None = None) -> Any:
    """Compile `function` with its gradients by `inputs`, and keep the first `rows` of each."""

    def run(inputs: Sequence[jax.Array], d_result: jax.Array, *rest: Any) -> list[jax.Array]:
        typed = (x.astype(dtype) for x in inputs)
        result, backward = jax.vjp(lambda *own: function(*own, *rest), *typed)
        gradients = backward(d_result.astype(result.dtype))
        return [x[:rows].astype(jnp.float32) for x in (result, *gradients)]

    return jax.jit(run, compiler_options=_ONCE)
