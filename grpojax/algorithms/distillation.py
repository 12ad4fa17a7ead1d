"""On-policy distillation: the policy samples, and a teacher grades each of its tokens.

A token's advantage is log p_teacher − log p_policy, so the update lowers the reverse KL from the
policy to the teacher on the policy's own text (GKD, arXiv 2306.13649). The loss adds that term to
any algorithm's advantages. Here those are zero, and any rewards are only logged.

The teacher may be the policy itself, shown more than the prompt (SDFT, arXiv 2601.19897).
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from grpojax.algorithms.algorithm import Algorithm, Context, Credit, Outcomes, with_context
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


def teacher_kl(
    forward: Forward, groups: Sequence[Group], limit: int, context: Context | None = None
) -> dict[str, float]:
    """Average log p_policy − log p_teacher over sampled tokens, up to training's `limit`."""
    played = [(number, e) for number, group in enumerate(groups) for e in group.episodes]
    samples = [
        replace(
            TrainingSample.of(number, b.prompt.ids, b.ids[:limit], b.media),
            trained=b.sampled[:limit],
            episode=n,
        )
        for n, (number, episode) in enumerate(played)
        for b in episode.branches
        if len(b.ids) and not episode.has_failed
    ]
    samples = with_context(samples, groups, context)
    scores = zip(samples, forward(samples), forward(samples, "teacher"), strict=True)
    gaps = [(own.logprobs - taught.logprobs)[sample.trained] for sample, own, taught in scores]
    return {TEACHER_KL: float(np.nan_to_num(np.concatenate(gaps)).mean())} if gaps else {}
