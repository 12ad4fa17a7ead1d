"""grpojax against itself: each measurement is a ratio of two figures from one run."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import grpojax
from benchmarks.job import REVISION, noise, seconds
from benchmarks.publication import publication, reload
from grpojax.cli.doctor import random_model
from grpojax.records.folder import RunFolder
from grpojax.records.recorder import Recorder


def small_run(folder: Path, hidden: int = 64, layers: int = 2) -> dict[str, Any]:
    """Give the config of a run on a random model."""
    return {
        "run": {"dir": str(folder / "run")},
        "model": {
            "name": str(
                random_model.save(folder / "model", random_model.config_of("qwen3", hidden, layers))
            )
        },
        "data": {"train": {"task": "arithmetic"}},
        "rewards": ["benchmarks.job:noise"],
        "rollout": {"prompts_per_step": 2, "group_size": 4, "max_new_tokens": 8},
    }


def audit(folder: Path) -> str:
    """Putting a step on record (digests, samples, fsyncs), against the step itself."""
    record, costs = Recorder.record, []

    def record_and_wait(recorder: Recorder, *given: Any) -> None:
        record(recorder, *given)
        recorder._writing.result()

    Recorder.record = lambda *given: costs.append(seconds(record_and_wait, *given))  # type: ignore[method-assign]
    try:
        overrides = {"run.dir": folder / "run", "train.steps": 5, "data.validation": None}
        overrides["model.revision"] = REVISION
        metrics = grpojax.train("quickstart", rewards=[noise], overrides=overrides).metrics
    finally:
        Recorder.record = record  # type: ignore[method-assign]
    cost = statistics.median(costs[2:])
    step = statistics.median(m["step_time"] for m in metrics[2:])
    return f"recording {cost:.3f} s, a step {step:.2f} s: {cost / step:.1%}"


def host_memory(folder: Path) -> str:
    """Resident memory over 1,000 steps of a small model, with a save every 50."""
    sizes = []

    def reward(completion_ids: list[list[int]]) -> list[float]:
        sizes.append(
            int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6
        )
        return noise(completion_ids)

    grpojax.train(
        small_run(folder),
        rewards=[reward],
        overrides={"train.steps": 1000, "checkpoint.every_steps": 50},
    )
    early, late = statistics.median(sizes[100:200]), statistics.median(sizes[900:])
    return (
        f"steps 101 to 200 {early:.0f} MB, steps 901 to 1,000 {late:.0f} MB: {late / early:.3f} ×"
    )


def batch(folder: Path) -> str:
    """Ten times the batch, in new processes: seconds a step, and peak memory."""
    (folder / "job.yaml").write_text(json.dumps(small_run(folder, hidden=256, layers=8)))
    found = []
    for prompts in (4, 40):
        words = [
            f"rollout.prompts_per_step={prompts}",
            "rollout.group_size=8",
            "rollout.max_new_tokens=32",
        ]
        words += ["train.steps=5", f"run.dir={folder}/{prompts}"]
        process = subprocess.Popen(
            [sys.executable, "-m", "grpojax", "train", folder / "job.yaml", *words]
        )
        peak = os.wait4(process.pid, 0)[2].ru_maxrss / 1e6
        metrics = RunFolder.open(folder / str(prompts)).records("metrics.jsonl")
        found.append((statistics.median(record["step_time"] for record in metrics[2:]), peak))
    (time_1, peak_1), (time_10, peak_10) = found
    times = f"{time_1:.2f} s and {time_10:.2f} s: {time_10 / time_1:.1f} ×"
    return f"{times}; {peak_1:.2f} GB and {peak_10:.2f} GB: {peak_10 / peak_1:.2f} ×"


def overlap(folder: Path) -> str:
    """A step with `max_staleness: 1`, against the longer phase without, on one core for each."""
    config = small_run(folder, hidden=256, layers=8)
    shape = {"cpu_cores": 1, "prompts_per_step": 2, "group_size": 4, "max_new_tokens": 128}
    steps: dict[int, list[dict[str, float]]] = {0: [], 1: []}
    # Runs alternate, so that a drift in the machine's speed meets both kinds alike.
    for number, staleness in enumerate((0, 1, 1, 0, 0, 1, 1, 0)):
        overrides = {
            "run.dir": folder / str(number),
            "train.steps": 12,
            "rollout": shape | {"max_staleness": staleness},
        }
        steps[staleness] += grpojax.train(config, overrides=overrides).metrics[2:]
    rollout, train, step, publish = (
        statistics.median(record[name] for record in steps[staleness])
        for staleness, name in (
            (0, "time/rollout"),
            (0, "time/train"),
            (1, "step_time"),
            (1, "time/publish"),
        )
    )
    return (
        f"rollout {rollout:.2f} s, training {train:.2f} s, both {step:.2f} s, of which publishing "
        f"{publish:.2f} s: {step / max(rollout, train):.2f} ×"
    )


MEASUREMENTS = {f.__name__: f for f in (publication, reload, audit, host_memory, batch, overlap)}

if __name__ == "__main__":
    listing = "\n".join(f"{name}: {function.__doc__}" for name, function in MEASUREMENTS.items())
    parser = argparse.ArgumentParser(
        description=listing, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("name", choices=list(MEASUREMENTS))
    with tempfile.TemporaryDirectory() as scratch:
        name = parser.parse_args().name
        print(f"{name}: {MEASUREMENTS[name](Path(scratch))}")
