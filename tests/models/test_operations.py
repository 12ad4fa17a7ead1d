"""The plain forms of experts, the delta rule and its convolution, and when kernels are used."""

import jax.numpy as jnp
import pytest
from hypothesis import example, given, settings

from grpojax.learner.kernels import Target, agreed_kernels, candidates_for
from grpojax.models.families import read_spec
from grpojax.models.ops.delta_rule import packed_convolution
from grpojax.models.ops.kernels import PLAIN
from grpojax.models.ops.numerics import Numerics
from grpojax.runtime.hosts import ALONE
from tests import operations
from tests.operations import HYBRID, ROW, assert_near, both_ways, noise, rows_of

seeded = settings(derandomize=True, deadline=None, max_examples=12, database=None)


@pytest.mark.parametrize("on_cpus", [True, False])
@seeded
@given(operations.routings)
@example([[2, 0]])
@example([[-1, 3]])
def test_no_token_is_dropped_however_they_are_routed(on_cpus, routing):
    operations.check_experts(routing, Numerics(on_cpus=on_cpus))


def test_several_blocks_at_once_each_get_their_experts_bias():
    operations.check_experts([[0, 2], [2, 3], [1, 0]], Numerics(on_cpus=False), biased=True)


@pytest.mark.slow
@seeded
@given(operations.groups)
@example([(1, [1, 2, 66]), (65, [3])])
def test_the_delta_rule_in_chunks_is_that_of_single_tokens(groups):
    operations.check_delta_rule(groups, "float32")


def by_predecessors(x, taps, before):
    y = 0
    for tap in taps.T[::-1]:
        y, x = y + x * tap, jnp.where(before[:, None] < 0, 0, x[before])
    return y


@seeded
@given(operations.groups)
@example([(1, [1, 2, 66]), (2, [3, 3])])
def test_the_convolution_reads_each_tokens_own_predecessors(groups):
    *inputs, d_y = noise((ROW, 5), (5, 4), (ROW, 5))
    for who, is_token, before in rows_of(groups):
        found = both_ways(packed_convolution)(inputs, d_y * is_token[:, None], who)
        wanted = both_ways(by_predecessors)(inputs, d_y * is_token[:, None], before)
        assert_near([found[0][is_token], *found[1:]], [wanted[0][is_token], *wanted[1:]], 1e-5)


@pytest.mark.parametrize(
    ("capability", "changes", "wanted"),
    [
        ((9, 0), {}, {"experts", "delta_rule", "paged_attention"}),
        ((8, 0), {}, set()),
        ((10, 0), {}, set()),
        ((9, 0), {"moe_intermediate_size": 96, "head_dim": 96}, {"delta_rule"}),
        ((9, 0), {"linear_key_head_dim": 256}, {"experts", "paged_attention"}),
    ],
)
def test_our_kernels_are_offered_only_where_they_can_run(capability, changes, wanted):
    found = candidates_for(read_spec(HYBRID | changes), Target(capability, 1000))
    assert set(found) == {"attention", *wanted}


@pytest.mark.slow
def test_kernels_that_cannot_run_give_way_to_the_plain_forms_with_a_warning(caplog):
    candidates = dict(candidates_for(spec := read_spec(HYBRID), Target(None, 1000)))
    del candidates["attention"]
    assert agreed_kernels(candidates, spec, ALONE) == PLAIN
    for name in ("experts", "the delta rule"):
        assert f"The kernel for {name} (Mosaic GPU) does not run here" in caplog.text
