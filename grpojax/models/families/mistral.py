"""Mistral (arXiv 2310.06825): Llama with one sliding window in every layer."""

from grpojax.models.blocks.attention import Attention
from grpojax.models.blocks.mlp import GatedMlp
from grpojax.models.spec import HubConfig, Spec, head_size


def read(config: HubConfig) -> Spec:
    """Read a config."""
    config = {"sliding_window": 4096, "num_key_value_heads": 8, **config}
    windows = (config["sliding_window"] or 0,) * config["num_hidden_layers"]
    return Spec.of(config, (Attention(head_size(config)), GatedMlp()), windows)
