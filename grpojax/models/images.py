"""From an input's images to what the decoder reads in their places, for learner and engine alike.

The tower is a program of its own, and its results come to the host. So the text model's programs
have the same shapes whatever the images are, and no pass runs the tower on an image again.
Axes: R rows, T tokens, K the tower's mergers, D hidden features.
"""

import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from grpojax.model_input import Media
from grpojax.models.sharding import on_every_host, rows_of, split_as
from grpojax.models.tensors import Architecture, Params
from grpojax.models.tower import Patches, Tower
from grpojax.models.tower_pass import TowerPass
from grpojax.models.unloading import fetched

Features = Mapping[str, np.ndarray]
"""Each image's [T, K, D], by its digest."""
REMEMBERED_BYTES = 2**32
_remembered: dict[int, OrderedDict[str, np.ndarray]] = {}
"""For each tower that is alive, by the identity of an array of it. The latest used come last."""


class Images(NamedTuple):
    """What is known of each token beside its id. `shifts` are those of `Tower.shifts`."""

    features: Any
    is_image: Any
    shifts: Any

    @staticmethod
    def empty(architecture: Architecture, shape: tuple[int, int]) -> "Images":
        """Make rows of text on the host."""
        spec, dtype = architecture.spec, architecture.numerics.carried
        assert spec.tower
        features = np.zeros((*shape, len(spec.tower.mergers), spec.hidden), dtype)
        return Images(features, np.zeros(shape, bool), np.zeros((*shape, 3), np.int32))

    def write(
        self,
        tower: Tower,
        row: int,
        places: slice,
        first: int,
        media: Sequence[Media],
        features: Features,
    ) -> None:
        """Fill the `places` that hold the tokens from `first` on, of an input with those images."""
        offset = places.start - first
        end = places.stop - offset
        self.shifts[row, places] = tower.shifts(media, end)[first:]
        for image in media:
            start, stop = max(image.start, first), min(image.end, end)
            if start < stop:
                there = row, slice(start + offset, stop + offset)
                own = features[image.digest][start - image.start : stop - image.start]
                self.features[there], self.is_image[there] = own, True

    def placed(self, embedded_RTD: jax.Array) -> jax.Array:
        """Replace the embeddings of the images' tokens."""
        first_RTD, *_ = jnp.unstack(self.features, axis=2)
        return jnp.where(self.is_image[..., None], first_RTD, embedded_RTD)

    def deepened(self, h_RTD: jax.Array, layer: jax.Array) -> jax.Array:
        """Add what any further merger has for the output of this layer."""
        for number, more_RTD in enumerate(jnp.unstack(self.features, axis=2)[1:]):
            h_RTD += jnp.where(layer == number, more_RTD, 0)
        return h_RTD


def features_of(
    architecture: Architecture,
    mesh: Mesh,
    params: Params,
    media: Iterable[Media],
    check_stop: Callable[[], None] = lambda: None,
) -> Features:
    """Run the tower on the images that these very arrays have not seen lately.

    All hosts of the mesh call this together. An image is padded by its own size alone, so its
    features do not depend on the others, or on what was remembered.
    """
    if not (images := {image.digest: image for image in media}):
        return {}
    tower, own = architecture.spec.tower, architecture.tower_of(params)
    assert tower
    marker = own[f"{tower.names.patches}.weight"]
    if id(marker) not in _remembered:
        _remembered[id(marker)] = OrderedDict()
        weakref.finalize(marker, _remembered.pop, id(marker))
    known = _remembered[id(marker)]
    new = [image for digest, image in images.items() if digest not in known]
    for room, numbers in calls_for(tower, mesh, new):
        check_stop()
        some = [new[n] for n in numbers]
        found = tower_program(architecture, mesh)(own, placed_patches(tower, mesh, some, room))
        for image, features in zip(some, fetched(found, architecture.numerics), strict=False):
            known[image.digest] = features[: image.length].copy()
    wanted = {digest: known.pop(digest) for digest in images}
    known |= wanted
    held = sum(features.nbytes for features in known.values())
    while held > REMEMBERED_BYTES:
        held -= known.popitem(last=False)[1].nbytes
    return wanted


def calls_for(tower: Tower, mesh: Mesh, media: Sequence[Media]) -> Iterator[tuple[int, list[int]]]:
    """Deal images out, one to each row of the mesh. Give each call's room and images' numbers."""
    rows, by_room = rows_of(mesh), defaultdict(list)
    for number, image in enumerate(media):
        by_room[tower.room(image.length)].append(number)
    for room, numbers in by_room.items():
        for at in range(0, len(numbers), rows):
            yield room, numbers[at : at + rows]


@lru_cache(maxsize=16)
def tower_program(architecture: Architecture, mesh: Mesh) -> jax.stages.Wrapped:
    """It gives every host all rows' features."""
    sharding = split_as((1, 1, 1, architecture.spec.hidden), mesh, "", "", "", "hidden")
    options = architecture.numerics.compiler_options
    forward = TowerPass(architecture, mesh).__call__
    return jax.jit(forward, out_shardings=on_every_host(sharding), compiler_options=options)


def placed_patches(tower: Tower, mesh: Mesh, images: Sequence[Media], room: int) -> Patches:
    """Give each row of the mesh its image, or padding. A host loads only its own devices'."""
    rows = rows_of(mesh)
    of_row = cache(lambda row: tower.patches(images[row] if row < len(images) else None, room))

    def placed(field: int) -> jax.Array:
        def part(index: Any) -> np.ndarray:
            return np.stack([of_row(row)[field] for row in range(rows)[index[0]]])

        shape = rows, *of_row(rows)[field].shape
        return jax.make_array_from_callback(shape, split_as(shape, mesh, "rows"), part)

    return Patches(*map(placed, range(len(Patches._fields))))
