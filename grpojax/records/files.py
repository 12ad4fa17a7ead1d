"""Hashes, lines of JSON, and local files that a crash leaves whole."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from grpojax.errors import RunFailure
from grpojax.runtime.masking import masked

Name = TypeVar("Name", str, Path)
Content = bytes | Callable[[BinaryIO], object]
"""A file's bytes or, for a large one, a function that writes them."""
_read_local = partial(open, mode="rb")


def json_line(record: Any) -> bytes:
    """Encode a record as one line of strict JSON, with no key in it."""
    return json.dumps(masked(record), allow_nan=False).encode() + b"\n"


def sha256(content: bytes) -> str:
    """Hash bytes."""
    return hashlib.sha256(content).hexdigest()


def hash_files(names: Iterable[Name], read: Callable[[Name], Any] = _read_local) -> dict[Name, str]:
    """Hash files side by side: local ones, or those that `read` opens."""

    def one(name: Name) -> tuple[Name, str]:
        with read(name) as file:
            return name, hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor(8) as threads:
        return dict(threads.map(one, names))


def config_last(model: Path) -> list[Path]:
    """List a model's files in the order to move them. Without its config, no library takes it."""
    last = "config.json", "adapter_config.json"
    return sorted(model.iterdir(), key=lambda path: path.name in last)


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of files, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failed write into a message."""
    try:
        yield
    except OSError as error:
        raise RunFailure(
            f"{path} could not be written: {error.strerror or error}. Earlier checkpoints are "
            "intact; make room or mend the disk, then run the same command again."
        ) from None


def replace(path: Path, content: Content) -> None:
    """Write a file so that a reader, or a crash, sees all of the old or all of the new."""
    unfinished = path.with_name(f".{path.name}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with unfinished.open("wb") as file:
            if callable(content):
                content(file)
            else:
                file.write(content)
        sync(unfinished)
        unfinished.replace(path)
        sync(path.parent)
