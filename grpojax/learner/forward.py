"""The forward pass over a micro-batch: log-probabilities, entropies and values.

Axes: K loops, R packed rows, T slots (the places of a row in which tokens are scored), D hidden.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jax.sharding import Mesh, PartitionSpec

from grpojax.learner.expert_metrics import routing_sums
from grpojax.learner.head import Head, Part, Readout
from grpojax.learner.packing import Microbatch
from grpojax.models.decoder import Decoder, scalar_head
from grpojax.models.ops.attention import PackedMask, packed_attention
from grpojax.models.ops.delta_rule import Inputs, packed_convolution, packed_delta_rule
from grpojax.models.ops.fused_attention import fused_attention
from grpojax.models.ops.kernels import PLAIN, Kernels
from grpojax.models.ops.lookup import look_up
from grpojax.models.ops.products import COSTLY
from grpojax.models.routing import Replay, Routing
from grpojax.models.sharding import MESH_AXES, constrain, partition
from grpojax.models.tensors import Architecture, Params


class Scores(NamedTuple):
    """What the model says of each slot. K is 1 unless every loop is scored."""

    logprobs_KRT: jax.Array
    entropy_RT: jax.Array
    values_RT: jax.Array | None
    gates_KRT: jax.Array | None


Summed = tuple[jax.Array, dict[str, jax.Array]]
SlotLoss = Callable[[Scores, Part], Summed]
"""From the scores of some slots to their loss, and sums for the log."""
_Extras = tuple[jax.Array | None, jax.Array | None]


@dataclass(frozen=True)
class ForwardPass:
    """How a run turns parameters and a micro-batch into scores."""

    architecture: Architecture
    mesh: Mesh
    temperature: float = 1.0
    kernels: Kernels = PLAIN
    rematerialize: bool = False
    every_loop: bool = False
    entropy_gradient: bool = False
    block: int = 64
    router_aux_coef: float = 0.0
    spared: tuple[str, ...] = ()
    """The projections whose results are kept although layers are rematerialized."""

    def __call__(self, params: Params, batch: Microbatch) -> Scores:
        """Score a micro-batch. This cannot be differentiated; `loss` can."""
        head, _, extras, _ = self._below_head(params, batch)
        return _scores(head.read(), extras)

    def loss(
        self, params: Params, batch: Microbatch, loss: SlotLoss, by_token: bool, share: jax.Array
    ) -> Summed:
        """Give a number that has the gradient of `loss`, though not its value, and `loss`'s sums.

        If each token's term depends on that token alone, the logits are computed only once.
        `share` is this micro-batch's part of the update, by which any balancing loss counts.
        """
        head, inputs, extras, routing = self._below_head(params, batch)

        def loss_of(readout: Readout, part: Part) -> jax.Array:
            return loss(_scores(readout, part(jax.lax.stop_gradient(extras))), part)[0]

        if self.architecture.classifier:  # It has no head over the vocabulary.
            zeros = jnp.zeros(inputs[0].shape[:3])
            readout, gradients = Readout(zeros, zeros), jax.tree.map(jnp.zeros_like, inputs)
        else:
            slopes = jax.grad(loss_of)
            whole = None if by_token else slopes(head.read(), _whole)
            readout, gradients = head.differentiate(
                slopes if by_token else lambda _, part: part(whole), self.entropy_gradient
            )
        total, sums = loss(_scores(readout, extras), _whole)
        if routing:
            total += self.router_aux_coef * share * routing.balance_loss()
            sums |= routing_sums(routing, sums["tokens"])
        # `total` reaches heads of one number and routers alone. Each x · d has the gradient d.
        return total + sum((x * d).sum() for x, d in zip(inputs, gradients, strict=True)), sums

    def _below_head(
        self, params: Params, batch: Microbatch
    ) -> tuple[Head, tuple[jax.Array, jax.Array], _Extras, Routing | None]:
        """Give the head, its hidden states and weight, the values and gates, and the routing."""
        decoder = Decoder(self.architecture, params, self.mesh)
        spec, position = self.architecture.spec, batch.who.position
        is_token = (position > 0) | (jnp.roll(position, -1, axis=1) > 0)
        hidden_KRTD, routing = decoder(
            batch.tokens,
            spec.ropes.rotation(position),
            partial(self._attend, batch),
            _InRows(batch.who, self.mesh, bool(self.kernels.delta_rule)),
            Replay(is_token, batch.routes),
            self.spared if self.rematerialize else [COSTLY],
            bool(self.kernels.experts),
        )
        hidden_KRTD = hidden_KRTD if self.every_loop else hidden_KRTD[-1:]
        hidden_KRTD = jax.vmap(jax.vmap(look_up), (0, None))(hidden_KRTD, batch.source)
        hidden_KRTD = constrain(hidden_KRTD, self.mesh, "loops", "rows")
        values = gates = None
        if "value_head.weight" in params:  # A reference has none.
            values = scalar_head(params, "value_head", hidden_KRTD[-1])
        elif self.architecture.classifier:
            values = scalar_head(params, "score", hidden_KRTD[-1])
        if self.every_loop and self.architecture.spec.looped:
            gates = jax.nn.sigmoid(scalar_head(params, "early_exit_gate", hidden_KRTD))
        head = Head(
            jax.lax.stop_gradient(hidden_KRTD),
            jax.lax.stop_gradient(decoder.head_weight()),
            targets_RT=batch.target,
            slots=batch.used.sum(axis=1).max(),
            chunk=self.architecture.numerics.head_chunk(batch.target.shape[1]),
            temperature=self.temperature * spec.logit_divisor,
            mesh=self.mesh,
            sets=batch.sets,
        )
        inputs = hidden_KRTD, decoder.head[...]
        return head, inputs, (values, gates), routing and routing.over_rows()

    def _attend(self, batch: Microbatch, _: Any, window: Any, *qkv: jax.Array) -> Any:
        """Attend on each device's own row and heads."""
        attention, mask = partial(packed_attention, block=self.block), batch.who
        if kernel := self.kernels.attention:
            attention, mask = partial(fused_attention, kernel=kernel), batch.tiles
        heads = PartitionSpec(MESH_AXES["rows"], None, "tensor")
        return _on_each_device(attention, self.mesh, heads, qkv, mask, window)


class _InRows(NamedTuple):
    """The recurrence over packed rows. Devices share the heads if they divide evenly."""

    who: PackedMask
    mesh: Mesh
    by_kernel: bool

    def convolve(self, depth: Any, x_RTD: jax.Array, taps_DW: jax.Array) -> jax.Array:
        y_RTD = jax.vmap(packed_convolution, (0, None, 0))(x_RTD, taps_DW, self.who)
        # XLA would lay it out by features, for the split that follows, and transpose much else.
        return with_layout_constraint(y_RTD, Layout((0, 1, 2)))

    def remember(self, depth: Any, tokens: Inputs) -> jax.Array:
        heads = partition(("rows", "tokens", "heads"), tokens.g.shape, self.mesh.shape)
        rule = partial(packed_delta_rule, by_kernel=self.by_kernel)
        return _on_each_device(rule, self.mesh, heads, [tokens], self.who)


def _on_each_device(
    function: Callable[..., jax.Array],
    mesh: Mesh,
    heads: PartitionSpec,
    by_head: Sequence[Any],
    by_row: Any,
    *shared: jax.Array,
) -> jax.Array:
    """Call `function(*by_head, by_row, *shared)` on each device's row and heads."""

    def local(*inputs: Any) -> jax.Array:
        own, whole = jax.tree.map(lambda x: x[0], inputs[:2])
        return function(*own, whole, *inputs[2])[None]

    places = heads, PartitionSpec(MESH_AXES["rows"]), PartitionSpec()
    split = jax.shard_map(local, mesh=mesh, in_specs=places, out_specs=heads, check_vma=False)
    return split(by_head, by_row, shared)


def _scores(readout: Readout, extras: _Extras) -> Scores:
    return Scores(readout.logprobs, readout.entropy[-1], *extras)


def _whole(tree: Any) -> Any:
    return tree
