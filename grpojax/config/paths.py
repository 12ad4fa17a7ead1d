"""Which config values are paths, and making them absolute."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from grpojax.config.mixture import is_entry
from grpojax.errors import Refusal
from grpojax.runtime.buckets import Url, place

FUNCTION_KEYS = "rewards", "algorithm.advantage", "algorithm.loss", "callbacks"
"""Each holds `file.py:function` or `{function: that, ...}`, or a list of those."""


def anchor_paths(tree: Mapping[str, Any], base: Path) -> dict[str, Any]:
    """Copy an unchecked config tree, with relative paths counted from `base`."""

    def path(text: str) -> str:
        if isinstance(found := place(text), Url):
            raise Refusal(f"{found} is a URL. Only runs, models and data may lie in a bucket.")
        # Links stay as they are: an interpreter's link is what selects its environment.
        return os.path.normpath(base / os.path.expanduser(text))

    def path_or_url(text: str) -> str:
        return str(found) if isinstance(found := place(text), Url) else path(text)

    def folder_or_hub_id(text: str) -> str:
        is_path = text.startswith((".", "~")) or text.count("/") > 1 or (base / text).is_dir()
        return path_or_url(text) if is_path else text

    def function(text: str) -> str:
        file, _, name = text.rpartition(":")
        return f"{path(file)}:{name}" if file.endswith(".py") else text

    def tool(text: str) -> str:
        return path(text) if text.lower().endswith((".yaml", ".yml", ".py")) else function(text)

    def program(text: str) -> str:
        return path(text) if os.sep in text else text

    def word(text: str) -> str:
        """Of a command's words, those that name a file, as `agent.py` or `.venv/bin/python` do."""
        is_file = (os.sep in text or "." in text) and os.path.isfile(
            base / os.path.expanduser(text)
        )
        return path(text) if is_file else text

    environment = tree.get("environment")
    is_command = isinstance(environment, Mapping) and isinstance(environment.get("agent"), list)
    rules = {
        "run.dir": path_or_url,
        "run.resume_from": path_or_url,
        "model.name": folder_or_hub_id,
        "model.lora.init": folder_or_hub_id,
        "algorithm.teacher": lambda text: text if text == "self" else folder_or_hub_id(text),
        "rewards.model": folder_or_hub_id,
        "data.train": path_or_url,
        "data.validation": path_or_url,
        "data.chat_template": path,
        "data.transform": function,
        **{key + inner: function for key in FUNCTION_KEYS for inner in ("", ".function")},
        "environment.tools": tool,
        "environment.factory": function,
        "environment.factory.*": function,
        "environment.agent": word if is_command else function,
        "environment.mcp": word,
        "rollout.python": program,
        "cluster.certificate": path,
    }
    for key, rule in rules.items():
        tree = _apply(tree, key.split("."), rule)
    return dict(tree)


def _apply(value: Any, parts: list[str], rule: Callable[[str], str]) -> Any:
    if isinstance(value, list):
        return [_apply(item, parts, rule) for item in value]
    if not parts and is_entry(value):
        return {**value, "source": _apply(value["source"], parts, rule)}
    if not parts:
        return rule(os.fspath(value)) if isinstance(value, str | os.PathLike) else value
    if isinstance(value, Mapping) and parts == ["*"]:
        return {name: _apply(item, [], rule) for name, item in value.items()}
    if isinstance(value, Mapping) and parts[0] in value:
        return {**value, parts[0]: _apply(value[parts[0]], parts[1:], rule)}
    return value
