"""Two models' scores on the same held-out rows, as a mean difference with its interval.

Rows differ far more than models do, so the differences are taken row by row. A row's samples
share its difficulty, so they are averaged first, and each row counts once.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from scipy.special import stdtrit

from grpojax.errors import Refusal
from grpojax.records.folder import RunFolder, samples_name
from grpojax.runtime.buckets import Place
from grpojax.runtime.metrics import means

Scores = Mapping[tuple[str | None, str], Mapping[str, float]]
"""For each source and row's id, the mean of each reward and of their total."""


def read_scores(path: Place, step: int | None) -> tuple[str, Scores]:
    """Read a file of `grpojax eval`, or a run's validation, by default its last. Also name it."""
    if path.is_file():
        if step is not None:
            raise Refusal(f"--steps chooses among a run's validations, and {path} is a file.")
        folder, name = RunFolder(path.parent), path.name
    else:
        folder = RunFolder.open(path)
        steps = folder.sampled_steps("validation")
        if not steps or step not in (None, *steps):
            raise Refusal(
                f"{path} has no such validation. Validated steps: {steps}. `grpojax eval` "
                "scores any saved step, and writes a file that can be compared."
            )
        name = samples_name(steps[-1] if step is None else step, "validation")
    rows: dict[Any, list[tuple[str, object]]] = defaultdict(list)
    try:
        for line in folder.records(name):
            own = [(f"rewards/{function}", x) for function, x in line["rewards"].items()]
            rows[line.get("source"), line["row_id"]] += [("reward", line["reward"]), *own]
    except (KeyError, TypeError, AttributeError):
        raise Refusal(f"{folder.path / name} holds no scored completions of ours.") from None
    return str(folder.path / name), {row: means(scores) for row, scores in rows.items()}


def compared(one: Scores, other: Scores) -> dict[str, dict[str, Any]]:
    """Compare the total and each reward that both have, and the total within each source."""
    pairs = defaultdict(list)
    for row in filter(other.__contains__, one):
        for name in filter(other[row].__contains__, one[row]):
            pairs[name].append((one[row][name], other[row][name]))
            if row[0] and name == "reward":
                pairs[f"{row[0]}/reward"].append(pairs[name][-1])
    if not pairs:
        raise Refusal("No row has a score on both sides. Evaluate both on one data.validation.")
    return {name: _difference(own) for name, own in pairs.items()}


def _difference(pairs: Sequence[tuple[float, float]]) -> dict[str, Any]:
    """Give the second less the first, with Student's 95% interval."""
    changes = [b - a for a, b in pairs]
    count, mean, interval = len(changes), statistics.fmean(changes), None
    if count > 1:
        reach = float(stdtrit(count - 1, 0.975)) * statistics.stdev(changes) / math.sqrt(count)
        interval = [mean - reach, mean + reach]
    return {
        "rows": count,
        "a": statistics.fmean(a for a, _ in pairs),
        "b": statistics.fmean(b for _, b in pairs),
        "difference": mean,
        "interval": interval,
        "better": sum(change > 0 for change in changes),
        "worse": sum(change < 0 for change in changes),
    }
