"""Which checkpoints are best, and which are kept."""

from collections.abc import Collection, Mapping

from grpojax.config.sections import CheckpointConfig
from grpojax.records.folder import RunFolder
from grpojax.records.journal import LOGS


def logged_scores(folder: RunFolder, metric: str) -> dict[int, float]:
    """Read a metric's value at each step that has one."""
    log = LOGS["validation" if metric.startswith("validation/") else "step"]
    return {record["step"]: record[metric] for record in folder.records(log) if metric in record}


def ranked(steps: Collection[int], scores: Mapping[int, float], mode: str) -> list[int]:
    """Order steps from best to worst. One without a score ranks last, and ties go to the newer."""
    sign = 1 if mode == "max" else -1
    return sorted(steps, key=lambda s: (s in scores, sign * scores.get(s, 0), s), reverse=True)


def kept(steps: Collection[int], scores: Mapping[int, float], config: CheckpointConfig) -> set[int]:
    """Choose the latest N and the best K. While no step has a score, any may be the best."""
    if config.keep_best and not scores:
        return set(steps)
    return {
        *sorted(steps)[-config.keep_latest :],
        *ranked(steps, scores, config.mode)[: config.keep_best],
    }
