"""The newer families on real vLLM: each trains in full, so that every tensor is read back."""

import pytest

from tests.families import SETTINGS, model_of
from tests.tiny import Job

pytestmark = [pytest.mark.slow, pytest.mark.vllm]


@pytest.mark.parametrize("family", SETTINGS)
def test_vllm_samples_the_learners_policy(family, models, tmp_path, vllm):
    job = Job(model_of(models, family), tmp_path)
    metrics = job.train(train__steps=2, rollout__max_restarts=0, rollout__max_logprob_gap=9, **vllm).metrics
    assert max(record["sampling/logprob_gap"] for record in metrics) < 1e-4
