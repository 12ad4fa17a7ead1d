"""A run folder's findings: why it stopped, then its faults, then its waits."""

from functools import lru_cache

from grpojax.config.schema import Config
from grpojax.records.findings import FAULTS, WAITS, Finding, Logs
from grpojax.records.folder import LOGS, RunFolder

_STOPS = {
    "is not finite": "gradient_spike",
    "past rollout.max_logprob_gap": "logprob_gap",
    "Dynamic sampling found no group": "no_signal",
}
"""Words of a failure's message, which is all that a step leaves if it does not end."""


def logs_of(folder: RunFolder) -> Logs:
    """Read what the findings need. A key that came after the run has its default."""
    config = Config.model_validate(folder.manifest()["starts"][-1]["config"])
    return Logs(config, folder.records(LOGS["step"]), lru_cache(2)(folder.samples))


def explain(folder: RunFolder, logs: Logs | None = None) -> list[Finding]:
    """Give all findings, with the faults in the order in which they began."""
    logs, status, stop = logs or logs_of(folder), folder.read("status.json"), []
    if status.get("state") == "failed":
        name = next((x for words, x in _STOPS.items() if words in status["message"]), "failed")
        stop = [Finding(name, status["step"] + 1, status["message"])]
    if not logs.steps:
        return stop
    faults = sorted((one for find in FAULTS for one in find(logs)), key=lambda one: one.step)
    return [*stop, *faults, *(one for find in WAITS for one in find(logs))]
