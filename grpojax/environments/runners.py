"""Where users' tools and environments run: on a thread, or in one task of their event loop."""

import asyncio
import ctypes
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Protocol

from grpojax.environments import children
from grpojax.errors import RunFailure
from grpojax.runtime import awaiting
from grpojax.runtime.masking import describe, masked_error
from grpojax.worker.forks import ending_forks

Work = Callable[[], Any]
_Job = tuple[Work, Future[Any]]


class CallFailed(Exception):
    """Users' code raised or took too long. The model may be told the message, the log `detail`."""

    def __init__(self, message: str, detail: str = "") -> None:
        super().__init__(message)
        self.detail = detail or message


class EnvironmentFailed(Exception):
    """The environment itself went wrong, which says nothing about the policy."""


class Runner(Protocol):
    """What `Calls` needs of the place where a call runs. It asks on the episodes' loop."""

    def submit(self, work: Work) -> Future[Any]:
        """Queue a call."""

    def interrupt(self, future: Future[Any]) -> None:
        """End a call that is overdue or no longer wanted, as far as that can be done."""

    def queued_seconds(self) -> float:
        """Give the time that the latest call has waited for a core. Only Linux tells."""
        return 0


class ThreadRunner(Runner):
    """Runs plain functions in order, on one thread: a database connection may be bound to that."""

    def __init__(self) -> None:
        self.is_closed = False
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._earlier_children: set[int] | None = None
        self._earlier_queueing = 0.0
        self._thread = threading.Thread(target=self._serve, name="episode", daemon=True)
        self._thread.start()
        self._folder = children.folder_of(self._thread)
        self._clock: int | None = None
        if sys.platform == "linux":
            self._clock = time.pthread_getcpuclockid(self._thread.ident or 0)

    def submit(self, work: Work) -> Future[Any]:
        """Queue a call."""
        self._jobs.put((work, future := Future[Any]()))
        return future

    def interrupt(self, future: Future[Any]) -> None:
        """Leave the thread behind, and kill the processes that this call has started."""
        if not future.cancel() and (earlier := self._earlier_children) is not None:
            children.kill_families(children.of_thread(self._folder) - earlier)
        self.close()

    def cpu_seconds(self) -> float:
        """Give the thread's processor time, or 0 once it has ended. Only Linux tells."""
        with suppress(OSError):
            return 0 if self._clock is None else time.clock_gettime(self._clock)
        return 0

    def queued_seconds(self) -> float:
        """Give the time that the latest call has waited for a core. Only Linux tells."""
        return children.queued_seconds(self._folder) - self._earlier_queueing

    def force_exit(self) -> None:
        """Have the call raise SystemExit at its next line of Python."""
        _exit_in(self._thread)

    async def clear(self) -> None:
        """Kill every process that the thread has started."""
        if pids := children.of_thread(self._folder):
            await asyncio.to_thread(children.kill_families, pids)

    def close(self) -> None:
        """Let the thread end."""
        self.is_closed = True
        self._jobs.put(None)

    def _serve(self) -> None:
        for work, future in iter(self._jobs.get, None):
            self._earlier_children = children.of_thread(self._folder)
            self._earlier_queueing = children.queued_seconds(self._folder)
            if future.set_running_or_notify_cancel():
                try:
                    with ending_forks():
                        result = work()
                    future.set_result(result)
                except BaseException as error:
                    future.set_exception(_failure(error))


class TaskRunner(Runner):
    """Awaits calls in order, in one task: anyio's clients must be closed where they were opened."""

    def __init__(self) -> None:
        self._loop = awaiting.event_loop()
        self._jobs: asyncio.Queue[_Job | None] = asyncio.Queue()
        self._task: asyncio.Task[Any] | None = None
        self._current: Future[Any] | None = None
        self._cancellations = 0
        awaiting.begun(self._serve())

    def submit(self, work: Work) -> Future[Any]:
        """Queue a call."""
        self._loop.call_soon_threadsafe(self._jobs.put_nowait, (work, future := Future[Any]()))
        return future

    def interrupt(self, future: Future[Any]) -> None:
        """Cancel a call. The task goes on with the next."""

        def cancel() -> None:
            if self._task and self._current is future:
                self._cancellations += self._task.cancel()

        if not future.cancel():
            self._loop.call_soon_threadsafe(cancel)

    def is_running(self, future: Future[Any]) -> bool:
        """Tell whether the loop is at this moment in that call, or in a task that it has made."""
        return self._current is future and awaiting.running_root(self._loop) is self._task

    def force_exit(self) -> None:
        """Have whatever holds the loop raise SystemExit at its next line of Python."""
        _exit_in(self._loop.thread)

    async def clear(self) -> None:
        """Cancel the tasks that its calls have made, and kill the processes of asyncio's."""
        if self._task:
            self._loop.call_soon_threadsafe(awaiting.cancel_descendants, self._task)
            if pids := self._loop.processes_of(self._task):
                await asyncio.to_thread(children.kill_families, pids)

    def close(self) -> None:
        """Let the task end."""
        self._loop.call_soon_threadsafe(self._jobs.put_nowait, None)

    async def _serve(self) -> None:
        self._task = task = asyncio.current_task()
        assert task
        while job := await self._next():
            work, future = job
            if not future.set_running_or_notify_cancel():
                continue
            self._current = future
            try:
                future.set_result(await work())
            except BaseException as error:
                future.set_exception(_failure(error))
            self._current = None
            for _ in range(self._cancellations):
                task.uncancel()
            self._cancellations = 0

    async def _next(self) -> _Job | None:
        while True:
            try:
                return await self._jobs.get()
            except asyncio.CancelledError:
                pass  # A task group that `reset` left open has failed. Only `close` can leave it.


def _exit_in(thread: threading.Thread) -> None:
    ident = ctypes.c_ulong(thread.ident or 0)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(SystemExit))


def _failure(error: BaseException) -> Exception:
    if isinstance(error, EnvironmentFailed):
        return error
    if isinstance(error, ValueError) and "signal only works in main thread" in str(error):
        # Every call would fail, and the model would be trained on that.
        return RunFailure(
            f"A tool or an environment sets a signal handler: {describe(error)}. They run on "
            "threads of their own. Remove the alarm; environment.timeout_seconds is the deadline."
        )
    return CallFailed(masked_error(str(error)), describe(error))
