"""Rewards that an episode earns by itself: its environment's or agent's, and those of its calls."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from grpojax.config.sections import RewardConfig
from grpojax.rewards.conventions import Item, Position, Reward
from grpojax.rewards.output import RewardOutput
from grpojax.types import CALL_REWARDS, Row


class EarnedReward(Reward):
    """Reads its number from the transcript, so that it is logged like any other."""

    def __init__(self, name: str, applies: Callable[[Row], bool]) -> None:
        super().__init__(RewardConfig(function=name), lambda: None)
        self._applies, self.is_summed = applies, name != CALL_REWARDS

    def applies_to(self, row: Row) -> bool:
        """Tell whether this row's episodes earn it."""
        return self._applies(row)

    def __call__(self, items: Sequence[Item], position: Position) -> RewardOutput:
        """Give what each episode earned."""
        scores = [one.transcript.rewards[self.name] for _, one in items if one.transcript]
        return RewardOutput(scores, [{} for _ in items])


class AgentReward(EarnedReward):
    """What the user's agent returned, with any extras.

    An agent that died because the policy ran out of tokens or turns has returned nothing. It gets
    the lowest that its row got, and at most 0. Beside -1 and -3 that is -3: a plain 0 would pay
    the policy for rambling.
    """

    may_report = True

    def __init__(self) -> None:
        super().__init__("agent", lambda row: True)

    def __call__(self, items: Sequence[Item], position: Position) -> RewardOutput:
        """Give what each episode earned."""
        played = [(row.id, one.transcript) for row, one in items if one.transcript]
        lowest = defaultdict[str, float](float)
        for row, one in played:
            lowest[row] = min(lowest[row], one.rewards.get(self.name) or 0)
        scores = [one.rewards.get(self.name, lowest[row]) for row, one in played]
        output = RewardOutput(extras=[{} for _ in items])
        pairs = zip(played, scores, strict=True)
        output.take([{**one.extra_fields, "score": score} for (_, one), score in pairs])
        return output
