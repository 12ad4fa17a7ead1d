"""Idefics3 (arXiv 2408.12637) and SmolVLM: Llama, with a SigLIP tower on square tiles."""

from dataclasses import replace

from grpojax.errors import Refusal
from grpojax.models.families import llama
from grpojax.models.spec import HubConfig, Spec
from grpojax.models.tower import Merger, Tower, TowerNames

_NAMES = TowerNames(
    patches="model.vision_model.embeddings.patch_embedding",
    table="model.vision_model.embeddings.position_embedding",
    layers="model.vision_model.encoder.layers",
    attention_norm="layer_norm1",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    output="self_attn.out_proj",
    mlp_norm="layer_norm2",
    up="mlp.fc1",
    down="mlp.fc2",
)


def read(config: HubConfig) -> Spec:
    """Read the config of the text model."""
    return replace(
        llama.read(config),
        spellings=(("model.", "model.text_model."),),
        unused=("model.vision_model.", "model.connector."),
    )


def read_tower(config: HubConfig) -> Tower:
    """Read the whole model's config."""
    own, inner = config["vision_config"], config["text_config"].get("model_type", "llama")
    if inner != "llama":
        raise Refusal(f"config.json: idefics3 with the text model {inner} is not implemented.")
    layers, patch = own.get("num_hidden_layers", 12), own.get("patch_size", 32)
    norm, projection = "model.vision_model.post_layernorm", "model.connector.modality_projection"
    side, merge = own.get("image_size", 224) // patch, config.get("scale_factor", 2)
    return Tower(
        layers=layers,
        width=own.get("hidden_size", 1152),
        mlp=own.get("intermediate_size", 3072),
        heads=own.get("num_attention_heads", 16),
        kernel=(own.get("num_channels", 3), patch, patch),
        merge=merge,
        side=side,
        activation=own.get("hidden_act", "gelu_pytorch_tanh"),
        epsilon=own.get("layer_norm_eps", 1e-6),
        names=_NAMES,
        mergers=(Merger(layers, norm, (f"{projection}.proj",), bias=False),),
        image_token=config.get("image_token_id", 128257),
        largest=(side // merge) ** 2,
    )
