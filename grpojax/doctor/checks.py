"""The doctor's checks, each with its status and, where it fails, its remedy."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

from grpojax.config.loading import load
from grpojax.config.schema import Config
from grpojax.doctor import random_model
from grpojax.errors import MemoryNotFreed, PolicyMismatch, PublicationFailure, Refusal, RunFailure
from grpojax.models.families import read_spec
from grpojax.models.ops.tiles import kernels_for
from grpojax.planning import cuda, gpus, installs, process
from grpojax.records.folder import RunFolder
from grpojax.worker.process import Worker, WorkerError, WorkerLost

_SECONDS = 600
_STEPS = 3
_GAPS = {"float32": 1e-3, "bfloat16": 0.05}
_MESH_ERROR = 1e-4
_HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
_OF_TRAINING = ("publication", "sleep", "logprob_gap", "resume")


class Check(NamedTuple):
    """One line of the doctor's report."""

    check: str
    status: Literal["ok", "failed", "skipped"]
    detail: str


def examine(python: str | None) -> Iterator[Check]:
    """Run every check. `python` is vLLM's interpreter, if that is not this one."""
    vllm = installs.find_vllm(python)
    installed = [_vllm(vllm, python), _driver(vllm)]
    yield from installed
    if failed := [check.check for check in installed if check.status == "failed"]:
        yield from _not_reached(failed[0], "attention", "all_gpus", "training", *_OF_TRAINING)
        return
    with tempfile.TemporaryDirectory() as scratch:
        yield from device_checks(Path(scratch))
        engine = {"rollout.engine": "vllm", "rollout.python": python} if vllm else {}
        yield from training_checks(Path(scratch), engine)


def _vllm(vllm: installs.Vllm | None, python: str | None) -> Check:
    if not vllm and python:
        remedy = f"Run: {python} -m pip install 'vllm{installs.VLLM_VERSIONS}'"
        return Check("vllm", "failed", f"{python} has no vLLM. {remedy}")
    if not vllm:
        return Check("vllm", "skipped", "Not installed here, so the JAX engine samples.")
    try:
        installs.check_vllm_version(vllm)
    except Refusal as refusal:
        return Check("vllm", "failed", str(refusal))
    return Check(
        "vllm", "ok", f"{vllm.version}, for {f'CUDA {vllm.cuda}' if vllm.cuda else 'CPUs'}."
    )


def _driver(vllm: installs.Vllm | None) -> Check:
    if not (found := process.visible_gpus()):
        return Check("driver", "skipped", "nvidia-smi shows no GPU, so the rest runs on the CPU.")
    version = cuda.driver_version()
    if not process.usable_gpus():
        extra = "cuda12" if version and version < 13 else "cuda13"
        remedy = f"Install the `{extra}` extra, and unset JAX_PLATFORMS."
        return Check("driver", "failed", f"JAX cannot use the {len(found)} GPUs. {remedy}")
    try:
        installs.check_cuda(version, vllm)
    except Refusal as refusal:
        return Check("driver", "failed", str(refusal))
    return Check(
        "driver", "ok", f"{len(found)} × {found[0].name}, with a driver for CUDA {version}."
    )


def device_checks(folder: Path) -> Iterator[Check]:
    """Try the attention kernels, and all devices against one."""
    found, waiting = process.usable_gpus(), ["attention", "all_gpus"]
    try:
        with _trials(folder, XLA_PYTHON_CLIENT_PREALLOCATE="false") as call:
            platform, count = call("platform")
            if found and platform != "gpu":
                raise WorkerError("JAX did not start on the GPUs")
            yield _attention(call, found)
            waiting.pop(0)
            yield _all_gpus(call, count, folder)
    except RunFailure as failure:
        remedy = "Reinstall the `cuda12` or `cuda13` extra, with LD_LIBRARY_PATH unset."
        yield Check(waiting[0], "failed", f"{failure}\n{remedy}")
        yield from _not_reached(*waiting)


def _attention(call: Callable[..., Any], found: list[gpus.Gpu]) -> Check:
    if not found:
        return Check("attention", "skipped", "cuDNN needs a GPU. CPUs use plain attention.")
    spec = read_spec(random_model.config_of() | _HEADS)
    kernels = kernels_for(spec.windows, spec.max_positions, False, found[0].is_before_hopper)
    faults = {
        kernel: call("kernel_fault", operation="attention", kernel=kernel, spec=spec)
        for kernel in kernels
    }
    if wrong := [f"{kernel} {fault}." for kernel, fault in faults.items() if fault]:
        remedy = "Runs fall back to slower attention. Upgrade the nvidia-cudnn package."
        return Check("attention", "failed", " ".join([*wrong, remedy]))
    names = "; ".join(map(str, kernels))
    return Check("attention", "ok", f"Value and gradient match plain attention ({names}).")


def _all_gpus(call: Callable[..., Any], count: int, folder: Path) -> Check:
    if count == 1:
        return Check("all_gpus", "skipped", "There is one device.")
    error = call("mesh_error", config=_config(folder))
    figure = f"The gradient on {count} devices differs from one's by {error:.1e} of its size."
    if error < _MESH_ERROR:
        return Check("all_gpus", "ok", figure)
    remedy = "Try NCCL_P2P_DISABLE=1, and find a faulty GPU with CUDA_VISIBLE_DEVICES."
    return Check("all_gpus", "failed", f"{figure} {remedy}")


def training_checks(folder: Path, overrides: Mapping[str, Any]) -> Iterator[Check]:
    """Train for three steps, and take the last again from a checkpoint, in a new process."""
    run, on_gpus = RunFolder(folder / "run"), bool(process.usable_gpus())
    config = load(_config(folder), overrides)
    dtype = config.model.dtype.replace("auto", "bfloat16" if on_gpus else "float32")
    config = config.changed("rollout", max_logprob_gap=_GAPS[dtype])
    uses_vllm = config.rollout.engine == "vllm"
    try:
        with _trials(folder) as call:
            failure = call("train", config=config)
    except RunFailure as crash:
        failure = crash
    gaps = [record["sampling/logprob_gap"] for record in run.records("metrics.jsonl")]
    if failure:
        failed = _blame(failure, len(gaps), uses_vllm)
        yield failed
        rest = (name for name in ("training", *_OF_TRAINING) if name != failed.check)
        yield from _not_reached(failed.check, *rest)
        return

    rollout = run.manifest()["starts"][-1]["config"]["rollout"]
    yield Check("training", "ok", f"{_STEPS} steps in {dtype}, in the {rollout['layout']} layout.")
    if uses_vllm:
        graphs = "under CUDA graphs" if on_gpus else "without CUDA graphs, which need a GPU"
        yield Check("publication", "ok", f"vLLM took and sampled {_STEPS} versions, {graphs}.")
    else:
        yield Check("publication", "skipped", "The JAX engine samples the trainer's own arrays.")
    if on_gpus and rollout["sleep"]:
        yield Check("sleep", "ok", "vLLM and the trainer each gave their memory to the other.")
    else:
        yield Check("sleep", "skipped", "Only vLLM on a GPU sleeps.")
    figure = f"The engine and the learner differ by {max(gaps):.1e}; {_GAPS[dtype]} is allowed."
    yield Check("logprob_gap", "ok", figure)
    yield _resume(config, run, folder)


def _blame(failure: Exception, steps_done: int, uses_vllm: bool) -> Check:
    """Find the check that a run's failure belongs to."""
    eager = "Set rollout.vllm.enforce_eager=true, or rollout.engine=jax."
    if isinstance(failure, MemoryNotFreed):
        return Check("sleep", "failed", str(failure))
    if isinstance(failure, PublicationFailure):
        remedy = f"Reinstall 'vllm{installs.VLLM_VERSIONS}', or set rollout.engine=jax."
        return Check("publication", "failed", f"{failure} {remedy}")
    if isinstance(failure, PolicyMismatch) and steps_done and uses_vllm:
        what = f"The engine did not take policy version {steps_done}: it samples older weights."
        return Check("publication", "failed", f"{what} {eager}")
    if isinstance(failure, PolicyMismatch):
        remedy = eager if uses_vllm else "Set model.dtype=float32."
        return Check("logprob_gap", "failed", f"{failure} {remedy}")
    remedy = "Stop other programs on the GPUs. If it is vLLM that fails, set rollout.engine=jax."
    return Check("training", "failed", f"{failure}\n{remedy}")


def _resume(config: Config, unbroken: RunFolder, folder: Path) -> Check:
    resumed = RunFolder(shutil.copytree(unbroken.path, folder / "resumed"))
    shutil.rmtree(resumed.checkpoint(_STEPS))
    try:
        with _trials(folder) as call:
            fault = call("train", config=config.changed("run", dir=str(resumed.path)))
            fault = fault or call("difference", one=unbroken.path, other=resumed.path)
    except RunFailure as crash:
        fault = crash
    if not fault:
        return Check("resume", "ok", "A resumed run equals an unbroken one, bit for bit.")
    remedy = "Resuming restores the state exactly, but for the same bits try rollout.engine=jax."
    return Check("resume", "failed", f"A resumed run is not the unbroken one: {fault}. {remedy}")


def _config(folder: Path) -> dict[str, Any]:
    """Describe a run whose steps are so large that sampling older weights shows in the gap."""
    model, count = folder / "model", len(process.usable_gpus())
    if not model.exists():
        random_model.save(model, random_model.config_of(hidden=256))
    return {
        "run": {"dir": str(folder / "run"), "deterministic": True},
        "model": {"name": str(model)},
        "data": {"train": {"task": "arithmetic", "rows": 64}, "max_prompt_tokens": 128},
        "rollout": {
            "prompts_per_step": max(count, 2),
            "group_size": 4,
            "max_new_tokens": 16,
            "vllm": {"max_num_seqs": 16},  # Fewer CUDA graphs to capture.
            "max_restarts": 0,
        },
        "train": {"steps": _STEPS, "learning_rate": 1e-2, "microbatch_tokens": 256},
        "checkpoint": {"every_steps": 1},
    }


@contextmanager
def _trials(folder: Path, **variables: str) -> Iterator[Callable[..., Any]]:
    """Start a process, and give a function that calls its methods. A crash is a RunFailure."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1"} | variables
    worker = Worker("grpojax.doctor.trials:Trials", {}, folder / "log", environment)

    def call(method: str, **arguments: Any) -> Any:
        worker.send(method, _SECONDS, **arguments)
        return worker.receive(_SECONDS)

    with closing(worker):
        try:
            worker.receive(_SECONDS)
            yield call
        except (WorkerLost, WorkerError) as loss:
            raise RunFailure(f"The trial ended: {loss}.\n{worker.last_lines(10)}") from None


def _not_reached(failed: str, *names: str) -> Iterator[Check]:
    return (Check(name, "skipped", f"Not tried, because `{failed}` failed.") for name in names)
