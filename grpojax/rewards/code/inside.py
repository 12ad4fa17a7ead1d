"""The program of the sandbox's processes. Each holds a solution or a row's tests, never both.

For `assert f([1, 2]) == 3`, the tests' process sends "call f with [1, 2]", the solution's sends
back 3, and the tests' process compares. Only plain data is copied. Any other object stays at home,
and the other side gets a `Remote`, which equals nothing. The trainer passes these texts on unread.
"""

import ast
import builtins
import importlib
import json
import operator
import os
import sys
import textwrap
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from fractions import Fraction
from itertools import islice
from types import CodeType, ModuleType
from typing import Any

exchange: Any = None  # The sandbox puts its function here.

_CONTAINERS = Counter, OrderedDict, dict, list, tuple, set, frozenset, deque, bytes, bytearray
_FROM_TEXT: dict[type, Callable[[str], Any]] = {
    **{kind: kind for kind in (complex, Decimal, Fraction)},
    **{kind: kind.fromisoformat for kind in (datetime, date)},
}
_KINDS = {kind.__name__: kind for kind in (*_CONTAINERS, *_FROM_TEXT)}
_TYPES = _KINDS | {kind.__name__: kind for kind in (bool, int, float, str)}
_USUAL = (
    "typing",
    "string",
    "re",
    "collections",
    "heapq",
    "bisect",
    "itertools",
    "functools",
    "math",
)
_IMPORTED: dict[str, Any] = {}
"""What contests' graders import for a solution, so that their starter code runs."""
exec("".join(f"from {x} import *; import {x}\n" for x in _USUAL) + "import sys", _IMPORTED)
_IMPORTED = {name: one for name, one in _IMPORTED.items() if not hasattr(builtins, name)}

_module = ModuleType("solution")
_names = vars(_module)
_lent: list[Any] = []
_copied: dict[str, type] = {}
"""The row's own classes, such as a tree's nodes, whose instances are copied field by field."""
_ACTIONS: dict[str, Callable[..., Any]] = {
    **{one.__name__: one for one in (operator.call, operator.getitem, bool, len, iter)},
    "next": lambda iterator: list(islice(iterator, 1)),
}
"""What either process does for the other. Only a solution's also shows names and attributes."""


def handle(message: dict[str, Any] | str) -> Any:
    """Follow an order of the trainer's, or a request of the other process's."""
    if isinstance(message, str):
        return _served(message)
    try:
        return {"result": _ORDERS[message.pop("order")](**message)}
    except BaseException as error:
        return {"error": type(error).__name__}


def _run_program(code: str) -> None:
    def opening(file: Any, *more: Any, **named: Any) -> Any:
        return open(0 if file == "/dev/stdin" else file, *more, **named)

    def leaving(status: int) -> Any:
        exchange({"error": "SystemExit"} if status else {"result": None})

    sys.stdin, sys.modules["__main__"], os._exit = open(0, closefd=False), _module, leaving  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    _names.update(_IMPORTED, __name__="__main__", open=opening)
    try:
        exec(code, _names)
    except SystemExit as ending:
        if ending.code:
            raise
    if threading := sys.modules.get("threading"):  # As Python does when a program ends.
        threading._shutdown()
    importlib.import_module("atexit")._run_exitfuncs()


def _load_solution(code: str, stub: str, helpers: str, entry: str, is_contest: bool) -> None:
    _ACTIONS.update(getattr=getattr, setattr=setattr, name=lambda name: eval(name, _names))
    _names.update(_IMPORTED if is_contest else {})
    _define(helpers, entry)
    _names.pop(entry, None)
    exec(_compiled(code, stub), _names)


def _compiled(code: str, stub: str) -> CodeType:
    """Take the code as it stands, or else as what follows the prompt, with any indentation."""
    body = (textwrap.indent(textwrap.dedent(code), margin) for margin in ("    ", "\t", "  "))
    if stub:
        for source in (code, stub + code, *(f"{stub}\n{one}" for one in body)):
            with suppress(SyntaxError):
                return compile(source, "<solution>", "exec")
    return compile(code, "<solution>", "exec")


def _call(function: str, arguments: list[Any]) -> Any:
    home = _names["Solution"]() if hasattr(_names.get("Solution"), function) else _module
    return json.loads(json.dumps(getattr(home, function)(*arguments), default=lambda x: x.tolist()))


def _literal(value: Any) -> Any:
    """Give the built-in value that a result equals, such as a dict for a Counter."""
    if isinstance(value, dict):
        return {_literal(key): _literal(item) for key, item in value.items()}
    for kind in list, tuple, set, frozenset:
        if isinstance(value, kind):
            return (set if kind is frozenset else kind)(map(_literal, value))
    if isinstance(value, Decimal | Fraction) and value in (int(value), float(value)):
        return int(value) if value == int(value) else float(value)
    if isinstance(value, bytearray):
        return bytes(value)
    return value.item() if type(value).__module__ == "numpy" else value


def _load_tests(sources: list[str], helpers: str, entry: str) -> None:
    """Decide which names are the solution's. It has no say, or it could redefine `abs`."""
    _define(helpers, entry)
    if entry:
        _names[entry] = _names["__entry__"] = Remote(entry)
        return
    nodes = [node for source in sources for node in ast.walk(ast.parse(source))]
    calls = (node.func for node in nodes if isinstance(node, ast.Call))
    called = [one.id for one in calls if isinstance(one, ast.Name)]
    unknown = {x.id for x in nodes if isinstance(x, ast.Name) and not hasattr(builtins, x.id)}
    modules = unknown.difference(called) & {*_USUAL, "sys", "cmath"}
    _names.update({name: importlib.import_module(name) for name in modules})
    # Tests that name nothing but `sum` must mean the solution's.
    _names.update({name: Remote(name) for name in unknown - modules or called[-1:]})


def _define(source: str, entry: str = "") -> None:
    """Run code of the row's, and note its classes."""
    sys.modules["solution"] = _module
    exec(source, _names)
    classes = {name: one for name, one in _names.items() if isinstance(one, type)}
    _copied.update({x: one for x, one in classes.items() if one.__module__ == "solution"})
    _copied.pop(entry, None)


_ORDERS: dict[str, Callable[..., Any]] = {
    "program": _run_program,
    "solution": _load_solution,
    "call": _call,
    "evaluate": lambda call: repr(_literal(eval(call, _names))),
    "tests": _load_tests,
    "test": _define,
}


class Remote:
    """Stands for an object of the other process, which knows it by a number or a global name."""

    def __init__(self, key: int | str) -> None:
        vars(self)["_key"] = key

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return _ask("call", self, *arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Such hooks, as NumPy's are, would hand it the expected value.
            raise AttributeError(name)
        return _ask("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        _ask("setattr", self, name, value)

    def __getitem__(self, key: Any) -> Any:
        return _ask("getitem", self, key)

    def __bool__(self) -> bool:
        return _ask("bool", self)

    def __len__(self) -> int:
        return _ask("len", self)

    def __iter__(self) -> Any:
        iterator = _ask("iter", self)
        while found := _ask("next", iterator):
            yield found[0]


def _ask(action: str, /, *arguments: Any, **keywords: Any) -> Any:
    """Have the other process do something, and meanwhile serve its calls of our functions."""
    text = exchange("?" + _dumps([action, arguments, keywords]))
    while text.startswith("?"):
        text = exchange(_served(text))
    error, result, changed = _loads(text[1:])
    if error:
        kind = getattr(builtins, error, None)
        # A StopIteration would end a test's `map` early, as if all had been checked.
        is_safe = isinstance(kind, type) and issubclass(kind, Exception) and "Stop" not in error
        raise kind(result) if kind and is_safe else RuntimeError(result)
    # Only a function that returns nothing may work in place. Otherwise `f(x) == sorted(x)` could
    # be passed by emptying x.
    for old, new in zip([*arguments, *keywords.values()], changed, strict=False):
        if result is None and type(old) is type(new):
            _overwrite(old, new)
    return result


def _overwrite(old: Any, new: Any) -> None:
    if isinstance(old, list):
        old[:] = new
    elif isinstance(old, dict | set):
        old.clear()
        old.update(new)
    elif type(old) in _copied.values():
        vars(old).update(vars(new))


def _served(request: str) -> str:
    try:
        action, arguments, keywords = _loads(request[1:])
        result = _ACTIONS[action](*arguments, **keywords)
        changed = [*arguments, *keywords.values()] if result is None else []
        return "=" + _dumps([None, result, changed])
    except Exception as error:
        kind = next(one for one in type(error).__mro__ if one.__module__ == "builtins")
        return "=" + _dumps([kind.__name__, str(error), []])


def _dumps(value: Any) -> str:
    """Write JSON in which each list begins with its kind. Instances follow in a flat table."""
    instances: list[Any] = []
    places: dict[int, int] = {}

    def written(one: Any) -> Any:
        if one is None or isinstance(one, int | float | str):
            return one
        if isinstance(one, Remote):
            return ["yours", one._key]
        if isinstance(one, type) and one in _TYPES.values():
            return ["type", one.__name__]
        if type(one).__name__ in _copied:
            if places.setdefault(id(one), len(instances)) == len(instances):
                instances.append(one)
            return ["instance", places[id(one)]]
        if kind := next((x for x in _KINDS.values() if isinstance(one, x)), None):
            if kind in _FROM_TEXT:
                return [kind.__name__, str(one)]
            return [kind.__name__, *map(written, one.items() if isinstance(one, dict) else one)]
        if type(one).__module__ == "numpy" and hasattr(one, "tolist"):
            return ["array", written(one.tolist())] if one.ndim else written(one.tolist())
        _lent.append(one)
        return ["mine", len(_lent) - 1]

    return json.dumps([written(value), [[type(x).__name__, written(vars(x))] for x in instances]])


def _loads(text: str) -> Any:
    value, table = json.loads(text)
    kinds = (_copied.get(name) or _copied.setdefault(name, type(name, (), {})) for name, _ in table)
    instances: list[Any] = list(map(object.__new__, kinds))

    def read(one: Any) -> Any:
        match one:
            case ["mine", int(key)]:
                return Remote(key)
            case ["yours", int(key)]:
                return _lent[key]
            case ["yours", name]:
                return _ACTIONS["name"](name)
            case ["type", name]:
                return _TYPES[name]
            case ["instance", place]:
                return instances[place]
            case ["array", items]:
                return importlib.import_module("numpy").array(read(items))
            case [name, *parts]:
                if (kind := _KINDS[name]) in _FROM_TEXT:
                    return _FROM_TEXT[kind](*parts)
                return kind(dict(map(read, parts)) if issubclass(kind, dict) else map(read, parts))
        return one

    for instance, (_, fields) in zip(instances, table, strict=True):
        vars(instance).update(read(fields))
    return read(value)


sys.set_int_max_str_digits(0)
sys.setrecursionlimit(50_000)
