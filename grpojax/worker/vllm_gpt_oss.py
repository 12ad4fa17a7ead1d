"""Reloading gpt-oss in vLLM. Written against 0.32.

During a reload, parameters are placeholders, and only what goes through their loaders arrives.
This class writes whole stacks of experts and its sinks straight into them, where they are lost. On
all ranks but the first it also zeroes the bias that it is given, which would be our segment.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

_PARAMETERS = {
    "gate_up_proj": "w13_weight",
    "down_proj": "w2_weight",
    "gate_up_proj_bias": "w13_bias",
    "down_proj_bias": "w2_bias",
}


def one_by_one(name: str, by_expert: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    """Give each expert's matrix, as [in, out], or its bias. Those do go through the loaders."""
    path, _, leaf = name.rpartition(".")
    for number, own in enumerate(by_expert):
        yield f"{path}.{number}.{_PARAMETERS[leaf]}", own.t()


def load_sinks(model: Any, tensors: Mapping[str, torch.Tensor]) -> None:
    """Copy this rank's share of any sinks, once the reload is over."""
    for name in (name for name in tensors if name.endswith(".sinks")):
        attention = model.get_submodule(own_name(name).removesuffix(".sinks"))
        shares = tensors[name].view(-1, len(attention.sinks))
        attention.sinks.data.copy_(shares[attention.qkv_proj.tp_rank])


def own_name(name: str) -> str:
    """Give a tensor's name among this class's modules."""
    return name.replace(".self_attn.", ".attn.").replace(".embed_tokens.", ".embedding.")


def bias_value(layer: Any, leaf: str, place: tuple[int, int]) -> float | None:
    """Read a place of the experts' biases, if this rank has it. The first has all of down's."""
    bias, (expert, column) = getattr(layer, _PARAMETERS[leaf]), place
    rank, column = divmod(column, bias.shape[1])
    return float(bias[expert, column]) if rank == layer.moe_config.tp_rank else None
