"""What the trainer asks of an engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Protocol

import numpy as np

from grpojax.models.tensors import Params
from grpojax.samples import Completion
from grpojax.worker.server import Output


@dataclass(frozen=True, eq=False)
class Request:
    """One prompt, and a seed for each completion wanted of it.

    If it `is_continued`, the prompt ends with the earlier slices of its one completion.
    """

    prompt: np.ndarray
    seeds: tuple[int, ...]
    is_continued: bool = False


@dataclass(frozen=True)
class SamplingSettings:
    """How to sample. The JAX engine compiles once for each value of this.

    `prompt_tokens` bounds the prompts' lengths, and `wave` is how many groups fit memory at once.
    `unstacked` says that there is room for a second copy of the layers, from which it reads faster.
    `continued` has the `prompt_tokens` and the `wave` for requests that are continued.
    """

    max_new_tokens: int
    prompt_tokens: int
    wave: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None
    unstacked: bool = False
    continued: tuple[int, int] = (0, 0)


class Future:
    """Completions that are on their way. The waiting is done by the thread that asks for them."""

    def __init__(self, wait: Callable[[], list[list[Completion]]]) -> None:
        self._wait = cache(wait)

    def result(self) -> list[list[Completion]]:
        """Give each request's completions, in order."""
        return self._wait()


class Engine(Protocol):
    """Samples from the weights last published. Its `epoch` counts its starts."""

    epoch: int
    version: int | None

    def publish(self, params: Params, version: int) -> None:
        """Make these weights the policy."""

    def submit(self, requests: Sequence[Request], sampling: SamplingSettings) -> Future:
        """Start sampling. Take the result before any other call."""

    def sleep(self) -> None:
        """Give the devices' memory back."""

    def wake(self) -> None:
        """Take it again, with the weights last published."""

    def pids(self) -> list[int]:
        """List the engine's own processes."""

    def close(self) -> None:
        """Release everything."""


def completions(
    groups: list[list[Output]], version: int | None, epoch: int
) -> list[list[Completion]]:
    """Stamp what an engine sampled with the weights that it came from."""
    assert version is not None
    return [
        [
            Completion(ids, logprobs, np.broadcast_to(True, len(ids)), reason, version, epoch)
            for ids, logprobs, reason in group
        ]
        for group in groups
    ]
