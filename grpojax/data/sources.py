"""Everything that `data.train` and `data.validation` can name, as one stream of records."""

import glob
import json
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from grpojax.chat.embedded import Padded
from grpojax.config.mixture import is_entry
from grpojax.data import files, gym_rows, tasks
from grpojax.data.files import Record
from grpojax.errors import Refusal, Unavailable
from grpojax.runtime.buckets import local_copy, origin
from grpojax.runtime.pictures import is_image_file
from grpojax.runtime.plain_data import file_digests

IN_MEMORY = "<rows from Python>"
"""What a stored config says in place of rows that were passed as objects."""
_SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev"},
    "test": {"test", "testing", "eval", "evaluation"},
}
"""The words by which the `datasets` library tells a file's split."""
log = logging.getLogger(__name__)


def parts(source: Any, key: str) -> Iterator[Any]:
    """Flatten a source into files, hub data sets, tasks and sequences of rows."""
    if is_entry(source):
        yield from parts(source["source"], key)
    elif isinstance(source, str | Path):
        yield from _files(local_copy(str(source)), key)
    elif isinstance(source, list | tuple) and not holds_rows(source):
        for item in source:
            yield from parts(item, key)
    elif _is_named(source) or holds_rows(source):
        yield source
    else:
        raise Refusal(
            f"{key} cannot be {source!r:.80}. Give a file, a folder, a glob, {{hub: ...}}, "
            "{task: arithmetic}, or a list of those."
        )


def holds_rows(source: Any) -> bool:
    """Tell rows in memory, such as a list of dicts or a `datasets.Dataset`, from names of data."""
    if isinstance(source, list | tuple):
        return any(
            isinstance(item, Mapping) and not (_is_named(item) or is_entry(item)) for item in source
        )
    return isinstance(source, Iterable) and not isinstance(source, str | Mapping)


def records(source: Any, key: str, known: Collection[str]) -> Iterator[tuple[str, Any, Path]]:
    """Yield every `Record` of a source, in order, with the folder where its paths begin."""
    for part in parts(source, key):
        name, folder = part, Path()
        if isinstance(part, Path):
            found, name, folder = files.read(part, known), origin(part), part.parent
        elif not _is_named(part):
            found = _numbered(part, key)
        elif "hub" in part:
            found = _numbered(_hub(part, key), part["hub"])
        else:
            found = _numbered(_task(part, key), f"the {part.get('name', part['task'])} task")
        if (first := next(found, None)) is None:
            raise Refusal(f"{key}: {name!s:.200} has no rows.")
        yield from ((*record, folder) for record in chain([first], found))


def fingerprint(part: Any, key: str) -> Any:
    """Tell one of the `parts` from any other. Rows that are only objects in memory give None."""
    if isinstance(part, Path):
        try:
            return str(part), part.absolute(), file_digests([part])
        except OSError as error:
            raise Refusal(f"{part} cannot be read: {error}") from None
    if _is_named(part) and "task" in part:
        return part
    # The `datasets` library hashes its own, but not those that it streams.
    found = getattr(_hub(part, key) if _is_named(part) else part, "_fingerprint", None)
    return found and (found, Path.cwd())  # Its images' paths begin there.


def _is_named(source: Any) -> bool:
    if not isinstance(source, Mapping):
        return False
    return ("hub" in source and set(source) <= {"hub", "config", "split", "revision"}) or (
        "task" in source and set(source) <= {"task", "rows", "below", "seed", "name", "args"}
    )


def _numbered(rows: Iterable[Any], name: str) -> Iterator[Record]:
    if hasattr(rows, "column_names"):  # It is one of the `datasets` library's.
        rows = map(Padded, rows)
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


def _files(pattern: str, key: str) -> Iterator[Path]:
    if pattern.endswith(IN_MEMORY):
        raise Refusal(f"{key}: this run got its rows from Python. Name a file with {key}=FILE.")
    is_there = Path(pattern).exists()
    matches = [pattern] if is_there else sorted(glob.glob(pattern, recursive=True))
    if not matches:
        raise Unavailable(
            f"{key}: {pattern} does not exist. For a hub data set, write {{hub: NAME}}."
        )
    found: list[Path] = []
    for path in map(Path, matches):
        if not path.is_dir():
            found.append(path)
        elif is_there or "**" not in pattern:
            found += _folder(path, key)
    yield from _of_its_split(found, pattern, key)


def _of_its_split(paths: Sequence[Path], pattern: str, key: str) -> list[Path]:
    """Keep the files of the split that `key` is for. A split that the pattern spells was chosen."""
    if key not in ("data.train", "SOURCE", "data.validation"):
        return list(paths)
    splits = {path: _split_of(path, pattern) for path in paths}
    if key == "data.validation":
        wanted = [name for name in ("validation", "test") if name in splits.values()][:1]
    else:
        wanted = ["train", ""]
    kept = [path for path in paths if splits[path] in wanted or not wanted]
    if others := ", ".join([origin(path) for path in paths if path not in kept][:10]):
        if not kept:
            raise Refusal(
                f"{key}: {origin(Path(pattern))} has only validation and test splits ({others}). "
                "To train on such a file, name it."
            )
        log.warning("%s: not read, as they are of another split: %s", key, others)
    return kept


def _split_of(path: Path, pattern: str) -> str:
    """Go by the words in a file's path that the pattern lacks: `test` in `sums/test-01.csv`."""
    found, given = (Counter(re.findall("[a-z]+", str(x).lower())) for x in (path, pattern))
    return next((name for name, words in _SPLIT_WORDS.items() if words & set(found - given)), "")


def _saved_data_set(folder: Path, key: str) -> list[Path]:
    """List the files of a folder that datasets' `save_to_disk` wrote."""
    try:
        state = json.loads((folder / "state.json").read_bytes())
        return [folder / file["filename"] for file in state["_data_files"]]
    except (ValueError, KeyError, TypeError) as error:
        raise Refusal(f"{key}: {origin(folder)}/state.json is damaged: {error!r}") from None


def _folder(folder: Path, key: str) -> list[Path]:
    infos = sorted(folder.rglob("dataset_info.json"))
    saved = [info.parent for info in infos if info.with_name("state.json").is_file()]
    if folder in saved:
        return _saved_data_set(folder, key)
    if saved:
        raise Refusal(
            f"{key}: {origin(folder)} holds splits that save_to_disk wrote. Name the one to use: "
            f"{', '.join(map(origin, saved))}."
        )
    inside = [
        path
        for path in sorted(folder.rglob("*"))
        if path.is_file() and not any(p.startswith(".") for p in path.relative_to(folder).parts)
    ]
    data = [p for p in inside if files.format_of(p) in files.SUFFIXES and p not in infos]
    if not data:
        raise Refusal(f"{key}: {origin(folder)} holds no {', '.join(files.SUFFIXES)} file.")
    if others := sorted(path for path in set(inside) - set(data) if not is_image_file(path)):
        log.warning("%s: not read as data: %s", key, ", ".join(path.name for path in others[:10]))
    return data


def _hub(source: Mapping[str, Any], key: str) -> Iterable[Any]:
    try:
        import datasets
    except ImportError:
        raise Unavailable(f"{key}: hub data sets need the `datasets` extra.") from None
    try:
        rows: Iterable[Any] = datasets.load_dataset(
            source["hub"],
            source.get("config"),
            split=source.get("split", "train"),
            revision=source.get("revision"),
        )
    except Exception as error:
        raise Unavailable(f"{key}: {source['hub']} could not be loaded: {error}") from None
    return rows


def _task(source: Mapping[str, Any], key: str) -> Iterable[Any]:
    name, is_gym = str(source["task"]), source["task"] == gym_rows.TASK
    if not (is_gym or name in tasks.TASKS):
        known = ", ".join([*tasks.TASKS, gym_rows.TASK])
        raise Refusal(f"{key}: there is no task {name!r}; there are {known}.")
    if idle := sorted(source.keys() & ({"below"} if is_gym else {"name", "args"})):
        raise Refusal(f"{key}: the {name} task has no `{idle[0]}`.")
    rows, below, seed = source.get("rows", 1000), source.get("below", 50), source.get("seed", 0)
    if not all(isinstance(n, int) and n >= 0 for n in (rows, below, seed)):
        raise Refusal(f"{key}: rows, below and seed are whole numbers.")
    try:
        if is_gym:
            return gym_rows.generate(source.get("name"), source.get("args", {}), rows, seed)
        return tasks.TASKS[name](rows, below, seed)
    except ValueError as problem:
        raise Refusal(f"{key}: {problem}") from None
