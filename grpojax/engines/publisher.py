"""The trainer's half of the publication transaction: the segments, and what is in them.

Say that step 7 has changed one value, at [1, 0] of the matrix w, from 0.5 to 0.625.

1. `begin`: each worker stops using the `full` segment, and will not sample until a commit.
2. `Publisher.write` copies w over its last version there, and so sees what changed. The manifest
   says: version 7, w's type, shape and checksum, and probe (1, 0). The 0.625 is not sent along.
3. `commit`: each worker checks the manifest against the layout, loads the segment into its engine,
   and sums it. A write that was cut off fails that sum.
4. It answers with what its engine multiplies by at (1, 0). `Publication.confirm` wants 0.625. An
   engine that missed the copy says 0.5, where a fixed place would have shown nothing.

Each later answer carries version 7. A restarted worker needs only 3 and 4: the segment is ours.
"""

from collections.abc import Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from grpojax.engines import copying
from grpojax.errors import PublicationFailure
from grpojax.models import unloading
from grpojax.models.sharding import to_host
from grpojax.models.storage import spellings_of
from grpojax.models.tensors import Architecture, Params, Tensor
from grpojax.worker.segment import Segment

T = TypeVar("T")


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


class _Sent(NamedTuple):
    """A piece on its way to the host. On CPUs it is there already, and is summed when copied."""

    names: tuple[str, ...]
    is_stacked: bool
    shards: list[tuple[unloading.Index, jax.Array]]
    checksums: jax.Array | None


def engine_architecture(architecture: Architecture) -> Architecture:
    """Describe what engines hold: dense weights in the compute type, and no value head.

    Adapters have their scale in B. If experts have any, all are merged into the weights instead.
    """
    if architecture.adapts_experts:
        return replace(architecture.dense, lora=None, frozen=True)
    lora = architecture.lora and replace(architecture.lora, alpha=architecture.lora.rank)
    return replace(architecture.dense, lora=lora, frozen=True)


class Publisher:
    """Owns one segment for each kind of publication: `full`, and under LoRA also `adapter`.

    An engine that `nests` the text model beside a tower gets its tensors named as in files.
    """

    def __init__(self, architecture: Architecture, nests: bool = False) -> None:
        self._architecture, self._names = architecture, dict[str, str]()
        self.layouts: dict[str, dict[str, tuple[str, tuple[int, ...]]]] = {"full": {}}
        for tensor in engine_architecture(architecture).tensors.values():
            entry = tensor.copied_as(architecture.dtype), tensor.public_shape
            for name in tensor.public:
                is_nested = nests and tensor.role != "tower"
                own = spellings_of(architecture.spec, name)[:2][-1] if is_nested else name
                self._names[name] = own
                self.layouts.setdefault(kind_of(tensor), {})[own] = entry
        self._segments = {kind: Segment(layout) for kind, layout in self.layouts.items()}
        self.latest: dict[str, Publication] = {}

    def due(self) -> list[str]:
        """List the kinds that the next version needs. A frozen base is written once."""
        return ["adapter"] if "adapter" in self.latest else list(self.layouts)

    def write(self, kind: str, params: Params, version: int) -> None:
        """Fill a segment, piece by piece, and make it the latest of its kind."""
        segment, layout = self._segments[kind], self.layouts[kind]
        tensors, probes, expected = [], {}, {}
        with ThreadPoolExecutor(copying.THREADS) as threads:
            for piece in _one_ahead(self._started(kind, params)):
                held = [segment.tensors[name] for name in piece.names]
                copied = _copy(piece, held, threads)
                for name, words, (places, checksum) in zip(piece.names, held, copied, strict=True):
                    dtype = layout[name][0]
                    values = words.reshape(-1, words.shape[-1]).view(dtype)
                    probes[name], expected[name] = places, [float(values[p]) for p in places]
                    tensors.append((name, dtype, words.shape, checksum))
        manifest = {"kind": kind, "version": version, "path": segment.path, "tensors": tensors}
        self.latest[kind] = Publication(manifest | {"probes": probes}, expected)

    def close(self) -> None:
        """Free the segments."""
        while self._segments:
            self._segments.popitem()[1].close()

    def _started(self, kind: str, params: Params) -> Iterator[_Sent]:
        """Start each piece's conversion, checksums and transfer, and wait for none of them."""
        numerics = self._architecture.numerics
        for conversion in published(self._architecture, params):
            if kind_of(conversion.tensor) != kind:
                continue
            is_stacked = conversion.tensor.is_stacked
            for public, array in conversion.pieces():
                names = tuple(self._names[name] for name in public)
                checksums = None if numerics.on_cpus else unloading.checksums(array, is_stacked)
                yield _Sent(names, is_stacked, unloading.start_fetching(array, numerics), checksums)


def published(
    architecture: Architecture, params: Mapping[str, Any]
) -> Iterator[unloading.Conversion]:
    """Plan the tensors that engines get of a policy."""
    adapters: unloading.Adapters = "merged" if architecture.adapts_experts else "scaled"
    return unloading.conversions(architecture, params, architecture.dtype, adapters)


def kind_of(tensor: Tensor) -> str:
    """Name the kind of publication that carries a tensor."""
    return "adapter" if tensor.is_adapter else "full"


def _one_ahead(items: Iterator[T]) -> Iterator[T]:
    """Yield each item only once the next has been made."""
    return (item for item, _ in pairwise(chain(items, [None])) if item is not None)


def _copy(piece: _Sent, held: list[np.ndarray], threads: Executor) -> list[copying.Copied]:
    """Wait for a piece, and put it into its layers of the segment."""
    shards = []
    for index, shard in piece.shards:
        words = to_host(shard).view(held[0].dtype)
        shards.append((index[1:], words) if piece.is_stacked else (index, words[None]))
    copied = copying.copy_piece(shards, held, threads, sums=piece.checksums is None)
    if piece.checksums is None:
        return copied
    checksums = to_host(piece.checksums).tolist()
    return [layer._replace(checksum=x) for layer, x in zip(copied, checksums, strict=True)]
