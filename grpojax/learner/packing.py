"""Packing samples into rows of a few fixed sizes, with each shared prefix stored once.

A packed row is what one device computes in one micro-batch. It is a run of pieces, and a piece is a
prefix followed by some of the samples that share it. A sample goes in without its last token, which
predicts nothing. Its first token is predicted from the prefix's last position.

The prefix P Q R with the samples a b c and x y makes this row:

    place      0  1  2  3  4  5        slot     0  1  2  3  4
    token      P  Q  R  a  b  x        target   a  b  c  x  y
    position   0  1  2  3  4  3        source   2  3  4  2  5

x attends to P Q R and itself, and not to a b. So it gets what it would alone after the prefix.

Which sample goes where depends on their lengths alone. That plan is remembered, so that scoring
passes and further passes over the same samples do not make it again.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from grpojax import token_sets
from grpojax.learner.sample import TrainingSample
from grpojax.models.images import Images
from grpojax.models.ops.attention import PackedMask
from grpojax.models.ops.delta_rule import CHUNK
from grpojax.models.ops.tiles import Kernel, Piece
from grpojax.models.spec import Spec

_CALL_COST = 64
"""What one more micro-batch costs beside its tokens, in tokens."""
_SIZE_GAP = 128
"""A size that is closer to the one below would seldom earn back its compiling."""

PackedRow = Sequence[TrainingSample]


def round_up(number: int, multiple: int) -> int:
    """Give the least multiple that is at least `number`."""
    return -(-number // multiple) * multiple


def alignment_of(spec: Spec) -> int:
    """The delta rule works in chunks, and a chunk must belong to one sequence."""
    return CHUNK if spec.delta_net else 1


@dataclass(frozen=True)
class Shapes:
    """A replica's micro-batches: `rows` by one of `sizes`, all compiled before step 2 ends.

    With a `kernel`, each row comes with the table of its attention's tiles. A row holds at most
    `sequences` samples, if that is set. With `routes`, the numbers of layers and of a token's
    experts, a row comes with the engine's choices. Prefixes end, and samples start, at multiples
    of `alignment`. With a `set_width`, a row comes with its tokens' sets.
    With `whole_groups`, all samples of one prefix lie side by side in one row.
    """

    rows: int
    sizes: tuple[int, ...]
    kernel: Kernel | None = None
    sequences: int | None = None
    routes: tuple[int, int] | None = None
    alignment: int = 1
    set_width: int = 0
    whole_groups: bool = False

    def room(self, tokens: int) -> int:
        """Give the places that a prefix or a sample of so many tokens takes."""
        return round_up(tokens, self.alignment)

    @staticmethod
    def of(rows: int, top: int, prompt: int, kernel: Kernel | None = None) -> "Shapes":
        """Choose up to seven sizes, the largest of `top`, for prompts of up to `prompt` tokens."""
        # Long rows are mostly full if repeating a prompt is cheap. Others vary as their pieces do.
        is_full = top >= max(8192, 8 * prompt)
        if is_full:
            smaller = {round_up(int(top * share), 512) for share in (0.5, 0.75, 0.875)}
        else:
            half = round_up(top // 2, 64)
            more = (max(int(top * share) - half, 0) for share in np.geomspace(0.5, 1, 7))
            smaller = {half + round_up(tokens, _SIZE_GAP) for tokens in more if top > 256}
        sizes = tuple(sorted({top, *(size for size in smaller if size < top)}))
        return Shapes(rows, sizes, kernel)


class PackedSets(NamedTuple):
    """A slot's set is the `count` of its row's `ids` from `start`. None at all is the vocabulary.

    `ids` has room for the widest set in every slot, but the host writes only what there is.
    """

    ids: Any
    start: Any
    count: Any


class Microbatch(NamedTuple):
    """Packed rows of tokens, and for each row the slots in which its samples' tokens are scored.

    All arrays are [rows, size], except `tiles`, `routes`, `sets` and `images`. A slot scores
    `target` from the hidden state of token `source`, and belongs to sample number `sequence` of its
    row. A row's slots follow its samples in order, and those not `used` come last.
    """

    tokens: Any
    who: PackedMask
    tiles: Any
    source: Any
    target: Any
    sequence: Any
    used: Any
    routes: Any = None
    sets: PackedSets | None = None
    images: Images | None = None


def pack(
    samples: Sequence[TrainingSample], shapes: Shapes, replica: int = 0, replicas: int = 1
) -> Iterator[tuple[list[PackedRow], Microbatch]]:
    """Yield one replica's part of the micro-batches that cost least, each with its samples."""
    sharing: dict[tuple[int, bytes], list[TrainingSample]] = {}
    for sample in samples:
        sharing.setdefault(sample.prefix_key, []).append(sample)
    # A sample that counts as this long leaves no room for one too many.
    most = shapes.sequences
    least = shapes.sizes[-1] // (most + 1) + 1 if most and len(samples) > most else 0
    bundles, units = [], list[list[TrainingSample]]()  # A unit is never parted.
    for group in sharing.values():
        members = []
        for unit in [group] if shapes.whole_groups else ([sample] for sample in group):
            members.append((sum(max(shapes.room(len(s.ids)), least) for s in unit), len(units)))
            units.append(unit)
        bundles.append(_Bundle(shapes.room(len(group[0].prefix)), tuple(members)))
    for size, indices_by_row in _plan(tuple(bundles), shapes.rows * replicas, shapes.sizes):
        own = indices_by_row[replica::replicas]
        rows: list[PackedRow] = [[s for n in indices for s in units[n]] for indices in own]
        yield rows, lay_out(rows, size, shapes)


_Member = tuple[int, int]
"""The length of a sample, or of a whole group's samples, and its number."""


class _Bundle(NamedTuple):
    """The length of a prefix, and the samples that share it."""

    prefix: int
    members: tuple[_Member, ...]


@lru_cache(maxsize=16)
def _plan(
    bundles: tuple[_Bundle, ...], devices: int, sizes: tuple[int, ...]
) -> list[tuple[int, list[list[int]]]]:
    """Give each micro-batch's size and its rows' samples.

    Rows are filled up to each size in turn, so the choice also balances the devices.
    """
    plans = []
    for size in sizes:
        for splits_freely in (False, True):
            rows = sorted(_fill(bundles, size, splits_freely), key=lambda row: -row[0])
            parts = (rows[at : at + devices] for at in range(0, len(rows), devices))
            plans.append(
                [
                    (next(s for s in sizes if s >= part[0][0]), [indices for _, indices in part])
                    for part in parts
                ]
            )
    return min(plans, key=lambda plan: sum(size + _CALL_COST for size, _ in plan))


def _fill(
    bundles: Sequence[_Bundle], size: int, splits_freely: bool
) -> list[tuple[int, list[int]]]:
    """Put each bundle, largest first, in the first row with room; split it if need be or allowed.

    Give each row's tokens and samples.
    """
    rows: list[list[int]] = []
    room = np.full(sum(len(bundle.members) for bundle in bundles), size)

    def move(taken: list[_Member], row: int) -> list[_Member]:
        rows[row] += [index for _, index in taken]
        room[row] -= _tokens(prefix, taken)
        return [member for member in waiting if member not in taken]

    for prefix, members in sorted(bundles, key=lambda bundle: -_tokens(*bundle)):
        waiting = sorted(members, key=lambda member: -member[0])
        least = _tokens(prefix, waiting[-1:] if splits_freely else waiting)
        for row in np.flatnonzero(room[: len(rows)] >= least).tolist():
            taken = _fitting(waiting, int(room[row]) - prefix)
            saves_work = splits_freely and _tokens(prefix, taken) > 2 * prefix
            if taken and (saves_work or len(taken) == len(waiting)):
                waiting = move(taken, row)
            if not waiting:
                break
        while waiting:
            rows.append([])
            waiting = move(_fitting(waiting, size - prefix) or waiting[:1], len(rows) - 1)
    return list(zip((size - room).tolist(), rows, strict=False))


def _tokens(prefix: int, members: Sequence[_Member]) -> int:
    """Count a piece's room. Last tokens count too, because each needs a slot."""
    return prefix + sum(length for length, _ in members)


def _fitting(waiting: Sequence[_Member], room: int) -> list[_Member]:
    taken = []
    for member in waiting:
        if member[0] <= room:
            taken.append(member)
            room -= member[0]
    return taken


def lay_out(rows: Sequence[PackedRow], size: int, shapes: Shapes) -> Microbatch:
    """Write rows of samples as arrays. Missing rows are all padding."""
    shape, count = (shapes.rows, size), np.arange(size, dtype=np.int32)
    tokens, source, target, sequence = np.zeros((4, *shape), np.int32)
    position, own_start, prompt_start, prompt_end = np.zeros((4, *shape), np.int32)
    own_start[:] = count
    used = np.zeros(shape, bool)
    routes = shapes.routes and np.full((*shape, *shapes.routes), -1, np.int16)
    pieces: list[list[Piece]] = [[] for _ in range(shapes.rows)]

    for r, row in enumerate(rows):
        at = slot = 0
        for number, sample in enumerate(row):
            shared, length = len(sample.prefix), len(sample.ids)
            if number == 0 or sample.prefix_key != row[number - 1].prefix_key:
                at += shapes.room(shared) - shared
                prompt = slice(at, at + shared)
                tokens[r, prompt], position[r, prompt] = sample.prefix, count[:shared]
                own_start[r, prompt] = at
                pieces[r].append(Piece(at, shared, []))
                at += shared
            own = slice(at, at + length - 1)
            tokens[r, own], position[r, own] = sample.ids[:-1], count[shared : shared + length - 1]
            own_start[r, own] = at
            prompt_start[r, own], prompt_end[r, own] = prompt.start, prompt.stop
            pieces[r][-1].completions.append(shapes.room(length - 1))
            at += shapes.room(length - 1)
            if routes is not None and sample.routes is not None:
                routes[r, own] = sample.routes[shared : shared + length - 1]
                if len(pieces[r][-1].completions) == 1:
                    routes[r, prompt] = sample.routes[:shared]

            slots = slice(slot, slot + length)
            source[r, slot], source[r, slot + 1 : slots.stop] = prompt.stop - 1, count[own]
            target[r, slots], sequence[r, slots], used[r, slots] = sample.ids, number, True
            slot += length

    who = PackedMask(position, own_start, prompt_start, prompt_end)
    tiles = shapes.kernel and np.stack([shapes.kernel.table(row, size) for row in pieces])
    sets = _packed_sets(rows, shape, shapes.set_width) if shapes.set_width else None
    return Microbatch(tokens, who, tiles, source, target, sequence, used, routes, sets)


def _packed_sets(rows: Sequence[PackedRow], shape: tuple[int, int], width: int) -> PackedSets:
    ids = np.zeros((shape[0], shape[1] * (width + 1)), np.int32)
    (start, count), filled = np.zeros((2, *shape), np.int32), [0] * len(rows)
    for sample, (r, slots) in sample_slots(rows):
        if sample.sets is not None:
            edges = filled[r] + token_sets.edges(sample.sets)
            ids[r, edges[0] : edges[-1]], filled[r] = sample.sets, edges[-1]
            start[r, slots], count[r, slots] = edges[:-1], np.diff(edges) - 1
    return PackedSets(ids, start, count)


def sample_slots(rows: Sequence[PackedRow]) -> Iterator[tuple[TrainingSample, tuple[int, slice]]]:
    """Yield each sample of a micro-batch, with the index of its slots."""
    for r, row in enumerate(rows):
        slot = 0
        for sample in row:
            yield sample, (r, slice(slot, slot := slot + len(sample.ids)))
