"""Small random models with towers, random images, and transformers' reading of both."""

from dataclasses import replace

import numpy as np

from grpojax.model_input import Media, ModelInput
from tests import families, parts, tiny

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGE_TOKEN = 60
_TEXT = tiny.SHAPE | {"vocab_size": 72}
_QWEN_TOWER = {
    "depth": 3,
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_heads": 3,
    "patch_size": 4,
    "temporal_patch_size": 3,
    "spatial_merge_size": 3,
    "out_hidden_size": 64,
    "num_position_embeddings": 25,
    "hidden_act": "silu",
    "rope_parameters": {"rope_type": "axial", "rope_theta": 50.0},
}
_SECTIONS = {"rope_type": "default", "rope_theta": 30.0, "mrope_section": [9, 4, 3]}
SETTINGS = {
    "idefics3": {
        "text_config": _TEXT | {"model_type": "llama", "rms_norm_eps": 1e-3, "mlp_bias": True},
        "vision_config": {
            "num_hidden_layers": 2,
            "hidden_size": 48,
            "intermediate_size": 40,
            "num_attention_heads": 3,
            "image_size": 36,
            "patch_size": 4,
            "hidden_act": "gelu",
            "layer_norm_eps": 1e-2,
        },
        "scale_factor": 3,
    },
    "qwen3_vl": {
        "text_config": _TEXT
        | {"num_hidden_layers": 3, "attention_bias": True, "rope_parameters": _SECTIONS},
        "vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]},
        "tie_word_embeddings": True,
    },
    **{
        family: {
            "text_config": _TEXT | families.SETTINGS[f"{family}_text"],
            "vision_config": _QWEN_TOWER,
            "tie_word_embeddings": family == "qwen3_5",
        }
        for family in ("qwen3_5", "qwen3_5_moe")
    },
}


def write_model(family, folder, **changes):
    """Have transformers make the model. A change to an inner config is merged into that."""
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    settings = {"image_token_id": IMAGE_TOKEN, **SETTINGS[family]}
    for name, value in changes.items():
        settings[name] = settings[name] | value if name.endswith("_config") else value
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **settings))
    for name, parameter in model.named_parameters():
        parameter.data.normal_(float("norm" in name and "bias" not in name), 0.1)
    model.save_pretrained(folder)
    tiny.save_tokenizer(folder)
    return folder


def image(family, start, grid, seed):
    """Make one of random pixels, for a model with `SETTINGS`."""
    rows, columns = grid
    shape = (3, 12 * rows, 12 * columns) if family == "idefics3" else (9 * rows * columns, 144)
    pixels = np.random.default_rng(seed).normal(size=shape).astype(np.float32)
    return Media(start, rows * columns, f"{family} {grid} {seed}", grid, lambda: pixels)


def groups_with_images(family, seed=0):
    """The first prompt is text. The others have equal ids, and images that differ.

    One episode of each is shown a further image, and every other samples the image's token.
    """
    grids = [(3, 3)] * 3 if family == "idefics3" else [(2, 3), (13, 5), (1, 4)]
    groups = parts.make_groups(seed, prompt_lengths=(5, 90, 90))
    for number in (1, 2):
        places = zip((1, 12, 80), grids, strict=True)
        media = tuple(image(family, at, grid, (seed, number, at)) for at, grid in places)
        prompt = ModelInput(_with_placeholders(groups[1].prompt.ids, media), media)
        episodes = []
        for index, episode in enumerate(groups[number].episodes):
            branch = replace(episode.branches[0], prompt=prompt)
            if index == 1:
                shown = image(family, 1, grids[0], (seed, number))
                sampled = ~np.isin(range(len(branch.ids)), range(shown.start, shown.end))
                ids = _with_placeholders(branch.ids, [shown])
                branch = replace(branch, ids=ids, sampled=sampled, shown_media=(shown,))
            else:
                branch.ids[0] = IMAGE_TOKEN
            episodes.append(replace(episode, branches=(branch,)))
        whole = replace(groups[number].prompt, ids=prompt.ids, media=media)
        groups[number] = replace(groups[number], prompt=whole, episodes=tuple(episodes))
    return groups


def _with_placeholders(ids, media):
    ids = ids.copy()
    for one in media:
        ids[one.start : one.end] = IMAGE_TOKEN
    return ids


def load(folder):
    """Load the whole model. Its calls take the ids alone, and see the images in its `media`.

    transformers finds images by a token, so it gets one that the ids lack.
    """
    import torch
    from transformers import AutoModelForImageTextToText

    def with_pixels(model, arguments, options):
        if not model.media:
            return None
        ids = arguments[0].clone()
        token = max(set(range(_TEXT["vocab_size"])) - set(ids[0].tolist()))
        model.config.image_token_id = model.model.image_token_id = token
        for one in model.media:
            ids[0, one.start : one.end] = token
        pixels = [torch.tensor(one.load()) for one in model.media]
        if model.config.model_type == "idefics3":
            return (ids,), options | {"pixel_values": torch.stack(pixels)[None]}
        merge = model.config.vision_config.spatial_merge_size
        grids = [(1, merge * one.grid[0], merge * one.grid[1]) for one in model.media]
        return (ids,), options | {
            "pixel_values": torch.cat(pixels),
            "image_grid_thw": torch.tensor(grids),
            "mm_token_type_ids": (ids == token).int(),
        }

    model = AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    model.get_input_embeddings().padding_idx, model.media = None, ()
    model.register_forward_pre_hook(with_pixels, with_kwargs=True)
    return model
