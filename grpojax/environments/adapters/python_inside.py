"""The sandbox's program for the `python` tool. It runs code as a notebook runs a cell."""

import ast
import itertools
import linecache
import sys
import traceback
from types import ModuleType

_main, _cells = ModuleType("__main__"), itertools.count(1)
sys.path.append("")  # For the modules that the code writes.


def handle(code: str) -> None:
    """Run code, and print its last expression's value or its traceback."""
    sys.modules["__main__"] = _main  # Where pickle and dataclasses look for its classes.
    sys.stdout = sys.stderr  # One stream keeps the order, and a crash loses no whole line.
    name = f"<call {next(_cells)}>"
    linecache.cache[name] = len(code), None, code.splitlines(keepends=True), name
    try:
        body = ast.parse(code, name).body
        last = [body.pop()] if body and isinstance(body[-1], ast.Expr) else []
        exec(compile(ast.Module(body, []), name, "exec"), vars(_main))
        if last:
            exec(compile(ast.Interactive(last), name, "single"), vars(_main))
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != name:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
