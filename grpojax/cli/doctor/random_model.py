"""A random model of any family and size, made with NumPy alone and no download."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE

from grpojax.models.blocks.block import Norm
from grpojax.models.families import read_spec
from grpojax.models.spec import HubConfig, Spec, text_config
from grpojax.models.storage import cut_up, layout_of
from grpojax.models.tensors import Architecture, Tensor

_DRAWS = 1_000_003
"""Larger tensors repeat so many values, which is much faster than drawing them all."""
_CLASSES = {
    "deepseek_v3": "DeepseekV3",
    "gemma3_text": "Gemma3",
    "gemma4_text": "Gemma4",
    "glm4_moe": "Glm4Moe",
    "glm4_moe_lite": "Glm4MoeLite",
    "gpt_oss": "GptOss",
    "granitemoe": "GraniteMoe",
    "qwen3_moe": "Qwen3Moe",
    "qwen3_5_text": "Qwen3_5",
    "qwen3_5_moe_text": "Qwen3_5Moe",
    "smollm3": "SmolLM3",
}
"""transformers' names, where they are not the `model_type` with a capital."""


def config_of(family: str = "qwen3", hidden: int = 64, layers: int = 2) -> dict[str, Any]:
    """Describe a small model."""
    return {
        "model_type": family,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": 3 * hidden,
        "num_attention_heads": max(hidden // 64, 2),
        "num_key_value_heads": max(hidden // 128, 1),
        "head_dim": 64,
        "vocab_size": 320,
        "max_position_embeddings": 4096,
    }


def small_version(config: HubConfig, ways: int = 1) -> dict[str, Any]:
    """Shrink a model that is to be split among `ways` devices, and keep what chooses its kernels.

    Heads keep their size and their ratios, and each kind of layer stays. Qwen3-8B, with 36 layers,
    32 + 8 heads and 4,096 features, becomes 2 layers with 8 + 2 heads and 1,024 features.
    """
    spec, small = read_spec(config), dict(text_config(config))
    small.pop("quantization_config", None)
    fewer = spec.fewest_kv_heads // math.gcd(spec.fewest_kv_heads, 2 * ways)
    features = 128 * ways
    small |= {
        "vocab_size": 320,
        "hidden_size": spec.hidden // fewer,
        "num_attention_heads": spec.heads // fewer,
        "num_key_value_heads": spec.kv_heads // fewer,
        "intermediate_size": features,
    }
    small |= {"hidden_size": 2 * features} if spec.latent else {"head_dim": spec.head_size}
    if spec.layer_input:
        small["vocab_size_per_layer_input"] = small["vocab_size"]
    if spec.experts:
        small["hidden_size"] += -small["hidden_size"] % 32  # For the experts of vLLM's CPU build.
        in_a_group = ways * math.ceil(2 * spec.experts.choices / ways)
        count = min(spec.experts.count, small.get("n_group", 1) * in_a_group)
        small |= dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], count)
        small |= {"moe_intermediate_size": features, "shared_expert_intermediate_size": features}
    if delta := spec.delta_net:
        fewer = delta.key_heads // math.gcd(delta.key_heads, 2 * ways)
        small["linear_num_key_heads"] = delta.key_heads // fewer
        small["linear_num_value_heads"] = delta.value_heads // fewer
    return small | _few_layers(spec, small, spec.kv_heads // small["num_key_value_heads"])


def _few_layers(spec: Spec, config: HubConfig, fewer: int) -> dict[str, Any]:
    """Keep one layer of each stack or, of a single stack, enough for each window and rope."""
    kinds = list(zip(spec.windows, spec.ropes.of_layers, strict=True))
    each = max(2, 1 + max(map(kinds.index, kinds))) if len(spec.stacks) == 1 else 1
    kept = {n: stack for stack in spec.stacks for n in stack.layers[:each]}
    few: dict[str, Any] = {"num_hidden_layers": len(kept)}
    for by_layer in ("layer_types", "no_rope_layers", "mlp_layer_types"):
        if config.get(by_layer):
            few[by_layer] = [config[by_layer][n] for n in kept]
    if spec.experts and len(spec.stages) > 1:
        few["first_k_dense_replace"] = 1
    if spec.family.startswith("gemma4"):
        blocks = list(filter(None, (stack.attention for stack in kept.values())))
        few["num_kv_shared_layers"] = sum(block.reuses for block in blocks)
        few["per_layer_config"] = {
            str(n): {"head_dim": one.head_size, "num_key_value_heads": one.kv_heads // fewer}
            for n, one in enumerate(blocks)
            if one.kv_heads
        }
    return few


def save(folder: Path, config: HubConfig, dtype: str = "float32", seed: int = 0) -> Path:
    """Write a model whose first tokens are bytes, with id 256 as its EOS.

    Of a config with a vision tower, only the text model is written.
    """
    folder.mkdir(parents=True, exist_ok=True)
    config = {key: value for key, value in text_config(config).items() if key != "torch_dtype"}
    name = _CLASSES.get(config["model_type"], config["model_type"].capitalize())
    config |= {"architectures": [f"{name}ForCausalLM"], "dtype": dtype}
    config |= {"eos_token_id": 256, "bos_token_id": None, "pad_token_id": None}
    (folder / "config.json").write_text(json.dumps(config))
    weights = _weights(read_spec(config), dtype, seed)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    _save_tokenizer(folder)
    return folder


def _weights(spec: Spec, dtype: str, seed: int) -> dict[str, np.ndarray]:
    """All layers' tensors of one name are views of one array, so a model takes a layer's memory."""
    architecture, draws = Architecture(spec), np.random.default_rng(seed)
    layout, noise = layout_of(architecture, stored=()), draws.standard_normal(_DRAWS, np.float32)
    weights: dict[str, np.ndarray] = {}
    for name, tensor in architecture.tensors.items():
        mean, deviation = _distribution(spec, name, tensor)
        size = math.prod(tensor.public_shape)
        values = np.resize((mean + deviation * noise).astype(dtype), size + _DRAWS)
        for public in tensor.public:
            own = values[draws.integers(_DRAWS) :][:size].reshape(tensor.public_shape)
            weights.update(cut_up(own, layout[public]))
    return weights


def _distribution(spec: Spec, name: str, tensor: Tensor) -> tuple[float, float]:
    """Give a mean and a deviation under which hidden states and logits have a size of about 1."""
    if tensor.role == "embedding":
        return 0, spec.hidden**-0.5 / spec.embedding_scale
    if tensor.role == "norm":
        gain = 1.0
        if spec.family == "gemma4_text" and "q_norm" in name:  # Nothing else scales its scores.
            gain = tensor.shape[-1] ** -0.5
        if name == "norm.weight":
            gain = spec.logit_divisor * (spec.embedding_scale if spec.tied else 1)
        part = spec.parts().get(tensor.part or "")
        is_plain = isinstance(part, Norm) and part.plain
        return gain - (0 if is_plain else spec.norm_offset), 0.05 * gain
    if name.endswith("layer_scalar"):
        return 1, 0.05
    if name.endswith("dt_bias"):  # A recurrent state then lasts for tens of tokens.
        return -4, 1
    if len(tensor.public_shape) == 1:
        return 0, 0.05
    return 0, tensor.public_shape[1] ** -0.5


def _save_tokenizer(folder: Path) -> None:
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(BPE({letter: index for index, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<eos>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<eos>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
