"""Image files, and small models with a tower, a tokenizer of bytes and an image processor."""

import base64
import io
import json
from functools import cache

import numpy as np
import pytest
from PIL import Image

from tests import agents, chat, tiny, vision

_TILES = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
_SMOLVLM = "<image>", "<fake_token_around_image>", "<global-img>", *_TILES
_QWEN = "<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"
_TEMPLATES = {"idefics3": "smolvlm", "qwen3_vl": "qwen3_vl", "qwen3_5": "qwen3_5_nothink"}
_TILED = {
    "image_processor_type": "Idefics3ImageProcessor",
    "size": {"longest_edge": 108},
    "max_image_size": {"longest_edge": 36},
}
_PATCHED = {
    "image_processor_type": "Qwen2VLImageProcessorFast",
    "size": {"shortest_edge": 24 * 24, "longest_edge": 60 * 60},
    "patch_size": 4,
    "temporal_patch_size": 3,
    "merge_size": 3,
}


def write_model(family, folder):
    """Add the family's real chat template, and a processor's settings, to a small model."""
    from tokenizers import Tokenizer

    is_tiled = family == "idefics3"
    special, end = (_SMOLVLM, "<end_of_utterance>") if is_tiled else (_QWEN, agents.END)
    text = {"vocab_size": 320, "eos_token_id": None, "pad_token_id": None}
    config = (vision.write_model(family, folder, text_config=text) / "config.json").read_text()
    chat.save_tokenizer(folder, agents.template(_TEMPLATES[family]), end, special)
    (folder / "config.json").write_text(config)
    token = Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id(special[0])
    tiny.edit_config(folder, image_token_id=token)
    (folder / "preprocessor_config.json").write_text(json.dumps(_TILED if is_tiled else _PATCHED))
    return folder


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """Give the folder of a family's small model, made once."""
    return cache(lambda family: write_model(family, tmp_path_factory.mktemp(family)))


def noise(seed, width=30, height=20):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(pixels)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def in_base64(image):
    return base64.b64encode(saved(image)).decode()


def data_url(image):
    return f"data:image/png;base64,{in_base64(image)}"


def make_job(model, folder):
    """Give a job whose rows differ in nothing but the content of their images."""
    job = tiny.Job(model, folder)
    for number in range(6):
        noise(number).save(folder / f"{number}.png")
    write_rows(job, [{"prompt": "What?", "image": f"{number}.png"} for number in range(6)])
    return job


def write_rows(job, rows):
    (job.folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
