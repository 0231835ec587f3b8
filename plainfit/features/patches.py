"""A backbone's features of every patch, and the patch head on them, which sees small defects."""

import copy
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from plainfit.data.image_set import Source
from plainfit.errors import UserError
from plainfit.features import ridge
from plainfit.features.reader import features_of
from plainfit.models.dinov2 import TOP_PATCHES, mean_of_highest
from plainfit.models.inference import Settings
from plainfit.models.models import Classifier
from plainfit.options import Config
from plainfit.scores import label_kinds

MOST_IMAGES = 600  # each takes 400 KB at 224 px
MOST_CLASSES = 40
STEPS, RATE, PENALTY, GAIN = 60, 0.03, 0.002, 4
FOLDS = 3
WHOLE_SHARE, PATCH_HEAD_SHARE = 0.5, 0.7  # of each head's logits, when both are added


class Patches(NamedTuple):
    rows: np.ndarray  # the readable images
    whole: Tensor  # (images, values)
    tokens: Tensor  # (images, patches, values)


class InOneRow(nn.Module):
    """All of an image's features as one vector, which the reader and its cache take."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        whole, tokens = self.model.whole_and_patches(images)
        return torch.cat([whole, tokens.flatten(1)], 1)


def read(classifier: Classifier, source: Source, settings: Settings, cfg: Config) -> Patches:
    """Call this on every rank."""
    model: Any = copy.deepcopy(classifier.model)
    model.head, model.spots = nn.Identity(), None  # they play no part, and would change the cache's key
    rows, vectors = features_of(replace(classifier, model=InOneRow(model)), source, settings, cfg).readable()
    if not len(rows):
        raise UserError(f"no training image in {source.location} could be read")
    first_token = vectors.shape[1] - model.patch_embed.num_patches * model.embed_dim
    return Patches(rows, vectors[:, :first_token].clone(), vectors[:, first_token:].unflatten(1, (-1, model.embed_dim)))


def fit_patch_head(tokens: Tensor, labels: Tensor, class_weights: Tensor) -> tuple[Tensor, Tensor]:
    """The weight and bias of a linear score for each patch. A class's logit is the mean of its highest scores."""
    centre, spread = tokens.mean((0, 1)), tokens.std((0, 1)).clamp(min=1e-6) * tokens.shape[2] ** 0.5 / GAIN
    scaled = (tokens - centre).div_(spread)
    weight = torch.zeros(len(class_weights), tokens.shape[2], requires_grad=True)
    bias = torch.zeros(len(class_weights), requires_grad=True)
    optimizer = torch.optim.Adam([weight, bias], RATE)
    for step in range(STEPS):
        # At first all patches count, or the first few that happen to lead would decide what is learnt.
        narrowing = min(1, 2 * step / STEPS)
        pooled = round(tokens.shape[1] ** (1 - narrowing) * TOP_PATCHES**narrowing)
        logits = mean_of_highest(scaled @ weight.T, pooled) + bias
        loss = label_kinds.summed_loss(logits, labels, class_weights) / len(labels) + PENALTY * weight.square().sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return weight.detach() / spread, bias.detach() - (weight.detach() / spread) @ centre


def held_out_patch_logits(sample: Source, tokens: Tensor) -> Tensor:
    """Each image's, from a head that has seen neither it nor its group."""
    labels, logits = torch.from_numpy(sample.labels), torch.zeros(len(sample), len(sample.classes))
    fold_of = torch.from_numpy(ridge.folds_of(sample, FOLDS))
    for is_held_out in (fold_of == fold for fold in range(FOLDS)):
        if is_held_out.any() and not is_held_out.all():
            weight, bias = fit_patch_head(tokens[~is_held_out], labels[~is_held_out], torch.ones(len(sample.classes)))
            logits[is_held_out] = mean_of_highest(tokens[is_held_out] @ weight.T + bias, TOP_PATCHES)
    return logits
