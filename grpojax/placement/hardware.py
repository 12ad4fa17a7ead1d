"""Fitting a run to devices: the placement, the values that `auto` takes, and what would fit."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax

from grpojax.config.loading import load, parse_overrides
from grpojax.config.schema import Config
from grpojax.config.sections import LoraConfig, MeshConfig, RolloutConfig
from grpojax.errors import Refusal
from grpojax.models.ops.numerics import Numerics, run_in_the_callers_thread
from grpojax.models.spec import Spec
from grpojax.models.tensors import Architecture, Lora
from grpojax.placement import cuda, installs, process
from grpojax.placement.compatibility import check_placement, check_split
from grpojax.placement.frozen import FrozenSpec, about
from grpojax.placement.gpus import KINDS, Gpu
from grpojax.placement.layouts import Placement, placements, without_engine
from grpojax.placement.long_rows import ways_to_fit
from grpojax.placement.memory import MemoryPlan
from grpojax.placement.traffic import with_less_traffic
from grpojax.runtime.hosts import ALONE, Hosts

_LOGPROB_GAPS = {"float32": 0.01, "bfloat16": 0.15, "fp8": 0.3}
"""By the coarsest type in the engine."""
_WORTH_A_SPLIT = 1.05
"""Twice the GPUs in a replica must gain this much cache, to pay for their exchanges."""
_WITHOUT_NVLINK = [KINDS[name] for name in ("H100-PCIe", "L40S", "L4", "A10")]
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Hardware:
    """What a run may use. `gpus` may be imagined, and then nothing about this host is asked."""

    gpus: Sequence[Gpu]
    has_vllm: bool
    cpu_devices: int = 1
    hosts: Hosts = ALONE
    threads: int = 0
    vllm: installs.Vllm | None = None
    memory_share: float | None = None
    """What the user's environment allows JAX of a GPU."""

    @staticmethod
    def here(config: Config, hosts: Hosts, stored: Mapping[str, Any]) -> "Hardware":
        """Look at this host, without taking a GPU."""
        gpus = process.usable_gpus()
        threads = process.fix_threads(config, stored.get("threads"), hosts)
        vllm = installs.find_vllm(config.rollout.python)
        if not gpus:
            process.avoid_cuda_without_a_driver()
            if hosts.count == 1:
                run_in_the_callers_thread()
            return Hardware([], bool(vllm), jax.local_device_count(), hosts, threads, vllm)
        return Hardware(gpus, bool(vllm), 0, hosts, threads, vllm, process.users_memory_share())

    def check_installs(self, placement: Placement) -> None:
        """Refuse libraries that this host's run could not use."""
        vllm = self.vllm if placement.engine == "vllm" else None
        if vllm:
            installs.check_vllm_version(vllm)
        if self.gpus:
            installs.check_cuda(cuda.driver_version(), vllm)

    def describe(self) -> dict[str, Any]:
        """Say what must be the same for stored choices to be reused."""
        kinds = [gpu.name for gpu in self.gpus] or ["cpu"] * self.cpu_devices
        return {"kinds": kinds, "hosts": self.hosts.count, "threads": self.threads}


class _Job(NamedTuple):
    """What is to be placed, beside the config."""

    spec: Spec
    prompt_tokens: int
    trains: bool
    frozen: tuple[FrozenSpec, ...]
    samples: bool


def architecture_of(config: Config, spec: Spec, on_cpus: bool = False) -> Architecture:
    """Combine a spec with a config whose `model.dtype` is decided."""
    lora = config.model.lora
    return Architecture(
        spec,
        Numerics(config.model.dtype, on_cpus),
        Lora(lora.rank, lora.alpha, tuple(dict.fromkeys(lora.targets))) if lora else None,
        quantized=config.model.quantize is not None,
        value_head=config.algorithm.has_critic,
        classifier=config.algorithm.objective == "reward_model",
    )


def fit(
    config: Config,
    spec: Spec,
    prompt_tokens: int,
    hardware: Hardware,
    earlier: Mapping[str, Any],
    trains: bool = True,
    frozen: Sequence[FrozenSpec] = (),
    samples: bool = True,
) -> MemoryPlan:
    """Place a run and decide its `auto` values, keeping an `earlier` start's where they hold."""
    config = _with_earlier_choices(config, earlier, hardware)
    if not samples:
        config = _without_sampling(config)
    if config.model.dtype == "auto":
        config = config.changed("model", dtype="bfloat16" if hardware.gpus else "float32")
    job = _Job(spec, prompt_tokens, trains, tuple(frozen), samples)
    memory_plan = _placed(config, job, hardware)
    stated, config = config, memory_plan.config
    placement, rollout = memory_plan.placement, config.rollout
    check_placement(config, spec, placement)
    for model in frozen:
        with about(model.key):
            check_split(model.spec, placement.mesh.tensor)
    if not memory_plan.fits():
        advice = "Use more or larger GPUs."
        if remedies := list(_remedies(stated, job, hardware)):
            advice = "\n  ".join(["Any of these would fit:", *remedies])
        raise Refusal(f"This run does not fit ({placement}). {memory_plan.shortfall()} {advice}")

    if hardware.vllm and placement.engine == "vllm":
        installs.check_shared_memory(rollout.width)
    blocks = memory_plan.engine.recurrent_blocks()
    if blocks and rollout.vllm.get("max_num_seqs", 0) > blocks:
        raise Refusal(
            f"rollout.vllm.max_num_seqs: vLLM's cache has about {blocks} blocks for this model, "
            "and it does not start with more sequences than that. Leave the setting out."
        )
    if memory_plan.engine.is_short_of_cache():
        log.warning(
            "The engine's cache holds only %d sequences of the full %d tokens at once, and %d "
            "would keep it busy. Raise rollout.tensor_parallel or rollout.memory_share, lower "
            "rollout.max_new_tokens, or use more GPUs.",
            memory_plan.engine.cached_sequences(),
            memory_plan.longest,
            memory_plan.engine.wanted_sequences(),
        )

    tokens, rematerialize = memory_plan.choose()
    how = "partly" if memory_plan.spared(tokens, rematerialize) else rematerialize
    config = config.changed("train", microbatch_tokens=tokens, rematerialize=how)
    if samples:
        config = config.changed("rollout", engine=placement.engine, layout=placement.layout)
    config = config.changed("rollout", sleep=placement.sleeps, offload=placement.offloads)
    if rollout.lockstep == "auto":
        config = config.changed("rollout", lockstep=config.run.deterministic or not hardware.gpus)
    if rollout.max_logprob_gap == "auto":
        coarsest = "fp8" if rollout.kv_cache == "fp8" else config.model.dtype
        config = config.changed("rollout", max_logprob_gap=_LOGPROB_GAPS[coarsest])
    if (algorithm := config.algorithm).importance_cap == "auto":
        is_off_policy = placement.engine == "vllm" or rollout.max_staleness
        is_needed = (
            is_off_policy and not algorithm.is_dppo
        ) or algorithm.importance_level != "token"
        cap = 2.0 if is_needed and not algorithm.importance_mask else None
        config = config.changed("algorithm", importance_cap=cap)
    return replace(memory_plan, config=config)


def _without_sampling(config: Config) -> Config:
    """Keep only the size of a batch, so that any job's config can be run as `sft`."""
    kept = config.rollout.model_dump(include={"prompts_per_step", "max_new_tokens"})
    rollout = RolloutConfig(**kept, group_size=2 if config.algorithm.has_pairs else 1)
    return config.model_copy(update={"rollout": rollout}).changed("algorithm", importance_cap=None)


def _with_earlier_choices(config: Config, earlier: Mapping[str, Any], hardware: Hardware) -> Config:
    if not earlier:
        return config
    keys = [("model", "dtype"), ("rollout", "engine")]
    # The row size is a function of the devices and the config, but another release's may differ.
    if earlier["devices"] == hardware.describe():
        mesh = MeshConfig(**earlier["config"]["train"]["mesh"])
        if config.train.mesh in (mesh, mesh.model_copy(update={"context": "auto"})):
            config = config.changed("train", mesh=mesh)
            keys += [("train", "microbatch_tokens"), ("train", "rematerialize")]
    for section, key in keys:
        if getattr(getattr(config, section), key) == "auto":
            config = config.changed(section, **{key: earlier["config"][section][key]})
    return config


def _placed(config: Config, job: _Job, hardware: Hardware) -> MemoryPlan:
    """Take the cheapest way to fit the longest row. If none fits, give the leanest plan."""

    def plans(ways: Sequence[Config]) -> Iterator[MemoryPlan]:
        for way in ways:
            with suppress(Refusal):  # The trainer's devices may be no multiple of its context.
                yield _placed_by_width(way, job, hardware)

    first, *others = ways_to_fit(config, job.spec, len(hardware.gpus), hardware.hosts.count)
    usual = _placed_by_width(first, job, hardware)
    if usual.fits() or not job.trains:
        return usual
    leanest = next(plans(others[::-1]), usual)
    if not leanest.fits():
        return usual if leanest.shortfall() == usual.shortfall() else leanest
    return next((p for p in plans(others) if p.fits() and p.has_room(*p.choose())), leanest)


def _placed_by_width(config: Config, job: _Job, hardware: Hardware) -> MemoryPlan:
    """Give a replica the fewest GPUs with which the run fits and vLLM's cache is large enough.

    A host with wider replicas holds fewer copies of the weights, and so more cache. Qwen3-8B on
    eight H100s gains 20%, 8% and 4% in going to 2, 4 and 8. So a batch that the cache cannot hold
    gets replicas of 4, and one that it can hold keeps 1.
    """
    plans: list[MemoryPlan] = []
    best = None
    for plan in _plans_by_width(config, job, hardware):
        plans.append(plan)
        if best and not _gains_cache(plan, best):
            break
        if plan.fits() and not plan.engine.is_short_of_cache():
            best = plan
    fitting = [plan for plan in plans if plan.fits()]
    return best or max(fitting, key=lambda p: p.engine.cached_sequences() or 0, default=plans[0])


def _plans_by_width(config: Config, job: _Job, hardware: Hardware) -> Iterator[MemoryPlan]:
    """Yield a plan for each value that `rollout.tensor_parallel` may take, from the least."""

    def of_width(width: int) -> MemoryPlan:
        return _placed_as_stated(config.changed("rollout", tensor_parallel=width), job, hardware)

    yield (first := of_width(config.rollout.width))
    if config.rollout.tensor_parallel != "auto" or first.placement.engine != "vllm":
        return
    for width in (2, 4, 8):
        if hardware.gpus and not (job.spec.heads % width or len(hardware.gpus) % width):
            with suppress(Refusal):
                yield of_width(width)


def _gains_cache(wider: MemoryPlan, plan: MemoryPlan) -> bool:
    """Tell whether the cache limits a plan's batch, and wider replicas are worth their cost."""
    held = plan.engine.cached_share_of_a_step()
    if held >= 1 or not wider.fits() or plan.placement.trainer[0].kind in _WITHOUT_NVLINK:
        return False
    return wider.engine.cached_share_of_a_step() >= _WORTH_A_SPLIT * held


def _placed_as_stated(config: Config, job: _Job, hardware: Hardware) -> MemoryPlan:
    """Take the first placement that fits, but offload the trainer if vLLM's cache is too small."""
    architecture, plans = architecture_of(config, job.spec, on_cpus=not hardware.gpus), []
    gpus, cpus, hosts = hardware.gpus, hardware.cpu_devices, hardware.hosts.count
    if job.samples:
        allowed = placements(config, gpus, hardware.has_vllm, cpus, hosts)
    else:
        allowed = [without_engine(config, gpus, cpus, hosts)]
    for placement in allowed:
        if hardware.memory_share and placement.layout != "resident":
            placement = replace(placement, trainer_share=hardware.memory_share)
        plans.append(
            MemoryPlan(
                config, architecture, placement, job.prompt_tokens, job.trains, job.frozen
            ).divided()
        )
    fitting = [plan for plan in plans if plan.fits()]
    offloaded = [plan for plan in fitting if plan.placement.offloads]
    if offloaded and fitting[0].gains_by_offload():
        return offloaded[0]
    if not fitting:
        return max(plans, key=lambda plan: plan.placement.mesh.fsdp)
    return with_less_traffic(fitting[0])


def _remedies(config: Config, job: _Job, hardware: Hardware) -> Iterator[str]:
    """Yield the overrides, and the larger host, with which a run would fit."""
    rollout, rank = config.rollout, (config.model.lora or LoraConfig()).rank
    trials = [
        "train.microbatch_tokens=auto train.rematerialize=auto",
        "train.mesh.fsdp=auto train.mesh.context=auto",
        "model.dtype=bfloat16",
        "rollout.layout=auto rollout.devices=auto",
        "rollout.layout=resident rollout.offload=true",
        "rollout.sleep=auto rollout.offload=auto rollout.memory_share=auto",
        "rollout.memory_share=0.2",
        "rollout.memory_share=0.5",
        f"rollout.tensor_parallel={2 * rollout.width}",
        f"rollout.max_new_tokens={rollout.max_new_tokens // 4}",
        "algorithm.kl_coef=0",
        f"model.lora.rank={rank}",
        f"model.lora.rank={rank} model.quantize=nf4",
    ]
    for words in trials:
        with suppress(Refusal):
            changed = load(config, parse_overrides(words.split()))
            if _placed(changed, job, hardware).fits():
                yield words
    packed = [
        m if m.is_reward or m.spec.experts else replace(m, quantized=True) for m in job.frozen
    ]
    if _placed(config, job._replace(frozen=tuple(packed)), hardware).fits():
        yield "algorithm.teacher_quantize=nf4"
    larger = replace(hardware, gpus=[*hardware.gpus] * 2)
    with suppress(Refusal):
        if _placed(config, job, larger).fits():
            yield f"{len(larger.gpus)} GPUs"
