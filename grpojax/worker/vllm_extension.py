"""Methods that run inside each of vLLM's ranks: loading a segment, and reading values back."""

from functools import cache
from typing import Any

import numpy as np
import torch
from vllm.config import set_current_vllm_config

from grpojax.worker import segment, vllm_plugin
from grpojax.worker.server import Probes

vllm_plugin.register()  # Each rank imports this module before it builds the model.

_FUSED = {
    "q_proj": ("qkv_proj", 0),
    "k_proj": ("qkv_proj", 1),
    "v_proj": ("qkv_proj", 2),
    "gate_proj": ("gate_up_proj", 0),
    "up_proj": ("gate_up_proj", 1),
}


@cache
def tensors_of(path: str) -> dict[str, torch.Tensor]:
    """Map a segment once, as tensors that alias it."""
    image = segment.attach(path)
    types = {np.dtype(np.uint32): torch.float32, np.dtype(np.uint16): torch.bfloat16}
    return {
        n: torch.from_numpy(words).view(types[words.dtype])
        for n, words in segment.views(image).items()
    }


class Extension:
    """vLLM mixes this into its worker class."""

    model_runner: Any
    vllm_config: Any

    def grpojax_load(self, path: str) -> None:
        """Copy a segment into the live parameters."""
        with set_current_vllm_config(self.vllm_config):
            self.model_runner.reload_weights(weights_iterator=iter(tensors_of(path).items()))
            # The CPU backend multiplies by a repacked copy of the head, which a reload leaves as it
            # was if the head is tied.
            head = _plain(self.model_runner.get_model().lm_head)
            if head.weight.is_cpu and self.vllm_config.model_config.hf_config.tie_word_embeddings:
                head.quant_method.process_weights_after_loading(head)
        if torch.cuda.is_available():
            torch.cuda.synchronize()

    def grpojax_read_back(self, probes: Probes) -> dict[str, list[float | None]]:
        """Read the probed places that this rank holds; the others give None."""
        model = self.model_runner.get_model()
        with torch.inference_mode():
            return {name: _read(model, name, places) for name, places in probes.items()}

    def grpojax_addresses(self) -> dict[str, int]:
        """Give each parameter's address, on which captured CUDA graphs depend."""
        return {n: p.data_ptr() for n, p in self.model_runner.get_model().named_parameters()}


def _read(model: Any, name: str, places: list[tuple[int, int]]) -> list[float | None]:
    """Find a Hugging Face tensor's places among vLLM's fused and sharded parameters."""
    path, _, attribute = name.removeprefix("base_model.model.").rpartition(".")
    path, _, matrix = path.partition(".lora_")
    parent, _, leaf = path.rpartition(".")
    leaf, part = _FUSED.get(leaf, (leaf, 0))
    module = model.get_submodule(f"{parent}.{leaf}".lstrip("."))
    layer = _plain(module)

    if hasattr(layer, "shard_indices"):
        held, head = layer.shard_indices, _plain(model.lm_head)
        top, words = held.org_vocab_start_index, slice(held.num_org_elements)
        stored = _pick(layer.weight[words], places, top, 0)
        is_head = leaf == "lm_head" or model.config.tie_word_embeddings
        applied = _applied(head, head.embedding_dim, words, places, top, 0) if is_head else stored
        return [
            value if value == other else None for value, other in zip(stored, applied, strict=True)
        ]
    if not hasattr(layer, "input_size_per_partition"):
        return [float(torch.atleast_2d(getattr(layer, attribute))[place]) for place in places]

    # This rank holds `rows` of the outputs from `top`, and `columns` of the inputs from `left`.
    rows, columns = layer.output_partition_sizes[part], layer.input_size_per_partition
    offset = sum(layer.output_partition_sizes[:part])
    copies = layer.num_kv_head_replicas if leaf == "qkv_proj" and part else 1
    splits_inputs = leaf in ("o_proj", "down_proj")
    top = 0 if splits_inputs else layer.tp_rank // copies * rows
    left = layer.tp_rank * columns if splits_inputs else 0
    if attribute == "bias":
        return _pick(layer.bias[None, offset : offset + rows], places, 0, top)
    if matrix == "A":
        return _pick(module.lora_a_stacked[part][0, 0], places, 0, left)
    if matrix == "B":
        return _pick(module.lora_b_stacked[part][0, 0], places, top, 0)
    if layer.weight.numel():
        return _pick(layer.weight[offset : offset + rows], places, top, left)
    return _applied(layer, columns, slice(offset, offset + rows), places, top, left)


def _plain(module: Any) -> Any:
    """Look through a LoRA wrapper."""
    return getattr(module, "base_layer", module)


def _applied(
    layer: Any, columns: int, rows: slice, places: list[tuple[int, int]], top: int, left: int
) -> list[float | None]:
    """Read the weight that a layer multiplies by, though it be repacked, with one-hot inputs."""
    picks = torch.tensor([column - left for _, column in places])[:, None] == torch.arange(columns)
    found = layer.quant_method.apply(layer, picks.to(layer.weight), None).T
    shown = [(row, n if picks[n].any() else -1) for n, (row, _) in enumerate(places)]
    return _pick(found[rows], shown, top, 0)


def _pick(
    held: torch.Tensor, places: list[tuple[int, int]], top: int, left: int
) -> list[float | None]:
    rows, columns = held.shape
    local = [(row - top, column - left) for row, column in places]
    return [float(held[r, c]) if 0 <= r < rows and 0 <= c < columns else None for r, c in local]
