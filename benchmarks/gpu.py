"""The learner's rate, and whole steps beside TRL, on one GPU. It needs no network and no vLLM.

The models have the shapes of Qwen3-0.6B and Qwen3-4B, and random weights. Each measurement has a
process of its own and the whole GPU, and leaves its first step out. Results are printed as they
come, and whatever has not ended after `--minutes` is given up.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.job import Job
from benchmarks.models import MODELS
from benchmarks.sides import side
from grpojax.doctor import random_model
from grpojax.planning.process import usable_gpus

Steps = list[dict[str, Any]]
SIZES = {"0.6B": "Qwen/Qwen3-0.6B", "4B": "Qwen/Qwen3-4B"}
LORA_RANK = 16


@dataclass(frozen=True)
class Bench:
    """`small` shrinks the models and the batches until a CPU can run them."""

    folder: Path
    small: bool
    steps: int
    deadline: float

    def job(self, size: str, name: str, max_new_tokens: int) -> Job:
        """Describe 8 × 8 completions of prompts of 120 tokens, writing the model if need be."""
        model, data = self.folder / size, self.folder / "rows.jsonl"
        dtype, groups = ("float32", 2) if self.small else ("bfloat16", 8)
        if not model.exists():
            config = random_model.config_of(hidden=128) if self.small else MODELS[SIZES[size]]
            random_model.save(model, config, dtype)
        rows = ({"prompt": f"{n:04} " * 24} for n in range(groups * (self.steps + 2)))
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        shape = groups, 8, max_new_tokens // (16 if self.small else 1), self.steps + 1
        run = str(self.folder / f"{name}_{size.replace('.', '_')}")
        return Job(run, str(data), *shape, dtype, "noise", 1e-6, 0, {}, str(model))

    def run(self, name: str, job: Job) -> Steps:
        """Take the steps of one side."""
        with side(name, job, self.deadline - time.monotonic(), alone=True) as trainer:
            return [trainer.step() for _ in range(job.steps)][1:]


def median(steps: Steps, key: str) -> float:
    """Give a figure's median over steps."""
    return float(statistics.median(step[key] for step in steps))


def learner(bench: Bench, size: str) -> str:
    """Train all weights on ragged completions of about 1,100 tokens."""
    job = replace(bench.job(size, "learner", 2048), options={"rollout.engine": "jax"})
    steps = bench.run("learner", job)
    seconds, last = median(steps, "step"), steps[-1]
    rate = last["operations"] / seconds
    mfu = f"{rate / last['peak']:.1%}" if last["peak"] else "unknown"
    return (
        f"{last['tokens'] / seconds:,.0f} tokens/s, {rate / 1e12:.3g} TFLOP/s, utilization {mfu} "
        f"of the peak and {rate / median(steps, 'matmul_rate'):.1%} of a large product's rate, in "
        f"{_gigabytes(last)} ({last['settings']})"
    )


def whole_steps(bench: Bench, size: str) -> str:
    """Sample 256 tokens and train. At 4B both train adapters, or TRL would not fit one GPU."""
    rank = LORA_RANK if size == "4B" else 0
    ours, theirs = (
        bench.run(name, replace(bench.job(size, name, 256), lora_rank=rank, options=options))
        for name, options in (("grpojax", {"rollout.engine": "jax"}), ("trl", {}))
    )

    def describe(steps: Steps) -> str:
        step, rollout, train = (median(steps, key) for key in ("step", "rollout", "train"))
        return f"{step:.2f} s (rollout {rollout:.2f}, train {train:.2f}) in {_gigabytes(steps[-1])}"

    return (
        f"{median(theirs, 'step') / median(ours, 'step'):.2f} × TRL's speed, on "
        f"{median(ours, 'tokens') / median(theirs, 'tokens'):.2f} × its tokens"
        f"{', with LoRA' * bool(rank)}; grpojax {describe(ours)}, TRL {describe(theirs)}"
    )


def _gigabytes(step: dict[str, Any]) -> str:
    return f"{(step['device_bytes'] or step['host_bytes']) / 1e9:.1f} GB"


PARTS: dict[str, tuple[Callable[[Bench, str], str], str]] = {
    "learner-4B": (learner, "4B"),
    "steps-0.6B": (whole_steps, "0.6B"),
    "learner-0.6B": (learner, "0.6B"),
    "steps-4B": (whole_steps, "4B"),
}


def main() -> int:
    """Run the chosen parts, and go on if one fails."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--steps", type=int, default=2, help="measured steps of each side")
    parser.add_argument("--minutes", type=float, default=8.75)
    parser.add_argument("--small", action="store_true", help="tiny shapes, to try it on a CPU")
    args = parser.parse_args()
    deadline, gpus = time.monotonic() + 60 * args.minutes, usable_gpus()
    if not (gpus or args.small):
        parser.error("JAX sees no GPU. Add --small to try the benchmark on the CPU.")
    os.environ |= {"HF_HUB_OFFLINE": "1"} | ({"CUDA_VISIBLE_DEVICES": gpus[0].id} if gpus else {})
    print(f"On {gpus[0].name if gpus else 'the CPU'}{', with tiny shapes' * args.small}:")
    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), args.small, args.steps, deadline)
        for name in args.parts:
            (measure, size), began = PARTS[name], time.monotonic()
            try:
                if began > deadline:
                    raise RuntimeError("No time was left.")
                result = measure(bench, size)
            except RuntimeError as failure:
                result, failures = f"not measured. {failure}", failures + 1
            print(f"{name} ({time.monotonic() - began:.0f} s): {result}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
