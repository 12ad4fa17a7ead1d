"""The supported model families, one file each.

A family's `read` turns a `config.json` into a `Spec`. It supplies the defaults of the family's own
config class in transformers, and names the blocks that each layer repeats.
"""

from collections.abc import Callable
from dataclasses import replace

from grpojax.errors import Refusal
from grpojax.models.families import (
    gemma3,
    granite,
    granitemoe,
    llama,
    mistral,
    olmo3,
    ouro,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    smollm3,
)
from grpojax.models.spec import HubConfig, Spec, refuse_unimplemented, text_config

FAMILIES: dict[str, Callable[[HubConfig], Spec]] = {
    "llama": llama.read,
    "mistral": mistral.read,
    "qwen2": qwen2.read,
    "qwen3": qwen3.read,
    "qwen3_moe": qwen3_moe.read,
    **dict.fromkeys(["qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"], qwen3_5.read),
    "gemma3_text": gemma3.read,
    "olmo3": olmo3.read,
    "smollm3": smollm3.read,
    "granite": granite.read,
    "granitemoe": granitemoe.read,
    "ouro": ouro.read,
}
"""By `model_type`."""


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
