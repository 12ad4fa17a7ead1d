"""The learner alone, on made-up completions, one update for each of the driver's turns."""

import sys
import time
from dataclasses import replace

import jax
import numpy as np

from benchmarks.job import Driver
from benchmarks.side_grpojax import device_bytes, jax_rate
from benchmarks.work import Workload
from grpojax.algorithms.settings import learner_settings, loss_of, minibatches_of
from grpojax.config.loading import load
from grpojax.learner.kernels import agreed_kernels
from grpojax.learner.learner import Learner
from grpojax.learner.sample import TrainingSample
from grpojax.learner.totals import Totals
from grpojax.models import loading
from grpojax.placement.hardware import Hardware, fit
from grpojax.placement.process import take_devices
from grpojax.planning.model_files import read_model
from grpojax.runtime.hosts import ALONE


def make_samples(
    workload: Workload, groups: int, size: int, vocabulary: int
) -> list[TrainingSample]:
    """Fill a workload's lengths with random tokens and advantages."""
    draws, samples = np.random.default_rng(0), workload.samples(groups, size)

    def filled(like: np.ndarray) -> np.ndarray:
        return draws.integers(0, vocabulary, len(like), np.int32)

    prefixes = {sample.prefix_id: filled(sample.prefix) for sample in samples}
    return [
        replace(
            sample,
            prefix=prefixes[sample.prefix_id],
            ids=filled(sample.ids),
            advantages=np.full(len(sample.ids), draws.normal(), np.float32),
        )
        for sample in samples
    ]


def main() -> None:
    """Plan as a real run does. All updates are alike, so only the first one's row sizes compile."""
    driver = Driver()
    job, limit = driver.job, driver.job.max_new_tokens
    workload = Workload((limit // 32, limit // 8), limit // 2, 0.5, limit)
    config, source, spec = read_model(load(job.config(), job.options))
    memory_plan = fit(config, spec, workload.prompts[1], Hardware.here(config, ALONE, {}), {})
    take_devices(memory_plan.config, memory_plan.placement, ALONE)
    mesh = memory_plan.placement.mesh.build()
    kernels = agreed_kernels(memory_plan.kernels(), spec, ALONE)
    row, rematerializes = memory_plan.choose()
    planned = memory_plan.memory(row, rematerializes)
    params = loading.load(memory_plan.architecture, source.weights(memory_plan.architecture), mesh)
    shapes = replace(memory_plan.shapes(kernels), routes=None)
    settings = replace(learner_settings(memory_plan.config), lazy_updates=sys.maxsize)
    learner = Learner(memory_plan.forward(mesh, kernels), shapes, settings, params)
    del params
    loss, minibatches = loss_of(memory_plan.config), minibatches_of(memory_plan.config)
    samples = make_samples(workload, job.prompts_per_step, job.group_size, spec.vocabulary)
    tokens = sum(len(s.ids) for s in samples) + sum(
        len(s.prefix) for s in samples[:: job.group_size]
    )
    used = [f"{name}: {kernel}" for name, kernel in kernels._asdict().items() if kernel]
    description = f"{'; '.join(used) or 'no kernel'}; rows of {row}"
    if rematerializes:
        description += ", rematerialized"
    while True:
        driver.wait()
        rate, began = jax_rate(job.dtype) * jax.device_count(), time.perf_counter()
        totals = Totals()
        for minibatch in minibatches.of(samples, loss, learner.forward):
            totals.update(learner.forward_backward(minibatch, loss))
            totals.update(learner.optim_step(job.learning_rate))
        driver.answer(
            step=time.perf_counter() - began,
            tokens=tokens,
            operations=totals["operations"],
            peak=memory_plan.peak_operations or 0,
            matmul_rate=rate,
            computed=totals["tokens/computed"],
            device_bytes=device_bytes(),
            planned_bytes=planned.trainer,
            settings=description,
        )


if __name__ == "__main__":
    main()
