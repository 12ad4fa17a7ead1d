import jax
import numpy as np
import pytest
import torch

from grpojax import advantages, losses
from grpojax.algorithms.algorithm import Credit
from grpojax.algorithms.group_baseline import GroupBaseline
from grpojax.algorithms.settings import loss_of
from grpojax.config.loading import load
from grpojax.learner.forward import Scores
from grpojax.learner.loss import Targets
from grpojax.learner.minibatches import token_weights
from grpojax.learner.totals import Totals

MASK = np.arange(6) < np.array([[6], [1], [3], [5]])
DRAWS = np.random.default_rng(0)
LOGPROBS = DRAWS.uniform(-4, -2, MASK.shape).astype(np.float32)
OLD, REFERENCE, ENGINE = (
    LOGPROBS + DRAWS.normal(0, s, MASK.shape).astype(np.float32) for s in (1, 0.5, 1)
)
ADVANTAGES = np.array([1.0, -0.5, -2.0, 0.7], np.float32)


def weights_of(mask, aggregation):
    return mask * token_weights(mask.sum(axis=1), aggregation, mask.shape[1])[:, None]


def ours(logprobs=LOGPROBS, mask=MASK, loops=None, totals=None, **keys):
    base = {
        "model": {"name": "m"},
        "data": {"train": "d"},
        "algorithm": {"importance_cap": None, **keys},
    }
    algorithm, built = load(base).algorithm, loss_of(load(base))
    weight = weights_of(mask, algorithm.aggregation)
    targets = Targets(mask, weight, ADVANTAGES[:, None], ENGINE, OLD, REFERENCE)
    of_branches = [name for name in Targets._fields if name.startswith("episode_")]
    targets = targets._replace(**dict.fromkeys(of_branches, np.full(mask.shape, np.nan)))

    def loss(logprobs):
        scores = Scores(
            logprobs if loops is not None else logprobs[None], np.zeros(mask.shape), None, loops
        )
        return built(scores, targets, np.zeros(mask.shape, int))

    (value, sums), gradient = jax.value_and_grad(loss, has_aux=True)(logprobs)
    if totals is not None:
        totals.update(jax.tree.map(float, sums))
    return value, gradient


def logged(**keys):
    totals = Totals(updates=1)
    ours(totals=totals, **keys)
    return totals.metrics(0)


def trl_trainer(folder, tmp_path, rewards=lambda **_: [], **theirs):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    shape = {"per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 6}
    arguments = GRPOConfig(
        str(tmp_path),
        use_cpu=True,
        bf16=False,
        report_to="none",
        use_bias_correction_kl=False,
        **shape | theirs,
    )
    trainer = GRPOTrainer(str(folder), rewards, arguments, Dataset.from_list([{"prompt": "1"}]))
    trainer.current_gradient_accumulation_steps = 1
    return trainer


def trl_loss(trainer, logprobs, entropy):
    mask = torch.tensor(MASK).long()
    trainer._get_per_token_logps_and_entropies = lambda *_, **__: (logprobs, entropy, None)
    inputs = dict.fromkeys(
        ["prompt_ids", "prompt_mask", "completion_ids", "completion_mask"], mask
    ) | {
        "advantages": torch.tensor(ADVANTAGES),
        "old_per_token_logps": torch.tensor(OLD),
        "ref_per_token_logps": torch.tensor(REFERENCE),
        "sampling_per_token_logps": torch.tensor(ENGINE),
        "num_items_in_batch": mask.sum(),
    }
    return trainer._compute_loss(trainer.model.train(), inputs)


def importance(mode, low, high):
    names = (f"vllm_importance_sampling_{name}" for name in ("mode", "clip_min", "clip_max"))
    return dict(zip(names, (mode, low, high), strict=True))


@pytest.mark.parametrize(
    ("keys", "theirs"),
    [
        ({"name": "grpo"}, {"loss_type": "dapo"}),
        ({"aggregation": "sequence_mean", "kl_coef": 0.04}, {"loss_type": "grpo", "beta": 0.04}),
        ({"name": "dr_grpo"}, {"loss_type": "dr_grpo"}),
        ({"name": "dapo"}, {"loss_type": "dapo", "epsilon_high": 0.28}),
        (
            {"name": "gspo"},
            {
                "loss_type": "grpo",
                "importance_sampling_level": "sequence",
                "epsilon": 3e-4,
                "epsilon_high": 4e-4,
            },
        ),
        ({"name": "cispo"}, {"loss_type": "cispo", "epsilon_high": 5.0}),
        ({"dual_clip": 3.0}, {"loss_type": "dapo", "delta": 3.0}),
        ({"name": "sapo"}, {"loss_type": "sapo"}),
        ({"importance_cap": 2.0}, importance("token_truncate", None, 2.0)),
        (
            {"importance_mask": [0.5, 5], "kl_coef": 0.1},
            importance("token_mask", 0.5, 5) | {"beta": 0.1},
        ),
        (
            {"importance_level": "sequence", "importance_cap": 2.0},
            importance("sequence_truncate", None, 2.0),
        ),
        (
            {"importance_level": "sequence", "importance_mask": [0, 3]},
            importance("sequence_mask", None, 3),
        ),
    ],
)
def test_value_and_gradient_agree_with_trl(keys, theirs, models, tmp_path):
    trainer = trl_trainer(models(), tmp_path, **theirs)
    trainer.use_vllm = "vllm_importance_sampling_mode" in theirs
    logprobs = torch.tensor(LOGPROBS, requires_grad=True)
    wanted = trl_loss(trainer, logprobs, torch.zeros(MASK.shape))
    wanted.backward()
    loss, gradient = ours(**keys)
    assert np.abs(gradient).max() > 0.01
    np.testing.assert_allclose(loss, wanted.item(), rtol=1e-5)
    np.testing.assert_allclose(gradient, logprobs.grad, atol=1e-6)


def test_the_bonus_follows_a_target_for_the_entropy_as_in_trl(models, tmp_path):
    keys = {"entropy_target": 1.0, "entropy_coef": 0.1, "entropy_coef_delta": 0.2}
    keys["entropy_coef_max"] = 0.45
    trainer = trl_trainer(models(), tmp_path, use_adaptive_entropy=True, **keys)
    algorithm = {"importance_cap": None, **keys}
    config = load({"model": {"name": "m"}, "data": {"train": "d"}, "algorithm": algorithm})
    targets = Targets(MASK, weights_of(MASK, "token_mean"), ADVANTAGES[:, None], ENGINE, OLD)
    state, applied = {}, []

    def loss(entropy, built):
        return built(Scores(LOGPROBS[None], entropy, None, None), targets, None)[0]

    for step, mean in enumerate([0.5, 0.5, 0.5, 2, 2, 2, 2, 0.5, 0.5], 1):
        entropy = (-LOGPROBS / 3 * mean).astype(np.float32)
        theirs = torch.tensor(entropy, requires_grad=True)
        wanted = trl_loss(trainer, torch.tensor(LOGPROBS), theirs)
        wanted.backward()

        resumed = GroupBaseline(config, None)
        resumed.restore(state)
        value, gradient = jax.value_and_grad(loss)(entropy, resumed.adapted(loss_of(config), step))
        np.testing.assert_allclose(value, wanted.item(), rtol=1e-5)
        np.testing.assert_allclose(gradient, theirs.grad, atol=1e-6)
        metrics = resumed.observe(Credit([], True), {"entropy": float(entropy[MASK].mean())})
        state = resumed.state()
        applied.append(metrics["entropy_coef"])
    assert applied == pytest.approx([0, 0.3, 0.45, 0.45, 0, 0, 0, 0, 0.2])


@pytest.mark.filterwarnings("ignore:.*reward functions returned None")
def test_each_reward_is_normalized_as_in_trl(models, tmp_path):
    table = np.random.default_rng(1).normal(size=(12, 3)) * [1, 100, 0.01]
    table[4:8, 0], table[[0, 9, 10, 11], 1], table[5] = 1, np.nan, np.nan
    functions = [
        lambda completions, column=column, **_: [None if np.isnan(x) else x for x in column]
        for column in table.T.tolist()
    ]
    keys = {"multi_objective_aggregation": "normalize_then_sum", "reward_weights": [1, 0.5, -2]}
    trainer = trl_trainer(models(), tmp_path, functions, per_device_train_batch_size=12, **keys)
    trainer.model.train()
    wanted = trainer._generate_and_score_completions([{"prompt": "1"}] * 12)["advantages"]
    weights = np.array(keys["reward_weights"])
    found = advantages.decoupled_advantages(
        table, np.arange(12) // 4, weights=weights, epsilon=1e-4
    )
    assert np.count_nonzero(found) == 11
    np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_a_geometric_weight_is_one_for_the_sequence_and_its_mask_is_logged():
    weights = np.array(
        [np.exp((o - e)[m].mean()) for o, e, m in zip(OLD, ENGINE, MASK, strict=True)]
    )
    low, high = np.sort(weights)[[1, 2]] * [0.99, 1.01]
    kept = (low < weights) & (weights < high)
    keys = {"importance_level": "geometric", "importance_mask": [float(low), float(high)]}
    wanted = ours()[1] * (weights * kept)[:, None]
    np.testing.assert_allclose(ours(**keys)[1], wanted, atol=1e-6)
    assert logged(**keys)["sampling/masked"] == pytest.approx(MASK[~kept].sum() / MASK.sum())


def test_the_tail_and_the_effective_sample_size_are_those_of_the_uncapped_weights():
    weights, metrics = np.exp(OLD - ENGINE)[MASK], logged(importance_cap=1.0)
    assert metrics["sampling/ratio_tail"] == pytest.approx(np.mean(abs(np.log2(weights)) > 1))
    assert metrics["sampling/effective_sample_size"] == pytest.approx(
        weights.mean() ** 2 / (weights**2).mean()
    )


def test_a_product_that_overflows_is_masked_with_a_finite_gradient(monkeypatch):
    monkeypatch.setitem(globals(), "ENGINE", OLD - 100)
    keys = {"importance_level": "sequence", "importance_mask": [0, 3]}
    assert not np.asarray(ours(**keys)[1]).any()
    assert np.isfinite(list(logged(**keys).values())).all()


def test_dppo_bounds_the_change_of_probability_from_the_engines():
    logprobs, advantage = (
        torch.tensor(LOGPROBS, requires_grad=True),
        torch.tensor(ADVANTAGES)[:, None],
    )
    p, q, mask = logprobs.exp(), torch.tensor(ENGINE).exp(), torch.tensor(MASK)
    dropped = torch.where(advantage > 0, p - q > 0.02, q - p > 0.05)
    wanted = (~dropped * -advantage * p / q)[mask].mean()
    wanted.backward()
    keys = {"name": "dppo", "clip_low": 0.05, "clip_high": 0.02}
    loss, gradient = ours(**keys)
    np.testing.assert_allclose(loss, wanted.item(), rtol=1e-5)
    np.testing.assert_allclose(gradient, logprobs.grad, atol=1e-6)
    metrics = logged(**keys)
    assert metrics["clip_ratio/region_mean"] == pytest.approx(dropped[mask].float().mean().item())
    assert metrics["clip_ratio/low_mean"] and metrics["clip_ratio/high_mean"]


def test_kl_estimators_have_their_defining_values():
    found = [float(losses.KL_ESTIMATORS[name](-2.0, -1.0)) for name in ("k1", "k2", "k3")]
    assert found == pytest.approx([-1, 0.5, np.e - 2])


def test_the_loss_is_normalized_over_the_whole_update():
    mask, summed_losses = np.array([[1, 0, 0], [1, 1, 1]], bool), np.array([[4, 0, 0], [0, 0, 0]])
    assert (weights_of(mask, "token_mean") * summed_losses).sum() == 1


@pytest.mark.parametrize("aggregation", ["token_mean", "sequence_mean", "constant"])
def test_masked_completions_leave_the_denominator(aggregation):
    masked = MASK & np.array([[True], [False], [True], [True]])
    np.testing.assert_array_equal(
        weights_of(masked, aggregation)[[0, 2, 3]], weights_of(MASK[[0, 2, 3]], aggregation)
    )


@pytest.mark.parametrize("name", ["grpo", "gspo", "cispo", "dr_grpo"])
def test_everything_masked_gives_zero_even_with_huge_ratios_on_padding(name):
    loss, gradient = ours(
        LOGPROBS + 200, np.zeros_like(MASK), name=name, kl_coef=0.1, importance_cap=2.0
    )
    assert loss == 0
    assert not np.asarray(gradient).any()


def test_rltt_with_all_weight_on_the_last_loop_is_the_plain_policy_gradient():
    never_exits = np.zeros((3, *MASK.shape), np.float32)
    keys = {"name": "rltt", "loop_weights": "exit_pdf", "kl_coef": 0}
    _, gradient = ours(np.stack([OLD, ENGINE, LOGPROBS]), loops=never_exits, **keys)
    assert not np.asarray(gradient[:2]).any()
    np.testing.assert_allclose(
        gradient[2], -ADVANTAGES[:, None] * MASK / MASK.sum(1, keepdims=True) / 4, rtol=1e-6
    )


@pytest.mark.parametrize("bound", ["clip_low", "clip_high"])
def test_a_ratio_on_a_clip_bound_keeps_its_whole_gradient(bound):
    _, gradient = ours(OLD, **{bound: 0})
    np.testing.assert_allclose(gradient, -ADVANTAGES[:, None] * MASK / MASK.sum(), rtol=1e-6)


def test_at_a_ratio_of_one_cispo_has_the_gradient_of_grpo():
    np.testing.assert_allclose(ours(OLD, name="cispo")[1], ours(OLD)[1], rtol=1e-6)
