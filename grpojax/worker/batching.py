"""An engine's running batch, which completions join and leave while it decodes.

A single turn needs only `whole_groups`. An episode comes back for each turn under one number, and
the engine keeps what it has cached for that number until it is released.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count, islice
from typing import Any, NamedTuple, Protocol

import numpy as np


class Output(NamedTuple):
    """A completion's token ids in int32, their log-probabilities in float32, and why it ended.

    `routes` has the experts of every token that the engine read, the prompt's included.
    """

    ids: np.ndarray
    logprobs: np.ndarray
    finish_reason: str
    routes: np.ndarray | None = None


Tell = Callable[[int, list[Output]], None]
"""Takes a request's index and its completions, as soon as those have all ended."""


class RunningBatch(Protocol):
    """Samples under one set of weights and settings. It starts with nothing cached."""

    @property
    def is_busy(self) -> bool:
        """Whether a step would get further without anything being added or released."""

    def add(self, request: Mapping[str, Any]) -> None:
        """Queue the fields of a `Request`, whose `numbers` name its completions."""

    def step(self) -> dict[int, Output]:
        """Decode a little, and give the completions that have ended."""

    def release(self, numbers: Iterable[int]) -> None:
        """Forget completions that have ended, and will not be continued."""


def whole_groups(
    batch: RunningBatch, requests: Sequence[Mapping[str, Any]], tell: Tell
) -> list[list[Output]]:
    """Sample one completion for each seed of each request."""
    counter, outputs = count(), {}
    groups = [tuple(islice(counter, len(request["seeds"]))) for request in requests]
    owners = [index for index, numbers in enumerate(groups) for _ in numbers]
    for request, numbers in zip(requests, groups, strict=True):
        batch.add({**request, "numbers": numbers})
    while batch.is_busy:
        outputs.update(ended := batch.step())
        batch.release(ended)
        for index in sorted({owners[number] for number in ended}):
            if all(number in outputs for number in groups[index]):
                tell(index, [outputs[number] for number in groups[index]])
    return [[outputs[number] for number in numbers] for numbers in groups]


def exchanged(
    batch: RunningBatch, requests: Iterable[dict], released: Iterable[int], to_the_end: bool
) -> dict[int, Output]:
    """Release some completions and add others. Then take one step, or all that can be taken."""
    batch.release(released)
    for request in requests:
        batch.add(request)
    ended = batch.step() if batch.is_busy else {}
    while to_the_end and batch.is_busy:
        ended |= batch.step()
    return ended
