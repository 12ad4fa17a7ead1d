"""From a file or a recipe, and overrides, to a checked Config."""

import difflib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from grpojax.config import sweeps, yaml_text
from grpojax.config.other_names import translate
from grpojax.config.paths import FUNCTION_KEYS, anchor_paths
from grpojax.config.presets import PRESETS
from grpojax.config.schema import Config, default_of
from grpojax.config.sections import FunctionConfig, Section
from grpojax.errors import Refusal
from grpojax.runtime.buckets import local_copy
from grpojax.runtime.masking import learn, without_keys

_PACKAGE = Path(__file__).resolve().parents[1]
RECIPES = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "configs"
_RIVALS = {
    "train.steps": ("train.epochs", None),
    "train.epochs": ("train.steps", None),
    "train.warmup_steps": ("train.warmup_ratio", 0),
    "train.warmup_ratio": ("train.warmup_steps", 0),
}
"""An override of one of these unsets the other."""


def schema_keys(section: type[Section] = Config, at: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yield every dotted key with its field, each section before its keys."""
    for name, field in section.model_fields.items():
        yield at + name, field
        if inner := section_of(field):
            yield from schema_keys(inner, f"{at}{name}.")


def section_of(field: FieldInfo) -> type[Section] | None:
    """Find the section that a field holds, alone, optionally or in a list."""
    inner = get_args(field.annotation)
    kinds = (field.annotation, *inner, *(kind for one in inner for kind in get_args(one)))
    return next((k for k in kinds if isinstance(k, type) and issubclass(k, Section)), None)


def parse_overrides(words: Iterable[str]) -> dict[str, Any]:
    """Read `key=value` words. Values are YAML, but text stays as typed where the key takes text."""
    takes_text = {key for key, field in schema_keys() if field.annotation in (str, str | None)}
    overrides = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not (key and equals):
            raise Refusal(f"{word!r} is not an override. Write key=value, as in train.steps=10.")
        is_text = key in takes_text and text != "null"
        overrides[key] = text if is_text else yaml_text.parse(text, key)
    return overrides


def load(
    source: str | os.PathLike[str] | Config | Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
) -> Config:
    """Build a config. Later wins: schema, preset, file, overrides."""
    if isinstance(source, Config):
        tree = _given(source)
    elif isinstance(source, Mapping):
        tree = dict(source)
    else:
        tree = _read(Path(local_copy(os.fspath(source))))
    overrides = dotted(overrides or {})
    run = tree.get("run", {})
    is_named = "run.dir" in overrides or not isinstance(run, Mapping) or "dir" in run
    if not is_named and isinstance(source, str | os.PathLike):
        tree = _with(tree, ["run", "dir"], f"runs/{Path(source).stem}", "run.dir")
    if "algorithm.name" in overrides:
        tree = _without_its_preset(tree, overrides["algorithm.name"])
    for key, value in overrides.items():
        rival, unset = _RIVALS.get(key, (key, None))
        if rival not in overrides and value != unset:
            tree = _with(tree, rival.split("."), unset, key)
        revision = _revision_of(key)
        if revision and revision not in overrides and _at(tree, key) not in (None, value):
            tree = _with(tree, revision.split("."), None, key)
        tree = _with(tree, key.split("."), value, key)
    learn([{**tree, "data": None}, _at(tree, "data.template_args")])  # Rows are no settings.
    try:
        config = Config.model_validate(anchor_paths(tree, Path.cwd()))
    except ValidationError as error:
        raise Refusal(_explain(error)) from None
    if is_named and "{overrides}" not in config.run.dir:
        return config
    return config.changed("run", dir=_folder_in_a_sweep(config, overrides, is_named))


def _folder_in_a_sweep(config: Config, overrides: Mapping[str, Any], is_named: bool) -> str:
    """A run leaves the default folder only if that has one which it plainly could not resume."""
    plain, folder = without_keys(config.model_dump(mode="json")), config.run.dir
    settings = {key: _at(plain, key) for key in overrides}
    name = sweeps.name_of(settings)
    if is_named or not name:
        return folder.replace("{overrides}", name or "base")
    own, stored = f"{folder}-{name}", Path(folder, "config.yaml")
    if Path(own).is_dir():
        return own
    if not (stored.is_file() and stored.with_name("metrics.jsonl").is_file()):
        return folder
    before = yaml_text.read(stored)
    is_another = any(sweeps.differs(key, _at(before, key), now) for key, now in settings.items())
    return own if is_another else folder


def dotted(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A section's dictionary changes the keys that it has, and leaves the section's others."""
    found: dict[str, Any] = {}
    for key, value in overrides.items():
        if "." not in key and isinstance(value, Mapping):
            found |= {f"{key}.{name}": item for name, item in value.items()}
        else:
            found[key] = value
    return found


def _without_its_preset(tree: dict[str, Any], new: Any) -> dict[str, Any]:
    """Drop the keys that only spell out the tree's own preset, as a stored config's all do.

    `{name: grpo, scale: group}` then takes the scale of a `new` dr_grpo. `scale: batch` stays.
    """
    old = str(_at(tree, "algorithm.name") or "grpo")
    for preset in (old, str(new)):
        for section, keys in PRESETS.get(preset, {}).items():
            if isinstance(own := tree.get(section), Mapping):
                spelt_out = {k for k in keys if own.get(k) == default_of(section, k, old)}
                tree = {**tree, section: {k: v for k, v in own.items() if k not in spelt_out}}
    return tree


def _revision_of(key: str) -> str | None:
    """Give the key of the revision that belongs to a model, and goes when another is named."""
    if key == "algorithm.teacher":
        return "algorithm.teacher_revision"
    if re.fullmatch(r"model\.name|model\.lora\.init|rewards\.\d+\.model", key):
        return f"{key.rpartition('.')[0]}.revision"
    return None


def _at(tree: Any, key: str) -> Any:
    for part in key.split("."):
        branches = {str(n): x for n, x in enumerate(tree)} if isinstance(tree, list) else tree
        tree = branches.get(part) if isinstance(branches, Mapping) else None
    return tree


def _given(value: Any) -> Any:
    """Undo validation, leaving out defaults, so that a preset in an override can still apply."""
    if isinstance(value, Section):
        return {name: _given(getattr(value, name)) for name in value.model_fields_set}
    return [_given(item) for item in value] if isinstance(value, list) else value


def _read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        recipes = {recipe.stem: recipe for recipe in sorted(RECIPES.glob("*.yaml"))}
        if str(path) not in recipes:
            raise Refusal(f"{path} is no config file and no recipe. Recipes: {', '.join(recipes)}.")
        path = recipes[str(path)]
    tree = yaml_text.read(path)
    if not isinstance(tree, dict):
        raise Refusal(f"{path} must hold sections such as `model:` and `data:`.")
    return anchor_paths({k: v for k, v in tree.items() if v is not None}, path.absolute().parent)


def _with(tree: Any, parts: list[str], value: Any, key: str) -> Any:
    """Copy `tree` with one place set. A number picks a list's item."""
    if not parts:
        return value
    head, *rest = parts
    if isinstance(tree, list):
        if not head.isdecimal() or int(head) >= len(tree):
            raise Refusal(f"{key}: this is a list; pick an item from 0 to {len(tree) - 1}.")
        item = _with(tree[int(head)], rest, value, key)
        return [*tree[: int(head)], item, *tree[int(head) + 1 :]]
    if isinstance(tree, str) and key.startswith(FUNCTION_KEYS):
        tree = {"function": tree}
    branch = tree if isinstance(tree, Mapping) else {}
    return {**branch, head: _with(branch.get(head), rest, value, key)}


def _explain(error: ValidationError) -> str:
    known = [key for key, _ in schema_keys()]
    lines: dict[str, str] = {}
    for problem in error.errors():
        parts = [p for p in problem["loc"] if isinstance(p, str) and p != FunctionConfig.__name__]
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            for key in _unknown(".".join(parts), problem["input"]):
                lines[key] = f"Unknown key {key}. {_remedy(key, known)}"
            continue
        # A union reports each of its alternatives under a name that is no key.
        while parts and ".".join(parts) not in known:
            parts.pop()
        key = ".".join(parts)
        if not key:
            lines[key] = message
        elif problem["type"] == "missing" and isinstance(problem["input"], list):
            lines[key] = f"{key} cannot be {problem['input']}: it takes two numbers"
        elif problem["type"] == "missing":
            needed = {"model": "model.name", "data": "data.train"}.get(key, key)
            lines[key] = f"{needed} is missing. Set it in the file, or add {needed}=..."
        elif key in lines:
            lines[key] += f", or {message.removeprefix('Input should be ')}"
        else:
            lines[key] = f"{key} cannot be {without_keys(problem['input'])!r:.80}: {message}"
    if any("\\xa0" in ascii(line) for line in lines.values()):
        lines["hint"] = "The text has no-break spaces, which YAML does not take for spaces."
    of_unions = {key for key in lines if any(other.startswith(f"{key}.") for other in lines)}
    return "\n".join(line for key, line in lines.items() if key not in of_unions)


def _unknown(key: str, value: Any) -> list[str]:
    """Name an unknown key, or else the keys inside it, if it is a section of verl's."""
    inner = value.items() if isinstance(value, Mapping) else ()
    leaves = [leaf for name, item in inner for leaf in _unknown(f"{key}.{name}", item)]
    return [leaf for leaf in leaves if translate(leaf)] or [key]


def _remedy(key: str, known: list[str]) -> str:
    same_leaf = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    if translation := translate(key):
        return translation
    if nearest := same_leaf or _misspelt(key.lower(), known):
        return f"Did you mean {' or '.join(nearest)}?"
    return "It is not supported. The manual's page on configuration lists every key."


def _misspelt(key: str, known: list[str]) -> list[str]:
    """Go by the last word, as all keys of one section look alike by the section's name."""
    leaves = {name: name.rpartition(".")[2] for name in known}
    leaf = key.rpartition(".")[2]
    close = difflib.get_close_matches(leaf, set(leaves.values()), cutoff=0.8)
    fitting = [name for name in known if leaves[name] in close or leaves[name].startswith(leaf)]
    return difflib.get_close_matches(key, fitting, n=1, cutoff=0)
