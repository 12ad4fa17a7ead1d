"""Experts: replay, the balancing loss, and both layouts on disk."""

import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import save_file

from grpojax import Refusal
from grpojax.cli.main import main
from grpojax.config.loading import load
from grpojax.learner.sample import TrainingSample
from grpojax.learner.totals import Totals
from grpojax.models.folder import Weights, weight_files
from grpojax.planning.plan import make_plan
from grpojax.training.metric_check import metric_names
from tests import naive, tiny
from tests.families import model_of
from tests.parts import make_algorithm, make_groups, state_of, train_on

pytestmark = pytest.mark.slow


def forcing(model, routes):
    """Have transformers' routers take these experts, [tokens, layers, choices]."""
    import torch

    def forced(layer, _, __, output):
        chosen = torch.tensor(routes[:, layer]).long()
        return output[0], output[0].softmax(-1).gather(-1, chosen), chosen

    for number, layer in enumerate(model.model.layers):
        layer.mlp.gate.register_forward_hook(partial(forced, number))
    return model


def test_the_learner_takes_the_experts_that_it_is_given_and_counts_where_it_would_not(models):
    folder, draws = model_of(models, "qwen3_moe"), np.random.default_rng(0)
    algorithm = make_algorithm(folder, routes=(2, 3), algorithm__kl_coef=0.1)
    learner = algorithm.learner
    prompt, ids = draws.integers(0, 64, (2, 20)).astype(np.int32)
    routes = np.array([[draws.permutation(8)[:3] for _ in range(2)] for _ in range(40)], np.uint8)
    sample = replace(TrainingSample.of(0, prompt, ids), routes=routes[:-1])
    wanted = naive.logprobs(forcing(naive.load(folder), routes), [(prompt, ids)])
    np.testing.assert_allclose(learner.forward([sample])[0].logprobs, wanted, atol=1e-4)
    own = naive.logprobs(naive.load(folder), [(prompt, ids)])
    np.testing.assert_allclose(learner.forward([sample], "reference")[0].logprobs, own, atol=1e-4)
    assert np.abs(own - wanted).max() > 0.01
    sample = replace(sample, reference_logprobs=own)
    # A choice at random is among the router's own three of eight that often.
    totals = Totals(learner.forward_backward([sample], algorithm.loss))
    totals.update(learner.optim_step(0.0))
    assert totals.metrics(0)["experts/replay_mismatch"] == pytest.approx(5 / 8, abs=0.08)


def test_the_engines_experts_reach_the_learner_through_slices_and_a_checkpoint(models, tmp_path):
    job = tiny.Job(model_of(models, "granitemoe"), tmp_path)
    job.edit(
        rollout={"max_new_tokens": 20, "slice_tokens": 7, "max_staleness": 2},
        train={"steps": 4, "learning_rate": 1e-2},
    )
    job.edit(rollout={"max_logprob_gap": 1e-4})  # Older weights' experts are no fault of an engine.
    metrics = job.train("other", rewards=["length"]).metrics
    mismatches = [record["experts/replay_mismatch"] for record in metrics]
    assert mismatches[0] == 0 and mismatches[-1] > 0.01  # Only older weights chose otherwise.
    assert all(1 < record["experts/max_load"] <= 8 / 3 for record in metrics)
    assert set(metric_names(make_plan(load(tmp_path / "other/config.yaml")))) >= set(metrics[0])
    job.train(rewards=["length"], run__stop_after=2)
    job.train(rewards=["length"])
    assert job.difference() is None


def test_the_balancing_loss_is_that_of_transformers_and_only_there_when_asked(models):
    import torch
    from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

    folder = model_of(models, "qwen3_moe")
    [group] = make_groups(prompt_lengths=(30,), rewards=[[1, 1, 1, 1]])
    groups = [replace(group, episodes=group.episodes[1:2])]
    model = naive.load(folder)
    tokens = torch.tensor([*group.prompt.ids, *group.episodes[1].ids[:-1]])
    loss = load_balancing_loss_func(
        model(tokens[None], output_router_logits=True).router_logits, 8, 3
    )
    (0.5 * loss).backward()
    name = "model.layers.1.mlp.gate.weight"
    for coefficient in (0, 0.5):
        algorithm = make_algorithm(
            folder, algorithm__router_aux_coef=coefficient, train__max_grad_norm=None
        )
        assert train_on(algorithm, groups, 0)["experts/balance_loss"] == pytest.approx(
            loss.item(), rel=1e-5
        )
        wanted = model.get_parameter(name).grad.numpy() * bool(coefficient)
        tiny.assert_close({name: 10 * state_of(algorithm, "mu")[name]}, {name: wanted}, 1e-4)


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])
def test_both_layouts_load_alike_and_each_is_exported_as_it_came(family, models, tmp_path):
    saved = model_of(models, family)
    fused = shutil.copytree(saved, tmp_path / "fused")
    in_memory = {name: x.detach().numpy() for name, x in naive.load(saved).named_parameters()}
    save_file(in_memory, fused / "model.safetensors", {"format": "pt"})
    assert Weights(weight_files(fused)).shapes.keys() != Weights(weight_files(saved)).shapes.keys()
    one, other = (
        state_of(make_algorithm(folder, mesh=(2, 2)), "params") for folder in (saved, fused)
    )
    tiny.assert_close(one, other, 0)

    job, out = tiny.Job(fused, tmp_path), tmp_path / "out"
    job.train(train__steps=1)
    assert (
        main(["export", str(tmp_path / "run"), str(out), "--step", "0", "--dtype", "float32"]) == 0
    )
    exported = Weights(weight_files(out))
    tiny.assert_close({name: exported.read(name) for name in exported.shapes}, in_memory, 0)


@pytest.mark.parametrize(
    ("change", "keys", "named"),
    [
        ({"mlp_only_layers": [0]}, {}, "mlp_only_layers"),
        ({"moe_intermediate_size": 16}, {}, r"experts.0.gate_proj.weight has the shape"),
        ({"num_local_experts": 9}, {}, "lack the tensor model.layers.0.mlp.experts.8.gate_proj"),
        (
            {},
            {"model.lora.rank": 4, "model.quantize": "nf4"},
            "experts of qwen3_moe cannot be held",
        ),
        ({}, {"model.lora.targets": ["up_proj"]}, "adapters on its experts, name `experts`"),
    ],
)
def test_what_a_mixture_cannot_do_is_refused_by_name(change, keys, named, models, tmp_path):
    folder = shutil.copytree(model_of(models, "qwen3_moe"), tmp_path / "model")
    tiny.edit_config(folder, **change)
    with pytest.raises(Refusal, match=named):
        make_plan(load(tiny.Job(folder, tmp_path).file, keys))
