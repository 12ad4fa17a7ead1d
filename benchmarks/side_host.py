"""Two real steps with an engine and devices that take no time: only the host's work is left.

Each checkout's own copy of this file is run by its path, and prints its figures as JSON.
"""

import importlib
import json
import resource
import sys
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np


class CannedBackend:
    """Holds weights as the real backend does, and answers every request with the same tokens."""

    def __init__(self, real: str, **settings: Any) -> None:
        module, name = real.split(":")
        backend = getattr(importlib.import_module(module), name)(**settings)
        self.load, self.read_back = backend.load, backend.read_back
        self._batch: CannedBatch | None = None

    def open(self, sampling: dict) -> "CannedBatch":
        """Give the same batch every time, so that its tokens are made only once."""
        self._batch = self._batch or CannedBatch(sampling["max_new_tokens"])
        return self._batch


class CannedBatch:
    """Ends every completion in one step, at the limit."""

    def __init__(self, length: int) -> None:
        self._length, self._draws = length, np.random.default_rng(0)
        self._made: dict[int, tuple[Any, Any, str, None]] = {}
        self._waiting: list[int] = []
        self.slots = 0

    @property
    def is_busy(self) -> bool:
        """Whether a request is waiting."""
        return bool(self._waiting)

    def add(self, request: dict) -> None:
        """Queue a request."""
        self._waiting += request["numbers"]

    def step(self) -> dict[int, Any]:
        """Give every waiting completion."""
        numbers, self._waiting = self._waiting, []
        for number in (number for number in numbers if number not in self._made):
            ids = self._draws.integers(0, 150_000, self._length, np.int32)
            self._made[number] = ids, -self._draws.random(self._length, np.float32), "length", None
        return {number: self._made[number] for number in numbers}

    def release(self, numbers: Any) -> None:
        """Keep them for the next step."""


class Instant:
    """Stands for a compiled program."""

    def __init__(self, answer: Any) -> None:
        self._answer = answer

    def __call__(self, *arguments: Any) -> Any:
        """Answer at once."""
        return self._answer(*arguments)

    def lower(self, *_: Any) -> "Instant":
        """Trace nothing."""
        return self

    def compile(self) -> None:
        """Compile nothing."""


def by_place(completions: list[str]) -> list[float]:
    """Give rewards that differ within every group, so that none is skipped."""
    return [number % 2 for number in range(len(completions))]


def main() -> None:
    """Measure the second step and the save after it, and the memory that both steps add."""
    import jax.numpy as jnp

    import grpojax
    from grpojax.learner import entropy, scoring
    from grpojax.learner.programs import Programs
    from grpojax.training import loop
    from grpojax.training.build import engines

    found: dict[str, Any] = Counter()
    launch, take_step, build = engines.Launch, loop.take_step, Programs.__init__
    sums = dict.fromkeys(("loss", "entropy", "tokens"), jnp.zeros(()))
    score = Instant(lambda _, batch: (jnp.zeros(batch.used.shape), None))
    vars(scoring)["scoring_program"] = vars(entropy)["entropy_program"] = lambda _: score

    def canned(*fields: Any) -> Any:
        made = launch(*fields)
        settings = {**made.settings, "real": made.backend}
        return replace(made, backend="side_host:CannedBackend", settings=settings)

    def without_devices(programs: Any, *arguments: Any) -> None:
        build(programs, *arguments)
        programs.accumulate = Instant(lambda gradient, *_: (gradient, sums, None))

    def timed_step(step: int, plan: Any, *rest: Any) -> None:
        decode = type(plan.tokenizer).decode

        def timed_decode(ids: Any) -> Any:
            began = time.perf_counter()
            texts = decode(plan.tokenizer, ids)
            found["text_seconds"] += time.perf_counter() - began
            return texts

        if step == 1:
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            found["bytes_before"] = pages * resource.getpagesize()
        else:
            plan.tokenizer.decode, found["seconds"] = timed_decode, -time.perf_counter()
        take_step(step, plan, *rest)

    vars(engines)["Launch"], vars(loop)["take_step"] = canned, timed_step
    Programs.__init__ = without_devices  # type: ignore[method-assign, assignment]
    grpojax.train(json.loads(sys.argv[1]), rewards=[by_place])
    found["seconds"] += time.perf_counter()
    found["peak_bytes"] = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(json.dumps(found))


if __name__ == "__main__":
    main()
