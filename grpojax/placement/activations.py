"""An estimate of what one micro-batch needs on a device, beside the weights and their gradient."""

from collections.abc import Sequence
from typing import NamedTuple

from grpojax.learner.forward import Rematerialize
from grpojax.models.blocks.block import Linear
from grpojax.models.ops.delta_rule import CHUNK
from grpojax.models.ops.experts import Blocking
from grpojax.models.ops.kernels import WIDEST_HEAD, Candidates
from grpojax.models.ops.tiles import Kernel
from grpojax.models.sharding import MESH_AXES
from grpojax.models.stacks import Stack
from grpojax.models.tensors import Architecture


class _Need(NamedTuple):
    """A block's bytes: kept unless it is rematerialized, kept even then, and taken as it runs."""

    products: int = 0
    always: int = 0
    running: int = 0


def activation_bytes(
    architecture: Architecture,
    split: int,
    kernels: Candidates,
    tokens: int,
    rematerialize: Rematerialize,
    scored_loops: int,
) -> int:
    """Add up what every layer saves, and what one layer and the head need while they run.

    `split` is the size of the mesh's tensor axis, and `tokens` a device's part of a row.
    """
    spec, saved, layer = architecture.spec, 0, 0
    for stage in spec.stages:
        a_turn, running = 0, 0
        for stack in stage:
            blocks = _Blocks(architecture, split, tokens, stack)
            needs = blocks.needs(kernels, rematerialize)
            a_turn += sum(need.always + (0 if rematerialize else need.products) for need in needs)
            running = max(running, sum(need.running for need in needs))
        saved += a_turn * len(stack.layers)
        # XLA copies what a turn of several layers saved out of the stacks.
        layer = max(layer, running + (a_turn if len(stage) > 1 else 0))
    vocabulary = spec.vocabulary // split
    head = 2 * 4 * scored_loops * architecture.numerics.head_chunk(tokens) * vocabulary
    head += vocabulary * spec.hidden * (blocks.width + 2 * blocks.gradient)
    # The layers' own embeddings: looked up, projected, added together, and that sum's gradient.
    saved += 4 * tokens * spec.layers * spec.layer_input * blocks.width
    return spec.loops * saved + layer + head


def projection_bytes(architecture: Architecture, split: int, tokens: int) -> dict[str, int]:
    """Count each projection's results in all layers. Most MLPs' last is not needed again."""
    spec = architecture.spec
    each = spec.loops * tokens * architecture.value_bytes
    return {
        stack.prefix + name: each
        * len(stack.layers)
        * spec.sizes(stack)[part.outputs]
        // (split if MESH_AXES.get(part.outputs) == ("tensor",) else 1)
        for stack in spec.stacks
        for name, part in stack.parts().items()
        if isinstance(part, Linear) and part.inputs != "mlp"
    }


def exchange_bytes(architecture: Architecture, split: int, tokens: int) -> int:
    """Count the copies that one layer's devices trade if they share a row, with their gradients."""
    spec, most = architecture.spec, 0
    for stack in spec.stacks:
        sizes = spec.sizes(stack)
        if stack.attention:
            most = max(most, 2 * (sizes["heads"] + sizes["kv_heads"]) // split)
        if stack.delta_net:
            most = max(most, 2 * sizes["delta_channels"] + 4 * sizes["delta_values"] // split)
    return 2 * most * tokens * architecture.value_bytes


def input_bytes(architecture: Architecture, tokens: int) -> int:
    """Count the inputs of all layers."""
    spec = architecture.spec
    return spec.loops * spec.layers * tokens * spec.hidden * architecture.value_bytes


def scoring_bytes(architecture: Architecture, split: int, kernels: Candidates, tokens: int) -> int:
    """Count a pass without a gradient, which saves nothing: one layer, or else the head."""
    spec, width = architecture.spec, architecture.value_bytes
    stacks = (_Blocks(architecture, split, tokens, stack) for stack in spec.stacks)
    layer = max(sum(need.running for need in one.needs(kernels, False)) for one in stacks)
    for_a_word = 2 * 4 * architecture.numerics.head_chunk(tokens) + spec.hidden * width
    return max(layer, 0 if architecture.classifier else spec.vocabulary // split * for_a_word)


class _Blocks:
    """Gathered weights have the compute type. Their gradients, before scattering, are float32."""

    def __init__(self, architecture: Architecture, split: int, tokens: int, stack: Stack) -> None:
        self._architecture, self._spec = architecture, architecture.spec
        self._split, self._tokens = split, tokens
        self._stack, self._sizes = stack, architecture.spec.sizes(stack)
        self.width = architecture.value_bytes
        self.gradient = 0 if architecture.base_is_frozen else 4

    def needs(self, kernels: Candidates, rematerialize: Rematerialize) -> list[_Need]:
        """List those of one layer's blocks."""
        attention = self.attention(kernels.get("attention", []), rematerialize)
        return [attention, self.delta_net(), self.mlp(rematerialize), self.experts()]

    def attention(self, kernels: Sequence[Kernel | str], rematerialize: Rematerialize) -> _Need:
        if not self._stack.attention:
            return _Need()
        sizes, tokens, width = self._sizes, self._tokens, self.width
        heads, size = self._spec.heads // self._split, sizes["head_size"]
        features = 2 * (sizes["heads"] + sizes["kv_heads"]) // self._split
        kernels = kernels if size <= WIDEST_HEAD else ()
        # The start-up check may choose any kernel. The padded form gathers its inputs.
        workspaces = (
            kernel.workspace(tokens, heads, size)
            + (0 if kernel.packed else 2 * kernel.room(tokens) * features * width)
            for kernel in kernels
            if isinstance(kernel, Kernel)
        )
        return _Need(
            tokens * features * width,
            tokens * heads * size * width if kernels and rematerialize is True else 0,
            self._running(4 * features, features) + max(workspaces, default=0),
        )

    def mlp(self, rematerialize: Rematerialize) -> _Need:
        """Also count the layer's input, and its other values of the hidden size."""
        spec, features = self._spec, self._sizes["mlp"] // self._split
        products = 2 * features + spec.hidden * (1 + spec.looped)
        each = self._tokens * self.width
        running = self._running(4 * features + 6 * spec.hidden, 3 * features)
        return _Need(
            each * products, 0 if rematerialize == "offload" else each * spec.hidden, running
        )

    def experts(self) -> _Need:
        if not ((experts := self._spec.experts) and self._stack.has_experts):
            return _Need()
        own, hidden = experts.count // self._split, self._spec.hidden
        sizes = Blocking(self._tokens, experts.choices, own, self._architecture.numerics, True)
        seats = sizes.most_turns * sizes.together * sizes.size * self.width
        choices = self._tokens * experts.choices * (4 + 2)
        running = seats * 2 * (experts.size + hidden) + self._running(0, 3 * own * experts.size)
        if self._architecture.adapts_experts:  # A copy with the adapters added, and its gradient.
            running += 3 * own * experts.size * hidden * (self.width + 4)
        return _Need(seats * 2 * experts.size, choices, running)

    def delta_net(self) -> _Need:
        """Each chunk has a state and its gradient. Count the chunks' other values as float32."""
        if not (delta := self._stack.delta_net):
            return _Need()
        sizes = delta.sizes()
        features = sizes["delta_channels"] + sizes["delta_values"]
        for_a_token = delta.value_heads * (
            2 * delta.key_size * delta.value_size // CHUNK + 8 * CHUNK + 8 * delta.key_size
        )
        running = self._running(4 * features, features + sizes["delta_values"])
        return _Need(
            self._tokens * features * self.width, 0, running + 4 * self._tokens * for_a_token
        )

    def _running(self, features: int, rows: int) -> int:
        """Count so many values for each token, and so many rows of weights with their gradient."""
        weights = rows * self._spec.hidden * (self.width + self.gradient)
        return self._tokens * features * self.width + weights
