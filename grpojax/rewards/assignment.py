"""Which reward functions a row gets, what they are called, and which of them decides a pass."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from grpojax.config.schema import Config
from grpojax.errors import Refusal
from grpojax.rewards.conventions import Reward
from grpojax.runtime.views import View
from grpojax.types import Row


def reward_names(rewards: Sequence[Reward]) -> list[str]:
    """Name each function, numbering those that share a name."""
    seen: Counter[str] = Counter()
    names = []
    for reward in rewards:
        seen[reward.name] += 1
        count = seen[reward.name]
        names.append(reward.name if count == 1 else f"{reward.name}_{count}")
    return names


def names_for(rewards: Sequence[Reward], row: Row) -> list[str]:
    """Name the functions that score a row."""
    named = zip(reward_names(rewards), rewards, strict=True)
    return [name for name, reward in named if reward.applies_to(row)]


def pass_reward(rewards: Sequence[Reward], chosen: str | None, row: Row) -> str:
    """Give the `chosen` name, unless that function leaves the row out. Then give its first.

    Under distill a row may have no reward, and then the name is empty.
    """
    own = names_for(rewards, row) or [""]
    return chosen if chosen and (chosen in own or chosen not in reward_names(rewards)) else own[0]


def examples(rows: Sequence[Row]) -> list[Row]:
    """Give the first row of each kind that may have rewards of its own."""
    kinds = {(row.source, str(row.columns.get("environment"))): row for row in reversed(rows)}
    return list(kinds.values())


def check_rewards(
    config: Config, rewards: Sequence[Reward], rows: Sequence[Row], trains: bool = True
) -> None:
    """Refuse a source that is named in vain, a row that nothing scores, or a function's misfit."""
    are_needed = config.algorithm.uses_rewards or not trains
    summed = [reward for reward in rewards if reward.is_summed]
    if are_needed and not summed:
        raise Refusal(
            "Nothing scores the completions. Name a function in `rewards`, or give an environment "
            "a method `reward` (in TRL's kind, `get_reward`)."
        )
    kinds = examples(rows)
    sources = {row.source for row in kinds}
    for reward in rewards:
        unknown = [name for name in reward.config.sources or () if name not in sources]
        if unknown and trains:
            raise Refusal(
                f"rewards: {reward.name} is for the source {unknown[0]!r}, but the data has "
                f"{', '.join(sorted(filter(None, sources))) or 'no named source'}."
            )
        if reward.needs_instances and config.environment.factory and config.rollout.is_sliced:
            raise Refusal(
                f"rewards: {reward.name} takes `environments`, which no checkpoint can hold. Give "
                "the environment a method `reward` instead, or unset rollout.slice_tokens."
            )
        own = rows
        if not all(map(reward.applies_to, kinds)):
            own = View.of(rows).picked(np.flatnonzero(list(map(reward.applies_to, rows))))
        if own:
            reward.check(own, bool(config.environment.factory))
    for row in kinds:
        if are_needed and not names_for(summed, row):
            raise Refusal(
                f"{row.origin}: no reward is for this row, whose source is "
                f"{row.source or 'unnamed'}. Add the source's name to a reward's `sources`."
            )
