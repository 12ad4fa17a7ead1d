"""A stored run's weights: choosing a step, loading it, and exporting it."""

import shutil
from pathlib import Path

import jax

from grpojax.config.schema import Config
from grpojax.errors import Refusal
from grpojax.models import export
from grpojax.models.loading import load
from grpojax.models.sharding import MeshShape
from grpojax.models.tensors import Architecture, Params
from grpojax.placement.hardware import architecture_of
from grpojax.planning import stages
from grpojax.planning.model_files import ModelFiles, read_model
from grpojax.records import checkpoints, files, retention
from grpojax.records.folder import RunFolder
from grpojax.records.model_card import model_card
from grpojax.runtime.buckets import Place, Url
from grpojax.training.differences import other_tokenizer_files
from grpojax.training.identity import tokenizer_files


def choose_step(folder: RunFolder, config: Config, wanted: str | None) -> int:
    """Resolve `--step`: the latest by default, a number, or `best`. Step 0 is the initial model."""
    saved = folder.saved_steps()
    if wanted == "best":
        return retention.best_step(folder, config.checkpoint)
    if wanted is None and saved:
        return saved[-1]
    if wanted not in [str(step) for step in (0, *saved)]:
        raise Refusal(
            f"{folder.path} has no checkpoint{f' of step {wanted}' if wanted else ''}. Saved "
            f"steps: {saved}."
        )
    return int(wanted or 0)


def check_own_tokenizer(source: ModelFiles, folder: RunFolder) -> None:
    """Refuse a tokenizer or a chat template that has changed since the run used it."""
    used = folder.manifest()["hashes"]["tokenizer"]
    found = {str(path): x for path, x in files.hash_files(tokenizer_files(source)).items()}
    if names := other_tokenizer_files(used, found):
        raise Refusal(
            f"{source.model} does not hold the tokenizer and the chat template that {folder.path} "
            f"used: see {', '.join(names)}. Put back those that were in "
            f"{Path(next(iter(used))).parent}, or name a copy with model.name=PATH, or their "
            "commit with model.revision=COMMIT."
        )


def with_trained(
    params: Params, architecture: Architecture, source: ModelFiles, folder: RunFolder, step: int
) -> Params:
    """Replace the trainable ones of the initial `params` with a checkpoint's."""
    found = files.hash_files(source.hashed_files())
    if list(found.values()) != list(folder.manifest()["hashes"]["model"].values()):
        raise Refusal(f"{source.model} does not hold the model that {folder.path} began with.")
    if step == 0:
        return params
    if fault := folder.damage(step):
        raise Refusal(f"The checkpoint of step {step} is damaged: {fault}.")
    trainable = [name for name, tensor in architecture.tensors.items() if tensor.trainable]
    shapes = checkpoints.shapes_of({name: params.pop(name) for name in trainable})
    return params | dict(checkpoints.restore(folder.checkpoint(step), {"params": shapes})["params"])


def export_run(
    folder: RunFolder, config: Config, step: int, out: Place, adapter: bool, dtype: str
) -> None:
    """Write a step's model or adapter, on the CPU. `out` appears whole or not at all."""
    if isinstance(out, Url):
        if out.exists():
            raise Refusal(f"{out} is in use. Name a new or an empty folder.")
        with RunFolder(out).filling() as local:
            return export_run(folder, config, step, local, adapter, dtype)
    out = out.resolve()
    # A folder that is there may be a disk of its own, which nothing can be renamed to.
    staging = out / ".partial" if out.is_dir() else out.with_name(f".{out.name}.partial")
    if out.exists() and (not out.is_dir() or set(out.iterdir()) - {staging}):
        raise Refusal(f"{out} is in use. Name a new or an empty folder.")
    if adapter and not config.model.lora:
        raise Refusal("--adapter needs a run with model.lora; this one trained the whole model.")
    config, settings, spec = read_model(config)
    check_own_tokenizer(settings, folder)
    source = ModelFiles.find(config, weights=True)
    architecture = architecture_of(config.changed("model", dtype="float32"), spec, on_cpus=True)
    tensors, mesh = architecture.tensors, MeshShape().build(jax.devices("cpu"))
    initial = load(
        architecture,
        source.weights(architecture),
        mesh,
        config.run.seed,
        lambda name: tensors[name].trainable or not adapter,
    )
    params = with_trained(initial, architecture, source, folder, step)
    start = folder.manifest()["starts"][-1]
    try:
        with files.writing(out):
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir(parents=True)
            if adapter:
                base = str(stages.kept_model(config) or config.model.name)
                export.write_adapter(params, architecture, base, staging, dtype, source.model)
            else:
                export.write_model(params, architecture, source.model, staging, dtype)
                export.write_stop_ids(staging, start["stop_ids"])
                if architecture.classifier:
                    export.write_classifier(staging, start["padding"])
            export.write_chat_template(staging, start["chat_template"])
            (staging / "README.md").write_text(model_card(folder, step, adapter), "utf-8")
            _put_in_place(staging, out)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _put_in_place(staging: Path, out: Path) -> None:
    if staging.parent != out:
        staging.replace(out)
        return
    for path in files.config_last(staging):
        path.replace(out / path.name)
