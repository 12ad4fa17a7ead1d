"""Compiling a run's update for GPUs that are not here, with XLA's own GPU compiler."""

import os
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh

from grpojax.algorithms.settings import objective_of, update_settings
from grpojax.errors import Refusal
from grpojax.learner.packing import lay_out
from grpojax.learner.programs import Programs, place_batch, scoring_program
from grpojax.models.ops.kernels import Kernels
from grpojax.models.sharding import make_mesh, shardings, split_as
from grpojax.models.tensors import Architecture
from grpojax.planning.frozen import FrozenPlan
from grpojax.planning.gpus import GIB, KINDS, GpuKind
from grpojax.planning.hlo import Program
from grpojax.planning.installs import jax_cuda_versions
from grpojax.planning.memory import MemoryPlan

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


@dataclass(frozen=True)
class Compiled:
    """One replica's gradient of one micro-batch of the largest size.

    `bytes_per_device` is the trainer's peak: the compiler's count, with Adam's moments, any
    frozen models, and our estimate of cuDNN's workspace, which the compiler counts only on a GPU.
    """

    bytes_per_device: int
    collective_bytes: int
    program: Program


def compile_update(memory_plan: MemoryPlan) -> Compiled:
    """Compile for the plan's GPUs, and refuse a run that does not compile or fit."""
    config, placement, spec = (
        memory_plan.config,
        memory_plan.placement,
        memory_plan.architecture.spec,
    )
    kind = placement.trainer[0].kind if placement.trainer else None
    devices = absent_devices(kind, placement.fsdp * placement.tensor)
    mesh = make_mesh(placement.fsdp, placement.tensor, devices=devices)
    kernels = Kernels.fastest(memory_plan.kernels())
    forward, shapes = memory_plan.forward(mesh, kernels), memory_plan.shapes(kernels)
    tokens, outline = shapes.sizes[-1], partial(_outline, mesh)
    trainable, frozen = (_weights(memory_plan.architecture, mesh, kind) for kind in (True, False))

    batch = lay_out([], tokens, shapes)
    objective = objective_of(config)
    targets = objective.targets([], batch.used.shape, {})
    inputs = place_batch(batch, outline), jax.tree.map(lambda x: outline(x, "rows"), targets)
    accumulate = Programs(forward, objective, update_settings(config).optimizer).accumulate
    # Without a device to time them on, deterministic mode cannot choose among Triton's products.
    exact: Any = {"xla_gpu_deterministic_ops": True, "xla_gpu_enable_triton_gemm": False}
    try:
        lowered = accumulate.lower(trainable, trainable, frozen, *inputs, 0.0)
        compiled = lowered.compile(options := exact if config.run.deterministic else None)
        passes = [_pass_bytes(one, mesh, tokens, options) for one in memory_plan.frozen.values()]
    except jax.errors.JaxRuntimeError as error:
        raise Refusal(f"The update does not compile for these GPUs: {error!s:.1000}") from None

    found, planned = compiled.memory_analysis(), memory_plan.memory(tokens, forward.rematerialize)
    assert found
    working = found.temp_size_in_bytes + found.output_size_in_bytes - found.alias_size_in_bytes
    if kernel := kernels.attention:
        working += kernel.workspace(tokens, spec.heads // placement.tensor, spec.head_size)
    peak = found.argument_size_in_bytes + max([working, *passes])
    peak += planned.optimizer + memory_plan.reference_bytes + memory_plan.frozen_bytes
    if peak > memory_plan.trainer_room():
        raise Refusal(
            f"Compiled, the trainer needs {peak / GIB:.1f} GB on each GPU, and has "
            f"{memory_plan.trainer_room() / GIB:.1f}. Set train.microbatch_tokens below {tokens}, "
            "or train.rematerialize=true."
        )
    program = Program(compiled.as_text() or "")
    chunks = -(-tokens // memory_plan.architecture.backend.head_chunk(tokens))
    return Compiled(peak, program.collective_bytes(unknown_trips=chunks), program)


def _pass_bytes(plan: FrozenPlan, mesh: Mesh, learners_row: int, options: Any) -> int:
    """Compile a frozen model's pass, and count what it needs beside its weights."""
    kernels, spec = Kernels.fastest(plan.kernels()), plan.model.spec
    shapes, kernel = plan.shapes(learners_row, kernels), kernels.attention
    batch = place_batch(lay_out([], tokens := shapes.sizes[-1], shapes), partial(_outline, mesh))
    weights = _weights(plan.architecture, mesh, trainable=False)
    lowered = scoring_program(plan.forward(mesh, kernels)).lower(weights, batch)
    found, heads = lowered.compile(options).memory_analysis(), spec.heads // plan.placement.tensor
    assert found
    return found.temp_size_in_bytes + (
        kernel.workspace(tokens, heads, spec.head_size) if kernel else 0
    )


def _weights(architecture: Architecture, mesh: Mesh, trainable: bool) -> dict[str, Any]:
    places = shardings(architecture, mesh)
    return {
        name: jax.ShapeDtypeStruct(tensor.shape, tensor.dtype, sharding=places[name])
        for name, tensor in architecture.tensors.items()
        if tensor.trainable == trainable
    }


def _outline(mesh: Mesh, array: np.ndarray, *axes: str) -> jax.ShapeDtypeStruct:
    sharding = split_as(array.shape, mesh, *axes)
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)


def absent_devices(kind: GpuKind | None, count: int) -> list[Any]:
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
    shape = f"1x1x{count}"
    found = topologies.get_topology_desc("", "cuda", target_config=_target(kind), topology=shape)
    return list(found.devices)


def _target(kind: GpuKind) -> str:
    kib, threads = {(8, 0): (164, 2048), (9, 0): (228, 2048), (10, 0): (228, 2048)}.get(
        kind.capability, (100, 1536)
    )
    return _TARGET.format(
        kind=kind, shared=(kib - 1) * 1024, shared_per_core=kib * 1024, threads=threads
    )
