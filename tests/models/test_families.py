"""Each newer family against transformers: two whole updates, sampling, and the export."""

import numpy as np
import pytest

from grpojax.cli.main import main
from grpojax.models.folder import Weights, weight_files
from tests import naive, tiny
from tests.families import SETTINGS, model_of
from tests.parts import make_algorithm, make_groups, pairs_of, score, state_of, train_on

pytestmark = pytest.mark.slow
RATE = 3e-3
OPTIMIZER = {"train__learning_rate": RATE, "train__epsilon": 1e-3, "train__weight_decay": 0.1}
EVERY_RUN = "gemma4_text", "granite", "qwen3_moe"


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=[pytest.mark.extra] * ("glm" in name)) for name in SETTINGS]
)
def test_log_probabilities_and_two_updates_match_on_a_mesh(family, models):
    folder = model_of(models, family)
    algorithm = make_algorithm(folder, mesh=(2, 2), tokens=320, **OPTIMIZER)
    reference = naive.Trainer(naive.load(folder), algorithm.config)
    batches = [make_groups(seed, prompt_lengths=(1, 150, 60)) for seed in (0, 1)]
    pairs = pairs_of(batches[0])
    np.testing.assert_allclose(
        score(algorithm.learner, pairs), naive.logprobs(reference.model, pairs), atol=2e-4, rtol=0
    )
    for groups in batches:
        loss = train_on(algorithm, groups, RATE)["loss"]
        assert loss == pytest.approx(reference.step(groups), abs=1e-4)
    for ours, theirs, tolerance in (("mu", "exp_avg", 1e-3), ("params", "params", 1e-4)):
        found, wanted = state_of(algorithm, ours), reference.state(theirs)
        tiny.assert_close(naive.shaped_as(found, wanted), wanted, tolerance)


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=[pytest.mark.extra] * (name not in EVERY_RUN)) for name in SETTINGS],
)
def test_ppo_with_adapters_samples_its_own_policy_and_exports_it(family, models, tmp_path):
    folder = model_of(models, family)
    job, out = tiny.Job(folder, tmp_path), tmp_path / "out"
    keys = {"algorithm__name": "ppo", "model__lora": {"rank": 4}, "train__passes": 1}
    metrics = job.train(
        checkpoint__every_steps=1, train={"steps": 2, "learning_rate": 1e-2}, **keys
    ).metrics
    assert max(record["sampling/logprob_gap"] for record in metrics) < 1e-4

    assert (
        main(["export", str(tmp_path / "run"), str(out), "--step", "1", "--dtype", "float32"]) == 0
    )
    assert Weights(weight_files(out)).shapes == Weights(weight_files(folder)).shapes
    pairs = [(sample["prompt_ids"], sample["completion_ids"]) for sample in job.samples(2)]
    sampled = np.concatenate([sample["logprobs"] for sample in job.samples(2)])
    np.testing.assert_allclose(naive.logprobs(naive.load(out), pairs), sampled, atol=2e-4)
    assert np.abs(naive.logprobs(naive.load(folder), pairs) - sampled).max() > 1e-2
