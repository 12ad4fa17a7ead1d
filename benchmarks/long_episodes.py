"""Tokens trained a second on long-tailed episodes, whole and in slices, in real runs.

python -m benchmarks.long_episodes [--steps 6] [--staleness 0 3 7] [--tool-seconds 2]

SmolLM2-135M names things, one short turn at a time. An episode's turns are log-normal, and between
them its environment works for a fixed time. A staleness of 0 plays them whole.
"""

import argparse
import asyncio
import json
import logging
import math
import random
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any, ClassVar

import grpojax
from benchmarks.job import MODEL, REVISION

PROMPTS, GROUP, WARM_UP = 4, 4, 4
MEDIAN_TURNS, MOST_TURNS, TURN_TOKENS = 3, 24, 24


class Naming(grpojax.Environment):
    """Its turns follow from its row, and from how many episodes of that row came before it."""

    resets: ClassVar[Counter[int]] = Counter()

    def __init__(self, seconds: float) -> None:
        self._seconds, self._left = seconds, 0

    async def reset(self, number: int) -> None:  # type: ignore[override]
        """Draw the number of turns."""
        draws = random.Random(f"{number} {Naming.resets[number]}")
        self._left = math.ceil(MEDIAN_TURNS * draws.lognormvariate(0, 1))
        Naming.resets[number] += 1

    async def step(self, message: dict[str, Any]) -> str | None:
        """Work, and ask for more."""
        self._left -= 1
        if not self._left:
            return None
        await asyncio.sleep(self._seconds)
        return "Another."


def noise(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Give rewards that differ, so that every episode is trained on."""
    return [sum(ids) % 16 for ids in completion_ids]


def measure(folder: Path, steps: int, seconds: float, **rollout: Any) -> dict[str, float]:
    """Give the figures of the steps after the warm-up, in which the slices' queue fills."""
    Naming.resets.clear()
    warm_up = max(WARM_UP, rollout["max_staleness"] + 1)
    sizes = {"prompts_per_step": PROMPTS, "group_size": GROUP, "temperature": 0.7}
    config = {
        "run": {"dir": folder},
        "model": {"name": MODEL, "revision": REVISION},
        "data": {"max_prompt_tokens": 64, "shuffle": False},
        "environment": {"max_turns": MOST_TURNS},
        "rollout": sizes | {"max_new_tokens": MOST_TURNS * TURN_TOKENS, "stop": ["."]} | rollout,
        "train": {"steps": warm_up + steps, "learning_rate": 1e-8},
    }
    rows = [{"prompt": f"Name a thing of size {n}, in two words.", "number": n} for n in range(999)]
    metrics = grpojax.train(
        config, data=rows, rewards=[noise], environment_factory=lambda: Naming(seconds)
    ).metrics[warm_up:]
    names = "completions/mean_length", "step_time", "time/compile", "time/rollout", "time/train"
    sums = {name: round(sum(line[name] for line in metrics), 1) for name in names}
    return {"trained": round(sums.pop("completions/mean_length") * PROMPTS * GROUP), **sums}


def main() -> None:
    """Print each run's figures, and its speed over the first's."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--staleness", type=int, nargs="+", default=[0, 3, 7])
    parser.add_argument("--tool-seconds", type=float, default=2)
    parser.add_argument("--vllm", metavar="PYTHON", help="sample with this interpreter's vLLM")
    args, speeds = parser.parse_args(), []
    engine = {"engine": "vllm", "python": args.vllm} if args.vllm else {}
    logging.disable(logging.INFO)
    for staleness in args.staleness:
        keys = {"max_staleness": staleness, "slice_tokens": "auto", **engine}
        with tempfile.TemporaryDirectory() as folder:
            found = measure(Path(folder) / "run", args.steps, args.tool_seconds, **keys)
        speeds.append(found["trained"] / (found["step_time"] - found["time/compile"]))
        print(
            f"staleness {staleness}: {speeds[-1]:.1f} tokens/s, {speeds[-1] / speeds[0]:.2f} ×, "
            f"{json.dumps(found)}",
            flush=True,
        )


if __name__ == "__main__":
    main()
