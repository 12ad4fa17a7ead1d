"""grpojax against TRL, Tunix or another checkout: the same prompts, in turns."""

import argparse
import json
import os
import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.sides import PEERS, side
from benchmarks.workloads import WORKLOADS

Steps = list[dict[str, float]]


def measure(args: argparse.Namespace, workload: str) -> dict[str, Steps]:
    """Keep the trainers alive, and alternate which goes first. Each one's warm-up is left out.

    Lengths are sampled, so up to as many pairs again are added while the sides' tokens disagree.
    """
    staleness, ours = WORKLOADS[workload].staleness, args.grpojax_options
    if staleness:
        ours = {"rollout.max_staleness": staleness, "rollout.slice_tokens": "auto"} | ours
    options = {"grpojax": ours}
    if args.checkout:
        options["checkout"] = ours
    elif args.peer == "tunix":
        options["tunix"] = {"train_micro_batch_size": 1, **args.peer_options}
    else:
        fastest = 8 if (workload, args.dtype) == ("short", "bfloat16") else 4
        options["trl"] = {"per_device_train_batch_size": fastest, **args.peer_options}
    # In slices the first steps train on short groups alone, and later ones vary more in size.
    warm_up = dict.fromkeys(("grpojax", "checkout"), staleness + 1)
    turn = dict.fromkeys(("grpojax", "checkout"), 3 if staleness else 1)
    most_pairs = args.pairs if staleness else 2 * args.pairs
    steps: dict[str, Steps] = {name: [] for name in options}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        sides = {}
        for name in options:
            count = warm_up.get(name, 1) + most_pairs * turn.get(name, 1)
            job = WORKLOADS[workload].job(
                args.gsm8k, Path(folder, name), count, args.dtype, **options[name]
            )
            is_other = name == "checkout"
            started = side("grpojax", job, checkout=args.checkout) if is_other else side(name, job)
            sides[name] = stack.enter_context(started)
        for pair in range(most_pairs + 1):
            for name in sorted(sides, reverse=pair % 2 == 1):
                for _ in range((turn if pair else warm_up).get(name, 1)):
                    found = sides[name].step()
                    print(f"{workload}, pair {pair}, {name}: {json.dumps(found)}", file=sys.stderr)
                    steps[name] += [found] if pair else []
            if pair >= args.pairs and is_same_work(steps):
                break
    return steps


def is_same_work(steps: dict[str, Steps]) -> bool:
    """Tell whether the sides generated as many tokens, within 5%."""
    ours, theirs = (sum(step["tokens"] for step in found) for found in steps.values())
    return abs(ours / theirs - 1) <= 0.05


def report(workload: str, steps: dict[str, Steps]) -> None:
    """Print one table. Operations are those that the model needs, which are the same for both."""
    operations = statistics.fmean(step["operations"] for step in steps["grpojax"])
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
    totals: dict[str, tuple[float, ...]] = {}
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
            f"{operations / statistics.fmean(column['train']) / rate:.0%}",
        ]
        print(f"| {name} | {' | '.join(cells)} |")
    if "checkout" in steps:
        _conclude_for_checkout(steps, totals)
    elif WORKLOADS[workload].staleness:
        _conclude_by_tokens(steps)
    else:
        _conclude_by_steps(steps, totals)


def _speedup(ours: Steps, theirs: Steps, phase: str = "step") -> float:
    """Divide their seconds for a trained token by ours."""
    own, other = (
        sum(step[phase] for step in found) / sum(step["tokens"] for step in found)
        for found in (ours, theirs)
    )
    return other / own


def _conclude_for_checkout(steps: dict[str, Steps], totals: dict[str, tuple[float, ...]]) -> None:
    """Both sides have the same seeds, so their tokens differ only where rounding tips a draw."""
    ours, theirs = steps["grpojax"], steps["checkout"]
    ratios = [_speedup([a], [b]) for a, b in zip(ours, theirs, strict=True)]
    _, memory, tokens = (a / b for a, b in zip(totals["grpojax"], totals["checkout"], strict=True))
    print(
        f"\nFor the same tokens, a step has {_speedup(ours, theirs):.2f} × the checkout's speed "
        f"({min(ratios):.2f} to {max(ratios):.2f} in {len(ratios)} steps): "
        f"{_speedup(ours, theirs, 'rollout'):.2f} × in the rollout and "
        f"{_speedup(ours, theirs, 'train'):.2f} × in training. It took {memory:.2f} × the memory, "
        f"on {tokens:.3f} × the tokens.",
        flush=True,
    )


def _conclude_by_tokens(steps: dict[str, Steps]) -> None:
    """Slices move tokens between steps, so trained tokens a second are compared."""
    (_, own), (peer, theirs) = steps.items()
    trained, generated = (sum(step[key] for step in own) for key in ("tokens", "generated"))
    occupancy = generated / sum(step["slots"] for step in own)
    print(
        f"\nTrained tokens a second are {_speedup(own, theirs):.2f} × {PEERS[peer]}'s. "
        f"Occupancy is {occupancy:.2f}, the median length "
        f"{statistics.median(step['median_length'] for step in own):.0f}, and "
        f"{trained / generated:.2f} tokens were trained for each new one.",
        flush=True,
    )


def _conclude_by_steps(steps: dict[str, Steps], totals: dict[str, tuple[float, ...]]) -> None:
    _, peer = steps
    time, memory, tokens = (a / b for a, b in zip(totals["grpojax"], totals[peer], strict=True))
    ratios = [b["step"] / a["step"] for a, b in zip(steps["grpojax"], steps[peer], strict=True)]
    print(
        f"\n{1 / time:.2f} × {PEERS[peer]}'s speed ({min(ratios):.2f} to {max(ratios):.2f} in "
        f"{len(ratios)} pairs), in {memory:.2f} × its memory, on {tokens:.3f} × its tokens.",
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
    parser.add_argument("--peer", choices=list(PEERS), default="trl")
    parser.add_argument("--checkout", type=Path, help="another grpojax, in place of a peer")
    parser.add_argument("--peer-options", type=json.loads, default={})
    parser.add_argument("--grpojax-options", type=json.loads, default={})
    args = parser.parse_args()
    if not args.gsm8k.is_file():
        parser.error(f"{args.gsm8k} does not exist; name GSM8K's train.jsonl with --gsm8k")
    for workload in args.workloads:
        report(workload, measure(args, workload))


if __name__ == "__main__":
    main()
