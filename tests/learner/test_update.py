from dataclasses import replace

import jax
import numpy as np
import pytest

from grpojax.errors import RunFailure
from grpojax.learner.head import chunk_size
from grpojax.models.tiles import Kernel
from tests import naive
from tests.parts import by_name, make_groups, make_learner, open_model
from tests.tiny import assert_close

RATE = 3e-3
# A larger ε keeps Adam from blowing the rounding of a near-zero gradient up to a whole step.
OPTIMIZER = {"train__learning_rate": RATE, "train__epsilon": 1e-4, "train__weight_decay": 0.1}


def assert_matches_naive(folder, model, batches, layout=None, **keys):
    learner = make_learner(folder, **layout or {}, **OPTIMIZER, **keys)
    reference = naive.Trainer(model, open_model(folder, **OPTIMIZER, **keys)[0])
    for groups in batches:
        loss = learner.update(groups, RATE).metrics["loss"]
        assert loss == pytest.approx(reference.step(groups), abs=1e-4)
    assert_close(by_name(learner.arrays["adam"]["mu"]), reference.state("exp_avg"), 5e-4)
    assert_close(by_name(learner.arrays["adam"]["nu"]), reference.state("exp_avg_sq"), 5e-4)
    assert_close(by_name(learner.arrays["params"]), reference.state("params"), 1e-4)
    assert learner.kl_coef == pytest.approx(reference.beta)
    return learner


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_a_whole_update_matches_pytorch(models, family):
    settings = {"mistral": {"sliding_window": 9}, "qwen3": {"tie_word_embeddings": True}}.get(
        family, {}
    )
    folder = models(family, **settings)
    assert_matches_naive(folder, naive.load(folder), [make_groups()])


@pytest.mark.parametrize(
    "keys",
    [
        {
            "algorithm__name": "rloo",
            "algorithm__kl_coef": 0.5,
            "algorithm__importance_cap": 2.0,
            "rollout__temperature": 0.7,
        },
        {
            "algorithm__name": "dr_grpo",
            "algorithm__entropy_coef": 0.1,
            "algorithm__mask_truncated": True,
        },
        {"algorithm__name": "dapo", "train__minibatches": 3, "algorithm__dual_clip": 1.5},
        {
            "algorithm__name": "gspo",
            "train__passes": 2,
            "algorithm__kl_coef": 0.5,
            "algorithm__kl_estimator": "k2",
        },
        {"algorithm__name": "cispo", "train__passes": 2, "algorithm__clip_high": 0.1},
        {"algorithm__name": "reinforce_pp"},
        {
            "algorithm__name": "ppo",
            "train__passes": 2,
            "algorithm__kl_horizon": 20,
            "algorithm__value_clip": 0.02,
        },
    ],
    ids=lambda keys: keys["algorithm__name"],
)
def test_two_steps_of_each_preset_match_its_paper(models, keys):
    assert_matches_naive(models(), naive.load(models()), [make_groups(0), make_groups(1)], **keys)


@pytest.mark.parametrize(
    ("loops", "weights"),
    [(1, None), (2, None), (4, None), (2, "uniform"), (4, "progressive"), (4, "exit_pdf")],
)
def test_ouro_and_rltt_match_the_description(models, loops, weights):
    keys = {"algorithm__name": "rltt", "algorithm__loop_weights": weights} if weights else {}
    assert_matches_naive(
        models("ouro"),
        naive.Ouro(models("ouro"), loops),
        [make_groups()],
        model__loops=loops,
        **keys,
    )


@pytest.mark.parametrize(
    "layout",
    [
        {"tokens": 64},
        {"tokens": 128, "rematerialize": True},
        {"tokens": 640},
        {"tokens": 128, "block": 48},
        {"tokens": 128, "kernel": Kernel(True, (0, 9), sizes=(16,)), "rematerialize": True},
        {"tokens": 64, "kernel": Kernel(False, (0, 9), False, (16,)), "mesh": (2, 2)},
    ],
    ids=[
        "groups split",
        "rematerialized",
        "one row",
        "blocks that overhang the row",
        "packed tiles",
        "padded tiles on a mesh",
    ],
)
def test_packing_and_prompt_sharing_leave_the_gradient_as_it_is(models, layout):
    folder = models("qwen2", use_sliding_window=True, sliding_window=9, max_window_layers=1)
    assert_matches_naive(folder, naive.load(folder), [make_groups()], layout)


@pytest.mark.parametrize("name", ["grpo", "gspo"], ids=["logits once", "logits twice"])
def test_slots_in_overlapping_chunks_count_once(models, name):
    batch = make_groups(prompt_lengths=(1,) * 12)
    slots = sum(len(c.ids) for group in batch for c in group.completions)
    assert chunk_size(384, on_cpus=False) <= 288 < slots < 370
    keys = {"rollout__prompts_per_step": 12, "algorithm__name": name, "train__passes": 2}
    assert_matches_naive(models(), naive.load(models()), [batch], {"tokens": 384}, **keys)


@pytest.mark.parametrize("mesh", [(8, 1), (4, 2)])
def test_a_mesh_matches_one_device_and_splits_the_state(models, mesh):
    learner = assert_matches_naive(
        models(), naive.load(models()), [make_groups()], {"mesh": mesh, "tokens": 64}
    )
    for part in (learner.arrays["params"], learner.arrays["adam"]):
        arrays = jax.tree.leaves(part)
        for device in range(8):
            held = sum(array.addressable_shards[device].data.nbytes for array in arrays)
            assert held / sum(array.nbytes for array in arrays) == pytest.approx(1 / 8, rel=0.01)


def test_flat_groups_are_skipped_but_stay_in_the_denominator(models):
    batch = make_groups(rewards=[[0, 1, 0, 0], [1, 1, 1, 1], [0, 0, 0, 0]])
    learner = assert_matches_naive(models(), naive.load(models()), [batch], {"tokens": 64})
    assert learner.update(batch, RATE).metrics["tokens/computed"] == 64


def test_the_optimizer_steps_even_with_nothing_to_learn(models):
    learner = make_learner(models())
    for rewards in ([[1] * 4] * 3, [[None] * 4] * 3):
        update = learner.update(make_groups(rewards=rewards), RATE)
        assert (update.metrics["loss"], update.metrics["grad_norm"], update.useful) == (0, 0, False)
    assert learner.arrays["adam"]["count"] == 2


def test_tokens_that_the_policy_did_not_sample_are_not_trained_on(models):
    def mu(change):
        learner = make_learner(models())
        learner.update(
            [replace(g, completions=tuple(map(change, g.completions))) for g in make_groups()], RATE
        )
        return by_name(learner.arrays["adam"]["mu"])

    masked = mu(lambda c: replace(c, sampled=tuple(n < 2 for n in range(len(c.ids)))))
    assert_close(
        masked,
        mu(lambda c: replace(c, ids=c.ids[:2], logprobs=c.logprobs[:2], sampled=c.sampled[:2])),
        1e-5,
    )


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen2", {"on_cpus": False}),
        ("qwen2", {"on_cpus": True, "mesh": (2, 2), "tokens": 128}),
        ("ouro", {"on_cpus": True, "rematerialize": True, "algorithm__name": "ppo"}),
        ("llama", {"on_cpus": True, "model__lora": {"rank": 4}, "model__quantize": "nf4"}),
    ],
    ids=["as on GPUs", "mesh", "loops and a value head", "nf4"],
)
def test_the_bfloat16_gradient_is_near_the_float32_one(models, family, keys):
    def gradient(dtype):
        learner = make_learner(models(family), model__dtype=dtype, train__passes=1, **keys)
        learner.update(make_groups(), RATE)
        return np.concatenate([x.ravel() for x in by_name(learner.arrays["adam"]["mu"]).values()])

    narrow, wide = gradient("bfloat16"), gradient("float32")
    assert 1e-4 < np.linalg.norm(narrow - wide) / np.linalg.norm(wide) < 0.05


def test_tiny_updates_accumulate_in_float32_under_bfloat16(models):
    learner = make_learner(models(), model__dtype="bfloat16")
    before = by_name(learner.arrays["params"])["model.norm.weight"]
    learner.update(make_groups(), 1e-6)
    np.testing.assert_allclose(
        np.abs(by_name(learner.arrays["params"])["model.norm.weight"] - before), 1e-6, rtol=0.1
    )


def test_a_wide_gap_stops_before_the_weights_change(models):
    learner = make_learner(models())
    with pytest.raises(RunFailure, match="max_logprob_gap"):
        learner.update(make_groups(), RATE, max_gap=0.01)
    assert learner.arrays["adam"]["count"] == 0
