"""Reading Python's syntax from any thread."""

import ast
from typing import Any


def syntax_tree(source: str | bytes, mode: str = "exec") -> Any:
    """Do as `ast.parse` does.

    Before Python 3.11.8, that fails if another thread parses during a garbage collection
    inside it. No lock of ours would keep other libraries' threads out, so it is tried again.
    """
    while True:
        try:
            return ast.parse(source, mode=mode)
        except SystemError as error:
            if "recursion depth mismatch" not in str(error):
                raise


def literal(text: str) -> Any:
    """Do as `ast.literal_eval` does."""
    return ast.literal_eval(syntax_tree(text.lstrip(" \t"), "eval"))
