from dataclasses import replace

import jax
import numpy as np
import pytest

from grpojax.engines.cache import SHORT
from grpojax.engines.engine import Request, SamplingSettings
from grpojax.engines.jax_engine import JaxEngine
from grpojax.engines.token_choice import draw
from grpojax.models.decoder import unstack
from grpojax.models.loading import load
from grpojax.models.sharding import make_mesh
from tests import naive
from tests.parts import make_groups, open_model

REQUESTS = [
    Request(g.prompt.ids, (3 * n, 3 * n + 1, 3 * n + 2))
    for n, g in enumerate(make_groups(prompt_lengths=(130, 1, 64)))
]
SAMPLING = SamplingSettings(max_new_tokens=70, prompt_tokens=130, wave=2, temperature=0.8)


def make_engine(folder, mesh=(1, 1), stop_ids=(0,), **keys):
    _, architecture, weights = open_model(folder, **keys)
    engine = JaxEngine(architecture, make_mesh(*mesh), stop_ids)
    engine.publish(load(architecture, weights, make_mesh(*mesh)), 0)
    return engine


def assert_samples_from(model, engine, unstacked, tolerance=2e-4, **limits):
    sampling = replace(SAMPLING, unstacked=unstacked, **limits)
    groups = engine.submit(REQUESTS, sampling).result()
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
def test_cached_decoding_matches_transformers_across_blocks_waves_and_windows(
    models, mesh, unstacked
):
    folder = models("qwen2", use_sliding_window=True, sliding_window=9, max_window_layers=1)
    assert_samples_from(naive.load(folder), make_engine(folder, mesh), unstacked)


@pytest.mark.parametrize("limit", ["prompt_tokens", "max_new_tokens"])
def test_unstacked_layers_read_a_long_cache_beside_a_short_one(models, limit):
    assert_samples_from(naive.load(models()), make_engine(models()), True, **{limit: SHORT + 1})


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
    groups = engine.submit([request], SamplingSettings(20, 1, 1)).result()
    endings = {
        (c.finish_reason, c.ids[-1] if c.ids[-1] in (0, 2) else len(c.ids)) for c in groups[0]
    }
    assert endings == {("stop", 0), ("stop", 2), ("length", 20)}
    assert not any({0, 2} & set(c.ids[:-1]) for c in groups[0])


def test_a_completion_depends_on_its_seed_and_not_on_its_neighbours(models):
    engine = make_engine(models())
    together, alone = (
        [tuple(c.ids) for c in engine.submit(requests, SAMPLING).result()[-1]]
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
    sampling = SamplingSettings(1, 1, 1, **settings)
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


def test_with_room_for_a_copy_no_weight_is_gathered_while_decoding(models):
    _, architecture, weights = open_model(models())
    mesh = make_mesh(4, 1)
    params, layers = unstack(architecture, load(architecture, weights, mesh), mesh)
    read = [x for name, x in params.items() if not architecture.tensors[name].is_stacked]
    assert len(layers) == 2 and all(x.is_fully_replicated for x in jax.tree.leaves([read, layers]))
