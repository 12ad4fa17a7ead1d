"""The manual's GRPO script on `grpojax.Trainer`, against our own loop on the quickstart.

Each run has a process of its own, and the sides alternate. They sample different completions, and
groups with equal rewards take no gradient, so the same number of steps is not quite the same work.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.job import REVISION
from benchmarks.sides import ROOT
from grpojax.config import yaml_text
from grpojax.records.audit import first_difference
from grpojax.records.folder import RunFolder


def run_script(folder: Path, steps: int, seed: int) -> RunFolder:
    """Run the page's first config and script there, with only the last step changed."""
    page = (ROOT / "docs/own_loop.md").read_text()
    text, script = re.findall(r"^```\w+\n(.*?)^```", page, re.DOTALL | re.MULTILINE)[:2]
    config = yaml_text.parse(text, "own.yaml") | {"run": {"seed": seed}}
    config["model"]["revision"] = REVISION
    (folder / "own.yaml").write_text(yaml_text.write(config))
    _python(folder, "-c", script.replace("trainer.step, 32", f"trainer.step, {steps}"))
    return RunFolder(folder / "runs/own")


def run_ours(folder: Path, steps: int, seed: int) -> RunFolder:
    """Run the quickstart without its validations."""
    words = f"train.steps={steps}", f"run.seed={seed}", f"model.revision={REVISION}"
    _python(folder, "-m", "grpojax", "train", "quickstart", "data.validation=null", *words)
    return RunFolder(folder / "runs/quickstart")


def _python(folder: Path, *words: str) -> None:
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, *words], cwd=folder, env=environment, stdout=2, check=True)


def _cpu_seconds() -> float:
    return os.times().children_user + os.times().children_system


def main() -> None:
    """Print each run's rewards and seconds, and the ratio of the speeds."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=32)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--resume", action="store_true", help="also run the script in two halves")
    args = parser.parse_args()
    sides = {"script": run_script, "our loop": run_ours}
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for number, seed in enumerate(args.seeds):
        for name in list(sides)[:: -1 if number % 2 else 1]:
            with tempfile.TemporaryDirectory() as whole, tempfile.TemporaryDirectory() as halves:
                before = _cpu_seconds()
                run = sides[name](Path(whole), args.steps, seed)
                used = _cpu_seconds() - before
                steps = run.records("metrics.jsonl")
                seconds[name] += (warm := [x["step_time"] for x in steps if not x["compiles"]])
                first, last = ([x["reward"] for x in part] for part in (steps[:4], steps[-8:]))
                print(
                    f"{name}, seed {seed}: reward {statistics.mean(first):.2f} in the first 4 "
                    f"steps and {statistics.mean(last):.2f} in the last 8, "
                    f"{statistics.mean(warm):.2f} s a step, "
                    f"{statistics.mean(x['tokens/computed'] for x in steps):.0f} tokens computed, "
                    f"{used:.0f} CPU-seconds in all",
                    flush=True,
                )
                if args.resume and name == "script" and not number:
                    run_script(Path(halves), args.steps // 2, seed)
                    found = first_difference(run, run_script(Path(halves), args.steps, seed))
                    print(f"resumed: {found or 'the same bits'}", flush=True)
    script, ours = map(statistics.mean, seconds.values())
    print(f"The script has {ours / script:.2f} × our loop's speed.")


if __name__ == "__main__":
    main()
