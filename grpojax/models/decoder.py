"""The one decoder. Axes: K loops, R rows, T tokens, D hidden features.

The modules wrap a parameter dictionary, inside a jitted function, and hold no state of their own.
Attention is passed in, because the learner's packed rows and the engine's cache differ only there.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from grpojax.models.blocks.block import Context, Linear
from grpojax.models.ops import nf4
from grpojax.models.ops.lookup import look_up
from grpojax.models.ops.norm import rms_norm
from grpojax.models.ops.products import ALWAYS_KEPT, COSTLY, costly, linear
from grpojax.models.ops.rope import Rotation
from grpojax.models.sharding import constrain
from grpojax.models.tensors import Architecture, Params

Attend = Callable[[jax.Array, jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]
"""(depth, window, q, k, v) → attention's output. `depth` counts layers through all loops."""

NO_WINDOW = 2**30


class RMSNorm(nnx.Module):
    """Root-mean-square normalization, computed in float32."""

    def __init__(self, weight: jax.Array, epsilon: float) -> None:
        self.weight, self.epsilon = nnx.Param(weight), epsilon

    def __call__(self, x: jax.Array) -> jax.Array:
        return rms_norm(x, self.weight[...], self.epsilon)


class Projection(nnx.Module):
    """A linear map, with perhaps a bias, an adapter, or a weight in 4 bits."""

    def __init__(
        self, by_role: Params, linear: Linear, architecture: Architecture, mesh: Mesh
    ) -> None:
        self.parts = nnx.Dict({role: nnx.Param(array) for role, array in by_role.items()})
        self.axes, self.dtype, self.mesh = (linear.outputs, linear.inputs), architecture.dtype, mesh
        self.product = architecture.backend.product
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
        y = self.product(x, gathered(weight, *self.axes))
        if "bias" in parts:
            y += parts["bias"].astype(self.dtype)
        if "lora_A" in parts:
            down = gathered(parts["lora_A"].astype(self.dtype), "rank", self.axes[1])
            up = gathered(parts["lora_B"].astype(self.dtype), self.axes[0], "rank")
            y += linear(linear(x, down) * self.lora_scale, up)
        outputs = "" if self.axes[0] == "hidden" else self.axes[0]
        y_RTO = constrain(y.reshape(*x_RTI.shape[:2], -1), self.mesh, "rows", "tokens", outputs)
        return costly(y_RTO, self.dtype)


class Layer(nnx.Module):
    """The parts of the spec's blocks. It holds stacked tensors, and a scan slices it."""

    def __init__(self, architecture: Architecture, params: Params, mesh: Mesh) -> None:
        spec, tensors = architecture.spec, architecture.tensors
        self.modules: Any = nnx.Dict()
        for part, kind in spec.parts().items():
            by_role: Params = {
                t.role: params[name] for name, t in tensors.items() if t.part == part
            }
            self.modules[part] = (
                Projection(by_role, kind, architecture, mesh)
                if isinstance(kind, Linear)
                else RMSNorm(by_role["norm"], spec.norm_epsilon)
            )


class Decoder(nnx.Module):
    """Tokens to hidden states. The heads are apart, so that they run only where needed.

    The scan over layers copies each weight out of its stack, which costs as much as multiplying a
    few tokens. Given the layers from `unstack`, it switches among their projections instead.
    Unrolling the layers would do the same, and take four times as long to compile.
    """

    def __init__(
        self, architecture: Architecture, params: Params, mesh: Mesh, layers: Sequence[Params] = ()
    ) -> None:
        self.architecture, self.mesh = architecture, mesh
        self.embedding = nnx.Param(params["embed_tokens.weight"])
        self.head = nnx.Param(params.get("lm_head.weight", params["embed_tokens.weight"]))
        self.layers = Layer(architecture, params, mesh)
        self.unstacked = nnx.List([Layer(architecture, layer, mesh) for layer in layers])
        self.norm = RMSNorm(params["norm.weight"], architecture.spec.norm_epsilon)

    def head_weight(self) -> jax.Array:
        """Give the output matrix, [vocabulary, D], ready to multiply by."""
        cast = self.head[...].astype(self.architecture.dtype)
        return constrain(cast, self.mesh, "vocabulary", "hidden", whole=["fsdp"])

    def __call__(
        self,
        tokens_RT: jax.Array,
        rotation: Rotation,
        attend: Attend,
        rematerialize: bool = False,
    ) -> jax.Array:
        """Return the hidden states after each loop: [K, R, T, D]."""
        spec = self.architecture.spec
        windows_L = np.array([window or NO_WINDOW for window in spec.windows], np.int32)

        def run_layer(h_RTD: jax.Array, inputs: tuple[Layer, jax.Array, jax.Array]) -> Any:
            layer, depth, window = inputs
            modules = dict(layer.modules)
            for part, module in modules.items():
                if self.unstacked and isinstance(module, Projection):
                    choices = [other.modules[part] for other in self.unstacked]
                    modules[part] = partial(jax.lax.switch, depth % spec.layers, choices)
            context = Context(rotation, partial(attend, depth, window))
            for block in spec.blocks:
                h_RTD += block(modules, h_RTD, context)
            return h_RTD, None

        # Cheap values are always recomputed. Gathered weights are too, or all layers' would stay.
        names = [ALWAYS_KEPT] if rematerialize else [ALWAYS_KEPT, COSTLY]
        kept = jax.checkpoint_policies.save_only_these_names(*names)
        scanned = jax.checkpoint(run_layer, prevent_cse=False, policy=kept)

        # The lookup stays in the master type, where a frequent token's gradient can add up.
        embedded = look_up(self.embedding[...], tokens_RT.ravel()).reshape(*tokens_RT.shape, -1)
        embedded = constrain(
            embedded.astype(self.architecture.backend.carried), self.mesh, "", "", "hidden"
        )
        h_RTD = constrain(embedded, self.mesh, "rows")
        # Loops are unrolled: JAX would lift every layer's gathered weights out of an outer scan.
        hidden = []
        for depths_L in np.arange(spec.loops * spec.layers, dtype=np.int32).reshape(spec.loops, -1):
            h_RTD, _ = jax.lax.scan(scanned, h_RTD, (self.layers, depths_L, windows_L))
            hidden.append(h_RTD := self.norm(h_RTD))
        return jnp.stack(hidden)


def unstack(architecture: Architecture, params: Params, mesh: Mesh) -> tuple[Params, list[Params]]:
    """Copy each layer's tensors into a dictionary of its own, and gather all along `fsdp`."""
    stacks = {
        name: array for name, array in params.items() if architecture.tensors[name].is_stacked
    }
    layers = [_gathered(architecture, mesh, stacks, n) for n in range(architecture.spec.layers)]
    if mesh.shape["fsdp"] > 1:
        others = {name: array for name, array in params.items() if name not in stacks}
        params = params | _gathered(architecture, mesh, others, None)
    return params, layers


@partial(jax.jit, static_argnums=(0, 1))
def _gathered(architecture: Architecture, mesh: Mesh, params: Params, layer: int | None) -> Params:
    def one(name: str, array: jax.Array) -> jax.Array:
        axes = architecture.tensors[name].axes
        array, axes = (array, axes) if layer is None else (array[layer], axes[1:])
        return constrain(array, mesh, *axes, whole=["fsdp"])

    return {name: one(name, array) for name, array in params.items()}


def scalar_head(params: Params, name: str, hidden: jax.Array) -> jax.Array:
    """Apply the value head or the exit gate, in float32."""
    weight, bias = (params[f"{name}.{part}"].astype(jnp.float32) for part in ("weight", "bias"))
    return (linear(hidden.astype(jnp.float32), weight) + bias)[..., 0]
