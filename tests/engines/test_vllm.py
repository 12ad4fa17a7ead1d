"""Real vLLM, in an environment of its own."""

import json
import os
import re
import signal
import subprocess
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from grpojax import Refusal, RunFailure
from grpojax.cli.main import main
from grpojax.engines.workers import WorkerEngine
from grpojax.training.build import engines
from tests import naive
from tests.conftest import ROOT
from tests.engines.test_jax_engine import assert_each_request_has_its_own_limits
from tests.tiny import SMOLLM, SMOLLM_REVISION, Job, finish, grpojax_command

pytestmark = [pytest.mark.slow, pytest.mark.vllm]


@pytest.fixture
def probed(monkeypatch):
    """Run the backend of `vllm_probe.py`, which watches the real one and can skip a copy."""

    def launch(*fields, make=engines.Launch):
        made = make(*fields)
        environment = made.environment | {"PYTHONPATH": str(ROOT / "tests/engines")}
        return replace(made, backend="vllm_probe:Probe", environment=environment)

    monkeypatch.setattr(engines, "Launch", launch)
    return monkeypatch


def gaps(job):
    return [record["sampling/logprob_gap"] for record in job.run().records("metrics.jsonl")]


@pytest.mark.extra
def test_smollm2_trains_on_gsm8k_through_the_script(vllm_python, data_folder, tmp_path):
    words = [
        *(
            "gsm8k_smollm2_cpu",
            f"run.dir={tmp_path}/run",
            f"data.train={data_folder}/gsm8k/train.jsonl",
        ),
        *("data.validation=null", "train.steps=2", "rollout.max_new_tokens=16"),
        f"model.revision={SMOLLM_REVISION}",
        *("rollout.engine=vllm", f"rollout.python={vllm_python}"),
        f"rewards=[gsm8k, '{ROOT}/benchmarks/job.py:noise']",
    ]
    as_usual = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "0", "XLA_FLAGS": ""}
    as_usual["TORCH_COMPILE_DISABLE"] = "0"
    finish(grpojax_command(*words, program=["scripts/train.py"], env=as_usual))
    job = Job(None, tmp_path)
    assert job.run().manifest()["starts"][0]["config"]["model"]["name"] == SMOLLM
    assert [len(job.samples(step)) for step in (1, 2)] == [32] * 2
    assert max(gaps(job)) < 1e-3
    assert [
        job.run().read("proof.json")[key] for key in ("useful_updates", "unchanged_tensors")
    ] == [2, 0]
    print(gaps(job))


def test_vllm_shows_its_progress_and_each_completion_and_keeps_each_requests_limits(
    job, vllm, monkeypatch
):
    counts, close, open_, shown = [], WorkerEngine.close, WorkerEngine.open, []

    @contextmanager
    def previewing(self, sampling, previews=False):
        with open_(self, sampling, previews=True) as exchange:
            yield exchange
            shown.append([one.ids.tolist() for _, one in sorted(exchange.preview().items())])
        if len(shown) == 2:
            with monkeypatch.context() as inner:
                inner.setattr(WorkerEngine, "open", open_)
                assert_each_request_has_its_own_limits(self, sampling)

    def spy(self):
        counts.extend(counter.tensors["count"].item() for counter in self._counters)
        close(self)

    monkeypatch.setattr(WorkerEngine, "close", spy)
    monkeypatch.setattr(WorkerEngine, "open", previewing)
    vllm["rollout__vllm"] |= {
        "max_num_batched_tokens": 16,
        "max_num_seqs": 8,
    }  # It splits prefills.
    job.train(train__steps=2, rollout__max_restarts=0, **vllm)
    assert shown == [[s["completion_ids"] for s in job.samples(step)] for step in (1, 2)]
    assert counts[0] >= max(len(sample["completion_ids"]) for sample in job.samples(1)) > 1


def test_a_withheld_publication_shows_in_the_gap_and_addresses_never_move(
    models, tmp_path, vllm, probed
):
    publish = WorkerEngine.publish

    def withhold_the_third(self, params, version):
        kept[version] = {name: array.copy() for name, array in params.items()}
        publish(self, kept[min(version, 2)], version)

    kept, job = {}, Job(models("qwen3", tie_word_embeddings=True), tmp_path)
    probed.setattr(WorkerEngine, "publish", withhold_the_third)
    job.train(train__steps=4, rollout__temperature=0.5, rollout__max_logprob_gap=9, **vllm)
    assert max(gaps(job)[:3]) < 1e-3
    assert gaps(job)[3] > 10 * 1e-3
    assert (job.folder / "run/logs/worker_0.log").read_text().count("addresses unchanged") == 4


def test_no_step_is_left_in_flight_when_the_last_completion_stops(models, tmp_path, vllm, probed):
    """From 0.35 on, vLLM serves Llama and Qwen2 through transformers, so this asks for that."""
    job = Job(models("qwen2", hidden_size=128, tie_word_embeddings=True), tmp_path)
    vllm["rollout__vllm"] |= {"model_impl": "transformers"}
    job.train(train__steps=2, rollout__max_new_tokens=500, rollout__max_restarts=0, **vllm)
    assert {sample["finish_reason"] for sample in job.samples(1)} == {"stop"}
    log = (job.folder / "run/logs/worker_0.log").read_text()
    assert re.findall(r"(\w+) has (\d) in flight", log) == [("AsyncScheduler", "0")] * 4
    assert max(gaps(job)) < 1e-4


@pytest.mark.extra
@pytest.mark.parametrize(
    "keys",
    [{"model__lora": {"rank": 4}, "train__learning_rate": 1e-2}, {"rollout__tensor_parallel": 2}],
    ids=["adapters", "split"],
)
def test_vllms_transformers_back_end_takes_every_kind_of_publication(models, tmp_path, vllm, keys):
    job = Job(models("qwen2", hidden_size=128, tie_word_embeddings=True), tmp_path)
    vllm["rollout__vllm"] |= {"model_impl": "transformers"}
    job.train(train__steps=2, rollout__max_restarts=0, **keys, **vllm)
    assert max(gaps(job)) < 1e-4


def test_an_fp8_cache_keeps_scales_of_one_through_reloads(models, tmp_path, vllm, probed):
    job, keys = Job(models("qwen3"), tmp_path), {"rollout__kv_cache": "fp8", "train__steps": 2}
    if "avx512f" not in Path("/proc/cpuinfo").read_text():
        with pytest.raises(Refusal, match="AVX-512"):
            job.train(**keys, **vllm)
        return
    job.train(**keys, **vllm)
    log = (job.folder / "run/logs/worker_0.log").read_text()
    assert re.findall(r"caches of (.*)", log) == ["torch.uint8 with scales 1.0"] * 2
    # FP8 keeps 4 bits of 24, so the gap is far above float32's.
    assert 1e-3 < min(gaps(job)) <= max(gaps(job)) < 0.05


@pytest.mark.extra
def test_the_read_back_catches_one_skipped_tensor_in_bfloat16(models, tmp_path, vllm, probed):
    probed.setenv("PROBE_SKIPS", "3 model.layers.1.self_attn.k_proj.weight")
    job = Job(models("qwen2", hidden_size=128), tmp_path)
    with pytest.raises(
        RunFailure, match=r"version 2: 1 tensors .* model.layers.1.self_attn.k_proj.weight"
    ):
        job.train(model__dtype="bfloat16", train__learning_rate=1e-6, **vllm)
    assert len(gaps(job)) == 2


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama", {"model__quantize": "nf4", "algorithm__name": "ppo"}),
        pytest.param(
            "ouro", {"model__loops": 4, "algorithm__name": "rltt"}, marks=pytest.mark.extra
        ),
    ],
)
def test_adapters_travel_unmerged_and_give_the_learners_policy(
    models, tmp_path, vllm, family, keys
):
    job = Job(models(family), tmp_path)
    job.train(model__lora={"rank": 4, "alpha": 12}, train__learning_rate=1e-2, **keys, **vllm)
    assert max(gaps(job)) < 1e-4


def test_two_ranks_split_an_ouro_and_leave_no_shared_memory(models, tmp_path, vllm):
    job, before = Job(models("ouro"), tmp_path), set(os.listdir("/dev/shm"))
    job.train(model__loops=1, rollout__tensor_parallel=2, **vllm)
    assert not [name for name in set(os.listdir("/dev/shm")) - before if name.startswith("psm_")]
    assert max(gaps(job)) < 1e-4


@pytest.mark.extra
def test_two_replicas_share_one_segment_and_survive_a_kill(job, vllm):
    def digits(completions, trainer_state):
        pids = job.run().read("status.json")["worker_pids"]
        if trainer_state.global_step == 1 and not segments:
            for pid in pids:
                with open(f"/proc/{pid}/maps") as maps:
                    segments.append({line.split()[4] for line in maps if "grpojax-weights" in line})
            os.kill(pids[1], signal.SIGKILL)
        return [sum(letter.isdigit() for letter in text) / 8 for text in completions]

    segments = []
    for name in ("run", "other"):
        job.train(name, rewards=[digits], rollout__devices=2, **vllm)
    assert len(segments) == 2 and len(segments[0] | segments[1]) == 1
    assert [job.samples(step)[0]["engine_epoch"] for step in (1, 2, 3)] == [1, 1, 2]
    assert max(gaps(job)) < 1e-4
    assert job.difference() is None


@pytest.mark.extra
def test_the_acceptance_profile_passes_on_a_small_ouro(models, tmp_path, vllm_python, data_folder):
    words = [
        *(
            "ouro_recovery",
            "--source",
            data_folder / "gsm8k/train.jsonl",
            "--out",
            tmp_path / "out",
        ),
        *(
            f"model.name={models('ouro')}",
            f"rollout.python={vllm_python}",
            "rewards=[gsm8k, length]",
        ),
        *("data.max_prompt_tokens=1024", "rollout.max_new_tokens=16"),
        f"rollout.vllm.kv_cache_memory_bytes={2**26}",
    ]
    table = finish(grpojax_command(*words, program=["scripts/acceptance.py"]))
    assert (table.count("passed"), table.count("failed"), table.count("not run")) == (11, 0, 1), (
        table
    )


@pytest.mark.extra
@pytest.mark.parametrize("family", ["llama", "ouro"])
def test_vllm_serves_an_export(models, tmp_path, vllm_python, family):
    job, out = Job(models(family), tmp_path), tmp_path / "out"
    job.train()
    assert main(["export", str(tmp_path / "run"), str(out)]) == 0
    environment = os.environ | {"PYTHONPATH": str(ROOT), "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    environment |= {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    environment |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
    subprocess.run(
        [vllm_python, ROOT / "tests/engines/vllm_probe.py", out],
        env=environment,
        check=True,
        timeout=900,
    )
    prompt, ids, logprobs = json.loads((out / "sampled.json").read_text())
    model = naive.Ouro(out, 2) if family == "ouro" else naive.load(out)
    np.testing.assert_allclose(logprobs, naive.logprobs(model, [(prompt, ids)]), atol=1e-4)


def test_a_base_that_survives_sleep_is_sent_once_and_every_start_has_the_same_folder(
    job, vllm, probed
):
    keys = {"model__lora": {"rank": 4}, "train__learning_rate": 1e-2, "data__validation": 2}
    for last in (2, 3):
        job.train(
            rollout__sleep=True, validation__every_steps=1, run__stop_after=last, **keys, **vllm
        )
    log = (job.folder / "run/logs/worker_0.log").read_text()
    assert (log.count("loaded full"), log.count("loaded adapter")) == (2, 5)
    first, second = re.findall(r"compile cache key (.*)", log)
    assert first == second and "grpojax-worker-" not in first
    assert max(gaps(job)) < 1e-4


def test_yarn_samples_past_the_positions_that_the_config_states(models, tmp_path, vllm):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
    folder = models("qwen3", rope_parameters={"rope_theta": 1e4, **yarn}, max_position_embeddings=8)
    job = Job(folder, tmp_path)
    job.train(train__steps=1, **vllm)
    assert max(len(s["prompt_ids"] + s["completion_ids"]) for s in job.samples(1)) > 16
    assert max(gaps(job)) < 1e-4
