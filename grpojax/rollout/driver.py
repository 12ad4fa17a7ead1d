"""Playing episodes between the engine and an environment, and scoring their groups."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import numpy as np

from grpojax.engines.engine import Engine, Future, Request, SamplingSettings
from grpojax.environments.environment import Environment, SingleTurn
from grpojax.meters import Meters
from grpojax.planning.plan import Plan
from grpojax.rewards.runner import RewardRunner, with_scores
from grpojax.samples import Completion, Group, Prompt, digest

Draw = tuple[int, Prompt]
"""A prompt with the number of its draw. Validation counts down from −1."""


@dataclass(frozen=True)
class InFlight:
    """Groups whose first turns the engine has been asked for."""

    draws: Sequence[Draw]
    sampling: SamplingSettings
    first_turns: Future


@dataclass
class _Episode:
    """`key` has the draw, the place in the group, and the number of each turn after the first."""

    key: tuple[int, ...]
    prompt: Prompt
    environment: Environment
    completion: Completion
    last_turn: str


class Driver:
    """Turns draws into scored groups. Each episode's random key comes from its draw and the seed.

    Where the engine and the learner share devices, use it inside `with driver.engines_turn()`.
    """

    def __init__(self, plan: Plan, engine: Engine, rewards: RewardRunner, meters: Meters) -> None:
        self.engine, self.meters = engine, meters
        self.engines_turn: Callable[[], AbstractContextManager[None]] = nullcontext
        self.environment: type[Environment] = SingleTurn
        self._plan, self._rewards = plan, rewards

    def start(self, draws: Sequence[Draw], size: int, sampling: SamplingSettings) -> InFlight:
        """Ask the engine for the first turns of `size` episodes of each draw."""
        requests = [
            Request(prompt.ids, tuple(self._seed(number, index) for index in range(size)))
            for number, prompt in draws
        ]
        with self.meters("rollout"):
            return InFlight(draws, sampling, self.engine.submit(requests, sampling))

    def finish(self, started: InFlight, steps_done: int) -> tuple[list[Group], dict[str, float]]:
        """Play the episodes to their ends. Give their groups, and what the rewards logged."""
        with self.meters("rollout"):
            first_turns = started.first_turns.result()
            episodes = [
                [
                    _Episode((number, index), prompt, self.environment(prompt.row), turn, turn.text)
                    for index, turn in enumerate(self._with_text(turns))
                ]
                for (number, prompt), turns in zip(started.draws, first_turns, strict=True)
            ]
            self._play([episode for group in episodes for episode in group], started.sampling)
        groups = [
            Group(*draw, tuple(episode.completion for episode in group))
            for draw, group in zip(started.draws, episodes, strict=True)
        ]
        epoch_steps = len(self._plan.train) / self._plan.config.rollout.prompts_per_step
        with self.meters("reward"):
            scores, logged = self._plan.hardware.hosts.lead(
                lambda: self._rewards.score(groups, steps_done, self._plan.steps, epoch_steps)
            )
        return with_scores(groups, scores), logged

    def _play(self, episodes: list[_Episode], sampling: SamplingSettings) -> None:
        """Take further turns until every environment has ended its episode, or it is full."""
        limit = sampling.max_new_tokens
        later = replace(sampling, prompt_tokens=sampling.prompt_tokens + limit)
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
        fits = len(before.ids) + len(more.ids) <= limit
        joined = replace(
            before,
            ids=np.concatenate([before.ids, more.ids])[:limit],
            logprobs=np.concatenate([before.logprobs, more.logprobs])[:limit],
            sampled=np.concatenate([before.sampled, more.sampled])[:limit],
            finish_reason=more.finish_reason if fits else "length",
        )
        return self._with_text([joined])[0]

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
