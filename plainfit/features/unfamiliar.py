"""Measure what a model is familiar with: features of its training images, and a threshold.

An image is unfamiliar if even the nearest training image is further away than it is for 95% of the validation images.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from plainfit.data.image_set import sample_rows
from plainfit.features.extraction import features_of
from plainfit.models import inference, models
from plainfit.models.models import Classifier
from plainfit.options.options import Config
from plainfit.splits.splits import Splits

FLAGGED_SHARE = 0.05
ROUNDING = 1e-5  # of a cosine


MOST_IMAGES = 2500  # training and validation images together


def measure(
    classifier: Classifier,
    splits: Splits,
    images: int,
    device: torch.device,
    cfg: Config,
    training_dtype: torch.dtype | None = None,
) -> dict[str, Any] | None:
    """On a sample of so many `images`. None if the model has no features.

    No image is measured against its own copy, or the threshold would ask every image to be one."""
    backbone = models.backbone_of(classifier)
    if backbone is None:
        return None
    settings = inference.default_settings(classifier, device, classifier.trained_with.get("validation_batch_size"))
    val = splits.val.counted()
    val_images = min(len(val), max(images // 5, images - len(splits.train)))

    sampled = sample_rows(splits.train, images - val_images, seed=0)
    for_training = replace(settings, dtype=training_dtype)
    readable, train_vectors = features_of(backbone, splits.train.subset(sampled), for_training, cfg).readable()
    if val_images:
        val_sample = val.subset(sample_rows(val, val_images, seed=0))
        _, val_vectors = features_of(backbone, val_sample, settings, cfg).readable()
        if len(val_vectors):
            return against(train_vectors, val_vectors)
    return among(train_vectors, splits.train.group_of[sampled[readable]])


def against(train_vectors: torch.Tensor, val_vectors: torch.Tensor) -> dict[str, Any]:
    reference = functional.normalize(train_vectors).half()
    return {"features": reference, "threshold": threshold_among(models.cosines(reference, val_vectors).amax(1).numpy())}


def among(vectors: torch.Tensor, groups: np.ndarray) -> dict[str, Any]:
    """Without validation images, each training image is measured against those of the other groups."""
    reference = functional.normalize(vectors).half()
    cosines = models.cosines(reference, vectors)
    cosines[torch.from_numpy(groups[:, None] == groups)] = -1
    return {"features": reference, "threshold": threshold_among(cosines.amax(1).numpy())}


def threshold_among(nearest: np.ndarray) -> float:
    """Halfway across a gap between two images, so that no processor's rounding decides either."""
    levels = np.sort(np.append(nearest, nearest.min() - 100 * ROUNDING))  # the added one serves if all are equal
    gaps = np.flatnonzero(np.diff(levels) > ROUNDING)  # each is numbered by the images below it
    gap = gaps[np.abs(gaps - max(1, FLAGGED_SHARE * len(nearest))).argmin()]
    return float(levels[gap : gap + 2].mean())
