"""Named sources with their weights and rewards, and the callbacks that steer a run."""

import json
from collections import Counter

import pytest

import grpojax
from grpojax import Refusal, RunFailure
from grpojax.cli.main import main
from grpojax.config.loading import load
from grpojax.data.stream import share_draws
from grpojax.planning.plan import make_plan
from grpojax.training.metric_check import metric_names
from tests.numpy_learner import stand_ins  # noqa: F401

pytestmark = pytest.mark.slow
REWARDS = [
    {"function": "regex", "name": "digit", "args": {"pattern": "[0-4]"}, "sources": ["sums"]},
    {"function": "regex", "name": "vowel", "args": {"pattern": "[aeiou]"}, "sources": ["words"]},
]


@pytest.fixture
def mix(job):
    rows = [{"prompt": f"say {word}"} for word in ("a", "b", "c")]
    (job.folder / "words.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    sums = {"source": job.folder / "rows.jsonl", "name": "sums", "weight": 3}
    return {"data__train": [sums, str(job.folder / "words.jsonl")], "rewards": REWARDS}


def drawn(job, steps, name="run"):
    samples = [sample for step in steps for sample in job.samples(step, name)[::4]]
    return [(sample["source"], sample["prompt"]) for sample in samples]


def test_shares_hold_in_every_batch_and_a_source_of_weight_zero_waits():
    turns = {}
    for batch in range(50):
        chosen, turns = share_draws(turns, {"a": 5, "b": 0, "c": 2, "d": 1}, 8)
        assert Counter(name for name, _ in chosen) == {"a": 5, "c": 2, "d": 1}
        assert [n for name, n in chosen if name == "c"] == [2 * batch, 2 * batch + 1]


def test_a_mixture_gives_each_source_its_share_rewards_and_figures(job, mix):
    keys = mix | {"train__steps": 6, "data__validation": mix["data__train"]}
    result = job.train(**keys)
    prompts = drawn(job, range(1, 7))
    assert Counter(source for source, _ in prompts) == {"sums": 9, "words": 3}
    assert len(set(prompts)) == 7 + 3  # No row comes again before its source's others have come.
    for step, metrics in enumerate(result.metrics, 1):
        samples = job.samples(step)
        assert all((s["rewards"]["digit"] is None) == (s["source"] == "words") for s in samples)
        if words := [s["reward"] for s in samples if s["source"] == "words"]:
            assert metrics["words/reward"] == metrics["rewards/vowel/mean"] == sum(words) / 4
            assert (metrics["words/pass@4"], metrics["words/share"]) == (max(words), 0.5)
    held = result.validation[-1]
    weighted = (3 * held["validation/sums/reward"] + held["validation/words/reward"]) / 4
    assert held["validation/reward"] == pytest.approx(weighted)
    logged = {name for record in (*result.metrics, *result.validation) for name in record}
    assert set(metric_names(make_plan(load(job.folder / "run/config.yaml")))) == logged
    mix["data__train"][0]["weight"] = 2
    with pytest.raises(Refusal, match="the sources' weights"):
        job.train(**keys)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rewards": REWARDS[:1]}, "words.jsonl, line 1: no reward is for this row"),
        ({"rewards": [REWARDS[0] | {"sources": ["sum"]}]}, "'sum', but the data has sums, words"),
        ({"data.train.0.weight": -1}, "weight of sums must be"),
        ({"data.train.0.wieght": 1}, "no 'wieght'"),
        ({"data.train.0.name": "words"}, "two sources are named"),
    ],
)
def test_a_mixture_that_cannot_be_meant_is_refused(job, mix, change, message):
    with pytest.raises(Refusal, match=message):
        job.train(**mix | change)


@pytest.mark.usefixtures("stand_ins")
def test_a_transform_drops_rows_with_a_count(job, capsys):
    (job.folder / "t.py").write_text("def even(row): return None if row['answer'] > 12 else row\n")
    assert main(["check", str(job.file), "--json", f"data.transform={job.folder}/t.py:even"]) == 0
    out, err = capsys.readouterr()
    assert (json.loads(out)["train_rows"], json.loads(out)["dropped_rows"]) == (3, 4)
    assert "dropped 4 of 7 rows" in err


def curriculum(event, step, metrics, control, state):
    state[event] = state.get(event, 0) + 1
    if event == "validation" and state[event] == 2:
        control.weights.update(sums=0, words=metrics["validation/completions/mean_length"])
    control.should_stop = state.get("step") == 5


@pytest.mark.parametrize("staleness", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_curriculum_and_its_stop_resume_exactly(job, mix, staleness, capsys):
    keys = mix | {"train__steps": 9, "data__validation": 1, "validation__every_steps": 2}
    keys |= {"callbacks": [curriculum], "rollout__max_staleness": staleness}
    result = job.train(**keys)
    assert (result.status, [v["step"] for v in result.validation]) == ("stopped", [0, 2, 4, 5])
    assert "Stopped by a callback after step 5" in capsys.readouterr().out
    assert {source for source, _ in drawn(job, range(3 + staleness, 6))} == {"words"}
    assert "sums" in dict(drawn(job, [2 + staleness]))
    for last in (2, None):
        job.train("other", run__stop_after=last, **keys)
    assert job.difference() is None and job.broken_link("other") is None
    assert job.train(**keys).step == 5 and "Nothing to do" in capsys.readouterr().out


@pytest.mark.usefixtures("stand_ins")
def test_a_callback_that_failed_is_called_again_on_resume_with_the_logged_metrics(job):
    seen, is_broken = [], [True]

    def note(step, metrics):
        if step == 2 and is_broken:
            raise OSError("the tracker is down")
        seen.append(metrics)

    with pytest.raises(RunFailure, match="callback note failed: OSError"):
        grpojax.train(job.file, callbacks=[note])
    assert job.run().saved_steps() == [2]
    is_broken.clear()
    assert grpojax.train(job.file, callbacks=[note]).metrics == seen
