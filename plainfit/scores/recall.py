"""--target-recall: a threshold that keeps its word on later images.

A later image of the class is as likely to rank anywhere among n earlier ones. So it falls below the k-th lowest of
their probabilities with the chance k / (n + 1), whatever the model. Only that much can be promised.
"""

import math
from fractions import Fraction
from typing import Any

import numpy as np

from plainfit.errors import UserError, quoted
from plainfit.scores.metrics import Scores, class_table

MARGIN = 6e-3  # of a threshold; TF32 moves a probability by up to 5e-3 of its value


def promise(probabilities: np.ndarray, target: float, classes: int) -> dict[str, Any]:
    """From the probabilities that the images of one class gave it, and a `target` in percent."""
    count, missed_share = len(probabilities), 1 - Fraction(str(target)) / 100
    rank = math.floor((count + 1) * missed_share)
    threshold = float(np.sort(probabilities)[max(rank, 1) - 1])
    if not rank:  # the likeliest class has at least an even share, so this catches all that the plain answer does
        threshold = min(threshold, 1 / classes)
    return {
        "threshold": float(f"{threshold * (1 - MARGIN):.6g}"),
        "promised_recall": 100 * (1 - max(rank, 1) / (count + 1)),
        "is_reached": rank > 0,
        "images": count,
        "images_needed": math.ceil(1 / missed_share) - 1 if missed_share else None,
    }


def at_recall(scores: Scores, label: int, target: float) -> dict[str, Any]:
    """The threshold on the watched class's probability, and what it gives on these images.
    An image below the threshold gets the likeliest other class."""
    assert scores.watched is not None
    labels, probabilities, best_other = scores.watched
    if scores.exclusions.is_training_score:
        raise UserError("--target-recall needs images that the model has not trained on, and none of these is new")
    if not (labels == label).any():
        raise UserError(f"the set has no new image of {scores.classes[label]}, so its recall cannot be measured")
    found = promise(probabilities[labels == label], target, len(scores.classes))
    predicted = np.where(probabilities >= found["threshold"], label, best_other)
    row = class_table(labels, predicted, [None] * len(scores.classes))[label]
    costs = {key: row[key] for key in ("recall", "recall_interval", "precision", "specificity")}
    top1 = 100 * float(np.mean(predicted == labels))
    return {"class": scores.classes[label], "target": target, **found, **costs, "top1": top1}


def advice(found: dict[str, Any]) -> str:
    flag = "predict.py --threshold " + quoted(f"{found['class']}={found['threshold']}") + " --flip" * found["flip"]
    promised = f"{math.floor(10 * found['promised_recall'] + 1e-9) / 10:g}%"
    lines = [f"For a recall of {found['target']:g}%: {flag}"]
    if not found["is_reached"]:
        needed = (
            f"needs {found['images_needed']} images" if found["images_needed"] else "can never be promised by images"
        )
        lines = [
            f"A recall of {found['target']:g}% {needed} of {found['class']}, and this set has {found['images']}.",
            f"Meanwhile, this catches at least what the plain answer does: {flag}",
        ]
    specificity = "" if found["specificity"] is None else f", specificity {found['specificity']:.2f}%"
    return "\n".join(
        [
            "",
            *lines,
            f"On average, that finds at least {promised} of later images that are like these.",
            f"Here it gives recall {found['recall']:.2f}%, precision {found['precision']:.2f}%{specificity} "
            f"and top-1 {found['top1']:.2f}%.",
        ]
    )
