"""Giving vLLM the trainer's own pixels and ids. Written against 0.32.

vLLM would process an image again, and expand its placeholders again. So requests go past its
processor, and one that knows only how large an image may be takes that one's place.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from math import isqrt
from typing import Any
from unittest.mock import patch

import torch
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.inputs import MultiModalFieldConfig, MultiModalKwargsItems, PlaceholderRange
from vllm.multimodal.processing import BaseProcessingInfo


def image_fields(media: Sequence[Any], model_config: Any) -> dict[str, Any]:
    """Give what a `MultiModalInput` has beside its ids. vLLM's caches go by the hashes."""
    pixels = (torch.tensor(one.load(), dtype=model_config.dtype) for one in media)
    items = [_item(x, one.grid, model_config) for x, one in zip(pixels, media, strict=True)]
    return {
        "type": "multimodal",
        "mm_kwargs": MultiModalKwargsItems({"image": items}),
        "mm_hashes": {"image": [one.digest for one in media]},
        "mm_placeholders": {"image": [PlaceholderRange(one.start, one.length) for one in media]},
    }


def _item(pixels: torch.Tensor, grid: Sequence[int], model_config: Any) -> Any:
    """Name one image's tensors as its model's own processor would."""
    batched, flat = MultiModalFieldConfig.batched, MultiModalFieldConfig.flat_from_sizes
    if merge := getattr(model_config.hf_config.vision_config, "spatial_merge_size", None):
        sizes = {"image_grid_thw": torch.tensor([[1, grid[0] * merge, grid[1] * merge]])}
        values = {"pixel_values": pixels}
    else:
        sizes = {"num_patches": torch.tensor([1])}
        mask = torch.ones(1, *pixels.shape[1:], dtype=torch.bool)
        values = {"pixel_values": pixels[None], "pixel_attention_mask": mask}
    fields = {name: flat("image", torch.tensor([len(x)])) for name, x in values.items()}
    fields |= dict.fromkeys(sizes, batched("image", keep_on_cpu=True))
    return MultiModalKwargsItems.from_hf_inputs(values | sizes, fields)["image"][0]


def named_as_in_files(model: Any) -> Any:
    """Give the model's modules at the paths that their tensors have in a checkpoint."""
    if not hasattr(model, "visual"):
        return model
    view, text = torch.nn.Module(), model.language_model
    view.model = torch.nn.ModuleDict({"visual": model.visual, "language_model": text.model})
    view.lm_head, view.config = text.lm_head, text.config
    return view


class _Limits(BaseProcessingInfo):
    """Any number of images and no video. One is a tile, or else may fill the context."""

    def get_supported_mm_limits(self) -> Mapping[str, int | None]:
        return {"image": None}

    def get_mm_max_tokens_per_item(self, seq_len: int, mm_counts: Any) -> Mapping[str, int]:
        return {"image": self.largest()[0] ** 2}

    def largest(self) -> tuple[int, tuple[int, ...]]:
        """Give the largest image's side in tokens, and the shape of its pixels."""
        config = self.get_hf_config()
        tower = config.vision_config
        if merge := getattr(tower, "spatial_merge_size", None):
            side = isqrt(self.ctx.model_config.max_model_len) + 1
            values = tower.in_channels * tower.temporal_patch_size * tower.patch_size**2
            return side, ((side * merge) ** 2, values)
        side = tower.image_size // tower.patch_size // config.scale_factor
        return side, (tower.num_channels, tower.image_size, tower.image_size)


class _NoProcessor:
    """Makes only the image by which vLLM measures the tower's memory."""

    def __init__(self, info: _Limits, _: Any) -> None:
        self.info = info

    def get_dummy_mm_inputs(self, *_: Any, **__: Any) -> dict[str, Any]:
        (side, shape), model_config = self.info.largest(), self.info.ctx.model_config
        item = _item(torch.ones(shape, dtype=model_config.dtype), (side, side), model_config)
        return {"mm_kwargs": {"image": [item]}}


@cache
def bypass_processors() -> None:
    """Do so for every model. It then needs neither its processor's files nor torchvision."""
    give = MULTIMODAL_REGISTRY.register_processor(_NoProcessor, info=_Limits, dummy_inputs=type)
    model = give(type("AnyModel", (), {}))
    patch.object(MULTIMODAL_REGISTRY, "_get_model_cls", lambda _: model).start()
