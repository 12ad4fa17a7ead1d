"""A step of DPO against TRL's DPOTrainer: the same pairs, in turns."""

import argparse
import json
import random
import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.job import Job
from benchmarks.sides import side, write_prompts


def write_pairs(gsm8k: Path, path: Path, count: int, examples: int) -> str:
    """Ask a question behind worked examples. Its solution is chosen, and another's rejected."""
    problems = [json.loads(line) for line in gsm8k.read_text().splitlines()]
    draws, rows = random.Random(0), []
    for _ in range(count):
        asked, other, *shown = draws.sample(problems, examples + 2)
        shots = "".join(f"Question: {p['question']}\nAnswer: {p['answer']}\n\n" for p in shown)
        sides = {"chosen": asked, "rejected": other}
        answers = {k: [{"role": "assistant", "content": p["answer"]}] for k, p in sides.items()}
        rows.append({"prompt": shots + asked["question"], **answers})
    return write_prompts(path, rows)


def measure(args: argparse.Namespace) -> dict[str, list[dict[str, float]]]:
    """Keep both trainers alive, and alternate which goes first. The first step is left out."""
    options = {"dpo": args.grpojax_options, "trl_dpo": args.trl_options}
    steps: dict[str, list[dict[str, float]]] = {name: [] for name in options}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        count = (args.steps + 1) * args.pairs
        data = write_pairs(args.gsm8k, Path(folder, "pairs.jsonl"), count, args.examples)
        shape = args.pairs, 2, 512, args.steps + 1
        jobs = {
            name: Job(f"{folder}/{name}", data, *shape, args.dtype, "", 1e-6, 0, own)
            for name, own in options.items()
        }
        sides = {name: stack.enter_context(side(name, job)) for name, job in jobs.items()}
        for step in range(args.steps + 1):
            for name in sorted(sides, reverse=step % 2 == 1):
                found = sides[name].step()
                print(f"step {step}, {name}: {json.dumps(found)}", file=sys.stderr)
                steps[name] += [found] if step else []
    return steps


def main() -> None:
    """Print each side's mean step, and their ratio."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--pairs", type=int, default=4, help="in a step")
    parser.add_argument("--examples", type=int, default=2, help="in front of each question")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--grpojax-options", type=json.loads, default={})
    parser.add_argument(
        "--trl-options", type=json.loads, default={"per_device_train_batch_size": 1}
    )
    ours, theirs = measure(parser.parse_args()).values()

    def mean(steps: list[dict[str, float]], name: str) -> float:
        return statistics.fmean(step[name] for step in steps)

    shortest = min(step["shortest_prompt"] for step in ours)
    print(f"Prompts have {mean(ours, 'prompt'):.0f} tokens on average, and at least {shortest}.")
    print(f"Answers have {mean(ours, 'answer'):.0f}.\n")
    print("| | grpojax | TRL | TRL / grpojax |\n| --- | --- | --- | --- |")
    for name, label in {"step": "s/step", "cpu": "CPU s/step", "loss": "loss"}.items():
        one, other = mean(ours, name), mean(theirs, name)
        print(f"| {label} | {one:.3f} | {other:.3f} | {other / one:.2f} |")


if __name__ == "__main__":
    main()
