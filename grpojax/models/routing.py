"""Choosing each token's experts, or replaying an engine's choice (arXiv 2510.11370).

Rounding makes an engine and the learner disagree on close choices, and a token that takes other
experts gets quite another probability. Axes: R rows, T tokens, E experts, K choices, L layers.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh, PartitionSpec

from grpojax.models.ops.products import ALWAYS_KEPT
from grpojax.models.sharding import MESH_AXES


class Replay(NamedTuple):
    """Which tokens are no padding [R, T], and any experts to use [R, T, L, K], or −1 for none."""

    counted: Any
    chosen: Any = None


class Routing(NamedTuple):
    """What one layer's router did. The decoder stacks the layers in front.

    `loads` and `chances` are sums over each row's counted tokens. Of the `replayed` choices, the
    router would not have made `replaced` itself. A sum over rows would have the devices wait for
    each other in every layer, so that is left for `over_rows`.
    """

    chosen: jax.Array
    loads: jax.Array
    chances: jax.Array
    replayed: jax.Array
    replaced: jax.Array

    @staticmethod
    def of(
        chances_RTE: jax.Array,
        choices: int,
        replay: Replay,
        mesh: Mesh,
        ranking_RTE: jax.Array | None = None,
    ) -> "Routing":
        """Take the likeliest experts, except where `replay`, cut down to this layer, has others.

        Given `ranking_RTE`, those that rank highest count as the likeliest.
        """
        rows = PartitionSpec(MESH_AXES["rows"])  # On CPUs, XLA would gather all rows for a top-k.
        likeliest = jax.shard_map(
            lambda own: jax.lax.top_k(own, choices)[1], mesh=mesh, in_specs=rows, out_specs=rows
        )
        own = chosen = likeliest(
            jax.lax.stop_gradient(chances_RTE if ranking_RTE is None else ranking_RTE)
        )
        counted, is_replayed = replay.counted[..., None], jnp.zeros_like(own, bool)
        if replay.chosen is not None:
            repeats = (replay.chosen[..., None] == replay.chosen[..., None, :]).sum(-1)
            is_sound = ((replay.chosen >= 0) & (repeats == 1)).all(-1, keepdims=True)
            chosen, is_replayed = jnp.where(is_sound, replay.chosen, own), is_replayed | is_sound
        # Computed again in the backward pass, a close choice might fall the other way.
        chosen = checkpoint_name(chosen, ALWAYS_KEPT)
        is_own = (chosen[..., None] == own[..., None, :]).any(-1)
        is_loaded = (chosen[..., None] == jnp.arange(chances_RTE.shape[-1])).any(-2)
        return Routing(
            chosen,
            (is_loaded & counted).sum(1),
            (chances_RTE * counted).sum(1),
            (is_replayed & counted).sum((1, 2)),
            (~is_own & counted).sum((1, 2)),
        )

    def over_rows(self) -> "Routing":
        """Add up the rows' sums, once the layers are stacked."""
        return Routing(self.chosen, *(sums.sum(1) for sums in self[1:]))

    def balance_loss(self) -> jax.Array:
        """Give E × Σ load × probability over all layers' tokens (arXiv 2101.03961, eq. 4).

        It is K when the load is even, as in transformers.
        """
        tokens = jnp.maximum(self.loads.sum() / self.chosen.shape[-1], 1)
        return self.loads.shape[-1] * jnp.vdot(
            self.loads.sum(0) / tokens, self.chances.sum(0) / tokens
        )
