"""What only a GPU can show. Apart from the vLLM tests, these need no network and no PyTorch."""

import importlib.util
import os

import jax
import numpy as np
import pytest

from benchmarks import cuda_graphs, random_model
from grpojax.models.fused_attention import choose_kernel, kernel_error
from tests.parts import by_name, make_groups, make_learner, open_model
from tests.tiny import Job, finish

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return random_model.save(tmp_path_factory.mktemp("model"), hidden=256)


@pytest.fixture
def gpu_vllm():
    python = os.environ.get("GRPOJAX_VLLM_PYTHON")
    if not (python or importlib.util.find_spec("vllm")):
        pytest.skip("vLLM is not installed, and GRPOJAX_VLLM_PYTHON is not set")
    return python


def distance(one, other):
    one, other = (
        np.concatenate([x.ravel() for x in by_name(learner.arrays["adam"]["mu"]).values()])
        for learner in (one, other)
    )
    return float(np.linalg.norm(one - other) / np.linalg.norm(other))


def test_cudnn_attention_passes_its_start_up_check(model, record_property):
    spec = open_model(model)[1].spec
    record_property("relative error", kernel_error(spec, "cudnn"))
    assert choose_kernel(spec, "bfloat16") == "cudnn"


def test_the_fused_bfloat16_gradient_is_near_the_float32_one(model, record_property):
    fused, plain = make_learner(model, kernel="cudnn", model__dtype="bfloat16"), make_learner(model)
    for learner in (fused, plain):
        learner.update(make_groups(), 1e-3)
    record_property("relative error", distance(fused, plain))
    assert distance(fused, plain) < 0.05


def test_all_gpus_together_match_one(model, record_property):
    if jax.device_count() == 1:
        pytest.skip("there is one GPU")
    learners = make_learner(model, (jax.device_count(), 1)), make_learner(model)
    for learner in learners:
        learner.update(make_groups(), 1e-3)
    record_property("relative error", distance(*learners))
    assert distance(*learners) < 1e-4


def assert_resumes_exactly(job, record_property, limit, *words):
    for name, last in (("other", 3), ("run", 2), ("run", 3)):
        finish(
            job.start(
                name,
                "run.deterministic=true",
                "rewards=[benchmarks.job:noise]",
                f"run.stop_after={last}",
                *words,
            )
        )
    gap = max(record["sampling/logprob_gap"] for record in job.run().records("metrics.jsonl"))
    record_property("log-probability gap", gap)
    assert gap < limit
    assert job.difference() is None


@pytest.mark.parametrize(
    ("words", "limit"),
    [
        ("model.dtype=float32", 1e-3),
        ("model.dtype=bfloat16 model.lora.rank=8 model.quantize=nf4 algorithm.name=ppo", 0.05),
    ],
)
def test_the_jax_engine_agrees_with_the_learner_and_resumes_exactly(
    model, tmp_path, record_property, words, limit
):
    assert_resumes_exactly(Job(model, tmp_path), record_property, limit, *words.split())


@pytest.mark.parametrize(
    "words", ["rollout.layout=auto", "model.lora.rank=8", "rollout.offload=true"]
)
def test_vllm_agrees_with_the_learner_and_resumes_exactly(
    model, tmp_path, record_property, gpu_vllm, words
):
    settings = "model.dtype=bfloat16", "rollout.engine=vllm", f"rollout.python={gpu_vllm or 'null'}"
    assert_resumes_exactly(Job(model, tmp_path), record_property, 0.05, *settings, words)


@pytest.mark.parametrize("loops", [1, 2, 4])
def test_cuda_graphs_equal_eager_decoding(tmp_path, record_property, gpu_vllm, loops):
    lines = list(cuda_graphs.compare(tmp_path, loops, gpu_vllm))
    record_property("result", "; ".join(lines))
    assert len(lines) == 2
