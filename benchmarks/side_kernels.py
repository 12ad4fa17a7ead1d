"""One operation's kernels against its plain form. The first answer says how many follow.

On a CPU, the tests' stand-in takes cuDNN's place, and JAX interprets kernels in Mosaic GPU.
"""

import importlib
import statistics
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax

from benchmarks.job import Driver, seconds
from grpojax.caches import keep_compilations
from grpojax.learner.kernels import OPERATIONS, Target, kernel_error
from grpojax.models.families import read_spec
from grpojax.models.spec import Spec

_LONGEST = 4096


def median_seconds(work: Callable[[], Any], times: int) -> float:
    """Time a call on the device, after one that compiles."""
    taken = [seconds(lambda: jax.block_until_ready(work())) for _ in range(1 + times)]
    return statistics.median(taken[1:])


def figures(operation: str, kernel: Any, spec: Spec) -> dict[str, Any]:
    """Give the error that a run's start would find, and both forms' times on the same inputs."""
    on_gpu = jax.default_backend() == "gpu"
    try:
        with nullcontext() if on_gpu else _on_a_cpu(operation):
            error = kernel_error(operation, kernel, spec)
            trial = next(iter(OPERATIONS[operation].trials(kernel, spec)))
            fast, plain = (median_seconds(form, 20 if on_gpu else 1) for form in trial[:2])
    except Exception as failure:
        return {"fault": f"{failure!s:.2000}"}
    return {"error": error, "seconds": fast, "plain_seconds": plain}


def _on_a_cpu(operation: str) -> AbstractContextManager[Any]:
    if operation == "attention":
        importlib.import_module("tests.cudnn_stand_in").install()
        return nullcontext()
    mosaic = importlib.import_module("jax.experimental.pallas.mosaic_gpu")
    return mosaic.force_gpu_interpret_mode(mosaic.InterpretGPUParams())


def main() -> None:
    """Try every kernel that one of the job's models could get."""
    driver = Driver()
    operation, capability = driver.job.options["operation"], driver.job.options["capability"]
    keep_compilations()
    target = Target(capability and tuple(capability), _LONGEST)
    tried = [
        (kernel, spec)
        for spec in map(read_spec, driver.job.options["models"])
        for kernel in OPERATIONS[operation].candidates(spec, target)
    ]
    driver.wait()
    driver.answer(kernels=len(tried))
    for kernel, spec in tried:
        driver.wait()
        driver.answer(kernel=str(kernel), family=spec.family, **figures(operation, kernel, spec))


if __name__ == "__main__":
    main()
