"""What Python passes as objects, and keeping those that `grpojax eval` needs in the run folder."""

import io
import logging
import os
import pickle
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import cloudpickle

from grpojax.config.functions import FROM_PYTHON, describe
from grpojax.config.loading import load
from grpojax.config.schema import Config
from grpojax.errors import Refusal
from grpojax.records import files
from grpojax.records.folder import RunFolder
from grpojax.samples import Row

_FUNCTIONS, _ROWS = "python/functions.pickle", "python/validation.pickle"
_MAX_BYTES = 2**28
_SECRET = re.compile(r"KEY|TOKEN$|SECRET|PASSWORD")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PythonObjects:
    """`rewards` maps a place in `config.rewards` to its function.

    `others` maps what the config says in place of any other function to that. `validation_rows`
    have been read and transformed already.
    """

    rewards: Mapping[int, Callable[..., Any]] = field(default_factory=dict)
    others: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    train: Any = None
    validation: Any = None
    validation_rows: list[Row] | None = None

    def store(self, folder: RunFolder, config: Config, held_out: Sequence[Row]) -> None:
        """Keep the rewards, transform, environment and validation rows. A run can do without."""
        others = {name: x for name, x in self.others.items() if name in _evaluated(config)}
        is_transformed = config.data.transform in others
        is_in_memory = self.train is not None or self.validation is not None or is_transformed
        functions = {"rewards": dict(self.rewards), "others": others}
        rows = [(r.id, r.origin, r.prompt, r.answer, r.columns, r.source) for r in held_out]
        for name, content, is_needed in (
            (_FUNCTIONS, functions, self.rewards or others),
            (_ROWS, rows, is_in_memory and rows),
        ):
            (folder.path / name).unlink(missing_ok=True)
            if is_needed and (pickled := _pickled(content, name)):
                files.replace(folder.path / name, pickled)

    @staticmethod
    def stored(folder: RunFolder, config: Config) -> "PythonObjects":
        """Load what the run kept, as far as `config` still means it."""
        was = load(folder.manifest()["starts"][-1]["config"])
        found: dict[str, Any] = {}
        places = [n for n, r in enumerate(config.rewards) if r.reference.startswith(FROM_PYTHON)]
        if places or any(name.startswith(FROM_PYTHON) for name in _evaluated(config)):
            found = _unpickled(folder, _FUNCTIONS) or {}
        rewards = {
            n: function
            for n, function in found.get("rewards", {}).items()
            if n in places and was.rewards[n].function == config.rewards[n].function
        }
        keys = "train", "validation", "transform", "prompt_field", "answer_field"
        is_same = all(getattr(was.data, key) == getattr(config.data, key) for key in keys)
        rows = [Row(*fields) for fields in (is_same and _unpickled(folder, _ROWS)) or []]
        return PythonObjects(rewards, found.get("others", {}), validation_rows=rows)


def _evaluated(config: Config) -> list[str]:
    return [*filter(None, [config.data.transform]), *config.environment.references]


class _Bounded(io.BytesIO):
    def write(self, content: Any) -> int:
        if self.tell() + memoryview(content).nbytes > _MAX_BYTES:
            raise ValueError(f"it takes over {_MAX_BYTES >> 20} MiB")
        return super().write(content)


def _pickled(content: Any, name: str) -> bytes | None:
    stream = _Bounded()
    pickle.dump([os.path.abspath(entry) for entry in sys.path], stream)
    try:
        cloudpickle.dump(content, stream)
        for variable, value in os.environ.items():
            if (
                _SECRET.search(variable)
                and len(value) > 15
                and os.fsencode(value) in stream.getvalue()
            ):
                raise ValueError(f"it would hold the value of {variable}")
    except Exception as error:
        log.warning("%s is not kept for `grpojax eval`: %s", name, error)
        return None
    return stream.getvalue()


def _unpickled(folder: RunFolder, name: str) -> Any:
    if not (path := folder.path / name).exists():
        return None
    with path.open("rb") as file:
        try:
            sys.path += [entry for entry in pickle.load(file) if entry not in sys.path]
            return pickle.load(file)
        except Exception as error:
            raise Refusal(
                f"{path} cannot be loaded here: {describe(error)}. Name the functions or the rows, "
                "as in 'rewards=[file.py:function]' and data.validation=FILE."
            ) from None
