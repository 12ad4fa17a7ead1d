"""Where a run stands, apart from its arrays, and how a checkpoint stores that."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from grpojax.samples import Batch, Completion, Group
from grpojax.training.collector import drawn_prompt
from grpojax.training.plan import Plan


@dataclass(frozen=True)
class Progress:
    """`cursor` is the first draw not yet trained on. `ahead` is the next step's batch."""

    step: int = 0
    cursor: int = 0
    useful_updates: int = 0
    ahead: Batch | None = None

    def to_json(self) -> dict[str, Any]:
        """Give plain values. A prompt is not stored, as its draw's number gives it."""
        ahead = self.ahead and {
            "groups": [
                {"draw": g.draw, "completions": [vars(c) for c in g.completions]}
                for g in self.ahead.groups
            ],
            "cursor": self.ahead.cursor,
            "metrics": self.ahead.metrics,
        }
        return vars(self) | {"ahead": ahead}

    @staticmethod
    def from_json(stored: Mapping[str, Any], plan: Plan) -> "Progress":
        """Undo `to_json`."""
        ahead = None
        if batch := stored["ahead"]:
            groups = (
                Group(
                    g["draw"],
                    drawn_prompt(plan, g["draw"]),
                    tuple(map(_completion, g["completions"])),
                )
                for g in batch["groups"]
            )
            ahead = Batch(tuple(groups), batch["cursor"], batch["metrics"])
        return Progress(stored["step"], stored["cursor"], stored["useful_updates"], ahead)


def _completion(stored: Mapping[str, Any]) -> Completion:
    fields: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in stored.items()}
    return Completion(**fields)
