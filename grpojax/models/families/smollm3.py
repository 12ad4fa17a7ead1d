"""SmolLM3: Llama in which some layers have no positions (arXiv 2501.18795)."""

from grpojax.models.blocks.attention import Attention
from grpojax.models.blocks.mlp import GatedMlp
from grpojax.models.ops.rope import Ropes, read_rope
from grpojax.models.spec import HubConfig, Spec, head_size, layer_kinds, windows_of


def read(config: HubConfig) -> Spec:
    """Read a config."""
    config = {"rope_theta": 2e6, "num_key_value_heads": 4, "tie_word_embeddings": True, **config}
    layers, interval = config["num_hidden_layers"], config.get("no_rope_layer_interval", 4)
    listed = config.get("no_rope_layers") or [(n + 1) % interval for n in range(layers)]
    has_rope = listed[:layers]
    if not config.get("layer_types"):
        slides = [config.get("use_sliding_window") and not turns for turns in has_rope]
        config["layer_types"] = ["sliding_attention" if x else "full_attention" for x in slides]
    windows = windows_of(config, layer_kinds(config, "sliding_attention", 1))
    biased, rope = bool(config.get("attention_bias")), read_rope(config)
    blocks = Attention(head_size(config), biased, biased), GatedMlp(bool(config.get("mlp_bias")))
    ropes = Ropes.of([rope if x else rope.still() for x in has_rope])
    return Spec.of(config, blocks, windows, ropes)
