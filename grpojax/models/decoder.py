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
from grpojax.models.blocks.per_layer import LayerScale
from grpojax.models.expert_mlps import ExpertMlps
from grpojax.models.images import Images
from grpojax.models.modules import Layer, LayerInputs, Projection, RMSNorm, embedded
from grpojax.models.ops.delta_rule import Inputs
from grpojax.models.ops.products import OFFLOADED, keeping, linear
from grpojax.models.ops.rope import Rotation
from grpojax.models.routing import Replay, Routing
from grpojax.models.sharding import constrain
from grpojax.models.spec import Spec
from grpojax.models.stacks import Stack, Stage
from grpojax.models.tensors import Architecture, Params

Attend = Callable[..., jax.Array]
"""(depth, window, q, k, v, and perhaps sinks) → attention's output.

`depth` counts the layers that make keys of this shape, through all loops. A layer that reuses
another's keys and values comes with those again, and with that layer's depth.
"""

NO_WINDOW = 2**30
_Shared = dict[str, Any]
"""A depth, keys and values, by the name under which an earlier stage's layer shared them."""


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
        has_gradient = architecture.adapts_experts or not (samples or architecture.base_is_frozen)
        stays = is_whole and not has_gradient
        in_place = {
            n: x for n, x in params.items() if stays and architecture.tensors[n].holds_experts
        }
        self.embedding = nnx.Param(params["embed_tokens.weight"])
        self.head = nnx.Param(params.get("lm_head.weight", params["embed_tokens.weight"]))
        self.stages: Any = nnx.List()
        for stage in spec.stages:
            parts = {stack.prefix + name for stack in stage for name in stack.parts()}
            names = (n for n in params if architecture.tensors[n].part in parts)
            own = {name: params[name] for name in names if name not in in_place}
            self.stages.append(Layer(architecture, own, mesh))
        self.in_place = Layer(architecture, in_place, mesh)
        self.unstacked = nnx.List([Layer(architecture, layer, mesh) for layer in layers or ()])
        self.norm = RMSNorm(params["norm.weight"], spec.norm_epsilon, spec.norm_offset)
        self.layer_inputs = LayerInputs(architecture, params, mesh) if spec.layer_input else None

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
        images: Images | None = None,
    ) -> Decoded:
        """Run all layers. One turn of a stage's scan runs a layer of each of its stacks.

        The backward pass computes each layer again, but for what is `kept`: some of the names in
        `ops.products`, or those of projections.
        """
        spec = self.architecture.spec
        counted, forced = replay or Replay(jnp.ones(tokens_RT.shape, bool))

        def run_layer(stack: Stack, shared: _Shared, h_RTD: jax.Array, inputs: Any) -> Any:
            layer, turn, (window, rope, layer_input) = inputs
            h_RTD = checkpoint_name(h_RTD, OFFLOADED)
            modules = self._modules(layer, turn, stack, experts_by_kernel)
            depth, routed, made = _depth(spec, stack, turn), [], {}

            def attended(q: jax.Array, *kv: jax.Array) -> jax.Array:
                attention = stack.attention
                assert attention
                at, *own = shared[attention.shares] if attention.reuses else (depth, *kv)
                if attention.shares and not attention.reuses:
                    made[attention.shares] = at, *own
                return attend(at, window, q, *own)

            def route(chances_RTE: jax.Array, ranking_RTE: jax.Array | None = None) -> jax.Array:
                assert spec.experts
                number = turn * stack.layers.step + stack.layers.start
                own = None if forced is None else forced[:, :, number]
                choices, given = spec.experts.choices, Replay(counted, own)
                routed.append(Routing.of(chances_RTE, choices, given, self.mesh, ranking_RTE))
                return routed[0].chosen

            context = Context(
                spec.ropes.pick(rotation, rope),
                attended,
                route,
                partial(recurrence.convolve, depth),
                lambda *tokens: recurrence.remember(depth, Inputs(*tokens)),
                layer_input,
            )
            for block in stack.blocks:
                y_RTD = block(modules, h_RTD, context)
                if isinstance(block, LayerScale):
                    h_RTD = y_RTD
                else:
                    h_RTD += y_RTD if spec.residual_scale == 1 else y_RTD * spec.residual_scale
            if images:
                h_RTD = images.deepened(h_RTD, turn * stack.layers.step + stack.layers.start)
            return h_RTD, routed, made

        # Cheap values are always recomputed. Gathered weights are too, or all layers' would stay.
        policy = keeping(kept)

        def run_turn(stage: Stage, shared: _Shared, h_RTD: jax.Array, inputs: Any) -> Any:
            layer, turn, by_stack = inputs
            routed, made = list[Routing](), _Shared()
            for stack, own in zip(stage, by_stack, strict=True):
                # Within one turn, only a barrier keeps XLA from recomputing all layers at once.
                run = jax.checkpoint(
                    partial(run_layer, stack, shared), prevent_cse=len(stage) > 1, policy=policy
                )
                h_RTD, routing, more = run(h_RTD, (layer, turn, own))
                routed, made = routed + routing, made | more
            return h_RTD, (_joined(jnp.stack, routed), made)

        h_RTD, hidden = self._embedded(tokens_RT), []
        if images:
            h_RTD = images.placed(h_RTD)
        by_layer = self.layer_inputs(tokens_RT, h_RTD) if self.layer_inputs else None
        # Loops are unrolled: JAX would lift every layer's gathered weights out of an outer scan.
        for loop in range(spec.loops):
            routed, shared = [], _Shared()
            for stage, layers in zip(spec.stages, self.stages, strict=True):
                count = len(stage[0].layers)
                turns = np.arange(loop * count, (loop + 1) * count, dtype=np.int32)
                inputs = layers, turns, [_inputs_of(spec, stack, by_layer) for stack in stage]
                run = partial(run_turn, stage, shared)
                h_RTD, (routing, made) = jax.lax.scan(run, h_RTD, inputs)
                shared = shared | jax.tree.map(lambda by_turn: by_turn[-1], made)
                if routing:
                    routed.append(jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), routing))
            hidden.append(h_RTD := self.norm(h_RTD))
        return Decoded(jnp.stack(hidden), _joined(jnp.concatenate, routed))

    def _embedded(self, tokens_RT: jax.Array) -> jax.Array:
        dtype, scale = self.architecture.numerics.carried, self.architecture.spec.embedding_scale
        return embedded(self.embedding[...], tokens_RT, dtype, scale, self.mesh)

    def _modules(
        self, layer: Layer, turn: jax.Array, stack: Stack, by_kernel: bool
    ) -> dict[str, Any]:
        """Give the parts of a stack's layer, by their names within it."""
        modules, count = dict(layer.modules), len(stack.layers)
        for part, module in modules.items():
            if self.unstacked and isinstance(module, Projection):
                choices = [other.modules[part] for other in self.unstacked[:count]]
                modules[part] = partial(jax.lax.switch, turn % count, choices)
            elif isinstance(module, ExpertMlps):
                modules[part] = partial(module, by_kernel=by_kernel)
        for part, module in self.in_place.modules.items():
            modules[part] = partial(module, by_kernel=by_kernel, layer=turn)
        return {name: modules[stack.prefix + name] for name in stack.parts()}


def _depth(spec: Spec, stack: Stack, turn: jax.Array) -> jax.Array:
    """Number a stack's layer among those with keys of the same shape, or among those with none."""
    alike = [other for other in spec.stacks if spec.key_shape(other) == spec.key_shape(stack)]
    each_turn = sum(other.layers.stop == stack.layers.stop for other in alike)
    return turn * each_turn + sum(n < stack.layers[0] for other in alike for n in other.layers)


def _inputs_of(spec: Spec, stack: Stack, by_layer: jax.Array | None) -> tuple[Any, ...]:
    """Give each layer's window, rope and any own embeddings. The first two serve attention."""
    attending = sorted(n for other in spec.stacks if other.attention for n in other.layers)
    own = np.searchsorted(attending, stack.layers)
    windows = np.array([window or NO_WINDOW for window in spec.windows], np.int32)
    layers = slice(stack.layers.start, stack.layers.stop, stack.layers.step)
    inputs = None if by_layer is None else by_layer[layers]
    return windows[own], np.array(spec.ropes.of_layers, np.int32)[own], inputs


def _joined(join: Callable[..., jax.Array], routed: Sequence[Routing]) -> Routing | None:
    return jax.tree.map(lambda *each: join(each), *routed) if routed else None


def unstack(architecture: Architecture, params: Params, mesh: Mesh) -> tuple[Params, list[Params]]:
    """Gather all along `fsdp`. On CPUs, copy each layer's tensors, but for experts, apart.

    A GPU reads a layer where it lies in its stack, and is slow to switch among copies.
    """
    tensors, on_cpus = architecture.tensors, architecture.numerics.on_cpus
    text = {name: array for name, array in params.items() if tensors[name].role != "tower"}
    stacks = {
        name: array
        for name, array in text.items()
        if on_cpus and tensors[name].is_stacked and not tensors[name].holds_experts
    }
    layers = [
        _gathered(architecture, mesh, {name: x for name, x in stacks.items() if n < len(x)}, n)
        for n in range(max(map(len, stacks.values()), default=0))
    ]
    if mesh.shape["fsdp"] > 1:
        others = {name: array for name, array in text.items() if name not in stacks}
        params = params | _gathered(architecture, mesh, others, None)
    return params, layers


@partial(jax.jit, static_argnums=(0, 1))
def _gathered(architecture: Architecture, mesh: Mesh, params: Params, layer: int | None) -> Params:
    def one(name: str, array: jax.Array) -> jax.Array:
        axes = architecture.tensors[name].axes
        array, axes = (array, axes) if layer is None else (array[layer], axes[1:])
        return constrain(array, mesh, *axes, whole=["fsdp"])

    return {name: one(name, array) for name, array in params.items()}


def capped(logits: jax.Array, cap: float | None) -> jax.Array:
    """Apply the spec's `logit_cap`."""
    return cap * jnp.tanh(logits / cap) if cap else logits


def scalar_head(params: Params, name: str, hidden: jax.Array) -> jax.Array:
    """Apply the value head, the exit gate or a classifier's head, in float32."""
    result = linear(hidden.astype(jnp.float32), params[f"{name}.weight"].astype(jnp.float32))
    if f"{name}.bias" in params:
        result += params[f"{name}.bias"].astype(jnp.float32)
    return result[..., 0]
