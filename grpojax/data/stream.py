"""Which row comes next: an endless stream that depends only on the seed and on any weights."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import TypeVar

import numpy as np

from grpojax.types import MixtureState

T = TypeVar("T")


@lru_cache(maxsize=64)
def _order(rows: int, *key: int) -> np.ndarray:
    # NumPy keeps a bit generator's raw stream the same across releases, but not its shuffles.
    order = np.argsort(np.random.PCG64(key).random_raw(rows), kind="stable")
    return order.astype(np.int32)


def prompt_at(prompts: Sequence[T], draw: int, seed: int, shuffle: bool, source: str = "") -> T:
    """Give the prompt of draw number `draw`, counted from 0 across all epochs."""
    epoch, index = divmod(draw, len(prompts))
    return prompts[_order(len(prompts), seed, epoch, *source.encode())[index] if shuffle else index]


def share_draws(
    turns: MixtureState,
    weights: Mapping[str, float],
    count: int,
    is_due: Callable[[str, int], bool] = lambda *_: True,
) -> tuple[list[tuple[str, int]], MixtureState]:
    """Share `count` draws among a mixture's sources. Give each one's source and its number there.

    Each draw goes to the source that is owed most, so shares hold within every batch, to about one
    draw, and not only on average. A source passes over its numbers until one `is_due`.
    """
    total, found = sum(weights.values()), []
    taken, owed = ({name: turns.get(name, (0, 0.0))[n] for name in weights} for n in (0, 1))
    active = [name for name in weights if weights[name]]
    for _ in range(count):
        for name in active:
            owed[name] += weights[name] / total
        name = max(active, key=owed.__getitem__)
        while not is_due(name, int(taken[name])):
            taken[name] += 1
        found.append((name, int(taken[name])))
        taken[name], owed[name] = taken[name] + 1, owed[name] - 1
    return found, {name: (int(taken[name]), owed[name]) for name in weights}
