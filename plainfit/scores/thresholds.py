"""What a threshold catches and what it costs, and one for --target-recall that keeps its word on later images.

A later image of the class is as likely to rank anywhere among n earlier ones. So it falls below the k-th lowest of
their probabilities with the chance k / (n + 1), whatever the model. Only that much can be promised.
"""

import math
from fractions import Fraction
from typing import Any

import numpy as np

from plainfit.errors import UserError, quoted
from plainfit.scores.answers import good_class_among
from plainfit.scores.metrics import Scores, class_table

MARGIN = 6e-3  # of a threshold; TF32 moves a probability by up to 5e-3 of its value


def recall_promise(probabilities: np.ndarray, target: float, classes: int) -> dict[str, Any]:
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


def good_label(scores: Scores) -> int | None:
    """The class of good parts, if the set has images of one and the threshold is for finding another."""
    assert scores.watched is not None
    good = good_class_among(scores.classes, scores.good_class)
    if not good or not scores.per_class[good]["support"]:
        return None
    label = scores.classes.index(good)
    return None if label == scores.watched.label else label


def at_threshold(scores: Scores, threshold: float) -> dict[str, Any]:
    """What it gives on these images. An image below the threshold gets the likeliest other class."""
    watched, good = scores.watched, good_label(scores)
    assert watched is not None
    predicted = np.where(watched.probabilities >= np.float32(threshold), watched.label, watched.best_other)
    table = class_table(watched.labels, predicted, [None] * len(scores.classes), watched.groups)
    row = table[watched.label]
    return {
        "class": scores.classes[watched.label],
        "threshold": threshold,
        **{key: row[key] for key in ("recall", "recall_interval", "precision", "specificity")},
        "good_rejected": None if good is None else 100 - table[good]["recall"],
        "top1": 100 * float(np.mean(predicted == watched.labels)),
    }


def own_probabilities(scores: Scores) -> np.ndarray:
    """Those that the images of the watched class gave it."""
    assert scores.watched is not None
    return scores.watched.probabilities[scores.watched.labels == scores.watched.label]


def at_recall(scores: Scores, target: float) -> dict[str, Any]:
    assert scores.watched is not None
    name = scores.classes[scores.watched.label]
    if scores.exclusions.is_training_score:
        raise UserError("--target-recall needs images that the model has not trained on, and none of these is new")
    if not scores.per_class[name]["support"]:
        raise UserError(f"the set has no new image of {name}, so its recall cannot be measured")
    promise = recall_promise(own_probabilities(scores), target, len(scores.classes))
    return at_threshold(scores, promise["threshold"]) | {"target": target} | promise


def in_force(scores: Scores) -> dict[str, Any] | None:
    """The figures of the threshold that was found or given. A model of good parts has one of its own."""
    if scores.target_recall or not scores.watched:
        return scores.target_recall
    own = scores.classes[scores.watched.label]
    name, threshold = next(iter(scores.thresholds.items()), (own, 0.5))
    return at_threshold(scores, threshold if name == own else 1 - threshold)


def named(scores: Scores) -> str:
    """As --threshold takes them."""
    found = in_force(scores)
    is_given = scores.thresholds and not scores.target_recall
    pairs = scores.thresholds.items() if not found or is_given else [(found["class"], found["threshold"])]
    return ", ".join(f"{name}={threshold:g}" for name, threshold in pairs)


def false_alarms(found: dict[str, Any]) -> tuple[float | None, str]:
    """Their share in percent, and what it is a share of."""
    if found["good_rejected"] is not None:
        return found["good_rejected"], "good parts are rejected"
    share = None if found["specificity"] is None else 100 - found["specificity"]
    return share, f"the other images are taken for {found['class']}"


def in_words(found: dict[str, Any]) -> str:
    share, whole = false_alarms(found)
    cost = "no image shows its false alarms" if share is None else f"{share:.1f}% of {whole}"
    if not found["recall_interval"]:
        return f"Here {cost}. Its recall is untested, as the set has no image of {found['class']}."
    return (
        f"Here it finds {found['recall']:.1f}% of {found['class']}, and {cost}. "
        f"On later images the recall may be as low as {found['recall_interval'][0]:.0f}% (the lower end of its 95% "
        "interval)."
    )


def recall_advice(found: dict[str, Any]) -> list[str]:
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
    return [*lines, f"On average, that finds at least {promised} of later images that are like these."]


def advice(scores: Any) -> list[str]:
    """Lines for the end of evaluate.py's output; none where no threshold is at work."""
    if not (isinstance(scores, Scores) and (found := in_force(scores))):
        return []
    return [
        "",
        *(recall_advice(found) if scores.target_recall else [f"The threshold is {named(scores)}."]),
        in_words(found),
    ]
