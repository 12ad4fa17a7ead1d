"""What may differ between two starts of one run, and what makes a start another run."""

import logging
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

from grpojax.config.environment import EnvironmentConfig
from grpojax.config.loading import schema_keys, section_of
from grpojax.config.own_function import entry_of
from grpojax.config.paths import FUNCTION_KEYS
from grpojax.config.schema import Config
from grpojax.config.sweeps import may_change
from grpojax.errors import Refusal
from grpojax.planning import lineage
from grpojax.records import migrations
from grpojax.rewards.judge import ABOUT_THE_SERVER
from grpojax.runtime.buckets import Place
from grpojax.runtime.masking import without_keys

_MODELS = {
    "model": "the model's files",
    "teacher": "the teacher's files",
    "reward_models": "the reward models' files",
}
_FUNCTIONS = [key + inner for key in FUNCTION_KEYS for inner in ("", ".function")]
_FUNCTIONS += ["environment.tools", "environment.factory", "environment.agent", "environment.mcp"]
"""These are compared apart from their folders."""
_OWN_CODE = {
    "code": "your functions' files",
    "imports": "files that your functions import",
    "objects": "the code or the values of functions passed from Python",
}
_SECTIONS = {key for key, field in schema_keys() if section_of(field)}
log = logging.getLogger(__name__)


class Change(Enum):
    """What a difference between two starts is of, as far as a fork or a remedy depends on that."""

    MODEL = auto()
    ADAPTERS = auto()
    ROWS = auto()
    TOKENS = auto()
    """The same rows are read as other tokens."""
    MIXTURE = auto()
    CALLBACKS = auto()
    KL = auto()
    REWARDS = auto()
    ENTROPY = auto()
    OTHER = auto()


class Difference(NamedTuple):
    """One thing that makes a start another run. `text` is only for the user."""

    change: Change
    text: str


_CHANGE_OF_KEY = {
    "model.lora": Change.ADAPTERS,
    "callbacks": Change.CALLBACKS,
    **dict.fromkeys(["rewards", "algorithm.filter_metric"], Change.REWARDS),
    **{key: Change.KL for key, _ in schema_keys() if key.startswith("algorithm.kl_")},
    **{key: Change.ENTROPY for key, _ in schema_keys() if key.startswith("algorithm.entropy_")},
}


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[Difference]:
    """List what makes the new start another run."""
    # A key that the stored run lacks came with a later release. Its default is what that run did.
    stored = without_keys(Config.model_validate(old["config"]).model_dump(mode="json"))
    was, now = dict(_flat(stored)), dict(_flat(new["config"]))
    before, after = migrations.hashes_beside(old, new), new["hashes"]
    found = [*_other_settings(was, now), *_other_models(before, after)]

    def note(change: Change, text: str) -> None:
        found.append(Difference(change, text))

    if old["stop_ids"] != new["stop_ids"] and not any(_other_models(before, after)):
        note(Change.TOKENS, f"the tokens that end a turn: {old['stop_ids']} → {new['stop_ids']}")
    if list(old["weights"].items()) != list(new["weights"].items()):
        note(Change.MIXTURE, f"the sources' weights: {old['weights']} → {new['weights']}")
    if tools := ", ".join(_differing(before["tools"], after["tools"])):
        note(Change.OTHER, f"the description or the parameters of the tool {tools}")
    # Only a template's part in prompts shows in their hash.
    has_environment = EnvironmentConfig.model_validate(new["config"]["environment"]).is_set
    has_turns = has_environment or after["demonstrations"]
    has_other_prompts = before["prompts"] != after["prompts"]
    if (has_turns or has_other_prompts) and old["chat_template"] != new["chat_template"]:
        note(Change.OTHER, f"the chat template: {now['data.chat_template']} has another text")
    if not lineage.has_rows(old, after["rows"], new["sources"]):
        how = "the same files give" if _has_the_same_files(old, new) else "with"
        names = f"{was['data.train']} → {now['data.train']}"
        note(Change.ROWS, f"the training data: {names}, {how} other rows")
    elif not found and has_other_prompts:
        note(
            Change.TOKENS,
            "the prompts: the same rows give other token ids. A tool's description has changed, or "
            "this version of grpojax reads the rows in another way",
        )
    elif not found and (row := migrations.misread_row(old, new)):
        note(Change.TOKENS, f"the answers: this version of grpojax trains on other tokens of {row}")
    elif not found and before["demonstrations"] != after["demonstrations"]:
        note(Change.TOKENS, "the answers: the same rows give other tokens to train on")
    is_shaped = now["train.schedule"] != "constant"
    if old["planned_steps"] != new["planned_steps"] and (is_shaped or now["train.warmup_ratio"]):
        shape = f"the {now['train.schedule']} train.schedule" if is_shaped else "the warm-up"
        steps = f"{old['planned_steps']} → {new['planned_steps']}"
        note(Change.OTHER, f"the planned steps: {steps}, which would reshape {shape}")
    return found


def _other_settings(was: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[Difference]:
    differing = _differing(was, now)
    for key in differing:
        follows_engine = key == "algorithm.importance_cap" and "rollout.engine" in differing
        # A section that came or went is one difference, and not one for each of its keys.
        if not (may_change(key) or follows_engine or key.rpartition(".")[0] in differing):
            change = _CHANGE_OF_KEY.get(".".join(key.split(".")[:2]), Change.OTHER)
            yield Difference(change, f"{key}: {was.get(key)!r} → {now.get(key)!r}")


def _other_models(was: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[Difference]:
    for kind, what in _MODELS.items():
        if list(was[kind].values()) != list(now[kind].values()):
            places = (
                next((str(Path(name).parent) for name in x[kind]), "none") for x in (was, now)
            )
            text = "{}: {} → {}, with other content".format(what, *places)
            yield Difference(Change.MODEL if kind == "model" else Change.OTHER, text)
    if names := ", ".join(other_tokenizer_files(was["tokenizer"], now["tokenizer"])):
        began = Path(next(iter(was["tokenizer"]))).parent
        yield Difference(Change.OTHER, f"the tokenizer's files: {names}, as they were in {began}")


def other_tokenizer_files(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """Name the files that differ between two sets of hashes, wherever those files lay."""
    was, now = ({Path(path).name: found for path, found in one.items()} for one in (old, new))
    return _differing(was, now)


def _differing(was: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return sorted(name for name in was.keys() | now.keys() if was.get(name) != now.get(name))


def _has_the_same_files(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    """Tell whether the rows were read from files, and from equal ones."""
    was, now = (set(start["hashes"]["data"].values()) for start in (old, new))
    return bool(now) and now <= was


def check_same_run(old: Mapping[str, Any], new: Mapping[str, Any], folder: Place) -> None:
    """Refuse to resume as another run, and say what will keep this one from being bit for bit."""
    if found := differences(old, new):
        remedy, kinds = "Choose another run.dir.", {one.change for one in found}
        if kinds <= {Change.ROWS, Change.TOKENS} and _has_the_same_files(old, new):
            remedy = f"To go on from its weights, {lineage.how_to_fork(folder)}"
        elif Change.MODEL not in kinds:
            remedy += f" To go on from this run's weights there, add run.resume_from={folder}."
        listed = "".join(sorted(f"\n  {one.text}" for one in found))
        raise Refusal(f"{folder} holds a run with other settings:{listed}\n{remedy}")
    before = migrations.hashes_beside(old, new)
    changes = {
        "the devices": old["devices"] != new["devices"],
        "library versions": old["versions"] != new["versions"],
    } | {
        what: list(before[kind].values()) != list(new["hashes"][kind].values())
        for kind, what in _OWN_CODE.items()
    }
    if changed := [what for what, differs in changes.items() if differs]:
        log.warning(
            "Since the last start %s changed. The state is exact, but the steps from here may "
            "differ from an unbroken run's.",
            " and ".join(changed),
        )
    if old["scoring"] != new["scoring"]:
        log.info("Scores from here on are not ranked with earlier ones, whose best are kept.")


def _without_servers(entry: Mapping[str, Any]) -> Mapping[str, Any]:
    if entry.get("function") not in ("judge", "code"):
        return entry
    return {**entry, "args": {k: v for k, v in entry["args"].items() if k not in ABOUT_THE_SERVER}}


def _flat(tree: Mapping[str, Any], at: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each dotted key with its value. An optional section that is there is "set"."""
    for name, value in tree.items():
        key = at + name
        if isinstance(value, Mapping) and key in _SECTIONS:
            yield key, "set"
            yield from _flat(value, f"{key}.")
        elif isinstance(value, list) and key in _SECTIONS:
            whole = (entry_of(e).model_dump() if isinstance(e, str) else e for e in value)
            entries = (dict(_flat(_without_servers(entry), f"{key}.")) for entry in whole)
            kept = ({k: v for k, v in e.items() if not may_change(k)} for e in entries)
            yield key, [{k.removeprefix(f"{key}."): v for k, v in entry.items()} for entry in kept]
        else:
            yield key, _without_folders(value) if key in _FUNCTIONS else value


def _without_folders(named: Any) -> Any:
    if isinstance(named, Mapping):
        return {name: _without_folders(one) for name, one in named.items()}
    if isinstance(named, list):
        return list(map(_without_folders, named))
    return named and Path(named).name
