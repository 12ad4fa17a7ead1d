"""Engines in worker processes: publishing to them, exchanging with them, restarting them."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from grpojax.engines.engine import Exchange, SamplingSettings, stamped
from grpojax.engines.publisher import Publication, Publisher
from grpojax.engines.worker_exchange import Orders, WorkerExchange
from grpojax.errors import RunFailure
from grpojax.models.tensors import Params
from grpojax.runtime.hosts import ALONE, Hosts
from grpojax.types import Completion
from grpojax.worker import progress
from grpojax.worker.process import Worker, WorkerError, WorkerLost
from grpojax.worker.segment import Segment

T = TypeVar("T")
_LEAST_START_SECONDS = 900
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Launch:
    """How to start one replica."""

    backend: str
    settings: Mapping[str, Any]
    environment: Mapping[str, str]
    log: Path
    python: str | None = None
    cores: list[int] | None = None


class WorkerEngine:
    """This host's replicas, which all read the same segments.

    If one is lost, all start again in a new epoch and take the weights from the segments.
    """

    def __init__(
        self,
        launches: Sequence[Launch],
        publisher: Publisher,
        timeout_seconds: float = 1800,
        max_restarts: int = 3,
        hosts: Hosts = ALONE,
        check_stop: Callable[[], None] = lambda: None,
    ) -> None:
        self.epoch = self.slots = 0
        self.version: int | None = None
        self.publisher = publisher
        self.workers: list[Worker] = []
        self._launches, self._hosts, self._check_stop = launches, hosts, check_stop
        self._timeout, self._max_restarts = timeout_seconds, max_restarts
        self._wants_sleep = False
        self._counters = [Segment(progress.LAYOUT, "progress") for _ in launches]
        self._start()

    def publish(self, params: Params, version: int) -> None:
        """Drain, write, commit and confirm. A sleeping engine gets the weights when it wakes."""
        for kind in self.publisher.due():
            if self._held:
                self._agreed(lambda kind=kind: self._call("begin", kind=kind))  # type: ignore[misc]
            self.publisher.write(kind, params, version)
        self.version = version
        self._agreed(lambda: None)

    @contextmanager
    def open(self, sampling: SamplingSettings, previews: bool = False) -> Iterator[Exchange]:
        """Sample on every host's replicas, which go on decoding between the calls."""
        count, hosts = len(self._launches), self._hosts
        own = slice(count * hosts.index, count * (hosts.index + 1))
        yield WorkerExchange(self, sampling, previews, count * hosts.count, own, self._ask)
        with suppress(WorkerLost):  # The next call finds that out, and restarts them.
            self._send("end_exchange", [{}] * len(self.workers))

    def sleep(self) -> None:
        """Have the replicas give their memory back."""
        self._wants_sleep = True
        self._agreed(lambda: None)

    def wake(self) -> None:
        """Wake the replicas, and give them the latest weights."""
        self._wants_sleep = False
        self._agreed(lambda: None)

    def pids(self) -> list[int]:
        """List the workers that have reported in."""
        return [worker.pid for worker in self.workers if worker.pid]

    def close(self) -> None:
        """End the workers and free the segments."""
        self._stop()
        self.publisher.close()
        while self._counters:
            self._counters.pop().close()

    def _start(self) -> None:
        self.epoch += 1
        self._is_built = self._is_asleep = False
        self._held: dict[str, Publication] = {}
        self._unanswered = 1  # A worker answers when it has been built.
        for launch, counter in zip(self._launches, self._counters, strict=True):
            settings: dict[str, Any] = {
                "backend": launch.backend,
                "settings": launch.settings,
                "cores": launch.cores,
                "counter": counter.path,
            }
            settings |= {"layouts": self.publisher.layouts, "epoch": self.epoch}
            server = "grpojax.worker.server:EngineServer"
            worker = Worker(
                server, settings, launch.log, launch.environment, launch.python, self._check_stop
            )
            self.workers.append(worker)

    def _stop(self) -> None:
        while self.workers:
            self.workers.pop().close()

    def _agreed(self, work: Callable[[], T]) -> list[T]:
        return self._hosts.gather(lambda: self._supervised(work))

    def _supervised(self, work: Callable[[], T]) -> T:
        """Do some work with replicas that are up to date, restarting them as often as allowed."""
        restarts = 0
        while True:
            try:
                if not self.workers:
                    self._start()
                self._catch_up()
                return work()
            except (WorkerLost, WorkerError) as loss:
                what = str(loss) if isinstance(loss, WorkerLost) else f"failed with {loss}"
                # An engine that raises while it is being built would only do so again.
                is_hopeless = (
                    isinstance(loss, WorkerError) and not self._is_built and self.epoch == 1
                )
                lost = list(self.workers)
                self._stop()
                lines = "\n".join(worker.last_lines() for worker in lost)
                if is_hopeless or restarts == self._max_restarts:
                    tried = f" after {restarts} restarts" if restarts else ""
                    raise RunFailure(
                        f"The engine {what}{tried}. Its last lines:\n{lines}"
                    ) from None
                log.warning("The engine %s. Restarting it, in epoch %d.", what, self.epoch + 1)
                restarts += 1

    def _catch_up(self) -> None:
        if not self._is_built:
            self._answers(max(self._timeout, _LEAST_START_SECONDS))
            self._is_built = True
        if self._wants_sleep and not self._is_asleep:
            self._call("sleep")
        elif self._is_asleep and not self._wants_sleep:
            for survivors in self._call("wake"):
                self._held = {kind: held for kind, held in self._held.items() if kind in survivors}
                for kind, publication in self._held.items():
                    publication.confirm(survivors[kind])
        self._is_asleep = self._wants_sleep
        for kind, publication in self.publisher.latest.items():
            if self._held.get(kind) is not publication and not self._is_asleep:
                for read_back in self._call("commit", manifest=publication.manifest):
                    publication.confirm(read_back)
                self._held[kind] = publication

    def _ask(self, due: Callable[[], Iterable[Orders]]) -> dict[int, Completion]:
        def own_answers() -> list[tuple[dict[int, Completion], int]]:
            for orders in due():
                answers = self._answers(self._timeout)  # A "sent" has left its own unread.
                if orders[0]["until"] == "sent":
                    # So the replicas have their answers pickled by the time that we ask.
                    self._send("exchange", [order | {"until": "all"} for order in orders])
                else:
                    self._send("exchange", orders)
                    answers += self._answers(self._timeout)
            return [(self._stamped(answer), answer["slots"]) for answer in answers if answer]

        ended: dict[int, Completion] = {}
        for completions, slots in chain.from_iterable(self._agreed(own_answers)):
            ended |= completions
            self.slots += slots
        return ended

    def _stamped(self, answer: Mapping[str, Any]) -> dict[int, Completion]:
        if (answer["version"], answer["epoch"]) != (self.version, self.epoch):
            raise RunFailure(
                f"The engine sampled from policy version {answer['version']} in epoch "
                f"{answer['epoch']}, but version {self.version} in epoch {self.epoch} was due."
            )
        return stamped(answer["ended"], self)

    def _call(self, method: str, **arguments: Any) -> list[Any]:
        self._send(method, [arguments] * len(self.workers))
        return self._answers(self._timeout)[-len(self.workers) :]

    def _send(self, method: str, arguments: Sequence[Mapping[str, Any]]) -> None:
        self._unanswered += 1
        for worker, own in zip(self.workers, arguments, strict=True):
            worker.send(method, self._timeout, **own)

    def _answers(self, seconds: float) -> list[Any]:
        """Wait for every call that has been sent, and give each one's answers in turn."""
        pairs = list(zip(self.workers, self._counters, strict=True))
        answers = []
        for _ in range(self._unanswered):
            answers += [one.receive(seconds, count.tensors["count"].item) for one, count in pairs]
        self._unanswered = 0
        return answers
