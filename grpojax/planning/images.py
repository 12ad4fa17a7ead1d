"""Whether a run takes images, and what reads them."""

from pathlib import Path

from grpojax.chat.vision import BLIND, PatchedVision, TiledVision, Vision
from grpojax.config.schema import Config
from grpojax.errors import Refusal
from grpojax.models.families import TOWERS, with_tower
from grpojax.models.folder import read_config
from grpojax.models.spec import Spec


def vision_for(config: Config, spec: Spec, folder: Path, has_images: bool) -> tuple[Spec, Vision]:
    """Give the model, with its tower if the rows have images, and the run's `Vision`."""
    settings, arguments = read_config(folder), config.data.processor_args
    if not (spec.family in TOWERS and settings.get("vision_config")):
        if arguments:
            raise Refusal("data.processor_args is for images, and the model is given only text.")
        return spec, BLIND
    if has_images and not spec.tower and config.model.vision == "auto":
        spec = with_tower(spec, settings)
    if not spec.tower:
        return spec, Vision("the model is given only text. Set model.vision: true.")
    if spec.tower.rope_base:
        return spec, PatchedVision(folder, arguments, spec.tower)
    return spec, TiledVision(folder, arguments, spec.tower)
