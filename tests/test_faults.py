"""`scripts/faults.py` on every kind of state. `make test-faults` runs the whole campaign."""

import os
import re
import subprocess
import sys

import pytest

from tests.conftest import ROOT
from tests.pairs import PLAIN, job_of

pytestmark = pytest.mark.slow
SLICES = {"slices": True, "staleness": 2}
IN_FLIGHT = SLICES | {"layout": "separate"}
AGENT = IN_FLIGHT | {"staleness": 3, "environment": "agent"}
SHOWN_IMAGES = SLICES | {"environment": "game", "images": "frozen_tower"}
CAMPAIGN = {
    "slices and a teacher": (45, IN_FLIGHT | {"teacher": True, "dynamic": True}),
    "episodes": (
        45,
        {"layout": "separate", "staleness": 2, "environment": "game", "reward_model": True},
    ),
    "an agent in slices": (75, AGENT | {"top_p": True}),
    "an agent in slices on real vllm": (15, AGENT | {"engine": "vllm"}),
    "python and code in slices": (30, SLICES | {"environment": "python", "code": True}),
    "images in slices": (60, SHOWN_IMAGES | {"layout": "separate"}),
    "a trained tower": (30, SHOWN_IMAGES | {"family": "qwen3", "images": "trained_tower"}),
    "experts": (45, IN_FLIGHT | {"family": "qwen3_moe"}),
    "two hosts": (15, IN_FLIGHT | {"hosts": 2, "teacher": True}),
}
OWN_LOOP = """
import zlib

import grpojax

with grpojax.Trainer(CONFIG, OVERRIDES) as trainer:
    trainer.state = trainer.state or {"prompt": "1 + 1?"}
    for step in range(trainer.step, OVERRIDES["train.steps"]):
        for seed in (2 * step, 2 * step + 1):
            group = trainer.sample(trainer.state["prompt"], n=4, seed=seed).result()
            noise = [zlib.crc32(bytes(c.ids)) % 8 - 3.5 for c in group]
            data = [grpojax.Datum(c.prompt_ids, c.ids, c.logprobs, x) for c, x in zip(group, noise)]
            trainer.forward_backward(data, loss="ppo")
        trainer.optim_step()
        trainer.state = {"prompt": f"{sum(group[0].ids)}?"}
"""
"""It samples in the middle of a step, and its next prompt is in its state alone."""


def faults(request, case, *words, disk=()):
    """Give the number of each kind of fault, once every run has ended as the unbroken one."""
    job, _ = job_of(PLAIN | case, request)
    hosts = ["--hosts", 2, "train.mesh.fsdp=auto", "cluster.heartbeat_seconds=5"]
    hosts.append("cluster.connect_seconds=60")  # So long a host waits for one that died early.
    words = job.file, "--out", job.folder / "disk/faults", *words, *hosts * ("hosts" in case)
    (job.folder / "disk").mkdir()
    done = subprocess.run(
        [*disk, sys.executable, ROOT / "scripts/faults.py", *map(str, words)],
        cwd=job.folder,
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "1", "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    counts = re.findall(r"(trainer|worker|full disk|outage|SIGTERM) (\d+)", done.stdout)
    return {kind: sum(int(n) for name, n in counts if name == kind) for kind, _ in counts}


@pytest.mark.extra
@pytest.mark.parametrize("name", CAMPAIGN)
def test_killed_runs_end_identical_and_leave_no_process(name, request):
    kills, case = CAMPAIGN[name]
    counts = faults(request, case, "--kills", kills, "train.steps=40")
    assert sum(counts.values()) == kills


@pytest.mark.extra
def test_so_does_a_users_own_loop(request, tmp_path):
    (tmp_path / "loop.py").write_text(OWN_LOOP)
    words = "--script", "loop.py", "--kills", 90, "train.steps=40"
    assert sum(faults(request, {"layout": "separate"}, *words).values()) == 90


@pytest.mark.extra
def test_so_do_runs_in_a_bucket_that_each_resume_on_an_empty_disk(bucket, request, monkeypatch):
    monkeypatch.setenv("GRPOJAX_LEASE_SECONDS", "1")
    monkeypatch.setenv("GRPOJAX_OUTAGE_SECONDS", "2")
    words = "--bucket", bucket, "--kills", 50, "--outages", 10, "train.steps=40"
    assert faults(request, SLICES | {"environment": "game"}, *words) == {
        "trainer": 50,
        "outage": 10,
    }


@pytest.mark.parametrize(
    ("kills", "others"), [(3, 1), pytest.param(0, 10, marks=pytest.mark.extra)]
)
def test_so_do_runs_that_meet_a_full_disk_or_sigterm_while_compiling(kills, others, request):
    private = ["unshare", "--mount", "--map-root-user"]
    if subprocess.run([*private, "true"]).returncode:
        pytest.skip("this user cannot mount a small disk of its own")
    disk = [*private, "sh", "-c", 'mount -t tmpfs -o size=96m tmpfs disk && exec "$@"', "sh"]
    words = "--kills", kills, "--full-disks", others, "--sigterms", others
    counts = faults(request, IN_FLIGHT, *words, f"train.steps={8 + 2 * others}", disk=disk)
    assert (counts["full disk"], counts["SIGTERM"]) == (others, others)
