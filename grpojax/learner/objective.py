"""The loss of one micro-batch: the algorithm's choices, put together from `grpojax.losses`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from grpojax import losses
from grpojax.config.schema import AlgorithmConfig
from grpojax.learner.logprobs import Scores


class Targets(NamedTuple):
    """What the loss knows of each token. Arrays are [completions, length] or [rows, slots].

    `weight` is the token's share of the whole update's loss, and 0 where `mask` is false. `old`
    holds log-probabilities before the step's first update, and is None if there is only one.
    """

    mask: Any
    weight: Any
    advantage: Any
    engine: Any
    old: Any = None
    reference: Any = None
    old_value: Any = None
    returns: Any = None


@dataclass(frozen=True)
class Objective:
    """An algorithm with its `auto` values decided, and perhaps the user's own loss."""

    algorithm: AlgorithmConfig
    custom: Callable[..., jax.Array] | None = None

    @property
    def by_token(self) -> bool:
        """Whether each token's term is known to depend on no other token."""
        return not self.custom and self.algorithm.objective != "sequence_clip"

    def __call__(
        self, scores: Scores, targets: Targets, sequence_RT: jax.Array, kl_coef: jax.Array
    ) -> tuple[jax.Array, dict[str, jax.Array]]:
        """Return this micro-batch's part of the loss, and sums over its tokens for the log."""
        algorithm, mask, advantage = self.algorithm, targets.mask, targets.advantage
        logprobs_KRT = jnp.where(mask, scores.logprobs_KRT, 0)
        logprobs = logprobs_KRT[-1]
        old = jax.lax.stop_gradient(logprobs) if targets.old is None else targets.old
        old, engine = jnp.where(mask, old, 0), jnp.where(mask, targets.engine, 0)
        ratio = jnp.exp(logprobs - old)
        if algorithm.objective == "sequence_clip":
            ratio = jax.vmap(losses.sequence_ratio)(logprobs - old, sequence_RT, mask)

        if self.custom:
            loss = self.custom(logprobs=logprobs, old_logprobs=old, advantages=advantage)
        elif algorithm.objective == "rltt":
            loss = losses.rltt(logprobs_KRT, self._loop_weights(scores), advantage)
        elif algorithm.objective == "cispo":
            loss = losses.cispo(ratio, advantage, logprobs, algorithm.clip_high)
        else:
            bounds = algorithm.clip_low, algorithm.clip_high, algorithm.dual_clip
            loss = losses.clipped(ratio, advantage, *bounds)
        if algorithm.importance_cap:
            loss *= losses.importance_weights(old, engine, algorithm.importance_cap)

        low = (ratio < 1 - algorithm.clip_low) & (advantage < 0) & (algorithm.objective != "cispo")
        high = (ratio > 1 + algorithm.clip_high) & (advantage > 0)
        figures = {
            "tokens": mask,
            "entropy": scores.entropy_RT,
            "sampling/logprob_gap": jnp.abs(old - engine),
            "clip_ratio/low_mean": low,
            "clip_ratio/high_mean": high,
            "clip_ratio/region_mean": low | high,
        }
        if targets.reference is not None:
            reference = jnp.where(mask, targets.reference, 0)
            figures["kl"] = losses.KL_ESTIMATORS[algorithm.kl_estimator](logprobs, reference)
            if algorithm.baseline != "value":
                loss += kl_coef * figures["kl"]
        if algorithm.entropy_coef:
            loss -= algorithm.entropy_coef * scores.entropy_RT
        if scores.values_RT is not None:
            values, clip = scores.values_RT, algorithm.value_clip
            figures["value/loss"] = losses.value_loss(
                values, targets.old_value, targets.returns, clip
            )
            figures["value/clip_ratio"] = jnp.abs(values - targets.old_value) > clip
            loss += algorithm.value_coef * figures["value/loss"]

        figures["loss"] = loss * targets.weight
        sums = {name: jnp.where(mask, x, 0).sum(dtype=jnp.float32) for name, x in figures.items()}
        return sums["loss"], sums

    def _loop_weights(self, scores: Scores) -> jax.Array:
        if self.algorithm.loop_weights == "exit_pdf":
            return losses.exit_distribution(scores.gates_KRT)
        power = self.algorithm.loop_alpha if self.algorithm.loop_weights == "progressive" else 0.0
        loops = len(scores.logprobs_KRT)
        return jax.nn.softmax(power * jnp.log(jnp.arange(1, loops + 1)))[:, None, None]
