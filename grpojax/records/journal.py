"""The one ordered writer of a run's logs, and the hash chain over all that it writes.

Each line of `chain.jsonl` has a `kind`, a `step`, the hash of the line before it, and hashes of
what was stored just before it. A step is on record once its line is.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from grpojax.errors import Refusal, RunFailure
from grpojax.records import files
from grpojax.records.folder import CHAIN, FORMAT_VERSION, LOGS, WORST, RunFolder, samples_name
from grpojax.records.sample_lines import completion_lines
from grpojax.runtime.plain_data import digest
from grpojax.types import Group


class Journal:
    """Appends to a folder that this process has locked."""

    def __init__(self, folder: RunFolder, run_id: str) -> None:
        self.folder, self.run_id = folder, run_id
        self.head = ""
        self.validated: int | None = None
        self._chained: set[int] = set()
        self._last: dict[str, Mapping[str, float]] = {}

    def rewind(self, step: int, aside: str) -> None:
        """Move whatever lies past `step` below `aside`, and take up the chain there.

        At step 0 nothing is kept, because no checkpoint ties the records to the weights.
        """
        folder, lengths = self.folder, dict.fromkeys([CHAIN, *LOGS.values()], 0)
        logs, reached = {name: folder.lines(name) for name in lengths}, not step
        for number, line in enumerate(logs[CHAIN] if step else [], 1):
            try:
                entry = json.loads(line)
                if entry["step"] > step:
                    break
                self._note(entry, line)
            except (ValueError, KeyError, TypeError):
                raise Refusal(f"{folder.path / CHAIN}, line {number} is damaged.") from None
            lengths[CHAIN], reached = number, reached or entry["step"] == step
            if entry["kind"] in LOGS:
                lengths[LOGS[entry["kind"]]] += 1
        for name, length in lengths.items():
            if len(logs[name]) < length or not reached:
                raise Refusal(
                    f"{folder.path / name} ends before the checkpoint of step {step}. "
                    "Restore it, or continue in a new folder with run.resume_from."
                )
        for name, length in lengths.items():
            folder.set_aside(name, aside, keep=sum(map(len, logs[name][:length])))
        self._chained &= set(folder.saved_steps())
        validated = step if self.validated == step else step - 1
        for kind, last in {"samples": step, WORST: step, "validation": validated}.items():
            for later in (n for n in folder.sampled_steps(kind) if n > last or not step):
                folder.set_aside(samples_name(later, kind), aside)

    def is_in_place(self) -> bool:
        """Tell whether the folder's path still leads to this run. In a bucket, the lease does."""
        folder = self.folder
        return bool(folder.bucket) or folder.read("manifest.json").get("run_id") == self.run_id

    def check_in_place(self) -> None:
        """Stop before a write could begin a second folder under the old name."""
        if not self.is_in_place():
            raise RunFailure(
                f"{self.folder.path} was moved or removed while the run was writing to it. If it "
                "was moved, set run.dir to its new place to go on from its last checkpoint."
            )

    def add(self, kind: str, step: int, **content: Any) -> None:
        """Extend the chain."""
        entry = {"kind": kind, "step": step, **content, "previous": self.head}
        line = files.json_line(entry)
        self.folder.append(CHAIN, line)
        self._note(entry, line)

    def add_step(
        self,
        metrics: Mapping[str, float],
        groups: Sequence[Group],
        samples: bytes,
        weights: str,
        worst: bytes = b"",
    ) -> None:
        """Store a step: its samples, its metrics, then its link."""
        step = int(metrics["step"])
        if samples:
            self.folder.write(samples_name(step), samples)
        if worst:
            self.folder.write(samples_name(step, WORST), worst)
        episodes = [episode for group in groups for episode in group.episodes]
        branches = [branch for episode in episodes for branch in episode.branches]
        trajectory = {
            "tokens": _digest_of((x for b in branches for x in (b.prompt.ids, b.ids)), "<i4"),
            "logprobs": _digest_of((b.logprobs for b in branches), "<f4"),
            "rewards": digest([episode.reward for episode in episodes]),
            "loss": metrics["loss"],
            "weights": weights,
        }
        if images := [one.digest for branch in branches for one in branch.media]:
            trajectory["images"] = digest(images)
        self._log(
            "step",
            metrics,
            samples=files.sha256(samples) if samples else None,
            worst=files.sha256(worst) if worst else None,
            trajectory=trajectory,
            format=FORMAT_VERSION,
        )

    def add_validation(self, metrics: Mapping[str, float], groups: Sequence[Group]) -> None:
        """Store a validation: its completions, its metrics, then its link."""
        completions = completion_lines(groups)
        self.folder.write(samples_name(int(metrics["step"]), "validation"), completions)
        self._log("validation", metrics, completions=files.sha256(completions))

    def last_record(self, kind: str) -> Mapping[str, float]:
        """Give the latest line of a log, if it has any."""
        if kind not in self._last:
            self._last[kind] = next(reversed(self.folder.records(LOGS[kind])), {})
        return self._last[kind]

    def add_checkpoints(self) -> None:
        """Link the checkpoints that have been finished since the last call."""
        for step in sorted(set(self.folder.numbered_steps()) - self._chained):
            if seal := self.folder.seal_hash(step):
                self.add("checkpoint", step, seal=seal)

    def _log(self, kind: str, metrics: Mapping[str, float], **content: Any) -> None:
        line = files.json_line(metrics)
        self.folder.append(LOGS[kind], line)
        self.add(kind, int(metrics["step"]), line=files.sha256(line), **content)
        self._last[kind] = metrics

    def _note(self, entry: Mapping[str, Any], line: bytes) -> None:
        self.head = files.sha256(line)
        if entry["kind"] == "validation":
            self.validated = entry["step"]
        if entry["kind"] == "checkpoint":
            self._chained.add(entry["step"])


def _digest_of(arrays: Iterable[np.ndarray], dtype: str) -> str:
    """Hash each array's length in eight bytes, and then its values, all little-endian."""
    hashed = hashlib.sha256()
    for array in arrays:
        hashed.update(len(array).to_bytes(8, "little"))
        hashed.update(np.ascontiguousarray(array, dtype).data)
    return hashed.hexdigest()
