"""Starting the sandbox of whichever kind works on this host, and proving that it isolates."""

import asyncio
import itertools
import json
import os
import shutil
import site
import socket
import subprocess
import sys
import sysconfig
import tempfile
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from grpojax.errors import Refusal
from grpojax.runtime.awaiting import begun
from grpojax.runtime.open_files import allow_many_open_files
from grpojax.sandbox import filters
from grpojax.sandbox.process import Limits, Process, SandboxBroken, Stopped
from grpojax.sandbox.system_calls import number_of

KINDS = "bubblewrap", "landlock"
_SCRIPT = str(Path(__file__).resolve().with_name("forker.py"))
_START_SECONDS, _USUAL_LIMITS = 300, Limits()
_SYSTEM = "/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/etc/ld.so.cache"
_OWN_LIBRARIES = os.path.realpath(f"{sys.base_prefix}/lib")
_VARIABLES = {
    "PYTHONHASHSEED": "0",
    "PYTHONUTF8": "1",
    "LD_LIBRARY_PATH": _OWN_LIBRARIES,
    # Otherwise the address space that a process takes would depend on the host's cores.
    "MALLOC_ARENA_MAX": "1",
    "OMP_NUM_THREADS": "1",
}


class Sandbox:
    """Starts processes of one `program`, from any thread and any event loop.

    The program is source text that we trust. It runs once, before any fork, and defines
    `handle(message)`, which gives the reply to each `Process.exchange`. To ask the trainer
    something in between, `handle` may call the global `exchange(reply)` for the next message.
    """

    def __init__(self, program: str = "", kinds: Sequence[str] = KINDS) -> None:
        self._program, self._lock, self._is_closed = program, threading.Lock(), False
        if sys.platform != "linux":
            raise Refusal("The sandbox for a model's code needs Linux.")
        allow_many_open_files()
        reasons = []
        for self.kind in kinds:
            try:
                self._forker = _Forker(self.kind, program)
                return
            except SandboxBroken as reason:
                reasons.append(f"{self.kind}: {reason}")
        raise Refusal(
            f"There is no sandbox for the model's code on this host ({'; '.join(reasons)}). "
            "Install bubblewrap and libseccomp, as with `apt install bubblewrap libseccomp2` or "
            "from conda-forge. Where user namespaces are forbidden, as in most containers, it "
            "takes Linux 5.13 or later with Landlock turned on."
        )

    async def start(self, limits: Limits = _USUAL_LIMITS, stdin: bytes = b"") -> Process:
        """Give a new process. A sandbox that has died is started and proved again first."""
        with suppress(SandboxBroken):
            return await self._forker.start(limits, stdin)
        await asyncio.to_thread(self._revive)
        return await self._forker.start(limits, stdin)

    def close(self) -> None:
        """End all of its processes."""
        with self._lock:
            self._is_closed = True
            self._forker.close()

    def _revive(self) -> None:
        with self._lock:
            if self._is_closed:
                raise SandboxBroken("it is closed")
            if not self._forker.is_alive:
                self._forker.close()
                self._forker = _Forker(self.kind, self._program)


class _Forker:
    """A running `forker.py` that has passed the probe."""

    def __init__(self, kind: str, program: str) -> None:
        self._numbers = itertools.count()
        with tempfile.TemporaryFile() as log:
            try:
                self._launch(kind, program, log.fileno())
            except OSError as error:
                raise SandboxBroken(str(error)) from None
            try:
                begun(self._prove(), "the sandbox").result()
            except (SandboxBroken, Stopped, OSError) as error:
                self.close()
                log.seek(0)
                last_words = log.read().decode(errors="replace").strip().rpartition("\n")[2]
                raise SandboxBroken(last_words or str(error)) from None

    @property
    def is_alive(self) -> bool:
        try:
            return bool(self._control.recv(1, socket.MSG_DONTWAIT))
        except OSError as error:
            return isinstance(error, BlockingIOError)

    async def start(self, limits: Limits, stdin: bytes, is_probe: bool = False) -> Process:
        words = json.dumps({"number": next(self._numbers), "is_probe": is_probe, **asdict(limits)})

        def order(files: list[int]) -> None:
            with suppress(OSError):  # If the forker is dead, the process's channel tells of that.
                socket.send_fds(self._control, [words.encode()], files)

        try:
            process = Process(limits, order, stdin)
            try:
                async with asyncio.timeout(_START_SECONDS):
                    await process.confined()
            except BaseException:
                process.close()
                raise
        except (OSError, SandboxBroken) as error:
            raise SandboxBroken(f"a process did not start. {error}".strip()) from None
        return process

    def _launch(self, kind: str, program: str, log: int) -> None:
        python, packages = os.path.realpath(sys.executable), _packages()
        library = (os.path.realpath(sysconfig.get_path(x)) for x in ("stdlib", "platstdlib"))
        wanted = dict.fromkeys([*_SYSTEM, _OWN_LIBRARIES, *library, *packages, "/dev/urandom"])
        readable = list(filter(os.path.exists, wanted))
        settings: dict[str, Any] = {
            "kind": kind,
            "program": program,
            "packages": packages,
            "readable": readable,
            "allowing": filters.allowing().hex(),
            "counting": filters.counting(counts_files=kind == "landlock").hex(),
            "clone": number_of("clone"),
            "seccomp": number_of("seccomp"),
        }
        command, own_folder = [python, "-SPB", _SCRIPT], None
        if kind == "bubblewrap":
            # A process's folder is mounted there, and must not cover its packages.
            folder = "/scratch" if any(path.startswith("/tmp/") for path in readable) else "/tmp"
            command = [*_bubblewrap([*readable, python, _SCRIPT], folder), *command]
        else:
            folder = own_folder = tempfile.mkdtemp(prefix="grpojax-sandbox-")
        self._control, far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._control.send(json.dumps({**settings, "folder": folder}).encode())
        with far_end:
            running = subprocess.Popen(
                command,
                stdin=far_end.fileno(),
                stdout=log,
                stderr=log,
                cwd="/",
                env=_VARIABLES,
                start_new_session=True,  # A terminal's Ctrl-C is for the trainer to act on.
            )
        self.close = weakref.finalize(self, _end, self._control, running, own_folder)

    async def _prove(self) -> None:
        with tempfile.NamedTemporaryFile() as file, socket.create_server(("127.0.0.1", 0)) as port:
            bait = {"file": file.name, "port": port.getsockname()[1]}
            with await self.start(_USUAL_LIMITS, b"", is_probe=True) as process:
                if worked := await process.exchange(bait, 30):
                    raise SandboxBroken(f"code inside could {' and '.join(worked)} outside")


def _end(control: socket.socket, running: subprocess.Popen[bytes], folder: str | None) -> None:
    with control:
        control.shutdown(socket.SHUT_RDWR)
    running.wait()
    if folder:  # It is still there if the forker was killed.
        shutil.rmtree(folder, ignore_errors=True)


def _packages() -> list[str]:
    """List the folders of installed packages, without the projects that they only point to."""
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    return [os.path.realpath(one) for one in sys.path if one in folders]


def _bubblewrap(readable: Sequence[str], folder: str) -> list[str]:
    beside_python = os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])
    if not (program := shutil.which("bwrap", path=beside_python)):
        raise SandboxBroken("bwrap is not installed")
    command = [program, "--unshare-all", "--unshare-user", "--as-pid-1", "--tmpfs", folder]
    # Each fork mounts a folder of its own, and then gives this up.
    command += ["--cap-drop", "ALL", "--cap-add", "CAP_SYS_ADMIN"]
    for path in readable:
        command += ["--dev-bind" if path.startswith("/dev/") else "--ro-bind", path, path]
    return [*command, "--dev-bind", os.devnull, os.devnull, "--remount-ro", "/"]
