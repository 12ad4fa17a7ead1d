"""Tools as chat templates take them: JSON schemas, from a function or from a row's column."""

from collections.abc import Callable, Mapping
from typing import Any
from unittest.mock import patch

from grpojax.chat.embedded import parsed_if_possible, without_nulls
from grpojax.errors import Refusal
from grpojax.types import Row

Schema = dict[str, Any]


def schema_of(function: Callable[..., Any], key: str) -> Schema:
    """Have transformers read the type hints and the Google-style docstring."""
    from transformers.utils import chat_template_utils

    try:
        # It would import torch, wherever that is installed, to look for tensors among the hints.
        with patch.object(chat_template_utils, "is_torch_available", bool):
            return dict(chat_template_utils.get_json_schema(function))
    except Exception as error:
        name = getattr(function, "__qualname__", repr(function))
        raise Refusal(
            f"{key}: {name} cannot be shown to the model as a tool: {error}\nA tool needs type "
            "hints, and a docstring that describes each argument under `Args:`."
        ) from None


def tool_schema(name: str, description: str | None, parameters: Mapping[str, Any]) -> Schema:
    """Put a tool that is described elsewhere in the form that `schema_of` gives."""
    function = {"name": name, "description": description or "", "parameters": dict(parameters)}
    return {"type": "function", "function": function}


def name_of(schema: Mapping[str, Any]) -> str:
    """Give a tool's name, with or without the `function` around it."""
    return str(schema.get("function", schema)["name"])


def parameters_of(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Give the schemas of a tool's parameters, by their names."""
    function = schema.get("function", schema)
    described = function.get("parameters") or function.get("input_schema")
    properties = described.get("properties") if isinstance(described, Mapping) else None
    return dict(properties) if isinstance(properties, Mapping) else {}


def row_schemas(row: Row) -> list[Schema]:
    """Give the tools in a row's `tools` or `functions`. A column of anything else is only data."""
    for name in ("tools", "functions"):
        stored = row.columns.get(name)
        found = parsed_if_possible(stored)
        listed = [parsed_if_possible(x) for x in (found if isinstance(found, list) else [found])]
        if listed and all(map(_is_schema, listed)):
            has_padding = row.is_padded and listed == stored  # Text is never padded.
            return without_nulls(listed) if has_padding else _without_unset(listed)
        texts = (one.lstrip("[ \n") for one in listed if isinstance(one, str))
        if any(map(_is_schema, listed)) or any(x[:1] == "{" and "parameters" in x for x in texts):
            raise Refusal(f"{row.origin}: `{name}` holds schemas, and not all can be read as JSON.")
    return []


def _without_unset(schema: Any) -> Any:
    """In a schema, only `default` and `const` can be null. Any other null means "not set"."""
    if isinstance(schema, Mapping):
        return {
            key: item if key in ("default", "const") else _without_unset(item)
            for key, item in schema.items()
            if item is not None or key in ("default", "const")
        }
    return list(map(_without_unset, schema)) if isinstance(schema, list) else schema


def _is_schema(value: Any) -> bool:
    inner = value.get("function", value) if isinstance(value, Mapping) else None
    is_named = isinstance(inner, Mapping) and isinstance(inner.get("name"), str)
    return is_named and bool({"function", "parameters", "description"} & value.keys())
