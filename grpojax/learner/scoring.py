"""Passes without a gradient, one micro-batch at a time, and the models that only ever get those."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Literal, NamedTuple, Protocol

import jax
import numpy as np

from grpojax.learner.forward import ForwardPass
from grpojax.learner.images import empty_batch, with_images
from grpojax.learner.packing import (
    Microbatch,
    PackedRow,
    Shapes,
    alignment_of,
    pack,
    sample_slots,
)
from grpojax.learner.programs import place_batch, scoring_program
from grpojax.learner.replicas import Replica, from_every_replica, local_meshes
from grpojax.learner.sample import TrainingSample
from grpojax.learner.work import needed_work
from grpojax.models.images import features_of
from grpojax.models.sharding import to_host
from grpojax.models.tensors import Params
from grpojax.runtime.phases import phase

_Part = tuple[list[PackedRow], Microbatch]
"""One replica's rows of a micro-batch."""


class TokenScores(NamedTuple):
    """One sample's log-probabilities and, from a model with a head of one number, its values."""

    logprobs: np.ndarray
    values: np.ndarray | None


Model = Literal["policy", "reference", "teacher"]


class Forward(Protocol):
    """`Learner.forward`, as algorithms get it. Every host calls it together, on its main thread."""

    def __call__(
        self, samples: Sequence[TrainingSample], model: Model = "policy"
    ) -> list[TokenScores]:
        """Score each sample's tokens, without a gradient."""


class ScoringPasses:
    """Feeds the program that scores, and counts the work that it does."""

    def __init__(
        self, forward: ForwardPass, shapes: Shapes, check_stop: Callable[[], None]
    ) -> None:
        self._architecture, self._mesh = forward.architecture, forward.mesh
        self._shapes = replace(shapes, alignment=alignment_of(forward.architecture.spec))
        self._forward, self._check_stop = forward, check_stop
        self._replicas = [Replica(*item) for item in local_meshes(forward.mesh).items()]
        self._scorers = {r: self._program(replace(forward, mesh=r.mesh)) for r in self._replicas}
        self._computed, self._operations = 0, 0
        self._scored_sizes: set[int] = set()

    def score(self, params: Params, samples: Sequence[TrainingSample]) -> list[TokenScores]:
        """Score samples. With several hosts, all must call this together."""
        self._operations += sum(needed_work(self._architecture.spec, samples))
        places = {sample: place for place, sample in enumerate(samples)}
        views = [replica.view(params) for replica in self._replicas]
        found: dict[int, dict[int, TokenScores]] = {r.number: {} for r in self._replicas}
        for parts in self._microbatches(params, samples):
            with self._compiling(parts[0][1].tokens.shape[1], self._scored_sizes):
                running = [
                    self._scorers[replica](view, place_batch(batch, replica.put))
                    for replica, view, (_, batch) in zip(self._replicas, views, parts, strict=True)
                ]
            for own, scores, (rows, _) in zip(found.values(), running, parts, strict=True):
                logprobs, values = jax.tree.map(to_host, scores)
                for sample, slots in sample_slots(rows):
                    own[places[sample]] = TokenScores(
                        logprobs[slots], None if values is None else values[slots]
                    )
        merged = {n: x for own in from_every_replica(found, self._mesh) for n, x in own.items()}
        return [merged[places[sample]] for sample in samples]

    def compile_scoring(self, *models: Params) -> None:
        """Compile for every size that has not come up yet, so that no later step has to."""
        if not models:
            return
        for size in sorted(set(self._shapes.sizes) - self._scored_sizes):
            self._check_stop()
            with self._compiling(size, self._scored_sizes):
                for replica, scorer in self._scorers.items():
                    batch = place_batch(empty_batch(self._forward, size, self._shapes), replica.put)
                    for params in models:
                        scorer.lower(replica.view(params), batch).compile()

    def take_counts(self) -> tuple[int, int]:
        """Give the tokens computed and the operations needed since the last call."""
        counts, self._computed, self._operations = (self._computed, self._operations), 0, 0
        return counts

    def _program(self, forward: ForwardPass) -> jax.stages.Wrapped:
        return scoring_program(forward)

    def _compiling(self, size: int, done: set[int]) -> AbstractContextManager[None]:
        """Name the phase, if this is a program's first use at this size."""
        if size in done:
            return nullcontext()
        done.add(size)
        return phase(f"compiling {self._compiled()}")

    def _compiled(self) -> str:
        model = "a reward model" if self._architecture.classifier else "the teacher"
        return f"{len(self._scored_sizes)} of {len(self._shapes.sizes)} for {model}"

    def _microbatches(
        self, params: Params, samples: Sequence[TrainingSample]
    ) -> Iterator[tuple[_Part, ...]]:
        count, forward = self._mesh.shape["replica"], self._forward
        media = (image for sample in samples for image in sample.media)
        features = features_of(self._architecture, self._mesh, params, media, self._check_stop)
        streams = (pack(samples, self._shapes, replica.number, count) for replica in self._replicas)
        for parts in zip(*streams, strict=True):
            self._check_stop()
            self._computed += parts[0][1].tokens.size * count
            yield tuple((rows, with_images(forward, x, rows, features)) for rows, x in parts)


class FrozenModel(ScoringPasses):
    """A teacher or a reward model: the decoder with no optimizer."""

    def __init__(
        self, forward: ForwardPass, shapes: Shapes, params: Params, check_stop: Callable[[], None]
    ) -> None:
        super().__init__(forward, shapes, check_stop)
        self.params, self.spec = params, forward.architecture.spec

    def __call__(self, samples: Sequence[TrainingSample]) -> list[TokenScores]:
        """Score samples. The first call compiles what it needs, and the second the rest."""
        if self._scored_sizes:
            self.compile_scoring(self.params)
        # Another tokenizer may make more tokens of a text than were planned for.
        planned, room = self._shapes, self._shapes.room
        longest = max((room(len(s.prefix)) + room(len(s.ids)) for s in samples), default=0)
        while self._shapes.sizes[-1] < longest:
            sizes = self._shapes.sizes
            self._shapes = replace(planned, sizes=(*sizes, 2 * sizes[-1]))
        try:
            return self.score(self.params, samples)
        finally:
            self._shapes = planned
