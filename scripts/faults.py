"""Break a run at random moments, and check that it ends as an unbroken one does.

Usage: python scripts/faults.py CONFIG --kills 100 --out FOLDER [key=value ...]

The trainer runs with marks on its phases, in a shared file. It is frozen before each fault, so that
the phase reported is the one that the fault really hit.

With `--script loop.py` the trainer is a loop of your own. It finds the config and the overrides for
its `grpojax.Trainer` in the globals `CONFIG` and `OVERRIDES`.

With `--bucket s3://BUCKET/NAME` the broken runs lie there, and each start gets an empty disk.
`--outages` then cuts them off from the server that AWS_ENDPOINT_URL names, over plain HTTP.
"""

import argparse
import itertools
import mmap
import os
import random
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from grpojax.records.audit import first_broken_link, first_difference
from grpojax.records.folder import RunFolder

PHASES = ("rollout", "update", "publication", "save", "anywhere", "compiling")
_TAG = "GRPOJAX_FAULT_MARKS"
_MOST_TO_FILL = 2**30


class Fault(NamedTuple):
    """`kind` is SIGKILL of a `trainer` or `worker`, a `full disk`, an `outage`, or `SIGTERM`."""

    phase: str
    kind: str


def marked_train(script: str, config: str, *overrides: str) -> None:
    """Be the trainer, with one byte of the marks file raised during each phase."""
    from jax._src import compiler

    from grpojax.cli.main import run
    from grpojax.config.loading import parse_overrides
    from grpojax.learner.learner import Learner
    from grpojax.records.checkpoints import Checkpoints
    from grpojax.rollout.sampler import Sampler
    from grpojax.rollout.scheduler import Scheduler

    marks, lock = _marks(Path(os.environ[_TAG])), threading.Lock()

    def mark(owner: object, method: str, phase: str) -> None:
        original, index = getattr(owner, method), PHASES.index(phase)

        def marked(*args: Any, **kwargs: Any) -> Any:
            with lock:
                marks[index] += 1
            try:
                return original(*args, **kwargs)
            finally:
                with lock:
                    marks[index] -= 1

        setattr(owner, method, marked)

    mark(Scheduler, "_collect", "rollout")
    mark(Sampler, "finish", "rollout")
    mark(Learner, "forward_backward", "update")
    mark(Learner, "optim_step", "update")
    mark(Scheduler, "publish", "publication")
    mark(Checkpoints, "save", "save")
    mark(Checkpoints, "_finish", "save")
    mark(compiler, "backend_compile_and_load", "compiling")
    if script:
        given = {"CONFIG": config, "OVERRIDES": parse_overrides(overrides)}
        runpy.run_path(script, given, "__main__")
    else:
        run(["train", config, *overrides])


def _marks(path: Path) -> mmap.mmap:
    with path.open("r+b") as file:
        return mmap.mmap(file.fileno(), 0)


def _state(pid: int) -> str:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]
    except OSError:
        return "Z"


class Relay:
    """Passes connections from a port of its own to a server, except during an `outage`."""

    def __init__(self, server: str, host: str = "127.0.0.1") -> None:
        self._server, self._is_down = urlsplit(server), False
        self._open: weakref.WeakSet[socket.socket] = weakref.WeakSet()
        self._listener, self._lock = socket.create_server((host, 0)), threading.Lock()
        self.url = f"http://{host}:{self._listener.getsockname()[1]}"
        self.turned_away = threading.Event()
        threading.Thread(target=self._accept, daemon=True).start()

    @contextmanager
    def outage(self) -> Iterator[None]:
        """Break every connection, in the middle of its request, and each new one."""
        with self._lock:
            self._is_down = True
            _cut(*self._open)
        try:
            yield
        finally:
            self._is_down = False

    def _accept(self) -> None:
        while True:
            client, _ = self._listener.accept()
            with self._lock:
                if self._is_down:
                    client.close()
                    self.turned_away.set()
                    continue
                server = socket.create_connection((self._server.hostname, self._server.port or 80))
                self._open |= {client, server}
            for ends in ((client, server), (server, client)):
                ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=_pass_on, args=ends, daemon=True).start()


def _pass_on(source: socket.socket, target: socket.socket) -> None:
    with source:
        with suppress(OSError):
            while content := source.recv(2**20):
                target.sendall(content)
        _cut(target)


def _cut(*ends: socket.socket) -> None:
    for end in ends:
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


class Start:
    """One start of the command, with a process for each host. The first has the marks."""

    def __init__(
        self,
        words: list[str],
        folder: Path,
        hosts: int,
        compiles: bool = False,
        bucket: str | None = None,
        relay: Relay | None = None,
    ) -> None:
        self.folder = RunFolder(f"{bucket}/{folder.name}" if bucket else folder)
        words, self._relay = [*words, f"run.dir={self.folder.path}"], relay
        self._log = folder.with_suffix(".log")
        paths = [folder.with_name(f"marks_{host}") for host in range(hosts)]
        for path in paths:
            path.write_bytes(bytes(phase == "anywhere" for phase in PHASES))
        self.marks, self.tag = _marks(paths[0]), f"{_TAG}={folder.with_name('marks_')}".encode()
        with socket.create_server(("127.0.0.1", 0)) as free:
            cluster = [f"coordinator=127.0.0.1:{free.getsockname()[1]}", f"processes={hosts}"]
        uncached = {"JAX_ENABLE_COMPILATION_CACHE": "false"} if compiles else {}
        self.processes = []
        for host, path in enumerate(paths):
            own = [f"cluster.{word}" for word in (*cluster, f"process_id={host}") if hosts > 1]
            command = [sys.executable, __file__, "--marked", *words, *own]
            environment = os.environ | uncached | {_TAG: str(path)}
            if bucket:
                shutil.rmtree(disk := folder.with_name(f"disk_{host}"), ignore_errors=True)
                disk.mkdir()
                environment |= dict.fromkeys(["HOME", "XDG_CACHE_HOME"], str(disk))
            if relay:
                environment["AWS_ENDPOINT_URL"] = relay.url
            with self._log.open("a") as log:
                self.processes += [
                    subprocess.Popen(command, env=environment, stdout=log, stderr=log)
                ]
        self.first = self.processes[0]

    def freeze_in(self, phase: str, draws: random.Random) -> bool:
        """Stop the trainer at a random moment of a phase, or say that it finished first."""
        step, index = self._status("step", 0) + draws.randrange(3), PHASES.index(phase)
        if phase in ("anywhere", "compiling"):
            step = 0
            time.sleep(draws.uniform(0, 6))
        while self.first.poll() is None:
            time.sleep(draws.uniform(0, 0.004))
            if self.marks[index] and self._status("step", 0) >= step:
                self.first.send_signal(signal.SIGSTOP)
                while _state(self.first.pid) not in "TZ":
                    pass
                if self.marks[index] and _state(self.first.pid) == "T":
                    return True
                self.first.send_signal(signal.SIGCONT)
        return False

    def inflict(self, kind: str, draws: random.Random) -> str:
        """Do that to the frozen run, and say what was done. Without a worker, kill a trainer."""
        workers = [pid for pid in self._status("worker_pids", []) if _state(pid) != "Z"]
        if kind == "worker" and workers:
            os.kill(workers[0], signal.SIGKILL)
            self.first.send_signal(signal.SIGCONT)
        elif kind == "SIGTERM":
            self.first.terminate()
            self.wait([128 + signal.SIGTERM])
        elif kind == "full disk":
            ballast = self._log.with_name("ballast")
            with suppress(OSError), ballast.open("wb", buffering=0) as file:
                while file.write(bytes(2**20)):
                    pass
            self.wait([0, 1])  # After its last write, a run may still end well.
            ballast.unlink()
        elif kind == "outage" and self._relay:
            said = self._log.stat().st_size
            with self._relay.outage():
                self.wait([1])
            if b"could not be reached" not in self._log.read_bytes()[said:]:
                sys.exit(f"The run did not name the outage; see {self._log}.")
        else:
            draws.choice(self.processes).kill()
            self.wait([-signal.SIGKILL] if len(self.processes) == 1 else range(-64, 256))
            return "trainer"
        return kind

    def wait(self, statuses: Collection[int] = (0,)) -> None:
        """Wait for the end, and see that no process is left. A segment dies with them."""
        self.first.send_signal(signal.SIGCONT)
        for process in self.processes:
            if (status := process.wait()) not in statuses:
                sys.exit(f"The run ended with status {status}; see {self._log}.")
        deadline = time.monotonic() + 10
        while left := list(filter(self._is_ours, Path("/proc").glob("[0-9]*/environ"))):
            if time.monotonic() > deadline:
                sys.exit(f"Processes were left behind: {left}")
            time.sleep(0.05)

    def _status(self, name: str, default: Any) -> Any:
        return self.folder.read("status.json").get(name, default)

    def _is_ours(self, environ: Path) -> bool:
        try:
            return self.tag in environ.read_bytes()
        except OSError:
            return False


def planned_faults(args: argparse.Namespace, draws: random.Random) -> list[Fault]:
    """Take each phase in turn, with two kills of a trainer for each kill of a worker."""
    plan = [Fault(PHASES[n % 5], "worker" if n % 3 == 1 else "trainer") for n in range(args.kills)]
    plan += [Fault(PHASES[-2 - n % 5], "full disk") for n in range(args.full_disks)]
    plan += [Fault(PHASES[3 - n % 4], "outage") for n in range(args.outages)]
    plan += [Fault("compiling", "SIGTERM")] * args.sigterms
    draws.shuffle(plan)
    return plan


def main() -> None:
    """Run unbroken once, then break runs until the faults are spent."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--script", default="", help="a loop on grpojax.Trainer, in place of ours")
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--sigterms", type=int, default=0, help="sent while the run compiles")
    parser.add_argument("--full-disks", type=int, default=0, help="OUT must be on a small disk")
    parser.add_argument("--bucket", help="the URL below which the broken runs lie")
    parser.add_argument("--outages", type=int, default=0, help="each lasts until the run stops")
    parser.add_argument("--hosts", type=int, default=1, help="trainer processes, on loopback")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_intermixed_args()
    out, draws = args.out.absolute(), random.Random(args.seed)
    out.mkdir(parents=True)
    if args.full_disks and shutil.disk_usage(out).total > _MOST_TO_FILL:
        parser.error("--full-disks fills the disk of --out, so that must be one of 1 GiB or less")
    if args.outages and not (args.bucket and "AWS_ENDPOINT_URL" in os.environ):
        parser.error("--outages needs --bucket and AWS_ENDPOINT_URL")
    relay = Relay(os.environ["AWS_ENDPOINT_URL"]) if args.outages else None
    usual = "checkpoint.every_steps=2", "rollout.max_restarts=100"
    words = [args.script, args.config, *usual, *args.overrides]
    Start(words, out / "unbroken", args.hosts).wait()

    plan, done = planned_faults(args, draws), Counter[Fault]()

    def begin(folder: Path) -> Start:
        compiles = bool(plan) and plan[-1].phase == "compiling"
        return Start(words, folder, args.hosts, compiles, args.bucket, relay)

    for number in itertools.count(1):
        start = begin(folder := out / f"broken_{number}")
        while plan and start.freeze_in(plan[-1].phase, draws):
            phase, kind = plan.pop()
            done[Fault(phase, kind := start.inflict(kind, draws))] += 1
            if kind != "worker":
                start = begin(folder)
        start.wait()
        unbroken = RunFolder(out / "unbroken")
        if fault := first_difference(unbroken, start.folder) or first_broken_link(start.folder):
            sys.exit(f"{folder}: {fault}")
        kills = sum(count for (_, kind), count in done.items() if kind in ("trainer", "worker"))
        print(f"{folder.name} is identical to the unbroken run; {kills} kills so far.", flush=True)
        if not plan:
            break
    for phase in PHASES:
        if kinds := sorted(f"{kind} {n}" for (at, kind), n in done.items() if at == phase):
            print(f"{phase}: {', '.join(kinds)}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--marked"]:
        marked_train(*sys.argv[2:])
    else:
        main()
