"""Gemma 4's text model. It is Gemma 3's with plain norms, and wider heads in its full layers.

The small sizes have embeddings for each layer, and their last layers reuse earlier keys and values.
The large ones have fewer keys in their full layers, which serve as values too.
"""

from dataclasses import replace

from grpojax.errors import Refusal
from grpojax.models.blocks.attention import Attention
from grpojax.models.blocks.per_layer import LayerInput, LayerScale
from grpojax.models.families import gemma3
from grpojax.models.ops.rope import Rope, Ropes, read_rope
from grpojax.models.spec import HubConfig, Spec, layer_kinds, windows_of
from grpojax.models.stacks import Blocks, stages_of

_FULL, _SLIDING = "full_attention", "sliding_attention"
_DEFAULTS = {"sliding_window": 512, "hidden_size_per_layer_input": 256, "rms_norm_eps": 1e-6}


def read(config: HubConfig) -> Spec:
    """Read the config of the text model."""
    config = {**gemma3.DEFAULTS, **_DEFAULTS, **config}
    if config.get("enable_moe_block"):
        raise Refusal("config.json: Gemma 4's experts (enable_moe_block) are not implemented.")
    inputs, vocabulary = config["hidden_size_per_layer_input"] or 0, config["vocab_size"]
    if inputs and config.get("vocab_size_per_layer_input", 262_144) != vocabulary:
        raise Refusal("config.json: vocab_size_per_layer_input must equal vocab_size.")
    kinds = [*layer_kinds(config, _SLIDING, 6)[:-1], _FULL]  # transformers insists on the last.
    own = len(kinds) - (config.get("num_kv_shared_layers") or 0)
    if own < 1 or set(kinds[:own]) != set(kinds):
        raise Refusal("config.json: num_kv_shared_layers leaves a kind of layer without keys.")
    shapes = [_key_shape(config, layer, kind) for layer, kind in enumerate(kinds)]
    if len(set(zip(kinds, shapes, strict=True))) > len(set(kinds)):
        raise Refusal("config.json: in per_layer_config, the layers of a kind must be alike.")
    biased, mlp = bool(config.get("attention_bias")), gemma3.read_mlp(config)
    double = 2 * config["intermediate_size"] if config.get("use_double_wide_mlp") else None

    def blocks(layer: int) -> Blocks:
        kv_heads, size = shapes[layer]
        attention = replace(
            Attention(size, biased, biased, "head", scale=1, norms=gemma3.ATTENTION_NORMS),
            kv_heads=kv_heads,
            value_epsilon=config["rms_norm_eps"],
            keys_are_values=bool(config.get("attention_k_eq_v")) and kinds[layer] == _FULL,
            shares=kinds[layer] if own < len(kinds) else "",
            reuses=layer >= own,
        )
        ending = (LayerInput(), LayerScale()) if inputs else (LayerScale(),)
        return attention, replace(mlp, size=double if layer >= own else None), *ending

    pairs = max(size for _, size in shapes) // 2
    ropes = [_rope(config, kind, shapes[n][1], pairs) for n, kind in enumerate(kinds)]
    layers = [blocks(layer) for layer in range(len(kinds))]
    # The released files have keys and values for the layers that make no use of them.
    idle = [f"layers.{n}.self_attn.{part}_" for n in range(own, len(kinds)) for part in "kv"]
    towers = "vision_tower.", "audio_tower.", "embed_vision.", "embed_audio."
    unused = *towers, *idle, *(f"language_model.{name}" for name in idle)
    return replace(
        Spec.of(config, (), windows_of(config, kinds), Ropes.of(ropes)),
        stages=stages_of(layers[:own], layers[own:]),
        embedding_scale=config["hidden_size"] ** 0.5,
        logit_cap=config.get("final_logit_softcapping"),
        layer_input=inputs,
        spellings=(("model.", "model.language_model."),),
        unused=tuple(f"model.{name}" for name in unused),
    )


def _key_shape(config: HubConfig, layer: int, kind: str) -> tuple[int, int]:
    """Give a layer's key heads and their size, from `per_layer_config` or the older settings."""
    own = {}
    if "per_layer_config" in config:
        own = {int(n): one for n, one in (config["per_layer_config"] or {}).items()}.get(layer, {})
    elif kind == _FULL:
        fewer = config.get("attention_k_eq_v") and config.get("num_global_key_value_heads")
        own = {"head_dim": config.get("global_head_dim", 512), "num_key_value_heads": fewer}
    keys = "num_key_value_heads", "head_dim"
    if unknown := sorted(own.keys() - keys):
        raise Refusal(f"config.json: {unknown[0]} in per_layer_config is not implemented.")
    heads, size = (own.get(key) or config[key] for key in keys)
    return heads, size


def _rope(config: HubConfig, kind: str, size: int, pairs: int) -> Rope:
    """Give a kind's rope, padded to `pairs`. A `proportional` one turns only its first pairs."""
    settings, turning = config["rope_parameters"][kind], size // 2
    if settings.get("rope_type") == "proportional":
        turning = int(settings.get("partial_rotary_factor", 1) * size // 2)
        settings = {"factor": 1, **settings, "rope_type": "linear", "partial_rotary_factor": 1}
    rope = read_rope({**config, "head_dim": size, "rope_scaling": settings})
    return Rope((*rope.frequencies[:turning], *[0.0] * (pairs - turning)), rope.amplitude)
