"""One side's rows as tokens: checked, hashed, and without those that are too long."""

import hashlib
import json
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import IntEnum
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from grpojax.chat.demonstrations import Demonstrations, Shown
from grpojax.chat.tokenizer import Tokenizer
from grpojax.data.holding_out import number_of
from grpojax.data.prepared import Entry, Task, prepared
from grpojax.runtime.plain_data import ListHash, digest
from grpojax.runtime.views import View
from grpojax.types import Episode, Prompt, Row

_BATCH_ROWS, _HELD_ROWS = 128, 16
_Number = IntEnum("_Number", "LENGTH SOURCE ID IS_KEPT LARGEST_ID ANSWER WHOLE", start=0)


class Digests(NamedTuple):
    """Hashes of the kept rows, in order. Stored runs have them, so they never change.

    `first_delicate_row` is the origin of the first row whose answer is not plain.
    """

    prompts: str
    columns: str
    ids: str
    answers: str
    first_delicate_row: str


class Prompts(Sequence[Prompt]):
    """The rows that fit.

    The tokens of large data come from the cache. Small data is tokenized again when it is drawn.
    `places` says where the kept rows stand among the given ones.
    """

    def __init__(
        self,
        rows: View[Row],
        name: str,
        tokenizer: Tokenizer,
        shown: Demonstrations | None = None,
    ) -> None:
        self._tokenizer, self._shown = tokenizer, shown
        starts = range(0, len(rows), _BATCH_ROWS)
        progress = f"{name}: {{}} of {len(rows):,} rows are tokenized."
        task = Task(starts, partial(self._entries, rows), _digests, progress)
        key = rows.key and digest([rows.key, tokenizer.described(), shown and shown.described()])
        self._all = found = prepared(task, key)
        is_kept = found.column(_Number.IS_KEPT).astype(bool)
        fits = tokenizer.check_lengths(rows, found.column(_Number.LENGTH), name)
        if shown:
            shown.check_lengths(rows.picked(np.flatnonzero(fits & ~is_kept)), fits.sum(), name)
        self.places = np.flatnonzero(is_kept)
        self.rows, self.digests = rows.picked(self.places), Digests(*found.summary)
        self.lengths = self._column(_Number.LENGTH)

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[one] for one in range(len(self))[index]]
        row = self.rows[index]
        if stored := self._stored(index):
            return replace(stored[0], row=row, index=int(index))
        return replace(self._tokenizer.prompts([row], "data")[0], index=int(index))

    def episodes(self, prompt: Prompt) -> tuple[Episode, ...]:
        """Give the answers of one of these prompts."""
        if stored := self._stored(prompt.index):
            asked = (replace(prompt, ids=one.branches[0].prompt.ids) for one in stored[1])
            return tuple(replace(x, prompt=own) for x, own in zip(stored[1], asked, strict=True))
        assert self._shown
        return self._shown.shown([prompt])[0].episodes

    def largest_ids(self) -> np.ndarray:
        """Give each prompt's highest token id."""
        return self._column(_Number.LARGEST_ID)

    def longest_answer(self) -> int:
        """Count the most tokens that follow any prompt."""
        return int(self._column(_Number.ANSWER).max(initial=0))

    def whole_lengths(self) -> np.ndarray:
        """Count the tokens of each prompt together with its longest answer."""
        return self._column(_Number.WHOLE)

    def of_source(self, name: str) -> np.ndarray:
        """Give the places of a source's rows."""
        return np.flatnonzero(self._all.column(_Number.SOURCE)[self.places] == number_of(name))

    def duplicates(self) -> int:
        """Count the rows that have an earlier one's id."""
        return len(self) - len(np.unique(self._column(_Number.ID)))

    def _column(self, number: int) -> np.ndarray:
        return self._all.column(number)[self.places].view(np.int64)

    def _stored(self, index: int) -> Any:
        packed = self._all.items[self.places[index]]
        return packed and pickle.loads(pa.input_stream(pa.py_buffer(packed), "lz4").read())

    def _entries(self, rows: View[Row], start: int) -> Iterator[Entry]:
        end = min(start + _BATCH_ROWS, len(rows))
        for first in range(start, end, _HELD_ROWS):
            found = list(self._tokenizer.fitting(rows[first : min(first + _HELD_ROWS, end)]))
            prompts = [prompt for _, prompt in found if prompt]
            shown = iter(self._shown.shown(prompts) if self._shown else repeat(Shown()))
            for length, prompt in found:
                if prompt and ((own := next(shown)).episodes or not self._shown):
                    yield _entry(prompt, own, is_stored=bool(rows.key))
                else:
                    yield Entry(None, [length, *[0] * (len(_Number) - 1)])


def _entry(prompt: Prompt, shown: Shown, is_stored: bool) -> Entry:
    row, branches, packed = prompt.row, [one.branches[0] for one in shown.episodes], None
    if is_stored:  # The row itself is stored already.
        episodes = [replace(one, prompt=None) for one in shown.episodes]
        bare = replace(prompt, row=None)  # type: ignore[arg-type]
        packed = pa.compress(pickle.dumps((bare, episodes)), "lz4", asbytes=True)
    answer = max((len(one.ids) for one in branches), default=0)
    whole = max((len(one.prompt) + len(one.ids) for one in branches), default=0)
    numbers = len(prompt.ids), number_of(row.source), int(row.id, 16), 1, prompt.ids.max()
    read = [*prompt.ids.tolist(), *(one.digest for one in prompt.media)]
    listed = list(map(json.dumps, (read, digest(row.columns), row.id)))
    marked = b"".join(one.ids.tobytes() + one.sampled.tobytes() for one in branches)
    note = listed, marked, "" if shown.is_plain else row.origin
    return Entry(packed, [*numbers, answer, whole], note)


def _digests(notes: Iterator[Any]) -> list[str]:
    lists, answers, first_delicate = [ListHash() for _ in range(3)], hashlib.sha256(), ""
    for listed, marked, delicate in filter(None, notes):
        for hashed, text in zip(lists, listed, strict=True):
            hashed.add(text)
        answers.update(marked)
        first_delicate = first_delicate or delicate
    return [*map(ListHash.hexdigest, lists), answers.hexdigest(), first_delicate]
