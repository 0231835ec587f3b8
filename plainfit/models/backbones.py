"""The pretrained models of which plainfit knows more than timm does: one row of traits for each.

To add one, give it a file like siglip.py, which reads its makers' weights, and a row in BACKBONES.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from plainfit.models import dinov2, siglip

Weights = dict[str, torch.Tensor]


class Size(NamedTuple):
    """An image size at which --model auto tries a backbone."""

    side: int
    cost: float  # of an image, relative to the cheapest of all
    needs_side: int = 0  # what enlarging smaller images gains on frozen features, fine-tuning gains too
    needs_gpu: bool = False  # on a CPU, fine-tuning would take too long, or too much of a laptop's memory
    has_patch_head: bool = False  # it gets a second head, which scores each patch


@dataclass(frozen=True)
class Backbone:
    name: str  # in timm's registry
    aliases: tuple[str, ...] = ()
    published_as: str | None = None  # the timm model that has its preprocessing, if that is another

    model_kwargs: dict[str, Any] = field(default_factory=dict)  # where timm builds it otherwise than its makers did
    knows_one_class: bool = False  # and calls all else other

    # Its makers' weights, which are used in place of timm's copy
    repository: str | None = None  # on the Hugging Face hub
    megabytes: int = 0
    read_weights: Callable[[str, dict[str, Any]], Weights] | None = None  # from the repository and the model arguments
    makers_config: dict[str, Any] = field(default_factory=dict)  # what tells it in a downloaded folder's config.json
    from_makers_file: Callable[[Weights], Weights | None] = lambda _: None  # in timm's names, if the file is theirs
    embed_texts: Callable[[list[str]], torch.Tensor] | None = None  # if it can read class names

    # How it trains
    training_mode: Callable[[Any, torch.device, Any], AbstractContextManager] = lambda *_: nullcontext()
    mixed_precision_features: bool = False  # of the training images, where that pass is most of a run
    usual_temperature: float | None = None  # auto's recipes leave a model too unsure, by much the same on any set
    usual_with: dict[str, Any] = field(default_factory=dict)  # the options under which that holds
    patch_head_temperature: float | None = None  # likewise; that head's milder recipe leaves a model surer

    # What --model auto does with it
    sizes: tuple[Size, ...] = ()
    stays_frozen: bool = False
    crop_mode: str | None = None  # if it was trained for one
    lr_scale: float = 1.0


def dinov2_row(size: str, megabytes: int, width: int) -> Backbone:
    name, repository = f"vit_{size}_patch14_dinov2", f"facebook/dinov2-{size}"
    return Backbone(
        name,
        aliases=(f"{name}.lvd142m", repository, f"hf-hub:{repository}"),
        repository=repository,
        megabytes=megabytes,
        read_weights=dinov2.published_weights,
        makers_config={"model_type": "dinov2", "hidden_size": width},
        from_makers_file=dinov2.from_makers_file,
        training_mode=dinov2.quickest_attention,
    )


def with_grid(plain: Backbone, **traits: Any) -> Backbone:
    name = plain.name.replace("vit_", "grid_")
    names: dict[str, Any] = {"name": name, "aliases": (f"{name}.lvd142m",), "published_as": plain.name}
    calibration: dict[str, Any] = {
        "usual_temperature": 0.6,
        "patch_head_temperature": 0.9,
        "usual_with": {"smoothing": 0.1},
    }
    return replace(plain, **names, makers_config={}, **calibration, **traits)


DINOV2_SMALL = dinov2_row("small", megabytes=88, width=384)
DINOV2_BASE = dinov2_row("base", megabytes=346, width=768)
GRID_SMALL = with_grid(
    DINOV2_SMALL,
    sizes=(
        Size(126, cost=1),
        Size(224, cost=3.3, needs_side=168, has_patch_head=True),
        Size(336, cost=8, needs_side=280, needs_gpu=True, has_patch_head=True),
    ),
)
GRID_BASE = with_grid(
    DINOV2_BASE,
    sizes=(
        Size(126, cost=3.7, needs_gpu=True),
        Size(224, cost=12, needs_side=168, needs_gpu=True, has_patch_head=True),
    ),
    lr_scale=0.5,
)
SIGLIP = Backbone(
    "vit_base_patch16_siglip_224.webli",
    model_kwargs={"act_layer": "gelu_tanh"},  # timm's exact form moves the features by 1% from the published ones
    repository=siglip.REPOSITORY,
    megabytes=815,
    read_weights=siglip.published_weights,
    embed_texts=lambda texts: siglip.embed_texts(texts),
    mixed_precision_features=True,
    usual_temperature=0.8,
    usual_with={"freeze_backbone": True, "head_penalty": 0.1, "multi_label": False},
    sizes=(Size(224, cost=9),),
    stays_frozen=True,
    crop_mode="squash",
)
BANK = replace(
    DINOV2_SMALL,
    name="bank_small_patch14_dinov2",
    aliases=(),
    published_as=DINOV2_SMALL.name,
    makers_config={},
    knows_one_class=True,
)
BACKBONES = [DINOV2_SMALL, DINOV2_BASE, GRID_SMALL, GRID_BASE, BANK, SIGLIP]


def traits_of(name: str) -> Backbone:
    """Any other model has the default traits."""
    return next((row for row in BACKBONES if name in (row.name, *row.aliases)), None) or Backbone(name)
