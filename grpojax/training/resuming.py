"""Opening a locked run folder for one more start: where it goes on from, and what is set aside."""

import logging
import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from grpojax.config import yaml_text
from grpojax.config.callbacks import CallbackState
from grpojax.errors import Refusal
from grpojax.records import files, migrations
from grpojax.records.folder import CHAIN, FORMAT_VERSION, RunFolder, run_of
from grpojax.records.journal import Journal
from grpojax.records.progress import Progress, PromptOf, read_stored, read_tokens
from grpojax.runtime.buckets import Place, place
from grpojax.runtime.plain_data import digest
from grpojax.training.differences import Change, check_same_run, differences

_FINAL_FILES = ("proof.json", "fingerprints/before.json", "fingerprints/after.json", "config.yaml")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Origin:
    """Where a start goes on from: nothing, its own checkpoint, or another run's (a fork)."""

    run: RunFolder | None = None
    stored: Mapping[str, Any] = field(default_factory=dict)
    is_fork: bool = False
    damaged: tuple[int, ...] = ()

    @property
    def step(self) -> int:
        """The last step that is done."""
        return int(self.stored.get("step", 0))

    @property
    def checkpoint(self) -> Place | None:
        """Where the arrays are."""
        return self.run.checkpoint(self.step) if self.run else None

    def progress(self, prompt_of: PromptOf) -> Progress:
        """Load the groups in flight. Every host does so for itself."""
        if not self.run:
            return Progress()
        return Progress.read(self.stored, read_tokens(self.run, self.step), prompt_of)


def find_origin(folder: RunFolder, start: Mapping[str, Any]) -> Origin:
    """Choose the newest sound checkpoint, or refuse. The folder is not changed."""
    if folder.has_trained():
        check_same_run(folder.manifest()["starts"][-1], start, folder.path)
    damaged, parent = _lost_seals(folder), start["config"]["run"]["resume_from"]
    check_resume_from(folder, parent)
    for step in reversed(folder.saved_steps()):
        if fault := folder.damage(step):
            fault = f"is damaged ({fault})"
        elif CallbackState(**(stored := read_stored(folder, step))["steering"]).is_behind(step):
            fault = "came after your loop last gave its state"
        else:
            return Origin(folder, stored, damaged=damaged)
        log.warning(
            "The checkpoint of step %d %s. It is set aside, and the run goes on from before it.",
            step,
            fault,
        )
        damaged += (step,)
    if parent:
        return Origin(*_fork(parent, start), is_fork=True, damaged=damaged)
    return Origin(damaged=damaged)


def check_resume_from(folder: RunFolder, named: str | None) -> None:
    """A folder that has a checkpoint goes on from that, so refuse any other that is named.

    A fork's own command still names where the fork began, and resumes it.
    """
    if not (named and (saved := folder.saved_steps())):
        return
    path, starts = place(named), folder.manifest()["starts"]
    meant = {folder.path, folder.checkpoint(saved[-1])}
    for earlier in filter(None, (start["config"]["run"]["resume_from"] for start in starts)):
        meant |= {place(earlier), run_of(place(earlier))}
    # If the parent has been moved, the seal of its checkpoint shows that it is the same.
    parent = RunFolder(run_of(path))
    steps = parent.saved_steps() if path == parent.path else [int(path.name)]
    is_moved = starts[0]["checkpoint_seal"] in filter(None, map(parent.seal_hash, steps))
    if not (is_moved or path.resolve() in {one.resolve() for one in meant}):
        raise Refusal(
            f"run.resume_from names {path}, but {folder.path} has its own checkpoint of step "
            f"{saved[-1]}. To go on from the one that you named, fork it with the same command "
            "and a new run.dir. To go on from this folder's, leave run.resume_from out."
        )


def _lost_seals(folder: RunFolder) -> tuple[int, ...]:
    """List the checkpoints of the chain that are there without a seal, and warn of a missing last.

    Going back to an older checkpoint may be meant. Starting over in a used folder is not.
    """
    named = (re.match(rb'{"kind": "checkpoint", "step": (\d+)', x) for x in folder.lines(CHAIN))
    chained, saved = {int(found[1]) for found in named if found}, folder.saved_steps()
    step = max(chained, default=0)
    if step and not saved:
        raise Refusal(
            f"{folder.path} saved a checkpoint of step {step}, but {folder.path / 'checkpoints'} "
            "holds none now. Put the checkpoints back, or choose another run.dir to start over."
        )
    if step > max(saved, default=0):
        log.warning(
            "The checkpoint of step %d is missing. The run goes back to an earlier one, and the "
            "later records move to set_aside/.",
            step,
        )
    return tuple(chained.intersection(folder.numbered_steps()).difference(saved))


def is_done(folder: RunFolder, origin: Origin, last_step: int, planned_steps: int) -> bool:
    """Tell whether there is no step left to take, and no final file to rebuild."""
    has_ended = origin.step >= last_step or origin.stored.get("steering", {}).get("should_stop")
    if not has_ended or origin.damaged or origin.is_fork:
        return False
    proof, ended = folder.read("proof.json"), ("finished", "stopped")
    steps = proof.get("completed_steps"), proof.get("planned_steps")
    if steps != (origin.step, planned_steps) or not all(map(folder.content, _FINAL_FILES)):
        return False
    return proof["status"] in ended and folder.read("status.json").get("state") in ended


def begin(folder: RunFolder, origin: Origin, start: Mapping[str, Any]) -> Journal:
    """Set aside what lies past the origin, and put this start on record."""
    manifest = folder.read("manifest.json")  # Its starts are hashed, so they stay as they are.
    earlier = manifest.get("starts", [])
    journal = Journal(folder, manifest.get("run_id") or uuid.uuid4().hex)
    aside = f"set_aside/start_{len(earlier) + 1}"
    for step in origin.damaged:
        folder.remove_checkpoint(step, aside)
    journal.rewind(0 if origin.is_fork else origin.step, aside)
    pickles = migrations.pickles(folder).values() if earlier else ()  # They may hold keys.
    for name in ("proof.json", "fingerprints/after.json", *pickles):
        folder.delete(name)
    folder.clear_leftovers()

    seal = origin.run and origin.run.seal_hash(origin.step)
    config = _with_its_parent(start["config"], origin, earlier)
    text = yaml_text.write(config).encode()
    hashes = {**start["hashes"], "config": files.sha256(text)}
    start = {**start, "config": config, "hashes": hashes}
    start |= {"step": origin.step, "checkpoint_seal": seal}
    manifest = {
        "format_version": FORMAT_VERSION,
        "run_id": journal.run_id,
        **{key: start[key] for key in ("hashes", "versions", "devices")},
        "starts": [*earlier, start],
    }
    folder.write_json("manifest.json", manifest)
    folder.write("config.yaml", text)
    journal.add("start", origin.step, number=len(earlier) + 1, start=digest(start))
    journal.add_checkpoints()
    return journal


def _with_its_parent(
    config: Mapping[str, Any], origin: Origin, earlier: list[dict[str, Any]]
) -> dict[str, Any]:
    """Name the very checkpoint that a fork began at, so that its stored config repeats it."""
    parent = None
    if origin.is_fork:
        parent = str(origin.checkpoint)
    elif origin.checkpoint:
        parent = earlier[-1]["config"]["run"]["resume_from"]
    return {**config, "run": {**config["run"], "resume_from": parent}}


def _fork(path: str, start: Mapping[str, Any]) -> tuple[RunFolder, dict[str, Any]]:
    """Take a checkpoint's progress, less the parts that the fork's differences make meaningless."""
    parent, step = RunFolder.at_checkpoint(path, "run.resume_from")
    if fault := parent.damage(step):
        raise Refusal(f"run.resume_from: {fault}.")
    old, stored = parent.manifest()["starts"][-1], read_stored(parent, step)
    found = differences(old, start)
    fixed = [one.text for one in found if one.change in (Change.MODEL, Change.ADAPTERS)]
    if len({entry["config"]["algorithm"]["baseline"] == "value" for entry in (old, start)}) > 1:
        fixed.append("one has a value head, and the other none")
    if fixed:
        checkpoint = parent.checkpoint(step)
        raise Refusal(f"run.resume_from: {checkpoint} holds another model: {'; '.join(fixed)}.")
    changes, source = {one.change for one in found}, stored["source"]
    stored["useful_updates"] = 0
    stored["steering"].pop("should_stop", None)
    if changes:
        cursor = min([source["cursor"], *(group["draw"] for group in source["pending"])])
        source |= {"cursor": cursor, "ahead": None, "pending": [], "share": None}
    if Change.ROWS in changes:
        source |= {"cursor": 0, "turns": {}}
    if changes & {Change.ROWS, Change.REWARDS}:
        source["ties"] = False
    if changes & {Change.ROWS, Change.MIXTURE, Change.CALLBACKS}:
        stored["steering"] = {}
    if Change.KL in changes:
        del stored["algorithm"]["kl_coef"]
    if Change.ENTROPY in changes:
        stored["algorithm"] = {k: x for k, x in stored["algorithm"].items() if "entropy" not in k}
    return parent, stored
