"""The one decoder. Axes: K loops, R rows, T tokens, D hidden features.

Whatever ties tokens together is passed in, because the learner's packed rows and the engine's cache
differ only there.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh

from grpojax.models.blocks.block import Context
from grpojax.models.modules import ExpertMlps, Layer, Projection, RMSNorm
from grpojax.models.ops.delta_rule import Inputs
from grpojax.models.ops.lookup import look_up
from grpojax.models.ops.products import OFFLOADED, keeping, linear
from grpojax.models.ops.rope import Rotation
from grpojax.models.routing import Replay, Routing
from grpojax.models.sharding import constrain
from grpojax.models.tensors import Architecture, Params

Attend = Callable[[jax.Array, jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]
"""(depth, window, q, k, v) → attention's output. `depth` counts its layers through all loops."""

NO_WINDOW = 2**30


class Recurrence(Protocol):
    """Gated DeltaNet's two steps along a sequence. `depth` counts the layers that have them."""

    def convolve(self, depth: Any, x_RTD: jax.Array, taps_DW: jax.Array) -> jax.Array:
        """Mix each token's features with those of the few before it."""

    def remember(self, depth: Any, tokens: Inputs) -> jax.Array:
        """Apply the delta rule."""


class Decoded(NamedTuple):
    """The hidden states after each loop, and what any routers did in each layer."""

    hidden_KRTD: jax.Array
    routing: Routing | None


class Decoder(nnx.Module):
    """Tokens to hidden states. The heads are apart, so that they run only where needed.

    The scan over layers copies each weight out of its stack, which costs as much as multiplying a
    few tokens. Given `layers`, the parameters are from `unstack`, and it switches among any layers'
    projections instead. Unrolling the layers would take four times as long to compile. Experts that
    get no gradient, and need no gathering, are read from their stacks in place.
    """

    def __init__(
        self,
        architecture: Architecture,
        params: Params,
        mesh: Mesh,
        layers: Sequence[Params] | None = None,
        samples: bool = False,
    ) -> None:
        self.architecture, self.mesh = architecture, mesh
        spec = architecture.spec
        is_whole = layers is not None or architecture.whole_base or mesh.shape["fsdp"] == 1
        stays = (samples or architecture.base_is_frozen) and is_whole and mesh.shape["tensor"] == 1
        in_place = {
            n: x for n, x in params.items() if stays and architecture.tensors[n].holds_experts
        }
        self.embedding = nnx.Param(params["embed_tokens.weight"])
        self.head = nnx.Param(params.get("lm_head.weight", params["embed_tokens.weight"]))
        self.layers = Layer(architecture, {n: params[n] for n in params if n not in in_place}, mesh)
        self.in_place = Layer(architecture, in_place, mesh)
        self.unstacked = nnx.List([Layer(architecture, layer, mesh) for layer in layers or ()])
        self.norm = RMSNorm(params["norm.weight"], spec.norm_epsilon, spec.norm_offset)

    def head_weight(self) -> jax.Array:
        """Give the output matrix, [vocabulary, D], ready to multiply by."""
        cast = self.head[...].astype(self.architecture.dtype)
        return constrain(cast, self.mesh, "vocabulary", "hidden", whole=["fsdp"])

    def __call__(
        self,
        tokens_RT: jax.Array,
        rotation: Rotation,
        attend: Attend,
        recurrence: Recurrence,
        replay: Replay | None = None,
        kept: Sequence[str] = (),
        experts_by_kernel: bool = False,
    ) -> Decoded:
        """Run all layers. One turn of the scan is one repeat of the spec's pattern.

        The backward pass computes each layer again, but for what is `kept`: some of the names in
        `ops.products`, or those of projections.
        """
        spec, period = self.architecture.spec, len(self.architecture.spec.pattern)
        counted, forced = replay or Replay(jnp.ones(tokens_RT.shape, bool))

        def run_layer(place: int, h_RTD: jax.Array, inputs: tuple[Any, ...]) -> Any:
            layer, depth, window, rope = inputs
            h_RTD = checkpoint_name(h_RTD, OFFLOADED)
            modules = self._modules(layer, depth, place, experts_by_kernel)
            routed, recurrent = [], depth * (period - 1) + place

            def route(chances_RTE: jax.Array) -> jax.Array:
                assert spec.experts
                own = None if forced is None else forced[:, :, depth * period + place]
                given = Replay(counted, own)
                routed.append(Routing.of(chances_RTE, spec.experts.choices, given, self.mesh))
                return routed[0].chosen

            context = Context(
                spec.ropes.pick(rotation, rope),
                partial(attend, depth, window),
                route,
                partial(recurrence.convolve, recurrent),
                lambda *tokens: recurrence.remember(recurrent, Inputs(*tokens)),
            )
            for block in spec.pattern[place]:
                y_RTD = block(modules, h_RTD, context)
                h_RTD += y_RTD if spec.residual_scale == 1 else y_RTD * spec.residual_scale
            return h_RTD, routed[0] if routed else None

        # Cheap values are always recomputed. Gathered weights are too, or all layers' would stay.
        policy = keeping(kept)

        def run_pattern(h_RTD: jax.Array, inputs: tuple[Any, ...]) -> Any:
            routed = []
            for place in range(period):
                # Within one turn, only a barrier keeps XLA from recomputing all layers at once.
                run = jax.checkpoint(
                    partial(run_layer, place), prevent_cse=period > 1, policy=policy
                )
                h_RTD, routing = run(h_RTD, inputs)
                routed.append(routing)
            return h_RTD, jax.tree.map(lambda *each: jnp.stack(each), *routed)

        windows = np.array([window or NO_WINDOW for window in spec.windows], np.int32)
        h_RTD, hidden = self._embedded(tokens_RT), []
        # Loops are unrolled: JAX would lift every layer's gathered weights out of an outer scan.
        for depths in np.arange(spec.loops * spec.repeats, dtype=np.int32).reshape(spec.loops, -1):
            inputs = self.layers, depths, windows, np.array(spec.ropes.of_layers, np.int32)
            h_RTD, routing = jax.lax.scan(run_pattern, h_RTD, inputs)
            hidden.append(h_RTD := self.norm(h_RTD))
        by_layer = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), routing)
        return Decoded(jnp.stack(hidden), by_layer)

    def _embedded(self, tokens_RT: jax.Array) -> jax.Array:
        # The lookup stays in the master type, where a frequent token's gradient can add up.
        embedded = look_up(self.embedding[...], tokens_RT.ravel()).reshape(*tokens_RT.shape, -1)
        embedded = embedded.astype(self.architecture.numerics.carried)
        if (scale := self.architecture.spec.embedding_scale) != 1:
            embedded *= scale
        return constrain(constrain(embedded, self.mesh, "", "", "hidden"), self.mesh, "rows")

    def _modules(
        self, layer: Layer, depth: jax.Array, place: int, by_kernel: bool
    ) -> dict[str, Any]:
        """Give the parts of the layer at `place` in the pattern, by their names within it."""
        spec, modules = self.architecture.spec, dict(layer.modules)
        for part, module in modules.items():
            if self.unstacked and isinstance(module, Projection):
                choices = [other.modules[part] for other in self.unstacked]
                modules[part] = partial(jax.lax.switch, depth % spec.repeats, choices)
            elif isinstance(module, ExpertMlps):
                modules[part] = partial(module, by_kernel=by_kernel)
        for part, module in self.in_place.modules.items():
            modules[part] = partial(module, by_kernel=by_kernel, layer=depth)
        return {name: modules[spec.part_name(place, name)] for name in spec.parts_at(place)}


def unstack(architecture: Architecture, params: Params, mesh: Mesh) -> tuple[Params, list[Params]]:
    """Gather all along `fsdp`. On CPUs, copy each layer's tensors, but for experts, apart.

    A GPU reads a layer where it lies in its stack, and is slow to switch among copies.
    """
    tensors, on_cpus = architecture.tensors, architecture.numerics.on_cpus
    stacks = {
        name: array
        for name, array in params.items()
        if on_cpus and tensors[name].is_stacked and not tensors[name].holds_experts
    }
    repeats = architecture.spec.repeats if on_cpus else 0
    layers = [_gathered(architecture, mesh, stacks, n) for n in range(repeats)]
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
    """Apply the value head, the exit gate or a classifier's head, in float32."""
    result = linear(hidden.astype(jnp.float32), params[f"{name}.weight"].astype(jnp.float32))
    if f"{name}.bias" in params:
        result += params[f"{name}.bias"].astype(jnp.float32)
    return result[..., 0]
