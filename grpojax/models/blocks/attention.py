"""Grouped-query self-attention (arXiv 2305.13245) with rotary positions (arXiv 2104.09864)."""

from dataclasses import dataclass

import jax

from grpojax.models.blocks.block import Context, Linear, Modules, Norm, Parts
from grpojax.models.ops.rope import rotate


@dataclass(frozen=True)
class Attention:
    """`qk_norm` normalizes each head's queries and keys; `output_norm` the block's result."""

    head_size: int
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    output_norm: bool = False

    def parts(self) -> Parts:
        """Declare the parts."""
        parts: Parts = {
            "input_layernorm": Norm(),
            "self_attn.q_proj": Linear("heads", "hidden", self.qkv_bias),
            "self_attn.k_proj": Linear("kv_heads", "hidden", self.qkv_bias),
            "self_attn.v_proj": Linear("kv_heads", "hidden", self.qkv_bias),
            "self_attn.o_proj": Linear("hidden", "heads", self.output_bias),
        }
        if self.qk_norm:
            parts |= {"self_attn.q_norm": Norm("head_size"), "self_attn.k_norm": Norm("head_size")}
        if self.output_norm:
            parts["input_layernorm_2"] = Norm()
        return parts

    def __call__(self, modules: Modules, h_RTD: jax.Array, context: Context) -> jax.Array:
        x, tokens = modules["input_layernorm"](h_RTD), h_RTD.shape[:2]
        q, k, v = (
            modules[f"self_attn.{name}_proj"](x).reshape(*tokens, -1, self.head_size)
            for name in "qkv"
        )
        if self.qk_norm:
            q, k = modules["self_attn.q_norm"](q), modules["self_attn.k_norm"](k)
        mixed = context.attend(rotate(q, *context.rotation), rotate(k, *context.rotation), v)
        y = modules["self_attn.o_proj"](mixed.reshape(*tokens, -1))
        return modules["input_layernorm_2"](y) if self.output_norm else y
