"""`status.json`: a heartbeat that anyone who can read the folder can judge, from any host."""

import os
import re
import socket
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import psutil

from grpojax.errors import Refusal, RunFailure
from grpojax.records import files
from grpojax.records.explain import explain, logs_of
from grpojax.records.folder import LOGS, RunFolder
from grpojax.runtime import phases
from grpojax.runtime.masking import masked_error
from grpojax.runtime.text import clock

_BEAT_SECONDS = 5
_SILENCE_SECONDS = 60
_WARNINGS = 10
_SHOWN = (
    "reward",
    "loss",
    "entropy",
    "kl",
    "teacher_kl",
    "grad_norm",
    "step_time",
    "pairs/accuracy",
    "validation/reward",
    "validation/accuracy",
)


class Heartbeat:
    """Rewrites the status when it changes, and every few seconds besides."""

    def __init__(self, folder: RunFolder, is_in_place: Callable[[], bool], **fields: Any) -> None:
        self._folder, self._is_in_place = folder, is_in_place
        self.worker_pids: Callable[[], list[int]] = list
        self._lock = threading.Lock()
        self._ended = threading.Event()
        self._fields: dict[str, Any] = {
            "eta_seconds": None,
            "pid": os.getpid(),
            "host": socket.gethostname(),
        }
        self.update(state="running", **fields)
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()

    def update(self, **fields: Any) -> None:
        """Change some fields. A full disk is for the logs to report, not for this."""
        with self._lock, suppress(OSError, Refusal):
            self._fields |= {**fields, "worker_pids": self.worker_pids()}
            self._fields["phase"] = None if self._ended.is_set() else phases.current()[0]
            self._written = time.monotonic()
            status = self._fields | {"updated_at": datetime.now(UTC).isoformat()}
            if not self._is_in_place():
                return
            try:
                self._folder.write_json("status.json", status)
            except RunFailure:
                if self._ended.is_set():  # On a full disk, the block that the file has is room.
                    with (path := self._folder.local / "status.json").open("r+b") as file:
                        file.write(files.json_line(status).ljust(path.stat().st_size))

    def end(self, state: str, message: str) -> None:
        """Write the last status."""
        self._ended.set()
        self.worker_pids = list
        self.update(state=state, message=masked_error(message), eta_seconds=None)

    def _beat(self) -> None:
        while not self._ended.wait(_BEAT_SECONDS / 10):
            is_due = time.monotonic() - self._written > _BEAT_SECONDS
            if is_due or self._fields["phase"] != phases.current()[0]:
                self.update()


def describe(folder: RunFolder) -> list[str]:
    """Say where a run stands."""
    status, saved = folder.read("status.json"), folder.saved_steps()
    state = status.get("state", "not started")
    if state == "running" and _is_gone(status):
        state = f"the process is gone (last heard from at {status['updated_at']})"
    lines = [
        f"{folder.path}: {state}",
        f"step {status.get('step', 0)} of {status.get('planned_steps') or '?'}",
    ]
    if state == "running" and status.get("phase"):
        lines[-1] += f", {status['phase']}"
    if state == "running" and status["eta_seconds"] is not None:
        lines[-1] += f", ETA {clock(status['eta_seconds'])}"
    lines += [status["message"]] if status.get("message") else []
    lines.append(f"checkpoints: {', '.join(map(str, saved)) or 'none'}")
    for log in LOGS.values():
        for record in folder.records(log)[-1:]:
            figures = ", ".join(f"{name} {record[name]:.4g}" for name in _SHOWN if name in record)
            lines.append(f"at step {record['step']}: {figures}")
    logged = (folder.content("logs/trainer_0.log") or b"").decode(errors="replace")
    warnings = list(dict.fromkeys(re.findall(r"(?m)^[-0-9]+ [:,0-9]+ WARNING (.*)", logged)))
    if (earlier := len(warnings) - _WARNINGS) > 0:
        lines.append(f"{earlier} earlier warnings are in logs/trainer_0.log")
    lines += [f"warning: {text}" for text in warnings[-_WARNINGS:]]
    without_samples = replace(logs_of(folder), samples=lambda _: ())
    if found := dict.fromkeys(one.finding for one in explain(folder, without_samples)):
        lines.append(f"`grpojax explain` finds: {', '.join(found)}")
    return lines


def _is_gone(status: Mapping[str, Any]) -> bool:
    if status["host"] == socket.gethostname():
        try:
            if psutil.Process(status["pid"]).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
    return time.time() - datetime.fromisoformat(status["updated_at"]).timestamp() > _SILENCE_SECONDS
