"""From the data cursor to a scored batch. Nothing here changes the run's state."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from grpojax.data.stream import prompt_at
from grpojax.errors import RunFailure
from grpojax.rewards.judge import Judge, means, reward_metrics
from grpojax.rollout.engine import Engine, Request, Sampling
from grpojax.samples import Batch, Completion, Group, Prompt, digest
from grpojax.training.meters import Meters
from grpojax.training.metric_names import require
from grpojax.training.plan import Plan

Draw = tuple[int, Prompt]
"""A prompt with the number of its draw. Validation counts down from −1."""
log = logging.getLogger(__name__)


class Collector:
    """Samples and scores groups. `turn` holds the devices for the engine, where they are shared."""

    def __init__(
        self,
        plan: Plan,
        engine: Engine,
        judge: Judge,
        meters: Meters,
        turn: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self._meters = meters
        self._plan, self._engine, self._judge, self._turn = plan, engine, judge, turn
        rollout, algorithm = plan.config.rollout, plan.config.algorithm
        self._round = rollout.prompts_per_step
        if algorithm.dynamic_sampling and algorithm.prompts_per_round:
            self._round = algorithm.prompts_per_round
        shape = rollout.max_new_tokens, plan.budget.prompt_tokens
        wave = plan.budget.wave(self._round, rollout.group_size, *shape)
        unstacked = plan.budget.unstacks()
        self._sampling = Sampling(*shape, wave, rollout.temperature, unstacked=unstacked)

    def prefetch(self, cursor: int) -> None:
        """Let the engine start on the batch that `collect(cursor)` will ask for."""
        requests = self._requests(self._draws(cursor), self._plan.config.rollout.group_size)
        self._engine.prefetch(requests, self._sampling)

    def collect(self, cursor: int, step: int) -> Batch:
        """Gather the batch of a step, from draw number `cursor` on."""
        rollout, algorithm = self._plan.config.rollout, self._plan.config.algorithm
        drawn: list[Group] = []
        kept: list[Group] = []
        logged: list[tuple[str, float]] = []
        with self._turn():
            for _ in range(algorithm.max_sampling_rounds):
                draws = self._draws(cursor + len(drawn))
                groups, metrics = self._sample(draws, rollout.group_size, self._sampling, step - 1)
                drawn += groups
                logged += metrics.items()
                kept += filter(self._is_wanted, groups)
                if len(kept) >= rollout.prompts_per_step:
                    break
        # Rewards are reported over all that was drawn: the kept groups are a biased sample.
        metrics = means(logged) | reward_metrics(drawn)
        metrics["tokens/generated"] = sum(len(c.ids) for group in drawn for c in group.completions)
        if algorithm.dynamic_sampling:
            metrics |= self._sampling_metrics(len(drawn), len(kept))
        return Batch(tuple(kept[: rollout.prompts_per_step]), cursor + len(drawn), metrics)

    def validate(self, step: int) -> tuple[list[Group], dict[str, float]]:
        """Sample each distinct validation row, with keys that training never uses."""
        config, plan = self._plan.config.validation, self._plan
        prompts = list({prompt.row.id: prompt for prompt in plan.validation}.values())
        new_tokens = config.max_new_tokens or plan.config.rollout.max_new_tokens
        shape = new_tokens, max(len(prompt.ids) for prompt in prompts)
        wave = plan.budget.wave(len(prompts), config.samples, *shape)
        sampling = Sampling(*shape, wave, config.temperature, config.top_p, config.top_k)
        with self._turn(), self._meters("validation"):
            draws = [(-number, prompt) for number, prompt in enumerate(prompts, 1)]
            groups, logged = self._sample(draws, config.samples, sampling, step)
        metrics = logged | reward_metrics(groups)
        metrics |= means(
            (f"{source}/reward", completion.reward)
            for group in groups
            if (source := group.prompt.row.columns.get("data_source"))
            for completion in group.completions
        )
        named = {f"validation/{name}": value for name, value in metrics.items()}
        return groups, {"step": step, **named}

    def _sample(
        self, draws: Sequence[Draw], size: int, sampling: Sampling, version: int
    ) -> tuple[list[Group], dict[str, float]]:
        """Generate `size` completions for each draw, and score them."""
        plan = self._plan
        with self._meters("rollout"):
            sampled = self._engine.generate(self._requests(draws, size), sampling)
        with self._meters("reward"):
            groups = [self._group(*pair) for pair in zip(draws, sampled, strict=True)]
            return plan.hardware.hosts.lead(lambda: self._judge.score(groups, version, plan.steps))

    def _group(self, draw: Draw, completions: list[Completion]) -> Group:
        without_stop = [c.ids[:-1] if c.finish_reason == "stop" else c.ids for c in completions]
        pairs = zip(completions, self._plan.tokenizer.decode(without_stop), strict=True)
        return Group(*draw, tuple(replace(completion, text=text) for completion, text in pairs))

    def _draws(self, cursor: int) -> list[Draw]:
        numbers = range(cursor, cursor + self._round)
        return [(number, drawn_prompt(self._plan, number)) for number in numbers]

    def _requests(self, draws: Sequence[Draw], size: int) -> list[Request]:
        def seed(number: int, index: int) -> int:
            return int(digest([self._plan.config.run.seed, number, index])[:8], 16)

        return [
            Request(prompt.ids, tuple(seed(number, index) for index in range(size)))
            for number, prompt in draws
        ]

    def _is_wanted(self, group: Group) -> bool:
        """Keep every group or, under dynamic sampling, those whose unshaped rewards differ."""
        algorithm = self._plan.config.algorithm
        if not algorithm.dynamic_sampling:
            return True
        valid = [completion for completion in group.completions if completion.reward is not None]
        if valid:
            known = {"reward"}.union(*({*c.rewards, *c.extras} for c in valid))
            require("algorithm.filter_metric", algorithm.filter_metric, known)
        figures = {completion.figure(algorithm.filter_metric) for completion in valid}
        return len(figures - {None}) > 1

    def _sampling_metrics(self, drawn: int, informative: int) -> dict[str, float]:
        wanted, rounds = self._plan.config.rollout.prompts_per_step, drawn // self._round
        if not informative:
            raise RunFailure(
                f"Dynamic sampling found no group with differing rewards among {drawn} prompts. "
                "The task is too hard or too easy for this model; check the reward with `grpojax "
                "score`, or raise rollout.group_size or algorithm.max_sampling_rounds."
            )
        if informative < wanted:
            log.warning(
                "After %d rounds only %d of %d groups are informative; training on those.",
                rounds,
                informative,
                wanted,
            )
        return {
            "sampling/rounds": rounds,
            "sampling/dropped_groups": drawn - informative,
            "sampling/surplus_groups": max(informative - wanted, 0),
        }


def drawn_prompt(plan: Plan, draw: int) -> Prompt:
    """Give the training prompt of a draw."""
    return prompt_at(plan.train, draw, plan.config.run.seed, plan.config.data.shuffle)
