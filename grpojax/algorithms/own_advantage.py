"""Calling `algorithm.advantage`. Axes: N episodes of a full batch, C tokens up to the limit."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from grpojax.advantages import is_tie
from grpojax.algorithms.algorithm import Outcomes, width_for
from grpojax.config.own_function import OwnFunction
from grpojax.config.schema import Config
from grpojax.errors import RunFailure
from grpojax.runtime.masking import describe
from grpojax.runtime.plain_data import copied
from grpojax.types import Episode

_USUAL = "rewards", "group_ids", "valid"
_COSTLY = "lengths", "function_rewards", "rows", "completions", "completion_mask"


class OwnAdvantage:
    """The user's function, which gives a number for each completion or for each token."""

    def __init__(self, config: Config) -> None:
        assert config.algorithm.advantage
        self._config = config
        self._function = OwnFunction(
            config.algorithm.advantage, "algorithm.advantage", _USUAL, _COSTLY
        )

    def __call__(self, outcomes: Outcomes) -> list[np.ndarray]:
        """Give the advantages of each completion's tokens. An invalid one's are 0."""
        episodes = outcomes.episodes
        offered = self._offered(outcomes, episodes)
        try:
            given = self._function(**offered)
        except Exception as error:
            raise RunFailure(f"algorithm.advantage failed: {describe(error)}") from error
        try:
            found = self._by_token(given, outcomes.valid_N, episodes)
        except (TypeError, ValueError) as error:
            raise RunFailure(
                "algorithm.advantage must return one number for each reward, or one for each "
                f"token of each completion: {error}"
            ) from None
        if not all(np.isfinite(one).all() for one in found):
            raise RunFailure("algorithm.advantage returned NaN or infinity.")
        algorithm = self._config.algorithm
        if (
            algorithm.objective == "sequence_clip"
            and not algorithm.loss
            and any(np.ptp(one) for one in found if len(one))
        ):
            raise RunFailure("algorithm.objective: sequence_clip needs one advantage a sequence.")
        return found

    def _offered(self, outcomes: Outcomes, episodes: Sequence[Episode]) -> dict[str, Any]:
        spare = len(outcomes.valid_N) - len(episodes)
        rows = [group.prompt.row for group in outcomes.groups for _ in group.episodes]
        makers: dict[str, Callable[[], Any]] = {
            "rewards": lambda: _with_even_ties(outcomes),
            "group_ids": outcomes.group_N.copy,
            "valid": outcomes.valid_N.copy,
            "lengths": lambda: np.array([len(e.ids) for e in episodes] + [0] * spare, np.int32),
            "function_rewards": lambda: {
                name: np.array(
                    [e.score.rewards.get(name) for e in episodes] + [None] * spare, np.float32
                )
                for name in dict.fromkeys(name for e in episodes for name in e.score.rewards)
            },
            "rows": lambda: copied([row.columns for row in rows] + [rows[-1].columns] * spare),
            "completions": lambda: [e.text for e in episodes] + [""] * spare,
            "completion_mask": lambda: _sampled(outcomes, self._config.rollout.max_new_tokens),
        }
        return {name: make() for name, make in makers.items() if self._function.wants(name)}

    def _by_token(
        self, given: Any, valid_N: np.ndarray, episodes: Sequence[Episode]
    ) -> list[np.ndarray]:
        is_list = isinstance(given, list | tuple)
        if not is_list:
            given = np.asarray(given, np.float32)
        if is_list and all(np.ndim(one) == 0 for one in given):
            given, is_list = np.asarray(given, np.float32), False
        if not is_list and given.size == len(valid_N):
            given = given.reshape(-1)
        if len(given) != len(valid_N):
            raise ValueError(f"it gave {len(given)} entries for {len(valid_N)} completions.")
        found = []
        for values, is_valid, episode in zip(given, valid_N, episodes, strict=False):
            values, length = np.asarray(values if is_valid else 0, np.float32), len(episode.ids)
            if values.ndim > 1 or (values.ndim and len(values) < length):
                raise ValueError(f"it gave the shape {values.shape} for {length} tokens.")
            found.append(values[:length] if values.ndim else np.broadcast_to(values, length))
        return found


def _sampled(outcomes: Outcomes, limit: int) -> np.ndarray:
    width = width_for(max(len(episode.ids) for episode in outcomes.episodes), limit)
    sampled_NC = np.zeros((len(outcomes.valid_N), width), bool)
    for line, episode in zip(sampled_NC, outcomes.episodes, strict=False):
        line[: len(episode.ids)] = np.concatenate([branch.sampled for branch in episode.branches])
    return sampled_NC


def _with_even_ties(outcomes: Outcomes) -> np.ndarray:
    """Make rewards that differ only by rounding equal, since the function may divide by that."""
    rewards_N = outcomes.rewards_N.copy()
    for number in range(len(outcomes.groups)):
        members_N = outcomes.valid_N & (outcomes.group_N == number)
        if is_tie(own := rewards_N[members_N]):
            rewards_N[members_N] = own[:1]
    return rewards_N
