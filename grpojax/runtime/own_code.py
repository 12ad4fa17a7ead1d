"""What users' functions rest on, so that a resume can notice a change: imports and closures."""

import ast
import functools
import hashlib
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from grpojax.runtime.masking import masked
from grpojax.runtime.plain_data import digest
from grpojax.runtime.python_text import syntax_tree

_PACKAGE = Path(__file__).resolve().parents[1]
_STANDARD_LIBRARY = Path(ast.__file__).resolve().parent
_MAX_DEPTH = 12


def local_imports(files: Iterable[Path]) -> list[Path]:
    """List the files that these import, however indirectly or late, apart from installed ones."""
    found = list(dict.fromkeys(files))
    count = len(found)
    for file in filter(_is_local, found):
        for path in _imported_by(file):
            if path not in found and _is_local(path):
                found.append(path)
    return found[count:]


def fingerprint(function: Any) -> str:
    """Hash a callable's code with the values that it closes over, is bound to, or names."""
    return digest(_described(function, set(), 0))


def _is_local(path: Path) -> bool:
    path = path.resolve()
    is_installed = {"site-packages", "dist-packages"} & set(path.parts)
    return not (is_installed or {_PACKAGE, _STANDARD_LIBRARY} & set(path.parents))


def _imported_by(file: Path) -> Iterator[Path]:
    nodes: Iterable[ast.AST] = ()
    with suppress(SyntaxError, ValueError, OSError):  # It may be compiled, or never be run.
        nodes = ast.walk(syntax_tree(file.read_bytes()))
    for node in nodes:
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        level, module = getattr(node, "level", 0), getattr(node, "module", None)
        near = file.absolute().parents
        roots = near[level - 1 : level] if level else [near[0], *map(Path, sys.path)]
        for alias in node.names:
            parts = ".".join(filter(None, [module, alias.name])).split(".")
            for end in range(not level, len(parts) + 1):
                stems = [root.absolute().joinpath(*parts[:end]) for root in roots]
                paths = (p for stem in stems for p in (stem / "__init__.py", Path(f"{stem}.py")))
                if path := next(filter(Path.is_file, paths), None):
                    yield path


def _described(value: Any, seen: set[int], depth: int) -> Any:
    """Give plain data that is the same in every process. Libraries' objects count by their type."""
    if isinstance(value, str | int | float | bytes | None | Path | re.Pattern | np.generic):
        return repr(masked(value))  # A rotated key makes no other function.
    if id(value) in seen or depth > _MAX_DEPTH:
        return None
    if isinstance(value, np.ndarray) and value.dtype != object:
        return hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, ModuleType):
        file = Path(getattr(value, "__file__", None) or "")
        files = [file, *local_imports([file])] if file.is_file() and _is_local(file) else []
        return [hashlib.sha256(path.read_bytes()).hexdigest() for path in files]
    seen = seen | {id(value)}
    parts = [_described(part, seen, depth + 1) for part in _parts(value)]
    is_unordered = isinstance(value, set | frozenset)
    return [type(value).__qualname__, sorted(parts, key=repr) if is_unordered else parts]


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, Mapping):
        return [part for pair in list(value.items()) for part in pair]
    if isinstance(value, list | tuple | set | frozenset):
        return value
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, FunctionType):
        return _of_function(value)
    kind = value if isinstance(value, type) else type(value)
    if not _is_own(kind.__module__):
        return [kind.__qualname__, getattr(value, "__dict__", {}).get("__wrapped__")]
    members = {k: v for k, v in vars(kind).items() if callable(v) or not k.startswith("_")}
    return members, {} if value is kind else getattr(value, "__dict__", {})


def _of_function(function: FunctionType) -> list[Any]:
    parts: list[Any] = [function.__qualname__, function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            parts.append(cell.cell_contents)
    if _is_own(function.__module__):
        names = sorted(_names(function.__code__) & function.__globals__.keys())
        parts += [function.__code__, *(function.__globals__[name] for name in names)]
    return parts


def _names(code: CodeType) -> set[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*map(_names, inner))


def _is_own(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None)
    return _is_local(Path(file)) if file else module not in sys.builtin_module_names
