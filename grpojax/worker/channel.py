"""Messages over an inherited socket pair. No port is ever opened."""

import pickle
import select
import socket
from collections.abc import Callable
from typing import Any

_TICK_SECONDS = 0.1


class Channel:
    """One end. `waiting` is called while the other end is silent, and may raise to give up."""

    def __init__(self, end: socket.socket) -> None:
        self.end = end
        end.settimeout(_TICK_SECONDS)

    def send(self, message: Any, waiting: Callable[[], None] = lambda: None) -> None:
        """Send one message."""
        payload = pickle.dumps(message, protocol=5)
        for rest in (memoryview(len(payload).to_bytes(8, "little")), memoryview(payload)):
            while rest:
                try:
                    rest = rest[self.end.send(rest) :]
                except TimeoutError:
                    waiting()

    def has_message(self) -> bool:
        """Tell whether `receive` would find anything, be it the end."""
        watcher = select.poll()
        watcher.register(self.end, select.POLLIN)
        return bool(watcher.poll(0))

    def receive(self, waiting: Callable[[], None] = lambda: None) -> Any:
        """Wait for one message; raise EOFError if the other end has gone."""
        size = int.from_bytes(self._read(8, waiting), "little")
        return pickle.loads(self._read(size, waiting))

    def _read(self, size: int, waiting: Callable[[], None]) -> bytearray:
        rest = memoryview(content := bytearray(size))
        while rest:
            try:
                if not (received := self.end.recv_into(rest)):
                    raise EOFError
                rest = rest[received:]
            except TimeoutError:
                waiting()
        return content
