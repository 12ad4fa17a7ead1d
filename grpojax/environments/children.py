"""The processes that tools, environments and agents start, none of which may outlive the run."""

import os
import resource
import secrets
import signal
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO

import psutil

from grpojax.worker import reaper
from grpojax.worker.forks import kept_from_forks

_NO_LIMIT = resource.RLIM_INFINITY
_reaping = ExitStack()
_runs: list[None] = []


@contextmanager
def marking() -> Iterator[None]:
    """Mark the processes that are started meanwhile. They end with this one, however it ends."""
    if not _can_mark():
        yield
        return
    before = resource.prlimit(0, reaper.RLIMIT_LOCKS, (_mark(), _NO_LIMIT))
    try:
        yield
    finally:
        resource.setrlimit(reaper.RLIMIT_LOCKS, before)


@contextmanager
def ended_with_the_run() -> Iterator[None]:
    """Kill the marked ones after this block, unless a run around it, by its callback, goes on."""
    _runs.append(None)
    try:
        yield
    finally:
        _runs.pop()
        if not _runs:
            _reaping.close()
            _mark.cache_clear()


def start_command(
    words: Sequence[str], variables: Mapping[str, str], stdin: IO[bytes]
) -> subprocess.Popen[bytes]:
    """Start one in a session and with a mark of its own, which `kill_command` goes by."""
    pipe = subprocess.PIPE
    process = subprocess.Popen(
        words, stdin=stdin, stdout=pipe, stderr=pipe, env=variables, start_new_session=True
    )
    if _can_mark():
        with suppress(OSError):  # A setuid program cannot be marked.
            resource.prlimit(process.pid, reaper.RLIMIT_LOCKS, (_mark() + process.pid, _NO_LIMIT))
    return process


def kill_command(process: subprocess.Popen[bytes]) -> None:
    """Kill it with all that it has started, also what has left its session."""
    with suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL)
    if _can_mark():
        own = _mark() + process.pid
        reaper.kill_marked(range(own, own + 1))
    process.wait()


def folder_of(thread: threading.Thread) -> Path:
    """Give the folder in which Linux describes a thread of ours."""
    return Path(f"/proc/self/task/{thread.native_id}")


def of_thread(folder: Path) -> set[int]:
    """List the children that one thread has started."""
    with suppress(OSError):
        return set(map(int, (folder / "children").read_text().split()))
    return set()


def threads_under(pid: int) -> Iterator[Path]:
    """Yield the folders of a process's threads, and of its descendants'."""
    with suppress(OSError):
        for folder in Path(f"/proc/{pid}/task").iterdir():
            yield folder
            for child in of_thread(folder):
                yield from threads_under(child)


def queued_seconds(folder: Path) -> float:
    """Give the time that a thread has waited for a core in its life."""
    with suppress(OSError):
        return int((folder / "schedstat").read_text().split()[1]) / 1e9
    return 0


def kill_families(pids: Iterable[int]) -> None:
    """Kill processes with their descendants."""
    members = []
    for pid in pids:
        with suppress(psutil.Error):
            members += [parent := psutil.Process(pid), *parent.children(recursive=True)]
    for member in members:
        with suppress(psutil.Error):
            member.kill()


def _can_mark() -> bool:
    return sys.platform == "linux" and resource.getrlimit(reaper.RLIMIT_LOCKS)[1] == _NO_LIMIT


@cache
def _mark() -> int:
    """Start the reaper, which acts when its input is closed, by us or by the kernel."""
    mark = 2**61 + secrets.randbits(61)
    process = subprocess.Popen(
        [sys.executable, "-I", "-S", reaper.__file__, str(mark)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    )
    assert process.stdin
    _reaping.enter_context(process)
    _reaping.enter_context(kept_from_forks(process.stdin.fileno()))
    return mark
