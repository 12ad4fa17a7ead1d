"""Advantages, as jitted pure functions that need nothing but JAX.

`rewards`, `group_ids` and `valid` have one entry per sample. Group ids are any 32-bit integers in
any order. An invalid sample gets 0 and takes no part, whatever its reward holds. Rewards that
differ only by rounding, as 0.1 + 0.2 and 0.3 do, are a tie.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

__all__ = [
    "decoupled_advantages", "gae", "group_advantages", "informative", "leave_one_out_advantages"
]  # fmt: skip
_ROUNDING = 2.0**-22
"""As a share of a float32's size, this is two to four of its last places."""
_CANCELLED = 1e-12
"""What is left of a sum that should be 0, such as 0.1 + 0.2 − 0.3, is less."""


class _Moments(NamedTuple):
    """Each sample's view of its group's members."""

    size: jax.Array
    centred: jax.Array
    squares: jax.Array
    varied: jax.Array


def _are_apart(least: Any, most: Any) -> Any:
    return most - least > _ROUNDING * (abs(least) + abs(most)) / 2 + _CANCELLED


def is_tie(rewards: Iterable[float]) -> bool:
    """Tell, with no device, whether the functions below would take these rewards for equal."""
    rewards_N = np.fromiter(rewards, np.float32)
    return not (len(rewards_N) and _are_apart(rewards_N.min(), rewards_N.max()))


def _deviation(squares: jax.Array, count: jax.Array) -> jax.Array:
    """Give √(squares / (count − 1)). The root is not taken at 0, where its slope is infinite."""
    variance = squares / jnp.maximum(count - 1, 1)
    return jnp.where(variance > 0, jnp.sqrt(jnp.where(variance > 0, variance, 1)), 0)


def _inputs(
    rewards: ArrayLike, group_ids: ArrayLike, valid: ArrayLike | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Check the shapes, and renumber the groups from 0."""
    rewards_N, ids_N = jnp.asarray(rewards), jnp.asarray(group_ids)
    valid_N = jnp.ones(rewards_N.shape, bool) if valid is None else jnp.asarray(valid, bool)
    if rewards_N.ndim != 1 or not rewards_N.shape == ids_N.shape == valid_N.shape:
        raise ValueError(
            "rewards, group_ids and valid must be vectors of one length, not of shapes "
            f"{rewards_N.shape}, {ids_N.shape} and {valid_N.shape}"
        )
    rewards_N = rewards_N.astype(jnp.promote_types(rewards_N.dtype, jnp.float32))
    return rewards_N, jnp.searchsorted(jnp.sort(ids_N), ids_N), valid_N


def _moments(rewards_N: jax.Array, group_N: jax.Array, member_N: jax.Array) -> _Moments:
    def total(values_N: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(jnp.where(member_N, values_N, 0), group_N, len(group_N))[group_N]

    def least(values_N: jax.Array) -> jax.Array:
        members_N = jnp.where(member_N, values_N, jnp.inf)
        return jax.ops.segment_min(members_N, group_N, len(group_N))[group_N]

    fixed_N = jax.lax.stop_gradient(rewards_N)
    least_N, most_N = least(fixed_N), -least(-fixed_N)
    varied_N = _are_apart(least_N, most_N)
    # Measuring from the least reward keeps sums small. In a tie each is measured from itself.
    above_N = jnp.where(member_N, rewards_N - jnp.where(varied_N, least_N, fixed_N), 0)
    count_N = total(jnp.ones_like(above_N))
    centred_N = jnp.where(member_N, above_N * count_N - total(above_N), 0) / jnp.maximum(count_N, 1)
    return _Moments(count_N, centred_N, total(centred_N**2), varied_N)


@jax.jit
def informative(
    rewards: ArrayLike, group_ids: ArrayLike, valid: ArrayLike | None = None
) -> jax.Array:
    """Tell for each sample whether its group has valid rewards that are no tie."""
    return _moments(*_inputs(rewards, group_ids, valid)).varied


@jax.jit
def group_advantages(
    rewards: ArrayLike,
    group_ids: ArrayLike,
    valid: ArrayLike | None = None,
    *,
    scale: bool = True,
    epsilon: float = 1e-6,
) -> jax.Array:
    """Compute (r − group mean) / (group deviation + ε), as in GRPO (arXiv 2402.03300).

    The deviation divides by n − 1. A tie gets exactly 0.
    """
    group = _moments(*_inputs(rewards, group_ids, valid))
    deviation_N = _deviation(group.squares, group.size)
    return group.centred / jnp.where(group.varied & scale, deviation_N + epsilon, 1)


@jax.jit
def leave_one_out_advantages(
    rewards: ArrayLike,
    group_ids: ArrayLike,
    valid: ArrayLike | None = None,
    *,
    scale: bool = False,
    epsilon: float = 1e-6,
) -> jax.Array:
    """Compute r − the mean of the group's other rewards, as in RLOO (arXiv 2402.14740).

    With `scale`, divide by the others' deviation + ε, unless they are a tie or only one.
    """
    rewards_N, group_N, valid_N = _inputs(rewards, group_ids, valid)
    group = _moments(rewards_N, group_N, valid_N)
    advantages_N = group.centred * group.size / jnp.maximum(group.size - 1, 1)

    # Taking a sample's share out of the sum of squares cancels badly only for the sample farthest
    # from the mean, so that one's others are summed afresh.
    size = len(group_N)
    distance_N, index_N = jnp.abs(group.centred), jnp.arange(size)
    is_far_N = valid_N & (distance_N == jax.ops.segment_max(distance_N, group_N, size)[group_N])
    farthest_N = jax.ops.segment_min(jnp.where(is_far_N, index_N, size), group_N, size)[group_N]
    rest = _moments(rewards_N, group_N, valid_N & (index_N != farthest_N))
    squares_N = jnp.where(
        index_N == farthest_N, rest.squares, group.squares - group.centred * advantages_N
    )
    others_vary_N = jnp.where(index_N == farthest_N, rest.varied, group.varied & (group.size > 2))
    deviation_N = _deviation(squares_N, group.size - 1)
    return advantages_N / jnp.where(others_vary_N & scale, deviation_N + epsilon, 1)


@jax.jit
def decoupled_advantages(
    rewards: ArrayLike,
    group_ids: ArrayLike,
    valid: ArrayLike | None = None,
    *,
    weights: ArrayLike = 1.0,
    epsilon: float = 1e-6,
) -> jax.Array:
    """Normalize each reward function by itself, as in GDPO (arXiv 2601.05242).

    `rewards` has a column for each function, with NaN where it gave none. Each column becomes
    `group_advantages` among the samples that it scored. Their sum by `weights` is whitened over the
    batch. So a reward of 0 or 1 counts as much as one of 0 to 100.
    """
    rewards_NF = jnp.asarray(rewards, float)
    if rewards_NF.ndim != 2:
        raise ValueError(f"rewards must have a column for each function, not {rewards_NF.shape}")
    valid_N = _inputs(rewards_NF[:, 0], group_ids, valid)[2]
    scored_NF = valid_N[:, None] & ~jnp.isnan(rewards_NF)
    each = jax.vmap(partial(group_advantages, epsilon=epsilon), (1, None, 1), 1)
    summed_N = (each(rewards_NF, group_ids, scored_NF) * jnp.asarray(weights)).sum(axis=1)
    # The mean is 0 already. Taking its rounding away would spoil the exact 0 of a tie.
    return summed_N / (_deviation((summed_N**2).sum(), scored_NF.any(axis=1).sum()) + epsilon)


@jax.jit
def whiten(values: jax.Array, mask: jax.Array, epsilon: float = 1e-6) -> jax.Array:
    """Shift and scale the masked values to mean 0 and deviation 1; the rest become 0."""
    count = mask.sum()
    centred = jnp.where(mask, values - jnp.where(mask, values, 0).sum() / jnp.maximum(count, 1), 0)
    return centred / (_deviation((centred**2).sum(), count) + epsilon)


@jax.jit
def gae(
    rewards: ArrayLike, values: ArrayLike, mask: ArrayLike, *, gamma: float, lam: float
) -> tuple[jax.Array, jax.Array]:
    """Compute generalized advantage estimates and returns, each [N, T] (arXiv 1506.02438).

    A_t = δ_t + γλ A_{t+1}, with δ_t = r_t + γ V_{t+1} − V_t. Masked positions get 0 and are
    stepped over, wherever they are. The value after the last unmasked position is 0.
    """
    Pair = tuple[jax.Array, jax.Array]

    def step(later: Pair, now: tuple[jax.Array, ...]) -> tuple[Pair, Pair]:
        (later_advantage_N, later_value_N), (reward_N, value_N, live_N) = later, now
        advantage_N = reward_N + gamma * (later_value_N + lam * later_advantage_N) - value_N
        pick: Callable[..., Any] = partial(jnp.where, live_N)
        carried = pick(advantage_N, later_advantage_N), pick(value_N, later_value_N)
        return carried, (pick(advantage_N, 0), pick(advantage_N + value_N, 0))

    rewards_TN, values_TN = (jnp.asarray(array, float).T for array in (rewards, values))
    zeros_N = jnp.zeros(rewards_TN.shape[1:])
    columns = rewards_TN, values_TN, jnp.asarray(mask, bool).T
    results: Pair = jax.lax.scan(step, (zeros_N, zeros_N), columns, reverse=True)[1]
    return results[0].T, results[1].T
