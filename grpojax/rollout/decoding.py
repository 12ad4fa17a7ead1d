"""The JAX engine's jitted programs: one prefill for each group, then decoding with a KV cache.

Axes: W groups of a wave, G completions of a group, C new tokens, N key-value heads, B tokens of a
cache block, E a head's features. A prompt's keys and values are stored once for its group. Both
caches are made of blocks, and attention reads only the blocks that are filled.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from grpojax.models.attention import Softmax
from grpojax.models.decoder import IN_ORDER, Decoder, linear
from grpojax.models.sharding import constrain
from grpojax.models.tensors import Architecture, Params
from grpojax.rollout.engine import Sampling
from grpojax.rollout.sampler import draw

BLOCK = 64
Cache = tuple[jax.Array, jax.Array]
"""Keys and values: [slot, block, W, N, B, E] of prompts, else [slot, block, W, N, G, B, E].

Keys have their last two axes swapped, as their product wants them.
"""


class Own(NamedTuple):
    """The completions' keys and values. The `latest` token's join the cache with the next token.

    XLA writes in place only if it can see that the write comes before every read.
    """

    cache: Cache
    latest: list[jax.Array]


class Wave(NamedTuple):
    """Decoding in progress. Each completion that is not done has `drawn` tokens."""

    drawn: jax.Array
    tokens_WGC: jax.Array
    logprobs_WGC: jax.Array
    length_WG: jax.Array
    done_WG: jax.Array


@dataclass(frozen=True)
class Decoding:
    """All that is static in the programs."""

    architecture: Architecture
    mesh: Mesh
    stop_ids: tuple[int, ...]
    sampling: Sampling

    @partial(jax.jit, static_argnums=0, compiler_options=IN_ORDER)
    def prefill(
        self, params: Params, prompts_WP: jax.Array, length_W: jax.Array, seeds_WG: jax.Array
    ) -> tuple[Cache, Own, Wave]:
        """Read the prompts block by block, and draw each first token. Length 0 marks padding."""
        decoder, (groups, size) = Decoder(self.architecture, params, self.mesh), seeds_WG.shape
        spec, limit = self.architecture.spec, self.sampling.max_new_tokens

        def read_block(n: jax.Array, carry: tuple[Cache, jax.Array]) -> tuple[Cache, jax.Array]:
            positions_WB = jnp.broadcast_to(n * BLOCK + jnp.arange(BLOCK), (groups, BLOCK))

            def attend(slot: Any, window: Any, q: Any, k: Any, v: Any) -> jax.Array:
                q = _by_head(q, spec.kv_heads)
                flat, visible = _asking(q, positions_WB, length_W, window)
                seen = _see(Softmax.empty(flat), flat, carry[0], slot, n, visible)
                return _by_token(seen.add(flat, k.swapaxes(1, 2), v.swapaxes(1, 2), visible(n)), q)

            tokens_WB = jax.lax.dynamic_slice_in_dim(prompts_WP, n * BLOCK, BLOCK, axis=1)
            hidden, new = decoder(tokens_WB, positions_WB, attend)
            cache = _written(carry[0], [x.swapaxes(2, 3)[:, None] for x in new], n, 0)
            last_WD = hidden[-1, jnp.arange(groups), (length_W - 1) % BLOCK]
            return cache, jnp.where(((length_W - 1) // BLOCK == n)[:, None], last_WD, carry[1])

        empty = self._empty(prompts_WP.shape[1] // BLOCK, groups, BLOCK)
        nothing_WD = jnp.zeros((groups, spec.hidden), self.architecture.dtype)
        prompts, last_WD = jax.lax.fori_loop(
            0, _blocks(length_W.max()), read_block, (empty, nothing_WD)
        )
        wave = Wave(
            drawn=jnp.int32(0),
            tokens_WGC=jnp.zeros((groups, size, limit), jnp.int32),
            logprobs_WGC=jnp.zeros((groups, size, limit)),
            length_WG=jnp.zeros((groups, size), jnp.int32),
            done_WG=jnp.broadcast_to(length_W[:, None] == 0, (groups, size)),
        )
        logits_W1V = linear(last_WD[:, None], decoder.head_weight(), jnp.float32)
        wave = self._drawn(wave, logits_W1V.repeat(size, axis=1), seeds_WG)
        cache = self._empty(_blocks(limit), groups, size, min(BLOCK, limit))
        return prompts, self._placed(Own(cache, [cache[1][:, :1, ..., :1, :]] * 2)), wave

    @partial(jax.jit, static_argnums=0, donate_argnames=("own", "wave"), compiler_options=IN_ORDER)
    def decode(
        self,
        params: Params,
        layers: list[Params],
        prompts: Cache,
        own: Own,
        wave: Wave,
        length_W: jax.Array,
        seeds_WG: jax.Array,
        until: int,
    ) -> tuple[Own, Wave]:
        """Draw tokens until there are `until`, or every completion is done."""
        decoder = Decoder(self.architecture, params, self.mesh, layers)
        head, kv_heads = decoder.head_weight(), self.architecture.spec.kv_heads

        def one_token(carry: tuple[Own, Wave]) -> tuple[Own, Wave]:
            own, wave = carry
            at = wave.drawn - 1
            cache = _written(own.cache, own.latest, *divmod(jnp.maximum(at - 1, 0), BLOCK))
            positions_WG = jnp.broadcast_to(length_W[:, None] + at, seeds_WG.shape)

            def attend(slot: Any, window: Any, q: Any, k: Any, v: Any) -> jax.Array:
                q = _by_head(q, kv_heads)
                flat, visible = _asking(q, positions_WG, length_W, window)
                seen = _see(
                    Softmax.empty(flat), flat, prompts, slot, _blocks(length_W.max()), visible
                )
                seen = Softmax(*(part.reshape(*q.shape[:-1], -1) for part in seen))

                def is_earlier(n: jax.Array) -> jax.Array:
                    age = at - n * BLOCK - jnp.arange(cache[1].shape[-2])
                    return (age > 0) & (age < window)

                seen = _see(seen, q, cache, slot, _blocks(at), is_earlier)
                k, v = (x.swapaxes(1, 2)[..., None, :] for x in (k, v))
                return _by_token(seen.add(q, k, v, jnp.array(True)), q)

            hidden, new = decoder(wave.tokens_WGC[..., at], positions_WG, attend)
            latest = [x.swapaxes(2, 3)[:, None, ..., None, :] for x in new]
            logits_WGV = linear(hidden[-1], head, jnp.float32)
            return Own(cache, latest), self._drawn(wave, logits_WGV, seeds_WG)

        def goes_on(carry: tuple[Own, Wave]) -> jax.Array:
            return (carry[1].drawn < until) & ~carry[1].done_WG.all()

        own, wave = jax.lax.while_loop(goes_on, one_token, (own, wave))
        return self._placed(own), self._shared(wave)

    def _drawn(self, wave: Wave, logits_WGV: jax.Array, seeds_WG: jax.Array) -> Wave:
        def one(seed: jax.Array, logits_V: jax.Array) -> tuple[jax.Array, jax.Array]:
            return draw(
                jax.random.fold_in(jax.random.key(seed), wave.drawn), logits_V, self.sampling
            )

        tokens_WG, logprobs_WG = jax.vmap(jax.vmap(one))(seeds_WG, logits_WGV)
        return self._shared(
            Wave(
                wave.drawn + 1,
                wave.tokens_WGC.at[..., wave.drawn].set(tokens_WG),
                wave.logprobs_WGC.at[..., wave.drawn].set(logprobs_WG),
                wave.length_WG + ~wave.done_WG,
                wave.done_WG | jnp.isin(tokens_WG, jnp.array(self.stop_ids, jnp.int32)),
            )
        )

    def _empty(self, blocks: int, groups: int, *tokens: int) -> Cache:
        spec = self.architecture.spec
        shape = spec.loops * spec.layers, blocks, groups, spec.kv_heads, *tokens, spec.head_size
        zeros = jnp.zeros(shape, self.architecture.dtype)
        return self._placed((zeros.mT, zeros))

    def _placed(self, cache: Any) -> Any:
        return jax.tree.map(lambda x: constrain(x, self.mesh, "", "", "rows", "kv_heads"), cache)

    def _shared(self, wave: Wave) -> Any:
        return jax.tree.map(lambda x: constrain(x, self.mesh), wave)


def _blocks(tokens: Any) -> Any:
    return -(-tokens // BLOCK)


def _written(cache: Cache, new: list[jax.Array], block: Any, offset: Any) -> Any:
    start, (k, v) = (0, block, *[0] * (cache[0].ndim - 4)), new
    return (
        jax.lax.dynamic_update_slice(cache[0], k.mT, (*start, 0, offset)),
        jax.lax.dynamic_update_slice(cache[1], v, (*start, offset, 0)),
    )


def _by_head(q: jax.Array, kv_heads: int) -> jax.Array:
    """Turn [W, tokens, heads, E] into [W, N, tokens, heads / N, E]."""
    return q.reshape(*q.shape[:2], kv_heads, -1, q.shape[-1]).swapaxes(1, 2)


def _by_token(seen: Softmax, q: jax.Array) -> jax.Array:
    return (seen.mixed / seen.mass).astype(q.dtype).reshape(q.shape).swapaxes(1, 2)


def _see(
    seen: Softmax, q: jax.Array, cache: Cache, slot: Any, blocks: Any, visible: Callable[..., Any]
) -> Softmax:
    def add(n: jax.Array, seen: Softmax) -> Softmax:
        return seen.add(q, cache[0][slot, n].mT, cache[1][slot, n], visible(n))

    return jax.lax.fori_loop(0, blocks, add, seen)


def _asking(
    q: jax.Array, positions: Any, length_W: Any, window: Any
) -> tuple[jax.Array, Callable[..., Any]]:
    """Put all of a group's queries in one product, and say what they see of each prompt block."""
    asking_W1Q1 = positions.repeat(q.shape[3], axis=1)[:, None, :, None]

    def visible(n: jax.Array) -> jax.Array:
        key_B = n * BLOCK + jnp.arange(BLOCK)
        age = asking_W1Q1 - key_B
        return (age >= 0) & (age < window) & (key_B < length_W[:, None, None, None])

    return q.reshape(*q.shape[:2], -1, q.shape[-1]), visible
