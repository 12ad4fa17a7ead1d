"""DeepSeek-V3 (arXiv 2412.19437): latent attention, a few dense layers, and then experts.

Layers for multi-token prediction follow those in the files. They are not loaded, and exports carry
them on.
"""

import math
from dataclasses import replace

from grpojax.errors import Refusal
from grpojax.models.blocks.attention import Attention
from grpojax.models.blocks.block import Norms
from grpojax.models.blocks.latent_attention import LatentAttention
from grpojax.models.blocks.mixture import Mixture
from grpojax.models.blocks.mlp import GatedMlp
from grpojax.models.blocks.sigmoid_router import SigmoidRouter
from grpojax.models.ops.rope import Rope, Ropes, read_rope, rope_settings
from grpojax.models.spec import ExpertSizes, HubConfig, Spec
from grpojax.models.stacks import stages_of

_DEFAULTS = {
    "q_lora_rank": 1536,
    "first_k_dense_replace": 3,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
}
_ROUTER = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}


def read(config: HubConfig) -> Spec:
    """Read a config."""
    config = {**_DEFAULTS, **config}
    rotary, heads = config["qk_rope_head_dim"], config["num_attention_heads"]
    size, biased = config["qk_nope_head_dim"] + rotary, bool(config.get("attention_bias"))
    if config["v_head_dim"] > size:
        raise Refusal("config.json: a v_head_dim above the size of the keys is not implemented.")
    rope = rope_settings(config)
    growth = 0.1 * (rope.get("mscale_all_dim") or 0) * math.log(max(rope.get("factor") or 1, 1))
    attention = LatentAttention(
        size,
        biased,
        biased,
        scale=(1 + growth) ** 2 * size**-0.5,
        heads=heads,
        query_rank=config["q_lora_rank"],
        kv_rank=config["kv_lora_rank"],
        rotary=rotary,
        value_size=config["v_head_dim"],
        interleaved=bool(config.get("rope_interleave", True)),
    )
    expanded = {**config, "head_dim": size, "num_key_value_heads": heads}
    spec = around(expanded, attention, read_rope({**config, "head_dim": rotary}))
    unusual = {"attention_bias": biased, "rope_interleave": not attention.interleaved}
    return replace(spec, ignored_by_vllm=(*spec.ignored_by_vllm, *filter(unusual.get, unusual)))


def around(config: HubConfig, attention: Attention, rope: Rope) -> Spec:
    """Read all but the attention."""
    layers, groups, best = (config[key] for key in ("num_hidden_layers", "n_group", "topk_group"))
    keys = "n_routed_experts", "num_experts_per_tok", "moe_intermediate_size"
    experts, dense = ExpertSizes(*(config[key] for key in keys)), config["first_k_dense_replace"]
    each, rest = divmod(experts.count, groups)
    if rest or each < 2 or best > groups or best * each < experts.choices:
        raise Refusal(
            "config.json: n_group must divide n_routed_experts into groups of at least two, and "
            "topk_group of those must hold num_experts_per_tok."
        )
    if dense >= layers:
        raise Refusal("config.json: first_k_dense_replace leaves no layer with experts.")
    renormalized = bool(config.get("norm_topk_prob", True))
    size = experts.size * (config.get("n_shared_experts", 1) or 0)
    mixture = Mixture(
        SigmoidRouter(groups, best, renormalized, config["routed_scaling_factor"]),
        shared=GatedMlp(norms=Norms(None), path="mlp.shared_experts", size=size) if size else None,
    )
    further = config.get("num_nextn_predict_layers", config.get("num_mtp_layers")) or 1
    runs = [(attention, GatedMlp())] * dense, [(attention, mixture)] * (layers - dense)
    return replace(
        Spec.of(config, (), ropes=Ropes.of([rope] * layers)),
        stages=stages_of(*runs),
        experts=experts,
        unused=tuple(f"model.layers.{n}." for n in range(layers, layers + further)),
        ignored_by_vllm=("tie_word_embeddings",) if config.get("tie_word_embeddings") else (),
        said_to_vllm=(*_ROUTER.items(), ("first_k_dense_replace", dense)),
    )
