"""Scoring the held-out rows with the weights that the engine has."""

import statistics
from collections.abc import Mapping, Sequence

from grpojax.rewards.summary import require_figure, summarize
from grpojax.rollout.scorer import Play, Scorer
from grpojax.types import Group, Prompt


def validate(
    prompts: Sequence[Prompt],
    play: Play,
    scorer: Scorer,
    step: int,
    pass_reward: str | None,
    source_weights: Mapping[str, float],
) -> tuple[list[Group], dict[str, float]]:
    """Sample each prompt, with seeds that training never uses. `pass_reward` is the config's."""
    groups = play([Group(-number, prompt) for number, prompt in enumerate(prompts, 1)], step)()
    groups, logged = scorer.scored(groups, step)
    scores = [one.score for group in groups for one in group.episodes if not one.has_failed]
    if pass_reward:
        require_figure("validation.pass_reward", pass_reward, scores)
    metrics = logged | summarize(groups, scorer.pass_reward)
    weights = {f"{name}/reward": x for name, x in source_weights.items()}
    if weights and weights.keys() <= metrics.keys():
        metrics["reward"] = statistics.fmean(
            [metrics[name] for name in weights], list(weights.values())
        )
    named = {f"validation/{name}": value for name, value in metrics.items()}
    return groups, {"step": step, **named}
