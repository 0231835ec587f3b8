"""Build a timm model by name. To add your own, register it here, as `plainnet` does at the end."""

import re
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from typing import Any

import timm
import torch
from huggingface_hub import constants as hub_constants
from huggingface_hub import get_session
from timm.data import resolve_data_config
from timm.models import load_model_config_from_hf, parse_model_name, register_model
from timm.models._hub import load_model_config_from_path
from torch import nn

from config import Config
from errors import UserError, has_extra, root_cause, suggestion
from inference import Classifier
from preprocess import Preprocess
from runtime import log

SMALL_SET = 5000  # images
HUB_SECONDS = 20
# extras/dinov2.py loads these
DINOV2 = re.compile(r"(vit|grid)_(small|base)_patch14_dinov2(\.lvd142m)?|(hf-hub:)?facebook/dinov2-(small|base)")
SIGLIP = "vit_base_patch16_siglip_224.webli"  # extras/siglip.py loads this one, and its text side
# The recipes of model: auto leave a model too unsure of itself, by much the same on any set.
USUAL_TEMPERATURES: list[tuple[dict[str, Any], float]] = [
    ({"model": "grid_small_patch14_dinov2", "smoothing": 0.1}, 0.6),
    ({"model": "grid_base_patch14_dinov2", "smoothing": 0.1}, 0.6),
    ({"model": SIGLIP, "freeze_backbone": True, "head_penalty": 0.1, "multi_label": False}, 0.8),
]


def published_config(name: str) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """(registry name, pretrained configuration, model arguments) for what a user may type as a model."""
    if DINOV2.fullmatch(name):
        from extras import dinov2

        name = dinov2.timm_name(name)
        if name.startswith("grid_"):
            return name, *published_config(name.replace("grid_", "vit_"))[1:]
    hub, identifier = parse_model_name(name)
    try:
        if hub in ("hf-hub", "local-dir"):
            read_config = load_model_config_from_hf if hub == "hf-hub" else load_model_config_from_path
            with offline_without_hub(hub == "hf-hub"):
                published, architecture, kwargs = read_config(identifier)
            kwargs.pop("num_classes", None)  # `build` decides that
            return architecture, published, kwargs
        if hub is None and timm.is_model(identifier):
            found = timm.models.get_pretrained_cfg(identifier)
            return identifier, found.to_dict() if found else {}, {}
    except Exception as error:  # an unknown tag, or any of the hub's errors
        raise UserError(f"cannot look up the model '{name}': {root_cause(error)}") from None
    raise UserError(f"unknown model '{name}'.{suggestion(identifier, timm.list_models())} timm.list_models() has all.")


def resolve_preprocess(given: dict[str, Any], published: dict[str, Any], base: Preprocess | None = None) -> Preprocess:
    """The options that the user gave, over those of `base`, or else over the model's published ones."""
    if base is None:
        own = resolve_data_config({}, pretrained_cfg={"input_size": (3, 224, 224), **published})
        mode = "pad" if own["crop_mode"] == "border" else own["crop_mode"]
        base = Preprocess(own["input_size"][1:], own["mean"], own["std"], own["crop_pct"], mode, own["interpolation"])
    chosen = {key: given.get(key) or value for key, value in vars(base).items()}
    if chosen["crop_mode"] not in ("center", base.crop_mode) and not given.get("crop_pct"):
        chosen["crop_pct"] = 1.0  # whoever asks for squash or pad wants the edges too
    channels = given.get("in_chans") or len(base.mean)
    for key in ("mean", "std"):
        values = [float(value) for value in chosen[key]]
        if given.get(key) and len(values) > channels:
            raise UserError(f"{key} has {len(values)} values, but in_chans is {channels}")
        chosen[key] = values if len(values) == channels else [sum(values) / len(values)] * channels
    chosen["img_size"] = (list(chosen["img_size"]) * 2)[:2]
    return Preprocess(**chosen)


def is_on_hub(name: str) -> bool:
    if DINOV2.fullmatch(name) or parse_model_name(name)[0] == "hf-hub":
        return True
    return bool(getattr(timm.models.get_pretrained_cfg(name), "hf_hub_id", None)) if timm.is_model(name) else False


@cache
def hub_answers() -> bool:
    """Only silence counts. A refused or dropped connection is quick, and the hub's client retries it."""

    def ask() -> None:
        with suppress(Exception):  # the client raises many kinds
            get_session().head(hub_constants.ENDPOINT, timeout=2 * HUB_SECONDS)

    for _ in range(2):
        asking = threading.Thread(target=ask, daemon=True)  # looking up the name has no timeout of its own
        asking.start()
        asking.join(HUB_SECONDS / 2)
        if not asking.is_alive():
            return True
    log(f"Note: {hub_constants.ENDPOINT} does not answer, so only weights that were downloaded before are used")
    return False


@contextmanager
def offline_without_hub(needs_hub: bool) -> Iterator[None]:
    """Behind a firewall that drops traffic, the hub's client would wait and retry for minutes, for each file."""
    gives_up = needs_hub and not hub_constants.HF_HUB_OFFLINE and not hub_answers()
    if gives_up:
        hub_constants.HF_HUB_OFFLINE = True
    try:
        yield
    finally:
        if gives_up:
            hub_constants.HF_HUB_OFFLINE = False


def build(name: str, kwargs: dict[str, Any], classes: int | None, pretrained: bool = False) -> nn.Module:
    """With `classes` None, the model keeps its published head."""
    create_model = timm.create_model
    if DINOV2.fullmatch(name):
        from extras import dinov2

        create_model = dinov2.create_model  # type: ignore[assignment]
    elif name == SIGLIP and pretrained and has_extra("siglip"):
        from extras import siglip

        create_model = siglip.create_model  # type: ignore[assignment]
    try:
        with offline_without_hub(pretrained and is_on_hub(name)):
            model = create_model(name, pretrained=pretrained, num_classes=classes, **kwargs)
        getattr(model, "pretrained_cfg", {}).pop("state_dict", None)  # or every copy of the model would hold two
    except (TypeError, AssertionError, KeyError) as error:
        raise UserError(f"{name} cannot be built with the arguments {kwargs}: {error}") from None
    except Exception as error:  # the hub client raises many kinds
        if not pretrained:
            raise
        raise UserError(
            f"cannot fetch pretrained weights for {name}: {root_cause(error)}\n"
            "Check the connection to huggingface.co, give downloaded weights with --init-checkpoint FILE, "
            "or train from scratch with --pretrained false."
        ) from None
    return model


def shape_arguments(preprocess: Preprocess, published: dict[str, Any]) -> dict[str, Any]:
    fixed_size = {"img_size": preprocess.img_size} if published.get("fixed_input_size") else {}
    return {"in_chans": len(preprocess.mean), **fixed_size}


@torch.no_grad()
def check_runs(classifier: Classifier) -> None:
    """Find out now, and not inside a loop, that the model cannot take these images."""
    height, width = classifier.preprocess.img_size
    try:
        logits = classifier.model.eval()(torch.zeros(1, len(classifier.preprocess.mean), height, width))
    except (RuntimeError, AssertionError, ValueError) as error:
        raise UserError(f"{classifier.name} cannot take {height}x{width} images: {error}. Change --img-size.") from None
    if getattr(logits, "shape", None) != (1, len(classifier.classes)):
        raise UserError(f"{classifier.name} with {classifier.kwargs} does not give one score for each class")


def head_parameters(model: Any) -> dict[str, nn.Parameter]:
    heads = model.get_classifier()
    own = {id(weight) for head in (heads if isinstance(heads, tuple) else [heads]) for weight in head.parameters()}
    return {name: weight for name, weight in model.named_parameters() if id(weight) in own}


def unfit_weights(weights: dict[str, torch.Tensor], model: nn.Module) -> list[str]:
    """The names that one side lacks, or has in another shape."""
    own = model.state_dict()
    differing = [name for name in own if getattr(weights.get(name), "shape", None) != own[name].shape]
    return [name for name in [*differing, *sorted(weights.keys() - own.keys())] if "num_batches_tracked" not in name]


def freezes_bn_stats(cfg: Config, images: int) -> bool:
    """New BatchNorm statistics change every feature, and a small set has too few steps to recover from that."""
    fine_tunes_on_little = bool(cfg.pretrained or cfg.init_checkpoint) and images <= SMALL_SET
    return fine_tunes_on_little if cfg.freeze_bn_stats == "auto" else cfg.freeze_bn_stats


def set_training(model: nn.Module, cfg: Config, images: int) -> None:
    model.train()
    if cfg.freeze_backbone or freezes_bn_stats(cfg, images):
        for module in model.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()


def set_usual_temperature(classifier: Classifier, cfg: Config) -> None:
    """It serves until a validation fits one, and steadies that fit."""
    for options, temperature in USUAL_TEMPERATURES:
        if options.items() <= vars(cfg).items():
            classifier.temperature = classifier.usual_temperature = temperature


def quickest_attention(model: nn.Module, name: str, device: torch.device, dtype: Any) -> AbstractContextManager:
    if not (DINOV2.fullmatch(name) and device.type == "cpu" and dtype == torch.bfloat16):
        return nullcontext()
    from extras import dinov2

    return dinov2.plain_attention(model)


class Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


class PlainNet(nn.Module):
    """Three blocks of two convolutions, for images of about 32 pixels. Pooling straight after each block's first
    convolution leaves the rest of the block a quarter of the work, and widening is cheap on the last small map."""

    def __init__(self, num_classes: int, in_chans: int, widths: list[int], drop_rate: float) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for before, width in zip([in_chans, *widths], widths, strict=False):
            layers += [nn.Conv2d(before, width, 3, padding=1, bias=False), nn.MaxPool2d(2), nn.BatchNorm2d(width)]
            second = nn.Conv2d(width, width, 3, padding=1, bias=False)
            layers += [nn.SiLU(), Residual(second, nn.BatchNorm2d(width), nn.SiLU())]
        wide = 3 * widths[-1]
        layers += [nn.Conv2d(widths[-1], wide, 1, bias=False), nn.BatchNorm2d(wide), nn.SiLU()]
        self.features = nn.Sequential(*layers)
        self.drop = nn.Dropout(drop_rate)
        self.head = nn.Linear(wide, num_classes)

    def get_classifier(self) -> nn.Module:  # needed for a new head and for freeze_backbone
        return self.head

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.drop(self.features(x).mean((2, 3))))


@register_model
def plainnet(
    pretrained: bool = False,
    num_classes: int = 10,
    in_chans: int = 3,
    widths: tuple[int, ...] = (32, 64, 128),
    drop_rate: float = 0.0,
    **from_timm: Any,
) -> PlainNet:
    if unknown := from_timm.keys() - {"pretrained_cfg", "pretrained_cfg_overlay", "cache_dir"}:
        raise TypeError(f"it takes no {', '.join(unknown)}")
    if pretrained:
        raise RuntimeError("none are published")
    return PlainNet(num_classes, in_chans, list(widths), drop_rate)
