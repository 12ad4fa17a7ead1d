"""Small functions to write, with hidden tests, for the rows of the `blank` task."""

import random
from collections.abc import Callable
from typing import Any

_OF_A_NUMBER: dict[str, Callable[[int, int], Any]] = {
    "x plus {}": lambda x, k: x + k,
    "{} minus x": lambda x, k: k - x,
    "x times {}": lambda x, k: x * k,
    "x modulo {}": lambda x, k: x % k,
    "the larger of x and {}": max,
    "the smaller of x and {}": min,
    "whether x is greater than {}": lambda x, k: x > k,
    "whether x is divisible by {}": lambda x, k: x % k == 0,
}
_OF_A_LIST: dict[str, Callable[[list[int], int], Any]] = {
    "the sum of the list x, plus {}": lambda x, k: sum(x) + k,
    "the length of the list x, times {}": lambda x, k: len(x) * k,
    "whether the list x contains {}": lambda x, k: k in x,
    "how often {} occurs in the list x": lambda x, k: x.count(k),
}
_TASKS: list[tuple[str, Any]] = [*_OF_A_NUMBER.items(), *_OF_A_LIST.items()]


def task(row: dict[str, Any]) -> dict[str, Any]:
    """Give a different task for each number. Its tests are in MBPP's form, and are not shown."""
    wording, solution = _TASKS[row["number"] % len(_TASKS)]
    k, chance = 2 + row["number"] // len(_TASKS), random.Random(row["number"])
    inputs: list[Any] = [k - 1, k, k + 1, 3 * k, *chance.sample(range(-200, 200), 4)]
    if wording in _OF_A_LIST:
        inputs = [[k + 1], [k, 1, k], *(chance.choices(inputs, k=size) for size in range(1, 7))]
    return {
        "prompt": f"Write a Python function f(x) that returns {wording.format(k)}.",
        "test_list": [f"assert f({x}) == {solution(x, k)}" for x in inputs],
    }
