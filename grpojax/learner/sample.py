"""The learner's only input."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

import numpy as np

from grpojax.model_input import Media, ModelInput, moved


@dataclass(frozen=True, eq=False)
class TrainingSample:
    """Some tokens after a prefix, with what the loss needs to know of each.

    Samples with one `prefix_id` are trained in the same minibatch, and if their prefixes are equal,
    that prefix is computed once for all. Every other array has one entry for each of `ids`. Tokens
    outside `trained` are attended to, and add nothing to the loss. A `skipped` sample is not
    computed, because its loss is known to be zero, but its tokens still count in the loss's mean.
    If a sample is not trained on for want of a reward, `unrewarded` marks the policy's own tokens,
    whose entropy is still logged.

    Samples with one `episode` are its branches, and count as one sequence in the loss. They must
    share a `prefix_id`. A sample with None is an episode of its own.

    `weights` are each trained token's share of the update's loss. The optional arrays are those
    that the `Loss` reads. `old_logprobs` and `old_values` are from before the step's first update.
    The first `stale_tokens` depend on older weights. The learner fills `episode_log_*`.
    `media` has the images in the prefix and in the ids, placed from the prefix's first token.
    A policy that is its own teacher reads `teacher_prefix` in that role, in place of `prefix`.
    `routes` has the engine's experts for the prefix and the ids, as [tokens, layers, choices].
    With `sets`, the `token_sets` of the ids, each log-probability is normalized over its set.
    """

    prefix_id: int
    prefix: np.ndarray
    ids: np.ndarray
    trained: np.ndarray
    advantages: np.ndarray
    engine_logprobs: np.ndarray
    old_logprobs: np.ndarray | None = None
    reference_logprobs: np.ndarray | None = None
    teacher_logprobs: np.ndarray | None = None
    teacher_prefix: ModelInput | None = None
    old_values: np.ndarray | None = None
    returns: np.ndarray | None = None
    media: tuple[Media, ...] = ()
    skipped: bool = False
    stale_tokens: int = 0
    routes: np.ndarray | None = None
    sets: np.ndarray | None = None
    unrewarded: np.ndarray | None = None
    episode: int | None = None
    weights: np.ndarray | float = 1.0
    episode_log_ratio: float = np.nan
    episode_log_weight: float = np.nan

    @property
    def episode_key(self) -> Hashable:
        """Equal for the branches of one episode."""
        return self if self.episode is None else self.episode

    @property
    def prefix_key(self) -> tuple[int, bytes]:
        """Equal for the samples whose prefix is computed once for all."""
        return self.prefix_id, ModelInput(self.prefix, self.media).before(len(self.prefix)).key

    def as_its_teacher_reads_it(self) -> "TrainingSample":
        """Give its tokens and images alone, after the `teacher_prefix`."""
        prefix, shared = self.teacher_prefix, len(self.prefix)
        assert prefix is not None
        own = moved((x for x in self.media if x.start >= shared), len(prefix) - shared)
        return TrainingSample.of(self.prefix_id, prefix.ids, self.ids, prefix.media + own)

    def read_to_its_end(self) -> "TrainingSample":
        """Add a slot, the only trained one, in which a classifier reads the last token.

        Without it that token would only be predicted.
        """
        longer = TrainingSample.of(self.prefix_id, self.prefix, np.append(self.ids, np.int32(0)))
        is_last = np.arange(len(longer.ids)) == len(self.ids)
        return replace(longer, trained=is_last, episode=self.episode, media=self.media)

    @staticmethod
    def of(
        prefix_id: int, prefix: np.ndarray, ids: np.ndarray, media: tuple[Media, ...] = ()
    ) -> "TrainingSample":
        """Make a sample of tokens and images alone, all trained and with no advantage."""
        zeros = np.broadcast_to(np.float32(0), len(ids))
        trained = np.broadcast_to(True, len(ids))
        return TrainingSample(prefix_id, prefix, ids, trained, zeros, zeros, media=media)
