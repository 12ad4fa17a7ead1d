"""Doing the same work for every row: in memory for small data, and else once, on all cores.

Large data has a key, which hashes all that the work rests on. Its batches go to forks of this
process, which have the tokenizer and the user's classes as they are. What comes back is written, in
order, to an Arrow file in the cache. Memory then holds a few numbers for each row, and no row.
"""

import gc
import logging
import multiprocessing
import os
import pickle
import signal
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from functools import partial
from logging.handlers import BufferingHandler
from typing import IO, Any, NamedTuple

import cloudpickle
import numpy as np
import pyarrow as pa

from grpojax.data import cache
from grpojax.errors import Refusal, RunFailure
from grpojax.runtime.masking import keys_in
from grpojax.runtime.plain_data import digest
from grpojax.runtime.views import View

_MAX_FORKS = 64
_QUIET_SECONDS = 10
_SCHEMA = pa.schema({"item": pa.large_binary(), "numbers": pa.list_(pa.uint64())})
_forked: dict[str, Any] = {}
log = logging.getLogger("grpojax")


class Entry(NamedTuple):
    """What is made of one row. Its `note` is not kept."""

    item: Any
    numbers: Sequence[int]
    note: Any = None


class Task(NamedTuple):
    """`work` maps a batch to its entries, and `summarize` reads all their notes, in order.

    `progress` has a place for the number of rows that are done.
    """

    batches: Iterable[Any]
    work: Callable[[Any], Iterable[Entry]]
    summarize: Callable[[Iterator[Any]], Any]
    progress: str


class Prepared(NamedTuple):
    """A task's result. `blocks` are the entries' numbers, as [rows, numbers] for each batch."""

    items: View[Any]
    blocks: Sequence[np.ndarray]
    summary: Any

    def column(self, number: int) -> np.ndarray:
        """Give one of the numbers, of all rows."""
        return np.concatenate([np.zeros(0, np.uint64), *(one[:, number] for one in self.blocks)])


def prepared(task: Task, key: str | None) -> Prepared:
    """Do a task, unless the cache has its result. Without a key, the result stays in memory."""
    if key is None:
        entries = [entry for batch in task.batches for entry in task.work(batch)]
        numbers = [np.array([one.numbers for one in entries], np.uint64)] if entries else []
        summary = task.summarize(one.note for one in entries)
        return Prepared(View.of([one.item for one in entries]), numbers, summary)
    heard = BufferingHandler(2**62)
    mapped = cache.mapped(key, partial(_write, task, heard))
    table = pa.ipc.open_file(pa.py_buffer(mapped)).read_all()
    items, lists = table["item"], table["numbers"].chunks[:-1]
    blocks = [np.from_dlpack(one.flatten()).reshape(len(one), -1) for one in lists if len(one)]

    def item_at(place: int) -> Any:
        return pickle.loads(items[place].as_buffer())

    summary, said = item_at(-1)
    if not heard.buffer:  # An earlier start did the work, and gave these warnings.
        for text in said:
            log.warning("%s", text)
    # What is made of these items will have any key in them masked, if this process knows it.
    view = View(item_at, range(len(items) - 1), digest([key, keys_in(mapped)]))
    return Prepared(view, blocks, summary)


def _write(task: Task, heard: BufferingHandler, file: IO[bytes]) -> None:
    """The last row has the summary, and the warnings that a later start must repeat."""

    def notes() -> Iterator[Any]:
        count, told_at, causes = 0, time.monotonic(), set()
        for items, numbers, found, said in _in_forks(task):
            writer.write(pa.record_batch([items, numbers], _SCHEMA))
            yield from found
            for text in said:  # Each fork warns once of each cause, which follows a row's origin.
                if (cause := text.partition(": ")[2]) not in causes:
                    causes.add(cause)
                    log.warning("%s", text)
            count += len(items)
            if time.monotonic() - told_at > _QUIET_SECONDS:
                cache.tell(task.progress.format(f"{count:,}"))
                told_at = time.monotonic()

    heard.setLevel(logging.WARNING)
    log.addHandler(heard)
    try:
        with pa.ipc.new_file(file, _SCHEMA) as writer:
            last = task.summarize(notes()), [record.getMessage() for record in heard.buffer]
            writer.write(pa.record_batch([[pickle.dumps(last)], [[]]], _SCHEMA))
    finally:
        log.removeHandler(heard)


def _in_forks(task: Task) -> Iterator[Any]:
    """Yield each batch's result in order, with only a few batches under way."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    count, pending = min(cores or 1, _MAX_FORKS), deque[Future[Any]]()
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _begin, (task.work,))
    try:
        for batch in task.batches:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*fork")  # These forks never use JAX's threads.
                pending.append(pool.submit(_work_on, _pickled(batch)))
            if len(pending) > 2 * count:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
    except BrokenExecutor:
        raise RunFailure("A process that prepares data died, perhaps for lack of memory.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _begin(work: Callable[[Any], Iterable[Entry]]) -> None:
    gc.freeze()  # A collection would walk, and so copy, all that the parent holds.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    _forked["work"], log.propagate = work, False


def _work_on(batch: bytes) -> tuple[Any, ...]:
    log.handlers = [heard := BufferingHandler(2**62)]
    entries = list(_forked["work"](pickle.loads(batch)))
    items, numbers, notes = zip(*entries, strict=True) if entries else ((), (), ())
    return list(map(_pickled, items)), numbers, notes, [one.getMessage() for one in heard.buffer]


def _pickled(value: Any) -> bytes:
    try:
        return bytes(cloudpickle.dumps(value))
    except (TypeError, pickle.PicklingError) as error:
        raise Refusal(f"data.transform gave a value that no file can hold: {error}.") from None
