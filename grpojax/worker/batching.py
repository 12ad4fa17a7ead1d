"""An engine's running batch, which completions join and leave while it decodes."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

Until = Literal["sent", "any", "all"]


class Output(NamedTuple):
    """A completion's token ids in int32, their log-probabilities in float32, and why it ended.

    `routes` has the experts of every token that the engine read, the prompt's included. `sets` are
    as `grpojax.token_sets` describes them.
    """

    ids: np.ndarray
    logprobs: np.ndarray
    finish_reason: str
    routes: np.ndarray | None = None
    sets: np.ndarray | None = None


def room_for(max_tokens: int | None, earlier: int, max_new_tokens: int) -> int:
    """Count the tokens that a request may add to a completion which has some already."""
    return min(max_tokens or max_new_tokens, max_new_tokens - earlier)


class RunningBatch(Protocol):
    """Samples under one set of weights and settings, from an empty cache. `Stepper` calls it."""

    slots: int
    """The tokens that its steps so far had room for."""

    @property
    def is_busy(self) -> bool:
        """Whether a step would get further without anything being added or released."""

    def add(self, request: Mapping[str, Any]) -> None:
        """Queue the fields of a `Request`."""

    def step(self) -> dict[int, Output]:
        """Decode a little, give the completions that have ended, and free those not kept."""

    def release(self, numbers: Iterable[int]) -> None:
        """Free the kept caches of completions that will not be continued."""


class Stepper:
    """Steps a batch, and holds what ends until it is asked for. `show` gets that at once.

    What is shown is only scored, so it goes without its sets.
    """

    def __init__(
        self, batch: RunningBatch, show: Callable[[dict[int, Output]], None] | None
    ) -> None:
        self._batch, self._show, self._counted = batch, show, 0
        self._ended: dict[int, Output] = {}

    def exchange(
        self, add: Iterable[Mapping[str, Any]], release: Iterable[int], until: Until
    ) -> tuple[dict[int, Output], int]:
        """Release, add, and take no step, one, or all. Give what newly ended, and the new slots."""
        self._batch.release(release)
        for request in add:
            self._batch.add(request)
        if until == "sent":
            return {}, 0
        while self.step() and until == "all":
            pass
        ended, self._ended = self._ended, {}
        slots, self._counted = self._batch.slots - self._counted, self._batch.slots
        return ended, slots

    def step(self) -> bool:
        """Take a step if it would get further, and say whether it would."""
        if not self._batch.is_busy:
            return False
        self._ended |= (ended := self._batch.step())
        if ended and self._show:
            self._show({number: one._replace(sets=None) for number, one in ended.items()})
        return True
