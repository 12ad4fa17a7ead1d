"""Reading Hugging Face tensors back from one rank's fused, sharded and perhaps repacked weights."""

from collections import defaultdict
from typing import Any, NamedTuple

import torch

from grpojax.worker.server import Probes

_Cell = tuple[int, int]
_FUSED = {
    "q_proj": ("qkv_proj", 0),
    "k_proj": ("qkv_proj", 1),
    "v_proj": ("qkv_proj", 2),
    "gate_proj": ("gate_up_proj", 0),
    "up_proj": ("gate_up_proj", 1),
}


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
    copies = {name: _copies(model, name) for name in probes}
    # A product streams its layer's whole weight, so the tensors that are fused in it share one.
    wanted: dict[tuple[Any, int], list[_Cell]] = defaultdict(list)
    for name, places in probes.items():
        for shard in copies[name]:
            wanted[shard.store, len(shard.columns)] += filter(None, map(shard.cell, places))
    found = {
        store: _values(store, width, cells) for (store, width), cells in wanted.items() if cells
    }

    def value(shards: list[_Shard], place: _Cell) -> float | None:
        values = {found[s.store][cell] if (cell := s.cell(place)) else None for s in shards}
        return values.pop() if len(values) == 1 else None

    return {name: [value(copies[name], place) for place in probes[name]] for name in probes}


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
    """Find this rank's part of a tensor, in each place where generation uses it."""
    path, _, attribute = name.removeprefix("base_model.model.").rpartition(".")
    path, _, matrix = path.partition(".lora_")
    parent, _, leaf = path.rpartition(".")
    leaf, part = _FUSED.get(leaf, (leaf, 0))
    module = model.get_submodule(f"{parent}.{leaf}".lstrip("."))
    layer = plain(module)

    if hasattr(layer, "shard_indices"):
        held = layer.shard_indices
        stored = _Shard.of(layer.weight[: held.num_org_elements], held.org_vocab_start_index)
        is_head = leaf == "lm_head" or model.config.tie_word_embeddings
        return [stored, stored._replace(store=plain(model.lm_head))] if is_head else [stored]
    if not hasattr(layer, "input_size_per_partition"):
        return [_Shard.of(torch.atleast_2d(getattr(layer, attribute)))]

    # This rank holds `rows` of the outputs from `top`, and `columns` of the inputs from `left`.
    rows, columns = layer.output_partition_sizes[part], layer.input_size_per_partition
    offset = sum(layer.output_partition_sizes[:part])
    replicas = layer.num_kv_head_replicas if leaf == "qkv_proj" and part else 1
    splits_inputs = leaf in ("o_proj", "down_proj")
    top = 0 if splits_inputs else layer.tp_rank // replicas * rows
    left = layer.tp_rank * columns if splits_inputs else 0
    if attribute == "bias":
        return [_Shard.of(layer.bias[None, offset : offset + rows], 0, top)]
    if matrix == "A":
        return [_Shard.of(module.lora_a_stacked[part][0, 0], 0, left)]
    if matrix == "B":
        return [_Shard.of(module.lora_b_stacked[part][0, 0], top, 0)]
    store = layer.weight if layer.weight.numel() else layer
    return [_Shard(store, range(top, top + rows), range(left, left + columns), offset)]
