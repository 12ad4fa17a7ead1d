"""What both trainers are asked to do, and how each talks to the driver.

A side is a process that takes one step for each line on its standard input and answers with one
line of JSON. This module needs only the standard library, so that TRL's environment can import it.
"""

import json
import os
import resource
import sys
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from grpojax.rewards.numbers import last_number

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
REVISIONS = {
    MODEL: REVISION,
    GRANITE: "0da7a48b0276d500ce5922fd2b33944091fc6c09",
    SMOLVLM: "d039ab0d4b9311b617e8ffec1d06c8464364aeb3",
}
ONE_TILE = {"do_image_splitting": False}


@dataclass(frozen=True)
class Job:
    """The settings that both sides share, and under `options` those of one side."""

    folder: str
    data: str
    prompts_per_step: int
    group_size: int
    max_new_tokens: int
    steps: int
    dtype: str
    reward: str
    learning_rate: float
    seed: int
    options: dict[str, Any]
    model: str = MODEL
    lora_rank: int = 0

    @property
    def revision(self) -> str | None:
        """The commit of the model, unless that is a folder."""
        return REVISIONS.get(self.model)

    def config(self) -> dict[str, Any]:
        """Give grpojax's config, without `options`."""
        lora = {"rank": self.lora_rank, "alpha": 2 * self.lora_rank} if self.lora_rank else None
        model = {"name": self.model, "revision": self.revision, "dtype": self.dtype}
        data = {"train": self.data, "shuffle": False, "max_prompt_tokens": 2048}
        if self.model == SMOLVLM:
            data["processor_args"] = ONE_TILE
        shape = "prompts_per_step", "group_size", "max_new_tokens"
        return {
            "run": {"dir": self.folder, "seed": self.seed, "keep_groups": "all"},
            "model": model | {"lora": lora},
            "data": data,
            "rollout": {key: getattr(self, key) for key in shape},
            "train": {"steps": self.steps + 1, "learning_rate": self.learning_rate},
            "checkpoint": {"every_minutes": None},
        }


def seconds(work: Callable[..., object], *arguments: Any) -> float:
    """Time one call."""
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def matmul_rate(multiply: Callable[[], object], size: int) -> float:
    """Give the best rate, in operations a second, of a call that squares a matrix and waits."""
    return 2 * size**3 / min(seconds(multiply) for _ in range(6))


def noise(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Differ inside every group, so that no completion is skipped, and teach nothing."""
    return [zlib.crc32(f"{i} {ids}".encode()) / 2**32 for i, ids in enumerate(completion_ids)]


def correct(completions: list[list[dict[str, str]]], answer: list[str], **_: Any) -> list[float]:
    """Score as the quickstart's `arithmetic` reward does."""
    pairs = zip(completions, answer, strict=True)
    return [float(last_number(turns[0]["content"]) == int(truth)) for turns, truth in pairs]


REWARDS: dict[str, Callable[..., list[float]]] = {"noise": noise, "correct": correct}


class Driver:
    """A side's line to the driver. Whatever the libraries print goes to standard error."""

    def __init__(self) -> None:
        self.job = Job(**json.loads(sys.argv[1]))
        self._answers = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)

    def wait(self) -> None:
        """Idle until this side's turn; exit when the driver has no more."""
        if not sys.stdin.readline():
            sys.exit(0)

    def answer(self, **figures: float | str) -> None:
        """Report one step."""
        figures["host_bytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print(json.dumps(figures), file=self._answers)
