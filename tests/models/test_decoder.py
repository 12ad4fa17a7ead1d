import json
import math
import shutil

import numpy as np
import pytest

from grpojax.errors import Refusal
from grpojax.models.families import read_spec
from grpojax.models.folder import find
from grpojax.models.tensors import Architecture
from tests import naive, tiny
from tests.parts import make_groups, make_learner, open_model, pairs_of, score

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64}
PAIRS = pairs_of(make_groups(prompt_lengths=(5, 150, 17)))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"shard": "50KB", "attention_bias": True, "mlp_bias": True}),
        ("llama", {"tie_word_embeddings": True, "rope_parameters": {"rope_theta": 5e5, **LLAMA3}}),
        ("mistral", {"sliding_window": 9}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
        ("qwen2", {"rope_parameters": {"rope_theta": 1e4, "rope_type": "linear", "factor": 2.0}}),
        ("qwen3", {"rope_parameters": {"rope_theta": 1e6, **YARN}}),
    ],
)
def test_log_probabilities_match_transformers(models, family, settings):
    folder = models(family, **settings)
    np.testing.assert_allclose(
        score(make_learner(folder), PAIRS),
        naive.logprobs(naive.load(folder), PAIRS),
        atol=1e-4,
        rtol=0,
    )


def test_the_older_spelling_of_rope_gives_the_same_model(models, tmp_path):
    folder = models("qwen3", rope_parameters={"rope_theta": 1e6, **YARN})
    older = shutil.copytree(folder, tmp_path / "older")
    scaling = {"type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64}
    tiny.edit_config(older, rope_parameters=None, rope_theta=1e6, rope_scaling=scaling)
    assert open_model(older)[1] == open_model(folder)[1]


@pytest.mark.parametrize("loops", [1, 2, 4])
def test_ouro_matches_its_description(models, loops):
    found = score(make_learner(models("ouro"), model__loops=loops), PAIRS)
    np.testing.assert_allclose(
        found, naive.logprobs(naive.Ouro(models("ouro"), loops), PAIRS), atol=1e-4, rtol=0
    )


@pytest.mark.slow
def test_the_real_smollm2_matches_transformers():
    from transformers import AutoTokenizer

    folder = find(tiny.SMOLLM, tiny.SMOLLM_REVISION, "model.name", weights=True)
    encode = AutoTokenizer.from_pretrained(folder).encode
    pairs = [
        (encode("What is 32 + 43? Think first."), encode(text))
        for text in (" It is 75.", " Paris, I think")
    ]
    found = score(make_learner(folder, tokens=64), pairs)
    np.testing.assert_allclose(found, naive.logprobs(naive.load(folder), pairs), atol=1e-3, rtol=0)


def test_the_ouro_1_4b_config_gives_its_published_size():
    config = {
        "model_type": "ouro",
        "num_hidden_layers": 24,
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_attention_heads": 16,
        "head_dim": 128,
        "vocab_size": 49152,
        "max_position_embeddings": 65536,
    }
    tensors = Architecture(read_spec(config)).tensors
    assert sum(len(tensor.public) for tensor in tensors.values()) == 269
    assert sum(math.prod(tensor.shape) for tensor in tensors.values()) == 1_434_652_673


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"model_type": "ouro", "early_exit_threshold": 0.5}, "early_exit_threshold"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"num_hidden_layers": 3}, "lack the tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "hold model.layers.1"),
        ({"intermediate_size": 64}, r"shape \(128, 64\)"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(models, tmp_path, change, named):
    folder = shutil.copytree(models(), tmp_path / "model")
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | change)
    )
    with pytest.raises(Refusal, match=named):
        open_model(folder)
