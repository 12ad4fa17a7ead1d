"""Generated tasks, for runs that download no data."""

import random
from collections.abc import Callable, Iterator
from typing import Any

Rows = list[dict[str, Any]]


def arithmetic(rows: int, below: int, seed: int) -> Rows:
    """Make `rows` different additions of two whole numbers under `below`."""
    pairs = _pairs(rows, range(below), seed)
    return [{"prompt": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in pairs]


def products(rows: int, below: int, seed: int) -> Rows:
    """Make different multiplications of two whole numbers from a tenth of `below` up to it."""
    pairs = _pairs(rows, range(below // 10, below), seed)
    return [{"prompt": f"What is {a} * {b}?", "answer": str(a * b)} for a, b in pairs]


def blank(rows: int, below: int, seed: int) -> Rows:
    """Make numbered rows with an empty prompt, for an environment whose `reset` writes it."""
    return [{"prompt": [{"role": "user", "content": ""}], "number": n} for n in range(rows)]


def _pairs(rows: int, numbers: range, seed: int) -> Iterator[tuple[int, int]]:
    if rows > len(numbers) ** 2:
        raise ValueError(f"there are only {len(numbers) ** 2} different rows. Raise `below`.")
    for index in random.Random(seed).sample(range(len(numbers) ** 2), rows):
        yield numbers[index // len(numbers)], numbers[index % len(numbers)]


TASKS: dict[str, Callable[[int, int, int], Rows]] = {
    task.__name__: task for task in (arithmetic, products, blank)
}
