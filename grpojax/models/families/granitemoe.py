"""Granite 3 with experts. A softmax over the chosen logits is a renormalized one over all."""

from dataclasses import replace

from grpojax.models.blocks.mixture import Mixture, SoftmaxRouter
from grpojax.models.families import granite
from grpojax.models.spec import ExpertSizes, HubConfig, Spec

_ON_DISK = (
    ("router.weight", "router.layer.weight"),
    ("experts.gate_up_proj", "input_linear.weight"),
    ("experts.down_proj", "output_linear.weight"),
)


def read(config: HubConfig) -> Spec:
    """Read a config."""
    mixture = Mixture(SoftmaxRouter("block_sparse_moe.router"), "block_sparse_moe.experts")
    counts = config.get("num_local_experts", 8), config.get("num_experts_per_tok", 2)
    experts = ExpertSizes(*counts, config["intermediate_size"])
    return replace(granite.around(config, mixture), mlp=0, experts=experts, spellings=_ON_DISK)
