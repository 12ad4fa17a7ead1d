"""Two trainer processes on loopback, with two devices each."""

import time

import pytest

from tests.tiny import assert_close, start_pair, train_pair

pytestmark = pytest.mark.slow
BEFORE = "fingerprints/before.json"


def test_they_match_one_process_and_resume_exactly(job):
    keys = {"train__epsilon": 1e-4, "data__validation": 2, "algorithm__kl_coef": 0.1}
    job.train("alone", train__mesh={"fsdp": 4}, **keys)
    words = "rollout.layout=separate", "data.validation=2", "algorithm.kl_coef=0.1"
    assert "2 copies of 2 × 1" in train_pair(job, "other", *words)
    train_pair(job, "sharded", "train.mesh.replica=1", *words[1:])
    # Each host's workers get weights of which half lie on the other host.
    train_pair(job, "published", "train.mesh={replica: 1, tensor: 2}", *words)
    for name in ("other", "sharded", "published"):
        assert_close(job.arrays(name), job.arrays("alone"), 1e-3)
        assert job.run(name).read(BEFORE) == job.run("alone").read(BEFORE) != {}
    assert sorted(path.name for path in (job.folder / "other/logs").glob("worker*")) == [
        "worker_0.log",
        "worker_1.log",
    ]
    train_pair(job, "run", *words, "run.stop_after=2")
    train_pair(job, "run", *words)
    assert (job.difference(), job.broken_link()) == (None, None)


@pytest.mark.parametrize("how", ["kill", "terminate"])
def test_both_exit_when_one_is_stopped(job, how):
    pair = start_pair(job, "run", "train.steps=99999")
    try:
        while not job.run().read("status.json").get("step"):
            assert pair[0].poll() is None, pair[0].communicate()
            time.sleep(0.1)
        getattr(pair[1], how)()
        statuses = [process.wait(120) for process in pair]
    finally:
        for process in pair:
            process.kill()
    assert all(statuses)
    if how == "terminate":
        assert statuses == [143, 143]
        assert job.run().saved_steps() == [len(job.run().records("metrics.jsonl"))]
