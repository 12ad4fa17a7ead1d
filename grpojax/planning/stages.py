"""A run, or one of its checkpoints, named as the initial model, the teacher or a reward model.

The new run keeps an export of those weights in its own folder, so that it can resume, and has its
reference and its frozen models, whatever becomes of the earlier run.
"""

import os
import subprocess
import sys
from typing import Any, NamedTuple

from grpojax.config.schema import Config
from grpojax.errors import Refusal
from grpojax.records import files
from grpojax.records.folder import RunFolder, run_of
from grpojax.runtime.buckets import Place, place

POLICY, TEACHER = "model.name", "algorithm.teacher"
"""The config keys that may name a run, beside those of `reward_key`."""


def reward_key(number: int) -> str:
    """Give the config key of a reward's model."""
    return f"rewards.{number}.model"


class _Stage(NamedTuple):
    """What a key names, and the folder in which a run keeps its copy."""

    path: Place
    copy: Place

    @staticmethod
    def of(config: Config, key: str) -> "_Stage":
        own = place(config.run.dir)
        if key == TEACHER:
            return _Stage(place(str(config.algorithm.teacher)), own / "teacher")
        if key == POLICY:
            return _Stage(place(config.model.name), own / "initial_model")
        number = int(key.split(".")[1])
        named = config.rewards[number].reference
        return _Stage(place(named), own / f"reward_model_{number}")

    @property
    def record(self) -> str:
        return f"{self.copy.name}.json"


def earlier_stage(config: Config, key: str = POLICY) -> tuple[RunFolder, int] | None:
    """Give the run and the step that `key` means, if it means one that is not kept yet."""
    path, folder = _Stage.of(config, key).path, RunFolder(config.run.dir)
    if kept_model(config, key) or not _holds_a_run(run_of(path)):
        return None
    if run_of(path).resolve() == folder.path.resolve():
        raise Refusal(f"{key} and run.dir are both {folder.path}. Choose a new run.dir.")
    if folder.has_trained():
        use = {POLICY: "start from", TEACHER: "have the teacher"}.get(key, "have the reward model")
        raise Refusal(
            f"{folder.path} holds a run that did not {use} {path}. Choose another run.dir."
        )
    return RunFolder.at_checkpoint(path, key)


def kept_model(config: Config, key: str = POLICY) -> Place | None:
    """Give the run's own copy of the weights that `key` means, if it has one."""
    stage, folder = _Stage.of(config, key), RunFolder(config.run.dir)
    if not (record := folder.read(stage.record)):
        return None
    path, earlier = stage.path, RunFolder(run_of(stage.path))
    if not _holds_a_run(earlier.path):
        names = place(record["name"]), _checkpoint_of(place(record["name"]), record["step"])
        is_meant = not path.exists() and any(
            name.parts[-len(path.parts) :] == path.parts for name in names
        )
    elif earlier.manifest()["run_id"] != record["run_id"]:
        is_meant = False
    elif path != earlier.path:
        is_meant = path.name == str(record["step"])
    else:
        is_meant = folder.has_trained() or earlier.saved_steps()[-1:] == [record["step"]]
    return stage.copy if is_meant else None


def pinned(config: Config) -> Config:
    """Name the very checkpoints that were kept, so that a stored config repeats its run."""

    def pin(section: Any, key: str) -> Any:
        name = key.rpartition(".")[2]
        if not (getattr(section, name) and kept_model(config, key)):
            return section
        stage = _Stage.of(config, key)
        step = RunFolder(config.run.dir).read(stage.record)["step"]
        return section.model_copy(update={name: str(_checkpoint_of(stage.path, step))})

    rewards = [pin(reward, reward_key(n)) for n, reward in enumerate(config.rewards)]
    parts = {"model": pin(config.model, POLICY), "algorithm": pin(config.algorithm, TEACHER)}
    return config.model_copy(update=parts | {"rewards": rewards})


def keep_model(config: Config, key: str = POLICY) -> None:
    """Export the earlier stage into the run's folder, in a process that leaves the GPUs alone."""
    if not (found := earlier_stage(config, key)):
        return
    (earlier, step), stage, folder = found, _Stage.of(config, key), RunFolder(config.run.dir)
    if stage.copy.exists() and folder.content(stage.record) is None:
        raise Refusal(f"The run keeps its copy of {key} in {stage.copy}. Move what is there now.")
    folder.write_json(stage.record, {})  # From here the folder is ours, even after a crash.
    folder.delete(stage.copy.name)
    command = sys.executable, "-m", "grpojax", "export", str(earlier.path), "--step", str(step)
    # Slurm's variables would have JAX and orbax take the process for one of several hosts.
    environment = {name: x for name, x in os.environ.items() if not name.startswith("SLURM_")}
    environment |= {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    with folder.filling(stage.copy.name) as out:
        done = subprocess.run([*command, out], env=environment, capture_output=True, text=True)
        if status := done.returncode:
            reason = done.stderr.strip()[-2000:] or f"its process ended with status {status}"
            raise Refusal(f"{key}: step {step} of {earlier.path} could not be exported: {reason}")
        for path in out.iterdir():
            files.sync(path)
    record = {"name": str(stage.path), "run_id": earlier.manifest()["run_id"], "step": step}
    folder.write_json(stage.record, record)


def _checkpoint_of(path: Place, step: int) -> Place:
    return RunFolder(run_of(path)).checkpoint(step)


def _holds_a_run(path: Place) -> bool:
    return (path / "manifest.json").is_file() and not (path / "config.json").exists()
