"""The sandboxed `code` reward against one unprotected Python process for each completion.

    python -m benchmarks.code_reward ROWS.jsonl

The rows are in HumanEval's form, such as mxeval's MBPP. Both sides score each row's
`canonical_solution`, with as many at once as there are cores. The baseline really is unprotected,
so give it only rows that you trust. It gets the fastest start that Python has, `-I -S`.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from grpojax.config.sections import RewardConfig
from grpojax.rewards.code.reward import CodeArgs, CodeReward
from grpojax.rewards.conventions import Position
from grpojax.types import Branch, Episode, Row


def unprotected(rows: list[Row]) -> list[float | None]:
    """Run each solution with its tests after it, and go by the exit status."""

    def score(row: Row) -> float:
        program = "{prompt}{canonical_solution}\n{test}\ncheck({entry_point})".format(**row.columns)
        try:
            ended = subprocess.run(
                [sys.executable, "-I", "-S", "-"],
                input=program.encode(),
                capture_output=True,
                timeout=CodeArgs().seconds,
            )
        except subprocess.TimeoutExpired:
            return 0.0
        return float(ended.returncode == 0)

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        return list(threads.map(score, rows))


def sandboxed(rows: list[Row]) -> list[float | None]:
    """Start the sandbox, and score with the reward's defaults."""
    texts = (row.columns["canonical_solution"] for row in rows)
    episodes = [Episode((Branch.given(),), text=text) for text in texts]
    with closing(CodeReward(RewardConfig(function="code"))) as reward:
        return reward(list(zip(rows, episodes, strict=True)), Position()).scores


def main() -> None:
    """Time the two sides in turns, and print the ratio of their best times."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    records = map(json.loads, args.rows.read_text().splitlines())
    rows = [Row(str(n), f"row {n}", one["prompt"], None, one) for n, one in enumerate(records, 1)]
    best: dict[Callable[..., object], float] = {}
    for side in [unprotected, sandboxed] * args.repeats:
        start = time.perf_counter()
        scores = side(rows)
        seconds = time.perf_counter() - start
        best[side] = min(seconds, best.get(side, seconds))
        print(f"{side.__name__:<12} {seconds:6.1f} s, {scores.count(1)} of {len(rows)} pass")
    print(f"The sandbox is {best[unprotected] / best[sandboxed]:.2f} times as fast.")


if __name__ == "__main__":
    main()
