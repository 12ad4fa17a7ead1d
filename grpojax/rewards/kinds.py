"""From an entry of `rewards` to a function, a judge or a reward model."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from grpojax.config.schema import Config
from grpojax.config.sections import RewardConfig
from grpojax.rewards.code.reward import CodeReward
from grpojax.rewards.conventions import Reward
from grpojax.rewards.gym import GymReward
from grpojax.rewards.judge import Judge


class ModelReward(Reward):
    """Stands for a reward model. That runs on the trainer's devices, and the runner is told."""

    def __init__(self, config: RewardConfig) -> None:
        super().__init__(config, lambda: None)
        of_its_run = re.sub(r"/checkpoints/\d+$", "", config.reference)
        self.name = config.name or Path(of_its_run).name

    @property
    def counts(self) -> list[str]:
        """It counts the texts that it cuts, if it may."""
        return ["cut"] if self.config.overlong == "cut" else []


def reward_of(config: Config, number: int, given: Callable[..., Any] | None = None) -> Reward:
    """Load a config's reward. `given` is its function, if that was passed from Python."""
    entry = config.rewards[number]
    if entry.model:
        return ModelReward(entry)
    if entry.function == "judge":
        return Judge(entry, config.data.system_prompt)
    if entry.function == "code":
        return CodeReward(entry)
    if entry.function == "reasoning_gym":
        return GymReward(entry)
    return Reward(entry, given)
