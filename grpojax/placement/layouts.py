"""From the visible devices and the config to a placement, as a pure function."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from grpojax.config.schema import Config
from grpojax.errors import Refusal
from grpojax.placement.gpus import GIB, Gpu

_WHOLE_GPU = 0.9
"""The share of a GPU for a process that has it alone. CUDA's context and NCCL need the rest."""
_AWAKE_ENGINE = 0.7
"""vLLM's share while the trainer is offloaded, which leaves room for what does not move."""


@dataclass(frozen=True)
class Placement:
    """One host's plan. On CPUs `trainer` and each replica are empty. The mesh spans all hosts."""

    engine: str
    layout: str
    trainer: tuple[Gpu, ...]
    replicas: tuple[tuple[Gpu, ...], ...]
    fsdp: int
    tensor: int
    trainer_share: float = _WHOLE_GPU
    engine_share: float = _WHOLE_GPU
    cache_bytes: int = 2 * GIB
    """What a KV cache may take on CPUs."""

    def __str__(self) -> str:
        kind = f"{self.trainer[0].name} GPUs" if self.trainer else "CPU"
        engines = f"{len(self.replicas)} × {self.engine}" if self.replicas else self.engine
        return (
            f"{self.layout} layout on {kind}: trainer {self.fsdp} × {self.tensor}, engine {engines}"
        )


def place(
    config: Config,
    gpus: Sequence[Gpu],
    has_vllm: bool,
    fits: Callable[[Placement], bool] = lambda _: True,
    cpu_devices: int = 1,
    hosts: int = 1,
) -> Placement:
    """Take the first allowed layout that fits; failing that, the last allowed."""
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
    for layout, chosen in _candidates(config, engine, len(gpus)):
        try:
            allowed.append(_arrange(config, engine, layout, gpus, chosen, cpu_devices, hosts))
        except Refusal as objection:
            objections.append(objection)
    if not allowed:
        raise objections[0]
    return next(filter(fits, allowed), allowed[-1])


def _candidates(config: Config, engine: str, gpus: int) -> Iterator[tuple[str, Sequence[int]]]:
    """Yield each layout in order of preference, with the numbers of the engines' devices."""
    rollout, width = config.rollout, config.rollout.tensor_parallel
    wants_worker = rollout.max_staleness or rollout.python or rollout.cpu_cores or width > 1
    if rollout.layout != "auto":
        layouts = [rollout.layout]
    elif rollout.offload:
        layouts = ["resident"]
    elif engine == "jax" and rollout.devices == "auto" and not wants_worker:
        layouts = ["inline"]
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


def _arrange(
    config: Config,
    engine: str,
    layout: str,
    gpus: Sequence[Gpu],
    chosen: Sequence[int],
    cpu_devices: int,
    hosts: int,
) -> Placement:
    rollout, width = config.rollout, config.rollout.tensor_parallel
    if objection := next(_objections(config, engine, layout, len(gpus), chosen), None):
        raise Refusal(objection)
    trainer = [gpu for n, gpu in enumerate(gpus) if layout != "separate" or n not in chosen]
    fsdp, tensor = _mesh(config, len(trainer) if gpus else cpu_devices, hosts)
    replicas = tuple(
        tuple(gpus[n] for n in chosen[start : start + width] if gpus)
        for start in range(0, len(chosen) * (layout != "inline"), width)
    )
    shares = _WHOLE_GPU, _WHOLE_GPU
    if layout == "resident":
        # A second process costs a second CUDA context, which no offloading gives back.
        both = _WHOLE_GPU - 0.05
        shares = both - rollout.memory_share, rollout.memory_share
        if rollout.offload:
            shares = both, _AWAKE_ENGINE
    used = tuple(trainer[: fsdp * tensor // hosts])
    return Placement(engine, layout, used, replicas, fsdp, tensor, *shares)


def _objections(
    config: Config, engine: str, layout: str, gpus: int, chosen: Sequence[int]
) -> Iterator[str]:
    rollout, width = config.rollout, config.rollout.tensor_parallel
    if layout == "inline" and engine == "vllm":
        yield "rollout.layout: inline runs the JAX engine only. Use separate or resident for vLLM."
    if layout == "inline" and (rollout.devices != "auto" or width > 1):
        yield (
            "rollout.layout: inline has no devices of its own; leave rollout.devices and "
            "rollout.tensor_parallel unset."
        )
    if rollout.max_staleness and layout != "separate":
        yield (
            "rollout.max_staleness: 1 generates while the trainer works, so it needs "
            "rollout.layout: separate, and on GPUs at least two."
        )
    if rollout.offload and layout != "resident":
        yield "rollout.offload needs rollout.layout: resident."
    if rollout.offload and gpus and engine == "jax":
        yield "rollout.offload needs vLLM. The JAX engine shares GPUs with rollout.layout: inline."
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


def _mesh(config: Config, devices: int, hosts: int) -> tuple[int, int]:
    mesh, total = config.train.mesh, devices * hosts
    fsdp = total // mesh.tensor if mesh.fsdp == "auto" else mesh.fsdp
    must_use_all = mesh.fsdp == "auto" or hosts > 1
    if fsdp * mesh.tensor > total or (must_use_all and fsdp * mesh.tensor != total):
        raise Refusal(
            f"train.mesh is {mesh.fsdp} × {mesh.tensor} (fsdp × tensor), which does not match the "
            f"trainer's {total} devices."
        )
    return fsdp, mesh.tensor
