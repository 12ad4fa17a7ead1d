"""How many prompts to draw, and which groups a step may take, as pure functions of counts.

A group is due at the last step that may still train on its oldest token. Groups are trained in the
order of their draws as far as they are finished, so it is enough to start no more than the steps
up to their due one can take, and to wait whenever a step would leave too many behind.
"""

import math
from collections.abc import Sequence

_MEMORY = 0.5
"""The weight that the share of informative groups gives to the steps before the last."""


def due_step(version: int, max_staleness: int) -> int:
    """Give the last step that may train on a token of this policy version."""
    return version + 1 + max_staleness


def can_wait(due_steps: Sequence[int], step: int, per_step: int) -> bool:
    """Tell whether the steps after `step` can take groups with these due steps in time."""
    return all(due > step + place // per_step for place, due in enumerate(sorted(due_steps)))


def draws_for(groups: int, share: float) -> int:
    """Give the fewest draws whose informative ones are a standard deviation above `groups`."""
    spread = math.sqrt(share * (1 - share))
    root = (spread + math.sqrt(spread**2 + 4 * share * groups)) / (2 * share)
    return math.ceil(root**2 - 1e-9)


def updated_share(share: float | None, informative: int, drawn: int) -> float | None:
    """Take one step's counts into the recent share of informative groups."""
    if not drawn:
        return share
    latest = max(informative, 0.5) / drawn
    return latest if share is None else _MEMORY * share + (1 - _MEMORY) * latest
