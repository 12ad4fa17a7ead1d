"""What a vision tower needs on a device beside its weights, and its programs for compiling."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from grpojax.learner.images import by_image, tower_gradient_program
from grpojax.models.images import tower_program
from grpojax.models.sharding import rows_of
from grpojax.models.tensors import Architecture
from grpojax.models.tower_pass import QUERIES
from grpojax.placement.outlines import Call, device_bytes, put, weights


def feature_bytes(architecture: Architecture, tokens: int) -> int:
    """Count two micro-batches' features, and the gradient of one's if the tower is trained."""
    if not (tower := architecture.spec.tower):
        return 0
    copies = 3 if tower.trained else 2
    each = len(tower.mergers) * architecture.spec.hidden * architecture.value_bytes
    return copies * tokens * each


def tower_bytes(architecture: Architecture, longest: int, with_gradient: bool = False) -> int:
    """Estimate a pass over the largest image, in sequences of up to `longest` tokens."""
    if not (tower := architecture.spec.tower):
        return 0
    width, patches = architecture.value_bytes, tower.room(tower.largest or longest) * tower.merge**2
    inputs = 4 * (math.prod(tower.kernel) + tower.side**2)
    layer = width * (6 * tower.width + 2 * tower.mlp) + (4 + width) * tower.heads * QUERIES
    gathered = sum(math.prod(shape) for _, shape in tower.other_shapes(architecture.spec.hidden))
    gathered += sum(math.prod(shape) for _, shape in tower.layer_shapes())
    if not with_gradient:
        return patches * (inputs + layer) + width * gathered
    saved = tower.layers * tower.width * width
    return patches * (inputs + 2 * layer + saved) + (width + 4) * gathered


def forward_calls(
    name: str, architecture: Architecture, mesh: Mesh, longest: int, beside: int
) -> Iterator[Call]:
    """List any tower's pass over the largest image."""
    if tower := architecture.spec.tower:
        own = architecture.tower_of(weights(architecture, mesh, tower.trained))
        patches = _in_every_row(mesh, tower.patches(None, tower.room(tower.largest or longest)))
        program = tower_program(architecture, mesh)
        yield Call(name, program, (own, patches), beside + device_bytes(patches))


def backward_calls(
    architecture: Architecture, replica: Mesh, longest: int, tokens: int, beside: int
) -> Iterator[Call]:
    """List what a trained tower runs after a micro-batch with so many `tokens` on a device."""
    if not ((tower := architecture.spec.tower) and tower.trained):
        return
    room, carried = tower.room(tower.largest or longest), architecture.numerics.carried
    a_token = len(tower.mergers), architecture.spec.hidden
    d_row, d_image = np.empty((tokens, *a_token), carried), np.empty((room, *a_token), carried)
    inputs = _in_every_row(replica, (d_row, tower.patches(None, room), d_image))
    d_row, patches, d_image = inputs
    beside += device_bytes(inputs)
    own = architecture.tower_of(weights(architecture, replica, trainable=True))
    spans = put(replica, np.empty((replica.shape["fsdp"], 2), np.int32))
    yield Call("tower_gradient", by_image, (d_row, spans, room, replica), beside)
    program = tower_gradient_program(architecture, replica)
    yield Call("tower_gradient", program, (own, own, patches, d_image), beside)


def _in_every_row(mesh: Mesh, tree: Any) -> Any:
    rows = rows_of(mesh)
    return jax.tree.map(lambda x: put(mesh, np.broadcast_to(x, (rows, *x.shape)), "rows"), tree)
