"""One advantage for each episode, from its group's rewards.

This is GRPO (arXiv 2402.03300) with the group's mean as the baseline, and RLOO (arXiv 2402.14740)
with the mean of the others. REINFORCE++ (arXiv 2501.03262) also whitens over the batch, and GDPO
(arXiv 2601.05242) first normalizes each reward function by itself.
"""

from dataclasses import replace

import numpy as np

from grpojax import advantages
from grpojax.algorithms.algorithm import Algorithm, Context, Credit, Outcomes, spans
from grpojax.algorithms.own_advantage import OwnAdvantage
from grpojax.algorithms.settings import follows_advantage
from grpojax.config.schema import Config
from grpojax.learner.sample import TrainingSample
from grpojax.learner.scoring import Forward


class GroupBaseline(Algorithm):
    """Every token of an episode gets the same advantage, unless the user's function differs."""

    def __init__(self, config: Config, forward: Forward, context: Context | None = None) -> None:
        super().__init__(config, forward, context)
        self._follows_advantage = follows_advantage(config)
        self._custom = OwnAdvantage(config) if config.algorithm.advantage else None

    def assign(self, samples: list[TrainingSample], outcomes: Outcomes) -> Credit:
        """Give the samples their advantages, and skip those whose loss is zero."""
        places = list(spans(samples))
        if self._custom:
            by_episode = self._custom(outcomes)
            by_token = [by_episode[episode][span] for episode, span in places]
        else:
            found_N = self._built_in(outcomes)
            by_token = [np.broadcast_to(found_N[n], span.stop - span.start) for n, span in places]
        mixed_N = np.asarray(advantages.informative(*outcomes.arrays))
        wanted = [n for n, sample in enumerate(samples) if not sample.skipped]
        has_signal = bool(mixed_N[[places[n][0] for n in wanted]].any())
        if self._custom or self.config.algorithm.scale == "each_reward":  # These go by more.
            has_signal |= any(by_token[n].any() for n in wanted)
        if self._follows_advantage:
            # If all are zero, one group is computed even so, to keep the check on the engine alive.
            first = [n for n in wanted if samples[n].prefix_id == samples[wanted[0]].prefix_id]
            wanted = [n for n in wanted if by_token[n].any()] or first
        computed = set(wanted)
        samples = [
            replace(s, advantages=values, skipped=n not in computed)
            for n, (s, values) in enumerate(zip(samples, by_token, strict=True))
        ]
        return Credit(self.scored(samples), has_signal)

    def _built_in(self, outcomes: Outcomes) -> np.ndarray:
        algorithm = self.config.algorithm
        if algorithm.scale == "each_reward":
            return self._decoupled(outcomes)
        found_N = np.asarray(
            advantages.group_advantages(*outcomes.arrays, scale=algorithm.scale == "group")
        )
        if algorithm.baseline == "leave_one_out":
            # r − the others' mean is n / (n − 1) × (r − the mean). The deviation stays the whole
            # group's: the others' is nearly 0 where one answer is right and the rest are alike.
            labels_N = outcomes.group_N + 1
            size_N = np.bincount(labels_N, outcomes.valid_N)[labels_N].astype(np.float32)
            found_N = found_N * size_N / np.maximum(size_N - 1, 1)
        if algorithm.scale == "batch":
            # Each group's mean is 0 already, and whitening must not turn an exact 0 into rounding.
            found_N = np.where(found_N == 0, 0, advantages.whiten(found_N, outcomes.valid_N))
        return found_N.astype(np.float32)

    def _decoupled(self, outcomes: Outcomes) -> np.ndarray:
        """Overlong shaping is one more reward, whose weight is the penalty."""
        episodes = outcomes.episodes
        weights = dict(sorted({pair for e in episodes for pair in e.score.weights.items()}))
        rewards_NF = np.full((len(outcomes.valid_N), len(weights) + 1), np.nan, np.float32)
        rewards_NF[: len(episodes)] = [
            [*map(episode.score.rewards.get, weights), -self.overlong_penalty(episode)]
            for episode in episodes
        ]
        weights_F = np.array([*weights.values(), self.config.algorithm.overlong_penalty])
        groups = outcomes.group_N, outcomes.valid_N
        return np.asarray(advantages.decoupled_advantages(rewards_NF, *groups, weights=weights_F))
