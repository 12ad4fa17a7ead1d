"""The sampler's account of its clients: who is live, who is away, and who may sample on."""

from collections import Counter, deque
from collections.abc import Container, Iterable
from typing import NamedTuple


class Slice(NamedTuple):
    """What a client may have in one round. It waits for the next once it has had either."""

    tokens: int = 2**62
    turns: int = 2**62


class Attendance:
    """At most `places` clients are live, and the next in line takes the place of one that leaves.

    A live client is `away`, with its tools or its own code, unless it waits for tokens. It may
    stay for several rounds. The sampler calls all this under its lock.
    """

    def __init__(self) -> None:
        self.away: set[int] = set()
        self.aside: set[int] = set()
        self._line: deque[int] = deque()
        self._waits: dict[int, int] = {}
        self._cached: set[int] = set()
        self._spent: Counter[int] = Counter()
        self._turns: Counter[int] = Counter()
        self._places, self._slice = 0, Slice()

    def begin_round(self, new: Iterable[int], places: int, each: Slice) -> None:
        """Give everybody a slice, and line new clients up."""
        self._places, self._slice = places, each
        self._cached.clear()
        self._spent.clear()
        self._turns.clear()
        self.line_up(new)

    def line_up(self, new: Iterable[int]) -> None:
        """Admit these as places come free."""
        self._line += new
        self._admit()

    def asks(self, client: int) -> None:
        """Note a request."""
        self._waits[client] += 1
        self.away.discard(client)

    def is_answered(self, client: int, tokens: int) -> None:
        """Note an answer, which may come after its client has left."""
        if client in self._waits:
            self._spent[client] += tokens
            self._turns[client] += 1
            self._waits[client] -= 1
            if not self._waits[client]:
                self.away.add(client)

    def steps_aside(self, client: int) -> None:
        """Note that it waits for something that other clients may have to give up first."""
        self.away.remove(client)
        self.aside.add(client)

    def comes_back(self, client: int) -> None:
        """Undo that."""
        self.aside.remove(client)
        self.away.add(client)

    def leaves(self, client: int) -> None:
        """Give its place to the next."""
        del self._waits[client], self._spent[client], self._turns[client]
        self.away.discard(client)
        self._admit()

    def tokens_left(self, client: int) -> int:
        """Count what it may still sample in this round."""
        if self._turns[client] >= self._slice.turns:
            return 0
        return max(self._slice.tokens - self._spent[client], 0)

    def keeps_cache(self, client: int) -> None:
        """Note that the engine keeps tokens under this client's number."""
        self._cached.add(client)

    def caches_to_free(self, in_use: Container[int | None]) -> list[int]:
        """Give up those of clients that have left, or wait without them. Others may need room."""
        idle = {n for n in self._cached - self.away if n not in in_use}
        self._cached -= idle
        return sorted(idle)

    def _admit(self) -> None:
        while self._line and len(self._waits) < self._places:
            self._waits[client := self._line.popleft()] = 0
            self.away.add(client)
