"""OLMo 3: a norm after each block and none before it, and mostly sliding windows."""

from grpojax.models.blocks.attention import Attention
from grpojax.models.blocks.block import Norms
from grpojax.models.blocks.mlp import GatedMlp
from grpojax.models.ops.rope import ropes_by_kind
from grpojax.models.spec import HubConfig, Spec, head_size, layer_kinds, windows_of


def read(config: HubConfig) -> Spec:
    """Read a config."""
    config = {"sliding_window": 4096, "rms_norm_eps": 1e-5, **config}
    kinds, biased = layer_kinds(config, "sliding_attention", 4), bool(config.get("attention_bias"))
    norms = Norms(None, "post_attention_layernorm")
    blocks = (
        Attention(head_size(config), biased, biased, qk_norm="whole", norms=norms),
        GatedMlp(norms=Norms(None, "post_feedforward_layernorm")),
    )
    # transformers gives the sliding layers its default base, whatever `rope_theta` says.
    ropes = ropes_by_kind(config, kinds, 5e5, 5e5)
    return Spec.of(config, blocks, windows_of(config, kinds), ropes)
