"""Kills the processes that bear a mark, when the trainer closes a pipe or is gone.

The mark is a value of the soft limit on file locks, which Linux no longer enforces. Every
descendant inherits it, even one that has a new session, an empty environment, or no parent left.
This is run as a script, with the standard library alone.
"""

import os
import resource
import signal
import sys
from contextlib import suppress

RLIMIT_LOCKS = 10
PIDS = 2**22
"""A run has so many marks: its own, and that plus its pid for each agent's command."""


def kill_marked(marks: range) -> None:
    """Go on until none is new, since one may fork while the others are being killed."""
    killed: set[int] = set()
    while marked := _marked(marks) - killed:
        killed |= marked
        for pid in marked:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)


def _marked(marks: range) -> set[int]:
    found = set()
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with suppress(OSError):
            if resource.prlimit(pid, RLIMIT_LOCKS)[0] in marks:
                found.add(pid)
    return found


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # A scheduler sends them to the whole job.
    sys.stdin.buffer.read()
    first = int(sys.argv[1])
    kill_marked(range(first, first + PIDS))
