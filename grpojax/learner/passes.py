"""The learner's passes over samples, one micro-batch at a time, for their gradient."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import jax

from grpojax.learner.forward import ForwardPass
from grpojax.learner.images import empty_batch, through_tower
from grpojax.learner.loss import Loss, Targets
from grpojax.learner.optimizer import AdamW
from grpojax.learner.packing import Microbatch, PackedRow, Shapes
from grpojax.learner.programs import Programs, place_batch, programs_for
from grpojax.learner.replicas import Replica, added_up, from_every_replica
from grpojax.learner.sample import TrainingSample
from grpojax.learner.scoring import ScoringPasses
from grpojax.learner.work import needed_work
from grpojax.models.tensors import Params


class Passes(ScoringPasses):
    """Feeds the learner's programs, and counts the work that they do."""

    def __init__(
        self, forward: ForwardPass, shapes: Shapes, optimizer: AdamW, check_stop: Callable[[], None]
    ) -> None:
        super().__init__(forward, shapes, check_stop)
        self._programs = {
            replica: programs_for(replace(forward, mesh=replica.mesh), optimizer)
            for replica in self._replicas
        }
        self._trained_sizes: defaultdict[Loss, set[int]] = defaultdict(set)

    def gradient(
        self,
        trainable: Params,
        frozen: Params,
        samples: Sequence[TrainingSample],
        loss: Loss,
        earlier: Params | None,
    ) -> tuple[Params, Counter[str]]:
        """Add the samples' gradient to any `earlier` one, which is used up. Also give the sums."""
        work = needed_work(self._architecture.spec, samples)
        self._operations += work.with_gradient(frozen=bool(self._architecture.lora))
        summing = {
            replica.number: _Sum(replica, programs, trainable, frozen, earlier)
            for replica, programs in self._programs.items()
        }
        self._architecture.numerics.make_room()
        for parts in self._microbatches(frozen | trainable, samples):
            for one, (rows, batch) in zip(summing.values(), parts, strict=True):
                inputs = _inputs(one.replica, rows, batch, loss)
                with self._compiling(batch.tokens.shape[1], self._trained_sizes[loss]):
                    d_features = one.start(*inputs)
                if d_features is not None:
                    model = self._architecture, one.replica.mesh, one.gradient, one.trainable
                    one.gradient = through_tower(*model, batch, rows, d_features)
            # The host stays one micro-batch ahead: enough to keep devices busy, and to stop soon.
            for one in summing.values():
                one.wait(but=1)
        sums: Counter[str] = Counter()
        for own in from_every_replica({n: one.wait() for n, one in summing.items()}, self._mesh):
            sums.update(own)
        return added_up([one.gradient for one in summing.values()], self._mesh), sums

    def compile_the_rest(
        self, trainable: Params, frozen: Params, reference: Params, loss: Loss
    ) -> None:
        """Compile for every size that has not come up yet, so that no later step has to."""
        for size in sorted(set(self._shapes.sizes) - self._trained_sizes[loss]):
            self._check_stop()
            with self._compiling(size, self._trained_sizes[loss]):
                for replica, programs in self._programs.items():
                    batch = empty_batch(self._forward, size, self._shapes)
                    inputs = _inputs(replica, [], batch, loss)
                    own, base = replica.view(trainable), replica.view(frozen)
                    programs.accumulate.lower(own, own, base, *inputs).compile()
        scored = {"old": trainable, "reference": reference}
        self.compile_scoring(*(frozen | scored[name] for name in scored if name in loss.reads))

    def _compiled(self) -> str:
        done = [*self._trained_sizes.values()] or [set()]
        reads = {name for loss in self._trained_sizes for name in loss.reads}
        if self._scored_sizes or reads & {"old", "reference"}:
            done.append(self._scored_sizes)
        return f"{sum(map(len, done))} of {len(done) * len(self._shapes.sizes)}"


def _inputs(
    replica: Replica, rows: Sequence[PackedRow], batch: Microbatch, loss: Loss
) -> tuple[Microbatch, Targets, Loss]:
    targets = jax.tree.map(lambda x: replica.put(x, "rows"), loss.targets(rows, batch.used.shape))
    return place_batch(batch, replica.put), targets, loss


class _Sum:
    """One replica's gradient and sums for the log, as they add up over its micro-batches."""

    def __init__(
        self,
        replica: Replica,
        programs: Programs,
        trainable: Params,
        frozen: Params,
        earlier: Params | None,
    ) -> None:
        self.replica, self._programs = replica, programs
        self.trainable, self._frozen = replica.view(trainable), replica.view(frozen)
        if earlier and replica.number == 0:  # The replicas' gradients are added up in the end.
            self.gradient = replica.view(earlier)
        else:
            self.gradient = programs.zeros(self.trainable)
        self._running: list[dict[str, jax.Array]] = []
        self._sums: Counter[str] = Counter()

    def start(self, *inputs: Microbatch | Targets | Loss) -> jax.Array | None:
        held = self.gradient, self.trainable, self._frozen
        d_features: jax.Array | None
        self.gradient, sums, d_features = self._programs.accumulate(*held, *inputs)
        self._running.append(sums)
        return d_features

    def wait(self, but: int = 0) -> Counter[str]:
        while len(self._running) > but:
            self._sums.update(jax.tree.map(float, jax.device_get(self._running.pop(0))))
        return self._sums
