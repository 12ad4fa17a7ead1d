"""`score` on a run's own files gives the rewards of training."""

import json
import socket

import pytest

from grpojax.cli.main import main
from tests import agents

pytestmark = pytest.mark.slow
REWARDS = """
def verl(data_source, solution_str, ground_truth, extra_info):
    turns = extra_info["num_turns"]
    return ground_truth[1] + extra_info["level"] + len(data_source + solution_str) + 100 * turns

def trl(prompts, completions, completion_ids, tests, trainer_state, factor):
    texts = zip(prompts, completions, completion_ids, tests)
    epoch = trainer_state.epoch
    return [factor * len(str([p, c])) + sum(ids) + len(t) + epoch for p, c, ids, t in texts]
"""


def train(job, tests):
    rows = [
        {
            "prompt": [{"role": "user", "content": f"{n} + 1?"}],
            "data_source": "sums",
            "reward_model": {"ground_truth": [n, n + 1]},
            "extra_info": {"level": n},
            "tests": tests,
        }
        for n in range(4)
    ]
    (job.folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (job.folder / "own.py").write_text(REWARDS)
    job.edit(rewards=["own.py:verl", {"function": "own.py:trl", "args": {"factor": 2}}, "length"])
    job.train(train__steps=2, data__validation=1)


def assert_scored_alike(job, capsys, name, rewards):
    for reward in rewards:
        capsys.readouterr()
        function = reward if reward == "length" else f"{job.folder}/own.py:{reward}"
        assert main(["score", str(job.folder / "run" / name), "--reward", function]) == 0
        found = [json.loads(line)["reward"] for line in capsys.readouterr().out.splitlines()]
        assert found == [line["rewards"][reward] for line in job.run().records(name)]


@pytest.mark.parametrize("tests", ["x", "x" * 20_000], ids=["small rows", "large rows"])
def test_single_turns(job, capsys, tests):
    train(job, tests)
    assert_scored_alike(job, capsys, "samples/step_000002.jsonl", ["verl", "trl", "length"])
    assert_scored_alike(job, capsys, "validation/step_000002.jsonl", ["verl"])
    assert all(json.loads(s["answer"])[1] > 0 for s in job.samples(2))
    assert sum("row" in sample for sample in job.samples(2)) == (8 if tests == "x" else 2)


def test_episodes(models, tmp_path, monkeypatch, capsys):
    job = agents.make_job(models, tmp_path)
    agents.script(monkeypatch, job, [agents.call(x=1), "2"], ["three"])
    train(job, "x")
    assert_scored_alike(job, capsys, "samples/step_000002.jsonl", ["verl", "trl", "length"])


def test_code_is_not_sent_to_the_server_that_a_stored_run_names(job, capsys):
    row = {"prompt": "1?", "test_list": ["assert f() == 1"]}
    (job.folder / "rows.jsonl").write_text(f"{json.dumps(row)}\n" * 2)
    job.edit(rewards=["code"])
    job.train(train__steps=1)
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        manifest, url = (
            job.run().read("manifest.json"),
            f"http://127.0.0.1:{unanswered.getsockname()[1]}",
        )
        manifest["starts"][-1]["config"]["rewards"][0]["args"] = {"url": url}
        (job.folder / "run/manifest.json").write_text(json.dumps(manifest))
        capsys.readouterr()
        assert (
            main(["score", str(job.folder / "run/samples/step_000001.jsonl"), "--reward", "code"])
            == 0
        )
    assert [json.loads(line)["reward"] for line in capsys.readouterr().out.splitlines()] == [0] * 8


def test_a_sample_without_its_row_is_refused(tmp_path, capsys):
    sample = {"group": 0, "row_id": "a", "prompt": "1?", "completion": "1", "advantage": 0}
    (file := tmp_path / "old.jsonl").write_text(json.dumps(sample) + "\n")
    assert main(["score", str(file), "--reward", "length"]) == 2
    assert "line 1 lacks its `row`" in capsys.readouterr().err
