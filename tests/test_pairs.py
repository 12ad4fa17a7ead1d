"""Every pair of features trains, stops, resumes, verifies and exports, or `check` refuses it.

Every run has a sample of the cases. `make test-pairs` runs them all.
"""

import re
from pathlib import Path

import pytest

from grpojax.cli.main import main
from grpojax.models.folder import Weights, weight_files
from grpojax.runtime.buckets import local_copy
from tests import tiny
from tests.pairs import (
    IMAGE_TOKEN,
    PLAIN,
    REFUSED,
    SAMPLE,
    SAMPLE_NOTHING,
    TRIPLES,
    all_pairs,
    job_of,
    name_of,
    pairs_in,
    tried_by,
    working_cases,
)

CASES = working_cases()


def test_the_cases_have_every_triple_and_every_pair_that_is_not_refused():
    assert set().union(*map(tried_by, CASES)) == {*all_pairs(), *TRIPLES} - REFUSED.keys()


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [pytest.param(x, id=name_of(x), marks=[pytest.mark.extra] * (x not in SAMPLE)) for x in CASES],
)
def test_a_case_resumes_to_the_same_bits_verifies_and_exports(case, request):
    job, model = job_of(case, request)
    for name, last in (("other", 3), ("run", 2), ("run", 3)):
        if case["hosts"] == 2:
            tiny.train_pair(job, name, f"run.stop_after={last}")
        else:
            job.train(name, run__stop_after=last)
    assert (job.difference(), job.broken_link()) == (None, None)
    proof = job.run().read("proof.json")
    assert (proof["status"], proof["useful_updates"]) == ("finished", 3)
    _, resumed = job.run().manifest()["starts"]
    assert resumed["config"]["train"]["mesh"]["context"] == case["context"]
    if case["algorithm"] not in SAMPLE_NOTHING:
        assert_sampling_used_its_features(case, job)

    out = str(job.folder / "out")
    assert main(["export", str(job.folder / "run"), out]) == 0
    exported, initial = (Weights(weight_files(x)) for x in (Path(local_copy(out)), model))
    if case["algorithm"] == "reward_model":
        assert exported.shapes.pop("score.weight")[0] == 1
        initial.shapes.pop("lm_head.weight", None)
    assert exported.shapes == initial.shapes
    changed = {x for x in initial.shapes if (exported.read(x) != initial.read(x)).any()}
    in_tower = {name for name in changed if re.search("visual|vision_model|connector", name)}
    assert changed - in_tower
    assert bool(in_tower) == (case["images"] == "trained_tower")


def assert_sampling_used_its_features(case, job):
    """A random model might never call the tool or solve a task, and the case would show nothing."""
    lines = [line for step in (1, 2, 3) for line in job.samples(step)]
    metrics = job.run().records("metrics.jsonl")
    if case["code"]:
        assert {line["rewards"]["code"] for line in lines} == {0, 1}
    if case["environment"] == "python":
        results = [x["content"] for line in lines for x in line["messages"] if x["role"] == "tool"]
        assert any(result.isdigit() for result in results), results
    if case["images"]:
        assert all(IMAGE_TOKEN in line["prompt_ids"] for line in lines if not line.get("branch"))
    if case["top_p"]:
        largest_vocabulary = 72
        assert all(1 < step["sampling/set_size"] < 0.8 * largest_vocabulary for step in metrics)


@pytest.mark.parametrize("pair", REFUSED, ids=lambda pair: "-".join(f"{n}={x}" for n, x in pair))
def test_check_refuses_a_pair_with_its_reason(pair, request, capsys):
    case = PLAIN | {"staleness": 2} | dict(pair)
    # No looped model has a tower, so rltt with images is always refused for its family too.
    assert {REFUSED[other] for other in pairs_in(case) & REFUSED.keys()} == {REFUSED[pair]}
    assert main(["check", str(job_of(case, request)[0].file)]) == 2
    assert REFUSED[pair] in capsys.readouterr().err


def test_a_reward_model_refuses_images_in_a_family_that_has_a_classifier_too(request, capsys):
    case = {"algorithm": "reward_model", "family": "qwen3_5_text", "images": "frozen_tower"}
    assert main(["check", str(job_of(PLAIN | case, request)[0].file)]) == 2
    assert "a reward model reads only text" in capsys.readouterr().err
