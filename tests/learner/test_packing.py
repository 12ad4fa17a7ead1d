from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grpojax.algorithms.settings import learning_rate
from grpojax.config.sections import TrainConfig
from grpojax.learner.packing import Shapes, pack, sample_slots
from tests.parts import samples_of

groups = st.tuples(st.integers(1, 150), st.lists(st.integers(1, 100), min_size=1, max_size=12))


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    st.lists(groups, min_size=1, max_size=6),
    st.sampled_from([1, 3]),
    st.sampled_from([256, 640]),
    st.booleans(),
    st.sampled_from([1, 16]),
)
def test_every_token_is_scored_once_from_exactly_its_own_past(
    lengths, rows, tokens, one_group, alignment
):
    shapes = replace(Shapes.of(rows, tokens + 2 * (alignment - 1), 150), alignment=alignment)
    samples, seen = samples_of(lengths), []
    if one_group:  # Its prefixes differ.
        samples = [replace(sample, prefix_id=0) for sample in samples]
    for packed, batch in pack(samples, shapes):
        assert batch.tokens.shape in [(rows, size) for size in shapes.sizes]
        keys, unclaimed = np.arange(batch.tokens.shape[1]), batch.used.copy()
        for sample, (r, slots) in sample_slots(packed):
            np.testing.assert_array_equal(batch.target[r, slots], sample.ids)
            unclaimed[r, slots] ^= True
            for offset, at in enumerate(batch.source[r, slots]):
                position, own, first, end = (field[r, at] for field in batch.who)
                visible = (keys <= at) & ((keys >= own) | ((keys >= first) & (keys < end)))
                past = [*sample.prefix, *sample.ids[:offset]]
                assert (batch.tokens[r, visible].tolist(), position) == (past, len(past) - 1)
            seen.append(samples.index(sample))
        assert not unclaimed.any()
    assert sorted(seen) == list(range(len(samples)))


def test_a_prompt_is_stored_once_and_devices_get_even_rows():
    [(_, batch)] = pack(samples_of([(300, [20] * 8)] * 4), Shapes.of(4, 1024, 300))
    assert batch.tokens.shape == (4, 512)
    assert batch.used.sum(axis=1).tolist() == [160] * 4


@pytest.mark.parametrize(
    ("keys", "wanted"),
    [
        ({}, [1]),
        ({"schedule": "cosine"}, [1]),
        ({"warmup_steps": 4}, [0.25, 0.5]),
        ({"schedule": "linear", "warmup_steps": 2}, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ({"schedule": "cosine"}, [1, 0.75, 0.25]),
    ],
)
def test_no_step_has_a_learning_rate_of_zero(keys, wanted):
    train = TrainConfig(learning_rate=1, **keys)
    assert [
        learning_rate(train, step + 1, len(wanted)) for step in range(len(wanted))
    ] == pytest.approx(wanted)
