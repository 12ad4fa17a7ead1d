"""AdamW, and the learning rate of each step."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from grpojax.config.schema import TrainConfig
from grpojax.models.tensors import Params

Adam = dict[str, Any]
"""Adam's `count`, `mu` and `nu` as a dictionary, so that checkpoints outlive optax's classes."""


def learning_rate(train: TrainConfig, step: int, planned_steps: int) -> float:
    """Give the rate of a step, counted from 1. It is above 0 from the first step to the last."""
    if step <= train.warmup_steps:
        return train.learning_rate * step / train.warmup_steps
    done = (step - 1 - train.warmup_steps) / (planned_steps - train.warmup_steps)
    shapes = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return train.learning_rate * shapes[train.schedule]


def fresh_adam(params: Params) -> Adam:
    """Start Adam's state."""
    return dict(optax.scale_by_adam().init(params)._asdict())


def adamw(
    train: TrainConfig,
    params: Params,
    adam: Adam,
    gradient: Params,
    norm: jax.Array,
    rate: jax.Array,
) -> tuple[Params, Adam]:
    """Clip a gradient whose global norm is `norm`, and take one step."""
    clip = (
        train.max_grad_norm / jnp.maximum(norm, train.max_grad_norm) if train.max_grad_norm else 1
    )
    optimizer = optax.adamw(rate, *train.betas, train.epsilon, weight_decay=train.weight_decay)
    state = optax.ScaleByAdamState(**adam), *optimizer.init(params)[1:]
    updates, state = optimizer.update(jax.tree.map(lambda g: g * clip, gradient), state, params)
    return optax.apply_updates(params, updates), dict(state[0]._asdict())
