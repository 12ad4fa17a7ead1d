"""Signals and the time limit. They only set a flag; the run stops where it is safe to."""

import math
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import jax

from grpojax.errors import Interrupted
from grpojax.runtime.hosts import Hosts
from grpojax.training.watchdog import Watchdog
from grpojax.worker.forks import STOP_SIGNALS, undone_in_forks

TIME_LIMIT_STATUS = 75


class Stopping:
    """Decides when a run stops early.

    While `must_finish_step` is set, the weights are past the last step, and a stop has to wait.
    That happens only if a step makes several `updates`.
    """

    def __init__(
        self, limit_minutes: float | None, updates: int, hosts: Hosts, started: float
    ) -> None:
        self._reserve, self._can_abandon = 0.0, hosts.count == 1 and updates == 1
        self.must_finish_step = False
        self._limit = limit_minutes * 60 if limit_minutes else math.inf
        self._hosts, self._started = hosts, started
        self._signal: int | None = None
        self._polls, self._are_hosts_level = 0, hosts.count == 1

    @contextmanager
    def listening(self, spared: Collection[int] = ()) -> Iterator[None]:
        """Take the signals, but for those `spared`, for a while. Only the main thread can."""

        def note(number: int, _: object) -> None:
            self._signal = self._signal or number

        def handle(handlers: Mapping[int, Any]) -> dict[int, Any]:
            is_main = threading.current_thread() is threading.main_thread()
            return {n: signal.signal(n, handler) for n, handler in handlers.items() if is_main}

        is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        numbers = [n for n in STOP_SIGNALS if not (is_under_nohup and n == signal.SIGHUP)]
        give_back = partial(handle, handle({n: note for n in numbers if n not in spared}))

        try:
            with undone_in_forks(give_back):
                yield
        finally:
            give_back()

    def watching(
        self, stall_minutes: float | None, report: Callable[[str], None] | None
    ) -> AbstractContextManager[None]:
        """End the process if its devices stall meanwhile. Each `check_stop` is a sign of progress.

        Several hosts are watched from their first step on, as one may load far slower than another.
        """
        return Watchdog(
            stall_minutes * 60 if stall_minutes else math.inf,
            lambda: self._polls if self._are_hosts_level else None,
            self._hosts.count == 1 and jax.default_backend() == "cpu",
            report,
        ).watching()

    def check_stop(self) -> None:
        """Abandon the step in hand if it is time. Several hosts can stop only between steps."""
        self._polls += 1
        if self._hosts.count == 1 and not self.must_finish_step and (reason := self._reason(0)):
            raise Interrupted(*reason)

    def between_steps(self, step_seconds: float, save_seconds: float) -> None:
        """Stop if any host must, leaving time to save. Look ahead if a step cannot be abandoned."""
        ahead, self._reserve = 0 if self._can_abandon else step_seconds, save_seconds
        for reason in filter(None, self._hosts.gather(lambda: self._reason(ahead))):
            raise Interrupted(*reason)
        self._are_hosts_level = True

    def _reason(self, ahead: float) -> tuple[str, int] | None:
        if self._signal:
            return signal.Signals(self._signal).name, 128 + self._signal
        needed = ahead + min(self._reserve, self._limit / 2)
        if time.monotonic() - self._started + needed > self._limit:
            return "the time limit", TIME_LIMIT_STATUS
        return None
