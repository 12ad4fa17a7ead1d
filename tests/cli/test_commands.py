import json
import os
import pty
import shutil
import subprocess
import sys

import pytest

from grpojax.chat.tokenizer import Tokenizer
from grpojax.cli.main import main
from grpojax.rewards.summary import pass_at
from grpojax.training.build import trainer
from grpojax.training.evaluation import interval, majority_at
from tests.tiny import edit_config


def run(capsys, *words, status=0):
    capsys.readouterr()
    assert main(list(map(str, words))) == status
    return "".join(capsys.readouterr()[: 1 + bool(status)])


@pytest.mark.parametrize("command", ["train", "check"])
@pytest.mark.parametrize(
    ("word", "named"),
    [
        ("train.stpes=1", "train.steps"),
        ("data.train={folder}/absent.jsonl", "absent.jsonl does not exist"),
        ("model.name={folder}/gpt2", "'gpt2' is not supported"),
        ("data.max_prompt_tokens=11", "rows.jsonl, line 4"),
        ("checkpoint.keep_best=1", "data.validation is not set"),
        ("algorithm.name=rltt", "needs a looped model"),
        ("model.quantize=nf4", "needs model.lora"),
        ("rollout.python=/absent/python", "is not a program"),
        ("run.dir={folder}/rows.jsonl/run", "run.dir"),
    ],
)
def test_bad_input_is_refused_before_weights_load(
    job, models, capsys, monkeypatch, command, word, named
):
    monkeypatch.delattr(trainer, "load")
    edit_config(shutil.copytree(models(), job.folder / "gpt2"), model_type="gpt2")
    said = run(capsys, command, job.file, word.format(folder=job.folder), status=2)
    assert named in said and len(said.splitlines()) == 1
    assert not (job.folder / "run").exists()


def test_a_metric_that_can_never_exist_is_refused(job, capsys):
    words = "checkpoint.metric=validation/rewad", "data.validation=2"
    assert "validation/reward" in run(
        capsys, "check", job.file, "rewards=[length]", *words, status=2
    )
    assert "validation/reward" in run(capsys, "train", job.file, *words, status=2)
    assert job.run().records("metrics.jsonl") == []


def test_check_prints_the_plan_with_control_characters_spelt_out(job, capsys):
    rows = job.folder / "rows.jsonl"
    rows.write_text('{"prompt": "\\u001b[2J"}\n' * 2 + rows.read_text())
    words = "check", job.file, "train.epochs=1.5", f"data.validation={rows}"
    facts = json.loads(run(capsys, *words, "--json"))
    assert [
        facts[key] for key in ("train_rows", "planned_steps", "duplicate_rows", "overlapping_rows")
    ] == [9, 6, 1, 9]
    assert "<|im_start|>u\\x1b[2J" in run(capsys, *words)
    assert (
        json.loads(run(capsys, *words, "--json", "data.chat=false"))["prompts_digest"]
        != facts["prompts_digest"]
    )


@pytest.mark.slow
def test_eval_repeats_a_runs_own_validation(job, capsys):
    keys = {"data__validation": 3, "validation": {"samples": 4, "temperature": 1}}
    first, last = job.train(**keys).validation
    for words, wanted in (([], last), (["--step", 0], first), (["--step", "best"], last)):
        found = json.loads(run(capsys, "eval", job.folder / "run", "--json", *words))
        assert found["reward"] == pytest.approx(wanted["validation/reward"])
        assert found["interval"][0] <= found["reward"] <= found["interval"][1]
    assert "pass@4" in run(capsys, "eval", job.file, "data.validation=3", "validation.samples=4")
    assert "Saved steps: [3]" in run(capsys, "eval", job.folder / "run", "--step", 1, status=2)


def test_a_renamed_reward_keeps_its_way_of_reading_votes(job, capsys, monkeypatch):
    texts = ["The answer is (B)", "Answer: B.", "B", "C"]
    monkeypatch.setattr(Tokenizer, "decode", lambda _, ids: texts[: len(ids)])
    (rows := job.folder / "rows.jsonl").write_text('{"prompt": "?", "answer": "B"}\n')
    words = job.file, "--json", f"data.validation={rows}", "validation.samples=4"
    plain, renamed = (
        json.loads(run(capsys, "eval", *words, f"rewards=[{entry}]"))
        for entry in ("choice", "{function: choice, name: acc}")
    )
    assert (renamed["reward"], renamed["maj@4"], plain["maj@4"]) == (0.75, 1, 1)


def test_the_statistics_of_eval():
    assert pass_at(2, samples=4, passed=1) == 0.5
    votes = [("7", True), ("7", True), ("8", False), ("9", False)]
    assert [majority_at(k, votes) for k in (1, 3, 4)] == pytest.approx(
        [0.5, (1 + 1 + 1 / 3 + 1 / 3) / 4, 1]
    )
    assert interval([1] * 8 + [0] * 2) == pytest.approx([0.4902, 0.9433], abs=1e-4)
    assert interval([0.2, 0.4]) == pytest.approx([0.104, 0.496], abs=1e-3)


def test_score_prints_one_reward_for_each_row(tmp_path, capsys):
    (tmp_path / "rows.csv").write_text("completion,answer\nThe answer is 4,4\n5,4\n")
    assert (
        run(capsys, "score", tmp_path / "rows.csv", "--reward", "gsm8k")
        == '{"reward": 1.0}\n{"reward": 0.0}\n'
    )
    assert "completion_ids" in run(
        capsys, "score", tmp_path / "rows.csv", "--reward", "length", status=2
    )


def test_prepare_picks_disjoint_rows_whatever_their_order(job, capsys):
    lines = (job.folder / "rows.jsonl").read_text().splitlines(keepends=True)
    (job.folder / "mixed.jsonl").write_text("".join(lines[::-1] * 2))
    picked = []
    for name in ("rows", "mixed"):
        words = (
            "prepare",
            job.folder / f"{name}.jsonl",
            job.folder / name,
            "--train",
            4,
            "--validation",
        )
        run(capsys, *words, 3)
        picked.append(
            [
                (job.folder / name / f"{part}.jsonl").read_text().splitlines()
                for part in ("train", "validation")
            ]
        )
    assert picked[0] == picked[1]
    assert len({*picked[0][0], *picked[0][1]}) == 7
    assert "7 distinct rows" in run(capsys, *words, 4, status=2)
    assert "exists with other rows" in run(capsys, *words, 2, status=2)


def test_help_imports_no_jax():
    command = [sys.executable, "-X", "importtime", "-m", "grpojax", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "verify" in done.stdout
    assert not {"jax", "numpy"} & {line.split("|")[-1].strip() for line in done.stderr.splitlines()}


@pytest.mark.slow
def test_a_terminal_gets_a_bar_and_the_trainer_imports_no_torch(job):
    code = "import sys, grpojax; grpojax.train(sys.argv[1]); assert 'torch' not in sys.modules"
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        [sys.executable, "-c", code, job.file],
        stdout=theirs,
        env=os.environ | {"TERM": "xterm", "COLUMNS": "120"},
    )
    os.close(theirs)
    shown = b""
    with pytest.raises(OSError):
        while True:
            shown += os.read(ours, 4096)
    assert process.wait() == 0
    assert all(part in shown.decode() for part in ("━", "3/3", "reward", "ETA"))


@pytest.mark.parametrize(
    "words",
    [
        "train job.yaml run.dir=az://bucket/run",
        "train job.yaml data.train=https://user:secret@localhost/rows.jsonl",
        "train job.yaml model.name=hf://bucket/model",
        "export run az://bucket/out",
        "report run --out az://bucket/report.html",
        "train job.yaml data.chat_template=s3://bucket/chat.jinja",
    ],
)
def test_a_url_is_never_taken_for_a_local_folder(words, job, monkeypatch, capsys):
    monkeypatch.chdir(job.folder)
    before = set(job.folder.iterdir())
    assert main(words.split()) == 2
    message = capsys.readouterr().err
    assert "is a URL" in message and "secret" not in message
    assert set(job.folder.iterdir()) == before
