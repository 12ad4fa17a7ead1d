"""`grpojax.train`."""

import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from grpojax.config.functions import FROM_PYTHON
from grpojax.config.loading import load
from grpojax.config.mixture import sources_of
from grpojax.config.paths import FUNCTION_KEYS
from grpojax.config.schema import Config
from grpojax.data import sources
from grpojax.planning.python_objects import PythonObjects
from grpojax.training.start import Result, start

Rows = Iterable[Mapping[str, Any]]
Entry = Callable[..., Any] | str | Mapping[str, Any]
Factory = Callable[[], Any] | str
_TAKE_FUNCTIONS = {
    *("data.transform", "environment.tools", "environment.factory"),
    *(key + inner for key in FUNCTION_KEYS for inner in ("", ".function")),
}


def train(
    config: str | os.PathLike[str] | Config | Mapping[str, Any],
    *,
    rewards: Sequence[Entry] | None = None,
    overrides: Mapping[str, Any] | None = None,
    data: Rows | None = None,
    validation: Rows | None = None,
    advantage: Entry | None = None,
    loss: Entry | None = None,
    callbacks: Sequence[Entry] | None = None,
    tools: Sequence[Callable[..., Any] | str] | None = None,
    environment_factory: Factory | Mapping[str, Factory] | None = None,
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
    }
    rows = {"train": data, "validation": validation}
    changes = {**(overrides or {}), **{key: x for key, x in own.items() if x is not None}}
    changes |= {f"data.{key}": sources.IN_MEMORY for key in rows if rows[key] is not None}
    objects: dict[str, Callable[..., Any]] = {}
    loaded = load(_named(config, "", objects), _named(changes, "", objects))
    for key in rows:
        named = getattr(loaded.data, key)
        if any(sources.holds_rows(one.source) for one in sources_of(named, f"data.{key}")):
            rows[key] = named
        if rows[key] is not None:
            loaded = loaded.changed("data", **{key: sources.IN_MEMORY})

    # Rewards go by their place, as two that share a name are numbered only in the logs.
    functions = {
        n: objects[r.reference] for n, r in enumerate(loaded.rewards) if r.function in objects
    }
    entries = []
    for reward in loaded.rewards:
        name = _name_of(objects.pop(reward.reference)) if reward.function in objects else None
        entries.append(reward.model_copy(update={"function": name or reward.function}))
    loaded = loaded.model_copy(update={"rewards": entries})
    return start(
        loaded, PythonObjects(functions, objects, rows["train"], rows["validation"]), started
    )


def _name_of(function: Callable[..., Any]) -> str:
    named = getattr(function, "func", function)  # A partial has no name of its own.
    return f"{FROM_PYTHON}:{getattr(named, '__name__', type(named).__name__)}"


def _named(value: Any, key: str, objects: dict[str, Callable[..., Any]]) -> Any:
    """Copy part of a config with a reference in place of each function, and note what it means."""
    if callable(value) and key in _TAKE_FUNCTIONS:
        reference = _name_of(value)
        while reference in objects:
            reference += "'"
        objects[reference] = value
        return reference
    if key and not any(f"{name}.".startswith(f"{key}.") for name in _TAKE_FUNCTIONS):
        return value
    if isinstance(value, Mapping):
        return {name: _named(item, _inside(key, name), objects) for name, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [_named(item, key, objects) for item in value]
    return value


def _inside(key: str, name: str) -> str:
    """Extend a dotted key, leaving out the numbers of lists' items and the names of factories."""
    if key == "environment.factory":
        return key
    return ".".join(part for part in f"{key}.{name}".split(".") if part and not part.isdecimal())
