"""One start of a run, from the config to the proof, however it ends."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax

from grpojax.algorithms.own_loss import check_elementwise
from grpojax.config.functions import standing_for
from grpojax.config.schema import Config, algorithm_in_words
from grpojax.errors import Interrupted, Refusal, RunFailure
from grpojax.models.unloading import fingerprints
from grpojax.placement import process
from grpojax.planning import frozen_files, stages
from grpojax.planning.lineage import explaining_refused_rows
from grpojax.planning.model_files import ModelFiles
from grpojax.planning.plan import Plan, find_hosts, make_plan
from grpojax.planning.python_objects import PythonObjects
from grpojax.records import console, files, retention
from grpojax.records.folder import RunFolder
from grpojax.records.progress import Progress
from grpojax.records.recorder import Planned, Recorder
from grpojax.records.status import Heartbeat
from grpojax.runtime.phases import phase
from grpojax.training import resuming
from grpojax.training.build.trainer import Trainer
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

    dir: Path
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
    with ExitStack() as stack:
        hosts, folder = find_hosts(config), RunFolder(Path(config.run.dir))
        stack.enter_context(console.logging_to(console.terminal(quiet=hosts.index > 0)))
        if hosts.index == 0:
            stack.enter_context(console.naming_phases())
        stack.enter_context(standing_for(given.others))
        with phase("checking the config, the data and the rewards", is_announced=False):
            with explaining_refused_rows(folder):
                plan = make_plan(config, given, hosts)
            check_metrics(plan)
        with phase("finding the model's weights", is_announced=False):
            source = _take_weights_devices_and_folder(plan, folder, stack)
            entry = describe_start(plan, source, given) if hosts.index == 0 else {}
        origin = hosts.lead(lambda: resuming.find_origin(folder, entry))
        if hosts.lead(lambda: resuming.is_done(folder, origin, plan.last_step, plan.steps)):
            result = Result(folder.path, _status(origin.step, plan), origin.step)
            log.info(
                "Nothing to do: this run has already %s, at step %d (%s).",
                result.status,
                result.step,
                folder.path,
            )
            return result
        updates = config.train.passes * config.train.minibatches
        stopping = Stopping(config.run.time_limit_minutes, updates, hosts, started)
        stack.enter_context(stopping.listening())
        return _train(plan, source, folder, origin, entry, stopping, stack)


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
    hosts.lead(lambda: stack.enter_context(folder.locked()))
    stages_due = [
        key for key, one in {stages.POLICY: source, **source.frozen}.items() if one.scratch
    ]
    for key in stages_due:
        hosts.lead(partial(stages.keep_model, config, key))
    return frozen_files.find_all(config) if stages_due else source


def _train(
    plan: Plan,
    source: ModelFiles,
    folder: RunFolder,
    origin: resuming.Origin,
    entry: Mapping[str, Any],
    stopping: Stopping,
    stack: ExitStack,
) -> Result:
    hosts, logs = plan.hardware.hosts, folder.path / "logs"
    journals = []
    hosts.lead(lambda: journals.append(resuming.begin(folder, origin, entry)))
    journal = journals[0] if journals else None
    counts = {"step": origin.step, "planned_steps": plan.steps}
    heartbeat = Heartbeat(folder, journal.is_in_place, **counts) if journal else None
    ending = "failed", "The run ended unexpectedly."
    if heartbeat:
        stack.callback(lambda: heartbeat.end(*ending))
    with files.writing(logs):
        logs.mkdir(exist_ok=True)
        log_file = console.log_file(logs / f"trainer_{hosts.index}.log")
    stack.enter_context(console.logging_to(log_file))
    stack.enter_context(console.orbax_logging_to(log_file))
    report = partial(heartbeat.end, "failed") if heartbeat else None
    stack.enter_context(stopping.watching(plan.config.run.stall_minutes, report))
    what = algorithm_in_words(plan.config), plan.memory_plan.placement, plan.config.model.dtype
    log.info("%s: %s; %s, %s.", folder.path, *what)
    if origin.checkpoint:
        log.info("Resuming after step %d, from %s.", origin.step, origin.checkpoint)

    try:
        with phase("loading the model"):
            trainer = Trainer(plan, source, logs, stopping.check_stop, stack)
            progress, before = _restore(plan, trainer, folder, origin)
        if heartbeat and trainer.rollout:
            heartbeat.worker_pids = trainer.rollout.engine.pids
        rows = len(plan.train), len(plan.validation)
        planned = Planned(plan.config, plan.steps, *rows, hosts, plan.tokenizer)
        run = Recorder(planned, folder, journal, heartbeat, trainer.learner, progress, stack)
        stop = _run_to_the_proof(plan, trainer, run, stopping, before)
        step, by_callback = run.progress.step, run.progress.steering.should_stop
    except Interrupted as before_any_step:
        stop, step, by_callback = before_any_step, origin.step, False
    except (RunFailure, Refusal) as failure:
        ending = "failed", str(failure)
        log.debug("%s", failure, exc_info=True)
        raise
    status = "interrupted" if stop else _status(step, plan)
    cause = " by a callback" if by_callback and step < plan.steps else ""
    cause = f" by {stop.reason}" if stop else cause
    ending = status, f"{status.capitalize()}{cause} after step {step} of {plan.steps}."
    result = Result(folder.path, status, step, stop.exit_status if stop else 0)
    _summarize(result, ending[1])
    return result


def _run_to_the_proof(
    plan: Plan, trainer: Trainer, run: Recorder, stopping: Stopping, before: Mapping[str, str]
) -> Interrupted | None:
    """Train, then save and write the proof, however it ends. Give any interruption."""
    try:
        with phase("recording the step", is_announced=False):
            run_steps(plan, trainer, run, stopping)
    except Interrupted as stop:
        run.finish("interrupted", before)
        return stop
    except Exception as error:
        run.finish("failed", before)
        if isinstance(error, jax.errors.JaxRuntimeError):
            raise RunFailure(
                f"A device failed: {error!s:.500}\nIf it ran out of memory, lower "
                "train.microbatch_tokens or set train.rematerialize=true, and run the command "
                "again."
            ) from error
        raise
    run.finish(_status(run.progress.step, plan), before)
    return None


def _restore(
    plan: Plan, trainer: Trainer, folder: RunFolder, origin: resuming.Origin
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
    return "finished" if step >= plan.steps else "stopped"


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
