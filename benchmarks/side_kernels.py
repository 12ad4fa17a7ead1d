"""One operation's kernels against its plain form. The first answer says how many follow.

On a CPU, the tests' stand-in takes cuDNN's place, and JAX interprets kernels in Mosaic GPU.
"""

import importlib
import time
from contextlib import nullcontext
from typing import Any

import jax

from benchmarks.job import Driver
from grpojax.learner.kernels import OPERATIONS, Target, kernel_error
from grpojax.models.families import read_spec
from grpojax.models.ops.kernels import MOSAIC
from grpojax.models.spec import Spec
from grpojax.runtime.caches import keep_compilations

_LONGEST = 4096


def figures(operation: str, kernel: Any, spec: Spec) -> dict[str, Any]:
    """Give the error that a run's start would find, and its time, which is mostly compiling."""
    began = time.perf_counter()
    try:
        with nullcontext() if jax.default_backend() == "gpu" else _on_a_cpu(kernel):
            error = kernel_error(operation, kernel, spec)
    except Exception as failure:
        return {"fault": f"{failure!s:.2000}"}
    return {"error": error, "seconds": time.perf_counter() - began}


def _on_a_cpu(kernel: Any) -> Any:
    if kernel == MOSAIC:
        return importlib.import_module("tests.mosaic_stand_in").interpreting()
    importlib.import_module("tests.cudnn_stand_in").install()
    return nullcontext()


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
