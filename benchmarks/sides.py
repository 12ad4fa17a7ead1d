"""The driver's handle on a running trainer, and the prompts that both trainers get."""

import json
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from benchmarks.job import Job

ROOT = Path(__file__).resolve().parents[1]
TRL_PYTHON = ROOT / ".venv-trl" / "bin" / "python"
# Page faults are slow in virtual machines, so both sides keep the memory that they have touched.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


def write_prompts(path: Path, rows: Iterable[dict[str, str]]) -> str:
    """Store rows as conversations, so that both trainers apply the chat template."""
    chats = ({**row, "prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows)
    path.write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    return str(path)


class Side:
    """One trainer, alive between its steps."""

    def __init__(self, process: "subprocess.Popen[str]", log: Path) -> None:
        self._process, self._log = process, log

    def step(self) -> dict[str, float]:
        """Run one step and return its figures."""
        assert self._process.stdin and self._process.stdout
        print(file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            raise RuntimeError(f"The trainer stopped:\n{self._log.read_text()[-3000:]}")
        return dict(json.loads(line))


@contextmanager
def side(name: str, job: Job) -> Iterator[Side]:
    """Start `trl` or `grpojax` on a job."""
    python = str(TRL_PYTHON) if name == "trl" else sys.executable
    log = Path(job.folder).with_suffix(".log")
    with log.open("w") as output:
        process = subprocess.Popen(
            [python, "-m", f"benchmarks.side_{name}", json.dumps(asdict(job))],
            cwd=ROOT,
            env={**os.environ, **ALLOCATOR, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=output,
            text=True,
        )
    try:
        yield Side(process, log)
    finally:
        process.kill()
        process.wait()
