"""Telling the device which pages of the cache each token attends to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from grpojax.engines.jax.cache import Reads
from grpojax.engines.jax.sizes import ReadShape
from grpojax.models.ops.attention import PageLists


@dataclass(frozen=True, eq=False)
class BlockTable:
    """Pages of `page` tokens that hold the positions from `start` up to `end`.

    `state` is their row in the pools of recurrent layers.
    """

    pages: np.ndarray
    page: int
    start: int
    end: int
    state: int = 0

    def places(self, positions: np.ndarray, nowhere: int) -> np.ndarray:
        """Say where in the pool these positions lie."""
        number, offset = np.divmod(positions - self.start, self.page)
        found = self.pages.take(number, mode="clip") * self.page + offset
        return np.where(positions < self.end, found, nowhere)


class Reader(NamedTuple):
    """So many `tokens` from the `first`, which read these tables up to the position `until`."""

    first: int
    tokens: int
    tables: Sequence[BlockTable]
    until: int


def as_lists(readers: Sequence[Reader], room: int, pages: int) -> PageLists:
    """List each reader's pages for the kernel, with `room` for so many readers."""
    lists = PageLists._make(
        np.zeros(shape, np.int32) for shape in (room, room, room, (room, pages))
    )
    for row, (first, tokens, tables, _) in enumerate(readers):
        own = np.concatenate([part.pages for part in tables])
        lists.first[row], lists.tokens[row], lists.shared[row] = first, tokens, tables[0].end
        lists.pages[row, : len(own)] = own
    return lists


def in_passes(readers: Sequence[Reader], shape: ReadShape) -> tuple[Reads, int]:
    """Lay the reads out in as few passes as possible, and count those.

    Filling one column after the other puts a reader's pages in different passes, as long as there
    are as many passes as it has pages (McNaughton's wrap-around rule).
    """
    pages, fields, passes = [np.zeros(0, np.int32)], [(0, 0, 0, 0, 0)], 0
    for first, tokens, tables, until in readers:
        count = 0
        for part in tables:
            pages.append(part.pages[: -(-(min(part.end, until) - part.start) // part.page)])
            fields.append((part.page, part.start, part.end, first, tokens))
            count += len(pages[-1])
        passes = max(passes, count)
    counts = np.array([len(some) for some in pages])
    size, start, *rest = np.repeat(fields, counts, axis=0).T
    number = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    reads = np.stack([np.concatenate(pages), start + number * size, *rest], axis=1)
    passes = max(passes, -(-len(reads) // shape.columns))
    table = np.zeros((shape.passes, shape.columns, 5), np.int32)
    column, row = np.divmod(np.arange(len(reads)), max(passes, 1))
    table[row, column] = reads
    return Reads(*table.transpose(2, 0, 1)), passes
