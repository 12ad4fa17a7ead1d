"""The JAX engine alone, on completions that have `max_new_tokens` already.

The first answer is for their prefill, and each later one for a call that decodes.
"""

import time
from dataclasses import asdict

import numpy as np

from benchmarks.job import Driver
from grpojax.config.loading import load
from grpojax.engines.engine import Request, SamplingSettings
from grpojax.engines.jax.engine import JaxEngine
from grpojax.engines.jax.sizes import TOKENS_A_CALL, Sizes
from grpojax.learner.kernels import agreed_kernels
from grpojax.models import loading
from grpojax.placement.hardware import Hardware, fit
from grpojax.placement.process import take_devices
from grpojax.planning.model_files import read_model
from grpojax.runtime.hosts import ALONE

_PROMPT = 120


def main() -> None:
    """Sample on the kernels that a run would choose or, with the option `plain`, on none."""
    driver = Driver()
    job, size = driver.job, driver.job.group_size
    config, source, spec = read_model(load(job.config(), {"rollout.engine": "jax"}))
    plan = fit(config, spec, _PROMPT, Hardware.here(config, ALONE, {}), {})
    take_devices(plan.config, plan.placement, ALONE)
    architecture, mesh = plan.architecture, plan.placement.mesh.build()
    kernels = agreed_kernels({} if job.options["plain"] else plan.engine_kernels(), spec, ALONE)
    engine = JaxEngine(architecture, mesh, [], kernels=kernels)
    engine.publish(loading.load(architecture, source.weights(architecture), mesh), 0)
    Sizes.widths = [job.prompts_per_step * size]  # type: ignore[assignment,method-assign]
    room = TOKENS_A_CALL * (job.steps + 1)
    shape = job.max_new_tokens + room, _PROMPT, job.prompts_per_step, size
    batch = engine.batch(SamplingSettings(*shape, unstacked=True))

    draws = np.random.default_rng(0)
    prompts = draws.integers(0, spec.vocabulary, (job.prompts_per_step, _PROMPT), np.int32)
    batch.add(asdict(Request(prompts[0], (0,), numbers=(0,), max_tokens=1)))
    batch.step()  # It compiles the prefill.
    for group, prompt in enumerate(prompts):
        numbers = tuple(range(group * size, (group + 1) * size))
        earlier = tuple(draws.integers(0, spec.vocabulary, (size, job.max_new_tokens), np.int32))
        batch.add(asdict(Request(prompt, numbers, earlier, numbers)))
    used = ", ".join(name for name, kernel in kernels._asdict().items() if kernel)
    while True:
        driver.wait()
        began = time.perf_counter()
        batch.step()
        driver.answer(step=time.perf_counter() - began, kernels=used or "no kernel")


if __name__ == "__main__":
    main()
