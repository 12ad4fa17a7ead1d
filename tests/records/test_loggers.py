import json
import shutil

import pytest
from huggingface_hub import ModelCard

from grpojax import Refusal
from grpojax.cli.main import main
from grpojax.records import model_card


def test_tensorboard_has_each_step_once_after_a_resume_that_redoes_one(job):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    keys = {"run__loggers": ["tensorboard"], "checkpoint__every_steps": 1}
    job.train(run__stop_after=2, **keys)
    shutil.rmtree(job.run().checkpoint(2))
    metrics = job.train(**keys).metrics
    events = EventAccumulator(str(job.folder / "run/tensorboard")).Reload().Scalars("reward")
    assert [(e.step, e.value) for e in events] == [
        (m["step"], pytest.approx(m["reward"])) for m in metrics
    ]


@pytest.mark.slow
def test_wandb_gets_one_run_across_a_resume(job):
    for step in (2, 3):
        job.train(run__loggers=["wandb"], run__stop_after=step)
    stores = sorted(job.folder.glob("run/wandb/offline-run-*/*.wandb"))
    assert [store.name for store in stores] == [f"run-{job.run().manifest()['run_id']}.wandb"] * 2
    assert all(b"rewards/digits/mean" in store.read_bytes() for store in stores)
    [file] = job.folder.glob("run/wandb/offline-run-*/files/media/table/*.json")
    table = json.loads(file.read_text())
    assert table["data"] == [[x[name] for name in table["columns"]] for x in job.run().samples(1)]
    assert {"completion", "reward"} < set(table["columns"])


@pytest.mark.slow
def test_mlflow_gets_one_run_across_a_resume(job, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (job.folder / "mlruns").as_uri())
    import mlflow

    keys = {"run__loggers": ["mlflow"], "data__validation": 2, "validation__samples": 2}
    with pytest.raises(Refusal, match="MLflow did not start"):
        job.train(**keys)
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    job.train(run__stop_after=2, **keys)
    metrics = job.train(**keys).metrics
    client = mlflow.MlflowClient()
    [run] = client.search_runs(["0"])
    history = client.get_metric_history(run.info.run_id, "reward")
    assert sorted((x.step, x.value) for x in history) == [(m["step"], m["reward"]) for m in metrics]
    assert "validation/pass_at_2" in run.data.metrics
    assert (run.info.status, run.data.params["algorithm.name"]) == ("FINISHED", "grpo")


def test_an_exports_card_has_the_settings_and_the_head_and_no_folder(job):
    job.train()
    assert main(["export", str(job.folder / "run"), str(job.folder / "out")]) == 0
    card = ModelCard.load(job.folder / "out/README.md")
    facts = json.loads(card.text.split("```")[1].removeprefix("json"))
    assert facts["chain_head"] == job.run().read("proof.json")["chain_head"]
    assert (facts["step"], facts["algorithm"]["name"]) == (3, "grpo")
    assert (card.data.library_name, card.data.base_model) == ("transformers", None)
    assert str(job.folder.parent) not in card.content


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ("/home/me/rewards.py:score", "rewards.py:score"),
        ("s3://private/sets/train.jsonl", "train.jsonl"),
        ("http://judge.internal:8000", ""),
        ("https://judge.internal/v1/?token=a/b", "v1"),
        ("Qwen/Qwen3-8B", "Qwen/Qwen3-8B"),
    ],
)
def test_a_card_names_no_server(value, shown):
    assert model_card._public({"a": [value]}) == {"a": [shown]}
