"""A row's images: their forms, their faults, and their tokens and pixels beside transformers'."""

# ruff: noqa: F811
import json
import os
import pickle
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import psutil
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from grpojax import Refusal
from grpojax.chat import vision as chat_vision
from grpojax.config.loading import load
from grpojax.errors import RunFailure
from grpojax.planning.plan import make_plan
from grpojax.runtime.pictures import MAX_BYTES, read_picture
from tests import pictures, vision
from tests.chat import say
from tests.pictures import data_url, noise, saved, seeing, write_rows  # noqa: F401

REVISION = "d039ab0d4b9311b617e8ffec1d06c8464364aeb3"
SIZES = [(30, 20), (17, 90), (200, 131), (3, 3), (1, 1)]
IMAGE, RED, WHITE = {"type": "image"}, [255, 0, 0], [255, 255, 255]


@pytest.fixture
def job(seeing, tmp_path):
    return pictures.make_job(seeing("qwen3_vl"), tmp_path)


def plan_of(job, rows=None, **keys):
    if rows:
        write_rows(job, rows)
    return make_plan(load(job.file, {key.replace("__", "."): x for key, x in keys.items()}))


def text(words):
    return {"type": "text", "text": words}


def their_processor(family, folder, **arguments):
    """Qwen's wants a processor of videos, which needs torchvision and is never called."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    shared = {"tokenizer": tokenizer, "chat_template": tokenizer.chat_template}
    if family == "idefics3":
        images = transformers.Idefics3ImageProcessorPil.from_pretrained(folder, **arguments)
        return transformers.Idefics3Processor(images, image_seq_len=9, **shared)

    class WithoutVideos(transformers.Qwen3VLProcessor):
        def check_argument_for_proper_class(self, *_):
            pass

    images = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder, **arguments)
    return WithoutVideos(images, video_processor=None, **shared)


def assert_equal_to_theirs(ours, processor, messages, images, asks=True):
    written = processor.apply_chat_template(messages, add_generation_prompt=asks)
    theirs = processor(text=written, images=[images], return_tensors="np", add_special_tokens=False)
    ids = theirs["input_ids"][0]
    np.testing.assert_array_equal(ours.ids, ids if asks else ids[:-1])  # A newline ends theirs.
    covered = [place for one in ours.media for place in range(one.start, one.end)]
    assert covered == np.flatnonzero(ids == processor.image_token_id).tolist()
    pixels = [one.load() for one in ours.media]
    if "image_grid_thw" in theirs:
        assert (theirs["image_grid_thw"][:, 1:] // 3).tolist() == [[*x.grid] for x in ours.media]
        np.testing.assert_array_equal(np.concatenate(pixels), theirs["pixel_values"], strict=True)
    else:
        assert theirs["pixel_attention_mask"].all()
        np.testing.assert_array_equal(np.stack(pixels), theirs["pixel_values"][0], strict=True)


@pytest.mark.parametrize(
    ("family", "arguments"),
    [
        ("idefics3", {}),
        ("idefics3", {"do_image_splitting": False}),
        ("idefics3", {"size": {"longest_edge": 30}}),
        ("qwen3_vl", {}),
        ("qwen3_5", {"max_pixels": 40 * 40, "min_pixels": 200, "resample": 2}),
    ],
)
def test_ids_and_pixels_equal_transformers(family, arguments, seeing, tmp_path):
    job = pictures.make_job(seeing(family), tmp_path)
    images = [noise(number, *size) for number, size in enumerate(SIZES)]
    messages = [
        say("system", [text("Look.")]),
        say("user", [IMAGE, IMAGE, text("Is this"), IMAGE, text("\nlike it?")]),
        say("assistant", [text("No.")]),
        say("user", [text("And "), IMAGE, IMAGE]),
    ]
    row = {"prompt": messages, "images": list(map(data_url, images))}
    prompt = plan_of(job, [row] * 2, data__processor_args=arguments).train[0]
    processor = their_processor(family, seeing(family), **arguments)
    assert_equal_to_theirs(prompt.input, processor, messages, images)


def test_the_real_smolvlms_ids_and_pixels_equal_transformers(tmp_path):
    from transformers import AutoProcessor

    job = pictures.make_job(vision.SMOLVLM, tmp_path)
    job.edit(model={"revision": REVISION}, data={"max_prompt_tokens": 2048})
    images = [noise(0, 320, 240), noise(1, 100, 700)]
    row = {"prompt": "<image>Like <image>?", "images": list(map(data_url, images))}
    prompt = plan_of(job, [row] * 2).train[0]
    processor = AutoProcessor.from_pretrained(vision.SMOLVLM, revision=REVISION)
    messages = [say("user", [IMAGE, text("Like "), IMAGE, text("?")])]
    assert_equal_to_theirs(prompt.input, processor, messages, images)


def test_every_form_of_an_image_gives_the_same_input(job):
    path, url = job.folder / "0.png", data_url(noise(0))
    (job.folder / "no_suffix").write_bytes(path.read_bytes())
    inline = [
        {"type": "image", "image": "0.png"},
        {"type": "image", "path": str(path), "text": None},
        {"type": "image_url", "image_url": {"url": url, "detail": "low"}},
        {"type": "input_image", "image_url": f"file://{path}"},
        {"type": "image", "source": {"type": "base64", "data": pictures.in_base64(noise(0))}},
    ]
    rows = [
        {"prompt": "Hm?", "image": "0.png"},
        {"prompt": "Hm?", "Image": "no_suffix"},
        {"prompt": "<image>Hm?", "images": [{"bytes": None, "path": "0.png"}], "image": "1.png"},
        {"problem": "<image>Hm?", "images": "['0.png']"},
        {"conversations": [{"from": "human", "value": "Hm?"}], "image": url.partition(",")[2]},
        {"messages": json.dumps([say("user", [IMAGE, text("Hm?")])]), "image": "0.png"},
        *({"prompt": [say("user", [part, text("Hm?")])]} for part in inline),
    ]
    write_rows(job, rows)
    stored = {"prompt": [say("user", "<image>Hm?")], "images": [{"bytes": path.read_bytes()}]}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([stored]), job.folder / "verl.parquet")
    files = [str(job.folder / name) for name in ("rows.jsonl", "verl.parquet")]
    prompts = list(plan_of(job, data__train=files).train)
    assert len(prompts) == len(rows) + 1 and len(prompts[0].media) == 1
    assert len({prompt.input.key for prompt in prompts}) == 1


def test_rows_that_differ_only_in_an_image_are_different_rows(job):
    plan = plan_of(job, data__validation=2)
    prompts = [*plan.train, *plan.validation]
    assert (len(plan.train), len({prompt.ids.tobytes() for prompt in prompts})) == (4, 1)
    assert len({x.input.key for x in prompts}) == len({x.row.id for x in prompts}) == 6


def with_exif(image, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    return saved(image, exif=exif)


def palette(**options):
    (image := Image.fromarray(np.uint8([[0, 1]]), "P")).putpalette([*RED, 0, 0, 255])
    return saved(image, **options)


@pytest.mark.parametrize(
    ("content", "seen"),
    [
        (with_exif(Image.fromarray(np.uint8([[RED, WHITE]])), 6), [[RED], [WHITE]]),
        (with_exif(Image.fromarray(np.uint8([[RED, WHITE]])), 2), [[WHITE, RED]]),
        (
            saved(Image.fromarray(np.uint8([[[0, 0, 0, 0], [*RED, 51]]]))),
            [[WHITE, [255, 204, 204]]],
        ),
        (saved(Image.fromarray(np.uint8([[[0, 0], [9, 255]]]))), [[WHITE, [9] * 3]]),
        (palette(), [[RED, [0, 0, 255]]]),
        (palette(transparency=1), [[RED, WHITE]]),
        (palette(kind="GIF", transparency=1), [[RED, WHITE]]),
        (saved(Image.fromarray(np.uint16([[257 * 9, 65535]]))), [[[9] * 3, WHITE]]),
        (saved(Image.fromarray(np.uint16([[257 * 9, 0]])), transparency=0), [[[9] * 3, WHITE]]),
        (saved(Image.fromarray(np.array([[257 * 9]], ">u2")), "TIFF"), [[[9] * 3]]),
        (saved(Image.new("CMYK", (1, 1), (0, 255, 255, 0)), "TIFF"), [[RED]]),
        (saved(Image.new("1", (1, 1), 1), "BMP"), [[WHITE]]),
    ],
    ids=lambda _: "",
)
def test_an_image_is_read_as_a_person_sees_it(content, seen):
    picture = read_picture(content)
    assert np.asarray(picture.open()).tolist() == seen
    assert picture.size == (len(seen[0]), len(seen))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "there is no file .*bad.png"),
        (lambda path: path.mkdir(), "there is no file"),
        (lambda path: path.write_bytes(b""), "bad.png: it is broken"),
        (lambda path: path.write_text("<html>Not found</html>"), "broken, or none of PNG"),
        (lambda path: path.write_bytes(saved(noise(0))[:900]), "it is broken: .*truncated"),
        (lambda path: path.write_bytes(saved(noise(0), "JPEG")[:700]), "it is broken"),
        (lambda path: path.write_bytes(saved(noise(0), "EPS")), "none of PNG"),
        (lambda path: Image.new("1", (8200, 8200)).save(path), "over 67,108,864 pixels"),
        (lambda path: (path.touch(), os.truncate(path, MAX_BYTES + 1)), "over 67,108,864 bytes"),
        (lambda path: Image.new("F", (9, 9)).save(path, "TIFF"), "no set brightness"),
        (lambda path: Image.new("L", (900, 4)).save(path), "aspect ratio"),
    ],
)
def test_a_bad_image_is_refused_by_its_row(write, message, job):
    write(job.folder / "bad.png")
    rows = [{"prompt": "Hm?", "image": name} for name in ("0.png", "bad.png")]
    with pytest.raises(Refusal, match=f"rows.jsonl, line 2: .*{message}"):
        plan_of(job, rows)


@pytest.mark.parametrize(
    ("row", "keys", "message"),
    [
        ({"prompt": "<image><image>"}, {}, "line 1: it has 1 images .* places for 2"),
        ({"prompt": "<image>", "images": ["0.png", "1.png"]}, {}, "2 images .* places for 1"),
        ({"prompt": [say("user", [IMAGE])], "image": None}, {}, "line 1: it has 0 images"),
        ({"prompt": "<image>?", "image": None}, {"model__vision": True}, "line 1: .*and no image"),
        ({"images": ["0.png", None]}, {}, "line 1: .*None is no image"),
        ({"image": "data:image/png;base64,abc"}, {}, "line 1: .*base64 is broken"),
        ({"prompt": [say("system", "Be.")]}, {}, "line 1: .*no message of the user's"),
        ({"prompt": [say("system", "<image>"), say("user", "?")]}, {}, "line 1: .*for each image"),
        ({"video": "a.mp4"}, {}, "line 1: 'video' holds"),
        ({"prompt": "<|image_pad|>"}, {"data__chat": False}, "line 1: .*spells an image's token"),
        ({}, {"data__max_prompt_tokens": 25}, "line 1: the prompt has 28 tokens"),
        ({}, {"model__vision": False}, "line 1: it has an image, .*model.vision"),
        ({}, {"data__processor_args": {"patch_size": 2}}, "takes min_pixels.*not 'patch_size'"),
        ({}, {"data__processor_args": {"max_pixels": "many"}}, "cannot be used with data.proc"),
    ],
)
def test_a_row_that_would_be_shown_wrongly_is_refused(row, keys, message, job):
    with pytest.raises(Refusal, match=message):
        plan_of(job, [{"prompt": "Hm?", "image": "0.png"} | row] * 2, **keys)


def test_what_reads_only_text_refuses_images_by_name(job, models):
    judge = {"function": "judge", "args": {"url": "http://127.0.0.1", "model": "m", "rubric": "r"}}
    for keys, message in [
        ({"model__name": str(models())}, "the model is given only text"),
        ({"rewards": [judge]}, "the reward judge reads only text"),
        ({"rewards": [{"model": str(models(num_labels=1))}]}, "a reward model reads only text"),
    ]:
        with pytest.raises(Refusal, match=f"line .: .*image, and {message}"):
            plan_of(job, **keys)


def test_a_processor_that_does_not_fit_the_tower_is_refused(job):
    model = shutil.copytree(plan_of(job).config.model.name, job.folder / "model")
    settings = json.loads((file := model / "preprocessor_config.json").read_text())
    file.write_text(json.dumps(settings | {"patch_size": 2}))
    with pytest.raises(Refusal, match="do not fit the model's tower"):
        plan_of(job, model__name=str(model))


def test_the_name_of_a_container_is_no_image(job):
    prompt = plan_of(job, [{"prompt": "Hm?", "image": "python:3.12"}] * 2).train[0]
    assert (prompt.media, prompt.row.columns["image"]) == ((), "python:3.12")


def test_a_url_is_fetched_only_by_a_transform(job):
    asked = []

    class Files(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    wanted = plan_of(job).train[0].input.key
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Files, directory=job.folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/0.png"
        part = {"type": "image_url", "image_url": {"url": url}}
        for row in {"prompt": [say("user", [part])]}, {"prompt": "What?", "image": url}:
            with pytest.raises(Refusal, match=r"line 1: .*a URL is not fetched"):
                plan_of(job, [row] * 2)
        assert not asked
        (file := job.folder / "fetch.py").write_text(
            "from urllib.request import urlopen\n"
            "def fetch(row): return {'image': urlopen(row['image']).read()}"
        )
        assert plan_of(job, data__transform=f"{file}:fetch").train[0].input.key == wanted
        server.shutdown()


def test_an_image_is_processed_once_and_only_so_many_are_kept(job, monkeypatch, request):
    processed, tiles = [], chat_vision._tiles
    media = [prompt.media[0] for prompt in plan_of(job).train]
    assert len(pickle.dumps(media[0])) < 1000
    room = 2.5 * media[0].load().nbytes
    monkeypatch.setattr(chat_vision, "_tiles", lambda *x: processed.append(x[1]) or tiles(*x))
    monkeypatch.setattr(chat_vision, "_CACHED_SHARE", room / psutil.virtual_memory().total)
    chat_vision._cached_tiles.cache_clear()
    request.addfinalizer(chat_vision._cached_tiles.cache_clear)
    for number in (0, 1, 0, 1, 2, 1, 0):
        pickle.loads(pickle.dumps(media[number])).load()
    assert processed == [noise(number) for number in (0, 1, 2, 0)]
    noise(9).save(job.folder / "5.png")
    with pytest.raises(RunFailure, match=r"5\.png has changed"):
        media[5].load()


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_a_demonstration_has_transformers_tokens_and_trains_on_none_of_an_image(
    family, seeing, tmp_path
):
    job, images = pictures.make_job(seeing(family), tmp_path), [noise(0), noise(1, 50, 70)]
    messages = [say("user", [IMAGE, text("A?")]), say("assistant", [text("One.")])]
    messages += [say("user", [text("B?"), IMAGE]), say("assistant", [text("Two.")])]
    urls, keys = list(map(data_url, images)), {"algorithm__name": "sft", "rewards": []}
    keys["rollout__max_new_tokens"] = 256
    rows = [{"messages": messages}, {"prompt": messages[:1], "completion": messages[1:]}]
    plan = plan_of(job, [row | {"images": urls} for row in rows], **keys)
    for prompt in plan.train:
        [[branch]] = (one.branches for one in plan.train.episodes(prompt))
        whole, processor = branch.context(len(branch.ids)), their_processor(family, seeing(family))
        assert_equal_to_theirs(whole, processor, messages, images, asks=False)
        [said] = plan.tokenizer.decode([branch.ids[branch.sampled]])
        assert said.replace(" ", "") == "One.Two."
    with pytest.raises(Refusal, match="line 1: an answer has an image"):
        plan_of(job, [{"prompt": "Draw.", "completion": "<image>", "image": "0.png"}] * 2, **keys)


def test_both_sides_of_a_pair_see_its_images_in_any_form(job):
    asked, good, bad = say("user", "Hm?"), say("assistant", "Yes."), say("assistant", "No.")
    placed = say("user", "<image>Hm?")
    rows = [
        {"prompt": "Hm?", "chosen": "Yes.", "rejected": "No."},
        {"prompt": [placed], "chosen": [good], "rejected": [bad]},
        {"chosen": [asked, good], "rejected": [asked, bad]},
        {"prompt": "Hm?", "chosen": [asked, good], "rejected": [asked, bad]},
        {"prompt": [placed], "chosen": [placed, good], "rejected": [placed, bad]},
    ]
    wanted = plan_of(job, [{"prompt": "Hm?", "image": "0.png"}] * 2).train[0].input.key
    rows = [row | {"images": ["0.png"]} for row in rows]
    plan = plan_of(job, rows, algorithm__name="dpo", rewards=[])
    sides = [one for prompt in plan.train for one in plan.train.episodes(prompt)]
    assert [side.branches[0].prompt.key for side in sides] == [wanted] * 10
