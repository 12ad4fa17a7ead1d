"""Qwen3 with experts (arXiv 2505.09388) in every layer."""

from dataclasses import replace

from grpojax.errors import Refusal
from grpojax.models.blocks.attention import Attention
from grpojax.models.blocks.mixture import Mixture, SoftmaxRouter
from grpojax.models.spec import ExpertSizes, HubConfig, Spec, head_size


def read(config: HubConfig) -> Spec:
    """Read a config."""
    config = {"sliding_window": 4096, "num_key_value_heads": 4, **config, "intermediate_size": 0}
    if config.get("mlp_only_layers") or config.get("decoder_sparse_step", 1) != 1:
        raise Refusal(
            "config.json: layers without experts (mlp_only_layers, decoder_sparse_step) are not "
            "implemented."
        )
    biased = bool(config.get("attention_bias"))
    blocks = (
        Attention(head_size(config), biased, biased, qk_norm="head"),
        Mixture(SoftmaxRouter(renormalized=bool(config.get("norm_topk_prob")))),
    )
    window = config.get("use_sliding_window") and config["sliding_window"]
    experts = ExpertSizes(
        config.get("num_local_experts") or config.get("num_experts", 128),
        config.get("num_experts_per_tok", 8),
        config.get("moe_intermediate_size", 768),
    )
    spec = Spec.of(config, blocks, (window or 0,) * config["num_hidden_layers"])
    return replace(spec, experts=experts)
