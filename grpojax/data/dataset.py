"""A run's prompts: read, held out, tokenized, and drawn from in the sources' shares."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from grpojax.chat.demonstrations import Demonstrations
from grpojax.chat.tokenizer import Tokenizer
from grpojax.config.mixture import check_weights, sources_of
from grpojax.config.schema import Config
from grpojax.data import difficulty
from grpojax.data.holding_out import Keys, by_task, hold_out
from grpojax.data.prompts import Prompts
from grpojax.data.reading import Reader, Side
from grpojax.data.sources import IN_MEMORY
from grpojax.data.stream import prompt_at, share_draws
from grpojax.data.teacher_context import TeacherContext
from grpojax.errors import Refusal
from grpojax.runtime.pictures import Picture
from grpojax.runtime.views import View, joined
from grpojax.types import MixtureState, Prompt, Row

_NO_ROWS = View[Row].of([])
_NAMED_ROWS = 3
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rows:
    """The rows of a run, each side's mixture weights, and how many rows the transform dropped.

    A weight is None where the config gives none. Outside a mixture there are no weights.
    `overlapping` counts the validation rows whose prompts are in training too.
    """

    train: View[Row] = _NO_ROWS
    validation: View[Row] = _NO_ROWS
    weights: Mapping[str, Any] = field(default_factory=dict)
    validation_weights: Mapping[str, Any] = field(default_factory=dict)
    dropped: int = 0
    has_images: bool = False
    overlapping: int = 0

    @staticmethod
    def read(
        config: Config,
        train: Any = None,
        held: Any = None,
        ready: list[Row] | None = None,
        for_training: bool = True,
        by_prompt: bool = True,
    ) -> "Rows":
        """Read both sides: the config's, unless Python passed them, or the held-out rows `ready`.

        An evaluation can do without training rows that Python passed. Unless `by_prompt`, rows
        are held out by their ids.
        """
        data, algorithm = config.data, config.algorithm
        train = data.train if train is None else train
        held = data.validation if held is None else held
        weights, held_weights = _stated(train, "data.train"), _stated(held, "data.validation")
        is_count = isinstance(held, int) and not isinstance(held, bool)
        if ready:
            return Rows(View.of(ready), View.of(ready), validation_weights=held_weights)
        read = Reader(
            data,
            for_training=for_training and algorithm.is_supervised,
            with_answers=algorithm.is_supervised,
            with_pairs=algorithm.has_pairs,
            for_environment=config.environment.brings_its_task,
        ).read
        has_none = data.train is None or str(data.train).endswith(IN_MEMORY)
        if has_none and not (for_training or is_count):
            side = read(held, "data.validation")
            return Rows(side.rows, side.rows, {}, held_weights, has_images=side.has_images)
        side = read(train, "data.train")
        rows = Rows(side.rows, _NO_ROWS, weights, held_weights, side.dropped, side.has_images)
        if is_count:
            kept, held_out = _held_out(side, held, by_prompt, config)
            return replace(rows, train=kept, validation=held_out)
        if held is None:
            return rows
        named = read(held, "data.validation")
        return replace(
            rows,
            validation=named.rows,
            dropped=side.dropped + named.dropped,
            has_images=side.has_images or named.has_images,
            overlapping=_count_overlap(side, named, config),
        )


def _held_out(
    side: Side, count: int, by_prompt: bool, config: Config
) -> tuple[View[Row], View[Row]]:
    keys = _apart(side.keys, count, config) if by_prompt else side.keys.task
    train, held = hold_out(keys, side.keys.id, count)
    if unused := len(keys) - len(train) - len(held):
        log.warning(
            "data.validation: %d further rows have a held-out prompt, and are not used.", unused
        )
    return side.rows.picked(train), side.rows.picked(held)


def _apart(keys: Keys, count: int, config: Config) -> np.ndarray:
    return by_task(keys, count) if config.environment.is_set else keys.prompt


def _count_overlap(train: Side, held: Side, config: Config) -> int:
    """Name the rows that are on both sides. They stay, since the user chose both."""
    both = Keys(*map(np.concatenate, zip(train.keys, held.keys, strict=True)))
    trained, others = np.split(_apart(both, len(held.rows), config), [len(train.rows)])
    if len(shared := np.flatnonzero(np.isin(others, trained))):
        places = ((n, np.flatnonzero(trained == others[n])[-1]) for n in shared[:_NAMED_ROWS])
        log.warning(
            "data.validation: %d of %d rows have a prompt that is in data.train too, so their "
            "scores are not held out. They begin with %s.",
            len(shared),
            len(held.rows),
            "; ".join(f"{held.rows[n].origin} (as {train.rows[m].origin})" for n, m in places),
        )
    return len(shared)


class Dataset:
    """The prompts. `weights` are a mixture's first shares: as stated, or else by its rows.

    `members` are the places of each of its sources' training rows. For supervised training,
    `demonstrations` gives what follows each prompt. For self-distillation, `teacher_context` gives
    the teacher's prompts, and `teachers_prompts` has those of both sides.
    """

    def __init__(
        self,
        rows: Rows,
        tokenizer: Tokenizer,
        config: Config,
        demonstrations: Demonstrations | None = None,
        teacher_context: TeacherContext | None = None,
    ) -> None:
        def prompts(rows: View[Row], key: str) -> Prompts:
            found = Prompts(rows, key, tokenizer, demonstrations)
            if not (teacher_context and found):
                return found
            taught = Prompts(teacher_context.rows(found.rows), key, tokenizer)
            self.teachers_prompts.append(taught)
            if len(taught) == len(found):
                return found
            return Prompts(found.rows.picked(taught.places), key, tokenizer)

        self._tokenizer, self.demonstrations = tokenizer, demonstrations
        self.teacher_context, self.teachers_prompts = teacher_context, list[Prompts]()
        self.train = prompts(rows.train, "data.train")
        self.validation = prompts(rows.validation, "data.validation")
        self.rows = joined(self.train.rows, self.validation.rows)
        self.dropped, self._order = rows.dropped, (config.run.seed, config.data.shuffle)
        self.overlapping = rows.overlapping
        self.members: dict[str, Any] = {name: self.train.of_source(name) for name in rows.weights}
        if lost := [name for name in rows.weights if not len(self.members[name])]:
            raise Refusal(
                f"data.train: all rows of {lost[0]} are held out or too long, so none is left."
            )
        by_rows = {name: float(len(self.members[name])) for name in rows.weights}
        self.weights = _filled(rows.weights) or by_rows
        self.validation_weights = _filled(rows.validation_weights)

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
        members = {"": range(len(self.train))}
        if self.weights:
            members, weights = self.members, weights or self.weights
        else:
            turns, weights = {"": (first, 0.0), **turns}, {"": 1}

        def place(name: str, number: int) -> int:
            return int(prompt_at(members[name], number, *self._order, name))

        def is_due(name: str, number: int) -> bool:
            return difficulty.is_due(ties, place(name, number), number // len(members[name]))

        chosen, turns = share_draws(turns, weights, count, is_due)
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
