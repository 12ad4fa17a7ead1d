from dataclasses import replace

import jax
import numpy as np
import pytest

from grpojax.algorithms.settings import loss_of, minibatches_of
from grpojax.errors import RunFailure
from grpojax.learner import passes, replicas
from grpojax.learner.learner import Learner
from grpojax.models.ops.numerics import Numerics
from grpojax.models.ops.tiles import Kernel
from grpojax.placement.hardware import architecture_of
from tests import naive, parts
from tests.parts import make_algorithm, make_groups, state_of, train_on, with_gaps
from tests.tiny import assert_close

RATE = 3e-3
# A larger ε keeps Adam from blowing the rounding of a near-zero gradient up to a whole step.
OPTIMIZER = {"train__learning_rate": RATE, "train__epsilon": 1e-4, "train__weight_decay": 0.1}


def assert_matches_naive(folder, model, batches, layout=None, teacher=None, **keys):
    algorithm = make_algorithm(folder, **layout or {}, **OPTIMIZER, **keys)
    reference = naive.Trainer(model, algorithm.config, teacher)
    for groups in batches:
        loss = train_on(algorithm, groups, RATE)["loss"]
        assert loss == pytest.approx(reference.step(groups), abs=1e-4)
    assert_close(state_of(algorithm, "mu"), reference.state("exp_avg"), 5e-4)
    assert_close(state_of(algorithm, "nu"), reference.state("exp_avg_sq"), 5e-4)
    assert_close(state_of(algorithm, "params"), reference.state("params"), 1e-4)
    assert algorithm.kl_coef == pytest.approx(reference.beta)
    return algorithm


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
    ("keys", "groups"),
    [
        ({"algorithm__name": "dapo", "algorithm__dual_clip": 1.5}, [1, 2]),
        ({"algorithm__name": "cispo", "algorithm__clip_high": 0.1, "train__passes": 2}, [0, 1, 2]),
    ],
    ids=["one pass", "two passes"],
)
def test_only_what_follows_an_update_is_scored_beforehand(models, monkeypatch, keys, groups):
    def forward(self, samples, real=Learner.forward):
        scored.extend(sample.prefix_id for sample in samples)
        return real(self, samples)

    scored = []
    monkeypatch.setattr(Learner, "forward", forward)
    assert_matches_naive(
        models(), naive.load(models()), [make_groups()], train__minibatches=3, **keys
    )
    assert scored == np.repeat(groups, 4).tolist()


@pytest.mark.parametrize(
    ("loops", "weights"),
    [(1, None), (2, None), (4, None), (2, "uniform"), (4, "progressive"), (4, "exit_pdf")],
)
@pytest.mark.slow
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
@pytest.mark.slow
def test_packing_and_prompt_sharing_leave_the_gradient_as_it_is(models, layout):
    folder = models("qwen2", use_sliding_window=True, sliding_window=9, max_window_layers=1)
    assert_matches_naive(folder, naive.load(folder), [make_groups()], layout)


@pytest.mark.parametrize("name", ["grpo", "gspo"], ids=["logits once", "logits twice"])
def test_slots_in_overlapping_chunks_count_once(models, name):
    batch = make_groups(prompt_lengths=(1,) * 12)
    slots = sum(len(c.ids) for group in batch for c in group.episodes)
    assert Numerics().head_chunk(384) <= 288 < slots < 370
    keys = {"rollout__prompts_per_step": 12, "algorithm__name": name, "train__passes": 2}
    assert_matches_naive(models(), naive.load(models()), [batch], {"tokens": 384}, **keys)


@pytest.mark.parametrize("mesh", [(8, 1), (4, 2)])
def test_a_mesh_matches_one_device_and_splits_the_state(models, mesh):
    algorithm = assert_matches_naive(
        models(), naive.load(models()), [make_groups()], {"mesh": mesh, "tokens": 64}
    )
    for part in (algorithm.learner.arrays["params"], algorithm.learner.arrays["adam"]):
        arrays = jax.tree.leaves(part)
        for device in range(8):
            held = sum(array.addressable_shards[device].data.nbytes for array in arrays)
            assert held / sum(array.nbytes for array in arrays) == pytest.approx(1 / 8, rel=0.01)


@pytest.mark.parametrize("mesh", [(2, 2, 2), (1, 1, 4)])
@pytest.mark.slow
def test_replicas_match_one_device_and_meet_once_an_update(models, mesh, monkeypatch):
    used, summed = [], []
    start, add = passes._Sum.start, replicas._sum

    def spy(self, *inputs):
        start(self, *inputs)
        used.append(frozenset(self.gradient["norm.weight"].sharding.device_set))

    monkeypatch.setattr(passes._Sum, "start", spy)
    monkeypatch.setattr(replicas, "_sum", lambda *given: summed.append(1) or add(*given))
    keys = {"algorithm__name": "ppo", "train__passes": 2}
    layout, batches = {"mesh": mesh, "tokens": 64}, [make_groups(prompt_lengths=(45, 41, 47))]
    learner = assert_matches_naive(models(), naive.load(models()), batches, layout, **keys).learner
    assert sorted(map(len, set(used))) == [mesh[0] * mesh[1]] * mesh[2]
    assert len(used) > 2 * mesh[2]
    assert len(summed) == 2 * len(learner.arrays["params"])


def test_a_base_that_is_kept_whole_gives_the_same_update(models, monkeypatch):
    settings = {"mesh": (4, 1), "tokens": 64, "model__lora": {}, **OPTIMIZER}
    split = make_algorithm(models(), **settings)
    whole_base = lambda *given: replace(architecture_of(*given), whole_base=True)  # noqa: E731
    monkeypatch.setattr(parts, "architecture_of", whole_base)
    whole = make_algorithm(models(), **settings)
    for algorithm in (split, whole):
        train_on(algorithm, make_groups(), RATE)
        is_whole = all(x.is_fully_replicated for x in algorithm.learner.frozen.values())
        assert is_whole == (algorithm is whole)
    assert_close(state_of(whole, "mu"), state_of(split, "mu"), 1e-4)


def test_flat_groups_are_skipped_but_stay_in_the_denominator(models):
    batch = make_groups(rewards=[[0, 1, 0, 0], [1, 1, 1, 1], [0, 0, 0, 0]])
    algorithm = assert_matches_naive(models(), naive.load(models()), [batch], {"tokens": 64})
    assert train_on(algorithm, batch, RATE)["tokens/computed"] == 64


def test_the_optimizer_steps_even_with_nothing_to_learn(models):
    algorithm = make_algorithm(models())
    for rewards in ([[1] * 4] * 3, [[None] * 4] * 3):
        groups = make_groups(rewards=rewards)
        assert not algorithm.credit(groups).has_signal
        metrics = train_on(algorithm, groups, RATE)
        assert (metrics["loss"], metrics["grad_norm"]) == (0, 0)
    assert algorithm.learner.updates == 2


@pytest.mark.parametrize("name", ["grpo", "gspo", "ppo"])
def test_tokens_that_the_policy_did_not_sample_are_seen_but_not_trained_on(models, name):
    groups = with_gaps(make_groups(), lambda at: at % 5 < 3)  # Some end in a gap.
    keys = {"algorithm__name": name, "train__passes": 2}
    assert_matches_naive(models(), naive.load(models()), [groups], **keys)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen2", {"on_cpus": False}),
        pytest.param(
            "qwen2", {"on_cpus": True, "mesh": (2, 2), "tokens": 128}, marks=pytest.mark.extra
        ),
        pytest.param(
            "ouro",
            {"on_cpus": True, "rematerialize": True, "algorithm__name": "ppo"},
            marks=pytest.mark.extra,
        ),
        ("llama", {"on_cpus": True, "model__lora": {"rank": 4}, "model__quantize": "nf4"}),
    ],
    ids=["as on GPUs", "mesh", "loops and a value head", "nf4"],
)
@pytest.mark.slow
def test_the_bfloat16_gradient_is_near_the_float32_one(models, family, keys):
    def gradient(dtype):
        algorithm = make_algorithm(models(family), model__dtype=dtype, train__passes=1, **keys)
        train_on(algorithm, make_groups(), RATE)
        return np.concatenate([x.ravel() for x in state_of(algorithm, "mu").values()])

    narrow, wide = gradient("bfloat16"), gradient("float32")
    assert 1e-4 < np.linalg.norm(narrow - wide) / np.linalg.norm(wide) < 0.05


def test_tiny_updates_accumulate_in_float32_under_bfloat16(models):
    algorithm = make_algorithm(models(), model__dtype="bfloat16")
    before = state_of(algorithm, "params")["model.norm.weight"]
    train_on(algorithm, make_groups(), 1e-6)
    np.testing.assert_allclose(
        np.abs(state_of(algorithm, "params")["model.norm.weight"] - before), 1e-6, rtol=0.1
    )


def test_a_wide_gap_stops_before_the_weights_change(models):
    algorithm = make_algorithm(models())
    with pytest.raises(RunFailure, match="max_logprob_gap"):
        train_on(algorithm, make_groups(), RATE, max_gap=0.01)
    assert algorithm.learner.arrays["adam"]["count"] == 0


def weighed_samples(algorithm):
    samples = algorithm.credit(make_groups()).samples
    return minibatches_of(algorithm.config).of(samples, algorithm.loss, algorithm.learner.forward)[
        0
    ]


@pytest.mark.parametrize("mesh", [(1, 1), pytest.param((1, 1, 4), marks=pytest.mark.slow)])
def test_two_calls_add_up_to_the_gradient_of_one(models, mesh):
    whole, parted = (make_algorithm(models(), mesh, tokens=64) for _ in range(2))
    train_on(whole, make_groups(), RATE)
    samples = weighed_samples(parted)
    for part in (samples[:5], samples[5:]):
        parted.learner.forward_backward(part, parted.loss)
    assert parted.learner.updates == 0
    parted.learner.optim_step(RATE)
    assert_close(state_of(parted, "mu"), state_of(whole, "mu"), 1e-4)


def test_a_gradient_that_is_not_finite_is_refused_and_dropped(models):
    algorithm = make_algorithm(models())
    learner, samples = algorithm.learner, weighed_samples(algorithm)
    learner.forward_backward([replace(samples[1], weights=np.inf)], algorithm.loss)
    with pytest.raises(RunFailure, match="not finite"):
        learner.optim_step(RATE)
    assert learner.updates == 0
    assert np.isfinite(train_on(algorithm, make_groups(), RATE)["grad_norm"])


def test_an_episode_in_two_branches_is_weighed_and_clipped_as_one_sequence(models):
    def cut(sample, first, last):
        arrays = "ids", "trained", "advantages", "engine_logprobs"
        own = {name: getattr(sample, name)[first:last] for name in arrays}
        return replace(sample, prefix=np.append(sample.prefix, sample.ids[:first]), **own)

    keys = {"algorithm__name": "gspo", "train__passes": 2, "algorithm__clip_high": 0.5}
    keys |= {"algorithm__clip_low": 0.4, **OPTIMIZER}
    whole, parted = (make_algorithm(models(), **keys) for _ in range(2))
    credit = parted.credit(make_groups())
    halves = [cut(s, *ends) for s in credit.samples for ends in ((0, 2), (2, None))]
    parted.credit = lambda _: replace(credit, samples=[s for s in halves if len(s.ids)])
    wanted, found = (train_on(one, make_groups(), RATE) for one in (whole, parted))
    assert 0 < wanted["clip_ratio/region_mean"] < 0.5
    for name in ("loss", "clip_ratio/region_mean"):
        assert found[name] == pytest.approx(wanted[name], abs=1e-5)
    assert_close(state_of(parted, "mu"), state_of(whole, "mu"), 5e-4)


def test_a_loss_compiles_once_whatever_its_kl_coefficient(models):
    algorithm = make_algorithm(models(), algorithm__kl_coef=0.1)
    train_on(algorithm, make_groups(), RATE)
    program = algorithm.learner._programs.accumulate
    before = program._cache_size()
    algorithm.loss, algorithm.kl_coef = loss_of(algorithm.config), 0.3
    train_on(algorithm, make_groups(), RATE)
    assert program._cache_size() == before > 0
