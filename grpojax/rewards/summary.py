"""The metrics of scored groups, under TRL's names, for all of them and for each source."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from grpojax.advantages import is_tie
from grpojax.rewards.assignment import examples, names_for
from grpojax.rewards.conventions import Reward
from grpojax.runtime.metrics import means, require
from grpojax.types import Episode, Group, Row, Score, Transcript

PassReward = Callable[[Row], str]
"""Names the reward that decides whether a row's completion passes, or none."""
_OF_COMPLETIONS: dict[str, Callable[[Episode], object]] = {
    "completions/mean_length": lambda episode: episode.own_tokens,
    "completions/clipped_ratio": lambda episode: episode.finish_reason == "length",
}
_MAX_LENGTH = "completions/max_length"
_OF_SCORES: dict[str, Callable[[Episode], object]] = {
    "reward": lambda episode: episode.reward,
    "completions/invalid_ratio": lambda episode: episode.reward is None,
}
_OF_EPISODES: dict[str, Callable[[Transcript], object]] = {
    "turns/mean": lambda transcript: transcript.turns,
    "tools/call_frequency": lambda transcript: transcript.calls,
}
FAILURE_RATIO = "environment/failure_ratio"
_OF_CALLS: dict[str, Callable[[Transcript], int]] = {
    "tools/failure_frequency": lambda transcript: transcript.failed_calls,
    "tools/cut_frequency": lambda transcript: transcript.cut_results,
}


def metric_names(
    rewards: Sequence[Reward], rows: Sequence[Row], size: int, has_episodes: bool
) -> list[str]:
    """List a summary's names for groups of `size`, apart from what reward functions report."""

    def of_functions(functions: Iterable[str]) -> list[str]:
        own = [f"rewards/{name}/{x}" for name in functions for x in ("mean", "frac_zero_std")]
        if own:
            own += [*_OF_SCORES, "pass@1", f"pass@{size}", "frac_reward_zero_std", "reward_std"]
        of_episodes = [*_OF_EPISODES, FAILURE_RATIO, *_OF_CALLS] if has_episodes else []
        return [*_OF_COMPLETIONS, _MAX_LENGTH, *of_episodes, *own]

    kinds = examples(rows)
    names = of_functions(name for row in kinds for name in names_for(rewards, row))
    for source in filter(None, dict.fromkeys(row.source for row in kinds)):
        own = of_functions(n for r in kinds if r.source == source for n in names_for(rewards, r))
        names += [f"{source}/{name}" for name in (*own, "share")]
    return names


def summarize(groups: Sequence[Group], pass_reward: PassReward) -> dict[str, float]:
    """Average over all completions, and under its name over each source's."""
    metrics: dict[str, float] = {}
    for source, own in by_source(groups).items():
        figures = _summary(own, pass_reward) | {"share": len(own) / len(groups)}
        metrics |= {f"{source}/{name}": value for name, value in figures.items()}
    return metrics | _summary(groups, pass_reward)


def by_source(groups: Iterable[Group]) -> dict[str, list[Group]]:
    """Sort the groups of rows that have a source."""
    found = defaultdict(list)
    for group in groups:
        if source := group.prompt.row.source:
            found[source].append(group)
    return dict(found)


def verdicts(group: Group, pass_reward: PassReward) -> list[tuple[Episode, bool]]:
    """Give each completion with whether it has 1 or more of the reward that decides.

    One without a score, such as a failed episode, is left out: it is no wrong answer.
    """
    name, found = pass_reward(group.prompt.row), []
    for episode in group.episodes:
        if (figure := episode.score.figure(name)) is not None:
            found.append((episode, figure >= 1 or is_tie([figure, 1])))
        elif episode.reward is not None and name not in episode.score.rewards:
            found.append((episode, False))  # A function reports this number only at times.
    return found


def require_figure(key: str, name: str, scores: Sequence[Score]) -> None:
    """Refuse a name, given under a config key, that none of these scores has, if there are any."""
    if scores:
        require(key, name, {"reward"}.union(*({*one.rewards, *one.extras} for one in scores)))


def pass_at(k: int, samples: int, passed: int) -> float:
    """Give the chance that k of the samples include a passing one (arXiv 2107.03374)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def _summary(groups: Sequence[Group], pass_reward: PassReward) -> dict[str, float]:
    """Extras come first, so that none can hide one of our names."""
    episodes = [episode for group in groups for episode in group.episodes]
    played = [episode for episode in episodes if not episode.has_failed]
    pairs = [(name, read(one)) for one in played for name, read in _OF_COMPLETIONS.items()]
    if played:
        pairs.append((_MAX_LENGTH, max(one.own_tokens for one in played)))
    pairs += [(FAILURE_RATIO, one.has_failed) for one in episodes if one.transcript]
    if transcripts := [e.transcript for e in played if e.transcript]:
        calls = max(sum(one.calls for one in transcripts), 1)
        pairs += [(name, read(one)) for name, read in _OF_EPISODES.items() for one in transcripts]
        pairs += [(name, sum(map(read, transcripts)) / calls) for name, read in _OF_CALLS.items()]
    if rewarded := [group for group in groups if pass_reward(group.prompt.row)]:
        pairs = [*_of_rewards(rewarded, pass_reward), *pairs]
    return means(pair for e in episodes for pair in e.score.extras.items()) | means(pairs)


def _of_rewards(groups: Sequence[Group], pass_reward: PassReward) -> Iterator[tuple[str, object]]:
    valid = [[e.reward for e in group.episodes if e.reward is not None] for group in groups]
    everything = [reward for rewards in valid for reward in rewards]
    for episode in (episode for group in groups for episode in group.episodes):
        yield from (
            (f"rewards/{name}/mean", score) for name, score in episode.score.rewards.items()
        )
        yield from ((name, read(episode)) for name, read in _OF_SCORES.items())
    for group in groups:
        for name in dict.fromkeys(name for one in group.episodes for name in one.score.rewards):
            if own := [x for e in group.episodes if (x := e.score.rewards.get(name)) is not None]:
                yield f"rewards/{name}/frac_zero_std", is_tie(own)
        if passed := [has_passed for _, has_passed in verdicts(group, pass_reward)]:
            for k in sorted({1, len(group.episodes)}):
                yield f"pass@{k}", pass_at(min(k, len(passed)), len(passed), sum(passed))
    yield from (("frac_reward_zero_std", is_tie(rewards)) for rewards in valid if rewards)
    yield "reward_std", statistics.stdev(everything) if len(everything) > 1 else 0.0
