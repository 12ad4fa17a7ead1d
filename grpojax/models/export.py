"""Writing a Hugging Face model folder, or a PEFT adapter."""

import json
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from grpojax.models import unloading
from grpojax.models.folder import SMALL_FILES, Weights, read_json, weight_files
from grpojax.models.storage import adapter_names, cut_up, layout_of
from grpojax.models.tensors import PEFT_PREFIX, Architecture, Params, lora_target

_SHARD_BYTES = 4 * 2**30


def dense_config(source: Path, architecture: Architecture, dtype: str) -> dict[str, Any]:
    """Give the source's `config.json` as it stands for unquantized weights in `dtype`."""
    config = read_json(source / "config.json")
    config.pop("quantization_config", None)
    config["torch_dtype" if "torch_dtype" in config else "dtype"] = dtype
    if "dtype" in config:
        config["dtype"] = dtype
    for inner in (config.get(name) for name in ("text_config", "vision_config")):
        if inner and "dtype" in inner:
            inner["dtype"] = dtype
    if architecture.spec.looped:
        config["total_ut_steps"] = architecture.spec.loops
    return config


def write_settings(architecture: Architecture, source: Path, out: Path, dtype: str) -> None:
    """Write all of a model's folder but its weights: the source's tokenizer and other files."""
    for pattern in (*SMALL_FILES, "LICENSE*"):
        for path in source.glob(pattern):
            if not (path.name.endswith(".index.json") or path.name.startswith("adapter_")):
                shutil.copyfile(path, out / path.name)
    _write_json(out / "config.json", dense_config(source, architecture, dtype))


def write_model(
    params: Params, architecture: Architecture, source: Path, out: Path, dtype: str
) -> None:
    """Write the policy, with any adapters merged, in the source's layout, and its settings."""
    write_settings(architecture, source, out, dtype)
    shards, total = [], 0
    for shard in _shards(_as_stored(params, architecture, source, dtype)):
        shards.append(list(shard))
        total += sum(tensor.nbytes for tensor in shard.values())
        save_file(shard, out / f"part{len(shards)}", {"format": "pt"})
    places: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        suffix = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        path = (out / f"part{number}").rename(out / f"model{suffix}.safetensors")
        shutil.copymode(out / "config.json", path)
        places |= dict.fromkeys(names, path.name)
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": places}
        _write_json(out / "model.safetensors.index.json", index)


def write_stop_ids(out: Path, stop_ids: Collection[int]) -> None:
    """Have `generate` stop at every token that ended the run's completions."""
    path, config = out / "generation_config.json", read_json(out / "config.json")
    special = {f"{kind}_token_id": config.get(f"{kind}_token_id") for kind in ("bos", "eos", "pad")}
    settings = read_json(path) if path.exists() else special
    stated: Any = settings.get("eos_token_id")
    own = [] if stated is None else np.ravel(stated).tolist()
    if further := sorted(set(stop_ids) - set(own)):
        settings.pop("_from_model_config", None)  # It would have transformers go by config.json.
        _write_json(path, settings | {"eos_token_id": own + further})


def write_classifier(out: Path, padding: int | None) -> None:
    """Have the folder load as a sequence classifier with one label."""
    config = read_json(out / "config.json")
    family = (config.get("architectures") or [config["model_type"].title()])[0].partition("For")[0]
    if config["model_type"].endswith("_text"):
        family = f"{family.removesuffix('Text')}Text"
    config["architectures"] = [f"{family}ForSequenceClassification"]
    for settings in filter(None, (config, config.get("text_config"))):
        settings |= {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
        settings["pad_token_id"] = padding
    _write_json(out / "config.json", config)


def write_chat_template(out: Path, template: str | None) -> None:
    """Make a run's own template, if it had one, the only one in the folder."""
    if template:
        (out / "chat_template.jinja").write_text(template, encoding="utf-8")
        (out / "chat_template.json").unlink(missing_ok=True)
        if (path := out / "tokenizer_config.json").exists():
            _write_json(path, {k: v for k, v in read_json(path).items() if k != "chat_template"})


def write_adapter(
    params: Params,
    architecture: Architecture,
    base_name: str,
    out: Path,
    dtype: str,
    source: Path,
) -> None:
    """Write the adapters alone, as PEFT does for each class that loads the `source`."""
    assert architecture.lora
    adapters = {name: x for name, x in params.items() if architecture.tensors[name].is_adapter}
    base = Weights(weight_files(source)).shapes
    tensors = {
        name: matrix
        for public, matrix in unloading.named(architecture, adapters, dtype)
        for name in adapter_names(architecture.spec, public, base)
    }
    targets = [name for name in architecture.lora.targets if name != "experts"]
    if architecture.spec.experts:  # PEFT would take a bare `up_proj` for the experts' too.
        paths = {path for stack in architecture.spec.stacks for path in stack.parts()}
        targets = sorted(path for path in paths if lora_target(path) in targets)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "r": architecture.lora.rank,
        "lora_alpha": architecture.lora.alpha,
        "target_modules": targets,
    }
    if any("_tower." in name for name in base):  # Gemma's have projections of the same names.
        config["exclude_modules"] = r".*_tower\..*"
    if architecture.adapts_experts:
        config["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj"]
    if architecture.classifier:
        config |= {"task_type": "SEQ_CLS", "modules_to_save": ["score"]}
        tensors[f"{PEFT_PREFIX}score.weight"] = np.asarray(params["score.weight"].astype(dtype))
    _write_json(out / "adapter_config.json", config)
    save_file(tensors, out / "adapter_model.safetensors", {"format": "pt"})
    shutil.copymode(out / "adapter_config.json", out / "adapter_model.safetensors")


def _as_stored(
    params: Params, architecture: Architecture, source: Path, dtype: str
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the tensors as the source holds them, and then those of it that were never loaded."""
    stored = Weights(weight_files(source))
    layout = layout_of(architecture, stored.shapes)
    rounded, unrounded = architecture.policy(params), {}
    for name, tensor in architecture.tensors.items():
        is_sensitive = name.endswith(architecture.spec.unrounded)
        if is_sensitive and stored.is_float32(layout[tensor.public[0]][0].name):
            unrounded[name] = rounded.pop(name)
    for part, wanted in ((rounded, dtype), (unrounded, "float32")):
        for name, matrix in unloading.named(architecture, part, wanted, "merged"):
            yield from cut_up(matrix, layout[name])
    for name in stored.shapes:
        if name.startswith(architecture.spec.unused) and name not in layout:
            yield name, stored.read(name)


def _shards(tensors: Iterator[tuple[str, np.ndarray]]) -> Iterator[dict[str, np.ndarray]]:
    shard: dict[str, np.ndarray] = {}
    size = 0
    for name, array in tensors:
        if size > _SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name], size = array, size + array.nbytes
    yield shard


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
