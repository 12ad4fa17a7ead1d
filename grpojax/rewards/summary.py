"""The metrics of scored groups, under TRL's names."""

import statistics
from collections.abc import Callable, Iterable, Sequence

from grpojax.metrics import means
from grpojax.samples import Completion, Group

_OF_COMPLETIONS: dict[str, Callable[[Completion], object]] = {
    "reward": lambda completion: completion.reward,
    "completions/mean_length": lambda completion: len(completion.ids),
    "completions/clipped_ratio": lambda completion: completion.finish_reason == "length",
    "completions/invalid_ratio": lambda completion: completion.reward is None,
}


def metric_names(functions: Iterable[str]) -> list[str]:
    """List a summary's names, apart from the extras that reward functions report."""
    own = (f"rewards/{name}/mean" for name in functions)
    return [*_OF_COMPLETIONS, *own, "frac_reward_zero_std", "reward_std"]


def summarize(groups: Sequence[Group]) -> dict[str, float]:
    """Average over all completions. Extras come first, so that none can hide one of our names."""
    completions = [completion for group in groups for completion in group.completions]
    valid = [[c.reward for c in group.completions if c.reward is not None] for group in groups]
    everything = [reward for rewards in valid for reward in rewards]
    pairs: list[tuple[str, object]] = []
    for completion in completions:
        pairs += [(f"rewards/{name}/mean", score) for name, score in completion.rewards.items()]
        pairs += [(name, read(completion)) for name, read in _OF_COMPLETIONS.items()]
    pairs += [("frac_reward_zero_std", len(set(rewards)) < 2) for rewards in valid]
    pairs.append(("reward_std", statistics.stdev(everything) if len(everything) > 1 else 0.0))
    return means(pair for c in completions for pair in c.extras.items()) | means(pairs)
