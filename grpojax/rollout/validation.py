"""Scoring the held-out rows with the weights that the engine has."""

from collections.abc import Iterable

from grpojax.engines.engine import SamplingSettings
from grpojax.metrics import means
from grpojax.planning.plan import Plan
from grpojax.rewards.summary import summarize
from grpojax.rollout.driver import Driver
from grpojax.samples import Group


def metric_names(plan: Plan, of_rewards: Iterable[str]) -> list[str]:
    """List what a validation reports, given the names in a summary of rewards."""
    sources = {row.columns.get("data_source") for row in plan.validation.rows}
    names = [*of_rewards, *(f"{source}/reward" for source in sources if source)]
    return [f"validation/{name}" for name in names if plan.validation]


def validate(plan: Plan, driver: Driver, step: int) -> tuple[list[Group], dict[str, float]]:
    """Sample each distinct validation row, with random keys that training never uses."""
    config = plan.config.validation
    prompts = list({prompt.row.id: prompt for prompt in plan.validation}.values())
    new_tokens = config.max_new_tokens or plan.config.rollout.max_new_tokens
    shape = new_tokens, max(len(prompt.ids) for prompt in prompts)
    wave = plan.memory_plan.wave(len(prompts), config.samples, *shape)
    sampling = SamplingSettings(*shape, wave, config.temperature, config.top_p, config.top_k)
    with driver.engines_turn(), driver.meters("validation"):
        draws = [(-number, prompt) for number, prompt in enumerate(prompts, 1)]
        groups, logged = driver.finish(driver.start(draws, config.samples, sampling), step)
    metrics = logged | summarize(groups)
    metrics |= means(
        (f"{source}/reward", completion.reward)
        for group in groups
        if (source := group.prompt.row.columns.get("data_source"))
        for completion in group.completions
    )
    named = {f"validation/{name}": value for name, value in metrics.items()}
    return groups, {"step": step, **named}
