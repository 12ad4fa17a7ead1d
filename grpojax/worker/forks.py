"""What a process that users' code forks must not inherit: locks, pipes and signal handlers."""

import ctypes
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP
_PR_SET_PDEATHSIG = 1
_undoings: dict[object, Callable[[], object]] = {}
_forking = threading.local()


@contextmanager
def undone_in_forks(undo: Callable[[], object]) -> Iterator[None]:
    """Have every fork that is made meanwhile call `undo` first."""
    _undoings[key := object()] = undo
    try:
        yield
    finally:
        _undoings.pop(key, None)


@contextmanager
def kept_from_forks(descriptor: int) -> Iterator[None]:
    """Let no fork hold this file open, as a lock or a pipe would then outlast this process."""

    def let_go() -> None:
        with open(os.devnull, "wb") as nothing:
            os.dup2(nothing.fileno(), descriptor, inheritable=False)

    with undone_in_forks(let_go):
        yield


@contextmanager
def ending_forks() -> Iterator[None]:
    """End a fork that leaves this block, which would otherwise go on as a second trainer."""
    pid, status = os.getpid(), 0
    try:
        yield
    except BaseException as error:
        status = int(bool(error.code)) if isinstance(error, SystemExit) else 1
        if os.getpid() != pid and not isinstance(error, SystemExit):
            traceback.print_exc()
        raise
    finally:
        if os.getpid() != pid:
            os._exit(status)


def _before() -> None:
    # A signal that came before the fork had its handlers back would be lost.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    _forking.is_main = threading.current_thread() is threading.main_thread()


def _after() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_the_fork() -> None:
    # An orphan would keep the GPUs' memory. The kernel goes by the life of the forking thread.
    if _undoings and _forking.is_main and sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    while _undoings:
        _undoings.popitem()[1]()
    _after()


os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_in_the_fork)
