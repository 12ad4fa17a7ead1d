"""What all algorithms share: shaped rewards, the scoring passes, and the adaptive weights."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

import numpy as np

from grpojax import token_sets
from grpojax.algorithms.entropy_bonus import EntropyBonus
from grpojax.algorithms.settings import needs_reference
from grpojax.config.schema import Config
from grpojax.learner.loss import Loss
from grpojax.learner.sample import TrainingSample
from grpojax.learner.scoring import Forward, Model, TokenScores
from grpojax.model_input import ModelInput
from grpojax.types import Episode, Group, Prompt

Context = Callable[[Prompt], ModelInput]
"""Gives the tokens that the policy reads in place of a prompt, when it is its own teacher."""

_SET_SIZE = "sampling/set_size"


@dataclass(frozen=True)
class Outcomes:
    """How each of a step's N episodes ended. `rewards_N` include the overlong penalty.

    N is that of a full batch, so that nothing recompiles. A short batch ends in invalid entries.
    """

    rewards_N: np.ndarray
    group_N: np.ndarray
    valid_N: np.ndarray
    groups: Sequence[Group] = ()

    @property
    def episodes(self) -> list[Episode]:
        """Those that the batch really has."""
        return [episode for group in self.groups for episode in group.episodes]

    @property
    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The arguments of the functions in `grpojax.advantages`."""
        return self.rewards_N, self.group_N, self.valid_N


@dataclass(frozen=True)
class Credit:
    """One training sample for each branch, in order. A sample's `episode` is its place among N.

    `has_signal` says whether some trained episode had another reward than one that it is
    compared with, or was graded by a teacher.
    """

    samples: list[TrainingSample]
    has_signal: bool
    metrics: Mapping[str, float] = field(default_factory=dict)

    @property
    def advantages(self) -> list[float]:
        """Each episode's, for the record. If its tokens differ, it is the first trained one's."""
        firsts = (next(own) for _, own in groupby(self.samples, lambda sample: sample.episode))
        trained = (s.advantages[s.trained] if s.trained.any() else s.advantages for s in firsts)
        return [float(values[:1].sum()) for values in trained]


def width_for(tokens: int, limit: int) -> int:
    """Give a table's width for so many tokens of an episode. Only several branches pass `limit`.

    Each new width is compiled anew, so it doubles.
    """
    while limit < tokens:
        limit *= 2
    return limit


def spans(samples: Sequence[TrainingSample]) -> Iterator[tuple[int, slice]]:
    """Give each sample's episode, and its place in that episode's `ids`."""
    ends: Counter[int] = Counter()
    for sample in samples:
        n = sample.episode
        assert n is not None
        ends[n] += len(sample.ids)
        yield n, slice(ends[n] - len(sample.ids), ends[n])


def with_context(
    samples: list[TrainingSample], groups: Sequence[Group], context: Context | None
) -> list[TrainingSample]:
    """Add any prompts that the policy reads as its own teacher, by each sample's `episode`."""
    if not context:
        return samples
    prompts = [group.prompt_of(episode) for group in groups for episode in group.episodes]
    ids = {prompt: context(prompt) for prompt in dict.fromkeys(prompts)}
    return [replace(s, teacher_prefix=ids[prompts[s.episode or 0]]) for s in samples]


class Algorithm(ABC):
    """Turns scored groups into training samples. A subclass writes `assign`."""

    def __init__(self, config: Config, forward: Forward, context: Context | None = None) -> None:
        self.config, self._forward, self._context = config, forward, context
        self._needs_reference = needs_reference(config)
        self.kl_coef = config.algorithm.kl_coef
        self._bonus = EntropyBonus(config.algorithm) if config.algorithm.entropy_target else None

    @classmethod
    def metric_names(cls, config: Config) -> list[str]:
        """List what `credit` and `observe` report."""
        names = ["kl", "kl_coef", "kl_per_completion"] if config.algorithm.kl_coef else []
        if config.algorithm.entropy_target:
            names.append("entropy_coef")
        if config.rollout.most_candidates:
            names.append(_SET_SIZE)
        return names

    @abstractmethod
    def assign(self, samples: list[TrainingSample], outcomes: Outcomes) -> Credit:
        """Give the samples their advantages."""

    def credit(self, groups: Sequence[Group]) -> Credit:
        """Make the training samples of a step."""
        rollout = self.config.rollout
        count = rollout.prompts_per_step * rollout.group_size
        rewards_N, group_N = np.zeros(count, np.float32), np.full(count, -1, np.int32)
        valid_N, samples = np.zeros(count, bool), list[TrainingSample]()
        members = [(number, e) for number, group in enumerate(groups) for e in group.episodes]
        for n, (number, episode) in enumerate(members):
            group_N[n], valid_N[n] = number, episode.reward is not None
            if episode.reward is not None:
                rewards_N[n] = episode.reward - self.overlong_penalty(episode)
            samples += self._samples(number, n, episode)
        samples = with_context(samples, groups, self._context)
        credit = self.assign(samples, Outcomes(rewards_N, group_N, valid_N, groups))
        algorithm = self.config.algorithm
        is_taught = (
            algorithm.teacher and algorithm.teacher_coef and not all(s.skipped for s in samples)
        )
        return replace(credit, has_signal=credit.has_signal or bool(is_taught))

    def is_trained(self, episode: Episode) -> bool:
        """Tell whether an episode is learnt from."""
        return episode.reward is not None

    def scored(self, samples: Sequence[TrainingSample]) -> list[TrainingSample]:
        """Add what the loss needs of the reference, the teacher and the value head as it is now."""
        algorithm, samples = self.config.algorithm, list(samples)
        wanted = [n for n, sample in enumerate(samples) if not sample.skipped]

        def scores(model: Model) -> Iterator[tuple[int, TokenScores]]:
            return zip(wanted, self._forward([samples[n] for n in wanted], model), strict=True)

        if self._needs_reference:
            for n, (logprobs, _) in scores("reference"):
                samples[n] = replace(samples[n], reference_logprobs=logprobs)
        if algorithm.teacher:
            for n, (logprobs, _) in scores("teacher"):
                samples[n] = replace(samples[n], teacher_logprobs=logprobs)
        if algorithm.has_critic:
            for n, (logprobs, values) in scores("policy"):
                samples[n] = replace(samples[n], old_logprobs=logprobs, old_values=values)
        return samples

    def adapted(self, loss: Loss, step: int) -> Loss:
        """Give the loss the numbers that change from step to step."""
        bonus = self._bonus.applied if self._bonus else 0.0
        return replace(loss, kl_coef=self.kl_coef, entropy_coef=bonus, step=step)

    def observe(self, credit: Credit, learned: Mapping[str, float]) -> dict[str, float]:
        """Join the update's metrics with this algorithm's, and adapt the coefficients.

        KL's controller is that of Ziegler et al. (arXiv 1909.08593, section 2.2).
        """
        algorithm, metrics = self.config.algorithm, {**learned, **credit.metrics}
        if self.config.rollout.most_candidates:
            sets = [sample.sets for sample in credit.samples if sample.sets is not None]
            metrics[_SET_SIZE] = token_sets.mean_size(sets)
        if self._bonus:
            metrics["entropy_coef"] = self._bonus.applied
            self._bonus.observe(metrics["entropy"])
        if not algorithm.kl_coef:
            return metrics
        lengths = [int(np.count_nonzero(sample.trained)) for sample in credit.samples]
        episodes = len({s.episode for s, n in zip(credit.samples, lengths, strict=True) if n})
        kl = metrics.setdefault("kl", 0.0) * sum(lengths) / max(episodes, 1)
        metrics |= {"kl_coef": self.kl_coef, "kl_per_completion": kl}
        if algorithm.kl_target:
            error = min(max(kl / algorithm.kl_target - 1, -0.2), 0.2)
            self.kl_coef *= 1 + error * min(episodes / algorithm.kl_horizon, 1)
        return metrics

    def state(self) -> dict[str, float]:
        """Give the numbers that a checkpoint must hold."""
        return {"kl_coef": self.kl_coef, **(self._bonus.state if self._bonus else {})}

    def restore(self, state: Mapping[str, float]) -> None:
        """Undo `state`. A number that it lacks stays as the config sets it."""
        self.kl_coef = state.get("kl_coef", self.kl_coef)
        if self._bonus:
            self._bonus.state = {name: state.get(name, x) for name, x in self._bonus.state.items()}

    def overlong_penalty(self, episode: Episode) -> float:
        """DAPO's soft penalty, which grows over the last tokens (arXiv 2503.14476, eq. 13).

        The limit holds for each branch, so the longest one counts.
        """
        length = max(len(branch.ids) for branch in episode.branches)
        algorithm, limit = self.config.algorithm, self.config.rollout.max_new_tokens
        buffer = limit // 5 if algorithm.overlong_buffer == "auto" else algorithm.overlong_buffer
        overrun = max(0, length - (limit - buffer)) / buffer if buffer else 0
        return overrun * algorithm.overlong_penalty

    def _samples(self, group: int, number: int, episode: Episode) -> Iterator[TrainingSample]:
        is_cut = self.config.algorithm.mask_truncated and episode.finish_reason == "length"
        is_trained = self.is_trained(episode) and not is_cut
        is_unrewarded = episode.reward is None and not (is_cut or is_trained)
        for branch in episode.branches:
            trained = branch.sampled if is_trained else np.broadcast_to(False, len(branch.ids))
            yield replace(
                TrainingSample.of(group, branch.prompt.ids, branch.ids, branch.media),
                episode=number,
                trained=trained,
                engine_logprobs=branch.logprobs,
                skipped=not trained.any(),
                unrewarded=branch.sampled if is_unrewarded else None,
                stale_tokens=branch.stale_tokens,
                routes=branch.routes,
                sets=branch.sets,
            )
