"""gpt-oss (arXiv 2508.10925): attention with sinks, and experts with biases in every layer."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp

from grpojax.models.blocks.attention import Attention
from grpojax.models.blocks.block import Context, Modules, Parts, Values
from grpojax.models.blocks.mixture import Mixture, SoftmaxRouter
from grpojax.models.ops.rope import rope_settings
from grpojax.models.spec import ExpertSizes, HubConfig, Spec, layer_kinds, windows_of

_FIXED_IN_VLLM = {
    "attention_bias": True,
    "rms_norm_eps": 1e-5,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
    "tie_word_embeddings": False,
}
_DEFAULTS = _FIXED_IN_VLLM | {
    "head_dim": 64,
    "num_key_value_heads": 8,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "rope_theta": 150_000.0,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
}


@dataclass(frozen=True)
class _AttentionWithSinks(Attention):
    """Each head has a learned score that takes its share of every softmax, and adds nothing."""

    def parts(self) -> Parts:
        return super().parts() | {"self_attn.sinks": Values(("head_count",))}

    def __call__(self, modules: Modules, h_RTD: jax.Array, context: Context) -> jax.Array:
        def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
            sinks = jnp.broadcast_to(modules["self_attn.sinks"]()[:, None], (*q.shape[:3], 1))
            return context.attend(q, k, v, sinks)

        return super().__call__(modules, h_RTD, context._replace(attend=attend))


@dataclass(frozen=True)
class _ClampedSwiglu:
    """(up + 1) × gate × sigmoid(alpha × gate). The two take turns along the features."""

    alpha: float
    limit: float

    def __call__(self, h: jax.Array) -> jax.Array:
        gate, up = jnp.unstack(h.reshape(*h.shape[:-1], -1, 2), axis=-1)
        gate, up = jnp.minimum(gate, self.limit), jnp.clip(up, -self.limit, self.limit)
        return (up + 1) * gate * jax.nn.sigmoid(self.alpha * gate)


def read(config: HubConfig) -> Spec:
    """Read a config."""
    config = {**_DEFAULTS, **config}
    biased, kinds = bool(config["attention_bias"]), layer_kinds(config, "sliding_attention", 2)
    activation = _ClampedSwiglu(config["swiglu_alpha"], config["swiglu_limit"])
    blocks = (
        _AttentionWithSinks(config["head_dim"], biased, biased),
        Mixture(SoftmaxRouter("mlp.router", bias=True), activation=activation, bias=True),
    )
    count = config.get("num_experts") or config["num_local_experts"]
    sizes = count, config["num_experts_per_tok"], config["intermediate_size"]
    ignored = [name for name, value in _FIXED_IN_VLLM.items() if config[name] != value]
    if kinds != layer_kinds({**config, "layer_types": None}, "sliding_attention", 2):
        ignored.append("layer_types")
    rope = rope_settings(config)
    ignored += [name for name in ("attention_factor", "mscale_all_dim") if rope.get(name)]
    if rope.get("rope_type", rope.get("type")) != "yarn":
        ignored.append("rope_type")
    return replace(
        Spec.of(config, blocks, windows_of(config, kinds)),
        mlp=0,
        experts=ExpertSizes(*sizes, transposed=True),
        ignored_by_vllm=tuple(ignored),
    )
