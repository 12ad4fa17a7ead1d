"""Which groups make a step's batch, what is in flight meanwhile, and when weights are published."""

import logging
import math
from collections.abc import Mapping

from grpojax.config.schema import Config
from grpojax.engines.engine import SamplingSettings
from grpojax.errors import RunFailure
from grpojax.metrics import means, require
from grpojax.models.tensors import Params
from grpojax.planning.plan import Plan
from grpojax.records.progress import Progress
from grpojax.rewards.summary import summarize
from grpojax.rollout.driver import Driver, InFlight
from grpojax.samples import Batch, Group

_OF_DYNAMIC_SAMPLING = ("sampling/rounds", "sampling/dropped_groups", "sampling/surplus_groups")
log = logging.getLogger(__name__)


def metric_names(config: Config) -> list[str]:
    """List what a batch reports beside the summary of its rewards."""
    return ["tokens/generated", *_OF_DYNAMIC_SAMPLING * config.algorithm.dynamic_sampling]


class Scheduler:
    """Gives the loop one batch for each step.

    With `rollout.max_staleness`, the engine samples the next batch while this one trains. After
    `catch_up`, all that is in flight is data for a checkpoint: `cursor` is the first draw after the
    batch last given out, `turns` is where a mixture stands there, and `ahead` is the next batch,
    if it has been sampled.
    """

    def __init__(self, plan: Plan, driver: Driver, progress: Progress = Progress()) -> None:
        self.cursor, self.turns, self.ahead = progress.cursor, progress.turns, progress.ahead
        self._latest_turns = self.ahead.turns if self.ahead else self.turns
        self._weights: Mapping[str, float] = {}
        self._plan, self._driver = plan, driver
        self._started: InFlight | None = None
        self._step = 0
        rollout, algorithm = plan.config.rollout, plan.config.algorithm
        self._round = rollout.prompts_per_step
        if algorithm.dynamic_sampling and algorithm.prompts_per_round:
            self._round = algorithm.prompts_per_round
        memory = plan.memory_plan
        shape = rollout.max_new_tokens, memory.prompt_tokens
        wave = memory.wave(self._round, rollout.group_size, *shape)
        self._sampling = SamplingSettings(
            *shape, wave, rollout.temperature, unstacked=memory.unstacks()
        )

    def publish(self, policy: Params, version: int) -> None:
        """Give the engine the weights after step `version`, unless it has them."""
        if self._driver.engine.version != version:
            with self._driver.meters("publish"):
                self._driver.engine.publish(policy, version)

    def next_batch(self, step: int, weights: Mapping[str, float]) -> Batch:
        """Give a step's scored groups. A mixture's draws from now on go by any `weights`."""
        self._weights = weights
        batch, self.ahead = self.ahead or self._collect(step), None
        self.cursor, self.turns, self._step = batch.cursor, batch.turns, step
        if self._plan.config.rollout.max_staleness:
            self._started = self._start_round(self.cursor)
        return batch

    def catch_up(self) -> None:
        """Wait for what the engine has been sampling meanwhile, and score it."""
        if self._started:
            self.ahead = self._collect(self._step + 1)

    def allowed_gap(self, batch: Batch) -> float:
        """Bound the engine's difference from the learner, if the batch is from the same weights."""
        is_stale = batch.groups[0].completions[0].policy_version < self._step - 1
        return math.inf if is_stale else float(self._plan.config.rollout.max_logprob_gap)

    def _collect(self, step: int) -> Batch:
        """Sample rounds from the cursor on, until a step has its groups."""
        wanted, algorithm = self._plan.config.rollout.prompts_per_step, self._plan.config.algorithm
        drawn: list[Group] = []
        kept: list[Group] = []
        logged: list[tuple[str, float]] = []
        with self._driver.engines_turn():
            for _ in range(algorithm.max_sampling_rounds):
                started = self._started or self._start_round(self.cursor + len(drawn))
                self._started = None
                groups, metrics = self._driver.finish(started, step - 1)
                drawn += groups
                logged += metrics.items()
                kept += filter(self._is_wanted, groups)
                if len(kept) >= wanted:
                    break
        # Rewards are reported over all that was drawn: the kept groups are a biased sample.
        metrics = means(logged) | summarize(drawn, self._plan.pass_reward)
        metrics["tokens/generated"] = sum(len(c.ids) for group in drawn for c in group.completions)
        if algorithm.dynamic_sampling:
            metrics |= self._sampling_metrics(len(drawn), len(kept))
        return Batch(tuple(kept[:wanted]), self.cursor + len(drawn), metrics, self._latest_turns)

    def _start_round(self, first: int) -> InFlight:
        prompts, self._latest_turns = self._plan.data.draw(
            first, self._round, self._latest_turns, self._weights
        )
        draws = list(enumerate(prompts, first))
        return self._driver.start(draws, self._plan.config.rollout.group_size, self._sampling)

    def _is_wanted(self, group: Group) -> bool:
        """Keep every group or, under DAPO's dynamic sampling, those whose rewards differ."""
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
        counts = rounds, drawn - informative, max(informative - wanted, 0)
        return dict(zip(_OF_DYNAMIC_SAMPLING, counts, strict=True))
