"""What a model cannot do on a mesh, or on vLLM."""

from collections.abc import Iterator

from grpojax.config.schema import Config
from grpojax.errors import Refusal
from grpojax.models.blocks.block import Linear
from grpojax.models.spec import Spec
from grpojax.planning.layouts import Placement

_OWN_VLLM_OPTIONS = (
    *("model", "dtype", "load_format", "skip_tokenizer_init", "generation_config"),
    *("logprobs_mode", "worker_extension_cls", "tensor_parallel_size", "enable_sleep_mode"),
)
"""Arguments of `vllm.LLM` on which correct training depends, so `rollout.vllm` may not set them."""


def check_placement(config: Config, spec: Spec, placement: Placement) -> None:
    """Refuse by name, with the remedy."""
    check_split(spec, placement.tensor)
    if spec.experts and placement.engine == "jax" and spec.experts.count % config.rollout.width:
        raise Refusal(
            f"The model's {spec.experts.count} experts cannot be shared among "
            f"{config.rollout.width} devices. Change rollout.tensor_parallel."
        )
    if spec.heads % config.rollout.width:
        raise Refusal(
            f"rollout.tensor_parallel must divide the model's {spec.heads} attention heads."
        )
    if taken := [name for name in config.rollout.vllm if name in _OWN_VLLM_OPTIONS]:
        raise Refusal(f"rollout.vllm.{taken[0]} is set by grpojax, and cannot be changed there.")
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
    uses_gpu_lora = placement.engine == "vllm" and placement.trainer and config.model.lora
    if uses_gpu_lora and config.model.dtype == "float32":
        raise Refusal(
            "vLLM's LoRA kernels for GPUs have no float32. Set model.dtype=bfloat16, or "
            "rollout.engine=jax."
        )


def check_split(spec: Spec, tensor: int) -> None:
    """Refuse a model whose layers the mesh's tensor axis does not divide."""
    if spec.kv_heads % tensor or spec.mlp % tensor:
        raise Refusal(
            f"train.mesh.tensor ({tensor}) must divide the model's {spec.kv_heads} "
            f"key-value heads and its MLP's {spec.mlp} features."
        )
    if spec.experts and spec.experts.count % tensor:
        raise Refusal(
            f"The model's {spec.experts.count} experts cannot be shared among {tensor} "
            "devices. Change train.mesh.tensor."
        )


def _ignored_by_vllm(spec: Spec) -> Iterator[str]:
    """No released model of these families has such settings."""
    if spec.experts or spec.delta_net:
        if any(isinstance(part, Linear) and part.bias for part in spec.parts().values()):
            yield "attention_bias"
        if any(spec.windows):
            yield "use_sliding_window"
    if spec.family in ("qwen2", "granitemoe") and spec.heads * spec.head_size != spec.hidden:
        yield "head_dim"
