"""The sandbox's program for reasoning-gym's scorers."""

import ast
import os
import sys
from types import CodeType
from typing import Any

os.environ["MPLCONFIGDIR"] = os.getcwd()  # The library imports matplotlib, which wants a folder.
import sympy
from reasoning_gym import create_dataset


def _mathematics(source: Any, *namespaces: dict[str, Any]) -> Any:
    """Stand for `eval`, with which an answer such as `entry["answer"]` would earn a full score.

    It may name only SymPy's numbers, symbols and mathematical functions. Attributes are names too.
    """
    code = source if isinstance(source, CodeType) else compile(source.strip(), "<answer>", "eval")
    given = {name: value for space in namespaces for name, value in space.items()}
    known = {name: given[name] for name in code.co_names if _is_mathematics(given.get(name))}
    if len(known) < len(code.co_names) or any(isinstance(x, CodeType) for x in code.co_consts):
        raise ValueError("an answer is data or mathematics, and no program")
    return eval(code, {"__builtins__": {}, **known})


def _is_mathematics(value: Any) -> bool:
    if issubclass(value if isinstance(value, type) else type(value), sympy.Basic):
        return True
    return value in (abs, pow, round) or getattr(value, "__module__", "").startswith(
        "sympy.functions."
    )


for _name, _module in list(sys.modules.items()):
    if _name.startswith(("reasoning_gym.", "sympy.parsing.sympy_parser")):
        vars(_module)["eval"] = _mathematics


def handle(order: dict[str, Any]) -> float | str:
    """Give an answer's score, or else say why its row cannot be scored."""
    entry = order["entry"]
    try:
        dataset = create_dataset(entry["metadata"]["source_dataset"], **entry.get("gym_args") or {})
        if exact := entry.get("gym_metadata"):
            entry["metadata"] = ast.literal_eval(exact)
    except Exception as error:
        return repr(error)
    try:
        return float(dataset.score_answer(order["answer"], entry))
    except Exception:  # Some scorers raise on an answer of the wrong form.
        return 0.0
