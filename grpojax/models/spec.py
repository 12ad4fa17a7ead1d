"""What a `config.json` says about a model's maths. Each family reads it into a `Spec`."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from grpojax.errors import Refusal
from grpojax.models.blocks.block import Parts, Sized
from grpojax.models.blocks.delta_net import DeltaNet
from grpojax.models.blocks.latent_attention import LatentAttention
from grpojax.models.ops.rope import Ropes, context_length, read_rope
from grpojax.models.stacks import Blocks, Stack, Stage, stages_of
from grpojax.models.tower import Tower

HubConfig = Mapping[str, Any]
"""A model's `config.json`."""

_FIXED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_dropout": (0,),
    "rope_interleaved": (False,),
    "use_bidirectional_attention": (False, "vision"),
    "is_causal": (True,),
    "early_exit_threshold": (1,),
    "early_exit_step": (),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "per_layer_config": ({},),
    "output_gate_type": ("silu", "swish"),
    "linear_allow_neg_eigval": (False,),
    "attn_output_gate": (True,),
    "layer_scale": (False,),
    "scoring_func": ("sigmoid",),
    "topk_method": ("noaux_tc",),
    "moe_layer_freq": (1,),
}
"""Fields that would change the maths, with the only values that are implemented."""
_READ_BY = {"gemma4_text": ("final_logit_softcapping", "per_layer_config")}
"""Those of them that a family does implement."""
_WRAPPED = {
    "qwen3_5": ("qwen3_5_text", "Qwen3_5ForCausalLM"),
    "qwen3_5_moe": ("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM"),
    "qwen3_vl": ("qwen3", "Qwen3ForCausalLM"),
    "idefics3": ("llama", "LlamaForCausalLM"),
    "gemma3": ("gemma3_text", "Gemma3ForCausalLM"),
    "gemma4": ("gemma4_text", "Gemma4ForCausalLM"),
}
"""The type and the class of the text model, for each type that wraps one with a tower."""


@dataclass(frozen=True)
class ExpertSizes:
    """A layer has `count` experts of `size` features, and a token makes `choices` among them.

    Files that hold them `transposed` have each matrix as [in, out].
    """

    count: int
    choices: int
    size: int
    transposed: bool = False


@dataclass(frozen=True)
class Spec:
    """A decoder's shape.

    `stages` has the layers' blocks. For each layer that attends, `windows` has its sliding window,
    or 0 for full attention. A `looped` model runs its layers `loops` times, and has an exit gate.
    `mlp` counts the features of a dense MLP, if there is one. A block may differ from these sizes.
    Each layer may have an embedding of its own, of `layer_input` features. With a `logit_cap` c, a
    logit z becomes c tanh(z / c).

    `spellings` has parts of our tensors' names, each with what files may say in its place. Tensors
    whose names begin with one of `unused` are no part of the text model. Those whose names end with
    one of `unrounded` are float32 in the family's bfloat16 checkpoints.

    vLLM's class would not follow the config's settings in `ignored_by_vllm`, and has to be told
    those in `said_to_vllm`, which transformers' class takes for granted.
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
    ropes: Ropes
    windows: tuple[int, ...]
    tied: bool
    stages: tuple[Stage, ...]
    looped: bool = False
    loops: int = 1
    experts: ExpertSizes | None = None
    norm_offset: float = 0.0
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_divisor: float = 1.0
    logit_cap: float | None = None
    layer_input: int = 0
    spellings: tuple[tuple[str, str], ...] = ()
    unused: tuple[str, ...] = ()
    unrounded: tuple[str, ...] = ()
    tower: Tower | None = None
    ignored_by_vllm: tuple[str, ...] = ()
    said_to_vllm: tuple[tuple[str, Any], ...] = ()
    family: str = ""

    @staticmethod
    def of(
        config: HubConfig,
        blocks: Blocks,
        windows: tuple[int, ...] = (),
        ropes: Ropes | None = None,
    ) -> "Spec":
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
            ropes=ropes or Ropes.of([read_rope(config)] * layers),
            windows=windows or (0,) * layers,
            tied=bool(config.get("tie_word_embeddings")),
            stages=stages_of([blocks] * layers),
        )

    @property
    def stacks(self) -> list[Stack]:
        """Those of all stages."""
        return [stack for stage in self.stages for stack in stage]

    @property
    def delta_net(self) -> DeltaNet | None:
        """The block of the layers that do not attend, if there are any."""
        return next((stack.delta_net for stack in self.stacks if stack.delta_net), None)

    @property
    def latent(self) -> LatentAttention | None:
        """The block that attends, if it has latent keys and values."""
        attention = self.stacks[0].attention
        return attention if isinstance(attention, LatentAttention) else None

    @property
    def recurrent_layers(self) -> int:
        """How many layers do not attend."""
        return self.layers - len(self.windows)

    @property
    def fewest_kv_heads(self) -> int:
        """The most ways in which every layer's keys can be split."""
        return math.gcd(*(heads for heads, _ in self.cached_layers()))

    def key_shape(self, stack: Stack) -> tuple[int, int] | None:
        """Give the heads and features of the keys that a stack's layers make, if they make any."""
        if not (attention := stack.attention) or attention.reuses:
            return None
        return attention.kv_heads or self.kv_heads, attention.head_size

    def cached_layers(self) -> Counter[tuple[int, int]]:
        """Count the layers, through all loops, that make keys and values of each shape."""
        shapes = (self.key_shape(stack) for stack in self.stacks for _ in stack.layers)
        return Counter([*filter(None, shapes)] * self.loops)

    def parts(self) -> Parts:
        """List the parts of all stacks."""
        return {s.prefix + name: part for s in self.stacks for name, part in s.parts().items()}

    def sizes(self, stack: Stack | None = None) -> dict[str, int]:
        """Give the length of each logical axis, in a stack or outside them all."""
        experts = self.experts or ExpertSizes(0, 0, 0)
        attention = stack.attention if stack else None
        size = attention.head_size if attention else self.head_size
        kv_heads = (attention and attention.kv_heads) or self.kv_heads
        sizes = {
            "experts": experts.count,
            "expert_rows": experts.count * 2 * experts.size,
            "expert_outputs": experts.count * self.hidden,
            "expert_size": experts.size,
            "expert_features": 2 * experts.size,
            "head_count": self.heads,
            "gated_heads": 2 * self.heads * size,
            "one": 1,
            "layers": len(stack.layers) if stack else self.layers,
            "layer_input": self.layer_input,
            "layer_inputs": self.layers * self.layer_input,
            "hidden": self.hidden,
            "mlp": self.mlp,
            "heads": self.heads * size,
            "kv_heads": kv_heads * size,
            "head_size": size,
            "vocabulary": self.vocabulary,
        }
        if stack:
            for block in stack.blocks:
                if isinstance(block, Sized):
                    sizes |= block.sizes()
        return sizes


def refuse_unimplemented(config: HubConfig) -> None:
    """Refuse a config that would need other maths than any family has."""
    for name in config.get("architectures") or []:
        if not name.endswith("ForCausalLM"):
            raise Refusal(f"model.name: the architecture {name} is not a causal language model.")
    for field, allowed in _FIXED.items():
        is_read = field in _READ_BY.get(config["model_type"], ())
        if not is_read and config.get(field) not in (None, *allowed):
            raise Refusal(f"config.json: {field} = {config[field]!r} is not implemented.")


def head_size(config: HubConfig) -> int:
    """Give the features of one attention head."""
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def text_config(config: HubConfig) -> HubConfig:
    """Give the config of the text model, where a family's wraps that with a vision tower's."""
    if config.get("model_type") not in _WRAPPED:
        return config
    kind, name = _WRAPPED[config["model_type"]]
    inner = config.get("text_config") or config
    stated = [one["tie_word_embeddings"] for one in (inner, config) if "tie_word_embeddings" in one]
    tied = any(stated) if stated else kind.startswith("gemma")
    named = {"model_type": kind, "architectures": [name]}
    return {**inner, **named, "tie_word_embeddings": tied}


def layer_kinds(config: HubConfig, other: str, interval: int) -> list[str]:
    """Read `layer_types`. By default, one layer in `interval` has full attention."""
    layers = range(1, config["num_hidden_layers"] + 1)
    kinds = config.get("layer_types") or [
        other if n % interval else "full_attention" for n in layers
    ]
    if unknown := set(kinds) - {other, "full_attention"}:
        raise Refusal(f"config.json: layer_types {sorted(unknown)} are not implemented.")
    return list(kinds)


def windows_of(config: HubConfig, kinds: Sequence[str]) -> tuple[int, ...]:
    """Give each layer's window."""
    window = config.get("sliding_window") or 0
    return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)


def layer_windows(config: HubConfig) -> tuple[int, ...]:
    """Read each layer's window from `layer_types`, or from Qwen's older `max_window_layers`."""
    layers, first = config["num_hidden_layers"], config.get("max_window_layers", 28)
    if not config.get("use_sliding_window"):
        return (0,) * layers
    kinds = config.get("layer_types") or [
        "sliding_attention" if layer >= first else "full_attention" for layer in range(layers)
    ]
    return windows_of(config, layer_kinds({**config, "layer_types": kinds}, "sliding_attention", 1))
