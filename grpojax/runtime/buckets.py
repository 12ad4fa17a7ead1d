"""S3 and GCS, by way of obstore: URLs, requests that outlast an outage, and local copies."""

import glob
import os
import re
import time
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache, cached_property, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

from grpojax.errors import Refusal, RunFailure, Unavailable
from grpojax.runtime.caches import cache_folder
from grpojax.runtime.masking import masked_error, remember

T = TypeVar("T")
_FIRST_ANSWER_SECONDS = 10
"""A bucket that has never answered is more likely misnamed than down."""
_FOR_GOOD = re.compile(r"status code: 4(?!08|09|12|29)\d\d|Received redirect")


class Url(str):
    """`s3://bucket/key` or `gs://bucket/key`, with those of a `Path`'s methods that runs need."""

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self}/{name}".rstrip("/"))

    key = property(lambda self: "/".join(self.parts[3:]))
    parts = property(lambda self: tuple(self.split("/")))
    name = property(lambda self: self.parts[-1])
    parent = property(lambda self: Url(self.rpartition("/")[0]) if self.key else self)

    def resolve(self) -> "Url":
        """A URL is whole, and a bucket has no links."""
        return self

    absolute, joinpath = resolve, __truediv__

    def ask(self, request: Callable[[Any], T]) -> T:
        """Call `request` with the bucket's obstore client, and again for as long as it is down."""
        return _bucket(*self.parts[:3:2]).ask(request)

    def head(self) -> dict[str, Any] | None:
        """Describe the object of this name, if there is one."""
        with suppress(FileNotFoundError):
            return self.ask(lambda store: store.head(self.key)) if self.key else None
        return None

    def objects(self) -> list[dict[str, Any]]:
        """Describe the object of this name, and all below it."""
        below = self.ask(lambda store: store.list(self.key).collect())
        return [*filter(None, [self.head()]), *below]

    def is_file(self) -> bool:
        """Tell whether an object has this name."""
        return bool(self.head())

    def is_dir(self) -> bool:
        """Tell whether anything lies below this name."""
        return bool(self.ask(lambda store: next(store.list(self.key, chunk_size=1), None)))

    def exists(self) -> bool:
        """Tell whether either holds."""
        return self.is_dir() or self.is_file()


Place = Path | Url


def place(name: str | os.PathLike[str]) -> Place:
    """Read what a user names. As a path, `s3://bucket/run` would be a local folder named `s3:`."""
    if not (found := re.match(r"([a-zA-Z][a-zA-Z0-9+.-]*)://(.*)", os.fspath(name), re.DOTALL)):
        return Path(name)
    scheme, parts = found[1], list(filter(None, found[2].split("/")))
    if scheme not in ("s3", "gs"):
        raise Refusal(f"{scheme}://… is a URL, and only paths, s3:// and gs:// can be used.")
    is_plain = found[2].isprintable() and not re.search(r"\?.*=|/\.\.?(/|$)", found[2])
    if not (is_plain and re.match(r"\w[\w.-]*(/|$)", found[2], re.ASCII)):
        raise Refusal(
            f"Write {scheme}://BUCKET/NAME, with no `..`, query or password. Credentials come from "
            "the environment."
        )
    return Url(f"{scheme}://{'/'.join(parts)}")


def seconds(variable: str, default: float) -> float:
    """Read a time from the environment, since most commands have no config."""
    with suppress(ValueError):
        if 0 < (value := float(os.environ.get(variable, default))) < 1e6:
            return value
    raise Refusal(f"{variable} must be a positive number of seconds, below a million.")


class _Bucket:
    """All threads share one clock of an outage, so a run that gives up does not wait again."""

    def __init__(self, scheme: str, name: str) -> None:
        self._root, self._is_s3 = f"{scheme}//{name}", scheme == "s3:"
        if not all(map(find_spec, ["obstore", "botocore"] if self._is_s3 else ["obstore"])):
            raise Refusal(f"{self._root} needs the `{'s3' if self._is_s3 else 'gcs'}` extra.")
        self._has_answered = False
        self._failing_since: float | None = None
        self._client = lru_cache(1)(self._connect)

    def ask(self, request: Callable[[Any], T]) -> T:
        from obstore.exceptions import BaseError

        patience, since = seconds("GRPOJAX_OUTAGE_SECONDS", 180), None
        while True:
            began = time.monotonic()
            try:
                answer = request(self._client(**self._keys()))
            except BaseError as error:
                reason = " ".join(masked_error(str(error)).partition("\n\nDebug")[0].split())
            else:
                self._has_answered, self._failing_since = True, None
                return answer
            if _FOR_GOOD.search(reason):
                raise (RunFailure if self._has_answered else Refusal)(
                    f"{self._root} refused a request. Check its name, its region and your "
                    f"credentials. {reason:.600}"
                )
            self._failing_since = since = since or self._failing_since or began
            waited = time.monotonic() - since
            if waited > (patience if self._has_answered else min(patience, _FIRST_ANSWER_SECONDS)):
                raise RunFailure(
                    f"{self._root} could not be reached for {waited:.0f} s: {reason:.600}\nSealed "
                    "checkpoints are intact. Run the same command again when the bucket is back."
                )
            time.sleep(min(0.1 + waited / 2, 2))

    @cached_property
    def _aws(self) -> tuple[Any, dict[str, Any]]:
        """Find the credentials, which renew themselves, and the profile's settings."""
        from botocore.session import Session

        found, profile = (session := Session()).get_credentials(), session.get_scoped_config()
        region = os.environ.get("AWS_REGION") or session.get_config_variable("region")
        endpoint = os.environ.get("AWS_ENDPOINT_URL") or profile.get("endpoint_url")
        return found, {"region": region, "endpoint": endpoint, "skip_signature": not found}

    def _keys(self) -> dict[str, Any]:
        """obstore finds Google's credentials by itself, but knows nothing of AWS's profiles."""
        if not self._is_s3:
            return {}
        try:
            found, settings = self._aws
            keys = found.get_frozen_credentials()[:3] if found else (None,) * 3
        except Exception as error:
            raise Refusal(f"{self._root}: no credentials: {masked_error(str(error))}") from None
        for key in filter(None, keys):
            remember(key)
        named = dict(zip(("access_key_id", "secret_access_key", "token"), keys, strict=True))
        return {name: value for name, value in (named | settings).items() if value}

    def _connect(self, **keys: Any) -> Any:
        from obstore.store import from_url

        options: Any = {"allow_http": True, "timeout": "1d", "read_timeout": "60s"}
        return from_url(self._root, client_options=options, retry_config={"max_retries": 0}, **keys)


_bucket = cache(_Bucket)


def local_copy(name: str, only: Iterable[str] = ()) -> str:
    """Download a URL's file, folder or glob, and give its name on this disk. A path stays as it is.

    `s3://b/rows/*.jsonl` becomes `~/.cache/grpojax/buckets/s3/b/rows/*.jsonl`, with the
    objects that it now matches. What has not changed is not fetched again. Of a folder,
    `only` chooses files by patterns.
    """
    if not isinstance(url := place(name), Url):
        return name
    forms = glob.escape(url), url.replace("**/", "*")
    patterns = [*forms, *(f"{form}/{one}" for form in forms for one in only or ["*"])]
    root, fixed = "/".join(url.parts[:3]), Url(re.split(r"/[^/]*[*?[]", url)[0])

    def is_meant(one: str) -> bool:
        return any(fnmatchcase(one, pattern) for pattern in patterns)

    # A console marks a folder by an empty object.
    listed = {Url(f"{root}/{x['path']}"): x["e_tag"] for x in fixed.objects() if x["size"]}
    if not (wanted := list(filter(is_meant, listed))):
        raise Unavailable(f"{url} does not exist, or holds nothing to read.")
    for path in list(_cached(fixed).rglob("*")):
        if path.is_file() and origin(path) not in listed:
            path.unlink(missing_ok=True)
    with ThreadPoolExecutor(16) as threads:
        list(threads.map(lambda one: _update(one, listed[one]), wanted))
    return str(_cached(url))


def origin(path: Path) -> str:
    """Give the URL of a `local_copy`, and any other path as it is."""
    if not path.is_relative_to(root := cache_folder("buckets")):
        return str(path)
    return path.relative_to(root).as_posix().replace("/", "://", 1)


def download(url: Url, path: Path) -> None:
    """Copy an object to a file."""

    def request(store: Any) -> None:
        with path.open("wb") as file:
            file.writelines(store.get(url.key).stream())
            os.fsync(file.fileno())

    path.parent.mkdir(parents=True, exist_ok=True)
    url.ask(request)


def _cached(url: Url, kind: str = "buckets") -> Path:
    return cache_folder(kind) / url.replace("://", "/", 1)


def _update(url: Url, tag: str) -> None:
    """Several processes may do this at once, so a file appears whole."""
    path, noted = _cached(url), _cached(url, "bucket_tags")
    if not (path.exists() and noted.exists() and noted.read_text() == tag):
        unfinished = noted.with_name(uuid.uuid4().hex)
        try:
            download(url, unfinished)
            path.parent.mkdir(parents=True, exist_ok=True)
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)
        noted.write_text(tag)
