"""The doctor's checks, each with its status and, where it fails, its remedy."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

from grpojax.cli.doctor import random_model
from grpojax.cli.doctor.jobs import STEPS, Job
from grpojax.config.schema import Config
from grpojax.errors import MemoryNotFreed, PolicyMismatch, PublicationFailure, Refusal, RunFailure
from grpojax.learner.kernels import OPERATIONS, Target, candidates_for
from grpojax.models.families import read_spec
from grpojax.models.ops.kernels import Candidates
from grpojax.models.spec import Spec
from grpojax.placement import cuda, gpus, installs, process
from grpojax.placement.hardware import Hardware
from grpojax.planning.plan import needs_engine
from grpojax.records.folder import RunFolder
from grpojax.sandbox import Sandbox
from grpojax.worker.process import Worker, WorkerError, WorkerLost

_SECONDS = 1200
_GAPS = {"float32": 1e-3, "bfloat16": 0.05, "fp8": 0.15}
_GAP = "sampling/logprob_gap"
_MESH_ERROR = 1e-4
_WITH_EVERY_OPERATION = random_model.config_of("qwen3_5_moe_text", hidden=2048, layers=4) | {
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "num_experts": 16,
}
_OF_DEVICES = (*OPERATIONS, "all_gpus")
_OF_TRAINING = ("training", "publication", "sleep", "logprob_gap", "resume")


class Check(NamedTuple):
    """One line of the doctor's report."""

    check: str
    status: Literal["ok", "failed", "skipped"]
    detail: str


def examine(python: str | None, job: Job | None = None) -> Iterator[Check]:
    """Run every check, on a user's job if there is one. `python` is vLLM's, if not this one."""
    vllm = installs.find_vllm(python)
    is_unused = job and (job.config.rollout.engine == "jax" or not needs_engine(job.config))
    if is_unused:
        first = [Check("vllm", "skipped", "This job does not use it."), _driver(None)]
    else:
        first = [_vllm(vllm, python), _driver(vllm)]
    if job and all(check.status != "failed" for check in first):
        job, check = _planned(job, vllm)
        first.append(check)
    yield from first
    if failed := [check.check for check in first if check.status == "failed"]:
        yield from _not_reached(failed[0], "sandbox", *_OF_DEVICES, *_OF_TRAINING)
        return
    yield sandbox_check(job.config if job else None)
    with tempfile.TemporaryDirectory() as scratch:
        yield from device_checks(Path(scratch, "devices"), job)
        engine = {"rollout.engine": "vllm", "rollout.python": python} if vllm else {}
        yield from training_checks(Path(scratch, "training"), job or Job.usual(engine))


def _planned(job: Job, vllm: installs.Vllm | None) -> tuple[Job, Check]:
    """A small model would fit anywhere, so the real one's plan must choose how it runs."""
    if not (found := process.usable_gpus()):
        return job, Check("plan", "skipped", "On CPUs, a model's size does not change its layout.")
    host = Hardware(found, bool(vllm), vllm=vllm, memory_share=process.users_memory_share())
    try:
        job = job.planned(host)
    except Refusal as refusal:
        return job, Check("plan", "failed", str(refusal))
    where = f"{job.hosts} hosts like this one" if job.hosts > 1 else "this host"
    return job, Check("plan", "ok", f"The job fits {where}. The trial takes that plan's choices.")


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


def sandbox_check(config: Config | None) -> Check:
    """Start the sandbox, which proves itself. Only a job that needs one fails for its lack."""
    try:
        with closing(Sandbox()) as sandbox:
            detail = f"Under {sandbox.kind}, code could reach neither a file nor a port outside."
            return Check("sandbox", "ok", detail)
    except Refusal as refusal:
        is_needed = config and (
            "python" in config.environment.tools
            or any(
                one.function in ("code", "reasoning_gym") and not one.args.get("url")
                for one in config.rewards
            )
        )
        return Check("sandbox", "failed" if is_needed else "skipped", str(refusal))


def device_checks(folder: Path, job: Job | None = None) -> Iterator[Check]:
    """Try the job's kernels, or else every kernel, and all devices against one."""
    found, waiting = process.usable_gpus(), list(_OF_DEVICES)
    spec, candidates = kernels_to_try(found[0] if found else None, job)
    lack = "No kernel serves this model on this GPU." if found else "CPUs use the plain form."
    try:
        with _trials(folder, XLA_PYTHON_CLIENT_PREALLOCATE="false") as call:
            platform, count = call("platform")
            if found and platform != "gpu":
                raise WorkerError("JAX did not start on the GPUs")
            for operation in OPERATIONS:
                if operation in candidates:
                    yield _kernels(call, operation, candidates[operation], spec)
                else:
                    yield Check(operation, "skipped", lack)
                waiting.pop(0)
            yield _all_gpus(call, count, folder)
    except RunFailure as failure:
        remedy = "Reinstall the `cuda12` or `cuda13` extra, with LD_LIBRARY_PATH unset."
        yield Check(waiting[0], "failed", f"{failure}\n{remedy}")
        yield from _not_reached(*waiting)


def kernels_to_try(gpu: gpus.Gpu | None, job: Job | None) -> tuple[Spec, Candidates]:
    """Give a model at its real size, and the kernels that a run of it would choose among."""
    spec = job.spec if job else read_spec(_WITH_EVERY_OPERATION)
    if not gpu or (job and job.config.model.dtype == "float32"):
        return spec, {}
    target = Target(gpu.kind.capability if gpu.kind else None, spec.max_positions)
    if job:
        target = target._replace(longest=job.longest, deterministic=job.config.run.deterministic)
    return spec, candidates_for(spec, target)


def _kernels(call: Callable[..., Any], operation: str, kernels: Sequence[Any], spec: Spec) -> Check:
    faults = [call("kernel_fault", operation=operation, kernel=one, spec=spec) for one in kernels]
    if wrong := [f"{one} {fault}." for one, fault in zip(kernels, faults, strict=True) if fault]:
        remedy = f"Runs fall back to a slower form. {OPERATIONS[operation].remedy}"
        return Check(operation, "failed", " ".join([*wrong, remedy]))
    names = "; ".join(map(str, kernels))
    return Check(operation, "ok", f"Value and gradient match the plain form ({names}).")


def _all_gpus(call: Callable[..., Any], count: int, folder: Path) -> Check:
    if count == 1:
        return Check("all_gpus", "skipped", "There is one device.")
    error = call("mesh_error", config=Job.usual({}).small(folder, count))
    figure = f"The gradient on {count} devices differs from one's by {error:.1e} of its size."
    if error < _MESH_ERROR:
        return Check("all_gpus", "ok", figure)
    remedy = "Try NCCL_P2P_DISABLE=1, and find a faulty GPU with CUDA_VISIBLE_DEVICES."
    return Check("all_gpus", "failed", f"{figure} {remedy}")


def training_checks(folder: Path, job: Job) -> Iterator[Check]:
    """Train for three steps, and take the last again from a checkpoint, in a new process."""
    run, found = RunFolder(folder / "run"), process.usable_gpus()
    config = job.small(folder, len(found))
    dtype = config.model.dtype.replace("auto", "bfloat16" if found else "float32")
    # Dividing the logits by a temperature divides their errors too.
    allowed = _GAPS["fp8" if config.rollout.kv_cache == "fp8" else dtype]
    allowed /= min(config.rollout.temperature, 1)
    # A later slice's context is routed anew by the engine, and as it was sampled by the learner.
    # After steps as large as these, only the first step's gap says something about the engine.
    is_rerouted = job.spec.experts and config.algorithm.routing_replay and config.rollout.is_sliced
    config = config.changed("rollout", max_logprob_gap=allowed)
    uses_vllm = config.rollout.engine == "vllm"
    try:
        with _trials(folder) as call:
            failure = call("train", config=config)
    except RunFailure as crash:
        failure = crash
    records = run.records("metrics.jsonl")
    if failure:
        yield (failed := _blame(failure, len(records), uses_vllm))
        yield from _not_reached(failed.check, *(n for n in _OF_TRAINING if n != failed.check))
        return

    rollout = run.manifest()["starts"][-1]["config"]["rollout"]
    what = f"{STEPS} steps of {config.algorithm.name} on a small {job.spec.family} in {dtype}"
    where = f"in the {rollout['layout']} layout" if needs_engine(config) else "with no engine"
    yield Check("training", "ok", f"{what}, {where}.")
    if uses_vllm:
        is_eager = not found or rollout["vllm"].get("enforce_eager")
        how = f"{'without' if is_eager else 'under'} CUDA graphs"
        how += f", with tensor_parallel {rollout['tensor_parallel']}"
        yield Check("publication", "ok", f"vLLM took and sampled {STEPS} versions, {how}.")
    else:
        yield Check("publication", "skipped", "vLLM does not sample in this run.")
    if found and rollout["sleep"]:
        yield Check("sleep", "ok", "vLLM and the trainer each gave their memory to the other.")
    else:
        yield Check("sleep", "skipped", "Only a vLLM that shares the trainer's GPUs sleeps.")
    yield _gap(records[:1] if is_rerouted else records, allowed)
    yield _resume(config, run, folder, is_exact=config.run.deterministic or not found)


def _gap(records: list[dict[str, Any]], allowed: float) -> Check:
    if not (gaps := [record[_GAP] for record in records if _GAP in record]):
        return Check("logprob_gap", "skipped", "This job samples nothing.")
    figure = f"The engine and the learner differ by {max(gaps):.1e}; {allowed:.2g} is allowed."
    if max(gaps) > allowed:
        return Check("logprob_gap", "failed", f"{figure} Try algorithm.routing_replay=false.")
    return Check("logprob_gap", "ok", figure)


def _blame(failure: Exception, steps_done: int, uses_vllm: bool) -> Check:
    """Find the check that a run's failure belongs to."""
    eager = "Set rollout.vllm.enforce_eager=true, or rollout.engine=jax."
    if isinstance(failure, Refusal):
        return Check("training", "failed", str(failure))
    if isinstance(failure, MemoryNotFreed):
        return Check("sleep", "failed", str(failure))
    if isinstance(failure, PublicationFailure):
        remedy = "Remove from rollout.vllm what changes the weights, or set rollout.engine=jax."
        return Check("publication", "failed", f"{failure} {remedy}")
    if isinstance(failure, PolicyMismatch) and steps_done and uses_vllm:
        what = f"The engine did not take policy version {steps_done}: it samples older weights."
        return Check("publication", "failed", f"{what} {eager}")
    if isinstance(failure, PolicyMismatch):
        remedy = eager if uses_vllm else "Set model.dtype=float32."
        return Check("logprob_gap", "failed", f"{failure} {remedy}")
    remedy = "Stop other programs on the GPUs. If it is vLLM that fails, set rollout.engine=jax."
    return Check("training", "failed", f"{failure}\n{remedy}")


def _resume(config: Config, unbroken: RunFolder, folder: Path, is_exact: bool) -> Check:
    resumed = RunFolder(shutil.copytree(unbroken.path, folder / "resumed"))
    shutil.rmtree(resumed.checkpoint(STEPS))
    try:
        with _trials(folder) as call:
            failure = call("train", config=config.changed("run", dir=str(resumed.path)))
            fault = failure or call("difference", one=unbroken.path, other=resumed.path)
    except RunFailure as crash:
        failure = crash
    if failure:
        return Check("resume", "failed", f"The run did not resume: {failure}")
    if not fault:
        return Check("resume", "ok", "A resumed run equals an unbroken one, bit for bit.")
    if not is_exact:
        return Check("resume", "ok", "The run resumes. For the same bits, set run.deterministic.")
    remedy = "Resuming restores the state exactly, but for the same bits try rollout.engine=jax."
    return Check("resume", "failed", f"A resumed run is not the unbroken one: {fault}. {remedy}")


@contextmanager
def _trials(folder: Path, **variables: str) -> Iterator[Callable[..., Any]]:
    """Start a process, and give a function that calls its methods. A crash is a RunFailure."""
    folder.mkdir(parents=True, exist_ok=True)
    # Under `srun`, each host is tried by itself.
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "SLURM_STEP_NUM_TASKS": "1"} | variables
    worker = Worker("grpojax.cli.doctor.trials:Trials", {}, folder / "log", environment)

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
