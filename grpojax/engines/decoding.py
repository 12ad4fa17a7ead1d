"""The JAX engine's two jitted programs: `prefill` stores tokens, and `decode` draws new ones.

Between calls only the cache stays on the devices. The host may therefore seat any completion in
any slot, and choose any of the compiled widths. Axes: L lanes, T tokens or slots of a lane, C the
tokens that a call may draw for each slot, V the vocabulary.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from grpojax.engines.cache import Cache, Reads
from grpojax.engines.engine import SamplingSettings
from grpojax.engines.sizes import TOKENS_A_CALL, ReadShape, Sizes
from grpojax.engines.token_choice import draw
from grpojax.models.decoder import Attend, Decoder
from grpojax.models.ops.attention import Softmax
from grpojax.models.sharding import constrain
from grpojax.models.tensors import Architecture, Params


class Tokens(NamedTuple):
    """Tokens to compute, their places in the cache, and what they read, in so many passes."""

    ids: Any
    positions: Any
    places: Any
    reads: Sequence[tuple[Reads, Any]]


class Slots(NamedTuple):
    """Each slot's last token, with the places of C tokens. An empty slot has none `left`."""

    tokens: Tokens
    seeds: Any
    drawn: Any
    left: Any


class Drawn(NamedTuple):
    """What `steps` steps drew. A slot's first `counts` tokens are its completion's."""

    steps: Any
    ids_LTC: Any
    logprobs_LTC: Any
    counts_LT: Any
    has_stopped_LT: Any


class Decoding:
    """The programs for one set of settings. Both take the cache, and give it back."""

    def __init__(
        self,
        architecture: Architecture,
        mesh: Mesh,
        stop_ids: tuple[int, ...],
        sampling: SamplingSettings,
    ) -> None:
        self._architecture, self._mesh, self._stop_ids = architecture, mesh, stop_ids
        lanes = mesh.shape["replica"] * mesh.shape["fsdp"]
        self.sizes = Sizes(sampling, lanes, architecture.backend.on_cpus)
        self.is_compiled = False
        jit = partial(jax.jit, compiler_options=architecture.backend.compiler_options)
        self.empty_cache = jit(self._empty_cache)
        self.prefill = jit(self._prefill, donate_argnames="cache")
        self.decode = jit(self._decode, donate_argnames="cache")

    def _empty_cache(self) -> Cache:
        spec, sizes = self._architecture.spec, self.sizes
        pages = sizes.lanes, spec.loops * spec.layers, sizes.pages, spec.kv_heads
        zeros = jnp.zeros((*pages, sizes.page, spec.head_size), self._architecture.backend.carried)
        return self._placed(Cache(zeros.mT, zeros))

    def _prefill(self, params: Params, layers: list[Params], cache: Cache, tokens: Tokens) -> Cache:
        held = jax.tree.map(jax.new_ref, cache)
        Decoder(self._architecture, params, self._mesh, layers)(
            tokens.ids,
            self._architecture.spec.rope.rotation(tokens.positions),
            self._attention(held, tokens, [self.sizes.prefill_reads()]),
        )
        return self._placed(jax.tree.map(jax.freeze, held))

    def _decode(
        self, params: Params, layers: list[Params], cache: Cache, slots: Slots, floor: jax.Array
    ) -> tuple[Cache, Drawn]:
        """Draw until at most `floor` slots go on."""
        decoder = Decoder(self._architecture, params, self._mesh, layers)
        head, first = decoder.head_weight(), slots.tokens
        product = self._architecture.backend.product
        held, shapes = jax.tree.map(jax.new_ref, cache), self.sizes.decode_reads(first.ids.shape[1])
        # Inside the loop, XLA would take the sines anew for every layer.
        positions_CLT = jnp.arange(TOKENS_A_CALL)[:, None, None] + first.positions
        cos, sin = self._architecture.spec.rope.rotation(positions_CLT)

        def goes_on(drawn: Drawn) -> jax.Array:
            return (drawn.counts_LT < slots.left) & ~drawn.has_stopped_LT

        def choose(seed: Any, number: Any, logits_V: jax.Array) -> tuple[jax.Array, jax.Array]:
            key = jax.random.fold_in(jax.random.key(seed), number)
            return draw(key, logits_V, self.sizes.sampling)

        def one_step(drawn: Drawn) -> Drawn:
            at = drawn.steps
            last_LT = jnp.where(at == 0, first.ids, drawn.ids_LTC[..., at - 1])
            tokens = Tokens(last_LT, positions_CLT[at], first.places[..., at], first.reads)
            hidden = decoder(last_LT, (cos[at], sin[at]), self._attention(held, tokens, shapes))
            logits = product(hidden[-1].reshape(last_LT.size, -1), head, jnp.float32)
            logits_LTV = logits.reshape(*last_LT.shape, -1)
            ids, logprobs = jax.vmap(jax.vmap(choose))(slots.seeds, slots.drawn + at, logits_LTV)
            stops = goes_on(drawn) & jnp.isin(ids, jnp.array(self._stop_ids, jnp.int32))
            return Drawn(
                at + 1,
                drawn.ids_LTC.at[..., at].set(ids),
                drawn.logprobs_LTC.at[..., at].set(logprobs),
                drawn.counts_LT + goes_on(drawn),
                drawn.has_stopped_LT | stops,
            )

        zeros = jnp.zeros_like(first.places)
        drawn = jax.lax.while_loop(
            lambda drawn: (drawn.steps < TOKENS_A_CALL) & (goes_on(drawn).sum() > floor),
            one_step,
            Drawn(jnp.int32(0), zeros, zeros.astype(jnp.float32), zeros[..., 0], zeros[..., 0] > 0),
        )
        everywhere = jax.tree.map(lambda x: constrain(x, self._mesh), drawn)
        return self._placed(jax.tree.map(jax.freeze, held)), everywhere

    def _attention(self, held: Cache, tokens: Tokens, shapes: Sequence[ReadShape]) -> Attend:
        """XLA keeps the cache in place only if each layer writes to it before it reads it."""

        def attend(depth: Any, window: Any, q: Any, k: Any, v: Any) -> jax.Array:
            before = Cache(held.keys[...], held.values[...])
            cache = jax.vmap(Cache.written, (0, None, 0, 0, 0))(before, depth, tokens.places, k, v)
            held.keys[...], held.values[...] = cache = self._placed(cache)
            q = q.reshape(*k.shape[:3], -1, q.shape[-1])
            seen = Softmax.empty(q)
            for (reads, passes_L), shape in zip(tokens.reads, shapes, strict=True):
                see = partial(Cache.seen, passes=passes_L.max(), askers=shape.askers)
                each_lane = jax.vmap(see, (0, None, None, 0, 0, 0, 0))
                seen = each_lane(cache, depth, window, q, tokens.positions, seen, reads)
            # An empty slot has seen nothing. Any other's mass is at least 1.
            return (seen.mixed / jnp.maximum(seen.mass, 1)).astype(q.dtype)

        return attend

    def _placed(self, cache: Cache) -> Cache:
        return Cache(*(constrain(x, self._mesh, "rows", "", "", "kv_heads") for x in cache))


decoding_for = lru_cache(maxsize=16)(Decoding)
"""Equal settings share their compiled programs."""
