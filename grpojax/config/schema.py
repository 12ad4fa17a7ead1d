"""A whole run's config: its sections, with the preset applied and the rules checked."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, model_validator

from grpojax.config import rules
from grpojax.config.algorithm import ON_GIVEN_ANSWERS, AlgorithmConfig
from grpojax.config.environment import EnvironmentConfig
from grpojax.config.presets import PRESETS
from grpojax.config.sections import (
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
from grpojax.errors import Refusal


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
        """An environment may bring its own prompts and reward, and some presets need no reward."""
        if not isinstance(tree, Mapping):
            return tree
        has_task = any(_key(tree.get("environment"), k) for k in ("factory", "openenv", "agent"))
        if has_task or _key(tree.get("algorithm"), "name") in (
            *ON_GIVEN_ANSWERS.values(),
            "distill",
        ):
            tree = {"rewards": [], **tree}
        if has_task and isinstance(data := tree.get("data", {}), Mapping):
            tree = {**tree, "data": {"train": {"task": "blank"}, **data}}
        if _key(tree.get("run"), "own_loop") and isinstance(data := tree.get("data", {}), Mapping):
            tree = {"rewards": [], **tree, "data": {"train": None, **data}}
        return tree

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        of_our_loop = [
            *rules.of_algorithm(self.algorithm, self.rollout, self.train),
            *rules.of_teacher(self.algorithm),
            *rules.of_rewards(self.rewards),
            *rules.of_episodes(self.environment, self.algorithm, self.rollout, self.rewards),
        ]
        reasons = [
            *([] if self.run.own_loop else of_our_loop),
            *rules.of_the_rest(self.model, self.rollout, self.train, self.cluster),
        ]
        if reasons:
            raise ValueError("\n".join(reasons))
        return self

    def changed(self, section: str, **keys: Any) -> Self:
        """Copy the config with some keys of one section replaced, unchecked."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=keys)})


def check_preset(config: Config) -> None:
    """Refuse keys that turn a whole preset back into grpo, as an edited stored config's do."""
    name = config.algorithm.name
    preset = PRESETS[name].get("algorithm", {})
    if preset and all(getattr(config.algorithm, k) == default_of("algorithm", k) for k in preset):
        keys = ", ".join(f"algorithm.{key}" for key in preset)
        raise Refusal(
            f"algorithm.name is {name}, but the config's own {keys} would undo all of that preset. "
            "Remove those keys, or name the preset in an override."
        )


def default_of(section: str, key: str, preset: str = "grpo") -> Any:
    """Give the value that a key has under a preset, unless it is set."""
    usual = getattr(Config.model_fields[section].default, key)
    return PRESETS.get(preset, {}).get(section, {}).get(key, usual)


def algorithm_in_words(config: Config) -> str:
    """Name the preset, and what the config changes of the choices that make presets differ."""
    if config.run.own_loop:
        return "your own loop"
    name, algorithm = config.algorithm.name, config.algorithm
    keys = {key for preset in PRESETS.values() for key in preset.get("algorithm", {})}
    changes = [
        f"{key} {getattr(value, 'function', value)}"
        for key, value in algorithm
        if key in (*keys, "advantage", "loss") and value != default_of("algorithm", key, name)
    ]
    return f"{name} with {', '.join(changes)}" if changes else name


def _key(section: Any, name: str) -> Any:
    return section.get(name) if isinstance(section, Mapping) else getattr(section, name, None)
