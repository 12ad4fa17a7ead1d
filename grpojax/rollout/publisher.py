"""The trainer's half of the publication transaction: the segments, and what is in them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from grpojax.errors import PublicationFailure
from grpojax.models import unloading
from grpojax.models.sharding import to_host
from grpojax.models.tensors import Architecture, Params, is_adapter, public_names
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
    return replace(architecture, lora=lora, quantized=False, value_head=False)


class Publisher:
    """Owns one segment for each kind of publication: `full`, and under LoRA also `adapter`."""

    def __init__(self, architecture: Architecture) -> None:
        self._architecture = architecture
        self.layouts: dict[str, dict[str, tuple[str, tuple[int, ...]]]] = {"full": {}}
        for name, tensor in engine_architecture(architecture).tensors().items():
            entry = architecture.dtype, tensor.shape[name.startswith("layers.") :]
            layout = self.layouts.setdefault(_kind(name), {})
            layout.update(dict.fromkeys(public_names(name, architecture.spec.layers), entry))
        self._segments = {kind: Segment(layout) for kind, layout in self.layouts.items()}
        self.latest: dict[str, Publication] = {}

    def due(self) -> list[str]:
        """List the kinds that the next version needs. A frozen base is written once."""
        return ["adapter"] if "adapter" in self.latest else list(self.layouts)

    def write(self, kind: str, params: Params, version: int) -> None:
        """Fill a segment, tensor by tensor, and make it the latest of its kind."""
        segment = self._segments[kind]
        dtype = self._architecture.dtype
        lora = self._architecture.lora
        chosen = {
            name: array * (lora.alpha / lora.rank) if lora and "lora_B" in name else array
            for name, array in params.items()
            if _kind(name) == kind
        }
        tensors, probes, expected = [], {}, {}
        for name, array in unloading.dense(chosen, dtype):
            checksums = to_host(unloading.checksums(array, name.startswith("layers."))).tolist()
            for (public, values), checksum in zip(
                unloading.named(name, array), checksums, strict=True
            ):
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


def _kind(name: str) -> str:
    return "adapter" if is_adapter(name) else "full"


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
