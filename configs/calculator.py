"""A calculator for the recipes, and demonstrations that use it now and then."""

import ast
import operator
import random
from collections.abc import Callable
from fractions import Fraction
from typing import Any

_OPERATORS: dict[type, Callable[..., Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.USub: operator.neg,
}
_SHARE_WITH_A_CALL = 0.3


def calculate(expression: str) -> str:
    """Do arithmetic.

    Args:
        expression: Numbers, + - * / and brackets.
    """
    value = _value(ast.parse(str(expression).strip(), mode="eval").body)
    return str(value if value.denominator == 1 else float(value))


def _value(node: ast.AST) -> Fraction:
    """Walk the tree, so that nothing which the model writes is ever run as code."""
    match node:
        case ast.Constant(int() | float() as number):
            return Fraction(str(number))
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value(left), _value(right))
        case ast.UnaryOp(sign, inner) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value(inner))
    raise ValueError("Use only numbers, + - * / and brackets.")


def demonstration(row: dict[str, Any]) -> dict[str, Any]:
    """Answer a row of the `products` task: sometimes with the calculator, and else directly."""
    answer = [{"role": "assistant", "content": f"It is {row['answer']}."}]
    if random.Random(row["prompt"]).random() >= _SHARE_WITH_A_CALL:
        return {"completion": answer}
    expression = row["prompt"].removeprefix("What is ").removesuffix("?")
    call = {"name": "calculate", "arguments": {"expression": expression}}
    return {
        "completion": [
            {"role": "assistant", "content": "", "tool_calls": [{"function": call}]},
            {"role": "tool", "name": "calculate", "content": calculate(expression)},
            *answer,
        ]
    }
