"""Per-token losses, as jitted pure functions. T counts tokens and K a looped model's loops.

Callers zero the log-probabilities of padding first, so that no `exp` here can overflow on it.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np


@jax.jit
def k1(logprobs_T: jax.Array, reference_T: jax.Array) -> jax.Array:
    """Estimate KL(policy ‖ reference) per token: −d, with d = log ref − log policy.

    The three estimators are from John Schulman's note "Approximating KL Divergence" (2020).
    """
    return logprobs_T - reference_T


@jax.jit
def k2(logprobs_T: jax.Array, reference_T: jax.Array) -> jax.Array:
    """Estimate KL(policy ‖ reference) per token: d² / 2."""
    return (reference_T - logprobs_T) ** 2 / 2


@jax.jit
def k3(logprobs_T: jax.Array, reference_T: jax.Array) -> jax.Array:
    """Estimate KL(policy ‖ reference) per token: exp(d) − d − 1 (arXiv 2402.03300)."""
    return jnp.expm1(reference_T - logprobs_T) - (reference_T - logprobs_T)


KL_ESTIMATORS = {"k1": k1, "k2": k2, "k3": k3}


@jax.jit
def clipped(
    ratio_T: jax.Array, advantages_T: jax.Array, low: float, high: float, dual: float | None = None
) -> jax.Array:
    """PPO's loss: −min(ρA, clip(ρ, 1 − low, 1 + high) A) (arXiv 1707.06347).

    With `dual`, a negative advantage costs at most −dual × A (arXiv 1912.09729).
    """
    # At a bound, jnp.clip would halve the gradient. The first update of a step has ρ = 1 exactly.
    least_T = jnp.where(advantages_T >= 0, -jnp.inf, 1 - low)
    most_T = jnp.where(advantages_T >= 0, 1 + high, jnp.inf if dual is None else dual)
    bounded_T = jnp.where(ratio_T < least_T, least_T, jnp.where(ratio_T > most_T, most_T, ratio_T))
    return -bounded_T * advantages_T


@partial(jax.jit, static_argnames="mean")
def over_sequence(
    values_T: jax.Array, sequence_T: jax.Array, mask_T: jax.Array, mean: bool
) -> jax.Array:
    """Give each token the sum, or the mean, of its sequence's values within the mask."""
    total = partial(jax.ops.segment_sum, segment_ids=sequence_T, num_segments=len(sequence_T))
    found_S = total(jnp.where(mask_T, values_T, 0))
    if mean:
        found_S /= jnp.maximum(total(mask_T * 1.0), 1)
    return found_S[sequence_T]


@jax.jit
def sequence_ratio(log_ratio_T: jax.Array, sequence_T: jax.Array, mask_T: jax.Array) -> jax.Array:
    """GSPO's ratio: exp of the mean log-ratio over each token's sequence (arXiv 2507.18071)."""
    return jnp.exp(over_sequence(log_ratio_T, sequence_T, mask_T, mean=True))


@jax.jit
def cispo(
    ratio_T: jax.Array, advantages_T: jax.Array, logprobs_T: jax.Array, high: float
) -> jax.Array:
    """CISPO's loss: −stop_gradient(min(ρ, 1 + high)) A log p (arXiv 2506.13585)."""
    return -jax.lax.stop_gradient(jnp.minimum(ratio_T, 1 + high)) * advantages_T * logprobs_T


@jax.jit
def dppo_dropped(
    logprobs_T: jax.Array, engine_T: jax.Array, advantages_T: jax.Array, low: float, high: float
) -> tuple[jax.Array, jax.Array]:
    """The tokens that DPPO drops: q − p > low where A < 0, and p − q > high where A > 0.

    p is the policy's probability and q the engine's (arXiv 2602.04879). A token may thus go from
    0.001 to 0.1, which PPO would stop at 0.0012, but not from 0.9 to 0.6.
    """
    change_T = jnp.exp(logprobs_T) - jnp.exp(engine_T)
    return (change_T < -low) & (advantages_T < 0), (change_T > high) & (advantages_T > 0)


@jax.jit
def dppo(ratio_T: jax.Array, advantages_T: jax.Array, dropped_T: jax.Array) -> jax.Array:
    """DPPO's loss: −ρA, or 0 where `dppo_dropped`. Times its importance weight, ρ is p / q."""
    return jnp.where(dropped_T, 0, -ratio_T * advantages_T)


@jax.jit
def sapo(
    ratio_T: jax.Array, advantages_T: jax.Array, positive: float, negative: float
) -> jax.Array:
    """SAPO's loss: −A (4 / τ) sigmoid(τ (ρ − 1)), a smooth clip (arXiv 2511.20347).

    τ is `positive` where A > 0, and otherwise `negative`. At ρ = 1 the gradient is PPO's.
    """
    temperature_T = jnp.where(advantages_T > 0, positive, negative)
    return -advantages_T * 4 / temperature_T * jax.nn.sigmoid(temperature_T * (ratio_T - 1))


@jax.jit
def rltt(logprobs_KT: jax.Array, weights_KT: jax.Array, advantages_T: jax.Array) -> jax.Array:
    """RLTT's loss: −A Σ_k w_k log P_k, which credits every loop (arXiv 2602.10520)."""
    return -advantages_T * (jax.lax.stop_gradient(weights_KT) * logprobs_KT).sum(0)


@jax.jit
def exit_distribution(gates_KT: jax.Array) -> jax.Array:
    """The chance to leave after loop k: λ_k Π_{s<k} (1 − λ_s). The last loop takes the rest.

    It is Ouro's exit distribution (arXiv 2510.25741).
    """
    first_1T = jnp.ones_like(gates_KT[:1])
    reached_KT = jnp.concatenate([first_1T, jnp.cumprod(1 - gates_KT[:-1], axis=0)])
    return reached_KT * gates_KT.at[-1].set(1)


@jax.jit
def importance_weights(log_weight_T: jax.Array, cap: float) -> jax.Array:
    """Truncated importance sampling: min(w, cap) for w = p_learner / p_engine, without gradient.

    It is the truncation of V-trace (arXiv 1802.01561).
    """
    return jax.lax.stop_gradient(jnp.minimum(jnp.exp(log_weight_T), cap))


@jax.jit
def value_loss(
    values_T: jax.Array, old_values_T: jax.Array, returns_T: jax.Array, clip: float
) -> jax.Array:
    """Half the larger squared error of the value, and of the value kept near the old one.

    This is the value clipping of PPO's first implementation (arXiv 2005.12729, section 3).
    """
    near_T = jnp.clip(values_T, old_values_T - clip, old_values_T + clip)
    return jnp.maximum((values_T - returns_T) ** 2, (near_T - returns_T) ** 2) / 2


@jax.jit
def preference(margins: jax.Array | np.ndarray) -> jax.Array:
    """Bradley and Terry's loss of pairs: −log σ(the chosen side's score − the rejected one's)."""
    return -jax.nn.log_sigmoid(margins)
