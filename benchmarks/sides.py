"""The driver's handle on a running trainer, and the prompts that both trainers get."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from benchmarks.job import Job

ROOT = Path(__file__).resolve().parents[1]
PEERS = {"trl": "TRL", "tunix": "Tunix"}
# Page faults are slow in virtual machines, so both sides keep the memory that they have touched.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


def write_prompts(path: Path, rows: Iterable[dict[str, Any]]) -> str:
    """Store rows as conversations, so that both trainers apply the chat template."""
    chats = ({**row, "prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows)
    path.write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    return str(path)


class Side:
    """One trainer, alive between its steps."""

    def __init__(self, process: "subprocess.Popen[str]", log: Path) -> None:
        self._process, self._log = process, log

    def step(self) -> dict[str, Any]:
        """Run one step and return its figures."""
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            os.write(self._process.stdin.fileno(), b"\n")
        for line in self._process.stdout:
            if line.startswith("{"):  # A library may print while it is imported.
                return dict(json.loads(line))
        raise RuntimeError(f"The trainer stopped:\n{self._log.read_text()[-3000:]}")


@contextmanager
def side(
    name: str,
    job: Job,
    seconds: float = 86_400,
    alone: bool = False,
    checkout: Path = ROOT,
    python: str | None = None,
) -> Iterator[Side]:
    """Start the module `side_{name}` on a job, and kill it if it outlasts `seconds`.

    Unless it is `alone` on its GPU, JAX takes memory only as it needs it. Without a `python`, a
    peer runs in its own environment, if there is one.
    """
    own = ROOT / f".venv-{name.partition('_')[0]}" / "bin" / "python"
    if not python:
        python = str(own) if name.startswith(tuple(PEERS)) and own.exists() else sys.executable
    # Another checkout's jobs may lack the newer fields, so defaults are left out.
    told = {f.name: value for f in fields(job) if (value := getattr(job, f.name)) != f.default}
    log = Path(job.folder).with_suffix(".log")
    with log.open("w") as output:
        process = subprocess.Popen(
            [python, "-m", f"benchmarks.side_{name}", json.dumps(told)],
            cwd=checkout,
            env={**os.environ, **ALLOCATOR, "XLA_PYTHON_CLIENT_PREALLOCATE": str(alone).lower()},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=output,
            text=True,
        )

    def give_up() -> None:
        with log.open("a") as output:
            output.write("\nIts time ran out.\n")
        process.kill()

    (timer := threading.Timer(seconds, give_up)).start()
    try:
        yield Side(process, log)
    finally:
        timer.cancel()
        process.kill()
        process.wait()
