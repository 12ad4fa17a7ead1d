"""A step of the quickstart with its run in a bucket, against the same step with a local folder.

Without `--bucket` it starts SeaweedFS on loopback, which then shares the trainer's cores. The sides
alternate, and take the very same steps. Time is by the wall, so it includes every wait for a write.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack
from pathlib import Path

from benchmarks.job import REVISION
from benchmarks.sides import ROOT
from tests import s3

_WARM_UP = 2


def step_seconds(folder: str, steps: int, overrides: list[str]) -> float:
    """Train in a new process, and give the mean time between the lines of its later steps."""
    words = [f"run.dir={folder}", f"train.steps={steps}", f"model.revision={REVISION}"]
    command = [sys.executable, "-m", "grpojax", "train", "quickstart", "data.validation=null"]
    with subprocess.Popen([*command, *words, *overrides], cwd=ROOT, stdout=subprocess.PIPE) as run:
        ends = [time.monotonic() for line in run.stdout or () if line.startswith(b"step ")]
    if run.returncode:
        raise SystemExit(f"The run in {folder} failed.")
    return (ends[-1] - ends[_WARM_UP - 1]) / (steps - _WARM_UP)


def main() -> None:
    """Print the medians and their ratio."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="such as checkpoint.every_steps=8")
    parser.add_argument("--bucket", help="a URL below which runs are made, and left")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--pairs", type=int, default=2)
    args = parser.parse_args()
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        if not args.bucket:
            weed = shutil.which("weed") or ROOT / ".venv-s3/bin/weed"
            os.environ |= (environment := stack.enter_context(s3.server(weed, Path(scratch))))
            args.bucket = s3.new_bucket(environment)
        step_seconds(f"{scratch}/compiling", args.steps, args.overrides)  # It fills XLA's cache.
        found: dict[str, list[float]] = {scratch: [], args.bucket: []}
        for pair in range(args.pairs):
            for root in list(found)[:: -1 if pair % 2 else 1]:
                seconds = step_seconds(f"{root}/{uuid.uuid4().hex}", args.steps, args.overrides)
                found[root].append(seconds)
                print(f"{root}: {seconds:.3f} s a step", file=sys.stderr)
    local, remote = map(statistics.median, found.values())
    print(f"A step: {remote:.3f} s in a bucket, {local:.3f} s on the disk: {remote / local:.3f} ×")


if __name__ == "__main__":
    main()
