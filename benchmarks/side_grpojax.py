"""grpojax's side of the comparison: the real loop, held before each step."""

import time
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import grpojax
from benchmarks.job import MODEL, REWARDS, Driver
from grpojax.learner.learner import Learner
from grpojax.learner.packing import Sample
from grpojax.learner.work import needed_work
from grpojax.models.products import linear
from grpojax.models.spec import Spec
from grpojax.records.folder import RunFolder
from grpojax.training import loop
from grpojax.training.plan import Plan


def matmul_rate(dtype: str) -> float:
    """Measure the best rate of a large square product, in operations a second."""
    size = 8192 if jax.default_backend() == "gpu" else 2048
    result = jnp.float32 if jax.default_backend() == "cpu" else None  # As the model's products.
    product = jax.jit(partial(linear, dtype=result))
    matrix, times = jnp.ones((size, size), dtype), []
    for _ in range(6):
        start = time.perf_counter()
        product(matrix, matrix).block_until_ready()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


def device_bytes() -> int:
    """Give the first device's peak, or 0 on a CPU."""
    return int((jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0))


def needed_operations(spec: Spec, samples: list[dict[str, Any]]) -> int:
    """Count a gradient's operations: each prompt once, and no padding or recomputation."""
    listed = [
        Sample(n, found["group"], found["prompt_ids"], found["completion_ids"])
        for n, found in enumerate(samples)
    ]
    return needed_work(spec, listed).with_gradient()


def main() -> None:
    """Train with the job's settings."""
    driver, take_step = Driver(), loop.take_step
    job = driver.job

    def held_step(step: int, plan: Plan, *rest: Any) -> None:
        driver.wait()
        rate, began = matmul_rate(job.dtype), time.perf_counter()
        take_step(step, plan, *rest)
        seconds, folder = time.perf_counter() - began, RunFolder.open(job.folder)
        metrics = folder.records("metrics.jsonl")[-1]
        samples = folder.records(f"samples/{folder.samples(step).name}")
        driver.answer(
            step=seconds,
            **{phase: metrics[f"time/{phase}"] for phase in ("rollout", "train", "publish")},
            tokens=metrics["tokens/generated"],
            computed=metrics["tokens/computed"],
            reward=metrics["reward"],
            matmul_rate=rate,
            operations=needed_operations(plan.budget.architecture.spec, samples),
            device_bytes=device_bytes(),
        )

    loop.take_step = held_step  # type: ignore[assignment]
    if job.model != MODEL:
        # A random model's steps are all alike, so the first compiles every row size in use.
        Learner._warm_up = lambda *_: None  # type: ignore[method-assign]
    grpojax.train(job.config(), rewards=[REWARDS[job.reward]], overrides=job.options)


if __name__ == "__main__":
    main()
