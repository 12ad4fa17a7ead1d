"""The one door to a run's records. It relies only on a `Storage`, and imports no JAX."""

import json
import os
import re
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from grpojax.errors import Refusal, RunFailure
from grpojax.records import files, migrations
from grpojax.records.bucket_storage import BucketStorage
from grpojax.records.storage import LocalStorage, Storage
from grpojax.runtime.buckets import Place, Url, place
from grpojax.runtime.caches import cache_folder

FORMAT_VERSION = 3
"""The format that is written. Folders of every earlier one are read, and may be resumed."""
SEAL = "seal.json"
CHAIN = "chain.jsonl"
LOGS = {"step": "metrics.jsonl", "validation": "validation.jsonl"}
WORST = "samples/worst"
INDEX, GRID = "arrays/manifest.ocdbt", ".zarray"
"""What finds the arrays: one index from orbax, or a grid for each from `pieces`."""
_OWN_NAMES = "config.yaml", *LOGS.values(), CHAIN, "checkpoints", "samples", "proof.json"


class Damaged(Refusal):
    """One of a run's own files cannot be parsed."""


def samples_name(step: int, kind: str = "samples") -> str:
    """Name the file of a step's `samples`, or of its `validation`'s completions."""
    return f"{kind}/step_{step:06}.jsonl"


def run_of(path: Place) -> Place:
    """Give `RUN` for `RUN/checkpoints/N`, and any other path as it is."""
    is_checkpoint = path.parent.name == "checkpoints" and path.name.isdecimal()
    return path.parent.parent if is_checkpoint else path


def write_file(path: Place, content: bytes) -> None:
    """Write a file that the user has named, on a disk or in a bucket."""
    RunFolder(path.parent).write(path.name, content)


class RunFolder:
    """The folder of one run, which may not exist yet.

    What can write only to a disk uses `local`, or `filling`. For a folder on a disk, both are the
    folder itself.
    """

    def __init__(self, path: str | Path, storage: Storage | None = None) -> None:
        self.path = path = place(path)
        self.local = path if isinstance(path, Path) else cache_folder("logs") / uuid.uuid4().hex
        self.bucket = BucketStorage.at(path) if isinstance(path, Url) else None
        self._storage: Storage = storage or self.bucket or LocalStorage(self.local)
        self.append, self.delete = self._storage.append, self._storage.delete
        self.write = self._storage.write

    def __reduce__(self) -> tuple[Any, ...]:
        return RunFolder, (self.path,)  # Other hosts get no copy of what the store holds.

    @staticmethod
    def open(path: str | Path) -> "RunFolder":
        """Open a folder that must hold a run."""
        folder = RunFolder(path)
        if folder.manifest():
            return folder
        if (above := folder.path.absolute().parent).name == "checkpoints":
            raise Refusal(
                f"{path} names a checkpoint. Give its run, {above.parent}, and any step as --step."
            )
        lack = "has no manifest.json" if folder.path.exists() else "does not exist"
        raise Refusal(f"{path} is not a run folder: it {lack}.")

    @staticmethod
    def at_checkpoint(named: str | Path, key: str) -> "tuple[RunFolder, int]":
        """Give the run and the step that a config's `key` means by `RUN` or `RUN/checkpoints/N`."""
        path = place(named).absolute()
        names_one = path.parent.name == "checkpoints" and not RunFolder(path).manifest()
        folder = RunFolder.open(path.parent.parent if names_one else path)
        saved = folder.saved_steps()
        if names_one and path.name not in map(str, saved):
            raise Refusal(
                f"{folder.path} has no checkpoint {path.name}. It was never saved, or was removed "
                f"under checkpoint.keep_latest and keep_best. Saved steps: {saved}."
            )
        if not saved:
            raise Refusal(f"{key}: {path} has no checkpoint.")
        return folder, int(path.name) if names_one else saved[-1]

    def content(self, name: str) -> bytes | None:
        """Read a file, if it is there."""
        with suppress(FileNotFoundError, NotADirectoryError), self._storage.read(name) as file:
            return file.read()
        return None

    def lines(self, name: str) -> list[bytes]:
        """Read a log's whole lines. A torn last line, or a missing file, gives none."""
        return [line + b"\n" for line in (self.content(name) or b"").split(b"\n")[:-1]]

    def read(self, name: str) -> dict[str, Any]:
        """Read a JSON file. A missing one is empty."""
        content = self.content(name)
        return {} if content is None else self._parsed(content, name)

    def records(self, name: str) -> list[dict[str, Any]]:
        """Read a JSONL file's whole lines."""
        numbered = enumerate(self.lines(name), 1)
        return [self._parsed(line, f"{name}, line {number}") for number, line in numbered]

    def write_json(self, name: str, record: Any) -> None:
        """Write JSON for people to read."""
        self.write(name, json.dumps(record, indent=2, allow_nan=False).encode() + b"\n")

    def names(self, prefix: str) -> list[str]:
        """Give the whole name of every file below `prefix`."""
        found = []
        for name in self._storage.list(prefix):
            whole = f"{prefix}/{name}"
            found += self.names(whole[:-1]) if name.endswith("/") else [whole]
        return found

    def hashes(self, names: Iterable[str]) -> dict[str, str]:
        """Hash files side by side."""
        return files.hash_files(names, self._storage.read)

    def set_aside(self, name: str, aside: str, keep: int = 0) -> None:
        """Move all but the first `keep` bytes of a file below `aside`, over nothing there."""
        content, to = self.content(name), f"{aside}/{name}"
        if content is None or 0 < keep == len(content):
            return
        while not self.write(to, content[keep:], if_absent=True):
            to += "+"
        if keep:
            self.write(name, content[:keep])
        else:
            self.delete(name)

    def manifest(self) -> dict[str, Any]:
        """Read the manifest, with its starts in today's form. Refuse a later format."""
        if not (manifest := self.read("manifest.json")):
            return {}
        if (version := manifest.get("format_version")) not in range(1, FORMAT_VERSION + 1):
            raise Refusal(
                f"{self.path} has format_version {version}, and this release of grpojax reads "
                f"up to {FORMAT_VERSION}. Upgrade grpojax; the folder has not been touched."
            )
        if not manifest.get("starts"):
            raise Damaged(f"{self.path / 'manifest.json'} is damaged: it lists no start.")
        return manifest | {"starts": migrations.upgraded_starts(manifest["starts"])}

    def sampled_steps(self, kind: str = "samples") -> list[int]:
        """List the steps that have a file of `samples_name`. One of any other name is not ours."""
        found = (re.fullmatch(rf"{kind}/step_([0-9]+)\.jsonl", name) for name in self.names(kind))
        return sorted(int(n[1]) for n in found if n and samples_name(int(n[1]), kind) == n[0])

    def samples(self, step: int) -> list[dict[str, Any]]:
        """Read the lines of a step's first groups, and then those of its worst."""
        return self.records(samples_name(step)) + self.records(samples_name(step, WORST))

    def has_trained(self) -> bool:
        """Tell whether any step is on record."""
        return bool(self.saved_steps() or self.lines(LOGS["step"]))

    def checkpoint(self, step: int) -> Place:
        """Give the path of a step's checkpoint."""
        return self.path / "checkpoints" / str(step)

    def saved_steps(self) -> list[int]:
        """List the steps that have a checkpoint, oldest first. It takes a seal to make one."""
        return [n for n in self.numbered_steps() if SEAL in self._storage.list(f"checkpoints/{n}")]

    def numbered_steps(self) -> list[int]:
        """List the steps that have anything in `checkpoints/`, sealed or not."""
        found = (name.rstrip("/") for name in self._storage.list("checkpoints"))
        return sorted(int(name) for name in found if name.isdecimal())

    def seal(self, step: int, known: Mapping[str, str] = {}) -> None:
        """Make a checkpoint of a step's files, by listing their hashes. Some may be `known`."""
        self.write_json(f"checkpoints/{step}/{SEAL}", self._checkpoint_hashes(step, known))

    def seal_hash(self, step: int) -> str | None:
        """Give the one hash that covers a checkpoint, if there is one."""
        seal = self.content(f"checkpoints/{step}/{SEAL}")
        return None if seal is None else files.sha256(seal)

    def damage(self, step: int) -> str | None:
        """Name a checkpoint's first file that is not as it was sealed. orbax would not notice."""
        checkpoint, sealed = self.checkpoint(step), {}
        try:
            with suppress(Damaged):
                sealed = self.read(f"checkpoints/{step}/{SEAL}")
            found = self._checkpoint_hashes(step, {})
        except OSError as error:  # It may pass, and a resume must not drop good steps for it.
            raise RunFailure(
                f"{checkpoint} could not be read: {error}. Nothing was changed, so try again. If "
                "it is lost for good, move it out of checkpoints/, and the run goes back to an "
                "older one."
            ) from None
        if not sealed:
            return f"{checkpoint / SEAL} is missing or unreadable"
        if INDEX not in sealed and not any(name.endswith(GRID) for name in sealed):
            return f"{checkpoint / INDEX} was never written, so the arrays cannot be restored"
        changed = [name for name in sealed if sealed[name] != found.get(name)]
        return f"{checkpoint / changed[0]} differs from its stored hash" if changed else None

    def remove_checkpoint(self, step: int, aside: str | None = None) -> None:
        """Delete a checkpoint or set it `aside`, the seal first. Of a link, only the link goes."""
        prefix = f"checkpoints/{step}"
        if not (self.local / prefix).is_symlink():
            if aside:
                for name in (f"{prefix}/{SEAL}", *self.names(prefix)):
                    self.set_aside(name, aside)
            self.delete(f"{prefix}/{SEAL}")
        self.delete(prefix)

    def clear_leftovers(self) -> None:
        """Delete what a save or a removal left without a seal. Call it while none is under way."""
        saved = set(map(str, self.saved_steps()))
        for name in {name.rstrip("/") for name in self._storage.list("checkpoints")} - saved:
            if name.isdecimal() or migrations.is_leftover(name):
                self.delete(f"checkpoints/{name}")

    def check_usable(self) -> None:
        """Refuse a folder that cannot be written, or whose files are someone else's."""
        if not fnmatchcase(whole := str(self.path.absolute()), whole):
            raise Refusal(
                f"run.dir: {whole} has square brackets, which orbax takes for a pattern, so it "
                "could not restore a checkpoint saved there. Choose a path without them."
            )
        nearest = next(path for path in (self.local, *self.local.parents) if path.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            raise Refusal(f"run.dir: {nearest} is not a folder that can be written to.")
        present = {name.rstrip("/") for name in self._storage.list("")}
        if not self.manifest() and (found := [name for name in _OWN_NAMES if name in present]):
            raise Refusal(
                f"run.dir: {self.path} holds {found[0]} but is no grpojax run. Choose another."
            )

    @contextmanager
    def locked(self) -> Iterator[str | None]:
        """Hold the folder, or name the run that does. Give what `writing_logs` needs."""
        with ExitStack() as stack:
            try:
                lease = stack.enter_context(self._storage.lock())
            except BlockingIOError:
                pid = self.read("status.json").get("pid", "unknown")
                raise Refusal(
                    f"run.dir: another run (process {pid}) is using {self.path}."
                ) from None
            yield lease

    def writing_logs(self, lease: str | None) -> AbstractContextManager[None]:
        """Have this host write under the leader's lease, and its `local` logs reach the folder."""
        if not self.bucket:
            return nullcontext()
        self.bucket.owner = lease
        return self.bucket.following(self.local)

    @contextmanager
    def filling(self, prefix: str = "") -> Iterator[Path]:
        """Give a place on a disk for a model that belongs at `prefix`."""
        if not self.bucket:
            yield self.local / prefix
            return
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch)
            for path in files.config_last(Path(scratch)):
                self.bucket.write(f"{prefix}/{path.name}".lstrip("/"), path)

    def _parsed(self, content: bytes, place: str) -> dict[str, Any]:
        try:
            return dict(json.loads(content))
        except (ValueError, TypeError) as error:
            raise Damaged(f"{self.path / place} is damaged: {error}") from None

    def _checkpoint_hashes(self, step: int, known: Mapping[str, str]) -> dict[str, str]:
        prefix = f"checkpoints/{step}"
        others = (n for n in self.names(prefix) if n not in known and n != f"{prefix}/{SEAL}")
        found = {**known, **self.hashes(others)}
        return {name.removeprefix(f"{prefix}/"): one for name, one in found.items()}
