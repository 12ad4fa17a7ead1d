"""The JAX engine inside a worker process, fed through the segment as vLLM is."""

from pathlib import Path

import jax
import numpy as np

from grpojax.engines.engine import SamplingSettings
from grpojax.engines.jax.engine import JaxEngine
from grpojax.engines.publisher import kind_of
from grpojax.learner.kernels import agreed_kernels
from grpojax.models.folder import Weights
from grpojax.models.loading import load
from grpojax.models.ops.kernels import Candidates
from grpojax.models.sharding import MeshShape
from grpojax.models.tensors import Architecture
from grpojax.runtime.caches import keep_compilations
from grpojax.runtime.hosts import ALONE
from grpojax.worker import progress
from grpojax.worker.batching import RunningBatch
from grpojax.worker.server import Probes


class JaxBackend:
    """Holds its own copy of the weights, in the compute type."""

    def __init__(
        self,
        architecture: Architecture,
        stop_ids: list[int],
        tensor_parallel: int,
        tokenizer_file: str | None = None,
        candidates: Candidates | None = None,
    ) -> None:
        keep_compilations()
        self._architecture, self._mesh = architecture, MeshShape(tensor=tensor_parallel).build()
        kernels = agreed_kernels(candidates or {}, architecture.spec, ALONE)
        self._engine = JaxEngine(
            architecture, self._mesh, stop_ids, progress.note, tokenizer_file, kernels
        )

    def load(self, kind: str, path: str) -> None:
        """Replace the published tensors one at a time, so that there is never a second model."""
        weights = Weights([Path(path)])
        for name, tensor in self._architecture.tensors.items():
            if kind_of(tensor) == kind:
                self._engine.params.pop(name, None)
                array = load(self._architecture, weights, self._mesh, wanted=name.__eq__)[name]
                self._engine.params[name] = array.astype(tensor.copied_as(self._architecture.dtype))

    def read_back(self, probes: Probes) -> dict[str, list[float | None]]:
        """Read the probed places from the device."""
        values: dict[str, list[float | None]] = {}
        for name, array in self._engine.params.items():
            names = self._architecture.tensors[name].public
            if names[0] in probes:
                places = np.array([probes[public] for public in names])
                values.update(zip(names, _picked(array, places).tolist(), strict=True))
        return values

    def open(self, sampling: dict) -> RunningBatch:
        """Begin an empty batch."""
        return self._engine.batch(SamplingSettings(**sampling))

    def sleep(self) -> bool:
        """Drop the weights."""
        self._engine.close()
        return False

    def wake(self) -> None:
        """Do nothing: the next publication allocates."""


@jax.jit
def _picked(array: jax.Array, places_LP2: jax.Array) -> jax.Array:
    layers = array.reshape(len(places_LP2), -1, array.shape[-1])
    pick = jax.vmap(lambda matrix, places: matrix[places[:, 0], places[:, 1]])
    return pick(layers, places_LP2).astype("float32")
