"""The worker's half of the publication transaction, around whichever engine it is told to load."""

import mmap
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Protocol

from grpojax.worker import progress, segment, spool
from grpojax.worker.batching import RunningBatch, Stepper, Until
from grpojax.worker.kept_images import KeptImages
from grpojax.worker.main import build

Probes = Mapping[str, list[tuple[int, int]]]
"""Places (row, column) to read back, by tensor. A vector is one row."""


class Backend(Protocol):
    """An engine as `EngineServer` drives it, on the worker's main thread."""

    def load(self, kind: str, path: str) -> None:
        """Copy the `full` or `adapter` tensors of a segment in, and forget cached prefixes."""

    def read_back(self, probes: Probes) -> dict[str, list[float | None]]:
        """Read values from the parameters that generation uses."""

    def open(self, sampling: dict) -> RunningBatch:
        """Begin an empty batch, whose steps call `progress.note`."""

    def sleep(self) -> bool:
        """Give the device's memory back, and tell whether the weights will return on waking."""

    def wake(self) -> None:
        """Take the memory again."""


class EngineServer:
    """Generates only from weights that arrived whole.

    `layouts` lists the tensors of each kind of publication that this run makes. `counter` is the
    path of the segment in which the engine shows its progress.
    """

    def __init__(
        self,
        backend: str,
        settings: Mapping[str, Any],
        layouts: Mapping[str, segment.Layout],
        epoch: int,
        cores: list[int] | None = None,
        counter: str | None = None,
    ) -> None:
        if counter:
            progress.attach(counter)
        if cores:
            os.sched_setaffinity(0, cores)
        self._summing_threads = min(max(len(os.sched_getaffinity(0)) // 2, 1), 8)
        self._backend: Backend = build(backend, **settings)
        self._layouts, self._epoch = layouts, epoch
        self._images: dict[str, mmap.mmap] = {}
        self._whole: set[str] = set()
        self._kept: set[str] = set()
        self._probes: dict[str, Probes] = {}
        self._version: int | None = None
        self._stepper: Stepper | None = None
        self._kept_images = KeptImages()

    def begin(self, kind: str) -> None:
        """Stop using a segment. Calls are served in order, so an answer means that none is left."""
        self._whole.discard(kind)
        self._kept.discard(kind)

    def commit(self, manifest: Mapping[str, Any]) -> dict[str, list[float | None]]:
        """Check a publication, copy it into the engine, and acknowledge with values read back."""
        kind, path = manifest["kind"], manifest["path"]
        self._whole.discard(kind)
        if kind == "full":  # vLLM forgets its adapter when the base changes.
            self._whole.clear()
        if path not in self._images:
            self._images[path] = segment.attach(path)
        held = segment.views(self._images[path])
        _check_layout(manifest["tensors"], self._layouts[kind], held)
        # Summing takes about as long as copying, so both run at once. Nothing samples meanwhile.
        with ThreadPoolExecutor(self._summing_threads) as pool:
            sums = pool.map(segment.checksum, [held[name] for name, *_ in manifest["tensors"]])
            self._backend.load(kind, path)
        for (name, *_, checksum), found in zip(manifest["tensors"], sums, strict=True):
            if found != checksum:
                raise ValueError(
                    f"The publication was cut off or damaged: {name} fails its checksum."
                )
        values = self._backend.read_back(manifest["probes"])
        self._whole.add(kind)
        self._probes[kind], self._version = manifest["probes"], manifest["version"]
        return values

    def exchange(
        self,
        add: Sequence[Mapping[str, Any]],
        release: Sequence[int],
        until: Until,
        sampling: dict | None = None,
        spool_path: str | None = None,
    ) -> dict[str, Any]:
        """Give orders to the batch, which `sampling` begins. Say what ended, from which weights."""
        if self._whole != set(self._layouts):
            raise RuntimeError("Generation is blocked until a whole publication arrives.")
        if sampling:
            show = partial(spool.append, spool_path) if spool_path else None
            self._stepper = Stepper(self._backend.open(sampling), show)
        assert self._stepper
        add = self._kept_images.received(add, release)
        ended, slots = self._stepper.exchange(add, release, until)
        return {"version": self._version, "epoch": self._epoch, "slots": slots, "ended": ended}

    def between_calls(self) -> bool:
        """Go on decoding, so that no replica waits for the trainer. Say if there was work."""
        return self._stepper is not None and self._stepper.step()

    def end_exchange(self) -> None:
        """Let go of the batch, and of its cache."""
        self._stepper, self._kept_images = None, KeptImages()

    def sleep(self) -> None:
        """Give the device's memory back. Generation is blocked until the engine wakes."""
        kept, self._whole = self._whole, set()
        self._kept = kept if self._backend.sleep() else set()

    def wake(self) -> dict[str, dict[str, list[float | None]]]:
        """Take the memory again, and read back each kind of publication that has survived."""
        self._backend.wake()
        values = {kind: self._backend.read_back(self._probes[kind]) for kind in self._kept}
        self._whole, self._kept = self._kept, set()
        return values


def _check_layout(
    tensors: list[tuple[str, str, tuple[int, ...], int]],
    layout: segment.Layout,
    held: Mapping[str, Any],
) -> None:
    counts = Counter(name for name, *_ in tensors)
    faults = {
        "missing": [name for name in layout if name not in counts or name not in held],
        "unknown": [name for name in {**counts, **held} if name not in layout],
        "repeated": [name for name, count in counts.items() if count > 1],
    }
    for fault, names in faults.items():
        if names:
            raise ValueError(f"The publication has a {fault} tensor: {names[0]}.")
    for name, dtype, shape, _ in tensors:
        if (dtype, tuple(shape)) != layout[name] or held[name].shape != tuple(shape):
            raise ValueError(
                f"The publication has a misshapen tensor: {name} must be {layout[name]}."
            )
