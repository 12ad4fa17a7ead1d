"""What a model cannot do on a mesh, or on vLLM."""

from collections.abc import Iterator
from pathlib import Path

from grpojax.config.schema import Config
from grpojax.errors import Refusal
from grpojax.models.blocks.block import Linear
from grpojax.models.blocks.latent_attention import LatentAttention
from grpojax.models.spec import Spec
from grpojax.placement import vllm_options
from grpojax.placement.layouts import Placement

CONTEXTS = 1, 2, 4, 8, 16, 32, 64
"""Those that divide every size of row."""


def check_placement(config: Config, spec: Spec, placement: Placement) -> None:
    """Refuse by name, with the remedy."""
    check_split(spec, placement.mesh.tensor)
    if fault := context_fault(spec, placement.mesh.tensor, placement.mesh.context):
        raise Refusal(f"train.mesh.context ({placement.mesh.context}) {fault}.")
    if placement.engine == "jax":
        _check_experts(spec, config.rollout.width, "rollout.tensor_parallel")
    if spec.heads % config.rollout.width:
        raise Refusal(
            f"rollout.tensor_parallel must divide the model's {spec.heads} attention heads."
        )
    vllm_options.check_against(config, placement)
    if placement.engine == "vllm" and (ignored := next(_ignored_by_vllm(spec), None)):
        raise Refusal(
            f"config.json: vLLM ignores {ignored} in this family, and would sample another model. "
            "Set rollout.engine=jax."
        )
    if placement.engine == "vllm" and spec.delta_net and config.model.dtype == "float32":
        raise Refusal(
            "vLLM's kernels for Gated DeltaNet have no float32. Set model.dtype=bfloat16, or "
            "rollout.engine=jax."
        )
    if placement.engine == "vllm" and spec.latent:
        _check_latent(config, spec.latent, placement)
    if config.rollout.kv_cache == "fp8":
        _check_fp8_cache(spec, placement)
    is_vllm_on_gpus = placement.engine == "vllm" and placement.trainer
    if is_vllm_on_gpus and spec.delta_net and config.run.deterministic:
        raise Refusal(
            "run.deterministic: vLLM has no deterministic kernels for Gated DeltaNet on GPUs. Set "
            "rollout.engine=jax, or run.deterministic=false."
        )
    if is_vllm_on_gpus and config.model.lora and config.model.dtype == "float32":
        raise Refusal(
            "vLLM's LoRA kernels for GPUs have no float32. Set model.dtype=bfloat16, or "
            "rollout.engine=jax."
        )


def _check_latent(config: Config, latent: LatentAttention, placement: Placement) -> None:
    targets, fault = config.model.lora.targets if config.model.lora else [], None
    if "kv_b_proj" in targets and "experts" not in targets:
        fault = "model.lora.targets: vLLM decodes without the adapter of kv_b_proj"
    elif not placement.trainer and (latent.kv_rank, latent.rotary) != (512, 64):
        fault = "config.json: on CPUs, vLLM needs kv_lora_rank 512 and qk_rope_head_dim 64"
    if fault:
        raise Refusal(f"{fault}. Set rollout.engine=jax.")


def _check_fp8_cache(spec: Spec, placement: Placement) -> None:
    lack = None
    if placement.engine != "vllm":
        lack = "vLLM, and this run samples with the JAX engine"
    elif placement.trainer:
        gpu = placement.replicas[0][0]
        if gpu.kind and gpu.kind.capability < (8, 9):
            lack = f"a GPU that computes in FP8, such as an L4 or an H100, and not {gpu.name}"
    elif spec.latent:
        lack = "a GPU, for latent attention"
    elif spec.head_size % 32:
        lack = f"heads of a multiple of 32 features on CPUs, and the model's have {spec.head_size}"
    elif "avx512f" not in Path("/proc/cpuinfo").read_text():
        lack = "a GPU, or a CPU with AVX-512"
    if lack:
        raise Refusal(f"rollout.kv_cache: fp8 needs {lack}. Set rollout.kv_cache=auto.")


def check_split(spec: Spec, tensor: int) -> None:
    """Refuse a model whose layers the mesh's tensor axis does not divide."""
    if spec.fewest_kv_heads % tensor or spec.mlp % tensor:
        raise Refusal(
            f"train.mesh.tensor ({tensor}) must divide the model's {spec.fewest_kv_heads} "
            f"key-value heads and its MLP's {spec.mlp} features."
        )
    _check_experts(spec, tensor, "train.mesh.tensor")


def _check_experts(spec: Spec, devices: int, key: str) -> None:
    if spec.experts and spec.experts.count % devices:
        raise Refusal(
            f"The model's {spec.experts.count} experts cannot be shared among {devices} "
            f"devices. Change {key}."
        )


def context_fault(spec: Spec, tensor: int, context: int) -> str | None:
    """Say why so many devices cannot share a row of this model, if they cannot."""
    if context not in CONTEXTS:
        return f"must be a power of two, up to {CONTEXTS[-1]}"
    counts = {"attention heads": spec.heads // tensor, "hidden features": spec.hidden}
    if delta := spec.delta_net:
        heads = delta.value_heads
        counts["Gated DeltaNet heads"] = heads if heads % tensor else heads // tensor
        counts["convolution channels"] = delta.sizes()["delta_channels"]
    for what, count in counts.items():
        if count % context:
            return f"must divide the {count} {what} that each device has without it"
    return None


def _ignored_by_vllm(spec: Spec) -> Iterator[str]:
    """No released model of these families has such settings."""
    yield from spec.ignored_by_vllm
    if spec.tower and spec.tower.rope_base not in (0, 10_000):
        yield "the tower's rope_theta"
    if spec.family.startswith(("qwen3_", "granitemoe")):
        if any(isinstance(part, Linear) and part.bias for part in spec.parts().values()):
            yield "attention_bias"
        if any(spec.windows):
            yield "use_sliding_window"
    if spec.family in ("qwen2", "granitemoe") and spec.heads * spec.head_size != spec.hidden:
        yield "head_dim"
