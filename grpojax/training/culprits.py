"""Finding the samples behind a gradient that is not finite."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from grpojax.learner.learner import Learner, NotFinite
from grpojax.learner.loss import Loss
from grpojax.learner.sample import TrainingSample
from grpojax.runtime.text import ends_of
from grpojax.types import Group

_NAMED, _SHOWN_CHARACTERS = 3, 200


@contextmanager
def named(
    learner: Learner,
    samples: Sequence[TrainingSample],
    loss: Loss,
    groups: Sequence[Group],
    by_episode: bool,
) -> Iterator[None]:
    """Have an update that fails on these samples say which of them are enough to cause it."""
    try:
        yield
    except NotFinite as failure:
        found = narrowed(samples, partial(learner.has_finite_gradient, loss=loss), by_episode)
        raise NotFinite(f"{failure} {described(found, groups)}") from None


def narrowed(
    samples: Sequence[TrainingSample],
    is_finite: Callable[[list[TrainingSample]], bool],
    by_episode: bool,
) -> list[TrainingSample]:
    """Halve the episodes, or else the groups, for as long as one half is bad by itself.

    That costs at most two more gradients of the whole, since the halves shrink.
    """
    units: dict[Hashable, list[TrainingSample]] = defaultdict(list)
    for sample in (one for one in samples if not one.skipped):
        units[sample.episode_key if by_episode else sample.prefix_id].append(sample)

    def joined(keys: Sequence[Hashable]) -> list[TrainingSample]:
        return [sample for key in keys for sample in units[key]]

    keys = list(units)
    while middle := len(keys) // 2:
        halves = keys[:middle], keys[middle:]
        if not (bad := next((half for half in halves if not is_finite(joined(half))), None)):
            break
        keys = bad
    return joined(keys)


def described(samples: Sequence[TrainingSample], groups: Sequence[Group]) -> str:
    """Name samples by their rows. Their step is not recorded, so this also shows their text."""
    members = [(group, n, one) for group in groups for n, one in enumerate(group.episodes)]
    lines: dict[str, None] = {}
    for sample in samples:
        line = f"\n  {groups[sample.prefix_id].prompt.row.origin}"
        if sample.episode is not None and members[sample.episode][2].reward is not None:
            _, number, episode = members[sample.episode]
            text = ends_of(episode.text, _SHOWN_CHARACTERS)
            line += f", completion {number}, with a reward of {episode.reward:.4g}: {text!r}"
        lines[line] = None
    more = f"\n  and {len(lines) - _NAMED} more" if len(lines) > _NAMED else ""
    return f"These samples are enough to cause it:{''.join(list(lines)[:_NAMED])}{more}"
