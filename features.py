"""What a model's head sees. The head fit, --model auto, the audit, --unfamiliar and --embeddings all get it here."""

import copy
from collections.abc import Generator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import inference
import runtime
from cache import Pixels
from images import UnreadableImage
from models import Classifier

NO_FEATURES = "the output of {} is not one linear layer on one feature vector, so it has no features to give"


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
        weight, bias = (values.to(features.device) for values in (self.head.weight, self.head.bias))
        return functional.linear(features, weight.flatten(1), bias)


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


def extract(
    backbone: Classifier, pixels: Pixels, settings: inference.Settings, title: str = "Reading features"
) -> tuple[np.ndarray, torch.Tensor]:
    """The readable rows and their features, on the CPU. The ranks share the work, and each gets all of it."""
    extractor = inference.optimized(backbone, settings.device, share_weights=True)
    found = [(result.readable, result.logits) for result in inference.over_set(extractor, pixels, settings, title)]
    found = [part for parts in runtime.gather(found) for part in parts if part[0]]
    rows = np.array([row for rows, _ in found for row in rows], np.int64)
    return rows, torch.cat([features for _, features in found]) if found else torch.empty(0, 0)


@dataclass
class Featured(Pixels):
    """A set with its features, for a run in which they never change."""

    features: torch.Tensor = field(default_factory=lambda: torch.empty(0, 0))
    place: np.ndarray = field(default_factory=lambda: np.empty(0))  # of each row in `features`; -1 if it is unreadable

    def why_unreadable(self, row: int) -> str:
        try:
            self[row]
        except UnreadableImage as reason:
            return str(reason)
        return "could not be read at the start"

    @torch.no_grad()
    def results(self, classifier: Classifier, batch_size: int) -> Generator[inference.Result, None, None]:
        """What `inference.over_set` would give."""
        for batch in inference.own_batches(len(self.source), batch_size):
            rows = [row for row in batch if self.place[row] >= 0]
            errors = {row: self.why_unreadable(row) for row in batch if self.place[row] < 0}
            logits = HeadAlone(classifier.model)(self.features[self.place[rows]]) if rows else torch.empty(0, 0)
            yield inference.Result(batch, errors, [self[row] for row in rows], inference.checked(logits))


def featured(backbone: Classifier, pixels: Pixels, settings: inference.Settings) -> Featured:
    rows, vectors = extract(backbone, pixels, settings)
    place = np.full(len(pixels.source), -1)
    place[rows] = np.arange(len(rows))
    return Featured(pixels.source, pixels.view, pixels.file, features=vectors, place=place)
