"""What a `config.json` says about a model's maths. Families differ only by these fields."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from grpojax.errors import Refusal
from grpojax.models.rope import Rope, read_rope

_FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"sliding_window": 4096, "num_key_value_heads": 8},
    "qwen2": {"sliding_window": 4096, "num_key_value_heads": 32},
    "qwen3": {"sliding_window": 4096, "num_key_value_heads": 32, "head_dim": 128},
    "ouro": {"total_ut_steps": 4},
}
"""The supported values of `model_type`, each with the defaults of its own config class."""

_FIXED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_dropout": (0,),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
    "is_causal": (True,),
    "early_exit_threshold": (1,),
    "early_exit_step": (),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "per_layer_config": ({},),
}
"""Fields that would change the maths, with the only values that are implemented."""


@dataclass(frozen=True)
class Spec:
    """A decoder's shape. `windows` has each layer's sliding window, or 0 for full attention."""

    layers: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    max_positions: int
    norm_epsilon: float
    rope: Rope
    windows: tuple[int, ...]
    tied: bool
    biased: frozenset[str]
    qk_norm: bool
    looped: bool
    """Whether the layers repeat, with sandwich norms and an exit gate, as in Ouro."""
    loops: int


def read_spec(config: Mapping[str, Any], loops: int | None = None) -> Spec:
    """Read a Hugging Face config, or refuse what the decoder does not implement, by name."""
    family = str(config.get("model_type"))
    if family not in _FAMILIES:
        raise Refusal(
            f"model.name: model_type {family!r} is not supported. Supported: "
            f"{', '.join(_FAMILIES)}."
        )
    for name in config.get("architectures") or []:
        if not name.endswith("ForCausalLM"):
            raise Refusal(f"model.name: the architecture {name} is not a causal language model.")
    for field, allowed in _FIXED.items():
        if config.get(field) not in (None, *allowed):
            raise Refusal(f"config.json: {field} = {config[field]!r} is not implemented.")
    if loops not in (None, 1) and family != "ouro":
        raise Refusal(f"model.loops applies to looped models (Ouro), and this one is {family}.")
    config = {**_FAMILIES[family], **config}
    try:
        heads = config["num_attention_heads"]
        return Spec(
            layers=config["num_hidden_layers"],
            hidden=config["hidden_size"],
            mlp=config["intermediate_size"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_size=config.get("head_dim") or config["hidden_size"] // heads,
            vocabulary=config["vocab_size"],
            max_positions=config["max_position_embeddings"],
            norm_epsilon=config.get("rms_norm_eps", 1e-6),
            rope=read_rope(config),
            windows=_windows(family, config),
            tied=bool(config.get("tie_word_embeddings")),
            biased=_biased(family, config),
            qk_norm=family == "qwen3",
            looped=family == "ouro",
            loops=(loops or config["total_ut_steps"]) if family == "ouro" else 1,
        )
    except KeyError as missing:
        raise Refusal(f"config.json lacks {missing}.") from None


def _biased(family: str, config: Mapping[str, Any]) -> frozenset[str]:
    names = {"q_proj", "k_proj", "v_proj"} if family == "qwen2" else set()
    if family in ("llama", "qwen3") and config.get("attention_bias"):
        names |= {"q_proj", "k_proj", "v_proj", "o_proj"}
    if family == "llama" and config.get("mlp_bias"):
        names |= {"gate_proj", "up_proj", "down_proj"}
    return frozenset(names)


def _windows(family: str, config: Mapping[str, Any]) -> tuple[int, ...]:
    layers, window = config["num_hidden_layers"], config.get("sliding_window") or 0
    if family == "mistral":
        return (window,) * layers
    if family == "llama" or not config.get("use_sliding_window"):
        return (0,) * layers
    first = config.get("max_window_layers", 28)
    kinds = config.get("layer_types") or [
        "sliding_attention" if layer >= first else "full_attention" for layer in range(layers)
    ]
    if unknown := set(kinds) - {"sliding_attention", "full_attention"}:
        raise Refusal(f"config.json: layer_types {sorted(unknown)} are not implemented.")
    return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)
