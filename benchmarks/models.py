"""The shapes of real models, as `config.json` gives them."""

import json
from pathlib import Path
from typing import Any

_FIELDS = (
    *("model_type", "num_hidden_layers", "hidden_size", "intermediate_size"),
    *("num_attention_heads", "num_key_value_heads", "vocab_size", "tie_word_embeddings"),
)
MODELS: dict[str, dict[str, Any]] = {
    name: dict(zip(_FIELDS, values, strict=True), max_position_embeddings=32768)
    for name, values in {
        "HuggingFaceTB/SmolLM2-135M-Instruct": ("llama", 30, 576, 1536, 9, 3, 49152, True),
        "Qwen/Qwen2.5-0.5B-Instruct": ("qwen2", 24, 896, 4864, 14, 2, 151936, True),
        "Qwen/Qwen2.5-1.5B-Instruct": ("qwen2", 28, 1536, 8960, 12, 2, 151936, True),
        "Qwen/Qwen3-0.6B": ("qwen3", 28, 1024, 3072, 16, 8, 151936, True),
        "Qwen/Qwen3-1.7B": ("qwen3", 28, 2048, 6144, 16, 8, 151936, True),
        "Qwen/Qwen3-4B": ("qwen3", 36, 2560, 9728, 32, 8, 151936, True),
        "Qwen/Qwen3-8B": ("qwen3", 36, 4096, 12288, 32, 8, 151936, False),
        "ByteDance/Ouro-1.4B": ("ouro", 24, 2048, 5632, 16, 16, 49152, False),
    }.items()
}
MODELS["Qwen/Qwen3-32B"] = MODELS["Qwen/Qwen3-8B"] | {
    "num_hidden_layers": 64,
    "hidden_size": 5120,
    "intermediate_size": 25600,
    "num_attention_heads": 64,
    "head_dim": 128,
}
MODELS["Qwen/Qwen3-30B-A3B"] = MODELS["Qwen/Qwen3-8B"] | {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
MODELS["openai/gpt-oss-20b"] = {
    **dict(zip(_FIELDS, ("gpt_oss", 24, 2880, 2880, 64, 8, 201088, False), strict=True)),
    "num_local_experts": 32,
    "max_position_embeddings": 131072,
    "quantization_config": {"quant_method": "mxfp4"},
}
MODELS["Qwen/Qwen3.5-9B"] = {
    "model_type": "qwen3_5",
    "text_config": MODELS["Qwen/Qwen3-8B"]
    | {"num_hidden_layers": 32, "num_attention_heads": 16, "num_key_value_heads": 4}
    | {"vocab_size": 248320, "head_dim": 256},
    "vision_config": {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16},
}
MODELS["HuggingFaceTB/SmolVLM-256M-Instruct"] = {
    "model_type": "idefics3",
    "scale_factor": 4,
    "text_config": MODELS["HuggingFaceTB/SmolLM2-135M-Instruct"]
    | {"vocab_size": 49280, "tie_word_embeddings": False},
    "vision_config": {"hidden_size": 768, "num_attention_heads": 12}
    | {"image_size": 512, "patch_size": 16},
}
MODELS["zai-org/GLM-4.7-Flash"] = MODELS["Qwen/Qwen3-8B"] | {
    "model_type": "glm4_moe_lite",
    "num_hidden_layers": 47,
    "hidden_size": 2048,
    "intermediate_size": 10240,
    "num_attention_heads": 20,
    "num_key_value_heads": 20,
    "vocab_size": 154880,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1536,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
}
MODELS["moonshotai/Moonlight-16B-A3B"] = MODELS["zai-org/GLM-4.7-Flash"] | {
    "model_type": "deepseek_v3",
    "num_hidden_layers": 27,
    "intermediate_size": 11264,
    "first_k_dense_replace": 1,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "vocab_size": 163840,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1408,
    "n_shared_experts": 2,
    "n_group": 1,
    "topk_group": 1,
    "q_lora_rank": None,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
}
MODELS["google/gemma-4-E4B-it"] = MODELS["Qwen/Qwen3-4B"] | {
    "model_type": "gemma4_text",
    "num_hidden_layers": 42,
    "intermediate_size": 10240,
    "num_kv_shared_layers": 18,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 262144,
    "final_logit_softcapping": 30.0,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": 1e6,
            "partial_rotary_factor": 0.25,
        },
    },
}


def stand_in(name: str, folder: Path) -> Path:
    """Write a model's `config.json` into a folder of its name. A memory plan needs no more."""
    (place := folder / Path(name).name).mkdir(exist_ok=True)
    (place / "config.json").write_text(json.dumps(MODELS[name]))
    return place
