"""DINOv2 from its makers (Apache-2.0), as timm's model, and with a grid head, a patch head or an anomaly score."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import safetensors.torch
import torch
from huggingface_hub import hf_hub_download
from timm.models import build_model_with_cfg, register_model
from timm.models.vision_transformer import VisionTransformer, checkpoint_filter_fn
from torch import nn
from torch.nn import functional

PATCH = 14  # pixels
WIDTHS = {"small": {"embed_dim": 384, "num_heads": 6}, "base": {"embed_dim": 768, "num_heads": 12}}
MOST_PLAIN_PATCHES = 256  # plain attention's memory grows with their square
LAYOUT_BLOCK = 8  # counted from 0. The last blocks know what is in an image, but forget where.
LAYOUT_WEIGHT = 1.5  # the grid varies less from image to image than the class token does
TOP_PATCHES, ANOMALOUS_PATCHES = 3, 2  # how many patches decide
BANK_PATCHES = 2048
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


def from_makers_file(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor] | None:
    is_theirs = "embeddings.mask_token" in weights and "encoder.layer.0.layer_scale1.lambda1" in weights
    return in_timm_names(weights) if is_theirs else None


def published_weights(repository: str, model_kwargs: dict[str, Any]) -> dict[str, torch.Tensor]:
    """With the argument `depth`, only that many blocks."""
    weights = in_timm_names(safetensors.torch.load_file(hf_hub_download(repository, "model.safetensors")))
    dropped = tuple(f"blocks.{block}." for block in range(model_kwargs.get("depth") or 12, 12))
    return {name: tensor for name, tensor in weights.items() if not name.startswith(dropped)}


class WithGrid(VisionTransformer):
    """The head sees the class token, a coarse grid of patches, which tells one pose or position from another, and
    perhaps the patch head's scores: how strongly each class shows in any patch. Checkpoints call that head `spots`."""

    def add_grid(self, side: int, spots: int, classes: int) -> None:
        rows, columns = self.patch_embed.grid_size
        one_patch_each = torch.eye(rows * columns).view(-1, rows, columns)
        cells = functional.adaptive_avg_pool2d(one_patch_each, side).flatten(1).T
        self.content_values = self.embed_dim  # so many of the features say what is shown, and the others where
        self.cells = nn.Buffer(cells.contiguous(), persistent=False)  # a matrix, since ONNX has no such pooling
        self.spots = nn.Linear(self.embed_dim, spots) if spots else None
        self.head = nn.Linear((1 + side**2) * self.embed_dim + spots, classes) if classes else nn.Identity()  # type: ignore

    def whole_and_patches(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        tokens = self.norm_pre(self._pos_embed(self.patch_embed(x)))
        for number, block in enumerate(self.blocks):
            tokens = block(tokens)
            if number <= LAYOUT_BLOCK:
                layout = tokens
        grid = self.cells @ self.norm(layout)[:, self.num_prefix_tokens :]
        tokens = self.norm(tokens)
        whole = torch.cat(
            [functional.normalize(tokens[:, 0]), LAYOUT_WEIGHT * functional.normalize(grid.flatten(1))], 1
        )
        return whole * self.embed_dim**0.5, tokens[:, self.num_prefix_tokens :]  # the token's values are about 1

    def forward(self, x: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        features, patches = self.whole_and_patches(x)
        if self.spots:
            features = torch.cat([features, mean_of_highest(self.spots(patches), TOP_PATCHES)], 1)
        return self.head(self.head_drop(features))


class WithBank(VisionTransformer):
    """The head sees the class token, and how far the oddest patches are from a bank of good ones."""

    def add_bank(self, patches: int, classes: int) -> None:
        self.bank = nn.Buffer(torch.zeros(patches, self.embed_dim))  # of unit length
        self.head = nn.Linear(self.embed_dim + 1, classes) if classes else nn.Identity()  # type: ignore

    def whole_and_patches(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        tokens = self.forward_features(x)
        return tokens[:, 0], tokens[:, self.num_prefix_tokens :]

    def logits_and_distances(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        token, patches = self.whole_and_patches(x)
        distances = distances_to(self.bank, patches)
        return self.head(torch.cat([token, anomaly_score(distances)[:, None]], 1)), distances

    def forward(self, x: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        return self.logits_and_distances(x)[0]

    def logits_and_patch_scores(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The scores are (images, rows, columns), with 1 at the distance that gives both classes 50%."""
        logits, distances = self.logits_and_distances(x)
        head: Any = self.head
        return logits, (distances * head.weight[1, -1] / -head.bias[1]).unflatten(1, self.patch_embed.grid_size)

    @property
    def steepness(self) -> float:
        """What a rise of 1 in the patch scores adds to the log-odds of a defect."""
        return -float(self.get_parameter("head.bias").detach()[1])


def mean_of_highest(scores: torch.Tensor, count: int) -> torch.Tensor:
    """Over the patches of (images, patches) or (images, patches, kinds)."""
    return scores.topk(min(count, scores.shape[1]), dim=1).values.mean(1)


def distances_to(bank: torch.Tensor, patches: torch.Tensor) -> torch.Tensor:
    """Of each patch to the nearest one of the bank, from 0."""
    return 1 - (functional.normalize(patches, dim=-1) @ bank.T).amax(-1)


def anomaly_score(distances: torch.Tensor) -> torch.Tensor:
    """For each row of (images, patches)."""
    return mean_of_highest(distances, ANOMALOUS_PATCHES)


def without_head(kind: type, size: str, pretrained: bool, kwargs: dict[str, Any]) -> Any:
    """As timm builds its own DINOv2 and loads the weights, but of one of the classes above."""
    layers: dict[str, Any] = {"patch_size": PATCH, "depth": 12, "init_values": 1e-5, "num_classes": 0, **WIDTHS[size]}
    name = f"vit_{size}_patch14_dinov2"
    return build_model_with_cfg(kind, name, pretrained, pretrained_filter_fn=checkpoint_filter_fn, **layers | kwargs)


def with_grid(
    size: str, pretrained: bool, num_classes: int = 0, grid: int = 3, spots: int = 0, **kwargs: Any
) -> WithGrid:
    model = without_head(WithGrid, size, pretrained, kwargs)
    model.add_grid(grid, spots, num_classes)
    return model


@register_model
def grid_small_patch14_dinov2(pretrained: bool = False, **kwargs: Any) -> WithGrid:
    return with_grid("small", pretrained, **kwargs)


@register_model
def grid_base_patch14_dinov2(pretrained: bool = False, **kwargs: Any) -> WithGrid:
    return with_grid("base", pretrained, **kwargs)


@register_model
def bank_small_patch14_dinov2(
    pretrained: bool = False, num_classes: int = 0, bank_patches: int = BANK_PATCHES, **kwargs: Any
) -> WithBank:
    model = without_head(WithBank, "small", pretrained, kwargs)
    model.add_bank(bank_patches, num_classes)
    return model


@contextmanager
def quickest_attention(model: Any, device: torch.device, dtype: torch.dtype | None) -> Iterator[None]:
    """For training. In bfloat16 on a CPU, plain matrix products make a step a quarter shorter than torch's fused
    attention does."""
    is_slow = device.type == "cpu" and dtype == torch.bfloat16 and model.patch_embed.num_patches <= MOST_PLAIN_PATCHES
    fused = [block.attn for block in model.blocks if block.attn.fused_attn] if is_slow else []
    for attention in fused:
        attention.fused_attn = False
    try:
        yield
    finally:
        for attention in fused:
            attention.fused_attn = True
