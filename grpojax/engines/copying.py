"""Copying a piece of the weights into a segment, on several threads, and noting what changed."""

import math
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np

from grpojax.models.unloading import Index
from grpojax.worker.segment import weighted_sum

Place = tuple[int, int]
Shards = Sequence[tuple[Index, np.ndarray]]
"""Arrays with a first axis for the layers, and where in a layer each belongs."""

THREADS = min(os.cpu_count() or 1, 16)
_CACHED_BYTES = 2**19


class Copied(NamedTuple):
    """The places that changed in a layer or a part of one, and any checksum of its source."""

    changes: list[Place]
    checksum: int


class _Block(NamedTuple):
    """Rows of a shard of one layer. `old` is where they go, from (top, left) of that layer on."""

    layer: int
    top: int
    left: int
    old: np.ndarray
    new: np.ndarray


def copy_piece(
    shards: Shards, layers: Sequence[np.ndarray], threads: Executor, sums: bool
) -> list[Copied]:
    """Fill the segment's `layers`, and give the first and the last place that changed in each.

    At a small learning rate most bfloat16 values stay as they were, so that fixed places would
    read back the same from an engine that had missed the copy. With `sums`, the shards are also
    summed, a few rows at a time while those are in the cache: memory is then read only once.
    """
    blocks, parts = list(_blocks(shards, layers)), [list[Copied]() for _ in layers]

    def copy_share(thread: int) -> None:
        for block in blocks[thread::THREADS]:
            parts[block.layer].append(_copy_block(block, sums))

    list(threads.map(copy_share, range(THREADS)))
    return [_together(own, words) for own, words in zip(parts, layers, strict=True)]


def _blocks(shards: Shards, layers: Sequence[np.ndarray]) -> Iterator[_Block]:
    """Cut a piece by shard and layer, and also by rows if threads would otherwise be idle."""
    cuts = math.ceil(THREADS / (len(shards) * len(layers)))
    for index, shard in shards:
        top, left = [0, *(axis.start or 0 for axis in index)][-2:]
        for layer, words in enumerate(shard):
            old, new = np.atleast_2d(layers[layer][index], words)
            rows = math.ceil(len(old) / cuts)
            for row in range(0, len(old), rows):
                yield _Block(layer, top + row, left, old[row : row + rows], new[row : row + rows])


def _copy_block(block: _Block, sums: bool) -> Copied:
    _, top, left, old, new = block
    changes = []
    if first := _first_change(old, new):
        up, back = _first_change(old[::-1, ::-1], new[::-1, ::-1]) or first
        last = len(old) - 1 - up, old.shape[1] - 1 - back
        changes = [(top + row, left + column) for row, column in (first, last)]
    if not sums:
        old[...] = new
        return Copied(changes, 0)
    row_sums, step = np.empty(len(new), np.uint32), math.ceil(_CACHED_BYTES / new[0].nbytes)
    for row in range(0, len(new), step):
        rows = slice(row, row + step)
        np.add.reduce(new[rows], axis=1, dtype=np.uint32, out=row_sums[rows])
        old[rows] = new[rows]
    return Copied(changes, weighted_sum(row_sums, top))


def _together(parts: list[Copied], layer: np.ndarray) -> Copied:
    """A layer that has not changed is probed in its last corner."""
    changes = [place for part in parts for place in part.changes]
    changes = changes or [divmod(layer.size - 1, layer.shape[-1])]
    return Copied([min(changes), max(changes)], sum(part.checksum for part in parts) % 2**32)


def _first_change(old: np.ndarray, new: np.ndarray) -> Place | None:
    start, rows = 0, 1
    while start < len(old):
        differs = old[start : start + rows] != new[start : start + rows]
        if differs.flat[place := int(differs.argmax())]:
            row, column = divmod(place, old.shape[1])
            return start + row, column
        start, rows = start + rows, min(4 * rows, 1024)
    return None
