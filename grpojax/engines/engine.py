"""What the trainer asks of an engine."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from grpojax.model_input import Media
from grpojax.models.tensors import Params
from grpojax.types import Completion
from grpojax.worker.batching import Output, Until


@dataclass(frozen=True, eq=False)
class Request:
    """One prompt, and a seed for each completion wanted of it.

    `numbers` name the completions in their exchange. If they are being continued, `earlier` has
    each one's tokens so far. Each gets at most `max_tokens` more, and ends where those complete a
    string of `stop`. Its cache is then freed, unless the request `keeps_cache`. Then a later one
    for that number alone prefills only what it adds, or all if it does not extend that cache.
    `media` are placed from the prompt's start. Only a single completion has any in `earlier`.
    """

    prompt: np.ndarray
    seeds: tuple[int, ...]
    earlier: tuple[np.ndarray, ...] = ()
    numbers: tuple[int, ...] = ()
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    keeps_cache: bool = False
    media: tuple[Media, ...] = ()

    def completions(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each completion's seed and its tokens so far."""
        return zip(self.seeds, self.earlier or [self.prompt[:0]] * len(self.seeds), strict=True)

    def single(self, number: int) -> "Request":
        """Ask for just one of the completions."""
        own = slice(place := self.numbers.index(number), place + 1)
        return replace(self, seeds=self.seeds[own], earlier=self.earlier[own], numbers=(number,))


@dataclass(frozen=True)
class SamplingSettings:
    """How to sample. The JAX engine compiles once for each value of this.

    No completion passes `max_new_tokens`, its earlier tokens included.
    `prompt_tokens` and `group_size` bound the requests, and the cache holds `groups` such.
    `unstacked` says that there is room for a second copy of the layers, which is faster to read.
    With a `set_width` and a `top_k`, completions come with their sets, none of them any wider.
    """

    max_new_tokens: int
    prompt_tokens: int
    groups: int
    group_size: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None
    unstacked: bool = False
    set_width: int = 0


class Exchange(Protocol):
    """One running batch. The sampler calls it on one thread, and alike on every host."""

    def __call__(
        self, add: Sequence[Request] = (), release: Sequence[int] = (), until: Until = "all"
    ) -> dict[int, Completion]:
        """Free kept caches, add requests, and give by number the completions that newly ended.

        "any" waits for one step, which may end none. "all" waits until no step would get further.
        "sent" is an "all" that leaves the waiting and the completions to the next call, so that
        workers sample while the caller trains. With no "any", the same calls give the same bits.
        """

    def preview(self) -> dict[int, Completion]:
        """Show this host's completions that newly ended, to any one thread and at any time.

        The call still gives them all. This may miss some, and a restart may sample others.
        """


class Engine(Protocol):
    """Samples from the weights last published. Every host calls it in the same order.

    The thread that calls does the waiting, and only one calls at a time. `epoch` counts the
    engine's starts, and `slots` the tokens that its steps so far had room for.
    """

    epoch: int
    slots: int
    version: int | None

    def publish(self, params: Params, version: int) -> None:
        """Make these weights the policy."""

    def open(
        self, sampling: SamplingSettings, previews: bool = False
    ) -> AbstractContextManager[Exchange]:
        """Begin with an empty cache. Take every completion and leave, before any other call."""

    def sleep(self) -> None:
        """Give the devices' memory back."""

    def wake(self) -> None:
        """Take it again, with the weights last published."""

    def pids(self) -> list[int]:
        """List the engine's own processes."""

    def close(self) -> None:
        """Release everything."""


def stamped(ended: dict[int, Output], engine: Engine) -> dict[int, Completion]:
    """Stamp what an engine sampled with the weights that it came from."""
    assert engine.version is not None
    return {
        number: Completion(ids, logprobs, reason, engine.version, engine.epoch, *replayed)
        for number, (ids, logprobs, reason, *replayed) in ended.items()
    }
