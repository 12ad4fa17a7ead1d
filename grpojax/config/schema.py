"""A whole run's config: its sections, with the preset applied and the rules checked."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, model_validator

from grpojax.config import rules
from grpojax.config.environment import EnvironmentConfig
from grpojax.config.presets import PRESETS
from grpojax.config.sections import (
    AlgorithmConfig,
    CheckpointConfig,
    ClusterConfig,
    DataConfig,
    FunctionConfig,
    ModelConfig,
    RewardConfig,
    RolloutConfig,
    RunConfig,
    Section,
    TrainConfig,
    ValidationConfig,
)


class Config(Section):
    """A whole run. Build one from dictionaries: `Config(model={"name": ...}, data={...})`."""

    run: RunConfig = RunConfig()
    model: ModelConfig
    data: DataConfig
    environment: EnvironmentConfig = EnvironmentConfig()
    rewards: list[RewardConfig] = Field([RewardConfig(function="gsm8k")])
    callbacks: list[str | FunctionConfig] = Field([])
    """Functions called after each step and validation: `file.py:function` or `{function, args}`."""
    algorithm: AlgorithmConfig = AlgorithmConfig()
    rollout: RolloutConfig = RolloutConfig()
    train: TrainConfig = TrainConfig()
    validation: ValidationConfig = ValidationConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    cluster: ClusterConfig = ClusterConfig()

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, tree: Any) -> Any:
        algorithm = tree.get("algorithm") if isinstance(tree, Mapping) else None
        if not isinstance(algorithm, Mapping):
            return tree
        filled = dict(tree)
        for section, keys in PRESETS.get(str(algorithm.get("name")), {}).items():
            if isinstance(given := tree.get(section, {}), Mapping):
                filled[section] = {**keys, **given}
        return filled

    @model_validator(mode="before")
    @classmethod
    def _leave_out_what_is_not_needed(cls, tree: Any) -> Any:
        """An environment may bring its own prompts and reward, and two presets need no reward."""
        if not isinstance(tree, Mapping):
            return tree
        has_factory = bool(_key(tree.get("environment"), "factory"))
        if has_factory or _key(tree.get("algorithm"), "name") in ("sft", "distill"):
            tree = {"rewards": [], **tree}
        if has_factory and isinstance(data := tree.get("data", {}), Mapping):
            tree = {**tree, "data": {"train": {"task": "blank"}, **data}}
        return tree

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        reasons = [
            *rules.of_algorithm(self.algorithm, self.rollout, self.train),
            *rules.of_teacher(self.algorithm),
            *rules.of_rewards(self.rewards),
            *rules.of_episodes(self.environment, self.algorithm, self.rollout, self.rewards),
            *rules.of_the_rest(self.model, self.rollout, self.train, self.cluster),
        ]
        if reasons:
            raise ValueError("\n".join(reasons))
        return self

    def changed(self, section: str, **keys: Any) -> Self:
        """Copy the config with some keys of one section replaced, unchecked."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=keys)})


def _key(section: Any, name: str) -> Any:
    return section.get(name) if isinstance(section, Mapping) else getattr(section, name, None)
