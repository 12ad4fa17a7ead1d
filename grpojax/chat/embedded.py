"""Lists and objects inside a row: those that were saved as text, and those that Arrow padded."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from grpojax.runtime.python_text import literal


class Padded(dict[str, Any]):
    """A row that came through Arrow, which gives each object every key that any of them has."""


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise KeyError(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return found


STRICT_JSON = json.JSONDecoder(object_pairs_hook=_unique)
"""Raises KeyError with any key that an object has twice, where `json.loads` keeps the last."""


def parsed(text: str, what: str) -> Any:
    """Read a value that was written as JSON or as Python prints it, or raise ValueError."""
    for parse in (STRICT_JSON.decode, literal):
        try:
            return parse(text.strip())
        except KeyError:
            raise ValueError(f"{what} repeats a key: {text!r:.60}.") from None
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise ValueError(f"{what} is written as text, and is not JSON or Python: {text!r:.60}.")


def parsed_if_possible(value: Any) -> Any:
    """Read a text that holds a list or an object. Give anything else as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError):
            return parsed(value, "it")
    return value


def without_nulls(value: Any) -> Any:
    """Undo Arrow's padding, at every depth."""
    if isinstance(value, Mapping):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def shows_padding(columns: Mapping[str, Any]) -> bool:
    """Tell a row that went through Arrow before it was saved as JSON, by a null that nobody means.

    That is a parameter without a schema, or an argument that its tool does not have. Where a row
    lists no tools, it is a user's `tool_calls`.
    """
    inner = list(_objects([columns.get(name) for name in ("prompt", "messages", "completion")]))
    tools = list(_objects(parsed_if_possible(columns.get("tools"))))
    if not tools:
        return any(x.get("role") == "user" and x.get("tool_calls", 0) is None for x in inner)
    if any(None in _part(one, "properties").values() for one in tools):
        return True
    known = {str(x.get("name")): _part(_part(x, "parameters"), "properties") for x in tools}
    return any(
        value is None and key not in known.get(str(call.get("name")), [key])
        for call in inner
        for key, value in _part(call, "arguments").items()
    )


def _objects(value: Any) -> Iterator[Mapping[str, Any]]:
    if isinstance(value, Mapping):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _objects(item)


def _part(whole: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    return part if isinstance(part := whole.get(key), Mapping) else {}
