"""A model: built from its name, its head, its quicker form for inference, and the `Classifier` that holds it."""

import copy
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import timm
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torch.nn.utils.parametrize import is_parametrized

from plainfit.errors import UserError, root_cause
from plainfit.imaging.images import Encoded
from plainfit.imaging.preprocess import Preprocess
from plainfit.imaging.tensors import memory_format, normalized
from plainfit.job.process import in_passing_thread
from plainfit.models import backbones, inference
from plainfit.models.backbones import traits_of
from plainfit.models.hub import is_on_hub, offline_without_hub, refuse_full_disk
from plainfit.models.patch_maps import threshold_level
from plainfit.names import OTHER
from plainfit.scores import answers, label_kinds
from plainfit.similarity.trained_on import TrainedOn

SIGLIP = backbones.SIGLIP.name  # the zero-shot model, since it reads class names
NO_FEATURES = "the output of {} is not one linear layer on one feature vector, so it has no features to give"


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
    set_thresholds: dict[str, float] = field(default_factory=dict)  # by class, from --threshold
    kept_outputs: list[int] | None = None  # the model's outputs that `classes` stand for, if not all in their order
    good_class: str | None = None  # of a model of good parts, whatever its classes are called and ordered

    def __post_init__(self) -> None:
        make_copyable(self.model, self.preprocess)
        if traits_of(self.name).knows_one_class and self.classes[1:] == [OTHER]:
            self.good_class = self.classes[0]

    @property
    def multi_label(self) -> bool:
        return self.thresholds is not None

    @property
    def is_exported(self) -> bool:
        """An ONNX file, which normalises the pixels itself."""
        return getattr(self.model, "takes_pixels", False)

    def logits(self, pixels: torch.Tensor) -> torch.Tensor:
        """From uint8 (batch, height, width, channels)."""
        inputs = pixels if self.is_exported else normalized(pixels, self.preprocess.mean, self.preprocess.std)
        return self.model(inputs) if self.kept_outputs is None else self.model(inputs)[:, self.kept_outputs]

    @torch.no_grad()
    def patch_scores(self, pixels: np.ndarray) -> np.ndarray:
        """Of a model of good parts: (batch, rows, columns), with 1 at the threshold."""
        model: Any = self.model
        if self.is_exported:
            file = replace(model.file, set_thresholds=self.set_thresholds, good_class=self.good_class)
            return file.patch_scores(pixels)
        batch = torch.tensor(pixels, device=inference.device_of(model))
        scores = model.logits_and_patch_scores(normalized(batch, self.preprocess.mean, self.preprocess.std))[1]
        return (scores / threshold_level(self, model.steepness)).cpu().numpy()

    def calibrated(self, logits: torch.Tensor) -> torch.Tensor:
        return label_kinds.probabilities(logits / self.temperature, self.multi_label)

    @cached_property
    def in_two_parts(self) -> tuple["Classifier", nn.Module]:
        """The backbone, which gives features, and the head on the CPU, which makes logits of them."""
        backbone = backbone_of(self)
        if backbone is None:
            raise UserError(NO_FEATURES.format(self.name))
        return backbone, head_on_cpu(self.model, self.kept_outputs)

    def is_unfamiliar(self, features: torch.Tensor) -> list[bool]:
        assert self.familiar is not None
        nearest = cosines(self.familiar["features"], features).amax(1)
        return (nearest < self.familiar["threshold"]).tolist()

    def probabilities(self, images: Sequence[Encoded]) -> np.ndarray:
        """A row for each image, and a column for each of `classes`. See `predict` for the forms of an image."""
        return answers.calibrated(inference.logits_of_images(self, images), self)

    def predict(self, image: Encoded | Sequence[Encoded], unfamiliar: bool = False) -> Any:
        """(label, probability) for a path, a file's bytes, a binary file, a PIL image or an array; for a list, a list
        of those. An array is (height, width, channels) in RGB order: turn OpenCV's BGR with `array[..., ::-1]`.
        If an image can have several labels, it gets (labels, probabilities).
        With `unfamiliar`, a third value says whether the image is unlike any training image."""
        images: Any = image if isinstance(image, list | tuple) else [image]
        if unfamiliar and not self.familiar:
            raise UserError("this model holds no features of its training images. Store them with unfamiliar.py.")
        found = (
            self.with_familiarity(images)
            if unfamiliar and images
            else answers.answers(self.probabilities(images), self)
        )
        return found if images is image else found[0]

    def with_familiarity(self, images: Sequence[Encoded]) -> list[tuple]:
        with inference.taking_turns(inference.device_of(self.model)):
            backbone, head = in_passing_thread(lambda: self.in_two_parts)
        features = torch.from_numpy(inference.logits_of_images(backbone, images))
        logits, flags = in_passing_thread(lambda: (head(features).numpy(), self.is_unfamiliar(features)))
        found = answers.answers(answers.calibrated(logits, self), self)
        return [(*answer, flag) for answer, flag in zip(found, flags, strict=True)]


@torch.no_grad()
def make_copyable(model: nn.Module, preprocess: Preprocess) -> nn.Module:
    """In place. Lazy layers get their weights from a first image. What a forward pass has left on a layer, as
    weight_norm does, is cut from autograd's graph, which deepcopy refuses."""
    if any(map(nn.parameter.is_lazy, chain(model.parameters(), model.buffers()))):
        model.eval()(torch.zeros(1, len(preprocess.mean), *preprocess.img_size))
    for attributes in map(vars, model.modules()):
        attributes |= {name: value.detach() for name, value in attributes.items() if getattr(value, "grad_fn", None)}
    return model


def optimized(classifier: Classifier, device: torch.device, share_weights: bool = False) -> Classifier:
    """A copy for inference alone, with BatchNorm folded into the convolutions where that can be done.
    With `share_weights` it is quick to make, and valid only until the model changes."""
    original = classifier.model
    if classifier.is_exported:
        return classifier
    shared = {id(weight): nn.Parameter(weight.detach()) for weight in original.parameters() if share_weights}
    model: Any = copy.deepcopy(make_copyable(original, classifier.preprocess), shared).eval().requires_grad_(False)
    shape = (1, len(classifier.preprocess.mean), *classifier.preprocess.img_size)
    fold_batchnorm(model, original, torch.zeros(shape, device=inference.device_of(model)))
    return replace(classifier, model=model.to(device, memory_format=memory_format(device)))


@torch.no_grad()
def backbone_of(classifier: Classifier) -> Classifier | None:
    """A copy without the head, whose "logits" are features. None unless the head, given those, reproduces the
    model's output on a trial batch: some models go on computing after it, or have a second head."""
    head = linear_head(classifier.model)
    if head is None:
        return None
    trial = copy.deepcopy(make_copyable(classifier.model, classifier.preprocess)).eval()
    name = next(name for name, part in classifier.model.named_modules() if part is head)
    trial_head, generator = HeadAlone(trial), torch.Generator().manual_seed(0)
    trial_head.head.weight.copy_(torch.randn(head.weight.shape, generator=generator))  # a new head may be all zeros
    shape = (2, *classifier.preprocess.img_size, len(classifier.preprocess.mean))
    pixels = torch.randint(256, shape, dtype=torch.uint8, generator=generator).to(head.weight.device)
    backbone = replace(classifier, model=trial, kept_outputs=None)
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


def build(name: str, kwargs: dict[str, Any], classes: int | None, pretrained: bool = False) -> nn.Module:
    """With `classes` None, the model keeps its published head."""
    traits, arguments = traits_of(name), dict(kwargs)
    try:
        with offline_without_hub(pretrained and is_on_hub(name)):
            if pretrained and traits.repository and traits.read_weights:
                weights = traits.read_weights(traits.repository, kwargs)
                arguments.setdefault("pretrained_cfg_overlay", {"state_dict": weights})
            model = timm.create_model(traits.name, pretrained=pretrained, num_classes=classes, **arguments)
        getattr(model, "pretrained_cfg", {}).pop("state_dict", None)  # or every copy of the model would hold two
    except (TypeError, AssertionError, KeyError) as error:
        raise UserError(f"{name} cannot be built with the arguments {kwargs}: {error}") from None
    except Exception as error:  # the hub client raises many kinds
        if not pretrained:
            raise
        refuse_full_disk(error)
        raise UserError(
            f"cannot fetch pretrained weights for {name}: {root_cause(error)}\n"
            "Check the connection to huggingface.co, give downloaded weights with --init-checkpoint FILE, "
            "or train from scratch with --pretrained false."
        ) from None
    return model


@torch.no_grad()
def check_runs(classifier: Classifier) -> None:
    """Find out now, and not inside a loop, that the model cannot take these images."""
    height, width = classifier.preprocess.img_size
    blank = torch.zeros(1, len(classifier.preprocess.mean), height, width)
    try:
        logits = classifier.model.eval()(blank.to(inference.device_of(classifier.model)))
    except (RuntimeError, AssertionError, ValueError) as error:
        raise UserError(f"{classifier.name} cannot take {height}x{width} images: {error}. Change --img-size.") from None
    if getattr(logits, "shape", None) != (1, len(classifier.classes)):
        raise UserError(f"{classifier.name} with {classifier.kwargs} does not give one score for each class")


def unfit_weights(weights: dict[str, torch.Tensor], model: nn.Module) -> list[str]:
    """The names that one side lacks, or has in another shape."""
    own = model.state_dict()
    differing = [name for name in own if getattr(weights.get(name), "shape", None) != own[name].shape]
    return [name for name in [*differing, *sorted(weights.keys() - own.keys())] if "num_batches_tracked" not in name]


# A model's last layer, which turns features into a score for each class.


def last_layer(model: Any) -> Any:
    """timm's models name theirs. In any other, it is taken to be the last one with weights."""
    if hasattr(model, "get_classifier"):
        return model.get_classifier()
    layers = [module for name, module in model.named_modules() if "parametrizations" not in name.split(".")]
    return [model, *(layer for layer in layers if list(layer.parameters(recurse=False)) or is_parametrized(layer))][-1]


def linear_head(model: nn.Module) -> nn.Linear | nn.Conv2d | None:
    """The last layer, if it is a linear one or the 1x1 convolution that some models use in its place."""
    head = last_layer(model)
    is_pointwise = isinstance(head, nn.Conv2d) and head.kernel_size == (1, 1) and head.groups == 1
    if not (isinstance(head, nn.Linear) or is_pointwise):
        return None
    is_plain = isinstance(head.weight, nn.Parameter) and head.bias is not None  # a normed weight cannot be set
    return head if is_plain else None


class HeadAlone(nn.Module):
    """A model's head, applied to stored features. It shares the model's weights."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.head: Any = linear_head(model)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return functional.linear(features, self.head.weight.flatten(1), self.head.bias)


def head_on_cpu(model: nn.Module, kept_outputs: list[int] | None = None) -> nn.Module:
    """A copy, for features that have left the device."""
    alone = copy.deepcopy(HeadAlone(model)).cpu()
    if kept_outputs is not None:
        alone.head.weight, alone.head.bias = (nn.Parameter(rows[kept_outputs]) for rows in alone.head.parameters())
    return alone.requires_grad_(False)


def head_parameters(model: Any) -> dict[str, nn.Parameter]:
    heads = last_layer(model)
    own = {id(weight) for head in (heads if isinstance(heads, tuple) else [heads]) for weight in head.parameters()}
    return {name: weight for name, weight in model.named_parameters() if id(weight) in own}


# Fold BatchNorm into the convolutions before it, which makes inference quicker and changes only the rounding.


FOLDABLE: WeakKeyDictionary[nn.Module, list[tuple[str, str]]] = WeakKeyDictionary()  # found once for a model


@torch.enable_grad()
def conv_bn_pairs(model: nn.Module, example: torch.Tensor) -> list[tuple[str, str]]:
    """The names of each convolution, and of the BatchNorm that alone reads its output. This runs the model, which
    must be the caller's own, and looks at autograd's graph: torch.fx would patch every module of the process."""
    calls: dict[nn.Module, list] = defaultdict(list)  # autograd's node for each output of a conv, or input of a norm

    def note(module: nn.Module, inputs: tuple, output: torch.Tensor) -> None:
        calls[module].append((output if type(module) is nn.Conv2d else inputs[0]).grad_fn)

    names = {module: name for name, module in model.named_modules() if type(module) in (nn.Conv2d, nn.BatchNorm2d)}
    hooks = [module.register_forward_hook(note) for module in names]
    try:
        readers = readers_of_nodes(model(example.requires_grad_()).grad_fn)
    except Exception:  # a model that autograd cannot follow runs as it is
        return []
    finally:
        for hook in hooks:
            hook.remove()
    node_of = {module: nodes[0] for module, nodes in calls.items() if len(nodes) == 1 and readers[nodes[0]] == 1}
    convs = [module for module in node_of if type(module) is nn.Conv2d and isinstance(module.weight, nn.Parameter)]
    conv_of = {node_of[conv]: conv for conv in convs}  # not those whose weight is computed, as by weight_norm
    norms = [module for module in node_of if type(module) is nn.BatchNorm2d and module.track_running_stats]
    return [(names[conv_of[node_of[norm]]], names[norm]) for norm in norms if node_of[norm] in conv_of]


def readers_of_nodes(last: Any) -> Counter:
    """For each node of an autograd graph, how many others take its output."""
    readers: Counter = Counter()
    unvisited = [last]
    while unvisited:
        for node, _ in unvisited.pop().next_functions:
            if node is not None:
                readers[node] += 1
                if readers[node] == 1:
                    unvisited.append(node)
    return readers


def fold_batchnorm(model: Any, original: nn.Module, example: torch.Tensor) -> None:
    """`model` is a copy of `original`, for inference alone, and `example` an input for it."""
    if original not in FOLDABLE:
        has_norms = any(type(module) is nn.BatchNorm2d for module in model.modules())
        FOLDABLE[original] = conv_bn_pairs(model, example) if has_norms else []
    for conv_name, norm_name in FOLDABLE[original]:
        conv, norm = model.get_submodule(conv_name), model.get_submodule(norm_name)
        statistics = (norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias)
        conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
        model.set_submodule(norm_name, nn.Identity())
