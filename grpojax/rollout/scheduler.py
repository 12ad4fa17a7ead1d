"""Which groups make a step's batch, what is in flight meanwhile, and when weights are published."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import NamedTuple, NoReturn

import numpy as np

from grpojax.advantages import is_tie
from grpojax.config.schema import Config
from grpojax.data import difficulty
from grpojax.errors import RunFailure
from grpojax.models.tensors import Params
from grpojax.rewards.summary import require_figure, summarize, verdicts
from grpojax.rollout import quotas
from grpojax.rollout.sampler import Sampler
from grpojax.rollout.scorer import Play, Scorer
from grpojax.runtime.metrics import means
from grpojax.types import Batch, Branch, Group, MixtureState, Prompt, SourceState

Draw = Callable[
    [int, int, MixtureState, Mapping[str, float], bytes], tuple[list[Prompt], MixtureState]
]
"""From some draw on, gives so many prompts by the turns, weights and ties, and the next turns."""
_RESTING = "sampling/resting_rows"
_OF_DYNAMIC_SAMPLING = ("sampling/rounds", "sampling/dropped_groups", "sampling/surplus_groups")
_OF_STALENESS = ("sampling/staleness_mean", "sampling/staleness_max")
_MOST_FAILED_DRAWS = 8
"""An environment that fails on so many prompts in a row is broken, whatever the rows."""
log = logging.getLogger(__name__)


def metric_names(config: Config) -> list[str]:
    """List what a batch reports beside the summary of its rewards."""
    dynamic = _OF_DYNAMIC_SAMPLING if config.algorithm.dynamic_sampling else ()
    resting = [_RESTING] if config.algorithm.draw_by_difficulty else []
    return ["tokens/generated", "rollout/occupancy", *_OF_STALENESS, *dynamic, *resting]


class _Round(NamedTuple):
    """Groups that are being sampled, and the call that waits for them."""

    groups: Sequence[Group]
    slots_before: int
    wait: Callable[[], list[Group]]


@dataclass
class _Tally:
    """What the rounds for one step's batch have come to.

    `failed` has the groups of the latest rounds, as far back as none of their episodes was played.
    """

    rounds: int = 0
    drawn: int = 0
    tokens: int = 0
    slots: int = 0
    finished: int = 0
    dropped: list[Group] = field(default_factory=list)
    failed: list[Group] = field(default_factory=list)
    logged: list[tuple[str, float]] = field(default_factory=list)


class Scheduler:
    """Gives the loop one batch for each step, which it samples in rounds.

    A round starts new groups and, with `rollout.slice_tokens`, adds a slice to the unfinished ones.
    Only counts of tokens and groups decide what happens, and never the time, so a run repeats. An
    engine with devices of its own begins the next batch while this one trains, if staleness allows.

    After `catch_up`, all that is in flight is data for a checkpoint, as `state` gives it.
    """

    def __init__(
        self,
        config: Config,
        state: SourceState,
        *,
        draw: Draw,
        sampler: Sampler,
        play: Play,
        scorer: Scorer,
        store_dropped: Callable[[Sequence[Group], int], object],
        overlaps: bool = False,
        engines_turn: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self._rollout, self._algorithm = rollout, algorithm = config.rollout, config.algorithm
        self._draw, self._sampler, self._play, self._scorer = draw, sampler, play, scorer
        self._keep_groups, self._store_dropped = config.run.keep_groups, store_dropped
        self._meters, self._overlaps, self._engines_turn = scorer.meters, overlaps, engines_turn
        self._round = algorithm.prompts_per_round if algorithm.dynamic_sampling else None
        self._most_draws = (self._round or rollout.prompts_per_step) * algorithm.max_sampling_rounds

        self._given = state.cursor, state.turns
        self._ahead, self._pending, self._share = state.ahead, state.pending, state.share
        self._ties = state.ties if algorithm.draw_by_difficulty else b""
        latest = state.ahead or state
        self._cursor, self._turns = latest.cursor, latest.turns
        self._weights: Mapping[str, float] = {}
        self._started: _Round | None = None
        self._step, self._tally = 0, _Tally()

    def publish(self, policy: Params, version: int) -> None:
        """Give the engine the weights after step `version`, unless it has them."""
        if self._sampler.version != version:
            with self._meters("publish"):
                self._sampler.publish(policy, version)

    def next_batch(self, step: int, weights: Mapping[str, float]) -> Batch:
        """Give a step's scored groups. A mixture's draws from now on go by any `weights`."""
        self._weights, self._step = weights, step
        batch, self._ahead = self._ahead or self._collect(step), None
        self._given = batch.cursor, batch.turns
        if self._overlaps:
            self._started = self._start_round(step + 1)
        return _with_staleness(batch, step - 1, self._algorithm.routing_replay)

    def catch_up(self) -> None:
        """Wait for what the engine has been sampling meanwhile, and score it."""
        if self._started:
            self._ahead = self._collect(self._step + 1)

    def state(self) -> SourceState:
        """Give the scheduler's part of a checkpoint."""
        return SourceState(*self._given, self._ahead, self._pending, self._share, self._ties)

    def _collect(self, step: int) -> Batch:
        """Sample rounds until a step has its groups, or nothing more may be drawn."""
        with self._engines_turn():
            while True:
                started, self._started = self._started or self._start_round(step), None
                self._end_round(started, step)
                taken = self._ready()[: self._rollout.prompts_per_step]
                if self._is_enough(taken, step):
                    return self._batch(taken, step)

    def _ready(self) -> list[Group]:
        return [group for group in self._pending if group.is_finished]

    def _is_enough(self, taken: Sequence[Group], step: int) -> bool:
        wanted, bound = self._rollout.prompts_per_step, self._rollout.max_staleness
        rest = [group for group in self._pending if group not in taken]
        if len(taken) < wanted:
            return not rest and self._tally.drawn >= self._most_draws
        due = [quotas.due_step(min(e.first_version for e in g.episodes), bound) for g in rest]
        return not self._rollout.is_sliced or quotas.can_wait(due, step, wanted)

    def _draws(self, step: int) -> int:
        """Say how many new groups the next round starts."""
        wanted, ready, share = self._rollout.prompts_per_step, len(self._ready()), self._share
        most = self._most_draws - self._tally.drawn
        if not self._rollout.is_sliced:
            count = wanted if share is None else quotas.draws_for(wanted - ready, share)
            return min(self._round or count, most)
        # A step's worth in each round keeps the engine as full as the completions are long.
        count = self._round or math.ceil(wanted / (share or 1))
        due = quotas.due_step(self._sampler.version or 0, self._rollout.max_staleness)
        room = wanted * (due - step + 1) - len(self._pending)
        return max(min(count - max(ready - wanted, 0), room, most), 0)

    def _start_round(self, step: int) -> _Round:
        count = self._draws(step)
        prompts, self._turns = self._draw(
            self._cursor, count, self._turns, self._weights, self._ties
        )
        groups = [group for group in self._pending if not group.is_finished]
        groups += [Group(number, prompt) for number, prompt in enumerate(prompts, self._cursor)]
        self._cursor += count
        self._tally.drawn += count
        with self._meters("rollout"):
            return _Round(groups, self._sampler.slots, self._play(groups, step - 1))

    def _end_round(self, started: _Round, step: int) -> None:
        """Take the engine's tokens, and score the groups that they finish."""
        tally = self._tally
        with self._meters("rollout"):
            grown = started.wait()
        growing = [group for group in grown if not group.is_finished]
        if finished := [group for group in grown if group.is_finished]:
            finished, logged = self._scorer.scored(finished, step - 1)
            tally.logged += logged.items()
        failed = [group for group in finished if all(e.has_failed for e in group.episodes)]
        if len(failed) < len(grown):
            tally.failed = []
            failed = failed if self._rollout.is_sliced else []  # Or they would fill a batch.
        else:
            tally.failed += failed
            self._check_failures()
        tally.drawn -= len(failed)  # Other rows are drawn in their place.
        kept = [group for group in finished if group not in failed and self._is_wanted(group)]
        if self._algorithm.draw_by_difficulty:
            scored = [g for g in finished if any(e.reward is not None for e in g.episodes)]
            outcomes = [(group.prompt.index, self._is_tied(group)) for group in scored]
            self._ties = difficulty.updated(self._ties, outcomes)
        self._pending = tuple(sorted([*self._ready(), *growing, *kept], key=_by_draw))
        tally.dropped += [group for group in finished if group not in kept]
        tally.rounds += 1
        tally.slots += self._sampler.slots - started.slots_before
        tally.finished += len(finished)
        tally.tokens += _tokens([*growing, *finished]) - _tokens(started.groups)

    def _check_failures(self) -> None:
        tally = self._tally
        if len(tally.failed) >= _MOST_FAILED_DRAWS:
            episodes = [e.transcript for g in tally.failed for e in g.episodes if e.transcript]
            raise RunFailure(
                f"The environment failed in all {len(episodes)} episodes of {len(tally.failed)} "
                f"prompts in a row. {episodes[0].failure}"
            )

    def _batch(self, taken: Sequence[Group], step: int) -> Batch:
        """Close the tally. Without slices, what is left over is dropped, as DAPO does."""
        tally, self._tally = self._tally, _Tally()
        rest = tuple(group for group in self._pending if group not in taken)
        self._pending, surplus = (rest, ()) if self._rollout.is_sliced else ((), rest)
        # Rewards are reported over the dropped groups too: the kept ones are a biased sample.
        seen = sorted([*taken, *tally.dropped, *surplus], key=_by_draw)
        metrics = means(tally.logged) | summarize(seen, self._scorer.pass_reward)
        metrics["tokens/generated"] = tally.tokens
        if tally.slots:
            metrics["rollout/occupancy"] = tally.tokens / tally.slots
        if self._algorithm.dynamic_sampling:
            self._check_informative(len(taken), tally, step)
            counts = tally.rounds, len(tally.dropped), len(surplus)
            metrics |= dict(zip(_OF_DYNAMIC_SAMPLING, counts, strict=True))
            informative = tally.finished - len(tally.dropped)
            self._share = quotas.updated_share(self._share, informative, tally.finished)
        if self._algorithm.draw_by_difficulty:
            metrics[_RESTING] = len(self._ties) - self._ties.count(0)
        return Batch(tuple(taken), self._cursor, metrics, self._turns)

    def _is_wanted(self, group: Group) -> bool:
        """Keep every group or, under DAPO's dynamic sampling, those whose rewards differ."""
        return not (self._algorithm.dynamic_sampling and self._is_tied(group))

    def _is_tied(self, group: Group) -> bool:
        name = self._algorithm.filter_metric
        valid = [episode.score for episode in group.episodes if episode.reward is not None]
        require_figure("algorithm.filter_metric", name, valid)
        figures = (score.figure(name) for score in valid)
        return is_tie(figure for figure in figures if figure is not None)

    def _check_informative(self, informative: int, tally: _Tally, step: int) -> None:
        if not informative:
            self._give_up(tally.dropped, step)
        if informative < (wanted := self._rollout.prompts_per_step):
            log.warning(
                "After %d prompts only %d of %d groups are informative; training on those.",
                tally.drawn,
                informative,
                wanted,
            )

    def _give_up(self, dropped: Sequence[Group], step: int) -> NoReturn:
        """Store some of the groups, and say whether the task is too hard or too easy."""
        pass_reward, keep = self._scorer.pass_reward, self._keep_groups
        passed = [has_passed for g in dropped for _, has_passed in verdicts(g, pass_reward)]
        if not passed:
            cause = "No completion got a score."
        elif not any(passed):
            cause = "All completions were wrong: the task is too hard, or the reward misreads them."
        elif all(passed):
            cause = "All completions were right: the task is too easy, or the reward too lenient."
        else:
            cause = f"{sum(passed)} of {len(passed)} completions were right."
        if kept := dropped if keep == "all" else dropped[:keep]:
            path = self._store_dropped(kept, step)
            cause += f" Read some of them in {path}, and try the reward there with `grpojax score`."
        raise RunFailure(
            f"Dynamic sampling found no group with differing rewards among {len(dropped)} prompts. "
            f"{cause} To look further, raise rollout.group_size or algorithm.max_sampling_rounds."
        )


def _by_draw(group: Group) -> int:
    return group.draw


def _tokens(groups: Sequence[Group]) -> int:
    return sum(episode.own_tokens for group in groups for episode in group.episodes)


def _with_staleness(batch: Batch, version: int, replays_routes: bool) -> Batch:
    """Mark the tokens that older weights than `version` had a part in, and report their lag.

    Say old weights sampled A, and new ones read A again and sampled B. The learner replays the old
    experts for A, where the engine chose anew, so the two need not agree on B either. A group
    shares its prompt's experts, so the same holds for a branch that only began under new weights.
    """
    lags: list[np.ndarray] = []

    def marked_branch(branch: Branch) -> Branch:
        lags.append(version - branch.token_versions())
        if replays_routes and branch.routes is not None:
            return replace(branch, stale_tokens=len(branch.ids))
        return replace(branch, stale_tokens=int(np.count_nonzero(lags[-1])))

    def marked(group: Group) -> Group:
        if all(episode.first_version == version for episode in group.episodes):
            return group
        own = (replace(e, branches=tuple(map(marked_branch, e.branches))) for e in group.episodes)
        return replace(group, episodes=tuple(own))

    groups = tuple(map(marked, batch.groups))
    episodes = [episode for group in groups for episode in group.episodes]
    mean = sum(int(lag.sum()) for lag in lags) / max(sum(len(one.ids) for one in episodes), 1)
    most = version - min(episode.first_version for episode in episodes)
    figures = dict(zip(_OF_STALENESS, (mean, most), strict=True))
    return replace(batch, groups=groups, metrics={**batch.metrics, **figures})
