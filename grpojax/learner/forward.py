"""The forward pass over a micro-batch: log-probabilities, entropies and values.

Axes: K loops, R packed rows, T slots (the places of a row in which tokens are scored), D hidden.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh, PartitionSpec

from grpojax.learner.head import Head, Part, Readout
from grpojax.learner.packing import Microbatch
from grpojax.models.decoder import Decoder, scalar_head
from grpojax.models.ops.attention import packed_attention
from grpojax.models.ops.fused_attention import fused_attention
from grpojax.models.ops.lookup import look_up
from grpojax.models.ops.tiles import Kernel
from grpojax.models.sharding import MESH_AXES, constrain
from grpojax.models.tensors import Architecture, Params


class Scores(NamedTuple):
    """What the model says of each slot. K is 1 unless every loop is scored."""

    logprobs_KRT: jax.Array
    entropy_RT: jax.Array
    values_RT: jax.Array | None
    gates_KRT: jax.Array | None


Summed = tuple[jax.Array, dict[str, jax.Array]]
Loss = Callable[[Scores, Part], Summed]
"""From the scores of some slots to their loss, and sums for the log."""
_Extras = tuple[jax.Array | None, jax.Array | None]


@dataclass(frozen=True)
class ForwardPass:
    """How a run turns parameters and a micro-batch into scores."""

    architecture: Architecture
    mesh: Mesh
    temperature: float = 1.0
    kernel: Kernel | None = None
    rematerialize: bool = False
    every_loop: bool = False
    entropy_gradient: bool = False
    block: int = 64

    def __call__(self, params: Params, batch: Microbatch) -> Scores:
        """Score a micro-batch. This cannot be differentiated; `loss` can."""
        head, _, extras = self._below_head(params, batch)
        return _scores(head.read(), extras)

    def loss(self, params: Params, batch: Microbatch, loss: Loss, by_token: bool) -> Summed:
        """Give a number that has the gradient of `loss`, though not its value, and `loss`'s sums.

        If each token's term depends on that token alone, the logits are computed only once.
        """
        head, inputs, extras = self._below_head(params, batch)

        def loss_of(readout: Readout, part: Part) -> jax.Array:
            return loss(_scores(readout, part(jax.lax.stop_gradient(extras))), part)[0]

        slopes = jax.grad(loss_of)
        whole = None if by_token else slopes(head.read(), _whole)
        readout, gradients = head.differentiate(
            slopes if by_token else lambda _, part: part(whole), self.entropy_gradient
        )
        total, sums = loss(_scores(readout, extras), _whole)
        # `total` reaches the value head alone. Each x · d has the gradient d, which is the rest.
        return total + sum((x * d).sum() for x, d in zip(inputs, gradients, strict=True)), sums

    def _below_head(
        self, params: Params, batch: Microbatch
    ) -> tuple[Head, tuple[jax.Array, jax.Array], _Extras]:
        """Give the head, its hidden states and weight as stored, and the values and gates."""
        decoder = Decoder(self.architecture, params, self.mesh)
        rotation = self.architecture.spec.rope.rotation(batch.who.position)
        hidden_KRTD = decoder(
            batch.tokens, rotation, partial(self._attend, batch), self.rematerialize
        )
        hidden_KRTD = hidden_KRTD if self.every_loop else hidden_KRTD[-1:]
        hidden_KRTD = jax.vmap(jax.vmap(look_up), (0, None))(hidden_KRTD, batch.source)
        hidden_KRTD = constrain(hidden_KRTD, self.mesh, "loops", "rows")
        values = gates = None
        if "value_head.weight" in params:  # A reference has none.
            values = scalar_head(params, "value_head", hidden_KRTD[-1])
        if self.every_loop and self.architecture.spec.looped:
            gates = jax.nn.sigmoid(scalar_head(params, "early_exit_gate", hidden_KRTD))
        head = Head(
            jax.lax.stop_gradient(hidden_KRTD),
            jax.lax.stop_gradient(decoder.head_weight()),
            targets_RT=batch.target,
            slots=batch.used.sum(axis=1).max(),
            chunk=self.architecture.backend.head_chunk(batch.target.shape[1]),
            temperature=self.temperature,
            mesh=self.mesh,
        )
        return head, (hidden_KRTD, decoder.head[...]), (values, gates)

    def _attend(self, batch: Microbatch, _: Any, window: Any, *qkv: jax.Array) -> Any:
        """Attend on each device's own row and heads."""
        attention: Any = partial(packed_attention, block=self.block)
        if self.kernel:
            attention = partial(fused_attention, kernel=self.kernel)

        def local(window: jax.Array, *rows: Any) -> jax.Array:
            return attention(*jax.tree.map(lambda x: x[0], rows), window)[None]

        heads = PartitionSpec(MESH_AXES["rows"], None, "tensor")
        places = PartitionSpec(), heads, heads, heads, PartitionSpec(MESH_AXES["rows"])
        split = jax.shard_map(
            local, mesh=self.mesh, in_specs=places, out_specs=heads, check_vma=False
        )
        return split(window, *qkv, batch.tiles if self.kernel else batch.who)


def _scores(readout: Readout, extras: _Extras) -> Scores:
    return Scores(readout.logprobs, readout.entropy[-1], *extras)


def _whole(tree: Any) -> Any:
    return tree
