"""Grouped-query self-attention (arXiv 2305.13245) with rotary positions (arXiv 2104.09864)."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp

from grpojax.models.blocks.block import Context, Linear, Modules, Norm, Norms, Parts
from grpojax.models.ops.norm import rms_norm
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
    keys_are_values: bool = False
    value_epsilon: float | None = None
    """With this, each head's values have a norm without weights."""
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
        absent = {"self_attn.v_proj"} if self.keys_are_values else set()
        if self.reuses:
            absent = {"self_attn.k_proj", "self_attn.k_norm", "self_attn.v_proj"}
        return {name: part for name, part in parts.items() if name not in absent}

    def __call__(self, modules: Modules, h_RTD: jax.Array, context: Context) -> jax.Array:
        own = {name.removeprefix("self_attn."): module for name, module in modules.items()}
        return self.norms.around(modules, h_RTD, partial(self._attended, own, context))

    @property
    def _factor(self) -> float:
        """What multiplies the queries, so that the kernels' 1 / √head_size becomes `scale`."""
        return self.scale * self.head_size**0.5 if self.scale else 1

    def _attended(self, own: Modules, context: Context, x: jax.Array) -> jax.Array:
        tokens, size = x.shape[:2], self.head_size
        # Where layers differ in their heads' size, all ropes are padded to the largest.
        cos, sin = (angles[..., : size // 2] for angles in context.rotation)

        def heads(array: jax.Array, norm: str) -> jax.Array:
            array = own[norm](array) if self.qk_norm == "whole" else array
            array = array.reshape(*tokens, -1, size)
            return own[norm](array) if self.qk_norm == "head" else array

        q, kv = own["q_proj"](x), []
        if self.gated:
            q, gate = jnp.split(q.reshape(*tokens, -1, 2 * size), 2, axis=-1)
        if not self.reuses:
            k = own["k_proj"](x)
            v = (k if self.keys_are_values else own["v_proj"](x)).reshape(*tokens, -1, size)
            if self.value_epsilon:
                v = rms_norm(v, jnp.ones(size), self.value_epsilon)
            kv = [rotate(heads(k, "k_norm"), cos, sin), v]
        mixed = context.attend(rotate(heads(q, "q_norm"), cos, sin, self._factor), *kv)
        if self.gated:
            mixed = mixed.reshape(gate.shape) * jax.nn.sigmoid(gate)
        return own["o_proj"](mixed.reshape(*tokens, -1))
