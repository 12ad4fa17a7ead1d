import re
import subprocess
import sys

import pytest

from tests.conftest import ROOT

pytestmark = pytest.mark.slow


def gpu_benchmark(*words):
    command = [sys.executable, "-m", "benchmarks.gpu", "--small", "--steps", "1", *words]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


def test_the_gpu_benchmark_runs_on_tiny_shapes(monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    done = gpu_benchmark("--parts", "learner-4B", "steps-4B")
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"learner-4B.*tokens/s.*\nsteps-4B.* × TRL's speed.*LoRA", done.stdout)


def test_the_gpu_benchmark_gives_up_when_its_time_is_over():
    done = gpu_benchmark("--minutes", "0.02")
    assert (done.returncode, done.stdout.count("not measured")) == (1, 4)
    assert "Its time ran out" in done.stdout


def test_the_host_benchmark_runs_on_a_small_batch():
    command = [sys.executable, "-m", "benchmarks.host", ".", "--completions=64", "--tokens=50"]
    table = subprocess.check_output(command, cwd=ROOT, text=True)
    assert re.search(r"\| Seconds \| [\d.]+ \| [\d.]+ \| [\d.]+ \|", table)
