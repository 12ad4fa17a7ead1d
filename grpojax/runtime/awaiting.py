"""Running users' `async` functions, on one lasting loop, which clients that they keep rely on."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

from grpojax.runtime.masking import describe

_USERS = "users' code"
_LOOP_LOCK = threading.Lock()
_roots: WeakKeyDictionary[asyncio.Task[Any], asyncio.Task[Any]] = WeakKeyDictionary()


class Loop(asyncio.SelectorEventLoop):
    """Runs on a `thread` of its own, and knows which task each process was started under."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._processes = WeakKeyDictionary[asyncio.Task[Any], list[Any]]()
        self.set_task_factory(_descendant)
        self.thread = threading.Thread(target=self._run, name=name, daemon=True)
        self.thread.start()

    def processes_of(self, root: asyncio.Task[Any]) -> list[int]:
        """List the running processes that a task, or its descendants, have started by asyncio."""
        started = self._processes.get(root, [])
        return [one.get_pid() for one in started if one.get_returncode() is None]

    async def subprocess_exec(self, *given: Any, **named: Any) -> Any:
        """Start a program."""
        return self._noted(*await super().subprocess_exec(*given, **named))

    async def subprocess_shell(self, *given: Any, **named: Any) -> Any:
        """Start a shell."""
        return self._noted(*await super().subprocess_shell(*given, **named))

    def _noted(self, transport: Any, protocol: Any) -> Any:
        if root := running_root(self):
            self._processes.setdefault(root, []).append(transport)
        return transport, protocol

    def _run(self) -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # Any task's would end all the others.
                self.run_forever()


def awaited(results: list[Any]) -> list[Any]:
    """Await coroutines side by side. Other results stay as they are."""
    if not any(map(inspect.isawaitable, results)):
        return results

    async def one(result: Any) -> Any:
        return await _guarded(result) if inspect.isawaitable(result) else result

    async def together() -> list[Any]:
        return await asyncio.gather(*map(one, results))

    future = begun(together())
    try:
        return future.result()
    finally:
        future.cancel()


def begun(work: Awaitable[Any], loop: str = _USERS) -> Future[Any]:
    """Start on the loop of that name."""
    return asyncio.run_coroutine_threadsafe(_guarded(work), event_loop(loop))


def event_loop(name: str = _USERS) -> Loop:
    """Give the loop of that name, which has a thread of its own."""
    with _LOOP_LOCK:  # Two functions may be the first at once, and `cache` would make two loops.
        return _event_loop(name)


def running_root(loop: asyncio.AbstractEventLoop) -> asyncio.Task[Any] | None:
    """Give the task that a loop is in at this moment, or else the first of its ancestors."""
    task = asyncio.current_task(loop)
    return task and _roots.get(task, task)


def cancel_descendants(root: asyncio.Task[Any]) -> None:
    """Cancel, on its loop, the tasks that one has made, however indirectly."""
    for task in asyncio.all_tasks(root.get_loop()):
        if _roots.get(task) is root:
            task.cancel()


async def _guarded(work: Awaitable[Any]) -> Any:
    try:
        return await work
    except (SystemExit, KeyboardInterrupt, asyncio.CancelledError) as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise RuntimeError(describe(error)) from None  # They would end the loop unseen.


def _descendant(loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Task[Any]:
    task = asyncio.Task(work, loop=loop, **options)
    if root := running_root(loop):
        _roots[task] = root
    return task


_event_loop = cache(Loop)
