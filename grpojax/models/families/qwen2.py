"""Qwen2 and Qwen2.5 (arXiv 2407.10671): Llama with biases on queries, keys and values."""

from grpojax.models.blocks.attention import Attention
from grpojax.models.blocks.mlp import GatedMlp
from grpojax.models.spec import HubConfig, Spec, head_size, layer_windows


def read(config: HubConfig) -> Spec:
    """Read a config."""
    config = {"sliding_window": 4096, "num_key_value_heads": 32, **config}
    blocks = Attention(head_size(config), qkv_bias=True), GatedMlp()
    return Spec.of(config, blocks, layer_windows(config))
