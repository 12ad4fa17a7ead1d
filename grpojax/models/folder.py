"""Hugging Face and PEFT folders: finding them, and checking them without reading any weight."""

import json
import math
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (It teaches NumPy, and so safetensors, to read bfloat16.)
import numpy as np
from safetensors import SafetensorError, safe_open

from grpojax.errors import Refusal
from grpojax.models import mxfp4
from grpojax.models.spec import Spec, text_config
from grpojax.models.storage import StoredPiece, spellings_of
from grpojax.models.tensors import Architecture, Lora, lora_target
from grpojax.runtime.buckets import Url, local_copy, place
from grpojax.runtime.text import decode

SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.py")
_ADAPTER_FEATURES = (
    *("use_dora", "rank_pattern", "alpha_pattern", "modules_to_save", "lora_bias"),
    *("layers_to_transform", "layer_replication", "alora_invocation_tokens", "fan_in_fan_out"),
)


def find(name: str, revision: str | None, key: str, weights: bool) -> Path:
    """Give a local folder, downloading what it lacks: weights only if asked."""
    if Path(name).is_dir():
        return Path(name)
    if Path(name).is_absolute():
        raise Refusal(f"{key}: the folder {name} does not exist.")
    patterns = list(SMALL_FILES)
    if weights:
        patterns += ["model*.safetensors", "adapter_model.safetensors"]
    if isinstance(place(name), Url):
        return Path(local_copy(name, patterns))
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    try:
        with ExitStack() as quiet:
            if not weights:
                quiet.enter_context(disable_progress_bars())
            found = snapshot_download(
                name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"
            )
    except Exception as error:
        reason = str(error).strip().splitlines()[0]
        raise Refusal(
            f"{key}: {name} is no folder, and the hub did not give it: {reason}"
        ) from None
    return Path(found)


def read_json(path: Path) -> dict[str, Any]:
    """Read one of a folder's settings files."""
    try:
        settings = json.loads(decode(path.read_bytes(), str(path)))
    except (OSError, ValueError) as error:
        raise Refusal(f"{path} cannot be read: {error}") from None
    if not isinstance(settings, dict):
        raise Refusal(f"{path} must hold a JSON object.")
    return settings


def read_config(folder: Path) -> dict[str, Any]:
    """Read a model's `config.json`."""
    if not (folder / "config.json").exists() and (folder / "adapter_config.json").exists():
        base = read_json(folder / "adapter_config.json").get("base_model_name_or_path")
        raise Refusal(
            f"model.name: {folder} is an adapter. Name it in model.lora.init, and its base model "
            f"({base or 'which it does not name'}) in model.name."
        )
    return read_json(folder / "config.json")


def stop_ids(folder: Path) -> set[int]:
    """Collect every EOS id that the model's own settings name."""
    paths = [folder / "config.json", folder / "generation_config.json"]
    settings = [read_json(path) for path in paths if path.is_file()]
    found = [one.get("eos_token_id") for one in (*settings, *map(text_config, settings))]
    return {token for ids in found if ids is not None for token in np.ravel(ids).tolist()}


def is_nf4(config: dict[str, Any]) -> bool:
    """Tell whether bitsandbytes saved this model in NF4.

    MXFP4 is unpacked as it loads, and other quantizations are refused.
    """
    quantization = config.get("quantization_config")
    if not quantization or quantization.get("quant_method") == "mxfp4":
        return False
    if not (
        quantization.get("load_in_4bit")
        and quantization.get("bnb_4bit_quant_type") == "nf4"
        and quantization.get("bnb_4bit_quant_storage", "uint8") == "uint8"
    ):
        raise Refusal(
            "config.json: of quantization_config, only bitsandbytes' NF4 and MXFP4 are implemented."
        )
    return True


def read_adapter(folder: Path, spec: Spec) -> Lora:
    """Read a PEFT adapter's shape, or refuse what plain LoRA cannot express."""
    config = read_json(folder / "adapter_config.json")
    unsupported = [name for name in _ADAPTER_FEATURES if config.get(name)]
    if config.get("peft_type") != "LORA":
        unsupported.append("peft_type")
    if config.get("bias", "none") != "none":
        unsupported.append("bias")
    if unsupported:
        name = unsupported[0]
        raise Refusal(f"model.lora.init: {name} = {config.get(name)!r} is not implemented.")
    names = Weights([folder / "adapter_model.safetensors"]).shapes
    adapted = Architecture(spec, lora=Lora(1, 1, tuple(map(lora_target, spec.parts()))))
    parts = {
        name: tensor.part
        for tensor in adapted.tensors.values()
        if tensor.part and tensor.is_adapter
        for public in tensor.public
        for name in spellings_of(spec, public)
    }
    if strange := [name for name in names if name not in parts]:
        raise Refusal(
            f"model.lora.init holds {strange[0]}, and only the projections in the text model's "
            "layers can have adapters. Merge it into its base, and name that in model.name."
        )
    targets = [lora_target(part) for name, part in parts.items() if name in names]
    alpha = config["lora_alpha"] * (config["r"] ** 0.5 if config.get("use_rslora") else 1)
    return Lora(config["r"], alpha, tuple(dict.fromkeys(targets)))


def weight_files(folder: Path) -> list[Path]:
    """List a model's safetensors files."""
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    if not (index := folder / "model.safetensors.index.json").is_file():
        raise Refusal(f"model.name: {folder} has no model.safetensors, and no index of several.")
    return [folder / name for name in sorted(set(read_json(index).get("weight_map", {}).values()))]


class Weights:
    """Safetensors files, mapped into memory, from which any part of any tensor can be read."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._files: dict[str, Any] = {}
        self._aliases: dict[str, str] = {}
        self._joined: dict[str, Sequence[StoredPiece]] = {}
        for path in paths:
            try:
                file = safe_open(path, "numpy")
            except (OSError, SafetensorError) as error:
                raise Refusal(f"{path} cannot be read: {error}") from None
            self._files |= dict.fromkeys(file.keys(), file)
        self.shapes = {n: tuple(file.get_slice(n).get_shape()) for n, file in self._files.items()}

    def stand_in(self, name: str, stored: str) -> None:
        """Have one tensor answer for another, if the files lack that."""
        if name not in self.shapes and stored in self.shapes:
            self._aliases[name], self.shapes[name] = stored, self.shapes[stored]

    def forget_copy(self, name: str, original: str) -> None:
        """Leave out a small tensor, if the files hold the same under the `original` name too."""
        is_twice = name in self.shapes and original in self.shapes
        if is_twice and np.array_equal(self.read(name), self.read(original)):
            del self.shapes[name]

    def join(self, name: str, shape: tuple[int, ...], pieces: Sequence[StoredPiece]) -> None:
        """Have the stored `pieces` answer as one tensor, or refuse them."""
        for piece in pieces:
            if (found := self.shapes.pop(piece.name, None)) is None:
                raise Refusal(f"The model's files lack the tensor {piece.name}.")
            if found != piece.shape:
                raise Refusal(
                    f"{piece.name} has the shape {found}, but the config makes it {piece.shape}."
                )
            if pieces[0].transposed and pieces[1:] and self._stored(piece).get_dtype() != "U8":
                raise Refusal(f"{piece.name} is in MXFP4, and so must hold bytes.")
        self._joined[name], self.shapes[name] = pieces, shape

    def _stored(self, piece: StoredPiece) -> Any:
        return self._files[piece.name].get_slice(piece.name)

    def _read_transposed(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        """Read only the experts whose rows are asked for."""
        pieces, shape = self._joined[name], self.shapes[name]
        rows, columns = index or [slice(0, length) for length in shape]
        each = shape[0] // pieces[0].shape[0]
        first, end = rows.start // each, math.ceil(rows.stop / each)
        stored = [np.asarray(self._stored(piece)[first:end]) for piece in pieces]
        matrices = mxfp4.unpacked(*stored) if stored[1:] else stored[0].mT
        part = matrices[..., columns].reshape((end - first) * each, -1)
        return part[rows.start - first * each : rows.stop - first * each]

    def _read_joined(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        pieces, shape = self._joined[name], self.shapes[name]
        rows, *columns = index or [slice(0, length) for length in shape]
        each, parts = shape[0] // len(pieces), []
        first = rows.start // each
        for piece in pieces[first : math.ceil(rows.stop / each)]:
            stored = self._stored(piece)
            if stored.get_shape()[-1] != shape[-1]:  # A convolution's rows have several axes.
                stored = np.asarray(stored[:]).reshape(each, -1)
                parts.append(stored[:, columns[0]])
                continue
            part = np.asarray(
                stored[(slice(None),) * (len(stored.get_shape()) - len(columns)) + (*columns,)]
            )
            parts.append(part.reshape(each, -1) if columns else part)
        whole = np.concatenate(parts) if parts[1:] else parts[0]
        return whole[rows.start - first * each : rows.stop - first * each]

    def is_float32(self, name: str) -> bool:
        """Tell whether a stored tensor has that type."""
        return bool(self._files[name].get_slice(name).get_dtype() == "F32")

    def read(self, name: str, index: tuple[slice, ...] = ()) -> np.ndarray:
        """Read a tensor, or only the part at `index`."""
        name = self._aliases.get(name, name)
        if name in self._joined:
            is_transposed = self._joined[name][0].transposed
            return (self._read_transposed if is_transposed else self._read_joined)(name, index)
        file = self._files[name]
        return np.asarray(file.get_slice(name)[index] if index else file.get_tensor(name))
