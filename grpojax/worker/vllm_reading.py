"""Reading Hugging Face tensors back from one rank's fused, sharded and perhaps repacked weights."""

from collections import defaultdict
from typing import Any, NamedTuple

import torch

from grpojax.worker import vllm_gpt_oss
from grpojax.worker.server import Probes
from grpojax.worker.vllm_experts import expert_value

_Cell = tuple[int, int]
_FUSED = {
    "q_proj": ("qkv_proj", [0]),
    "k_proj": ("qkv_proj", [1]),
    "v_proj": ("qkv_proj", [2]),
    "gate_proj": ("gate_up_proj", [0]),
    "up_proj": ("gate_up_proj", [1]),
    "in_proj_qkv": ("in_proj_qkvz", [0, 1, 2]),
    "in_proj_z": ("in_proj_qkvz", [3]),
    "in_proj_b": ("in_proj_ba", [0]),
    "in_proj_a": ("in_proj_ba", [1]),
    "conv1d": ("conv1d", [0, 1, 2]),
    "qkv": ("qkv", [0, 1, 2]),
    "q_a_proj": ("fused_qkv_a_proj", [0]),
    "kv_a_proj_with_mqa": ("fused_qkv_a_proj", [1]),
    "router": ("gate", [0]),
}
"""vLLM's layer for a part of ours, and which of that layer's runs of outputs are the part's."""


class _Shard(NamedTuple):
    """These `rows` and `columns` of a tensor lie in `store`, from its row `offset` on.

    `store` is a matrix, or a layer whose weight shows only in its products.
    """

    store: Any
    rows: range
    columns: range
    offset: int = 0

    @staticmethod
    def of(matrix: torch.Tensor, top: int = 0, left: int = 0) -> "_Shard":
        rows, columns = matrix.shape
        return _Shard(matrix, range(top, top + rows), range(left, left + columns))

    def cell(self, place: _Cell) -> _Cell | None:
        row, column = place
        if row not in self.rows or column not in self.columns:
            return None
        return self.offset + row - self.rows.start, column - self.columns.start


def read_back(model: Any, probes: Probes) -> dict[str, list[float | None]]:
    """Read the probed places. One gives None if this rank lacks it, or holds copies that differ."""
    of_experts = {name: places for name, places in probes.items() if ".experts." in name}
    copies = {name: _copies(model, name) for name in probes if name not in of_experts}
    # A product streams its layer's whole weight, so the tensors that are fused in it share one.
    wanted: dict[tuple[Any, int], list[_Cell]] = defaultdict(list)
    for name, shards in copies.items():
        for shard in shards:
            wanted[shard.store, len(shard.columns)] += filter(None, map(shard.cell, probes[name]))
    found = {
        store: _values(store, width, cells) for (store, width), cells in wanted.items() if cells
    }

    def value(name: str, place: _Cell) -> float | None:
        if name in of_experts:
            path, _, matrix = name.rpartition(".")
            return expert_value(plain(model.get_submodule(path)), matrix, place)
        values = {found[s.store][cell] for s in copies[name] if (cell := s.cell(place))}
        return values.pop() if len(values) == 1 else None

    return {name: [value(name, place) for place in probes[name]] for name in probes}


def plain(module: Any) -> Any:
    """Look through a LoRA wrapper."""
    return getattr(module, "base_layer", module)


def _values(store: Any, width: int, cells: list[_Cell]) -> dict[_Cell, float]:
    rows, columns = torch.tensor(cells).T
    if isinstance(store, torch.Tensor):
        values = store[rows, columns]
    else:
        one_hot = (columns[:, None] == torch.arange(width)).to(store.weight)
        values = store.quant_method.apply(store, one_hot, None)[torch.arange(len(cells)), rows]
    return dict(zip(cells, values.tolist(), strict=True))


def _copies(model: Any, name: str) -> list[_Shard]:
    """Find this rank's parts of a tensor, in each place where generation uses it."""
    if model.config.model_type == "gpt_oss":
        name = vllm_gpt_oss.own_name(name)
    path, _, attribute = name.removeprefix("base_model.model.").rpartition(".")
    path, _, matrix = path.partition(".lora_")
    above, _, leaf = path.rpartition(".")
    parent, (fused, runs) = model.get_submodule(above), _FUSED.get(leaf, (leaf, [0]))
    leaf, runs = (fused, runs) if hasattr(parent, fused) else (leaf, [0])
    module = getattr(parent, leaf)
    layer = plain(module)

    if hasattr(layer, "shard_indices"):
        held = layer.shard_indices
        stored = _Shard.of(layer.weight[: held.num_org_elements], held.org_vocab_start_index)
        is_tied = model.config.tie_word_embeddings and leaf != "embed_tokens_per_layer"
        is_head = leaf == "lm_head" or is_tied
        return [stored, stored._replace(store=plain(model.lm_head))] if is_head else [stored]
    if not hasattr(layer, "output_partition_sizes") or attribute == "e_score_correction_bias":
        vector = torch.atleast_2d(getattr(layer, attribute)).flatten(1)
        # Sinks, and Gated DeltaNet's own vectors, are split by heads.
        rank = layer.tp_rank if leaf == "linear_attn" else 0
        if attribute == "sinks":
            rank = layer.qkv_proj.tp_rank
        return [_Shard.of(vector, 0, rank * vector.numel())]
    # The convolution is one run to vLLM, but its ranks share it as they share its inputs.
    sizes = plain(parent.in_proj_qkvz).output_partition_sizes[:3] if leaf == "conv1d" else None
    shards, top = [], 0
    for run in runs:
        shard, rows = _of_a_run(
            module, leaf, sizes or layer.output_partition_sizes, run, matrix or attribute
        )
        if attribute == "bias":
            shard = shard._replace(
                columns=range(shard.columns.start + top, shard.columns.stop + top)
            )
        elif matrix != "A":
            shard = shard._replace(rows=range(shard.rows.start + top, shard.rows.stop + top))
        shards.append(shard)
        top += rows
    return shards + _absorbed(parent, shards[0].rows.start) if leaf == "kv_b_proj" else shards


def _absorbed(attention: Any, top: int) -> list[_Shard]:
    """Latent attention decodes by copies of `kv_b_proj`: for each head, its keys' and values'."""
    inner, shards = attention.mla_attn.mla_attn, []
    for both in zip(inner.W_UK_T, inner.W_UV.mT, strict=True):
        for matrix in both:
            shards.append(_Shard.of(matrix, top))
            top += len(matrix)
    return shards


def _of_a_run(module: Any, leaf: str, sizes: list[int], run: int, what: str) -> tuple[_Shard, int]:
    """Find the weight, bias, A or B of one run of a layer's outputs, and count all ranks' rows."""
    layer = plain(module)
    # This rank holds `rows` of the outputs from `top`, and `columns` of the inputs from `left`.
    rows, columns = sizes[run], getattr(layer, "input_size_per_partition", layer.input_size)
    offset, splits = sum(sizes[:run]), layer.tp_size if sum(sizes) < layer.output_size else 1
    replicas = layer.num_kv_head_replicas if leaf == "qkv_proj" and run else 1
    top = layer.tp_rank // replicas * rows if splits > 1 else 0
    left = layer.tp_rank * columns if columns < layer.input_size else 0
    if what == "bias":
        shard = _Shard.of(layer.bias[None, offset : offset + rows], 0, top)
    elif what == "A":
        shard = _Shard.of(module.lora_a_stacked[run][0, 0], 0, left)
    elif what == "B":
        shard = _Shard.of(module.lora_b_stacked[run][0, 0], top, 0)
    else:
        weight = getattr(layer, "_cpu_unpacked_conv_weight", layer.weight)
        store = weight.flatten(1) if weight.numel() else layer
        shard = _Shard(store, range(top, top + rows), range(left, left + columns), offset)
    return shard, rows * splits
