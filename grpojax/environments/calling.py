"""Calling users' tools and environments from an episode's coroutine, each call with a deadline."""

import asyncio
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext
from queue import SimpleQueue
from typing import Any

from grpojax.awaiting import begun
from grpojax.config.functions import describe
from grpojax.errors import RunFailure
from grpojax.worker.forks import ending_forks

_Job = tuple[Callable[[], Any], Future[Any]]


class CallFailed(Exception):
    """Users' code raised or took too long. The model may be told the message, the log `detail`."""

    def __init__(self, message: str, detail: str = "") -> None:
        super().__init__(message)
        self.detail = detail or message


class Caller:
    """Makes one episode's calls. `room` bounds those of all episodes that run at once.

    Plain functions run one after another on one thread, since a database connection may be bound
    to the thread that made it. A thread that misses its deadline is left behind. Coroutines run on
    the loop of users' code, so one that blocks it cannot hold up a deadline.
    """

    def __init__(self, seconds: float, room: asyncio.Semaphore | None = None) -> None:
        self._seconds, self._room, self._in_order = seconds, room, asyncio.Lock()
        self._jobs: SimpleQueue[_Job | None] | None = None

    async def __call__(self, work: Callable[[], Any]) -> Any:
        """Give the result of `work`, or raise CallFailed."""
        is_async = inspect.iscoroutinefunction(work)
        async with nullcontext() if is_async else self._in_order, self._room or nullcontext():
            try:
                async with asyncio.timeout(self._seconds) as deadline:
                    result = work() if is_async else await self._on_the_thread(work)
                    is_pending = inspect.isawaitable(result)
                    return await asyncio.wrap_future(begun(result)) if is_pending else result
            except (CallFailed, RunFailure):
                raise
            except Exception as error:
                if deadline.expired():
                    raise CallFailed(f"No result came within {self._seconds:g} s.") from None
                raise _failure(error) from None

    def close(self) -> None:
        """Let the thread end."""
        if self._jobs:
            self._jobs.put(None)
        self._jobs = None

    async def _on_the_thread(self, work: Callable[[], Any]) -> Any:
        if not self._jobs:
            self._jobs = SimpleQueue()
            threading.Thread(target=_serve, args=[self._jobs], name="episode", daemon=True).start()
        self._jobs.put((work, future := Future[Any]()))
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            self.close()
            raise


def _serve(jobs: "SimpleQueue[_Job | None]") -> None:
    for work, future in iter(jobs.get, None):
        if future.set_running_or_notify_cancel():
            try:
                with ending_forks():
                    result = work()
                future.set_result(result)
            except BaseException as error:
                future.set_exception(_failure(error))


def _failure(error: BaseException) -> Exception:
    if isinstance(error, ValueError) and "signal only works in main thread" in str(error):
        # Every call would fail, and the model would be trained on that.
        return RunFailure(
            f"A tool or an environment sets a signal handler: {describe(error)}. They run on "
            "threads of their own. Remove the alarm; environment.timeout_seconds is the deadline."
        )
    return CallFailed(str(error), describe(error))
