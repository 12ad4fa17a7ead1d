"""`grpojax.train`."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from grpojax.planning.python_objects import (
    ConfigSource,
    Entry,
    Factory,
    GivenRows,
    load_with_objects,
)
from grpojax.runtime.masking import masking_output
from grpojax.training.start import Result, start


def train(
    config: ConfigSource,
    *,
    rewards: Sequence[Entry] | None = None,
    overrides: Mapping[str, Any] | None = None,
    data: GivenRows | None = None,
    validation: GivenRows | None = None,
    advantage: Entry | None = None,
    loss: Entry | None = None,
    callbacks: Sequence[Entry] | None = None,
    tools: Sequence[Callable[..., Any] | str] | None = None,
    environment_factory: Factory | Mapping[str, Factory] | None = None,
    agent: Factory | Sequence[str] | None = None,
) -> Result:
    """Train, or resume, as `grpojax train` does.

    Args:
        config: A YAML file, a recipe's name, a Config, or a dictionary like the file.
        rewards: Replaces the config's. Each is a function, a name, or a dictionary as in the file,
            whose `function` may be a function.
        overrides: Values for dotted keys.
        data: Training rows in memory, such as a list of dicts or a `datasets.Dataset`.
        validation: Validation rows in memory.
        advantage: Replaces `algorithm.advantage`, in the forms that a reward may take.
        loss: Replaces `algorithm.loss`, likewise.
        callbacks: Replaces the config's, likewise.
        tools: Replaces `environment.tools`. Each is a function or a name.
        environment_factory: Replaces `environment.factory`: a class, or a dictionary of them.
        agent: Replaces `environment.agent`: a function, a name, or a command as a list of words.

    Raises:
        Refusal: The input cannot be used.
        RunFailure: The run could not go on.
    """
    started = time.monotonic()
    own = {
        "rewards": rewards,
        "algorithm.advantage": advantage,
        "algorithm.loss": loss,
        "callbacks": callbacks,
        "environment.tools": tools,
        "environment.factory": environment_factory,
        "environment.agent": agent,
    }
    changes = {**(overrides or {}), **{key: x for key, x in own.items() if x is not None}}
    with masking_output():
        return start(*load_with_objects(config, changes, data, validation), started)
