"""What a `config.json` says about a model's maths. Each family reads it into a `Spec`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from grpojax.errors import Refusal
from grpojax.models.blocks.block import Block, Parts
from grpojax.models.ops.rope import Rope, context_length, read_rope

HubConfig = Mapping[str, Any]
"""A model's `config.json`."""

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
    """A decoder's shape.

    Every layer is made of `blocks`, in order. `windows` has each layer's sliding window, or 0 for
    full attention. A `looped` model runs its layers `loops` times, and has an exit gate.
    """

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
    blocks: tuple[Block, ...]
    looped: bool = False
    loops: int = 1

    @staticmethod
    def of(config: HubConfig, blocks: tuple[Block, ...], windows: tuple[int, ...] = ()) -> "Spec":
        """Read the fields that all families spell alike."""
        layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
        return Spec(
            layers=layers,
            hidden=config["hidden_size"],
            mlp=config["intermediate_size"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_size=head_size(config),
            vocabulary=config["vocab_size"],
            max_positions=context_length(config),
            norm_epsilon=config.get("rms_norm_eps", 1e-6),
            rope=read_rope(config),
            windows=windows or (0,) * layers,
            tied=bool(config.get("tie_word_embeddings")),
            blocks=blocks,
        )

    def parts(self) -> Parts:
        """List the parts of a layer."""
        return {name: part for block in self.blocks for name, part in block.parts().items()}

    def sizes(self) -> dict[str, int]:
        """Give the length of each logical axis."""
        return {
            "layers": self.layers,
            "hidden": self.hidden,
            "mlp": self.mlp,
            "heads": self.heads * self.head_size,
            "kv_heads": self.kv_heads * self.head_size,
            "head_size": self.head_size,
            "vocabulary": self.vocabulary,
        }


def refuse_unimplemented(config: HubConfig) -> None:
    """Refuse a config that would need other maths than any family has."""
    for name in config.get("architectures") or []:
        if not name.endswith("ForCausalLM"):
            raise Refusal(f"model.name: the architecture {name} is not a causal language model.")
    for field, allowed in _FIXED.items():
        if config.get(field) not in (None, *allowed):
            raise Refusal(f"config.json: {field} = {config[field]!r} is not implemented.")


def head_size(config: HubConfig) -> int:
    """Give the features of one attention head."""
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def layer_windows(config: HubConfig) -> tuple[int, ...]:
    """Read each layer's window from `layer_types`, or from Qwen's older `max_window_layers`."""
    layers, window = config["num_hidden_layers"], config.get("sliding_window") or 0
    if not config.get("use_sliding_window"):
        return (0,) * layers
    first = config.get("max_window_layers", 28)
    kinds = config.get("layer_types") or [
        "sliding_attention" if layer >= first else "full_attention" for layer in range(layers)
    ]
    if unknown := set(kinds) - {"sliding_attention", "full_attention"}:
        raise Refusal(f"config.json: layer_types {sorted(unknown)} are not implemented.")
    return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)
