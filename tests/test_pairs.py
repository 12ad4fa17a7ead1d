"""Every pair of features trains, stops, resumes, verifies and exports, or `check` refuses it.

Every run has a sample of the cases. `make test-pairs` runs them all.
"""

import random

import pytest

from grpojax.cli.main import main
from grpojax.models.folder import Weights, weight_files
from tests import tiny
from tests.pairs import (
    PLAIN,
    REFUSED,
    all_pairs,
    job_of,
    name_of,
    pairs_in,
    tried_by,
    working_cases,
)

CASES = working_cases()
ON_JAX = [case for case in CASES if case["engine"] == "jax" and name_of(case).count("-") > 2]
SAMPLE = random.Random(0).sample([case for case in ON_JAX if case["hosts"] == 1], 3)


def test_the_cases_have_every_pair_that_is_not_refused():
    assert set().union(*map(tried_by, CASES)) == set(all_pairs()) - REFUSED.keys()


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [pytest.param(x, id=name_of(x), marks=[pytest.mark.extra] * (x not in SAMPLE)) for x in CASES],
)
def test_a_case_resumes_to_the_same_bits_verifies_and_exports(case, request, tmp_path):
    job, model = job_of(case, request)
    for name, last in (("other", 3), ("run", 2), ("run", 3)):
        if case["hosts"] == 2:
            tiny.train_pair(job, name, f"run.stop_after={last}")
        else:
            job.train(name, run__stop_after=last)
    assert (job.difference(), job.broken_link()) == (None, None)
    proof = job.run().read("proof.json")
    assert (proof["status"], proof["useful_updates"]) == ("finished", 3)
    assert len(job.run().manifest()["starts"]) == 2
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    exported, initial = (Weights(weight_files(folder)) for folder in (tmp_path / "out", model))
    if case["algorithm"] == "reward_model":
        assert exported.shapes.pop("score.weight")[0] == 1
        initial.shapes.pop("lm_head.weight", None)
    assert exported.shapes == initial.shapes
    assert any((exported.read(name) != initial.read(name)).any() for name in initial.shapes)


@pytest.mark.parametrize("pair", REFUSED, ids=lambda pair: "-".join(f"{n}={x}" for n, x in pair))
def test_check_refuses_a_pair_with_its_reason(pair, request, capsys):
    case = PLAIN | {"staleness": 2} | dict(pair)
    assert pairs_in(case) & REFUSED.keys() == {pair}
    assert main(["check", str(job_of(case, request)[0].file)]) == 2
    assert REFUSED[pair] in capsys.readouterr().err
