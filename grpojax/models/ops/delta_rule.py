"""The gated delta rule, token by token and in chunks (arXiv 2412.06464, section 3).

Each token does S ← eᵍ S; S ← S + β k (v − Sᵀk)ᵀ, and gives Sᵀq. Axes: T tokens, C tokens of a
chunk, N heads, E a key's features, F a value's.

A packed row is a forest: each completion hangs on its prompt's last token. Within a chunk a token's
ancestors are what attention would let it see, so the usual chunked form holds with that mask. Two
states pass between chunks: the running one, and that at the end of the latest prompt.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from grpojax.models.ops.attention import Visibility
from grpojax.models.ops.lookup import look_up

CHUNK = 64


class Inputs(NamedTuple):
    """q and k are [..., N, E], v is [..., N, F]. The log-decay g and the rate β are [..., N]."""

    q: Any
    k: Any
    v: Any
    g: Any
    beta: Any


def one_step(state_NEF: jax.Array, token: Inputs) -> tuple[jax.Array, jax.Array]:
    """Give the state after one token, and the token's result. Leading axes are batched."""
    state = state_NEF * jnp.exp(token.g)[..., None, None]
    news = token.beta[..., None] * (token.v - (state * token.k[..., None]).sum(-2))
    state += token.k[..., None] * news[..., None, :]
    return state, (state * token.q[..., None]).sum(-2)


class Chunk(NamedTuple):
    """All of a chunk that does not depend on the states before it."""

    tokens: Inputs
    fade_CN: jax.Array
    between_NCC: jax.Array
    solved_NCC: jax.Array

    @staticmethod
    def of(tokens: Inputs, sees_CC: jax.Array) -> "Chunk":
        """`sees_CC` marks each token's ancestors in the chunk, and the token itself."""
        total_NC = jnp.einsum(
            "ij,jn->ni", sees_CC.astype(jnp.float32), tokens.g, precision="highest"
        )
        gaps = jnp.where(sees_CC, total_NC[:, :, None] - total_NC[:, None], 0)
        between = jnp.where(sees_CC, jnp.exp(gaps), 0)
        lower = (
            _product(tokens)("ine,jne->nij", tokens.k, tokens.k)
            * between
            * tokens.beta.T[..., None]
        )
        rates = jnp.eye(len(sees_CC)) * tokens.beta.T[..., None]
        solved = jax.scipy.linalg.solve_triangular(lower, rates, lower=True, unit_diagonal=True)
        return Chunk(tokens, jnp.exp(total_NC).T, between, solved)

    def run(
        self, states_SNEF: jax.Array, uses_CS: jax.Array, ends: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Give the state after each token in `ends`, and every token's result.

        `uses_CS` marks the state that a token's first ancestor in the chunk goes on from, if any.
        """
        (q, k, v, *_), product = self.tokens, _product(self.tokens)
        carried_SCN = uses_CS.T[..., None] * self.fade_CN

        def recalled(x: jax.Array) -> jax.Array:
            return product("scne,snef->cnf", carried_SCN[..., None] * x, states_SNEF)

        news = product("nij,jnf->inf", self.solved_NCC, v - recalled(k))
        scores = product("ine,jne->nij", q, k) * self.between_NCC
        results = recalled(q) + product("nij,jnf->inf", scores, news)
        is_end = ends[:, None] == jnp.arange(len(q))
        kept_MSN = jnp.where(is_end[:, None, :, None], carried_SCN, 0).sum(2)
        left_MNC = jnp.where(is_end[:, None, :, None], self.between_NCC, 0).sum(2)
        after = product("mnce,cnf->mnef", left_MNC[..., None] * k.swapaxes(0, 1), news)
        return after + (kept_MSN[..., None, None] * states_SNEF).sum(1), results


def packed_delta_rule(tokens: Inputs, who: Visibility) -> jax.Array:
    """Give the results for one packed row."""
    length, heads, key_size = tokens.k.shape
    size = math.gcd(length, CHUNK)
    tokens, who, place = jax.tree.map(
        lambda x: x.reshape(-1, size, *x.shape[1:]), (tokens, who, jnp.arange(length))
    )
    first, i, j = place[:, :1], place[..., None], place[:, None]
    in_prompt = (who.prompt_start[..., None] <= j) & (j < who.prompt_end[..., None])
    sees = in_prompt | ((who.own_start[..., None] <= j) & (j <= i))
    has_earlier_prompt = (who.prompt_end > 0) & (who.prompt_start < first)
    goes_on = (who.own_start < first) | (has_earlier_prompt & (who.prompt_end > first))
    uses = jnp.stack([goes_on, has_earlier_prompt & ~goes_on], axis=-1)
    last_of_prompt = jnp.where(who.prompt_end == 0, jnp.arange(size), -1).max(axis=1)

    @partial(jax.checkpoint, prevent_cse=False)
    def one_chunk(states: jax.Array, inputs: tuple[Chunk, jax.Array, jax.Array]) -> Any:
        chunk, uses_CS, last = inputs
        after, results = chunk.run(states, uses_CS, jnp.stack([size - 1, last]))
        return jnp.stack([after[0], jnp.where(last < 0, states[1], after[1])]), results

    empty = jnp.zeros((2, heads, key_size, tokens.v.shape[-1]))
    chunks = jax.vmap(Chunk.of)(tokens, sees)
    return jax.lax.scan(one_chunk, empty, (chunks, uses, last_of_prompt))[1].reshape(
        length, heads, -1
    )


def packed_convolution(x_TD: jax.Array, taps_DW: jax.Array, who: Visibility) -> jax.Array:
    """Convolve each token with its nearest ancestors. The last tap is the token's own."""
    place = jnp.arange(len(x_TD))
    parent = jnp.where(place > who.own_start, place, who.prompt_end) - 1
    y = x_TD * taps_DW[:, -1]
    for tap in reversed(range(taps_DW.shape[1] - 1)):
        x_TD = jnp.where(parent[:, None] >= 0, look_up(x_TD, jnp.maximum(parent, 0)), 0)
        y += x_TD * taps_DW[:, tap]
    return y.astype(x_TD.dtype)


def _product(tokens: Inputs) -> Any:
    """States are float32. Beside bfloat16 values, a GPU may round the products' inputs."""
    return partial(jnp.einsum, precision="highest" if tokens.v.dtype == jnp.float32 else None)
