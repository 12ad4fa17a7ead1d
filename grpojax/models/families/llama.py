"""Llama (arXiv 2302.13971), and the many models that use its layout, such as SmolLM2."""

from grpojax.models.blocks.attention import Attention
from grpojax.models.blocks.mlp import GatedMlp
from grpojax.models.spec import HubConfig, Spec, head_size


def read(config: HubConfig) -> Spec:
    """Read a config."""
    biased = bool(config.get("attention_bias"))
    attention = Attention(head_size(config), qkv_bias=biased, output_bias=biased)
    return Spec.of(config, (attention, GatedMlp(bias=bool(config.get("mlp_bias")))))
