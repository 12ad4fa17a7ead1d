"""grpojax's side of the comparison: the real loop, held before each step."""

import time
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import grpojax
from benchmarks.job import MODEL, REWARDS, Driver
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


def needed_operations(spec: Spec, samples: list[dict[str, Any]]) -> int:
    """Count a gradient's operations: each prompt once, and no padding or recomputation."""
    prompts = {sample["group"]: len(sample["prompt_ids"]) for sample in samples}.values()
    lengths = [(len(s["prompt_ids"]), len(s["completion_ids"]) - 1) for s in samples]
    tokens = sum(prompts) + sum(own for _, own in lengths)
    pairs = sum(p * (p + 1) // 2 for p in prompts) + sum(
        c * p + c * (c + 1) // 2 for p, c in lengths
    )
    layer = spec.hidden * (2 * (spec.heads + spec.kv_heads) * spec.head_size + 3 * spec.mlp)
    head = sum(own + 1 for _, own in lengths) * spec.vocabulary * spec.hidden
    return 6 * (spec.layers * (tokens * layer + 2 * pairs * spec.heads * spec.head_size) + head)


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
            device_bytes=(jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0),
        )

    loop.take_step = held_step  # type: ignore[assignment]
    config = {
        "run": {"dir": job.folder, "seed": job.seed, "keep_groups": "all"},
        "model": {"name": MODEL, "dtype": job.dtype},
        "data": {"train": job.data, "shuffle": False, "max_prompt_tokens": 2048},
        "rollout": {
            key: getattr(job, key) for key in ("prompts_per_step", "group_size", "max_new_tokens")
        },
        "train": {"steps": job.steps + 1, "learning_rate": job.learning_rate},
        "checkpoint": {"every_minutes": None},
    }
    grpojax.train(config, rewards=[REWARDS[job.reward]], overrides=job.options)


if __name__ == "__main__":
    main()
