"""The quickstart's start with an empty compilation cache, here and in another checkout."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from benchmarks.job import REVISION
from benchmarks.sides import ROOT


def measure(checkout: Path, steps: int) -> dict[str, float]:
    """Run the first steps in a new process, and time them by its output."""
    with tempfile.TemporaryDirectory() as scratch:
        words = ["train", "quickstart", f"run.dir={scratch}/run", f"run.stop_after={steps}"]
        words.append(f"model.revision={REVISION}")
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{scratch}/xla"}
        environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
        spoke, ends = [time.monotonic()], []
        with subprocess.Popen(
            [sys.executable, "-m", "grpojax", *words],
            cwd=checkout,
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        ) as process:
            for line in process.stdout or ():
                spoke.append(time.monotonic())
                ends += [spoke[-1] - spoke[0]] * line.startswith("step ")
        if process.returncode:
            raise SystemExit(f"The run in {checkout} failed.")
    return {
        "until step 1 ends": ends[0],
        "step 2": ends[1] - ends[0],
        "a later step": (ends[-1] - ends[1]) / (steps - 2),
        "until the last step ends": ends[-1],
        "longest silence": max(b - a for a, b in pairwise(spoke)),
    }


def main() -> None:
    """Alternate between the checkouts, and print the medians with their ratio."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--pairs", type=int, default=2)
    args = parser.parse_args()
    found: dict[Path, list[dict[str, float]]] = {ROOT: [], args.checkout.resolve(): []}
    for pair in range(args.pairs):
        for checkout in list(found)[:: -1 if pair % 2 else 1]:
            found[checkout].append(measure(checkout, args.steps))
            print(checkout.name, json.dumps(found[checkout][-1]), file=sys.stderr)
    for name in found[ROOT][0]:
        here, there = (statistics.median(run[name] for run in runs) for runs in found.values())
        print(f"{name}: {here:.1f} s here, {there:.1f} s there: {here / there:.2f} ×")


if __name__ == "__main__":
    main()
