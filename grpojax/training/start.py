"""One start of a run, from the config to the proof, however it ends."""

import logging
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from logging.handlers import MemoryHandler
from pathlib import Path

import jax

from grpojax.algorithms.own_loss import check_elementwise
from grpojax.config.functions import standing_for
from grpojax.config.schema import Config, algorithm_in_words
from grpojax.errors import Interrupted, Refusal, RunFailure
from grpojax.models.unloading import fingerprints
from grpojax.placement import cluster, process
from grpojax.planning import frozen_files, stages
from grpojax.planning.lineage import explaining_refused_rows
from grpojax.planning.model_files import ModelFiles
from grpojax.planning.plan import Plan, make_plan
from grpojax.planning.python_objects import PythonObjects
from grpojax.records import console, files, retention
from grpojax.records.folder import RunFolder
from grpojax.records.journal import Journal
from grpojax.records.progress import Progress
from grpojax.records.recorder import Planned, Recorder
from grpojax.records.status import Heartbeat
from grpojax.runtime.buckets import Place
from grpojax.runtime.masking import describe
from grpojax.runtime.phases import phase
from grpojax.training import resuming
from grpojax.training.build.trainer import TrainerParts
from grpojax.training.identity import check_hosts_agree, describe_start
from grpojax.training.loop import run_steps
from grpojax.training.metric_check import check_metrics
from grpojax.training.stopping import Stopping

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    """How a call of `train` ended.

    `status` is `finished`, `stopped` (at `run.stop_after`) or `interrupted` (by a signal or the
    time limit). `exit_status` is what the command would exit with.
    """

    dir: Place
    status: str
    step: int
    exit_status: int = 0

    @property
    def metrics(self) -> list[dict[str, float]]:
        """Every step's line of `metrics.jsonl`."""
        return RunFolder(self.dir).records("metrics.jsonl")

    @property
    def validation(self) -> list[dict[str, float]]:
        """Every line of `validation.jsonl`."""
        return RunFolder(self.dir).records("validation.jsonl")


def start(config: Config, given: PythonObjects, started: float) -> Result:
    """Check, lock, resume and train. `started` is when the time limit began to run."""
    if config.run.own_loop:
        raise Refusal("run.own_loop: this is the config of a grpojax.Trainer. Run its script.")
    with standing_for(given.others), ExitStack() as stack:
        this = Start(config, given, started, stack)
        plan, folder, origin = this.plan, this.folder, this.origin
        if this.hosts.lead(lambda: resuming.is_done(folder, origin, plan.last_step, plan.steps)):
            result = Result(folder.path, _status(origin.step, plan), origin.step)
            log.info(
                "Nothing to do: this run has already %s, at step %d (%s).",
                result.status,
                result.step,
                folder.path,
            )
            return result
        stack.enter_context(this.stopping.listening())
        this.begin()
        stack.enter_context(this.watching())
        try:
            trainer, run = this.load()
            with phase("recording the step", is_announced=False):
                run_steps(plan, trainer, run, this.stopping)
        except Interrupted as stop:
            return this.end(stop)
        except Exception as error:
            this.end(error)
            raise
        return this.end(None)


class Start:
    """What surrounds the steps of any loop. All hosts call `begin`, `load` and at last `end`.

    Making one checks the config, takes the devices and the folder, and finds the checkpoint to go
    on from. `stack` gives all that back. Phases are named on the terminal until `narration` closes.
    """

    def __init__(
        self, config: Config, given: PythonObjects, started: float, stack: ExitStack
    ) -> None:
        self.hosts = hosts = cluster.join(config.cluster)
        self.folder = folder = RunFolder(config.run.dir)
        stack.enter_context(console.logging_to(console.terminal(quiet=hosts.index > 0)))
        self._early = MemoryHandler(0)  # Without a target, it keeps its records.
        stack.enter_context(console.logging_to(self._early))
        self._stack, self.narration = stack, stack.enter_context(ExitStack())
        if hosts.index == 0:
            self.narration.enter_context(console.naming_phases())
        with phase("checking the config, the data and the rewards", is_announced=False):
            with explaining_refused_rows(folder):
                self.plan = plan = make_plan(config, given, hosts)
            check_metrics(plan)
        with phase("finding the model's weights", is_announced=False):
            self._source = _take_weights_devices_and_folder(plan, folder, stack)
            self._entry = describe_start(plan, self._source, given) if hosts.index == 0 else {}
        self.origin = hosts.lead(lambda: resuming.find_origin(folder, self._entry))
        updates = config.train.passes * config.train.minibatches
        self.stopping = Stopping(config.run.time_limit_minutes, updates, hosts, started)
        self._journal: Journal | None = None
        self._heartbeat: Heartbeat | None = None
        self._run: Recorder | None = None
        self._before: Mapping[str, str] = {}
        self._ending = "failed", "The run ended unexpectedly."

    def begin(self) -> None:
        """Put this start on record. Until now the folder has not changed."""
        plan, folder, origin, logs = self.plan, self.folder, self.origin, self.folder.local / "logs"

        def as_the_leader() -> None:
            self._journal = resuming.begin(folder, origin, self._entry)
            counts = {"step": origin.step, "planned_steps": plan.steps}
            self._heartbeat = heartbeat = Heartbeat(folder, self._journal.is_in_place, **counts)
            self._stack.callback(lambda: heartbeat.end(*self._ending))

        self.hosts.lead(as_the_leader)
        with files.writing(logs):
            logs.mkdir(parents=True, exist_ok=True)
            log_file = console.log_file(logs / f"trainer_{self.hosts.index}.log")
        self._early.setTarget(log_file)
        self._early.close()  # That hands over what was said before there was a folder.
        console.log.removeHandler(self._early)
        self._stack.enter_context(console.logging_to(log_file))
        self._stack.enter_context(console.orbax_logging_to(log_file))
        what = algorithm_in_words(plan.config), plan.memory_plan.placement, plan.config.model.dtype
        log.info("%s: %s; %s, %s.", folder.path, *what)
        if origin.checkpoint:
            log.info("Resuming after step %d, from %s.", origin.step, origin.checkpoint)

    def watching(self) -> AbstractContextManager[None]:
        """End the process if this thread's wait for the devices stalls meanwhile."""
        report = partial(self._heartbeat.end, "failed") if self._heartbeat else None
        return self.stopping.watching(self.plan.config.run.stall_minutes, report)

    def load(self) -> tuple[TrainerParts, Recorder]:
        """Build the parts, in the state of the origin."""
        plan, folder, stack, heartbeat = self.plan, self.folder, self._stack, self._heartbeat
        with phase("loading the model"):
            logs, check_stop = folder.local / "logs", self.stopping.check_stop
            trainer = TrainerParts(plan, self._source, logs, check_stop, stack)
            progress, self._before = _restore(plan, trainer, folder, self.origin)
        if heartbeat and trainer.rollout:
            heartbeat.worker_pids = trainer.rollout.engine.pids
        planned = Planned(
            config=plan.config,
            steps=plan.steps,
            train_rows=len(plan.train),
            validation_rows=len(plan.validation),
            hosts=self.hosts,
            tokenizer=plan.tokenizer,
        )
        self._run = Recorder(
            planned, folder, self._journal, heartbeat, trainer.learner, progress, stack
        )
        return trainer, self._run

    def end(self, cause: BaseException | None) -> Result:
        """Save and write the proof, after the last step or whatever has cut the loop short."""
        plan, run, stop = self.plan, self._run, cause if isinstance(cause, Interrupted) else None
        step = run.progress.step if run else self.origin.step
        status = "interrupted" if stop else "failed" if cause else _status(step, plan)
        result = Result(self.folder.path, status, step, stop.exit_status if stop else 0)
        try:
            if run:
                run.finish(status, self._before)
            if run and isinstance(cause, jax.errors.JaxRuntimeError):
                raise RunFailure(
                    f"A device failed: {cause!s:.500}\nIf it ran out of memory, lower "
                    "train.microbatch_tokens or set train.rematerialize=true, and run the command "
                    "again."
                ) from cause
        except (RunFailure, Refusal) as failure:
            self.note_failure(failure)
            raise
        if cause and not stop:
            self.note_failure(cause)
            return result
        by_callback = run and run.progress.steering.should_stop and step < plan.steps
        why = f" by {stop.reason}" if stop else " by a callback" if by_callback else ""
        planned = f" of {plan.steps}" if plan.steps else ""
        self._ending = status, f"{status.capitalize()}{why} after step {step}{planned}."
        _summarize(result, self._ending[1])
        return result

    def note_failure(self, error: BaseException) -> None:
        """Have `status` and the log say why the run failed."""
        is_ours = isinstance(error, RunFailure | Refusal)
        self._ending = "failed", str(error) if is_ours else describe(error)
        log.debug("%s", error, exc_info=error)


def _take_weights_devices_and_folder(plan: Plan, folder: RunFolder, stack: ExitStack) -> ModelFiles:
    """A download comes before any GPU is taken, and an earlier stage's export under the lock."""
    config, hosts = plan.config, plan.hardware.hosts
    source = frozen_files.find_all(config, exports=False)
    if source.has_weights and not Path(config.model.name).is_dir():
        source.check(plan.memory_plan)
    frozen_files.check_weights(plan.memory_plan.frozen_specs, source.frozen)
    process.take_devices(config, plan.memory_plan.placement, hosts)
    check_hosts_agree(plan)
    check_elementwise(plan.memory_plan.own_loss)
    lease = hosts.lead(lambda: stack.enter_context(folder.locked()))
    stack.enter_context(folder.writing_logs(lease))
    stages_due = [
        key for key, one in {stages.POLICY: source, **source.frozen}.items() if one.scratch
    ]
    for key in stages_due:
        hosts.lead(partial(stages.keep_model, config, key))
    return frozen_files.find_all(config) if stages_due else source


def _restore(
    plan: Plan, trainer: TrainerParts, folder: RunFolder, origin: resuming.Origin
) -> tuple[Progress, dict[str, str]]:
    """Load the origin's state. Also give the fingerprints of this folder's first weights."""
    hosts, name = plan.hardware.hosts, "fingerprints/before.json"

    def current() -> dict[str, str]:
        return fingerprints(trainer.learner.architecture, trainer.learner.arrays["params"])

    is_resumed = origin.checkpoint and not origin.is_fork
    before = hosts.lead(lambda: folder.read(name)) if is_resumed else {}
    if not before and not origin.is_fork:
        before = current()
    progress = origin.progress(plan.data.stored_prompt)
    if origin.checkpoint:
        trainer.restore(origin.checkpoint, progress)
    before = before or current()
    hosts.lead(lambda: folder.write_json(name, before))
    return progress, before


def _status(step: int, plan: Plan) -> str:
    return "finished" if step >= plan.steps or plan.config.run.own_loop else "stopped"


def _summarize(result: Result, sentence: str) -> None:
    if result.status == "interrupted":
        sentence += " The same command resumes it."
    log.info("%s", sentence)
    for name in console.HEADLINES:
        sets = retention.comparable_scores(RunFolder(result.dir), f"validation/{name}")
        if sets and len(scores := sets[-1]) > 1:
            ends = scores[min(scores)], min(scores), scores[max(scores)], max(scores)
            log.info("Held-out %s: %.3f at step %d before, %.3f at step %d after.", name, *ends)
            break
