"""One confined process, as the trainer holds it."""

import asyncio
import json
import os
import select
import signal
import socket
import struct
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from grpojax.sandbox.system_calls import memory_file, system_call

_LOOK_SECONDS = 0.05
_CREDENTIALS = struct.Struct("iII")


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What one process may use."""

    memory_mb: int = 1024
    """Its address space, with the interpreter's own."""
    output_mb: int = 16
    """The size of what it prints, of one reply, and of one file."""


class Stopped(Exception):
    """The code ended its process or passed a limit. The message says which."""


class SandboxBroken(Exception):
    """The sandbox failed, through no fault of the code."""


class Process:
    """Answers messages with its program's `handle`, one at a time, and is frozen in between.

    Its time is the CPU time that it uses plus the time that it sleeps. Waiting for a core does not
    count, so a busy host makes it slower, but never late.
    """

    spent = 0.0
    """The time that it took for the last exchange."""

    def __init__(self, limits: Limits, order: Callable[[list[int]], None], stdin: bytes) -> None:
        """`order` asks the forker to start it on three files, or without any to end it."""
        self._most_bytes, self._pid, self._pidfd = limits.output_mb << 20, 0, -1
        with ExitStack() as stack:
            self._channel, far_end = socket.socketpair()
            stack.enter_context(self._channel)
            self._channel.setblocking(False)
            self._channel.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
            self._output = stack.enter_context(open(memory_file(b"output"), "r+b", 0))
            with far_end, open(memory_file(b"stdin"), "r+b") as given:
                given.write(stdin)
                given.seek(0)
                order([far_end.fileno(), given.fileno(), self._output.fileno()])
            stack.callback(order, [])
            self._closing = stack.pop_all()

    async def confined(self) -> None:
        """Wait for its first word. The kernel adds its id, as that is outside its namespace."""
        loop, has_spoken = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(file := self._channel.fileno(), has_spoken.set)
        try:
            await has_spoken.wait()
        finally:
            loop.remove_reader(file)
        word, extras, _, _ = self._channel.recvmsg(16, socket.CMSG_SPACE(_CREDENTIALS.size))
        if not word:
            raise SandboxBroken(self.output().decode(errors="replace").strip().rpartition("\n")[2])
        self._pid = _CREDENTIALS.unpack(extras[0][2])[0]
        self._pidfd = system_call("pidfd_open", self._pid, 0)
        self._closing.callback(os.close, self._pidfd)
        Path(f"/proc/{self._pid}/oom_score_adj").write_text("1000")  # Before the trainer.

    async def exchange(self, message: Any, seconds: float) -> Any:
        """Send JSON data, and give the reply. After an exception the process is dead."""
        self._our_turn = select.POLLIN | select.POLLOUT
        talk, afterwards = asyncio.ensure_future(self._talk(message)), signal.SIGKILL
        try:
            self._signal(signal.SIGCONT)
            await self._watch(talk, seconds)
            if (line := talk.result()) is None:
                # Nothing that the code may do gets it this signal.
                if _status(f"/proc/{self._pid}")[-1] == b"%d" % signal.SIGKILL:
                    raise SandboxBroken("its process was killed from outside")
                raise Stopped("ended its process")
            try:
                reply = json.loads(line)
            except (ValueError, RecursionError):
                raise Stopped("garbled its reply") from None
            afterwards = signal.SIGSTOP
            return reply
        except OSError as error:
            raise SandboxBroken(f"its process is gone ({error.strerror})") from None
        finally:
            self._signal(afterwards)
            if talk.cancel():
                await asyncio.wait([talk])  # The loop must forget the socket before that closes.

    def output(self) -> bytes:
        """Take what it has printed since the last call."""
        printed = os.pread(self._output.fileno(), os.fstat(self._output.fileno()).st_size, 0)
        self._output.seek(0)
        self._output.truncate()
        return printed

    def close(self) -> None:
        """End it, and drop its files."""
        self._pidfd = -1
        self._closing.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _talk(self, message: Any) -> bytearray | None:
        loop, line = asyncio.get_running_loop(), bytearray()
        with suppress(ConnectionError):
            await loop.sock_sendall(self._channel, json.dumps(message).encode() + b"\n")
            self._our_turn = select.POLLIN
            while part := await loop.sock_recv(self._channel, 1 << 16):
                line += part
                if len(line) > self._most_bytes:
                    raise Stopped("gave too long a reply")
                if line.endswith(b"\n"):
                    return line
        return None

    async def _watch(self, talk: asyncio.Future[Any], seconds: float) -> None:
        clock = ~self._pid << 3 | 2  # What C's `clock_getcpuclockid` gives.
        before, asleep = time.clock_gettime(clock), 0.0
        while not talk.done():
            # The looks keep the clock's beat, so that many short exchanges get their share too.
            await asyncio.wait([talk], timeout=-time.monotonic() % _LOOK_SECONDS)
            if not talk.done() and self._is_asleep() and not self._waits_for_us():
                asleep += _LOOK_SECONDS
            self.spent = time.clock_gettime(clock) - before + asleep
            if self.spent > seconds:
                raise Stopped("ran out of time")

    def _is_asleep(self) -> bool:
        """Tell whether no thread wants a core or waits for a disk."""
        for thread in os.listdir(f"/proc/{self._pid}/task"):
            with suppress(FileNotFoundError, ProcessLookupError):
                if _status(f"/proc/{self._pid}/task/{thread}")[0] in b"RD":
                    return False
        return True

    def _waits_for_us(self) -> bool:
        """Tell whether it is the trainer that lags, in sending or in reading."""
        (poll := select.poll()).register(self._channel, self._our_turn)
        return bool(poll.poll(0))

    def _signal(self, number: int) -> None:
        with suppress(OSError):
            system_call("pidfd_send_signal", self._pidfd, number, 0, 0)


def _status(folder: str) -> list[bytes]:
    """Read the fields that /proc has for a task, from its state to its exit code."""
    return Path(folder, "stat").read_bytes().rpartition(b")")[2].split()[:50]
