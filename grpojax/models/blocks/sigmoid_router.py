"""DeepSeek-V3's router (arXiv 2412.19437, section 2.1.2). Axes: G groups, E experts."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from grpojax.models.blocks.block import Context, Linear, Modules, Parts, Values
from grpojax.models.blocks.mixture import chosen_from

_BIAS = "mlp.gate.e_score_correction_bias"


@dataclass(frozen=True)
class SigmoidRouter:
    """Experts are chosen by their score plus a bias, and weighted by `scale` × their score alone.

    They are in `groups`, of which a token may use only the `best_groups`. Pretraining moved the
    bias to even out the load. Here it stays as it is.
    """

    groups: int
    best_groups: int
    renormalized: bool
    scale: float

    def parts(self) -> Parts:
        """Declare the parts."""
        gate = Linear("experts", "hidden", float32=True)
        return {"mlp.gate": gate, _BIAS: Values(("experts",), "exact")}

    def __call__(
        self, modules: Modules, x_RTD: jax.Array, context: Context
    ) -> tuple[jax.Array, jax.Array]:
        scores = jax.nn.sigmoid(modules["mlp.gate"](x_RTD))
        ranks = self._in_best_groups(jax.lax.stop_gradient(scores) + modules[_BIAS]())
        chosen = context.route(_shares(scores), ranks)
        weights = chosen_from(scores, chosen)
        return chosen, self.scale * (_shares(weights) if self.renormalized else weights)

    def _in_best_groups(self, ranks: jax.Array) -> jax.Array:
        """A group counts as its two best experts together. Of equal groups, the first wins."""
        if self.best_groups == self.groups:
            return ranks
        ranks_GE = ranks.reshape(*ranks.shape[:-1], self.groups, -1)
        is_best = ranks_GE.argmax(-1, keepdims=True) == jnp.arange(ranks_GE.shape[-1])
        both_G = ranks_GE.max(-1) + jnp.where(is_best, -jnp.inf, ranks_GE).max(-1)
        own, other = both_G[..., None], both_G[..., None, :]
        is_ahead = jnp.where(jnp.tri(self.groups, k=-1, dtype=bool), other >= own, other > own)
        is_open = is_ahead.sum(-1, keepdims=True) < self.best_groups
        return jnp.where(is_open, ranks_GE, -jnp.inf).reshape(ranks.shape)


def _shares(scores: jax.Array) -> jax.Array:
    return scores / (scores.sum(-1, keepdims=True) + 1e-20)
