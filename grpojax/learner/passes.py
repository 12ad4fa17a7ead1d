"""Passes over samples, one micro-batch at a time: to score them, or for their gradient."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from grpojax.learner.forward import ForwardPass
from grpojax.learner.objective import Objective
from grpojax.learner.optimizer import AdamW
from grpojax.learner.packing import Microbatch, PackedRow, Shapes, lay_out, pack, sample_slots
from grpojax.learner.programs import place_batch, programs_for
from grpojax.learner.replicas import Replica, added_up, from_every_replica, local_meshes
from grpojax.learner.sample import TrainingSample
from grpojax.learner.work import needed_work
from grpojax.models.sharding import to_host
from grpojax.models.tensors import Params
from grpojax.phases import phase

_Part = tuple[list[PackedRow], Microbatch]
"""One replica's rows of a micro-batch."""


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
        optimizer: AdamW,
        poll: Callable[[], None],
    ) -> None:
        self._architecture, self._mesh = forward.architecture, forward.mesh
        self._shapes, self._objective, self._poll = shapes, objective, poll
        self._replicas = [
            Replica(number, mesh, programs_for(replace(forward, mesh=mesh), objective, optimizer))
            for number, mesh in local_meshes(forward.mesh).items()
        ]
        self._computed, self._operations = 0, 0
        self._trained_sizes: set[int] = set()
        self._scored_sizes: set[int] = set()

    def score(self, params: Params, samples: Sequence[TrainingSample]) -> list[TokenScores]:
        """Score samples without a gradient."""
        self._operations += sum(needed_work(self._architecture.spec, samples))
        places = {sample: place for place, sample in enumerate(samples)}
        views = [replica.view(params) for replica in self._replicas]
        found: dict[int, dict[int, TokenScores]] = {r.number: {} for r in self._replicas}
        for parts in self._microbatches(samples):
            with self._compiling(parts[0][1].tokens.shape[1], self._scored_sizes):
                running = [
                    replica.programs.score(view, place_batch(batch, replica.put))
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
        summing = {r.number: _Sum(r, trainable, frozen, kl_coef) for r in self._replicas}
        self._architecture.backend.make_room()
        for parts in self._microbatches(list(weights)):
            for one, (rows, batch) in zip(summing.values(), parts, strict=True):
                inputs = self._inputs(one.replica, rows, batch, weights)
                with self._compiling(batch.tokens.shape[1], self._trained_sizes):
                    one.start(*inputs)
            # The host stays one micro-batch ahead: enough to keep devices busy, and to stop soon.
            for one in summing.values():
                one.wait(but=1)
        for own in from_every_replica({n: one.wait() for n, one in summing.items()}, self._mesh):
            sums.update(own)
        return added_up([one.gradient for one in summing.values()], self._mesh)

    def compile_the_rest(self, trainable: Params, frozen: Params, reference: Params) -> None:
        """Compile for every size that has not come up yet, so that no later step has to."""
        scored = [trainable] * self._objective.needs_old_logprobs + [reference] * bool(reference)
        for size in self._shapes.sizes:
            if size in self._trained_sizes and (size in self._scored_sizes or not scored):
                continue
            self._poll()
            for replica in self._replicas:
                batch, targets = self._inputs(replica, [], lay_out([], size, self._shapes), {})
                own, base = replica.view(trainable), replica.view(frozen)
                with self._compiling(size, self._trained_sizes):
                    replica.programs.accumulate.lower(own, own, base, batch, targets, 0.0).compile()
                for params in scored:
                    with self._compiling(size, self._scored_sizes):
                        replica.programs.score.lower(base | replica.view(params), batch).compile()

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
        kinds = 1 + bool(scores or self._scored_sizes)
        return phase(f"compiling {count} of {len(self._shapes.sizes) * kinds}")

    def _microbatches(self, samples: Sequence[TrainingSample]) -> Iterator[tuple[_Part, ...]]:
        count = self._mesh.shape["replica"]
        streams = (pack(samples, self._shapes, replica.number, count) for replica in self._replicas)
        for parts in zip(*streams, strict=True):
            self._poll()
            self._computed += parts[0][1].tokens.size * count
            yield parts

    def _inputs(
        self,
        replica: Replica,
        rows: Sequence[PackedRow],
        batch: Microbatch,
        weights: Mapping[TrainingSample, float],
    ) -> tuple[Any, Any]:
        targets = self._objective.targets(rows, batch.used.shape, weights)
        placed = jax.tree.map(lambda array: replica.put(array, "rows"), targets)
        return place_batch(batch, replica.put), placed


class _Sum:
    """One replica's gradient and sums for the log, as they add up over its micro-batches."""

    def __init__(self, replica: Replica, trainable: Params, frozen: Params, kl_coef: float) -> None:
        self.replica, self._kl_coef = replica, kl_coef
        self._params = replica.view(trainable), replica.view(frozen)
        self.gradient: Params = replica.programs.zeros(self._params[0])
        self._running: list[dict[str, jax.Array]] = []
        self._sums: Counter[str] = Counter()

    def start(self, batch: Microbatch, targets: Any) -> None:
        self.gradient, sums = self.replica.programs.accumulate(
            self.gradient, *self._params, batch, targets, self._kl_coef
        )
        self._running.append(sums)

    def wait(self, but: int = 0) -> Counter[str]:
        while len(self._running) > but:
            self._sums.update({name: float(to_host(x)) for name, x in self._running.pop(0).items()})
        return self._sums
