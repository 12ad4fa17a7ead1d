"""The training loop. Every algorithm, engine and layout runs through it."""

import time

from grpojax.algorithms.algorithm import Credit
from grpojax.algorithms.settings import learning_rate
from grpojax.learner.totals import Totals
from grpojax.planning.plan import Plan
from grpojax.records.recorder import Recorder
from grpojax.training import culprits
from grpojax.training.build.trainer import TrainerParts
from grpojax.training.stopping import Stopping
from grpojax.types import Batch


def run_steps(plan: Plan, trainer: TrainerParts, run: Recorder, stopping: Stopping) -> None:
    """Train from the last step on record. A step is recorded whole, or not at all."""
    run.follow_up(plan.callbacks, trainer.validate)
    for step in range(run.progress.step + 1, plan.last_step + 1):
        if run.progress.steering.should_stop:
            break
        stopping.between_steps(run.step_seconds, run.save_seconds)
        take_step(step, plan, trainer, run, stopping)
        run.follow_up(plan.callbacks, trainer.validate)
        with trainer.meters("checkpoint"):
            if run.wants_save():
                run.save()


def take_step(step: int, plan: Plan, trainer: TrainerParts, run: Recorder, stop: Stopping) -> None:
    """Publish, sample, give credit, update, record."""
    rate, began = learning_rate(plan.config.train, step, plan.steps), time.perf_counter()
    trainer.source.publish(trainer.learner.policy, version=step - 1)
    batch = trainer.source.next_batch(step, run.progress.steering.weights)
    with trainer.meters("train"):
        credit = trainer.algorithm.credit(batch.groups)
        totals = update(trainer, batch, credit, step, rate, stop)
    metrics = {**batch.metrics, **trainer.algorithm.observe(credit, totals.metrics(rate))}
    metrics |= trainer.meters.read(began, batch.tokens, totals["operations"])
    is_useful = credit.has_signal and metrics["grad_norm"] > 0
    run.record(trainer.progress_after(run.progress, is_useful), batch, credit.advantages, metrics)


def update(
    trainer: TrainerParts, batch: Batch, credit: Credit, step: int, rate: float, stop: Stopping
) -> Totals:
    """Make a step's optimizer updates. Until the first, the step can be abandoned."""
    learner, totals = trainer.learner, Totals()
    loss = trainer.algorithm.adapted(trainer.loss, step)
    minibatches = trainer.minibatches.of(credit.samples, loss, learner.forward)
    for number, minibatch in enumerate(minibatches, 1):
        totals.update(learner.forward_backward(minibatch, loss))
        totals.check_gap(trainer.max_logprob_gap)
        if number == len(minibatches):
            trainer.source.catch_up()  # So weights are never saved without the batch ahead.
        with culprits.named(learner, minibatch, loss, batch.groups, bool(trainer.rollout)):
            totals.update(learner.optim_step(rate))
        stop.must_finish_step = number < len(minibatches)
    return totals
