"""A run folder in a bucket, and the lease that stands in for a lock.

`.lease` names its owner, who rewrites it five times in each of its periods. Another trainer may
take it once it has stood still for a whole period. No two clocks are compared, and no clock keeps
the folder safe. Each write does that, in three requests:

1. Note the version of the object, or that there is none.
2. See that the lease is still ours.
3. Write on the condition that the object is as it was in 1.

A trainer that sleeps before 2 finds that it has lost the lease. One that sleeps between 2 and 3 is
turned away by the bucket, if its successor has written that object meanwhile.
"""

import io
import json
import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from grpojax.errors import Refusal, RunFailure
from grpojax.records import files
from grpojax.runtime.buckets import Url, seconds

_LOG_SECONDS = 5
_held: dict[Url, "BucketStorage"] = {}
log = logging.getLogger(__name__)


class BucketStorage:
    """Methods are as in `Storage`. Once there is an `owner`, only its lease lets this write."""

    def __init__(self, root: Url) -> None:
        self.root, self._lease_key = root, (root / ".lease").key
        self.owner: str | None = None
        self._logs: dict[str, bytes] = {}
        """The holder's logs, so that it never builds on a line that came late from another."""

    @staticmethod
    def at(root: Url) -> "BucketStorage":
        """Give the store that holds the lease, if this process has one."""
        return _held.get(root) or BucketStorage(root)

    def read(self, name: str) -> BinaryIO:
        """Fetch an object."""
        if name in self._logs:
            return io.BytesIO(self._logs[name])
        key = (self.root / name).key
        return io.BytesIO(self.root.ask(lambda store: store.get(key).bytes()))

    def write(self, name: str, content: files.Content | Path, if_absent: bool = False) -> bool:
        """Put an object. A file on disk goes in parts, which can carry no condition."""
        if callable(content):
            content(buffer := io.BytesIO())
            content = buffer.getvalue()
        url = self.root / name

        def request(store: Any) -> bool:
            if (found := url.head()) and if_absent:
                return False
            self._check_lease(store)
            store.put(url.key, content, mode=None if isinstance(content, Path) else _if_it(found))
            return True

        if (is_written := url.ask(request)) and name in self._logs and isinstance(content, bytes):
            self._logs[name] = content
        return is_written

    def append(self, name: str, content: bytes) -> None:
        """Write a log anew."""
        self.write(name, self._logs.setdefault(name, b"") + content)

    def list(self, prefix: str) -> Sequence[str]:
        """List one level. Some servers go on listing a folder for a while after it is emptied."""
        url = self.root / prefix
        found = self.root.ask(lambda store: store.list_with_delimiter(url.key))
        names = [Url(one["path"]).name for one in found["objects"] if one["path"] != url.key]
        folders = (Url(one).name for one in found["common_prefixes"])
        return sorted(names + [f"{name}/" for name in folders if (url / name).is_dir()])

    def delete(self, name: str) -> None:
        """Delete the objects that were there while the lease was still ours."""

        def request(store: Any) -> None:
            if keys := [one["path"] for one in (self.root / name).objects()]:
                self._check_lease(store)
                store.delete(keys)

        self.root.ask(request)
        self._logs.pop(name, None)

    @contextmanager
    def lock(self) -> Iterator[str]:
        """Hold the lease, and give its owner's name, with which the other hosts may write."""
        owner, period = uuid.uuid4().hex, seconds("GRPOJAX_LEASE_SECONDS", 10)
        seen, _ = self.root.ask(self._lease)
        if left := seen["seconds"]:
            log.info("%s has a lease. Waiting up to %g s for its holder to show.", self.root, left)
        deadline = time.monotonic() + left
        while time.monotonic() < deadline and self.root.ask(self._lease)[0] == seen:
            time.sleep(0.2)
        if not self._claim(owner, period, lambda found: found == seen or not found["seconds"]):
            raise BlockingIOError
        self.owner, _held[self.root] = owner, self
        try:
            with _repeating(lambda: self._claim(owner, period), period / 5):
                self.root.ask(self._check_conditions)
                logs = (name for name in self.list("") if name.endswith(".jsonl"))
                self._logs = {name: self.read(name).read() for name in logs}
                yield owner
        finally:
            self._logs = {}
            _held.pop(self.root, None)
            with suppress(RunFailure):
                self._claim(owner, 0)

    @contextmanager
    def following(self, local: Path) -> Iterator[None]:
        """Upload this host's growing files now and then, after what earlier starts left in them."""
        earlier: dict[str, bytes] = {}
        sizes: dict[str, int] = {}

        def upload() -> None:
            for path in (*local.glob("logs/*"), *local.glob("tensorboard/*")):
                name, size = path.relative_to(local).as_posix(), path.stat().st_size
                if name not in earlier:
                    earlier[name] = self.read(name).read() if (self.root / name).is_file() else b""
                if sizes.get(name) != size:
                    self.write(name, earlier[name] + path.read_bytes())
                    sizes[name] = size

        try:
            with _repeating(upload, _LOG_SECONDS):
                yield
        finally:
            try:
                upload()
            except RunFailure:
                log.warning("The end of this host's logs is only in %s.", local / "logs")

    def _lease(self, store: Any) -> tuple[dict[str, Any], Any]:
        """Read the lease, and the condition under which it is still that one."""
        try:
            found = store.get(self._lease_key)
        except FileNotFoundError:
            return {"owner": None, "seconds": 0}, _if_it(None)
        condition = _if_it(found.meta)
        return json.loads(bytes(found.bytes())), condition

    def _claim(
        self, owner: str, period: float, is_free: Callable[[Any], bool] = lambda _: False
    ) -> bool:
        """Take, renew, or with no `period` give back. Whoever loses a race looks again."""

        def request(store: Any) -> bool:
            found, condition = self._lease(store)
            if found["owner"] != owner and not is_free(found):
                return False
            lease = {"owner": owner, "seconds": period, "renewal": uuid.uuid4().hex}
            store.put(self._lease_key, files.json_line(lease), mode=condition)
            return True

        return self.root.ask(request)

    def _check_lease(self, store: Any) -> None:
        if self.owner and self._lease(store)[0]["owner"] != self.owner:
            raise RunFailure(
                f"This trainer has lost its lease on {self.root}, and writes nothing more. Another "
                "has taken the run over, or the folder was removed."
            )

    def _check_conditions(self, store: Any) -> None:
        """Some servers that speak S3 ignore conditions, and would let two trainers in."""
        from obstore.exceptions import AlreadyExistsError, PreconditionError

        lease = files.json_line(self._lease(store)[0])
        for false in (_if_it(None), _if_it({"e_tag": '"0"', "version": "1"})):
            with suppress(AlreadyExistsError, PreconditionError):
                store.put(self._lease_key, lease, mode=false)
                raise Refusal(
                    f"run.dir: the server of {self.root} ignores conditional writes, so a second "
                    "run could write there too. Upgrade it, or choose another."
                )


def _if_it(found: dict[str, Any] | None) -> Any:
    """Give the condition that an object is as it was found. S3 goes by tags, GCS by versions."""
    return {key: found[key] for key in ("e_tag", "version") if found[key]} if found else "create"


@contextmanager
def _repeating(work: Callable[[], object], period: float) -> Iterator[None]:
    """A failure is left for the run's own writes to report."""
    ended = threading.Event()

    def repeat() -> None:
        while not ended.wait(period):
            with suppress(RunFailure, Refusal):
                work()

    thread = threading.Thread(target=repeat, name="bucket", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
