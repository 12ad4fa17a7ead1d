"""What a run tells its user: log lines, a progress bar, and a warning when a fault shows."""

import logging
import os
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, ProgressColumn, Task, TextColumn
from rich.text import Text

from grpojax.config.schema import Config
from grpojax.records.findings import FAULTS, WINDOW, Logs
from grpojax.runtime import phases
from grpojax.runtime.masking import masked, masked_error
from grpojax.runtime.text import clock, printable

HEADLINES = "reward", "teacher_kl", "loss"
"""What tells best how a step or a validation went, in that order."""
_QUIET_SECONDS = 7
log = logging.getLogger("grpojax")


class _Terminal(logging.Handler):
    """Looks the streams up each time, because the progress bar replaces them while it shows."""

    spoke_at = 0.0
    has_bar = False

    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        text = printable(masked(record.getMessage()))
        _Terminal.spoke_at = time.monotonic()
        stream = sys.stderr if is_warning else sys.stdout
        try:
            print(f"warning: {text}" if is_warning else text, file=stream, flush=True)
        except OSError:  # The reader has gone. The run goes on, and logs/ has every line.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())


class _LogFile(logging.FileHandler):
    """Says nothing of a full disk, which the journal reports once."""

    def format(self, record: logging.LogRecord) -> str:
        return masked_error(super().format(record))

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)

    def close(self) -> None:
        with suppress(OSError):
            super().close()


@contextmanager
def logging_to(handler: logging.Handler) -> Iterator[None]:
    """Send the package's messages to a handler for a while, and to no handler of the root's."""
    before = log.level, log.propagate
    log.setLevel(logging.DEBUG)
    log.propagate = False
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        handler.close()
        log.setLevel(before[0])
        log.propagate = before[1]


@contextmanager
def orbax_logging_to(handler: logging.Handler) -> Iterator[None]:
    """Keep orbax's own messages off the terminal: a failed save logs a traceback for each array."""

    def divert(record: logging.LogRecord) -> bool:
        handler.handle(record)
        return False

    def unless_late_write(found: "sys.UnraisableHookArgs") -> None:
        # orbax ends its event loop at the first failure, and the other writes still report to it.
        if str(found.exc_value) != "Event loop is closed":
            before(found)

    before, sys.unraisablehook = sys.unraisablehook, unless_late_write
    logging.getLogger("absl").addFilter(divert)
    try:
        yield
    finally:
        logging.getLogger("absl").removeFilter(divert)
        sys.unraisablehook = before


@contextmanager
def naming_phases() -> Iterator[None]:
    """Name each phase when it first begins, and the current one after a quiet spell."""
    named, ended = set(), threading.Event()

    def on_beginning() -> None:
        if (name := phases.current()[0]) not in named and not _Terminal.has_bar:
            named.add(name)
            log.info("%s", name)

    def watch() -> None:
        while not ended.wait(0.5):
            if time.monotonic() - _Terminal.spoke_at > _QUIET_SECONDS and not _Terminal.has_bar:
                log.info("%s", _phase())

    _Terminal.spoke_at, watcher = time.monotonic(), threading.Thread(target=watch, daemon=True)
    phases.listeners.append(on_beginning)
    watcher.start()
    try:
        yield
    finally:
        phases.listeners.remove(on_beginning)
        ended.set()
        watcher.join()


def _phase() -> str:
    name, seconds = phases.current()
    return f"{name} ({clock(seconds)})"


class _PhaseColumn(ProgressColumn):
    def render(self, task: Task) -> Text:
        return Text("" if task.fields.get("is_over") else _phase(), "dim")


def terminal(quiet: bool = False) -> logging.Handler:
    """Make the handler for the terminal. A quiet one shows only warnings."""
    return _Terminal(logging.WARNING if quiet else logging.INFO)


def log_file(path: Path) -> logging.Handler:
    """Make the handler for `logs/`."""
    handler = _LogFile(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    return handler


class Display:
    """A bar on a terminal, and one plain line for each step anywhere else."""

    def __init__(self, config: Config, step: int, planned_steps: int) -> None:
        self._config, self._planned = config, planned_steps
        self._steps: list[Mapping[str, float]] = []
        self._faults: set[str] = set()
        self._bar: Progress | None = None
        if sys.stdout.isatty():
            columns = (
                "step",
                MofNCompleteColumn(),
                BarColumn(),
                TextColumn("{task.description}", markup=False),
                _PhaseColumn(),
            )
            self._bar = Progress(
                *columns, console=Console(markup=False, emoji=False, highlight=False)
            )
            self._task = self._bar.add_task("", total=planned_steps or None, completed=step)
            self._bar.start()
            _Terminal.has_bar = True

    def show(self, metrics: Mapping[str, float]) -> None:
        """Show a step."""
        shown = HEADLINES if "tokens/trained" in metrics else HEADLINES[:2]
        figures = "  ".join(f"{name} {metrics[name]:.3f}" for name in shown if name in metrics)
        headline = figures or "reward none"
        figures = (
            f"{headline}  length {metrics['completions/mean_length']:.0f}  "
            f"{metrics['step_time']:.1f} s/step"
        )
        if self._planned:
            figures += f"  ETA {clock(metrics['eta_seconds'])}"
        log.log(
            logging.DEBUG if self._bar else logging.INFO,
            "step %d/%s  %s",
            metrics["step"],
            self._planned or "?",
            figures,
        )
        if self._bar:
            self._bar.update(self._task, completed=metrics["step"], description=figures)
        self._steps.append(metrics)
        if len(self._steps) % WINDOW == 0:
            self._warn_of_new_faults()

    def _warn_of_new_faults(self) -> None:
        """One that began within the last window may yet pass, so it waits for the next look."""
        logs, old = Logs(self._config, self._steps), self._steps[-WINDOW]["step"]
        found = [one for find in FAULTS for one in find(logs) if one.step <= old]
        for one in found:
            if one.finding not in self._faults:
                log.warning("%s", one)
        self._faults = {one.finding for one in found}

    def close(self) -> None:
        """Leave the bar as it stands."""
        if self._bar:
            _Terminal.has_bar = False
            self._bar.update(self._task, is_over=True)
            with suppress(OSError):  # The terminal may have hung up.
                self._bar.stop()
