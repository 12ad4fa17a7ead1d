"""Passes over samples, one micro-batch at a time: to score them, or for their gradient."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import jax
import numpy as np

from grpojax.learner.forward import ForwardPass
from grpojax.learner.objective import Objective
from grpojax.learner.packing import Microbatch, PackedRow, Shapes, lay_out, pack, sample_slots
from grpojax.learner.programs import Programs, place_batch
from grpojax.learner.sample import TrainingSample
from grpojax.learner.work import needed_work
from grpojax.models.sharding import from_host, to_host
from grpojax.models.tensors import Params
from grpojax.phases import phase


class TokenScores(NamedTuple):
    """One sample's log-probabilities and, from a model with a value head, its values."""

    logprobs: np.ndarray
    values: np.ndarray | None


class Passes:
    """Feeds the learner's programs, and counts the work that they do."""

    def __init__(
        self,
        forward: ForwardPass,
        shapes: Shapes,
        objective: Objective,
        programs: Programs,
        poll: Callable[[], None],
    ) -> None:
        self._architecture, self._mesh, self._shapes = forward.architecture, forward.mesh, shapes
        self._objective, self._programs, self._poll = objective, programs, poll
        self._computed, self._operations = 0, 0
        self._trained_sizes: set[int] = set()
        self._scored_sizes: set[int] = set()

    def score(self, params: Params, samples: Sequence[TrainingSample]) -> list[TokenScores]:
        """Score samples without a gradient."""
        self._operations += sum(needed_work(self._architecture.spec, samples))
        found: dict[TrainingSample, TokenScores] = {}
        for rows, batch in self._microbatches(samples):
            with self._compiling(batch.tokens.shape[1], self._scored_sizes):
                scores = self._programs.score(params, place_batch(batch, self._put))
            logprobs, values = jax.tree.map(to_host, scores)
            for sample, slots in sample_slots(rows):
                found[sample] = TokenScores(
                    logprobs[slots], None if values is None else values[slots]
                )
        return [found[sample] for sample in samples]

    def gradient(
        self,
        trainable: Params,
        frozen: Params,
        weights: Mapping[TrainingSample, float],
        kl_coef: float,
        sums: Counter[str],
    ) -> Params:
        """Give the gradient over samples, each with its tokens' weight, and add to `sums`."""
        work = needed_work(self._architecture.spec, list(weights))
        self._operations += work.with_gradient(frozen=bool(self._architecture.lora))
        gradient = self._programs.zeros(trainable)
        self._architecture.backend.make_room()
        running: dict[str, jax.Array] = {}
        for rows, batch in self._microbatches(list(weights)):
            # The host stays one micro-batch ahead: enough to keep devices busy, and to stop soon.
            finished, inputs = running, self._inputs(rows, batch, weights)
            with self._compiling(batch.tokens.shape[1], self._trained_sizes):
                gradient, running = self._programs.accumulate(
                    gradient, trainable, frozen, *inputs, kl_coef
                )
            sums.update({name: float(to_host(total)) for name, total in finished.items()})
        sums.update({name: float(to_host(total)) for name, total in running.items()})
        return gradient

    def compile_the_rest(self, trainable: Params, frozen: Params, reference: Params) -> None:
        """Compile for every size that has not come up yet, so that no later step has to."""
        scored = [trainable] * self._objective.needs_old_logprobs + [reference] * bool(reference)
        for size in self._shapes.sizes:
            if size in self._trained_sizes and (size in self._scored_sizes or not scored):
                continue
            self._poll()
            batch, targets = self._inputs([], lay_out([], size, self._shapes), {})
            with self._compiling(size, self._trained_sizes):
                arguments = trainable, trainable, frozen, batch, targets, 0.0
                self._programs.accumulate.lower(*arguments).compile()
            for params in scored:
                with self._compiling(size, self._scored_sizes):
                    self._programs.score.lower(frozen | params, batch).compile()

    def take_counts(self) -> tuple[int, int]:
        """Give the tokens computed and the operations needed since the last call."""
        counts, self._computed, self._operations = (self._computed, self._operations), 0, 0
        return counts

    def _compiling(self, size: int, done: set[int]) -> AbstractContextManager[None]:
        """Name the phase, if this is a program's first use at this size."""
        if size in done:
            return nullcontext()
        done.add(size)
        count = len(self._trained_sizes) + len(self._scored_sizes)
        scores = self._objective.needs_old_logprobs or self._objective.needs_reference
        return phase(f"compiling {count} of {len(self._shapes.sizes) * (1 + scores)}")

    def _microbatches(
        self, samples: Sequence[TrainingSample]
    ) -> Iterator[tuple[list[PackedRow], Microbatch]]:
        for rows, batch in pack(samples, self._shapes):
            self._poll()
            self._computed += batch.tokens.size
            yield rows, batch

    def _inputs(
        self, rows: Sequence[PackedRow], batch: Microbatch, weights: Mapping[TrainingSample, float]
    ) -> tuple[Any, Any]:
        targets = self._objective.targets(rows, batch.used.shape, weights)
        return place_batch(batch, self._put), jax.tree.map(lambda x: self._put(x, "rows"), targets)

    def _put(self, array: np.ndarray, *axes: str) -> jax.Array:
        return from_host(array, self._mesh, *axes)
