"""`model.name` as a run or one of its checkpoints: a later stage of training.

The new run keeps an export of those weights in its own folder, so that it can resume, and has its
reference, whatever becomes of the earlier run.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from grpojax.config.schema import Config
from grpojax.errors import Refusal
from grpojax.records import files
from grpojax.records.folder import RunFolder

_MODEL, _RECORD = "initial_model", "initial_model.json"


def earlier_stage(config: Config) -> tuple[RunFolder, int] | None:
    """Give the run and the step that `model.name` means, if it means one that is not kept yet."""
    path, folder = Path(config.model.name), RunFolder(Path(config.run.dir))
    if kept_model(config) or not _holds_a_run(_run_of(path)):
        return None
    if _run_of(path).resolve() == folder.path.resolve():
        raise Refusal(f"model.name and run.dir are both {folder.path}. Choose a new run.dir.")
    if folder.has_trained():
        raise Refusal(
            f"{folder.path} holds a run that did not start from {path}. Choose another run.dir."
        )
    earlier = RunFolder.around(path)
    if not earlier.saved_steps():
        raise Refusal(f"model.name: {path} has no checkpoint.")
    return earlier, earlier.saved_steps()[-1] if path == _run_of(path) else int(path.name)


def kept_model(config: Config) -> Path | None:
    """Give the run's own copy of the weights that `model.name` means, if it has one."""
    path, folder = Path(config.model.name), RunFolder(Path(config.run.dir))
    if not (record := folder.read(_RECORD)):
        return None
    earlier = RunFolder(_run_of(path))
    if not _holds_a_run(earlier.path):
        is_meant = (
            not path.exists() and Path(record["name"]).parts[-len(path.parts) :] == path.parts
        )
    elif earlier.manifest()["run_id"] != record["run_id"]:
        is_meant = False
    elif path != earlier.path:
        is_meant = path.name == str(record["step"])
    else:
        is_meant = folder.has_trained() or earlier.saved_steps()[-1:] == [record["step"]]
    return folder.path / _MODEL if is_meant else None


def keep_model(config: Config) -> None:
    """Export the earlier stage into the run's folder, in a process that leaves the GPUs alone."""
    if not (stage := earlier_stage(config)):
        return
    (earlier, step), folder = stage, Path(config.run.dir)
    (folder / _RECORD).unlink(missing_ok=True)
    shutil.rmtree(folder / _MODEL, ignore_errors=True)
    words = ["export", str(earlier.path), str(folder / _MODEL), "--step", str(step)]
    # Slurm's variables would have JAX and orbax take the process for one of several hosts.
    environment = {name: x for name, x in os.environ.items() if not name.startswith("SLURM_")}
    environment |= {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, "-m", "grpojax", *words], env=environment, capture_output=True, text=True
    )
    if done.returncode:
        reason = done.stderr.strip()[-2000:] or f"its process ended with status {done.returncode}"
        raise Refusal(f"model.name: step {step} of {earlier.path} could not be exported: {reason}")
    for path in (folder / _MODEL).iterdir():
        files.sync(path)
    record = {"name": config.model.name, "run_id": earlier.manifest()["run_id"], "step": step}
    files.replace_json(folder / _RECORD, record)


def _run_of(path: Path) -> Path:
    return path.parents[1] if path.parent.name == "checkpoints" and path.name.isdecimal() else path


def _holds_a_run(path: Path) -> bool:
    return (path / "manifest.json").is_file() and not (path / "config.json").exists()
