"""Keeping keys and passwords out of all that is shown, stored, or read by the model.

A key is known by its name, among the environment's variables or in a config. With
`SEARCH_API_KEY=sk-0123456789`, `masked("no access for sk-0123456789")` is "no access for [key]".
What has been learnt is kept for the life of the process.
"""

import json
import os
import re
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from mmap import mmap
from typing import Any, TextIO, TypeVar
from urllib.parse import quote, unquote

from grpojax.errors import Refusal, RunFailure

T = TypeVar("T")
MASK = "[key]"
_SURELY = (
    r"(?:api|access|private|secret|license|subscription)[_-]?key|password|passwd|passphrase"
    r"|(?:api|access|auth|bearer|hf|hub|refresh|session)[_-]?token|client[_-]?secret|authorization"
)
_PERHAPS = r"key|token|secret|auth|credentials?|pass|pat|pw|sig|signature|cookie"
_SURE_NAME = re.compile(rf"(?:{_SURELY})s?(?:[_-]?\d+)?$", re.IGNORECASE)
_LIKELY_NAME = re.compile(rf"(?:^|[_-])(?:{_PERHAPS})s?(?:[_-]?\d+)?$", re.IGNORECASE)
_ONE_WORD = re.compile(r"(?:Bearer |Basic |Token )?[\w+=][\w+/=.:,~-]{11,}")
_RANDOM = re.compile(r"(?=[A-Za-z]{0,7}\d)[A-Za-z\d]{8}|[A-Za-z\d]{20}")
_IN_A_URL = re.compile(
    r"(://[^\s/:@]*:)([^\s/@]+)(?=@)"
    rf"|([?&](?:\w+[_-])?(?:(?:{_SURELY})=|(?:{_PERHAPS})=(?=[^\s&'\"]{{8}})))([^\s&'\"]+)",
    re.IGNORECASE,
)
_BEARER = re.compile(r"(?<=Bearer )[\w+/=.~-]{16,}")
_TELLING = 16
"""So many of a key's first characters are masked too, since messages cut long values short."""

_lock = threading.Lock()
_spellings: tuple[str, ...] = ()
_variables_seen = -1


def learn(settings: Any = None) -> None:
    """Note the keys in the environment as it is now, and those in any nested settings."""
    global _variables_seen
    _variables_seen = len(os.environ)
    variables = dict(os.environ)
    for _, name, text in _texts_in([variables, settings]):
        if _is_a_key(name, text.strip()):
            keys = re.split(r"^(?:Bearer|Basic|Token) |,", text)
            keys += [text] if "," in text else []
        else:
            keys = [found[2] or found[4] for found in _IN_A_URL.finditer(text)]
        for key in keys:
            remember(key)
    for name, value in variables.items():
        if _LIKELY_NAME.search(name) and _ONE_WORD.fullmatch(value):
            remember(value)


def remember(key: str) -> None:
    """Mask this text from now on, unless it is a placeholder such as "EMPTY" or "postgres"."""
    global _spellings
    key = key.strip()
    is_ordinary = key.isdigit() or (key.isalpha() and key.islower())
    if len(key) < (_TELLING if is_ordinary else 8):
        return
    forms = {key, unquote(key), quote(key, safe=""), json.dumps(key)[1:-1]}
    with _lock:
        _spellings = tuple(sorted({*_spellings, *forms}, key=lambda form: (-len(form), form)))


def masked(value: T) -> T:
    """Copy a text, or nested plain data, with `MASK` in place of each known key."""
    if len(os.environ) != _variables_seen:
        learn()
    return _masked(value) if _spellings else value


def keys_in(content: mmap) -> list[str]:
    """List the known keys of which `masked` might find something in these bytes."""
    learn()
    return [key for key in _spellings if content.find(os.fsencode(key[:_TELLING]), 0) >= 0]


def masked_error(text: str) -> str:
    """Also mask what stands where a key would: HTTP clients put whole URLs in their errors."""
    learn()
    return _BEARER.sub(MASK, _without_keys_in_urls(masked(text)))


def describe(error: BaseException) -> str:
    """Put an error from users' code on one line, with the place where it was raised."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if "<frozen" not in f.filename]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {masked_error(str(error))}{place}"


def without_keys(settings: T) -> T:
    """Copy nested settings for storing. A key is masked by its name, however short it is."""

    def copy(value: Any, name: str) -> Any:
        if isinstance(value, Mapping):
            return {inner: copy(item, str(inner)) for inner, item in value.items()}
        if isinstance(value, list | tuple):
            return [copy(item, name) for item in value]
        if isinstance(value, str):
            return MASK if _is_a_key(name, value) else _without_keys_in_urls(value)
        return value

    return masked(copy(settings, ""))


def refuse_masks(settings: Any) -> None:
    """Refuse a stored config's `MASK`, which a function would otherwise be given as its key."""
    for place, _, text in _texts_in(settings):
        if MASK in text and len(text.split()) <= 2:  # In a sentence it is only a word.
            raise Refusal(f"{place} held a key, which a run does not store. Add {place}=...")


@contextmanager
def masking_output() -> Iterator[None]:
    """Mask what Python code prints meanwhile, and any error that ends the block."""
    try:
        with redirect_stdout(MaskedStream(sys.stdout)), redirect_stderr(MaskedStream(sys.stderr)):
            yield
    except Exception as error:
        whole = "".join(traceback.format_exception(error))
        if masked_error(whole) == whole:
            raise
        if isinstance(error, Refusal | RunFailure):
            raise type(error)(masked_error(str(error))) from None
        raise RunFailure(masked_error(whole)) from None


class MaskedStream:
    """Stands for `sys.stdout` or `sys.stderr`."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        """Write the text without its keys."""
        self._stream.write(masked(text))
        return len(text)

    def flush(self) -> None:
        """Flush the stream."""
        self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _is_a_key(name: str, value: str) -> bool:
    """`answer_key: solution` and `eos_token: <|im_end|>` are none, so those go by their looks."""
    if _SURE_NAME.search(name):
        return bool(value) and not (os.path.isabs(value) and os.path.exists(value))
    is_random = _ONE_WORD.fullmatch(value) and _RANDOM.search(value)
    return bool(_LIKELY_NAME.search(name) and is_random)


def _texts_in(value: Any, place: str = "", name: str = "") -> Iterator[tuple[str, str, str]]:
    """Yield each text with its dotted place and its name. A list's items share the list's."""
    if isinstance(value, Mapping):
        for inner, item in value.items():
            yield from _texts_in(item, f"{place}.{inner}".lstrip("."), str(inner))
    elif isinstance(value, list | tuple):
        for number, item in enumerate(value):
            yield from _texts_in(item, f"{place}.{number}", name)
    elif isinstance(value, str):
        yield place, name, value


def _without_keys_in_urls(text: str) -> str:
    return _IN_A_URL.sub(lambda found: (found[1] or found[3]) + MASK, text)


def _masked(value: Any) -> Any:
    if isinstance(value, str):
        for key in _spellings:
            value = value.replace(key, MASK)
        for key in _spellings:
            if key[:_TELLING] in value:
                value = re.sub(re.escape(key[:_TELLING]) + r"[\w+/=~-]*", MASK, value)
        return value
    if isinstance(value, Mapping):
        return {_masked(name): _masked(item) for name, item in value.items()}
    if type(value) in (list, tuple) and set(map(type, value)) - {int, float, bool}:
        return type(value)(map(_masked, value))
    return value
