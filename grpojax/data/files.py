"""Reading JSON, JSONL, CSV, TSV and Parquet files into records that know where they stand."""

import csv
import gzip
import io
import json
import logging
import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from grpojax.errors import Refusal
from grpojax.text import decode

Record = tuple[str, Any]
"""Where a row stands, and what it holds."""

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
MAX_FILE_BYTES = 2**31
MAX_ROW_CHARACTERS = 2**22
MAX_NESTING = 32
_HEADER_SEARCH_ROWS = 20
_SPACE = re.compile(r"[\s\ufeff]*")
log = logging.getLogger(__name__)


def format_of(path: Path) -> str:
    """Give the suffix that names a file's format, under any `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def plain_name(name: str) -> str:
    """Spell a column's name without its case and spaces."""
    return "_".join(name.lower().split())


def read(path: Path, prompt_names: Collection[str]) -> Iterator[Record]:
    """Yield a file's rows. `prompt_names` tells a table's header from a title above it."""
    suffix = format_of(path)
    if suffix not in SUFFIXES:
        raise Refusal(
            f"{path}: the name must end in one of {', '.join(SUFFIXES)}, or that and .gz."
        )
    if suffix == ".parquet":
        return _parquet(path)
    text = decode(_content(path), str(path))
    return _table(text, path, prompt_names) if suffix in (".csv", ".tsv") else _json(text, path)


def _content(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            content = io.BytesIO()
            while content.tell() <= MAX_FILE_BYTES and (block := stream.read(2**24)):
                content.write(block)
    except (OSError, EOFError, zlib.error) as error:
        raise Refusal(f"{path} cannot be read: {error}") from None
    if content.tell() > MAX_FILE_BYTES:
        raise Refusal(f"{path} holds over {MAX_FILE_BYTES:,} bytes. Split it into several files.")
    return content.getvalue()


def _parquet(path: Path) -> Iterator[Record]:
    import pyarrow.parquet

    try:
        source = io.BytesIO(_content(path)) if path.suffix.lower() == ".gz" else path
        batches = pyarrow.parquet.ParquetFile(source).iter_batches(1024)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield f"{path}, row {number}", row
    except (OSError, pyarrow.ArrowException) as error:
        raise Refusal(f"{path} is not readable as Parquet: {error}") from None


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"the key {key!r} is repeated; keep one")
    return record


def _json(text: str, path: Path) -> Iterator[Record]:
    """Read one array of rows, or rows one after another, on one line each or on many."""

    def skip_space(position: int) -> int:
        return _SPACE.match(text, position).end()  # type: ignore[union-attr]

    decoder = json.JSONDecoder(object_pairs_hook=_unique_keys)
    at = skip_space(0)
    in_array = text.startswith("[", at)
    at = skip_space(at + in_array)
    line, counted = 1, 0
    while at < len(text) and not (in_array and text[at] == "]"):
        line, counted = line + text.count("\n", counted, at), at
        try:
            row, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            raise Refusal(
                f"{path}, line {line}: this row is not JSON "
                f"({error.msg}: line {error.lineno}, column {error.colno})."
            ) from None
        except RecursionError:
            raise Refusal(f"{path}, line {line}: nested over {MAX_NESTING} levels deep.") from None
        except ValueError as error:
            raise Refusal(f"{path}, line {line}: {error}.") from None
        yield f"{path}, line {line}", row
        at = skip_space(at)
        at = skip_space(at + text.startswith(",", at))
    if in_array and text[at:].strip() != "]":
        problem = "text follows the array" if at < len(text) else "the array is not closed"
        raise Refusal(f"{path}, line {text.count(chr(10), 0, at) + 1}: {problem}.")


def _cells(text: str, path: Path, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each row that is not blank, with the line on which it starts."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                yield line, stripped
            line = reader.line_num + 1
    except csv.Error as error:
        raise Refusal(
            f"{path}, line {line}: {error}. A cell that has a quote in it must be in quotes "
            "itself, with its own quotes doubled."
        ) from None


def _find_header(text: str, path: Path, prompt_names: Collection[str]) -> tuple[str, int]:
    """Choose the delimiter and the header's line: the widest row that names a prompt column."""
    lines = list(islice(io.StringIO(text), _HEADER_SEARCH_ROWS))
    candidates = []
    for delimiter in "\t,;|" if format_of(path) == ".tsv" else ",;\t|":
        for number, line in enumerate(lines, 1):
            cells = [cell.strip().strip('"') for cell in line.split(delimiter)]
            if any(cells):
                names_prompt = any(plain_name(cell) in prompt_names for cell in cells)
                # Without a known name, only the first row that has several cells can be a header.
                rank = sum(map(bool, cells)) if names_prompt else sum(map(bool, cells)) > 1
                candidates.append(((names_prompt, rank, -number), delimiter, number))
    _, delimiter, number = max(candidates, key=lambda found: found[0], default=((), ",", 1))
    return delimiter, number


def _table(text: str, path: Path, prompt_names: Collection[str]) -> Iterator[Record]:
    delimiter, first = _find_header(text, path, prompt_names)
    *above, body = text.split("\n", first - 1)
    if "".join(above).strip():
        log.warning("%s: the header is on line %d; the text above it is not data.", path, first)
    rows = _cells("\n" * len(above) + body, path, delimiter)
    _, header = next(rows, (0, []))
    if repeated := [name for name, n in Counter(filter(None, header)).items() if n > 1]:
        raise Refusal(f"{path}, line {first}: two columns are named {repeated[0]!r}. Rename one.")
    width = max((index + 1 for index, name in enumerate(header) if name), default=0)
    for line, cells in rows:
        if cells == header:
            log.warning("%s, line %d repeats the header and is not data.", path, line)
        elif len(cells) < width or any(cells[width:]):
            raise Refusal(
                f"{path}, line {line} has {len(cells)} cells, but the header has {width}. "
                f"Give each column a cell, and put quotes around cells that hold {delimiter!r}."
            )
        else:
            named = zip(header, cells, strict=False)
            yield f"{path}, line {line}", {name: cell for name, cell in named if name}
