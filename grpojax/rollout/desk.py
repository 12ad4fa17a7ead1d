"""Where episodes, which are coroutines, meet the engine, which is driven by another thread."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future

from grpojax.engines.engine import Request
from grpojax.samples import Completion

_GRACE_SECONDS = 0.005
"""Quick tools get this long to catch the engine's next step."""
_POLL_SECONDS = 0.1


class Desk:
    """Each of `count` episodes is with its environment, is waiting for a turn, or has left.

    In `lockstep` the engine gets its orders only when no episode is with its environment. They are
    sorted, so what the engine sees does not depend on how long any tool took.
    """

    def __init__(self, count: int, lockstep: bool, poll: Callable[[], None]) -> None:
        self._away, self._lockstep, self._poll = count, lockstep, poll
        self._changed = threading.Condition()
        self._waiting: dict[int, Future[Completion]] = {}
        self._requests: list[Request] = []
        self._left: list[int] = []

    def ask(self, request: Request) -> list[asyncio.Future[Completion]]:
        """Ask for a turn of each episode in the request."""
        futures = {number: Future[Completion]() for number in request.numbers}
        for future in futures.values():
            future.set_running_or_notify_cancel()  # It can be given a result whatever happens.
        with self._changed:
            self._waiting |= futures
            self._requests.append(request)
            self._away -= len(futures)
            self._changed.notify()
        return list(map(asyncio.wrap_future, futures.values()))

    def leave(self, number: int) -> None:
        """Say that an episode needs no further turn."""
        with self._changed:
            self._left.append(number)
            self._away -= 1
            self._changed.notify()

    def orders(self, ended: dict[int, Completion]) -> tuple[list[Request], list[int]] | None:
        """Hand out turns. Then give the new requests and who has left, or None if all have."""
        with self._changed:
            self._away += len(ended)
            for number, turn in ended.items():
                self._waiting.pop(number).set_result(turn)
            self._poll()
            self._changed.wait_for(lambda: not self._away, _GRACE_SECONDS)
            while self._away and (self._lockstep or not self._waiting):
                self._changed.wait(_POLL_SECONDS)
                self._poll()
            orders = sorted(self._requests, key=lambda request: request.numbers), sorted(self._left)
            self._requests, self._left = [], []
            return orders if self._waiting else None
