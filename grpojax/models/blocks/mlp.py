"""The gated MLP (arXiv 2002.05202): SwiGLU, or GEGLU."""

from dataclasses import dataclass

import jax

from grpojax.models.blocks.block import Context, Linear, Modules, Norms, Parts


@dataclass(frozen=True)
class GatedMlp:
    """down(silu(gate x) × up x), or with GELU's tanh form. `path` is where its parts lie."""

    bias: bool = False
    gelu: bool = False
    norms: Norms = Norms("post_attention_layernorm")
    path: str = "mlp"
    size: int | None = None

    def sizes(self) -> dict[str, int]:
        """Give its `size`, where that is not the spec's."""
        return {"mlp": self.size} if self.size else {}

    def parts(self) -> Parts:
        """Declare the parts."""
        return {
            **self.norms.parts(),
            f"{self.path}.gate_proj": Linear("mlp", "hidden", self.bias),
            f"{self.path}.up_proj": Linear("mlp", "hidden", self.bias),
            f"{self.path}.down_proj": Linear("hidden", "mlp", self.bias),
        }

    def __call__(self, modules: Modules, h_RTD: jax.Array, context: Context) -> jax.Array:
        gate, up, down = (modules[f"{self.path}.{name}_proj"] for name in ("gate", "up", "down"))
        activation = jax.nn.gelu if self.gelu else jax.nn.silu
        return self.norms.around(modules, h_RTD, lambda x: down(activation(gate(x)) * up(x)))
