"""Reading XLA's optimized program: what runs in which loop, and what the devices exchange."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

COLLECTIVES = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)")
_CALLED = re.compile(r"(?:body|calls|to_apply|_computations?)=(\{.*?\}|%[\w.-]+)")


class Instruction(NamedTuple):
    """`loops` has the trip count of each loop around it, or None where the data decides."""

    operation: str
    result: str
    operands: list[str]
    loops: tuple[int | None, ...]

    @property
    def is_collective(self) -> bool:
        """Whether it starts an exchange among devices."""
        return self.operation.removesuffix("-start") in COLLECTIVES


class Program:
    """A program's text, as `Compiled.as_text` gives it."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._computations: dict[str, list[tuple[str, ...]]] = {}
        for entry, name, body in re.findall(r"(?m)^(ENTRY )?%(\S+) .*\{\n((?: .*\n)*)", text):
            self._computations[name] = _INSTRUCTION.findall(body)
            if entry:
                self._entry = name

    def instructions(self) -> Iterator[Instruction]:
        """Yield every instruction, once for each place that calls it."""
        return self._walk(self._entry, ())

    def collective_bytes(self, unknown_trips: int) -> int:
        """Sum the whole arrays that one device's collectives gather, reduce or exchange."""
        return sum(
            _moved(found) * math.prod(trips or unknown_trips for trips in found.loops)
            for found in self.instructions()
            if found.is_collective
        )

    def _walk(self, computation: str, loops: tuple[int | None, ...]) -> Iterator[Instruction]:
        lines = self._computations[computation]
        results = {name: result for name, result, *_ in lines}
        for _, result, operation, operands, attributes in lines:
            names = re.findall(r"%([\w.-]+)", operands)
            yield Instruction(operation, result, [results[name] for name in names], loops)
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', attributes)
            inner = (*loops, int(trips[1]) if trips else None) if operation == "while" else loops
            for called in re.findall(r"%([\w.-]+)", "".join(_CALLED.findall(attributes))):
                yield from self._walk(called, inner)


def size_of(shapes: str) -> int:
    """Count the bytes of shapes such as `(bf16[8,64]{1,0}, s32[])`."""
    return sum(
        math.prod(map(int, filter(None, axes.split(",")))) * int(bits or 8) // 8
        for bits, axes in re.findall(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]", shapes)
    )


def _moved(collective: Instruction) -> int:
    given = size_of("".join(collective.operands))
    if not collective.operation.startswith("all-gather"):
        return given
    # The result of an asynchronous start repeats its operands.
    return size_of(collective.result) - given * collective.operation.endswith("-start")
