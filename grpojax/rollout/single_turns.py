"""Sampling groups of single turns, whole or a slice at a time: one request for each group."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from grpojax.engines.engine import SamplingSettings
from grpojax.engines.stop_strings import StopStrings
from grpojax.rollout.sampler import Key, Sampler
from grpojax.rollout.scorer import Scorer
from grpojax.types import Branch, Completion, Episode, Group


@dataclass(frozen=True)
class SingleTurns:
    """A round adds at most `slice_tokens` to each unfinished episode, under the latest weights.

    With slices of 8, a completion of 20 tokens takes three rounds, and one of 5 is not held up by
    it. If weights are published after each round, its `versions` are (0, v), (8, v + 1) and
    (16, v + 2). Between rounds it is plain data, which a checkpoint can hold: each round prefills
    the tokens so far, whether or not the run was resumed, and its seed comes from their number.
    """

    sampler: Sampler
    scorer: Scorer
    sampling: SamplingSettings
    slice_tokens: int | None = None
    stop_strings: StopStrings | None = None

    def __call__(self, groups: Sequence[Group], steps_done: int) -> Callable[[], list[Group]]:
        """Start a round for new and unfinished groups. What this gives waits for its end."""
        self.sampler.begin(self.sampling, previews=self.scorer.scores_ahead)
        asked = {}
        for group in groups:
            earlier = {n: one.ids for n, one in enumerate(group.episodes) if not one.finish_reason}
            keys = [Key(group.draw, n, offset=len(ids)) for n, ids in earlier.items()]
            answer = self.sampler.sample(
                group.prompt.input,
                keys or [Key(group.draw, n) for n in range(self.sampling.group_size)],
                earlier=list(earlier.values()),
                max_tokens=self.slice_tokens,
            )
            asked[answer] = group
        preview = self.sampler.send()

        def finished_early() -> list[Group]:
            grown = (self._grown(asked[answer], more) for answer, more in preview().items())
            return [group for group in grown if group.is_finished]

        def wait() -> list[Group]:
            self.sampler.finish()
            return [self._grown(group, answer.result()) for answer, group in asked.items()]

        if self.scorer.scores_ahead:
            self.scorer.score_ahead(finished_early, steps_done)
        return wait

    def _grown(self, group: Group, completions: list[Completion]) -> Group:
        if group.episodes:
            slices = iter(completions)
            episodes = [
                one if one.finish_reason else self._continued(one, next(slices))
                for one in group.episodes
            ]
        else:
            episodes = [
                Episode((Branch.begun(group.prompt.input, one),), one.finish_reason, one.epoch)
                for one in map(self._marked, completions)
            ]
        return replace(group, episodes=tuple(episodes))

    def _continued(self, episode: Episode, more: Completion) -> Episode:
        [branch], before = episode.branches, len(episode.ids)
        if self.stop_strings:
            more = self.stop_strings.cut(branch.ids, more)
        more = self._marked(more, before)
        return replace(
            episode, branches=(branch.followed_by(more),), finish_reason=more.finish_reason
        )

    def _marked(self, more: Completion, before: int = 0) -> Completion:
        """Leave a full slice unfinished. An engine that stops inside one has a limit of its own."""
        is_full = more.finish_reason == "length" and len(more.ids) == self.slice_tokens
        goes_on = is_full and before + len(more.ids) < self.sampling.max_new_tokens
        return more._replace(finish_reason="") if goes_on else more
