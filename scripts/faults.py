"""Kill a run's trainer or worker at random moments, and check that it ends as an unbroken one does.

Usage: python scripts/faults.py CONFIG --kills 100 --out FOLDER [key=value ...]

The trainer runs with marks on its phases, in a shared file. It is frozen before each kill, so that
the phase reported is the one that the kill really hit.
"""

import argparse
import itertools
import mmap
import os
import random
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path
from typing import Any

from grpojax.records.audit import first_broken_link, first_difference
from grpojax.records.folder import RunFolder

PHASES = ("rollout", "update", "publication", "save", "anywhere")
_TAG = "GRPOJAX_FAULT_MARKS"


def marked_train(arguments: list[str]) -> None:
    """Be the trainer, with one byte of the marks file raised during each phase."""
    from grpojax.cli.main import run
    from grpojax.learner.learner import Learner
    from grpojax.records.checkpoints import Checkpoints
    from grpojax.rollout.scheduler import Scheduler

    marks, lock = _marks(Path(os.environ[_TAG])), threading.Lock()

    def mark(owner: type, method: str, phase: str) -> None:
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
    mark(Learner, "update", "update")
    mark(Learner, "commit", "update")
    mark(Scheduler, "publish", "publication")
    mark(Checkpoints, "save", "save")
    mark(Checkpoints, "_finish", "save")
    run(["train", *arguments])


def _marks(path: Path) -> mmap.mmap:
    with path.open("r+b") as file:
        return mmap.mmap(file.fileno(), 0)


def _state(pid: int) -> str:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]
    except OSError:
        return "Z"


class Trainer:
    """One start of the command."""

    def __init__(self, words: list[str], folder: Path) -> None:
        self.folder, path = RunFolder(folder), folder.with_name("marks")
        path.write_bytes(bytes(len(PHASES) - 1) + b"\1")
        self.marks, self.tag = _marks(path), f"{_TAG}={path}".encode()
        with folder.with_suffix(".log").open("a") as log:
            command = [sys.executable, __file__, "--marked", *words, f"run.dir={folder}"]
            self.process = subprocess.Popen(
                command, env=os.environ | {_TAG: str(path)}, stdout=log, stderr=log
            )

    def freeze_in(self, phase: str, draws: random.Random) -> bool:
        """Stop the trainer at a random moment of a phase, or say that it finished first."""
        step = self.folder.read("status.json").get("step", 0) + draws.randrange(3)
        if phase == "anywhere":
            time.sleep(draws.uniform(0, 6))
        while self.process.poll() is None:
            time.sleep(draws.uniform(0, 0.004))
            if self.marks[PHASES.index(phase)] and (
                phase == "anywhere" or self.folder.read("status.json").get("step", 0) >= step
            ):
                self.process.send_signal(signal.SIGSTOP)
                while _state(self.process.pid) not in "TZ":
                    pass
                if self.marks[PHASES.index(phase)] and _state(self.process.pid) == "T":
                    return True
                self.process.send_signal(signal.SIGCONT)
        return False

    def kill(self, target: str) -> str:
        """Kill the worker, if it is wanted and there is one, else the trainer. Say which it was."""
        workers = [
            pid
            for pid in self.folder.read("status.json").get("worker_pids", [])
            if _state(pid) != "Z"
        ]
        if target == "worker" and workers:
            os.kill(workers[0], signal.SIGKILL)
            self.process.send_signal(signal.SIGCONT)
            return "worker"
        self.process.kill()
        self.wait(-signal.SIGKILL)
        return "trainer"

    def wait(self, status: int = 0) -> None:
        """Wait for the end, and see that no process is left. A segment dies with them."""
        if self.process.wait() != status:
            sys.exit(
                f"The run ended with status {self.process.returncode}; see {self.folder.path}.log."
            )
        deadline = time.monotonic() + 10
        while left := [
            path for path in Path("/proc").glob("[0-9]*/environ") if self._is_ours(path)
        ]:
            if time.monotonic() > deadline:
                sys.exit(f"Processes were left behind: {left}")
            time.sleep(0.05)

    def _is_ours(self, environ: Path) -> bool:
        try:
            return self.tag in environ.read_bytes()
        except OSError:
            return False


def main() -> None:
    """Run unbroken once, then break runs until the kills are spent."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_intermixed_args()
    out, draws = args.out.absolute(), random.Random(args.seed)
    out.mkdir(parents=True)
    words = [args.config, "checkpoint.every_steps=2", "rollout.max_restarts=100", *args.overrides]
    Trainer(words, out / "unbroken").wait()

    # Each phase in turn, two trainer kills for each kill of the worker.
    plan = [
        (PHASES[n % len(PHASES)], "worker" if n % 3 == 1 else "trainer") for n in range(args.kills)
    ]
    draws.shuffle(plan)
    done: Counter[tuple[str, str]] = Counter()
    for number in itertools.count(1):
        trainer = Trainer(words, folder := out / f"broken_{number}")
        while plan and trainer.freeze_in(plan[-1][0], draws):
            phase, target = plan.pop()
            done[phase, (target := trainer.kill(target))] += 1
            if target == "trainer":
                trainer = Trainer(words, folder)
        trainer.wait()
        if fault := first_difference(
            RunFolder(out / "unbroken"), trainer.folder
        ) or first_broken_link(folder):
            sys.exit(f"{folder}: {fault}")
        print(
            f"{folder.name} is identical to the unbroken run; {done.total()} kills so far.",
            flush=True,
        )
        if not plan:
            break
    for phase in PHASES:
        print(f"{phase}: trainer {done[phase, 'trainer']}, worker {done[phase, 'worker']}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--marked"]:
        marked_train(sys.argv[2:])
    main()
