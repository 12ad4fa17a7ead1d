"""`grpojax.train`."""

import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from grpojax.config.functions import FROM_PYTHON
from grpojax.config.loading import load
from grpojax.config.schema import Config
from grpojax.data import sources
from grpojax.planning.plan import PythonObjects
from grpojax.training.start import Result, start

Rows = Iterable[Mapping[str, Any]]
RewardEntry = Callable[..., Any] | str | Mapping[str, Any]


def train(
    config: str | os.PathLike[str] | Config | Mapping[str, Any],
    *,
    rewards: Sequence[RewardEntry] | None = None,
    overrides: Mapping[str, Any] | None = None,
    data: Rows | None = None,
    validation: Rows | None = None,
) -> Result:
    """Train, or resume, as `grpojax train` does.

    Args:
        config: A YAML file, a recipe's name, a Config, or a dictionary like the file.
        rewards: Replaces the config's. Each is a function, a name, or a dictionary as in the file,
            whose `function` may be a function.
        overrides: Values for dotted keys.
        data: Training rows in memory, such as a list of dicts or a `datasets.Dataset`.
        validation: Validation rows in memory.

    Raises:
        Refusal: The input cannot be used.
        RunFailure: The run could not go on.
    """
    started, changes = time.monotonic(), dict(overrides or {})
    functions = {}
    if rewards is not None:
        entries = [
            dict(entry) if isinstance(entry, Mapping) else {"function": entry} for entry in rewards
        ]
        for number, entry in enumerate(entries):
            if callable(function := entry.get("function")):
                functions[number] = function
                named = getattr(function, "func", function)  # A partial has no name of its own.
                entry["function"] = (
                    f"{FROM_PYTHON}:{getattr(named, '__name__', type(named).__name__)}"
                )
        changes["rewards"] = entries
    rows = {"train": data, "validation": validation}
    loaded = load(
        config,
        changes | {f"data.{key}": sources.IN_MEMORY for key in rows if rows[key] is not None},
    )
    for key in rows:
        if sources.holds_rows(named := getattr(loaded.data, key)):
            rows[key] = named
        if rows[key] is not None:
            loaded = loaded.changed("data", **{key: sources.IN_MEMORY})
    return start(loaded, PythonObjects(functions, **rows), started)
