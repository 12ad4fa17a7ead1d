"""The GPUs' attention, with a stand-in for the cuDNN call alone."""

from dataclasses import replace
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from grpojax.learner.kernels import choose_kernel, kernel_error
from grpojax.learner.packing import Shapes, lay_out, pack
from grpojax.models.decoder import NO_WINDOW
from grpojax.models.families import read_spec
from grpojax.models.ops.fused_attention import fused_attention
from grpojax.models.ops.tiles import Kernel, kernels_for
from tests import cudnn_stand_in, tiny
from tests.operations import assert_near, both_ways
from tests.parts import samples_of

pytestmark = pytest.mark.slow
SPEC = read_spec(tiny.SHAPE | {"model_type": "llama"})
TOKENS = 64
groups = st.lists(
    st.tuples(st.integers(1, 24), st.lists(st.integers(1, 40), min_size=1, max_size=8)), max_size=4
)


def visible_pairs(who, window, real):
    """Say from positions and ranges alone who sees whom. Padding sees nothing."""
    position, own_start, prompt_start, prompt_end = (field[:, None] for field in who)
    key = np.arange(len(position))
    related = (key >= own_start) | ((key >= prompt_start) & (key < prompt_end))
    return related & (key <= key[:, None]) & (position - position.T < window) & real[:, None]


def rows_of(lengths, kernel, tokens=TOKENS):
    """Yield packed rows: split groups, and an empty row if their count is odd."""
    shapes = Shapes(2, (tokens,), kernel)
    batches = [batch for _, batch in pack(samples_of(lengths), shapes)]
    for batch in batches or [lay_out([], tokens, shapes)]:
        for r in range(2):
            real = np.arange(tokens) <= batch.source[r, batch.used[r]].max(initial=-1)
            yield [field[r] for field in batch.who], batch.tiles[r], real


@cache
def programs(kernel):
    def dense(q, k, v, visible):
        k, v = (x.repeat(q.shape[1] // k.shape[1], axis=1) for x in (k, v))
        scores = jnp.einsum("qne,kne->nqk", q, k) / np.sqrt(q.shape[-1])
        weights = jax.nn.softmax(jnp.where(visible, scores, -1e9)) * visible
        return jnp.einsum("nqk,kne->qne", weights, v)

    def with_gradients(attend):
        def run(qkv, d_mixed, *rest):
            mixed, backward = jax.vjp(lambda *x: attend(*x, *rest), *qkv)
            return mixed, *backward(d_mixed)

        return jax.jit(run)

    return with_gradients(lambda *x: fused_attention(*x, kernel)), with_gradients(dense)


@pytest.mark.parametrize(
    ("kernel", "kv_heads"),
    [
        (Kernel(True, (0, 5, 21), sizes=(4, 16)), 2),
        (Kernel(True, sizes=(24,)), 6),
        (Kernel(False, (0, 1, 19), whole=False, sizes=(4, 8)), 1),
    ],
    ids=["packed", "packed, in a row that tiles do not divide", "padded, with short tiles"],
)
@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(lengths=groups)
@example(lengths=[])
@example(lengths=[(1, [1])])
@example(lengths=[(3, [1, 1, 2, 1]), (20, [40, 30, 30])])
@example(lengths=[(2, [2] * 31)])
def test_values_and_gradients_match_dense_attention(kernel, kv_heads, lengths):
    fused, dense = programs(kernel)
    draws = np.random.default_rng(0)
    *qkv, d_mixed = (draws.normal(size=(TOKENS, n, 8)) for n in (6, kv_heads, kv_heads, 6))
    for who, table, real in rows_of(lengths, kernel):
        for window in (window or NO_WINDOW for window in kernel.windows):
            wanted = dense(qkv, d_mixed, visible_pairs(who, window, real))
            for found, right in zip(fused(qkv, d_mixed, table, window), wanted, strict=True):
                np.testing.assert_allclose(found, right, atol=2e-5, rtol=0)


def test_a_sink_is_one_more_key_whose_value_is_zero():
    kernel, draws = Kernel(True, (0, 5), sizes=(16,)), np.random.default_rng(0)
    who, table, real = next(rows_of([(3, [1, 9]), (20, [14, 8])], kernel))
    *inputs, d_mixed = (draws.normal(size=(TOKENS, 2, n)) for n in (8, 8, 8, 1, 8))

    def dense(q, k, v, sinks):
        scores = jnp.einsum("qne,kne->qnk", q, k) / np.sqrt(8)
        scores = jnp.where(visible_pairs(who, 5, real)[:, None], scores, -1e9)
        weights = jax.nn.softmax(jnp.concatenate([scores, sinks], axis=-1))
        return jnp.einsum("qnk,kne->qne", weights[..., :-1], v)

    def fused(q, k, v, sinks):
        return fused_attention(q, k, v, jnp.asarray(table), 5, kernel, sinks)

    found, wanted = (both_ways(attend)(inputs, d_mixed) for attend in (fused, dense))
    assert_near(found, wanted, 1e-5)


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(groups, st.integers(0, 50), st.booleans(), st.sampled_from([(1,), (2, 8), (16, 128)]))
@example([(24, [2] * 20)], 24, False, (1,))
@example([(1, [63])], 0, False, (1,))
def test_each_visible_pair_is_in_exactly_one_tile(lengths, window, whole, sizes):
    kernel = Kernel(True, (window,), whole, sizes)
    kinds = kernel.kinds(TOKENS)
    for who, [table], real in rows_of(lengths, kernel):
        counts = np.zeros((TOKENS, TOKENS), int)
        for number, _, q_start, q_length, k_start, k_length in table[table[:, 0] >= 0]:
            mask = kinds[number].mask
            view = counts[::-1, ::-1] if mask == "backwards" else counts
            tile = view[q_start : q_start + q_length, k_start : k_start + k_length]
            tile += 1 if mask == "full" else np.tri(q_length, k_length, dtype=int)
        wanted = visible_pairs(who, window or NO_WINDOW, real)
        np.testing.assert_array_equal(counts, wanted)


def test_a_row_takes_any_number_of_completions_and_its_prompt_once():
    [kernel, _] = kernels_for([0], 4200, deterministic=False)
    [(_, batch)] = pack(samples_of([(100, [4] * 4000)]), Shapes(1, (16384,), kernel))
    table = batch.tiles[0, 0]
    full = [line for line in table if line[0] >= 0 and kernel.kinds(16384)[line[0]].mask == "full"]
    assert [line[2:].tolist() for line in full] == [[100, 3 * 4000, 0, 100]]


def test_a_window_that_no_sequence_reaches_costs_nothing():
    assert kernels_for([0, 4096], 4096, False)[0].windows == (0,)
    assert kernels_for([0, 4096], 4097, False)[0].windows == (0, 4096)


SMALL = [Kernel(packed, (0, 40), sizes=(16, 64)) for packed in (True, False)]


@pytest.fixture
def faulty():
    yield cudnn_stand_in.install
    cudnn_stand_in.install()
    jax.clear_caches()


def test_the_start_up_check_passes_a_sound_kernel(caplog):
    assert 1e-4 < kernel_error("attention", SMALL[0], SPEC) < 0.01
    assert choose_kernel("attention", SMALL, SPEC) == SMALL[0]
    assert not caplog.text


def test_offsets_scaled_by_the_query_heads_fall_back_to_the_padded_call(faulty, caplog):
    def forward(*operands, **settings):
        return cudnn_stand_in.forward(*operands[:7], operands[7] * 2, *operands[8:], **settings)

    faulty(forward=forward)
    assert choose_kernel("attention", SMALL, SPEC) == SMALL[1]
    assert "(cuDNN, packed) is off by nan of its result. Using cuDNN, padded" in caplog.text


def test_a_backward_pass_that_ignores_the_merge_falls_back_to_plain_attention(faulty, caplog):
    def backward(*operands, **settings):
        mixed, log_mass = cudnn_stand_in.forward(*operands[:10], is_training=True, **settings)
        own = jnp.nan_to_num(log_mass), jnp.nan_to_num(mixed)
        return cudnn_stand_in.backward(*operands[:10], *own, operands[-1], **settings)

    faulty(backward=backward)
    assert choose_kernel("attention", [replace(SMALL[1], windows=(0,))], SPEC) is None
    assert "Using the plain form, which is slower" in caplog.text


def test_a_kernel_that_does_not_run_says_why(faulty, caplog):
    def forward(*_, **__):
        raise RuntimeError("no engine for this graph")

    faulty(forward=forward)
    assert choose_kernel("attention", SMALL[:1], SPEC) is None
    assert "does not run here (no engine for this graph" in caplog.text
