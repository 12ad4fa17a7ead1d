"""Which row comes next: an endless stream that is a pure function of the seed and the draw."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from grpojax.samples import Prompt


@lru_cache(maxsize=2)
def _order(rows: int, seed: int, epoch: int) -> np.ndarray:
    # NumPy keeps a bit generator's raw stream the same across releases, but not its shuffles.
    return np.argsort(np.random.PCG64([seed, epoch]).random_raw(rows), kind="stable")


def prompt_at(prompts: Sequence[Prompt], draw: int, seed: int, shuffle: bool) -> Prompt:
    """Give the prompt of draw number `draw`, counted from 0 across all epochs."""
    epoch, index = divmod(draw, len(prompts))
    return prompts[_order(len(prompts), seed, epoch)[index] if shuffle else index]
