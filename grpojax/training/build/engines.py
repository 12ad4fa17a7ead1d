"""From a placement to a running engine."""

import json
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jax.sharding import Mesh
from tokenizers import Tokenizer

from grpojax.config.schema import Config
from grpojax.engines.engine import Engine
from grpojax.engines.jax.engine import JaxEngine
from grpojax.engines.publisher import Publisher, engine_architecture
from grpojax.engines.stop_strings import StopStrings
from grpojax.engines.workers import Launch, WorkerEngine
from grpojax.learner.kernels import agreed_kernels
from grpojax.models.export import dense_config
from grpojax.models.spec import Spec, text_config
from grpojax.models.tensors import Architecture
from grpojax.placement.memory import MemoryPlan
from grpojax.placement.process import engine_cores, worker_environment
from grpojax.planning.plan import Plan
from grpojax.runtime.caches import cache_folder
from grpojax.runtime.plain_data import digest


def stop_strings(config: Config, source: Path) -> StopStrings | None:
    """Make what finds `rollout.stop` in the tokens of the model in `source`."""
    if not config.rollout.stop:
        return None
    return StopStrings(config.rollout.stop, Tokenizer.from_file(str(source / "tokenizer.json")))


def start_engine(
    plan: Plan, mesh: Mesh, source: Path, logs: Path, check_stop: Callable[[], None]
) -> Engine:
    """Workers come up in the background, while the trainer loads its weights."""
    config, stop_ids, hosts = plan.config, plan.stop_ids, plan.hardware.hosts
    placement, architecture = plan.memory_plan.placement, plan.memory_plan.architecture
    tokenizer_file = str(source / "tokenizer.json")
    candidates = plan.memory_plan.engine_kernels()
    if placement.layout == "inline":
        kernels = agreed_kernels(candidates, architecture.spec, hosts)
        return JaxEngine(architecture, mesh, stop_ids, check_stop, tokenizer_file, kernels)
    rollout, held = config.rollout, engine_architecture(architecture)
    if placement.engine == "jax":
        backend = "grpojax.engines.jax.backend:JaxBackend"
        settings = {
            "architecture": held,
            "tensor_parallel": rollout.width,
            "candidates": candidates,
        }
    else:
        backend = "grpojax.worker.vllm_backend:VllmBackend"
        settings = _vllm_settings(plan.memory_plan, held, source)
    launches = [
        Launch(
            backend,
            {**settings, "stop_ids": sorted(stop_ids), "tokenizer_file": tokenizer_file},
            worker_environment(config, placement, number),
            logs / f"worker_{hosts.index * len(placement.replicas) + number}.log",
            rollout.python,
            engine_cores(config),
        )
        for number in range(len(placement.replicas))
    ]
    publisher = Publisher(architecture, nests=placement.engine == "vllm" and bool(held.spec.tower))
    return WorkerEngine(
        launches, publisher, rollout.timeout_seconds, rollout.max_restarts, hosts, check_stop
    )


def _vllm_settings(memory_plan: MemoryPlan, held: Architecture, source: Path) -> dict[str, Any]:
    config, placement = memory_plan.config, memory_plan.placement
    rollout, spec = config.rollout, held.spec
    longest = config.data.max_prompt_tokens + max(
        rollout.max_new_tokens, config.validation.max_new_tokens or 0
    )
    options: dict[str, Any] = {
        "dtype": held.dtype,
        "tensor_parallel_size": rollout.width,
        "max_model_len": min(longest, spec.max_positions),
        "seed": config.run.seed,
        # Its scales are 1: vLLM sets them so after its random start, and a reload leaves them.
        "kv_cache_dtype": rollout.kv_cache,
        "max_num_seqs": memory_plan.engine.running_sequences(),
    }
    if tokens := rollout.vllm.get("max_num_batched_tokens"):  # vLLM refuses more sequences.
        options["max_num_seqs"] = min(options["max_num_seqs"], tokens)
    if memory_plan.set_width:
        options["return_sampling_mask"] = True
    if placement.trainer:
        options |= {
            "gpu_memory_utilization": placement.engine_share,
            "enable_sleep_mode": placement.sleeps,
        }
        if spec.experts:  # Other kernels reorder the weights, which could then not be read back.
            options["moe_backend"] = "triton"
            options["enable_return_routed_experts"] = memory_plan.replays_routes
    else:
        options["enforce_eager"] = True
        if spec.latent:  # The one for AMX keeps no weights that could be read back.
            options["attention_backend"] = "CPU_MLA"
        if "VLLM_CPU_KVCACHE_SPACE" not in os.environ:
            options["kv_cache_memory_bytes"] = placement.cache_bytes
    if spec.tower:  # Our pixels are normalized already, and a CPU has no memory to share out.
        options |= {"mm_device_do_normalize": False, "skip_mm_profiling": not placement.trainer}
        options["mm_processor_cache_gb"] = 0
    lora = held.lora and {
        "r": held.lora.rank,
        "lora_alpha": held.lora.alpha,
        "target_modules": list(held.lora.targets),
    }
    if lora and spec.experts:  # Otherwise vLLM would wrap the experts for adapters too.
        options["lora_target_modules"] = lora["target_modules"]
    folder = config_folder(_vllm_config(dense_config(source, held, held.dtype), spec))
    return {"folder": str(folder), "lora": lora, "options": options | rollout.vllm}


def _vllm_config(whole: Mapping[str, Any], spec: Spec) -> dict[str, Any]:
    """Spell out what vLLM would read otherwise than we do. With no tower it gets the text model."""
    text = dict(whole["text_config"] if spec.tower else text_config(whole))
    text.update(spec.said_to_vllm)
    # vLLM does not apply YaRN's factor to the stated number.
    text["max_position_embeddings"] = spec.max_positions
    key = "rope_scaling" if text.get("rope_scaling") else "rope_parameters"
    rope = {name: x for name, x in (text.get(key) or {}).items() if not name.startswith("mrope")}
    if spec.tower and spec.tower.sections:
        text[key] = rope | {"mrope_section": list(spec.tower.sections), "mrope_interleaved": True}
    elif spec.family == "qwen3_vl":  # As text it is a Qwen3, whose positions have one axis.
        text[key] = rope
    tied = {"tie_word_embeddings": spec.tied}
    model = {**whole, **tied, "text_config": text | tied} if spec.tower else text
    return {name: value for name, value in model.items() if name != "auto_map"}


def config_folder(model: Mapping[str, Any]) -> Path:
    """Store a model's config where it will always be: vLLM's compile cache is keyed by the path."""
    folder = cache_folder("vllm") / digest(model)[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as file:
        json.dump(model, file)
    os.replace(file.name, folder / "config.json")  # Another run may be reading it.
    return folder
