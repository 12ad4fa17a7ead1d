"""The trainer's half of the publication transaction: the segments, and what is in them."""

import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise
from typing import Any, TypeVar

import jax
import numpy as np

from grpojax.engines.transfer import Index, start_fetching
from grpojax.errors import PublicationFailure
from grpojax.models import unloading
from grpojax.models.sharding import to_host
from grpojax.models.tensors import Architecture, Params, Tensor
from grpojax.worker.segment import Segment

T = TypeVar("T")
Place = tuple[int, int]
_COPYING_THREADS = min(os.cpu_count() or 1, 16)


@dataclass(frozen=True)
class Publication:
    """The manifest that workers get, and the values that they must read back."""

    manifest: dict[str, Any]
    expected: dict[str, list[float]]

    def confirm(self, read_back: Mapping[str, list[float | None]]) -> None:
        """Refuse an acknowledgement that shows any other weights."""
        if stale := [
            name for name, values in self.expected.items() if read_back.get(name) != values
        ]:
            raise PublicationFailure(
                f"The engine did not take policy version {self.manifest['version']}: {len(stale)} "
                f"tensors read back wrong, such as {stale[0]} ({read_back.get(stale[0])}, not "
                f"{self.expected[stale[0]]})."
            )


def engine_architecture(architecture: Architecture) -> Architecture:
    """Describe what engines hold: no value head, no packing, and adapters with their scale in B."""
    lora = architecture.lora and replace(architecture.lora, alpha=architecture.lora.rank)
    return replace(architecture.dense, lora=lora)


class Publisher:
    """Owns one segment for each kind of publication: `full`, and under LoRA also `adapter`."""

    def __init__(self, architecture: Architecture) -> None:
        self._architecture = architecture
        self.layouts: dict[str, dict[str, tuple[str, tuple[int, ...]]]] = {"full": {}}
        for tensor in engine_architecture(architecture).tensors.values():
            entry = architecture.dtype, tensor.public_shape
            self.layouts.setdefault(kind_of(tensor), {}).update(dict.fromkeys(tensor.public, entry))
        self._segments = {kind: Segment(layout) for kind, layout in self.layouts.items()}
        self.latest: dict[str, Publication] = {}

    def due(self) -> list[str]:
        """List the kinds that the next version needs. A frozen base is written once."""
        return ["adapter"] if "adapter" in self.latest else list(self.layouts)

    def write(self, kind: str, params: Params, version: int) -> None:
        """Fill a segment, tensor by tensor, and make it the latest of its kind."""
        segment, architecture = self._segments[kind], self._architecture
        dtype, lora, table = architecture.dtype, architecture.lora, architecture.tensors
        chosen = {
            name: array * lora.scale if lora and table[name].role == "lora_B" else array
            for name, array in params.items()
            if kind_of(table[name]) == kind
        }
        tensors, probes, expected = [], {}, {}
        with ThreadPoolExecutor(_COPYING_THREADS) as threads:
            for tensor, checksums, shards in _one_ahead(self._started(chosen)):
                held = [segment.tensors[public] for public in tensor.public]
                parts = [(index, to_host(shard).view(held[0].dtype)) for index, shard in shards]
                if not tensor.is_stacked:
                    parts = [((slice(None), *index), words[None]) for index, words in parts]
                changed = list(threads.map(partial(_copy_layer, parts), range(len(held)), held))
                layers = zip(tensor.public, held, changed, to_host(checksums).tolist(), strict=True)
                for public, words, places, checksum in layers:
                    values = np.atleast_2d(words).view(dtype)
                    probes[public], expected[public] = places, [float(values[p]) for p in places]
                    tensors.append((public, dtype, words.shape, checksum))
        manifest = {"kind": kind, "version": version, "path": segment.path, "tensors": tensors}
        self.latest[kind] = Publication(manifest | {"probes": probes}, expected)

    def close(self) -> None:
        """Free the segments."""
        while self._segments:
            self._segments.popitem()[1].close()

    def _started(self, params: Params) -> Iterator[tuple[Tensor, jax.Array, list[Any]]]:
        """Start each tensor's cast, checksums and transfer, none of which the host waits for."""
        architecture = self._architecture
        for tensor, array in unloading.dense(architecture, params, architecture.dtype):
            shards = start_fetching(array, pinned=not architecture.backend.on_cpus)
            yield tensor, unloading.checksums(array, tensor.is_stacked), shards


def kind_of(tensor: Tensor) -> str:
    """Name the kind of publication that carries a tensor."""
    return "adapter" if tensor.is_adapter else "full"


def _one_ahead(items: Iterator[T]) -> Iterator[T]:
    """Yield each item only once the next has been made."""
    return (item for item, _ in pairwise(chain(items, [None])) if item is not None)


def _copy_layer(parts: list[tuple[Index, np.ndarray]], layer: int, held: np.ndarray) -> list[Place]:
    """Copy one layer's shards into the segment, and give the first and last place that changed.

    At a small learning rate most bfloat16 values stay as they were, so that fixed places would
    read back the same from an engine that had missed the copy.
    """
    places = []
    for (_, *index), words in parts:
        old, new = np.atleast_2d(held[tuple(index)], words[layer])
        top, left = [0, *(axis.start or 0 for axis in index)][-2:]
        if first := _first_change(old, new):
            up, back = _first_change(old[::-1, ::-1], new[::-1, ::-1]) or first
            last = len(old) - 1 - up, old.shape[1] - 1 - back
            places += [(top + row, left + column) for row, column in (first, last)]
            old[...] = new
    corner = divmod(held.size - 1, held.shape[-1])
    return [min(places, default=corner), max(places, default=corner)]


def _first_change(old: np.ndarray, new: np.ndarray) -> Place | None:
    start, rows = 0, 1
    while start < len(old):
        differs = old[start : start + rows] != new[start : start + rows]
        if differs.any():
            row, column = divmod(int(differs.argmax()), old.shape[1])
            return start + row, column
        start, rows = start + rows, min(4 * rows, 1024)
    return None
