"""Each kind of block under a user's XLA settings, on rows of real length."""

import json
import subprocess
import sys

import pytest

from tests import tiny
from tests.families import model_of

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("family", "devices"),
    [
        ("qwen3_5_moe_text", 4),
        pytest.param("qwen3_5_text", 1, marks=pytest.mark.extra),
        pytest.param("qwen3_5_text", 4, marks=pytest.mark.extra),
    ],
)
def test_every_kind_of_block_trains(family, devices, models, tmp_path):
    """Between them these have attention, the delta rule, a dense MLP, experts and a shared one."""
    job = tiny.Job(model_of(models, family), tmp_path)
    rows = [{"prompt": f"{n} + {n * n} is what? " * (12 + n)} for n in range(8)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    job.edit(
        rollout={"prompts_per_step": 4, "max_new_tokens": 32},
        train={"steps": 1, "mesh": {"fsdp": devices}},
    )
    plain = tiny.users_environment(tmp_path / "cache") | {"JAX_NUM_CPU_DEVICES": str(devices)}
    del plain["PJRT_NPROC"]
    command = [sys.executable, "-m", "grpojax", "train", job.file, f"run.dir={job.run().path}"]
    subprocess.run(command, env=plain | {"JAX_PLATFORMS": "cpu"}, timeout=600, check=True)
    [metrics] = job.run().records("metrics.jsonl")
    assert metrics["tokens/computed"] > 1500 and metrics["grad_norm"] > 0
    assert metrics["sampling/logprob_gap"] < 1e-4
