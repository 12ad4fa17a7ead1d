"""From a placement to a running engine."""

import json
import os
import tempfile
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from grpojax.config.schema import Config
from grpojax.hosts import Hosts
from grpojax.models.export import dense_config
from grpojax.models.tensors import Architecture
from grpojax.placement.layouts import Placement
from grpojax.placement.process import cache_folder, engine_cores, worker_environment
from grpojax.rollout.engine import Engine
from grpojax.rollout.jax_engine import JaxEngine
from grpojax.rollout.publisher import Publisher, engine_architecture
from grpojax.rollout.workers import Launch, WorkerEngine
from grpojax.samples import digest

OWN_VLLM_OPTIONS = (
    *("model", "dtype", "load_format", "skip_tokenizer_init", "generation_config"),
    *("logprobs_mode", "worker_extension_cls", "tensor_parallel_size", "enable_sleep_mode"),
)
"""Arguments of `vllm.LLM` on which correct training depends, so `rollout.vllm` may not set them."""


def start_engine(
    config: Config,
    placement: Placement,
    architecture: Architecture,
    mesh: Mesh,
    source: Path,
    stop_ids: Collection[int],
    logs: Path,
    hosts: Hosts,
    poll: Callable[[], None],
) -> Engine:
    """Start the engine. Workers come up in the background, while the trainer loads its weights."""
    if placement.layout == "inline":
        return JaxEngine(architecture, mesh, stop_ids, poll)
    rollout, held = config.rollout, engine_architecture(architecture)
    if placement.engine == "jax":
        backend = "grpojax.rollout.jax_backend:JaxBackend"
        settings = {"architecture": held, "tensor_parallel": rollout.tensor_parallel}
    else:
        backend = "grpojax.worker.vllm_backend:VllmBackend"
        settings = _vllm_settings(config, placement, held, source)
    launches = [
        Launch(
            backend,
            {**settings, "stop_ids": sorted(stop_ids)},
            worker_environment(config, placement, number),
            logs / f"worker_{hosts.index * len(placement.replicas) + number}.log",
            rollout.python,
            engine_cores(config),
        )
        for number in range(len(placement.replicas))
    ]
    publisher = Publisher(architecture)
    return WorkerEngine(
        launches, publisher, rollout.timeout_seconds, rollout.max_restarts, hosts, poll
    )


def _vllm_settings(
    config: Config, placement: Placement, held: Architecture, source: Path
) -> dict[str, Any]:
    rollout, spec = config.rollout, held.spec
    longest = config.data.max_prompt_tokens + max(
        rollout.max_new_tokens, config.validation.max_new_tokens or 0
    )
    options: dict[str, Any] = {
        "dtype": held.dtype,
        "tensor_parallel_size": rollout.tensor_parallel,
        "max_model_len": min(longest, spec.max_positions),
        "seed": config.run.seed,
    }
    if placement.trainer:
        options |= {
            "gpu_memory_utilization": placement.engine_share,
            "enable_sleep_mode": placement.sleeps,
        }
    else:
        options["enforce_eager"] = True
        if "VLLM_CPU_KVCACHE_SPACE" not in os.environ:
            options["kv_cache_memory_bytes"] = placement.cache_bytes
    model = dense_config(source, held, held.dtype)
    model.pop("auto_map", None)
    lora = held.lora and {
        "r": held.lora.rank,
        "lora_alpha": held.lora.alpha,
        "target_modules": list(held.lora.targets),
    }
    return {"folder": str(config_folder(model)), "lora": lora, "options": options | rollout.vllm}


def config_folder(model: Mapping[str, Any]) -> Path:
    """Store a model's config where it will always be: vLLM's compile cache is keyed by the path."""
    folder = cache_folder("vllm") / digest(model)[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as file:
        json.dump(model, file)
    os.replace(file.name, folder / "config.json")  # Another run may be reading it.
    return folder
