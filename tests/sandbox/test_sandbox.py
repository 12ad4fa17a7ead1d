"""Both kinds of sandbox, held by root and by an unprivileged user with a venv in their home."""

import asyncio
import json
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from grpojax.cli.doctor.checks import sandbox_check
from grpojax.config.loading import load
from grpojax.errors import Refusal
from grpojax.sandbox import Sandbox, filters, sandbox
from tests.conftest import ROOT
from tests.tiny import is_alive
from tests.waiting import soon

NOBODY = 65534
DENIED = {"ENOENT", "EACCES", "EPERM", "EROFS"}
USERS = [0, NOBODY] if os.getuid() == 0 else [os.getuid()]


class Holder:
    def __init__(self, home, kind, user):
        self.home, self.kind, self.user, self.names = home, kind, user, set()
        self.running = subprocess.Popen(
            [home / "bin/python", home / "holder.py", kind],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=home,
            env={"PATH": os.environ["PATH"], "SECRET": "1", "TMPDIR": str(home / "tmp")},
            text=True,
            **({"user": user, "group": user, "extra_groups": []} if user == NOBODY else {}),
        )

    def __call__(self, code, name="first", seconds=5, **limits):
        self.names.add(name)
        print(json.dumps([name, code, seconds, limits]), file=self.running.stdin, flush=True)
        return json.loads(self.running.stdout.readline())

    def end_all(self):
        for name in list(self.names):
            self(None, name)
        self.names.clear()

    def descendants(self):
        return psutil.Process(self.running.pid).children(recursive=True)

    def forker(self):
        return next(one for one in self.descendants() if one.name().startswith("python"))

    def only_process(self):
        [found] = self.forker().children()
        return found


@pytest.fixture(
    scope="module",
    params=[(k, u) for k in sandbox.KINDS for u in USERS],
    ids="{0[0]}-{0[1]}".format,
)
def holder(request):
    with tempfile.TemporaryDirectory() as folder:  # pytest's own folders are closed to others.
        home = Path(folder)
        subprocess.run(["/usr/bin/python3", "-m", "venv", "--without-pip", home], check=True)
        for part in "sandbox", "runtime":
            shutil.copytree(ROOT / "grpojax" / part, home / "grpojax" / part)
        for name in "__init__.py", "errors.py":
            shutil.copy(ROOT / "grpojax" / name, home / "grpojax")
        shutil.copy(Path(__file__).with_name("holder.py"), home)
        (next(home.glob("lib/*/site-packages")) / "installed.py").write_text("value = 7")
        (home / "notes").write_text("private")
        (home / "tmp").mkdir()
        for path in [home, *home.rglob("*")] if request.param[1] == NOBODY else ():
            os.lchown(path, NOBODY, NOBODY)
        held = Holder(home, *request.param)
        yield held
        held.running.communicate(timeout=60)
        assert not list((home / "tmp").iterdir())


@pytest.fixture
def run(holder):
    yield holder
    holder.end_all()


def test_ordinary_code_runs_and_keeps_its_state(run):
    assert run("import installed, asyncio, tempfile; open('a', 'w').write('kept')") == "done"
    assert run("tempfile.TemporaryDirectory().cleanup()") == "done"
    assert run("result = asyncio.run(asyncio.to_thread(abs, -installed.value))") == 7
    assert run("result = open('a').read()") == "kept"


def test_the_users_files_and_variables_are_out_of_reach(run):
    notes, package = run.home / "notes", next(run.home.glob("lib/**/installed.py"))
    for code in [
        f"open('{notes}')",
        f"open('{run.home}/new', 'w')",
        f"os.unlink('{notes}')",
        f"os.chmod('{notes}', 0)",
        f"os.truncate('{notes}', 0)",
        f"os.link('{notes}', 'mine')",
        f"os.rename('{notes}', 'mine')",
        f"open('{package}', 'a')",
        f"os.open('{package}', os.O_RDONLY | os.O_TRUNC)",
        f"open('/proc/{run.running.pid}/environ')",
    ]:
        assert run(code) in DENIED | {"EXDEV"}, code
    assert "notes" not in run(f"result = os.listdir('{run.home}')")
    assert (notes.read_text(), package.read_text()) == ("private", "value = 7")
    assert run("result = dict(os.environ)") == {}
    assert run("import ctypes; result = ctypes.CDLL(None).getenv(b'SECRET')") == 0


def test_no_server_can_be_reached(run):
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert run(f"import socket; socket.socket().connect({server.getsockname()})") == "EPERM"
    for way in "socket(type=SOCK_DGRAM)", "socket(AF_UNIX)", "socketpair(type=SOCK_DGRAM)":
        assert run(f"from socket import *; {way}") == "EPERM"


def test_a_process_cannot_see_or_signal_another_or_the_forker(run):
    pid, folder = run("open('a', 'w').close(); result = os.getpid(), os.getcwd()", "other")
    assert run(f"open('{folder}/a')") in DENIED
    assert run("import fcntl, resource; result = os.listdir()") == []
    for target in pid, run("result = os.getppid()"):
        assert run(f"os.kill({target}, 0)") == "EPERM"
        assert run(f"os.pidfd_open({target})") == "EPERM"
        assert run(f"resource.prlimit({target}, resource.RLIMIT_STACK)") == "EPERM"
        assert run(f"fcntl.fcntl(3, fcntl.F_SETOWN, {target})") == "EPERM"
        assert run(f"open('/proc/{target}/mem')") in DENIED
    assert run("result = list(filter(os.path.exists, range(64)))") == [0, 1, 2, 3]


def test_memory_is_bounded_however_it_is_asked_for(run):
    assert run("held = bytearray(20 << 20)", memory_mb=64) == "done"
    assert run("bytearray(60 << 20)") == "MemoryError"
    assert run("import resource; resource.setrlimit(resource.RLIMIT_AS, (-1, -1))") == "ValueError"
    assert run("import mmap; mmap.mmap(-1, 4096)") == "EPERM"
    assert run("os.memfd_create('a')") == "EPERM"
    assert run("os.fork() or os._exit(0)") == "EPERM"
    assert run("import subprocess; subprocess.run([sys.executable, '-V'])") == "EPERM"


def test_threads_and_files_are_bounded_for_each_process_alone(run):
    start = "import threading; threading.stack_size(1 << 16); n = 0\n"
    threads = "while n < 100: threading.Thread(target=time.sleep, args=[9]).start(); n += 1"
    files = "while n < 150: open(str(n), 'wb').write(bytes(1 << 20)); n += 1"
    assert (run(start + threads), run("result = n")) == ("RuntimeError", 64)
    assert run(start + files) == {"bubblewrap": "ENOSPC", "landlock": "EDQUOT"}[run.kind]
    assert run(f"{start}n = 99\n{threads}\nn = 149\n{files}", "other") == "done"
    assert run("for _ in range(2000): print('x' * 1000)", "talker", output_mb=1) == "EFBIG"
    assert run("result = 'x' * (2 << 20)", "talker") == "Stopped: gave too long a reply"


@pytest.mark.parametrize("code", ["while True: pass", "time.sleep(60)"])
def test_time_runs_out_awake_and_asleep(run, code):
    assert run(code, seconds=0.1) == "Stopped: ran out of time"


def test_waiting_for_a_core_takes_none_of_its_time(run):
    assert run("pass") == "done"
    inside, core = run.only_process(), [min(os.sched_getaffinity(0))]
    inside.cpu_affinity(core)
    inside.nice(19)
    code = "end = time.monotonic() + 0.4\nwhile time.monotonic() < end: pass"
    with subprocess.Popen(["sh", "-c", "while :; do :; done"]) as rival:
        try:
            psutil.Process(rival.pid).cpu_affinity(core)
            assert run(code, seconds=0.33) == "done"
        finally:
            rival.kill()


def test_the_codes_own_end_is_told_from_a_broken_sandbox(run):
    assert run("pass") == "done"
    run.only_process().kill()
    assert run("pass").startswith("SandboxBroken")
    assert run("os._exit(0)", "exits") == "Stopped: ended its process"
    assert run("os.abort()", "crashes") == "Stopped: ended its process"
    assert run("os.write(3, b'{\\n'); time.sleep(9)", "writes") == "Stopped: garbled its reply"
    assert run("pass", "orphan") == "done"
    run.forker().kill()
    assert run("time.sleep(4)", "orphan").startswith("SandboxBroken")
    assert run("result = 1", "later") == 1


def test_nothing_outlives_a_killed_trainer(holder):
    second = Holder(holder.home, holder.kind, holder.user)
    assert second("open('a', 'w').close()") == "done"
    left = second.descendants()
    second.running.kill()
    second.running.communicate()
    assert left and soon(lambda: not any(is_alive(one.pid) for one in left))


def test_without_bubblewrap_it_is_landlock(monkeypatch):
    with closing(Sandbox()) as usual:
        assert usual.kind == "bubblewrap"
    monkeypatch.setattr(shutil, "which", lambda *_, **__: None)
    assert "Under landlock" in sandbox_check(None).detail


SLOW_TO_CLOSE = """
import os
def closerange(first, end, close=os.closerange):
    assert end - first < 10_000, "Without close_range, each of these is a system call."
    close(first, end)
os.closerange = closerange
def handle(n): return print(n) or input()
"""


def test_it_works_on_a_python_built_as_condas_is(monkeypatch):
    for name in ("os.memfd_create", "os.pidfd_open", "signal.pidfd_send_signal"):
        monkeypatch.delattr(name, raising=False)

    async def twice(held):
        with await held.start(stdin=b"a\nb\n") as process:
            return [await process.exchange(n, 60) for n in (1, 2)], process.output()

    with closing(Sandbox(SLOW_TO_CLOSE)) as held:
        assert asyncio.run(twice(held)) == (["a", "b"], b"1\n2\n")


def test_a_sandbox_that_leaks_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(sandbox, "_SYSTEM", (*sandbox._SYSTEM, str(tmp_path)))
    monkeypatch.setattr(filters, "_HARMLESS", f"{filters._HARMLESS} socket connect")
    with pytest.raises(Refusal) as refusal:
        Sandbox()
    assert "bubblewrap: code inside could read a file outside" in str(refusal.value)
    assert "landlock: code inside could read a file and reach a port" in str(refusal.value)
    assert "apt install bubblewrap" in str(refusal.value)
    assert sandbox_check(load("quickstart")).status == "skipped"
    assert sandbox_check(load("code_cpu")).status == "failed"
