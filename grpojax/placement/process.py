"""Making a placement real: the environments of the trainer and its workers."""

import logging
import os
import shutil
import sys
from contextlib import suppress

import jax

from grpojax.config.schema import Config
from grpojax.errors import Refusal
from grpojax.models.ops.numerics import keep_freed_memory
from grpojax.placement import cuda, gpus, installs
from grpojax.placement.layouts import Placement
from grpojax.runtime.caches import cache_folder, keep_compilations
from grpojax.runtime.hosts import Hosts

# A run narrows these for itself, and a later run in the same process must not inherit that.
_GIVEN_GPUS = os.environ.get("CUDA_VISIBLE_DEVICES")
_THREADS_AMONG_HOSTS = 32
_GIVEN_CORES = (
    sorted(os.sched_getaffinity(0))
    if hasattr(os, "sched_getaffinity")
    else list(range(os.cpu_count() or 1))
)
_FRACTIONS = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"
_ALLOCATOR, _PREALLOCATE = "XLA_PYTHON_CLIENT_ALLOCATOR", "XLA_PYTHON_CLIENT_PREALLOCATE"
_MEMORY = *_FRACTIONS, _ALLOCATOR, _PREALLOCATE
_GIVEN_MEMORY = {name: os.environ[name] for name in _MEMORY if os.environ.get(name)}
_DETERMINISTIC_XLA = "--xla_gpu_deterministic_ops=true"
log = logging.getLogger(__name__)


def visible_gpus() -> list[gpus.Gpu]:
    """List the GPUs that this process was given."""
    return gpus.visible(gpus.installed(), _GIVEN_GPUS)


def usable_gpus() -> list[gpus.Gpu]:
    """List the visible GPUs, if JAX can use them."""
    found = visible_gpus()
    is_on_cpus = jax.config.values["jax_platforms"] == "cpu"
    if found and (is_on_cpus or not installs.jax_cuda_versions()):
        log.warning(
            "THIS HOST HAS %d GPUS, BUT JAX SEES NONE, so training runs on the CPU. Install the "
            "`cuda12` or `cuda13` extra, and leave JAX_PLATFORMS unset.",
            len(found),
        )
        return []
    return found


def avoid_cuda_without_a_driver() -> None:
    """Keep JAX's CUDA plugin, which the `compile` extra brings, from failing with a traceback."""
    is_open = not jax.config.values["jax_platforms"]
    if is_open and installs.jax_cuda_versions() and not cuda.driver_version():
        jax.config.update("jax_platforms", "cpu")


def users_memory_share() -> float | None:
    """Give the share of each GPU to which the user's environment holds JAX, if it does."""
    for name in _FRACTIONS:
        if text := _GIVEN_MEMORY.get(name):
            with suppress(ValueError):
                if 0 < float(text) <= 1:
                    return float(text)
            raise Refusal(f"{name} is {text!r}. Unset it, or give a number above 0 and up to 1.")
    return None


def memory_settings(placement: Placement) -> dict[str, str]:
    """Give the variables that set JAX's use of the GPUs' memory.

    A trainer that has its GPUs alone keeps the user's, as the plan has counted on their share.
    Beside an engine they are ours, since any other value would starve one of the two.
    """
    ours = {_FRACTIONS[0]: f"{placement.trainer_share:g}"}
    if placement.layout != "resident":
        return {name: text for name, text in _GIVEN_MEMORY.items() if name not in _FRACTIONS} | ours
    # The default allocator never gives memory back.
    allocator, at_once = ("cuda_async", "false") if placement.sleeps else ("default", "true")
    ours |= {_ALLOCATOR: allocator, _PREALLOCATE: at_once}
    if ignored := [name for name, text in _GIVEN_MEMORY.items() if ours.get(name) != text]:
        log.warning(
            "Ignoring %s: the trainer shares its GPUs with the engine, as rollout.memory_share "
            "and rollout.sleep say.",
            " and ".join(ignored),
        )
    return ours


def engine_cores(config: Config) -> list[int] | None:
    """Give the cores that are kept for the engines, if any are."""
    if not (count := config.rollout.cpu_cores):
        return None
    if count >= len(_GIVEN_CORES):
        raise Refusal(
            f"rollout.cpu_cores leaves the trainer none of the {len(_GIVEN_CORES)} cores."
        )
    return _GIVEN_CORES[-count:]


def fix_threads(config: Config, stored: int | None, hosts: Hosts) -> int:
    """Fix the size of XLA's thread pool, on which the rounding of large sums on CPUs depends.

    Between hosts, each collective on CPUs blocks a thread. With few threads, two devices can take
    them all for different collectives, and wait for ever.
    """
    cores = [core for core in _GIVEN_CORES if core not in (engine_cores(config) or [])]
    if config.rollout.cpu_cores:
        for thread in os.listdir("/proc/self/task"):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cores)
    threads = int(os.environ.get("PJRT_NPROC") or stored or len(cores))
    os.environ["PJRT_NPROC"] = str(max(threads, _THREADS_AMONG_HOSTS * (hosts.count > 1)))
    return int(os.environ["PJRT_NPROC"])


def take_devices(config: Config, placement: Placement, hosts: Hosts) -> None:
    """Start JAX on the trainer's devices, and no others."""
    if placement.trainer:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.id for gpu in placement.trainer)
        for name in _MEMORY:
            os.environ.pop(name, None)
        os.environ.update(memory_settings(placement))
        if config.run.deterministic and _DETERMINISTIC_XLA not in os.environ.get("XLA_FLAGS", ""):
            os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {_DETERMINISTIC_XLA}"
    else:
        keep_freed_memory()
        if hosts.count > 1:
            # In JAX 0.10, a program from the cache may run a loop's collectives beside others.
            # Gloo tells them apart only by their order, so it mixes their data up, or aborts.
            jax.config.update("jax_enable_compilation_cache", False)
    keep_compilations()
    hosts.meet()
    if placement.trainer and jax.default_backend() != "gpu":
        raise Refusal(
            f"THIS HOST HAS GPUS, BUT JAX STARTED ON {jax.default_backend().upper()}. See JAX's "
            "own warning above, or set JAX_PLATFORMS=cpu to train without them."
        )
    # JAX takes its share of memory at first use. vLLM must not be measuring a GPU at that moment.
    jax.block_until_ready([jax.device_put(0, device) for device in jax.local_devices()])


def worker_environment(config: Config, placement: Placement, replica: int) -> dict[str, str]:
    """Give a replica its devices and its share of their memory, before it imports anything."""
    rollout, own = config.rollout, placement.replicas[replica]
    threads = max((rollout.cpu_cores or len(_GIVEN_CORES)) // len(placement.replicas), 1)
    defaults = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    # Otherwise the cache goes with the worker.
    defaults["TORCHINDUCTOR_CACHE_DIR"] = str(cache_folder("inductor"))
    forced = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    # FlashInfer compiles with the `ninja` that pip has put beside the worker's interpreter.
    if python := shutil.which(rollout.python or sys.executable):
        forced["PATH"] = os.pathsep.join([*os.get_exec_path(), os.path.dirname(python)])
    if own:
        numbers = {gpu.id: str(number) for number, gpu in enumerate(gpus.installed())}
        forced |= {
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
            "CUDA_VISIBLE_DEVICES": ",".join(numbers[gpu.id] for gpu in own),
            _FRACTIONS[0]: f"{placement.engine_share:g}",
        }
        defaults["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
        if config.run.deterministic:
            forced["VLLM_BATCH_INVARIANT"] = "1"
        if config.model.dtype == "float32":  # Otherwise Triton's products keep only TF32's 10 bits.
            forced["TRITON_F32_DEFAULT"] = "ieee"
    else:
        defaults |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": str(threads)}
        forced |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(rollout.width)}
        if rollout.cpu_cores:
            forced["PJRT_NPROC"] = str(threads)
    dropped = {_FRACTIONS[1], *(("PYTHONPATH", "PYTHONHOME") if rollout.python else ())}
    return {
        name: value
        for name, value in (defaults | os.environ | forced).items()
        if name not in dropped
    }
