"""Our kernels under JAX's interpreter for Mosaic GPU, which also looks for races.

That needs JAX 0.11, so `test_wheel.py` runs this file in the wheel's environment.
"""

import jax
import pytest
from hypothesis import example, given, settings
from jax.experimental.pallas import mosaic_gpu as plgpu

from grpojax.learner.kernels import choose_kernel, kernel_error
from grpojax.models.families import read_spec
from grpojax.models.ops.kernels import MOSAIC
from grpojax.models.ops.mosaic import grouped_matmul, recurrence
from grpojax.models.ops.numerics import Numerics
from tests import operations

jax.config.update("jax_platforms", "cpu")
SPEC = read_spec(operations.HYBRID)
seeded = settings(derandomize=True, deadline=None, max_examples=4, database=None)


@pytest.fixture(autouse=True)
def interpreted(capfd):
    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
        yield
    assert "RACE DETECTED" not in capfd.readouterr().out


@seeded
@given(operations.routings)
@example([[2, 0]])  # Two experts take all tokens, and the one between them none.
@example([[-1, 3]])
def test_the_grouped_matmul_drops_no_token(routing):
    operations.check_experts(routing, Numerics("bfloat16"), by_kernel=True)


def test_the_grouped_matmul_adds_each_experts_bias():
    operations.check_experts([[0, 2], [2, 3]], Numerics("bfloat16"), by_kernel=True, biased=True)


def test_the_grouped_matmul_reads_frozen_experts_in_their_stack():
    operations.check_experts(
        [[0, 1], [2, 1], [3, 0]], Numerics("bfloat16"), by_kernel=True, learn=False
    )


@seeded
@given(operations.groups)
@example([(70, [66, 1, 3]), (2, [9])])
def test_the_recurrence_is_that_of_single_tokens(groups):
    operations.check_delta_rule(groups, by_kernel=True)


@pytest.mark.parametrize("operation", ["experts", "delta_rule"])
def test_the_start_up_check_passes_a_sound_kernel(operation):
    assert 1e-4 < kernel_error(operation, MOSAIC, SPEC) < 0.015


def test_a_gradient_that_misses_an_experts_block_is_caught(monkeypatch, caplog):
    sound = grouped_matmul.over_tokens
    monkeypatch.setattr(grouped_matmul, "over_tokens", lambda a, *x: sound(a.at[2].set(0), *x))
    assert choose_kernel("experts", [MOSAIC], SPEC) is None
    assert "is off by" in caplog.text


def test_a_recurrence_that_forgets_the_prompts_state_is_caught(monkeypatch, caplog):
    def forgetful(steps, backwards, sound=recurrence.walk):
        return sound(steps._replace(handover=steps.handover.at[:, 1].set(0)), backwards)

    monkeypatch.setattr(recurrence, "walk", forgetful)
    assert choose_kernel("delta_rule", [MOSAIC], SPEC) is None
    assert "is off by" in caplog.text
