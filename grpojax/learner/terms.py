"""The terms of a `Loss`. Their formulas and papers are in `grpojax.losses`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from grpojax import losses
from grpojax.learner.loss import Applied, Term, TokenInputs
from grpojax.learner.own_loss import OwnLoss

_CLIP_RATIOS = "clip_ratio/low_mean", "clip_ratio/high_mean", "clip_ratio/region_mean"

_OF_PAIRS = "pairs/accuracy", "pairs/margin", "pairs/chosen", "pairs/rejected"


def term(
    reads: tuple[str, ...] = (), logs: tuple[str, ...] = ()
) -> Callable[[Callable[..., Applied]], Callable[..., Term]]:
    """Turn `function(x, *settings)` into `function(*settings)`, which gives a `Term`."""
    return lambda function: lambda *settings: Term(function, settings, reads, logs)


@term(reads=("episode_log_ratio",))
def sequence_ratio(x: TokenInputs) -> Applied:
    """Give all of an episode's tokens one ratio.

    The branches of one may lie in other micro-batches, so their ratio is given, as a constant.
    """
    ratio = jax.vmap(losses.sequence_ratio)(x.logprobs - x.old, x.sequence, x.targets.mask)
    given = x.targets.episode_log_ratio
    of_branches = _by_token(jnp.exp(jnp.nan_to_num(given)), x.logprobs)
    return x._replace(ratio=jnp.where(jnp.isnan(given), ratio, of_branches)), ()


@term()
def token_gradients(x: TokenInputs) -> Applied:
    """GSPO-token: a sequence's tokens may differ in advantage, so each keeps its own gradient."""
    return x._replace(ratio=_by_token(x.ratio, x.logprobs)), ()


@term()
def ratio_to_engine(x: TokenInputs) -> Applied:
    """Take the ratio to the log-probabilities that came with the samples."""
    return x._replace(ratio=jnp.exp(x.logprobs - x.engine)), ()


@term(reads=("teacher",), logs=("teacher_kl",))
def teacher_advantage(x: TokenInputs, coef: float) -> Applied:
    """Add `coef` × (log p_teacher − log p_old) to the advantage, where the teacher knows the token.

    It is added here, as a step of one update then needs no pass of its own for p_old.
    """
    is_taught = x.targets.mask & ~jnp.isnan(x.targets.teacher)
    kl = jnp.where(is_taught, x.old - x.targets.teacher, 0)
    return x._replace(advantage=x.advantage - coef * kl), (kl,)


@term()
def cross_entropy(x: TokenInputs) -> Applied:
    """The loss of supervised training."""
    return x._replace(loss=-x.logprobs), ()


@term(reads=("used", "reference"), logs=_OF_PAIRS)
def dpo(x: TokenInputs, beta: float) -> Applied:
    """DPO's loss, in which a side's score is β × Σ (log p − log p_reference)."""
    return _preference(x, beta * (x.logprobs - x.reference))


@term(reads=("used",), logs=_OF_PAIRS)
def reward_model(x: TokenInputs) -> Applied:
    """A reward model's loss. Each side has one trained slot, whose value is its score."""
    return _preference(x, x.scores.values_RT)


@term()
def clipped(x: TokenInputs, low: float, high: float, dual: float | None) -> Applied:
    """PPO's policy loss."""
    return x._replace(loss=losses.clipped(x.ratio, x.advantage, low, high, dual)), ()


@term()
def cispo(x: TokenInputs, high: float) -> Applied:
    """CISPO's policy loss."""
    return x._replace(loss=losses.cispo(x.ratio, x.advantage, x.logprobs, high)), ()


@term(logs=_CLIP_RATIOS)
def dppo(x: TokenInputs, low: float, high: float) -> Applied:
    """DPPO's policy loss, which `importance_weighted` must follow. It logs the dropped tokens."""
    below, above = losses.dppo_dropped(x.logprobs, x.engine, x.advantage, low, high)
    loss = losses.dppo(x.ratio, x.advantage, below | above)
    return x._replace(loss=loss), (below, above, below | above)


@term()
def sapo(x: TokenInputs, positive: float, negative: float) -> Applied:
    """SAPO's policy loss."""
    return x._replace(loss=losses.sapo(x.ratio, x.advantage, positive, negative)), ()


@term()
def rltt(x: TokenInputs, power: float | None) -> Applied:
    """RLTT's policy loss. Loop k counts as k to the `power`, or without one by its exit gate."""
    logprobs_KRT = x.scores.logprobs_KRT
    if power is None:
        weights = losses.exit_distribution(x.scores.gates_KRT)
    else:
        loops_K = jnp.arange(1, len(logprobs_KRT) + 1)
        weights = jax.nn.softmax(power * jnp.log(loops_K))[:, None, None]
    return x._replace(loss=losses.rltt(logprobs_KRT, weights, x.advantage)), ()


def own(loss: OwnLoss) -> Term:
    """A user's policy loss."""
    reads = ("used", "reference") if loss.reads_reference else ("used",)
    return Term(_own, (loss,), reads, tuple(loss.metric_names))


@term(reads=("episode_log_weight",))
def episode_weight(x: TokenInputs, mean: bool) -> Applied:
    """Give an episode's tokens one importance weight: their product, or their geometric `mean`.

    As in `sequence_ratio`, that of several branches is given.
    """
    combined, given = partial(losses.over_sequence, mean=mean), x.targets.episode_log_weight
    own = jax.vmap(combined)(x.log_weight, x.sequence, x.targets.mask)
    return x._replace(log_weight=jnp.where(jnp.isnan(given), own, given)), ()


@term()
def importance_weighted(x: TokenInputs, cap: float) -> Applied:
    """Correct the loss for the engine's other probabilities.

    Nothing else corrects for stale tokens, which is AReaL's decoupled loss (arXiv 2505.24298).
    """
    return x._replace(loss=x.loss * losses.importance_weights(x.log_weight, cap)), ()


@term(logs=("sampling/masked",))
def importance_masked(x: TokenInputs, low: float, high: float) -> Applied:
    """Drop the loss where the importance weight is outside the bounds."""
    is_outside = (jnp.exp(x.log_weight) < low) | (jnp.exp(x.log_weight) > high)
    return x._replace(loss=jnp.where(is_outside, 0, x.loss)), (is_outside,)


@term(logs=("sampling/ratio_tail", "sampling/effective_sample_size", "squared_weights"))
def log_weights(x: TokenInputs) -> Applied:
    """Log the importance weights outside [1/2, 2], and sums for the effective sample size."""
    weight = jnp.exp(jnp.clip(x.log_weight, -30, 30))  # So that the squares' sum is finite.
    return x, ((weight < 0.5) | (weight > 2), weight, weight**2)


@term(logs=_CLIP_RATIOS)
def log_clipping(x: TokenInputs, low: float, high: float) -> Applied:
    """Log where the ratio is past a bound, on the side that the advantage pushes it to."""
    below, above = (x.ratio < 1 - low) & (x.advantage < 0), (x.ratio > 1 + high) & (x.advantage > 0)
    return x, (below, above, below | above)


@term(logs=("sampling/logprob_gap",))
def log_gap(x: TokenInputs) -> Applied:
    """Log how far the engine's log-probabilities are from the learner's."""
    return x, (jnp.abs(x.old - x.engine),)


@term(reads=("fresh",), logs=("fresh_tokens", "fresh_gap"))
def log_fresh_gap(x: TokenInputs) -> Applied:
    """Log that gap over the tokens that are not stale."""
    return x, (x.targets.fresh, jnp.abs(x.old - x.engine) * x.targets.fresh)


@term(reads=("reference",), logs=("kl",))
def kl_penalty(x: TokenInputs, estimator: str, is_in_rewards: bool = False) -> Applied:
    """Add KL to the reference. If the rewards hold it already, only log it."""
    kl = losses.KL_ESTIMATORS[estimator](x.logprobs, x.reference)
    return x if is_in_rewards else x._replace(loss=x.loss + x.kl_coef * kl), (kl,)


@term()
def entropy_bonus(x: TokenInputs, coef: float | None) -> Applied:
    """Reward entropy. Without a fixed `coef`, the `Loss` brings one for each step."""
    bonus = (x.entropy_coef if coef is None else coef) * x.scores.entropy_RT
    return x._replace(loss=x.loss - bonus), ()


@term(reads=("old_value", "returns"), logs=("value/loss", "value/clip_ratio"))
def value_loss(x: TokenInputs, coef: float, clip: float) -> Applied:
    """Have the value head learn the returns."""
    values, old = x.scores.values_RT, x.targets.old_value
    error = losses.value_loss(values, old, x.targets.returns, clip)
    return x._replace(loss=x.loss + coef * error), (error, jnp.abs(values - old) > clip)


def _own(x: TokenInputs, function: OwnLoss) -> Applied:
    mask = x.targets.mask
    inputs = {"logprobs": x.logprobs, "old_logprobs": x.old, "advantages": x.advantage}
    inputs |= {"entropy": jnp.where(mask, x.scores.entropy_RT, 0), "mask": mask}
    inputs |= {"reference_logprobs": x.reference, "engine_logprobs": x.engine}
    loss, figures = function(inputs, x.sequence, x.targets.used, x.step)
    return x._replace(loss=loss), tuple(figures[name] for name in function.metric_names)


def _preference(x: TokenInputs, scores_RT: Any) -> Applied:
    """Give each token its pair's loss, where a side's score is the sum over its tokens.

    A row holds whole pairs, so its samples 0 and 1 are one pair, 2 and 3 the next. With
    `sequence_mean` a pair's weights add up to 1 / pairs, which makes the update's loss their mean.
    """
    total = jax.vmap(partial(losses.over_sequence, mean=False))
    chosen, rejected = (
        total(scores_RT, x.sequence // 2, x.targets.mask & (x.advantage == sign))
        for sign in (1, -1)
    )
    margin = chosen - rejected
    figures = tuple(x.targets.weight * y for y in (margin > 0, margin, chosen, rejected))
    return x._replace(loss=losses.preference(margin)), figures


def _by_token(ratio: Any, logprobs: jax.Array) -> Any:
    """Keep a ratio's value, and give it the gradient of each token's own."""
    ratio, fixed = jax.lax.stop_gradient((ratio, logprobs))
    return ratio * jnp.exp(logprobs - fixed)
