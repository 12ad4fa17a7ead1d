"""Which keys make another run, and naming the runs of a sweep after those."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from grpojax.runtime.plain_data import digest

_MAY_CHANGE = (
    *("run.dir", "run.stop_after", "run.time_limit_minutes", "run.stall_minutes"),
    *("run.resume_from", "run.deterministic", "run.keep_groups", "run.loggers"),
    *("validation", "checkpoint", "cluster", "train.steps", "train.epochs"),
    *("train.microbatch_tokens", "train.rematerialize", "train.mesh"),
    *("rollout.engine", "rollout.layout", "rollout.devices", "rollout.tensor_parallel"),
    *("rollout.kv_cache", "rollout.cpu_cores", "rollout.memory_share", "rollout.sleep"),
    *("rollout.offload", "rollout.python", "rollout.vllm", "rollout.max_logprob_gap"),
    *("rollout.timeout_seconds", "rollout.max_restarts", "rollout.lockstep"),
    *("environment.timeout_seconds", "environment.max_parallel_calls", "environment.max_episodes"),
    *("environment.host", "environment.port"),
    *("rewards.name", "rewards.workers", "rewards.timeout_seconds", "rewards.overlong"),
    *("data.max_prompt_tokens", "data.overlong"),
)
"""Keys, and whole sections."""
_INPUTS = (
    *("model.name", "model.revision", "model.lora.init", "model.lora.revision"),
    *("data.train", "data.validation", "data.transform", "data.chat_template"),
    *("algorithm.teacher", "algorithm.teacher_revision", "rewards.model", "rewards.revision"),
)
"""These say where the model and the rows are. A resume compares those by their hashes."""


def may_change(key: str, names: Collection[str] = (*_MAY_CHANGE, *_INPUTS)) -> bool:
    """Tell whether a resume may give a dotted key another value."""
    unnumbered = re.sub(r"\.\d+", "", key)
    return any(f"{unnumbered}.".startswith(f"{name}.") for name in names)


def differs(key: str, stored: Any, given: Any) -> bool:
    """Tell whether a resume is sure to refuse this. Planning may rewrite more than plain values."""
    is_word = isinstance(given, str) and re.fullmatch(r"(?!auto$)\w+", given)
    is_plain = isinstance(given, int | float) or bool(is_word)
    return is_plain and stored != given and not may_change(key)


def name_of(settings: Mapping[str, Any]) -> str:
    """Name a run by dotted keys, as in `learning_rate=1e-05,seed=2`, but for those that may change.

    Of a long or odd value only the end is shown, and then a hash keeps the name distinct.
    """
    keys = [key for key in sorted(settings) if not may_change(key, _MAY_CHANGE)]
    whole = [f"{key.rpartition('.')[2]}={settings[key]}" for key in keys]
    shown = [re.sub(r"(?<==).*/|[^\w.=+-]", "", one)[:40] for one in whole]
    name = ",".join(shown)[:120]
    return name if name == ",".join(whole) else f"{name}-{digest(whole)[:8]}"
