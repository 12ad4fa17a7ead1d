"""Reading data files into records that know where they stand, a little at a time."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from grpojax.chat.embedded import STRICT_JSON, Padded
from grpojax.data.tables import read_table
from grpojax.errors import Refusal
from grpojax.runtime.buckets import origin
from grpojax.runtime.text import read_lines

Record = tuple[str, Any]
"""Where a row stands, and what it holds."""

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
MAX_ROW_CHARACTERS = 2**28
MAX_NESTING = 32
TOO_LARGE = f"the row holds over {MAX_ROW_CHARACTERS:,} characters"
_MAX_TABLE_CHARACTERS = 2**24
_MAX_UNZIPPED_BYTES = 2**31
_DELIMITERS = {".csv": ",;\t|", ".tsv": "\t,;|"}
_SPACE = re.compile(r"[\s\ufeff]*")
_SEPARATOR = re.compile(r"[\s\ufeff]*,?[\s\ufeff]*")


def format_of(path: Path) -> str:
    """Give the suffix that names a file's format, under any `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read(path: Path, known: Collection[str]) -> Iterator[Record]:
    """Yield a file's rows. The `known` columns tell a table's header from a title above it."""
    suffix, name = format_of(path), origin(path)
    if suffix not in (*SUFFIXES, ".arrow"):
        raise Refusal(
            f"{name}: the name must end in one of {', '.join(SUFFIXES)}, or that and .gz."
        )
    try:
        with path.open("rb") as file:
            is_zipped = file.peek(2)[:2] == b"\x1f\x8b"
            stream: Any = gzip.GzipFile(fileobj=file) if is_zipped else file
            if suffix in (".parquet", ".arrow"):
                yield from _columnar(_unzipped(stream, name) if is_zipped else file, name, suffix)
            elif suffix in _DELIMITERS:
                csv.field_size_limit(max(csv.field_size_limit(), _MAX_TABLE_CHARACTERS))
                lines = read_lines(stream, name, _MAX_TABLE_CHARACTERS + 1)
                yield from read_table(_whole(lines, name), name, _DELIMITERS[suffix], known)
            else:
                yield from _json(read_lines(stream, name, 2**16), name)
    except (OSError, EOFError, zlib.error) as error:
        raise Refusal(f"{name} cannot be read: {error}") from None


def _unzipped(stream: IO[bytes], name: str) -> IO[bytes]:
    """Hold a file that is not read from its start. One too large is refused before any is kept."""
    stream.seek(_MAX_UNZIPPED_BYTES)
    if stream.read(1):
        raise Refusal(f"{name} holds over {_MAX_UNZIPPED_BYTES:,} bytes. Unzip it.")
    stream.seek(0)
    return io.BytesIO(stream.read())


def _whole(lines: Iterable[str], name: str) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        if len(line) > _MAX_TABLE_CHARACTERS:
            raise Refusal(
                f"{name}, line {number} holds over {_MAX_TABLE_CHARACTERS:,} characters. Save "
                "such rows as JSONL or Parquet."
            )
        yield line


def _columnar(file: IO[bytes], name: str, suffix: str) -> Iterator[Record]:
    import pyarrow.parquet

    kind = suffix[1:].capitalize()
    try:
        if kind == "Arrow":
            batches = pyarrow.ipc.open_stream(file)
        else:
            parquet = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            batches = parquet.iter_batches(16, use_threads=False)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield f"{name}, row {number}", Padded(row)
    except (OSError, pyarrow.ArrowException) as error:
        raise Refusal(f"{name} is not readable as {kind}: {error}") from None


class _Window:
    """The part of a text that is being parsed, with a position in it and that position's line."""

    def __init__(self, pieces: Iterator[str], name: str) -> None:
        self.text, self.at, self.line, self._pieces, self._name = "", 0, 1, pieces, name

    def grow(self) -> bool:
        """Drop what lies behind, and at least double what lies ahead. False at the text's end."""
        ahead, added = [self.text[self.at :]], 0
        if (room := MAX_ROW_CHARACTERS - len(ahead[0])) < 0:
            raise Refusal(f"{self._name}, line {self.line}: {TOO_LARGE}.")
        for piece in self._pieces:
            ahead.append(piece)
            if (added := added + len(piece)) > min(max(len(ahead[0]), 2**16), room):
                break
        if added:
            self.text, self.at = "".join(ahead), 0
        return bool(added)

    def move_to(self, position: int) -> None:
        self.line, self.at = self.line + self.text.count("\n", self.at, position), position

    def after(self, gap: re.Pattern[str]) -> str:
        """Move past a gap, and give the character there. At the end there is none."""
        while (end := gap.match(self.text, self.at).end()) == len(self.text) and self.grow():  # type: ignore[union-attr]
            pass
        self.move_to(end)
        return self.text[end : end + 1]


def _json(pieces: Iterator[str], name: str) -> Iterator[Record]:
    """Read one array of rows, or rows one after another, on one line each or on many."""
    window = _Window(pieces, name)
    in_array = window.after(_SPACE) == "["
    window.move_to(window.at + in_array)
    coming = window.after(_SPACE)
    while coming and not (in_array and coming == "]"):
        place = f"{name}, line {window.line}"
        try:
            row, end = STRICT_JSON.raw_decode(window.text, window.at)
        except json.JSONDecodeError as error:
            # The window may end inside a string or a word, which is no fault of the row.
            is_cut = error.msg.startswith("Unterminated") or error.pos > len(window.text) - 16
            if is_cut and window.grow():
                continue
            window.move_to(error.pos)
            raise Refusal(
                f"{place}: this row is not JSON "
                f"({error.msg}: line {window.line}, column {error.colno})."
            ) from None
        except RecursionError:
            raise Refusal(f"{place}: nested over {MAX_NESTING} levels deep.") from None
        except KeyError as key:
            raise Refusal(f"{place}: the key {key} is repeated; keep one.") from None
        except ValueError as error:
            raise Refusal(f"{place}: {error}.") from None
        yield place, row
        window.move_to(end)
        coming = window.after(_SEPARATOR)
    if in_array:
        window.move_to(window.at + len(coming))
        if not coming or window.after(_SPACE):
            problem = "text follows the array" if coming else "the array is not closed"
            raise Refusal(f"{name}, line {window.line}: {problem}.")
