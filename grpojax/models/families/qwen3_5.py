"""Qwen3.5, dense or with experts: a few layers of Gated DeltaNet, then one of gated attention.

Most checkpoints wrap it with a vision tower and a head for speculative decoding. Those are not
loaded, and exports carry them on. On text, its three-part positions are plain rotary ones.
"""

from dataclasses import replace

from grpojax.errors import Refusal
from grpojax.models.blocks.attention import Attention
from grpojax.models.blocks.block import Norms
from grpojax.models.blocks.delta_net import DeltaNet
from grpojax.models.blocks.mixture import Mixture
from grpojax.models.blocks.mlp import GatedMlp
from grpojax.models.ops.rope import Ropes, read_rope
from grpojax.models.spec import ExpertSizes, HubConfig, Spec, layer_kinds
from grpojax.models.stacks import stages_of

_DEFAULTS = {
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
_MIXTURE = Mixture(
    shared=GatedMlp(norms=Norms(None), path="mlp.shared_expert"),
    shared_gate="mlp.shared_expert_gate",
)


def read(config: HubConfig) -> Spec:
    """Read the config of the text model."""
    config = {**_DEFAULTS, "partial_rotary_factor": 0.25, **config}
    kinds = layer_kinds(config, "linear_attention", config.get("full_attention_interval", 4))
    period = [*kinds, "full_attention"].index("full_attention") + 1
    repeats, experts = len(kinds) // period, None
    if kinds != kinds[:period] * repeats:
        raise Refusal("config.json: layer_types must repeat one run that ends in full_attention.")
    if "moe" in config["model_type"]:
        counts = config.get("num_experts", 256), config.get("num_experts_per_tok", 8)
        experts = ExpertSizes(*counts, config.get("moe_intermediate_size", 512))
        config["intermediate_size"] = config.get("shared_expert_intermediate_size", 512)
    biased = bool(config.get("attention_bias"))
    mlp = _MIXTURE if experts else GatedMlp()
    attention = Attention(config["head_dim"], biased, biased, qk_norm="head", gated=True)
    delta_net = DeltaNet(*(config[name] for name in _DEFAULTS if name.startswith("linear_")))
    ropes = Ropes.of([read_rope(config, may_be_partial=True)] * repeats)
    return replace(
        Spec.of(config, (attention, mlp), (0,) * repeats, ropes),
        stages=stages_of([*[(delta_net, mlp)] * (period - 1), (attention, mlp)] * repeats),
        experts=experts,
        norm_offset=1.0,
        spellings=(("model.", "model.language_model."),),
        unused=("model.visual.", "mtp."),
        unrounded=("linear_attn.A_log", "linear_attn.norm.weight"),
    )
