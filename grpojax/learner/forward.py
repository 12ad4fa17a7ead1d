"""The forward pass over a micro-batch: log-probabilities, entropies and values.

Axes: K loops, R packed rows, T slots (the places of a row in which tokens are scored), D hidden.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jax.sharding import Mesh, PartitionSpec

from grpojax.learner.expert_metrics import routing_sums
from grpojax.learner.head import Head, Part, Readout
from grpojax.learner.packing import Microbatch
from grpojax.learner.split_rows import BY_ROWS, RowSplit
from grpojax.models.decoder import Decoder, scalar_head
from grpojax.models.ops.attention import PackedMask, packed_attention
from grpojax.models.ops.delta_rule import Inputs, packed_convolution, packed_delta_rule
from grpojax.models.ops.fused_attention import fused_attention
from grpojax.models.ops.kernels import PLAIN, WIDEST_HEAD, Kernels
from grpojax.models.ops.lookup import look_up
from grpojax.models.ops.products import ATTENDED, COSTLY, OFFLOADED
from grpojax.models.ops.tiles import Kernel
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
Rematerialize = bool | Literal["fully", "offload"]
"""As in `train.rematerialize`, where `partly` is true with some projections `spared`."""
_Extras = tuple[jax.Array | None, jax.Array | None]


@dataclass(frozen=True)
class ForwardPass:
    """How a run turns parameters and a micro-batch into scores."""

    architecture: Architecture
    mesh: Mesh
    temperature: float = 1.0
    kernels: Kernels = PLAIN
    rematerialize: Rematerialize = False
    every_loop: bool = False
    entropy_gradient: bool = False
    block: int = 64
    router_aux_coef: float = 0.0
    spared: tuple[str, ...] = ()
    """The projections whose results are kept although layers are rematerialized."""
    context: int = 1
    """The devices that share each row, of those along the mesh's `fsdp` axis."""

    @property
    def _split(self) -> RowSplit:
        return RowSplit(self.mesh, self.context)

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
            zeros = jnp.zeros((len(inputs[0]), *batch.used.shape))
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
        spec, position, split = self.architecture.spec, batch.who.position, self._split
        is_token = (position > 0) | (jnp.roll(position, -1, axis=1) > 0)
        hidden_KRTD, routing = decoder(
            split.cut(batch.tokens),
            spec.ropes.rotation(split.cut(position), batch.images and batch.images.shifts),
            partial(self._attend, batch),
            _InRows(batch.who, split, bool(self.kernels.delta_rule)),
            split.cut(Replay(is_token, batch.routes)),
            self._kept(),
            bool(self.kernels.experts),
            batch.images,
        )
        hidden_KRTD = hidden_KRTD if self.every_loop else hidden_KRTD[-1:]
        hidden_KRTD = self._in_slots(hidden_KRTD, batch.source)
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
            slots=split.cut(batch.used).sum(axis=1).max(),
            chunk=self.architecture.numerics.head_chunk(hidden_KRTD.shape[2]),
            temperature=self.temperature * spec.logit_divisor,
            split=split,
            sets=batch.sets,
            cap=spec.logit_cap,
        )
        inputs = hidden_KRTD, decoder.head[...]
        return head, inputs, split.joined((values, gates)), routing and routing.over_rows()

    def _kept(self) -> list[str]:
        """Name what the backward pass does not compute again."""
        if self.rematerialize == "offload":
            return [OFFLOADED]
        if self.rematerialize == "fully":
            return []
        return [ATTENDED, *(self.spared if self.rematerialize else [COSTLY])]

    def _in_slots(self, hidden_KRTD: jax.Array, source_RT: jax.Array) -> jax.Array:
        """Give each slot its token's hidden state, which may lie on another device."""
        if self.context == 1:
            return jax.vmap(jax.vmap(look_up), (0, None))(hidden_KRTD, source_RT)
        looked_up = partial(self._split.on_whole_rows, look_up, BY_ROWS)
        return jnp.stack([looked_up([hidden_RTD], source_RT) for hidden_RTD in hidden_KRTD])

    def _attend(
        self, batch: Microbatch, _: Any, window: Any, q: Any, k: Any, v: Any, sinks: Any = None
    ) -> Any:
        """Attend on each device's own row and heads."""
        kernel = self.kernels.attention if q.shape[-1] <= WIDEST_HEAD else None
        attention, mask = attention_by(kernel, batch, self.block)

        def local(qkv: Any, sinks: Any, *rest: Any) -> jax.Array:
            return attention(*qkv, *rest, sinks=sinks)

        heads = PartitionSpec(MESH_AXES["rows"], None, "tensor")
        return self._split.on_whole_rows(local, heads, [(q, k, v), sinks], mask, window)


def attention_by(
    kernel: Kernel | str | None, batch: Microbatch, block: int
) -> tuple[Callable[..., jax.Array], Any]:
    """Give a form of attention on a row, and the rows' masks as that form reads them."""
    if isinstance(kernel, Kernel):
        return partial(fused_attention, kernel=kernel), batch.tiles
    if kernel:
        from grpojax.models.ops.mosaic.attention import attend

        return attend, batch.who
    return partial(packed_attention, block=block), batch.who


class _InRows(NamedTuple):
    """The recurrence over packed rows. Devices share the heads if they divide evenly."""

    who: PackedMask
    split: RowSplit
    by_kernel: bool

    def convolve(self, depth: Any, x_RTD: jax.Array, taps_DW: jax.Array) -> jax.Array:
        def own_channels(x_TD: jax.Array, who: PackedMask, taps_DW: jax.Array) -> jax.Array:
            return packed_convolution(x_TD, self.split.own_heads(taps_DW), who)

        if self.split.ways == 1:
            y_RTD = jax.vmap(own_channels, (0, 0, None))(x_RTD, self.who, taps_DW)
        else:
            y_RTD = self.split.on_whole_rows(own_channels, BY_ROWS, [x_RTD], self.who, taps_DW)
        # XLA would lay it out by features, for the split that follows, and transpose much else.
        return with_layout_constraint(y_RTD, Layout((0, 1, 2)))

    def remember(self, depth: Any, tokens: Inputs) -> jax.Array:
        heads = partition(("rows", "tokens", "heads"), tokens.g.shape, self.split.mesh.shape)
        rule = partial(packed_delta_rule, by_kernel=self.by_kernel)
        return self.split.on_whole_rows(rule, heads, [tokens], self.who)


def _scores(readout: Readout, extras: _Extras) -> Scores:
    return Scores(readout.logprobs, readout.entropy[-1], *extras)


def _whole(tree: Any) -> Any:
    return tree
