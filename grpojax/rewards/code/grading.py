"""Putting one solution through one row's tests. Its process never gets an expected value."""

import re
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from grpojax.rewards.code.formats import Call, Equation, Program, Tests
from grpojax.rewards.code.fusion import RemoteProcess
from grpojax.rewards.output import Verdict
from grpojax.runtime.python_text import literal
from grpojax.sandbox import Limits, Process, Stopped

_DECIMAL = re.compile(rb"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]{1,4})?")
_WRONG = "gave a wrong answer"
AnyProcess = Process | RemoteProcess


class _Failed(Exception):
    """A test has failed, and its processes can go on with the next."""


@dataclass(frozen=True, kw_only=True)
class Grader:
    """With `shares_processes`, a row's calls and assertions use one pair until that is stopped."""

    start: Callable[[Limits, bytes], Awaitable[AnyProcess]]
    limits: Limits
    seconds: float
    is_partial: bool
    shares_processes: bool

    async def grade(self, code: str, tests: Tests) -> Verdict:
        """Give the share of tests passed, or 1 or 0. A broken sandbox's error passes through."""
        passed, first_fault, count = 0, "", len(tests.cases)
        loaded: list[AnyProcess] = []
        with ExitStack() as running:
            for number, case in enumerate(tests.cases, 1):
                try:
                    if isinstance(case, Program):
                        await self._program(code, case)
                    else:
                        loaded = loaded or await self._loaded(code, tests, running)
                        await self._case(case, *loaded)
                    passed, can_be_kept = passed + 1, self.shares_processes
                except (_Failed, Stopped) as fault:
                    first_fault = first_fault or f"In test {number} of {count}, it {fault}."
                    if not self.is_partial:
                        return Verdict(0.0, first_fault)
                    if not (loaded or isinstance(case, Program)):  # It would never load.
                        break
                    can_be_kept = self.shares_processes and isinstance(fault, _Failed)
                if not can_be_kept:
                    running.close()
                    loaded = []
        return Verdict(passed / count, first_fault or "It passed.")

    async def _program(self, code: str, case: Program) -> None:
        limits = replace(self.limits, output_mb=self.limits.output_mb + (len(case.expected) >> 20))
        with await self.start(limits, case.stdin.encode(errors="replace")) as process:
            _result(await process.exchange({"order": "program", "code": code}, self.seconds))
            printed = process.output()
        if not is_same_output(printed, case.expected.encode(errors="replace")):
            raise _Failed(_WRONG)

    async def _loaded(self, code: str, tests: Tests, running: ExitStack) -> list[AnyProcess]:
        """Give the solution's process, and for tests in Python a process for those."""
        shared = {"helpers": tests.helpers, "entry": tests.entry}
        is_contest = isinstance(tests.cases[0], Call)
        running.push(solution := await self.start(self.limits, b""))
        order = {"order": "solution", "code": code, "stub": tests.stub, "is_contest": is_contest}
        _result(await solution.exchange(order | shared, self.seconds))
        if not isinstance(tests.cases[0], str):
            return [solution]
        running.push(tester := await self.start(self.limits, b""))
        sources = [] if tests.entry else [tests.setup, *tests.cases]
        _result(await tester.exchange({"order": "tests", "sources": sources, **shared}, 60))
        await self._test(tests.setup, solution, tester)
        return [solution, tester]

    async def _case(
        self, case: Call | Equation | str, solution: AnyProcess, *tester: AnyProcess
    ) -> None:
        if isinstance(case, str):
            return await self._test(case, solution, *tester)
        if isinstance(case, Call):
            order = {"order": "call", "function": case.function, "arguments": case.arguments}
            is_right = _result(await solution.exchange(order, self.seconds)) in case.accepted
        else:
            order = {"order": "evaluate", "call": case.call}
            is_right = _spells(_result(await solution.exchange(order, self.seconds)), case.expected)
        if not is_right:
            raise _Failed(_WRONG)

    async def _test(self, source: str, solution: AnyProcess, tester: AnyProcess) -> None:
        """Carry texts between the two until the tests' process has a verdict."""
        left = dict.fromkeys([solution, tester], self.seconds)
        message: Any = {"order": "test", "source": source}
        while isinstance(message := await tester.exchange(message, left[tester]), str):
            message = await solution.exchange(message, left[solution])
            if not isinstance(message, str):  # It would be taken for an order of ours.
                raise Stopped("garbled its reply")
            left = {one: seconds - one.spent for one, seconds in left.items()}
        _result(message)


def _result(reply: Any) -> Any:
    if isinstance(reply, dict) and "result" in reply:
        return reply["result"]
    match reply:
        case {"error": "AssertionError"}:
            raise _Failed("failed an assertion")
        case {"error": str(name)} if name.isidentifier():
            raise _Failed(f"raised {name:.60}")
    raise Stopped("garbled its reply")


def _spells(text: Any, expected: Any) -> bool:
    """Tell whether a solution's text is a literal of that value. A long one is not even read."""
    try:
        if text == (usual := repr(expected)):
            return True
        return len(text) < 8 * len(usual) + 400 and bool(literal(text) == expected)
    except (SyntaxError, ValueError, TypeError, ArithmeticError, MemoryError, RecursionError):
        return False


def is_same_output(printed: bytes, expected: bytes) -> bool:
    """Compare line by line and word by word. `1.50` equals `1.5`, but `01` does not equal `1`."""
    if printed == expected:
        return True
    printed, expected = printed.strip(), expected.strip()
    if printed.count(b"\n") != expected.count(b"\n"):
        return False
    for line, wanted in zip(printed.split(b"\n"), expected.split(b"\n"), strict=True):
        words = wanted.split()
        given = line.split(maxsplit=len(words))
        if given != words and not (len(given) == len(words) and all(map(_is_same, given, words))):
            return False
    return True


def _is_same(word: bytes, wanted: bytes) -> bool:
    if word != wanted and _DECIMAL.fullmatch(word) and _DECIMAL.fullmatch(wanted):
        return Decimal(word.decode()) == Decimal(wanted.decode())
    return word == wanted
