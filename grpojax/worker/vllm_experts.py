"""Experts in vLLM: the names and shapes that it loads, and where its kernels keep their values."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from grpojax.worker import vllm_gpt_oss
from grpojax.worker.vllm_cpu import packed_places

_GRANITE = {
    "router.weight": "router.layer.weight",
    "experts.gate_up_proj": "input_linear.weight",
    "experts.down_proj": "output_linear.weight",
}
_ONE_BY_ONE = "deepseek_v3", "glm4_moe_lite"
"""Their classes load only each expert's own `gate_proj`, `up_proj` and `down_proj`."""


def as_on_disk(
    tensors: Mapping[str, torch.Tensor], config: Any
) -> Iterator[tuple[str, torch.Tensor]]:
    """Give the published tensors, which are matrices at most, as a checkpoint would have them."""
    for name, tensor in tensors.items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            count = getattr(config, "num_local_experts", None) or config.num_experts
            tensor = tensor.unflatten(0, (count, -1))
        if name.endswith("conv1d.weight"):
            tensor = tensor[:, None]
        if config.model_type == "granitemoe":
            for ours, theirs in _GRANITE.items():
                name = name.replace(ours, theirs)
        if config.model_type == "gpt_oss" and ".experts." in name:
            yield from vllm_gpt_oss.one_by_one(name, tensor)
        elif config.model_type in _ONE_BY_ONE and ".experts." in name:
            path, _, leaf = name.removesuffix("_proj").rpartition(".")
            for number, both in enumerate(tensor):
                kinds = leaf.split("_")
                for kind, matrix in zip(kinds, both.chunk(len(kinds)), strict=True):
                    yield f"{path}.{number}.{kind}_proj.weight", matrix
        else:
            yield name, tensor


def name_through_adapters(model: Any) -> None:
    """These families look their parameters up by name, and miss any with an adapter."""

    def named(*given: Any, **keys: Any) -> Iterator[tuple[str, torch.Tensor]]:
        for name, parameter in torch.nn.Module.named_parameters(model.model, *given, **keys):
            yield name.replace(".base_layer", ""), parameter

    if model.config.model_type in (*_ONE_BY_ONE, "gpt_oss"):
        model.model.named_parameters = named


def keep_plain_kernels() -> None:
    """Tell vLLM that experts get no adapters. Its kernels for those do not run on CPUs."""
    from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

    check = FusedMoEConfig.__post_init__

    def without_adapters(config: Any) -> None:
        config.is_lora_enabled = False
        check(config)

    FusedMoEConfig.__post_init__ = without_adapters


def expert_value(runner: Any, matrix: str, place: tuple[int, int]) -> float | None:
    """Read one place of a published matrix of experts, if this rank has it.

    Each rank has a share of every expert's features, with its gate's rows before the others. In
    gpt-oss the two take turns.
    """
    layer, (row, column) = runner.routed_experts, place
    config = layer.moe_config
    own, rank = config.intermediate_size_per_partition, config.tp_rank
    size = own * config.tp_size
    if matrix.endswith("_bias"):
        return vllm_gpt_oss.bias_value(layer, matrix, place)
    if matrix == "gate_up_proj" and config.activation.name == "SWIGLUOAI":
        weight, (expert, row) = layer.w13_weight, divmod(row, 2 * size)
        feature, row = row // 2, row % (2 * own)
    elif matrix == "gate_up_proj":
        weight, (expert, row) = layer.w13_weight, divmod(row, 2 * size)
        half, feature = divmod(row, size)
        row = half * (weight.shape[1] // 2) + feature % own
    else:
        weight, (expert, row) = layer.w2_weight, divmod(row, layer.w2_weight.shape[1])
        feature, column = column, column % own
    if feature // own != rank:
        return None
    index = row * weight.shape[2] + column
    if weight.is_cpu:
        isa = layer.quant_method.moe_kernel.fused_experts.isa
        index = int(packed_places(weight.shape[1:], weight.dtype, isa)[index])
    return float(weight[expert].flatten()[index])
