"""A stored run's config on another host, and what of its folder needs the reader's trust."""

import os
import shlex
import sys
from collections.abc import Collection, Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any

from grpojax.config.schema import Config
from grpojax.errors import Refusal
from grpojax.records.folder import RunFolder
from grpojax.records.migrations import IF_TRUSTED
from grpojax.runtime.buckets import origin

_FREED: dict[str, dict[str, Any]] = {
    "cluster": dict.fromkeys(["coordinator", "processes", "process_id", "certificate"]),
    "environment": {"host": "127.0.0.1", "port": 0},
    "train": {"mesh": {}, "microbatch_tokens": "auto", "rematerialize": "auto"},
    "rollout": {
        **dict.fromkeys(["layout", "devices", "tensor_parallel"], "auto"),
        **dict.fromkeys(["memory_share", "sleep", "offload"], "auto"),
        "max_staleness": 0,
        "slice_tokens": None,
        "cpu_cores": None,
    },
}


def portable_config(folder: RunFolder) -> dict[str, Any]:
    """Give a run's config, less what tied it to its devices and its cluster."""
    stored = folder.manifest()["starts"][-1]["config"]
    freed = {**_FREED, "run": {"dir": str(folder.path)}}
    return {**stored, **{name: stored.get(name, {}) | keys for name, keys in freed.items()}}


def refuse_what_needs_trust(folder: RunFolder, config: Config, named: Collection[str]) -> None:
    """Refuse the folder's own code and servers, apart from the keys that the reader has `named`."""
    for key, what in _risks(folder, config):
        if not any(f"{key}.".startswith(f"{own}.") for own in named):
            raise Refusal(f"This would {what}, which the run names in {key}. {IF_TRUSTED}")


def _risks(folder: RunFolder, config: Config) -> Iterator[tuple[str, str]]:
    """Yield each key that would run the folder's code or call a server, with what it would do."""
    environment = config.environment
    code = [
        *((f"rewards.{n}.function", one.function) for n, one in enumerate(config.rewards)),
        *((f"environment.tools.{n}", tool) for n, tool in enumerate(environment.tools)),
        *((f"environment.factory.{n}".strip("."), x) for n, x in environment.factories.items()),
        ("environment.agent", environment.agent if isinstance(environment.agent, str) else None),
        ("data.transform", config.data.transform),
        ("rollout.python", config.rollout.python),
    ]
    for key, reference in code:
        for path in _files_of(reference or ""):
            is_from_a_bucket = origin(path) != str(path)  # A download may yet put it there.
            if is_from_a_bucket or (path.exists() and _lies_in(path, folder.local)):
                yield key, f"run the code in {path}"
    outside = {f"mcp.{number}": server for number, server in enumerate(environment.mcp)}
    outside |= {"openenv": environment.openenv} if environment.openenv else {}
    outside |= {"agent": environment.agent} if isinstance(environment.agent, list) else {}
    for key, one in outside.items():
        what = f"call {one}" if isinstance(one, str) else f"run {shlex.join(one)}"
        yield f"environment.{key}", what
    if config.rollout.vllm.get("trust_remote_code"):
        yield "rollout.vllm.trust_remote_code", "have vLLM run the code of a model"
    for number, reward in enumerate(config.rewards):
        if reward.function in ("judge", "code") and "url" in reward.args:
            url = reward.args.get("url")
            yield f"rewards.{number}.args.url", f"send the completions and any key to {url}"


def _files_of(reference: str) -> Iterator[Path]:
    """Yield where a file, or a module and its packages, may lie. Nothing is imported for it."""
    place = reference.rpartition(":")[0]
    if os.path.isabs(reference):
        yield from (Path(reference), Path(place or reference))
    elif place:
        for root in (Path.cwd(), *map(Path, sys.path)):
            for module in accumulate(place.split("."), os.path.join):
                yield from (root / module / "__init__.py", root / f"{module}.py")


def _lies_in(path: Path, folder: Path) -> bool:
    """Go by each folder on the way as well, since a link in the run may lead out of it."""
    places = (place.resolve() for place in (path, *path.absolute().parents))
    return any(place.is_relative_to(folder.resolve()) for place in places)
