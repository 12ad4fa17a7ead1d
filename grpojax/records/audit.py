"""Checking a run against its hash chain, and one run against another."""

import json
from collections.abc import Callable, Iterator, Mapping
from itertools import zip_longest
from typing import Any

from grpojax.records import files, migrations
from grpojax.records.folder import CHAIN, LOGS, SEAL, WORST, Damaged, RunFolder, samples_name
from grpojax.runtime.buckets import Place, local_copy, place
from grpojax.runtime.plain_data import digest

Hashes = Mapping[str, str]
_INPUTS = "data", "model", "tokenizer", "teacher", "reward_models", "code", "imports"
_AFTER_A_CRASH = "(after a crash, resume the run first)"


def first_broken_link(folder: RunFolder, with_inputs: bool = True) -> str | None:
    """Recompute a run's chain. Say where it first fails, or None if it holds."""
    try:
        if not folder.manifest():
            RunFolder.open(folder.path)  # It says why this is no run.
        return next(_faults(folder, with_inputs), None)
    except Damaged as fault:
        return str(fault)
    except (KeyError, IndexError, TypeError, ValueError) as error:
        return f"manifest.json or chain.jsonl is damaged ({type(error).__name__}: {error})"


def _faults(folder: RunFolder, with_inputs: bool) -> Iterator[str]:
    manifest, entries, head = folder.read("manifest.json"), folder.records(CHAIN), ""
    for number, (entry, line) in enumerate(zip(entries, folder.lines(CHAIN), strict=False), 1):
        if entry.get("previous") != head:
            yield f"chain.jsonl, line {number} does not follow from the line before it"
        head = files.sha256(line)
    if not (starts := [entry for entry in entries if entry["kind"] == "start"]):
        yield "chain.jsonl records no start"
    for entry in starts:
        if digest(manifest["starts"][entry["number"] - 1]) != entry["start"]:
            yield f"manifest.json: start {entry['number']} differs from its hash in the chain"
    if (count := len(manifest["starts"])) > starts[-1]["number"]:
        yield f"manifest.json: start {count} is not in the chain {_AFTER_A_CRASH}"
    latest = manifest["starts"][-1]
    if any(manifest[key] != latest[key] for key in ("hashes", "versions", "devices")):
        yield "manifest.json differs from its own last start"
    config = {"config.yaml": files.sha256(text)} if (text := folder.content("config.yaml")) else {}
    yield from _changed(folder.path.joinpath, {"config.yaml": latest["hashes"]["config"]}, config)
    if with_inputs:
        wanted = {name: x for kind in _INPUTS for name, x in latest["hashes"].get(kind, {}).items()}
        copies = {name: local_copy(name) for name in wanted if place(name).is_file()}
        found = dict(zip(copies, files.hash_files(copies.values()).values(), strict=True))
        yield from _changed(place, wanted, found)
    for name in sorted(set(folder.names("python")) - set(migrations.pickles(folder).values())):
        yield f"{folder.path / name} was not written by this run"
    yield from _log_faults(folder, entries)
    yield from _checkpoint_faults(folder, entries)

    proof = folder.read("proof.json")
    if proof.pop("chain_head", head) != head:
        yield "proof.json names another head than the last line of chain.jsonl"
    if proof or entries[-1]["kind"] == "end":
        if digest(proof) != entries[-1].get("proof"):
            yield "proof.json is missing, or differs from its hash in the chain"
        for when in ("before", "after"):
            if digest(folder.read(f"fingerprints/{when}.json")) != proof[f"{when}_hash"]:
                yield f"fingerprints/{when}.json differs from its hash in proof.json"


def _changed(whole: Callable[[str], Place], wanted: Hashes, found: Hashes) -> Iterator[str]:
    for name in wanted:
        if name not in found:
            yield f"{whole(name)} is missing"
        elif found[name] != wanted[name]:
            yield f"{whole(name)} differs from its stored hash"


def _log_faults(folder: RunFolder, entries: list[dict[str, Any]]) -> Iterator[str]:
    for kind, name in LOGS.items():
        lines = (folder.content(name) or b"").splitlines(keepends=True)
        linked = [entry for entry in entries if entry["kind"] == kind]
        for number, (entry, line) in enumerate(zip_longest(linked, lines), 1):
            if entry is None:
                yield f"{name}, line {number} is not in the chain {_AFTER_A_CRASH}"
            elif line is None or files.sha256(line) != entry["line"]:
                yield f"{name}, line {number} (step {entry['step']}) differs from its stored hash"
    for kind, key in (("samples", "samples"), (WORST, "worst"), ("validation", "completions")):
        linked_files = {samples_name(e["step"], kind): e[key] for e in entries if e.get(key)}
        found = folder.hashes(n for n in folder.names(kind) if n.startswith(f"{kind}/step_"))
        yield from _changed(folder.path.joinpath, linked_files, found)
        for name in sorted(found.keys() - linked_files.keys()):
            yield f"{folder.path / name} is not in the chain"


def _checkpoint_faults(folder: RunFolder, entries: list[dict[str, Any]]) -> Iterator[str]:
    seals = {entry["step"]: entry["seal"] for entry in entries if entry["kind"] == "checkpoint"}
    saved = folder.saved_steps()
    if seals and max(seals) > max(saved, default=0):
        yield f"{folder.checkpoint(max(seals))} is missing"
    for step in sorted({*saved, *seals.keys() & folder.numbered_steps()}):
        if step in seals and folder.seal_hash(step) != seals[step]:
            yield f"{folder.checkpoint(step) / SEAL} is missing, or differs from its stored hash"
        if step not in seals and entries[-1]["kind"] == "end":
            yield f"{folder.checkpoint(step)} is not in the chain"
        if found := folder.damage(step):
            yield found


def first_difference(one: RunFolder, other: RunFolder) -> str | None:
    """Compare two runs step by step, then their last weights and optimizer states bit by bit."""
    ours, theirs = (
        {entry["step"]: entry for entry in run.records(CHAIN) if entry["kind"] == "step"}
        for run in (one, other)
    )
    for step in sorted({*ours, *theirs}):
        if step not in ours or step not in theirs:
            return f"step {step} is only in {(one if step in ours else other).path}"
        entries = ours[step], theirs[step]
        these, those = migrations.trajectories((one, other), entries, samples_name(step))
        for part in these | those:
            if json.dumps(these.get(part)) != json.dumps(those.get(part)):
                return f"step {step}: the {part} {'differs' if part == 'loss' else 'differ'}"
    for run in (one, other):
        if max(run.saved_steps(), default=None) != max(ours, default=0):
            return f"{run.path} has no checkpoint of its last step"
        fault = run.damage(max(ours)) or next(_log_faults(run, run.records(CHAIN)), None)
        if fault:
            return f"{run.path}: {fault}"

    from grpojax.records.checkpoints import read_arrays

    left, right = (read_arrays(run.checkpoint(max(ours))) for run in (one, other))
    for name in sorted({*left, *right}):
        if name not in left or name not in right or left[name].tobytes() != right[name].tobytes():
            return f"the checkpoints of step {max(ours)} differ in {name}"
    return None
