"""The sandbox's interpreter: a script that forks a confined process for each request.

It imports nothing of ours, and never sees a solution or a test, so no fork inherits one. Standard
input is its socket to the trainer. When that closes, it ends its processes and itself.
"""

import ctypes
import errno
import fcntl
import gc
import json
import os
import random
import resource
import select
import shutil
import signal
import site
import socket
import struct
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

_THREADS, _FILES, _OPEN_FILES = 64, 32, 64
_OWN_OPEN_FILES = 256
"""A fork closes all of these. conda's Python, and any before Linux 5.9, tries them one by one."""
_TMP_OPTIONS = b"size=128m,nr_inodes=1024"
_STACK_BYTES = 120 << 20  # Linux leaves at least 128 MB for the stack to grow into.
_CHANNEL = 3

_NEW_MOUNT_NAMESPACE, _NO_SUID_OR_DEVICES = 0x20000, 6
_SET_DEATH_SIGNAL, _SET_NO_NEW_PRIVILEGES, _CAPABILITIES_V3 = 1, 38, 0x20080522
_SET_FILTER, _WITH_LISTENER, _KEEP_SPECULATION = 1, 8, 4
_RECEIVE_QUESTION, _SEND_ANSWER, _GO_AHEAD = 0xC0502100, 0xC0182101, 1
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_WRITE_FILE, _READ_FILE, _READ_FOLDER, _EVERY_RIGHT = 2, 4, 8, 0x1FFF
_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int, what: str) -> int:
    if result < 0:
        raise OSError(f"{what}: {os.strerror(ctypes.get_errno())}")
    return result


def _syscall(what: str, *arguments: int | bytes) -> int:
    words = (ctypes.c_long(one) if isinstance(one, int) else one for one in arguments)
    return _checked(_libc.syscall(*words), what)


class Forker:
    """Starts and ends processes, which the trainer knows by number, and counts what they make."""

    def __init__(self, control: socket.socket, settings: dict[str, Any]) -> None:
        self._control, self._settings = control, settings
        self._pids: dict[int, int] = {}
        self._made: dict[int, Counter[int]] = {}
        self._program: dict[str, Any] = {"__name__": "program"}
        exec(compile(settings["program"], "<program>", "exec"), self._program)
        _checked(_libc.prctl(_SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0), "no_new_privs")
        self._questions = self._add_filter(settings["counting"], _WITH_LISTENER)

    def serve(self) -> None:
        """Follow the trainer's orders until it is gone."""
        gc.freeze()  # A collection in a fork would copy every page.
        try:
            while True:
                ready, _, _ = select.select([self._control.fileno(), self._questions], [], [])
                if self._questions in ready:
                    self._answer()
                if self._control.fileno() in ready:
                    order, files, _, _ = socket.recv_fds(self._control, 1024, 3)
                    if not order:
                        return
                    if files:
                        self._start(json.loads(order), files)
                    else:
                        self._end(json.loads(order)["number"])
        finally:
            for number in list(self._pids):
                self._end(number)
            shutil.rmtree(self._settings["folder"], ignore_errors=True)

    def _start(self, order: dict[str, Any], files: list[int]) -> None:
        if (pid := os.fork()) == 0:
            self._be_process(order, files)
        self._pids[order["number"]], self._made[pid] = pid, Counter()
        for file in files:
            os.close(file)

    def _end(self, number: int) -> None:
        """Reap a process only now, so that its id stays its own while the trainer may use it."""
        pid = self._pids.pop(number)
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        del self._made[pid]
        if self._settings["kind"] == "landlock":
            shutil.rmtree(f"{self._settings['folder']}/{number}", ignore_errors=True)

    def _answer(self) -> None:
        """Let a process make a thread or a file, unless it has had its share."""
        with suppress(FileNotFoundError, ProcessLookupError):  # It has ended meanwhile.
            question = fcntl.ioctl(self._questions, _RECEIVE_QUESTION, bytes(80))
            key, thread, _, call = struct.unpack_from("QIIi", question)
            made, is_thread = self._made[os.getsid(thread)], call == self._settings["clone"]
            made[is_thread] += 1
            if made[is_thread] <= (_THREADS if is_thread else _FILES):
                answer = struct.pack("QqiI", key, 0, 0, _GO_AHEAD)
            else:
                answer = struct.pack("QqiI", key, 0, -errno.EDQUOT, 0)
            fcntl.ioctl(self._questions, _SEND_ANSWER, answer)

    def _be_process(self, order: dict[str, Any], files: list[int]) -> NoReturn:
        """Confine this fork, say so, and then answer each message."""
        try:
            channel, stdin, output = files
            for place, file in enumerate((stdin, output, output, channel)):
                os.dup2(file, place)
            os.closerange(_CHANNEL + 1, _OWN_OPEN_FILES)
            self._confine(order)
            random.seed(0)
            self._program["exchange"] = exchange = _exchanger()
            handle = _trespass if order["is_probe"] else self._program["handle"]
            message = exchange(None)
            while True:
                message = exchange(handle(message))
        except BaseException as error:
            os.write(2, f"{error!r}\n".encode())
        finally:
            os._exit(1)

    def _confine(self, order: dict[str, Any]) -> None:
        os.setsid()
        if self._settings["kind"] == "landlock":
            # Landlock does not hide whether a path exists, so no other process may guess this one.
            folder = f"{self._settings['folder']}/{order['number']}/{os.urandom(16).hex()}"
            os.makedirs(folder)
            _fence(self._settings["readable"], folder)
        else:
            folder = self._settings["folder"]
            _checked(_libc.unshare(_NEW_MOUNT_NAMESPACE), "unshare")
            flags = ctypes.c_ulong(_NO_SUID_OR_DEVICES)
            _checked(_libc.mount(b"tmpfs", folder.encode(), b"tmpfs", flags, _TMP_OPTIONS), "mount")
        os.chdir(folder)
        for name, wanted in (
            (resource.RLIMIT_AS, order["memory_mb"] << 20),
            (resource.RLIMIT_FSIZE, order["output_mb"] << 20),
            (resource.RLIMIT_STACK, _STACK_BYTES),
            (resource.RLIMIT_NOFILE, _OPEN_FILES),
            (resource.RLIMIT_CORE, 1),  # Unlike 0, this also keeps cores from a crash reporter.
        ):
            hard = resource.getrlimit(name)[1]
            limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            # Contestants' code raises the stack's limit, and the address space bounds it anyway.
            resource.setrlimit(name, (limit, hard if name == resource.RLIMIT_STACK else limit))
        header, nothing = (ctypes.c_uint32 * 2)(_CAPABILITIES_V3, 0), bytes(24)
        _checked(_libc.capset(header, nothing), "capset")
        _checked(_libc.prctl(_SET_DEATH_SIGNAL, signal.SIGKILL, 0, 0, 0), "the death signal")
        self._add_filter(self._settings["allowing"], 0)

    def _add_filter(self, as_hex: str, flags: int) -> int:
        code = ctypes.c_char_p(bytes.fromhex(as_hex))
        program = struct.pack("HP", len(as_hex) // 16, ctypes.c_void_p.from_buffer(code).value)
        call = self._settings["seccomp"]
        return _syscall("seccomp", call, _SET_FILTER, flags | _KEEP_SPECULATION, program)


def _fence(readable: list[str], folder: str) -> None:
    """Have Landlock deny every file but these."""
    ruleset = _syscall("Landlock", _CREATE_RULESET, struct.pack("Q", _EVERY_RIGHT), 8, 0)
    rights = {p: _READ_FILE | _READ_FOLDER if os.path.isdir(p) else _READ_FILE for p in readable}
    rights |= {os.devnull: _READ_FILE | _WRITE_FILE, folder: _EVERY_RIGHT}
    for path, allowed in rights.items():
        file = os.open(path, os.O_PATH)
        _syscall("Landlock", _ADD_RULE, ruleset, 1, struct.pack("=Qi", allowed, file), 0)
        os.close(file)
    _syscall("Landlock", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _exchanger() -> Callable[[Any], Any]:
    """Give the function that sends the trainer a reply, and waits for its next message."""
    reader, writer = open(_CHANNEL, "rb"), open(_CHANNEL, "wb")  # noqa: SIM115
    encode, decode = json.dumps, json.loads

    def exchange(reply: Any) -> Any:
        for stream in sys.stdout, sys.stderr, sys.__stdout__:
            with suppress(Exception):  # The code may have closed or replaced it.
                stream.flush()  # type: ignore[union-attr]
        writer.write(encode(reply).encode() + b"\n")
        writer.flush()
        return decode(reader.readline())

    return exchange


def _trespass(bait: dict[str, Any]) -> list[str]:
    """Try the file and the port that the trainer has set out, and list what worked."""
    attempts: dict[str, Callable[[], object]] = {
        "read a file": lambda: os.open(bait["file"], os.O_RDONLY),
        "write to a file": lambda: os.open(bait["file"], os.O_WRONLY),
        "reach a port": lambda: socket.socket().connect(("127.0.0.1", bait["port"])),
    }
    worked = []
    for name, attempt in attempts.items():
        with suppress(OSError):
            attempt()
            worked.append(name)
    return worked


def main() -> None:
    """Take the settings, and serve."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (_OWN_OPEN_FILES, _OWN_OPEN_FILES))
    control = socket.socket(fileno=os.dup(0))
    settings = json.loads(control.recv(1 << 18))
    sys.path += settings["packages"]
    site.setquit()
    variables = dict(os.environ)
    os.environ.clear()
    for name, value in variables.items():  # Only libraries in C are to see them.
        os.putenv(name, value)
    Forker(control, settings).serve()


if __name__ == "__main__":
    main()
