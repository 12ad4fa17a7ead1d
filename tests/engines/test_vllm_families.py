"""The newer families on real vLLM: each trains in full, so that every tensor is read back."""

from dataclasses import replace

import pytest

from grpojax.rollout import launching
from tests.families import SETTINGS, model_of
from tests.tiny import Job

pytestmark = [pytest.mark.slow, pytest.mark.vllm]

UNBIASED = {"attention_bias": False}
DELTA = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4}
FOR_VLLM = {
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


@pytest.fixture(autouse=True)
def without_torchvision(request, tmp_path, monkeypatch):
    def launch(*fields, make=launching.Launch):
        made = make(*fields)
        return replace(made, environment=made.environment | {"PYTHONPATH": str(tmp_path)})

    if "3_5" in request.node.name:
        (tmp_path / "sitecustomize.py").write_text(NO_TORCHVISION)
        monkeypatch.setattr(launching, "Launch", launch)


ADAPTERS = {"model__lora": {"rank": 4}, "train__learning_rate": 1e-2}
CASES = [(family, keys) for family in SETTINGS for keys in ({}, ADAPTERS)]
CASES += [
    ("qwen3_5_moe_text", {"rollout__tensor_parallel": 2}),
    ("qwen3_moe", {"rollout__tensor_parallel": 2}),
]


@pytest.mark.parametrize(
    ("family", "keys"),
    CASES,
    ids=lambda value: value if isinstance(value, str) else str(len(value)),
)
def test_vllm_samples_the_learners_policy(family, keys, models, tmp_path, vllm):
    job = Job(model_of(models, family, **FOR_VLLM.get(family, {})), tmp_path)
    dtype, bound = ("bfloat16", 0.03) if "3_5" in family else ("float32", 1e-4)
    metrics = job.train(
        model__dtype=dtype, train__steps=2, rollout__max_restarts=0, **keys, **vllm
    ).metrics
    assert max(record["sampling/logprob_gap"] for record in metrics) < bound
