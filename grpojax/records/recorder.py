"""Puts a run on record as it goes: steps, validations, checkpoints, and the proof at the end."""

import logging
import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from grpojax.chat.tokenizer import Tokenizer
from grpojax.config.callbacks import Callbacks, CallbackState
from grpojax.config.schema import Config
from grpojax.learner.learner import Learner
from grpojax.models.unloading import fingerprints, tree_checksums
from grpojax.records import retention
from grpojax.records.checkpoints import Checkpoints
from grpojax.records.console import HEADLINES, Display
from grpojax.records.folder import LOGS, RunFolder
from grpojax.records.journal import Journal
from grpojax.records.loggers import LOGGERS
from grpojax.records.progress import Progress
from grpojax.records.sample_lines import sample_lines, worst_groups
from grpojax.records.status import Heartbeat
from grpojax.runtime.hosts import Hosts
from grpojax.runtime.masking import masked
from grpojax.runtime.metrics import require
from grpojax.runtime.phases import phase
from grpojax.runtime.plain_data import digest
from grpojax.types import Batch, Group

T = TypeVar("T")
METRICS = ("step", "eta_seconds")
OF_ADVANTAGES = ("advantages/std", "advantages/max")
_ASSUMED_DISK_BYTES_A_SECOND = 100e6
Validate = Callable[[int], tuple[Sequence[Group], Mapping[str, float]]]
log = logging.getLogger(__name__)


class Planned(NamedTuple):
    """What the records need of a run's plan."""

    config: Config
    steps: int
    train_rows: int
    validation_rows: int
    hosts: Hosts
    tokenizer: Tokenizer


class Recorder:
    """All hosts call each method together, and only the leader, which has the journal, writes.

    `progress` is the last step on record. Nothing is saved while the `learner` is past it. A step's
    logs are written behind the next step, and every other use of the journal waits for them.
    """

    def __init__(
        self,
        plan: Planned,
        folder: RunFolder,
        journal: Journal | None,
        heartbeat: Heartbeat | None,
        learner: Learner,
        progress: Progress,
        stack: ExitStack,
    ) -> None:
        self.progress, self.step_seconds = progress, 0.0
        self._plan, self._folder, self._learner = plan, folder, learner
        self._journal, self._heartbeat, self._hosts = journal, heartbeat, plan.hosts
        self._checkpoints = Checkpoints(folder, self._hosts)
        stack.callback(self._checkpoints.close)
        self._saved_step, self._saved_at = progress.step, time.monotonic()
        self._recorded_updates = learner.updates
        self._must_see_metric = plan.config.checkpoint.is_ranked
        self._recent: deque[float] = deque(maxlen=20)
        self._loggers = [LOGGERS[name](folder) for name in plan.config.run.loggers if journal]
        self._display = Display(plan.config, progress.step, plan.steps) if journal else None
        for part in filter(None, [*self._loggers, self._display]):
            stack.callback(part.close)
        self._writer = stack.enter_context(ThreadPoolExecutor(1))
        self._writing: Future[None] = self._writer.submit(lambda: None)

    @property
    def save_seconds(self) -> float:
        """How long a save and the proof may take: by the last save, else by the state's size."""
        size = 3 * sum(array.nbytes for array in self._learner.arrays["params"].values())
        return 5 + 3 * (self._checkpoints.seconds or size / _ASSUMED_DISK_BYTES_A_SECOND)

    def record(
        self,
        progress: Progress,
        batch: Batch,
        advantages: Sequence[float],
        measured: Mapping[str, float],
    ) -> None:
        """Store the step that has just led to `progress`. Each episode has an advantage."""
        step = progress.step
        # A start's first step also warms up, so it stands for the others only until there are some.
        seconds = max(measured["step_time"] - measured["time/compile"], 0.0)
        if self.step_seconds:
            self._recent.append(seconds)
        self.step_seconds = measured["step_time"]
        eta = max(self._plan.steps - step, 0) * statistics.fmean(self._recent or [seconds])
        if advantages and not self._plan.config.algorithm.is_supervised:
            spread = np.std(advantages), np.abs(advantages).max()
            measured = {**measured, **dict(zip(OF_ADVANTAGES, map(float, spread), strict=True))}
        # The step comes first in its line, and no reward function's extra may replace it.
        metrics = {"step": step, **measured} | dict(zip(METRICS, (step, eta), strict=True))
        weights = digest(tree_checksums(self._learner.arrays["params"]))
        keep = self._plan.config.run.keep_groups
        first = range(len(batch.groups) if keep == "all" else keep)

        def write(journal: Journal) -> None:
            journal.add_checkpoints()
            worst = worst_groups(batch.groups, advantages).difference(first) if keep else ()
            lines = partial(sample_lines, batch.groups, advantages, self._plan.tokenizer)
            journal.add_step(metrics, batch.groups, lines(first), weights, lines(worst))
            for logger in self._loggers:
                logger.add_samples(step)
            if self._heartbeat:
                self._heartbeat.update(step=step, eta_seconds=eta if self._plan.steps else None)

        def begin(journal: Journal) -> None:
            self._writing = self._writer.submit(write, journal)

        self._lead(begin)
        self.progress, self._recorded_updates = progress, self._learner.updates
        if self._display:
            self._display.show(metrics)
        self._mirror(metrics)
        self._require_metric(metrics, is_validation=False)

    def follow_up(self, callbacks: Callbacks, validate: Validate) -> None:
        """Call back and validate, as far as that is due and has not been done for the last step."""
        self._call_back(callbacks, "step")
        if self._wants_validation():
            self._record_validation(*validate(self.progress.step))
        self._call_back(callbacks, "validation")

    def _wants_validation(self) -> bool:
        """Tell whether this step is to be validated, and has not been."""
        step, period = self.progress.step, self._plan.config.validation.every_steps
        is_an_end = step in (0, self._plan.steps) or self.progress.steering.should_stop
        if not (self._plan.validation_rows and (is_an_end or _is_due(step, period))):
            return False
        return self._lead(lambda journal: journal.validated != step)

    def _record_validation(self, groups: Sequence[Group], metrics: Mapping[str, float]) -> None:
        """Store a validation."""
        self._lead(lambda journal: journal.add_validation(metrics, groups))
        self._mirror(metrics)
        if name := next((name for name in HEADLINES if f"validation/{name}" in metrics), None):
            figure = metrics[f"validation/{name}"]
            log.info("validation at step %d: %s %.3f", metrics["step"], name, figure)
        if metrics.get("validation/environment/failure_ratio") != 1:  # Else nothing was scored.
            self._require_metric(metrics, is_validation=True)

    def _call_back(self, callbacks: Callbacks, event: str) -> None:
        """Show the callbacks this step's record of an event, unless they have seen it."""
        step, before = self.progress.step, self.progress.steering

        def call(journal: Journal) -> CallbackState:
            metrics = journal.last_record(event)
            return callbacks(event, metrics, before) if metrics.get("step") == step else before

        if callbacks.functions and before.seen.get(event) != step:
            self.progress = replace(self.progress, steering=self._lead(call))

    def wants_save(self) -> bool:
        """Tell whether a period is over, a callback asks, or the validation is among the best."""
        config, step = self._plan.config.checkpoint, self.progress.step

        def decide(journal: Journal) -> bool:
            minutes = (time.monotonic() - self._saved_at) / 60
            if _is_due(step, config.every_steps) or minutes > (config.every_minutes or math.inf):
                return True
            if self.progress.steering.save_step == step:
                return True
            if not (config.keep_best and journal.validated == step):
                return False
            self._checkpoints.wait()
            return step in retention.among_the_best(self._folder, self._candidates(), config)

        self._hosts.gather(self._checkpoints.check)
        return self._lead(decide, reads_logs=False)

    def save(self) -> None:
        """Start saving the last step, unless it is saved."""
        config, step = self._plan.config.checkpoint, self.progress.step
        if step == self._saved_step:
            return
        with phase("saving"):
            self._hosts.gather(self._checkpoints.wait)
            keep = self._lead(lambda _: retention.kept(self._folder, self._candidates(), config))
            if self.progress.steering.is_behind(step):  # A resume will go back to the last one.
                keep = {*keep, self._saved_step}
            self._checkpoints.save(self._learner.arrays, self.progress, keep)
        self._saved_step, self._saved_at = step, time.monotonic()

    def save_and_wait(self) -> None:
        """Save a step that is not yet in this folder, even the one that it began at."""
        self._saved_step = -1
        self.save()
        self._hosts.gather(self._checkpoints.wait)

    def finish(self, status: str, before: Mapping[str, str]) -> None:
        """Save, wait for the disk, and write the proof, unless the weights are past the logs."""
        if self._learner.updates != self._recorded_updates:
            self._checkpoints.close()  # A save that is under way may fail as this step did.
            saved = self._folder.saved_steps()
            log.warning(
                "Step %d changed the weights but did not end, so they are not saved. The same "
                "command goes back to %s.",
                self.progress.step + 1,
                f"the checkpoint of step {saved[-1]}" if saved else "its last checkpoint, if any",
            )
            return
        self.save()
        with phase("finishing the checkpoint and the proof"):
            after = fingerprints(self._learner.architecture, self._learner.arrays["params"])
            self._hosts.gather(self._checkpoints.wait)
        unchanged = [name for name in after if after[name] == before[name]]

        def write(journal: Journal) -> None:
            journal.add_checkpoints()
            self._folder.write_json("fingerprints/after.json", after)
            proof = {
                "status": status,
                "planned_steps": self._plan.steps,
                "completed_steps": self.progress.step,
                "log_records": len(self._folder.lines(LOGS["step"])),
                "train_rows": self._plan.train_rows,
                "validation_rows": self._plan.validation_rows,
                "before_hash": digest(before),
                "after_hash": digest(after),
                "trainable_tensors": len(after),
                "changed_tensors": len(after) - len(unchanged),
                "unchanged_tensors": len(unchanged),
                "unchanged_names": unchanged,
                "useful_updates": self.progress.useful_updates,
            }
            journal.add("end", self.progress.step, proof=digest(proof))
            self._folder.write_json("proof.json", proof | {"chain_head": journal.head})

        self._lead(write)

    def _candidates(self) -> set[int]:
        """Give the saved steps with this one."""
        return {*self._folder.saved_steps(), self.progress.step}

    def _lead(self, work: Callable[[Journal], T], reads_logs: bool = True) -> T:
        def in_place() -> T:
            assert self._journal
            if reads_logs or self._writing.done():
                self._writing.result()  # A write that failed raises here, and so before any save.
            self._journal.check_in_place()
            return work(self._journal)

        return self._hosts.lead(in_place)

    def _mirror(self, metrics: Mapping[str, float]) -> None:
        for logger in self._loggers:
            logger.log(masked(metrics))

    def _require_metric(self, metrics: Mapping[str, float], is_validation: bool) -> None:
        """At a start's first chance, refuse to rank by a metric that the run has never logged."""
        metric = self._plan.config.checkpoint.metric
        if self._must_see_metric and metric.startswith("validation/") == is_validation:
            if not self._lead(lambda _: bool(retention.comparable_scores(self._folder, metric))):
                require("checkpoint.metric", metric, metrics)
            self._must_see_metric = False


def _is_due(step: int, period: int | None) -> bool:
    return period is not None and step % period == 0
