"""Towers in the learner, against transformers."""

import re
from functools import cache

import numpy as np
import pytest

from grpojax.learner.sample import TrainingSample
from tests import naive, vision
from tests.parts import make_algorithm, state_of, train_on
from tests.tiny import assert_close

RATE = 3e-3
OPTIMIZER = {"train__learning_rate": RATE, "train__epsilon": 1e-4, "train__weight_decay": 0.1}


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return cache(lambda family: vision.write_model(family, tmp_path_factory.mktemp(family)))


class Naive(naive.Trainer):
    def run(self, model, sample):
        model.media = sample["c"].branches[0].media
        return super().run(model, sample)

    def state(self, part):
        found = {re.sub("(language|text)_model.", "", n): x for n, x in super().state(part).items()}
        return {
            name: x.reshape(len(x), -1) if "patch" in name and x.ndim > 2 else x
            for name, x in found.items()
        }


def samples_of(groups):
    branches = [(n, e.branches[0]) for n, group in enumerate(groups) for e in group.episodes]
    return [TrainingSample.of(n, b.prompt.ids, b.ids, b.media) for n, b in branches]


def logprobs(model, samples):
    found = []
    for sample in samples:
        model.media = sample.media
        found.append(naive.logprobs(model, [(sample.prefix, sample.ids)]))
    return np.concatenate(found)


def scored(learner, samples, model="policy"):
    return np.concatenate([scores.logprobs for scores in learner.forward(samples, model)])


def cases():
    usual = {("idefics3", "frozen"), ("qwen3_vl", "trained")}
    for case in ((family, tower) for family in vision.SETTINGS for tower in ("frozen", "trained")):
        yield pytest.param(*case, marks=[] if case in usual else pytest.mark.extra)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "tower"), list(cases()))
def test_scores_and_two_updates_match_transformers_on_a_mesh(seeing, family, tower):
    keys = {"model__vision": True, "model__freeze_vision": tower == "frozen"}
    keys |= {"algorithm__kl_coef": 0.5, "tokens": 256 if "3_5" in family else 112}
    algorithm = make_algorithm(seeing(family), mesh=(2, 2), **OPTIMIZER, **keys)
    model, batches = (
        vision.load(seeing(family)),
        [vision.groups_with_images(family, n) for n in (0, 1)],
    )
    samples = samples_of(batches[0])
    assert scored(algorithm.learner, samples) == pytest.approx(logprobs(model, samples), abs=1e-4)
    for name, parameter in model.named_parameters():
        if name.startswith(("model.vis", "model.connector")):
            parameter.requires_grad = tower == "trained"
    reference = Naive(model, algorithm.config)
    for groups in batches:
        loss = train_on(algorithm, groups, RATE)["loss"]
        assert loss == pytest.approx(reference.step(groups), abs=1e-4)
    assert_close(state_of(algorithm, "mu"), reference.state("exp_avg"), 5e-4)
    assert_close(state_of(algorithm, "params"), reference.state("params"), 1e-4)
    assert scored(algorithm.learner, samples) == pytest.approx(logprobs(model, samples), abs=1e-3)
