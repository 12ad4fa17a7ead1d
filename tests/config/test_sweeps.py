"""The runs of a sweep get their folders from their overrides."""

import pytest

from grpojax.config import yaml_text
from grpojax.config.loading import load, parse_overrides


@pytest.fixture
def folder_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.yaml").write_text("{model: {name: m}, data: {train: r}, rewards: [length]}")

    def folder_of(words="", trains=False):
        config = load("job.yaml", parse_overrides(words.split()))
        if trains:
            (folder := tmp_path / config.run.dir).mkdir(parents=True)
            stored = config.changed("model", dtype="float32").model_dump(mode="json")
            (folder / "config.yaml").write_text(yaml_text.write(stored))
            (folder / "metrics.jsonl").write_text("{}\n")
        return config.run.dir.removeprefix(f"{tmp_path}/")

    return folder_of


def test_another_run_gets_another_folder_and_each_command_resumes_its_own(folder_of, tmp_path):
    first, second = "train.learning_rate=1e-5 model.dtype=auto", "train.learning_rate=3e-5"
    assert folder_of(first, trains=True) == "runs/job"
    assert folder_of(second, trains=True) == "runs/job-learning_rate=3e-05"
    assert folder_of("run.seed=1 algorithm.name=dapo") == "runs/job-name=dapo,seed=1"
    for more in ("", "train.steps=99 run.stop_after=2 train.mesh.fsdp=2 rewards.0.workers=2"):
        assert folder_of(f"{first} {more}") == "runs/job"
        assert folder_of(f"{more} {second}") == "runs/job-learning_rate=3e-05"
    (tmp_path / "runs/job-base").mkdir()
    assert folder_of() == folder_of("model.name=moved") == "runs/job"
    assert folder_of(f"{second} run.dir=runs/job") == "runs/job"
    (tmp_path / "runs/job").rename(tmp_path / "gone")
    assert folder_of(second) == "runs/job-learning_rate=3e-05"


def test_a_folder_that_asks_for_the_overrides_is_the_same_whatever_ran_before(folder_of):
    own = "run.dir=s3://b/{overrides}"
    assert folder_of(own) == "s3://b/base"
    assert folder_of(f"{own} run.seed=3 run.stop_after=1") == "s3://b/seed=3"
    one, other = (folder_of(f"{own} model.name={name}/small") for name in "ab")
    assert one != other and one.startswith("s3://b/name=small-")
    keyed = {folder_of(f"{own} rewards.0.args.api_key={key}") for key in ("sk-one", "sk-other")}
    assert len(keyed) == 1 and "sk-" not in keyed.pop()
