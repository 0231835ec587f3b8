"""What frozen features say about a set: which labels are suspect, which images are odd, and what accuracy to expect."""

from typing import Any

import numpy as np
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor
from torch.nn import functional

from plainfit.features import ridge
from plainfit.imaging.preprocess import Preprocess
from plainfit.models import dinov2, models
from plainfit.models.models import Classifier

PATCHES = {1500: 16, 8000: 9, 25_000: 6}  # up to this many images, this many patches along a side
FEWEST_PATCHES = 4
ENLARGED_PATCHES = 9  # smaller images are enlarged to this, and no further
MODEL = "grid_small_patch14_dinov2"
FOLDS = 50
PENALTY = 1.0  # on the squared weights, for features of unit length
MOST_EMPHASIS = 5  # on an image of a rare class; its weight is the square
CONFIDENT_DOUBT = 0.7
# If the head half doubts a larger share of the labels, it is the head that is weak.
MOST_UNSURE, MOST_UNSURE_OF_CLASS = 0.15, 0.25
NEIGHBOURS, MOST_REFERENCES = 10, 8192
ODD_LIKENESS = 0.4  # the likeness of an odd image to its neighbours, as a share of the usual one in its class


def default_backbone(images: int, usual_side: int) -> Classifier:
    """More images are looked at more coarsely, so that any set takes minutes on a CPU."""
    patches = next((patches for most, patches in PATCHES.items() if images <= most), FEWEST_PATCHES)
    patches = min(patches, max(ENLARGED_PATCHES, usual_side // dinov2.PATCH))
    size = [patches * dinov2.PATCH] * 2
    model = models.build(MODEL, {"img_size": size, "grid": min(3, patches // 3)}, 0, pretrained=True)
    preprocess = Preprocess(size, list(IMAGENET_DEFAULT_MEAN), list(IMAGENET_DEFAULT_STD), 1.0, "squash", "bicubic")
    return Classifier(model, MODEL, {}, [], preprocess)


def held_out_scores(features: Tensor, labels: np.ndarray, classes: int, groups: np.ndarray) -> Tensor:
    """Near 1 for the class of an image and near 0 for the others, from a head that never saw the image's group.
    Least squares, unlike a logistic head, is little bent by wrong labels, and one fit serves any number of folds.
    Images of a rare class weigh more, or the head would seldom answer it, and all of them would be suspect."""
    class_sizes = np.bincount(labels)[labels]
    rarity = torch.from_numpy(np.median(class_sizes) / class_sizes).float()
    emphasis = rarity.sqrt().clamp(1, MOST_EMPHASIS)[:, None]
    inputs = functional.pad(features, (0, 1))  # the only copy: these are the audit's largest tensors
    inputs -= inputs.mean(0)
    inputs /= inputs.norm().clamp(min=1e-12) / len(inputs) ** 0.5
    inputs[:, -1] = 1  # for the bias
    inputs *= emphasis
    targets = torch.zeros(len(labels), classes).scatter_(1, torch.from_numpy(labels)[:, None], 1) * emphasis
    fold_of = np.random.default_rng(0).permutation(groups.max() + 1)[groups] % FOLDS
    return ridge.cross_validated(inputs, targets, fold_of, PENALTY) / emphasis


def suspect_rows(scores: Tensor, labels: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """(the rows whose label the head doubts, the most suspect first; the classes that it is too weak to judge).
    Of those classes, only the confident suspects are listed."""
    # An image with no other of its class to learn from is always taken for something else.
    groups_of_class = np.bincount(np.unique([labels, groups], axis=1)[0])
    is_suspect = (scores.argmax(1).numpy() != labels) & (groups_of_class[labels] > 1)
    doubt = doubts(scores, labels)
    is_unsure = is_suspect & (doubt < CONFIDENT_DOUBT)
    is_weak = np.bincount(labels, is_unsure) > MOST_UNSURE_OF_CLASS * np.bincount(labels)
    is_weak |= is_unsure.mean() > MOST_UNSURE
    is_suspect &= ~(is_unsure & is_weak[labels])
    ranked = np.argsort(-doubt, kind="stable")
    return ranked[is_suspect[ranked]], np.flatnonzero(is_weak).tolist()


def doubts(scores: Tensor, labels: np.ndarray) -> np.ndarray:
    """From about 0 to 1. That the label does not fit counts double: a hard image fits both its class and a rival."""
    given = torch.from_numpy(labels)[:, None]
    own, rival = scores.gather(1, given)[:, 0], scores.scatter(1, given, -torch.inf).amax(1)
    return ((2 * (1 - own) + rival) / 3).numpy()


def estimate(labels: np.ndarray, predicted: np.ndarray) -> dict[str, Any]:
    counts = np.bincount(labels)
    recalls = np.bincount(labels, labels == predicted)[counts > 0] / counts[counts > 0]
    return {
        "count": len(labels),
        "top1": 100 * float(np.mean(labels == predicted)),
        "balanced_accuracy": 100 * float(recalls.mean()),
        "baseline_top1": 100 * int(counts.max()) / len(labels),
    }


def unlike_the_rest(features: Tensor, labels: np.ndarray) -> np.ndarray:
    """A mask. Sets differ too much for a fixed distance: hands are all alike, and photos of ants are not."""
    if len(features) <= 2 * NEIGHBOURS:
        return np.zeros(len(features), bool)
    step = len(features) // MOST_REFERENCES + 1
    references = functional.normalize(features[::step])
    cosines = (functional.normalize(few) @ references.T for few in features.split(256))
    likeness = np.concatenate([few.topk(NEIGHBOURS + 1).values[:, -1].numpy() for few in cosines])
    usual = {label: np.median(likeness[labels == label]) for label in np.unique(labels)}
    return likeness < ODD_LIKENESS * np.array([usual[label] for label in labels])
