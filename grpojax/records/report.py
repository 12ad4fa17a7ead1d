"""One HTML page for some runs, which needs no network."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from grpojax.records.folder import RunFolder

_SAMPLE_BYTES = 32 * 2**20
_SAMPLE_FIELDS = (
    "group",
    "prompt",
    "completion",
    "reward",
    "rewards",
    "advantage",
    "finish_reason",
)


def page(folders: Sequence[RunFolder]) -> str:
    """Fill the template. The data goes in as JSON, and the page only ever shows it as text."""
    names = [folder.path.absolute().name for folder in folders]
    runs = [
        _run(folder, name if names.count(name) == 1 else str(folder.path))
        for folder, name in zip(folders, names, strict=True)
    ]
    template = Path(__file__).with_suffix(".html").read_text(encoding="utf-8")
    return template.replace("RUNS_AS_JSON", json.dumps(runs).replace("<", "\\u003c"))


def _run(folder: RunFolder, name: str) -> dict[str, Any]:
    config = folder.manifest()["starts"][-1]["config"]
    paths = [folder.samples(step) for step in folder.sampled_steps()]
    # A long run's samples are thinned out evenly, counting back from its last step.
    stride = max(math.ceil(sum(path.stat().st_size for path in paths) / _SAMPLE_BYTES), 1)
    return {
        "name": name,
        "model": config["model"]["name"],
        "algorithm": config["algorithm"]["name"],
        "records": folder.records("metrics.jsonl") + folder.records("validation.jsonl"),
        "proof": folder.read("proof.json"),
        "sampled_steps": len(paths),
        "samples": {
            int(path.stem.removeprefix("step_")): [
                {field: sample[field] for field in _SAMPLE_FIELDS}
                for sample in folder.records(f"samples/{path.name}")
            ]
            for path in paths[::-stride]
        },
    }
