"""Gemma 3's text model (arXiv 2503.19786): four norms a layer, and mostly sliding windows."""

from dataclasses import replace

from grpojax.errors import Refusal
from grpojax.models.blocks.attention import Attention
from grpojax.models.blocks.block import Norms
from grpojax.models.blocks.mlp import GatedMlp
from grpojax.models.ops.rope import ropes_by_kind
from grpojax.models.spec import HubConfig, Spec, layer_kinds, windows_of

_DEFAULTS = {
    "head_dim": 256,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


def read(config: HubConfig) -> Spec:
    """Read a config."""
    config = {**_DEFAULTS, **config}
    if (name := config.get("hidden_activation", "gelu_pytorch_tanh")) != "gelu_pytorch_tanh":
        raise Refusal(f"config.json: hidden_activation = {name!r} is not implemented.")
    kinds = layer_kinds(config, "sliding_attention", config.get("sliding_window_pattern", 6))
    ropes = ropes_by_kind(config, kinds, 1e6, config.get("rope_local_base_freq", 1e4))
    biased = bool(config.get("attention_bias"))
    scale = config.get("query_pre_attn_scalar", 256) ** -0.5
    norms = Norms("input_layernorm", "post_attention_layernorm")
    blocks = (
        Attention(config["head_dim"], biased, biased, "head", scale, norms=norms),
        GatedMlp(gelu=True, norms=Norms("pre_feedforward_layernorm", "post_feedforward_layernorm")),
    )
    spec = Spec.of(config, blocks, windows_of(config, kinds), ropes)
    return replace(spec, norm_offset=1.0, embedding_scale=spec.hidden**0.5)
