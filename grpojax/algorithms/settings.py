"""What the learner is told of a config: its loss, its updates and each step's learning rate."""

import math
from collections.abc import Iterator
from fractions import Fraction

from grpojax.algorithms.own_loss import own_loss_of
from grpojax.config.algorithm import ON_GIVEN_ANSWERS, AlgorithmConfig
from grpojax.config.schema import Config
from grpojax.config.sections import TrainConfig
from grpojax.learner import terms
from grpojax.learner.learner import LearnerSettings
from grpojax.learner.loss import Loss, Term
from grpojax.learner.minibatches import Minibatches
from grpojax.learner.optimizer import AdamW


def loss_of(config: Config) -> Loss:
    """Put the loss together. `algorithm.importance_cap` must have been decided."""
    algorithm, train, listed = config.algorithm, config.train, []
    has_critic, has_ratio = algorithm.has_critic, algorithm.objective not in ON_GIVEN_ANSWERS
    if algorithm.objective == "sequence_clip":
        listed.append(terms.sequence_ratio())
    if algorithm.teacher:
        listed.append(terms.teacher_advantage(algorithm.teacher_coef))
        if algorithm.objective == "sequence_clip":
            listed.append(terms.token_gradients())
    listed.append(_policy_loss(config))
    if has_ratio:
        listed += _importance(algorithm)
        if not algorithm.is_dppo:
            low = math.inf if algorithm.objective == "cispo" else algorithm.clip_low
            listed.append(terms.log_clipping(low, algorithm.clip_high))
        listed += [terms.log_gap(), terms.log_weights()]
        if config.rollout.max_staleness:
            listed.append(terms.log_fresh_gap())
    if algorithm.kl_coef:
        listed.append(terms.kl_penalty(algorithm.kl_estimator, has_critic))
    if algorithm.rewards_entropy:
        fixed = None if algorithm.entropy_target else algorithm.entropy_coef
        listed.append(terms.entropy_bonus(fixed))
    if has_critic:
        listed.append(terms.value_loss(algorithm.value_coef, algorithm.value_clip))
    moves = train.passes * train.minibatches > 1 and (has_ratio or bool(algorithm.loss))
    return Loss(tuple(listed), reads_old=has_critic or moves, kl_coef=algorithm.kl_coef)


def _policy_loss(config: Config) -> Term:
    algorithm = config.algorithm
    if own := own_loss_of(config):
        return terms.own(own)
    if algorithm.objective == "cross_entropy":
        return terms.cross_entropy()
    if algorithm.objective == "dpo":
        return terms.dpo(algorithm.beta)
    if algorithm.objective == "reward_model":
        return terms.reward_model()
    if algorithm.objective == "rltt":
        powers = {"uniform": 0.0, "progressive": algorithm.loop_alpha, "exit_pdf": None}
        return terms.rltt(powers[algorithm.loop_weights])
    if algorithm.objective == "cispo":
        return terms.cispo(algorithm.clip_high)
    if algorithm.objective == "dppo":
        return terms.dppo(algorithm.clip_low, algorithm.clip_high)
    if algorithm.objective == "sapo":
        return terms.sapo(*algorithm.sapo_temperatures)
    return terms.clipped(algorithm.clip_low, algorithm.clip_high, algorithm.dual_clip)


def _importance(algorithm: AlgorithmConfig) -> Iterator[Term]:
    if algorithm.importance_level != "token":
        yield terms.episode_weight(algorithm.importance_level == "geometric")
    low, high = algorithm.importance_mask or (0, math.inf)
    if algorithm.is_weighted:  # A masked weight must be finite too, or its gradient would be NaN.
        yield terms.importance_weighted(min(float(algorithm.importance_cap or math.inf), high))
    if algorithm.importance_mask:
        yield terms.importance_masked(low, high)


def needs_reference(config: Config) -> bool:
    """Tell whether samples must have the initial policy's log-probabilities."""
    algorithm, own = config.algorithm, own_loss_of(config)
    return bool(algorithm.kl_coef or algorithm.objective == "dpo" or (own and own.reads_reference))


def follows_advantage(config: Config) -> bool:
    """Tell whether a token with an advantage of zero is known to have no loss."""
    algorithm = config.algorithm
    others = algorithm.kl_coef, algorithm.rewards_entropy, algorithm.loss, algorithm.teacher
    return algorithm.uses_rewards and not (algorithm.has_critic or any(others))


def learner_settings(config: Config) -> LearnerSettings:
    """Say what the learner must know beforehand. Its first step compiles only what it needs."""
    train = config.train
    return LearnerSettings(
        AdamW(train.betas, train.epsilon, train.weight_decay, train.max_grad_norm),
        keeps_reference=needs_reference(config),
        expects_skipped=follows_advantage(config),
        lazy_updates=train.passes * train.minibatches,
    )


def minibatches_of(config: Config) -> Minibatches:
    """Say how a step's samples are shared among its optimizer updates."""
    train, limit = config.train, config.rollout.max_new_tokens
    aggregation, level = config.algorithm.aggregation, config.algorithm.importance_level
    return Minibatches(train.minibatches, train.passes, aggregation, limit, level == "geometric")


def learning_rate(train: TrainConfig, step: int, planned_steps: int) -> float:
    """Give the rate of a step, counted from 1. It is above 0 from the first step to the last."""
    warmup = train.warmup_steps or math.ceil(Fraction(str(train.warmup_ratio)) * planned_steps)
    if step <= warmup:
        return train.learning_rate * step / warmup
    done = (step - 1 - warmup) / (planned_steps - warmup)
    shapes = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return train.learning_rate * shapes[train.schedule]
