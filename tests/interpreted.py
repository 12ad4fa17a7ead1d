"""Our kernels under JAX's interpreter for Mosaic GPU, which also looks for races.

That needs JAX 0.11, so `test_wheel.py` runs this file in the wheel's environment.
"""

import re
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import example, given, settings

from grpojax.cli.doctor import random_model
from grpojax.engines.engine import Request, SamplingSettings
from grpojax.engines.jax.engine import JaxEngine
from grpojax.engines.jax.sizes import Sizes
from grpojax.learner.kernels import OPERATIONS, choose_kernel, kernel_error
from grpojax.learner.packing import Shapes, lay_out
from grpojax.models.families import read_spec
from grpojax.models.ops.attention import packed_attention
from grpojax.models.ops.kernels import MOSAIC, Kernels
from grpojax.models.ops.mosaic import attention, grouped_matmul, recurrence
from grpojax.models.ops.numerics import Numerics
from grpojax.models.sharding import MeshShape
from tests import operations
from tests.mosaic_stand_in import interpreting
from tests.parts import make_learner, samples_of, score

jax.config.update("jax_platforms", "cpu")
SPEC = read_spec(operations.HYBRID)
seeded = settings(derandomize=True, deadline=None, max_examples=4, database=None)


@pytest.fixture(autouse=True)
def interpreted(capfd):
    with interpreting(detect_races=True):
        yield
    # A warpgroup's registers, in space 3, are its own. They are mistaken for an earlier block's.
    assert not re.search(r"RACE DETECTED\n.*memory_space_id=[^3]", capfd.readouterr().out)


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


@pytest.mark.parametrize("operation", OPERATIONS)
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


def test_the_engine_on_its_kernels_samples_the_learners_policy(tmp_path, monkeypatch):
    """One prompt has a single token, one ends inside a page, and one completion goes on."""
    monkeypatch.setattr(Sizes, "prefill_tokens", 128)
    config = random_model.config_of("qwen3_moe", layers=1) | {"num_experts": 2}
    config |= {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
    config |= {"use_sliding_window": True, "sliding_window": 100}
    learner = make_learner(random_model.save(tmp_path, config))
    architecture = replace(learner.architecture, numerics=Numerics("bfloat16"))
    kernels = Kernels(experts=MOSAIC, paged_attention=MOSAIC)
    engine = JaxEngine(architecture, MeshShape().build(), [256], kernels=kernels)
    engine.publish(learner.policy, 0)
    ids = np.random.default_rng(0).integers(0, 256, 140, np.int32)
    requests = [
        Request(ids[:1], (0,), numbers=(0,), max_tokens=2),
        Request(ids[:70], (1,), (ids[70:132],), numbers=(1,), max_tokens=3),
    ]
    with engine.open(SamplingSettings(70, prompt_tokens=70, groups=2, group_size=1)) as exchange:
        first, second = map(exchange(requests).get, (0, 1))
    wanted = score(learner, [(ids[:1], first.ids), (ids[:132], second.ids)])
    np.testing.assert_allclose(np.append(first.logprobs, second.logprobs), wanted, atol=0.03)


def test_attention_takes_sinks_and_a_window_that_ends_in_the_prompt():
    batch = lay_out([samples_of([(70, [9, 1, 80]), (1, [3])])], 192, Shapes(1, (192,)))
    who = jax.tree.map(lambda rows: rows[0], batch.who)
    *inputs, d_mixed = operations.noise(
        *((192, *x) for x in [(2, 64), (1, 64), (1, 64), (2, 1), (2, 64)])
    )

    def form(attend, dtype):
        def run(q, k, v, sinks):
            return attend(*(x.astype(dtype) for x in (q, k, v)), who, 40, sinks=sinks).astype(
                "float32"
            )

        return operations.both_ways(run)(inputs, d_mixed)

    plain = form(partial(packed_attention, block=64), "float32")
    operations.assert_near(form(attention.attend, "bfloat16"), plain, 0.02)
