"""Where batches come from, and the source for supervised training, which needs no engine."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Protocol

from grpojax.algorithms.supervised import Supervised
from grpojax.data.dataset import Dataset
from grpojax.data.prompts import Prompts
from grpojax.models.tensors import Params
from grpojax.runtime.metrics import means
from grpojax.types import Batch, Group, Prompt, SourceState

_METRICS = "completions/mean_length", "tokens/trained"
_ROWS_AT_ONCE = 1024


class BatchSource(Protocol):
    """The loop calls these once a step, in this order, on the main thread of every host."""

    def publish(self, policy: Params, version: int) -> None:
        """Take the weights after step `version`, for whatever is sampled from now on."""

    def next_batch(self, step: int, weights: Mapping[str, float]) -> Batch:
        """Give a step's groups. A mixture's draws from now on go by any `weights`."""

    def catch_up(self) -> None:
        """Wait for all that is being sampled ahead. The step's last update follows."""

    def state(self) -> SourceState:
        """Give what a checkpoint must hold. A source made from it gives the same batches."""


class DatasetSource:
    """A `BatchSource` of `count` rows a step. Its whole state is the next draw."""

    def __init__(self, data: Dataset, count: int, state: SourceState) -> None:
        self._data, self._count, self._state = data, count, state

    def publish(self, policy: Params, version: int) -> None:
        """Do nothing: nobody samples."""

    def next_batch(self, step: int, weights: Mapping[str, float]) -> Batch:
        """Draw a step's rows."""
        first = self._state.cursor
        prompts, turns = self._data.draw(first, self._count, self._state.turns, weights)
        groups = _groups(self._data.train, prompts, first)
        self._state = SourceState(first + self._count, turns)
        lengths = [episode.own_tokens for group in groups for episode in group.episodes]
        metrics = dict(zip(_METRICS, (fmean(lengths), sum(lengths)), strict=True))
        return Batch(groups, self._state.cursor, metrics, turns)

    def catch_up(self) -> None:
        """Do nothing: nothing is in flight."""

    def state(self) -> SourceState:
        """Give the next draw."""
        return self._state


def metric_names(data: Dataset, algorithm: type[Supervised]) -> list[str]:
    """List what the batches and `validate_by_loss` report."""
    sources, figures = {row.source for row in data.validation.rows}, algorithm.held_out_names
    return [*_METRICS, *{name for s in sources for x in figures for name in _names(s, x)}]


def validate_by_loss(data: Dataset, algorithm: Supervised, step: int) -> dict[str, float]:
    """Average the algorithm's figures over all held-out rows, and over each source's."""
    sums, counts = [], []
    for first in range(0, len(data.validation), _ROWS_AT_ONCE):
        groups = _groups(data.validation, data.validation[first : first + _ROWS_AT_ONCE], first)
        for group, judged in zip(groups, algorithm.judge(groups), strict=True):
            for figure, value in judged.sums.items():
                for name in _names(group.prompt.row.source, figure):
                    sums.append((name, value))
                    counts.append((name, judged.size))
    sizes = means(counts)
    return {"step": step} | {name: float(x / sizes[name]) for name, x in means(sums).items()}


def _names(source: str | None, figure: str) -> list[str]:
    return [f"validation/{figure}", *([f"validation/{source}/{figure}"] if source else [])]


def _groups(side: Prompts, prompts: Sequence[Prompt], first: int) -> tuple[Group, ...]:
    return tuple(Group(n, prompt, side.episodes(prompt)) for n, prompt in enumerate(prompts, first))
