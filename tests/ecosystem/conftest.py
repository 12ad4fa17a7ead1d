import pytest

from grpojax.training.build import trainer
from tests import agents
from tests.numpy_learner import NumpyLearner


@pytest.fixture
def job(models, tmp_path, monkeypatch):
    """Give a job with no tools, whose learner compiles nothing."""
    monkeypatch.setattr(trainer, "Learner", NumpyLearner)
    made = agents.make_job(models, tmp_path)
    made.edit(
        environment={"tools": []},
        data={"max_prompt_tokens": 1024},
        rollout={"max_new_tokens": 1024},
        train={"microbatch_tokens": 2048},
    )
    return made
