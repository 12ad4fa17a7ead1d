"""The sets that top-p and top-k leave an engine to draw from, one for each token.

They are one array of int32, in which each set ends with −1. If the first token was drawn from
{5, 9}, a tool wrote the second, and the third had no rival, it is

    5 9 −1   −1   7 −1

An empty set stands for the whole vocabulary. Under top-p most sets have a few members, so this is
far smaller than a table as wide as the largest. Two such arrays are joined by concatenation.
"""

from collections.abc import Sequence

import numpy as np


def empty(tokens: int) -> np.ndarray:
    """Give the sets of tokens that were not drawn from one."""
    return np.full(tokens, -1, np.int32)


def edges(sets: np.ndarray) -> np.ndarray:
    """Give the place where each set starts, and then the array's length."""
    return np.append(0, np.flatnonzero(sets < 0) + 1)


def part(sets: np.ndarray | None, start: int, end: int) -> np.ndarray | None:
    """Give the sets of the tokens from `start` to `end`, if there are any."""
    return None if sets is None else sets[slice(*edges(sets)[[start, end]])]


def mean_size(arrays: Sequence[np.ndarray]) -> float:
    """Average the members of the sets that are not empty."""
    filled = sum(np.count_nonzero((sets[:-1] >= 0) & (sets[1:] < 0)) for sets in arrays)
    return float(sum(np.count_nonzero(sets >= 0) for sets in arrays) / max(filled, 1))


def from_table(table: np.ndarray) -> np.ndarray:
    """Take a row for each token, padded with −1."""
    ended = np.column_stack([table, empty(len(table))])
    return ended[np.column_stack([table >= 0, np.ones(len(table), bool)])]
