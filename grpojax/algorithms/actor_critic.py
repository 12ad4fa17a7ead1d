"""PPO's credit (arXiv 1707.06347): generalized advantage estimates from a value head.

Each token's reward is −β × KL to the reference, and the last trained token also earns the
episode's reward (arXiv 1909.08593). Axes: N episodes, and C sampled tokens in the order of turns.
"""

from dataclasses import replace

import numpy as np

from grpojax import advantages, losses
from grpojax.algorithms.algorithm import Algorithm, Credit, Outcomes, width_for
from grpojax.config.schema import Config
from grpojax.learner.sample import TrainingSample
from grpojax.types import Episode


class ActorCritic(Algorithm):
    """Every token gets an advantage of its own, and a return for the value head to learn."""

    @classmethod
    def metric_names(cls, config: Config) -> list[str]:
        """List what `credit` and `observe` report."""
        return [*super().metric_names(config), "value/mean", "value/explained_variance"]

    def assign(self, samples: list[TrainingSample], outcomes: Outcomes) -> Credit:
        """Give the samples their advantages and returns."""
        algorithm, samples, metrics = self.config.algorithm, self.scored(samples), {}
        episodes = outcomes.episodes
        width = width_for(max(e.own_tokens for e in episodes), self.config.rollout.max_new_tokens)
        places = [(n, columns) for n, episode in enumerate(episodes) for columns in _order(episode)]
        sampled = [branch.sampled for episode in episodes for branch in episode.branches]

        def table(field: str, dtype: type = np.float32) -> np.ndarray:
            found: np.ndarray = np.zeros((len(outcomes.valid_N), width), dtype)
            for sample, place, own in zip(samples, places, sampled, strict=True):
                found[place] = 0 if sample.skipped else getattr(sample, field)[own]
            return found

        mask_NC, values_NC = table("trained", bool), table("old_values")
        is_last_NC = mask_NC & (mask_NC[:, ::-1].cumsum(axis=1)[:, ::-1] == 1)
        rewards_NC = is_last_NC * outcomes.rewards_N[:, None]
        if algorithm.kl_coef:
            pair = (table(field) * mask_NC for field in ("old_logprobs", "reference_logprobs"))
            kl_NC = np.asarray(losses.KL_ESTIMATORS[algorithm.kl_estimator](*pair))
            rewards_NC -= self.kl_coef * kl_NC
            metrics["kl"] = float(kl_NC.sum() / max(mask_NC.sum(), 1))
        estimates_NC, targets_NC = advantages.gae(
            rewards_NC, values_NC, mask_NC, gamma=algorithm.gamma, lam=algorithm.lam
        )
        if algorithm.scale == "batch":
            estimates_NC = advantages.whiten(estimates_NC, mask_NC)
        advantages_NC, returns_NC = np.asarray(estimates_NC), np.asarray(targets_NC)
        if mask_NC.any():
            values, returns = values_NC[mask_NC], returns_NC[mask_NC]
            unexplained = (returns - values).var() / (returns.var() + 1e-8)
            metrics["value/mean"] = float(values.mean())
            metrics["value/explained_variance"] = float(1 - unexplained)

        for n, (place, own) in enumerate(zip(places, sampled, strict=True)):
            both = np.zeros((2, len(own)), np.float32)
            both[:, own] = advantages_NC[place], returns_NC[place]
            samples[n] = replace(samples[n], advantages=both[0], returns=both[1])
        # A value head compares each episode with all the others.
        rewards = outcomes.rewards_N[outcomes.valid_N]
        return Credit(samples, bool(mask_NC.any()) and not advantages.is_tie(rewards), metrics)


def _order(episode: Episode) -> list[np.ndarray]:
    """Give each branch the places of its sampled tokens among all that the episode sampled.

    A parent says a b, its sub-agent x, and the parent c. The places are 0 1 3 for the parent and 2
    for the sub-agent. So the reward goes to c, and reaches b by way of x.
    """
    if len(episode.branches) == 1:
        return [np.arange(np.count_nonzero(episode.branches[0].sampled))]
    turns = [
        np.repeat(branch.turn_numbers, np.diff([0, *branch.turn_ends]))[branch.sampled]
        for branch in episode.branches
    ]
    places = np.concatenate(turns).argsort(kind="stable").argsort()
    return np.split(places, np.cumsum([len(own) for own in turns])[:-1])
