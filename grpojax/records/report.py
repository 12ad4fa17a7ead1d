"""One HTML page for some runs, which needs no network and stays small however long they are."""

import json
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from grpojax.records.explain import explain, logs_of
from grpojax.records.findings import Logs, own_length
from grpojax.records.folder import RunFolder, samples_name
from grpojax.records.sample_lines import by_episode
from grpojax.runtime.masking import masked, without_keys
from grpojax.runtime.text import ends_of

Record = Mapping[str, Any]
_TEXT_BYTES = 3 * 2**20
"""What the page spends on training samples, and again on validations, shared among its runs."""
_POINTS, _SAMPLED_STEPS, _VALIDATIONS = 400, 200, 16
_CONTEXT_CHARACTERS = 1000
_OF_A_GROUP = "group", "source", "row_id", "origin", "prompt", "answer"
_OF_A_COMPLETION = (
    *("completion", "reward", "rewards", "finish_reason", "messages", "failure", "thumbnails"),
)


def page(folders: Sequence[RunFolder]) -> str:
    """Fill the template. The data goes in as JSON, and the page only ever shows it as text."""
    names = [folder.path.absolute().name for folder in folders]
    runs = [
        _run(folder, name if names.count(name) == 1 else str(folder.path), len(folders))
        for folder, name in zip(folders, names, strict=True)
    ]
    template = Path(__file__).with_suffix(".html").read_text(encoding="utf-8")
    return template.replace("RUNS_AS_JSON", _json(masked(runs)))


def _json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")


def _run(folder: RunFolder, name: str, runs: int) -> dict[str, Any]:
    logs = logs_of(folder)
    found = explain(folder, logs)
    return {
        "name": name,
        "findings": [one._asdict() for one in found],
        "config": without_keys(logs.config.model_dump(mode="json")),
        "curves": _curves([*logs.steps, *folder.records("validation.jsonl")]),
        "seconds": _seconds(logs),
        "proof": folder.read("proof.json"),
        "samples": _samples(folder, _TEXT_BYTES // runs, [one.step for one in found]),
        "validation": _validation(folder, _TEXT_BYTES // runs),
    }


def _curves(records: Iterable[Record]) -> dict[str, list[tuple[int, float]]]:
    """Give each metric's points. In a long run a point is the mean of the steps up to it."""
    lines: dict[str, tuple[list[int], list[float]]] = defaultdict(lambda: ([], []))
    for record in records:
        for name, value in record.items():
            lines[name][0].append(record["step"])
            lines[name][1].append(value)
    lines.pop("step", None)
    return {
        name: [
            (int(part[-1, 0]), float(f"{part[:, 1].mean():.6g}"))
            for part in np.array_split(np.array(line).T, min(len(line[0]), _POINTS))
        ]
        for name, line in lines.items()
    }


def _seconds(logs: Logs) -> dict[str, float]:
    """Split the mean step by phase."""
    if not (warm := logs.warm_steps):
        return {}
    phases = "rollout", "reward", "train", "publish"
    seconds = {name: statistics.fmean(step[f"time/{name}"] for step in warm) for name in phases}
    other = statistics.fmean(step["step_time"] for step in warm) - sum(seconds.values())
    saving = statistics.fmean(step["time/checkpoint"] for step in logs.steps)
    return seconds | {"checkpoint": saving, "other": max(other, 0)}


def _samples(folder: RunFolder, room: int, named: Iterable[int] = ()) -> dict[str, Any]:
    """Take the steps that findings have `named`, and as many evenly spread ones as fit."""

    def groups_of(step: int) -> list[Record]:
        groups: dict[int, dict[str, Any]] = {}
        for _, lines in by_episode(folder.samples(step)):
            line = lines[0]
            about = {key: line.get(key) for key in _OF_A_GROUP}
            columns = json.dumps(line.get("row", {}).get("columns", {}), ensure_ascii=False)
            about["columns"] = ends_of(columns, _CONTEXT_CHARACTERS)
            group = groups.setdefault(line["group"], about | {"completions": []})
            shown = _shown(line, group) | {
                "advantage": line["advantage"],
                "length": sum(map(own_length, lines)),
            }
            if len(lines) > 1:
                shown["branches"] = list(map(_branch, lines))
            group["completions"].append(shown)
        return list(groups.values())

    steps = folder.sampled_steps()
    fitting = room // (2 * len(_json(groups_of(steps[-1])))) if steps else 0
    named = set(named).intersection(steps)
    shown = sorted({*named, *_spread(steps, min(max(fitting, 2), _SAMPLED_STEPS))})
    taken = {step: _leading(groups_of(step), room // len(shown)) for step in shown}
    spread = list(taken)
    while len(spread) > 2 and len(_json(taken)) > room:  # Other steps had much longer groups.
        spread = _spread(spread, (len(spread) + 1) // 2)
        taken = {step: taken[step] for step in sorted({*named, *spread})}
    return {"of": len(steps), "steps": taken}


def _validation(folder: RunFolder, room: int) -> dict[str, Any]:
    """Follow the last validation's rows, of each source in turn, through evenly spread steps."""
    steps = folder.sampled_steps("validation")
    shown = _spread(steps, _VALIDATIONS)
    rows: dict[tuple[str, str], dict[str, Any]] = {}
    count = 0
    for step in reversed(shown):
        lines = folder.records(samples_name(step, "validation"))
        if step == shown[-1]:
            rows = _rows(lines)
            count = len(rows)
        for line in lines:
            if row := rows.get((line["source"], line["row_id"])):
                answers = row["steps"].setdefault(step, [])
                answers.append(_shown(line, row))
        rows = dict(_leading(list(rows.items()), room))
    return {"of_steps": len(steps), "steps": len(shown), "of": count, "rows": list(rows.values())}


def _shown(line: Record, beside: Record) -> dict[str, Any]:
    """Take an episode's messages in place of its text, and its prompt if that is its own."""
    shown = {key: line[key] for key in _OF_A_COMPLETION if key in line}
    if "messages" in shown:
        del shown["completion"]
    return shown | ({} if line["prompt"] == beside["prompt"] else {"prompt": line["prompt"]})


def _branch(line: Record) -> dict[str, Any]:
    """Take all that was sampled, and the ends of long context, which many branches repeat."""
    pieces = [(False, line["prompt"]), *line["pieces"]]
    return {
        "turns": line["turn_numbers"],
        "sampled": sum(line["sampled"]),
        "pieces": [(own, x if own else ends_of(x, _CONTEXT_CHARACTERS)) for own, x in pieces],
    }


def _rows(lines: Iterable[Record]) -> dict[tuple[str, str], dict[str, Any]]:
    sources: dict[str, dict[str, Record]] = defaultdict(dict)
    for line in lines:
        sources[line["source"]][line["row_id"]] = line
    in_turn = zip_longest(*(own.values() for own in sources.values()))
    return {
        (line["source"], line["row_id"]): {
            "steps": {},
            **{key: line[key] for key in ("source", "prompt", "answer")},
        }
        for turn in in_turn
        for line in filter(None, turn)
    }


def _spread(steps: Sequence[int], most: int) -> list[int]:
    """Pick evenly, with the first and the last."""
    places = np.linspace(0, len(steps) - 1, min(most, len(steps)))
    return [steps[round(place)] for place in places]


def _leading(items: list[Any], room: int) -> list[Any]:
    """Keep the first item, and as many more as fit in `room` bytes."""
    sizes = np.cumsum([len(_json(item)) for item in items])
    return items[: max(int(np.searchsorted(sizes, room, "right")), 1)]
