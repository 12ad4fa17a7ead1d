"""A random Qwen3 or Ouro of any size, made with NumPy alone and no download."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE

from grpojax.models.families import read_spec
from grpojax.models.tensors import Architecture

_DRAWS = 1_000_003
"""Larger tensors repeat so many values, which is much faster than drawing them all."""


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


def save(folder: Path, config: dict[str, Any], dtype: str = "float32") -> Path:
    """Write a model whose first tokens are bytes, with id 256 as its EOS."""
    folder.mkdir(parents=True, exist_ok=True)
    spec, name = read_spec(config), f"{config['model_type'].capitalize()}ForCausalLM"
    config = config | {"architectures": [name], "eos_token_id": 256, "dtype": dtype}
    (folder / "config.json").write_text(json.dumps(config))
    draws, tensors = np.random.default_rng(0), {}
    noise = draws.normal(0, spec.hidden**-0.5, _DRAWS).astype(dtype)
    for tensor in Architecture(spec).tensors.values():
        for public in tensor.public:
            values = np.resize(np.roll(noise, draws.integers(_DRAWS)), tensor.public_shape)
            tensors[public] = (values + 1).astype(dtype) if tensor.role == "norm" else values
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(BPE({letter: index for index, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<eos>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<eos>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
