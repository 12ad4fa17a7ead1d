"""Compiling a run's programs for GPUs that are not here, with XLA's own GPU compiler."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.experimental import topologies
from jax.sharding import Mesh

from grpojax.engines.engine import SamplingSettings
from grpojax.engines.publisher import engine_architecture
from grpojax.errors import Refusal
from grpojax.models.sharding import MeshShape
from grpojax.placement import calls
from grpojax.placement.gpus import GIB, KINDS, GpuKind
from grpojax.placement.hlo import Program
from grpojax.placement.installs import jax_cuda_versions
from grpojax.placement.memory import MemoryPlan
from grpojax.placement.outlines import Call, device_bytes, weights

_TARGET = """platform_name: "CUDA" device_description_str: "{kind.name}"
gpu_device_info {{
  cuda_compute_capability {{ major: {kind.capability[0]} minor: {kind.capability[1]} }}
  core_count: {kind.cores} device_memory_size: {kind.bytes}
  shared_memory_per_block_optin: {shared} shared_memory_per_core: {shared_per_core}
  shared_memory_per_block: 49152 registers_per_core_limit: 65536 registers_per_block_limit: 65536
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: {threads}
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  fpus_per_core: 128 clock_rate_ghz: 1.98 l2_cache_size: 52428800 memory_bandwidth: 3352320000000
}}"""
"""The last line is an H100's. It only guides the compiler's estimates of time."""
# Without a device to time them on, deterministic mode cannot choose among Triton's products.
_DETERMINISTIC = {"xla_gpu_deterministic_ops": True, "xla_gpu_enable_triton_gemm": False}


@dataclass(frozen=True)
class Compiled:
    """What a run needs of a GPU, by the compiler's counts.

    `programs` has each one's bytes beyond the weights and Adam's state. `trainer_bytes` adds those
    to the largest, and `bytes_per_device` also counts a JAX engine in a worker.
    `collective_bytes` is what a device exchanges for one micro-batch of the largest size.
    """

    programs: dict[str, int]
    trainer_bytes: int
    bytes_per_device: int
    collective_bytes: int


def compile_gradient(plan: MemoryPlan) -> Program:
    """Compile only one replica's gradient of a micro-batch of the largest size."""
    [(_, compiled)] = compile_calls(plan, [calls.gradient(plan, replica_mesh(plan))])
    return Program(compiled.as_text())


def compile_run(plan: MemoryPlan, validation: SamplingSettings | None = None) -> Compiled:
    """Compile for the plan's GPUs, and refuse a run that does not compile or fit."""
    placement, replica, mesh = plan.placement, replica_mesh(plan), whole_mesh(plan)
    compiled = compile_calls(plan, calls.of_trainer(plan, replica, mesh, validation))
    programs, memory = program_bytes(compiled), plan.memory(*plan.choose())
    trainer = memory.weights + memory.optimizer + max(programs.values())
    _check_fits("trainer", trainer, plan.trainer_room(), programs, plan)

    engine = 0
    if placement.engine == "jax" and placement.layout != "inline":
        engine, of_engine = _compile_worker(plan, validation)
        programs |= of_engine
    peak = trainer + engine if placement.layout == "resident" else max(trainer, engine)
    tokens = plan.choose()[0] // placement.mesh.context
    chunks = -(-tokens // plan.architecture.numerics.head_chunk(tokens))
    exchanged = Program(compiled[0][1].as_text()).collective_bytes(unknown_trips=chunks)
    return Compiled(programs, trainer, peak, exchanged)


def compile_calls(plan: MemoryPlan, listed: Iterable[Call]) -> list[tuple[Call, Any]]:
    """Compile several at once. Each keeps the options that the run gives it."""
    options = _DETERMINISTIC if plan.config.run.deterministic else None

    def compiled(call: Call, lowered: Any) -> tuple[Call, Any]:
        try:
            return call, lowered.compile(options)
        except jax.errors.JaxRuntimeError as error:
            raise Refusal(
                f"The program `{call.name}` does not compile for these GPUs: {error!s:.1000}"
            ) from None

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as threads:
        started = [threads.submit(compiled, c, c.program.lower(*c.arguments)) for c in listed]
    return [future.result() for future in started]


def program_bytes(compiled: Iterable[tuple[Call, Any]]) -> dict[str, int]:
    """Give the most that the calls of each name need, beyond the weights and Adam's state."""
    most: dict[str, int] = {}
    for call, program in compiled:
        found = program.memory_analysis()
        results = 0 if call.makes_state else found.output_size_in_bytes - found.alias_size_in_bytes
        need = call.beside + found.temp_size_in_bytes + results
        most[call.name] = max(most.get(call.name, 0), need)
    return most


def replica_mesh(plan: MemoryPlan) -> Mesh:
    """Give one replica's absent devices, each on its host."""
    placement, shape = plan.placement, replace(plan.placement.mesh, replica=1)
    hosts = max(placement.hosts // placement.mesh.replica, 1)
    devices = absent_devices(_kind(plan), shape.size, hosts)
    return shape.build(devices)


def whole_mesh(plan: MemoryPlan) -> Mesh:
    """Give all the trainer's absent devices, each on its host."""
    placement = plan.placement
    devices = absent_devices(_kind(plan), placement.mesh.size, placement.hosts)
    return placement.mesh.build(devices)


def _compile_worker(
    plan: MemoryPlan, validation: SamplingSettings | None
) -> tuple[int, dict[str, int]]:
    """Give the peak of a JAX engine that has weights of its own, and its programs' bytes."""
    held, gpus = engine_architecture(plan.architecture), plan.placement.replicas[0]
    mesh = MeshShape(tensor=len(gpus)).build(absent_devices(gpus[0].kind, len(gpus)))
    programs = program_bytes(compile_calls(plan, calls.of_engine(plan, held, mesh, validation)))
    own = device_bytes([weights(held, mesh, trainable) for trainable in (True, False)])
    peak = own + max(programs.values())
    _check_fits("engine", peak, gpus[0].bytes * plan.placement.engine_share, programs, plan)
    return peak, programs


def _check_fits(
    who: str, peak: int, room: float, programs: dict[str, int], plan: MemoryPlan
) -> None:
    if peak <= room:
        return
    largest = max(programs, key=programs.__getitem__)
    remedy = "Use more GPUs, or model.lora."
    if largest.startswith(("engine_", "validation_")):
        remedy = "Lower rollout.max_new_tokens or rollout.group_size, or use vLLM."
    elif largest in ("gradient", "scoring", "entropy", "reference", *plan.frozen):
        remedy = (
            f"Set train.microbatch_tokens below {plan.choose()[0]}, or train.rematerialize=true. "
            f"For one long sequence, raise train.mesh.context above {plan.placement.mesh.context}."
        )
    raise Refusal(
        f"Compiled, the {who} needs {peak / GIB:.1f} GiB on each GPU for the program `{largest}`, "
        f"and has {room / GIB:.1f}. {remedy}"
    )


def _kind(plan: MemoryPlan) -> GpuKind | None:
    return plan.placement.trainer[0].kind if plan.placement.trainer else None


def absent_devices(kind: GpuKind | None, count: int, hosts: int = 1) -> list[Any]:
    """Make devices that can be compiled for, and not run on."""
    if not kind:
        raise Refusal(
            f"--compile needs to know the GPU, as in --devices 8xH100. Known: {', '.join(KINDS)}."
        )
    if not jax_cuda_versions():
        raise Refusal(
            "--compile needs XLA's GPU compiler. On Linux with Python 3.12 or later, install the "
            "`compile` extra."
        )
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    jax.config.update("jax_platforms", "cpu")  # The plugin then compiles, and seeks no driver.
    shape = f"{hosts}x1x{count // hosts}"
    found = topologies.get_topology_desc("", "cuda", target_config=_target(kind), topology=shape)
    return list(found.devices)


def _target(kind: GpuKind) -> str:
    kib, threads = {(8, 0): (164, 2048), (9, 0): (228, 2048), (10, 0): (228, 2048)}.get(
        kind.capability, (100, 1536)
    )
    return _TARGET.format(
        kind=kind, shared=(kib - 1) * 1024, shared_per_core=kib * 1024, threads=threads
    )
