"""The embedded engine: the trainer's own Flax model, with a KV cache."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
from jax.sharding import Mesh

from grpojax.engines.decoding import Decoding, Wave, decoding_for
from grpojax.engines.engine import Future, Request, SamplingSettings, completions
from grpojax.engines.stop_strings import StopStrings
from grpojax.models.decoder import unstack
from grpojax.models.sharding import from_host, to_host
from grpojax.models.tensors import Architecture, Params
from grpojax.worker.server import Output

_TOKENS_BETWEEN_POLLS = 32


class JaxEngine:
    """Decodes whole groups in waves. It samples the arrays that it is given, uncopied."""

    def __init__(
        self,
        architecture: Architecture,
        mesh: Mesh,
        stop_ids: Collection[int],
        poll: Callable[[], None] = lambda: None,
        stop_strings: tuple[Sequence[str], str] | None = None,
    ) -> None:
        self.epoch = 1
        self.version: int | None = None
        self.params: Params = {}
        self._architecture, self._mesh, self._poll = architecture, mesh, poll
        self._stop_ids = tuple(sorted(stop_ids))
        self._stop_strings = StopStrings(*stop_strings) if stop_strings else None

    def publish(self, params: Params, version: int) -> None:
        """Make these weights the policy."""
        self.params, self.version = params, version

    def submit(self, requests: Sequence[Request], sampling: SamplingSettings) -> Future:
        """Sample when the result is asked for: this engine cannot work while the trainer does."""
        return Future(
            lambda: completions(self.sample(requests, sampling), self.version, self.epoch)
        )

    def sample(self, requests: Sequence[Request], sampling: SamplingSettings) -> list[list[Output]]:
        """Sample wave by wave. Prompts of like length share a wave, which shortens its prefill."""
        architecture = self._architecture
        params = {
            name: array
            if architecture.tensors[name].is_packed
            else array.astype(architecture.dtype)
            for name, array in self.params.items()
        }
        layers: list[Params] = []
        if sampling.unstacked:
            params, layers = unstack(architecture, params, self._mesh)
        kinds = [(request.is_continued, len(request.prompt)) for request in requests]
        order = sorted(range(len(requests)), key=kinds.__getitem__)
        groups: dict[int, list[Output]] = {}
        prompt_tokens, width = sampling.continued
        later = replace(sampling, prompt_tokens=prompt_tokens, wave=width)
        for is_continued, indices in groupby(order, lambda index: requests[index].is_continued):
            settings, waiting = later if is_continued else sampling, list(indices)
            decoding = decoding_for(architecture, self._mesh, self._stop_ids, settings)
            for start in range(0, len(waiting), settings.wave):
                wave = waiting[start : start + settings.wave]
                sampled = self._wave(decoding, params, layers, [requests[index] for index in wave])
                groups.update(zip(wave, sampled, strict=True))
        return [groups[index] for index in range(len(requests))]

    def _wave(
        self, decoding: Decoding, params: Params, layers: list[Params], requests: list[Request]
    ) -> list[list[Output]]:
        sampling = decoding.sampling
        prompts_WP = np.zeros((sampling.wave, decoding.blocks * decoding.block), np.int32)
        length_W = np.zeros(sampling.wave, np.int32)
        seeds_WG = np.zeros((sampling.wave, len(requests[0].seeds)), np.uint32)
        for w, request in enumerate(requests):
            length_W[w], seeds_WG[w] = len(request.prompt), request.seeds
            prompts_WP[w, : length_W[w]] = request.prompt
        tokens, *given = (
            from_host(x, self._mesh, "rows") for x in (prompts_WP, length_W, seeds_WG)
        )

        self._poll()
        prompts, own, wave = decoding.prefill(params, tokens, *given)
        ends_WG, checked = np.zeros(seeds_WG.shape, np.int32), 0
        for drawn in range(1, max(sampling.max_new_tokens, 2), _TOKENS_BETWEEN_POLLS):
            until = min(drawn + _TOKENS_BETWEEN_POLLS, sampling.max_new_tokens)
            own, wave = decoding.decode(params, layers, prompts, own, wave, *given, until)
            self._find_stop_strings(wave, ends_WG, checked)
            if (to_host(wave.done_WG) | (ends_WG > 0)).all():
                break
            checked = until
            self._poll()
        _, tokens_WGC, logprobs_WGC, length_WG, done_WG = map(to_host, wave)
        length_WG, done_WG = np.where(ends_WG, ends_WG, length_WG), done_WG | (ends_WG > 0)
        results = tokens_WGC, logprobs_WGC, length_WG, done_WG
        return [
            [
                Output(ids[:length].copy(), logprobs[:length].copy(), "stop" if done else "length")
                for ids, logprobs, length, done in zip(*(x[w] for x in results), strict=True)
            ]
            for w in range(len(requests))
        ]

    def _find_stop_strings(self, wave: Wave, ends_WG: np.ndarray, checked: int) -> None:
        """Note where completions end. A wave decodes them on, and what follows is dropped."""
        if self._stop_strings:
            tokens_WGC, length_WG = to_host(wave.tokens_WGC), to_host(wave.length_WG)
            for w, g in np.argwhere((ends_WG == 0) & (length_WG > checked)):
                ids = tokens_WGC[w, g, : length_WG[w, g]]
                ends_WG[w, g] = self._stop_strings.end(ids, checked) or 0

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
