"""The JAX engine's jitted programs: one prefill for each group, then decoding with a KV cache.

Axes: W groups of a wave, G completions of a group, C new tokens, N key-value heads, B tokens of a
cache block, E a head's features. A prompt's keys and values are stored once for its group.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from grpojax.engines.cache import BLOCK, SHORT, Blocks, Cache, Visible, blocks_for
from grpojax.engines.engine import SamplingSettings
from grpojax.engines.token_choice import draw
from grpojax.models.decoder import Decoder
from grpojax.models.ops.attention import Softmax
from grpojax.models.ops.products import linear
from grpojax.models.sharding import constrain
from grpojax.models.tensors import Architecture, Params


class Wave(NamedTuple):
    """Decoding in progress. Each completion that is not done has `drawn` tokens."""

    drawn: jax.Array
    tokens_WGC: jax.Array
    logprobs_WGC: jax.Array
    length_WG: jax.Array
    done_WG: jax.Array


class Decoding:
    """The programs `prefill` and `decode`. Prompts come in `blocks` of `block` tokens."""

    def __init__(
        self,
        architecture: Architecture,
        mesh: Mesh,
        stop_ids: tuple[int, ...],
        sampling: SamplingSettings,
    ) -> None:
        self.architecture, self.mesh = architecture, mesh
        self.stop_ids, self.sampling = stop_ids, sampling
        self.blocks = blocks_for(sampling.prompt_tokens)
        self.block = min(BLOCK, sampling.prompt_tokens)
        options = architecture.backend.compiler_options
        self.prefill = jax.jit(self._prefill, compiler_options=options)
        self.decode = jax.jit(
            self._decode, donate_argnames=("own", "wave"), compiler_options=options
        )

    def _prefill(
        self,
        params: Params,
        prompts_WP: jax.Array,
        length_W: jax.Array,
        seeds_WG: jax.Array,
    ) -> tuple[Cache, Cache, Wave]:
        """Read the prompts block by block, and draw each first token. Length 0 marks padding."""
        decoder = Decoder(self.architecture, params, self.mesh)
        spec, limit = self.architecture.spec, self.sampling.max_new_tokens
        (groups, size), block = seeds_WG.shape, self.block
        cache = jax.tree.map(jax.new_ref, self._empty(self.blocks, groups, block))
        cos, sin = spec.rope.rotation(jnp.arange(self.blocks * block).reshape(-1, 1, block))

        def read_block(n: jax.Array, last_WD: jax.Array) -> jax.Array:
            positions_WB = jnp.broadcast_to(n * block + jnp.arange(block), (groups, block))

            def attend(depth: Any, window: Any, q: Any, k: Any, v: Any) -> jax.Array:
                cache.write(depth, n * block, k.swapaxes(1, 2), v.swapaxes(1, 2))
                q = _by_head(q, spec.kv_heads)
                flat, visible = _asking(q, positions_WB, length_W, window)
                seen = cache.see(depth, Softmax.empty(flat), flat, (n + 1) * block, visible)
                return _by_token(seen, q)

            tokens_WB = jax.lax.dynamic_slice_in_dim(prompts_WP, n * block, block, axis=1)
            hidden = decoder(tokens_WB, (cos[n], sin[n]), attend)
            found_WD = hidden[-1, jnp.arange(groups), (length_W - 1) % block]
            return jnp.where(((length_W - 1) // block == n)[:, None], found_WD, last_WD)

        nothing_WD = jnp.zeros((groups, spec.hidden), self.architecture.backend.carried)
        last_WD = jax.lax.fori_loop(0, blocks_for(length_W.max()), read_block, nothing_WD)
        wave = Wave(
            drawn=jnp.int32(0),
            tokens_WGC=jnp.zeros((groups, size, limit), jnp.int32),
            logprobs_WGC=jnp.zeros((groups, size, limit)),
            length_WG=jnp.zeros((groups, size), jnp.int32),
            done_WG=jnp.broadcast_to(length_W[:, None] == 0, (groups, size)),
        )
        logits_W1V = linear(last_WD[:, None], decoder.head_weight(), jnp.float32)
        wave = self._drawn(wave, logits_W1V.repeat(size, axis=1), seeds_WG)

        prompts = self._settled(jax.tree.map(jax.freeze, cache), self.sampling.prompt_tokens)
        own = self._empty(blocks_for(limit), groups, size, min(BLOCK, limit))
        return prompts, self._settled(own, limit), wave

    def _decode(
        self,
        params: Params,
        layers: list[Params],
        prompts: Cache,
        own: Cache,
        wave: Wave,
        length_W: jax.Array,
        seeds_WG: jax.Array,
        until: int,
    ) -> tuple[Cache, Wave]:
        """Draw tokens until there are `until`, or every completion is done."""
        decoder = Decoder(self.architecture, params, self.mesh, layers)
        head, kv_heads = decoder.head_weight(), self.architecture.spec.kv_heads
        cache = jax.tree.map(jax.new_ref, own)
        # Inside the loop, XLA would take the sines anew for every head of every unstacked layer.
        positions_CW1 = jnp.arange(self.sampling.max_new_tokens)[:, None, None] + length_W[:, None]
        cos, sin = self.architecture.spec.rope.rotation(positions_CW1)

        def one_token(wave: Wave) -> Wave:
            at = wave.drawn - 1
            positions_WG = jnp.broadcast_to(length_W[:, None] + at, seeds_WG.shape)

            def attend(depth: Any, window: Any, q: Any, k: Any, v: Any) -> jax.Array:
                cache.write(depth, at, *(x.swapaxes(1, 2)[..., None, :] for x in (k, v)))
                q = _by_head(q, kv_heads)
                flat, visible = _asking(q, positions_WG, length_W, window)
                seen = prompts.see(depth, Softmax.empty(flat), flat, length_W.max(), visible)
                seen = Softmax(*(part.reshape(*q.shape[:-1], -1) for part in seen))
                seen = cache.see(depth, seen, q, at + 1, lambda key: _is_near(at - key, window))
                return _by_token(seen, q)

            hidden = decoder(wave.tokens_WGC[..., at], (cos[at], sin[at]), attend)
            return self._drawn(wave, linear(hidden[-1], head, jnp.float32), seeds_WG)

        def goes_on(wave: Wave) -> jax.Array:
            return (wave.drawn < until) & ~wave.done_WG.all()

        wave = jax.lax.while_loop(goes_on, one_token, wave)
        return self._placed(jax.tree.map(jax.freeze, cache)), self._shared(wave)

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

    def _empty(self, blocks: int, groups: int, *tokens: int) -> Blocks:
        spec = self.architecture.spec
        shape = spec.loops * spec.layers, blocks, groups, spec.kv_heads, *tokens, spec.head_size
        zeros = jnp.zeros(shape, self.architecture.backend.carried)
        return self._placed(Blocks(zeros.mT, zeros))

    def _settled(self, cache: Blocks, tokens: int) -> Cache:
        """Give the form in which decoding reads a cache of up to `tokens` fastest."""
        is_whole = self.sampling.unstacked and tokens <= SHORT
        return self._placed(cache.whole(tokens) if is_whole else cache)

    def _placed(self, cache: Any) -> Any:
        axes = ("", "") * isinstance(cache, Blocks) + ("rows", "kv_heads")
        return jax.tree.map(lambda x: constrain(x, self.mesh, *axes), cache)

    def _shared(self, wave: Wave) -> Any:
        return jax.tree.map(lambda x: constrain(x, self.mesh), wave)


decoding_for = lru_cache(maxsize=16)(Decoding)
"""Equal settings share their compiled programs."""


def _by_head(q: jax.Array, kv_heads: int) -> jax.Array:
    """Turn [W, tokens, heads, E] into [W, N, tokens, heads / N, E]."""
    return q.reshape(*q.shape[:2], kv_heads, -1, q.shape[-1]).swapaxes(1, 2)


def _by_token(seen: Softmax, q: jax.Array) -> jax.Array:
    return (seen.mixed / seen.mass).astype(q.dtype).reshape(q.shape).swapaxes(1, 2)


def _is_near(age: jax.Array, window: Any) -> jax.Array:
    return (age >= 0) & (age < window)


def _asking(q: jax.Array, positions: Any, length_W: Any, window: Any) -> tuple[jax.Array, Visible]:
    """Put all of a group's queries in one product, and say what they see of each prompt block."""
    asking_W1Q1 = positions.repeat(q.shape[3], axis=1)[:, None, :, None]

    def visible(key_B: jax.Array) -> jax.Array:
        return _is_near(asking_W1Q1 - key_B, window) & (key_B < length_W[:, None, None, None])

    return q.reshape(*q.shape[:2], -1, q.shape[-1]), visible
