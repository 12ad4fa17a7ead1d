"""The newer families on real vLLM: every tensor is read back, and the policies agree."""

import numpy as np
import pytest

from benchmarks.job import GRANITE, REVISIONS
from grpojax import Refusal
from grpojax.models.folder import find
from tests import naive
from tests.conftest import ROOT
from tests.families import FOR_VLLM, SETTINGS, UNBIASED, model_of, with_torchvision
from tests.parts import make_learner, score
from tests.tiny import Job, finish

pytestmark = [pytest.mark.slow, pytest.mark.vllm]

WAYS = {
    "full": {},
    "adapters": {"model__lora": {"rank": 4}, "train__learning_rate": 1e-2},
    "experts": {
        "model__lora": {"rank": 4, "targets": ["o_proj", "experts"]},
        "train__learning_rate": 1e-2,
    },
    "split": {"rollout__tensor_parallel": 2},
}
ALWAYS = {
    ("granitemoe", "adapters"),
    ("qwen3_5_text", "full"),
}
CASES = [(family, way) for family in SETTINGS for way in ("full", "adapters")]
CASES += [("qwen3_moe", "split"), ("qwen3_5_moe_text", "split")]
CASES += [("deepseek_v3", "split"), ("gemma4_text", "split")]
CASES += [("gpt_oss", "split"), ("gpt_oss", "experts"), ("qwen3_moe", "experts")]


@pytest.mark.parametrize(
    ("family", "way"),
    [pytest.param(*case, marks=[pytest.mark.extra] * (case not in ALWAYS)) for case in CASES],
)
def test_vllm_samples_the_learners_policy(family, way, models, tmp_path, vllm):
    folder = model_of(models, family, **FOR_VLLM.get(family, {}))
    job, dtype = Job(folder, tmp_path), "bfloat16" if "3_5" in family else "float32"
    keys = {"model__dtype": dtype, "train__steps": 2, "rollout__max_logprob_gap": 9}
    if "3_5" in family:
        vllm["rollout__python"] = with_torchvision(vllm["rollout__python"], tmp_path)
    metrics = job.train(**keys, **WAYS[way], **vllm).metrics
    bound = 1e-4 if dtype == "float32" else 2.5 * rounding_in_transformers(folder, job.samples(1))
    assert max(record["sampling/logprob_gap"] for record in metrics) < bound


def rounding_in_transformers(folder, samples):
    """Give the mean gap between transformers' own float32 and bfloat16, which both sides have."""
    import torch

    model, pairs = naive.load(folder), [(s["prompt_ids"], s["completion_ids"]) for s in samples]
    exact, model = naive.logprobs(model, pairs), model.bfloat16()
    with torch.no_grad():
        rounded = torch.cat([naive.forward(model, *pair)[0][-1] for pair in pairs]).float()
    return np.abs(rounded.numpy() - exact).mean()


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("gpt_oss", {}, "rms_norm_eps"),
        ("granitemoe", {}, "attention_bias"),
        ("granitemoe", UNBIASED, "head_dim"),
        ("qwen3_moe", UNBIASED, "use_sliding_window"),
        ("qwen3_5_text", UNBIASED, "no float32"),
        ("glm4_moe_lite", UNBIASED, "rope_interleave"),
        ("glm4_moe", {}, "tie_word_embeddings"),
        ("deepseek_v3", UNBIASED, "kv_lora_rank 512"),
    ],
)
def test_what_vllm_would_sample_otherwise_is_refused(
    family, changes, named, models, tmp_path, vllm
):
    with pytest.raises(Refusal, match=named):
        Job(model_of(models, family, **changes), tmp_path).train(**vllm)


def test_an_adapter_that_vllm_would_decode_without_is_refused(models, tmp_path, vllm):
    job = Job(model_of(models, "deepseek_v3", **FOR_VLLM["deepseek_v3"]), tmp_path)
    with pytest.raises(Refusal, match="without the adapter of kv_b_proj"):
        job.train(model__lora={"targets": ["all-linear", "kv_b_proj"]}, **vllm)


@pytest.mark.extra
def test_the_real_granite_matches_transformers_and_trains_adapters_on_vllm(tmp_path, vllm_python):
    job = Job(GRANITE, tmp_path)
    job.edit(
        model={"revision": REVISIONS[GRANITE], "lora": {"rank": 8}},
        rollout={"engine": "vllm", "python": vllm_python, "vllm": {"kv_cache_memory_bytes": 2**28}},
        train={"steps": 3, "learning_rate": 1e-4, "microbatch_tokens": 256},
        rewards=[f"{ROOT}/benchmarks/job.py:noise"],
    )
    finish(job.start(env={"JAX_DISABLE_MOST_OPTIMIZATIONS": "0", "XLA_FLAGS": ""}))
    gaps = [record["sampling/logprob_gap"] for record in job.run().records("metrics.jsonl")]
    assert max(gaps) < 1e-3 and job.run().read("proof.json")["useful_updates"] == 3
    folder = find(GRANITE, REVISIONS[GRANITE], "model.name", weights=True)
    pairs = [(sample["prompt_ids"], sample["completion_ids"]) for sample in job.samples(1)[::4]]
    found = score(make_learner(folder, tokens=256, on_cpus=True, model__lora={"rank": 8}), pairs)
    wanted = naive.logprobs(naive.load(folder), pairs)
    print(gaps, np.abs(found - wanted).max())
    np.testing.assert_allclose(found, wanted, atol=1e-3, rtol=0)
