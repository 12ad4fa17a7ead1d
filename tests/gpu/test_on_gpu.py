"""What only a GPU can show: the doctor's checks in several settings, and a few more.

None needs a network. Only those of vLLM and of images need PyTorch.
"""

import importlib.util
import os
from dataclasses import replace

import numpy as np
import pytest

from benchmarks import cuda_graphs
from benchmarks.models import MODELS
from grpojax.cli.doctor import checks, random_model
from grpojax.cli.doctor.jobs import Job
from grpojax.config.loading import load
from grpojax.learner.kernels import Target, candidates_for
from grpojax.models.families import read_spec
from grpojax.placement.process import usable_gpus
from tests import tiny
from tests.parts import make_algorithm, make_groups, state_of, train_on

pytestmark = pytest.mark.gpu


@pytest.fixture
def gpu_vllm():
    python = os.environ.get("GRPOJAX_VLLM_PYTHON")
    if not (python or importlib.util.find_spec("vllm")):
        pytest.skip("vLLM is not installed, and GRPOJAX_VLLM_PYTHON is not set")
    return python


def assert_passes(found, record_property, *required):
    found = {check.check: check for check in found}
    for check in found.values():
        record_property(check.check, f"{check.status}: {check.detail}")
    assert [check for check in found.values() if check.status == "failed"] == []
    assert [found[name].status for name in required] == ["ok"] * len(required)


def test_the_kernels_are_right_and_all_gpus_match_one(tmp_path, record_property):
    assert_passes(checks.device_checks(tmp_path), record_property, "attention")


@pytest.mark.parametrize(
    "overrides",
    [
        {"model.dtype": "float32"},
        {"model.lora.rank": 8, "model.quantize": "nf4", "algorithm.name": "ppo"},
        {"rollout.layout": "resident"},
        {"rollout.top_p": 0.9, "rollout.top_k": 32},
        {"rollout.max_staleness": 2, "rollout.slice_tokens": "auto"},
        {"train.rematerialize": "fully"},
        {"train.rematerialize": "offload"},
    ],
    ids=["float32", "PPO in 4 bits", "in a worker", "top-p", "slices", "fully", "offload"],
)
def test_the_jax_engine_agrees_and_resumes_exactly(tmp_path, record_property, overrides):
    found = checks.training_checks(tmp_path, Job.usual({"rollout.engine": "jax"} | overrides))
    assert_passes(found, record_property, "logprob_gap", "resume")


@pytest.mark.parametrize("algorithm", ["sft", "dpo", "reward_model"])
def test_learning_from_rows_resumes_exactly(tmp_path, record_property, algorithm):
    found = checks.training_checks(tmp_path, Job.usual({"algorithm.name": algorithm}))
    assert_passes(found, record_property, "training", "resume")


@pytest.mark.parametrize("deterministic", [False, True], ids=["fastest", "deterministic"])
@pytest.mark.parametrize(
    "model",
    [
        "Qwen/Qwen3-30B-A3B",
        "Qwen/Qwen3.5-9B",
        "google/gemma-4-E4B-it",
        "moonshotai/Moonlight-16B-A3B",
        "openai/gpt-oss-20b",
        "zai-org/GLM-4.7-Flash",
    ],
)
def test_each_kind_of_layer_runs_on_its_kernels(tmp_path, record_property, model, deterministic):
    usual = Job.usual({"rollout.engine": "jax", "run.deterministic": deterministic})
    job = replace(usual, model=MODELS[model])
    found = *checks.device_checks(tmp_path / "devices", job), *checks.training_checks(tmp_path, job)
    assert_passes(found, record_property, "attention", "logprob_gap", "resume")


@pytest.mark.parametrize("is_frozen", [True, False], ids=["frozen", "trained"])
@pytest.mark.parametrize(
    ("family", "dtype"),
    [("idefics3", "bfloat16"), ("qwen3_vl", "bfloat16"), ("qwen3_5", "float32")],
)
def test_images_agree_and_resume_exactly(tmp_path, record_property, family, dtype, is_frozen):
    pytest.importorskip("torch")
    from tests import pictures

    job = pictures.make_job(pictures.write_model(family, tmp_path / "model"), tmp_path)
    job.edit(
        run={"deterministic": True},
        model={"dtype": dtype, "vision": True, "freeze_vision": is_frozen},
        data={"max_prompt_tokens": 256},
    )
    for name, *words in [("run",), ("other", "run.stop_after=2"), ("other",)]:
        tiny.finish(job.start(name, *words))
    gap = max(line["sampling/logprob_gap"] for line in job.run().records("metrics.jsonl"))
    record_property("logprob_gap", f"{gap:.1e}")
    assert gap < (1e-3 if dtype == "float32" else 0.05) and job.difference() is None


@pytest.mark.parametrize(
    "overrides",
    [{}, {"model.lora.rank": 8}, {"rollout.offload": True}, {"model.dtype": "float32"}],
    ids=["full", "LoRA", "offload", "float32"],
)
def test_vllm_takes_turns_and_resumes_exactly(tmp_path, record_property, gpu_vllm, overrides):
    engine = {"rollout.engine": "vllm", "rollout.python": gpu_vllm}
    found = checks.training_checks(tmp_path, Job.usual(engine | overrides))
    assert_passes(found, record_property, "publication", "sleep", "logprob_gap", "resume")


@pytest.mark.parametrize(
    ("model", "overrides"),
    [
        ("Qwen/Qwen2.5-1.5B-Instruct", {}),
        ("Qwen/Qwen3-8B", {"rollout.kv_cache": "fp8"}),
        ("Qwen/Qwen3-30B-A3B", {}),
        ("Qwen/Qwen3.5-9B", {}),
    ],
)
def test_each_kind_of_model_runs_on_vllms_usual_kernels(
    tmp_path, record_property, gpu_vllm, model, overrides
):
    engine = {"rollout.engine": "vllm", "rollout.python": gpu_vllm}
    job = Job(load("gsm8k_qwen_gpu", engine | overrides), MODELS[model])
    found = checks.training_checks(tmp_path, job)
    assert_passes(found, record_property, "publication", "sleep", "logprob_gap", "resume")


@pytest.mark.parametrize("window", [0, 9])
def test_the_fused_bfloat16_gradient_is_near_the_float32_one(tmp_path, record_property, window):
    config = random_model.config_of("mistral", 256) | {"sliding_window": window}
    model = random_model.save(tmp_path, config)

    def gradient(**settings):
        algorithm = make_algorithm(model, **settings)
        train_on(algorithm, make_groups(), 1e-3)
        return np.concatenate([x.ravel() for x in state_of(algorithm, "mu").values()])

    plain = gradient()
    target = Target((kind := usable_gpus()[0].kind) and kind.capability, 256)
    for kernel in candidates_for(read_spec(config), target)["attention"]:
        fused = gradient(kernel=kernel, model__dtype="bfloat16")
        record_property(str(kernel), error := np.linalg.norm(fused - plain) / np.linalg.norm(plain))
        assert error < 0.05


@pytest.mark.parametrize("loops", [1, 2, 4])
def test_cuda_graphs_equal_eager_decoding(tmp_path, record_property, gpu_vllm, loops):
    lines = list(cuda_graphs.compare(tmp_path, loops, gpu_vllm))
    record_property("result", "; ".join(lines))
    assert len(lines) == 2
