"""The output head, a chunk of slots at a time, so that no tokens × vocabulary array exists.

Axes: K loops, R rows, T slots, C slots of a chunk, D hidden features, V vocabulary, and
W the most members of a set.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from grpojax.learner.packing import PackedSets
from grpojax.learner.split_rows import RowSplit
from grpojax.models.decoder import capped
from grpojax.models.ops.products import linear
from grpojax.models.sharding import constrain


class Readout(NamedTuple):
    """Each slot's log-probability and entropy, or a loss's derivatives by them: [K, R, slots]."""

    logprobs: jax.Array
    entropy: jax.Array


Part = Callable[[Any], Any]
"""Cuts the last axis of each array of a tree down to the slots in hand."""
LossGradient = Callable[[Readout, Part], Readout]
"""Gives a loss's derivatives for the slots in hand."""


@dataclass(frozen=True)
class Head:
    """Scores `targets_RT` in the first `slots` slots.

    The hidden states are cut by `split`, and `slots` and `chunk` count within a part. Only what a
    `LossGradient` is given is cut too.

    With `sets`, log p = logit − logsumexp(the logits of the slot's set). The entropy is still that
    of the whole vocabulary.
    """

    hidden_KRTD: jax.Array
    weight_VD: jax.Array
    targets_RT: jax.Array
    slots: jax.Array
    chunk: int
    temperature: float
    split: RowSplit
    sets: PackedSets | None = None
    cap: float | None = None

    def read(self) -> Readout:
        """Score the slots."""
        return self._chunks(None, False)[0]

    def differentiate(
        self, slopes: LossGradient, through_entropy: bool
    ) -> tuple[Readout, tuple[jax.Array, jax.Array]]:
        """Score the slots and, from the same logits, give the gradients of hidden and weight."""
        readout, (d_hidden, d_weight_RVD) = self._chunks(slopes, through_entropy)
        # Each device has summed over its own row's chunks, so the devices add up only once.
        d_weight = constrain(d_weight_RVD.sum(axis=0), self.split.mesh, "vocabulary", "hidden")
        return readout, (d_hidden, d_weight)

    def _chunks(self, slopes: LossGradient | None, through_entropy: bool) -> tuple[Readout, Any]:
        (_, rows, tokens, _), size, mesh = self.hidden_KRTD.shape, self.chunk, self.split.mesh

        def add(n: jax.Array, carry: tuple[Readout, Any]) -> tuple[Readout, Any]:
            start = jnp.minimum(n * size, tokens - size)
            cut = partial(jax.lax.dynamic_slice_in_dim, start_index=start, slice_size=size)
            put = partial(jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=2)
            part = partial(jax.tree.map, lambda x: cut(self.split.cut(x, -2), axis=x.ndim - 1))
            hidden_KRCD = cut(self.hidden_KRTD, axis=2)
            targets_1RC1 = part(self.targets_RT)[None, ..., None]

            logits = capped(linear(hidden_KRCD, self.weight_VD, jnp.float32), self.cap)
            logits /= self.temperature
            logits = constrain(logits, mesh, "loops", "rows", "slots", "vocabulary")
            peak = logits.max(-1, keepdims=True)
            odds = jnp.exp(logits - peak)
            mass = odds.sum(-1, keepdims=True)
            mean_logit = jnp.vecdot(odds, logits, precision="highest")[..., None] / mass
            own = jnp.take_along_axis(logits, targets_1RC1, -1)
            if self.sets:
                in_set = jnp.where(self._members(self.sets, part), logits, -jnp.inf)
                log_mass = jax.nn.logsumexp(in_set, axis=-1, keepdims=True)
            logprobs = own - log_mass if self.sets else own - peak - jnp.log(mass)
            found = Readout(logprobs[..., 0], (jnp.log(mass) + peak - mean_logit)[..., 0])
            readout = jax.tree.map(put, carry[0], found)
            if not slopes:
                return readout, ()

            # For logits z: ∂log p(y)/∂z = onehot(y) − p, and ∂H/∂z = −p (z − E[z]).
            is_new = start + jnp.arange(size) >= n * size  # The last chunk may overlap another.
            d_logprobs, d_entropy = (
                (slope * is_new / self.temperature)[..., None] for slope in slopes(found, part)
            )
            chances = odds * (1 / mass)
            sampled = jnp.exp(in_set - log_mass) if self.sets else chances
            d_logits = d_logprobs * ((targets_1RC1 == jnp.arange(logits.shape[-1])) - sampled)
            if through_entropy:
                d_logits -= d_entropy * chances * (logits - mean_logit)
            if self.cap:  # The slope of tanh is 1 − tanh².
                d_logits *= 1 - (logits * (self.temperature / self.cap)) ** 2
            d_hidden, d_weight = carry[1]
            d_chunk, d_more = self._backward(hidden_KRCD, d_logits.astype(self.weight_VD.dtype))
            d_weight = constrain(d_weight + d_more, mesh, "rows", "vocabulary")
            return readout, (put(d_hidden, cut(d_hidden, axis=2) + d_chunk), d_weight)

        zeros = jnp.zeros(self.hidden_KRTD.shape[:3])
        d_weight_RVD = jnp.zeros((rows, *self.weight_VD.shape))
        sums = (jnp.zeros_like(self.hidden_KRTD), d_weight_RVD) if slopes else ()
        start = Readout(zeros, zeros), sums
        readout, sums = jax.lax.fori_loop(0, -(-self.slots // size), add, start)
        return self.split.joined(readout), sums

    def _members(self, sets: PackedSets, part: Part) -> jax.Array:
        """Mark the sets of the slots in hand: [R, C, V]."""
        vocabulary, (start_RC, count_RC) = len(self.weight_VD), part((sets.start, sets.count))
        places_W = jnp.arange(sets.ids.shape[1] // sets.start.shape[1] - 1)

        def marked(ids: jax.Array, start: jax.Array, count: jax.Array) -> jax.Array:
            # The rest go to distinct places past the end, so the scatter has no collisions.
            own_W = jax.lax.dynamic_slice_in_dim(ids, start, len(places_W))
            own_W = jnp.where(places_W < count, own_W, vocabulary + places_W)
            return (
                jnp.full(vocabulary, count == 0)
                .at[own_W]
                .set(True, mode="drop", unique_indices=True)
            )

        each_slot = jax.vmap(jax.vmap(marked, (None, 0, 0)))
        members_RCV = each_slot(self.split.repeated(sets.ids), start_RC, count_RC)
        return constrain(members_RCV, self.split.mesh, "rows", "slots", "vocabulary")

    def _backward(self, hidden_KRCD: jax.Array, d_logits: jax.Array) -> tuple[jax.Array, jax.Array]:
        precision = "highest" if d_logits.dtype == jnp.float32 else None
        product = partial(jnp.einsum, precision=precision, preferred_element_type=jnp.float32)
        d_hidden = product("krcv,vd->krcd", d_logits, self.weight_VD).astype(hidden_KRCD.dtype)
        # One axis of slots spares a transposed copy.
        both = d_logits, hidden_KRCD.astype(d_logits.dtype)
        flat = (x.swapaxes(0, 1).reshape(x.shape[1], -1, x.shape[-1]) for x in both)
        return d_hidden, product("rtv,rtd->rvd", *flat)
