"""Scoring whole groups with all of a run's reward functions."""

import logging
import math
import os
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from grpojax.config.functions import describe
from grpojax.errors import RunFailure
from grpojax.rewards.conventions import Item, Reward, Verdict
from grpojax.rewards.deadline import Overdue, within
from grpojax.rewards.pool import Pool
from grpojax.samples import Completion, Group
from grpojax.worker.process import WorkerError, WorkerLost

MATH_SECONDS = 5.0
_SLOW_CALL_SECONDS = 0.05
_CALLS_TO_TIME = 4
_AUTO_WORKERS = 8
log = logging.getLogger(__name__)


def reward_names(rewards: Sequence[Reward]) -> list[str]:
    """Name each function, numbering those that share a name."""
    seen: Counter[str] = Counter()
    names = []
    for reward in rewards:
        seen[reward.name] += 1
        names.append(
            reward.name if seen[reward.name] == 1 else f"{reward.name}_{seen[reward.name]}"
        )
    return names


class Judge:
    """Calls each function where it runs best, and never turns a failure into a score."""

    def __init__(
        self, rewards: Sequence[Reward], logs: Path, poll: Callable[[], None] = lambda: None
    ) -> None:
        self._rewards = dict(zip(reward_names(rewards), rewards, strict=True))
        self._log, self._poll = logs / "rewards.log", poll
        self._pools: dict[str, Pool] = {}
        for name, reward in self._rewards.items():
            workers = reward.config.workers
            if reward.config.function == "math" and workers in ("auto", 0):
                workers = min(_AUTO_WORKERS, os.cpu_count() or 1)
            if workers != "auto" and workers and reward.is_importable:
                self._pools[name] = Pool(reward.config, workers, self._log, poll)

    def score(
        self, groups: Sequence[Group], step: int = 0, planned_steps: int = 0
    ) -> tuple[list[Group], dict[str, float]]:
        """Give the groups with their rewards, and the metrics that the functions logged."""
        items = [
            [(group.prompt.row, completion) for completion in group.completions] for group in groups
        ]
        with ThreadPoolExecutor() as threads:
            # Functions that only wait, on a server or on our processes, do so side by side.
            aside = {
                name: threads.submit(self._verdict, name, items, step, planned_steps)
                for name, reward in self._rewards.items()
                if reward.is_async or name in self._pools
            }
            verdicts = {
                n: self._verdict(n, items, step, planned_steps)
                for n in self._rewards
                if n not in aside
            }
            verdicts = {name: verdicts.get(name) or aside[name].result() for name in self._rewards}

        def scored(completion: Completion, index: int) -> Completion:
            scores = {name: verdict.scores[index] for name, verdict in verdicts.items()}
            terms = [self._rewards[n].config.weight * s for n, s in scores.items() if s is not None]
            extras = {
                k: v for verdict in verdicts.values() for k, v in verdict.extras[index].items()
            }
            return replace(
                completion,
                reward=math.fsum(terms) if terms else None,
                rewards=scores,
                extras=extras,
            )

        indices = iter(range(sum(map(len, items))))
        judged = [
            replace(g, completions=tuple(scored(c, next(indices)) for c in g.completions))
            for g in groups
        ]
        return judged, means(pair for verdict in verdicts.values() for pair in verdict.metrics)

    def close(self) -> None:
        """End the functions' processes."""
        for pool in self._pools.values():
            pool.close()

    def _verdict(self, name: str, groups: list[list[Item]], *position: int) -> Verdict:
        reward = self._rewards[name]
        try:
            if name in self._pools:
                return self._pooled(name, groups, *position)
            items = [item for group in groups for item in group]
            return within(
                reward.config.timeout_seconds,
                self._poll,
                lambda: self._here(name, items, *position),
            )
        except Overdue:
            raise RunFailure(
                f"The reward function {name} passed its deadline of "
                f"{reward.config.timeout_seconds:g} s. Mend it, or raise its timeout_seconds or "
                "workers."
            ) from None
        except (WorkerLost, WorkerError) as loss:
            raise RunFailure(
                f"A process of the reward function {name} was lost ({loss}). See {self._log}."
            ) from None
        except RunFailure:
            raise
        except (Exception, SystemExit) as error:
            raise RunFailure(f"The reward function {name} failed: {describe(error)}") from error

    def _here(self, name: str, items: list[Item], *position: int) -> Verdict:
        """Call a function in this process. A slow one of verl's kind moves to a pool on the way."""
        reward = self._rewards[name]
        may_move = reward.style == "verl" and reward.is_importable and not reward.is_async
        if not may_move or reward.config.workers != "auto":
            return reward(items, *position)
        verdict, seconds = Verdict(), []
        for item in items[:_CALLS_TO_TIME]:
            start = time.monotonic()
            verdict.extend(reward([item], *position))
            seconds.append(time.monotonic() - start)
        if statistics.median(seconds) < _SLOW_CALL_SECONDS:
            verdict.extend(reward(items[_CALLS_TO_TIME:], *position))
            return verdict
        log.info(
            "The reward function %s is slow, and now runs in %d processes.", name, _AUTO_WORKERS
        )
        self._pools[name] = Pool(reward.config, _AUTO_WORKERS, self._log, self._poll)
        verdict.extend(self._pooled(name, [items[_CALLS_TO_TIME:]], *position))
        return verdict

    def _pooled(
        self, name: str, groups: list[list[Item]], step: int, planned_steps: int
    ) -> Verdict:
        reward = self._rewards[name]
        jobs = groups if reward.style == "trl" else [[item] for group in groups for item in group]
        is_math = reward.config.function == "math"
        outcomes = self._pools[name].run(
            jobs, step, planned_steps, MATH_SECONDS if is_math else math.inf
        )
        verdict = Verdict(metrics=[(f"rewards/{name}/timeouts", outcomes.count(None))] * is_math)
        for outcome in outcomes:
            if isinstance(outcome, str):
                raise RunFailure(f"The reward function {name} failed: {outcome}")
            verdict.extend(outcome or Verdict([0.0], [{}]))
        return verdict


def means(pairs: Iterable[tuple[str, object]]) -> dict[str, float]:
    """Average the finite numbers under each name."""
    values = defaultdict(list)
    for name, value in pairs:
        if isinstance(value, int | float) and math.isfinite(value):
            values[name].append(value)
    return {name: statistics.fmean(numbers) for name, numbers in values.items()}


def reward_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """Summarize scored groups under TRL's names. Extras come first, so that none can hide one."""
    completions = [completion for group in groups for completion in group.completions]
    valid = [[c.reward for c in group.completions if c.reward is not None] for group in groups]
    pairs: list[tuple[str, object]] = []
    for completion in completions:
        pairs += [(f"rewards/{name}/mean", score) for name, score in completion.rewards.items()]
        pairs += [
            ("reward", completion.reward),
            ("completions/mean_length", len(completion.ids)),
            ("completions/clipped_ratio", completion.finish_reason == "length"),
            ("completions/invalid_ratio", completion.reward is None),
        ]
    pairs += [("frac_reward_zero_std", len(set(rewards)) < 2) for rewards in valid]
    everything = [reward for rewards in valid for reward in rewards]
    pairs.append(("reward_std", statistics.stdev(everything) if len(everything) > 1 else 0.0))
    return means(pair for completion in completions for pair in completion.extras.items()) | means(
        pairs
    )
