"""The programs that a run puts on its devices: the run's own functions, called on outlines.

Left out are the advantages, the hosts' exchanges and the kernels' checks, which are small, and the
slices in which orbax has several replicas write a checkpoint, while no gradient exists.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from grpojax.algorithms.settings import learner_settings, loss_of
from grpojax.engines.engine import SamplingSettings
from grpojax.engines.jax.decoding import Decoding
from grpojax.engines.jax.lanes import Lane
from grpojax.engines.publisher import published
from grpojax.learner.entropy import entropy_program
from grpojax.learner.forward import ForwardPass
from grpojax.learner.images import empty_batch
from grpojax.learner.packing import Shapes
from grpojax.learner.programs import Programs, place_batch, scoring_program
from grpojax.learner.replicas import adder
from grpojax.models import unloading
from grpojax.models.decoder import unstack
from grpojax.models.images import Images
from grpojax.models.ops import nf4
from grpojax.models.ops.kernels import Kernels
from grpojax.models.sharding import replicated
from grpojax.models.tensors import Architecture
from grpojax.placement.memory import MemoryPlan
from grpojax.placement.outlines import Call, Outlines, device_bytes, put, weights
from grpojax.placement.sampling import for_training
from grpojax.placement.tower import backward_calls, forward_calls


def of_trainer(
    plan: MemoryPlan, replica: Mesh, mesh: Mesh, validation: SamplingSettings | None
) -> Iterator[Call]:
    """List all that the trainer's process runs, on one replica or on the whole mesh."""
    yield gradient(plan, replica)
    yield from _scoring_passes(plan, replica, validates=validation is not None)
    yield from _towers(plan, replica, mesh)
    yield from _optimizer(plan, replica, mesh)
    yield from _loading(plan, mesh)
    yield from fetching(plan, mesh)
    if plan.placement.layout == "inline":
        yield from of_engine(plan, plan.architecture, mesh, validation)


def of_engine(
    plan: MemoryPlan, architecture: Architecture, mesh: Mesh, validation: SamplingSettings | None
) -> Iterator[Call]:
    """List the JAX engine's programs, for training and for any validation."""
    kernels = Kernels.fastest(plan.engine_kernels())
    yield from _sampling("engine", architecture, mesh, for_training(plan), kernels)
    if validation:
        yield from _sampling("validation", architecture, mesh, validation, kernels)


def gradient(plan: MemoryPlan, replica: Mesh) -> Call:
    """Give one replica's gradient of a micro-batch of the largest size."""
    forward, shapes = _passes(plan, replica)
    trainable, frozen = (weights(plan.architecture, replica, kind) for kind in (True, False))
    batch, outline = empty_batch(forward, shapes.sizes[-1], shapes), partial(put, replica)
    loss = loss_of(plan.config)
    targets = loss.targets([], batch.used.shape)
    inputs = place_batch(batch, outline), jax.tree.map(lambda x: outline(x, "rows"), targets)
    beside = device_bytes((trainable, inputs)) + _workspace(forward, shapes)
    arguments = trainable, trainable, frozen, *inputs, loss
    return Call("gradient", _programs(plan, replica).accumulate, arguments, beside)


def fetching(plan: MemoryPlan, mesh: Mesh) -> Iterator[Call]:
    """List what takes weights off the devices, for the records and for engines in workers."""
    architecture = plan.architecture
    trainable, frozen = (weights(architecture, mesh, kind) for kind in (True, False))
    for array in dict.fromkeys(trainable.values()):
        yield Call("checksums", unloading.checksums, (array,))
    yield from _conversions("fingerprints", unloading.conversions(architecture, trainable))
    if plan.placement.replicas:
        policy = architecture.policy(frozen | trainable)
        conversions = list(published(architecture, policy))
        yield from _conversions("publication", conversions)
        for piece, is_stacked in dict.fromkeys((c.piece, c.tensor.is_stacked) for c in conversions):
            held = device_bytes(piece)
            yield Call("publication", unloading.checksums, (piece, is_stacked), 2 * held)


def _scoring_passes(plan: MemoryPlan, replica: Mesh, validates: bool) -> Iterator[Call]:
    """List the passes without a gradient: the policy's, the reference's and frozen models'."""
    architecture, algorithm = plan.architecture, plan.config.algorithm
    loss = loss_of(plan.config)
    trainable, frozen = (weights(architecture, replica, kind) for kind in (True, False))
    scores_validation = validates and (algorithm.teacher or not plan.placement.has_engine)
    scores_branches = "episode_log_weight" in loss.reads and plan.config.environment.is_set
    if loss.reads_old or scores_validation or scores_branches or algorithm.teacher == "self":
        yield _scoring("scoring", *_passes(plan, replica), frozen | trainable)
    if plan.placement.has_engine:
        yield _scoring("entropy", *_passes(plan, replica), frozen | trainable, entropy_program)
    if "reference" in loss.reads:
        reference = {
            name: trainable[name].update(dtype=architecture.reference_dtype(name))
            for name in architecture.policy(trainable)
        }
        yield _scoring("reference", *_passes(plan, replica), frozen | reference)
    for key, model in plan.frozen.items():
        kernels = Kernels.fastest(model.kernels())
        forward, shapes = model.forward(replica, kernels), model.shapes(plan.choose()[0], kernels)
        yield _scoring(key, forward, shapes, weights(model.architecture, replica, trainable=False))


def _towers(plan: MemoryPlan, replica: Mesh, mesh: Mesh) -> Iterator[Call]:
    """List the policy's tower's programs and a teacher's. The gradient may lie beside them."""
    held = device_bytes(weights(plan.architecture, replica, trainable=True))
    for model in (plan.architecture, *(other.architecture for other in plan.frozen.values())):
        yield from forward_calls("tower", model, mesh, plan.longest, held)
    tokens = plan.choose()[0] // plan.placement.mesh.context
    yield from backward_calls(plan.architecture, replica, plan.longest, tokens, held)


def _optimizer(plan: MemoryPlan, replica: Mesh, mesh: Mesh) -> Iterator[Call]:
    """List what an update runs before its gradient and after it."""
    programs, trainable = _programs(plan, mesh), weights(plan.architecture, mesh, trainable=True)
    held, scalar = device_bytes(trainable), partial(jax.ShapeDtypeStruct, ())
    yield Call("adam_start", programs.fresh_adam, (trainable,), makes_state=True)
    own = weights(plan.architecture, replica, trainable=True)
    yield Call("zeros", _programs(plan, replica).zeros, (own,))
    if mesh.shape["replica"] > 1:
        for array in dict.fromkeys(trainable.values()):
            program, joined = adder(array, mesh)
            yield Call("adding_replicas", program, (joined,), held)
    yield Call("norm", programs.norm, (trainable,), held)
    count, norm = (scalar(dtype, sharding=replicated(mesh)) for dtype in ("int32", "float32"))
    adam = {"count": count, "mu": trainable, "nu": trainable}
    yield Call("adam", programs.apply, (trainable, adam, trainable, norm, 0.0), held)


def _loading(plan: MemoryPlan, mesh: Mesh) -> Iterator[Call]:
    """List the quantizing of each shape of matrix, which one device does alone."""
    alone = NamedSharding(Mesh(mesh.devices.ravel()[:1], "alone"), PartitionSpec())
    models = plan.architecture, *(model.architecture for model in plan.frozen.values())
    packed = (t for model in models for t in model.tensors.values() if t.role == "codes")
    for rows, pairs in sorted({tensor.public_shape for tensor in packed}):
        matrix = jax.ShapeDtypeStruct((rows, 2 * pairs), "float32", sharding=alone)
        yield Call("quantizing", nf4.quantize, (matrix,), device_bytes(matrix))


def _sampling(
    name: str, architecture: Architecture, mesh: Mesh, sampling: SamplingSettings, kernels: Kernels
) -> Iterator[Call]:
    """The engine's cache, and its copies of the weights that it is given, lie beside."""
    given = architecture.policy(
        weights(architecture, mesh, trainable=False) | weights(architecture, mesh, trainable=True)
    )
    tower = architecture.tower_of(given)
    params = _cast(architecture, {name: x for name, x in given.items() if name not in tower})
    layers: list[Outlines] | None = None

    def copies() -> int:
        return device_bytes([layers, [x for key, x in params.items() if x is not given[key]]])

    if sampling.unstacked:
        program = jax.jit(partial(_unstacked, architecture, mesh))
        yield Call(f"{name}_unstacking", program, (params,), copies())
        gathered, layers = _results(program, params)
        params = params | gathered
    decoding = Decoding(architecture, mesh, (0,), sampling, kernels)
    sizes, cache = decoding.sizes, _results(decoding.empty_cache)

    def in_every_lane(one: Any) -> Any:
        return jax.tree.map(lambda x: put(mesh, np.stack([x] * sizes.lanes), "rows"), one)

    tokens = in_every_lane(Lane(sizes).next_prefill(sizes.prefill_tokens))
    slots = in_every_lane(Lane(sizes).slots(sizes.widths[-1]))
    held, images, shifts = copies() + device_bytes(cache), None, None
    if tower:
        text = Images.empty(architecture, (sizes.lanes, sizes.prefill_tokens))
        images = jax.tree.map(lambda x: put(mesh, x, "rows"), text)
        shifts = in_every_lane(np.zeros(sizes.widths[-1], np.int32))
        longest = sampling.prompt_tokens + sampling.max_new_tokens
        yield from forward_calls(f"{name}_tower", architecture, mesh, longest, held)
    yield Call(f"{name}_cache", decoding.empty_cache, (), copies())
    yield Call(f"{name}_prefill", decoding.prefill, (params, layers, cache, tokens, images), held)
    yield Call(f"{name}_decode", decoding.decode, (params, layers, cache, slots, 0, shifts), held)


def _passes(plan: MemoryPlan, mesh: Mesh) -> tuple[ForwardPass, Shapes]:
    kernels = Kernels.fastest(plan.kernels())
    return plan.forward(mesh, kernels), plan.shapes(kernels)


def _programs(plan: MemoryPlan, mesh: Mesh) -> Programs:
    return Programs(_passes(plan, mesh)[0], learner_settings(plan.config).optimizer)


def _scoring(
    name: str,
    forward: ForwardPass,
    shapes: Shapes,
    params: Outlines,
    program: Any = scoring_program,
) -> Call:
    batch = place_batch(empty_batch(forward, shapes.sizes[-1], shapes), partial(put, forward.mesh))
    beside = device_bytes(batch) + _workspace(forward, shapes)
    return Call(name, program(forward), (params, batch), beside)


def _workspace(forward: ForwardPass, shapes: Shapes) -> int:
    """Estimate what cuDNN asks for, which the compiler counts only on a GPU."""
    spec, kernel = forward.architecture.spec, forward.kernels.cudnn
    heads = spec.heads // (forward.mesh.shape["tensor"] * forward.context)
    return kernel.workspace(shapes.sizes[-1], heads, spec.head_size) if kernel else 0


def _conversions(name: str, conversions: Iterable[unloading.Conversion]) -> Iterator[Call]:
    """The piece before is still on the devices while the next is made."""
    copying = [conversion for conversion in conversions if not conversion.changes_nothing]
    largest = max((device_bytes(conversion.piece) for conversion in copying), default=0)
    for program, sources in dict.fromkeys((c.program, c.sources) for c in copying):
        yield Call(name, program, (sources, 0), largest)


def _cast(architecture: Architecture, params: Outlines) -> Outlines:
    """Give the trainable tensors the compute type, which the others have already."""
    return {
        name: array.update(dtype=architecture.dtype)
        if architecture.tensors[name].trainable and array.dtype != architecture.dtype
        else array
        for name, array in params.items()
    }


def _unstacked(architecture: Architecture, mesh: Mesh, params: Any) -> tuple[Any, Any]:
    """Leave out what `unstack` gives back as it came, and so does not copy."""
    gathered, layers = unstack(architecture, params, mesh)
    return {name: x for name, x in gathered.items() if x is not params[name]}, layers


def _results(program: Any, *arguments: Any) -> Any:
    """Outline a program's results. Their shardings are known only once it is compiled."""
    return program.lower(*arguments).compile().out_info
