"""A run's prompts: read, held out, tokenized, and drawn from in the sources' shares."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from grpojax.chat.demonstrations import Demonstrations
from grpojax.chat.prompts import Prompts
from grpojax.chat.tokenizer import Tokenizer
from grpojax.config.mixture import check_weights, sources_of
from grpojax.config.schema import Config
from grpojax.data import difficulty
from grpojax.data.conversations import split
from grpojax.data.holding_out import Keyed, by_task, hold_out, prompt_key
from grpojax.data.pairs import split_pair
from grpojax.data.rows import read_rows
from grpojax.data.sources import IN_MEMORY
from grpojax.data.stream import prompt_at, take_turns
from grpojax.data.teacher_context import TeacherContext
from grpojax.errors import Refusal
from grpojax.runtime.pictures import Picture
from grpojax.types import MixtureState, Prompt, Row

_NAMED_ROWS = 3
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rows:
    """The rows of a run, each side's mixture weights, and how many rows the transform dropped.

    A weight is None where the config gives none. Outside a mixture there are no weights.
    `overlapping` counts the validation rows whose prompts are in training too.
    """

    train: list[Row]
    validation: list[Row]
    weights: Mapping[str, Any]
    validation_weights: Mapping[str, Any]
    dropped: int = 0
    overlapping: int = 0

    @property
    def has_images(self) -> bool:
        """Whether any row has one."""
        return any(row.pictures for side in (self.train, self.validation) for row in side)

    @staticmethod
    def read(
        config: Config,
        train: Any = None,
        held: Any = None,
        ready: list[Row] | None = None,
        for_training: bool = True,
        by_prompt: bool = True,
        with_answers: bool = False,
        with_pairs: bool = False,
    ) -> "Rows":
        """Read both sides: the config's, unless Python passed them, or the held-out rows `ready`.

        An evaluation can do without training rows that Python passed. Unless `by_prompt`, rows
        are held out by their ids. Rows `with_answers` are split into a prompt and what follows it,
        which `with_pairs` is two answers.
        """
        data, dropped = config.data, Counter[str]()
        train = data.train if train is None else train
        held = data.validation if held is None else held
        weights = _stated(train, "data.train"), _stated(held, "data.validation")
        is_count = isinstance(held, int) and not isinstance(held, bool)
        if ready:
            return Rows(ready, ready, {}, weights[1])

        def read(named: Any, key: str) -> list[Keyed]:
            if with_pairs:  # A pair's prompt may lie inside its two sides.
                rows = read_rows(named, key, data, False, dropped)
                pairs = (split_pair(row, for_training) for row in rows)
                return [Keyed(prompt_key(pair, False), pair) for pair in pairs]
            rows = read_rows(named, key, data, True, dropped, config.environment.brings_its_task)
            return [
                Keyed(prompt_key(r, with_answers), split(r, for_training) if with_answers else r)
                for r in rows
            ]

        has_none = data.train is None or str(data.train).endswith(IN_MEMORY)
        if has_none and not (for_training or is_count):
            rows = [row for _, row in read(held, "data.validation")]
            return Rows(rows, rows, {}, weights[1])
        keyed, overlapping = read(train, "data.train"), 0
        if is_count:
            rows, validation = _held_out(keyed, held, by_prompt, config)
        else:
            named = [] if held is None else read(held, "data.validation")
            rows, validation = ([row for _, row in side] for side in (keyed, named))
            overlapping = _count_overlap(keyed, named, config)
        return Rows(rows, validation, *weights, dropped.total(), overlapping)


def _held_out(
    rows: Sequence[Keyed], count: int, by_prompt: bool, config: Config
) -> tuple[list[Row], list[Row]]:
    if not by_prompt:
        rows = [Keyed(row.id, row) for _, row in rows]
    elif config.environment.is_set:
        rows = by_task(rows, count)
    train, held = hold_out(rows, count)
    if unused := len(rows) - len(train) - len(held):
        log.warning(
            "data.validation: %d further rows have a held-out prompt, and are not used.", unused
        )
    return train, held


def _count_overlap(train: Sequence[Keyed], held: Sequence[Keyed], config: Config) -> int:
    """Name the rows that are on both sides. They stay, since the user chose both."""
    if not held:
        return 0
    both = [*train, *held]
    if config.environment.is_set:
        both = by_task(both, len(held))
    trained = dict(both[: len(train)])
    shared = [(row, trained[key]) for key, row in both[len(train) :] if key in trained]
    if shared:
        log.warning(
            "data.validation: %d of %d rows have a prompt that is in data.train too, so their "
            "scores are not held out. They begin with %s.",
            len(shared),
            len(held),
            "; ".join(f"{row.origin} (as {other.origin})" for row, other in shared[:_NAMED_ROWS]),
        )
    return len(shared)


class Dataset:
    """The prompts. `weights` are a mixture's first shares: as stated, or else by its rows.

    For supervised training, `demonstrations` gives what follows each prompt. For
    self-distillation, `teacher_context` gives the teacher's prompts.
    """

    def __init__(
        self,
        rows: Rows,
        tokenizer: Tokenizer,
        config: Config,
        demonstrations: Demonstrations | None = None,
        teacher_context: TeacherContext | None = None,
    ) -> None:
        def prompts(rows: Sequence[Row], key: str) -> Prompts:
            found = tokenizer.prompts(rows, key)
            further = demonstrations or teacher_context
            kept = further.fitting(found, key) if further else found.rows
            return found if len(kept) == len(found) else tokenizer.prompts(kept, key)

        self._tokenizer, self.demonstrations = tokenizer, demonstrations
        self.teacher_context = teacher_context
        self.train = prompts(rows.train, "data.train")
        self.validation = prompts(rows.validation, "data.validation")
        self.dropped, self._order = rows.dropped, (config.run.seed, config.data.shuffle)
        self.overlapping = rows.overlapping
        if lost := [name for name in rows.weights if name not in self.members]:
            raise Refusal(
                f"data.train: all rows of {lost[0]} are held out or too long, so none is left."
            )
        by_rows = {name: float(len(self.members[name])) for name in rows.weights}
        self.weights = _filled(rows.weights) or by_rows
        self.validation_weights = _filled(rows.validation_weights)

    @cached_property
    def members(self) -> Mapping[str, Sequence[int]]:
        """The places of each source's training rows."""
        found = defaultdict(list)
        for index, row in enumerate(self.train.rows):
            if row.source:
                found[row.source].append(index)
        return dict(found)

    def draw(
        self,
        first: int,
        count: int,
        turns: MixtureState,
        weights: Mapping[str, float],
        ties: bytes = b"",
    ) -> tuple[list[Prompt], MixtureState]:
        """Give the prompts of `count` draws. `weights` matter only in a mixture.

        Rows that rest for their `ties` are passed over. Then the place in the rows runs ahead of
        the draws, so `turns` keeps it outside a mixture too, for one source without a name.
        """
        if not (self.weights or ties):
            return [prompt_at(self.train, n, *self._order) for n in range(first, first + count)], {}
        members: Mapping[str, Sequence[int]] = {"": range(len(self.train))}
        if self.weights:
            members, weights = self.members, weights or self.weights
        else:
            turns, weights = {"": (first, 0.0), **turns}, {"": 1}

        def place(name: str, number: int) -> int:
            return prompt_at(members[name], number, *self._order, name)

        def is_due(name: str, number: int) -> bool:
            return difficulty.is_due(ties, place(name, number), number // len(members[name]))

        chosen, turns = take_turns(turns, weights, count, is_due)
        return [self.train[place(*one)] for one in chosen], turns

    def stored_prompt(
        self, draw: int, index: int | None, opening: str = "", pictures: Iterable[Picture] = ()
    ) -> Prompt:
        """Give a checkpoint's prompt, by its row or else its draw, with an environment's text."""
        prompt = prompt_at(self.train, draw, *self._order) if index is None else self.train[index]
        return self._tokenizer.extended(prompt, opening, pictures)


def _stated(named: Any, key: str) -> dict[str, Any]:
    weights = {source.name: source.weight for source in sources_of(named, key) if source.name}
    try:
        if weights:
            check_weights({name: 1 if x is None else x for name, x in weights.items()})
    except ValueError as problem:
        raise Refusal(f"{key}: {problem}") from None
    return weights


def _filled(weights: Mapping[str, Any]) -> dict[str, float]:
    """Beside stated weights, a missing one is 1. If none is stated, there are none."""
    if all(weight is None for weight in weights.values()):
        return {}
    return {name: 1.0 if weight is None else float(weight) for name, weight in weights.items()}
