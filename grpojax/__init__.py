"""Reinforcement learning for Hugging Face language models, in JAX.

The names load on first use, so that importing the package costs nothing and needs no JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from grpojax.config.schema import Config
    from grpojax.environments.environment import Environment
    from grpojax.errors import Refusal, RunFailure
    from grpojax.training.api import Result, train
    from grpojax.training.evaluation import evaluate
    from grpojax.training.own_loop.datum import Datum
    from grpojax.training.own_loop.trainer import Trainer

__version__ = "0.1.0"
__all__ = [
    "Config",
    "Datum",
    "Environment",
    "Refusal",
    "Result",
    "RunFailure",
    "Trainer",
    "evaluate",
    "train",
]

_HOMES = {
    "Config": "config.schema",
    "Datum": "training.own_loop.datum",
    "Environment": "environments.environment",
    "Refusal": "errors",
    "Result": "training.api",
    "RunFailure": "errors",
    "Trainer": "training.own_loop.trainer",
    "evaluate": "training.evaluation",
    "train": "training.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'grpojax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"grpojax.{_HOMES[name]}"), name)
