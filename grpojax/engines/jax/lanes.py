"""The host's side of one lane: which completions have pages, and which of them have a slot.

A completion is admitted with all the pages that it may need, so none is ever evicted. Its prompt,
but for the last token, lies in pages that its group shares. Its own pages begin with that last
token, so that decoding draws every new token, the first included.
"""

from collections import deque
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from grpojax import token_sets
from grpojax.engines.engine import Request
from grpojax.engines.jax.decoding import Slots, Tokens
from grpojax.engines.jax.reads import BlockTable, Reader, as_lists, in_passes
from grpojax.engines.jax.sizes import TOKENS_A_CALL, Sizes
from grpojax.engines.jax.states import Runs
from grpojax.model_input import Media
from grpojax.worker.batching import Output, room_for


@dataclass(eq=False)
class Sampled:
    """A completion in the engine. `last` is the token to be read next, at `position`.

    `ids` has room for its new tokens, which follow `earlier`.
    """

    request: Request
    number: int
    earlier: np.ndarray
    prompt: BlockTable
    own: BlockTable
    seed: int
    last: int
    position: int
    ids: np.ndarray
    logprobs: np.ndarray
    drawn: int = 0
    finish_reason: str = ""
    sets: list[np.ndarray] = field(default_factory=list)

    @property
    def stored(self) -> int:
        """The tokens in its own pages: the prompt's last, and all of its own but the last."""
        return len(self.earlier) + self.drawn

    def add(self, ids: np.ndarray, logprobs: np.ndarray) -> None:
        """Take in newly drawn tokens."""
        new = slice(self.drawn, self.drawn + len(ids))
        self.ids[new], self.logprobs[new] = ids, logprobs
        self.drawn, self.position, self.last = new.stop, self.position + len(ids), ids[-1]


@dataclass
class _Unread:
    """Tokens that prefill has yet to store in the last of `tables`, from `position` on."""

    ids: np.ndarray
    position: int
    tables: list[BlockTable]
    media: tuple[Media, ...]


class Span(NamedTuple):
    """These `places` of a prefill hold the tokens from `first` on, of an input with `media`."""

    places: slice
    first: int
    media: tuple[Media, ...]

    def images(self) -> list[Media]:
        """List those that have a token in it."""
        end = self.first + self.places.stop - self.places.start
        return [one for one in self.media if one.start < end and one.end > self.first]


@dataclass
class Lane:
    """`active` lists the admitted completions that have not ended. The first of them get slots.

    `spans` tells what the latest prefill holds.
    """

    sizes: Sizes
    active: list[Sampled] = field(default_factory=list)
    unread: deque[_Unread] = field(default_factory=deque)
    spans: list[Span] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._free = list(range(self.sizes.pages))
        self._free_states = list(range(self.sizes.state_rows))
        self._held: dict[int, Sampled] = {}
        self._routes: np.ndarray | None = None

    def has_room(self, request: Request) -> bool:
        """Tell whether there are pages for a request."""
        lengths = [len(request.prompt) - 1]
        lengths += [self._reserved(request, earlier) for _, earlier in request.completions()]
        has_pages = sum(-(-length // self.sizes.page) for length in lengths) <= len(self._free)
        return has_pages and not (self.sizes.recurs and len(lengths) > len(self._free_states))

    def admit(self, request: Request) -> None:
        """Give a request its pages, and queue what it has so far for prefill."""
        shared = len(request.prompt) - 1
        prompt = self._table(0, shared)
        if shared:
            self.unread.append(_Unread(request.prompt[:-1], 0, [prompt], request.media))
        for number, (seed, earlier) in zip(request.numbers, request.completions(), strict=True):
            own = self._table(shared, self._reserved(request, earlier))
            self._activate(request, number, seed, earlier, [prompt, own], stored=0)

    def is_extended_by(self, request: Request) -> bool:
        """Tell whether a request is for one kept completion, and begins with all of its cache."""
        before, (_, earlier) = self._held[request.numbers[0]], next(request.completions())
        cached = np.append(before.earlier, before.ids[: before.drawn - 1])
        end = len(request.prompt) + len(cached)
        return (
            len(request.numbers) == 1
            and len(earlier) > len(cached)
            and np.array_equal(request.prompt, before.request.prompt)
            and np.array_equal(earlier[: len(cached)], cached)
            and tuple(one for one in request.media if one.start < end) == before.request.media
        )

    def resume(self, request: Request) -> None:
        """Continue a kept completion, after the tokens that were added to it."""
        [(seed, earlier)], before = request.completions(), self._held[request.numbers[0]]
        stored = before.stored
        if self.sizes.recurs and before.position != before.own.start + stored:
            stored = 0  # The state has taken in tokens past a stop string.
        self._activate(request, before.number, seed, earlier, [before.prompt, before.own], stored)

    def retire(self) -> list[Sampled]:
        """Give the completions that have ended, which leave their slots but keep their pages."""
        ended = [one for one in self.active if one.finish_reason]
        self.active = [one for one in self.active if not one.finish_reason]
        return ended

    def release(self, number: int) -> None:
        """Take back a completion's pages, and its prompt's if it was the last to read them."""
        one = self._held.pop(number)
        is_read = any(other.prompt is one.prompt for other in self._held.values())
        for table in [one.own] if is_read else [one.own, one.prompt]:
            self._free += table.pages.tolist()
            if self.sizes.recurs:
                self._free_states.append(table.state)

    def note_routes(self, places: np.ndarray, routes: np.ndarray, experts: int) -> None:
        """Keep the experts of the tokens at these places of the cache."""
        if self._routes is None:
            shape = self._nowhere + 1, *routes.shape[-2:]
            self._routes = np.zeros(shape, np.min_scalar_type(experts - 1))
        self._routes[places] = routes

    def output(self, one: Sampled) -> Output:
        """Give the result of a completion that has ended."""
        ids, logprobs = (x[: one.drawn].copy() for x in (one.ids, one.logprobs))
        sets = token_sets.part(np.concatenate(one.sets), 0, one.drawn) if one.sets else None
        if self._routes is None:
            return Output(ids, logprobs, one.finish_reason, sets=sets)
        ends = (one.prompt, one.prompt.end), (one.own, one.own.start + one.stored)
        places = [x.places(np.arange(x.start, end), self._nowhere) for x, end in ends if end]
        return Output(ids, logprobs, one.finish_reason, self._routes[np.concatenate(places)], sets)

    def next_prefill(self, room: int) -> Tokens:
        """Take up to `room` unread tokens, with no padding between sequences."""
        shape = self.sizes.prefill_reads(room)
        ids, positions = np.zeros((2, room), np.int32)
        places, used = np.full(room, self._nowhere, np.int32), 0
        readers: list[Reader] = []
        self.spans = []
        runs = self._no_runs(self.sizes.prefill_runs)
        while self.unread and used < room and len(readers) < self.sizes.prefill_runs:
            part = self.unread[0]
            count = min(len(part.ids), shape.askers, room - used)
            run, until = slice(used, used + count), part.position + count
            ids[run], positions[run] = part.ids[:count], np.arange(part.position, until)
            places[run] = part.tables[-1].places(positions[run], self._nowhere)
            runs[:, len(readers)] = used, count, *self._state_rows(part.tables, part.position)
            readers.append(Reader(used, count, part.tables, until))
            self.spans.append(Span(run, part.position, part.media))
            part.ids, part.position, used = part.ids[count:], until, run.stop
            if not len(part.ids):
                self.unread.popleft()
        reads: Any
        if self.sizes.by_kernel:
            reads = as_lists(readers, self.sizes.prefill_runs, self.sizes.listed_pages)
        else:
            reads = [in_passes(readers, shape)]
        return Tokens(ids, positions, places, reads, self._if_recurrent(runs))

    def slots(self, width: int) -> Slots:
        """Describe the first `width` active completions. A group's are neighbours."""
        seated = self.active[:width]
        places = np.full((width, TOKENS_A_CALL), self._nowhere, np.int32)
        numbers = np.zeros((5, width), np.uint32)
        runs = self._no_runs(width)
        for slot, one in enumerate(seated):
            positions = one.position + np.arange(TOKENS_A_CALL)
            places[slot] = one.own.places(positions, self._nowhere)
            numbers[:, slot] = one.seed, one.last, one.position, one.drawn, len(one.ids) - one.drawn
            runs[2:, slot] = self._state_rows([one.prompt, one.own], one.position)
        ids, positions, drawn, left = numbers[1:].astype(np.int32)
        tokens = Tokens(
            ids, positions, places, self._reads(seated, width), self._if_recurrent(runs)
        )
        return Slots(tokens, numbers[0], drawn, left)

    def _reads(self, seated: list[Sampled], width: int) -> Any:
        """In the plain form, a group's completions read their prompt together."""
        own = [
            Reader(slot, 1, [one.own], one.position + TOKENS_A_CALL)
            for slot, one in enumerate(seated)
        ]
        if self.sizes.by_kernel:
            both = [
                x._replace(tables=[one.prompt, one.own]) for x, one in zip(own, seated, strict=True)
            ]
            return as_lists(both, width, self.sizes.listed_pages)
        prompts = []
        for prompt, members in groupby(range(len(seated)), lambda slot: seated[slot].prompt):
            first, *others = members
            prompts.append(Reader(first, 1 + len(others), [prompt], prompt.end))
        return list(map(in_passes, (prompts, own), self.sizes.decode_reads(width)))

    @property
    def _nowhere(self) -> int:
        return self.sizes.pages * self.sizes.page

    def _no_runs(self, count: int) -> np.ndarray:
        nothing = self.sizes.prefill_tokens, 0, self.sizes.state_rows, self.sizes.state_rows
        return np.tile(np.array(nothing, np.int32)[:, None], count)

    def _if_recurrent(self, runs: np.ndarray) -> Runs | None:
        return Runs(*runs) if self.sizes.recurs else None

    def _state_rows(self, tables: list[BlockTable], position: int) -> tuple[int, int]:
        """Give the row that holds the state before `position`, and the row for that after it."""
        begun = (table.state for table in reversed(tables) if table.start < position)
        return next(begun, self.sizes.state_rows), tables[-1].state

    def _activate(
        self,
        request: Request,
        number: int,
        seed: int,
        earlier: np.ndarray,
        tables: list[BlockTable],
        stored: int,
    ) -> None:
        """`tables` are its prompt's and its own, in which `stored` tokens lie already."""
        ids, (prompt, own) = np.append(request.prompt[-1], earlier), tables
        if len(unread := ids[stored:-1]):
            self.unread.append(_Unread(unread, own.start + stored, tables, request.media))
        room = room_for(request.max_tokens, len(earlier), self.sizes.sampling.max_new_tokens)
        position = own.start + len(earlier)
        new = np.zeros(room, np.int32), np.zeros(room, np.float32)
        one = Sampled(request, number, earlier, prompt, own, seed, ids[-1], position, *new)
        self._held[number] = one
        self.active.append(one)

    def _reserved(self, request: Request, earlier: np.ndarray) -> int:
        """Give the length that a completion may reach: if it is kept, over all of its turns."""
        most = None if request.keeps_cache else request.max_tokens
        return len(earlier) + room_for(most, len(earlier), self.sizes.sampling.max_new_tokens)

    def _table(self, start: int, tokens: int) -> BlockTable:
        pages = [self._free.pop() for _ in range(0, tokens, self.sizes.page)]
        state = self._free_states.pop() if self.sizes.recurs else 0
        return BlockTable(np.array(pages, np.int32), self.sizes.page, start, start + tokens, state)
