"""Loading the functions that a config names as `file.py:function` or `package.module:function`."""

import hashlib
import importlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any

from grpojax.errors import Refusal
from grpojax.runtime.masking import describe, learn

FROM_PYTHON = "<python>"
"""What a stored config says in place of the file of a function that was passed as an object."""
_objects: ContextVar[Mapping[str, Callable[..., Any]]] = ContextVar("objects")
_ran: dict[tuple[Path, bytes], ModuleType] = {}


def load_function(reference: str, key: str) -> Callable[..., Any]:
    """Import the function that the config names under `key`."""
    place, _, name = reference.rpartition(":")
    if not (place and name):
        raise Refusal(f"{key}: write {reference!r} as file.py:function or package.module:function.")
    if reference in _objects.get({}):
        return _objects.get()[reference]
    if place == FROM_PYTHON:
        is_list = key in ("rewards", "callbacks", "environment.tools")
        value = f"[file.py:{name}]" if is_list else f"file.py:{name}"
        raise Refusal(
            f"{key}: this run got {name} from Python, and stores no code. Pass it again from "
            f"Python, as to grpojax.evaluate, or name its file with '{key}={value}'."
        )
    function: Any = load_module(place, key)
    for part in name.split("."):
        function = getattr(function, part, None)
    if not callable(function):
        raise Refusal(f"{key}: {place} has no function {name!r}.")
    return function


def load_module(place: str, key: str) -> ModuleType:
    """Import `file.py` or `package.module`."""
    if place.endswith(".py") and not Path(place).is_file():
        raise Refusal(f"{key}: the file {place} does not exist.")
    try:
        module = _run_file(Path(place)) if place.endswith(".py") else _import(place)
    except (Exception, SystemExit) as error:
        raise Refusal(f"{key}: importing {place} raised {describe(error)}") from None
    learn()  # It may have loaded keys into the environment.
    return module


@contextmanager
def standing_for(objects: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Have references load as these functions, which were passed from Python, for a while."""
    token = _objects.set(objects)
    try:
        yield
    finally:
        _objects.reset(token)


def source_file(reference: str) -> Path | None:
    """Find the file of a function that has been loaded."""
    place = reference.rpartition(":")[0]
    file = place if place.endswith(".py") else getattr(sys.modules.get(place), "__file__", None)
    return Path(file) if file else None


def script_files(command: Sequence[str]) -> list[Path]:
    """Find the words of a command that are files of source code."""
    scripts = (
        Path(word) for word in command if word.endswith((".py", ".sh", ".js", ".mjs", ".ts"))
    )
    return list(filter(Path.is_file, scripts))


def _import(module: str) -> ModuleType:
    """Import a module that is installed, or else lies in the working folder."""
    if not importlib.util.find_spec(top := module.partition(".")[0]):
        _search(Path.cwd())
    if not importlib.util.find_spec(top):
        raise ModuleNotFoundError(
            f"{top} is neither installed nor in the working folder. A file elsewhere is named as "
            "path/to/file.py:function"
        )
    return importlib.import_module(module)


def _run_file(path: Path) -> ModuleType:
    """Run a file once for each content, so that its functions share their globals.

    Its packages are imported only if it imports from them. It takes its own name where that leads
    to it, since a process that it spawns imports it by name.
    """
    path, source = path.absolute(), path.read_bytes()
    if (path, source) in _ran:
        return _ran[path, source]
    root = next(folder for folder in path.parents if not (folder / "__init__.py").is_file())
    _search(path.parent, root)
    *packages, stem = path.relative_to(root).with_suffix("").parts
    top, alias = [*packages, stem][0], f"folder_{hashlib.sha256(bytes(root)).hexdigest()[:12]}"
    if alias not in sys.modules:
        sys.modules[alias] = ModuleType(alias)
        sys.modules[alias].__path__ = [str(root)]
    is_found, name = _lies_in(top, root), ".".join([*packages, stem])
    if not is_found or name in sys.modules:
        name = f"{stem}_{hashlib.sha256(bytes(path) + source).hexdigest()[:12]}"
    sys.modules[name] = module = ModuleType(name)
    module.__file__ = str(path)
    module.__package__ = ".".join(packages if packages and is_found else [alias, *packages])
    try:
        exec(compile(source, path, "exec"), module.__dict__)
    except BaseException:
        del sys.modules[name]
        raise
    return _ran.setdefault((path, source), module)


def _search(*folders: Path) -> None:
    sys.path += [name for name in dict.fromkeys(map(str, folders)) if name not in sys.path]
    importlib.invalidate_caches()


def _lies_in(top: str, root: Path) -> bool:
    spec = importlib.machinery.PathFinder.find_spec(top)
    file = (
        getattr(sys.modules[top], "__file__", None) if top in sys.modules else spec and spec.origin
    )
    is_free = "." not in top and top not in sys.builtin_module_names
    return is_free and file in (str(root / f"{top}.py"), str(root / top / "__init__.py"))
