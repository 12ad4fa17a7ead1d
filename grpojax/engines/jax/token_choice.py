"""Drawing a token from logits."""

import jax
import jax.numpy as jnp

from grpojax.engines.engine import SamplingSettings

_BLOCK = 256


def draw(
    key: jax.Array, logits_V: jax.Array, sampling: SamplingSettings
) -> tuple[jax.Array, jax.Array]:
    """Give a token, and its log-probability under the distribution that it was drawn from."""
    if sampling.temperature == 0:
        token = logits_V.argmax()
        return token, logits_V[token] - jax.nn.logsumexp(logits_V)
    logits_V = _truncated(logits_V / sampling.temperature, sampling)
    # A block first, then a token in it: the same distribution from far fewer random numbers.
    padded = jnp.pad(logits_V, (0, -len(logits_V) % _BLOCK), constant_values=-jnp.inf)
    blocks = padded.reshape(-1, _BLOCK)
    log_masses = jax.nn.logsumexp(blocks, axis=1)
    block_key, token_key = jax.random.split(key)
    block = jax.random.categorical(block_key, log_masses, mode="high")
    token = block * _BLOCK + jax.random.categorical(token_key, blocks[block], mode="high")
    return token, logits_V[token] - jax.nn.logsumexp(log_masses)


def draw_from_set(
    key: jax.Array, logits_V: jax.Array, sampling: SamplingSettings
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Also give the set, padded with −1. Ties add nothing to it, so it has `top_k` at most."""
    best_K, ids_K = _likeliest(logits_V / sampling.temperature, sampling)
    is_kept_K = _in_nucleus(best_K, sampling) | (sampling.top_p == 1)
    logprobs_K = jax.nn.log_softmax(jnp.where(is_kept_K, best_K, -jnp.inf))
    place = jax.random.categorical(key, logprobs_K, mode="high")
    return ids_K[place], logprobs_K[place], jnp.where(is_kept_K, ids_K, -1)


def _truncated(logits_V: jax.Array, sampling: SamplingSettings) -> jax.Array:
    if sampling.top_k is None and sampling.top_p == 1:
        return logits_V
    best_K, _ = _likeliest(logits_V, sampling)
    least = jnp.where(_in_nucleus(best_K, sampling), best_K, jnp.inf).min()
    return jnp.where(logits_V >= least, logits_V, -jnp.inf)


def _likeliest(logits_V: jax.Array, sampling: SamplingSettings) -> tuple[jax.Array, jax.Array]:
    return jax.lax.top_k(logits_V, min(sampling.top_k or len(logits_V), len(logits_V)))


def _in_nucleus(best_K: jax.Array, sampling: SamplingSettings) -> jax.Array:
    chances_K = jax.nn.softmax(best_K)
    return chances_K.cumsum() - chances_K < sampling.top_p
