"""The learner: the weights, the optimizer, and the three calls that train them."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from grpojax.errors import RunFailure
from grpojax.learner.entropy import EntropyPasses
from grpojax.learner.forward import ForwardPass
from grpojax.learner.loss import Loss
from grpojax.learner.minibatches import with_episode_ratios
from grpojax.learner.optimizer import AdamW
from grpojax.learner.packing import Shapes
from grpojax.learner.parking import park, unpark
from grpojax.learner.passes import Passes
from grpojax.learner.programs import programs_for
from grpojax.learner.sample import TrainingSample
from grpojax.learner.scoring import FrozenModel, Model, TokenScores
from grpojax.models.sharding import to_host
from grpojax.models.tensors import Params


@dataclass(frozen=True)
class LearnerSettings:
    """What a learner must know before its first call.

    The first `lazy_updates` compile only the row sizes that they use. The next compiles the rest,
    and the entropy's pass too if it `expects_skipped` samples, so that no later one stalls. That
    pass has only the largest size, to spare compiling. With None, any size is compiled as it comes.
    """

    optimizer: AdamW
    keeps_reference: bool = False
    expects_skipped: bool = False
    lazy_updates: int | None = 1


class NotFinite(RunFailure):
    """An update was refused, and the weights are as they were."""


class _Gradient(NamedTuple):
    arrays: Params
    norm: jax.Array
    is_finite: bool


class Learner:
    """Owns the weights and the optimizer's state. All hosts make the same calls, in one order.

    `params` are the initial weights, which also give the reference policy. A resumed run replaces
    `arrays` afterwards. `check_stop` is called between micro-batches, and may raise to end a call.
    Only `optim_step` changes the weights, and it overwrites them.
    """

    def __init__(
        self,
        forward: ForwardPass,
        shapes: Shapes,
        settings: LearnerSettings,
        params: Params,
        check_stop: Callable[[], None] = lambda: None,
        teacher: FrozenModel | None = None,
    ) -> None:
        self.architecture, self.settings, self._teacher = forward.architecture, settings, teacher
        self._programs = programs_for(forward, settings.optimizer)
        self._passes = Passes(forward, shapes, settings.optimizer, check_stop)
        sizes = shapes.sizes if settings.lazy_updates is None else shapes.sizes[-1:]
        self._entropy = EntropyPasses(forward, replace(shapes, sizes=sizes), check_stop)
        self._gradient: _Gradient | None = None
        self._own_updates = 0

        tensors = self.architecture.tensors
        trainable = {name: array for name, array in params.items() if tensors[name].trainable}
        self.frozen = {name: array for name, array in params.items() if name not in trainable}
        self.arrays: dict[str, Any] = {
            "params": trainable,
            "adam": self._programs.fresh_adam(trainable),
        }
        initial = self.architecture.policy(trainable) if settings.keeps_reference else {}
        self._reference = {
            name: array.astype(self.architecture.reference_dtype(name), copy=True)
            for name, array in initial.items()
        }

    @property
    def policy(self) -> Params:
        """All the weights that an engine needs."""
        return self.architecture.policy(self.frozen | self.arrays["params"])

    @property
    def updates(self) -> int | None:
        """The optimizer updates made so far, or None if a failure has taken the state with it."""
        count = self.arrays.get("adam", {}).get("count")
        return None if count is None or count.is_deleted() else int(to_host(count))

    def forward(
        self, samples: Sequence[TrainingSample], model: Model = "policy"
    ) -> list[TokenScores]:
        """Score samples without a gradient. The reference is the initial weights."""
        if model == "teacher" and self._teacher:
            return self._taught(samples)
        if model == "teacher":  # The policy, by its own routers and over its whole vocabulary.
            samples = [sample.as_its_teacher_reads_it() for sample in samples]
        if model == "reference":
            by_its_own_routers = [replace(sample, routes=None) for sample in samples]
            return self._passes.score(self.frozen | self._reference, by_its_own_routers)
        return self._passes.score(self.frozen | self.arrays["params"], samples)

    def forward_backward(self, samples: Sequence[TrainingSample], loss: Loss) -> dict[str, float]:
        """Add the gradient of the samples' loss, by their `weights`, to the next update's.

        Give sums over their tokens, for `Totals`. If it raises, the whole gradient is dropped.
        """
        earlier, self._gradient, params = self._gradient, None, self.arrays["params"]
        if (lazy := self.settings.lazy_updates) is not None and self._own_updates >= lazy:
            self._passes.compile_the_rest(params, self.frozen, self._reference, loss)
            if "teacher" in loss.reads and not self._teacher:
                self._passes.compile_scoring(self.frozen | params)
            if self.settings.expects_skipped:
                self._entropy.compile_scoring(self.frozen | params)
        entropy, tokens = self._entropy.sums(self.frozen | params, samples)
        trained = [sample for sample in samples if not sample.skipped]
        if "episode_log_ratio" in loss.reads:
            trained = with_episode_ratios(trained, self.forward)
        gradient, sums = self._passes.gradient(
            params, self.frozen, trained, loss, earlier.arrays if earlier else None
        )
        norm = self._programs.norm(gradient)
        is_finite = all(map(math.isfinite, (float(to_host(norm)), *sums.values())))
        self._gradient = _Gradient(gradient, norm, is_finite and (not earlier or earlier.is_finite))
        return {**sums, "skipped_entropy": entropy, "skipped_tokens": tokens}

    def optim_step(self, learning_rate: float) -> dict[str, float]:
        """Apply the gradient and clear it. Give its norm and the work since the last update."""
        gradient, self._gradient = self._gradient, None
        assert gradient, "forward_backward comes first"
        if not gradient.is_finite:
            raise NotFinite(
                "The gradient or the loss is not finite, so it was kept from the weights. Look for "
                "huge rewards, a custom loss that divides by zero, or too high a "
                "train.learning_rate."
            )
        held = self.arrays["params"], self.arrays["adam"]
        state = self._programs.apply(*held, gradient.arrays, gradient.norm, learning_rate)
        self.arrays = dict(zip(("params", "adam"), jax.block_until_ready(state), strict=True))
        self._own_updates += 1
        if not math.isfinite(to_host(self._programs.norm(self.arrays["params"]))):
            raise RunFailure(
                "An update made the weights overflow. Lower train.learning_rate or "
                "train.weight_decay, in a new run.dir."
            )
        return {"updates": 1, "grad_norm": float(to_host(gradient.norm)), **self.take_counts()}

    def has_finite_gradient(self, samples: Sequence[TrainingSample], loss: Loss) -> bool:
        """Try some samples between two updates, and keep nothing of it."""
        self.forward_backward(samples, loss)
        gradient, self._gradient = self._gradient, None
        return bool(gradient and gradient.is_finite)

    def take_counts(self) -> dict[str, int]:
        """Give the tokens computed and the operations needed since the last call."""
        counts = [passes.take_counts() for passes in (self._passes, self._teacher) if passes]
        tokens, operations = map(sum, zip(*counts, strict=True))
        return {"tokens/computed": tokens, "operations": operations}

    @contextmanager
    def offloaded(self) -> Iterator[None]:
        """Keep every array in host memory for a while, so that an engine can have the devices."""
        teacher = self._teacher
        held = self.arrays, self.frozen, self._reference, teacher.params if teacher else {}
        parked = park(held)
        jax.tree.map(lambda array: array.delete(), held)
        try:
            yield
        finally:
            self.arrays, self.frozen, self._reference, teachers = unpark(parked)
            if teacher:
                teacher.params = teachers

    def _taught(self, samples: Sequence[TrainingSample]) -> list[TokenScores]:
        """Only the padding of the policy's vocabulary can lie past the teacher's.

        The teacher reads such a token as its own last, and gives it NaN, which the loss takes for
        no signal.
        """
        assert self._teacher
        last = self._teacher.spec.vocabulary - 1
        scores = self._teacher([replace(s, ids=np.minimum(s.ids, last)) for s in samples])
        pairs = zip(samples, scores, strict=True)
        return [TokenScores(np.where(s.ids > last, np.nan, x.logprobs), None) for s, x in pairs]
