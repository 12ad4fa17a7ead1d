import json
import re
import subprocess
import sys
import time

import pytest

from benchmarks import gpu, gpu_parts
from tests.conftest import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture
def first_hour(tmp_path, monkeypatch):
    """Call the command in this process, and give its exit status and the stored parts."""
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # The command sets it, and this undoes that.
    path = tmp_path / "results.json"

    def call(*words):
        monkeypatch.setattr(sys, "argv", ["gpu", "--small", f"--results={path}", *words])
        return gpu.main(), json.loads(path.read_text())["parts"]

    return call


@pytest.mark.extra
def test_the_gpu_benchmarks_run_on_tiny_shapes(first_hour):
    status, parts = first_hour("--steps=1", "--parts", "learner-experts", "steps-4B", "trl-4B")
    assert status == 0, parts
    assert parts["learner-experts"]["results"][0]["tokens_a_second"] > 0
    [ours], [theirs, compared] = (parts[name]["results"] for name in ("steps-4B", "trl-4B"))
    assert compared["speed"] == theirs["step"] / ours["step"]
    assert compared["tokens"] == pytest.approx(1, abs=0.1)


@pytest.mark.extra
def test_the_gpu_command_tries_kernels_and_resumes_a_run(first_hour, installed, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(installed / "python"))  # It can interpret kernels.
    monkeypatch.delenv("XLA_FLAGS")  # The tests' own flag is gone from its JAX.
    status, parts = first_hour("--parts", "kernels-attention", "resume", "decoding-0.6B")
    assert status == 0, parts
    assert all(0 < found["error"] < 0.01 for found in parts["kernels-attention"]["results"])
    assert parts["decoding-0.6B"]["results"][-1]["token"] > 0
    assert parts["resume"]["results"][-1]["is_exact"]


def test_a_second_call_goes_on_where_the_time_ended_and_tries_failures_last(
    first_hour, monkeypatch
):
    begun = []

    def part(name, failure=None):
        def run(bench):
            begun.append(name)
            yield {"summary": f"{name} has begun"}
            if name == "slow" and begun.count(name) == 1:
                time.sleep(bench.seconds_left())
                raise RuntimeError("Its time ran out.")
            if failure:
                raise RuntimeError(failure)

        return run

    listed = {"bad": part("bad", "No."), **{n: part(n) for n in ("quick", "slow", "last")}}
    monkeypatch.setattr(gpu_parts, "PARTS", listed)
    status, parts = first_hour("--minutes=0.03")
    assert [part["status"] for part in parts.values()] == ["failed", "done", "unfinished"]
    assert (status, parts["bad"]["failure"]) == (1, "No.")
    assert parts["slow"]["results"] == [{"summary": "slow has begun"}]

    _, parts = first_hour()
    assert begun == ["bad", "quick", "slow", "slow", "last", "bad"]
    assert [part["status"] for part in parts.values()] == ["failed", "done", "done", "done"]


@pytest.mark.parametrize("name", ["resume", "steps-0.6B"])
def test_a_part_that_outlasts_its_own_time_is_ended_and_has_failed(first_hour, monkeypatch, name):
    monkeypatch.setattr(gpu, "_PART_SECONDS", 0.5)
    status, parts = first_hour("--parts", name)
    assert status == 1 and re.search("time ran out|timed out", parts[name]["failure"])


@pytest.mark.parametrize(
    ("words", "stored", "message"),
    [
        (["--parts", "nothing"], None, "there is no nothing"),
        (["--wheels", "nowhere"], None, "make gpu-wheels"),
        ([], '{"setting": {"device": "NVIDIA H200"}, "parts": {}}', "Name another file"),
        ([], "[half", "Name another file"),
    ],
)
def test_the_gpu_command_names_bad_input(first_hour, tmp_path, capsys, words, stored, message):
    if stored:
        (tmp_path / "results.json").write_text(stored)
    with pytest.raises(SystemExit, match="2"):
        first_hour(*words)
    assert message in capsys.readouterr().err


def test_the_host_benchmark_runs_on_a_small_batch():
    command = [sys.executable, "-m", "benchmarks.host", ".", "--completions=64", "--tokens=50"]
    table = subprocess.check_output(command, cwd=ROOT, text=True)
    assert re.search(r"\| Seconds \| [\d.]+ \| [\d.]+ \| [\d.]+ \|", table)
