"""Reward against steps on the quickstart task, for grpojax and TRL."""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from benchmarks.job import Job
from benchmarks.sides import side, write_prompts
from grpojax.data.tasks import arithmetic

Curve = list[dict[str, float]]
COLOURS = {"grpojax": "#1f6feb", "trl": "#d9730d"}


def run(name: str, seed: int, steps: int, options: dict[str, object]) -> Curve:
    """Train one side on one seed. Both sides see the same prompts in the same order."""
    with tempfile.TemporaryDirectory() as folder:
        data = write_prompts(Path(folder, "rows.jsonl"), arithmetic(4 * steps, 50, seed))
        job = Job(f"{folder}/run", data, 4, 8, 14, steps, "float32", "correct", 1e-5, seed, options)
        with side(name, job) as trainer:
            return [trainer.step() for _ in range(steps)]


def plot(curves: dict[str, list[Curve]], path: Path) -> None:
    """Draw each seed thinly and the mean of the seeds boldly."""
    import numpy as np
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(7, 3.4))
    for name, seeds in curves.items():
        rewards = np.array([[step["reward"] for step in curve] for curve in seeds])
        steps = np.arange(1, rewards.shape[1] + 1)
        axes.plot(steps, rewards.T, color=COLOURS[name], alpha=0.25, linewidth=0.8)
        axes.plot(steps, rewards.mean(0), color=COLOURS[name], linewidth=2, label=name)
    axes.set(xlabel="step", ylabel="share of correct samples", ylim=(0, 1))
    axes.legend(frameon=False)
    figure.tight_layout()
    figure.savefig(path, dpi=100)


def main() -> None:
    """Run whatever `--results` does not hold yet, then summarize."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=Path("runs/learning"))
    parser.add_argument("--sides", nargs="+", default=list(COLOURS), choices=list(COLOURS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3, 4, 5])
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--trl-options", type=json.loads, default={})
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    args.results.mkdir(parents=True, exist_ok=True)
    curves: dict[str, list[Curve]] = {name: [] for name in args.sides}
    for seed in args.seeds:
        for name in args.sides:
            path = args.results / f"{name}_seed{seed}_steps{args.steps}.json"
            if not path.exists():
                options = args.trl_options if name == "trl" else {}
                path.write_text(json.dumps(run(name, seed, args.steps, options)))
            curves[name].append(curve := json.loads(path.read_text()))
            rewards = [step["reward"] for step in curve]
            print(
                f"{name} seed {seed}: first 4 steps {statistics.mean(rewards[:4]):.3f}, "
                f"last 8 {statistics.mean(rewards[-8:]):.3f}, all {statistics.mean(rewards):.3f}",
                flush=True,
            )
    if args.plot:
        plot(curves, args.plot)


if __name__ == "__main__":
    main()
