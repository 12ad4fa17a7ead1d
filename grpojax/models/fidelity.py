"""Finding where a folder's files mean another model than the one that would be loaded from them."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from grpojax.models.folder import Weights, read_json
from grpojax.models.loading import QUANT_STATE
from grpojax.models.tensors import Architecture

_ADAPTER_FIELDS = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "bias", "init_lora_weights"),
    # The stored tensors show which matrices are adapted, and any tensor beyond those is refused.
    *("target_modules", "exclude_modules", "layers_pattern", "ensure_weight_tying"),
    "target_parameters",
    # These describe the adapter or how it was trained, or count only beside a field not listed.
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
    *("inference_mode", "lora_dropout", "eva_config", "runtime_config", "megatron_core"),
    "qalora_group_size",
}
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
"""PEFT's ways to start an adapter that leave the base as it is. PiSSA and OLoRA do not."""
_QUANTIZER_FIELDS = {
    *("quant_method", "load_in_4bit", "_load_in_4bit", "bnb_4bit_quant_type"),
    *("bnb_4bit_quant_storage", "bnb_4bit_use_double_quant", "bnb_4bit_compute_dtype"),
    *("llm_int8_skip_modules", "llm_int8_threshold", "llm_int8_has_fp16_weight"),
    *("llm_int8_enable_fp32_cpu_offload", "modules_to_not_convert", "dequantize"),
}
_ROWS_AT_ONCE = 4096


def misreadings(
    architecture: Architecture, weights: Weights, model: Path, adapter: Path | None
) -> Iterator[str]:
    """List what transformers or PEFT would load as another model. A new run refuses these."""
    quantizer = read_json(model / "config.json").get("quantization_config") or {}
    yield from _unknown(quantizer, _QUANTIZER_FIELDS, "config.json, quantization_config")
    if adapter:
        config = read_json(adapter / "adapter_config.json")
        if (start := config.get("init_lora_weights", True)) not in _PLAIN_STARTS:
            yield (
                f"model.lora.init: with init_lora_weights = {start!r}, PEFT may change the base "
                "weights as it loads, which is not implemented. Save the adapter as plain LoRA "
                "(PEFT's path_initial_model_for_weight_conversion), or merge it."
            )
        yield from _unknown(config, _ADAPTER_FIELDS, "model.lora.init")
    if architecture.spec.tied and not _are_equal(
        weights, "lm_head.weight", "model.embed_tokens.weight"
    ):
        yield (
            f"{model}: config.json ties the head to the embeddings, but the stored lm_head.weight "
            "differs from them. To use that head, set tie_word_embeddings to false there."
        )
    if (model / "adapter_config.json").exists() and not (adapter and adapter.samefile(model)):
        yield (
            f"{model} also holds adapter_config.json, and transformers would apply that adapter. "
            "Name the folder in model.lora.init too, or merge the adapter. If it is merged into "
            "the weights already, move its files out."
        )
    packed = (t for t in architecture.tensors.values() if quantizer and t.role == "codes")
    if whole := [n for t in packed for n in t.public if n + QUANT_STATE not in weights.shapes]:
        yield (
            f"{model} is only partly in 4 bits: {len(whole)} of its layers' matrices are whole "
            f"(llm_int8_skip_modules), such as {whole[0]}. That is not implemented. Name the model "
            "that it was made from, which can be put into 4 bits as it loads."
        )


def _unknown(config: Mapping[str, Any], known: set[str], where: str) -> Iterator[str]:
    for name in sorted(config.keys() - known):
        if config[name]:
            yield f"{where}: {name} = {config[name]!r} is not implemented."


def _are_equal(weights: Weights, one: str, other: str) -> bool:
    """Compare two matrices a few rows at a time. One that is not stored equals any."""
    if one not in weights.shapes:
        return True
    rows = weights.shapes[one][0]
    parts = ((slice(at, min(at + _ROWS_AT_ONCE, rows)),) for at in range(0, rows, _ROWS_AT_ONCE))
    return weights.shapes[one] == weights.shapes[other] and all(
        np.array_equal(weights.read(one, part), weights.read(other, part)) for part in parts
    )
