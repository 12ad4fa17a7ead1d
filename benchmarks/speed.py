"""grpojax against TRL's GRPOTrainer: the same prompts, one step of each in turn."""

import argparse
import json
import os
import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.sides import side
from benchmarks.workloads import WORKLOADS

Steps = list[dict[str, float]]


def measure(args: argparse.Namespace, workload: str) -> dict[str, Steps]:
    """Keep both trainers alive, and alternate which goes first. The warm-up pair is left out.

    Lengths are sampled, so up to as many pairs again are added while the sides' tokens disagree.
    """
    fastest = 8 if (workload, args.dtype) == ("short", "bfloat16") else 4
    trl_options = {"per_device_train_batch_size": fastest, **args.trl_options}
    options = {"grpojax": args.grpojax_options, "trl": trl_options}
    steps: dict[str, Steps] = {name: [] for name in options}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        sides = {}
        for name in options:
            job = WORKLOADS[workload].job(
                args.gsm8k, Path(folder, name), 2 * args.pairs + 1, args.dtype, **options[name]
            )
            sides[name] = stack.enter_context(side(name, job))
        for pair in range(2 * args.pairs + 1):
            for name in sorted(sides, reverse=pair % 2 == 1):
                found = sides[name].step()
                print(f"{workload}, pair {pair}, {name}: {json.dumps(found)}", file=sys.stderr)
                steps[name] += [found] if pair else []
            if pair >= args.pairs and is_same_work(steps):
                break
    return steps


def is_same_work(steps: dict[str, Steps]) -> bool:
    """Tell whether the sides generated as many tokens, within 5%."""
    ours, theirs = (sum(step["tokens"] for step in steps[name]) for name in ("grpojax", "trl"))
    return abs(ours / theirs - 1) <= 0.05


def report(workload: str, steps: dict[str, Steps]) -> None:
    """Print one table. Operations are those that the model needs, which are the same for both."""
    operations = sum(step["operations"] for step in steps["grpojax"])
    columns = (
        "s/step (range)",
        "rollout",
        "train",
        "publish",
        "peak GB",
        "tokens",
        "tokens/s",
        "matmul GFLOP/s",
        "share in training",
    )
    print(f"\n| {workload} | {' | '.join(columns)} |\n|{' --- |' * (len(columns) + 1)}")
    totals = {}
    for name, found in steps.items():
        column = {key: [step[key] for step in found] for key in found[0]}
        seconds, rate = column["step"], statistics.median(column["matmul_rate"])
        peak = max(column["device_bytes"]) or max(column["host_bytes"])
        tokens = sum(column["tokens"])
        totals[name] = statistics.median(seconds), peak, tokens
        cells = [
            f"{statistics.median(seconds):.1f} ({min(seconds):.1f} to {max(seconds):.1f})",
            *(
                f"{statistics.median(column[phase]):.1f}"
                for phase in ("rollout", "train", "publish")
            ),
            *(
                f"{peak / 1e9:.2f}",
                f"{tokens:.0f}",
                f"{tokens / sum(seconds):.0f}",
                f"{rate / 1e9:.0f}",
            ),
            f"{operations / sum(column['train']) / rate:.0%}",
        ]
        print(f"| {name} | {' | '.join(cells)} |")
    time, memory, tokens = (
        ours / theirs for ours, theirs in zip(totals["grpojax"], totals["trl"], strict=True)
    )
    ratios = [b["step"] / a["step"] for a, b in zip(steps["grpojax"], steps["trl"], strict=True)]
    print(
        f"\n{1 / time:.2f} × TRL's speed ({min(ratios):.2f} to {max(ratios):.2f} in {len(ratios)} "
        f"pairs), in {memory:.2f} × its memory, on {tokens:.3f} × its tokens.",
        flush=True,
    )
    if not is_same_work(steps):
        print(
            "The generated tokens differ by over 5%, so this is not the same work. Run more pairs."
        )


def main() -> None:
    """Run the chosen workloads."""
    parser = argparse.ArgumentParser(description=__doc__)
    data = Path(os.environ.get("GRPOJAX_DATA", "."), "gsm8k", "train.jsonl")
    parser.add_argument("--gsm8k", type=Path, default=data, help="GSM8K's train.jsonl")
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--trl-options", type=json.loads, default={})
    parser.add_argument("--grpojax-options", type=json.loads, default={})
    args = parser.parse_args()
    if not args.gsm8k.is_file():
        parser.error(f"{args.gsm8k} does not exist; name GSM8K's train.jsonl with --gsm8k")
    for workload in args.workloads:
        report(workload, measure(args, workload))


if __name__ == "__main__":
    main()
