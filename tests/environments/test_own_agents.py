"""Whole runs on users' agents and on public harnesses, against scripted turns."""

import itertools
import json
import os

import pytest

import grpojax
from grpojax import Refusal, RunFailure
from grpojax.cli.main import main
from grpojax.learner.learner import Learner
from grpojax.training.build import engines, trainer
from tests import agents, tiny
from tests.agents import END, call
from tests.conftest import ROOT, unavailable
from tests.numpy_learner import NumpyLearner
from tests.scripted_engine import ScriptedEngine
from tests.test_docs import blocks

ASKED = [{"role": "user", "content": "?"}]


@pytest.fixture
def job(models, tmp_path, monkeypatch):
    """The model calls any `add` once. Then its answers are 2 and 3, in turn."""
    job, answers = agents.make_job(models, tmp_path), itertools.cycle("23")

    def reply(request, number, seed, earlier):
        seen = job.tokenizer.decode([*request.prompt, *earlier], False)
        if "\nadd(" in seen and "<|im_start|>assistant" not in seen[:-22]:
            turn = call(a=1, b=1)
        elif "\nfinal_answer(" in seen:
            turn = call("final_answer", answer=next(answers))
        else:
            turn = next(answers)
        return job.tokenizer.encode(turn + END).ids

    monkeypatch.setattr(trainer, "Learner", NumpyLearner)
    monkeypatch.setattr(engines, "JaxEngine", lambda *_, **__: ScriptedEngine(reply))
    (tmp_path / "rows.jsonl").write_text('{"prompt": "1 + 1?", "answer": 2}\n')
    job.edit(environment={"tools": []}, rewards=[], rollout={"max_logprob_gap": 99})
    return job


def train(job, agent, **options):
    return grpojax.train(job.file, agent=agent, **options)


def metrics(job):
    return job.run().records("metrics.jsonl")


async def answer(client):
    return int((await client.chat(ASKED))["content"])


@pytest.mark.slow
@pytest.mark.parametrize("learner", [NumpyLearner, pytest.param(Learner, marks=pytest.mark.extra)])
@pytest.mark.parametrize(
    ("harness", "turns"),
    [("agents_sdk", 2), ("smolagents", 2), pytest.param("verifiers", 1, marks=pytest.mark.extra)],
)
def test_a_public_harness_trains_as_the_manual_has_it(job, monkeypatch, harness, turns, learner):
    if not (folder := ROOT / ".venv-harnesses/bin").exists():
        unavailable("the harnesses are missing: run `make .venv-harnesses`")
    for _, code in blocks(ROOT / "docs/own_agents.md"):
        if code.startswith("# "):
            (job.folder / code.split()[1]).write_text(code)
    monkeypatch.setattr(trainer, "Learner", learner)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    monkeypatch.setenv("HOME", str(job.folder))
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    tiny.edit_config(job.model, max_position_embeddings=8192)
    job.edit(
        data={"max_prompt_tokens": 5000 if harness == "smolagents" else 128},
        environment={"agent": ["python", f"with_{harness}.py"]},
        train={"steps": 2, "microbatch_tokens": "auto"},
    )
    job.train(**{"data__train": {"task": "blank"}} if harness == "verifiers" else {})
    for step, logged in zip((1, 2), metrics(job), strict=True):
        rewards = {line["episode"]: line["reward"] for line in job.samples(step)}
        assert rewards == {0: 1, 1: 0} and logged["turns/mean"] == turns
        assert logged["grad_norm"] > 0
        if harness != "smolagents":  # It writes the model's earlier turns anew.
            assert len(job.samples(step)) == 2


def test_an_agents_reward_and_extras_are_logged_and_added_to_the_others(job):
    async def agent(client, row, bonus):
        return {"score": await answer(client) + bonus + row["level"], "mine": 4, "note": "hi"}

    keys = {"environment.args": {"bonus": 10}, "checkpoint.metric": "mine"}
    rewards = [lambda completions, **_: [0.5] * len(completions)]
    train(job, agent, data=[{"level": 100}], rewards=rewards, overrides=keys)
    assert [line["reward"] for line in job.samples(1)] == [112.5, 113.5]
    [logged] = metrics(job)
    assert (logged["rewards/agent/mean"], logged["mine"]) == (112.5, 4)
    assert '"note": "hi"' in json.dumps(job.samples(1))


def test_none_leaves_it_to_rewards_and_is_an_error_without_any(job, capsys):
    async def agent(client, row):
        await answer(client)

    with pytest.raises(RunFailure):
        train(job, agent, overrides={"run.dir": job.folder / "other"})
    assert "gave no reward. Have it return a number" in "".join(capsys.readouterr())
    train(job, agent, rewards=["arithmetic"])
    assert [line["reward"] for line in job.samples(1)] == [1, 0]


def test_a_crash_is_no_wrong_answer_and_running_out_is_the_worst_one(job):
    numbers = itertools.cycle([-1, "crashes", -3, "rambles"])

    async def agent(client, row):
        await answer(client)
        if (number := next(numbers)) == "crashes":
            raise OSError("no sandbox")
        while number == "rambles":
            await answer(client)
        return number

    train(job, agent, overrides={"rollout.group_size": 4, "environment.max_turns": 2})
    found = {line["episode"]: (line["finish_reason"], line["reward"]) for line in job.samples(1)}
    wanted = {("stop", -1), ("failed", None), ("stop", -3), ("length", -3)}
    assert set(found.values()) == wanted
    [logged] = metrics(job)
    assert logged["environment/failure_ratio"] == 0.25 and logged["reward"] == pytest.approx(-7 / 3)


@pytest.mark.parametrize("agent", ["agent.py:agent", ["sh", "agent.sh"]])
def test_a_resume_notices_an_edited_agent_and_eval_trusts_no_stored_command(job, agent, capsys):
    (job.folder / "agent.py").write_text("def agent(client, row):\n    return 1\n")
    (job.folder / "agent.sh").write_text("echo 1\n")
    job.edit(environment={"agent": agent}, data={"validation": "rows.jsonl"})
    job.train()
    job.train(train__steps=2, environment__timeout_seconds=5)
    if isinstance(agent, list):
        with pytest.raises(Refusal, match=r"run sh \S+agent.sh, which the run names"):
            grpojax.evaluate(job.folder / "run")
    assert grpojax.evaluate(job.folder / "run", trust_run=True)["reward"] == 1
    assert grpojax.evaluate(job.folder / "run", agent=lambda client, row: 7)["reward"] == 7
    for name in ("agent.py", "agent.sh"):
        (job.folder / name).write_text((job.folder / name).read_text().replace("1", "2"))
    assert "functions' files changed" not in capsys.readouterr().err
    job.train(train__steps=3)
    assert "functions' files changed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "why"),
    [
        (["environment.agent=python agent.py"], "as a list of words"),
        (["environment.agent=[no-such-program]"], "no program that can be run"),
        (["environment.agent=[]"], "environment.agent cannot be []"),
        (["environment.agent=tools.py:add"], "must take (client, row)"),
        (["environment.agent=[sh]", "environment.args={a: 1}"], "environment.args are for"),
        (["environment.agent=[sh]", "environment.tools=[python]"], "go with environment.tools"),
        (["environment.agent=[sh]", "environment.max_parallel_calls=1"], "does not go with"),
    ],
)
def test_check_refuses_an_agent_that_cannot_be_played(job, monkeypatch, capsys, words, why):
    monkeypatch.chdir(job.folder)
    assert main(["check", str(job.file), *words]) == 2
    assert why in capsys.readouterr().err
