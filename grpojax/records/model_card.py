"""The README of an export: where it came from, and how that can be checked."""

import json
import re
from typing import Any

from huggingface_hub import ModelCardData

from grpojax.records import files
from grpojax.records.folder import CHAIN, RunFolder
from grpojax.runtime.masking import masked

_SECTIONS = "model", "data", "environment", "rewards", "algorithm", "rollout", "train"
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_PLACE = re.compile(r"/|\w+://")


def model_card(folder: RunFolder, step: int, is_adapter: bool) -> str:
    """Write it for the hub. It may be published, so it names no folder and no server."""
    manifest = folder.manifest()
    config = manifest["starts"][-1]["config"]
    base, algorithm = _public(config["model"]["name"]), config["algorithm"]["name"]
    header = ModelCardData(
        base_model=base if _HUB_ID.fullmatch(config["model"]["name"]) else None,
        library_name="peft" if is_adapter else "transformers",
        tags=["grpojax", algorithm],
    )
    facts = {
        "run_id": manifest["run_id"],
        "step": step,
        "chain_head": files.sha256(folder.lines(CHAIN)[-1]),
        "seed": config["run"]["seed"],
        **{name: _public(config[name]) for name in _SECTIONS if name in config},
    }
    return (
        f"---\n{header.to_yaml()}\n---\n\n# {base}, trained with {algorithm}\n\n"
        f"This is step {step} of a run of grpojax. `chain_head` is the hash of the run's records "
        "at the time of this export, which `grpojax verify` checks and prints.\n\n"
        f"```json\n{json.dumps(masked(facts), indent=2, ensure_ascii=False)}\n```\n"
    )


def _public(value: Any) -> Any:
    """Keep only the last part of each path or URL."""
    if isinstance(value, dict):
        return {name: _public(item) for name, item in value.items() if name != "host"}
    if isinstance(value, list):
        return list(map(_public, value))
    if isinstance(value, str) and _PLACE.match(value):
        return re.sub(r"^\w+://[^/]*|\?.*", "", value).rstrip("/").rpartition("/")[2]
    return value
