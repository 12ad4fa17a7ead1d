"""Combinations of keys that make no sense, each with its reason."""

from collections.abc import Iterator, Sequence

from grpojax.config.algorithm import ON_GIVEN_ANSWERS, AlgorithmConfig
from grpojax.config.environment import EnvironmentConfig
from grpojax.config.sections import (
    ClusterConfig,
    ModelConfig,
    RewardConfig,
    RolloutConfig,
    TrainConfig,
)

_CLIPPED = "clip", "sequence_clip"


def of_the_rest(
    model: ModelConfig, rollout: RolloutConfig, train: TrainConfig, cluster: ClusterConfig
) -> Iterator[str]:
    """Yield a message for each broken rule that does not involve the algorithm."""
    if train.steps and train.epochs:
        yield "train.steps and train.epochs are both set. Set one of them."
    if train.warmup_steps and train.warmup_ratio:
        yield "train.warmup_steps and train.warmup_ratio are both set. Set one of them."
    if train.minibatches > rollout.prompts_per_step:
        yield (
            f"train.minibatches is {train.minibatches}, but a minibatch holds whole groups and a "
            f"step has {rollout.prompts_per_step} (rollout.prompts_per_step)."
        )
    if (rounds := rollout.rounds) > rollout.max_staleness + 1:
        yield (
            f"A completion of {rollout.max_new_tokens} tokens takes {rounds} slices, so its first "
            f"would be older than rollout.max_staleness allows. Set rollout.max_staleness="
            f"{rounds - 1} or rollout.slice_tokens={rollout.least_slice}."
        )
    if rollout.offload is True and rollout.sleep is False:
        yield "rollout.offload makes room for an engine that sleeps, so leave rollout.sleep on."
    if rollout.kv_cache != "auto" and "kv_cache_dtype" in rollout.vllm:
        yield "rollout.kv_cache and rollout.vllm.kv_cache_dtype are both set. Set the first."
    if not model.freeze_vision and model.lora:
        yield "model.freeze_vision: false trains the whole tower, which model.lora cannot hold."
    if not model.freeze_vision and model.vision is False:
        yield "model.freeze_vision: false trains the tower, which model.vision: false leaves out."
    if model.quantize and not model.lora:
        yield (
            "model.quantize needs model.lora: 4-bit weights are frozen, so only adapters can learn."
        )
    together = cluster.coordinator, cluster.processes, cluster.process_id
    if 0 < together.count(None) < 3 and cluster.processes != 1:
        yield "cluster.coordinator, cluster.processes and cluster.process_id go together."
    elif (cluster.process_id or 0) >= (cluster.processes or 1):
        yield "cluster.process_id counts from 0 and must be below cluster.processes."


def of_episodes(
    environment: EnvironmentConfig,
    algorithm: AlgorithmConfig,
    rollout: RolloutConfig,
    rewards: Sequence[RewardConfig],
) -> Iterator[str]:
    """Yield a message for each setting that does not go with an environment, or with none."""
    if algorithm.uses_rewards and not (rewards or environment.is_set):
        yield "rewards is empty. Name at least one function."
    if algorithm.dynamic_sampling and not (rewards or environment.is_set):
        yield "algorithm.dynamic_sampling compares rewards, and there are none."
    has_groups = rollout.group_size > 1 and not algorithm.is_supervised
    if algorithm.draw_by_difficulty and not (has_groups and (rewards or environment.is_set)):
        yield (
            "algorithm.draw_by_difficulty compares the rewards within a sampled group, so it needs "
            "rewards, and a rollout.group_size of 2 or more."
        )
    if algorithm.teacher_context and (environment.agent or environment.history == "template"):
        yield (
            "algorithm.teacher_context is added to a row's prompt, and with environment.agent or "
            "environment.history: template, turns have prompts of their own."
        )
    if environment.max_episodes == 1 and rollout.is_sliced:
        yield "With rollout.slice_tokens, environment.max_episodes must be 2 or more."


def of_rewards(rewards: Sequence[RewardConfig]) -> Iterator[str]:
    """Yield a message for each key that does not go with a reward's kind."""
    for number, reward in enumerate(rewards):
        if bool(reward.function) == bool(reward.model):
            yield f"rewards.{number} needs either `function` or `model`."
        if reward.model:
            unfit = ["args", "factory", "as_messages", "workers"]
        elif reward.function == "judge":
            unfit = ["revision", "overlong", "factory", "workers"]
        else:
            unfit = ["revision", "overlong"]
        for key in unfit:
            if getattr(reward, key) != RewardConfig.model_fields[key].default:
                yield f"rewards.{number}.{key} does not apply to {reward.reference}."


def of_teacher(algorithm: AlgorithmConfig) -> Iterator[str]:
    """Yield a message for each setting that lacks a teacher, or that one cannot work with."""
    distills = algorithm.baseline == "teacher"
    if distills and not (algorithm.teacher and algorithm.teacher_coef):
        yield "distill needs algorithm.teacher, and an algorithm.teacher_coef above 0."
    for key in ("teacher_revision", "teacher_quantize"):
        if getattr(algorithm, key) and not algorithm.teacher:
            yield f"algorithm.{key} needs algorithm.teacher."
        elif getattr(algorithm, key) and algorithm.teacher == "self":
            yield f"algorithm.{key} does not apply to `self`, which is the policy as it is."
    if (algorithm.teacher == "self") != bool(algorithm.teacher_context):
        yield (
            "algorithm.teacher: self and algorithm.teacher_context go together. The policy can "
            "teach itself only by what that column tells it."
        )
    if algorithm.teacher and algorithm.is_supervised:
        yield f"A teacher scores what the policy samples, and {algorithm.kind} samples nothing."
    for key in ("advantage", "overlong_buffer"):
        if distills and getattr(algorithm, key):
            yield (
                f"algorithm.{key} does not apply to distill, where rewards give no credit. For "
                "both, keep algorithm.teacher and set algorithm.name: grpo."
            )


def of_algorithm(
    algorithm: AlgorithmConfig, rollout: RolloutConfig, train: TrainConfig
) -> Iterator[str]:
    """Yield a message for each setting that the algorithm cannot work with."""
    has_critic = algorithm.has_critic
    yield from _of_given_answers(algorithm)
    if (
        rollout.group_size == 1
        and algorithm.uses_rewards
        and not (has_critic or algorithm.advantage)
    ):
        yield (
            f"rollout.group_size is 1, so algorithm.baseline {algorithm.baseline} has nothing to "
            "compare with. Use 2 or more, or algorithm.name: ppo."
        )
    elif rollout.group_size == 1 and algorithm.dynamic_sampling:
        yield "algorithm.dynamic_sampling would drop every group, as rollout.group_size is 1."
    if has_critic and algorithm.scale == "group":
        yield (
            "algorithm.scale: group does not apply to a value head's advantages. Use batch or none."
        )
    if algorithm.scale == "each_reward" and algorithm.baseline != "group_mean":
        yield "algorithm.scale: each_reward needs algorithm.baseline: group_mean."
    if has_critic and algorithm.advantage:
        yield "algorithm.advantage replaces the baseline, so algorithm.baseline cannot be value."
    if has_critic and algorithm.objective == "sequence_clip":
        yield (
            "algorithm.objective: sequence_clip needs one advantage a sequence, not a value head's."
        )
    if algorithm.kl_estimator == "k1" and algorithm.kl_coef and not has_critic:
        yield (
            "algorithm.kl_estimator: k1 belongs only in rewards (algorithm.baseline: value); as a "
            "loss its expected gradient is zero. Use k2 or k3."
        )
    if algorithm.dual_clip and (algorithm.loss or algorithm.objective not in _CLIPPED):
        yield "algorithm.dual_clip applies only to the objectives clip and sequence_clip."
    if algorithm.objective == "rltt" and train.passes * train.minibatches > 1:
        yield (
            "algorithm.objective: rltt has no ratio, so train.passes and train.minibatches must "
            "be 1."
        )
    if algorithm.overlong_buffer != "auto" and algorithm.overlong_buffer > rollout.max_new_tokens:
        yield "algorithm.overlong_buffer cannot exceed rollout.max_new_tokens."
    if algorithm.entropy_target and algorithm.entropy_coef > algorithm.entropy_coef_max:
        yield "algorithm.entropy_coef cannot start above algorithm.entropy_coef_max."
    yield from _of_importance(algorithm, rollout)


def _of_given_answers(algorithm: AlgorithmConfig) -> Iterator[str]:
    kind = algorithm.kind
    if algorithm.is_supervised != (algorithm.objective in ON_GIVEN_ANSWERS):
        yield (
            "algorithm.baseline: none and algorithm.objective: cross_entropy go together, as sft. "
            "The objectives dpo and reward_model need that baseline too."
        )
    for key in ("advantage", "dynamic_sampling", "dual_clip", "mask_truncated", "overlong_buffer"):
        if algorithm.is_supervised and getattr(algorithm, key):
            yield f"algorithm.{key} does not apply to {kind}, which has no rewards."
    for key in ("kl_coef", "entropy_coef", "entropy_target", "loss"):
        if algorithm.has_pairs and getattr(algorithm, key):
            yield f"algorithm.{key} does not apply to {kind}, whose loss is that of whole pairs."
    if algorithm.has_pairs and algorithm.aggregation != "sequence_mean":
        yield f"{kind} averages over pairs, so leave algorithm.aggregation at sequence_mean."
    if kind != "dpo" and algorithm.beta != AlgorithmConfig().beta:
        yield "algorithm.beta is dpo's. What TRL's GRPO calls beta is algorithm.kl_coef here."


def _of_importance(algorithm: AlgorithmConfig, rollout: RolloutConfig) -> Iterator[str]:
    mask, level = algorithm.importance_mask, algorithm.importance_level
    if mask and mask[0] >= mask[1]:
        yield "algorithm.importance_mask is [low, high], so its first number must be the smaller."
    if level != "token" and not (algorithm.importance_cap or mask or algorithm.is_supervised):
        yield f"algorithm.importance_level: {level} needs algorithm.importance_cap or its mask."
    # A user's loss may make its own weights, of `engine_logprobs`.
    is_uncorrected = not (algorithm.is_weighted or algorithm.loss or algorithm.is_supervised)
    if rollout.max_staleness and is_uncorrected:
        yield (
            "rollout.max_staleness needs importance correction; leave algorithm.importance_cap on."
        )
    if rollout.kv_cache == "fp8" and is_uncorrected:
        yield "rollout.kv_cache: fp8 needs importance weights; leave algorithm.importance_cap on."
