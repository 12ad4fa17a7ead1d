"""The learner alone, on made-up completions, one update for each of the driver's turns."""

import time

import jax
import numpy as np

from benchmarks.job import Driver
from benchmarks.side_grpojax import device_bytes, matmul_rate
from benchmarks.work import Workload
from grpojax.config.loading import load
from grpojax.hosts import ALONE
from grpojax.learner.kernels import choose_kernel
from grpojax.learner.learner import Learner
from grpojax.learner.packing import Shapes
from grpojax.models import loading
from grpojax.models.sharding import make_mesh
from grpojax.placement.process import take_devices
from grpojax.samples import Completion, Group, Prompt, Row
from grpojax.training.hardware import Hardware, fit
from grpojax.training.plan import read_model


def make_groups(workload: Workload, groups: int, size: int, vocabulary: int) -> list[Group]:
    """Fill a workload's lengths with random tokens, and give rewards that differ."""
    draws, samples = np.random.default_rng(0), workload.samples(groups, size)

    def tokens(count: int) -> tuple[int, ...]:
        return tuple(draws.integers(0, vocabulary, count).tolist())

    def completion(length: int) -> Completion:
        sampled = tokens(length), (0.0,) * length, (True,) * length
        return Completion(*sampled, "stop", 0, 1, reward=draws.random())

    return [
        Group(
            number,
            Prompt(Row("", "", "", None, {}), "", tokens(len(samples[number * size].prompt))),
            tuple(completion(len(sample.ids)) for sample in samples if sample.group == number),
        )
        for number in range(groups)
    ]


def main() -> None:
    """Plan as a real run does, and compile the largest row size alone."""
    driver = Driver()
    job, limit = driver.job, driver.job.max_new_tokens
    workload = Workload((limit // 32, limit // 8), limit // 2, 0.5, limit)
    config, source, spec = read_model(load(job.config(), job.options))
    budget = fit(config, spec, workload.prompts[1], Hardware.here(config, ALONE, {}), {})
    take_devices(budget.config, budget.placement, ALONE)
    mesh = make_mesh(budget.placement.fsdp, budget.placement.tensor)
    kernel, (row, rematerializes) = choose_kernel(budget.kernels(), spec), budget.choose()
    params = loading.load(budget.architecture, source.weights(budget.architecture), mesh)
    shapes = Shapes(budget.placement.fsdp, (row,), kernel)
    learner = Learner(budget.config, budget.scorer(mesh, kernel), shapes, params)
    del params
    groups = make_groups(workload, job.prompts_per_step, job.group_size, spec.vocabulary)
    tokens = sum(len(g.prompt.ids) + sum(len(c.ids) for c in g.completions) for g in groups)
    while True:
        driver.wait()
        rate, began = matmul_rate(job.dtype) * jax.device_count(), time.perf_counter()
        update = learner.update(groups, job.learning_rate)
        driver.answer(
            step=time.perf_counter() - began,
            tokens=tokens,
            operations=update.operations,
            peak=budget.peak_operations or 0,
            matmul_rate=rate,
            device_bytes=device_bytes(),
            settings=f"{kernel or 'plain attention'}; rows of {row}"
            + ", rematerialized" * rematerializes,
        )


if __name__ == "__main__":
    main()
