"""A step's worst groups, and two models' scores on the same rows."""

import json
import shutil

import pytest
from scipy import stats

from grpojax.cli.main import main
from grpojax.records.folder import WORST, samples_name
from tests.numpy_learner import stand_ins  # noqa: F401
from tests.tiny import flip_a_bit

pytestmark = pytest.mark.usefixtures("stand_ins")


def by_place(completions):
    """Of six groups of four, the fourth is worst, and the sixth has the one large advantage."""
    return [{3: -5, 5: 90 * (n % 4 == 0)}.get(n // 4, n % 2) for n in range(len(completions))]


def test_a_step_keeps_its_worst_groups_beside_its_first(job):
    job.edit(rollout={"prompts_per_step": 6}, algorithm={"scale": "none"})
    job.train("all", [by_place], run__keep_groups="all")
    job.train(rewards=[by_place], run__keep_groups=1, checkpoint__every_steps=1)
    for step in (1, 2, 3):
        lines = job.samples(step, "all")
        longest = max(lines, key=lambda line: line["length"])["group"]
        assert job.samples(step) == lines[:4]
        assert job.run().samples(step) == [x for x in lines if x["group"] in (0, 3, 5, longest)]
    assert job.run("all").sampled_steps(WORST) == []
    assert job.difference("run", "all") is job.broken_link() is None

    shutil.rmtree(job.run().checkpoint(3))
    job.train(rewards=[by_place], run__keep_groups=0)
    assert job.run().sampled_steps(WORST) == [1, 2] and job.broken_link() is None
    flip_a_bit(job.run().path / samples_name(2, WORST))
    assert "worst/step_000002.jsonl differs" in job.broken_link()


def write_scores(path, rows):
    lines = (
        {"row_id": row, "source": None, "reward": score, "rewards": {"right": score}}
        for row, scores in rows.items()
        for score in scores
    )
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return str(path)


def test_scores_are_paired_by_row_and_a_row_counts_once(tmp_path, capsys):
    one = {"a": [0, 0], "b": [0, 1], "c": [1, 1], "d": [0, None], "only": [1], "void": [None]}
    other = {"void": [1], "d": [1] * 9, "c": [1, 0], "b": [1, 1], "a": [0, 0]}
    files = write_scores(tmp_path / "a.jsonl", one), write_scores(tmp_path / "b.jsonl", other)
    assert main(["compare", *files, "--scores", "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)["reward"]
    wanted = stats.ttest_rel([0, 1, 0.5, 1], [0, 0.5, 1, 0]).confidence_interval()
    assert figures.pop("interval") == pytest.approx(list(wanted))
    assert figures == {
        "rows": 4,
        "a": 0.375,
        "b": 0.625,
        "difference": 0.25,
        "better": 2,
        "worse": 1,
    }


def test_two_steps_of_a_run_are_compared_and_bad_input_is_named(job, capsys):
    def grows(answer, trainer_state):
        return [int(one) * trainer_state.global_step for one in answer]

    rows = str(job.folder / "rows.jsonl")
    job.train(rewards=[grows], data__validation=rows)
    run, unrelated = str(job.run().path), write_scores(job.folder / "b.jsonl", {"x": [1]})
    capsys.readouterr()
    assert main(["compare", run, run, "--steps", "0", "3"]) == 0
    said = capsys.readouterr().out
    assert "reward: 0.0000 → 72.0000, by +72.0000 (95% interval" in said
    assert "of 7 shared rows, 7 rose and 0 fell" in said
    for words, message in [
        ([run, run, "--steps", "0", "2"], "Validated steps: [0, 3]"),
        ([run, unrelated, "--scores"], "No row has a score on both sides"),
        ([run, unrelated, "--steps", "0", "3"], "b.jsonl is a file"),
        ([run, rows, "--scores"], "rows.jsonl holds no scored completions"),
        ([run, run, "--json"], "--json goes with --scores"),
    ]:
        assert main(["compare", *words]) == 2
        assert message in capsys.readouterr().err
