"""Generated tasks, for runs that download no data."""

import random


def arithmetic(rows: int, below: int, seed: int) -> list[dict[str, str]]:
    """Make `rows` different additions of two whole numbers under `below`."""
    pairs = (divmod(index, below) for index in random.Random(seed).sample(range(below**2), rows))
    return [{"prompt": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in pairs]
