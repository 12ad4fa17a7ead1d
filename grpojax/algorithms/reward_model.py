"""Training a reward model: a head of one number, read at the last token (arXiv 2203.02155)."""

from collections.abc import Sequence

from grpojax.algorithms.preferences import Preferences
from grpojax.learner.sample import TrainingSample
from grpojax.learner.scoring import TokenScores
from grpojax.types import Group


class RewardModeling(Preferences):
    """A side's score is the head's output at the end of its whole conversation."""

    def samples_of(self, groups: Sequence[Group]) -> list[TrainingSample]:
        """Train only the slot in which each side's last token is read."""
        return [sample.read_to_its_end() for sample in super().samples_of(groups)]

    def score(self, sample: TrainingSample, found: TokenScores) -> float:
        """Give one side's reward."""
        assert found.values is not None
        return float(found.values[-1])
