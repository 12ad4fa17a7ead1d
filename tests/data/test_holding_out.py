import json

import pytest

from grpojax import Refusal
from grpojax.cli.main import main
from grpojax.config.loading import load
from grpojax.data.dataset import Rows
from grpojax.runtime.plain_data import digest

SOLUTIONS = [
    {"prompt": f"{n} * 7?", "solution": f"{words} {n * 7}", "completion": f"{words} {n * 7}."}
    for n in range(8)
    for words in ("It is", "We get", "So")
]
CHATS = [
    {
        "messages": [
            {"role": "user", "content": row["prompt"]},
            {"role": "assistant", "content": row["completion"]},
        ]
    }
    for row in SOLUTIONS
]
SFT = {"algorithm": {"name": "sft"}}


def saved(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read(train, validation, by_prompt=True, **sections):
    data = {"train": train, "validation": validation}
    config = load({"model": {"name": "none"}, "data": data, "rewards": ["length"], **sections})
    return Rows.read(config, by_prompt=by_prompt)


def asked(rows):
    return [row.messages[0]["content"] for row in rows]


def test_every_stage_holds_out_the_same_prompts_with_all_their_solutions(tmp_path):
    stages = [
        read(saved(tmp_path / "a.jsonl", SOLUTIONS), 3),
        read(saved(tmp_path / "b.jsonl", SOLUTIONS[::-3]), 3),
        read(saved(tmp_path / "c.jsonl", SOLUTIONS), 3, **SFT),
        read(saved(tmp_path / "d.jsonl", CHATS), 3, **SFT),
        read(str(tmp_path / "a.jsonl"), 3, environment={"factory": "games.py:Game"}),
    ]
    held = asked(stages[0].validation)
    assert len(set(held)) == len(held) == 3
    assert [len(rows.train) for rows in stages] == [15, 5, 15, 15, 15]
    for rows in stages:
        assert asked(rows.validation) == held
        assert not set(asked(rows.train)) & set(held)


def test_a_run_that_began_on_ids_keeps_its_held_out_rows(tmp_path):
    rows = read(saved(tmp_path / "a.jsonl", SOLUTIONS), 5, by_prompt=False)
    ids = [digest([row["prompt"], row["solution"]])[:16] for row in SOLUTIONS]
    assert [row.id for row in rows.validation] == sorted(ids, key=lambda x: digest([0, x]))[:5]
    assert len(rows.train) == 19


def test_one_prompt_is_many_tasks_only_in_an_environment(tmp_path):
    games = saved(tmp_path / "a.jsonl", [{"prompt": "Guess!", "word": n} for n in range(9)])
    rows = read(games, 2, environment={"factory": "games.py:Game"})
    assert sorted(row.columns["word"] for row in [*rows.train, *rows.validation]) == list(range(9))
    assert len(rows.validation) == 2
    with pytest.raises(Refusal, match=r"2 prompts, but data\.train has 1 distinct"):
        read(games, 2)


def test_named_validation_rows_that_are_trained_on_stay_and_are_named(tmp_path, caplog):
    held = [{"prompt": "new"}, {"prompt": "2 * 7?", "solution": "another"}]
    rows = read(saved(tmp_path / "a.jsonl", SOLUTIONS), saved(tmp_path / "b.jsonl", held))
    assert (len(rows.train), len(rows.validation), rows.overlapping) == (24, 2, 1)
    assert "1 of 2 rows" in caplog.text
    assert "b.jsonl, line 2" in caplog.text


@pytest.mark.parametrize("rows", [SOLUTIONS, CHATS])
def test_prepare_puts_no_prompt_in_both_files(tmp_path, rows):
    words = ["prepare", saved(tmp_path / "a.jsonl", rows), str(tmp_path / "out")]
    assert main([*words, "--train", "19", "--validation", "4"]) == 2
    assert main([*words, "--train", "18", "--validation", "4"]) == 0
    found = read(*(str(tmp_path / f"out/{n}.jsonl") for n in ("train", "validation")), **SFT)
    assert (len(found.train), len(found.validation)) == (18, 4)
    assert not set(asked(found.train)) & set(asked(found.validation))


@pytest.mark.parametrize("pattern", ["", "/**/*.jsonl"])
@pytest.mark.parametrize(
    ("train", "held"),
    [
        ("train", "validation"),
        ("sums", "sums_dev"),
        ("data/train-00000-of-00001", "data/test-00000-of-00001"),
        ("train/0", "Test/0"),
    ],
)
def test_each_side_reads_its_own_split_of_a_folder(tmp_path, train, held, pattern):
    saved(tmp_path / f"{train}.jsonl", [{"prompt": "learn"}])
    saved(tmp_path / f"{held}.jsonl", [{"prompt": "hold"}])
    rows = read(f"{tmp_path}{pattern}", f"{tmp_path}{pattern}")
    assert (asked(rows.train), asked(rows.validation)) == (["learn"], ["hold"])


def test_a_test_split_is_trained_on_only_by_its_name(tmp_path):
    named = saved(tmp_path / "test.jsonl", [{"prompt": "hold"}])
    assert asked(read(named, None).train) == ["hold"]
    with pytest.raises(Refusal, match="only validation and test splits"):
        read(str(tmp_path), None)
