"""Heat maps of the places that spoke for a model's answer, for convolutional nets and vision transformers.

Late layers' activations, times the gradient of the answer's logit, are summed over the channels (HiResCAM).
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import label_kinds
from errors import UserError
from inference import Classifier
from metrics import Mistake

LIGHT = np.array([255, 40, 0])  # the colour of the deciding places
LATE_BLOCKS = 4  # of a transformer; one alone gives a speckled map


def late_maps(classifier: Classifier, pixels: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """(logits, the last activations that still have places)."""
    model: Any = classifier.model
    is_transformer = hasattr(model, "num_prefix_tokens") and hasattr(model, "blocks")
    watched = list(model.modules())
    if is_transformer:  # a patch reaches the answer through the last blocks' attention, or directly by pooling
        watched = [*(block.norm1 for block in model.blocks[-LATE_BLOCKS:]), model.norm]
    maps: list[torch.Tensor] = []

    def keep(_module: nn.Module, _inputs: Any, output: Any) -> torch.Tensor | None:
        if not is_transformer:
            if not isinstance(output, torch.Tensor) or output.ndim != 4 or min(output.shape[1:3]) == 1:
                return None
            maps.clear()
        maps.append(output if output.requires_grad else output.requires_grad_())
        return output.clone()  # the next layer may work in place

    hooks = [module.register_forward_hook(keep) for module in watched]
    try:
        logits = classifier.logits(pixels)
    finally:
        for hook in hooks:
            hook.remove()
    if not maps:
        raise UserError(f"heat maps need a PyTorch model with a map of places inside, and {classifier.name} has none")
    return logits, maps


@torch.enable_grad()
def heat(classifier: Classifier, pixels: torch.Tensor, labels: Sequence[int] | None = None) -> torch.Tensor:
    """From 0 to 1 for each pixel of uint8 (batch, height, width, channels), for `labels` or else the likeliest."""
    model: Any = classifier.model.requires_grad_(False)
    logits, maps = late_maps(classifier, pixels)
    chosen = logits.argmax(1) if labels is None else torch.tensor(labels, device=logits.device)
    evidence = label_kinds.evidence(logits, chosen, classifier.multi_label)
    gradients, activations = torch.stack(torch.autograd.grad(evidence.sum(), maps)), torch.stack(maps).detach()
    if maps[0].ndim == 3:  # (batch, tokens, channels)
        rows, columns = model.patch_embed.dynamic_feat_size(pixels.shape[1:3])
        patches, gradients = activations[:, :, -rows * columns :], gradients[:, :, -rows * columns :]
        effects = ((patches - patches.mean(2, keepdim=True)) * gradients).sum(3)
        # Once attention has settled on a patch, the sign of its gradient is chance. The size still marks it.
        places = effects.abs().sum(0).unflatten(1, (rows, columns))
    else:
        channels = 3 if getattr(model, "output_fmt", "NCHW") == "NHWC" else 1
        places = (activations[0] * gradients[0]).sum(channels)
    places = places - places.flatten(1).median(1).values[:, None, None]  # what every place adds decides nothing
    places, reach = places[:, None].relu(), min(places.shape[1:]) // 8
    for _ in range(reach):  # a fine map is speckled, and marks a thing's edges more than its middle
        places = functional.avg_pool2d(places, 3, stride=1, padding=1)
    enlarged = functional.interpolate(places, pixels.shape[1:3], mode="bilinear")[:, 0]
    return enlarged / enlarged.amax((1, 2), keepdim=True).clamp(min=1e-20)


def overlays(
    classifier: Classifier, views: Sequence[np.ndarray], labels: Sequence[int] | None = None
) -> list[np.ndarray]:
    """The images as the model saw them, in RGB: lit where it found its answer, and dimmed elsewhere."""
    pixels = np.stack(views)
    device = next(classifier.model.parameters(), torch.empty(0)).device
    weight = heat(classifier, torch.from_numpy(pixels).to(device), labels).cpu().numpy()[..., None]
    return list((pixels * (0.45 + 0.1 * weight) + LIGHT * 0.45 * weight).astype(np.uint8))


def for_mistakes(classifier: Classifier, mistakes: Sequence[Mistake]) -> list[np.ndarray]:
    return [overlays(classifier, [np.asarray(mistake.pixels)])[0] for mistake in mistakes]
