"""Runs that earlier releases stored."""

import json
import shutil
import tarfile

import pytest

from grpojax import Refusal
from grpojax.cli.main import main
from grpojax.records.folder import FORMAT_VERSION
from tests.conftest import ROOT
from tests.tiny import Job, flip_a_bit


@pytest.fixture
def stored(tmp_path, monkeypatch):
    def stored(name):
        with tarfile.open(ROOT / f"tests/fixtures/{name}.tar.gz") as archive:
            archive.extractall(tmp_path, filter="data")
        monkeypatch.chdir(tmp_path)
        return Job(None, tmp_path)

    return stored


BOTH = ["format_1", pytest.param("format_1_ahead", marks=pytest.mark.slow)]


@pytest.mark.parametrize("name", BOTH)
def test_format_1_opens_verifies_compares_resumes_and_exports(stored, name):
    job = stored(name)
    proof = job.run().read("proof.json")
    shutil.copytree("run", "other")
    for words in (["status", "run"], ["report", "run"], ["verify", "run", "--skip-inputs"]):
        assert main(words) == 0
    assert main(["compare", "run", "other"]) == 0
    assert [record["step"] for record in job.train().metrics] == [1, 2, 3]
    assert (job.broken_link(), job.arrays()["adam/count"]) == (None, 3)
    assert job.difference().startswith("step 3 is only in")
    assert job.run().read("proof.json")["before_hash"] == proof["before_hash"]
    assert job.run().manifest()["format_version"] == FORMAT_VERSION
    assert main(["export", "run", "out", "--step", "2"]) == 0


@pytest.mark.slow
def test_the_batch_and_the_kl_coefficient_of_format_1_are_taken_up(stored):
    job = stored("format_1_ahead")
    progress = json.loads((job.run().checkpoint(2) / "progress/metadata").read_text())
    assert job.train().metrics[2]["kl_coef"] == progress["kl_coef"] != 0.1
    assert [
        (s["completion_ids"], s["logprobs"], s["reward"], s["policy_version"])
        for s in job.samples(3)
    ] == [
        (c["ids"], c["logprobs"], c["reward"], 1)
        for group in progress["ahead"]["groups"]
        for c in group["completions"]
    ]
    flip_a_bit(job.run().checkpoint(3) / "ahead.npz")
    assert "ahead.npz" in job.broken_link()


def test_runs_of_two_formats_are_compared_by_their_samples(stored):
    job = stored("format_1")
    job.train("other", run__stop_after=2)
    job.train("third", run__stop_after=2, run__seed=1, data__shuffle=False)
    assert "tokens" not in (job.difference() or "")  # Another processor may round otherwise.
    assert job.difference("run", "third") == "step 1: the tokens differ"


def test_a_later_format_is_refused(stored):
    job = stored("format_1")
    manifest = job.run().manifest() | {"format_version": FORMAT_VERSION + 1}
    (job.folder / "run/manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(Refusal, match=f"format_version {FORMAT_VERSION + 1}"):
        job.train()
