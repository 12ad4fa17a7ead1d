"""Records to rows: which column is the prompt, and which the answer."""

import inspect
import json
import logging
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from grpojax.chat.embedded import Padded, shows_padding
from grpojax.chat.media import refuse_media
from grpojax.chat.messages import read_prompt, text_of
from grpojax.config.functions import load_function
from grpojax.config.mixture import Source, sources_of
from grpojax.config.sections import DataConfig
from grpojax.data import images, sources
from grpojax.data.conversations import FORMAT_FIELDS, usual_columns
from grpojax.data.files import MAX_NESTING, MAX_ROW_CHARACTERS, TOO_LARGE
from grpojax.data.tables import Cells, plain_name
from grpojax.errors import Refusal
from grpojax.runtime.masking import describe
from grpojax.runtime.plain_data import copied, digest
from grpojax.types import Row

PROMPT_FIELDS = ("prompt", "messages", "question", "problem")
ANSWER_FIELDS = ("answer", "ground_truth", "reward_model.ground_truth", "solution")
_OTHER_FIELDS = ("completion", "data_source", "extra_info", "reward_model", "chosen", "rejected")
_TEMPLATE_FIELDS = (
    *("system", "system_prompt", "tools", "functions", "chat_template_kwargs", "enable_thinking"),
)
_FLOAT = re.compile(r"-?[0-9]+(\.[0-9]+)?(e[+-][0-9]+)?")
log = logging.getLogger(__name__)


class Found(NamedTuple):
    """A record after the transform, which leaves no `columns` of one that it drops.

    Its `kind` tells a table's `Cells`, and Arrow's `Padded`. Images' paths begin at its `folder`.
    """

    origin: str
    folder: Path
    columns: dict[str, Any] | None
    source: str | None
    kind: type
    size: int


def read_rows(named: Any, key: str, data: DataConfig, needs_prompt: bool = True) -> list[Row]:
    """Read every row into memory, or refuse the first bad one by its file and line."""
    found = found_in(named, key, data, Counter())
    return [row_of(one, data, needs_prompt) for one in found if one.columns is not None]


def found_in(named: Any, key: str, data: DataConfig, dropped: Counter[str]) -> Iterator[Found]:
    """Yield the records. The transform sees all, in order, so it may keep what it has seen.

    `dropped` counts, under `key`, those for which it gives None.
    """
    for source in sources_of(named, key):
        total, kept, where = 0, 0, f"{key} ({source.name})" if source.name else key
        for found in _read(source, key, data):
            total, kept = total + 1, kept + (found.columns is not None)
            yield found
        if not kept:
            reason = ": data.transform returned None for all, which drops a row" if total else ""
            raise Refusal(f"{where} has no rows{reason}.")
        if kept < total:
            log.warning("%s: data.transform dropped %d of %d rows.", where, total - kept, total)
        dropped[key] += total - kept


def _read(source: Source, key: str, data: DataConfig) -> Iterator[Found]:
    transform = load_function(data.transform, "data.transform") if data.transform else None
    if transform and source.name and "source" in list(inspect.signature(transform).parameters)[1:]:
        transform = partial(transform, source=source.name)
    known = (*PROMPT_FIELDS, *ANSWER_FIELDS, *_OTHER_FIELDS, data.prompt_field, data.answer_field)
    header_names = {plain_name(name) for name in (*known, *FORMAT_FIELDS)} - {"auto"}
    for origin, record, folder in sources.records(source.source, key, header_names):
        try:
            columns = _columns(record, known)
            if (size := _size(record, 1)) > MAX_ROW_CHARACTERS:
                raise ValueError(f"{TOO_LARGE}.")
            kept = (_transformed(columns, transform) or None) if transform else columns
        except ValueError as problem:
            raise Refusal(f"{origin}: {problem}") from None
        yield Found(origin, folder, kept, source.name, type(record), size)


def row_of(
    found: Found, data: DataConfig, needs_prompt: bool = True, for_environment: bool = False
) -> Row:
    """Check a record. `for_environment`, a prompt may be blank, and any column tells rows apart."""
    assert found.columns is not None
    try:
        columns = _completed(found.columns, data.prompt_field == "auto" and not for_environment)
        is_padded = found.kind is Padded or shows_padding(columns)
        named = _prompt_field(columns, data.prompt_field, needs_prompt and not for_environment)
        field, asked = (named, look_up(columns, named)) if named else ("prompt", "")
        changed, pictures = images.marked(columns, field, asked, found.folder)
        asked, columns = changed.get(field, asked), columns | changed
        prompt = read_prompt(asked, field, for_environment or not named, is_padded)
        answer = _answer(columns, data.answer_field, found.kind is Cells)
        if needs_prompt:
            refuse_media(columns)
    except ValueError as problem:
        raise Refusal(f"{found.origin}: {problem}") from None
    name = found.source or str(columns.get("data_source") or "") or None
    row_id = digest(columns if for_environment else [prompt, answer])[:16]
    return Row(row_id, found.origin, prompt, answer, columns, name, is_padded, pictures=pictures)


@lru_cache(maxsize=1024)
def _column_name(name: str, known: tuple[str, ...]) -> str:
    return next((field for field in known if plain_name(field) == plain_name(name)), name.strip())


def _columns(record: Any, known: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(record, Mapping):
        raise ValueError(f"a row must be an object with named fields, not {record!r:.60}.")
    columns = {_column_name(str(name), known): value for name, value in record.items()}
    if len(columns) < len(record):
        raise ValueError(f"two of the fields {list(record)} differ only in case or spaces.")
    return columns


def _size(value: Any, depth: int) -> int:
    if depth > MAX_NESTING:
        raise ValueError(f"nested over {MAX_NESTING} levels deep.")
    if isinstance(value, str | bytes):
        return len(value)
    if hasattr(value, "getpixel"):  # PIL's images have that.
        return int(value.width * value.height)
    if isinstance(value, Mapping):
        value = list(value.values())
    return 1 + sum(_size(item, depth + 1) for item in value) if isinstance(value, list) else 1


def _transformed(columns: dict[str, Any], transform: Callable[..., Any]) -> dict[str, Any]:
    """Update a row with what the transform returns, as `Dataset.map` does. None leaves nothing."""
    try:
        columns = copied(columns)  # It may edit them in place, and they may be the caller's.
        changes = transform(columns)
    except Exception as error:
        raise ValueError(f"data.transform raised {describe(error)}") from None
    if changes is None:
        return {}
    if not isinstance(changes, Mapping):
        raise ValueError(f"data.transform must return a dict or None, not {changes!r:.60}.")
    return {**columns, **changes}


def _completed(columns: dict[str, Any], finds_format: bool) -> dict[str, Any]:
    """Add the usual names of what a row has under others."""
    respelled = {_column_name(str(name), _TEMPLATE_FIELDS): x for name, x in columns.items()}
    columns |= {name: respelled[name] for name in _TEMPLATE_FIELDS if name in respelled}
    if isinstance(parts := columns.get("system"), list) and all(isinstance(x, dict) for x in parts):
        with suppress(ValueError):  # Anthropic's format has text parts there. Others are data.
            columns["system"] = text_of(parts, "'system'") if parts else parts
    if finds_format and not columns.keys() & PROMPT_FIELDS:
        return usual_columns(columns) | columns
    return columns


def look_up(columns: Mapping[str, Any], field: str) -> Any:
    """Give a column, or what a dotted name finds inside one, or None."""
    if field in columns:
        return columns[field]
    head, _, rest = field.partition(".")
    inner = columns.get(head)
    return look_up(inner, rest) if rest and isinstance(inner, Mapping) else None


def _prompt_field(columns: Mapping[str, Any], field: str, is_needed: bool) -> str:
    if field == "auto":
        present = [name for name in PROMPT_FIELDS if name in columns]
        if not present and not is_needed:
            return ""
        if "prompt" not in present and len(present) != 1:
            problem = f"{' and '.join(present)} could each be" if present else "no field is"
            raise ValueError(
                f"{problem} the prompt. Set data.prompt_field to one of {list(columns)!s:.300}."
            )
        field = present[0]
    return field


def _answer(columns: Mapping[str, Any], field: str, from_table: bool) -> str | None:
    """Give the answer as text, the same for 18, 18.0 and "18"."""
    found = (look_up(columns, name) for name in (ANSWER_FIELDS if field == "auto" else [field]))
    value = next((value for value in found if value is not None and value != ""), None)
    if value is None and field != "auto":
        raise ValueError(f"data.answer_field {field!r} is missing or empty in {list(columns)}.")
    if from_table and isinstance(value, str):
        value = value.strip()
        if _FLOAT.fullmatch(value) and repr(float(value)) == value:  # "3.10" and "007" are text.
            value = float(value)
    if isinstance(value, float):
        if not math.isfinite(value):
            raise ValueError(f"the answer is {value}.")
        return str(int(value)) if value.is_integer() else format(Decimal(repr(value)), "f")
    if isinstance(value, list | Mapping):
        return json.dumps(value, sort_keys=True, ensure_ascii=False, default=str)
    return None if value is None else str(value)
