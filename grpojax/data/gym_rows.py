"""Rows from reasoning-gym, which this file makes as a script, in a process of its own.

Several generators draw from sets, whose order changes with Python's hash seed, or from the global
`random`. Only a process in which both are fixed gives a resumed run the same rows.
"""

import json
import os
import random
import subprocess
import sys
from contextlib import redirect_stdout
from importlib.util import find_spec
from typing import Any

TASK = "reasoning_gym"
MISSING = "reasoning-gym is not installed. It comes with the `reasoning-gym` extra."
_SEEDS_APART = 10_000_019
"""The library makes row n from `seed + n`, so its seeds 0 and 1 share all rows but one."""


def generate(name: Any, args: Any, rows: int, seed: int) -> list[dict[str, Any]]:
    """Give the rows of one dataset with its settings `args`, or raise ValueError."""
    if not find_spec("reasoning_gym"):
        raise ValueError(MISSING)
    order = json.dumps([name, args, rows, seed * _SEEDS_APART % 2**31], default=str)
    ran = subprocess.run(
        [sys.executable, "-P", __file__, order],
        env=os.environ | {"PYTHONHASHSEED": "0"},
        capture_output=True,
        text=True,
    )
    if ran.returncode:
        reason = ran.stderr.strip().rpartition("\n")[2] or f"exit status {ran.returncode}"
        raise ValueError(f"reasoning-gym made no rows of {name!r}. {reason}")
    return list(json.loads(ran.stdout))


def _rows(name: Any, args: Any, rows: int, seed: int) -> list[dict[str, Any]]:
    from reasoning_gym.factory import DATASETS, create_dataset

    names = sorted(DATASETS.keys() - {"composite"})
    if name not in names:
        sys.exit(f"`name` is one of {', '.join(names)}. For several, write a list or a mixture.")
    random.seed(seed)
    made = []
    for entry in create_dataset(name, size=rows, seed=seed, **args):
        row = {**entry, "data_source": name, "gym_args": args}
        metadata = _plain(entry["metadata"])
        if metadata != json.loads(json.dumps(metadata)):
            row["gym_metadata"] = repr(metadata)  # Some scorers compare tuples, which JSON lacks.
        made.append(row | {"metadata": metadata})
    return made


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (tuple if isinstance(value, tuple) else list)(map(_plain, value))
    return json.loads(json.dumps(value, default=str), parse_constant=str)


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        generated = _rows(*json.loads(sys.argv[1]))
    json.dump(generated, sys.stdout)
