"""What a run asks of its engine in training and in validation. The JAX engine compiles for each."""

from grpojax.engines.engine import SamplingSettings
from grpojax.placement.memory import MemoryPlan


def for_training(memory_plan: MemoryPlan) -> SamplingSettings:
    """Size a round of the training prompts."""
    rollout, engine = memory_plan.config.rollout, memory_plan.engine
    shape = rollout.max_new_tokens, memory_plan.prompt_tokens
    return SamplingSettings(
        *shape,
        groups=engine.cached_groups(engine.round_groups, rollout.group_size, *shape),
        group_size=rollout.group_size,
        temperature=rollout.temperature,
        top_p=rollout.top_p,
        top_k=rollout.most_candidates,
        unstacked=memory_plan.unstacks(),
        set_width=memory_plan.set_width,
    )


def for_validation(memory_plan: MemoryPlan, rows: int, prompt_tokens: int) -> SamplingSettings:
    """Size a validation on so many rows, of which the longest has `prompt_tokens`."""
    config = memory_plan.config.validation
    shape = config.max_new_tokens or memory_plan.config.rollout.max_new_tokens, prompt_tokens
    return SamplingSettings(
        *shape,
        groups=memory_plan.engine.cached_groups(rows, config.samples, *shape),
        group_size=config.samples,
        temperature=config.temperature,
        top_p=config.top_p,
        top_k=config.top_k,
    )
