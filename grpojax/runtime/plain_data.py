"""Hashing and copying JSON-like values."""

import hashlib
import json
from collections.abc import Iterable
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np


def digest(value: Any) -> str:
    """Hash a JSON-like value with SHA-256, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


class ListHash:
    """The `digest` of a list whose items come one at a time, each as JSON."""

    def __init__(self) -> None:
        self._hashed, self._separator = hashlib.sha256(b"["), b""

    def add(self, item: str) -> None:
        """Append an item."""
        self._hashed.update(self._separator + item.encode())
        self._separator = b", "

    def hexdigest(self) -> str:
        """End the list."""
        self._hashed.update(b"]")
        return self._hashed.hexdigest()


def file_digests(paths: Iterable[Path]) -> list[str]:
    """Hash files' bytes."""
    found = []
    for path in paths:
        with path.open("rb") as file:
            found.append(hashlib.file_digest(file, "sha256").hexdigest())
    return found


def as_json(value: Any) -> Any:
    """Make plain data of users' values: arrays become lists, and what JSON lacks becomes text."""

    def plain(odd: Any) -> Any:
        return odd.tolist() if hasattr(odd, "tolist") else str(odd)

    return json.loads(json.dumps(value, default=plain, skipkeys=True), parse_constant=str)


def as_strict_json(value: Any) -> Any:
    """Copy a value as a checkpoint gives it back, or raise TypeError or ValueError."""
    return json.loads(json.dumps(value, allow_nan=False))


def copied(value: Any) -> Any:
    """Copy nested containers for users' code to change at will. Other objects are shared."""
    if type(value) is dict:
        return {key: copied(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(copied, value))
    return deepcopy(value) if isinstance(value, dict | list | set | np.ndarray) else value
