"""The trainer's half of the publication transaction: the segments, and what is in them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from grpojax.errors import PublicationFailure
from grpojax.models import unloading
from grpojax.models.sharding import to_host
from grpojax.models.tensors import Architecture, Params, Tensor
from grpojax.worker.segment import Segment

_SEARCH_WORDS = 2**12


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
        for tensor, array in unloading.dense(architecture, chosen, dtype):
            checksums = to_host(unloading.checksums(array, tensor.is_stacked)).tolist()
            layers = zip(unloading.named(tensor, array), checksums, strict=True)
            for (public, values), checksum in layers:
                held = segment.tensors[public]
                probes[public] = _changed_places(held, values.view(held.dtype))
                expected[public] = [float(np.atleast_2d(values)[place]) for place in probes[public]]
                held[...] = values.view(held.dtype)
                tensors.append((public, dtype, values.shape, checksum))
        manifest = {"kind": kind, "version": version, "path": segment.path, "tensors": tensors}
        self.latest[kind] = Publication(manifest | {"probes": probes}, expected)

    def close(self) -> None:
        """Free the segments."""
        while self._segments:
            self._segments.popitem()[1].close()


def kind_of(tensor: Tensor) -> str:
    """Name the kind of publication that carries a tensor."""
    return "adapter" if tensor.is_adapter else "full"


def _changed_places(old: np.ndarray, new: np.ndarray) -> list[tuple[int, int]]:
    """Find the first and the last place that changes.

    At a small learning rate most bfloat16 values stay as they were, so that fixed places would
    read back the same from an engine that had missed the copy.
    """
    first = _first_change(old.ravel(), new.ravel())
    last = old.size - 1 - _first_change(old.ravel()[first:][::-1], new.ravel()[first:][::-1])
    return [divmod(first, old.shape[-1]), divmod(last, old.shape[-1])]


def _first_change(old: np.ndarray, new: np.ndarray) -> int:
    start, size = 0, _SEARCH_WORDS
    while start < len(old):
        differs = old[start : start + size] != new[start : start + size]
        if differs.any():
            return start + int(differs.argmax())
        start, size = start + size, min(2 * size, 2**22)
    return len(old) - 1
