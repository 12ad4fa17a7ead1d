"""What the trainer asks of an engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from grpojax.models.tensors import Params
from grpojax.samples import Completion
from grpojax.worker.server import Sampled


@dataclass(frozen=True)
class Request:
    """One prompt, and a seed for each completion wanted of it."""

    prompt: tuple[int, ...]
    seeds: tuple[int, ...]


@dataclass(frozen=True)
class Sampling:
    """How to sample. The JAX engine compiles once for each value of this.

    `prompt_tokens` bounds the prompts' lengths, and `wave` is how many groups fit memory at once.
    `unstacked` says that there is room for a second copy of the layers, from which it reads faster.
    """

    max_new_tokens: int
    prompt_tokens: int
    wave: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None
    unstacked: bool = False


class Engine(Protocol):
    """Samples from the weights last published. Its `epoch` counts its starts."""

    epoch: int
    version: int | None

    def publish(self, params: Params, version: int) -> None:
        """Make these weights the policy."""

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        """Sample each request's completions, in order."""

    def prefetch(self, requests: Sequence[Request], sampling: Sampling) -> None:
        """Start on what the next `generate` will ask for, if this engine can work meanwhile."""

    def sleep(self) -> None:
        """Give the devices' memory back."""

    def wake(self) -> None:
        """Take it again, with the weights last published."""

    def pids(self) -> list[int]:
        """List the engine's own processes."""

    def close(self) -> None:
        """Release everything."""


def completions(groups: list[list[Sampled]], version: int, epoch: int) -> list[list[Completion]]:
    """Stamp what an engine sampled with the weights that it came from."""
    return [
        [
            Completion(tuple(ids), tuple(logprobs), (True,) * len(ids), reason, version, epoch)
            for ids, logprobs, reason in group
        ]
        for group in groups
    ]
