"""From the visible devices and the config to a placement, as a pure function."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from grpojax.config.schema import Config
from grpojax.errors import Refusal
from grpojax.learner.kernels import OF_LEARNER, Target, candidates_for
from grpojax.models.ops.kernels import Candidates
from grpojax.models.sharding import MeshShape
from grpojax.models.tensors import Architecture
from grpojax.placement.gpus import GIB, Gpu

_WHOLE_GPU = 0.9
"""The share of a GPU for a process that has it alone. CUDA's context and NCCL need the rest."""
SHARED_GPU = 0.85
"""The share for the trainer and an engine together. The second process has a context too."""
_WAKEFUL_ENGINE = 0.35
"""An engine's default share beside a trainer, if it never sleeps."""


@dataclass(frozen=True)
class Placement:
    """One host's plan. On CPUs `trainer` and each of the engine's `replicas` are empty.

    The trainer's `mesh` spans all hosts. Where nothing is sampled, `engine` and `layout` are none.
    """

    engine: str
    layout: str
    trainer: tuple[Gpu, ...]
    replicas: tuple[tuple[Gpu, ...], ...]
    mesh: MeshShape
    trainer_share: float = _WHOLE_GPU
    engine_share: float = _WHOLE_GPU
    sleeps: bool = False
    """Whether the engine gives its memory to the trainer between rollouts."""
    offloads: bool = False
    """Whether the trainer's state also leaves the devices during rollouts."""
    cache_bytes: int = 2 * GIB
    """What a KV cache may take on CPUs."""
    hosts: int = 1

    @property
    def has_engine(self) -> bool:
        """Whether anything is sampled."""
        return self.engine != "none"

    @property
    def rows(self) -> int:
        """The packed rows that the whole mesh computes at once."""
        return self.mesh.replica * self.mesh.fsdp

    def __str__(self) -> str:
        kind = f"{self.trainer[0].name} GPUs" if self.trainer else "CPU"
        if self.hosts > 1:
            kind += f" of {self.hosts} hosts"
        mesh = f"{self.mesh.fsdp} × {self.mesh.tensor}"
        if self.mesh.context > 1:
            mesh = f"{self.mesh.fsdp} × {self.mesh.context} (context) × {self.mesh.tensor}"
        if self.mesh.replica > 1:
            mesh = f"{self.mesh.replica} copies of {mesh}"
        if not self.has_engine:
            return f"trainer {mesh} on {kind}, with no engine"
        count, width = len(self.replicas) * self.hosts, max(map(len, self.replicas), default=0)
        engines = f"{count} × {self.engine}" if count else self.engine
        if width > 1:
            engines += f" on {width} GPUs each"
        if self.sleeps:
            engines += ", asleep during training"
        if self.offloads:
            engines += ", with the trainer's state offloaded during rollouts"
        return f"{self.layout} layout on {kind}: trainer {mesh}, engine {engines}"

    def kernels(
        self,
        architecture: Architecture,
        longest: int,
        deterministic: bool,
        operations: Sequence[str] = OF_LEARNER,
    ) -> Candidates:
        """List the fast kernels to try on this host's GPUs, the fastest first."""
        if not self.trainer or architecture.dtype != "bfloat16":
            return {}
        capability = kind.capability if (kind := self.trainer[0].kind) else None
        target = Target(capability, longest, deterministic)
        return candidates_for(architecture.spec, target, operations)

    def beside(self, trainer_bytes: float) -> "Placement":
        """Give resident engines all that the trainer's bytes leave of each GPU."""
        taken = math.ceil(100 * trainer_bytes / min(gpu.bytes for gpu in self.trainer)) / 100
        own = SHARED_GPU if self.sleeps else min(taken, SHARED_GPU)
        return replace(self, trainer_share=own, engine_share=max(round(SHARED_GPU - taken, 2), 0))


def placements(
    config: Config, gpus: Sequence[Gpu], has_vllm: bool, cpu_devices: int = 1, hosts: int = 1
) -> list[Placement]:
    """List the placements that the config allows, the best first, or say why there is none."""
    rollout = config.rollout
    engine = rollout.engine
    if engine == "auto":
        engine = "vllm" if gpus and has_vllm and rollout.layout != "inline" else "jax"
    if engine == "vllm" and not has_vllm:
        raise Refusal(
            "rollout.engine is vllm, but vLLM is not installed. Install the `vllm` extra, or set "
            "rollout.python to the interpreter of an environment that has it."
        )
    allowed, objections = [], []
    for layout, chosen in _candidates(config, engine, len(gpus), hosts):
        try:
            placement = _arrange(config, engine, layout, gpus, chosen, cpu_devices, hosts)
            allowed += _sharing(config, placement) if layout == "resident" else [placement]
        except Refusal as objection:
            objections.append(objection)
    if not allowed:
        raise objections[0]
    return allowed


def without_engine(config: Config, gpus: Sequence[Gpu], cpu_devices: int, hosts: int) -> Placement:
    """Give the trainer its mesh of these devices, and place nothing else."""
    mesh = _mesh(config, len(gpus) or cpu_devices, hosts)
    used = tuple(gpus[: mesh.size // hosts])
    return Placement("none", "none", used, (), mesh, hosts=hosts)


def _candidates(
    config: Config, engine: str, gpus: int, hosts: int
) -> Iterator[tuple[str, Sequence[int]]]:
    """Yield each layout in order of preference, with the numbers of the engines' devices."""
    rollout, width = config.rollout, config.rollout.width
    # Slices keep an engine busy without devices of its own. Staleness alone is of use only there.
    overlaps = rollout.max_staleness and not rollout.is_sliced
    wants_worker = overlaps or rollout.python or rollout.cpu_cores or width > 1
    if rollout.layout != "auto":
        layouts = [rollout.layout]
    elif True in (rollout.offload, rollout.sleep):
        layouts = ["resident"]
    elif engine == "jax" and rollout.devices == "auto" and not wants_worker:
        layouts = ["inline"]
    elif gpus and not overlaps and not _splits_gpus(config, gpus, hosts):
        layouts = ["resident", "separate"]  # Without overlap, separate sides wait for each other.
    else:
        layouts = ["separate", "resident"]
    for layout in layouts:
        if isinstance(rollout.devices, list):
            yield layout, rollout.devices
        elif rollout.devices != "auto":
            yield layout, range(max(gpus - rollout.devices, 0), max(gpus, rollout.devices))
        elif layout == "separate" and gpus:
            # Half for the engines first, then fewer; last, whatever a fixed mesh leaves over.
            half = max(gpus // 2 // width, 1) * width
            counts = [*range(half, 0, -width), *range(half + width, gpus, width)]
            fixed = config.train.mesh.fsdp != "auto"
            for count in sorted(counts, reverse=True) if fixed else counts[: half // width]:
                yield layout, range(max(gpus - count, 0), max(gpus, count))
        else:
            yield layout, range(max(gpus // width, 1) * width)


def _splits_gpus(config: Config, gpus: int, hosts: int) -> bool:
    """Tell whether the config itself gives the engines or the trainer only some of the GPUs."""
    mesh = config.train.mesh
    sizes = (size for size in mesh.model_dump().values() if size != "auto")
    is_smaller = mesh.fsdp != "auto" and math.prod(sizes) < gpus * hosts
    return is_smaller or config.rollout.devices != "auto"


def _sharing(config: Config, placement: Placement) -> list[Placement]:
    """List the ways to share GPUs. The engine's share is final only if the config gives it."""
    rollout = config.rollout
    share = _WAKEFUL_ENGINE if rollout.memory_share == "auto" else rollout.memory_share
    can_sleep = placement.engine == "vllm" and placement.trainer and rollout.sleep == "auto"
    if not (can_sleep or True in (rollout.sleep, rollout.offload)):
        return [replace(placement, trainer_share=SHARED_GPU - share, engine_share=share)]
    asleep = replace(placement, trainer_share=SHARED_GPU, engine_share=share, sleeps=True)
    choices = (False, True) if rollout.offload == "auto" else (rollout.offload,)
    return [replace(asleep, offloads=offloads) for offloads in choices]


def _arrange(
    config: Config,
    engine: str,
    layout: str,
    gpus: Sequence[Gpu],
    chosen: Sequence[int],
    cpu_devices: int,
    hosts: int,
) -> Placement:
    width = config.rollout.width
    if objection := next(_objections(config, engine, layout, len(gpus), chosen), None):
        raise Refusal(objection)
    trainer = [gpu for n, gpu in enumerate(gpus) if layout != "separate" or n not in chosen]
    alone = without_engine(config, trainer, cpu_devices, hosts)
    starts = () if layout == "inline" else range(0, len(chosen), width)
    replicas = tuple(tuple(gpus[n] for n in chosen[at : at + width] if gpus) for at in starts)
    share = config.rollout.vllm.get("gpu_memory_utilization", _WHOLE_GPU)
    return replace(alone, engine=engine, layout=layout, replicas=replicas, engine_share=share)


def _objections(
    config: Config, engine: str, layout: str, gpus: int, chosen: Sequence[int]
) -> Iterator[str]:
    rollout, width = config.rollout, config.rollout.width
    if layout == "inline" and engine == "vllm":
        yield "rollout.layout: inline runs the JAX engine only. Use separate or resident for vLLM."
    if layout == "inline" and (rollout.devices != "auto" or width > 1):
        yield (
            "rollout.layout: inline has no devices of its own; leave rollout.devices and "
            "rollout.tensor_parallel unset."
        )
    for key in (key for key in ("offload", "sleep") if getattr(rollout, key) is True):
        if layout != "resident":
            yield f"rollout.{key} needs rollout.layout: resident."
        if gpus and engine == "jax":
            yield f"rollout.{key} needs vLLM. The JAX engine shares GPUs in the inline layout."
    if len(chosen) % width:
        yield (
            f"rollout.devices gives the engines {len(chosen)} devices, which is no multiple of "
            f"rollout.tensor_parallel ({width})."
        )
    if gpus and (max(chosen) >= gpus or len(set(chosen)) < len(chosen)):
        yield (
            f"rollout.devices and rollout.tensor_parallel ask for GPUs {list(chosen)}, but each "
            f"may be named once, and {gpus} are visible."
        )
    if gpus and layout == "separate" and len(chosen) >= gpus:
        yield (
            f"rollout.layout: separate leaves the trainer none of the {gpus} visible GPUs. Lower "
            "rollout.devices, or use resident."
        )


def _mesh(config: Config, devices: int, hosts: int) -> MeshShape:
    mesh, total = config.train.mesh, devices * hosts
    replica = 1 if mesh.replica == "auto" else mesh.replica  # `with_less_traffic` may add more.
    context = 1 if mesh.context == "auto" else mesh.context
    others = replica * context * mesh.tensor
    fsdp = total // others if mesh.fsdp == "auto" else mesh.fsdp
    must_use_all = mesh.fsdp == "auto" or hosts > 1
    if fsdp * others > total or (must_use_all and fsdp * others != total):
        raise Refusal(
            f"train.mesh is {replica} × {mesh.fsdp} × {context} × {mesh.tensor} (replica × fsdp × "
            f"context × tensor), which does not match the trainer's {total} devices."
        )
    if replica % hosts and hosts % replica:
        raise Refusal(
            f"train.mesh.replica is {replica}, which must divide the {hosts} hosts or be a "
            "multiple of them."
        )
    return MeshShape(replica=replica, fsdp=fsdp, context=context, tensor=mesh.tensor)
