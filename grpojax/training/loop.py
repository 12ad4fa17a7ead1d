"""The training loop. Every algorithm, engine and layout runs through it."""

import time
from collections.abc import Sequence
from functools import partial

from grpojax.algorithms.settings import learning_rate
from grpojax.learner.learner import NotFinite
from grpojax.learner.sample import TrainingSample
from grpojax.learner.totals import Totals
from grpojax.planning.plan import Plan
from grpojax.records.recorder import Recorder
from grpojax.training import culprits
from grpojax.training.build.trainer import TrainerParts
from grpojax.training.stopping import Stopping
from grpojax.types import Group


def run_steps(plan: Plan, trainer: TrainerParts, run: Recorder, stopping: Stopping) -> None:
    """Train from the last step on record. A step is recorded whole, or not at all."""
    follow_up(plan, trainer, run)
    for step in range(run.progress.step + 1, plan.last_step + 1):
        if run.progress.steering.should_stop:
            break
        stopping.between_steps(run.step_seconds, run.save_seconds)
        take_step(step, plan, trainer, run, stopping)
        follow_up(plan, trainer, run)
        with trainer.meters("checkpoint"):
            if run.wants_save():
                run.save()


def take_step(
    step: int, plan: Plan, trainer: TrainerParts, run: Recorder, stopping: Stopping
) -> None:
    """Publish, sample, give credit, update, record."""
    rate, began = learning_rate(plan.config.train, step, plan.steps), time.perf_counter()
    trainer.source.publish(trainer.learner.policy, version=step - 1)
    batch = trainer.source.next_batch(step, run.progress.steering.weights)
    with trainer.meters("train"):
        credit = trainer.algorithm.credit(batch.groups)
        totals = update(trainer, batch.groups, credit.samples, step, rate, stopping)
    metrics = {**batch.metrics, **trainer.algorithm.observe(credit, totals.metrics(rate))}
    metrics |= trainer.meters.read(began, batch.tokens, totals["operations"])
    is_useful = credit.has_signal and metrics["grad_norm"] > 0
    run.record(trainer.progress_after(run.progress, is_useful), batch, credit.advantages, metrics)


def update(
    trainer: TrainerParts,
    groups: Sequence[Group],
    samples: list[TrainingSample],
    step: int,
    rate: float,
    stop: Stopping,
) -> Totals:
    """Make a step's optimizer updates. Until the first, the step can be abandoned."""
    learner, totals = trainer.learner, Totals()
    loss = trainer.algorithm.adapted(trainer.loss, step)
    minibatches = trainer.minibatches.of(samples, loss, learner.forward)
    for number, minibatch in enumerate(minibatches, 1):
        totals.update(learner.forward_backward(minibatch, loss))
        totals.check_gap(trainer.max_logprob_gap)
        if number == len(minibatches):
            trainer.source.catch_up()  # So weights are never saved without the batch ahead.
        try:
            totals.update(learner.optim_step(rate))
        except NotFinite as failure:
            is_finite = partial(learner.has_finite_gradient, loss=loss)
            found = culprits.narrowed(minibatch, is_finite, by_episode=bool(trainer.rollout))
            raise NotFinite(f"{failure} {culprits.described(found, groups)}") from None
        stop.must_finish_step = number < len(minibatches)
    return totals


def follow_up(plan: Plan, trainer: TrainerParts, run: Recorder) -> None:
    """Call back and validate, as far as that is due and has not been done for the last step."""
    run.call_back(plan.callbacks, "step")
    if run.wants_validation():
        run.record_validation(*trainer.validate(run.progress.step))
    run.call_back(plan.callbacks, "validation")
