"""What differs between one label an image and any number of them.

One label: `labels` holds class numbers, and a softmax picks one. Several: `labels` is a bool matrix (images, classes),
and each class has a sigmoid and a threshold of its own.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from timm.data.mixup import one_hot
from torch.nn import functional

from plainfit.names import JOINER
from plainfit.scores import metrics, multi_label_metrics
from plainfit.scores.answers import numbered_thresholds
from plainfit.scores.metrics import Scores, Tally
from plainfit.scores.multi_label_metrics import MultiLabelScores, MultiLabelTally

AnyScores = Scores | MultiLabelScores


def strata(labels: np.ndarray) -> np.ndarray:
    """One number for each image, to sample by: its class, or its rarest label."""
    if labels.ndim == 1:
        return labels
    rarest_first = np.argsort(labels.sum(0), kind="stable")
    return np.column_stack([labels[:, rarest_first], np.ones(len(labels), bool)]).argmax(1)  # the last is for none


def as_text(label: Any, classes: list[str]) -> str:
    """`label` is one image's entry of `labels`."""
    if np.ndim(label):
        return JOINER.join(classes[number] for number in np.flatnonzero(label))
    return classes[label]


def class_weights(source: Any, balanced: bool) -> torch.Tensor:
    """With several labels, a class's weight is on the images that have it, and makes them count as much as the rest."""
    if not balanced:
        return torch.ones(len(source.classes))
    if source.labels.ndim == 1:
        return source.class_weights()
    return torch.tensor(np.maximum(len(source) - source.counts(), 1) / np.maximum(source.counts(), 1)).float()


def targets(labels: torch.Tensor, classes: int, smoothing: float) -> torch.Tensor:
    """The probabilities that the model should give."""
    if labels.ndim == 2:
        return labels.float() * (1 - smoothing) + smoothing / 2
    floor = smoothing / classes
    return one_hot(labels, classes, on_value=1 - smoothing + floor, off_value=floor)


def summed_loss(logits: torch.Tensor, labels: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    if labels.ndim == 2:
        return functional.binary_cross_entropy_with_logits(logits, labels.float(), pos_weight=weights, reduction="sum")
    return functional.cross_entropy(logits, labels, weights, reduction="sum")


def quick_score(logits: torch.Tensor, labels: torch.Tensor) -> float:
    """Top-1 accuracy, or mean average precision."""
    if labels.ndim == 2:
        return multi_label_metrics.mean_average_precision(logits.numpy(), labels.numpy())
    return 100 * float((logits.argmax(1) == labels).double().mean())


def probabilities(logits: torch.Tensor, multi_label: bool) -> torch.Tensor:
    return logits.sigmoid() if multi_label else logits.softmax(1)


def evidence(logits: torch.Tensor, labels: torch.Tensor, multi_label: bool) -> torch.Tensor:
    """The log-odds of each image's label: under a softmax, what speaks against its rivals speaks for it."""
    own = logits.gather(1, labels[:, None])[:, 0]
    return own if multi_label else own - logits.scatter(1, labels[:, None], -torch.inf).logsumexp(1)


def new_tally(
    classifier: Any, temperatures: Sequence[float] | None, watched: int | None = None, fitted_rows: Sequence[int] = ()
) -> Tally | MultiLabelTally:
    """Giving `temperatures` asks for a calibration: of the temperature, or of the thresholds.
    `fitted_rows` are those that the model's thresholds were fitted on."""
    if classifier.multi_label and temperatures:
        return MultiLabelTally(thresholds=None)
    if classifier.multi_label:
        return MultiLabelTally(classifier.thresholds, fitted_rows, set_labels=list(numbered_thresholds(classifier)))
    own = {"usual_temperature": classifier.usual_temperature, "thresholds": numbered_thresholds(classifier)}
    return Tally(temperatures or [classifier.temperature], watched=watched, **own)


def combine(tallies: list, source: Any, classes: list[str]) -> AnyScores:
    kind: Any = multi_label_metrics if source.multi_label else metrics
    scores = kind.combine(tallies, source.names, source.labels, classes)
    scores.exclusions.is_agreement = source.has_only_guesses
    return scores


def calibrate(classifier: Any, scores: AnyScores) -> None:
    if isinstance(scores, Scores):
        classifier.temperature = scores.temperature
    else:
        classifier.thresholds = scores.thresholds


def main_metric(headline: dict[str, Any]) -> str:
    return "map" if "map" in headline else "top1"


def in_words(headline: dict[str, Any]) -> str:
    """For a log line."""
    titles = {"top1": "top-1", "top5": "top-5", "balanced_accuracy": "balanced"}
    if "map" in headline:
        titles = {"map": "mAP", "micro_f1": "micro F1", "macro_f1": "macro F1"}
    parts = [f"{title}: {headline[key]:.2f}%" for key, title in titles.items() if headline.get(key) is not None]
    if "loss" in headline:
        parts.append(f"loss: {headline['loss']:.4f}")
    return ", ".join(parts)
