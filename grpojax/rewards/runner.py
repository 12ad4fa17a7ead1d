"""Running all of a run's reward functions on whole groups, each where its config says."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from grpojax.errors import Interrupted, RunFailure
from grpojax.rewards.assignment import reward_names
from grpojax.rewards.code.reward import CodeReward
from grpojax.rewards.conventions import Item, Position, Reward
from grpojax.rewards.crash_reporter import CrashReporter
from grpojax.rewards.deadline import Overdue, within
from grpojax.rewards.output import RewardOutput
from grpojax.rewards.pool import Pool
from grpojax.runtime.metrics import means
from grpojax.types import Episode, Group, Score
from grpojax.worker.process import WorkerError, WorkerLost

ScoreGroups = Callable[[list[list[Item]]], RewardOutput]
_AUTO_WORKERS = 8
_LOOK_SECONDS = 0.1


def metric_names(rewards: Sequence[Reward]) -> list[str]:
    """List what the runner itself logs."""
    named = zip(reward_names(rewards), rewards, strict=True)
    return [f"rewards/{name}/{count}" for name, reward in named for count in reward.counts]


def with_scores(groups: Sequence[Group], scores: Iterable[Score]) -> list[Group]:
    """Give each episode its score, in place of any instance. One that failed has neither."""
    waiting = iter(scores)

    def scored(one: Episode) -> Episode:
        return one if one.has_failed else replace(one, score=next(waiting), instance=None)

    return [replace(group, episodes=tuple(map(scored, group.episodes))) for group in groups]


def _items(groups: Sequence[Group]) -> list[list[Item]]:
    items = ([(g.prompt.row, e) for e in g.episodes if not e.has_failed] for g in groups)
    return list(filter(None, items))


class RewardRunner:
    """Calls each function here or in its pool, and never turns a failure into a score.

    `timed` is told the seconds of each call, from the thread that made it.
    """

    def __init__(
        self,
        rewards: Sequence[Reward],
        logs: Path,
        check_stop: Callable[[], None] = lambda: None,
        timed: Callable[[str, float], None] = lambda *_: None,
    ) -> None:
        self._timed = timed
        self._rewards = dict(zip(reward_names(rewards), rewards, strict=True))
        self._models: dict[str, ScoreGroups] = {}
        self._log, self._runs_check_stop, self._has_failed = logs / "rewards.log", check_stop, False
        self._crashes = CrashReporter(self._log) if not all(r.built_in for r in rewards) else None
        self._thread, self._is_due = ThreadPoolExecutor(1), threading.Event()
        self._ahead: Future[None] | None = None
        self._while_open: dict[str, RewardOutput] = {}
        self._sandboxed = [reward for reward in rewards if isinstance(reward, CodeReward)]
        self._pools: dict[str, Pool] = {}
        for name, reward in self._rewards.items():
            workers = reward.config.workers
            if reward.call_seconds and workers == "auto":
                workers = min(_AUTO_WORKERS, os.cpu_count() or 1)
            if workers != "auto" and workers:
                self._pools[name] = Pool(reward.config, workers, self._log, self._check_stop)

    @property
    def scores_ahead(self) -> bool:
        """Whether a function runs in processes, which get each group apart from its batch."""
        return bool(self._pools or self._sandboxed)

    def score_ahead(self, finished: Callable[[], list[Group]], position: Position) -> None:
        """Until the next `score`, give those functions each group as it finishes."""

        def keep_up() -> None:
            while not self._is_due.wait(_LOOK_SECONDS):
                items = _items(finished())
                for reward in self._sandboxed:
                    reward.begin([x for group in items for x in group if reward.applies_to(x[0])])
                for name in self._pools:
                    self._called(name, items, position)

        self._end_ahead()
        self._is_due.clear()
        self._ahead = self._thread.submit(keep_up)

    def score_open(self, groups: Sequence[Group], position: Position) -> None:
        """Call the functions that need open instances, on the next part of the coming `score`."""
        for name, reward in self._rewards.items():
            if reward.needs_instances:
                output = self._called(name, _items(groups), position)
                self._while_open.setdefault(name, RewardOutput()).extend(output)

    def add_model(self, number: int, model: ScoreGroups) -> None:
        """Take the loaded model of the reward at this place."""
        self._models[list(self._rewards)[number]] = model

    def by_models(self, groups: Sequence[Group]) -> dict[str, RewardOutput]:
        """Run the reward models. Their weights span the hosts, so all must call this together."""
        items = _items(groups)
        return {name: self._for_its_rows(name, items, one) for name, one in self._models.items()}

    def score(
        self,
        groups: Sequence[Group],
        position: Position,
        by_models: Mapping[str, RewardOutput] | None = None,
    ) -> tuple[list[Score], dict[str, float]]:
        """Give each completion's score, and the metrics that the functions logged."""
        self._end_ahead()
        items = _items(groups)
        known, self._while_open = {**(by_models or {}), **self._while_open}, {}
        outputs = self._outputs(items, position, known)
        rows = [row for group in items for row, _ in group]
        for pool in self._pools.values():
            pool.forget()

        weights = {name: one.config.weight for name, one in self._rewards.items() if one.is_summed}

        def combined(index: int) -> Score:
            scores = {name: output.scores[index] for name, output in outputs.items()}
            terms = [weights[n] * x for n, x in scores.items() if x is not None and n in weights]
            extras = {k: v for output in outputs.values() for k, v in output.extras[index].items()}
            missing = (self._rewards[name] for name, score in scores.items() if score is None)
            is_void = any(one.is_needed and one.applies_to(rows[index]) for one in missing)
            total = math.fsum(terms) if terms and not is_void else None
            return Score(total, scores, extras, weights)

        logged = means(pair for output in outputs.values() for pair in output.metrics)
        for name, output in outputs.items():
            counts = self._rewards[name].counts
            logged |= {f"rewards/{name}/{x}": float(output.counts.get(x, 0)) for x in counts}
        return [combined(index) for index in range(len(rows))], logged

    def close(self) -> None:
        """End the functions' processes."""
        self._has_failed = True
        self._is_due.set()
        self._thread.shutdown()
        for reward in self._rewards.values():
            reward.close()
        for pool in self._pools.values():
            pool.close()
        if self._crashes:
            self._crashes.close()

    def _end_ahead(self) -> None:
        self._is_due.set()
        if self._ahead:
            self._ahead.result()

    def _check_stop(self) -> None:
        self._runs_check_stop()
        if self._has_failed:
            raise Overdue

    def _outputs(
        self, groups: list[list[Item]], position: Position, known: Mapping[str, RewardOutput]
    ) -> dict[str, RewardOutput]:
        with ThreadPoolExecutor() as threads:
            # Functions that only wait, on a server or on our processes, do so side by side.
            aside = {
                name: threads.submit(self._called, name, groups, position)
                for name, reward in self._rewards.items()
                if name not in known and (reward.is_async or name in self._pools)
            }
            try:
                here = {
                    n: known.get(n) or self._called(n, groups, position)
                    for n in self._rewards
                    if n not in aside
                }
                return {name: here.get(name) or aside[name].result() for name in self._rewards}
            except BaseException:
                self._has_failed = True  # The others need not be waited for.
                raise

    def _called(self, name: str, groups: list[list[Item]], position: Position) -> RewardOutput:
        return self._for_its_rows(name, groups, lambda own: self._output(name, own, position))

    def _for_its_rows(
        self, name: str, groups: list[list[Item]], score: ScoreGroups
    ) -> RewardOutput:
        """Call a reward on the groups that it applies to. The others get None."""
        applies = self._rewards[name].applies_to
        own = [group for group in groups if applies(group[0][0])]
        began = time.perf_counter()
        found = score(own) if own else RewardOutput()
        self._timed(f"rewards/{name}", time.perf_counter() - began)
        results = zip(found.scores, found.extras, strict=True)
        output = replace(found, scores=[], extras=[])
        for row, _ in (item for group in groups for item in group):
            number, extras = next(results) if applies(row) else (None, {})
            output.extend(RewardOutput([number], [extras]))
        return output

    def _output(self, name: str, groups: list[list[Item]], position: Position) -> RewardOutput:
        reward = self._rewards[name]
        try:
            if name in self._pools:
                return self._pooled(name, groups, position)
            items = [item for group in groups for item in group]
            with self._crashes.watching(name) if self._crashes else nullcontext():
                seconds = reward.config.timeout_seconds
                return within(seconds, self._check_stop, lambda: reward(items, position))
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
        except (RunFailure, Interrupted, KeyboardInterrupt):
            raise
        except BaseException as error:
            self._runs_check_stop()  # A signal to the job also breaks the function's processes.
            raise RunFailure(
                f"The reward function {name} failed: {reward.explain(error)}"
            ) from error

    def _pooled(self, name: str, groups: list[list[Item]], position: Position) -> RewardOutput:
        reward = self._rewards[name]
        jobs = groups if reward.takes_batches else [[item] for group in groups for item in group]
        outcomes = self._pools[name].run(jobs, position, reward.call_seconds or math.inf)
        output = RewardOutput(counts={"timeouts": outcomes.count(None)})
        for outcome in outcomes:
            if isinstance(outcome, str):
                raise RunFailure(f"The reward function {name} failed: {outcome}")
            output.extend(outcome or RewardOutput([0.0], [{}]))
        return output
