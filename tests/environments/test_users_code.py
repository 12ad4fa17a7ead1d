"""Tools and environments as users write them, faults included, against scripted turns."""

import asyncio
import json
import signal
import sqlite3
import sys
import threading
import time

import pytest

import grpojax
from grpojax import Environment, Refusal, RunFailure
from grpojax.learner.learner import Learner
from grpojax.training.build import trainer
from tests import agents
from tests.agents import call
from tests.numpy_learner import NumpyLearner

pytestmark = pytest.mark.slow


@pytest.fixture
def job(models, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "Learner", NumpyLearner)
    return agents.make_job(models, tmp_path)


def tool(function):
    function.__annotations__ = {}
    function.__doc__ = "Do it."
    return function


def results(sample):
    return [message["content"] for message in sample["messages"] if message["role"] == "tool"]


def test_a_tool_that_raises_or_hangs_gives_an_error_and_is_counted(job, monkeypatch, capsys):
    freed = threading.Event()

    @tool
    def a():
        sys.exit("gone")

    @tool
    def b():
        freed.wait()

    @tool
    async def c():
        await asyncio.sleep(3600)

    @tool
    async def d():
        raise TimeoutError("its own")

    @tool
    def e():
        return [{"type": "text", "text": "fine \ud800"}]

    agents.script(monkeypatch, job, ["".join(map(call, "abcdef")), "Done."], ["No."])
    keys = {"environment": {"tools": [a, b, c, d, e], "timeout_seconds": 0.3}}
    [metrics] = job.train(rollout__max_new_tokens=700, **keys).metrics
    freed.set()
    late = "{'error': 'No result came within 0.3 s.'}"
    assert results(job.samples(1)[0]) == [
        *("{'error': 'gone'}", late, late, "{'error': 'its own'}", "fine \ud800"),
        "{'error': 'Tool f not found.'}",
    ]
    assert (metrics["tools/call_frequency"], metrics["tools/failure_frequency"]) == (3, 5 / 6)
    assert "The tool a failed, as the model is told: SystemExit: gone" in capsys.readouterr().err


@pytest.mark.parametrize("most", [None, 10])
def test_an_overlong_result_is_cut_and_leaves_the_model_its_turn(most, job, monkeypatch):
    @tool
    def dump():
        return "first" + "é" * 10**7 + "last."

    agents.script(monkeypatch, job, [call("dump"), "Done."])
    [metrics] = job.train(environment={"tools": [dump], "max_result_characters": most}).metrics
    [sample, _] = job.samples(1)
    [result] = results(sample)
    assert result.startswith("first") and result.endswith("last.") and "[…]" in result
    assert result == "first\n[…]\nlast." if most else 80 < sample["sampled"].count(False) < 140
    assert result in agents.text_of(job, sample, sampled=False)
    assert (sample["messages"][-1]["content"], sample["finish_reason"]) == ("Done.", "stop")
    assert metrics["tools/cut_frequency"] == 1


def test_a_result_with_no_room_at_all_ends_the_episode_as_cut_off(job, monkeypatch):
    agents.script(monkeypatch, job, ["z" * 205 + call(x=1)])
    job.train()
    [sample, _] = job.samples(1)
    assert all(sample["sampled"]) and not results(sample) and sample["finish_reason"] == "length"


def test_an_endless_loop_ends_at_max_turns_whose_last_calls_are_not_run(job, monkeypatch):
    agents.script(monkeypatch, job, [call(x=n) for n in range(99)])
    [metrics] = job.train(environment__max_turns=3).metrics
    assert results(job.samples(1)[0]) == ["1", "2"]
    assert (metrics["turns/mean"], metrics["tools/call_frequency"]) == (3, 2)


def test_diverged_histories_are_sampled_apart_and_an_equal_prompt_once(job, monkeypatch):
    requests = agents.script(monkeypatch, job, [call(x=1), "a"], [call(x=5), "b"])
    job.train()
    first, *later = requests
    assert first.numbers == (0, 1) and len({*first.seeds, *(r.seeds[0] for r in later)}) == 4
    histories = [job.tokenizer.decode(request.earlier[0].tolist()) for request in later]
    assert ["tool\n2" in histories[0], "tool\n6" in histories[1]] == [True, True]


def test_a_built_in_reward_reads_the_models_last_turn_and_never_a_tools_result(job, monkeypatch):
    agents.script(monkeypatch, job, [call(x=1), "Well."], [call(x=7), "It is 2."])
    job.train(rewards=["arithmetic"])
    assert [sample["reward"] for sample in job.samples(1)] == [0, 1]


class Guess(Environment):
    closed = 0

    async def reset(self, number):
        self.secret, self.guesses = str(number + 1), []
        return f"Guess {number}."

    def step(self, message):
        self.guesses.append(message["content"])
        if message["content"] == "boom":
            raise OSError("the server is down")
        if message["content"] == "hang":
            time.sleep(2)
        return None if message["content"] == self.secret else [{"role": "user", "content": "No."}]

    async def reward(self):
        return float("nan") if "nan" in self.guesses else 1 / len(self.guesses)

    def close(self):
        Guess.closed += 1


@pytest.fixture
def game(job):
    """A config with neither data nor rewards."""
    config = grpojax.config.yaml_text.parse(job.file.read_text(), "job")
    del config["rewards"], config["data"]["train"], config["environment"]
    job.file.write_text(grpojax.config.yaml_text.write(config))
    Guess.closed = 0
    return job


def test_a_game_needs_no_data_and_sees_every_turn_up_to_the_last(game, monkeypatch):
    agents.script(monkeypatch, game, ["7", "1"], ["7", "8", "9"])
    [metrics] = grpojax.train(
        game.file, environment_factory=Guess, overrides={"environment.max_turns": 3}
    ).metrics
    won, lost = game.samples(1)
    assert won["prompt"] == "<|im_start|>user\nGuess 0.<|im_end|>\n<|im_start|>assistant\n"
    assert [message["content"] for message in lost["messages"]] == ["7", "No.", "8", "No.", "9"]
    assert (won["rewards"], lost["reward"]) == ({"Guess": 1 / 2}, 1 / 3)
    assert metrics["turns/mean"] == 2.5 and Guess.closed == 3  # One was made to be examined.


@pytest.mark.parametrize("name", ["grpo", "ppo"])
def test_an_environments_failure_is_never_the_policys_reward(name, game, monkeypatch, capsys):
    def factory(made=[]):  # noqa: B006
        made.append(0)
        if len(made) == 8:
            raise OSError("no sandbox")
        return Guess()

    def counted(completions, environments):
        scored.extend(len(one.guesses) for one in environments)
        return [0] * len(completions)

    scored = []
    monkeypatch.setattr(trainer, "Learner", Learner)  # It must cope with an episode of no tokens.
    agents.script(
        monkeypatch, game, ["1"], ["2", "1"], ["boom"], ["hang"], ["nan", "1"], ["1"], ["1"]
    )
    keys = {"environment": {"factory": factory, "timeout_seconds": 1, "max_parallel_calls": 1}}
    [metrics] = game.train(
        rewards=[counted], rollout__group_size=7, algorithm__name=name, **keys
    ).metrics
    samples = game.samples(1)
    assert [sample["reward"] for sample in samples] == [1, 0.5, None, None, None, 1, None]
    assert [sample["advantage"] != 0 for sample in samples] == [1, 1, 0, 0, 0, 1, 0]
    assert scored == [1, 2, 1] and Guess.closed == 7
    assert (metrics["environment/failure_ratio"], metrics["reward"]) == pytest.approx(
        (4 / 7, 2.5 / 3)
    )
    assert "the server is down" in samples[2]["failure"] and "no sandbox" in capsys.readouterr().err


def test_an_environment_that_always_fails_stops_the_run_and_is_closed(game, monkeypatch):
    agents.script(monkeypatch, game, ["boom"])
    with pytest.raises(RunFailure, match=r"all 16 episodes of 8 prompts.* OSError: the server"):
        game.train(environment__factory=Guess)
    assert Guess.closed == 17


def test_a_signal_ends_the_episodes_in_play_and_closes_them(game, monkeypatch):
    class Slow(Guess):
        async def step(self, message):
            signal.raise_signal(signal.SIGTERM)
            await asyncio.sleep(3600)

    agents.script(monkeypatch, game, ["1"])
    result = game.train(environment={"factory": Slow, "timeout_seconds": 3600})
    assert (result.status, result.step, Guess.closed) == ("interrupted", 0, 3)


def test_rows_choose_their_environment_and_an_instance_stays_on_one_thread(job, monkeypatch):
    class Base:
        def reset(self, **row):
            assert row.keys() == {"prompt"}
            self.base = sqlite3.connect(":memory:")

        def close(self, door: str) -> int:
            """Close.

            Args:
                door: Which.
            """
            return self.base.execute("select 7").fetchone()[0]

    class Other(Environment):
        def step(self, message):
            return None

        def reward(self):
            return 5

    rows = [{"prompt": "a", "environment": name} for name in ("base", "other")]
    (job.folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    agents.script(monkeypatch, job, *[[call("close", door="x"), "Done."]] * 2, ["Hi."], ["Hi."])
    job.train(
        environment={"factory": {"base": Base, "other": Other}, "tools": []},
        rollout__prompts_per_step=2,
    )
    base, _, other, _ = job.samples(1)
    assert (
        results(base) == ["7"]
        and "close(door)" in base["prompt"]
        and "close" not in other["prompt"]
    )
    assert (base["rewards"]["Other"], other["rewards"]["Other"]) == (None, 5)


def test_a_tool_that_sets_an_alarm_stops_the_run_instead_of_failing_every_call(job, monkeypatch):
    @tool
    def query():
        signal.signal(signal.SIGALRM, print)

    agents.script(monkeypatch, job, [call("query"), "Done."])
    with pytest.raises(RunFailure, match=r"environment\.timeout_seconds is the deadline"):
        job.train(environment__tools=[query])


class NeedsMore:
    def reset(self, level):
        pass


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"environment__tools": [lambda x: x]}, "cannot be shown to the model as a tool"),
        ({"environment__factory": dict}, "needs a method `reset`"),
        ({"environment__factory": Environment}, "abstract"),
        ({"environment__factory": NeedsMore}, "row 1|line 1.*NeedsMore.reset.*'level'"),
        ({"environment__factory": {"a": Guess}}, "`environment` column is None"),
        ({"environment__tools": [tool(lambda: 0)] * 2}, "two tools are named"),
        ({"environment__tools": ["none.yaml"]}, "does not exist"),
        ({"rewards": []}, "Nothing scores"),
        ({"data__chat": False}, "an environment needs data.chat"),
    ],
)
def test_what_cannot_work_is_refused_before_the_run(keys, cause, job):
    with pytest.raises(Refusal, match=cause):
        job.train(**keys)
    assert not (job.folder / "run").exists()


def test_checking_tools_imports_no_torch(job):
    code = f"from grpojax.cli.main import main; assert main(['check', '{job.file}']) == 0"
    code += "; import sys; assert 'torch' not in sys.modules"
    agents.tiny.finish(agents.tiny.grpojax_command(program=["-c", code]))
