"""Top-p and top-k in training: the engine's sets, their way to the learner, and the update."""

from dataclasses import replace

import jax
import numpy as np
import pytest
import torch
from tokenizers import Tokenizer
from transformers import TopKLogitsWarper, TopPLogitsWarper

from grpojax import token_sets
from grpojax.cli.main import main
from grpojax.config.loading import load
from grpojax.engines.engine import SamplingSettings
from grpojax.engines.jax.token_choice import draw_from_set
from grpojax.engines.stop_strings import StopStrings
from grpojax.model_input import ModelInput
from grpojax.models.unloading import named
from grpojax.planning.plan import make_plan
from grpojax.records.progress import Progress
from grpojax.types import Branch, Completion, Episode, Group, Score, SourceState
from tests import naive, pairs, tiny
from tests.learner.test_update import assert_matches_naive
from tests.parts import make_groups, with_gaps


def joined(*sets):
    return np.array([token for own in sets for token in (*own, -1)], np.int32)


def turn(ids, *sets, reason=""):
    return Completion(
        np.int32(ids), np.zeros(len(ids), np.float32), reason, 0, 0, None, joined(*sets)
    )


def test_a_set_has_top_k_members_at_most_and_is_drawn_from_as_reported():
    logits = np.log(np.float32([0.1, 0.4, 0.1, 0.1, 0.3]))
    keys, sampling = (
        jax.random.split(jax.random.key(0), 4000),
        SamplingSettings(1, 1, 1, 1, top_k=3),
    )
    for top_p, wanted in ((1, {1: 0.5, 4: 0.375, 0: 0.125}), (0.8, {1: 4 / 7, 4: 3 / 7})):
        settings = replace(sampling, top_p=top_p)
        ids, logprobs, sets = jax.vmap(draw_from_set, (0, None, None))(keys, logits, settings)
        assert token_sets.from_table(np.array(sets[:2])).tolist() == [*wanted, -1] * 2
        assert {n: (ids == n).mean() for n in wanted} == pytest.approx(wanted, abs=0.03)
        assert np.exp(logprobs) == pytest.approx([wanted[n] for n in ids.tolist()])


def test_sets_follow_their_tokens_through_turns_stop_strings_and_checkpoints(models):
    [group, *_], a, b = make_groups(), 14, 15
    first, more = turn([5, a], [5, 9], [a]), turn([b, 7], [3, b, 4], [7, 8])
    stop = StopStrings(["ab"], Tokenizer.from_file(str(models() / "tokenizer.json")))
    branch = Branch.begun(ModelInput(group.prompt.ids), first).followed_by(
        stop.cut(first.ids, more)
    )
    branch = branch.followed_by(
        turn([6], [6, 2], reason="stop"), shown=ModelInput(np.int32([1, 1]))
    )
    saved = Progress(source=SourceState(pending=(replace(group, episodes=(Episode((branch,)),)),)))
    read = Progress.read(saved.to_json(), saved.tokens(), lambda *_: group.prompt)
    [branch] = read.source.pending[0].episodes[0].branches
    assert branch.sets.tolist() == joined([5, 9], [a], [3, b, 4], [], [], [6, 2]).tolist()
    assert branch.part(2, 3, "stop", 0).sets.tolist() == [3, b, 4, -1]


@pytest.mark.parametrize(
    ("layout", "keys"),
    [
        ({"mesh": (2, 2), "tokens": 64}, {"kl_coef": 0.5, "entropy_coef": 0.1}),
        pytest.param({}, {"name": "gspo", "teacher": True}, marks=pytest.mark.extra),
        pytest.param({"mesh": (4, 1), "context": 2, "tokens": 64}, {}, marks=pytest.mark.extra),
    ],
    ids=["KL and entropy on a mesh", "a teacher", "rows that devices share"],
)
def test_the_learner_normalizes_over_the_given_sets_whatever_its_own_logits(models, layout, keys):
    draws = np.random.default_rng(0)

    def with_any_sets(episode):
        [branch] = episode.branches
        sets = [{token, *draws.integers(0, 64, draws.integers(8))} for token in branch.ids]
        # The engine leaves a set empty if it is too wide.
        own = (
            s if kept and len(s) != 5 else () for s, kept in zip(sets, branch.sampled, strict=True)
        )
        return replace(episode, branches=(replace(branch, sets=joined(*own)),))

    batches = [with_gaps(make_groups(seed), lambda place: place % 4 != 2) for seed in (0, 1)]
    batches = [
        [replace(g, episodes=tuple(map(with_any_sets, g.episodes))) for g in b] for b in batches
    ]
    keys = {
        f"algorithm__{k}": str(models(seed=1)) if k == "teacher" else x for k, x in keys.items()
    }
    teacher = naive.load(models(seed=1)) if "algorithm__teacher" in keys else None
    layout = layout | {"set_width": 8}
    assert_matches_naive(models(), naive.load(models()), batches, layout, teacher, **keys)


def with_transformers_sets(line, model, rollout):
    branch = Branch.given(line["prompt_ids"], line["completion_ids"])
    with torch.no_grad():
        read = model(torch.tensor([line["prompt_ids"] + line["completion_ids"][:-1]]))
    logits = read.logits[0, -len(branch.ids) :] / rollout.temperature
    logits = TopPLogitsWarper(rollout.top_p)(
        None, TopKLogitsWarper(rollout.top_k or 512)(None, logits)
    )
    wanted = logits.log_softmax(-1)[range(len(branch.ids)), branch.ids.tolist()]
    np.testing.assert_allclose(line["logprobs"], wanted, atol=1e-3)
    sets = joined(*(np.flatnonzero(row.isfinite()) for row in logits))
    branch = replace(branch, logprobs=np.float32(line["logprobs"]), sets=sets)
    return Episode((branch,), score=Score(line["reward"]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "keys"),
    [
        ("jax", {"top_p": 0.7}),
        pytest.param("vllm", {"top_p": 0.7, "top_k": 20}, marks=pytest.mark.vllm),
        pytest.param("jax", {"top_k": 6, "layout": "separate"}, marks=pytest.mark.extra),
    ],
    ids=["jax", "vllm", "top-k in a worker"],
)
def test_two_updates_match_pytorch(job, models, request, engine, keys):
    job.edit(rollout={"temperature": 0.8, **keys}, train={"steps": 2, "epsilon": 1e-4})
    # vLLM must stop reporting sets for a greedy validation, and begin again.
    on_vllm = engine == "vllm" and request.getfixturevalue("vllm") | {"data__validation": 2}
    metrics = job.train(**on_vllm or {}).metrics

    config = load(job.folder / "run/config.yaml")
    reference = naive.Trainer(naive.load(models()), config)
    for step, logged in enumerate(metrics, 1):
        episodes = [
            with_transformers_sets(x, reference.model, config.rollout) for x in job.samples(step)
        ]
        sizes = [len(e.branches[0].sets) - len(e.ids) for e in episodes]
        assert logged["sampling/set_size"] == pytest.approx(sum(sizes) / logged["tokens/generated"])
        assert logged["sampling/logprob_gap"] < 1e-4
        groups = [Group(n, None, tuple(episodes[4 * n : 4 * n + 4])) for n in range(2)]
        assert logged["loss"] == pytest.approx(reference.step(groups), abs=1e-4)

    architecture = make_plan(config).memory_plan.architecture
    arrays = jax.device_put(job.arrays(), jax.NamedSharding(tiny.mesh_of(1, 1), jax.P()))
    for part, name, tolerance in (("params", "params", 1e-4), ("adam/mu", "exp_avg", 5e-4)):
        own = {k.removeprefix(f"{part}/"): x for k, x in arrays.items() if k.startswith(part)}
        tiny.assert_close(dict(named(architecture, own)), reference.state(name), tolerance)


@pytest.mark.slow
@pytest.mark.extra
@pytest.mark.parametrize("engine", ["jax", pytest.param("vllm", marks=pytest.mark.vllm)])
def test_episodes_in_slices_resume_bit_for_bit(job, request, engine):
    (job.folder / "parts.py").write_text(pairs.PARTS)
    rollout = {"top_p": 0.7, "max_new_tokens": 48, "max_staleness": 5, "slice_tokens": 8}
    job.edit(rewards=["parts.py:noise"])
    job.edit(rollout=rollout | {"stop": ["a", "7"]}, environment={"factory": "parts.py:Game"})
    keys = request.getfixturevalue("vllm") if engine == "vllm" else {}
    metrics = job.train(**keys).metrics
    job.train("other", run__stop_after=1, **keys)
    assert any(
        name.startswith("sets_") for name in np.load(job.run("other").checkpoint(1) / "ahead.npz")
    )
    job.train("other", **keys)
    assert job.difference() is None
    assert metrics[0]["sampling/logprob_gap"] < 1e-4


def test_the_plan_counts_the_sets_and_refuses_what_would_lose_them(job, capsys):
    def memory(**rollout):
        return make_plan(load(job.file, {"rollout": rollout})).memory_plan.memory(128, False)

    plain, truncated = memory(), memory(top_k=10)
    assert truncated.host - plain.host == 2 * 4 * 8 * 11 * 4
    assert truncated.activations - plain.activations >= 128 * 11 * 4
    assert main(["check", str(job.file), "rollout.vllm.return_sampling_mask=true"]) == 2
    assert "Set rollout.top_p" in capsys.readouterr().err
