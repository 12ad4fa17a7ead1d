"""System calls by name, through libc and libseccomp's table of their numbers.

conda's Python is built for an old Linux, and so has neither `os.memfd_create` nor pidfds.
"""

import ctypes
import os
from functools import cache

_CLOSE_ON_EXEC = 1
_libc = ctypes.PyDLL(None, use_errno=True)  # It keeps the GIL, which is slow to get back.


@cache
def libseccomp() -> ctypes.CDLL:
    """Load it, or raise OSError."""
    return ctypes.CDLL("libseccomp.so.2")


@cache
def number_of(name: str) -> int:
    """Give a system call's number on this processor."""
    return int(libseccomp().seccomp_syscall_resolve_name(name.encode()))


def system_call(name: str, *arguments: int | bytes) -> int:
    """Make one that returns at once, or raise OSError."""
    words = (ctypes.c_long(x) if isinstance(x, int) else x for x in (number_of(name), *arguments))
    if (result := _libc.syscall(*words)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(result)


def memory_file(purpose: bytes) -> int:
    """Open a nameless file in memory."""
    return system_call("memfd_create", purpose, _CLOSE_ON_EXEC)
