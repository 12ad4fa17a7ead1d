"""Packing groups into rows of a few fixed sizes, with each group's prompt stored once.

A row is a run of pieces, and a piece is a prompt followed by some of its completions. A completion
goes in without its last token, which predicts nothing. Its first token is predicted from the
prompt's last position.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from grpojax.models.attention import Visibility
from grpojax.models.tiles import Kernel, Piece

_CALL_COST = 64
"""What one more micro-batch costs beside its tokens, in tokens."""


def round_up(number: int, multiple: int) -> int:
    """Give the least multiple that is at least `number`."""
    return -(-number // multiple) * multiple


@dataclass(frozen=True)
class Sample:
    """A completion to pack. `index` is its place in the step's batch."""

    index: int
    group: int
    prompt: tuple[int, ...]
    ids: tuple[int, ...]


@dataclass(frozen=True)
class Shapes:
    """The micro-batch shapes of a run: `rows` by one of `sizes`, all compiled before step 1 ends.

    With a `kernel`, each row comes with the table of its attention's tiles.
    """

    rows: int
    sizes: tuple[int, ...]
    kernel: Kernel | None = None

    @staticmethod
    def of(rows: int, top: int, prompt: int, kernel: Kernel | None = None) -> "Shapes":
        """Choose up to seven sizes, the largest of `top`, for prompts of up to `prompt` tokens."""
        # Long rows are mostly full if splitting a group is cheap. Others vary as much as groups do.
        is_full = top >= max(8192, 8 * prompt)
        unit, shares = (512, (0.5, 0.75, 0.875)) if is_full else (64, np.geomspace(0.5, 1, 7))
        smaller = {round_up(int(top * share), unit) for share in shares} if top > 256 else ()
        sizes = tuple(sorted({top, *(size for size in smaller if size < top)}))
        return Shapes(rows, sizes, kernel)


class Microbatch(NamedTuple):
    """Rows of tokens, and for each row the slots in which its completions' tokens are scored.

    All arrays are [rows, size], except `tiles`. A slot scores `target` from the
    hidden state of token `source`. It belongs to the step's completion `sample`, which is number
    `sequence` in its row, at `offset` within it. Slots in use come first.
    """

    tokens: Any
    who: Visibility
    tiles: Any
    source: Any
    target: Any
    sample: Any
    sequence: Any
    offset: Any
    used: Any


@dataclass
class _Row:
    samples: list[Sample]
    tokens: int = 0


def pack(samples: Sequence[Sample], shapes: Shapes) -> list[Microbatch]:
    """Pack samples, given group by group, into the micro-batches that cost least.

    Rows are filled up to each size in turn, so the choice also balances the devices.
    """

    def size_for(rows: list[_Row]) -> int:
        return next(size for size in shapes.sizes if size >= max(row.tokens for row in rows))

    plans = []
    for size in shapes.sizes:
        for splits_freely in (False, True):
            rows = sorted(_fill(samples, size, splits_freely), key=_emptiness)
            plans.append([rows[at : at + shapes.rows] for at in range(0, len(rows), shapes.rows)])
    best = min(plans, key=lambda plan: sum(size_for(rows) + _CALL_COST for rows in plan))
    return [lay_out([row.samples for row in rows], size_for(rows), shapes) for rows in best]


def _emptiness(row: _Row) -> int:
    return -row.tokens


def _fill(samples: Sequence[Sample], size: int, splits_freely: bool) -> list[_Row]:
    """Put each group, largest first, in the first row with room; split it if need be or allowed."""
    groups: dict[int, list[Sample]] = {}
    for sample in samples:
        groups.setdefault(sample.group, []).append(sample)
    rows: list[_Row] = []
    for waiting in sorted(groups.values(), key=lambda group: -_tokens(group)):
        waiting = sorted(waiting, key=lambda sample: -len(sample.ids))
        for row in rows:
            taken = _fitting(waiting, size - row.tokens)
            saves_work = splits_freely and taken and _tokens(taken) > 2 * len(taken[0].prompt)
            if taken and (saves_work or len(taken) == len(waiting)):
                waiting = _move(taken, waiting, row)
            if not waiting:
                break
        while waiting:
            rows.append(_Row([]))
            waiting = _move(_fitting(waiting, size) or waiting[:1], waiting, rows[-1])
    return rows


def _tokens(piece: Sequence[Sample]) -> int:
    """Count a piece's room. Last tokens count too, because each needs a slot."""
    return len(piece[0].prompt) + sum(len(sample.ids) for sample in piece)


def _fitting(waiting: Sequence[Sample], room: int) -> list[Sample]:
    taken: list[Sample] = []
    room -= len(waiting[0].prompt)
    for sample in waiting:
        if len(sample.ids) <= room:
            taken.append(sample)
            room -= len(sample.ids)
    return taken


def _move(taken: list[Sample], waiting: list[Sample], row: _Row) -> list[Sample]:
    row.samples += taken
    row.tokens += _tokens(taken)
    moved = {sample.index for sample in taken}
    return [sample for sample in waiting if sample.index not in moved]


def lay_out(rows: Sequence[Sequence[Sample]], size: int, shapes: Shapes) -> Microbatch:
    """Write rows of samples as arrays. Missing rows are all padding."""
    shape = shapes.rows, size
    tokens, source, target, sample_of, sequence, offset = np.zeros((6, *shape), np.int32)
    position, own_start, prompt_start, prompt_end = np.zeros((4, *shape), np.int32)
    own_start[:] = np.arange(size)
    used = np.zeros(shape, bool)
    pieces: list[list[Piece]] = [[] for _ in range(shapes.rows)]

    for r, row in enumerate(rows):
        at = slot = 0
        for number, sample in enumerate(row):
            if number == 0 or sample.group != row[number - 1].group:
                prompt = np.arange(at, at + len(sample.prompt))
                tokens[r, prompt], position[r, prompt] = sample.prompt, prompt - at
                own_start[r, prompt] = at
                pieces[r].append(Piece(at, len(prompt), []))
                at += len(prompt)
            own = np.arange(at, at + len(sample.ids) - 1)
            tokens[r, own], position[r, own] = sample.ids[:-1], own - at + len(prompt)
            own_start[r, own] = at
            prompt_start[r, own] = prompt[0]
            prompt_end[r, own] = prompt[-1] + 1
            pieces[r][-1].completions.append(len(own))
            at += len(own)

            slots = np.arange(slot, slot + len(sample.ids))
            source[r, slots], target[r, slots] = [prompt[-1], *own], sample.ids
            sample_of[r, slots], sequence[r, slots] = sample.index, number
            offset[r, slots], used[r, slots] = slots - slot, True
            slot += len(slots)

    who = Visibility(position, own_start, prompt_start, prompt_end)
    tiles = shapes.kernel and np.stack([shapes.kernel.table(row, size) for row in pieces])
    return Microbatch(tokens, who, tiles, source, target, sample_of, sequence, offset, used)
