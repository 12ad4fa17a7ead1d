"""Where a run stands, apart from its weights, and how a checkpoint stores that.

Most of it is JSON. The token data of a batch that was sampled ahead lie beside that, in one file of
arrays. Format 1 had them in the JSON, and had the KL coefficient at its top level.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from grpojax.samples import Batch, Completion, Group, Prompt, Turns
from grpojax.steering import Steering

_TOKENS = "ahead.npz"
_ARRAYS: dict[str, type] = {"ids": np.int32, "logprobs": np.float32, "sampled": bool}
_PLAIN = ("finish_reason", "policy_version", "engine_epoch", "text", "reward", "rewards", "extras")


def read_stored(checkpoint: Path) -> dict[str, Any]:
    """Read a checkpoint's JSON, with the keys of the latest format."""
    stored = dict(json.loads((checkpoint / "progress" / "metadata").read_bytes()))
    if "algorithm" not in stored:
        stored["algorithm"] = {"kl_coef": stored.pop("kl_coef")}
    return {"turns": {}, "steering": {}} | stored


@dataclass(frozen=True)
class Progress:
    """`cursor`, `turns` and `ahead` are the scheduler's state, and `steering` the callbacks'."""

    step: int = 0
    cursor: int = 0
    useful_updates: int = 0
    ahead: Batch | None = None
    algorithm: Mapping[str, float] = field(default_factory=dict)
    turns: Turns = field(default_factory=dict)
    steering: Steering = Steering()

    def to_json(self) -> dict[str, Any]:
        """Give the plain values. Of a prompt, only its place among the rows is stored."""
        ahead = self.ahead and {
            "groups": [
                {
                    "draw": group.draw,
                    "row": group.prompt.index,
                    "completions": list(map(_plain, group.completions)),
                }
                for group in self.ahead.groups
            ],
            "cursor": self.ahead.cursor,
            "metrics": self.ahead.metrics,
            "turns": self.ahead.turns,
        }
        counts = {"step": self.step, "cursor": self.cursor, "useful_updates": self.useful_updates}
        return counts | {
            "algorithm": self.algorithm,
            "ahead": ahead,
            "turns": self.turns,
            "steering": asdict(self.steering),
        }

    def write_tokens(self, checkpoint: Path) -> None:
        """Store the token data of any batch sampled ahead, one completion after another."""
        if self.ahead:
            completions = [c for group in self.ahead.groups for c in group.completions]
            arrays: dict[str, Any] = {
                name: np.concatenate([getattr(c, name) for c in completions], dtype=dtype)
                for name, dtype in _ARRAYS.items()
            }
            np.savez(checkpoint / _TOKENS, **arrays)

    @staticmethod
    def read(
        checkpoint: Path, stored: Mapping[str, Any], prompt_of: Callable[[int, Any], Prompt]
    ) -> "Progress":
        """Undo `to_json` and `write_tokens`. `prompt_of` gives the prompt of a draw and its row."""
        ahead = None
        if batch := stored["ahead"]:
            entries = [entry for group in batch["groups"] for entry in group["completions"]]
            completions = iter(_completions(checkpoint, entries))
            groups = (
                Group(
                    g["draw"],
                    prompt_of(g["draw"], g.get("row")),
                    tuple(next(completions) for _ in g["completions"]),
                )
                for g in batch["groups"]
            )
            ahead = Batch(tuple(groups), batch["cursor"], batch["metrics"], batch.get("turns", {}))
        step, cursor, useful = (stored[name] for name in ("step", "cursor", "useful_updates"))
        steering = Steering(**stored["steering"])
        return Progress(step, cursor, useful, ahead, stored["algorithm"], stored["turns"], steering)


def _plain(completion: Completion) -> dict[str, Any]:
    return {"length": len(completion.ids), **{name: getattr(completion, name) for name in _PLAIN}}


def _completions(checkpoint: Path, entries: list[dict[str, Any]]) -> list[Completion]:
    columns: dict[str, list[Any]]
    if "ids" in entries[0]:
        columns = {n: [np.array(e[n], dtype) for e in entries] for n, dtype in _ARRAYS.items()}
    else:
        ends = np.cumsum([entry["length"] for entry in entries[:-1]], dtype=int)
        with np.load(checkpoint / _TOKENS) as arrays:
            columns = {name: np.split(arrays[name], ends) for name in _ARRAYS}
    return [
        Completion(**{n: columns[n][index] for n in _ARRAYS}, **{n: entry[n] for n in _PLAIN})
        for index, entry in enumerate(entries)
    ]
