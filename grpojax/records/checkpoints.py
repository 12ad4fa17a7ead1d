"""Checkpoints, written in the background: the arrays, the progress, and last the seal."""

import json
import logging
import tempfile
import time
import warnings
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from grpojax.errors import Refusal, RunFailure
from grpojax.models.unloading import tree_checksums
from grpojax.records import files, pieces
from grpojax.records.folder import INDEX, RunFolder
from grpojax.records.progress import PROGRESS, TOKENS, Progress, read_stored
from grpojax.runtime.buckets import Place, download
from grpojax.runtime.hosts import Hosts
from grpojax.runtime.masking import masked

Write = Callable[[], list[dict[str, str]]]
"""Ends once all hosts' arrays are stored, with any hashes that each took on the way."""


def shapes_of(arrays: Any) -> Any:
    """Describe arrays for `restore`, so that they can be dropped before it."""
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), arrays
    )


def restore(checkpoint: Place, wanted: Any) -> Any:
    """Load the arrays that `wanted` describes, in its shardings, and check their checksums."""
    folder, step = RunFolder(checkpoint.parent.parent), int(checkpoint.name)
    stored = read_stored(folder, step)["checksums"]
    try:
        if (checkpoint / INDEX).is_file():
            each = ocp.checkpoint_utils.construct_restore_args(wanted)
            arguments = ocp.args.PyTreeRestore(wanted, restore_args=each, partial_restore=True)
            handler = ocp.PyTreeCheckpointHandler()
            with _on_a_disk(checkpoint) as path, ocp.Checkpointer(handler) as reader:
                arrays = reader.restore(path, arguments)
        else:
            arrays = pieces.read(folder, step, wanted)
    except RunFailure:
        raise
    except Exception as error:
        raise Refusal(f"{checkpoint} cannot be restored into this model: {error!s:.400}") from None
    for name, found in tree_checksums(arrays).items():
        if found != stored.get(name):
            raise RunFailure(
                f"{checkpoint}: {name} was restored with other values than were saved."
            )
    return arrays


def read_arrays(checkpoint: Place) -> dict[str, np.ndarray]:
    """Load every array to the host, by its path."""
    handler = ocp.PyTreeCheckpointHandler()
    with _on_a_disk(checkpoint) as path:
        shapes = handler.metadata(path).tree
        plain = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), shapes)
        tree = handler.restore(path, args=ocp.args.PyTreeRestore(restore_args=plain))
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(keys, simple=True, separator="/"): array for keys, array in leaves}


@contextmanager
def _on_a_disk(checkpoint: Place) -> Iterator[epath.Path]:
    """Give the folder of the arrays, or a passing copy of it."""
    if isinstance(arrays := checkpoint.absolute() / "arrays", Path):
        yield epath.Path(arrays)
        return
    with tempfile.TemporaryDirectory() as scratch:
        for name in (one["path"].removeprefix(f"{arrays.key}/") for one in arrays.objects()):
            download(arrays / name, Path(scratch, name))
        yield epath.Path(scratch)


class Checkpoints:
    """Saves one checkpoint at a time. All hosts call `save` together."""

    def __init__(self, folder: RunFolder, hosts: Hosts) -> None:
        self._folder, self._hosts = folder, hosts
        # By default orbax would move the whole state from GPUs into XLA's pinned host memory at
        # once. That ends at 64 GiB, and an 8B model's state has 92.
        unpinned = ocp.PyTreeCheckpointHandler(enable_pinned_host_transfer=False)
        in_place = ocp.path.atomicity.CommitFileTemporaryPath  # The default renames a folder.
        self._writer = ocp.AsyncCheckpointer(unpinned, 3600, temporary_path_class=in_place)
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._saving: Future[None] | None = None
        self.seconds: float | None = None
        """How long the last save took, from start to seal."""

    def save(self, arrays: Any, progress: Progress, keep: Collection[int]) -> None:
        """Copy the arrays to the host and return. Once they are on disk, only `keep` remains."""
        self.wait()
        start, folder, hosts = time.monotonic(), self._folder, self._hosts
        plain = masked(progress.to_json()) | {"checksums": tree_checksums(arrays)}
        try:
            if isinstance(path := folder.checkpoint(progress.step).absolute(), Path):
                self._writer.save(path / "arrays", ocp.args.PyTreeSave(arrays), force=True)
                write: Write = partial(self._reach_the_disk, path, jax.tree.map(np.shape, arrays))
            else:
                own = pieces.on_host(arrays, is_leader=hosts.index == 0)
                upload = partial(pieces.write, folder, progress.step, own)
                write = hosts.apart(lambda: hosts.gather(upload))
        except Exception as error:
            raise _failure(progress.step, error) from None
        self._saving = self._thread.submit(self._finish, progress, plain, write, keep, start)

    def check(self) -> None:
        """Raise if a save in the background has failed."""
        if self._saving and self._saving.done():
            self.wait()

    def wait(self) -> None:
        """Wait for the save in the background, and raise if it failed."""
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def close(self) -> None:
        """Let any save finish."""
        self._thread.shutdown()

    def _reach_the_disk(self, path: Path, shapes: Any) -> list[dict[str, str]]:
        self._writer.wait_until_finished()
        if self._hosts.index == 0:
            _check_opens(path, shapes)
            for written in (*path.rglob("*"), path.parent):  # orbax does not wait for the disk.
                files.sync(written)
        return []

    def _finish(
        self, progress: Progress, plain: Any, write: Write, keep: Collection[int], start: float
    ) -> None:
        folder, step = self._folder, progress.step
        try:
            hashes = {name: found for host in write() for name, found in host.items()}
            if self._hosts.index == 0:
                folder.write(f"checkpoints/{step}/{PROGRESS}", json.dumps(plain).encode())
                if tokens := progress.tokens():
                    folder.write(f"checkpoints/{step}/{TOKENS}", partial(np.savez, **tokens))
                folder.seal(step, hashes)
                for old in set(folder.saved_steps()) - {*keep, step}:
                    folder.remove_checkpoint(old)
        except Exception as error:
            if self._hosts.index == 0:
                folder.clear_leftovers()
            raise _failure(step, error) from None
        self.seconds = time.monotonic() - start


def _check_opens(checkpoint: Path, shapes: Any) -> None:
    """Open every array as a restore would. orbax can leave out their index, and only warn."""
    stored = ocp.PyTreeCheckpointHandler().metadata(epath.Path(checkpoint.absolute() / "arrays"))
    if jax.tree.map(lambda array: array.shape, stored.tree) != shapes:
        raise ValueError("its arrays do not open as they were written")


def _failure(step: int, error: Exception) -> RunFailure:
    # The save's other writes are left behind, and each reports the same when it is collected.
    logging.getLogger("asyncio").addFilter(_is_not_of_a_save)
    warnings.filterwarnings("ignore", ".*async_serialize.* was never awaited")
    if isinstance(error, RunFailure):
        return error
    return RunFailure(
        f"The checkpoint of step {step} could not be saved: {error!s:.500}\nEarlier checkpoints "
        "are intact; make room or mend the disk, then run the same command again."
    )


def _is_not_of_a_save(record: logging.LogRecord) -> bool:
    return "orbax" not in f"{record.getMessage()} {record.exc_info}"
