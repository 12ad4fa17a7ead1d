"""Keeping rows apart from training by what they ask, whatever their answers.

A reasoning set has several solutions of each problem. If one were held out and another trained on,
validation would measure memory. So rows go by a key of their prompt, which is also the same for a
supervised stage and for the RL stage after it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from grpojax.data.conversations import split
from grpojax.errors import Refusal
from grpojax.runtime.plain_data import digest
from grpojax.types import Row


class Keys(NamedTuple):
    """Hashes of rows, each an array of uint64, so that no row need be held to order them.

    Rows with the same `prompt` must be on one side. `task` stands in for it where rows go by ids.
    """

    prompt: np.ndarray
    task: np.ndarray
    id: np.ndarray
    source: np.ndarray


def number_of(value: Any) -> int:
    """Give the first 64 bits of a value's hash."""
    return int(digest(value)[:16], 16)


def keys_of(row: Row, key: str, seed: int = 0) -> list[int]:
    """Give one row's `Keys`, from its `prompt_key`."""
    prompt, task = number_of([seed, key]), number_of([seed, row.id])
    return [prompt, task, int(row.id, 16), number_of(row.source)]


def prompt_key(row: Row, is_whole: bool) -> str:
    """Hash what a row asks. If its prompt `is_whole`, it may hold the answers too, as for sft."""
    messages = row.messages
    if is_whole and len(messages) > 1:
        messages = min(messages, split(row, is_needed=False).messages, key=len)
    return digest(
        [[m["role"], m.get("content", "").strip(), m.get("tool_calls")] for m in messages]
    )


def by_task(keys: Keys, count: int) -> np.ndarray:
    """Tell an environment's rows apart by their ids, where the prompts cannot be what differs.

    A thousand rows that all say "Guess my word" are a thousand tasks. That is taken to be so in a
    source that has no more prompts than the `count` to hold out.
    """
    tasks, prompts = _distinct_in(keys.prompt, keys.id), _distinct_in(keys.source, keys.prompt)
    return np.where((tasks > 1) & (prompts <= count), keys.task, keys.prompt)


def _distinct_in(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each row, count the different values in its group."""
    pairs = np.unique(np.stack([groups, values], axis=1), axis=0)
    names, counts = np.unique(pairs[:, 0], return_counts=True)
    return counts[names.searchsorted(groups)]


def _by_hash(keys: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Order the distinct rows by their keys and then their ids, which no file's order changes."""
    distinct = np.unique(ids, return_index=True)[1]
    return distinct[np.argsort(keys[distinct], kind="stable")]


def hold_out(keys: np.ndarray, ids: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Give the places of the training rows, and of one other row for each of `count` keys."""
    ordered = _by_hash(keys, ids)
    firsts = ordered[np.unique(keys[ordered], return_index=True)[1]]
    if not 0 <= count < len(firsts):
        raise Refusal(
            f"data.validation holds out {count} prompts, but data.train has {len(firsts)} distinct "
            "ones. Hold out fewer."
        )
    held = firsts[:count].copy()
    return np.flatnonzero(~np.isin(keys, keys[held])), held


def pick(
    rows: Sequence[tuple[Row, str]], train: int, validation: int, seed: int
) -> tuple[list[Row], list[Row]]:
    """Give so many distinct rows for training and for validation, with no key in both.

    Validation rows come first, so that asking for more training rows leaves them as they are.
    """
    keys = Keys(*np.array([keys_of(row, key, seed) for row, key in rows], np.uint64).T)
    ordered = _by_hash(keys.prompt, keys.id)
    held = ordered[:validation]
    others = ordered[~np.isin(keys.prompt[ordered], keys.prompt[held])]
    if not (0 <= validation <= len(ordered) and 0 <= train <= len(others)):
        raise Refusal(
            f"SOURCE has {len(ordered)} distinct rows of {len(set(keys.prompt))} prompts, which "
            f"cannot give {train} + {validation} with no prompt in both."
        )
    return [rows[n][0] for n in others[:train]], [rows[n][0] for n in held]
