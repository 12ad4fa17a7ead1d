"""One advantage for each completion, from its group's rewards.

This is GRPO (arXiv 2402.03300) with the group's mean as the baseline, and RLOO (arXiv 2402.14740)
with the mean of the others. REINFORCE++ (arXiv 2501.03262) also whitens over the batch.
"""

from dataclasses import astuple, replace
from typing import Any

import numpy as np

from grpojax import advantages
from grpojax.algorithms.algorithm import Algorithm, Credit, Outcomes
from grpojax.config.functions import describe, load_optional
from grpojax.errors import RunFailure
from grpojax.learner.sample import TrainingSample

_BASELINES = {
    "group_mean": advantages.group_advantages,
    "leave_one_out": advantages.leave_one_out_advantages,
}


class GroupBaseline(Algorithm):
    """Every token of a completion gets the same advantage."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._custom = load_optional(self.config.algorithm.advantage, "algorithm.advantage")

    def assign(self, samples: list[TrainingSample], outcomes: Outcomes) -> Credit:
        """Give the samples their advantages, and skip those whose loss is zero."""
        advantage_N = self._own(outcomes) if self._custom else self._built_in(outcomes)
        mixed_N = np.asarray(advantages.informative(*astuple(outcomes)))
        wanted = [n for n, sample in enumerate(samples) if not sample.skipped]
        has_signal = bool(mixed_N[wanted].any())
        if self.learner.objective.follows_advantage:
            # If all are zero, one group is computed even so, to keep the check on the engine alive.
            first = [n for n in wanted if outcomes.group_N[n] == outcomes.group_N[wanted[0]]]
            wanted = [n for n in wanted if advantage_N[n]] or first
        computed = set(wanted)
        samples = [
            replace(s, advantages=np.broadcast_to(value, len(s.ids)), skipped=n not in computed)
            for n, (s, value) in enumerate(zip(samples, advantage_N, strict=False))
        ]
        return Credit(self.scored(samples), has_signal)

    def _built_in(self, outcomes: Outcomes) -> np.ndarray:
        algorithm = self.config.algorithm
        baseline = _BASELINES[algorithm.baseline]
        found_N = np.asarray(baseline(*astuple(outcomes), scale=algorithm.scale == "group"))
        if algorithm.scale == "batch":
            # Each group's mean is 0 already, and whitening must not turn an exact 0 into rounding.
            found_N = np.where(found_N == 0, 0, advantages.whiten(found_N, outcomes.valid_N))
        return found_N.astype(np.float32)

    def _own(self, outcomes: Outcomes) -> np.ndarray:
        assert self._custom
        try:
            given_N = np.asarray(self._custom(*astuple(outcomes)), np.float32)
            given_N = given_N.reshape(outcomes.valid_N.shape)
        except Exception as error:
            raise RunFailure(
                f"algorithm.advantage must return one number for each reward: {describe(error)}"
            ) from error
        if not np.isfinite(given_N[outcomes.valid_N]).all():
            raise RunFailure("algorithm.advantage returned NaN or infinity.")
        return np.where(outcomes.valid_N, given_N, np.float32(0))
