"""Sharing a step's samples among its optimizer updates, and weighing their tokens."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from grpojax.learner.loss import Loss
from grpojax.learner.sample import TrainingSample
from grpojax.learner.scoring import Forward


@dataclass(frozen=True)
class Minibatches:
    """A step makes `passes` × `count` optimizer updates, each on whole prefixes in order.

    `aggregation` and `max_tokens` say how an update's loss is averaged: see `token_weights`. An
    episode's importance weight is the product of its tokens', unless it `is_geometric`.
    """

    count: int
    passes: int
    aggregation: str
    max_tokens: int
    is_geometric: bool = False

    def of(
        self, samples: Sequence[TrainingSample], loss: Loss, forward: Forward
    ) -> list[list[TrainingSample]]:
        """Give each update's samples, with their weights and any old log-probabilities.

        Those are scored for the samples that are trained on after the weights have changed. In
        one pass over four minibatches, that is the last three. A second pass adds the first.
        """
        sharing = defaultdict(list)
        for sample in samples:
            sharing[sample.prefix_id].append(sample)
        split = np.array_split(list(sharing), min(self.count, len(sharing)))
        parts = [self._weighed([s for key in keys for s in sharing[key]]) for keys in split]
        later = parts[1:] if self.passes == 1 else parts
        wanted = [s for part in later for s in part if s.old_logprobs is None and not s.skipped]
        if wanted and loss.reads_old:
            pairs = zip(wanted, forward(wanted), strict=True)
            scored = {s: replace(s, old_logprobs=logprobs) for s, (logprobs, _) in pairs}
            parts = [[scored.get(sample, sample) for sample in part] for part in parts]
        if "episode_log_weight" in loss.reads:
            parts = [_with_episode_weights(part, forward, self.is_geometric) for part in parts]
        return parts * self.passes

    def _weighed(self, samples: Sequence[TrainingSample]) -> list[TrainingSample]:
        lengths: Counter[Hashable] = Counter()
        for sample in samples:
            lengths[sample.episode_key] += int(np.count_nonzero(sample.trained))
        weights = token_weights(np.array(list(lengths.values())), self.aggregation, self.max_tokens)
        by_episode = dict(zip(lengths, weights, strict=True))
        return [replace(sample, weights=by_episode[sample.episode_key]) for sample in samples]


def token_weights(lengths: np.ndarray, aggregation: str, max_tokens: int) -> np.ndarray:
    """Give each episode the share of an update's loss that each of its trained tokens has.

    `token_mean` averages over all tokens (DAPO, arXiv 2503.14476), `sequence_mean` within each
    episode first (GRPO, arXiv 2402.03300), and `constant` as if each had `max_tokens` (Dr. GRPO,
    arXiv 2503.20783). Episodes with no trained token leave the denominator too.
    """
    episodes = np.count_nonzero(lengths)
    denominator = {
        "token_mean": lengths.sum(),
        "sequence_mean": lengths * episodes,
        "constant": episodes * max_tokens,
    }[aggregation]
    return np.asarray((lengths > 0) / np.maximum(denominator, 1), np.float32)


def _with_episode_weights(
    samples: list[TrainingSample], forward: Forward, mean: bool
) -> list[TrainingSample]:
    """Tell the branches of each episode its log(p_old / p_engine), which may take a pass."""
    counts = Counter(s.episode_key for s in samples)
    computed = {s.episode_key for s in samples if counts[s.episode_key] > 1 and not s.skipped}
    branches = [sample for sample in samples if sample.episode_key in computed]
    unscored = [sample for sample in branches if sample.old_logprobs is None]
    scores = dict(zip(unscored, forward(unscored) if unscored else (), strict=True))
    parts = defaultdict(list)
    for s in branches:
        old = scores[s].logprobs if s.old_logprobs is None else s.old_logprobs
        parts[s.episode_key].append((old - s.engine_logprobs)[s.trained])
    found = {key: (np.mean if mean else np.sum)(np.concatenate(x)) for key, x in parts.items()}
    return [replace(s, episode_log_weight=found.get(s.episode_key, np.nan)) for s in samples]


def with_episode_ratios(samples: list[TrainingSample], forward: Forward) -> list[TrainingSample]:
    """Tell the branches of each episode its mean log-ratio, which takes a pass over them."""
    counts = Counter(s.episode_key for s in samples if s.old_logprobs is not None)
    if not (branches := [sample for sample in samples if counts[sample.episode_key] > 1]):
        return samples
    ratios = defaultdict(list)
    for sample, (logprobs, _) in zip(branches, forward(branches), strict=True):
        ratios[sample.episode_key].append((logprobs - sample.old_logprobs)[sample.trained])
    means = {key: float(np.concatenate(own).mean()) for key, own in ratios.items()}
    return [replace(s, episode_log_ratio=means.get(s.episode_key, np.nan)) for s in samples]
