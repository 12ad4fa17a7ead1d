"""From a step's rewards to each token's advantage and share of the loss.

Axes: N completions and C tokens. Both have the same size at every step, so nothing recompiles.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from grpojax import advantages, losses
from grpojax.config.functions import describe
from grpojax.config.schema import AlgorithmConfig, Config
from grpojax.errors import RunFailure
from grpojax.samples import Group


@dataclass(frozen=True)
class Rollouts:
    """A step's completions as arrays. `rewards_N` are shaped; `mask_NC` is what is trained."""

    group_N: np.ndarray
    valid_N: np.ndarray
    rewards_N: np.ndarray
    mask_NC: np.ndarray
    engine_NC: np.ndarray

    @staticmethod
    def of(groups: Sequence[Group], config: Config) -> "Rollouts":
        """Lay groups out in order. A short batch ends in invalid rows."""
        algorithm, rollout = config.algorithm, config.rollout
        count, limit = rollout.prompts_per_step * rollout.group_size, rollout.max_new_tokens
        buffer = limit // 5 if algorithm.overlong_buffer == "auto" else algorithm.overlong_buffer
        group_N, valid_N = np.full(count, -1, np.int32), np.zeros(count, bool)
        rewards_N = np.zeros(count, np.float32)
        mask_NC, engine_NC = np.zeros((count, limit), bool), np.zeros((count, limit), np.float32)
        members = [(number, c) for number, group in enumerate(groups) for c in group.completions]
        for n, (number, completion) in enumerate(members):
            group_N[n], length = number, len(completion.ids)
            if completion.reward is None:
                continue
            overrun = max(0, length - (limit - buffer)) / buffer if buffer else 0
            valid_N[n] = True
            rewards_N[n] = completion.reward - overrun * algorithm.overlong_penalty
            if not (algorithm.mask_truncated and completion.finish_reason == "length"):
                mask_NC[n, :length] = completion.sampled
            engine_NC[n, :length] = completion.logprobs
        return Rollouts(group_N, valid_N, rewards_N, mask_NC, engine_NC)


def outcome_advantages(
    rollouts: Rollouts, algorithm: AlgorithmConfig, custom: Callable[..., jax.Array] | None
) -> np.ndarray:
    """Give one advantage for each completion, from its group's rewards."""
    inputs = rollouts.rewards_N, rollouts.group_N, rollouts.valid_N
    if custom:
        try:
            given_N = np.asarray(custom(*inputs), np.float32).reshape(rollouts.valid_N.shape)
        except Exception as error:
            raise RunFailure(
                f"algorithm.advantage must return one number for each reward: {describe(error)}"
            ) from error
        if not np.isfinite(given_N[rollouts.valid_N]).all():
            raise RunFailure("algorithm.advantage returned NaN or infinity.")
        return np.where(rollouts.valid_N, given_N, np.float32(0))
    baselines = {
        "group_mean": advantages.group_advantages,
        "leave_one_out": advantages.leave_one_out_advantages,
    }
    result_N = baselines[algorithm.baseline](*inputs, scale=algorithm.scale == "group")
    if algorithm.scale == "batch":
        # Each group's mean is 0 already, and whitening must not turn an exact 0 into rounding.
        result_N = np.where(np.asarray(result_N) == 0, 0, advantages.whiten(result_N, inputs[2]))
    return np.asarray(result_N, np.float32)


def critic_advantages(
    rollouts: Rollouts, values_NC: np.ndarray, penalty_NC: np.ndarray, algorithm: AlgorithmConfig
) -> tuple[np.ndarray, np.ndarray]:
    """Give GAE advantages and returns. Each token pays its penalty; the last earns the score."""
    mask_NC = rollouts.mask_NC
    is_last_NC = mask_NC & (mask_NC[:, ::-1].cumsum(axis=1)[:, ::-1] == 1)
    rewards_NC = is_last_NC * rollouts.rewards_N[:, None] - penalty_NC
    advantages_NC, returns_NC = advantages.gae(
        rewards_NC, values_NC, mask_NC, gamma=algorithm.gamma, lam=algorithm.lam
    )
    if algorithm.scale == "batch":
        advantages_NC = advantages.whiten(advantages_NC, mask_NC)
    return np.asarray(advantages_NC), np.asarray(returns_NC)


def token_kl(
    old_NC: np.ndarray, reference_NC: np.ndarray, mask_NC: np.ndarray, estimator: str
) -> np.ndarray:
    """Estimate KL to the reference at each trained token."""
    return np.asarray(losses.KL_ESTIMATORS[estimator](old_NC * mask_NC, reference_NC * mask_NC))


def adapted_kl_coef(coef: float, kl: float, completions: int, algorithm: AlgorithmConfig) -> float:
    """Move β toward the one that holds KL at its target (arXiv 1909.08593, section 2.2)."""
    if not algorithm.kl_target:
        return coef
    error = min(max(kl / algorithm.kl_target - 1, -0.2), 0.2)
    return coef * (1 + error * min(completions / algorithm.kl_horizon, 1))


def token_weights(mask_NC: np.ndarray, aggregation: str) -> np.ndarray:
    """Share one update's loss among its tokens. Masked completions leave the denominator too."""
    lengths_N1 = mask_NC.sum(axis=1, keepdims=True)
    completions = np.count_nonzero(lengths_N1)
    denominator = {
        "token_mean": lengths_N1.sum(),
        "sequence_mean": lengths_N1 * completions,
        "constant": completions * mask_NC.shape[1],
    }[aggregation]
    return np.asarray(mask_NC / np.maximum(denominator, 1), np.float32)
