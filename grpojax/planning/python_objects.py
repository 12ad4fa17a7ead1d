"""Functions and rows that Python passes as objects, and the config that stands for them."""

import os
from collections import UserList
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from grpojax.config.functions import FROM_PYTHON
from grpojax.config.loading import load
from grpojax.config.mixture import is_entry, sources_of
from grpojax.config.paths import FUNCTION_KEYS
from grpojax.config.schema import Config
from grpojax.data import sources
from grpojax.types import Row

ConfigSource = str | os.PathLike[str] | Config | Mapping[str, Any]
GivenRows = Iterable[Mapping[str, Any]]
Entry = Callable[..., Any] | str | Mapping[str, Any]
Factory = Callable[..., Any] | str
_TAKE_FUNCTIONS = {
    *("data.transform", "environment.tools", "environment.factory", "environment.agent"),
    *(key + inner for key in FUNCTION_KEYS for inner in ("", ".function")),
}


@dataclass(frozen=True)
class PythonObjects:
    """`rewards` maps a place in `config.rewards` to its function.

    `others` maps what the config says in place of any other function to that. `validation_rows`
    have been read and transformed already.
    """

    rewards: Mapping[int, Callable[..., Any]] = field(default_factory=dict)
    others: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    train: Any = None
    validation: Any = None
    validation_rows: list[Row] | None = None


def load_with_objects(
    config: ConfigSource,
    changes: Mapping[str, Any],
    train: GivenRows | None,
    validation: GivenRows | None,
) -> tuple[Config, PythonObjects]:
    """Load a config in which functions and rows may be objects, and take those out of it."""
    rows = {"train": _as_rows(train), "validation": _as_rows(validation)}
    in_memory = {f"data.{key}": sources.IN_MEMORY for key in rows if rows[key] is not None}
    objects: dict[str, Callable[..., Any]] = {}
    loaded = load(_named(config, "", objects), _named({**changes, **in_memory}, "", objects))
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
    return loaded, PythonObjects(functions, objects, rows["train"], rows["validation"])


def _as_rows(given: Any) -> Any:
    """In a config, `[{"task": "sums"}]` names data. Any iterable but a list is always rows."""
    if not isinstance(given, list | tuple) or not all(isinstance(x, Mapping) for x in given):
        return given
    is_mixture = any(is_entry(x) and sources.holds_rows(x["source"]) for x in given)
    return given if is_mixture else UserList(given)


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
