"""What an episode has done so far, which lets a resume play it again without doing it again."""

from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from grpojax.runtime.pictures import Picture


class CallLog:
    """Results as plain data, by name. `stored` is what `entries` gave before the run stopped.

    The second call of `search` is "search 2" whenever it ends, so calls may run side by side.
    The `pictures` whose marks stand in results are entries too, each under its mark.
    """

    def __init__(self, stored: Sequence[tuple[str, Any]] = ()) -> None:
        self._stored: dict[str, Any] = dict(stored)
        self.pictures = {name: one for name, one in stored if isinstance(one, Picture)}
        self._results: dict[str, Any] = {}
        self._counts: Counter[str] = Counter()

    def next_name(self, kind: str) -> str:
        """Name the next one of its kind."""
        self._counts[kind] += 1
        return f"{kind} {self._counts[kind]}"

    async def call(self, kind: str, work: Callable[[], Awaitable[Any]], again: bool = False) -> Any:
        """Give the stored result, unless there is none or the work must be done `again`."""
        name = self.next_name(kind)
        is_done = name in self._stored and not again
        self._results[name] = self._stored.pop(name) if is_done else await work()
        return self._results[name]

    def take(self, name: str) -> Any:
        """Give a stored result once, or None."""
        return self._stored.pop(name, None)

    def put(self, name: str, result: Any) -> None:
        """Log a result, in place of any earlier one of that name."""
        self._results[name] = result

    def forget_stored(self) -> None:
        """Have all further work done anew."""
        self._stored.clear()

    def entries(self) -> list[tuple[str, Any]]:
        """Give what a checkpoint holds."""
        return sorted((self._results | self.pictures).items())
