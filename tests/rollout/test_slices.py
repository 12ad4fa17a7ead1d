"""Completions that are sampled a slice at a time, under weights that change meanwhile."""

import random
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

from grpojax import Refusal, RunFailure
from grpojax.cli.main import main
from grpojax.config.loading import load
from grpojax.engines.engine import SamplingSettings
from grpojax.engines.jax.engine import JaxEngine
from grpojax.records.progress import read_stored
from grpojax.rewards.conventions import Position
from grpojax.rollout import quotas
from grpojax.rollout.sampler import Sampler
from grpojax.rollout.scheduler import Scheduler
from grpojax.rollout.scorer import Scorer
from grpojax.rollout.single_turns import SingleTurns
from grpojax.types import Prompt, Row, Score, SourceState
from tests import naive, tiny
from tests.scripted_engine import ScriptedEngine

SLICED = {
    "rollout__max_new_tokens": 40,
    "rollout__slice_tokens": 9,
    "rollout__max_staleness": 4,
    "train__steps": 6,
    "train__learning_rate": 3e-3,
}


def scripted_scheduler(lengths, layout, is_informative, **keys):
    """Each completion is as long as its prompt's only token says."""
    config = load({"model": {"name": "m"}, "data": {"train": "d"}}, keys)
    rollout = config.rollout
    prompts = [Prompt(Row("", "", "", None, {}), "", np.array([n]), 0) for n in lengths]
    engine = ScriptedEngine(
        lambda request, _, __, earlier: [0] * (request.prompt[0] - len(earlier))
    )

    def score(groups, *_):
        pairs = [(g.draw, n) for g in groups for n in range(len(g.episodes))]
        return [Score(n * is_informative(draw)) for draw, n in pairs], {}

    rewards = SimpleNamespace(score=score, by_models=bool, scores_ahead=False)
    scorer = Scorer(
        rewards, lambda all: [""] * len(all), lambda row: "reward", nullcontext, Position()
    )
    sampler = Sampler(engine, seed=0)
    sampling = SamplingSettings(rollout.max_new_tokens, 1, 1, rollout.group_size)
    scheduler = Scheduler(
        config,
        SourceState(),
        draw=lambda first, count, *_: (prompts[first : first + count], {}),
        sampler=sampler,
        play=SingleTurns(sampler, scorer, sampling, rollout.round_tokens),
        scorer=scorer,
        store_dropped=None,
        overlaps=layout == "separate",
    )
    return scheduler, engine


@pytest.mark.parametrize("seed", range(60))
def test_no_token_passes_the_bound_and_no_group_is_lost_whatever_the_lengths(seed):
    draws = random.Random(seed)
    per_step, bound, size = draws.randint(1, 5), draws.randint(1, 5), draws.randint(1, 6)
    limit = draws.randint(size + 1, size * (bound + 1))
    spell, share = draws.randint(1, 12), draws.choice([1, 0.6])
    is_long = [draws.random() < 0.4 for _ in range(2000)]
    lengths = [limit if is_long[n // spell] else draws.randint(1, size) for n in range(2000)]
    informative = [draws.random() < share for _ in lengths]
    rollout = {"prompts_per_step": per_step, "group_size": 2, "max_new_tokens": limit}
    rollout |= {"slice_tokens": size, "max_staleness": bound}
    algorithm = {"dynamic_sampling": share < 1, "max_sampling_rounds": 50}
    layout = draws.choice(["inline", "separate"])
    scheduler, engine = scripted_scheduler(
        lengths, layout, informative.__getitem__, rollout=rollout, algorithm=algorithm
    )
    trained = []
    for step in range(1, 41):
        engine.version = step - 1
        batch = scheduler.next_batch(step, {})
        scheduler.catch_up()
        assert len(batch.groups) == per_step
        for group in batch.groups:
            for [branch] in (episode.branches for episode in group.episodes):
                assert branch.turn_ends == (len(branch.ids),) == (lengths[group.draw],)
                assert step - 1 - branch.token_versions().min() <= bound
        trained += [group.draw for group in batch.groups]
    state = scheduler.state()
    waiting = [group.draw for group in (*state.pending, *getattr(state.ahead, "groups", ()))]
    started = range((state.ahead or state).cursor)
    kept = sorted(draw for draw in trained + waiting if informative[draw])
    assert kept == [draw for draw in started if informative[draw]]


def test_with_a_long_tail_a_step_takes_one_round_and_short_completions_are_never_stale():
    rollout = {"prompts_per_step": 4, "max_new_tokens": 40, "slice_tokens": 10, "max_staleness": 4}
    for lengths, most in (([40, 5, 25, 5] * 99, 4), ([5] * 99, 0)):
        scheduler, engine = scripted_scheduler(lengths, "inline", bool, rollout=rollout)
        rounds, begin = [], engine.open
        engine.open = lambda *given: rounds.append(engine.version) or begin(*given)  # noqa: B023
        for step in range(1, 21):
            engine.version = step - 1
            assert scheduler.next_batch(step, {}).metrics["sampling/staleness_max"] <= most
        assert rounds[-15:] == list(range(5, 20))


def test_dynamic_sampling_draws_what_the_recent_share_calls_for():
    keys = {"rollout.prompts_per_step": 16, "algorithm.dynamic_sampling": True}

    def rounds(**more):
        scheduler, engine = scripted_scheduler(
            [1] * 999, "inline", lambda n: n % 4 == 0, **keys | more
        )
        engine.version = 0
        return [scheduler.next_batch(1, {}).metrics["sampling/rounds"] for _ in range(4)]

    assert rounds() == [4, 1, 1, 1]
    assert rounds(**{"algorithm.prompts_per_round": 32}) == [2, 2, 2, 2]
    # 80 draws at a quarter give 20, with a deviation of 3.9, and 79 give 19.75 with 3.8.
    assert (quotas.draws_for(16, 0.25), quotas.draws_for(16, 1)) == (80, 16)


@pytest.mark.parametrize(
    "place",
    [
        {},
        pytest.param(
            {"algorithm__name": "dapo", "rollout__layout": "separate"}, marks=pytest.mark.slow
        ),
        pytest.param({"rollout__engine": "vllm"}, marks=[pytest.mark.extra, pytest.mark.vllm]),
    ],
    ids=["inline", "overlapped dapo", "vllm"],
)
@pytest.mark.slow
def test_a_resume_is_exact_and_each_token_is_from_the_version_that_it_names(job, place, request):
    keys = SLICED | place | {"checkpoint": {"every_steps": 1, "keep_latest": 9}}
    if "rollout__engine" in place:
        keys |= request.getfixturevalue("vllm")
    metrics = job.train("other", **keys).metrics
    job.train(run__stop_after=2, **keys)
    pending = read_stored(job.run(), 2)["source"]["pending"]
    assert any(not one["finish_reason"] for group in pending for one in group["episodes"])
    job.train(**keys)
    assert job.difference() is None and job.broken_link() is None

    models, mixed = [], 0
    for version in range(6):
        out = job.folder / f"version_{version}"
        assert main(["export", str(job.folder / "run"), str(out), "--step", str(version)]) == 0
        models.append(naive.load(out))
    for step in range(1, 7):
        lags = []
        for sample in job.samples(step):
            versions, logprobs = np.array(sample["token_versions"]), np.array(sample["logprobs"])
            for version in set(versions):
                pair = np.array(sample["prompt_ids"]), np.array(sample["completion_ids"])
                own, wanted = versions == version, naive.logprobs(models[version], [pair])
                np.testing.assert_allclose(logprobs[own], wanted[own], atol=1e-3)
            assert sample["policy_version"] == versions.min()
            mixed += len(set(versions)) > 1
            lags += list(step - 1 - versions)
        assert metrics[step - 1]["sampling/staleness_max"] == max(lags) <= 4
        assert 0.2 < metrics[step - 1]["rollout/occupancy"] <= 1
        assert metrics[step - 1]["sampling/staleness_mean"] == pytest.approx(np.mean(lags))
    assert mixed


@pytest.mark.slow
def test_the_gap_is_checked_on_the_tokens_of_the_latest_weights(job, monkeypatch):
    keys, publish = SLICED, JaxEngine.publish
    metrics = job.train("other", **keys).metrics
    judged = [m for m in metrics if 0 < m["sampling/staleness_mean"] < 1]
    assert judged and max(m["sampling/logprob_gap"] for m in judged) < 1e-4

    def wrongly(self, params, version):
        publish(self, {name: x * (1 + 0.2 * (version > 0)) for name, x in params.items()}, version)

    monkeypatch.setattr(JaxEngine, "publish", wrongly)
    with pytest.raises(RunFailure, match="max_logprob_gap"):
        job.train(**keys)


def test_a_stop_string_may_begin_in_one_slice_and_end_in_the_next(job):
    stops = [a + b for a in tiny.LETTERS[::2] for b in tiny.LETTERS[::2]]
    keys = {"slice_tokens": "auto", "max_staleness": 7, "stop": stops}
    job.train(train__steps=1, rollout=keys)
    vocabulary, ended = [*tiny.SPECIAL, *tiny.LETTERS, *[""] * 64], 0
    for sample in job.samples(1):
        *before, last = (vocabulary[id] for id in sample["completion_ids"])
        assert not any(stop in "".join(before) for stop in stops)
        ended += sample["finish_reason"] == "stop" and ("".join(before) + last)[-2:] in stops
    assert ended


def test_slices_that_cannot_keep_the_bound_are_refused_with_settings_that_can(job):
    assert load(job.file, {"rollout.slice_tokens": "auto"}).rollout.round_tokens == 8
    with pytest.raises(Refusal, match=r"max_staleness=4 or rollout\.slice_tokens=14"):
        job.train(**SLICED | {"rollout__max_staleness": 2})
