"""What a model's head sees. The head fit, --model auto, the audit, --unfamiliar and --embeddings all get it here."""

import copy
from dataclasses import replace

import numpy as np
import torch
from torch import nn

import inference
import runtime
from cache import Pixels
from models import Classifier


def linear_head(model: nn.Module) -> nn.Linear | nn.Conv2d | None:
    """The last layer, if it is a linear one or the 1x1 convolution that some models use in its place."""
    head = getattr(model, "get_classifier", lambda: None)()
    is_pointwise = isinstance(head, nn.Conv2d) and head.kernel_size == (1, 1) and head.groups == 1
    return head if (isinstance(head, nn.Linear) or is_pointwise) and head.bias is not None else None


def head_logits(head: nn.Linear | nn.Conv2d, features: torch.Tensor) -> torch.Tensor:
    assert head.bias is not None
    return features @ head.weight.detach().flatten(1).T.to(features) + head.bias.detach().to(features)


@torch.no_grad()
def backbone_of(classifier: Classifier) -> Classifier | None:
    """A copy without the head, whose "logits" are features. None unless the head, given those, reproduces the
    model's output on a trial batch: some models go on computing after it, or have a second head."""
    head = linear_head(classifier.model)
    if head is None:
        return None
    trial = copy.deepcopy(classifier.model).eval()
    name = next(name for name, part in classifier.model.named_modules() if part is head)
    trial_head, generator = trial.get_submodule(name), torch.Generator().manual_seed(0)
    assert isinstance(trial_head, nn.Linear | nn.Conv2d)
    trial_head.weight.copy_(torch.randn(head.weight.shape, generator=generator))  # a new head may be all zeros
    shape = (2, *classifier.preprocess.img_size, len(classifier.preprocess.mean))
    pixels = torch.randint(256, shape, dtype=torch.uint8, generator=generator).to(head.weight.device)
    backbone = replace(classifier, model=trial)
    expected = backbone.logits(pixels)
    trial.set_submodule(name, nn.Identity())
    try:
        found = head_logits(trial_head, backbone.logits(pixels))
    except RuntimeError:  # the features have another shape than the rest of the model expects
        return None
    agrees = found.shape == expected.shape and (found - expected).abs().max() <= 1e-2 * expected.abs().max()
    return backbone if agrees else None


def extract(
    backbone: Classifier, pixels: Pixels, settings: inference.Settings, title: str = "Reading features"
) -> tuple[np.ndarray, torch.Tensor]:
    """The readable rows and their features, on the CPU. The ranks share the work, and each gets all of it."""
    extractor = inference.optimized(backbone, settings.device)
    found = [
        (result.readable, result.logits.cpu()) for result in inference.over_set(extractor, pixels, settings, title)
    ]
    found = [part for parts in runtime.gather(found) for part in parts if part[0]]
    rows = np.array([row for rows, _ in found for row in rows], np.int64)
    return rows, torch.cat([features for _, features in found]) if found else torch.empty(0, 0)
