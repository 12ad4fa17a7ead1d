"""Learning from pairs: each side gets a score, and the loss is −log σ(chosen − rejected)."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from grpojax import losses
from grpojax.algorithms.algorithm import Credit, Outcomes
from grpojax.algorithms.supervised import Judged, Supervised
from grpojax.learner.sample import TrainingSample
from grpojax.learner.scoring import TokenScores
from grpojax.types import Group


class Preferences(Supervised):
    """A group is a pair, with its chosen side first. The loss tells the sides by their advantages.

    A subclass writes `score`, which must agree with its term in `learner/terms.py`.
    """

    held_out_names = "loss", "accuracy"

    @abstractmethod
    def score(self, sample: TrainingSample, found: TokenScores) -> float:
        """Give one side's score, from what the policy says of its tokens."""

    def assign(self, samples: list[TrainingSample], outcomes: Outcomes | None) -> Credit:
        """Give the chosen sides an advantage of 1, and the rejected ones of −1."""
        signed = [
            replace(sample, advantages=np.full(len(sample.ids), -1 if n % 2 else 1, np.float32))
            for n, sample in enumerate(samples)
        ]
        return super().assign(signed, outcomes)

    def judge(self, groups: Sequence[Group]) -> Iterator[Judged]:
        """Give each held-out pair's loss, and whether its chosen side scores higher."""
        samples = self.scored(self.samples_of(groups))
        scores = np.array(list(map(self.score, samples, self._forward(samples))))
        margins = scores[::2] - scores[1::2]
        for margin, loss in zip(margins, np.asarray(losses.preference(margins)), strict=True):
            yield Judged({"loss": float(loss), "accuracy": float(margin > 0)}, 1)
