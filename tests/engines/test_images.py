"""Each engine samples from what transformers makes of the same pixels and ids."""

from collections import Counter
from contextlib import closing
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.job import REVISIONS, SMOLVLM
from grpojax import Refusal
from grpojax.config.loading import load as load_config
from grpojax.engines.engine import Request, SamplingSettings
from grpojax.model_input import ModelInput
from grpojax.models import images
from grpojax.models.loading import load
from grpojax.planning.plan import make_plan
from grpojax.training.build.engines import start_engine
from grpojax.worker.kept_images import KeptImages
from tests import naive, pictures, vision
from tests.conftest import ROOT
from tests.families import FOR_VLLM, UNBIASED, with_torchvision
from tests.parts import open_model
from tests.tiny import Job, finish, mesh_of

SAMPLING = SamplingSettings(40, prompt_tokens=280, groups=4, group_size=2, temperature=0.8)
WAYS = {
    "inline": {},
    "mesh": {"train.mesh": {"fsdp": 2, "tensor": 2}},
    "worker": {"rollout.max_staleness": 1},
    "vllm": {},
    "vllm adapters": {"model.lora": {"rank": 4}},
    "vllm split": {"rollout.tensor_parallel": 2},
}
_QWEN_TOWER = {"num_heads": 2, "rope_parameters": {"rope_type": "axial", "rope_theta": 10_000.0}}
FOR_VLLM_TOWERS = {
    "idefics3": {"vision_config": {"num_attention_heads": 2}},
    "qwen3_vl": {"vision_config": _QWEN_TOWER, "text_config": UNBIASED},
    **{
        family: {"vision_config": _QWEN_TOWER, "text_config": FOR_VLLM[f"{family}_text"]}
        for family in ("qwen3_5", "qwen3_5_moe")
    },
}
ALWAYS = {("qwen3_vl", "inline"), ("idefics3", "vllm")}


def shown(family, length, places, seed):
    """Give random ids with images at these places."""
    ids = np.random.default_rng(0).integers(3, 40, length, np.int32)
    grids = [(3, 3)] * 2 if family == "idefics3" else [(2, 3), (5, 2)]
    media = [vision.image(family, *both, (seed, both[0])) for both in zip(places, grids)]  # noqa: B905
    for one in media:
        ids[one.start : one.end] = vision.IMAGE_TOKEN
    return ModelInput(ids, tuple(media))


def asking(prompt, numbers, earlier=None, **more):
    media = (prompt.followed_by(earlier) if earlier else prompt).media
    before = (earlier.ids,) if earlier else ()
    return Request(prompt.ids, numbers, before, numbers, max_tokens=4, media=media, **more)


def play(engine, family):
    """Give requests with their completions: groups, a slice, and episodes' second turns."""
    # The second image lies across two calls to prefill. The prompts differ only in their pixels.
    one, other = (shown(family, 270, (1, 250), seed) for seed in (0, 1))
    stray = np.array([vision.IMAGE_TOKEN, 7, vision.IMAGE_TOKEN], np.int32)
    first = [
        asking(one, (0, 1), keeps_cache=True),
        asking(other, (2, 3)),
        asking(one, (4,), ModelInput(stray)),
    ]
    with engine.open(SAMPLING) as exchange:
        ended, reply = exchange(first), shown(family, 14, (2,), 2)
        turns = [ModelInput(np.append(ended[n].ids, stray)).followed_by(reply) for n in (0, 1)]
        second = [
            asking(one, (0,), turns[0], keeps_cache=True),
            asking(other, (1,), turns[1], keeps_cache=True),  # Its kept cache has the same ids.
        ]
        rounds = (first, ended), (second, exchange(second))
    return [(x.single(n), found[n]) for asked, found in rounds for x in asked for n in x.numbers]


def logprobs(played, model):
    import torch

    found = []
    for request, completion in played:
        model.media, ids = request.media, np.concatenate([request.prompt, *request.earlier])
        with torch.no_grad():
            found += naive.forward(model, ids, list(completion.ids), 0.8)[0][-1].tolist()
    return np.array(found)


def agrees(played, model, dtype):
    """In bfloat16, the gap is held against that of transformers' own rounding."""
    wanted, bound = logprobs(played, model), 1e-4
    if dtype == "bfloat16":
        bound = 2.5 * np.abs(logprobs(played, deepcopy(model).bfloat16()) - wanted).mean()
    found = np.abs(np.concatenate([one.logprobs for _, one in played]) - wanted).mean()
    print(found, bound)
    return found < bound


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "way"),
    [
        pytest.param(
            family,
            way,
            marks=[pytest.mark.extra] * ((family, way) not in ALWAYS)
            + [pytest.mark.vllm] * ("vllm" in way),
        )
        for family in vision.SETTINGS
        for way in WAYS
    ],
)
def test_an_engine_sees_each_requests_images_through_the_latest_tower(
    family, way, tmp_path, request
):
    import torch

    keys, changes = {"model.vision": True, "model.dtype": "float32", **WAYS[way]}, {}
    if "vllm" in way:
        keys |= {k.replace("__", "."): x for k, x in request.getfixturevalue("vllm").items()}
        keys["rollout.python"] = with_torchvision(keys["rollout.python"], tmp_path)
        changes = FOR_VLLM_TOWERS[family]
        keys["model.dtype"] = "bfloat16" if "3_5" in family else "float32"
    folder = vision.write_model(family, tmp_path / "model", **changes)
    plan = make_plan(load_config(Job(folder, tmp_path).file, keys))
    architecture, mesh = plan.memory_plan.architecture, mesh_of(*[2 if way == "mesh" else 1] * 2)
    params = load(architecture, open_model(folder, model__vision=True)[2], mesh)
    model, dtype = vision.load(folder), architecture.dtype
    with closing(start_engine(plan, mesh, folder, tmp_path, lambda: None)) as engine:
        engine.publish(params, 0)
        assert agrees(play(engine, family), model, dtype)
        if architecture.lora:
            return
        name = f"{architecture.spec.tower.names.patches}.weight"
        engine.publish(params | {name: -params[name]}, 1)
        played = play(engine, family)
        assert not agrees(played, model, dtype)
        with torch.no_grad():
            model.get_parameter(name).neg_()
        assert agrees(played, model, dtype)


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("part", "named"), [("text_config", "rope_theta"), ("vision_config", "attention_bias")]
)
def test_a_setting_that_vllm_ignores_is_refused(part, named, tmp_path, vllm):
    changes = {part: FOR_VLLM_TOWERS["qwen3_vl"][part]}
    with pytest.raises(Refusal, match=named):
        Job(vision.write_model("qwen3_vl", tmp_path / "model", **changes), tmp_path).train(**vllm)


@pytest.mark.extra
@pytest.mark.vllm
def test_vllm_samples_qwen3_vl_as_text(tmp_path, vllm):
    folder = vision.write_model("qwen3_vl", tmp_path / "model", text_config=UNBIASED)
    [record] = Job(folder, tmp_path).train(model__vision=False, train__steps=1, **vllm).metrics
    assert record["sampling/logprob_gap"] < 1e-4


@pytest.mark.slow
@pytest.mark.extra
@pytest.mark.parametrize("is_frozen", [True, False])
def test_engine_and_learner_share_one_run_of_the_tower(is_frozen, tmp_path, monkeypatch):
    job = pictures.make_job(pictures.write_model("qwen3_vl", tmp_path / "model"), tmp_path)
    runs, program = [], images.tower_program
    monkeypatch.setattr(images, "tower_program", lambda *both: runs.append(0) or program(*both))
    job.train(model__freeze_vision=is_frozen, rollout__prompts_per_step=6, train__steps=2)
    assert len(runs) == (6 if is_frozen else 12)


@pytest.mark.extra
@pytest.mark.vllm
def test_the_real_smolvlm_takes_steps_on_vllm(tmp_path, vllm_python):
    job = pictures.make_job(SMOLVLM, tmp_path)
    job.edit(
        model={"revision": REVISIONS[SMOLVLM]},
        data={"processor_args": {"size": {"longest_edge": 512}}},
        rollout={"engine": "vllm", "python": vllm_python, "prompts_per_step": 1},
        train={"steps": 2, "learning_rate": 1e-5, "microbatch_tokens": 192},
        rewards=[f"{ROOT}/benchmarks/job.py:noise"],
    )
    words = "rollout.vllm.kv_cache_memory_bytes=268435456"
    finish(job.start("run", words, env={"JAX_DISABLE_MOST_OPTIMIZATIONS": "0", "XLA_FLAGS": ""}))
    gaps = [record["sampling/logprob_gap"] for record in job.run().records("metrics.jsonl")]
    print(gaps)
    assert max(gaps) < 1e-3 and job.run().read("proof.json")["useful_updates"] == 2


def test_an_episodes_images_are_loaded_and_sent_once_while_its_cache_is_kept():
    loads, trainer, replica = Counter(), KeptImages(), KeptImages()
    whole = shown("qwen3_vl", 30, (1, 15), 0)

    def relayed(count, numbers, release=()):
        media = [
            replace(one, load=lambda one=one: loads.update([one.start]) or one.load())
            for one in whole.media[:count]
        ]
        asked = vars(asking(ModelInput(whole.ids, tuple(media)), numbers, keeps_cache=True))
        [got] = replica.received(trainer.sent([asked], release), release)
        for found, wanted in zip(got["media"], whole.media[:count], strict=True):
            np.testing.assert_array_equal(found.load(), wanted.load())
        return dict(loads)

    assert relayed(1, (0, 1)) == {1: 1}
    assert relayed(2, (1,)) == relayed(2, (1,)) == {1: 1, 15: 1}
    assert relayed(1, (0,), release=[0]) == {1: 2, 15: 1}
