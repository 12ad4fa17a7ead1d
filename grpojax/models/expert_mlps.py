"""A layer's experts with their weights. Axes: R rows, T tokens, K choices, E experts."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, PartitionSpec

from grpojax.models.ops.experts import Activation, Blocking, swiglu, through_experts
from grpojax.models.sharding import MESH_AXES, constrain
from grpojax.models.tensors import Architecture, Params

_ROLES = "gate_up", "down"


class ExpertMlps(nnx.Module):
    """Each device along `tensor` holds some experts, and computes only their tokens.

    With a `layer`, the tensors are still the whole stacks, and are read where they lie. Adapters
    are added to the matrices before those are multiplied by, as in PEFT and in the engines.
    """

    def __init__(self, by_role: Params, architecture: Architecture, mesh: Mesh) -> None:
        self.parts = nnx.Dict({role: nnx.Param(array) for role, array in by_role.items()})
        self.architecture, self.mesh = architecture, mesh

    def __call__(
        self,
        x_RTD: jax.Array,
        *choice_RTK: jax.Array,
        by_kernel: bool,
        layer: Any = None,
        activation: Activation = swiglu,
        bias: jax.Array | None = None,
    ) -> jax.Array:
        architecture, spec, mesh = self.architecture, self.architecture.spec.experts, self.mesh
        assert spec
        own, (_, tokens, hidden) = spec.count // mesh.shape["tensor"], x_RTD.shape
        held = {role: part[...] for role, part in self.parts.items()}
        matrices = [held[role].astype(architecture.dtype) for role in _ROLES]
        adapters = [
            _by_expert(held[f"{role}_A"], held[f"{role}_B"], spec.count, architecture.dtype)
            for role in _ROLES
            if f"{role}_A" in held
        ]
        learn = bool(adapters) or not architecture.base_is_frozen
        numerics = architecture.numerics
        sizes = Blocking(tokens, spec.choices, own, numerics, learn, by_kernel, activation)
        # Left to gather them itself, XLA would sum their whole gradients on every device.
        is_whole = layer is not None or architecture.whole_base
        gathers = not is_whole and not any(len(x) % mesh.size for x in matrices)

        def local(x: Any, chosen: Any, weights: Any, first: Any, small: Any, *parts: Any) -> Any:
            if gathers:
                x, parts = (x, parts) if adapters else _gradients_together(x, parts)
                parts = jax.lax.all_gather(parts, "fsdp", tiled=True)
            gate_up, down = parts
            stacks = [
                gate_up.reshape(-1, 2 * spec.size, hidden),
                down.reshape(-1, hidden, spec.size),
            ]
            own_adapters, own_bias = small
            for n, (a, b) in enumerate(own_adapters):
                assert architecture.lora
                stacks[n] = _adapted(stacks[n], a, b, architecture.lora.scale)
            chosen -= own * jax.lax.axis_index("tensor")
            y = through_experts(sizes, x[0], chosen[0], weights[0], *stacks, first, *own_bias)
            return y[None, None]

        rows, shared_out = PartitionSpec(MESH_AXES["rows"]), PartitionSpec("tensor")
        experts = PartitionSpec(MESH_AXES["expert_rows"]) if gathers else shared_out
        if layer is not None:
            experts = PartitionSpec(None, "tensor")
        split: Any = jax.shard_map(
            local,
            mesh=mesh,
            in_specs=(rows, rows, rows, PartitionSpec(), shared_out, experts, experts),
            out_specs=PartitionSpec("tensor", MESH_AXES["rows"]),
            check_vma=False,
        )
        first = jnp.int32(0 if layer is None else layer * own)
        small = adapters, [] if bias is None else [bias]
        return constrain(split(x_RTD, *choice_RTK, first, small, *matrices).sum(0), mesh, "rows")


def merged(rows: jax.Array, a: jax.Array, b: jax.Array, scale: float) -> jax.Array:
    """Add their adapters to the rows of all a layer's experts, in the type of those."""
    experts = len(rows) // len(b)
    factors = _by_expert(a, b, experts, rows.dtype)
    return _adapted(rows.reshape(experts, len(b), -1), *factors, scale).reshape(rows.shape)


def _by_expert(a: jax.Array, b: jax.Array, experts: int, dtype: Any) -> tuple[jax.Array, jax.Array]:
    """Cut PEFT's A [E × rank, inputs] and B [outputs, rank × E] into each expert's own."""
    a, b = a.astype(dtype), b.astype(dtype)
    return a.reshape(experts, -1, a.shape[1]), jnp.moveaxis(b.reshape(len(b), -1, experts), 2, 0)


def _adapted(matrices: jax.Array, a: jax.Array, b: jax.Array, scale: float) -> jax.Array:
    """Give each expert's W + scale × B A."""
    precision = "highest" if matrices.dtype == jnp.float32 else None
    return matrices + jnp.matmul(scale * b, a, precision=precision)


@jax.custom_vjp
def _gradients_together(*inputs: Any) -> Any:
    """Have the backward pass finish all these gradients before it goes on.

    XLA then schedules the scattering of the experts' gradients beside their own products, and not
    at the end of the layer, when no work is left to hide it.
    """
    return inputs


_gradients_together.defvjp(
    lambda *inputs: (inputs, None), lambda _, gradients: jax.lax.optimization_barrier(gradients)
)
