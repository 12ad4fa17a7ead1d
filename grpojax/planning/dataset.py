"""A run's prompts: read, held out, tokenized, and drawn from in the sources' shares."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from grpojax.config.mixture import check_weights, sources_of
from grpojax.config.schema import Config
from grpojax.data.conversations import split
from grpojax.data.rows import hold_out, read_rows
from grpojax.data.sources import IN_MEMORY
from grpojax.data.stream import prompt_at, take_turns
from grpojax.environments.demonstrations import Demonstrations
from grpojax.environments.prompts import Prompts
from grpojax.environments.tokenizer import Tokenizer
from grpojax.errors import Refusal
from grpojax.planning.python_objects import PythonObjects
from grpojax.samples import Prompt, Row, Turns


@dataclass(frozen=True)
class Rows:
    """The rows of a run, each side's mixture weights, and how many rows the transform dropped.

    A weight is None where the config gives none. Outside a mixture there are no weights.
    """

    train: list[Row]
    validation: list[Row]
    weights: Mapping[str, Any]
    validation_weights: Mapping[str, Any]
    dropped: int

    @staticmethod
    def read(config: Config, given: PythonObjects, for_training: bool) -> "Rows":
        """Read both sides. An evaluation can do without training rows that Python passed."""
        data, dropped = config.data, Counter[str]()
        train = data.train if given.train is None else given.train
        held = data.validation if given.validation is None else given.validation
        weights = _stated(train, "data.train"), _stated(held, "data.validation")
        is_count = isinstance(held, int) and not isinstance(held, bool)
        if given.validation_rows:
            return Rows(given.validation_rows, given.validation_rows, {}, weights[1], 0)

        def read(named: Any, key: str) -> list[Row]:
            rows = read_rows(named, key, data, True, dropped, bool(config.environment.factory))
            is_supervised = config.algorithm.is_supervised
            return [split(row, for_training) for row in rows] if is_supervised else rows

        if not (for_training or is_count) and str(data.train).endswith(IN_MEMORY):
            rows = read(held, "data.validation")
            return Rows(rows, rows, {}, weights[1], 0)
        rows = read(train, "data.train")
        if is_count:
            rows, held = hold_out(rows, held)
        else:
            held = [] if held is None else read(held, "data.validation")
        return Rows(rows, held, *weights, dropped.total())


class Dataset:
    """The prompts. `weights` are a mixture's first shares: as stated, or else by its rows.

    For supervised training, `demonstrations` gives what follows each prompt.
    """

    def __init__(
        self,
        rows: Rows,
        tokenizer: Tokenizer,
        config: Config,
        demonstrations: Demonstrations | None,
    ) -> None:
        def prompts(rows: Sequence[Row], key: str) -> Prompts:
            found = tokenizer.prompts(rows, key)
            kept = demonstrations.fitting(found, key) if demonstrations else found.rows
            return found if len(kept) == len(found) else tokenizer.prompts(kept, key)

        self._tokenizer, self.demonstrations = tokenizer, demonstrations
        self.train = prompts(rows.train, "data.train")
        self.validation = prompts(rows.validation, "data.validation")
        self.dropped, self._order = rows.dropped, (config.run.seed, config.data.shuffle)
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
        self, first: int, count: int, turns: Turns, weights: Mapping[str, float]
    ) -> tuple[list[Prompt], Turns]:
        """Give the prompts of `count` draws. `turns` and `weights` matter only in a mixture."""
        if not self.weights:
            return [prompt_at(self.train, n, *self._order) for n in range(first, first + count)], {}
        chosen, turns = take_turns(turns, weights or self.weights, count)
        places = (prompt_at(self.members[name], n, *self._order, name) for name, n in chosen)
        return [self.train[index] for index in places], turns

    def stored_prompt(self, draw: int, index: int | None, opening: str = "") -> Prompt:
        """Give a checkpoint's prompt, with an environment's text. Format 1 has only its draw."""
        prompt = prompt_at(self.train, draw, *self._order) if index is None else self.train[index]
        return self._tokenizer.extended(prompt, opening)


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
