"""All that is known of older formats. It upgrades what is read, and never rewrites a file.

Format 1 hashed token data as JSON, and kept those of the next batch in the checkpoint's JSON.
Formats 1 and 2 had completions in place of episodes and branches, and made a checkpoint by renaming
a folder. Their starts may lack any later key, and may have pickled what Python passed.
"""

import io
import pickle
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import TYPE_CHECKING, Any

import numpy as np

from grpojax.config.functions import FROM_PYTHON
from grpojax.config.loading import load
from grpojax.config.schema import Config
from grpojax.errors import Refusal
from grpojax.runtime.masking import describe
from grpojax.runtime.plain_data import digest
from grpojax.types import Row

if TYPE_CHECKING:
    from grpojax.planning.python_objects import PythonObjects
    from grpojax.records.folder import RunFolder

Json = dict[str, Any]
IF_TRUSTED = "If you trust this run, add --trust-run, or trust_run=True in Python."
_ROWS_FROM_PYTHON = "<rows from Python>"
_START: Json = {
    "chat_template": None,
    "row_tools": False,
    "sources": {},
    "weights": {},
    "train_rows": 1,
    "commits": {},
    "epochs_from": [0, 0],
    "held_out_by": "row",
}
"""What a start did that has no record of it."""


def upgraded_starts(starts: Sequence[Json]) -> list[Json]:
    """Give each start today's keys. Only what it did not hash stays absent."""
    upgraded = [_START | start for start in starts]
    for start in upgraded:
        if "scoring" in start:
            continue
        config, hashes = start["config"], start["hashes"]
        # Any change to the inputs may have been a change of the scoring.
        inputs = [hashes.get(name) for name in ("data", "code", "imports", "objects")]
        scoring = digest([inputs, config["data"]["validation"], config["validation"]])
        start["scoring"] = {"step": scoring, "validation": scoring}
        start["hashes"] = {"teacher": {}, "reward_models": {}} | hashes
        start["config"] = config | {"data": {"chat_template": None} | config["data"]}
        began = datetime.fromisoformat(starts[0]["at"]).astimezone()
        start.setdefault("template_date", began.date().isoformat())
    return upgraded


def hashes_beside(old: Mapping[str, Any], new: Mapping[str, Any]) -> Json:
    """Give an earlier start's hashes, with a new start's for whatever it did not hash."""
    return {**new["hashes"], **old["hashes"]}


def misread_row(old: Mapping[str, Any], new: Mapping[str, Any]) -> str | None:
    """Name a row of `sft` that was misread by a start from before demonstrations were hashed."""
    return None if "demonstrations" in old["hashes"] else new["first_delicate_row"]


def is_leftover(name: str) -> bool:
    """Tell whether a folder in `checkpoints/` was being saved or removed by a rename."""
    return ".saving" in name or name.endswith(".removing")


def older_tokens(folder: "RunFolder", step: int) -> dict[str, np.ndarray]:
    """Give the token data that a checkpoint of format 1 has in its JSON."""
    batch = folder.read(f"checkpoints/{step}/progress/metadata").get("ahead") or {"groups": []}
    entries = [entry for group in batch["groups"] for entry in group["completions"]]
    names = "ids", "logprobs", "sampled"
    return {name: np.array([value for entry in entries for value in entry[name]]) for name in names}


def older_progress(folder: "RunFolder", step: int, tokens: Mapping[str, np.ndarray]) -> Json:
    """Give the JSON of a checkpoint of format 1 or 2 as that of format 3."""
    old: Json = {"turns": {}, "steering": {}, "pending": [], "share": None}
    old |= folder.read(f"checkpoints/{step}/progress/metadata")
    if "algorithm" not in old:
        old["algorithm"] = {"kl_coef": old["kl_coef"]}
    start = 0
    for group in (*(old["ahead"]["groups"] if old["ahead"] else ()), *old["pending"]):
        group |= {"row": group.get("row"), "episodes": []}  # Without a row, it is the draw's.
        for entry in group.pop("completions"):
            length = entry["length"] if "length" in entry else len(entry["ids"])
            group["episodes"].append(_episode(entry, tokens["sampled"][start : start + length]))
            start += length
    source = {name: old.pop(name) for name in ("cursor", "turns", "ahead", "pending", "share")}
    return old | {"source": source}


def _episode(completion: Json, sampled: np.ndarray) -> Json:
    """Make one branch of a completion. A turn ended wherever the policy's own tokens did."""
    goes_on = np.append(sampled, not completion["finish_reason"]).astype(bool)
    branch = {
        "length": len(sampled),
        "versions": [[0, completion["policy_version"]], *completion.get("later_versions", ())],
        "turn_ends": (np.flatnonzero(goes_on[:-1] & ~goes_on[1:]) + 1).tolist(),
    }
    return {
        **{name: completion[name] for name in ("finish_reason", "engine_epoch", "text")},
        "starts_in_thinking": completion.get("starts_in_thinking", False),
        "score": {name: completion[name] for name in ("reward", "rewards", "extras")},
        "transcript": completion.get("transcript"),
        "call_log": [],
        "branches": [branch],
    }


def trajectories(runs: Sequence["RunFolder"], entries: Sequence[Json], samples: str) -> list[Json]:
    """Give a step's trajectory in two runs, from its lines in their chains, in a form to compare.

    Beside format 1, the `samples` that both have kept stand in for the digests of token data. The
    rewards, the loss and the weights still cover the whole batch.
    """
    found = [dict(entry["trajectory"]) for entry in entries]
    if len({"format" in entry for entry in entries}) > 1:
        both = [run.records(samples) for run in runs]
        for trajectory, lines in zip(found, both, strict=True):
            kept = lines[: min(map(len, both))]
            trajectory["tokens"] = [(line["prompt_ids"], line["completion_ids"]) for line in kept]
            trajectory["logprobs"] = [line["logprobs"] for line in kept]
    return found


def pickles(folder: "RunFolder") -> dict[str, str]:
    """Name the files that a start from Python kept for `eval`. One with a scoring kept none."""
    start = folder.read("manifest.json")["starts"][-1]
    if "scoring" in start or not re.search("<python>:|from Python>", str(start["config"])):
        return {}
    names = {kind: f"python/{kind}.pickle" for kind in ("functions", "validation")}
    return {kind: name for kind, name in names.items() if name in folder.names("python")}


def with_pickles(
    folder: "RunFolder", config: Config, given: "PythonObjects", is_trusted: bool
) -> "PythonObjects":
    """Add what a config still needs from a run's `pickles`."""
    if not (kept := pickles(folder)):
        return given
    was = load(folder.manifest()["starts"][-1]["config"])
    places = [
        n
        for n, (old, new) in enumerate(zip(was.rewards, config.rewards, strict=False))
        if old.function == new.function and _is_an_object(old.reference) and n not in given.rewards
    ]
    others = {config.data.transform, *config.environment.references} - given.others.keys()
    if "functions" in kept and (places or any(map(_is_an_object, others))):
        found = _unpickled(folder, kept["functions"], is_trusted)
        rewards = {n: found["rewards"][n] for n in places} | dict(given.rewards)
        given = replace(given, rewards=rewards, others=found["others"] | dict(given.others))
    keys = "train", "validation", "transform", "prompt_field", "answer_field"
    is_same = all(getattr(was.data, key) == getattr(config.data, key) for key in keys)
    are_missing = _ROWS_FROM_PYTHON in f"{config.data.train}{config.data.validation}"
    if "validation" in kept and is_same and are_missing and not (given.train or given.validation):
        rows = _unpickled(folder, kept["validation"], is_trusted)
        given = replace(given, validation_rows=[Row(*one) for one in rows])
    return given


def _is_an_object(reference: str | None) -> bool:
    return (reference or "").startswith(FROM_PYTHON)


def _unpickled(folder: "RunFolder", name: str, is_trusted: bool) -> Any:
    if not is_trusted:
        raise Refusal(f"This would run the code in {folder.path / name}. {IF_TRUSTED}")
    file = io.BytesIO(folder.content(name) or b"")
    try:
        sys.path += [entry for entry in pickle.load(file) if entry not in sys.path]
        return pickle.load(file)
    except Exception as error:
        raise Refusal(
            f"{folder.path / name} cannot be loaded here: {describe(error)}. Name the functions or "
            "the rows, as in 'rewards=[file.py:function]' and data.validation=FILE."
        ) from None
