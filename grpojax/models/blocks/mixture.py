"""A mixture of experts (arXiv 1701.06538) that drops no token (arXiv 2211.15841).

Axes: R rows, T tokens, D hidden features, E experts, K a token's choices.
"""

from dataclasses import dataclass
from typing import Protocol

import jax
import jax.numpy as jnp

from grpojax.models.blocks.block import Context, Experts, Linear, Modules, Norm, Parts, Values
from grpojax.models.blocks.mlp import GatedMlp
from grpojax.models.ops.experts import Activation, swiglu
from grpojax.models.ops.products import linear


class Router(Protocol):
    """It must choose through `context.route`, once, so that an engine's choice can be replayed."""

    def parts(self) -> Parts:
        """Declare the parts."""

    def __call__(
        self, modules: Modules, x_RTD: jax.Array, context: Context
    ) -> tuple[jax.Array, jax.Array]:
        """Give each token's experts and their float32 weights, both [R, T, K]."""


def chosen_from(scores_RTE: jax.Array, chosen_RTK: jax.Array) -> jax.Array:
    """Give the chosen experts' scores. Indexing would put a scatter into the backward pass."""
    is_chosen = chosen_RTK[..., None] == jnp.arange(scores_RTE.shape[-1])
    return jnp.where(is_chosen, scores_RTE[..., None, :], 0).sum(-1)


@dataclass(frozen=True)
class SoftmaxRouter:
    """Each token's experts are weighted by a softmax over all, `renormalized` over them or not."""

    path: str = "mlp.gate"
    renormalized: bool = True
    bias: bool = False

    def parts(self) -> Parts:
        """Declare the parts."""
        return {self.path: Linear("experts", "hidden", self.bias)}

    def __call__(
        self, modules: Modules, x_RTD: jax.Array, context: Context
    ) -> tuple[jax.Array, jax.Array]:
        chances_RTE = jax.nn.softmax(modules[self.path](x_RTD).astype(jnp.float32))
        chosen_RTK = context.route(chances_RTE)
        weights_RTK = chosen_from(chances_RTE, chosen_RTK)
        if self.renormalized:
            weights_RTK /= weights_RTK.sum(-1, keepdims=True)
        return chosen_RTK, weights_RTK


@dataclass(frozen=True)
class Mixture:
    """The experts lie at the path `experts`. With `bias`, both their projections have one.

    A `shared` expert serves every token, behind the sigmoid of `shared_gate` if there is one.
    """

    router: Router = SoftmaxRouter()
    experts: str = "mlp.experts"
    activation: Activation = swiglu
    bias: bool = False
    shared: GatedMlp | None = None
    shared_gate: str | None = None

    def sizes(self) -> dict[str, int]:
        """Give those of the shared expert."""
        return self.shared.sizes() if self.shared else {}

    def parts(self) -> Parts:
        """Declare the parts."""
        parts: Parts = {"post_attention_layernorm": Norm(), **self.router.parts()}
        parts[self.experts] = Experts()
        if self.bias:
            parts[f"{self.experts}.gate_up_proj_bias"] = Values(("experts", "expert_features"))
            parts[f"{self.experts}.down_proj_bias"] = Values(("experts", "hidden"))
        if self.shared:
            parts |= self.shared.parts()
        if self.shared_gate:
            parts[self.shared_gate] = Linear("one", "hidden")
        return parts

    def __call__(self, modules: Modules, h_RTD: jax.Array, context: Context) -> jax.Array:
        x = modules["post_attention_layernorm"](h_RTD)
        chosen_RTK, weights_RTK = self.router(modules, x, context)
        bias = modules[f"{self.experts}.gate_up_proj_bias"]() if self.bias else None
        y = modules[self.experts](x, chosen_RTK, weights_RTK, activation=self.activation, bias=bias)
        if self.bias:
            bias_ED = modules[f"{self.experts}.down_proj_bias"]()
            weights_RTE = (jax.nn.one_hot(chosen_RTK, len(bias_ED)) * weights_RTK[..., None]).sum(2)
            y += linear(weights_RTE, bias_ED.T).astype(y.dtype)
        if self.shared:
            gate = jax.nn.sigmoid(modules[self.shared_gate](x)) if self.shared_gate else 1
            y += gate * self.shared(modules, x, context)
        return y
