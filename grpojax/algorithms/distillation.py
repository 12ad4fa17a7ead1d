"""On-policy distillation: the policy samples, and a frozen teacher grades each of its tokens.

A token's advantage is log p_teacher − log p_policy, so the update lowers the reverse KL from the
policy to the teacher on the policy's own text (GKD, arXiv 2306.13649). The loss adds that term to
any algorithm's advantages. Here those are zero, and any rewards are only logged.
"""

from collections.abc import Sequence

import numpy as np

from grpojax.algorithms.algorithm import Algorithm, Credit, Outcomes
from grpojax.learner.sample import TrainingSample
from grpojax.learner.scoring import Forward
from grpojax.types import Episode, Group

TEACHER_KL = "validation/teacher_kl"


class Distillation(Algorithm):
    """The teacher gives all the credit."""

    def assign(self, samples: list[TrainingSample], outcomes: Outcomes) -> Credit:
        """Have the teacher score the samples."""
        return Credit(self.scored(samples), has_signal=False)

    def is_trained(self, episode: Episode) -> bool:
        """Tell whether an episode is learnt from. It needs no reward for that."""
        return not episode.has_failed


def teacher_kl(forward: Forward, groups: Sequence[Group], limit: int) -> dict[str, float]:
    """Average log p_policy − log p_teacher over sampled tokens, up to training's `limit`."""
    played = [(n, e) for n, group in enumerate(groups) for e in group.episodes if not e.has_failed]
    branches = [(n, b) for n, episode in played for b in episode.branches if len(b.ids)]
    samples = [TrainingSample.of(n, b.prompt.ids, b.ids[:limit]) for n, b in branches]
    scores = zip(branches, forward(samples), forward(samples, "teacher"), strict=True)
    gaps = [(own.logprobs - taught.logprobs)[b.sampled[:limit]] for (_, b), own, taught in scores]
    return {TEACHER_KL: float(np.nan_to_num(np.concatenate(gaps)).mean())} if gaps else {}
