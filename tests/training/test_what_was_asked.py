"""A setting takes effect or is refused, and a stored config repeats its run."""

import json
import shutil

import pytest

import grpojax
from grpojax import Refusal
from grpojax.cli.main import main
from grpojax.config import yaml_text
from grpojax.config.loading import load
from grpojax.placement import gpus
from grpojax.planning import commits
from grpojax.planning.plan import make_plan
from grpojax.training.stored import portable_config
from tests import agents, tiny
from tests.numpy_learner import stand_ins  # noqa: F401

pytestmark = pytest.mark.slow
FIRST, SECOND = "a" * 40, "b" * 40


def stored_config(job, name="run"):
    return yaml_text.parse((job.folder / name / "config.yaml").read_text(), "")


def rows_trained(job, name):
    steps = job.run(name).sampled_steps()
    return [sample["row_id"] for step in steps for sample in job.samples(step, name)[::4]]


@pytest.fixture
def publish(models, tmp_path, monkeypatch):
    """Give a function that moves `main` of the model us/tiny, in a hub's cache that is offline."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (refs := tmp_path / "hub/models--us--tiny/refs").mkdir(parents=True)

    def publish(commit, template):
        tiny.save_tokenizer(shutil.copytree(models(), refs.parent / "snapshots" / commit), template)
        (refs / "main").write_text(commit)

    return publish


@pytest.mark.usefixtures("stand_ins")
def test_a_run_stays_on_its_commit_when_the_hub_moves_on(job, publish):
    publish(FIRST, tiny.TEMPLATE)
    job.edit(model={"name": "us/tiny"}, algorithm={"teacher": "us/tiny"})
    job.train(run__stop_after=2)
    publish(SECOND, "W" + tiny.TEMPLATE)
    job.train()
    config = stored_config(job)
    assert config["model"]["revision"] == config["algorithm"]["teacher_revision"] == FIRST
    grpojax.train(job.folder / "run/config.yaml", overrides={"run.dir": job.folder / "other"})
    assert job.difference() is None
    assert main(["export", str(job.folder / "run"), str(out := job.folder / "out")]) == 0
    assert json.loads((out / "tokenizer_config.json").read_text())["chat_template"] == tiny.TEMPLATE
    new = make_plan(load(job.file, {"run.dir": job.folder / "new"}))
    assert new.config.model.revision == SECOND


@pytest.mark.usefixtures("stand_ins")
def test_the_data_sets_of_a_mixture_are_pinned(job, publish):
    repo = job.folder / "hub/datasets--us--rows"
    for path in (repo / "refs/main", repo / "snapshots" / FIRST / "README.md"):
        path.parent.mkdir(parents=True)
        path.write_text(FIRST)
    config = load(job.file, {"data.train": [{"source": {"hub": "us/rows"}}, {"source": "/a.csv"}]})
    assert commits.pinned(config, commits.downloaded(config)).data.train == [
        {"source": {"hub": "us/rows", "revision": FIRST}},
        {"source": "/a.csv"},
    ]


def test_a_changed_tokenizer_is_refused_by_export_eval_and_a_resume(job, models, capsys):
    model, run = shutil.copytree(models(), job.folder / "model"), str(job.folder / "run")
    job.edit(model={"name": str(model)}, data={"validation": 2})
    job.train(run__stop_after=1)
    tiny.save_tokenizer(model, "W" + tiny.TEMPLATE)
    out = str(job.folder / "out")
    for words in (["export", run, out], ["eval", run, "--step", "0"], ["train", str(job.file)]):
        assert main(words) == 2 and "tokenizer_config.json" in capsys.readouterr().err
    assert main(["export", run, out, f"model.name={models()}"]) == 0


@pytest.mark.usefixtures("stand_ins")
def test_a_later_stage_names_the_step_that_it_began_at(job):
    job.train("first", train__steps=1)
    job.train(model__name=job.folder / "first", run__stop_after=1)
    assert stored_config(job)["model"]["name"] == str(job.folder / "first/checkpoints/1")
    shutil.rmtree(job.folder / "first")
    assert grpojax.train(job.folder / "run/config.yaml", overrides={"run.stop_after": 2}).step == 2


def test_a_preset_that_the_configs_keys_undo_is_refused(job, capsys):
    job.edit(algorithm={"name": "dr_grpo", "scale": "group"})
    assert main(["check", str(job.file), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["algorithm"] == "dr_grpo with scale group"
    with pytest.raises(Refusal, match="would undo all of that preset"):
        job.train(algorithm__aggregation="token_mean")


@pytest.mark.usefixtures("stand_ins")
def test_a_fork_onto_new_rows_trains_its_whole_epoch_also_across_a_resume(job):
    job.train(train__steps=2)
    rows = [{"prompt": f"row {n}"} for n in range(6)]
    fork = {"run__resume_from": job.folder / "run", "data__train": rows, "train__epochs": 1}
    job.train("other", run__stop_after=3, **fork)
    assert job.train("other", **fork).step == 5
    assert len(set(rows_trained(job, "other"))) == 6
    assert job.broken_link("other") is None


@pytest.mark.usefixtures("stand_ins")
def test_a_fork_with_larger_steps_finishes_the_rows_of_its_epoch(job):
    job.edit(data={"train": [{"prompt": f"row {n}"} for n in range(8)]})
    job.train(train__epochs=1, run__stop_after=2)
    fork = {"run__resume_from": job.folder / "run", "rollout__prompts_per_step": 4}
    job.train("other", train__epochs=1, **fork)
    trained = rows_trained(job, "run") + rows_trained(job, "other")
    assert len(trained) == len(set(trained)) == 8


def test_an_evaluation_is_planned_for_its_own_host(job):
    job.train(train__steps=1, data__validation=2)
    manifest = job.run().manifest()
    manifest["starts"][0]["config"]["rollout"] |= {"tensor_parallel": 2, "devices": 2}
    (job.folder / "run/manifest.json").write_text(json.dumps(manifest))
    config, one = load(portable_config(job.run())), gpus.imagined("1xH100")
    plan = make_plan(config, imagined=one, for_training=False, evaluated=job.run())
    assert plan.config.rollout.width == 1


@pytest.mark.parametrize("column", ["task", "source", "hub"])
@pytest.mark.usefixtures("stand_ins")
def test_rows_from_python_are_rows_whatever_their_columns(job, column):
    keys = {"data.transform": lambda row: {"prompt": row[column]}, "train.steps": 1}
    grpojax.train(job.file, data=[{column: "arithmetic"}, {column: "products"}], overrides=keys)
    assert job.run().read("proof.json")["train_rows"] == 2


def test_a_resume_names_the_tool_whose_description_was_edited(models, tmp_path, monkeypatch):
    job = agents.make_job(models, tmp_path)
    agents.script(monkeypatch, job, ["ok"])
    job.train()
    (tmp_path / "tools.py").write_text(agents.TOOLS.replace("Add one.", "Count up."))
    with pytest.raises(Refusal, match=r"description .* of the tool add") as refusal:
        job.train(train__steps=2)
    assert "training data" not in str(refusal.value)


def test_rows_that_pass_the_models_positions_are_refused(job, models):
    job.edit(model={"name": str(models(max_position_embeddings=20))})
    with pytest.raises(Refusal, match="its 12 tokens and 9 new ones pass the model's 20 positions"):
        job.train(rollout__max_new_tokens=9)
    sft = {"algorithm.name": "sft", "rollout.max_new_tokens": 64}

    def plan_for(answer):
        (job.folder / "rows.jsonl").write_text(json.dumps({"prompt": "1?", "completion": answer}))
        return make_plan(load(job.file, sft))

    assert len(plan_for("2" * 12).train) == 1
    with pytest.raises(Refusal, match="its 21 tokens pass"):
        plan_for("2" * 13)


def test_a_link_to_a_checkpoint_is_dropped_and_an_export_follows_one(job):
    job.edit(checkpoint={"every_steps": 1, "keep_latest": 1})
    job.train(run__stop_after=1)
    (disk := job.folder / "disk/out").mkdir(parents=True)
    job.run().checkpoint(1).symlink_to(job.run().checkpoint(1).rename(disk.with_name("1")))
    assert job.train().status == "finished"
    assert [path.name for path in job.run().path.glob("checkpoints/*")] == ["3"]
    assert (disk.with_name("1") / "seal.json").exists()
    (job.folder / "out").symlink_to(disk)
    assert main(["export", str(job.folder / "run"), str(job.folder / "out")]) == 0
    assert {"config.json", "model.safetensors"} < {path.name for path in disk.iterdir()}
    assert not list(disk.glob(".*"))


@pytest.mark.usefixtures("stand_ins")
def test_the_callers_wandb_run_is_logged_to_and_left_open(job):
    import wandb

    with wandb.init(dir=job.folder, mode="offline", config={"model": "mine"}) as run:
        job.train(train__steps=1, run__loggers=["wandb"])
        run.log({"test": 1})
        assert (run.summary["step"], run.summary["test"], run.config["model"]) == (1, 1, "mine")
