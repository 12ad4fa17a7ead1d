"""An exchange with worker processes, which outlives their restarts."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from grpojax.engines.dealing import Dealer
from grpojax.engines.engine import Engine, Request, SamplingSettings, stamped
from grpojax.types import Completion
from grpojax.worker.batching import Until
from grpojax.worker.kept_images import KeptImages
from grpojax.worker.spool import Spool

Orders = list[dict[str, Any]]
"""The arguments of `EngineServer.exchange`, for each of this host's replicas."""
Ask = Callable[[Callable[[], Iterable[Orders]]], dict[int, Completion]]
"""Has the replicas carry out the orders that a function gives, and gives the last ones' result.

After a restart it calls the function again.
"""


class WorkerExchange:
    """Knows enough to bring restarted replicas back to where they were.

    That is every order so far: played again, they leave the same caches, and so the same bits.
    After `until="any"` timing has had a say, and only the open requests are sent again. `own` is
    this host's part of the `replicas`.
    """

    def __init__(
        self,
        engine: Engine,
        sampling: SamplingSettings,
        previews: bool,
        replicas: int,
        own: slice,
        ask: Ask,
    ) -> None:
        self._engine, self._sampling, self._previews = engine, asdict(sampling), previews
        self._dealer, self._own, self._ask = Dealer(replicas, sampling.max_new_tokens), own, ask
        self._open: dict[int, Request] = {}
        self._history: list[Orders] | None = []
        self._epoch: int | None = None
        self._spool: Spool | None = None
        self._kept_images = KeptImages()

    def __call__(
        self, add: Sequence[Request] = (), release: Sequence[int] = (), until: Until = "all"
    ) -> dict[int, Completion]:
        """Send the orders, and give the completions that have ended."""
        self._dealer.forget(release)
        for request in add:
            self._open |= dict.fromkeys(request.numbers, request)
        latest = self._orders(add, release, until)
        ended = self._ask(lambda: self._with_pixels(self._due(latest, until)))
        if self._history is not None:
            self._history = None if until == "any" else [*self._history, latest]
        self._dealer.forget([n for n in ended if not self._open.pop(n).keeps_cache])
        return ended

    def preview(self) -> dict[int, Completion]:
        """Read what this host's replicas have put in the spool."""
        steps = spool.new_items() if (spool := self._spool) else ()
        ended = {number: output for step in steps for number, output in step.items()}
        return stamped(ended, self._engine)

    def _due(self, latest: Orders, until: Until) -> list[Orders]:
        """Give replicas that have not seen this exchange all that they have missed."""
        if self._epoch == self._engine.epoch:
            return [latest]
        if self._history is None:
            singles = [request.single(number) for number, request in self._open.items()]
            first, *rest = [self._orders(singles, (), until)]
        else:
            first, *rest = [*self._history, latest]
        # A killed replica may have left half an item in the last spool.
        self._epoch, self._spool = self._engine.epoch, Spool() if self._previews else None
        self._kept_images = KeptImages()
        opening = {"sampling": self._sampling, "spool_path": self._spool and self._spool.path}
        return [[order | opening for order in first], *rest]

    def _with_pixels(self, due: list[Orders]) -> Iterator[Orders]:
        """Load images only as they are sent, so that the history holds none."""
        for orders in due:
            yield [x | {"add": self._kept_images.sent(x["add"], x["release"])} for x in orders]

    def _orders(self, add: Sequence[Request], release: Sequence[int], until: Until) -> Orders:
        shares = self._dealer.deal(add)[self._own]
        return [{"add": list(map(vars, x)), "release": release, "until": until} for x in shares]
