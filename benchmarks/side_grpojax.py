"""grpojax's side of the comparison: the real loop, held before each step."""

import statistics
import time
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import grpojax
from benchmarks.job import REWARDS, Driver, matmul_rate
from grpojax.learner.passes import Passes
from grpojax.learner.sample import TrainingSample
from grpojax.learner.work import needed_work
from grpojax.models.ops.products import linear
from grpojax.models.spec import Spec
from grpojax.planning.plan import Plan
from grpojax.records.folder import RunFolder
from grpojax.training import loop


def jax_rate(dtype: str) -> float:
    """Measure the rate of a large square product."""
    size = 8192 if jax.default_backend() == "gpu" else 2048
    result = jnp.float32 if jax.default_backend() == "cpu" else None  # As the model's products.
    product = jax.jit(partial(linear, dtype=result))
    matrix = jax.random.normal(jax.random.key(0), (size, size), dtype)
    return matmul_rate(lambda: product(matrix, matrix).block_until_ready(), size)


def device_bytes() -> int:
    """Give the first device's peak, or 0 on a CPU."""
    return int((jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0))


def needed_operations(spec: Spec, samples: list[dict[str, Any]], frozen: bool = False) -> int:
    """Count a gradient's operations: each prompt once, and no padding or recomputation."""
    listed = [
        TrainingSample.of(s["group"], np.array(s["prompt_ids"]), np.array(s["completion_ids"]))
        for s in samples
    ]
    return needed_work(spec, listed).with_gradient(frozen)


def main() -> None:
    """Train with the job's settings."""
    driver, take_step = Driver(), loop.take_step
    job = driver.job

    def held_step(step: int, plan: Plan, *rest: Any) -> None:
        learner = rest[0].learner  # The step that is left out does all compiling.
        learner.settings = replace(learner.settings, lazy_updates=0)
        driver.wait()
        rate, began = jax_rate(job.dtype), time.perf_counter()
        take_step(step, plan, *rest)
        rest[1]._writing.result()
        seconds, folder = time.perf_counter() - began, RunFolder.open(job.folder)
        metrics = folder.records("metrics.jsonl")[-1]
        samples = folder.records(f"samples/step_{step:06}.jsonl")
        lengths = [len(sample["completion_ids"]) for sample in samples]
        driver.answer(
            step=seconds,
            **{phase: metrics[f"time/{phase}"] for phase in ("rollout", "train", "publish")},
            tokens=sum(lengths),
            median_length=statistics.median(lengths),
            generated=metrics["tokens/generated"],
            slots=metrics["tokens/generated"] / metrics.get("rollout/occupancy", 1),
            computed=metrics["tokens/computed"],
            reward=metrics["reward"],
            matmul_rate=rate,
            operations=needed_operations(
                plan.memory_plan.architecture.spec, samples, bool(job.lora_rank)
            ),
            device_bytes=device_bytes(),
        )

    loop.take_step = held_step  # type: ignore[assignment]
    if not job.revision:
        # A random model's steps are all alike, so the first compiles every row size in use.
        Passes.compile_the_rest = lambda *_: None  # type: ignore[method-assign]
    grpojax.train(job.config(), rewards=[REWARDS[job.reward]], overrides=job.options)


if __name__ == "__main__":
    main()
