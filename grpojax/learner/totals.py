"""From the sums that a step's calls of the learner give, to its metrics."""

import math
from collections import Counter

from grpojax.errors import PolicyMismatch
from grpojax.learner.expert_metrics import MISMATCH
from grpojax.learner.loss import Loss

_GAP = "sampling/logprob_gap"
_SAMPLE_SIZE = "sampling/effective_sample_size"
_ENOUGH_TOKENS = 64
_HIDDEN = "fresh_", "squared_weights"
"""Sums of the loss that only go into other metrics."""


def metric_names(loss: Loss) -> list[str]:
    """List what `Totals.metrics` reports, apart from a mixture's figures."""
    logged = [name for term in loss.terms for name in term.logs if not name.startswith(_HIDDEN)]
    return [*logged, "entropy", "loss", "grad_norm", "learning_rate", "tokens/computed"]


class Totals(Counter[str]):
    """The results of `forward_backward` and `optim_step`, added up by `update`."""

    def check_gap(self, limit: float) -> None:
        """Stop if the engine's log-probabilities are too far from the learner's."""
        # A mean over a few tokens is noisy, and most of a stale batch's cannot be judged.
        slack = math.sqrt(max(_ENOUGH_TOKENS / (self["fresh_tokens"] or math.inf), 1))
        if limit * slack < (gap := self._engines_gap() or 0) < math.inf:
            raise PolicyMismatch(
                f"The engine's log-probabilities differ from the learner's by {gap:.4g} on "
                f"average, past rollout.max_logprob_gap ({limit}). The engine is not sampling the "
                "learner's policy; check rollout.vllm for settings that change the model or its "
                "sampling."
            )

    def metrics(self, rate: float) -> dict[str, float]:
        """Average the loss, the norm and pairs' figures over updates, and the rest over tokens."""
        apart = *_HIDDEN, "skipped_", "replayed", "replaced", "tokens", "operations", "updates"
        tokens = max(self["tokens"], 1)
        metrics = {name: x / tokens for name, x in self.items() if not name.startswith(apart)}
        if self["replayed"]:
            metrics[MISMATCH] = self["replaced"] / self["replayed"]
        if _SAMPLE_SIZE in self:  # (Σw)² / (n Σw²). With no token, none is lost.
            squares = self["squared_weights"]
            metrics[_SAMPLE_SIZE] = self[_SAMPLE_SIZE] ** 2 / (tokens * squares) if squares else 1.0
        with_skipped = max(self["tokens"] + self["skipped_tokens"], 1)
        metrics["entropy"] = (self["entropy"] + self["skipped_entropy"]) / with_skipped
        if (gap := self._engines_gap()) is not None:
            metrics[_GAP] = gap
        by_update = "loss", "grad_norm", *(name for name in self if name.startswith("pairs/"))
        metrics |= {name: self[name] / self["updates"] for name in by_update}
        return metrics | {"learning_rate": rate, "tokens/computed": self["tokens/computed"]}

    def _engines_gap(self) -> float | None:
        """Average over the tokens that the learner's own weights sampled, if there are any."""
        total, tokens = ("fresh_gap", "fresh_tokens") if "fresh_gap" in self else (_GAP, "tokens")
        return self[total] / self[tokens] if self[tokens] and total in self else None
