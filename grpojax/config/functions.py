"""Loading the functions that a config names as `file.py:function` or `package.module:function`."""

import hashlib
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from grpojax.errors import Refusal

FROM_PYTHON = "<python>"
"""What a stored config says in place of the file of a function that was passed as an object."""


def load_function(reference: str, key: str) -> Callable[..., Any]:
    """Import the function that the config names under `key`."""
    place, _, name = reference.rpartition(":")
    if not (place and name):
        raise Refusal(f"{key}: write {reference!r} as file.py:function or package.module:function.")
    if place == FROM_PYTHON:
        raise Refusal(
            f"{key}: this run got {name} from Python. Name its file with '{key}=[file.py:{name}]'."
        )
    if place.endswith(".py") and not Path(place).is_file():
        raise Refusal(f"{key}: the file {place} does not exist.")
    try:
        module = _run_file(Path(place)) if place.endswith(".py") else importlib.import_module(place)
    except (Exception, SystemExit) as error:
        raise Refusal(f"{key}: importing {place} raised {describe(error)}") from None
    function: Any = module
    for part in name.split("."):
        function = getattr(function, part, None)
    if not callable(function):
        raise Refusal(f"{key}: {place} has no function {name!r}.")
    return function


def load_optional(reference: str | None, key: str) -> Callable[..., Any] | None:
    """Import a function if the config names one."""
    return load_function(reference, key) if reference else None


def source_file(reference: str) -> Path | None:
    """Find the file of a function that has been loaded."""
    place = reference.rpartition(":")[0]
    file = place if place.endswith(".py") else getattr(sys.modules.get(place), "__file__", None)
    return Path(file) if file else None


def describe(error: BaseException) -> str:
    """Put an error from users' code on one line, with the place where it was raised."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if "<frozen" not in f.filename]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"


def _run_file(path: Path) -> ModuleType:
    """Run a file once for each content, so that its functions share their globals."""
    source = path.read_bytes()
    name = f"{path.stem}_{hashlib.sha256(bytes(path) + source).hexdigest()[:12]}"
    if name not in sys.modules:
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            exec(compile(source, path, "exec"), module.__dict__)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
