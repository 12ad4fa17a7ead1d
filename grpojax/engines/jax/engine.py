"""The embedded engine: the trainer's own Flax model, with a paged KV cache."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, closing
from functools import cached_property, partial

from jax.sharding import Mesh
from tokenizers import Tokenizer

from grpojax.engines.engine import Exchange, SamplingSettings
from grpojax.engines.inline_exchange import InlineExchange
from grpojax.engines.jax.batch import JaxBatch
from grpojax.engines.jax.decoding import Layers, decoding_for
from grpojax.engines.stop_strings import StopStrings
from grpojax.models.decoder import unstack
from grpojax.models.images import features_of
from grpojax.models.ops.kernels import PLAIN, Kernels
from grpojax.models.tensors import Architecture, Params


class JaxEngine:
    """Samples the arrays that it is given, uncopied. Stop strings need `tokenizer_file`."""

    def __init__(
        self,
        architecture: Architecture,
        mesh: Mesh,
        stop_ids: Collection[int],
        check_stop: Callable[[], None] = lambda: None,
        tokenizer_file: str | None = None,
        kernels: Kernels = PLAIN,
    ) -> None:
        self.epoch, self.slots = 1, 0
        self.version: int | None = None
        self.params: Params = {}
        self._architecture, self._mesh, self._check_stop = architecture, mesh, check_stop
        self._stop_ids, self._tokenizer_file = tuple(sorted(stop_ids)), tokenizer_file
        self._kernels = kernels

    def publish(self, params: Params, version: int) -> None:
        """Make these weights the policy."""
        self.params, self.version = params, version

    def open(
        self, sampling: SamplingSettings, previews: bool = False
    ) -> AbstractContextManager[Exchange]:
        """Sample during the calls that wait: this engine cannot work while the trainer does."""
        return closing(InlineExchange(self, self.batch(sampling), previews))

    def batch(self, sampling: SamplingSettings) -> JaxBatch:
        """Begin an empty batch, which holds the cache."""
        decoding = decoding_for(
            self._architecture, self._mesh, self._stop_ids, sampling, self._kernels
        )
        weights = self._weights(sampling.unstacked)
        # Given the learner's own arrays, the tower sees an image once for both.
        tower = partial(features_of, self._architecture, self._mesh, self.params)
        return JaxBatch(
            self._architecture,
            decoding,
            weights,
            self._mesh,
            self._stop_strings,
            self._check_stop,
            tower,
        )

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        assert self._tokenizer_file, "Stop strings need a tokenizer."
        return Tokenizer.from_file(self._tokenizer_file)

    def _stop_strings(self, strings: tuple[str, ...]) -> StopStrings:
        return StopStrings(strings, self._tokenizer)

    def _weights(self, unstacked: bool) -> tuple[Params, Layers]:
        architecture, tensors = self._architecture, self._architecture.tensors
        dtype = architecture.dtype
        params = {
            name: array if tensors[name].is_packed else array.astype(tensors[name].copied_as(dtype))
            for name, array in self.params.items()
            if tensors[name].role != "tower"
        }
        return unstack(architecture, params, self._mesh) if unstacked else (params, None)

    def sleep(self) -> None:
        """Do nothing: between calls this engine holds no memory of its own."""

    def wake(self) -> None:
        """Do nothing, as `sleep` does."""

    def pids(self) -> list[int]:
        """List no process."""
        return []

    def close(self) -> None:
        """Let go of the weights."""
        self.params = {}
