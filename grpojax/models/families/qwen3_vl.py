"""Qwen3-VL (arXiv 2511.21631): Qwen3, with a tower for images of any size. Qwen3.5 has one too."""

from dataclasses import replace

from grpojax.models.families import qwen3
from grpojax.models.ops.rope import rope_settings
from grpojax.models.spec import HubConfig, Spec, text_config
from grpojax.models.tower import Merger, Tower, TowerNames

_NAMES = TowerNames(
    patches="model.visual.patch_embed.proj",
    table="model.visual.pos_embed",
    layers="model.visual.blocks",
    attention_norm="norm1",
    qkv=("attn.qkv",),
    output="attn.proj",
    mlp_norm="norm2",
    up="mlp.linear_fc1",
    down="mlp.linear_fc2",
)


def read(config: HubConfig) -> Spec:
    """Read the config of the text model."""
    return replace(
        qwen3.read({"rope_theta": 500_000.0, **config}),
        spellings=(("model.", "model.language_model."),),
        unused=("model.visual.",),
    )


def read_tower(config: HubConfig) -> Tower:
    """Read the whole model's config. Qwen3.5 has no DeepStack, and other defaults."""
    own, text, is_vl = config["vision_config"], text_config(config), "vl" in config["model_type"]
    layers, patch = own.get("depth", 27), own.get("patch_size", 16)
    mergers = [_merger("merger", layers, norms_whole_token=False)]
    if is_vl:
        taps = own.get("deepstack_visual_indexes", (8, 16, 24))
        for layer in sorted(set(taps) & set(range(layers))):
            name = f"deepstack_merger_list.{taps.index(layer)}"
            mergers.append(_merger(name, layer + 1, norms_whole_token=True))
    rope = rope_settings(text)
    return Tower(
        layers=layers,
        width=own.get("hidden_size", 1152),
        mlp=own.get("intermediate_size", 4304),
        heads=own.get("num_heads", 16),
        kernel=(own.get("in_channels", 3), own.get("temporal_patch_size", 2), patch, patch),
        merge=own.get("spatial_merge_size", 2),
        side=int(own.get("num_position_embeddings", 2304) ** 0.5),
        activation=own.get("hidden_act", "gelu_pytorch_tanh"),
        epsilon=1e-6,
        names=_NAMES,
        mergers=tuple(mergers),
        image_token=config.get("image_token_id", 151655 if is_vl else 248056),
        rope_base=(own.get("rope_parameters") or {}).get("rope_theta", 10_000.0),
        sections=tuple(rope.get("mrope_section", (24, 20, 20) if is_vl else (11, 11, 10))),
    )


def _merger(name: str, layers: int, norms_whole_token: bool) -> Merger:
    norm, *maps = (f"model.visual.{name}.{part}" for part in ("norm", "linear_fc1", "linear_fc2"))
    return Merger(layers, norm, tuple(maps), norms_whole_token=norms_whole_token)
