"""Experts and the delta rule against their definitions, for the plain forms and for the kernels.

It needs no PyTorch, since the kernels are interpreted in the wheel's environment.
"""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

from grpojax.learner.packing import Shapes, pack
from grpojax.learner.sample import TrainingSample
from grpojax.models.ops.delta_rule import CHUNK, Inputs, packed_delta_rule
from grpojax.models.ops.experts import Blocking, through_experts

HYBRID = {
    "model_type": "qwen3_5_moe_text",
    "num_hidden_layers": 4,
    "hidden_size": 192,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "vocab_size": 64,
    "max_position_embeddings": 2048,
    "moe_intermediate_size": 128,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
}
"""The smallest model that all our kernels serve."""
TOKENS, CHOICES, EXPERTS, ROW = 150, 2, 3, 6 * CHUNK
routings = st.lists(
    st.lists(st.integers(-1, EXPERTS), min_size=CHOICES, max_size=CHOICES, unique=True),
    min_size=1,
    max_size=5,
)
"""Choices that the tokens repeat. −1 and `EXPERTS` are experts of other devices."""
lengths = st.integers(1, 2 * CHUNK) | st.sampled_from([1, 2, CHUNK, CHUNK + 1])
groups = st.lists(
    st.tuples(lengths, st.lists(lengths, min_size=1, max_size=3)), min_size=1, max_size=3
)


def noise(*shapes):
    draws = np.random.default_rng(0)
    return [draws.normal(size=shape).astype(jnp.bfloat16).astype(np.float32) for shape in shapes]


@cache
def both_ways(function, dtype="float32"):
    def run(inputs, d_result, *rest):
        result, backward = jax.vjp(
            lambda *x: function(*x, *rest), *(x.astype(dtype) for x in inputs)
        )
        return [x.astype(jnp.float32) for x in (result, *backward(d_result.astype(result.dtype)))]

    return jax.jit(run)


def assert_near(found, wanted, tolerance):
    for number, (a, b) in enumerate(zip(found, wanted, strict=True)):
        limit = tolerance * np.abs(b).max()
        np.testing.assert_allclose(a, b, atol=limit, rtol=0, err_msg=f"result {number}")


def every_expert(x, weights, gate_up, down, *rest):
    *bias, chosen = rest
    gate, up = jnp.split(jnp.einsum("td,efd->tef", x, gate_up) + sum(bias), 2, axis=-1)
    every = jnp.einsum("tei,edi->ted", jax.nn.silu(gate) * up, down)
    return jnp.einsum("ted,tke,tk->td", every, jax.nn.one_hot(chosen, len(down)), weights)


@cache
def in_blocks(sizes):
    def run(x, weights, gate_up, down, *rest):
        *bias, chosen = rest
        if not sizes.learn:  # Frozen experts are read in place, here after another layer's.
            gate_up, down = (jnp.concatenate([w[::-1], w]) for w in (gate_up, down))
        first = jnp.int32(0 if sizes.learn else EXPERTS)
        weights = weights.astype(jnp.float32)
        return through_experts(sizes, x, chosen, weights, gate_up, down, first, *bias)

    return run


def check_experts(routing, numerics, by_kernel=False, learn=True, biased=False):
    chosen, hidden, size = np.resize(routing, (TOKENS, CHOICES)), 256, 128
    matrices = (EXPERTS, 2 * size, hidden), (EXPERTS, hidden, size)
    x, weights, gate_up, down, d_y = noise(
        (TOKENS, hidden), chosen.shape, *matrices, (TOKENS, hidden)
    )
    bias = noise((EXPERTS, 2 * size)) if biased else []
    given = [x, weights, gate_up / 16, down / 8, *bias], d_y, chosen
    sizes = Blocking(TOKENS, CHOICES, EXPERTS, numerics, learn, by_kernel)
    found, wanted = (
        both_ways(in_blocks(sizes), numerics.dtype)(*given),
        both_ways(every_expert)(*given),
    )
    count = None if learn else 3
    assert_near(found[:count], wanted[:count], 1e-5 if numerics.dtype == "float32" else 0.02)


def rows_of(groups):
    """Yield each packed row's mask, which places hold a token, and each token's predecessor."""
    samples = [
        TrainingSample.of(number, np.ones(prompt, int), np.ones(length, int))
        for number, (prompt, completions) in enumerate(groups)
        for length in completions
    ]
    shapes = Shapes(1, (ROW,), alignment=CHUNK)
    for _, rows in pack(samples, shapes):
        batch = jax.tree.map(lambda x: x[0], rows)
        place, who = np.arange(ROW), batch.who
        yield who, batch.tokens == 1, np.where(place > who.own_start, place, who.prompt_end) - 1


def as_inputs(q, k, v, g, beta):
    g, beta = (jax.nn.sigmoid(x.astype(jnp.float32)) for x in (g, beta))
    return Inputs(q / 8, k / 8, v, -g / 16, beta)


def token_by_token(*inputs):
    """Go on from the state of each token's predecessor: its neighbour, or a prompt's last token."""
    *tokens, before, is_prompt = inputs

    def step(states, token):
        place, (q, k, v, g, beta) = token
        state = jnp.where(before[place] == place - 1, *states) * (before[place] >= 0)
        state *= jnp.exp(g)[:, None, None]
        news = beta[:, None] * (v - jnp.einsum("ne,nef->nf", k, state))
        state += jnp.einsum("ne,nf->nef", k, news)
        of_prompt = jnp.where(is_prompt[place], state, states[1])
        return (state, of_prompt), jnp.einsum("ne,nef->nf", q, state)

    empty = jnp.zeros((*tokens[0].shape[1:], tokens[2].shape[-1]))
    return jax.lax.scan(step, (empty, empty), (jnp.arange(ROW), as_inputs(*tokens)))[1]


@cache
def in_chunks(by_kernel):
    return lambda *inputs: packed_delta_rule(as_inputs(*inputs[:-1]), inputs[-1], by_kernel)


def check_delta_rule(groups, dtype="bfloat16", by_kernel=False):
    heads = ROW, 2
    *inputs, d_y = noise(*[(*heads, 64)] * 2, (*heads, 128), heads, heads, (*heads, 128))
    for who, is_token, before in rows_of(groups):
        given = inputs, d_y * is_token[:, None, None]
        found = both_ways(in_chunks(by_kernel), dtype)(*given, who)
        wanted = both_ways(token_by_token)(*given, before, is_token & (who.prompt_end == 0))
        found[0], wanted[0] = found[0][is_token], wanted[0][is_token]
        assert_near(found, wanted, 2e-5 if dtype == "float32" else 0.03)
