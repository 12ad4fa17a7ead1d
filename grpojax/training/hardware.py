"""Fitting a run to devices: the placement, the values that `auto` takes, and what would fit."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import jax

from grpojax.config.loading import load, parse_overrides
from grpojax.config.schema import Config, LoraConfig
from grpojax.errors import Refusal
from grpojax.hosts import ALONE, Hosts
from grpojax.models.spec import Spec
from grpojax.models.tensors import Architecture, Lora
from grpojax.placement import process
from grpojax.placement.gpus import Gpu
from grpojax.placement.layouts import Placement, place
from grpojax.rollout.launching import OWN_VLLM_OPTIONS
from grpojax.training.memory import Budget

_LOGPROB_GAPS = {"float32": 0.01, "bfloat16": 0.15}


@dataclass(frozen=True)
class Hardware:
    """What a run may use. `gpus` may be imagined, and then nothing about this host is asked."""

    gpus: Sequence[Gpu]
    has_vllm: bool
    cpu_devices: int = 1
    hosts: Hosts = ALONE
    threads: int = 0

    @staticmethod
    def here(config: Config, hosts: Hosts, stored: Mapping[str, Any]) -> "Hardware":
        """Look at this host, without taking a GPU."""
        gpus, threads = process.usable_gpus(), process.fix_threads(config, stored.get("threads"))
        has_vllm = process.vllm_version(config.rollout.python) is not None
        return Hardware(gpus, has_vllm, 0 if gpus else jax.local_device_count(), hosts, threads)

    def describe(self) -> dict[str, Any]:
        """Say what must be the same for stored choices to be reused."""
        kinds = [gpu.name for gpu in self.gpus] or ["cpu"] * self.cpu_devices
        return {"kinds": kinds, "hosts": self.hosts.count, "threads": self.threads}


def architecture_of(config: Config, spec: Spec, on_cpus: bool = False) -> Architecture:
    """Combine a spec with a config whose `model.dtype` is decided."""
    lora = config.model.lora
    return Architecture(
        spec,
        config.model.dtype,
        Lora(lora.rank, lora.alpha, tuple(dict.fromkeys(lora.targets))) if lora else None,
        quantized=config.model.quantize is not None,
        value_head=config.algorithm.baseline == "value",
        on_cpus=on_cpus,
    )


def fit(
    config: Config,
    spec: Spec,
    prompt_tokens: int,
    hardware: Hardware,
    earlier: Mapping[str, Any],
    trains: bool = True,
) -> Budget:
    """Place a run and decide its `auto` values, keeping an `earlier` start's where they hold."""
    config = _with_earlier_choices(config, earlier, hardware)
    if config.model.dtype == "auto":
        config = config.changed("model", dtype="bfloat16" if hardware.gpus else "float32")
    budget = _placed(config, spec, prompt_tokens, hardware, trains)
    placement, rollout = budget.placement, config.rollout
    _check(config, spec, placement)
    if not budget.fits():
        advice = "Use more or larger GPUs."
        if remedies := list(_remedies(budget, hardware)):
            advice = "\n  ".join(["Any of these would fit:", *remedies])
        raise Refusal(f"This run does not fit ({placement}). {budget.shortfall()} {advice}")

    tokens, rematerialize = budget.choose()
    config = config.changed("train", microbatch_tokens=tokens, rematerialize=rematerialize)
    config = config.changed("rollout", engine=placement.engine, layout=placement.layout)
    if rollout.max_logprob_gap == "auto":
        config = config.changed("rollout", max_logprob_gap=_LOGPROB_GAPS[config.model.dtype])
    if config.algorithm.importance_cap == "auto":
        is_off_policy = placement.engine == "vllm" or rollout.max_staleness
        config = config.changed("algorithm", importance_cap=2.0 if is_off_policy else None)
    return replace(budget, config=config)


def _with_earlier_choices(config: Config, earlier: Mapping[str, Any], hardware: Hardware) -> Config:
    keys = [("model", "dtype"), ("rollout", "engine")]
    # The row size is a function of the devices and the config, but another release's may differ.
    if (
        earlier.get("devices") == hardware.describe()
        and earlier["config"]["train"]["mesh"] == config.train.mesh.model_dump()
    ):
        keys += [("train", "microbatch_tokens"), ("train", "rematerialize")]
    for section, key in keys if earlier else []:
        if getattr(getattr(config, section), key) == "auto":
            config = config.changed(section, **{key: earlier["config"][section][key]})
    return config


def _placed(
    config: Config, spec: Spec, prompt_tokens: int, hardware: Hardware, trains: bool
) -> Budget:
    def budget(placement: Placement) -> Budget:
        architecture = architecture_of(config, spec, on_cpus=not hardware.gpus)
        return Budget(config, architecture, placement, prompt_tokens, trains)

    machine = hardware.cpu_devices, hardware.hosts.count
    return budget(
        place(config, hardware.gpus, hardware.has_vllm, lambda p: budget(p).fits(), *machine)
    )


def _remedies(budget: Budget, hardware: Hardware) -> Iterator[str]:
    """Yield the overrides, and the larger host, with which a run would fit."""
    config, spec, rollout = budget.config, budget.architecture.spec, budget.config.rollout
    rank = (config.model.lora or LoraConfig()).rank
    trials = [
        "train.microbatch_tokens=auto train.rematerialize=auto",
        "model.dtype=bfloat16",
        "rollout.layout=auto rollout.devices=auto",
        "rollout.layout=resident rollout.offload=true",
        "rollout.memory_share=0.2",
        "rollout.memory_share=0.5",
        f"rollout.tensor_parallel={2 * rollout.tensor_parallel}",
        f"rollout.max_new_tokens={rollout.max_new_tokens // 4}",
        "algorithm.kl_coef=0",
        f"model.lora.rank={rank}",
        f"model.lora.rank={rank} model.quantize=nf4",
    ]
    for words in trials:
        with suppress(Refusal):
            changed = load(config, parse_overrides(words.split()))
            if _placed(changed, spec, budget.prompt_tokens, hardware, budget.trains).fits():
                yield words
    larger = replace(hardware, gpus=[*hardware.gpus] * 2)
    with suppress(Refusal):
        if _placed(config, spec, budget.prompt_tokens, larger, budget.trains).fits():
            yield f"{len(larger.gpus)} GPUs"


def _check(config: Config, spec: Spec, placement: Placement) -> None:
    if spec.kv_heads % placement.tensor or spec.mlp % placement.tensor:
        raise Refusal(
            f"train.mesh.tensor ({placement.tensor}) must divide the model's {spec.kv_heads} "
            f"key-value heads and its MLP's {spec.mlp} features."
        )
    if spec.heads % config.rollout.tensor_parallel:
        raise Refusal(
            f"rollout.tensor_parallel must divide the model's {spec.heads} attention heads."
        )
    if taken := [name for name in config.rollout.vllm if name in OWN_VLLM_OPTIONS]:
        raise Refusal(f"rollout.vllm.{taken[0]} is set by grpojax, and cannot be changed there.")
    uses_gpu_lora = placement.engine == "vllm" and placement.trainer and config.model.lora
    if uses_gpu_lora and config.model.dtype == "float32":
        raise Refusal(
            "vLLM's LoRA kernels for GPUs have no float32. Set model.dtype=bfloat16, or "
            "rollout.engine=jax."
        )
