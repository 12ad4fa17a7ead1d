"""Real models' shapes, and the update compiled on them without any weight."""

import jax
import numpy as np

from grpojax.config.loading import load
from grpojax.learner.logprobs import Scorer
from grpojax.learner.objective import Objective, Targets
from grpojax.learner.packing import Shapes, lay_out
from grpojax.learner.programs import Programs
from grpojax.models.sharding import from_host, make_mesh, shardings
from grpojax.models.spec import read_spec
from grpojax.training.hardware import architecture_of

_FIELDS = (
    "model_type",
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "tie_word_embeddings",
)
MODELS = {
    name: dict(zip(_FIELDS, values, strict=True), max_position_embeddings=32768)
    for name, values in {
        "HuggingFaceTB/SmolLM2-135M-Instruct": ("llama", 30, 576, 1536, 9, 3, 49152, True),
        "Qwen/Qwen2.5-0.5B-Instruct": ("qwen2", 24, 896, 4864, 14, 2, 151936, True),
        "Qwen/Qwen2.5-1.5B-Instruct": ("qwen2", 28, 1536, 8960, 12, 2, 151936, True),
        "Qwen/Qwen3-8B": ("qwen3", 36, 4096, 12288, 32, 8, 151936, False),
        "ByteDance/Ouro-1.4B": ("ouro", 24, 2048, 5632, 16, 16, 49152, False),
    }.items()
}


def config_for(**overrides):
    base = {
        "model": {"name": "m", "dtype": "float32"},
        "data": {"train": "d"},
        "algorithm": {"importance_cap": 2.0},
    }
    return load(base, {key.replace("__", "."): value for key, value in overrides.items()})


def trace_update(model, config, mesh, tokens, rematerialize=True, kernel=None):
    architecture = architecture_of(config, read_spec(model, config.model.loops), on_cpus=not kernel)
    devices = make_mesh(*mesh)
    scorer = Scorer(architecture, devices, 1.0, kernel, rematerialize)
    trainable, frozen, places = {}, {}, shardings(architecture, devices)
    for name, tensor in architecture.tensors().items():
        (trainable if tensor.trainable else frozen)[name] = jax.ShapeDtypeStruct(
            tensor.shape, tensor.dtype, sharding=places[name]
        )
    batch = lay_out([], tokens, Shapes(mesh[0], (tokens,), tokens if kernel else None))
    targets = Targets(batch.used, *[np.zeros(batch.used.shape, np.float32)] * 3)
    inputs = jax.tree.map(lambda array: from_host(array, devices, "rows"), (batch, targets))
    program = Programs(scorer, Objective(config.algorithm), config.train).accumulate
    return program.trace(trainable, trainable, frozen, *inputs, 0.0)


def compiled_bytes(traced):
    """Give a device's bytes for the update with Adam's moments, and its temporaries."""
    found = traced.lower().compile().memory_analysis()
    moments = 2 * found.alias_size_in_bytes
    total = found.argument_size_in_bytes + found.temp_size_in_bytes + found.output_size_in_bytes
    return total - found.alias_size_in_bytes + moments, found.temp_size_in_bytes
