"""Supervised training: the mean cross-entropy of the assistant's tokens in given conversations."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from grpojax.algorithms.algorithm import Algorithm, Credit, Outcomes
from grpojax.learner.sample import TrainingSample
from grpojax.types import Group


class Judged(NamedTuple):
    """One held-out row's figures, each a sum over `size` tokens or pairs."""

    sums: Mapping[str, float]
    size: int


class Supervised(Algorithm):
    """The rows hold the answers, and there are no rewards."""

    held_out_names: tuple[str, ...] = ("loss",)
    """What `judge` reports."""

    def credit(self, groups: Sequence[Group]) -> Credit:
        """Make the training samples of a step."""
        return self.assign(self.samples_of(groups), None)

    def assign(self, samples: list[TrainingSample], outcomes: Outcomes | None) -> Credit:
        """Train on every sample as it is."""
        return Credit(self.scored(samples), has_signal=True)

    def samples_of(self, groups: Sequence[Group]) -> list[TrainingSample]:
        """Make a sample of each given answer, which is an episode of one branch."""
        answers = [(n, e.branches[0]) for n, group in enumerate(groups) for e in group.episodes]
        return [
            replace(
                TrainingSample.of(group, b.prompt.ids, b.ids, b.media), trained=b.sampled, episode=n
            )
            for n, (group, b) in enumerate(answers)
        ]

    def judge(self, groups: Sequence[Group]) -> Iterator[Judged]:
        """Give each held-out row's cross-entropy over its trained tokens."""
        samples = self.samples_of(groups)
        for sample, (logprobs, _) in zip(samples, self._forward(samples), strict=True):
            own = logprobs[sample.trained]
            yield Judged({"loss": float(-own.sum(dtype=np.float64))}, len(own))
