"""Qwen3 (arXiv 2505.09388): Llama with a norm on each head's queries and keys."""

from grpojax.models.blocks.attention import Attention
from grpojax.models.blocks.mlp import GatedMlp
from grpojax.models.spec import HubConfig, Spec, head_size, layer_windows


def read(config: HubConfig) -> Spec:
    """Read a config."""
    config = {"sliding_window": 4096, "num_key_value_heads": 32, "head_dim": 128, **config}
    biased = bool(config.get("attention_bias"))
    attention = Attention(head_size(config), qkv_bias=biased, output_bias=biased, qk_norm="head")
    return Spec.of(config, (attention, GatedMlp()), layer_windows(config))
