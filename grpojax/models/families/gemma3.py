"""Gemma 3's text model (arXiv 2503.19786): four norms a layer, and mostly sliding windows.

The larger checkpoints wrap it with a vision tower, which is not loaded. Exports carry it on.
"""

from dataclasses import replace

from grpojax.errors import Refusal
from grpojax.models.blocks.attention import Attention
from grpojax.models.blocks.block import Norms
from grpojax.models.blocks.mlp import GatedMlp
from grpojax.models.ops.rope import ropes_by_kind
from grpojax.models.spec import HubConfig, Spec, layer_kinds, windows_of

DEFAULTS = {
    "vocab_size": 262_208,
    "max_position_embeddings": 131_072,
    "num_attention_heads": 8,
    "head_dim": 256,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
ATTENTION_NORMS = Norms("input_layernorm", "post_attention_layernorm")
_ON_DISK = (
    ("model.", "language_model.model."),
    ("model.", "model.language_model."),
    ("lm_head.", "language_model.lm_head."),
)
_TOWER = "vision_tower.", "multi_modal_projector."


def read(config: HubConfig) -> Spec:
    """Read a config."""
    config = {**DEFAULTS, **config}
    kinds = layer_kinds(config, "sliding_attention", config.get("sliding_window_pattern", 6))
    ropes = ropes_by_kind(config, kinds, 1e6, config.get("rope_local_base_freq", 1e4))
    biased = bool(config.get("attention_bias"))
    scale = config.get("query_pre_attn_scalar", 256) ** -0.5
    attention = Attention(config["head_dim"], biased, biased, "head", scale, norms=ATTENTION_NORMS)
    return replace(
        Spec.of(config, (attention, read_mlp(config)), windows_of(config, kinds), ropes),
        norm_offset=1.0,
        embedding_scale=config["hidden_size"] ** 0.5,
        spellings=_ON_DISK,
        unused=(*_TOWER, *(f"model.{name}" for name in _TOWER)),
    )


def read_mlp(config: HubConfig) -> GatedMlp:
    """Read the MLP."""
    if (name := config.get("hidden_activation", "gelu_pytorch_tanh")) != "gelu_pytorch_tanh":
        raise Refusal(f"config.json: hidden_activation = {name!r} is not implemented.")
    norms = Norms("pre_feedforward_layernorm", "post_feedforward_layernorm")
    return GatedMlp(gelu=True, norms=norms)
