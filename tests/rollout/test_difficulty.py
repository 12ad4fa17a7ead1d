"""Rows whose groups tie are drawn less often. `pytest -s` prints the counts of sampled tokens."""

import json
from collections import Counter
from contextlib import nullcontext
from itertools import accumulate
from types import SimpleNamespace

import numpy as np
import pytest

from grpojax import Refusal
from grpojax.config.loading import load
from grpojax.engines.engine import SamplingSettings
from grpojax.planning.plan import make_plan
from grpojax.records.progress import read_tokens
from grpojax.rewards.conventions import Position
from grpojax.rollout.sampler import Sampler
from grpojax.rollout.scheduler import Scheduler
from grpojax.rollout.scorer import Scorer
from grpojax.rollout.single_turns import SingleTurns
from grpojax.types import Score, SourceState
from tests.numpy_learner import stand_ins  # noqa: F401
from tests.scripted_engine import ScriptedEngine

pytestmark = pytest.mark.slow
ROWS, PER_STEP, SIZE = 128, 8, 8


def write_rows(job, name, numbers):
    rows = ({"prompt": f"{n}?", "answer": n} for n in numbers)
    (job.folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(job.folder / name)


def batches(job, steps, chance, **keys):
    """Schedule a task in which row n is solved with `chance(n, step)`."""
    sizes = {"rollout.prompts_per_step": PER_STEP, "rollout.group_size": SIZE}
    rows = {"data.train": write_rows(job, "many.jsonl", range(ROWS))}
    config = load(job.file, sizes | rows | keys)
    luck = np.random.default_rng(config.run.seed)

    def score(groups, position, _):
        chances = [chance(int(g.prompt.row.answer), position.step) for g in groups]
        return [Score(float(luck.random() < p)) for p in chances for _ in range(SIZE)], {}

    rewards = SimpleNamespace(score=score, by_models=bool, scores_ahead=False)
    scorer = Scorer(
        rewards, lambda all: [""] * len(all), lambda _: "reward", nullcontext, Position()
    )
    sampler = Sampler(engine := ScriptedEngine(), config.run.seed)
    scheduler = Scheduler(
        config,
        SourceState(),
        draw=make_plan(config).data.draw,
        sampler=sampler,
        play=SingleTurns(sampler, scorer, SamplingSettings(8, 1, 1, SIZE)),
        scorer=scorer,
        store_dropped=None,
    )
    for step in range(1, steps + 1):
        engine.version = step - 1
        yield scheduler.next_batch(step, {})


def half_decided(row, step):
    """A quarter is never solved, a quarter always, and the rest with chances from 0.1 to 0.9."""
    return row % 2 if row < ROWS / 2 else 0.1 + 0.8 * (2 * row / ROWS - 1)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.extra) for n in range(1, 5))]
)
def test_it_fills_the_same_batches_with_at_most_seven_tenths_of_the_tokens(job, seed):
    keys, tokens = {"run.seed": seed, "algorithm.dynamic_sampling": True}, []
    for is_on in (False, True):
        made = list(
            batches(job, 80, half_decided, **keys, **{"algorithm.draw_by_difficulty": is_on})
        )
        assert {len(batch.groups) for batch in made} == {PER_STEP}
        trained = {group.prompt.index for batch in made for group in batch.groups}
        assert trained >= {row for row in range(ROWS) if 0.2 <= half_decided(row, 0) <= 0.8}
        tokens.append(list(accumulate(batch.tokens for batch in made)))
    plain, drawn = np.array(tokens)
    print(
        f"seed {seed}:", {n: round(float(drawn[n - 1] / plain[n - 1]), 2) for n in (8, 24, 40, 80)}
    )
    assert drawn[-1] <= 0.7 * plain[-1]  # The first epoch is included.


def test_a_row_that_becomes_learnable_is_drawn_as_often_as_any_again(job):
    def chance(row, step):
        return 0 if row < ROWS / 2 and step < 120 else 0.5

    steps = 120 + 16 * ROWS // PER_STEP  # Sixteen epochs more, even if no row rested.
    made = list(batches(job, steps, chance, **{"algorithm.draw_by_difficulty": True}))

    def hard_rows(some):
        return [g.prompt.index for b in some for g in b.groups if g.prompt.index < ROWS / 2]

    assert len(hard_rows(made[88:120])) < 0.15 * 32 * PER_STEP
    assert set(hard_rows(made[120:])) == set(range(ROWS // 2))
    assert len(hard_rows(made[-16:])) > 0.4 * 16 * PER_STEP
    assert made[119].metrics["sampling/resting_rows"] >= ROWS / 2


def test_a_mixture_keeps_its_shares_though_all_rows_of_one_source_rest(job):
    sources = [
        {"source": write_rows(job, f"{name}.jsonl", numbers), "name": name, "weight": weight}
        for name, numbers, weight in (("hard", range(0, 10, 2), 1), ("fair", range(80, 99), 3))
    ]
    keys = {"data.train": sources, "algorithm.draw_by_difficulty": True}
    for batch in batches(job, 20, half_decided, **keys):
        assert Counter(g.prompt.row.source for g in batch.groups) == {"hard": 2, "fair": 6}


def odd_rows_tie(completion_ids, answer):
    return [
        0 if int(one) % 4 else sum(ids) for ids, one in zip(completion_ids, answer, strict=True)
    ]


@pytest.mark.usefixtures("stand_ins")
@pytest.mark.parametrize("sliced", [False, True])
def test_a_resume_is_exact_and_a_fork_forgets_what_other_rewards_showed(job, sliced):
    job.edit(algorithm={"draw_by_difficulty": True, "dynamic_sampling": True}, train={"steps": 9})
    if sliced:
        job.edit(rollout={"slice_tokens": 3, "max_staleness": 2})
    job.train(rewards=[odd_rows_tie])
    job.train("other", rewards=[odd_rows_tie], run__stop_after=4)
    assert job.train("other", rewards=[odd_rows_tie]).metrics[-1]["sampling/resting_rows"] == 4
    assert job.difference() is None

    def longest_tie(name, rewards, **keys):
        job.train(name, rewards, run__resume_from=job.folder / "run", train__steps=10, **keys)
        return max(read_tokens(job.run(name), 10).get("ties", [0]))

    assert longest_tie("slower", [odd_rows_tie], train__learning_rate=1e-4) == 3
    assert longest_tie("mended", [lambda completion_ids: list(map(sum, completion_ids))]) == 0


@pytest.mark.parametrize("keys", [{"name": "sft"}, {"name": "ppo"}])
def test_it_is_refused_where_no_group_could_differ(job, keys):
    with pytest.raises(Refusal, match="draw_by_difficulty compares"):
        load(job.file, {"algorithm": keys | {"draw_by_difficulty": True}, "rollout.group_size": 1})
