"""Grouped-query self-attention (arXiv 2305.13245) with rotary positions (arXiv 2104.09864)."""

from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp

from grpojax.models.blocks.block import Context, Linear, Modules, Norm, Norms, Parts
from grpojax.models.ops.rope import rotate


@dataclass(frozen=True)
class Attention:
    """`qk_norm` normalizes queries and keys, each head's or all heads' together.

    `scale` multiplies the scores in place of 1 / √head_size. If it is `gated`, each head's query
    comes with a sigmoid gate for its result (arXiv 2505.06708).
    """

    head_size: int
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: Literal["head", "whole"] | None = None
    scale: float | None = None
    gated: bool = False
    norms: Norms = Norms("input_layernorm")
    kv_heads: int | None = None
    """Set where they are not the spec's."""
    shares: str = ""
    reuses: bool = False
    """A layer that `reuses` takes the last keys and values made under the name that it `shares`."""

    def parts(self) -> Parts:
        """Declare the parts."""
        queries = "gated_heads" if self.gated else "heads"
        parts: Parts = {
            **self.norms.parts(),
            "self_attn.q_proj": Linear(queries, "hidden", self.qkv_bias),
            "self_attn.k_proj": Linear("kv_heads", "hidden", self.qkv_bias),
            "self_attn.v_proj": Linear("kv_heads", "hidden", self.qkv_bias),
            "self_attn.o_proj": Linear("hidden", "heads", self.output_bias),
        }
        if self.qk_norm:
            axes = ("heads", "kv_heads") if self.qk_norm == "whole" else ("head_size",) * 2
            parts |= {"self_attn.q_norm": Norm(axes[0]), "self_attn.k_norm": Norm(axes[1])}
        return parts

    def __call__(self, modules: Modules, h_RTD: jax.Array, context: Context) -> jax.Array:
        tokens, size = h_RTD.shape[:2], self.head_size

        def attended(x: jax.Array) -> jax.Array:
            q, k, v = (modules[f"self_attn.{name}_proj"](x) for name in "qkv")
            if self.qk_norm == "whole":
                q, k = modules["self_attn.q_norm"](q), modules["self_attn.k_norm"](k)
            if self.gated:
                q, gate = jnp.split(q.reshape(*tokens, -1, 2 * size), 2, axis=-1)
            q, k, v = (array.reshape(*tokens, -1, size) for array in (q, k, v))
            if self.qk_norm == "head":
                q, k = modules["self_attn.q_norm"](q), modules["self_attn.k_norm"](k)
            cos, sin = context.rotation
            factor = self.scale * size**0.5 if self.scale else 1
            mixed = context.attend(rotate(q, cos, sin, factor), rotate(k, cos, sin), v)
            if self.gated:
                mixed = mixed.reshape(gate.shape) * jax.nn.sigmoid(gate)
            return modules["self_attn.o_proj"](mixed.reshape(*tokens, -1))

        return self.norms.around(modules, h_RTD, attended)
