"""The training loop. Every algorithm, engine and layout runs through it."""

import math
import time

from grpojax.learner.optimizer import learning_rate
from grpojax.samples import Batch
from grpojax.training.crew import Crew
from grpojax.training.plan import Plan
from grpojax.training.recorder import Recorder
from grpojax.training.stopping import Stopping


def run_steps(plan: Plan, crew: Crew, run: Recorder, stopping: Stopping) -> None:
    """Train from the last step on record. A step is recorded whole, or not at all."""
    validate_if_due(crew, run)
    for step in range(run.progress.step + 1, plan.last_step + 1):
        stopping.reserve = run.save_seconds
        stopping.between_steps(run.step_seconds, crew.learner.updates_a_step)
        take_step(step, plan, crew, run)
        validate_if_due(crew, run)
        with crew.meters("checkpoint"):
            if run.wants_save():
                run.save()


def take_step(step: int, plan: Plan, crew: Crew, run: Recorder) -> None:
    """Publish, sample, score, update, record."""
    config, began = plan.config, time.perf_counter()
    crew.publish(version=step - 1)
    batch = run.progress.ahead or crew.collector.collect(run.progress.cursor, step)

    # With stale samples allowed, the engine samples the next batch while this one trains.
    ahead: Batch | None = None
    if config.rollout.max_staleness:
        crew.collector.prefetch(batch.cursor)

    def wait_for_next_batch() -> None:
        nonlocal ahead
        if config.rollout.max_staleness:
            ahead = crew.collector.collect(batch.cursor, step + 1)

    rate = learning_rate(config.train, step, plan.steps)
    max_gap = math.inf if run.progress.ahead else float(config.rollout.max_logprob_gap)
    with crew.meters("train"):
        update = crew.learner.update(batch.groups, rate, max_gap, wait_for_next_batch)
    costs = crew.meters.read() | {"step_time": time.perf_counter() - began}
    run.record(batch, update, ahead, costs)


def validate_if_due(crew: Crew, run: Recorder) -> None:
    """Score the held-out rows with the current weights."""
    if run.wants_validation():
        crew.publish(version=run.progress.step)
        run.record_validation(crew.collector.validate(run.progress.step)[1])
