import math
import re
from dataclasses import replace
from itertools import count, islice

import jax
import numpy as np
import pytest

from grpojax.engines.engine import Request, SamplingSettings
from grpojax.engines.jax.decoding import decoding_for
from grpojax.engines.jax.engine import JaxEngine
from grpojax.engines.jax.lanes import Lane
from grpojax.engines.jax.sizes import TOKENS_A_CALL, Sizes
from grpojax.engines.jax.token_choice import draw
from grpojax.models.loading import load
from tests import naive, tiny
from tests.parts import make_groups, open_model
from tests.tiny import mesh_of

pytestmark = pytest.mark.slow
REQUESTS = [
    Request(g.prompt.ids, (3 * n, 3 * n + 1, 3 * n + 2))
    for n, g in enumerate(make_groups(prompt_lengths=(130, 1, 64)))
]
SAMPLING = SamplingSettings(70, prompt_tokens=130, groups=2, group_size=3, temperature=0.8)


def make_engine(folder, mesh=(1, 1), stop_ids=(0,), **keys):
    _, architecture, weights = open_model(folder, **keys)
    engine = JaxEngine(
        architecture, mesh_of(*mesh), stop_ids, tokenizer_file=str(folder / "tokenizer.json")
    )
    engine.publish(load(architecture, weights, mesh_of(*mesh)), 0)
    return engine


def numbered(requests):
    counter = count()
    return [replace(one, numbers=tuple(islice(counter, len(one.seeds)))) for one in requests]


def sample(engine, requests, sampling):
    """Give each request's completions."""
    with engine.open(sampling) as exchange:
        ended = exchange(requests := numbered(requests))
    return [[ended[number] for number in request.numbers] for request in requests]


def assert_samples_from(model, engine, unstacked, tolerance=2e-4):
    sampling = replace(SAMPLING, unstacked=unstacked)
    groups = sample(engine, REQUESTS, sampling)
    lengths = {len(c.ids) for group in groups for c in group}
    assert len(lengths) > 1 and 70 <= max(lengths) <= sampling.max_new_tokens
    for request, group in zip(REQUESTS, groups, strict=True):
        wanted = naive.logprobs(model, [(request.prompt, c.ids) for c in group], 0.8)
        np.testing.assert_allclose(
            np.concatenate([c.logprobs for c in group]), wanted, atol=tolerance, rtol=0
        )


@pytest.mark.parametrize(
    ("mesh", "unstacked"), [((1, 1), True), ((2, 2), True), ((1, 2, 2), False), ((2, 2), False)]
)
def test_cached_decoding_matches_transformers_across_pages_refills_and_windows(
    models, mesh, unstacked
):
    folder = models("qwen2", use_sliding_window=True, sliding_window=9, max_window_layers=1)
    assert_samples_from(naive.load(folder), make_engine(folder, mesh), unstacked)


@pytest.mark.parametrize("on_cpus", [True, False])
def test_a_continued_completion_sees_its_prompt_and_its_own_tokens_so_far(models, on_cpus):
    draws, model = np.random.default_rng(0), naive.load(models())
    engine = make_engine(models(), stop_ids=(), on_cpus=on_cpus)
    shapes = [(130, (1, 64, 95)), (1, (63,)), (65, ()), *[(2, (2, 1))] * 9]
    requests = [
        Request(
            draws.integers(3, 40, prompt),
            tuple(range(len(lengths) or 3)),
            tuple(draws.integers(3, 40, length) for length in lengths),
            max_tokens=9,
        )
        for prompt, lengths in shapes
    ]
    sampling = replace(SAMPLING, max_new_tokens=100, groups=3)
    for request, group in zip(requests, sample(engine, requests, sampling), strict=True):
        for (_, earlier), output in zip(request.completions(), group, strict=True):
            assert len(output.ids) == min(9, 100 - len(earlier))
            wanted = naive.logprobs(model, [(np.append(request.prompt, earlier), output.ids)], 0.8)
            np.testing.assert_allclose(output.logprobs, wanted, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    "change", ["nothing", "the last token", "an early token", "the prompt", "the length"]
)
def test_a_kept_cache_serves_only_a_request_that_extends_it(models, change, monkeypatch):
    engine, prompt = make_engine(models(), stop_ids=()), np.arange(9, 30)
    admitted, admit = [], Lane.admit
    monkeypatch.setattr(Lane, "admit", lambda *both: admitted.append(0) or admit(*both))
    first = Request(prompt, (0,), numbers=(7,), max_tokens=5, keeps_cache=True)
    with engine.open(SAMPLING) as exchange:
        earlier = np.append(exchange([first])[7].ids, [20, 21])
        earlier[4] ^= change == "the last token"  # The engine has not read that one yet.
        earlier[1] ^= change == "an early token"
        earlier = earlier[:4] if change == "the length" else earlier
        prompt = prompt[::-1] if change == "the prompt" else prompt
        turn = exchange([replace(first, prompt=prompt, earlier=(earlier,), max_tokens=6)])[7]
    wanted = naive.logprobs(naive.load(models()), [([*prompt, *earlier], turn.ids)], 0.8)
    np.testing.assert_allclose(turn.logprobs, wanted, atol=2e-4, rtol=0)
    assert (len(turn.ids), len(admitted)) == (
        6,
        1 if change in ("nothing", "the last token") else 2,
    )


def test_kept_completions_hold_their_pages_until_they_are_released(models):
    requests = numbered([replace(REQUESTS[0], max_tokens=2, keeps_cache=True)] * 3)
    with make_engine(models()).open(SAMPLING) as exchange:
        assert sorted(exchange(requests)) == [0, 1, 2, 3, 4, 5]
        assert not exchange(release=[0, 1])
        assert sorted(exchange(release=[2])) == [6, 7, 8]


def assert_each_request_has_its_own_limits(engine, sampling):
    """The tiny tokenizer spells each letter as one token."""
    frees = [Request(np.array([4, 5, 6]), (seed,), max_tokens=8) for seed in range(4)]
    pairs = zip(frees, sample(engine, frees, sampling), strict=True)
    free, whole = next((free, one) for free, [one] in pairs if one.finish_reason == "length")
    vocabulary = [*tiny.SPECIAL, *tiny.LETTERS, *[""] * 64]
    spelt = [vocabulary[id] for id in whole.ids]
    end = next(
        n for n in range(2, 8) if spelt[n - 1] and spelt[n - 1] not in "".join(spelt[: n - 1])
    )
    asked = [replace(free, stop=(spelt[end - 1],)), replace(free, max_tokens=3), free]
    found = [(c.ids.tolist(), c.finish_reason) for [c] in sample(engine, asked, sampling)]
    ids = whole.ids.tolist()
    assert found == [(ids[:end], "stop"), (ids[:3], "length"), (ids, "length")]


def test_requests_of_one_batch_have_their_own_limits_and_stop_strings(models):
    assert_each_request_has_its_own_limits(make_engine(models(), stop_ids=()), SAMPLING)


def test_a_slot_is_refilled_when_its_completion_ends(models):
    engine = make_engine(models(), stop_ids=(0, 1, 2, 3))
    requests = [Request(np.array([4, 5]), (*range(4 * n, 4 * n + 4),)) for n in range(60)]
    groups = sample(engine, requests, SamplingSettings(200, 2, groups=4, group_size=4))
    lengths = np.array([[len(output.ids) for output in group] for group in groups])
    in_fixed_waves = 16 * lengths.reshape(-1, 16).max(axis=1).sum()
    assert lengths.sum() / in_fixed_waves < 0.5 and 0.85 < lengths.sum() / engine.slots <= 1


@pytest.mark.parametrize(("on_cpus", "unstacked"), [(True, True), (True, False), (False, True)])
def test_decoding_in_bfloat16_stays_near_transformers(models, on_cpus, unstacked):
    engine = make_engine(models(), model__dtype="bfloat16", on_cpus=on_cpus)
    assert_samples_from(naive.load(models()), engine, unstacked, tolerance=0.15)


def test_each_loop_has_its_own_cache_whatever_the_loop_count(models):
    for loops, unstacked in ((1, True), (2, True), (4, False)):
        assert_samples_from(
            naive.Ouro(models("ouro"), loops),
            make_engine(models("ouro"), model__loops=loops),
            unstacked,
        )


def test_each_stop_id_stops_and_is_kept_and_the_limit_adds_none(models):
    engine, request = make_engine(models(), stop_ids=(0, 2)), Request(np.array([4]), (*range(64),))
    groups = sample(engine, [request], SamplingSettings(20, 1, 1, 64))
    endings = {
        (c.finish_reason, c.ids[-1] if c.ids[-1] in (0, 2) else len(c.ids)) for c in groups[0]
    }
    assert endings == {("stop", 0), ("stop", 2), ("length", 20)}
    assert not any({0, 2} & set(c.ids[:-1]) for c in groups[0])


def test_a_completion_depends_on_its_seed_and_not_on_its_neighbours(models):
    engine = make_engine(models())
    together, alone = (
        [tuple(c.ids) for c in sample(engine, requests, SAMPLING)[-1]]
        for requests in (REQUESTS, REQUESTS[2:])
    )
    assert together == alone and len(set(alone)) == 3


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        ({}, [0.5, 0.3, 0.2]),
        ({"top_k": 2}, [0.625, 0.375, 0]),
        ({"top_p": 0.7}, [0.625, 0.375, 0]),
        ({"top_p": 0.4}, [1, 0, 0]),
    ],
)
def test_tokens_are_drawn_with_the_probability_reported(settings, wanted):
    logits, places = np.full(600, -np.inf, np.float32), [599, 3, 4]
    logits[places] = np.log([0.5, 0.3, 0.2])
    sampling = SamplingSettings(1, 1, 1, 1, **settings)
    tokens, logprobs = jax.vmap(lambda key: draw(key, jax.numpy.asarray(logits), sampling))(
        jax.random.split(jax.random.key(0), 5000)
    )
    np.testing.assert_allclose([(tokens == place).mean() for place in places], wanted, atol=0.02)
    np.testing.assert_allclose(
        np.exp(logprobs), [wanted[places.index(token)] for token in tokens.tolist()], rtol=1e-5
    )


def test_log_probabilities_are_taken_after_the_temperature():
    token, logprob = draw(
        jax.random.key(0), jax.numpy.array([2.0, 0.0]), replace(SAMPLING, temperature=0.5)
    )
    assert (token, logprob) == (0, pytest.approx(-0.01815, abs=1e-5))


def test_with_room_for_a_copy_neither_weights_nor_cache_move_while_decoding(models):
    engine = make_engine(models(), (4, 1))
    sampling = replace(SAMPLING, groups=4, unstacked=True)
    decoding = decoding_for(engine._architecture, engine._mesh, (0,), sampling)
    slots = engine.batch(decoding.sizes.sampling)._placed([Lane(decoding.sizes).slots(3)] * 4)
    lowered = decoding.decode.lower(*engine._weights(True), decoding.empty_cache(), slots, 0)
    collectives = "all-gather|all-reduce|all-to-all|collective-permute"
    moved = str(re.findall(rf"= (.*?) (?:{collectives})", lowered.compile().as_text()))
    sizes = [math.prod(map(int, shape.split(","))) for shape in re.findall(r"\[([\d,]+)]", moved)]
    assert sizes and max(sizes) <= 4 * 3 * TOKENS_A_CALL


def test_the_kernels_list_has_room_for_a_slot_that_runs_on_after_its_last_token():
    """The 65 shared tokens take two pages. Its own 62, and the 15 that may follow, take two."""
    sampling = SamplingSettings(62, prompt_tokens=66, groups=1, group_size=1)
    assert Sizes(sampling, lanes=1, on_cpus=False, by_kernel=True).listed_pages == 4
