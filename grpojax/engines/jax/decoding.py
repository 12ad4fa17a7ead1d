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
from jax.sharding import Mesh, PartitionSpec

from grpojax.engines.engine import SamplingSettings
from grpojax.engines.jax.cache import Cache, Reads
from grpojax.engines.jax.sizes import TOKENS_A_CALL, ReadShape, Sizes
from grpojax.engines.jax.states import Prefilling, Runs, States, Stepping
from grpojax.engines.jax.token_choice import draw, draw_from_set
from grpojax.models.decoder import Attend, Decoder, capped
from grpojax.models.images import Images
from grpojax.models.ops.attention import PageLists, Softmax
from grpojax.models.ops.kernels import PLAIN, Kernels
from grpojax.models.routing import Routing
from grpojax.models.sharding import constrain, partition, rows_of
from grpojax.models.tensors import Architecture, Params


class Tokens(NamedTuple):
    """Tokens to compute, their places in the cache, and what they read.

    The plain form reads in so many passes, and the kernel by lists. Recurrent layers see
    them as `runs`.
    """

    ids: Any
    positions: Any
    places: Any
    reads: Sequence[tuple[Reads, Any]] | PageLists
    runs: Runs | None = None


Layers = list[Params] | None
"""What `unstack` gave beside the parameters, if there was room for it."""
Caches = dict[tuple[int, int], Cache]
"""One for each shape of keys: their heads and features. All have the same pages."""
Memory = tuple[Caches, States | None]
"""All that stays on the devices between calls."""


class Slots(NamedTuple):
    """Each slot's last token, with the places of C tokens. An empty slot has none `left`."""

    tokens: Tokens
    seeds: Any
    drawn: Any
    left: Any


class Drawn(NamedTuple):
    """What `steps` steps drew. A slot's first `counts` tokens are its completion's.

    `routes` has the experts [L, T, C, layers, choices] of the token that each step read, and `sets`
    the candidates [L, T, C, top_k] that it drew from.
    """

    steps: Any
    ids_LTC: Any
    logprobs_LTC: Any
    counts_LT: Any
    has_stopped_LT: Any
    routes: Any
    sets: Any


class Decoding:
    """The programs for one set of settings. Both take the cache, and give it back."""

    def __init__(
        self,
        architecture: Architecture,
        mesh: Mesh,
        stop_ids: tuple[int, ...],
        sampling: SamplingSettings,
        kernels: Kernels = PLAIN,
    ) -> None:
        self._architecture, self._mesh, self._stop_ids = architecture, mesh, stop_ids
        lanes = rows_of(mesh)
        on_cpus, recurs = architecture.numerics.on_cpus, bool(architecture.spec.delta_net)
        self.sizes = Sizes(sampling, lanes, on_cpus, recurs, bool(kernels.paged_attention))
        self._decoder = partial(Decoder, architecture, mesh=mesh, samples=True)
        self._experts_by_kernel = bool(kernels.experts)
        self.is_compiled, self.experts = False, architecture.spec.sizes()["experts"]
        jit = partial(jax.jit, compiler_options=architecture.numerics.sampling_options)
        self.empty_cache = jit(self._empty_cache)
        self.prefill = jit(self._prefill, donate_argnames="cache")
        self.decode = jit(self._decode, donate_argnames="cache")

    def _empty_cache(self) -> Memory:
        spec, sizes = self._architecture.spec, self.sizes
        dtype, caches = self._architecture.numerics.carried, {}
        for (heads, size), layers in spec.cached_layers().items():
            zeros = jnp.zeros((sizes.lanes, layers, sizes.pages, heads, sizes.page, size), dtype)
            caches[heads, size] = Cache(zeros.mT, zeros)
        return self._settled((caches, States.empty(spec, sizes.lanes, sizes.state_rows, dtype)))

    def _prefill(
        self,
        params: Params,
        layers: Layers,
        cache: Memory,
        tokens: Tokens,
        images: Images | None = None,
    ) -> tuple[Memory, jax.Array | None]:
        """Also give the tokens' experts, [L, T, layers, choices], if the model has any."""
        held = jax.tree.map(jax.new_ref, cache)
        _, routing = self._decoder(params, layers=layers)(
            tokens.ids,
            self._architecture.spec.ropes.rotation(tokens.positions, images and images.shifts),
            self._attention(held[0], tokens, [self.sizes.prefill_reads(tokens.ids.shape[1])]),
            Prefilling(held[1], tokens.runs),
            experts_by_kernel=self._experts_by_kernel,
            images=images,
        )
        routes = routing and constrain(
            _by_token(routing, self._architecture.spec.layers), self._mesh
        )
        return self._settled(jax.tree.map(jax.freeze, held)), routes

    def _decode(
        self,
        params: Params,
        layers: Layers,
        cache: Memory,
        slots: Slots,
        floor: jax.Array,
        shifts_LT: jax.Array | None = None,
    ) -> tuple[Memory, Drawn]:
        """Draw until at most `floor` slots go on. A slot's shift moves its rotary positions."""
        decoder = self._decoder(params, layers=layers)
        spec, sampling = self._architecture.spec, self.sizes.sampling
        head, first = decoder.head_weight(), slots.tokens
        product = self._architecture.numerics.product
        held, shapes = jax.tree.map(jax.new_ref, cache), self.sizes.decode_reads(first.ids.shape[1])
        # Inside the loop, XLA would take the sines anew for every layer.
        positions_CLT = jnp.arange(TOKENS_A_CALL)[:, None, None] + first.positions
        cos, sin = spec.ropes.rotation(
            positions_CLT if shifts_LT is None else positions_CLT + shifts_LT
        )

        def goes_on(drawn: Drawn) -> jax.Array:
            return (drawn.counts_LT < slots.left) & ~drawn.has_stopped_LT

        def choose(seed: Any, number: Any, logits_V: jax.Array) -> tuple[jax.Array, ...]:
            key = jax.random.fold_in(jax.random.key(seed), number)
            return (draw_from_set if sampling.set_width else draw)(key, logits_V, sampling)

        def one_step(drawn: Drawn) -> Drawn:
            at = drawn.steps
            last_LT = jnp.where(at == 0, first.ids, drawn.ids_LTC[..., at - 1])
            tokens = Tokens(last_LT, positions_CLT[at], first.places[..., at], first.reads)
            runs = first.runs and first.runs._replace(
                source=jnp.where(at == 0, first.runs.source, first.runs.target),
                target=jnp.where(goes_on(drawn), first.runs.target, self.sizes.state_rows),
            )
            attend = self._attention(held[0], tokens, shapes)
            inputs = last_LT, (cos[at], sin[at]), attend, Stepping(held[1], runs)
            hidden, routing = decoder(*inputs, experts_by_kernel=self._experts_by_kernel)
            logits = product(hidden[-1].reshape(last_LT.size, -1), head, jnp.float32)
            logits_LTV = (
                capped(logits, spec.logit_cap).reshape(*last_LT.shape, -1) / spec.logit_divisor
            )
            choices = jax.vmap(jax.vmap(choose))(slots.seeds, slots.drawn + at, logits_LTV)
            ids, logprobs, *sets = choices
            stops = goes_on(drawn) & jnp.isin(ids, jnp.array(self._stop_ids, jnp.int32))
            return Drawn(
                at + 1,
                drawn.ids_LTC.at[..., at].set(ids),
                drawn.logprobs_LTC.at[..., at].set(logprobs),
                drawn.counts_LT + goes_on(drawn),
                drawn.has_stopped_LT | stops,
                routing and drawn.routes.at[:, :, at].set(_by_token(routing, spec.layers)),
                drawn.sets.at[:, :, at].set(sets[0]) if sets else None,
            )

        zeros = jnp.zeros_like(first.places)
        routes = spec.experts and jnp.zeros(
            (*zeros.shape, spec.layers, spec.experts.choices), jnp.int16
        )
        candidates = min(sampling.top_k or 0, spec.vocabulary)
        sets = jnp.zeros((*zeros.shape, candidates), jnp.int32) if sampling.set_width else None
        drawn = jax.lax.while_loop(
            lambda drawn: (drawn.steps < TOKENS_A_CALL) & (goes_on(drawn).sum() > floor),
            one_step,
            Drawn(
                jnp.int32(0),
                zeros,
                zeros.astype(jnp.float32),
                zeros[..., 0],
                zeros[..., 0] > 0,
                routes,
                sets,
            ),
        )
        everywhere = jax.tree.map(lambda x: constrain(x, self._mesh), drawn)
        return self._settled(jax.tree.map(jax.freeze, held)), everywhere

    def _attention(self, caches: Caches, tokens: Tokens, shapes: Sequence[ReadShape]) -> Attend:
        """XLA keeps the cache in place only if each layer writes to it before it reads it."""

        def attend(depth: Any, window: Any, q: Any, k: Any, v: Any, sinks: Any = None) -> jax.Array:
            held = caches[k.shape[-2:]]
            before = Cache(held.keys[...], held.values[...])
            cache = jax.vmap(Cache.written, (0, None, 0, 0, 0))(before, depth, tokens.places, k, v)
            held.keys[...], held.values[...] = cache = self._placed(cache)
            q, sinks = jax.tree.map(lambda x: x.reshape(*k.shape[:3], -1, x.shape[-1]), (q, sinks))
            if isinstance(tokens.reads, PageLists):
                return self._by_kernel((q, sinks), cache, tokens, depth, window)
            seen = Softmax.empty(q, sinks)
            for (reads, passes_L), shape in zip(tokens.reads, shapes, strict=True):
                see = partial(Cache.seen, passes=passes_L.max(), askers=shape.askers)
                each_lane = jax.vmap(see, (0, None, None, 0, 0, 0, 0))
                seen = each_lane(cache, depth, window, q, tokens.positions, seen, reads)
            # An empty slot has seen nothing. Any other's mass is at least 1.
            return (seen.mixed / jnp.maximum(seen.mass, 1)).astype(q.dtype)

        return attend

    def _by_kernel(self, queries: Any, cache: Cache, tokens: Tokens, *scalars: Any) -> jax.Array:
        """Run it on each device's own lane and heads."""
        from grpojax.models.ops.mosaic.paged import attend

        def local(by_lane: Any, depth: jax.Array, window: jax.Array) -> jax.Array:
            (q, sinks), cache, (positions, lists) = jax.tree.map(lambda x: x[0], by_lane)
            sinks = None if sinks is None else sinks[0, ..., 0]
            return attend(q, positions, cache, lists, depth, window, sinks)[None]

        split = partial(partition, sizes=self._mesh.shape)
        heads = split(("rows", "", "kv_heads"), queries[0].shape[:3])
        pools = split(("rows", "", "", "kv_heads"), cache.keys.shape[:4])
        places = (heads, pools, PartitionSpec(heads[0])), PartitionSpec(), PartitionSpec()
        run = jax.shard_map(
            local, mesh=self._mesh, in_specs=places, out_specs=heads, check_vma=False
        )
        return run((queries, cache, (tokens.positions, tokens.reads)), *scalars)

    def _placed(self, cache: Cache) -> Cache:
        return Cache(*(constrain(x, self._mesh, "rows", "", "", "kv_heads") for x in cache))

    def _settled(self, memory: Memory) -> Memory:
        states = jax.tree.map(lambda x: constrain(x, self._mesh, "rows"), memory[1])
        return {shape: self._placed(cache) for shape, cache in memory[0].items()}, states


def _by_token(routing: Routing, layers: int) -> jax.Array:
    """Dense first layers keep their places, as they do in vLLM's answers."""
    dense = [(layers - len(routing.chosen), 0), (0, 0), (0, 0), (0, 0)]
    return jnp.moveaxis(jnp.pad(routing.chosen, dense), 0, 2).astype(jnp.int16)


decoding_for = lru_cache(maxsize=16)(Decoding)
"""Equal settings share their compiled programs."""
