"""One side's rows, read and checked, with the numbers by which they are held out."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from grpojax.config.functions import load_function, source_file
from grpojax.config.mixture import sources_of
from grpojax.config.sections import DataConfig
from grpojax.data import images, sources
from grpojax.data.conversations import split
from grpojax.data.holding_out import Keys, keys_of, number_of, prompt_key
from grpojax.data.pairs import split_pair
from grpojax.data.prepared import Entry, Task, prepared
from grpojax.data.rows import Found, found_in, row_of
from grpojax.errors import Refusal
from grpojax.runtime import own_code
from grpojax.runtime.plain_data import digest, file_digests
from grpojax.runtime.views import View
from grpojax.types import Row

BATCH_ROWS, BATCH_CHARACTERS = 512, 2**19
SMALL_BATCHES = 16
"""Data of no more batches is read anew at each start, which takes a second or two."""
_AN_IMAGE = 2**13  # Decoding one takes at least as long as checking so many characters.


class Side(NamedTuple):
    """Training or validation rows, and how many more the transform dropped."""

    rows: View[Row]
    keys: Keys
    dropped: int
    has_images: bool


class Reader(NamedTuple):
    """Rows `with_answers` are split into a prompt and what follows: `with_pairs`, two answers."""

    data: DataConfig
    for_training: bool
    with_answers: bool
    with_pairs: bool
    for_environment: bool

    def read(self, named: Any, name: str) -> Side:
        """Read what the setting `name` names, or refuse the first bad row by its file and line."""
        dropped, key, files, was_cached = Counter[str](), None, [], True
        batches = _batches(found_in(named, name, self.data, dropped))
        first = list(islice(batches, SMALL_BATCHES + 1))
        if len(first) > SMALL_BATCHES:
            listed = sources_of(named, name)
            parts = [(one.name, x) for one in listed for x in sources.parts(one.source, name)]
            files = [part for _, part in parts if isinstance(part, Path)]
            stamp = _stamp(files)
            contents = [(source, sources.fingerprint(part, name)) for source, part in parts]
            if all(found for _, found in contents):
                fields = name, self.data.prompt_field, self.data.answer_field
                key = digest([contents, fields, self[1:], self._made(first)])

        def summarize(have_images: Iterator[bool]) -> tuple[int, bool]:
            nonlocal was_cached
            has_images, was_cached = sum(have_images) > 0, False
            if files and _stamp(files) != stamp:
                raise Refusal(f"{name}: a file changed while it was read. Start again.")
            return dropped.total(), has_images

        task = Task(chain(first, batches), self._entries, summarize, f"{name}: {{}} rows are read.")
        found = prepared(task, key)
        if was_cached:  # Only the rows tell which image files they rest on.
            places = np.flatnonzero(stamps := found.column(-1))
            now = [_images_stamp(row) for row in found.items.picked(places)]
            if now != stamps[places].tolist():
                found = prepared(task, digest([key, now]))
        return Side(found.items, Keys(*map(found.column, range(len(Keys._fields)))), *found.summary)

    def _made(self, first: list[list[Any]]) -> list[Any]:
        """Describe the transform. Its first rows show a change in what it reads as it runs."""
        if not (reference := self.data.transform):
            return []
        function = load_function(reference, "data.transform")
        files = list(filter(None, [source_file(reference)]))
        rows = [digest(one.columns) for one in chain(*first) if isinstance(one, Found)]
        code = file_digests([*files, *own_code.local_imports(files)])
        return [own_code.fingerprint(function), code, rows]

    def _entries(self, batch: list[Found | Refusal]) -> Iterator[Entry]:
        for found in batch:
            if isinstance(found, Refusal):
                raise found
            if found.columns is None:
                continue
            if self.with_pairs:  # A pair's prompt may lie inside its two sides.
                row = split_pair(row_of(found, self.data, needs_prompt=False), self.for_training)
                key = prompt_key(row, False)
            else:
                row = row_of(found, self.data, for_environment=self.for_environment)
                key = prompt_key(row, self.with_answers)
                row = split(row, self.for_training) if self.with_answers else row
            yield Entry(row, [*keys_of(row, key), _images_stamp(row)], bool(row.pictures))


def _batches(rows: Iterator[Found]) -> Iterator[list[Found | Refusal]]:
    """A refusal takes its row's place, since one of the rows before it may be bad too."""
    batch: list[Found | Refusal] = []
    size = 0
    try:
        for found in rows:
            if len(batch) == BATCH_ROWS or size >= BATCH_CHARACTERS:
                yield batch
                batch, size = [], 0
            batch.append(found)
            has_image = found.columns and found.columns.keys() & images.COLUMNS
            size += found.size + (_AN_IMAGE if has_image else 0)
    except Refusal as refusal:
        batch.append(refusal)
    yield batch


def _images_stamp(row: Row) -> int:
    return _stamp([one.source for one in row.pictures if isinstance(one.source, Path)])


def _stamp(files: list[Path]) -> int:
    """Give a number that changes when one of these files is written, or 0 for no files."""
    try:
        found = [(one.st_size, one.st_mtime_ns, one.st_ctime_ns) for one in map(Path.stat, files)]
    except OSError:
        return 1
    return number_of(found) if found else 0
