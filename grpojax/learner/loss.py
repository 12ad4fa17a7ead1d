"""A loss as a list of pure functions, and what it is given of a micro-batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from grpojax.learner.forward import Scores, Summed
from grpojax.learner.packing import PackedRow, sample_slots
from grpojax.learner.sample import TrainingSample


class Targets(NamedTuple):
    """The samples' arrays in a micro-batch's slots: [rows, slots]. Those not read are None.

    `weight` is the token's share of the whole update's loss, and 0 where `mask` is false. `old`
    holds log-probabilities before the step's first update, and is None if there is only one. It
    is NaN in that first update, whose own forward pass gives them.
    """

    mask: Any
    weight: Any
    advantage: Any
    engine: Any
    old: Any = None
    reference: Any = None
    old_value: Any = None
    returns: Any = None
    used: Any = None
    fresh: Any = None
    teacher: Any = None
    episode_log_ratio: Any = None
    episode_log_weight: Any = None


_READERS: dict[str, Callable[[TrainingSample], Any]] = {
    "mask": lambda s: s.trained,
    "weight": lambda s: s.trained * np.float32(s.weights),
    "advantage": lambda s: s.advantages,
    "engine": lambda s: s.engine_logprobs,
    "old": lambda s: np.nan if s.old_logprobs is None else s.old_logprobs,
    "reference": lambda s: s.reference_logprobs,
    "old_value": lambda s: s.old_values,
    "returns": lambda s: s.returns,
    "used": lambda s: True,
    "fresh": lambda s: np.arange(len(s.ids)) >= s.stale_tokens,
    "teacher": lambda s: s.teacher_logprobs,
    "episode_log_ratio": lambda s: s.episode_log_ratio,
    "episode_log_weight": lambda s: s.episode_log_weight,
}


class TokenInputs(NamedTuple):
    """What each term is given, and gives to the next. Log-probabilities are 0 outside the mask.

    `ratio` is to the learner's own policy before the step, and so 1 in a step of one update.
    `log_weight` is log(p_old / p_engine), and `loss` is each token's so far.
    """

    scores: Scores
    targets: Targets
    sequence: jax.Array
    kl_coef: Any
    entropy_coef: Any
    step: Any
    logprobs: jax.Array
    old: jax.Array
    engine: jax.Array
    reference: jax.Array
    ratio: jax.Array
    log_weight: jax.Array
    advantage: jax.Array
    loss: Any


Applied = tuple[TokenInputs, tuple[jax.Array, ...]]
"""The next term's inputs, and each token's figures for the log."""


class Term(NamedTuple):
    """`function(inputs, *settings)`, the optional `Targets` that it reads, and what it logs."""

    function: Callable[..., Applied]
    settings: tuple[Any, ...]
    reads: tuple[str, ...]
    logs: tuple[str, ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Loss:
    """Terms from `terms.py`, applied in order: a policy loss, with its corrections and additions.

    GRPO with truncated importance sampling and a KL penalty is

        Loss((clipped(0.2, 0.2, None), importance_weighted(2.0), kl_penalty("k3")), kl_coef=0.04)

    Losses with equal terms are compiled once, as the coefficients and `step` are arguments of the
    program. Unless it `reads_old`, the old policy is taken to be the current one.
    """

    terms: tuple[Term, ...] = field(metadata={"static": True})
    reads_old: bool = field(default=False, metadata={"static": True})
    kl_coef: float = field(default=0.0, compare=False)
    entropy_coef: float = field(default=0.0, compare=False)
    step: int = field(default=1, compare=False)

    @property
    def reads(self) -> set[str]:
        """The optional `Targets` that it needs."""
        names = {name for term in self.terms for name in term.reads}
        return names | {"old"} if self.reads_old else names

    @property
    def by_token(self) -> bool:
        """Whether each token's term is known to depend on no other token."""
        return not self.reads & {"used", "episode_log_ratio", "episode_log_weight"}

    def targets(self, rows: Sequence[PackedRow], shape: tuple[int, ...]) -> Targets:
        """Lay out what it needs of a micro-batch's samples."""
        arrays, slots = {}, list(sample_slots(rows))
        for name in ("mask", "weight", "advantage", "engine", *self.reads):
            dtype = bool if name in ("mask", "used", "fresh") else np.float32
            arrays[name] = np.zeros(shape, dtype)
            for sample, index in slots:
                arrays[name][index] = _READERS[name](sample)
        return Targets(**arrays)

    def __call__(self, scores: Scores, targets: Targets, sequence_RT: jax.Array) -> Summed:
        """Give this micro-batch's part of the loss, and sums over its tokens for the log."""
        mask = targets.mask
        scores = scores._replace(logprobs_KRT=jnp.where(mask, scores.logprobs_KRT, 0))
        logprobs = scores.logprobs_KRT[-1]
        old = jax.lax.stop_gradient(logprobs)
        if targets.old is not None:
            old = jnp.where(jnp.isnan(targets.old), old, targets.old)
        old, engine = jnp.where(mask, old, 0), jnp.where(mask, targets.engine, 0)
        x = TokenInputs(
            scores=scores,
            targets=targets,
            sequence=sequence_RT,
            kl_coef=self.kl_coef,
            entropy_coef=self.entropy_coef,
            step=self.step,
            logprobs=logprobs,
            old=old,
            engine=engine,
            reference=old if targets.reference is None else jnp.where(mask, targets.reference, 0),
            ratio=jnp.exp(logprobs - old),
            log_weight=old - engine,
            advantage=targets.advantage,
            loss=0.0,
        )
        figures = {"tokens": mask, "entropy": scores.entropy_RT}
        for term in self.terms:
            x, logged = term.function(x, *term.settings)
            figures.update(zip(term.logs, logged, strict=True))
        figures["loss"] = x.loss * targets.weight
        sums = {name: jnp.where(mask, y, 0).sum(dtype=jnp.float32) for name, y in figures.items()}
        return sums["loss"], sums
