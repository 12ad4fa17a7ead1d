"""The system calls that sandboxed code may make, compiled by libseccomp.

Whatever is not listed fails. So the code cannot start a process, open a socket, send a signal or
change a file's mode. As it stays one process, that process's limits bound all that it does.
"""

import ctypes
import errno
import fcntl
import os
import resource
import socket
import termios
from collections.abc import Iterable

from grpojax.sandbox.system_calls import libseccomp, memory_file, number_of

_ALLOW, _ASK_THE_FORKER, _FAIL_WITH = 0x7FFF0000, 0x7FC00000, 0x00050000
_MASKED_EQUAL, _OPTIMIZE, _AS_A_TREE = 7, 8, 2
_THREAD, _MAP_SHARED, _MAP_ANONYMOUS = 0x10000, 0x01, 0x20
_ALL_BITS = 2**64 - 1
_HARMLESS = """
    read readv pread64 write writev pwrite64 lseek close dup dup2 dup3 ftruncate fsync pipe pipe2
    stat lstat fstat newfstatat statx access faccessat faccessat2 readlink readlinkat getdents64
    getcwd chdir unlink unlinkat rmdir rename renameat recvfrom sendto getsockname
    poll ppoll select pselect6 epoll_create1 epoll_ctl epoll_wait epoll_pwait
    brk munmap mremap mprotect madvise futex set_robust_list rseq sched_yield sched_getaffinity
    rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack restart_syscall alarm setitimer pause
    clock_gettime clock_getres gettimeofday time times getrusage nanosleep clock_nanosleep
    getpid gettid getppid getuid geteuid getgid getegid getrandom uname sysinfo exit exit_group
"""

Rule = tuple[int, str, *tuple[tuple[int, int, int], ...]]
"""An action, a system call, and conditions: an argument's place, a mask, and the masked value."""


def allowing() -> bytes:
    """Compile the filter that each process puts on itself."""
    rules: list[Rule] = [(_ALLOW, name) for name in _HARMLESS.split()]
    rules += [
        (_ALLOW, "clone", (0, _THREAD, _THREAD)),
        (_FAIL_WITH | errno.ENOSYS, "clone3"),  # Its flags cannot be seen. libc then tries `clone`.
        (_ALLOW, "socketpair", (0, _ALL_BITS, socket.AF_UNIX), (1, 0xF, socket.SOCK_STREAM)),
        # Shared anonymous memory can outlast its mapping, and so escape the limit.
        (_ALLOW, "mmap", (3, _MAP_SHARED, 0)),
        (_ALLOW, "mmap", (3, _MAP_ANONYMOUS, 0)),
        # The forker must be able to empty every folder.
        (_ALLOW, "mkdir", (1, 0o700, 0o700)),
        (_ALLOW, "mkdirat", (2, 0o700, 0o700)),
        # A limit on CPU time would let the code kill itself, and pass that off as the host's doing.
        (_ALLOW, "prlimit64", (0, _ALL_BITS, 0), (2, _ALL_BITS, 0)),
        (_ALLOW, "prlimit64", (0, _ALL_BITS, 0), (1, _ALL_BITS, resource.RLIMIT_STACK)),
    ]
    for name, flags in (("open", 1), ("openat", 2)):
        # Before Linux 6.2, Landlock lets a file be emptied by opening it only to read.
        rules.append((_ALLOW, name, (flags, os.O_TRUNC, 0)))
        rules += [(_ALLOW, name, (flags, os.O_ACCMODE, way)) for way in (os.O_WRONLY, os.O_RDWR)]
    for command in (
        fcntl.F_DUPFD_CLOEXEC,
        fcntl.F_GETFD,
        fcntl.F_SETFD,
        fcntl.F_GETFL,
        fcntl.F_SETFL,
    ):
        rules.append((_ALLOW, "fcntl", (1, _ALL_BITS, command)))
    for command in termios.FIOCLEX, termios.FIONCLEX, termios.FIONBIO:
        rules.append((_ALLOW, "ioctl", (1, _ALL_BITS, command)))
    return _compiled(_FAIL_WITH | errno.EPERM, rules)


def counting(counts_files: bool) -> bytes:
    """Compile the filter that has the forker count each new thread, and perhaps each new file.

    The kernel's own limit on threads is shared by all of a user's processes, and ignores root.
    """
    rules: list[Rule] = [(_ASK_THE_FORKER, "clone", (0, _THREAD, _THREAD))]
    if counts_files:
        rules += [(_ASK_THE_FORKER, "mkdir"), (_ASK_THE_FORKER, "mkdirat")]
        for flag in os.O_CREAT, os.O_TMPFILE:
            rules.append((_ASK_THE_FORKER, "open", (1, flag, flag)))
            rules.append((_ASK_THE_FORKER, "openat", (2, flag, flag)))
    return _compiled(_ALLOW, rules)


def _compiled(otherwise: int, rules: Iterable[Rule]) -> bytes:
    library = libseccomp()
    library.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(library.seccomp_init(otherwise))
    library.seccomp_attr_set(context, _OPTIMIZE, _AS_A_TREE)  # It is then faster to put on.
    with open(memory_file(b"filter"), "rb") as file:
        try:
            for action, name, *conditions in rules:
                words = [x for at, *rest in conditions for x in (at | _MASKED_EQUAL << 32, *rest)]
                array = (ctypes.c_uint64 * len(words))(*words)  # Each three are a `scmp_arg_cmp`.
                add = library.seccomp_rule_add_array
                if add(context, action, number_of(name), len(conditions), array):
                    raise OSError(f"libseccomp refuses the rule for {name}")
            if library.seccomp_export_bpf(context, file.fileno()):
                raise OSError("libseccomp cannot compile a filter")
        finally:
            library.seccomp_release(context)
        file.seek(0)
        return file.read()
