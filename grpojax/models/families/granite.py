"""Granite 3: Llama with factors on the embeddings, the scores, each block and the logits."""

from dataclasses import replace

from grpojax.models.blocks.attention import Attention
from grpojax.models.blocks.block import Block
from grpojax.models.blocks.mlp import GatedMlp
from grpojax.models.spec import HubConfig, Spec, head_size


def read(config: HubConfig) -> Spec:
    """Read a config."""
    return around(config, GatedMlp(bias=bool(config.get("mlp_bias"))))


def around(config: HubConfig, mlp: Block) -> Spec:
    """Read all but the MLP."""
    biased, scale = bool(config.get("attention_bias")), config.get("attention_multiplier", 1.0)
    return replace(
        Spec.of(config, (Attention(head_size(config), biased, biased, scale=scale), mlp)),
        embedding_scale=config.get("embedding_multiplier", 1.0),
        residual_scale=config.get("residual_multiplier", 1.0),
        logit_divisor=config.get("logits_scaling", 1.0),
    )
