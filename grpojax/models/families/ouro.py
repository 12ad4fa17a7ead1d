"""Ouro (arXiv 2510.25741): layers with a norm after each block too, run several times over."""

from dataclasses import replace

from grpojax.models.blocks.attention import Attention
from grpojax.models.blocks.block import Norms
from grpojax.models.blocks.mlp import GatedMlp
from grpojax.models.spec import HubConfig, Spec, head_size, layer_windows


def read(config: HubConfig) -> Spec:
    """Read a config."""
    blocks = (
        Attention(head_size(config), norms=Norms("input_layernorm", "input_layernorm_2")),
        GatedMlp(norms=Norms("post_attention_layernorm", "post_attention_layernorm_2")),
    )
    spec = Spec.of(config, blocks, layer_windows(config))
    return replace(spec, looped=True, loops=config.get("total_ut_steps", 4))
