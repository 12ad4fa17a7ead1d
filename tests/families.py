"""Settings for a small model of each newer family, with as many as possible off their defaults."""

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
_BY_KIND = {
    "num_hidden_layers": 3,
    "attention_bias": True,
    "rms_norm_eps": 1e-3,
    "sliding_window": 9,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
        "full_attention": {"rope_theta": 7e3, **YARN},
    },
}
_GRANITE = {
    "attention_bias": True,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.3,
    "logits_scaling": 1.7,
    "tie_word_embeddings": True,
}
_DELTA = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "attention_bias": True,
    "rms_norm_eps": 1e-3,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 300.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
_ROUTED = {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "n_shared_experts": 3,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.7,
    "attention_bias": True,
    "rms_norm_eps": 1e-3,
}
_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 24,
    "head_dim": 8,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 20,
    "v_head_dim": 12,
}
SETTINGS = {
    "deepseek_v3": _ROUTED
    | _LATENT
    | {
        "q_lora_rank": 40,
        "rope_parameters": {"rope_theta": 7e3, "mscale": 0.7, "mscale_all_dim": 1.3, **YARN},
    },
    "glm4_moe": _ROUTED
    | {
        "num_hidden_layers": 4,
        "first_k_dense_replace": 2,
        "use_qk_norm": True,
        "norm_topk_prob": False,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_theta": 300.0, "partial_rotary_factor": 0.25, **YARN},
    },
    "glm4_moe_lite": _ROUTED | _LATENT | {"q_lora_rank": None, "rope_interleave": False},
    "gemma4_text": _BY_KIND
    | {
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention", "full_attention"] * 3,
        "num_key_value_heads": 4,
        "global_head_dim": 64,
        "num_global_key_value_heads": 2,
        "attention_k_eq_v": True,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 16,
        "vocab_size_per_layer_input": 64,
        "final_logit_softcapping": 2.5,
        "tie_word_embeddings": False,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
            "full_attention": {
                "rope_type": "proportional",
                "rope_theta": 7e3,
                "partial_rotary_factor": 0.375,
            },
        },
    },
    "gemma3_text": _BY_KIND | {"query_pre_attn_scalar": 11, "tie_word_embeddings": False},
    "olmo3": _BY_KIND,
    "smollm3": {
        "attention_bias": True,
        "mlp_bias": True,
        "no_rope_layers": [0, 1],
        "use_sliding_window": True,
        "sliding_window": 9,
        "bos_token_id": 1,
    },
    "granite": _GRANITE | {"mlp_bias": True},
    "granitemoe": _GRANITE | {"num_local_experts": 8, "num_experts_per_tok": 3},
    "qwen3_moe": _EXPERTS
    | {"attention_bias": True, "use_sliding_window": True, "sliding_window": 9},
    "gpt_oss": {
        "num_hidden_layers": 3,
        "layer_types": ["full_attention", "sliding_attention", "sliding_attention"],
        "sliding_window": 9,
        "intermediate_size": 64,
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "rms_norm_eps": 1e-3,
        "swiglu_alpha": 1.3,
        "swiglu_limit": 0.9,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_theta": 7e3, "truncate": False, "beta_fast": 2.0, **YARN},
    },
    "qwen3_5_text": _DELTA
    | {
        "num_hidden_layers": 6,
        "layer_types": ["linear_attention", "linear_attention", "full_attention"] * 2,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 12,
        "linear_conv_kernel_dim": 3,
        "tie_word_embeddings": True,
    },
    "qwen3_5_moe_text": _DELTA | _EXPERTS | {"shared_expert_intermediate_size": 96},
}
UNBIASED = {"attention_bias": False}
DELTA = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4}
_LATENT_ON_CPUS = UNBIASED | {
    "kv_lora_rank": 512,
    "head_dim": 64,
    "qk_rope_head_dim": 64,
    "rope_interleave": True,
    "rms_norm_eps": 1e-6,
    "moe_intermediate_size": 64,
}
FOR_VLLM = {
    "deepseek_v3": _LATENT_ON_CPUS,
    "glm4_moe_lite": _LATENT_ON_CPUS,
    "glm4_moe": {"moe_intermediate_size": 64, "tie_word_embeddings": False},
    "qwen2": {"hidden_size": 128},
    "gpt_oss": {
        "layer_types": None,
        "rms_norm_eps": 1e-5,
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
        "tie_word_embeddings": False,
        "rope_parameters": {
            "rope_theta": 7e3,
            "beta_fast": 2.0,
            "beta_slow": 0.5,
            "truncate": False,
            **YARN,
        },
    },
    "granitemoe": UNBIASED | {"hidden_size": 128},
    "qwen3_moe": UNBIASED | {"use_sliding_window": False, "moe_intermediate_size": 64},
    "qwen3_5_text": UNBIASED | DELTA,
    "qwen3_5_moe_text": UNBIASED | DELTA | {"moe_intermediate_size": 64},
}
# vLLM's Qwen3.5 imports torchvision for its tower, and PyPI has no build of that for CPU torch.
NO_TORCHVISION = """
import sys, importlib.machinery, unittest.mock
inner = [f".transforms{name}" for name in ("", ".functional", ".v2", ".v2.functional")]
for name in ("", ".io", *inner):
    name = "torchvision" + name
    spec = importlib.machinery.ModuleSpec(name, None)
    sys.modules[name] = unittest.mock.MagicMock(__spec__=spec, __version__="0.28")
"""


def with_torchvision(python, folder):
    """Give an interpreter in which those imports succeed."""
    (folder / "site").mkdir()
    (folder / "site/sitecustomize.py").write_text(NO_TORCHVISION)
    (program := folder / "site/python").write_text(
        f'#!/bin/sh\nPYTHONPATH="{folder}/site:$PYTHONPATH" exec "{python}" "$@"\n'
    )
    program.chmod(0o755)
    return str(program)


def model_of(models, family, **changes):
    return models(family, **SETTINGS[family] | changes)
