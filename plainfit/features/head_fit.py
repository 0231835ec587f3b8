"""Fit a head on frozen features: by logistic regression, on patches, or by least squares to see how well one can do."""

import copy
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from plainfit.data.image_set import Source
from plainfit.errors import UserError
from plainfit.features.extraction import Change, features_of, unchanged
from plainfit.models.dinov2 import TOP_PATCHES, mean_of_highest
from plainfit.models.inference import Settings
from plainfit.models.models import Classifier
from plainfit.options.options import Config
from plainfit.scores import label_kinds

L2_PENALTY = 1.0  # on the summed loss, for features scaled to a mean variance of 1


def logistic_regression(
    features: torch.Tensor,
    labels: torch.Tensor,
    class_weights: torch.Tensor,
    strength: float = 1.0,
    steps: int = 100,
    prior: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """L2-regularised, by L-BFGS. Returns the weight and bias for the features as they came.
    The penalty draws the weight to `prior`, or else to zero."""
    centre = features.mean(0)
    spread = (features - centre).square().mean().sqrt().clamp(min=1e-12)
    scaled = (features - centre) / spread
    start = torch.zeros(len(class_weights), features.shape[1]) if prior is None else prior * spread
    weight = start.clone().requires_grad_()
    bias = torch.zeros(len(class_weights), requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=steps, history_size=10, line_search_fn="strong_wolfe")
    penalty = strength * L2_PENALTY * features.shape[1] / 16

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        misfit = label_kinds.summed_loss(scaled @ weight.T + bias, labels, class_weights)
        total = (misfit + penalty / 2 * (weight - start).square().sum()) / len(labels)
        total.backward()
        return total

    optimizer.step(loss)
    return weight.detach() / spread, bias.detach() - weight.detach() @ centre / spread


# How well a head can do on frozen features. A least-squares head has leave-one-out scores in closed form.


RIDGE_PENALTY = 0.1  # on the squared weights, for features of unit length


def cross_validated(
    inputs: Tensor, targets: Tensor, fold_of: np.ndarray, penalty: float, asked: Tensor | None = None
) -> Tensor:
    """Each row's answer from a ridge regression without its fold. One fit serves any number of folds.
    `asked` has other inputs to answer in the rows' place. The tensors are overwritten, since they can be very large."""
    identity = torch.eye(inputs.shape[1], dtype=inputs.dtype)
    factor = torch.linalg.cholesky((inputs.T @ inputs + penalty * identity).double()).to(inputs.dtype)
    for few in [*inputs.split(4096), *([] if asked is None else [asked])]:  # whitened, the fit is one product
        few.copy_(torch.linalg.solve_triangular(factor.T, few, upper=True, left=False))
    weights = inputs.T @ targets
    for fold in np.unique(fold_of):
        rows = torch.from_numpy(np.flatnonzero(fold_of == fold))
        held_out = inputs[rows]
        errors = targets[rows] - held_out @ weights
        # Woodbury's identity gives the errors of a fit without these rows. Either form does; take the smaller.
        if len(rows) < len(identity):
            errors = torch.linalg.solve(torch.eye(len(rows)) - held_out @ held_out.T, errors)
        else:
            errors = errors + held_out @ torch.linalg.solve(identity - held_out.T @ held_out, held_out.T @ errors)
        targets[rows] = targets[rows] - errors if asked is None else asked[rows] @ (weights - held_out.T @ errors)
    return targets


def held_out_scores(sample: Source, features: Tensor, asked: Tensor) -> Tensor:
    """Each row of `asked` is one view of the sample's image of that row. It is scored without that image and its
    group: above 0 for a class that fits, and below for one that does not.
    `features` may hold several views of the sample to learn from, one after another."""
    views, centre = len(features) // len(sample), features.mean(0)
    spread = (features - centre).square().sum(1).mean().clamp(min=1e-12).sqrt()
    seen, asked = (functional.pad((rows - centre).double() / spread, (0, 1), value=1) for rows in (features, asked))
    basis = torch.linalg.qr(seen.T).Q  # a sample spans fewer dimensions than its features have
    targets = label_kinds.targets(torch.from_numpy(sample.labels), len(sample.classes), smoothing=0).double()
    targets, asked = (rows.repeat(views, 1) for rows in (targets - targets.mean(0), asked @ basis))
    scores = cross_validated(seen @ basis, targets, np.tile(sample.group_of, views), views * RIDGE_PENALTY, asked)
    return scores[: len(sample)].float()


def folds_of(sample: Source, count: int) -> np.ndarray:
    """A fold for each row. Groups stay whole, and each goes to the fold that has the least of its class."""
    group_of, strata, fold_of = sample.group_of, label_kinds.strata(sample.labels), np.zeros(len(sample), np.int64)
    filled = np.zeros((strata.max() + 1, count))
    for group in dict.fromkeys(group_of[np.argsort(sample.sort_keys(0))].tolist()):
        rows = np.flatnonzero(group_of == group)
        fold_of[rows] = np.lexsort((filled.sum(0), filled[strata[rows[0]]]))[0]
        np.add.at(filled, (strata[rows], fold_of[rows]), 1)
    return fold_of


def logits_of_guessing(labels: Tensor, classes: int) -> Tensor:
    shares = label_kinds.targets(labels, classes, smoothing=1 / len(labels)).mean(0)
    return shares.logit() if labels.ndim == 2 else shares.log()


def losses_by_logit_scale(scores: Tensor, labels: Tensor, prior: Tensor | float = 0.0) -> dict[float, float]:
    """The loss as the scores are trusted more and more. At 0 it is that of guessing, by the classes' shares and the
    `prior` logits."""
    classes = scores.shape[1]
    guess = logits_of_guessing(labels, classes) + prior
    return {
        logit_scale: float(label_kinds.summed_loss(guess + logit_scale * scores, labels, torch.ones(classes)))
        / len(labels)
        for logit_scale in (0, *(2 ** (step / 4) for step in range(21)))
    }


# A backbone's features of every patch, and the patch head on them, which sees small defects.


MOST_IMAGES = 600  # each takes 400 KB at 224 px
MOST_CLASSES = 40
PATCH_STEPS, PATCH_RATE, PATCH_PENALTY, PATCH_GAIN = 60, 0.03, 0.002, 4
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


def read_patches(
    classifier: Classifier, source: Source, settings: Settings, cfg: Config, change: Change = unchanged
) -> Patches:
    """Call this on every rank."""
    model: Any = copy.deepcopy(classifier.model)
    model.head, model.spots = nn.Identity(), None  # they play no part, and would change the cache's key
    rows, vectors = features_of(replace(classifier, model=InOneRow(model)), source, settings, cfg, change).readable()
    if not len(rows):
        raise UserError(f"no training image in {source.location} could be read")
    first_token = vectors.shape[1] - model.patch_embed.num_patches * model.embed_dim
    return Patches(rows, vectors[:, :first_token].clone(), vectors[:, first_token:].unflatten(1, (-1, model.embed_dim)))


def fit_patch_head(tokens: Tensor, labels: Tensor, class_weights: Tensor) -> tuple[Tensor, Tensor]:
    """The weight and bias of a linear score for each patch. A class's logit is the mean of its highest scores."""
    centre, spread = tokens.mean((0, 1)), tokens.std((0, 1)).clamp(min=1e-6) * tokens.shape[2] ** 0.5 / PATCH_GAIN
    scaled = (tokens - centre).div_(spread)
    weight = torch.zeros(len(class_weights), tokens.shape[2], requires_grad=True)
    bias = torch.zeros(len(class_weights), requires_grad=True)
    optimizer = torch.optim.Adam([weight, bias], PATCH_RATE)
    for step in range(PATCH_STEPS):
        # At first all patches count, or the first few that happen to lead would decide what is learnt.
        narrowing = min(1, 2 * step / PATCH_STEPS)
        pooled = round(tokens.shape[1] ** (1 - narrowing) * TOP_PATCHES**narrowing)
        logits = mean_of_highest(scaled @ weight.T, pooled) + bias
        loss = (
            label_kinds.summed_loss(logits, labels, class_weights) / len(labels) + PATCH_PENALTY * weight.square().sum()
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return weight.detach() / spread, bias.detach() - (weight.detach() / spread) @ centre


def both_heads(
    whole: Tensor, tokens: Tensor, labels: Tensor, class_weights: Tensor, penalty: float = 1.0
) -> dict[str, Tensor]:
    """A model's weights for the whole-image head and the patch head, which are fitted apart and then added."""
    weight, bias = logistic_regression(whole, labels, class_weights, penalty)
    patch_weight, patch_bias = fit_patch_head(tokens, labels, class_weights)
    return {
        "head.weight": torch.cat([WHOLE_SHARE * weight, PATCH_HEAD_SHARE * torch.eye(len(bias))], 1),
        "head.bias": WHOLE_SHARE * bias,
        "spots.weight": patch_weight,
        "spots.bias": patch_bias,
    }


def held_out_patch_logits(sample: Source, views: list[Tensor], asked: Tensor) -> Tensor:
    """Each image's in the view `asked`, from a head that has learnt from all views of the other groups."""
    labels, logits = torch.from_numpy(sample.labels), torch.zeros(len(sample), len(sample.classes))
    fold_of = torch.from_numpy(folds_of(sample, FOLDS))
    for is_held_out in (fold_of == fold for fold in range(FOLDS)):
        if is_held_out.any() and not is_held_out.all():
            tokens = torch.cat([view[~is_held_out] for view in views])
            own_labels = torch.cat([labels[~is_held_out]] * len(views))
            weight, bias = fit_patch_head(tokens, own_labels, torch.ones(len(sample.classes)))
            logits[is_held_out] = mean_of_highest(asked[is_held_out] @ weight.T + bias, TOP_PATCHES)
    return logits
