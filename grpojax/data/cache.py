"""The folder in which prepared data outlasts a start. A file there is whole, or has no name yet."""

import fcntl
import mmap
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from shutil import disk_usage
from tempfile import mkstemp
from typing import IO

from grpojax.errors import RunFailure
from grpojax.runtime.caches import cache_folder
from grpojax.runtime.plain_data import digest, file_digests
from grpojax.worker.forks import kept_from_forks

MAX_FILES = 32
_LIBRARIES = "transformers", "tokenizers", "jinja2", "numpy", "pillow", "datasets", "reasoning-gym"


def mapped(key: str, write: Callable[[IO[bytes]], None]) -> mmap.mmap:
    """Map the Arrow file of this key. If there is none, one process writes it, and others wait."""
    folder = cache_folder("data")
    path = folder / f"{digest([key, _code()])}.arrow"
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        folder.chmod(0o700)
        # Keys share 256 locks, so that none need ever be deleted.
        with open(folder / f"{path.name[:2]}.lock", "ab") as lock, kept_from_forks(lock.fileno()):
            if not _is_locked_now(lock):
                tell(f"Waiting for another process, which prepares data in {folder}.")
                fcntl.flock(lock, fcntl.LOCK_EX)
            with suppress(FileNotFoundError, ValueError), path.open("rb") as file:
                # Another user's pickles could run code, and a copy may have been cut short.
                is_ours = os.fstat(file.fileno()).st_uid == os.geteuid()
                if is_ours and (found := _map(file))[-6:] == b"ARROW1":
                    os.utime(path)
                    return found
            _tidy(folder)
            return _written(path, write)
    except OSError as error:
        raise RunFailure(
            f"Prepared data cannot be kept in {folder}: {error.strerror or error}. Make room (its "
            "files are safe to delete), or set XDG_CACHE_HOME to a folder on another disk."
        ) from None


def tell(text: str) -> None:
    """Show how long work is getting on, apart from what a command prints."""
    with suppress(OSError):
        print(text, file=sys.stderr, flush=True)


@cache
def _code() -> list[str]:
    """Any change to this package or its libraries may change a format, or how a row is read."""
    sources = file_digests(sorted(Path(__file__).parents[1].rglob("*.py")))
    versions = [one.version for name in _LIBRARIES for one in distributions(name=name)]
    return [*sources, *versions, str(sys.version_info[:2])]


def _written(path: Path, write: Callable[[IO[bytes]], None]) -> mmap.mmap:
    descriptor, partial = mkstemp(".partial", dir=path.parent)
    try:
        with open(descriptor, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            write(file)
            file.flush()
            os.fsync(file)
            with suppress(FileNotFoundError):  # The folder may be emptied at any time.
                os.replace(partial, path)
            return _map(file)
    finally:
        Path(partial).unlink(missing_ok=True)


def _map(file: IO[bytes]) -> mmap.mmap:
    """The map keeps the shared lock, and so tells `_tidy` that the file is in use."""
    fcntl.flock(file, fcntl.LOCK_SH)
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _tidy(folder: Path) -> None:
    """Delete what killed writers left, and the files that have been unused for longest."""
    found = {}
    for path in [*folder.glob("*.arrow"), *folder.glob("*.partial")]:
        with suppress(FileNotFoundError):
            found[path] = path.stat()
    room = (disk_usage(folder).free + sum(one.st_size for one in found.values())) // 2
    for number, path in enumerate(sorted(found, key=lambda one: -found[one].st_mtime), 1):
        room -= found[path].st_size
        if room < 0 or number >= MAX_FILES or path.suffix == ".partial":
            with suppress(OSError), path.open("r+b") as file:
                if _is_locked_now(file):
                    path.unlink()


def _is_locked_now(file: IO[bytes]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
