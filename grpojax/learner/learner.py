"""One update for every algorithm: an optional scoring pass, advantages, then minibatches."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from grpojax.advantages import informative
from grpojax.config.functions import load_optional
from grpojax.config.schema import Config
from grpojax.errors import PolicyMismatch, RunFailure
from grpojax.learner import credit
from grpojax.learner.logprobs import Scorer
from grpojax.learner.objective import Objective, Targets
from grpojax.learner.packing import Microbatch, Sample, Shapes, lay_out, pack
from grpojax.learner.parking import park, unpark
from grpojax.learner.programs import place_batch, programs_for
from grpojax.learner.work import needed_work
from grpojax.models.sharding import from_host, to_host
from grpojax.models.tensors import Params, without_value_head
from grpojax.placement.process import return_freed_memory
from grpojax.samples import Group


@dataclass(frozen=True)
class Update:
    """What a step did. It was useful if rewards differed and the gradient was not zero.

    `operations` counts what its passes through the model needed.
    """

    metrics: dict[str, float]
    advantages: list[float]
    useful: bool
    operations: int


class Learner:
    """Owns the weights and the optimizer. An update happens whole, or not at all.

    `params` are the initial weights, which give the reference policy; a resumed run sets `arrays`
    and `kl_coef` afterwards. `poll` is called between micro-batches, and may raise to end a step.
    Updates overwrite the weights, so a step that ends while `is_between_updates` cannot be undone
    here: its state must be dropped for the last checkpoint's.
    """

    def __init__(
        self,
        config: Config,
        scorer: Scorer,
        shapes: Shapes,
        params: Params,
        poll: Callable[[], None] = lambda: None,
    ) -> None:
        algorithm, tensors = config.algorithm, scorer.architecture.tensors()
        loss = load_optional(algorithm.loss, "algorithm.loss")
        self._advantage = load_optional(algorithm.advantage, "algorithm.advantage")
        self._programs = programs_for(scorer, Objective(algorithm, loss), config.train)
        self._config, self._mesh, self._shapes, self._poll = config, scorer.mesh, shapes, poll
        self._is_warm, self._computed, self.is_between_updates = False, 0, False
        self._architecture, self._operations = scorer.architecture, 0
        self.updates_a_step = config.train.passes * config.train.minibatches

        trainable = {name: array for name, array in params.items() if tensors[name].trainable}
        self.frozen = {name: array for name, array in params.items() if name not in trainable}
        self.arrays: dict[str, Any] = {
            "params": trainable,
            "adam": self._programs.fresh_adam(trainable),
        }
        self.kl_coef = algorithm.kl_coef
        initial = without_value_head(trainable) if algorithm.kl_coef else {}
        self._reference = {
            name: array.astype(scorer.architecture.dtype, copy=True)
            for name, array in initial.items()
        }

    @property
    def policy(self) -> Params:
        """All the weights that an engine needs."""
        return without_value_head(self.frozen | self.arrays["params"])

    @property
    def updates(self) -> int | None:
        """The optimizer updates made so far, or None if a failure has taken the state with it."""
        count = self.arrays.get("adam", {}).get("count")
        return None if count is None or count.is_deleted() else int(to_host(count))

    @contextmanager
    def offloaded(self) -> Iterator[None]:
        """Keep every array in host memory for a while, so that an engine can have the devices."""
        held = self.arrays, self.frozen, self._reference
        parked = park(held)
        jax.tree.map(lambda array: array.delete(), held)
        try:
            yield
        finally:
            self.arrays, self.frozen, self._reference = unpark(parked)

    def update(
        self,
        groups: Sequence[Group],
        rate: float,
        max_gap: float = math.inf,
        before_commit: Callable[[], object] = lambda: None,
    ) -> Update:
        """Train on one step's groups at the learning rate `rate`.

        `before_commit` is called at the last moment at which the step can still be abandoned.
        """
        algorithm, self._computed, self._operations = self._config.algorithm, 0, 0
        rollouts = credit.Rollouts.of(groups, self._config)
        samples: list[Sample] = []
        for number, group in enumerate(groups):
            for completion in group.completions:
                samples.append(Sample(len(samples), number, group.prompt.ids, completion.ids))
        targets, wanted, metrics = self._targets(rollouts, samples)
        if not self._is_warm:
            self._warm_up(targets)

        sums: Counter[str] = Counter()
        norms: list[float] = []
        parts = np.array_split(range(len(groups)), min(self._config.train.minibatches, len(groups)))
        for part in parts * self._config.train.passes:
            mask_NC = targets.mask & np.isin(rollouts.group_N, part)[:, None]
            weight_NC = credit.token_weights(mask_NC, algorithm.aggregation)
            chosen = [sample for sample in wanted if sample.group in part]
            gradient = self._gradient(chosen, targets._replace(weight=weight_NC), sums)
            norm = self._programs.norm(gradient)
            norms.append(float(to_host(norm)))
            _check(norms[-1], sums, max_gap)
            if len(norms) == len(parts) * self._config.train.passes:
                before_commit()
            state = self.arrays["params"], self.arrays["adam"]
            state = jax.block_until_ready(self._programs.apply(*state, gradient, norm, rate))
            self.arrays = dict(zip(("params", "adam"), state, strict=True))
            del gradient, state
            self.is_between_updates = True
        self.is_between_updates = False

        tokens, loss = max(sums.pop("tokens", 0), 1), sums.pop("loss", 0) / len(norms)
        metrics = {name: total / tokens for name, total in sums.items()} | metrics
        metrics |= {"loss": loss, "grad_norm": float(np.mean(norms)), "learning_rate": rate}
        metrics["tokens/computed"] = self._computed
        if algorithm.kl_coef:
            live = int(targets.mask.any(axis=1).sum())
            kl = metrics.setdefault("kl", 0.0) * int(targets.mask.sum()) / max(live, 1)
            metrics |= {"kl_coef": self.kl_coef, "kl_per_completion": kl}
            self.kl_coef = credit.adapted_kl_coef(self.kl_coef, kl, live, algorithm)
        first_advantages = targets.advantage[: len(samples), 0].tolist()
        return Update(
            metrics, first_advantages, self._was_useful(rollouts, norms), self._operations
        )

    def logprobs(
        self, params: Params, samples: Sequence[Sample], shape: tuple[int, ...]
    ) -> np.ndarray:
        """Score samples without a gradient: log-probabilities and values, [2, *shape]."""
        self._operations += sum(needed_work(self._architecture.spec, samples))
        results = np.zeros((2, *shape), np.float32)
        for batch in self._microbatches(samples):
            places = batch.sample[batch.used], batch.offset[batch.used]
            scores = self._programs.score(params, self._place(batch))
            for result, found in zip(results, scores, strict=True):
                if found is not None:
                    result[places] = to_host(found)[batch.used]
        return results

    def _targets(
        self, rollouts: credit.Rollouts, samples: list[Sample]
    ) -> tuple[Targets, list[Sample], dict[str, float]]:
        """Work out what the loss needs of each token, and which samples it needs at all."""
        algorithm, mask_NC = self._config.algorithm, rollouts.mask_NC
        targets = Targets(mask_NC, np.zeros_like(rollouts.engine_NC), None, rollouts.engine_NC)
        wanted = [sample for sample in samples if mask_NC[sample.index].any()]
        has_critic = algorithm.baseline == "value"
        if not has_critic:
            advantage_N = credit.outcome_advantages(rollouts, algorithm, self._advantage)
            targets = targets._replace(
                advantage=np.broadcast_to(advantage_N[:, None], mask_NC.shape)
            )
            if not (algorithm.kl_coef or algorithm.entropy_coef or algorithm.loss):
                # One group is scored even so, to keep the check on the engine alive.
                moving = [sample for sample in wanted if advantage_N[sample.index]]
                wanted = moving or [sample for sample in wanted if sample.group == wanted[0].group]
        if algorithm.kl_coef:
            reference_NC, _ = self.logprobs(self.frozen | self._reference, wanted, mask_NC.shape)
            targets = targets._replace(reference=reference_NC)
        if has_critic or self.updates_a_step > 1:
            old_NC, values_NC = self.logprobs(
                self.frozen | self.arrays["params"], wanted, mask_NC.shape
            )
            targets = targets._replace(old=old_NC)
        if not has_critic:
            return targets, wanted, {}

        metrics, kl_NC = {}, np.zeros_like(old_NC)
        if algorithm.kl_coef:
            kl_NC = credit.token_kl(old_NC, reference_NC, mask_NC, algorithm.kl_estimator)
            metrics["kl"] = float(kl_NC.sum() / max(mask_NC.sum(), 1))
        advantage_NC, returns_NC = credit.critic_advantages(
            rollouts, values_NC, self.kl_coef * kl_NC, algorithm
        )
        if mask_NC.any():
            values, returns = values_NC[mask_NC], returns_NC[mask_NC]
            metrics["value/mean"] = float(values.mean())
            metrics["value/explained_variance"] = float(
                1 - (returns - values).var() / (returns.var() + 1e-8)
            )
        targets = targets._replace(advantage=advantage_NC, old_value=values_NC, returns=returns_NC)
        return targets, wanted, metrics

    def _gradient(self, samples: Sequence[Sample], targets: Targets, sums: Counter[str]) -> Params:
        work = needed_work(self._architecture.spec, samples)
        self._operations += work.with_gradient(frozen=bool(self._architecture.lora))
        gradient = self._programs.zeros(self.arrays["params"])
        if self._mesh.devices.flat[0].platform == "cpu":
            return_freed_memory()  # The step's peak is next.
        running: dict[str, jax.Array] = {}
        for batch in self._microbatches(samples):
            # The host stays one micro-batch ahead: enough to keep devices busy, and to stop soon.
            finished, inputs = running, self._inputs(batch, targets)
            gradient, running = self._programs.accumulate(gradient, *inputs)
            sums.update({name: float(to_host(total)) for name, total in finished.items()})
        sums.update({name: float(to_host(total)) for name, total in running.items()})
        return gradient

    def _microbatches(self, samples: Sequence[Sample]) -> Iterator[Microbatch]:
        for batch in pack(samples, self._shapes):
            self._poll()
            self._computed += batch.tokens.size
            yield batch

    def _inputs(self, batch: Microbatch, targets: Targets) -> tuple[Any, ...]:
        slots = jax.tree.map(lambda array: array[batch.sample, batch.offset] * batch.used, targets)
        return (
            self.arrays["params"],
            self.frozen,
            self._place(batch),
            jax.tree.map(lambda array: from_host(array, self._mesh, "rows"), slots),
            self.kl_coef,
        )

    def _place(self, batch: Microbatch) -> Microbatch:
        return place_batch(batch, lambda array, *axes: from_host(array, self._mesh, *axes))

    def _warm_up(self, targets: Targets) -> None:
        """Compile for every size now, so that no later step has to."""
        for size in self._shapes.sizes:
            self._poll()
            batch = lay_out([], size, self._shapes)
            self._programs.accumulate.lower(
                self.arrays["params"], *self._inputs(batch, targets)
            ).compile()
            for needed, params in (
                (targets.old, self.arrays["params"]),
                (targets.reference, self._reference),
            ):
                if needed is not None:
                    self._programs.score.lower(self.frozen | params, self._place(batch)).compile()
        self._is_warm = True

    def _was_useful(self, rollouts: credit.Rollouts, norms: list[float]) -> bool:
        # A value head compares each completion with all others, so the batch is its group.
        groups_N = rollouts.group_N * (self._config.algorithm.baseline != "value")
        mixed_N = np.asarray(informative(rollouts.rewards_N, groups_N, rollouts.valid_N))
        return bool((mixed_N & rollouts.mask_NC.any(axis=1)).any()) and max(norms) > 0


def _check(norm: float, sums: Counter[str], max_gap: float) -> None:
    """Stop before a bad gradient reaches the weights."""
    if not all(map(math.isfinite, (norm, *sums.values()))):
        raise RunFailure(
            "The gradient or the loss is not finite, so it was kept from the weights. Look "
            "for huge rewards, a custom loss that divides by zero, or too high a "
            "train.learning_rate."
        )
    if (gap := sums["sampling/logprob_gap"] / max(sums["tokens"], 1)) > max_gap:
        raise PolicyMismatch(
            f"The engine's log-probabilities differ from the learner's by {gap:.4g} on average, "
            f"past rollout.max_logprob_gap ({max_gap}). The engine is not sampling the learner's "
            "policy; check rollout.vllm for settings that change the model or its sampling."
        )
