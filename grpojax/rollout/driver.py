"""Playing episodes between the engine and an environment, and scoring their groups."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import numpy as np

from grpojax.engines.engine import Engine, Future, Request, SamplingSettings
from grpojax.engines.stop_strings import StopStrings
from grpojax.environments.environment import Environment, SingleTurn
from grpojax.meters import Meters
from grpojax.planning.plan import Plan
from grpojax.rewards.conventions import Position
from grpojax.rewards.runner import RewardRunner, with_scores
from grpojax.samples import Completion, Group, Prompt, digest


@dataclass(frozen=True)
class InFlight:
    """Groups whose first turns the engine is sampling, whole or a slice of them."""

    groups: Sequence[Group]
    sampling: SamplingSettings
    answers: Future


@dataclass
class _Episode:
    """`key` has the draw, the place in the group, and the number of each turn after the first."""

    key: tuple[int, ...]
    prompt: Prompt
    environment: Environment
    completion: Completion
    last_turn: str


class Driver:
    """Turns draws into scored groups. A random key comes from the seed, the draw and the place.

    Validation's draws count down from −1. Where the engine and the learner share devices, use it
    inside `with driver.engines_turn()`.
    """

    def __init__(
        self,
        plan: Plan,
        engine: Engine,
        rewards: RewardRunner,
        meters: Meters,
        stop_strings: StopStrings | None,
    ) -> None:
        self.engine, self.meters = engine, meters
        self.engines_turn: Callable[[], AbstractContextManager[None]] = nullcontext
        self.environment: type[Environment] = SingleTurn
        self._plan, self._rewards, self._stop_strings = plan, rewards, stop_strings

    def start(
        self, groups: Sequence[Group], sampling: SamplingSettings, steps_done: int
    ) -> InFlight:
        """Ask for the completions of each new group, and for more of each unfinished one."""
        requests = []
        for group in groups:
            earlier = {n: c.ids for n, c in enumerate(group.completions) if not c.finish_reason}
            keys: list[tuple[int, ...]] = [(n, 0, len(ids)) for n, ids in earlier.items()]
            keys = keys or [(n,) for n in range(sampling.group_size)]
            seeds = tuple(self._seed(group.draw, *key) for key in keys)
            requests.append(Request(group.prompt.ids, seeds, tuple(earlier.values())))
        is_leader = self._plan.hardware.hosts.index == 0
        previews = is_leader and self.environment is SingleTurn and self._rewards.scores_ahead
        with self.meters("rollout"):
            answers = self.engine.submit(requests, sampling, previews)

        def finished() -> list[Group]:
            grown = (self._grown(groups[n], more, sampling) for n, more in answers.ended().items())
            return [
                replace(group, completions=tuple(self._with_text(group.completions)))
                for group in grown
                if group.is_finished
            ]

        if previews:
            self._rewards.score_ahead(finished, self._position(steps_done))
        return InFlight(groups, sampling, answers)

    def grown(self, started: InFlight) -> list[Group]:
        """Wait for the engine. A completion that it cut off short of the limit is unfinished."""
        with self.meters("rollout"):
            pairs = zip(started.groups, started.answers.result(), strict=True)
        return [self._grown(group, answer, started.sampling) for group, answer in pairs]

    def finish(
        self, groups: Sequence[Group], sampling: SamplingSettings, steps_done: int
    ) -> tuple[list[Group], dict[str, float]]:
        """Play on from finished first turns. Give the scored groups, and what rewards logged."""
        with self.meters("rollout"):
            episodes = [
                [
                    _Episode(
                        (g.draw, index), g.prompt, self.environment(g.prompt.row), turn, turn.text
                    )
                    for index, turn in enumerate(self._with_text(g.completions))
                ]
                for g in groups
            ]
            self._play([episode for group in episodes for episode in group], sampling)
        groups = [
            replace(group, completions=tuple(episode.completion for episode in own))
            for group, own in zip(groups, episodes, strict=True)
        ]
        with self.meters("reward"):
            scores, logged = self._plan.hardware.hosts.lead(
                lambda: self._rewards.score(groups, self._position(steps_done))
            )
        return with_scores(groups, scores), logged

    def _grown(self, group: Group, answer: list[Completion], sampling: SamplingSettings) -> Group:
        limit, slices = sampling.max_new_tokens, iter(answer)

        def grown(so_far: Completion) -> Completion:
            if so_far.finish_reason:
                return so_far
            joined = _joined(so_far, more := next(slices), limit)
            # The engine cannot see a stop string that began in the slice before.
            if end := self._stop_strings and self._stop_strings.end(joined.ids, len(so_far.ids)):
                return replace(_joined(so_far, more, end), finish_reason="stop")
            return joined

        def marked(one: Completion) -> Completion:
            # An engine that stops inside a slice has reached a limit of its own.
            is_at_an_edge = len(one.ids) < limit and len(one.ids) % sampling.round_tokens == 0
            goes_on = one.finish_reason == "length" and is_at_an_edge
            return replace(one, finish_reason="") if goes_on else one

        completions = list(map(grown, group.completions)) or answer
        return replace(group, completions=tuple(map(marked, completions)))

    def _position(self, steps_done: int) -> Position:
        epoch_steps = len(self._plan.train) / self._plan.config.rollout.prompts_per_step
        return Position(steps_done, self._plan.steps, epoch_steps)

    def _play(self, episodes: list[_Episode], sampling: SamplingSettings) -> None:
        """Take further turns until every environment has ended its episode, or it is full."""
        limit = sampling.max_new_tokens
        later = replace(sampling, prompt_tokens=sampling.prompt_tokens + limit, slice_tokens=None)
        while episodes := [episode for episode in episodes if self._goes_on(episode, limit)]:
            requests = [
                Request(np.concatenate([e.prompt.ids, e.completion.ids]), (self._seed(*e.key),))
                for e in episodes
            ]
            turns = self._with_text(
                [turn for [turn] in self.engine.submit(requests, later).result()]
            )
            for episode, turn in zip(episodes, turns, strict=True):
                episode.completion = self._extended(episode.completion, turn, limit)
                episode.last_turn = turn.text

    def _goes_on(self, episode: _Episode, limit: int) -> bool:
        """Let the environment answer the last turn. Its tokens are attended to, but not trained."""
        so_far = episode.completion
        if so_far.finish_reason != "stop":
            return False
        reply = episode.environment.step({"role": "assistant", "content": episode.last_turn})
        if reply is None:
            return False
        ids = self._plan.tokenizer.reply(reply, int(so_far.ids[-1]))
        unsampled = np.zeros(len(ids), np.float32), np.zeros(len(ids), bool)
        added = Completion(ids, *unsampled, "length", so_far.policy_version, so_far.engine_epoch)
        episode.completion = self._extended(so_far, added, limit)
        episode.key += (len(episode.key) - 1,)
        return len(episode.completion.ids) < limit

    def _extended(self, before: Completion, more: Completion, limit: int) -> Completion:
        return self._with_text([_joined(before, more, limit)])[0]

    def _with_text(self, completions: Sequence[Completion]) -> list[Completion]:
        stops = self._plan.stop_ids
        without_stop = [
            c.ids[:-1] if c.finish_reason == "stop" and c.ids[-1] in stops else c.ids
            for c in completions
        ]
        pairs = zip(completions, self._plan.tokenizer.decode(without_stop), strict=True)
        return [replace(completion, text=text) for completion, text in pairs]

    def _seed(self, *key: int) -> int:
        return int(digest([self._plan.config.run.seed, *key])[:8], 16)


def _joined(before: Completion, more: Completion, limit: int) -> Completion:
    """Append as much as fits. Note where newer weights took over."""
    versions = before.later_versions
    is_newer = more.policy_version > (versions[-1][1] if versions else before.policy_version)
    fits = len(before.ids) + len(more.ids) <= limit
    return replace(
        before,
        ids=np.concatenate([before.ids, more.ids])[:limit],
        logprobs=np.concatenate([before.logprobs, more.logprobs])[:limit],
        sampled=np.concatenate([before.sampled, more.sampled])[:limit],
        finish_reason=more.finish_reason if fits else "length",
        later_versions=(*versions, (len(before.ids), more.policy_version))
        if is_newer
        else versions,
    )
