"""Load a DINOv2 checkpoint in the Hugging Face layout into timm's vision transformer."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file
from timm.layers.pos_embed import resample_abs_pos_embed
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor

# Substrings of the checkpoint's keys, and what timm calls them.
KEY_REPLACEMENTS = {
    "embeddings.cls_token": "cls_token",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "encoder.layer": "blocks",
    "attention.output.dense": "attn.proj",
    "layer_scale": "ls",
    "lambda1": "gamma",
    "layernorm": "norm",
}


def load_dinov2(directory: Path, image_size: int) -> VisionTransformer:
    """Return a network that maps normalized [N, 3, image_size, image_size] images to their class tokens."""
    config = json.loads((directory / "config.json").read_bytes())
    with torch.device("meta"):
        model = VisionTransformer(
            img_size=image_size,
            patch_size=config["patch_size"],
            embed_dim=config["hidden_size"],
            depth=config["num_hidden_layers"],
            num_heads=config["num_attention_heads"],
            init_values=config["layerscale_value"],
            num_classes=0,
        )
    weights = _convert_weights(load_file(directory / "model.safetensors"))
    # The reference implementation does not antialias, and timm's default would change the features.
    weights["pos_embed"] = resample_abs_pos_embed(
        weights["pos_embed"], list(model.patch_embed.grid_size), antialias=False
    )
    model.load_state_dict(weights, assign=True)
    return model.eval()


def _convert_weights(checkpoint: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename the keys, and concatenate each block's query, key and value projections."""
    weights = {}
    for key, tensor in checkpoint.items():
        if "attention.attention.query" in key:
            tensor = torch.cat([checkpoint[key.replace("query", name)] for name in ("query", "key", "value")])
            key = key.replace("attention.attention.query", "attn.qkv")
        elif "attention.attention" in key or key == "embeddings.mask_token":
            continue
        for old, new in KEY_REPLACEMENTS.items():
            key = key.replace(old, new)
        weights[key] = tensor
    return weights
