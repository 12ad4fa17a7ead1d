"""The one way to the engine, for whole groups and for the turns of concurrent episodes."""

import itertools
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from grpojax.engines.engine import Engine, Exchange, Request, SamplingSettings
from grpojax.model_input import Media, ModelInput, moved
from grpojax.models.tensors import Params
from grpojax.rollout.attendance import Attendance, Slice
from grpojax.runtime.hosts import ALONE, Hosts
from grpojax.runtime.plain_data import digest
from grpojax.types import Completion

_GRACE_SECONDS = 0.005
"""Quick tools get this long to catch the engine's next step."""
_POLL_SECONDS = 0.1
_Orders = tuple[list[Request], list[int]]


class Key(NamedTuple):
    """Which completion is meant. Its seed comes from this, and never from the order of arrival.

    Validation's draws count down from −1. `offset` counts the tokens of the turn's earlier slices.
    An agent's own requests may come in any order, so they have a `name` and no `turn`.
    """

    draw: int
    sample: int
    turn: int = 0
    offset: int = 0
    name: str = ""

    def seed(self, run_seed: int) -> int:
        """Hash it with the run's seed. A trailing turn or offset of 0 is left out."""
        length = 5 if self.name else 4 if self.offset else 3 if self.turn else 2
        return int(digest([run_seed, *self[:length]])[:8], 16)


@dataclass(eq=False)
class _Ask:
    """A request that is still open. It `is_slice` if its client's slice is its limit."""

    request: Request
    prompt: ModelInput
    key: Key
    client: int | None
    shown: int
    answer: Future[list[Completion]]
    is_slice: bool = False


class Sampler:
    """Batches requests for the engine, a round at a time: `begin`, any `sample`s, `finish`.

    Any thread may ask. The thread that calls `finish` drives the engine, so hosts make their
    collective calls in one order, and a signal reaches the wait. Weights change between rounds.

    A token's rounding depends on which requests share its batch. In lockstep the engine therefore
    gets its orders only when no client is away with its tools, and they are sorted. If A's tool
    takes 5 s and B's 1 s, both go out at 5 s, A first. Without lockstep B goes at 1 s, which is
    faster, but does not repeat.

    With slices of 8 tokens, a client that has had a turn of 5 tokens gets 3 of the next, with no
    `finish_reason`, and its request for the rest waits for the next round. So when a round ends,
    every client has left or waits here, and none is in the middle of a tool.
    """

    def __init__(
        self, engine: Engine, seed: int, stop: Sequence[str] = (), hosts: Hosts = ALONE
    ) -> None:
        self._engine, self._seed, self.stop, self._hosts = engine, seed, tuple(stop), hosts
        self._changed, self._round = threading.Condition(), ExitStack()
        self._exchange: Exchange | None = None
        self._unsent: list[_Ask] = []
        self._open: dict[int, _Ask] = {}
        self._ended: dict[int, Completion] = {}
        self._attendance, self._has_clients = Attendance(), False
        self._spare_numbers = itertools.count(-1, -1)
        self.idle_seconds = 0.0
        """How long the last round's `finish` gave the engine no orders, for clients were away."""

    @property
    def version(self) -> int | None:
        """The step after which the engine's weights were published."""
        return self._engine.version

    @property
    def epoch(self) -> int:
        """The number of the engine's starts."""
        return self._engine.epoch

    @property
    def slots(self) -> int:
        """The tokens that the engine's steps so far had room for."""
        return self._engine.slots

    def publish(self, params: Params, version: int) -> None:
        """Make these weights the policy."""
        self._engine.publish(params, version)

    def twin(self) -> "Sampler":
        """Make another, for rounds between this one's, which its waiting clients stay out of."""
        return Sampler(self._engine, self._seed, self.stop, self._hosts)

    def begin(
        self,
        sampling: SamplingSettings,
        *,
        previews: bool = False,
        clients: Iterable[int] | None = None,
        live: int = 0,
        each: Slice = Slice(),
    ) -> None:
        """Open a round, with an empty cache. New `clients` line up, and `live` play at once.

        Clients are on the leading host alone. In a round without any, all hosts ask for the same.
        """
        self._exchange = self._round.enter_context(self._engine.open(sampling, previews))
        self._has_clients = clients is not None
        if clients is not None and self._hosts.index == 0:
            with self._changed:
                self._attendance.begin_round(clients, live, each)

    def sample(
        self,
        prompt: ModelInput,
        keys: Sequence[Key],
        *,
        earlier: Sequence[np.ndarray] = (),
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
        client: int | None = None,
        shown: int = 0,
        shown_media: Sequence[Media] = (),
    ) -> Future[list[Completion]]:
        """Ask for a completion for each key, after the prompt and that key's `earlier` tokens.

        A `client` gives one key and `max_tokens`. Its tokens stay cached while it is away. So many
        of the earlier ones are newly `shown` to the model, and count against its slice too.
        `shown_media` are the images among the earlier tokens, placed from the first of those.
        """
        seeds, answer = tuple(key.seed(self._seed) for key in keys), Future[list[Completion]]()
        answer.set_running_or_notify_cancel()  # It can be given a result whatever happens.
        request = Request(
            prompt.ids,
            seeds,
            tuple(earlier),
            max_tokens=max_tokens,
            stop=(*self.stop, *stop),
            media=prompt.media + moved(shown_media, len(prompt)),
        )
        with self._changed:
            if client is not None:
                self._attendance.asks(client)
            self._unsent.append(_Ask(request, prompt, keys[0], client, shown, answer))
            self._changed.notify()
        return answer

    def join(self, client: int) -> None:
        """Line a client up in the middle of a round."""
        with self._changed:
            self._attendance.line_up([client])

    def leave(self, client: int) -> None:
        """Say that a client needs no further turn. Any that takes its place counts as away."""
        with self._changed:
            self._unsent = [ask for ask in self._unsent if ask.client != client]
            self._attendance.leaves(client)
            self._changed.notify()

    @contextmanager
    def aside(self, client: int) -> Iterator[None]:
        """Let lockstep go on without a client that is away."""
        with self._changed:
            self._attendance.steps_aside(client)
            self._changed.notify()
        try:
            yield
        finally:
            with self._changed:
                self._attendance.comes_back(client)

    def send(self) -> Callable[[], dict[Future[list[Completion]], list[Completion]]]:
        """Let workers start on what has been asked for, and return at once.

        In a round with `previews`, one other thread may call what this gives, for the answers that
        are newly whole. It may miss some, and a restarted engine may sample others.
        """
        assert self._exchange
        self._exchange(*self._taken(), until="sent")
        preview, asks, seen = self._exchange.preview, dict(self._open), dict[int, Completion]()
        return lambda: {ask.answer: x for ask, x in _answered(asks, seen, preview()).items()}

    def finish(self, lockstep: bool = True, check: Callable[[], None] = lambda: None) -> None:
        """Drive the engine until this round has nothing more to sample. `check` may raise."""
        assert self._exchange
        ended: dict[int, Completion] = {}
        self.idle_seconds = 0.0
        with self._round:
            while True:
                next_orders = partial(self._orders, ended, lockstep, check)
                orders = self._hosts.lead(next_orders) if self._has_clients else next_orders()
                if not orders:
                    break
                ended = self._exchange(*orders, until="all" if lockstep else "any")
        self._exchange = None  # It may hold the cache.

    def _orders(
        self, ended: Mapping[int, Completion], lockstep: bool, check: Callable[[], None]
    ) -> _Orders | None:
        """Hand out answers. Then give the new requests and the caches to free, or None to end."""
        with self._changed:
            for ask, completions in _answered(self._open, self._ended, ended).items():
                self._hand_out(ask, completions)
            for number in ended:
                del self._open[number]
            check()
            self._changed.wait_for(lambda: not self._attendance.away, _GRACE_SECONDS)
            since = time.perf_counter()
            while self._must_wait(lockstep):
                self._changed.wait(_POLL_SECONDS)
                check()
            self.idle_seconds += time.perf_counter() - since
            orders = self._taken()
            return orders if self._open else None

    def _must_wait(self, lockstep: bool) -> bool:
        has_work = self._open or any(map(self._may_go, self._unsent))
        if self._attendance.away:
            return lockstep or not has_work
        return bool(self._attendance.aside) and not (self._open or self._unsent)

    def _hand_out(self, ask: _Ask, completions: list[Completion]) -> None:
        if ask.client is not None:
            [one] = completions
            self._attendance.is_answered(ask.client, ask.shown + len(one.ids))
            is_full = one.finish_reason == "length" and len(one.ids) == ask.request.max_tokens
            if ask.is_slice and is_full:
                completions = [one._replace(finish_reason="")]
        ask.answer.set_result(completions)

    def _may_go(self, ask: _Ask) -> bool:
        return ask.client is None or self._attendance.tokens_left(ask.client) > 0

    def _taken(self) -> _Orders:
        """Number the requests, and join a group's equal new prompts, to be computed once."""
        asks = list(filter(self._may_go, self._unsent))
        self._unsent = list(itertools.filterfalse(self._may_go, self._unsent))
        if self._has_clients:
            asks.sort(key=lambda ask: (ask.client, ask.key))
        continuing = {ask.client for ask in asks if ask.request.earlier}
        freed = self._attendance.caches_to_free(in_use=continuing | self._open.keys())
        joined: dict[Hashable, Request] = {}
        for ask in asks:
            request = ask.request = self._numbered(ask)
            self._open |= dict.fromkeys(request.numbers, ask)
            joins: Hashable = request.numbers
            if request.keeps_cache and not request.earlier:
                joins = ask.key.draw, ask.prompt.key, request.max_tokens, request.stop
            if first := joined.get(joins):
                seeds, numbers = first.seeds + request.seeds, first.numbers + request.numbers
                request = replace(first, seeds=seeds, numbers=numbers)
            joined[joins] = request
        return list(joined.values()), freed

    def _numbered(self, ask: _Ask) -> Request:
        """A client's request has the client's number and cache, unless another has those."""
        request, client = ask.request, ask.client
        if client is None:
            first = len(self._open)
            return replace(request, numbers=tuple(range(first, first + len(request.seeds))))
        assert request.max_tokens
        most = min(request.max_tokens, self._attendance.tokens_left(client))
        ask.is_slice = most < request.max_tokens
        if client in self._open:
            return replace(request, numbers=(next(self._spare_numbers),), max_tokens=most)
        self._attendance.keeps_cache(client)
        return replace(request, numbers=(client,), max_tokens=most, keeps_cache=True)


def _answered(
    asks: Mapping[int, _Ask], kept: dict[int, Completion], ended: Mapping[int, Completion]
) -> dict[_Ask, list[Completion]]:
    """Add `ended` to what is `kept`, and take out the answers that this makes whole."""
    kept |= ended
    return {
        ask: [kept.pop(number) for number in ask.request.numbers]
        for ask in dict.fromkeys(asks[number] for number in sorted(ended))
        if all(number in kept for number in ask.request.numbers)
    }
