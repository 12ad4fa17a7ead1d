"""What a step cost: seconds by phase, compilations, and its rates."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import jax

from grpojax.runtime import phases

_PHASES = ("rollout", "reward", "train", "publish", "checkpoint")
_WORDS = {
    "rollout": "sampling",
    "reward": "scoring",
    "train": "training",
    "publish": "publishing weights",
    "validation": "validating",
}


def metric_names(peak: float | None) -> list[str]:
    """List what `Meters.read` gives."""
    times = [f"time/{phase}" for phase in (*_PHASES, "compile")]
    return [*times, "compiles", "step_time", "tokens/per_second", *(["mfu"] if peak else [])]


class Meters:
    """Adds up until it is read. Validation is no part of a step's time.

    `peak` is the operations a second that the learner's devices can reach, if that is known.
    """

    def __init__(self, peak: float | None) -> None:
        self._peak = peak
        self._totals: Counter[str] = Counter()
        self._parts: defaultdict[str, float] = defaultdict(float)
        self._running: list[str] = []
        self._since = time.perf_counter()
        self._compiling: list[tuple[float, float]] = []
        jax.monitoring.register_event_time_span_listener(self._on_event)

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        """Time a phase. A phase inside another counts only as itself."""
        self._lap()
        words = None if "validation" in self._running else _WORDS.get(phase)
        self._running.append(phase)
        try:
            with phases.phase(words) if words else nullcontext():
                yield
        finally:
            self._lap()
            self._running.pop()

    def add(self, part: str, seconds: float) -> None:
        """Count a wait that lies inside some phase, or beside it. Any thread may call this."""
        if "validation" not in self._running:
            self._parts[f"time/{part}"] += seconds

    def read(self, began: float, tokens: float, operations: int) -> dict[str, float]:
        """Give the costs of a step that generated `tokens`, and start again from zero."""
        totals, self._totals = self._totals, Counter()
        parts, self._parts = self._parts, defaultdict(float)
        seconds = time.perf_counter() - began
        costs = {f"time/{phase}": float(totals[phase]) for phase in _PHASES} | parts
        costs |= {"compiles": totals["compiles"], "step_time": seconds}
        costs["time/compile"] = self._compile_seconds(since=time.time() - seconds)
        costs["tokens/per_second"] = tokens / seconds
        if self._peak:
            costs["mfu"] = operations / costs["time/train"] / self._peak
        return costs

    def close(self) -> None:
        """Stop listening to JAX."""
        jax.monitoring.unregister_event_time_span_listener(self._on_event)

    def _lap(self) -> None:
        since, self._since = self._since, time.perf_counter()
        if self._running and "validation" not in self._running:
            self._totals[self._running[-1]] += self._since - since  # type: ignore[assignment]

    def _on_event(self, event: str, start_time: float, end_time: float, **_: Any) -> None:
        if event == "/jax/core/compile/backend_compile_duration":
            self._totals["compiles"] += 1
        if event.startswith("/jax/core/compile/"):
            self._compiling.append((start_time, end_time))

    def _compile_seconds(self, since: float) -> float:
        """Give the time spent tracing, lowering or compiling. Those spans nest and overlap."""
        spans, self._compiling, total = sorted(self._compiling), [], 0.0
        for start, end in spans:
            total, since = total + max(end - max(start, since), 0), max(since, end)
        return total
