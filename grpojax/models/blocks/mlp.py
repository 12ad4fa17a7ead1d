"""The gated MLP with SiLU, known as SwiGLU (arXiv 2002.05202)."""

from dataclasses import dataclass

import jax

from grpojax.models.blocks.block import Context, Linear, Modules, Norm, Parts


@dataclass(frozen=True)
class GatedMlp:
    """down(silu(gate x) × up x). `output_norm` normalizes the block's result."""

    bias: bool = False
    output_norm: bool = False

    def parts(self) -> Parts:
        """Declare the parts."""
        parts: Parts = {
            "post_attention_layernorm": Norm(),
            "mlp.gate_proj": Linear("mlp", "hidden", self.bias),
            "mlp.up_proj": Linear("mlp", "hidden", self.bias),
            "mlp.down_proj": Linear("hidden", "mlp", self.bias),
        }
        if self.output_norm:
            parts["post_attention_layernorm_2"] = Norm()
        return parts

    def __call__(self, modules: Modules, h_RTD: jax.Array, context: Context) -> jax.Array:
        x = modules["post_attention_layernorm"](h_RTD)
        gated = jax.nn.silu(modules["mlp.gate_proj"](x)) * modules["mlp.up_proj"](x)
        y = modules["mlp.down_proj"](gated)
        return modules["post_attention_layernorm_2"](y) if self.output_norm else y
