"""Keeping rows apart from training by what they ask, whatever their answers.

A reasoning set has several solutions of each problem. If one were held out and another trained on,
validation would measure memory. So rows go by a key of their prompt, which is also the same for a
supervised stage and for the RL stage after it.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from grpojax.data.conversations import split
from grpojax.errors import Refusal
from grpojax.runtime.plain_data import digest
from grpojax.types import Row


class Keyed(NamedTuple):
    """A row, and what it shares with the rows that must be on its side."""

    key: str
    row: Row


def prompt_key(row: Row, is_whole: bool) -> str:
    """Hash what a row asks. If its prompt `is_whole`, it may hold the answers too, as for sft."""
    messages = row.messages
    if is_whole and len(messages) > 1:
        messages = min(messages, split(row, is_needed=False).messages, key=len)
    return digest(
        [[m["role"], m.get("content", "").strip(), m.get("tool_calls")] for m in messages]
    )


def by_task(rows: Sequence[Keyed], count: int) -> list[Keyed]:
    """Tell an environment's rows apart by their ids, where the prompts cannot be what differs.

    A thousand rows that all say "Guess my word" are a thousand tasks. That is taken to be so in a
    source that has no more prompts than the `count` to hold out.
    """
    tasks = Counter(key for key, _ in {(key, row.id) for key, row in rows})
    prompts = Counter(source for source, _ in {(row.source, key) for key, row in rows})
    return [
        Keyed(row.id if tasks[key] > 1 and prompts[row.source] <= count else key, row)
        for key, row in rows
    ]


def by_hash(rows: Sequence[Keyed], seed: int = 0) -> list[Keyed]:
    """Order the distinct rows by a hash of their keys, which no file's order can change."""
    distinct: dict[str, Keyed] = {}
    for keyed in rows:
        distinct.setdefault(keyed.row.id, keyed)
    return sorted(distinct.values(), key=lambda one: (digest([seed, one.key]), one.row.id))


def hold_out(rows: Sequence[Keyed], count: int) -> tuple[list[Row], list[Row]]:
    """Split off one row for each of `count` keys. No row with such a key stays in training."""
    firsts: dict[str, Row] = {}
    for key, row in by_hash(rows):
        firsts.setdefault(key, row)
    if not 0 <= count < len(firsts):
        raise Refusal(
            f"data.validation holds out {count} prompts, but data.train has {len(firsts)} distinct "
            "ones. Hold out fewer."
        )
    held = dict(list(firsts.items())[:count])
    return [row for key, row in rows if key not in held], list(held.values())


def pick(
    rows: Sequence[Keyed], train: int, validation: int, seed: int
) -> tuple[list[Row], list[Row]]:
    """Give so many distinct rows for training and for validation, with no key in both.

    Validation rows come first, so that asking for more training rows leaves them as they are.
    """
    ordered = by_hash(rows, seed)
    held = {key for key, _ in ordered[:validation]}
    others = [row for key, row in ordered if key not in held]
    if not (0 <= validation <= len(ordered) and 0 <= train <= len(others)):
        raise Refusal(
            f"SOURCE has {len(ordered)} distinct rows of {len(dict(ordered))} prompts, which "
            f"cannot give {train} + {validation} with no prompt in both."
        )
    return others[:train], [row for _, row in ordered[:validation]]
