"""Heat maps of the places that spoke for a model's answer, for convolutional nets and vision transformers.

Late layers' activations, times the gradient of the answer's logit, are summed over the channels (HiResCAM).
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from plainfit.errors import UserError
from plainfit.models import patch_maps
from plainfit.models.inference import device_of
from plainfit.models.models import Classifier
from plainfit.scores import label_kinds
from plainfit.scores.metrics import Mistake

LIGHT = np.array([255, 40, 0])  # the colour of the deciding places
LATE_LAYERS = 5  # of a transformer; one alone gives a speckled map
FEWEST_PATCHES = 16  # where a transformer has pooled them further, each has seen most of the image
BATCH_PARTS = 8  # a backward pass needs several times the memory of a prediction
LATE: WeakKeyDictionary[nn.Module, list[nn.Module]] = WeakKeyDictionary()  # found once for a model


@torch.no_grad()
def late_layers(classifier: Classifier, pixels: torch.Tensor) -> list[nn.Module]:
    """The last layers whose outputs still have places, as a trial run shows. In a transformer, a patch reaches the
    answer through the last blocks' attention, or directly by pooling."""
    names = {module: name.rpartition(".")[2] for name, module in classifier.model.named_modules()}
    with_tokens: dict[nn.Module, int] = {}
    with_map: list[nn.Module] = []

    def note(module: nn.Module, _inputs: Any, output: Any) -> None:
        if not isinstance(output, torch.Tensor) or output.ndim < 3 or len(output) != len(pixels):
            return
        is_before_attention = names[module] == "norm1" or module is getattr(classifier.model, "norm", None)
        if output.ndim == 3 and is_before_attention and grid_of(output.shape[1], classifier):
            with_tokens[module] = output.shape[1]
        elif output.ndim == 4 and min(output.shape[1:3]) > 1:
            with_map.append(module)

    with hooked(names, note):
        classifier.logits(pixels)
    fine = [module for module, tokens in with_tokens.items() if tokens >= FEWEST_PATCHES]
    layers = (fine or list(with_tokens))[-LATE_LAYERS:] or with_map[-1:]
    if not layers:
        raise UserError(f"heat maps need a PyTorch model with a map of places inside, and {classifier.name} has none")
    return layers


@contextmanager
def hooked(modules: Iterable[nn.Module], hook: Callable) -> Iterator[None]:
    handles = [module.register_forward_hook(hook) for module in modules]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


def grid_of(tokens: int, classifier: Classifier) -> tuple[int, int] | None:
    """The rows and columns of patches that end a sequence, after any class tokens."""
    height, width = classifier.preprocess.img_size
    grids = [(rows, round(rows * width / height) + off) for rows in range(1, tokens) for off in (0, -1, 1)]
    with suppress(AttributeError):
        grids.insert(0, classifier.model.patch_embed.dynamic_feat_size((height, width)))  # type: ignore
    prefixes = {0, 1, 2, getattr(classifier.model, "num_prefix_tokens", 0)}
    fitting = [(rows, columns) for rows, columns in grids if rows * columns > 2 and tokens - rows * columns in prefixes]
    return min(fitting, key=lambda grid: round(abs(grid[0] * width / height - grid[1])), default=None)


def late_maps(classifier: Classifier, pixels: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """(logits, the outputs of the `late_layers`). Autograd keeps only what comes after the first of them."""
    if classifier.model not in LATE:
        LATE[classifier.model] = late_layers(classifier, pixels)
    maps: dict[nn.Module, list[torch.Tensor]] = defaultdict(list)

    def keep(module: nn.Module, _inputs: Any, output: torch.Tensor) -> torch.Tensor:
        maps[module].append(output if output.requires_grad else output.requires_grad_())
        return output.clone()  # the next layer may work in place

    with hooked(LATE[classifier.model], keep):
        logits = classifier.logits(pixels)
    outputs = [output for of_layer in maps.values() for output in of_layer]
    return logits, [output for output in outputs if output.ndim == 3] or outputs[-1:]


def places_of(classifier: Classifier, activations: torch.Tensor, gradients: torch.Tensor) -> torch.Tensor:
    """(batch, 1, rows, columns): how much each place of one layer spoke for the answer."""
    if activations.ndim == 4:
        channels = 3 if getattr(classifier.model, "output_fmt", "NCHW") == "NHWC" else 1
        return (activations * gradients).sum(channels)[:, None]
    rows, columns = grid_of(activations.shape[1], classifier) or (0, 0)
    patches, gradients = activations[:, -rows * columns :], gradients[:, -rows * columns :]
    effects = ((patches - patches.mean(1, keepdim=True)) * gradients).sum(2)
    # Once attention has settled on a patch, the sign of its gradient is chance. The size still marks it.
    return effects.abs().view(-1, 1, rows, columns)


@torch.enable_grad()
def heat(classifier: Classifier, pixels: torch.Tensor, labels: Sequence[int] | None = None) -> torch.Tensor:
    """From 0 to 1 for each pixel of uint8 (batch, height, width, channels), for `labels` or else the likeliest."""
    classifier.model.requires_grad_(False)
    logits, maps = late_maps(classifier, pixels)
    chosen = logits.argmax(1) if labels is None else torch.tensor(labels, device=logits.device)
    evidence = label_kinds.evidence(logits, chosen, classifier.multi_label)
    gradients = torch.autograd.grad(evidence.sum(), maps, materialize_grads=True)
    layers = [places_of(classifier, output.detach(), slope) for output, slope in zip(maps, gradients, strict=True)]
    finest = layers[0].shape[2:]  # some transformers pool their patches on the way
    places = torch.stack([functional.interpolate(layer, finest, mode="bilinear") for layer in layers]).sum(0)
    places = places - places.flatten(1).median(1).values.view(-1, 1, 1, 1)  # what every place adds decides nothing
    places, reach = places.relu(), min(finest) // 8
    for _ in range(reach):  # a fine map is speckled, and marks a thing's edges more than its middle
        places = functional.avg_pool2d(places, 3, stride=1, padding=1)
    enlarged = functional.interpolate(places, pixels.shape[1:3], mode="bilinear")[:, 0]
    return enlarged / enlarged.amax((1, 2), keepdim=True).clamp(min=1e-20)


def overlays(
    classifier: Classifier, views: Sequence[np.ndarray], labels: Sequence[int] | None = None
) -> list[np.ndarray]:
    """The images as the model saw them, in RGB: lit where it found its answer, and dimmed elsewhere."""
    pixels = np.stack(views)
    device, heats = device_of(classifier.model), []
    at_once = max(1, len(pixels) // BATCH_PARTS)
    for start in range(0, len(pixels), at_once):
        part = slice(start, start + at_once)
        heats.append(heat(classifier, torch.from_numpy(pixels[part]).to(device), labels and labels[part]).cpu())
    weight = torch.cat(heats).numpy()[..., None]
    return list((pixels * (0.45 + 0.1 * weight) + LIGHT * 0.45 * weight).astype(np.uint8))


def for_mistakes(classifier: Classifier, mistakes: Sequence[Mistake]) -> list[np.ndarray]:
    views = [np.asarray(mistake.pixels) for mistake in mistakes]
    if classifier.good_class:
        return [patch_maps.of_view(view, classifier.patch_scores(view[None])[0]) for view in views]
    return [overlays(classifier, [view])[0] for view in views]
