"""AdamW (arXiv 1711.05101), after clipping the gradient's global norm."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax

from grpojax.models.tensors import Params

Adam = dict[str, Any]
"""Adam's `count`, `mu` and `nu` as a dictionary, so that checkpoints outlive optax's classes."""


@dataclass(frozen=True)
class AdamW:
    """The optimizer's settings, apart from the learning rate."""

    betas: tuple[float, float]
    epsilon: float
    weight_decay: float
    max_grad_norm: float | None


def fresh_adam(params: Params) -> Adam:
    """Start Adam's state."""
    return dict(optax.scale_by_adam().init(params)._asdict())


def adamw(
    settings: AdamW, params: Params, adam: Adam, gradient: Params, norm: jax.Array, rate: jax.Array
) -> tuple[Params, Adam]:
    """Clip a gradient whose global norm is `norm`, and take one step."""
    most = settings.max_grad_norm
    clip = most / jnp.maximum(norm, most) if most else 1
    optimizer = optax.adamw(
        rate, *settings.betas, settings.epsilon, weight_decay=settings.weight_decay
    )
    state = optax.ScaleByAdamState(**adam), *optimizer.init(params)[1:]
    updates, state = optimizer.update(jax.tree.map(lambda g: g * clip, gradient), state, params)
    return optax.apply_updates(params, updates), dict(state[0]._asdict())
