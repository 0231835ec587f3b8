"""A model, built from its timm name, and the `Classifier` that holds it with its classes and preprocessing.

To add a model of your own, register it here, as `plainnet` does at the end.
"""

import copy
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import timm
import torch
from huggingface_hub import constants as hub_constants
from huggingface_hub import get_session
from timm.data import resolve_data_config
from timm.models import load_model_config_from_hf, parse_model_name, register_model
from timm.models._hub import load_model_config_from_path
from torch import nn
from torch.nn import functional

import inference
import label_kinds
import runtime
from config import Config
from errors import UserError, root_cause, suggestion
from images import Encoded
from preprocess import Preprocess, memory_format
from runtime import log
from sources import Source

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

MOST_REMEMBERED = 50_000  # training images, over a model's whole chain of runs
NO_FEATURES = "the output of {} is not one linear layer on one feature vector, so it has no features to give"


class TrainedOn(NamedTuple):
    """The images that a model has trained on, in all the runs that led to it."""

    contents: np.ndarray = np.empty(0, np.int64)  # `Source.content_hashes`
    is_complete: bool = False  # otherwise there may be more

    def rows_in(self, source: "Source") -> np.ndarray:
        """Call this on every rank."""
        if not len(self.contents):
            return np.empty(0, np.int64)
        return runtime.on_rank_0(lambda: np.flatnonzero(np.isin(source.content_hashes, self.contents)))

    def and_also(self, source: "Source") -> "TrainedOn":
        """Call this on every rank."""
        if len(source) <= MOST_REMEMBERED:
            contents = np.union1d(self.contents, runtime.on_rank_0(lambda: source.content_hashes))
            if len(contents) <= MOST_REMEMBERED:
                return TrainedOn(contents[contents != 0], self.is_complete)
        return TrainedOn(self.contents)


@dataclass
class Classifier:
    """A model with all that it needs to label an image."""

    model: nn.Module
    name: str
    kwargs: dict[str, Any]
    classes: list[str]
    preprocess: Preprocess
    temperature: float = 1.0
    descriptions: list[str] | None = None  # for classes that are ids, such as ImageNet's
    trained_with: dict[str, Any] = field(default_factory=dict)  # the options of its run, where known
    thresholds: list[float] | None = None  # one for each class, if an image can have several labels
    familiar: dict[str, Any] | None = None  # what unfamiliar.py stored
    trained_on: TrainedOn = field(default_factory=TrainedOn)
    usual_temperature: float | None = None  # of models trained like this one; a fit on few images stays near it

    @property
    def multi_label(self) -> bool:
        return self.thresholds is not None

    @property
    def is_exported(self) -> bool:
        """An ONNX file, which normalises the pixels itself."""
        return getattr(self.model, "takes_pixels", False)

    @property
    def label_names(self) -> list[str]:
        return self.descriptions or self.classes

    def logits(self, pixels: torch.Tensor) -> torch.Tensor:
        """From uint8 (batch, height, width, channels)."""
        return self.model(pixels if self.is_exported else self.preprocess.normalize(pixels))

    def calibrated(self, logits: torch.Tensor) -> torch.Tensor:
        return label_kinds.probabilities(logits / self.temperature, self.multi_label)

    @cached_property
    def in_two_parts(self) -> tuple["Classifier", nn.Module]:
        """The backbone, which gives features, and the head on the CPU, which makes logits of them."""
        backbone = backbone_of(self)
        if backbone is None:
            raise UserError(NO_FEATURES.format(self.name))
        return backbone, head_on_cpu(self.model)

    def is_unfamiliar(self, features: torch.Tensor) -> list[bool]:
        assert self.familiar is not None
        nearest = cosines(self.familiar["features"], features).amax(1)
        return (nearest < self.familiar["threshold"]).tolist()

    def probabilities(self, images: Sequence[Encoded]) -> np.ndarray:
        """A row for each image, and a column for each of `classes`. See `predict` for the forms of an image."""
        return self.calibrated(inference.logits_of_images(self, images)).numpy()

    def predict(self, image: Encoded | Sequence[Encoded], unfamiliar: bool = False) -> Any:
        """(label, probability) for a path, a file's bytes, a binary file, a PIL image or an array; for a list, a list
        of those. An array is (height, width, channels) in RGB order: turn OpenCV's BGR with `array[..., ::-1]`.
        If an image can have several labels, it gets (labels, probabilities).
        With `unfamiliar`, a third value says whether the image is unlike any training image."""
        images: Any = image if isinstance(image, list | tuple) else [image]
        if unfamiliar and not self.familiar:
            raise UserError("this model holds no features of its training images. Store them with unfamiliar.py.")
        answers: list[tuple]
        if unfamiliar and images:
            backbone, head = self.in_two_parts
            features = inference.logits_of_images(backbone, images)
            answers = label_kinds.answers(self.calibrated(head(features)), self.label_names, self.thresholds)
            answers = [(*answer, flag) for answer, flag in zip(answers, self.is_unfamiliar(features), strict=True)]
        else:
            probabilities = torch.from_numpy(self.probabilities(images))
            answers = label_kinds.answers(probabilities, self.label_names, self.thresholds)
        return answers if images is image else answers[0]


def optimized(classifier: Classifier, device: torch.device, share_weights: bool = False) -> Classifier:
    """A copy for inference alone, with BatchNorm folded into the convolutions where that can be done.
    With `share_weights` it is quick to make, and valid only until the model changes."""
    original = classifier.model
    if classifier.is_exported:
        return classifier
    shared = {id(weight): nn.Parameter(weight.detach()) for weight in original.parameters() if share_weights}
    model: Any = copy.deepcopy(original, shared).eval().requires_grad_(False)
    from extras import batchnorm

    shape = (1, len(classifier.preprocess.mean), *classifier.preprocess.img_size)
    batchnorm.fold(model, original, torch.zeros(shape, device=inference.device_of(model)))
    return replace(classifier, model=model.to(device, memory_format=memory_format(device)))


def linear_head(model: nn.Module) -> nn.Linear | nn.Conv2d | None:
    """The last layer, if it is a linear one or the 1x1 convolution that some models use in its place."""
    head: Any = getattr(model, "get_classifier", lambda: None)()
    is_pointwise = isinstance(head, nn.Conv2d) and head.kernel_size == (1, 1) and head.groups == 1
    return head if (isinstance(head, nn.Linear) or is_pointwise) and head.bias is not None else None


class HeadAlone(nn.Module):
    """A model's head, applied to stored features. It shares the model's weights."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.head: Any = linear_head(model)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return functional.linear(features, self.head.weight.flatten(1), self.head.bias)


def head_on_cpu(model: nn.Module) -> nn.Module:
    """A copy, for features that have left the device."""
    return copy.deepcopy(HeadAlone(model)).cpu().requires_grad_(False)


@torch.no_grad()
def backbone_of(classifier: Classifier) -> Classifier | None:
    """A copy without the head, whose "logits" are features. None unless the head, given those, reproduces the
    model's output on a trial batch: some models go on computing after it, or have a second head."""
    head = linear_head(classifier.model)
    if head is None:
        return None
    trial = copy.deepcopy(classifier.model).eval()
    name = next(name for name, part in classifier.model.named_modules() if part is head)
    trial_head, generator = HeadAlone(trial), torch.Generator().manual_seed(0)
    trial_head.head.weight.copy_(torch.randn(head.weight.shape, generator=generator))  # a new head may be all zeros
    shape = (2, *classifier.preprocess.img_size, len(classifier.preprocess.mean))
    pixels = torch.randint(256, shape, dtype=torch.uint8, generator=generator).to(head.weight.device)
    backbone = replace(classifier, model=trial)
    expected = backbone.logits(pixels)
    trial.set_submodule(name, nn.Identity())
    try:
        found = trial_head(backbone.logits(pixels))
    except RuntimeError:  # the features have another shape than the rest of the model expects
        return None
    agrees = found.shape == expected.shape and (found - expected).abs().max() <= 1e-2 * expected.abs().max()
    return backbone if agrees else None


def cosines(reference: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
    """Of each feature vector to each row of the reference."""
    return functional.normalize(features.float()) @ functional.normalize(reference.float()).T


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
    elif name == SIGLIP and pretrained:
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
