"""Towers in the learner, against transformers."""

import re
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from peft import PeftModel

from grpojax.errors import Refusal
from grpojax.learner.sample import TrainingSample
from grpojax.model_input import Media, ModelInput
from grpojax.models import export, images
from grpojax.models.folder import Weights, weight_files
from tests import naive, vision
from tests.parts import make_algorithm, make_learner, open_model, state_of, train_on
from tests.tiny import assert_close

pytestmark = pytest.mark.slow
RATE = 3e-3
OPTIMIZER = {"train__learning_rate": RATE, "train__epsilon": 1e-3, "train__weight_decay": 0.1}


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return cache(lambda family: vision.write_model(family, tmp_path_factory.mktemp(family)))


class Naive(naive.Trainer):
    def run(self, model, sample):
        model.media = sample["c"].branches[0].media
        return super().run(model, sample)

    def state(self, part):
        return {re.sub("(language|text)_model.", "", n): x for n, x in super().state(part).items()}


def samples_of(groups):
    branches = [(n, e.branches[0]) for n, group in enumerate(groups) for e in group.episodes]
    return [TrainingSample.of(n, b.prompt.ids, b.ids, b.media) for n, b in branches]


def logprobs(model, samples):
    found = []
    for sample in samples:
        model.media = sample.media
        found.append(naive.logprobs(model, [(sample.prefix, sample.ids)]))
    return np.concatenate(found)


def scored(learner, samples, model="policy"):
    return np.concatenate([scores.logprobs for scores in learner.forward(samples, model)])


def assert_matches(learner, model, samples, tolerance=1e-4):
    np.testing.assert_allclose(scored(learner, samples), logprobs(model, samples), atol=tolerance)


def assert_updates_match(folder, family, tower, exported, **keys):
    keys |= {"model__vision": True, "model__freeze_vision": tower == "frozen"}
    keys |= {"algorithm__kl_coef": 0.5, "tokens": 256 if "3_5" in family else 112}
    algorithm, model = make_algorithm(folder, **OPTIMIZER, **keys), vision.load(folder)
    batches = [vision.groups_with_images(family, seed) for seed in (0, 1)]
    learner, samples = algorithm.learner, samples_of(batches[0])
    assert_matches(learner, model, samples)
    for name, parameter in model.named_parameters():
        if name.startswith(("model.vis", "model.connector")):
            parameter.requires_grad = tower == "trained"
    reference = Naive(model, algorithm.config)
    for groups in batches:
        loss = train_on(algorithm, groups, RATE)["loss"]
        assert loss == pytest.approx(reference.step(groups), abs=1e-4)
    for ours, theirs, tolerance in (("mu", "exp_avg", 1e-3), ("params", "params", 1e-4)):
        found, wanted = state_of(algorithm, ours), reference.state(theirs)
        assert_close({n: x.reshape(wanted[n].shape) for n, x in found.items()}, wanted, tolerance)
    assert_export_matches(learner, folder, exported, samples)


def assert_export_matches(learner, folder, out, samples):
    export.write_model(learner.policy, learner.architecture, folder, out, "float32")
    assert Weights(weight_files(out)).shapes == Weights(weight_files(folder)).shapes
    assert_matches(learner, vision.load(out), samples)


def cases():
    usual = {("idefics3", "frozen"), ("qwen3_vl", "trained")}
    for case in ((family, tower) for family in vision.SETTINGS for tower in ("frozen", "trained")):
        yield pytest.param(*case, marks=[] if case in usual else pytest.mark.extra)


@pytest.mark.parametrize(("family", "tower"), list(cases()))
def test_scores_two_updates_and_the_export_match_on_a_mesh(seeing, family, tower, tmp_path):
    assert_updates_match(seeing(family), family, tower, tmp_path, mesh=(2, 2))


@pytest.mark.extra
def test_a_tower_trains_with_replicas_and_with_rows_that_devices_share(seeing, tmp_path):
    layout = {"mesh": (4, 1, 2), "context": 2}
    assert_updates_match(seeing("qwen3_vl"), "qwen3_vl", "trained", tmp_path, **layout)


@pytest.mark.extra
@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_adapters_train_the_text_model_alone(seeing, family, tmp_path):
    algorithm = make_algorithm(seeing(family), tokens=112, model__lora={"rank": 4})
    learner, groups = algorithm.learner, vision.groups_with_images(family)
    before = scored(learner, samples_of(groups))
    train_on(algorithm, groups, RATE)
    assert np.abs(scored(learner, samples_of(groups)) - before).max() > 1e-2
    assert not learner.architecture.tower_of(learner.arrays["params"])
    assert_export_matches(learner, seeing(family), tmp_path, samples_of(groups))

    (out := tmp_path / "adapter").mkdir()
    export.write_adapter(learner.policy, learner.architecture, "", out, "float32", seeing(family))
    PeftModel.from_pretrained(model := vision.load(seeing(family)), out)
    assert_matches(learner, model, samples_of(groups))


@pytest.mark.parametrize("remembered", [images.REMEMBERED_BYTES, 0])
def test_a_frozen_tower_reads_each_image_once_if_there_is_room(seeing, monkeypatch, remembered):
    def patches(tower, mesh, media, room, real=images.placed_patches):
        read.extend(image.digest for image in media)
        return real(tower, mesh, media, room)

    read, groups = [], vision.groups_with_images("idefics3")
    monkeypatch.setattr(images, "placed_patches", patches)
    monkeypatch.setattr(images, "REMEMBERED_BYTES", remembered)
    keys = {"algorithm__kl_coef": 0.5, "tokens": 112, **OPTIMIZER}
    algorithm = make_algorithm(seeing("idefics3"), mesh=(2, 2), **keys)
    train_on(algorithm, groups, RATE)
    assert len(set(read)) == 8
    assert len(read) == (8 if remembered else 16)  # For the reference, and for the gradient.


def test_equal_ids_with_other_images_share_no_prefix(seeing):
    learner = make_learner(seeing("idefics3"), mesh=(2, 2), tokens=112)
    samples = samples_of(vision.groups_with_images("idefics3"))
    pair = [replace(samples[4], media=other.media) for other in (samples[4], samples[8])]
    assert_matches(learner, vision.load(seeing("idefics3")), pair)
    assert abs(np.subtract(*scored(learner, pair))) > 1e-2


def test_a_policy_that_teaches_itself_sees_the_images_after_its_longer_prompt(seeing):
    learner = make_learner(seeing("idefics3"), mesh=(2, 2), tokens=112)
    sample = samples_of(vision.groups_with_images("idefics3"))[5]
    longer = ModelInput(np.arange(4, dtype=np.int32)).followed_by(
        ModelInput(np.concatenate([sample.prefix, sample.ids]), sample.media)
    )
    prefix = longer.before(len(sample.prefix) + 4)
    wanted = TrainingSample.of(0, prefix.ids, sample.ids, longer.media)
    found = scored(learner, [replace(sample, teacher_prefix=prefix)], "teacher")
    assert found == pytest.approx(logprobs(vision.load(seeing("idefics3")), [wanted]), abs=1e-4)


def test_only_a_run_that_asks_for_it_loads_the_tower_of_qwen3_5(seeing, models):
    def has_tower(folder, **keys):
        return any(t.role == "tower" for t in open_model(folder, **keys)[1].tensors.values())

    assert not has_tower(seeing("qwen3_5")) and has_tower(seeing("qwen3_5"), model__vision=True)
    assert has_tower(seeing("idefics3")) and not has_tower(seeing("idefics3"), model__vision=False)
    with pytest.raises(Refusal, match="llama model has no vision tower"):
        has_tower(models(), model__freeze_vision=False)


@pytest.mark.extra
def test_the_real_smolvlm_matches_transformers():
    import torch
    from huggingface_hub import snapshot_download
    from PIL import Image, ImageDraw
    from transformers import AutoModelForImageTextToText, AutoProcessor

    patterns = ["*.json", "*.txt", "model.safetensors"]
    folder = snapshot_download(vision.SMOLVLM, allow_patterns=patterns, ignore_patterns="*/*")
    picture = Image.new("RGB", (320, 120), "white")
    ImageDraw.Draw(picture).ellipse((40, 20, 120, 100), "red")
    text = (
        "<|im_start|>User:<image>What is this?<end_of_utterance>\nAssistant: A red circle on white."
    )
    processor = AutoProcessor.from_pretrained(folder, size={"longest_edge": 1024})
    inputs = processor(text=text, images=[picture], return_tensors="pt")
    ids, tiles = inputs["input_ids"][0].numpy().astype(np.int32), inputs["pixel_values"][0].numpy()
    starts = np.flatnonzero(ids == processor.image_token_id)[::64].tolist()
    media = [Media(at, 64, str(at), (8, 8), x.copy) for at, x in zip(starts, tiles, strict=True)]
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        wanted = model(**inputs).logits[0, -7:-1].log_softmax(-1)[range(6), ids[-6:]]
    sample = TrainingSample.of(0, ids[:-6], ids[-6:], tuple(media))
    found = scored(make_learner(folder, tokens=256, model__lora={"rank": 4}), [sample])
    assert len(media) == 3
    np.testing.assert_allclose(found, wanted, atol=1e-3)
    print("largest difference", np.abs(found - wanted.numpy()).max())
