"""Whole runs whose rows several devices share."""

import shutil

import pytest

from tests.records.test_formats import stored  # noqa: F401
from tests.tiny import assert_close, train_pair
from tests.training.test_preferences import PAIRS, with_rows

pytestmark = pytest.mark.slow
STEADY = {"train__epsilon": 1e-4}
OWN_LOSS = """
def loss(logprobs, advantages, mask):
    return -(advantages * mask).sum() * ((logprobs * mask).sum() / mask.sum()) ** 2 / 100
"""


def test_a_stored_run_resumes_onto_a_mesh_with_context(stored):  # noqa: F811
    job = stored("format_1")
    shutil.copytree("run", "other")
    job.train("other")
    job.train(train__mesh={"fsdp": 1, "context": 2})
    assert job.run().manifest()["starts"][-1]["config"]["train"]["mesh"]["context"] == 2
    assert job.broken_link() is None
    assert_close(job.arrays(), job.arrays("other"), 1e-3)


@pytest.mark.extra
def test_a_run_with_context_resumes_exactly(job):
    keys = {"train__mesh": {"fsdp": 2, "context": 2}, "train__rematerialize": "offload"}
    job.train("other", **keys)
    job.train(run__stop_after=2, **keys)
    job.train(**keys)
    assert (job.difference(), job.broken_link()) == (None, None)


@pytest.mark.extra
@pytest.mark.parametrize("kind", ["dpo", "reward_model", "frozen models", "own loss"])
def test_other_losses_and_frozen_models_match_one_device(job, models, kind):
    keys = dict(STEADY)
    if kind == "frozen models":  # The teacher's heads are too few for the policy's context.
        teacher = models(seed=1, num_attention_heads=2, num_key_value_heads=2)
        keys |= {"algorithm__teacher": str(teacher), "algorithm__kl_coef": 0.1}
        job.edit(rewards=[{"model": str(models(num_labels=1))}, "rewards.py:digits"])
    elif kind == "own loss":
        (job.folder / "own.py").write_text(OWN_LOSS)
        job.edit(algorithm={"loss": "own.py:loss"})
    else:
        with_rows(job, kind, PAIRS)
    job.train("other", **keys)
    job.train(train__mesh={"fsdp": 2, "context": 4}, **keys)
    assert_close(job.arrays(), job.arrays("other"), 1e-3)


@pytest.mark.extra
def test_a_row_may_span_two_hosts(job):
    job.train("other", **STEADY)
    assert "1 × 4 (context) × 1" in train_pair(job, "run", "train.mesh.context=4")
    assert_close(job.arrays(), job.arrays("other"), 1e-3)
