"""Where a run's files lie: what any store must do, and the one on a local disk."""

import fcntl
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Protocol

from grpojax.errors import Refusal
from grpojax.records import files
from grpojax.worker.forks import kept_from_forks


class Storage(Protocol):
    """Files by names such as `samples/step_000001.jsonl`, in a folder or in a bucket.

    A store promises that a change to one file is whole or absent, that it lasts once the call has
    returned, and that the next read or list shows it. It promises nothing for two files together,
    and it cannot rename or shorten one. So the order of writes is all that protects a run: a
    checkpoint's seal is written last and deleted first, and a log is cut by writing it anew.

    Only `RunFolder` calls it. Any process may read. The one that holds the lock writes from its
    main, journal, checkpoint and heartbeat threads, never to one name at once. A failed write
    raises `RunFailure`.
    """

    def read(self, name: str) -> BinaryIO:
        """Open a file as a stream, or raise `FileNotFoundError`."""

    def write(self, name: str, content: files.Content, if_absent: bool = False) -> bool:
        """Replace a file, or with `if_absent` only make one. Tell whether it was written."""

    def append(self, name: str, content: bytes) -> None:
        """Extend a log. A bucket has to write it anew. A crash may tear the end."""

    def list(self, prefix: str) -> Sequence[str]:
        """Name what lies directly below `prefix`. A name with more below it ends in a slash."""

    def delete(self, name: str) -> None:
        """Delete any file of this name and all below it, in no order."""

    def lock(self) -> AbstractContextManager[str | None]:
        """Keep other writers out, or raise `BlockingIOError`. A bucket names its lease."""


@dataclass(frozen=True)
class LocalStorage:
    """A folder. Its logs grow in place, so `tail -f` follows them. Methods are as in `Storage`."""

    root: Path

    def read(self, name: str) -> BinaryIO:
        """Open a file."""
        return (self.root / name).open("rb")

    def write(self, name: str, content: files.Content, if_absent: bool = False) -> bool:
        """Write a file. Under the lock, nobody can make it between the look and the write."""
        if if_absent and (self.root / name).exists():
            return False
        files.replace(self.root / name, content)
        return True

    def append(self, name: str, content: bytes) -> None:
        """Add to a log, and wait for the disk. A write that fails leaves no part of a line."""
        with files.writing(path := self.root / name), path.open("ab", buffering=0) as file:
            size = file.tell()
            try:
                while content:
                    content = content[file.write(content) :]
                os.fsync(file.fileno())
            except OSError:
                with suppress(OSError):
                    file.truncate(size)
                raise

    def list(self, prefix: str) -> Sequence[str]:
        """List a folder, if there is one."""
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(self.root / prefix) as own:
            return sorted(f"{one.name}/" if one.is_dir() else one.name for one in own)
        return []

    def delete(self, name: str) -> None:
        """Remove a file, or a folder as far as that is possible. Of a link, only the link goes."""
        if (path := self.root / name).is_symlink() or path.is_file():
            path.unlink()
            files.sync(path.parent)
        else:
            shutil.rmtree(path, ignore_errors=True)

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Hold the folder. The kernel lets go when this process ends, however it ends."""
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            lock = (self.root / ".lock").open("a")
        except OSError as error:
            raise Refusal(f"run.dir: {self.root} cannot be written to: {error.strerror}.") from None
        with lock, kept_from_forks(lock.fileno()):
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise
            except OSError as error:
                raise Refusal(
                    f"run.dir: the file system of {self.root} gives no locks ({error.strerror}), "
                    "so a second run could write there too. Choose another, or have it mounted "
                    "with locks: `flock` on Lustre, or the lock service on NFS."
                ) from None
            yield
