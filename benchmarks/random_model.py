"""A random Qwen3 or Ouro of any size, made with NumPy alone and no download."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE

from grpojax.models.spec import read_spec
from grpojax.models.tensors import Architecture, public_names


def save(folder: Path, family: str = "qwen3", hidden: int = 64, layers: int = 2) -> Path:
    """Write a model whose tokens are bytes, with id 256 as its EOS."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "model_type": family,
        "architectures": [f"{family.capitalize()}ForCausalLM"],
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": 3 * hidden,
        "num_attention_heads": max(hidden // 64, 2),
        "num_key_value_heads": max(hidden // 128, 1),
        "head_dim": 64,
        "vocab_size": 320,
        "max_position_embeddings": 4096,
        "eos_token_id": 256,
    }
    (folder / "config.json").write_text(json.dumps(config))
    draws, tensors = np.random.default_rng(0), {}
    for name, tensor in Architecture(read_spec(config)).tensors().items():
        for public in public_names(name, layers):
            shape = tensor.shape[name.startswith("layers.") :]
            tensors[public] = draws.normal("norm" in name, hidden**-0.5, shape).astype(np.float32)
    save_file(tensors, folder / "model.safetensors")
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(BPE({letter: index for index, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
