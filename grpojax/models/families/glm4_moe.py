"""GLM-4.5 (arXiv 2508.06471) and GLM-4.7-Flash, which have DeepSeek-V3's experts."""

from grpojax.errors import Refusal
from grpojax.models.blocks.attention import Attention
from grpojax.models.families import deepseek_v3
from grpojax.models.ops.rope import read_rope
from grpojax.models.spec import HubConfig, Spec, head_size

_DEFAULTS = {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "rms_norm_eps": 1e-5}


def read(config: HubConfig) -> Spec:
    """Read a config of `glm4_moe`: grouped-query attention, with positions on part of a head."""
    own = {"partial_rotary_factor": 0.5, "num_key_value_heads": 8, "routed_scaling_factor": 1.0}
    config = {**_DEFAULTS, **own, **config}
    attention = Attention(
        head_size(config),
        qkv_bias=bool(config.get("attention_bias")),
        qk_norm="head" if config.get("use_qk_norm") else None,
    )
    return deepseek_v3.around(config, attention, read_rope(config, may_be_partial=True))


def read_lite(config: HubConfig) -> Spec:
    """Read a config of `glm4_moe_lite`, which has latent attention too."""
    config = {**_DEFAULTS, "q_lora_rank": 768, "routed_scaling_factor": 1.8, **config}
    kinds = config.get("mlp_layer_types") or ["dense"]
    dense = kinds.count("dense")
    if "dense" in kinds[dense:]:
        raise Refusal("config.json: in mlp_layer_types, the dense layers must come first.")
    return deepseek_v3.read({**config, "first_k_dense_replace": dense})
