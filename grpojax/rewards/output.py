"""What a reward function returned, checked and made fit for the logs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self


class Verdict(NamedTuple):
    """A judge's or a grader's score and its words, or else None and the reason."""

    score: float | None
    text: str


@dataclass
class RewardOutput:
    """What a function said of some completions: a score and extras for each, and for the batch."""

    scores: list[float | None] = field(default_factory=list)
    extras: list[dict[str, Any]] = field(default_factory=list)
    metrics: list[tuple[str, float]] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)

    @classmethod
    def of_verdicts(cls, name: str, verdicts: Sequence[Verdict]) -> Self:
        """Keep each verdict's words as an extra, and count those without a score."""
        scores = [verdict.score for verdict in verdicts]
        extras = [{f"{name}/verdict": verdict.text} for verdict in verdicts]
        return cls(scores, extras, counts={"failures": scores.count(None)})

    def extend(self, other: "RewardOutput") -> None:
        """Append the results for further completions."""
        self.scores += other.scores
        self.extras += other.extras
        self.metrics += other.metrics

    def log_metric(self, name: object, value: Any) -> None:
        """Note a number for the batch, as TRL's keyword of this name does."""
        self.metrics.append((str(name), float(value)))

    def log_extra(self, column: object, values: Sequence[Any]) -> None:
        """Note a value for each completion, as TRL's keyword of this name does."""
        for extras, value in zip(self.extras, values, strict=False):
            extras[str(column)] = _plain(value)

    def take(self, results: Any) -> None:
        """Take one result for each completion: a number, None, or a dict with `score`."""
        count, is_list = len(self.extras), hasattr(results, "__len__")
        if isinstance(results, str | Mapping) or not is_list or len(results) != count:
            raise ValueError(
                f"it must return {count} numbers, one for each completion, not {results!r:.80}"
            )
        for extras, result in zip(self.extras, results, strict=True):
            named = dict(result) if isinstance(result, Mapping) else {"score": result}
            if "score" not in named:
                raise ValueError(f"it returned a dict without `score`: {result!r:.80}")
            self.scores.append(_score(named.pop("score")))
            extras |= {str(name): _plain(value) for name, value in named.items()}


def _score(result: Any) -> float | None:
    if result is None:
        return None
    if isinstance(result, str) or not hasattr(result, "__float__") or not abs(float(result)) < 1e18:
        raise ValueError(
            f"it returned {result!r:.80}, which is no finite number. Return None for no score"
        )
    return float(result)


def _plain(value: Any) -> float | str | None:
    """Keep an extra as a number if it is one, and as text otherwise."""
    if value is None or isinstance(value, str):
        return value
    try:
        return float(value) if math.isfinite(value) else None
    except (TypeError, ValueError, OverflowError):
        return str(value)
