import json
import sys

import pytest
from transformers import AutoConfig

from benchmarks.models import stand_in
from grpojax.cli.doctor import checks as doctors_checks
from grpojax.cli.doctor.jobs import Job
from grpojax.cli.main import main
from grpojax.config.loading import load, parse_overrides
from grpojax.learner.kernels import OPERATIONS
from grpojax.models.families import FAMILIES
from grpojax.placement import cuda, gpus, installs, process
from grpojax.placement.hardware import Hardware
from tests.families import with_torchvision

pytestmark = pytest.mark.slow

ON_ONE_CPU = "rollout.tensor_parallel=auto", "rollout.max_staleness=1"
# These run in vLLM's environment, before the worker does.
DROPS_A_RELOAD = """
from grpojax.worker.vllm_backend import VllmBackend as backend
loads, load = [], backend.load
backend.load = lambda *given: loads.append(0) or len(loads) == 2 or load(*given)
"""
SAMPLES_OLD_WEIGHTS = """
from grpojax.worker.server import EngineServer as server
from grpojax.worker import segment
import numpy as np
def commit(self, manifest, real=server.commit):
    if manifest["version"] == 0:
        return real(self, manifest)
    self._whole, self._version = {"full"}, manifest["version"]
    held = segment.views(self._images[manifest["path"]])
    return {
        name: [float(np.atleast_2d(held[name]).view("float32")[place]) for place in places]
        for name, places in manifest["probes"].items()
    }
server.commit = commit
"""


def doctor(capsys, *words, status):
    assert main(["doctor", "--json", *map(str, words)]) == status
    found = json.loads(capsys.readouterr().out)
    assert {tuple(check) for check in found} == {("check", "status", "detail")}
    return {check["check"]: (check["status"], check["detail"]) for check in found}


def with_status(checks, wanted):
    return [name for name, (status, _) in checks.items() if status == wanted]


@pytest.mark.vllm
def test_it_passes_with_real_vllm(capsys, vllm_python, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    checks = doctor(capsys, "--python", vllm_python, status=0)
    assert with_status(checks, "skipped") == ["driver", *OPERATIONS, "sleep"]
    passed = ["vllm", "sandbox", "all_gpus", "training", "publication", "logprob_gap", "resume"]
    assert with_status(checks, "ok") == passed


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("fault", "words"),
    [(DROPS_A_RELOAD, "read back wrong"), (SAMPLES_OLD_WEIGHTS, "samples older weights")],
    ids=["seen in the parameters", "seen in the samples alone"],
)
def test_a_withheld_publication_fails_by_name(
    capsys, vllm_python, tmp_path, monkeypatch, fault, words
):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    start = "import runpy; runpy.run_module('grpojax.worker.main', run_name='__main__')"
    (tmp_path / "worker.py").write_text(fault + start)
    (tmp_path / "python").write_text(
        f'#!/bin/sh\n[ "$2" = -m ] && exec {vllm_python} {tmp_path}/worker.py "$4"\n'
        f'exec {vllm_python} "$@"\n'
    )
    (tmp_path / "python").chmod(0o755)
    checks = doctor(capsys, "--python", tmp_path / "python", status=1)
    assert with_status(checks, "failed") == ["publication"]
    detail = checks["publication"][1]
    assert "did not take policy version 1" in detail and words in detail
    assert "rollout.engine=jax" in detail


@pytest.mark.extra
def test_a_config_is_tried_with_its_own_family_and_options(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    model = stand_in("Qwen/Qwen3-30B-A3B", tmp_path)
    checks = doctor(capsys, "qwen3_moe_lora_8gpu", f"model.name={model}", *ON_ONE_CPU, status=0)
    assert with_status(checks, "ok") == ["sandbox", "training", "logprob_gap", "resume"]
    assert "grpo on a small qwen3_moe" in checks["training"][1]


@pytest.mark.extra
@pytest.mark.vllm
@pytest.mark.parametrize("family", sorted(set(FAMILIES) - {"qwen3_5_text", "qwen3_5_moe_text"}))
def test_every_family_passes_on_vllm(capsys, tmp_path, monkeypatch, vllm_python, family):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    if family == "ouro":
        model = stand_in("ByteDance/Ouro-1.4B", tmp_path)
    else:
        fewer_heads = {"num_key_value_heads": 8} if "granite" in family else {}
        AutoConfig.for_model(family, **fewer_heads).save_pretrained(model := tmp_path / "model")
    words = [f"model.name={model}", "model.dtype=bfloat16", "rollout.engine=vllm"]
    words += [f"rollout.vllm.kv_cache_memory_bytes={2**27}"]
    if "3_5" in family:
        vllm_python = with_torchvision(vllm_python, tmp_path)
    checks = doctor(capsys, "gsm8k_qwen_gpu", *words, "--python", vllm_python, status=0)
    assert {"publication", "logprob_gap", "resume"} <= set(with_status(checks, "ok"))


@pytest.mark.parametrize(
    ("recipe", "words", "devices", "hosts"),
    [
        ("dapo_8gpu", "rollout.max_new_tokens=16384 rollout.kv_cache=fp8", "8xH100", 1),
        ("qwen3_moe_16gpu", "", "8xH100", 1),  # With shared rows.
        ("qwen3_moe_16gpu", "train.mesh.context=1 train.rematerialize=true", "8xH100", 2),
        ("qwen3_5_8gpu", "train.mesh.tensor=2", "8xH100", 1),
        ("qwen3_distill_8gpu", "", "8xH100", 1),
        ("qwen3_8b_ppo_nf4", "rollout.offload=true", "1xH100", 1),
        ("gsm8k_overlap_2gpu", "", "2xH100", 1),
        ("gsm8k_qwen_gpu", "algorithm.name=sft", "2xH100", 1),
        ("ouro_recovery", "", "2xH100", 1),
    ],
)
def test_the_small_job_runs_as_the_real_ones_plan_says(tmp_path, recipe, words, devices, hosts):
    config = load(recipe, parse_overrides(words.split()))
    named = {"model.name": config.model.name, "algorithm.teacher": config.algorithm.teacher}
    config = load(config, {key: stand_in(name, tmp_path) for key, name in named.items() if name})
    host = Hardware(gpus.imagined(devices), True)
    real = Job.read(config).planned(host)
    small = Job.read(real.small(tmp_path, len(host.gpus))).planned(host)
    assert (real.hosts, small.hosts) == (hosts, 1)
    assert small.spec.layers <= 4 and type(small.spec.experts) is type(real.spec.experts)
    kept = {
        "run": {"deterministic"},
        "model": {"dtype", "lora", "quantize", "loops"},
        "algorithm": {"name", "objective", "baseline", "kl_coef", "importance_cap"},
        "rollout": {"engine", "layout", "tensor_parallel", "kv_cache", "sleep", "offload", "vllm"},
        "train": {"rematerialize", "minibatches", "passes", "mesh"},
    }
    assert small.config.model_dump(include=kept) == real.config.model_dump(include=kept)
    assert small.config.rollout.is_sliced == real.config.rollout.is_sliced
    assert bool(small.teacher) == bool(config.algorithm.teacher)


def test_a_job_that_the_gpus_would_refuse_fails_before_anything_runs(capsys, tmp_path, monkeypatch):
    for name in ("visible_gpus", "usable_gpus"):
        monkeypatch.setattr(process, name, lambda: gpus.imagined("8xH100"))
    monkeypatch.setattr(installs, "find_vllm", lambda _: installs.Vllm("0.36.0", 13, []))
    words = f"model.name={stand_in('Qwen/Qwen3.5-9B', tmp_path)}", "run.deterministic=true"
    checks = doctor(capsys, "qwen3_5_8gpu", *words, status=1)
    assert with_status(checks, "failed") == ["plan"] and "DeltaNet" in checks["plan"][1]


def test_without_a_config_every_operation_has_kernels_to_try_on_an_h100():
    found = doctors_checks.kernels_to_try(gpus.imagined("1xH100")[0], None)[1]
    assert found.keys() == OPERATIONS.keys()


def test_an_interpreter_without_vllm_fails_with_the_command_that_installs_it(capsys):
    checks = doctor(capsys, "--python", sys.executable, status=1)
    assert with_status(checks, "failed") == ["vllm"] and "pip install" in checks["vllm"][1]


def test_a_driver_that_is_too_old_fails_before_anything_runs(capsys, monkeypatch):
    for name in ("visible_gpus", "usable_gpus"):
        monkeypatch.setattr(process, name, lambda: gpus.imagined("8xH100"))
    monkeypatch.setattr(cuda, "driver_version", lambda: 12)
    monkeypatch.setattr(installs, "jax_cuda_versions", lambda: [13])
    assert main(["doctor"]) == 1
    said = capsys.readouterr().out
    assert "failed   driver" in said and "driver to 580" in said and "ok " not in said


@pytest.mark.parametrize(("driver", "extra"), [(11, 12), (12, 12), (13, 13), (14, 13), (None, 13)])
def test_without_a_plugin_it_names_an_extra_that_exists(capsys, monkeypatch, driver, extra):
    monkeypatch.setattr(process, "visible_gpus", lambda: gpus.imagined("8xH100"))
    monkeypatch.setattr(process, "usable_gpus", list)
    monkeypatch.setattr(cuda, "driver_version", lambda: driver)
    assert f"`cuda{extra}` extra" in doctor(capsys, status=1)["driver"][1]
