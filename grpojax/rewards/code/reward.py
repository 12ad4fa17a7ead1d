"""Scoring many completions at once, each as soon as it is known."""

import asyncio
import logging
import os
import sys
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from pydantic import Field

from grpojax.config.sections import Positive, RewardConfig, Section
from grpojax.errors import Refusal, RunFailure
from grpojax.rewards.answers import final_part
from grpojax.rewards.code.formats import Tests, code_in, read_tests
from grpojax.rewards.code.fusion import RemoteProcess
from grpojax.rewards.code.grading import AnyProcess, Grader
from grpojax.rewards.conventions import Item, Position, Reward
from grpojax.rewards.output import RewardOutput, Verdict
from grpojax.runtime.awaiting import begun
from grpojax.sandbox import Limits, Sandbox, SandboxBroken
from grpojax.types import Row

_PROGRAM = Path(__file__).with_name("inside.py")
_AUTO_WORKERS, _FAILURES_IN_A_ROW = 32, 256
log = logging.getLogger(__name__)


class CodeArgs(Section):
    """The reward's `args`. The URL is stored with the run, so it may hold no password or query."""

    seconds: Positive = 10
    memory_mb: Annotated[int, Field(ge=64, le=2**24)] = 1024
    partial: bool = False
    url: Annotated[str, Field(pattern=r"^https?://[^@?\s/][^@?\s]*$")] | None = None


class CodeReward(Reward):
    """Runs each distinct solution of a row once in a batch, so that equal ones score the same."""

    is_needed = True

    def __init__(self, config: RewardConfig) -> None:
        # Its workers are processes of the sandbox, so the runner is to start none.
        super().__init__(config.model_copy(update={"workers": "auto"}), lambda: None)
        hint = "It takes seconds, memory_mb, partial and url."
        self._settings = settings = self.read_args(CodeArgs, hint)
        usual = _AUTO_WORKERS if settings.url else min(_AUTO_WORKERS, 2 * (os.cpu_count() or 1))
        workers = usual if config.workers == "auto" else max(1, config.workers)
        self._slots, self._threads = asyncio.Semaphore(workers), ThreadPoolExecutor(workers)
        self._grader = Grader(
            start=self._start,
            limits=Limits(memory_mb=settings.memory_mb),
            seconds=settings.seconds,
            is_partial=settings.partial,
            shares_processes=not settings.url,
        )
        self.is_async, self._program, self._streak = True, _PROGRAM.read_text(), 0
        self._sandbox: Sandbox | None = None
        self._begun: dict[tuple[int, str], tuple[Row, Future[Verdict]]] = {}

    @property
    def counts(self) -> list[str]:
        """It counts the completions for which the sandbox broke."""
        return ["failures"]

    def check(self, rows: Sequence[Row], has_instances: bool = False) -> None:
        """Refuse a row whose tests cannot be read, and a host that has no sandbox."""
        for row in rows:
            try:
                tests = read_tests(row)
                if self._settings.url:  # The server has packages of its own.
                    continue
                for name in tests.packages():
                    if name != "solution" and name not in sys.modules and not find_spec(name):
                        raise ValueError(f"they import {name}, which is not installed")
            except ValueError as problem:
                raise Refusal(
                    f"{row.origin}: the {self.name} reward cannot read the row's tests: {problem}. "
                    "Mend the row, or drop it with data.transform."
                ) from None
        self._open()

    def begin(self, items: Sequence[Item]) -> list[Future[Verdict]]:
        """Start on those completions that are new."""
        self._open()
        rows, futures = {id(row): row for row, _ in items}, []
        tests_of = cache(lambda key: read_tests(rows[key]))
        for row, episode in items:
            code = code_in(final_part(episode.last_turn))
            if (key := (id(row), code)) not in self._begun:
                work = self._verdict(code, tests_of(id(row)))
                self._begun[key] = row, begun(work, "the sandbox")  # Holding the row keeps its id.
            futures.append(self._begun[key][1])
        return futures

    def __call__(self, items: Sequence[Item], position: Position) -> RewardOutput:
        """Give each completion's score, with the first failed test as an extra."""
        verdicts = [future.result() for future in self.begin(items)]
        self._forget()
        if broken := [verdict.text for verdict in verdicts if verdict.score is None]:
            counts = self.name, len(broken), len(verdicts)
            log.warning("%s: %d of %d completions have no score. %s", *counts, broken[0])
        self._streak = self._streak + len(broken) if len(broken) == len(verdicts) else 0
        if self._streak >= _FAILURES_IN_A_ROW:
            raise RunFailure(f"The reward {self.name} has stopped giving scores. {broken[0]}")
        return RewardOutput.of_verdicts(self.name, verdicts)

    def close(self) -> None:
        """End the sandbox, with all that runs in it."""
        self._forget()
        if self._sandbox:
            self._sandbox.close()
            self._sandbox = None

    def _open(self) -> None:
        if not (self._sandbox or self._settings.url):
            self._sandbox = Sandbox(self._program)

    def _forget(self) -> None:
        while self._begun:
            self._begun.popitem()[1][1].cancel()

    async def _start(self, limits: Limits, stdin: bytes) -> AnyProcess:
        if url := self._settings.url:
            return RemoteProcess(url, self._program, self._threads, limits, stdin)
        if not self._sandbox:
            raise SandboxBroken("it is closed")
        return await self._sandbox.start(limits, stdin)

    async def _verdict(self, code: str, tests: Tests) -> Verdict:
        for pause in (0, 1):
            await asyncio.sleep(pause)
            try:
                async with self._slots:
                    return await self._grader.grade(code, tests)
            except SandboxBroken as error:
                reason = str(error)
        return Verdict(None, f"The sandbox broke: {reason}.")
