"""TensorBoard, Weights & Biases and MLflow, each continuous across a resume."""

import importlib.util
import json
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from grpojax.errors import Refusal
from grpojax.records.folder import LOGS, RunFolder
from grpojax.runtime.masking import masked_error

_TABLE_STEPS, _TABLE_ROWS = 10, 64
_TABLE_COLUMNS = ["group", "prompt", "completion", "reward", "advantage", "finish_reason"]


class Logger(ABC):
    """A place that gets a copy of the run's metrics, on the leading host."""

    @abstractmethod
    def log(self, metrics: Mapping[str, float]) -> None:
        """Add one record."""

    def add_samples(self, step: int) -> None:  # noqa: B027
        """Hear, on the journal's thread, that a step's samples are stored."""

    @abstractmethod
    def close(self) -> None:
        """Send what is left."""


class TensorBoard(Logger):
    """Starts its event file afresh from the run's own logs, so that no step is repeated or lost."""

    def __init__(self, folder: RunFolder) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        for name in folder.names("tensorboard"):
            if name.startswith("tensorboard/events.out.tfevents."):
                folder.delete(name)
        self._event, self._writer = Event, EventFileWriter(str(folder.local / "tensorboard"))
        # This tells a TensorBoard that is already running to forget what it has read.
        self._writer.add_event(Event(step=0, session_log=SessionLog(status=SessionLog.START)))
        records = [record for name in LOGS.values() for record in folder.records(name)]
        for record in sorted(records, key=lambda record: record["step"]):
            self.log(record)

    def log(self, metrics: Mapping[str, float]) -> None:
        """Add one record."""
        event = self._event(wall_time=time.time(), step=int(metrics["step"]))
        for name, value in metrics.items():
            if name != "step":
                event.summary.value.add(tag=name, simple_value=value)
        self._writer.add_event(event)

    def close(self) -> None:
        """Flush the file."""
        self._writer.close()


class WeightsAndBiases(Logger):
    """One W&B run for the folder, or the caller's if one is active, which is then left open.

    Curves go by our `step`, which a resume may repeat.
    """

    def __init__(self, folder: RunFolder) -> None:
        import wandb

        manifest, self._is_ours = folder.manifest(), wandb.run is None
        try:
            self._run: Any = wandb.run or wandb.init(
                id=manifest["run_id"], name=folder.path.name, dir=folder.local, resume="allow"
            )
        except wandb.Error as error:
            raise Refusal(f"run.loggers: Weights & Biases did not start: {error}") from None
        config = manifest["starts"][-1]["config"]
        # The caller's own settings and curves stay as they are.
        settings = config if self._is_ours else {"grpojax": config}
        self._run.config.update(settings, allow_val_change=True)
        self._defined, self._folder, self._table = {"step"}, folder, wandb.Table

    def log(self, metrics: Mapping[str, float]) -> None:
        """Add one record."""
        for name in metrics.keys() - self._defined:
            self._run.define_metric(name, step_metric="step")
            self._defined.add(name)
        self._run.log(dict(metrics))

    def add_samples(self, step: int) -> None:
        """Add a table of them for the first step and every tenth. Each is an upload of its own."""
        if (step == 1 or step % _TABLE_STEPS == 0) and (lines := self._folder.samples(step)):
            rows = [[line.get(name) for name in _TABLE_COLUMNS] for line in lines[:_TABLE_ROWS]]
            self._run.log({"step": step, "samples": self._table(_TABLE_COLUMNS, rows)})

    def close(self) -> None:
        """Upload what is left."""
        if self._is_ours:
            self._run.finish()


class MLflow(Logger):
    """One MLflow run for the folder, found again by a tag. Metrics are sent in the background."""

    def __init__(self, folder: RunFolder) -> None:
        import mlflow

        manifest, self._mlflow = folder.manifest(), mlflow
        tag = f"tags.grpojax_run_id = '{manifest['run_id']}'"
        try:
            found = mlflow.search_runs(
                filter_string=tag, output_format="list", search_all_experiments=True
            )
            self._id = mlflow.start_run(
                run_id=found[0].info.run_id if found else None,
                run_name=folder.path.name,
                nested=True,
                tags={"grpojax_run_id": manifest["run_id"]},
            ).info.run_id
            if not found:  # MLflow lets no parameter change.
                mlflow.log_params(dict(_flat(manifest["starts"][-1]["config"])))
        except mlflow.MlflowException as error:
            raise Refusal(
                f"run.loggers: MLflow did not start: {masked_error(str(error))}\n"
                "Set MLFLOW_TRACKING_URI to its server."
            ) from None

    def log(self, metrics: Mapping[str, float]) -> None:
        """Add one record."""
        named = {_mlflow_name(name): value for name, value in metrics.items() if name != "step"}
        self._mlflow.log_metrics(named, int(metrics["step"]), synchronous=False, run_id=self._id)

    def close(self) -> None:
        """Send what is left."""
        self._mlflow.flush_async_logging()
        self._mlflow.end_run()


def _mlflow_name(name: str) -> str:
    """It refuses a whole record for one name such as `pass@4`."""
    return re.sub(r"[^/\w.\- :]", "_", name.replace("@", "_at_"))


def _flat(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in settings.items():
        if isinstance(value, Mapping) and value:
            yield from _flat(value, f"{prefix}{name}.")
        else:
            text = value if isinstance(value, str) else json.dumps(value)
            yield _mlflow_name(f"{prefix}{name}"), text


LOGGERS: dict[str, Callable[[RunFolder], Logger]] = {
    "tensorboard": TensorBoard,
    "wandb": WeightsAndBiases,
    "mlflow": MLflow,
}


def check_installed(names: Sequence[str]) -> None:
    """Refuse a logger whose package is missing."""
    for name in names:
        if importlib.util.find_spec(name) is None:
            raise Refusal(f"run.loggers: {name} is not installed. Install the `{name}` extra.")
