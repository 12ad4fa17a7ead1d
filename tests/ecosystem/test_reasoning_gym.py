"""The real reasoning-gym, as a task and as a reward."""

import json
import sys
from contextlib import closing

import pytest
import reasoning_gym
from reasoning_gym.factory import DATASETS

from grpojax import Refusal
from grpojax.cli.main import main
from grpojax.config.sections import DataConfig, RewardConfig
from grpojax.data import gym_rows
from grpojax.data.rows import read_rows
from grpojax.rewards.conventions import Position
from grpojax.rewards.gym import GymReward
from grpojax.sandbox import SandboxBroken
from grpojax.types import Branch, Episode
from tests.ecosystem.playing import play

pytestmark = pytest.mark.slow


def task(name, **keys):
    return {"task": "reasoning_gym", "name": name, "rows": 3} | keys


def rows_of(source):
    return read_rows(source, "data.train", DataConfig(train=None))


def stored(name):
    """Give a row as it comes from the generator's process, without starting one."""
    return rows_of(json.loads(json.dumps(gym_rows._rows(name, {}, 1, 0))))[0]


@pytest.fixture(scope="module")
def reward():
    with closing(GymReward(RewardConfig(function="reasoning_gym"))) as made:
        yield made


def scores(reward, row, *texts):
    return reward([(row, Episode((Branch.given(),), text=x)) for x in texts], Position()).scores


def test_a_task_trains_from_a_config_and_its_samples_score_again(job, monkeypatch, capsys):
    args = {"min_terms": 2, "max_terms": 2, "max_digits": 1}
    entry = reasoning_gym.create_dataset("chain_sum", size=1, seed=0, **args)[0]
    source = {"source": task("chain_sum", rows=20, args=args)}
    job.edit(data={"train": [source]}, rewards=["reasoning_gym"])
    right = f"<think><answer>99</answer></think>So <answer> {entry['answer']} </answer>"
    samples = play(monkeypatch, job, [right], ["<answer>99</answer>"])
    assert entry["question"] in samples[0]["prompt"] and samples[0]["source"] == "chain_sum"
    assert [one["reward"] for one in samples] == [1, 0]
    capsys.readouterr()
    file = job.folder / "run/samples/step_000001.jsonl"
    assert main(["score", str(file), "--reward", "reasoning_gym"]) == 0
    assert capsys.readouterr().out.splitlines() == ['{"reward": 1.0}', '{"reward": 0.0}']


@pytest.mark.parametrize("name", ["ransom_note", "list_functions"])
def test_rows_repeat_under_any_hash_seed(monkeypatch, name):
    made = []
    for seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        made.append([row.columns for row in rows_of(task(name, rows=50))])
    assert made[0] == made[1]


def test_neighbouring_seeds_share_no_rows():
    rows = rows_of([task("knights_knaves", rows=20, seed=seed) for seed in (0, 1)])
    assert len({row.prompt for row in rows}) == 40


@pytest.mark.parametrize("name", ["arc_agi", "chain_sum", "countdown", "prime_factorization"])
def test_an_answer_is_taken_from_tags_or_a_box_or_the_whole_text(reward, name):
    right = (row := stored(name)).columns["answer"]
    texts = f"x <answer>{right}</answer> y", f"It is \\boxed{{{right}}}.", f"x</think>\n{right}"
    assert scores(reward, row, *texts) == [1, 1, 1]
    assert max(scores(reward, row, "x y", f"<think>{right}")) < 0.1


@pytest.mark.extra
def test_every_dataset_scores_as_in_the_library(reward):
    for name in sorted(DATASETS.keys() - {"composite"}):
        row = stored(name)
        reward.check([row])
        gym_rows.random.seed(0)
        entry = (dataset := reasoning_gym.create_dataset(name, size=1, seed=0))[0]
        answer = entry["answer"] or "[]"
        assert scores(reward, row, answer) == [dataset.score_answer(answer.strip(), entry)], name


@pytest.mark.parametrize("name", ["spiral_matrix", "countdown"])
def test_an_answer_that_is_run_as_code_touches_no_file_and_ends_no_run(
    reward, tmp_path, monkeypatch, name
):
    row, file = stored(name), tmp_path / "made"
    writes = f"open({str(file)!r}, 'w')"
    reasoning_gym.get_score_answer_fn(name)(writes, row.columns)
    file.unlink()  # The library has run it.
    monkeypatch.setattr("grpojax.rewards.gym._SECONDS", 1)
    assert max(scores(reward, row, writes, "__import__('os')._exit(0)", "9**9**9**9")) < 0.1
    assert not file.exists()


@pytest.mark.parametrize(
    ("name", "cheat"),
    [
        ("spiral_matrix", "entry['answer'].split()"),
        ("string_insertion", "[__import__('sys')._getframe(1).f_locals['entry']['answer']]"),
        (
            "polynomial_multiplication",
            "S(__import__('sys')._getframe(3).f_locals['entry']['answer'])",
        ),
    ],
)
def test_nor_can_it_read_the_expected_one(reward, name, cheat):
    row = stored(name)
    assert reasoning_gym.get_score_answer_fn(name)(cheat, row.columns) >= 0.1
    assert scores(reward, row, cheat)[0] <= 0.01
    assert scores(reward, row, row.columns["answer"]) == [1]


def test_a_broken_sandbox_gives_no_score(reward, monkeypatch):
    async def fails():
        raise SandboxBroken

    monkeypatch.setattr(reward._sandbox, "start", fails)
    assert scores(reward, stored("chain_sum"), "1") == [None]


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (task("chain_summ"), "`name` is one of .*chain_sum, "),
        (task("chain_sum", args={"terms": 2}), "unexpected keyword argument 'terms'"),
        (task("chain_sum", below=5), "has no `below`"),
        ({"task": "arithmetic", "args": {}}, "has no `args`"),
    ],
)
def test_a_wrong_task_is_refused(source, reason):
    with pytest.raises(Refusal, match=reason):
        rows_of(source)


def test_rows_that_it_cannot_score_are_refused(reward):
    with pytest.raises(Refusal, match="needs that library's `metadata`"):
        reward.check(rows_of({"task": "arithmetic", "rows": 1}))
    with pytest.raises(Refusal, match="'mine' not registered"):
        reward.check(rows_of([{"prompt": "?", "metadata": {"source_dataset": "mine"}}]))


def test_without_the_library_its_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "reasoning_gym", None)
    with pytest.raises(Refusal, match="`reasoning-gym` extra"):
        rows_of(task("chain_sum"))
    with pytest.raises(Refusal, match="`reasoning-gym` extra"):
        GymReward(RewardConfig(function="reasoning_gym"))
