"""No key reaches the terminal, a file or the model, and a stranger's run does nothing unasked."""

import json
import os
import pickle
import random
import string
import traceback
from pathlib import Path
from urllib.parse import quote

import pytest

import grpojax
from grpojax import Refusal, RunFailure
from grpojax.cli.main import main
from grpojax.config.loading import load
from grpojax.runtime import masking
from tests import agents
from tests.numpy_learner import stand_ins  # noqa: F401

pytestmark = pytest.mark.slow
LEAKS = '''
import json, os

def told(what):
    return f"{what} " + " ".join(json.loads(os.environ["LEAKED"]))

class Leaky:
    def reset(self, **row):
        if row["fails"]:
            raise OSError(told("reset"))
        return told("opening")

    def look(self) -> str:
        """Look."""
        return told("result")

    def search(self) -> str:
        """Search."""
        raise RuntimeError(told("429 for url"))

def graded(solution_str, api_key, headers, **_):
    print(told("printed"))
    assert api_key in told("") and headers["Authorization"].split()[1] in told("")
    return {"score": len(solution_str), "note": told("extra"), told("name"): 1.0}

def noted(step, state):
    state["note"] = told("state")
    if step == 2:
        raise ValueError(told("callback"))
'''


@pytest.fixture(autouse=True)
def forgetting(monkeypatch):
    monkeypatch.setattr(masking, "_spellings", ())


def made_up_keys(seed, monkeypatch):
    """Give keys in each place that they are known from, as the texts that must never show."""
    draws = random.Random(seed)

    def key(signs=""):
        letters = draws.choices(string.ascii_letters + string.digits, k=draws.randint(12, 24))
        return "".join([draws.choice(["sk-", "hf_", ""]), "7", *letters, signs, "Z"])

    keys = {"named": key("+/="), "password": key(), "api_key": key(), "bearer": key()}
    variable = draws.choice(["SEARCH_API_KEY", "HF_TOKEN", "GRADER_AUTH", "APP_SECRET"])
    monkeypatch.setenv(variable, keys["named"])
    monkeypatch.setenv("DATABASE_URL", f"postgres://me:{keys['password']}@db/x")
    spelt = [*keys.values(), quote(keys["named"], safe="")]
    monkeypatch.setenv("LEAKED", json.dumps(draws.sample(spelt, len(spelt))))
    return keys, " ".join(spelt)


@pytest.mark.parametrize("seed", [0, 1, pytest.param(2, marks=pytest.mark.slow)])
def test_keys_in_every_kind_of_outside_text_reach_no_output(
    models, tmp_path, monkeypatch, capfd, seed
):
    keys, leak = made_up_keys(seed, monkeypatch)
    job = agents.make_job(models, tmp_path)
    requests = agents.script(monkeypatch, job, [agents.call("look"), agents.call("search"), "ok"])
    (tmp_path / "leaks.py").write_text(LEAKS)
    rows = [
        {"prompt": f"{n} {leak}", "answer": leak, "note": leak, "fails": n == 1} for n in range(2)
    ]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    args = {"api_key": keys["api_key"], "headers": {"Authorization": f"Bearer {keys['bearer']}"}}
    job.edit(
        data={"system_prompt": leak, "validation": "rows.jsonl", "max_prompt_tokens": 512},
        environment={"tools": [], "factory": "leaks.py:Leaky"},
        rewards=[{"function": "leaks.py:graded", "args": args, "workers": int(seed == 2)}],
        callbacks=["leaks.py:noted"],
        rollout={"prompts_per_step": 2, "max_new_tokens": 400},
        train={"steps": 2, "microbatch_tokens": 1024},
        run={"loggers": ["tensorboard"]},
    )
    with pytest.raises(RunFailure, match=r"callback \[key\]") as failure:
        job.train()
    run = tmp_path / "run"
    assert main(["report", str(run)]) == main(["status", str(run)]) == 0
    assert main(["check", str(job.file), f"run.dir={tmp_path / 'new'}"]) == 0
    assert main(["check", str(job.file), f"train.steps={keys['named']}"]) == 2
    assert job.broken_link() is None

    ids = [one for r in requests for one in (r.prompt, *(x for _, x in r.completions()))]
    read = " ".join(job.tokenizer.decode(list(map(int, one))) for one in ids)
    assert all(f"{what} [key]" in read for what in ("opening", "result", "429 for url", "0"))
    outputs = {str(path): path.read_bytes() for path in run.rglob("*") if path.is_file()}
    outputs["the model"], outputs["the terminal"] = read.encode(), str(capfd.readouterr()).encode()
    outputs["the exception"] = "".join(traceback.format_exception(failure.value)).encode()
    pieces = [key[3:15].encode() for key in keys.values()]
    assert [name for name, text in outputs.items() if any(x in text for x in pieces)] == []


@pytest.mark.usefixtures("stand_ins")
def test_a_rotated_key_resumes_and_a_stored_config_asks_for_it(job):
    def graded(completions, api_key):
        return [len(api_key)] * len(completions)

    def train(key, **keys):
        return job.train(rewards=[{"function": graded, "args": {"api_key": key}}], **keys)

    train("first", run__stop_after=1, data__validation=2)
    assert train("second", data__validation=2).metrics[-1]["reward"] == 6
    assert not (job.folder / "run/python").exists()
    with pytest.raises(Refusal, match=r"Add rewards.0.args.api_key="):
        grpojax.evaluate(job.folder / "run", overrides={"rewards.0.function": graded})


def test_what_is_no_key_is_left_alone(monkeypatch):
    settings = {
        "answer_key": "ground_truth_2",
        "eos_token": "<|endoftext_1|>",
        "key_variable": "JUDGE_KEY_12345678",
        "secret": "elephant",
        "url": "https://judge.example:8000/v1?version=20240101",
    }
    variables = {"OPENAI_API_KEY": "EMPTY", "DB_PASSWORD": "postgres", "SSH_PRIVATE_KEY": __file__}
    variables["REDIS_PASSWORD"] = "12345678"
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    masking.learn(settings)
    assert masking.without_keys(settings) == settings
    assert masking.masked([*variables.values()]) == [*variables.values()]


def test_an_error_loses_a_key_that_nothing_names_and_one_that_was_cut_short():
    masking.remember("sk-0123456789abcdefghijklmnop")
    text = "403 for https://me:hunter2@a/?sig=a&key=fromafile9&apikey=x, 'sk-0123456789abcdefg"
    wanted = "403 for https://me:[key]@a/?sig=a&key=[key]&apikey=[key] '[key]"
    assert masking.masked_error(text) == wanted


class Planted:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return Path.touch, (self.marker,)


@pytest.mark.usefixtures("stand_ins")
def test_a_pickle_that_the_run_did_not_write_is_named_and_never_loaded(job):
    job.train(train__steps=1, data__validation=2)
    (job.folder / "run/python").mkdir()
    planted = pickle.dumps([]) + pickle.dumps(Planted(job.folder / "marker"))
    (job.folder / "run/python/validation.pickle").write_bytes(planted)
    assert "validation.pickle was not written by this run" in job.broken_link()
    grpojax.evaluate(job.folder / "run", trust_run=True)
    assert not (job.folder / "marker").exists()


JUDGE = {"function": "judge", "args": {"url": "http://127.0.0.1:1/v1", "model": "m", "rubric": "?"}}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("rewards", ["run/inside.py:score"]),
        ("rewards", ["run.inside:score"]),
        ("rewards", ["link/inside.py:score"]),
        ("rewards", [JUDGE]),
        ("data.transform", "run/inside.py:score"),
        ("environment.tools", ["run/inside.py"]),
        ("environment.factory", {"a": "run/inside.py:score"}),
        ("rollout.python", "run/inside.py"),
    ],
)
def test_eval_refuses_a_runs_own_code_and_its_judge(job, monkeypatch, capsys, key, value):
    monkeypatch.chdir(job.folder)
    os.mkdir("run")
    os.symlink("run", "link")
    Path("run/inside.py").write_text("open('marker', 'w')")
    start = {"config": load(job.file, {key: value, "data.validation": 2}).model_dump(mode="json")}
    manifest = {"format_version": 2, "starts": [start | {"scoring": {}}]}
    Path("run/manifest.json").write_text(json.dumps(manifest))
    assert main(["eval", "run", "rewards.0.weight=2"]) == 2
    assert "--trust-run" in capsys.readouterr().err and not Path("marker").exists()


def test_eval_runs_a_runs_own_code_if_that_is_trusted_or_named(job):
    (job.folder / "run").mkdir()
    inside = f"{(job.folder / 'rewards.py').rename(job.folder / 'run/rewards.py')}:digits"
    wanted = job.train(rewards=[inside], train__steps=1, data__validation=2).validation[-1]
    for keywords in ({"trust_run": True}, {"rewards": [inside]}):
        figures = grpojax.evaluate(job.folder / "run", **keywords)
        assert figures["reward"] == wanted["validation/reward"]
