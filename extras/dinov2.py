"""DINOv2-small from its makers (Apache-2.0), under the names that timm's model gives its weights."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import safetensors.torch
import timm
import torch
from huggingface_hub import hf_hub_download

ARCHITECTURE = "vit_small_patch14_dinov2"
REPOSITORY = "facebook/dinov2-small"
PATCH = 14  # pixels
MOST_PLAIN_PATCHES = 256  # plain attention's memory grows with their square
RENAMED = {
    "embeddings.cls_token": "cls_token",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "encoder.layer": "blocks",
    "attention.output.dense": "attn.proj",
    "layer_scale1.lambda1": "ls1.gamma",
    "layer_scale2.lambda1": "ls2.gamma",
    "layernorm": "norm",
}


def in_timm_names(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """From Transformers' names. timm holds the query, key and value of a block as one matrix."""
    converted = {}
    for name, tensor in weights.items():
        if re.search(r"\.(key|value)\.|mask_token", name):
            continue
        if ".query." in name:
            tensor = torch.cat([weights[name.replace("query", part)] for part in ("query", "key", "value")])
        for theirs, ours in (RENAMED | {"attention.attention.query": "attn.qkv"}).items():
            name = name.replace(theirs, ours)
        converted[name] = tensor
    return converted


def published_weights(depth: int | None = None) -> dict[str, torch.Tensor]:
    """With `depth`, only that many blocks."""
    weights = in_timm_names(safetensors.torch.load_file(hf_hub_download(REPOSITORY, "model.safetensors")))
    dropped = tuple(f"blocks.{block}." for block in range(depth or 12, 12))
    return {name: tensor for name, tensor in weights.items() if not name.startswith(dropped)}


def timm_name(name: str) -> str:
    return name if name.startswith(ARCHITECTURE) else ARCHITECTURE


def create_model(name: str, pretrained: bool, **kwargs: Any) -> torch.nn.Module:
    """As timm's, with the makers' weights."""
    overlay = {"state_dict": published_weights(kwargs.get("depth"))} if pretrained else {}
    return timm.create_model(timm_name(name), pretrained, **{"pretrained_cfg_overlay": overlay} | kwargs)


@contextmanager
def plain_attention(model: Any) -> Iterator[None]:
    """For training. In bfloat16 on a CPU, plain matrix products make a step a quarter shorter than torch's fused
    attention does."""
    blocks = model.blocks if model.patch_embed.num_patches <= MOST_PLAIN_PATCHES else []
    fused = [block.attn for block in blocks if block.attn.fused_attn]
    for attention in fused:
        attention.fused_attn = False
    try:
        yield
    finally:
        for attention in fused:
            attention.fused_attn = True
