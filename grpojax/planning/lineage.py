"""What a start takes over from the run that it resumes, forks or evaluates."""

import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

from grpojax.config.schema import Config
from grpojax.data.dataset import Dataset
from grpojax.errors import Refusal
from grpojax.planning.commits import Commits, pinned
from grpojax.records import files
from grpojax.records.folder import RunFolder
from grpojax.runtime.buckets import Place

StartEntry = Mapping[str, Any]
"""A start's entry in `manifest.json`."""


class EpochsFrom(NamedTuple):
    """A step, and how many draws of the epochs had been used by then.

    A fork at step 8 onto new rows counts from (8, 0). On the same rows, after steps of 2 prompts,
    it counts from (8, 16), whatever its own steps hold.
    """

    step: int = 0
    draws: int = 0


@dataclass(frozen=True)
class Lineage:
    """`starts` are those of the run that is followed. A `fork` names that run's checkpoint."""

    starts: list[StartEntry] = field(default_factory=list)
    fork: Place | None = None

    @staticmethod
    def of_training(config: Config) -> "Lineage":
        """A folder goes on from its own checkpoint, else from `run.resume_from`."""
        folder = RunFolder(config.run.dir)
        if folder.saved_steps() or not config.run.resume_from:
            return Lineage(folder.manifest()["starts"] if folder.has_trained() else [])
        parent, step = RunFolder.at_checkpoint(config.run.resume_from, "run.resume_from")
        return Lineage(parent.manifest()["starts"], parent.checkpoint(step))

    @property
    def last(self) -> StartEntry:
        """The last start of the run that is followed. A new run has an empty one."""
        return self.starts[-1] if self.starts else {}

    @property
    def commits(self) -> Commits:
        """The commits that the run's revisions stood for."""
        return dict(self.last.get("commits", {}))

    @property
    def day(self) -> date:
        """The date on which the chat template stands."""
        return date.fromisoformat(self.last["template_date"]) if self.starts else date.today()

    @property
    def shows_row_tools(self) -> bool:
        """Whether prompts show rows' `tools`. A run that began without them keeps its prompts."""
        return not self.starts or bool(self.fork) or self.last["row_tools"]

    def applied_to(self, config: Config) -> Config:
        """Name the very checkpoint and commits, which may move on while this start is planned."""
        if self.fork:
            config = config.changed("run", resume_from=str(self.fork))
        return pinned(config, self.commits)

    def holds_out_by_prompt(self, config: Config) -> bool:
        """A run that held rows out by their ids keeps those, and so does a fork on its data."""
        if not self.starts or self.last["held_out_by"] == "prompt":
            return True
        was, now = self.last["config"]["data"], config.data
        is_on_its_data = (was["train"], was["validation"]) == (now.train, now.validation)
        return bool(self.fork) and not is_on_its_data

    def epochs_from(self, data: Dataset) -> EpochsFrom:
        """Say from where `train.epochs` counts."""
        earlier = EpochsFrom(*self.last.get("epochs_from", ()))
        if not self.fork:
            return earlier
        step = int(self.fork.name)
        if not has_rows(self.last, data.train.digests.columns, source_sizes(data)):
            return EpochsFrom(step, 0)
        prompts = self.last["config"]["rollout"]["prompts_per_step"]
        return EpochsFrom(step, earlier.draws + (step - earlier.step) * prompts)


def how_to_fork(run: Place) -> str:
    """End a sentence with the command."""
    words = [str(run / "config.yaml"), f"run.dir={run}-fork", f"run.resume_from={run}"]
    return (
        f"fork it:\n  grpojax train {shlex.join(words)}\nIf it got keys or Python's objects, add "
        "those last two settings to your own command or program instead."
    )


@contextmanager
def explaining_refused_rows(folder: RunFolder) -> Iterator[None]:
    """A run whose own files are now refused cannot resume on mended ones either. Say so."""
    try:
        yield
    except Refusal as refusal:
        used = folder.read("manifest.json").get("hashes", {}).get("data", {})
        for name in (name for name in used if name in str(refusal) and Path(name).is_file()):
            if folder.saved_steps() and files.hash_files([Path(name)])[Path(name)] == used[name]:
                raise Refusal(
                    f"{refusal}\n{folder.path} began on that file as it is. If you mend its "
                    f"training rows, {how_to_fork(folder.path)}"
                ) from None
        raise


def source_sizes(data: Dataset) -> dict[str, int]:
    """Count the training rows of each source of a mixture."""
    return {name: len(data.members[name]) for name in data.weights}


def has_rows(start: StartEntry, hashed: str, sizes: Mapping[str, int]) -> bool:
    """Tell whether a start drew from the rows with this hash and these `source_sizes`."""
    return bool(start["hashes"]["rows"] == hashed and start["sources"] == sizes)
