"""The parts of a layer with their weights. Axes: R rows, T tokens, I and O features in and out.

The modules wrap a parameter dictionary, inside a jitted function, and hold no state of their own.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh

from grpojax.models.blocks.block import Experts, Linear, Norm
from grpojax.models.expert_mlps import ExpertMlps
from grpojax.models.ops import nf4
from grpojax.models.ops.lookup import look_up
from grpojax.models.ops.norm import rms_norm
from grpojax.models.ops.products import costly, linear
from grpojax.models.sharding import constrain
from grpojax.models.tensors import Architecture, Params


class RMSNorm(nnx.Module):
    """Root-mean-square normalization, computed in float32, and scaled by weight + `offset`."""

    def __init__(self, weight: jax.Array, epsilon: float, offset: float) -> None:
        self.weight, self.epsilon, self.offset = nnx.Param(weight), epsilon, offset

    def __call__(self, x: jax.Array) -> jax.Array:
        weight = self.weight[...]
        if self.offset:
            weight = weight.astype(jnp.float32) + self.offset
        return rms_norm(x, weight, self.epsilon)


class Plain(nnx.Module):
    """A small tensor, in float32 but rounded as an engine's copy is."""

    def __init__(self, values: jax.Array, dtype: str) -> None:
        self.values, self.dtype = nnx.Param(values), dtype

    def __call__(self) -> jax.Array:
        return self.values[...].astype(self.dtype).astype(jnp.float32)


class Projection(nnx.Module):
    """A linear map, with perhaps a bias, an adapter, or a weight in 4 bits."""

    def __init__(
        self, name: str, by_role: Params, linear: Linear, architecture: Architecture, mesh: Mesh
    ) -> None:
        self.parts = nnx.Dict({role: nnx.Param(array) for role, array in by_role.items()})
        self.axes, self.dtype, self.mesh = (linear.outputs, linear.inputs), architecture.dtype, mesh
        self.name, self.product = name, architecture.numerics.product
        self.result = jnp.float32 if linear.float32 else None
        self.lora_scale = architecture.lora.scale if architecture.lora else 0.0

    def __call__(self, x_RTI: jax.Array) -> jax.Array:
        parts = {name: part[...] for name, part in self.parts.items()}
        # With one axis of tokens, a weight's gradient is a product that needs no transposed copy.
        x = x_RTI.reshape(-1, x_RTI.shape[-1])

        def gathered(array: jax.Array, *axes: str) -> jax.Array:
            return constrain(array, self.mesh, *axes, whole=["fsdp"])

        # Casting comes before gathering, and dequantizing after it, so that the fewest bytes move.
        if "weight" in parts:
            weight = parts["weight"].astype(self.dtype)
        else:
            packed = gathered(parts["codes"]), gathered(parts["absmax"])
            weight = nf4.dequantize(*packed).astype(self.dtype)
        y = self.product(x, gathered(weight, *self.axes), self.result)
        if "bias" in parts:
            y += parts["bias"].astype(self.dtype)
        if "lora_A" in parts:
            down = gathered(parts["lora_A"].astype(self.dtype), "rank", self.axes[1])
            up = gathered(parts["lora_B"].astype(self.dtype), self.axes[0], "rank")
            y += linear(linear(x, down) * self.lora_scale, up)
        outputs = "" if self.axes[0] in ("hidden", "layer_inputs") else self.axes[0]
        y_RTO = constrain(y.reshape(*x_RTI.shape[:2], -1), self.mesh, "rows", "tokens", outputs)
        return checkpoint_name(costly(y_RTO, self.result or self.dtype), self.name)


class LayerInputs(nnx.Module):
    """Each layer's own embedding of a token, mixed with a projection of the usual embedding."""

    def __init__(self, architecture: Architecture, params: Params, mesh: Mesh) -> None:
        self.table = nnx.Param(params["embed_tokens_per_layer.weight"])
        weight = {"weight": params["per_layer_model_projection.weight"]}
        self.projection = Projection(
            "layer_inputs", weight, Linear("layer_inputs", "hidden"), architecture, mesh
        )
        epsilon, self.size = architecture.spec.norm_epsilon, architecture.spec.layer_input
        self.norm = RMSNorm(params["per_layer_projection_norm.weight"], epsilon, 0)
        self.mesh = mesh

    def __call__(self, tokens_RT: jax.Array, h_RTD: jax.Array) -> jax.Array:
        """Give [layers, R, T, features]."""
        own = embedded(self.table[...], tokens_RT, h_RTD.dtype, self.size**0.5, self.mesh)
        projected = self.projection(h_RTD) * h_RTD.shape[-1] ** -0.5
        by_layer = *tokens_RT.shape, -1, self.size
        both = self.norm(projected.reshape(by_layer)) + own.reshape(by_layer)
        return constrain(jnp.moveaxis(both * 0.5**0.5, 2, 0), self.mesh, "layers", "rows")


def embedded(
    table: jax.Array, tokens_RT: jax.Array, dtype: Any, scale: float, mesh: Mesh
) -> jax.Array:
    """Look tokens up. That stays in the master type, where a frequent one's gradient can add up."""
    x_RTD = look_up(table, tokens_RT.ravel()).reshape(*tokens_RT.shape, -1).astype(dtype)
    if scale != 1:
        x_RTD *= scale
    return constrain(constrain(x_RTD, mesh, "", "", "hidden"), mesh, "rows")


class Layer(nnx.Module):
    """The parts of the spec's stacks that `params` has. A scan slices stacked ones."""

    def __init__(self, architecture: Architecture, params: Params, mesh: Mesh) -> None:
        spec, tensors = architecture.spec, architecture.tensors
        self.modules: Any = nnx.Dict()
        for part, kind in spec.parts().items():
            by_role: Params = {
                tensors[n].role: x for n, x in params.items() if tensors[n].part == part
            }
            if not by_role:
                continue
            if isinstance(kind, Linear):
                self.modules[part] = Projection(part, by_role, kind, architecture, mesh)
            elif isinstance(kind, Experts):
                self.modules[part] = ExpertMlps(by_role, architecture, mesh)
            elif isinstance(kind, Norm):
                offset = 0 if kind.plain else spec.norm_offset
                self.modules[part] = RMSNorm(
                    by_role["norm"], kind.epsilon or spec.norm_epsilon, offset
                )
            else:
                dtype = "float32" if kind.role == "exact" else architecture.dtype
                self.modules[part] = Plain(by_role[kind.role], dtype)
