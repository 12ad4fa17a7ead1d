"""What this process is doing, in words for the terminal and for `status`."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_running = [("starting", time.monotonic())]
listeners: list[Callable[[], None]] = []
"""Each is called when a phase begins."""


@contextmanager
def phase(name: str, is_announced: bool = True) -> Iterator[None]:
    """Name what is done in this block. Unless it `is_announced`, that shows only if it is slow."""
    _running.append(entry := (name, time.monotonic()))
    try:
        if is_announced:
            for listener in list(listeners):
                listener()
        yield
    finally:
        _running.remove(entry)


def current() -> tuple[str, float]:
    """Give the innermost phase, and the seconds that it has taken."""
    name, since = _running[-1]
    return name, time.monotonic() - since
