"""A micro-batch's images: their features on the way in, and a trained tower's gradient after.

The tower is outside the text model's programs. Those give the gradient for the features, and the
tower then runs forward and backward on each image, to carry that on to its own weights.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache, partial

import jax
import numpy as np
from jax.sharding import Mesh

from grpojax.learner.forward import ForwardPass
from grpojax.learner.packing import Microbatch, PackedRow, Shapes, lay_out, sample_slots
from grpojax.learner.split_rows import RowSplit
from grpojax.model_input import Media
from grpojax.models.images import Features, Images, calls_for, placed_patches
from grpojax.models.sharding import constrain, from_host, shardings
from grpojax.models.tensors import Architecture, Params
from grpojax.models.tower import Patches
from grpojax.models.tower_pass import TowerPass


def with_images(
    forward: ForwardPass, batch: Microbatch, rows: Sequence[PackedRow], features: Features
) -> Microbatch:
    """Add the images of the batch's `rows`, if the model has a tower.

    Where devices share a row, the images are cut here already, so that each gets only its part.
    """
    if not (tower := forward.architecture.spec.tower):
        return batch
    images = Images.empty(forward.architecture, batch.tokens.shape)
    for stretch in _stretches(batch, rows):
        images.write(tower, *stretch, features)
    return batch._replace(images=RowSplit(forward.mesh, forward.context).cut(images))


def empty_batch(forward: ForwardPass, size: int, shapes: Shapes) -> Microbatch:
    """Give a micro-batch of padding, to compile with."""
    return with_images(forward, lay_out([], size, shapes), [], {})


def through_tower(
    architecture: Architecture,
    mesh: Mesh,
    gradient: Params,
    params: Params,
    batch: Microbatch,
    rows: Sequence[PackedRow],
    d_features: jax.Array,
) -> Params:
    """Add the tower's share to one replica's `gradient`, which is used up."""
    tower, placed = architecture.spec.tower, []
    assert tower
    for row, places, first, media in _stretches(batch, rows):
        for image in media:
            start = places.start + image.start - first
            if places.start <= start < places.stop:
                length = min(image.length, places.stop - start)
                placed.append((image, (row * batch.tokens.shape[1] + start, length)))
    own, weights = architecture.tower_of(gradient), architecture.tower_of(params)
    for room, numbers in calls_for(tower, mesh, [image for image, _ in placed]):
        spans = np.zeros((mesh.shape["fsdp"], 2), np.int32)
        spans[: len(numbers)] = [placed[n][1] for n in numbers]
        patches = placed_patches(tower, mesh, [placed[n][0] for n in numbers], room)
        d_own = by_image(d_features, from_host(spans, mesh), room, mesh)
        own = tower_gradient_program(architecture, mesh)(own, weights, patches, d_own)
    return gradient | own


@partial(jax.jit, static_argnums=(2, 3))
def by_image(features_RTKD: jax.Array, spans: jax.Array, room: int, mesh: Mesh) -> jax.Array:
    """Cut out each span, a start through all rows and a length, and pad it with zeros to `room`."""
    start, length = spans.T[..., None]
    is_inside = np.arange(room) < length
    cut = features_RTKD[divmod((start + np.arange(room)) * is_inside, features_RTKD.shape[1])]
    return constrain(cut * is_inside[..., None, None], mesh, "rows")


@lru_cache(maxsize=16)
def tower_gradient_program(architecture: Architecture, mesh: Mesh) -> jax.stages.Wrapped:
    """It adds to the tower's gradient, given that of some images' features."""

    def add(gradient: Params, params: Params, patches: Patches, d_features: jax.Array) -> Params:
        _, backward = jax.vjp(partial(TowerPass(architecture, mesh), patches=patches), params)
        return {name: gradient[name] + x for name, x in backward(d_features)[0].items()}

    places = architecture.tower_of(shardings(architecture, mesh))
    options = architecture.numerics.compiler_options
    return jax.jit(add, donate_argnums=0, out_shardings=places, compiler_options=options)


def _stretches(
    batch: Microbatch, rows: Sequence[PackedRow]
) -> Iterator[tuple[int, slice, int, tuple[Media, ...]]]:
    """Give each prefix's and each sample's row, places and first position, and the images."""
    prefixes = set()
    for sample, (row, slots) in sample_slots(rows):
        shared, (last, *own) = len(sample.prefix), batch.source[row, slots][:2].tolist()
        if (row, last) not in prefixes:
            prefixes.add((row, last))
            yield row, slice(last + 1 - shared, last + 1), 0, sample.media
        if own:
            yield row, slice(own[0], own[0] + len(sample.ids) - 1), shared, sample.media
