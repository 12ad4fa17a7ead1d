import json
import sys

import pytest

from grpojax.cli.main import main
from grpojax.planning import cuda, gpus, installs, process

pytestmark = pytest.mark.slow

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
    assert with_status(checks, "skipped") == ["driver", "attention", "sleep"]
    passed = ["vllm", "all_gpus", "training", "publication", "logprob_gap", "resume"]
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
