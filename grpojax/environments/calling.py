"""Calling users' tools, environments and agents from an episode's coroutine, with deadlines.

All of this runs on the episodes' event loop, where no code of users' can hold a deadline up.
"""

import asyncio
import inspect
import math
import time
from concurrent.futures import Future
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from grpojax.chat.asking import Speaker
from grpojax.environments.runners import CallFailed, Runner, TaskRunner, ThreadRunner, Work
from grpojax.errors import RunFailure

_TICKS_A_DEADLINE = 20
_LONGEST_TICK_SECONDS = 0.5
_PATIENT_DEADLINES = 10
_LEAST_PATIENCE_SECONDS = 30


class Overdue(CallFailed):
    """A call has passed its deadline."""


@dataclass(eq=False)
class _Call:
    """`settled` is done once it has ended or is overdue.

    `seconds` is its own time so far, and `computed` the part that its thread spent on a core.
    `cpu_seconds` is where that thread's clock stood at the last lap. An agent has a `speaker`.
    Its time counts from the last of its `turns`, in which it has `held` the loop for so long.
    """

    name: str
    runner: Runner
    result: Future[Any]
    settled: asyncio.Future[None]
    speaker: Speaker | None
    turns: int = 0
    held: float = 0
    was_forced: bool = False
    seconds: float = 0
    computed: float = 0
    cpu_seconds: float = 0
    seen_at: float = field(default_factory=time.monotonic)

    def lap(self) -> float:
        """Give its thread's processor time since the last lap."""
        if not isinstance(self.runner, ThreadRunner):
            return 0
        before, self.cpu_seconds = self.cpu_seconds, self.runner.cpu_seconds()
        return max(self.cpu_seconds - before, 0)

    def has_used(self, seconds: float) -> bool:
        """Tell whether it has had so long. A busy host's wait for a core is given back."""
        if self.seconds <= seconds:
            return False
        return max(self.seconds - self.runner.queued_seconds(), self.computed) > seconds

    def holds_the_loop(self) -> bool:
        """Tell whether no other coroutine of users' can run at this moment."""
        return isinstance(self.runner, TaskRunner) and self.runner.is_running(self.result)

    def follow_turns(self, tick: float, is_holder: bool) -> None:
        """Start an agent's time anew at each turn. Force one that is overdue to end."""
        if not self.speaker:
            return
        if self.speaker.is_waiting or self.speaker.turns != self.turns:
            is_in_one_turn = self.speaker.turns == self.turns
            self.held = self.held + tick if is_holder and is_in_one_turn else 0
            self.turns, self.seconds, self.computed = self.speaker.turns, 0, 0
        is_stuck = self.settled.done() and not (self.result.done() or self.was_forced)
        if is_stuck and (self.holds_the_loop() or isinstance(self.runner, ThreadRunner)):
            assert isinstance(self.runner, ThreadRunner | TaskRunner)
            self.was_forced = True
            self.runner.force_exit()


class Calls:
    """A run's calls: at most `most` run at once, and each gets `seconds` of its own time.

    Calls take time from each other, since coroutines share one loop and threads one interpreter.
    So a clock ticks, and charges each call only with what no other call has used. If 16 `async`
    tools each block the loop for 0.5 s, the last ends after 8 s, and has been charged 0.5 s.

    A call that is overdue keeps its slot until it really ends.
    """

    def __init__(self, seconds: float, most: int | None = None) -> None:
        self._seconds, self._most = seconds, most
        self._slots = asyncio.Semaphore(most) if most else None
        self._running: set[_Call] = set()
        self._clock: asyncio.Task[None] | None = None
        self._is_stopping, self._jam = False, ""

    async def run(
        self,
        name: str,
        runner: Runner,
        work: Work,
        speaker: Speaker | None = None,
        is_timed: bool = True,
    ) -> Any:
        """Give the result of `work`, or raise CallFailed. An agent's time starts anew each turn."""
        if self._slots:
            await self._slots.acquire()
        loop = asyncio.get_running_loop()
        call = _Call(name, runner, runner.submit(work), loop.create_future(), speaker)
        call.seconds = 0 if is_timed else -math.inf
        self._running.add(call)
        call.lap()
        call.result.add_done_callback(lambda _: loop.call_soon_threadsafe(self._end, call))
        if not self._clock or self._clock.done():
            self._clock = asyncio.create_task(self._keep_time())
        try:
            await call.settled
            if call.result.done():
                return call.result.result()
            awaited = "request or result" if speaker else "result"
            raise Overdue(f"No {awaited} came within {self._seconds:g} s.")
        finally:
            if not call.result.done():
                runner.interrupt(call.result)
                if self._is_stopping:
                    self._end(call)

    def check(self) -> None:
        """Raise, on any thread, if overdue calls have long kept all others from running."""
        if self._jam:
            raise RunFailure(self._jam)

    def stop(self) -> None:
        """Let no overdue call hold up the closing of instances."""
        self._is_stopping = True
        for call in [call for call in self._running if call.settled.done()]:
            self._end(call)

    def _end(self, call: _Call) -> None:
        if not call.settled.done():
            call.settled.set_result(None)
        if call in self._running:
            self._running.remove(call)
            if self._slots:
                self._slots.release()

    async def _keep_time(self) -> None:
        tick = min(self._seconds / _TICKS_A_DEADLINE, _LONGEST_TICK_SECONDS)
        while self._running:
            await asyncio.sleep(tick)
            holder = next((call for call in self._running if call.holds_the_loop()), None)
            for call in self._running:
                call.follow_turns(tick, call is holder)
            self._charge(holder, longest=2 * tick)
            self._jam = self._jammed(holder)

    def _charge(self, holder: _Call | None, longest: float) -> None:
        """A tick over `longest` means that the whole process stood still."""
        used = {call: call.lap() for call in self._running if not call.settled.done()}
        now, total = time.monotonic(), sum(used.values())
        for call, own in used.items():
            is_blocked = isinstance(call.runner, TaskRunner) and holder not in (None, call)
            if self._is_stopping or not is_blocked:
                call.seconds += max(own, min(now - call.seen_at - (total - own), longest))
            call.seen_at, call.computed = now, call.computed + own
            if call.has_used(self._seconds):
                call.settled.set_result(None)

    def _jammed(self, holder: _Call | None) -> str:
        patience = max(_PATIENT_DEADLINES * self._seconds, _LEAST_PATIENCE_SECONDS)
        since = time.monotonic() - patience
        stuck = [call for call in self._running if call.settled.done() and call.seen_at < since]
        if holder and holder.held > _LEAST_PATIENCE_SECONDS:
            return (
                f"{holder.name} blocks the event loop while it waits for the model, so no other "
                "can run. In `async def` use an async client, or make it a plain function."
            )
        if holder and holder in stuck:
            return (
                f"{holder.name} still blocks the event loop {patience:g} s past its deadline, so "
                "no other `async` call can run. Have it await, or make it a plain function."
            )
        if len(stuck) == self._most:
            return (
                f"{stuck[0].name} is still running {patience:g} s past its deadline, and such "
                "calls hold all of environment.max_parallel_calls. Give it a timeout of its own."
            )
        return ""


class Caller:
    """Makes one episode's calls.

    Its methods and plain functions run one after another: the `async` methods all in one task, and
    the plain ones on one thread. Other `async` functions get a task each, and run side by side.
    With a `speaker`, the one call is a whole agent.
    """

    def __init__(self, calls: Calls, speaker: Speaker | None = None) -> None:
        self._run, self._in_order = partial(calls.run, speaker=speaker), asyncio.Lock()
        self._thread: ThreadRunner | None = None
        self._task: TaskRunner | None = None

    async def __call__(
        self, name: str, work: Work, is_method: bool = True, is_timed: bool = True
    ) -> Any:
        """Give the result of `work`, or raise CallFailed. `async` work may keep its own time."""
        is_async = inspect.iscoroutinefunction(work)
        async with self._in_order if is_method or not is_async else nullcontext():
            if is_async:
                return await self._awaited(name, work, is_method, is_timed)
            if not self._thread or self._thread.is_closed:
                self._thread = ThreadRunner()
            result = await self._run(name, self._thread, work)
            if inspect.isawaitable(result):
                return await self._awaited(name, lambda: result, is_method)
            return result

    def close(self) -> None:
        """Let the thread and the task end."""
        for runner in filter(None, [self._thread, self._task]):
            runner.close()

    async def leave_nothing(self) -> None:
        """Close, and also end the tasks and the processes that the calls have left running."""
        try:
            for runner in filter(None, [self._thread, self._task]):
                await runner.clear()
        finally:
            self.close()

    async def _awaited(self, name: str, work: Work, is_method: bool, is_timed: bool = True) -> Any:
        if is_method:
            self._task = self._task or TaskRunner()
            return await self._run(name, self._task, work, is_timed=is_timed)
        with closing(TaskRunner()) as task:
            return await self._run(name, task, work, is_timed=is_timed)
