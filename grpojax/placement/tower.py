"""What a vision tower needs on a device beside its weights, and its programs for compiling."""

import math
from collections.abc import Iterator

import jax
import numpy as np
from jax.sharding import Mesh

from grpojax.learner.images import tower_gradient_program
from grpojax.models.images import tower_program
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


def tower_calls(
    architecture: Architecture, replica: Mesh, mesh: Mesh, longest: int
) -> Iterator[Call]:
    """List the tower's forward pass and any backward pass, on the largest image."""
    if not (tower := architecture.spec.tower):
        return
    room = tower.room(tower.largest or longest)

    def by_rows(on: Mesh, one: np.ndarray) -> jax.ShapeDtypeStruct:
        rows = on.shape["replica"] * on.shape["fsdp"]
        return put(on, np.broadcast_to(one, (rows, *one.shape)), "rows")

    def inputs(on: Mesh) -> tuple[object, object]:
        patches = jax.tree.map(lambda one: by_rows(on, one), tower.patches(None, room))
        return architecture.tower_of(weights(architecture, on, tower.trained)), patches

    # A user's own loop may score samples while a gradient waits.
    gradient = device_bytes(weights(architecture, replica, trainable=True))
    own, patches = inputs(mesh)
    yield Call(
        "tower", tower_program(architecture, mesh), (own, patches), gradient + device_bytes(patches)
    )
    if tower.trained:
        own, patches = inputs(replica)
        shape = room, len(tower.mergers), architecture.spec.hidden
        given = patches, by_rows(replica, np.empty(shape, architecture.numerics.carried))
        program = tower_gradient_program(architecture, replica)
        yield Call("tower_gradient", program, (own, own, *given), gradient + device_bytes(given))
