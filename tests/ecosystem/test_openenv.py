"""Real OpenEnv servers, from a config with no data and no rewards."""

import json
import re
from contextlib import ExitStack
from pathlib import Path

import pytest
from websockets.sync.client import connect

from grpojax import Refusal
from grpojax.config import yaml_text
from tests.agents import call
from tests.conftest import ROOT, unavailable
from tests.ecosystem.playing import free_port, play, serving, told
from tests.numpy_learner import stand_ins  # noqa: F401


@pytest.fixture(scope="module")
def url():
    if not (python := ROOT / ".venv-openenv/bin/python").exists():
        unavailable("real OpenEnv is missing: run `make .venv-openenv`")
    with serving(python, Path(__file__).with_name("openenv_server.py")) as address:
        yield address


@pytest.fixture
def job(job):
    config = yaml_text.parse(job.file.read_text(), "job")
    del config["rewards"], config["data"]["train"]
    job.file.write_text(yaml_text.write(config))
    return job


def test_a_message_is_the_action_and_more_episodes_play_than_the_server_holds(
    job, monkeypatch, url
):
    job.edit(environment={"openenv": f"{url}/guess"}, rollout={"prompts_per_step": 4})
    samples = play(monkeypatch, job, ["7"], ["three", "3", "7"])
    assert [one["rewards"] for one in samples] == [{"openenv": 1}, {"openenv": 0.75}] * 4
    error, no = told(samples[1])
    assert error.startswith("Error: number: Input should be a valid integer") and no == "No."
    opening = r"Game (\d+)\.\n\nReply with only the number\. A digit\.<"
    seeds = [re.search(opening, one["prompt"])[1] for one in samples]
    assert seeds[::2] == seeds[1::2] and len(set(seeds)) == 4
    assert job.run().records("metrics.jsonl")[0]["rewards/openenv/mean"] == 0.875


def test_args_and_then_a_rows_columns_go_to_reset(job, monkeypatch, url):
    rows = job.folder / "rows.jsonl"
    rows.write_text('{"seed": 5}\n{"seed": 6, "secret": 2}\n')
    job.edit(
        environment={"openenv": f"{url}/guess", "args": {"secret": 1}}, data={"train": str(rows)}
    )
    samples = play(monkeypatch, job, ["1", "2"], rollout__prompts_per_step=2)
    assert [one["reward"] for one in samples] == [1, 1, 0.75, 0.75]
    assert "Game 5." in samples[0]["prompt"] and "Game 6." in samples[2]["prompt"]


def test_an_action_of_several_fields_is_a_tool_on_a_server_for_one(job, monkeypatch, url):
    job.edit(environment={"openenv": f"{url}/walk", "tools": ["python"]})
    ending = call("step", x=2, y=9) + call("step", x=50, y=0)
    script = [call("step", x=1, y=1), call("step", x=-1, y=0), call("python", code="5"), ending]
    one, other = play(monkeypatch, job, script, [call("step", x=1), "I give up."])
    assert told(one) == ['{"x": 1, "y": 1}', "{'error': 'That is a wall.'}", "5"]
    assert (one["reward"], one["finish_reason"]) == (3, "stop")
    assert (other["reward"], told(other)) == (0, ["{'error': 'y: Field required'}"])
    assert "Go somewhere." in one["prompt"] and "metadata" not in one["prompt"]


def test_a_servers_mcp_tools_are_the_models(job, monkeypatch, url):
    job.edit(environment={"openenv": f"{url}/shop"})
    wins, errs = [call("buy", count=1), call("buy", count=2)], [call("buy", count="x"), "no"]
    one, other = play(monkeypatch, job, wins, errs)
    assert "Buy 3 apples." in one["prompt"] and "Buy apples." in one["prompt"]
    assert (one["reward"], told(one)) == (1, ["1 apples"])
    assert other["reward"] == 0 and "valid integer" in told(other)[0]


def test_lockstep_goes_on_while_another_client_holds_sessions(job, monkeypatch, url):
    job.edit(environment={"openenv": f"{url}/guess"}, rollout={"prompts_per_step": 2})
    with ExitStack() as held:
        for _ in range(2):
            session = held.enter_context(connect(f"{url.replace('http', 'ws')}/guess/ws"))
            session.send(json.dumps({"type": "state"}))
            assert json.loads(session.recv())["type"] == "state"
        samples = play(monkeypatch, job, ["1", "7"])
    assert [one["reward"] for one in samples] == [0.75] * 4


def test_what_is_no_openenv_server_is_refused(job, url):
    for address, reason in (url, "404"), (f"http://127.0.0.1:{free_port()}", "refused"):
        with pytest.raises(Refusal, match=f"does not answer as an OpenEnv server: .*{reason}"):
            job.train(environment__openenv=address)


@pytest.mark.usefixtures("stand_ins")
def test_sessions_last_through_slices_validation_and_a_resume(job, url):
    job.edit(
        environment={"openenv": f"{url}/guess", "max_turns": 4},
        data={"validation": 2},
        rewards=["length"],
        rollout={
            "max_new_tokens": 600,
            "slice_tokens": 5,
            "max_staleness": 119,
            "prompts_per_step": 2,
        },
        validation={"every_steps": 1},
        train={"steps": 3},
    )
    job.train("other")
    for stop in (1, 2, None):
        job.train(run__stop_after=stop)
    assert job.difference() is None
    assert any(len(set(one["token_versions"])) > 1 for n in (2, 3) for one in job.samples(n))
    with pytest.raises(Refusal, match="validation needs a second"):
        job.train("third", environment__openenv=f"{url}/walk")
