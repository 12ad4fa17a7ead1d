"""An agent that is a program of its own. The episodes' loop watches it, so it needs no thread."""

import asyncio
import json
import math
import os
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from grpojax.environments import children
from grpojax.environments.runners import CallFailed, Runner, Work
from grpojax.runtime.masking import MASK, masked_error

_KEPT_BYTES = 4096
_EXIT_SECONDS, _LOOK_SECONDS = 0.02, 0.5
_REAL_KEY = re.compile(r"(OPENAI|ANTHROPIC)_\w*(KEY|TOKEN|HEADERS)")


class _Tail(asyncio.Protocol):
    """The end of what comes through a pipe, however much that is."""

    def __init__(self) -> None:
        self._kept, self._is_cut = b"", False
        self.ended = asyncio.Future[None]()

    def data_received(self, data: bytes) -> None:
        both = self._kept + data
        self._kept, self._is_cut = both[-_KEPT_BYTES:], len(both) > _KEPT_BYTES

    def connection_lost(self, error: Exception | None) -> None:
        self.ended.set_result(None)

    def text(self) -> str:
        """Half a word may be half a number, or half a key that masking would not know."""
        text = self._kept.decode(errors="replace")
        return (re.sub(r"\A\S*", "…", text) if self._is_cut else text).strip()


class Command(Runner):
    """One episode's process. After `run`, `output` has the end of each stream, without keys."""

    def __init__(self, words: Sequence[str], base_url: str, api_key: str) -> None:
        self.output = ""
        self._words, self._base_url, self._api_key = words, base_url, api_key
        self.task: asyncio.Task[Any] | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._queued = 0.0

    async def run(self, columns: Mapping[str, Any]) -> float | None:
        """Give the number on its last line, if any. However this ends, its processes are killed."""
        self._process = process = self._start(columns)
        printed, errors, pipes = _Tail(), _Tail(), []
        try:
            for tail, pipe in ((printed, process.stdout), (errors, process.stderr)):
                connect = asyncio.get_running_loop().connect_read_pipe
                pipes.append((await connect(lambda tail=tail: tail, pipe))[0])  # type: ignore[misc]
            while process.poll() is None:  # A child that it left may hold the pipe open.
                await asyncio.wait([printed.ended], timeout=_LOOK_SECONDS)
                await asyncio.sleep(_EXIT_SECONDS)
        finally:
            await asyncio.to_thread(children.kill_command, process)
            await asyncio.wait([printed.ended, errors.ended], timeout=_LOOK_SECONDS)
            for transport in pipes:
                transport.close()
            both = f"{printed.text()}\n{errors.text()}".strip()
            self.output = masked_error(both.replace(self._api_key, MASK))
        if process.returncode:
            last = self.output.rpartition("\n")[2][-300:]
            raise CallFailed(f"Its exit status was {process.returncode}. {last}".strip())
        try:
            return float(printed.text().rpartition("\n")[2])
        except ValueError:
            return None

    def submit(self, work: Work) -> Any:
        """Begin `run`. Its `task` is done once the processes are gone."""
        self.task = asyncio.create_task(work())
        return self.task

    def interrupt(self, future: Future[Any]) -> None:
        """Cancel it."""
        future.cancel()

    def queued_seconds(self) -> float:
        """Give the longest that it, or a descendant, has waited for a core."""
        if not self._process or self._process.returncode is not None:
            return math.inf  # Before its start and after its exit, the time is ours.
        threads = children.threads_under(self._process.pid)
        self._queued = max([self._queued, *map(children.queued_seconds, threads)])
        return self._queued

    def _start(self, columns: Mapping[str, Any]) -> subprocess.Popen[bytes]:
        variables = {name: x for name, x in os.environ.items() if not _REAL_KEY.fullmatch(name)}
        variables |= {
            "OPENAI_BASE_URL": self._base_url,
            "OPENAI_API_BASE": self._base_url,
            "OPENAI_API_KEY": self._api_key,
            "ANTHROPIC_BASE_URL": self._base_url,
            "ANTHROPIC_API_KEY": self._api_key,
        }
        try:
            with tempfile.TemporaryFile() as row:  # A pipe would block us if it never reads.
                row.write(json.dumps(columns).encode() + b"\n")
                row.seek(0)
                return children.start_command(self._words, variables, row)
        except OSError as error:
            raise CallFailed(f"It could not be started: {error}.") from None
