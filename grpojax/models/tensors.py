"""Which tensors a model has, their logical axes, and Hugging Face's and PEFT's names for them.

Parameters are flat dictionaries. They keep Hugging Face's layout, [out, in], so that loading and
publishing never transpose. The layers' tensors are stacked: `layers.mlp.up_proj.weight[3]` is
`model.layers.3.mlp.up_proj.weight`.
"""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from grpojax.models import nf4
from grpojax.models.spec import Spec

Params = dict[str, jax.Array]

PROJECTIONS = {
    "self_attn.q_proj": ("heads", "hidden"),
    "self_attn.k_proj": ("kv_heads", "hidden"),
    "self_attn.v_proj": ("kv_heads", "hidden"),
    "self_attn.o_proj": ("hidden", "heads"),
    "mlp.gate_proj": ("mlp", "hidden"),
    "mlp.up_proj": ("mlp", "hidden"),
    "mlp.down_proj": ("hidden", "mlp"),
}


@dataclass(frozen=True)
class Lora:
    """Low-rank adapters: W x + (alpha / rank) B A x on each target (arXiv 2106.09685)."""

    rank: int
    alpha: float
    targets: tuple[str, ...]


@dataclass(frozen=True)
class Tensor:
    """One entry of the parameter dictionaries."""

    shape: tuple[int, ...]
    axes: tuple[str, ...]
    dtype: str
    trainable: bool

    @property
    def nbytes(self) -> int:
        """The whole tensor's size."""
        return math.prod(self.shape) * jnp.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class Architecture:
    """A spec, and the choices that a run makes on top of it."""

    spec: Spec
    dtype: str = "float32"
    lora: Lora | None = None
    quantized: bool = False
    value_head: bool = False
    on_cpus: bool = False

    @property
    def carried(self) -> str:
        """The type of the values between products, and so of the KV cache."""
        return "float32" if self.on_cpus else self.dtype

    def tensors(self) -> dict[str, Tensor]:
        """List every tensor. Trainable ones are float32; frozen ones have the compute type."""
        spec = self.spec
        sizes = {
            "layers": spec.layers,
            "hidden": spec.hidden,
            "mlp": spec.mlp,
            "heads": spec.heads * spec.head_size,
            "kv_heads": spec.kv_heads * spec.head_size,
            "head_size": spec.head_size,
            "vocabulary": spec.vocabulary,
            "rank": self.lora.rank if self.lora else 0,
            "one": 1,
        }
        tensors = {}
        for name, axes in self._axes().items():
            shape = tuple(sizes[axis] for axis in axes)
            is_added = is_adapter(name) or name.startswith("value_head")
            trainable = is_added or not (self.lora or name.startswith("early_exit_gate"))
            if self.quantized and len(axes) == 3 and not is_added:
                blocks = math.ceil(shape[1] * shape[2] / nf4.BLOCK)
                packed = (*shape[:2], shape[2] // 2)
                tensors[f"{name}.codes"] = Tensor(packed, axes, "uint8", False)
                scales = Tensor((spec.layers, blocks), ("layers", "blocks"), "float32", False)
                tensors[f"{name}.absmax"] = scales
            else:
                tensors[name] = Tensor(
                    shape, axes, "float32" if trainable else self.dtype, trainable
                )
        return tensors

    def _axes(self) -> dict[str, tuple[str, ...]]:
        spec = self.spec
        norms = ["input_layernorm", "post_attention_layernorm"]
        norms += [f"{norm}_2" for norm in norms if spec.looped]
        layer: dict[str, tuple[str, ...]] = {f"{norm}.weight": ("hidden",) for norm in norms}
        if spec.qk_norm:
            layer |= {f"self_attn.{part}_norm.weight": ("head_size",) for part in "qk"}
        for name, (outputs, inputs) in PROJECTIONS.items():
            layer[f"{name}.weight"] = (outputs, inputs)
            if name.partition(".")[2] in spec.biased:
                layer[f"{name}.bias"] = (outputs,)
            if self.lora and name.partition(".")[2] in self.lora.targets:
                layer[f"{name}.lora_A.weight"] = ("rank", inputs)
                layer[f"{name}.lora_B.weight"] = (outputs, "rank")
        axes = {f"layers.{name}": ("layers", *rest) for name, rest in layer.items()}
        axes |= {"embed_tokens.weight": ("vocabulary", "hidden"), "norm.weight": ("hidden",)}
        if not spec.tied:
            axes["lm_head.weight"] = ("vocabulary", "hidden")
        for head, wanted in (("early_exit_gate", spec.looped), ("value_head", self.value_head)):
            if wanted:
                axes |= {f"{head}.weight": ("one", "hidden"), f"{head}.bias": ("one",)}
        return axes


def is_adapter(name: str) -> bool:
    """Tell a LoRA matrix by its name."""
    return ".lora_" in name


def without_value_head(params: Params) -> Params:
    """Keep what the policy needs."""
    return {name: array for name, array in params.items() if not name.startswith("value_head")}


def public_names(name: str, layers: int) -> list[str]:
    """Give the Hugging Face or PEFT names of a tensor: one for each layer if it is stacked."""
    if name.startswith("layers."):
        prefix = "base_model.model." if is_adapter(name) else ""
        rest = name.removeprefix("layers.")
        return [f"{prefix}model.layers.{layer}.{rest}" for layer in range(layers)]
    return [name if name.startswith(("lm_head", "value_head")) else f"model.{name}"]
