"""The supported model families, one file each.

A family's `read` turns a `config.json` into a `Spec`. It supplies the defaults of the family's own
config class in transformers, and names the blocks that each layer repeats.
"""

from collections.abc import Callable
from dataclasses import replace

from grpojax.errors import Refusal
from grpojax.models.families import (
    deepseek_v3,
    gemma3,
    gemma4,
    glm4_moe,
    gpt_oss,
    granite,
    granitemoe,
    idefics3,
    llama,
    mistral,
    olmo3,
    ouro,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    qwen3_vl,
    smollm3,
)
from grpojax.models.spec import HubConfig, Spec, refuse_unimplemented, text_config
from grpojax.models.tower import Tower

FAMILIES: dict[str, Callable[[HubConfig], Spec]] = {
    "llama": llama.read,
    "mistral": mistral.read,
    "qwen2": qwen2.read,
    "qwen3": qwen3.read,
    "qwen3_moe": qwen3_moe.read,
    **dict.fromkeys(["qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"], qwen3_5.read),
    **dict.fromkeys(["gemma3", "gemma3_text"], gemma3.read),
    **dict.fromkeys(["gemma4", "gemma4_text"], gemma4.read),
    "deepseek_v3": deepseek_v3.read,
    "glm4_moe": glm4_moe.read,
    "glm4_moe_lite": glm4_moe.read_lite,
    "gpt_oss": gpt_oss.read,
    "olmo3": olmo3.read,
    "smollm3": smollm3.read,
    "granite": granite.read,
    "granitemoe": granitemoe.read,
    "ouro": ouro.read,
    "idefics3": idefics3.read,
    "qwen3_vl": qwen3_vl.read,
}
"""By `model_type`."""
TOWERS: dict[str, Callable[[HubConfig], Tower]] = {
    "idefics3": idefics3.read_tower,
    **dict.fromkeys(["qwen3_vl", "qwen3_5", "qwen3_5_moe"], qwen3_vl.read_tower),
}


def read_spec(config: HubConfig, loops: int | None = None) -> Spec:
    """Read a Hugging Face config, or refuse what the decoder does not implement, by name."""
    family = str(config.get("model_type"))
    if family not in FAMILIES:
        raise Refusal(
            f"model.name: model_type {family!r} is not supported. Supported: {', '.join(FAMILIES)}."
        )
    refuse_unimplemented(config := text_config(config))
    try:
        spec = FAMILIES[family](config)
    except KeyError as missing:
        raise Refusal(f"config.json lacks {missing}.") from None
    if loops not in (None, 1) and not spec.looped:
        raise Refusal(f"model.loops applies to looped models (Ouro), and this one is {family}.")
    return replace(spec, loops=loops or spec.loops, family=family)


def with_tower(spec: Spec, config: HubConfig, trained: bool = False) -> Spec:
    """Add the model's vision tower."""
    if spec.family not in TOWERS or not config.get("vision_config"):
        raise Refusal(
            f"model.name: this {spec.family} model has no vision tower that is implemented, so it "
            f"cannot see images. Those of {', '.join(TOWERS)} can."
        )
    tower = replace(TOWERS[spec.family](config), trained=trained)
    return replace(spec, tower=tower, ropes=replace(spec.ropes, sections=tower.sections))
