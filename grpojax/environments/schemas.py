"""Tools as chat templates take them: JSON schemas, from a function or from a row's column."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any
from unittest.mock import patch

from grpojax.data.messages import without_nulls
from grpojax.errors import Refusal
from grpojax.samples import Row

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


def name_of(schema: Mapping[str, Any]) -> str:
    """Give a tool's name, with or without the `function` around it."""
    return str(schema.get("function", schema)["name"])


def row_schemas(row: Row) -> list[Schema]:
    """Give the tools in a row's `tools` column. A column of anything else is only data."""
    found = row.columns.get("tools")
    if isinstance(found, str):
        with suppress(ValueError, RecursionError):
            found = json.loads(found)
    if isinstance(found, str) and found.lstrip().startswith("[{") and "parameters" in found:
        raise Refusal(f"{row.origin}: `tools` holds schemas written as text, which is not JSON.")
    listed = without_nulls(found) if isinstance(found, list) else []
    return listed if all(map(_is_schema, listed)) else []


def _is_schema(value: Any) -> bool:
    inner = value.get("function", value) if isinstance(value, Mapping) else None
    is_named = isinstance(inner, Mapping) and isinstance(inner.get("name"), str)
    return is_named and bool({"function", "parameters", "description"} & value.keys())
