"""A mixture of experts (arXiv 1701.06538) that drops no token (arXiv 2211.15841)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from grpojax.models.blocks.block import Context, Experts, Linear, Modules, Norm, Norms, Parts
from grpojax.models.blocks.mlp import GatedMlp

_SHARED = GatedMlp(norms=Norms(None), path="mlp.shared_expert")


@dataclass(frozen=True)
class Mixture:
    """Each token's experts are weighted by the router's softmax, `renormalized` over them or not.

    A `shared` expert serves every token, behind a sigmoid gate.
    """

    renormalized: bool = True
    shared: bool = False
    router: str = "mlp.gate"
    experts: str = "mlp.experts"

    def parts(self) -> Parts:
        """Declare the parts."""
        parts: Parts = {
            "post_attention_layernorm": Norm(),
            self.router: Linear("experts", "hidden"),
            self.experts: Experts(),
        }
        if self.shared:
            parts |= _SHARED.parts() | {"mlp.shared_expert_gate": Linear("one", "hidden")}
        return parts

    def __call__(self, modules: Modules, h_RTD: jax.Array, context: Context) -> jax.Array:
        x = modules["post_attention_layernorm"](h_RTD)
        chances_RTE = jax.nn.softmax(modules[self.router](x).astype(jnp.float32))
        chosen_RTK = context.route(chances_RTE)
        # Picking by index would put a scatter into the backward pass.
        is_chosen = chosen_RTK[..., None] == jnp.arange(chances_RTE.shape[-1])
        weights_RTK = jnp.where(is_chosen, chances_RTE[..., None, :], 0).sum(-1)
        if self.renormalized:
            weights_RTK /= weights_RTK.sum(-1, keepdims=True)
        y = modules[self.experts](x, chosen_RTK, weights_RTK)
        if self.shared:
            y += jax.nn.sigmoid(modules["mlp.shared_expert_gate"](x)) * _SHARED(modules, x, context)
        return y
