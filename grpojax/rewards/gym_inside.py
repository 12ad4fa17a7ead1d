"""The sandbox's program for reasoning-gym's scorers."""

import ast
import os
from typing import Any

os.environ["MPLCONFIGDIR"] = os.getcwd()  # The library imports matplotlib, which wants a folder.
from reasoning_gym import create_dataset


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
