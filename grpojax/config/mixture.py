"""Entries of `data.train` and `data.validation` that name and weigh a source."""

import difflib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from grpojax.errors import Refusal

_KEYS = "source", "name", "weight"


class Source(NamedTuple):
    """Anything that names or holds rows. Outside a mixture it has no name."""

    source: Any
    name: str | None = None
    weight: float | None = None


def is_entry(value: Any) -> bool:
    """Tell `{source, name, weight}`, even misspelt, from a row that has a `source` column."""
    if not (isinstance(value, Mapping) and "source" in value):
        return False
    return all(difflib.get_close_matches(str(key), _KEYS, cutoff=0.75) for key in value)


def sources_of(value: Any, key: str) -> list[Source]:
    """Split a mixture into its sources. Anything else is one source."""
    items = value if isinstance(value, list | tuple) else [value]
    if not any(map(is_entry, items)):
        return [Source(value)]
    found = [_source(item if is_entry(item) else {"source": item}, key) for item in items]
    names = [source.name for source in found]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise Refusal(f"{key}: two sources are named {repeated[0]!r}. Give each its own `name`.")
    return found


def check_weights(weights: Mapping[str, Any]) -> None:
    """Raise ValueError unless these can be shares."""
    for name, weight in weights.items():
        is_number = hasattr(weight, "__float__") and not isinstance(weight, bool)
        if not (is_number and 0 <= weight < math.inf):
            raise ValueError(
                f"the weight of {name} must be a number from 0 up, not {weight!r:.40}."
            )
    if not any(weights.values()):
        raise ValueError("every source has the weight 0.")


def _source(entry: Mapping[str, Any], key: str) -> Source:
    if unknown := [name for name in entry if name not in _KEYS]:
        raise Refusal(f"{key}: an entry has source, name and weight, and no {unknown[0]!r}.")
    source, name = entry["source"], entry.get("name")
    if sources_of(source, key)[0].name:
        raise Refusal(
            f"{key}: a named source cannot hold other named ones. List them side by side."
        )
    if name is None and isinstance(source, Mapping):
        name = source.get("hub") or source.get("name") or source.get("task")
    if name is None and isinstance(source, str | Path):
        name = Path(source).name.partition(".")[0]
    if not name or not isinstance(name, str) or name in ("validation", "rewards"):
        raise Refusal(f"{key}: give {source!r:.60} a `name` as text, other than {name!r}.")
    return Source(source, name, entry.get("weight"))
