"""Any number of labels an image: their scores and thresholds, and all else that differs from one label an image."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from timm.data.mixup import one_hot
from torch.nn import functional

from plainfit.names import JOINER
from plainfit.scores import metrics
from plainfit.scores.answers import label_to_find, numbered_thresholds
from plainfit.scores.exclusions import Exclusions
from plainfit.scores.metrics import THUMBNAILS, Mistake, Scores, Tally, operating_points, refuse_if_none_read

FEWEST_TO_FIT = 10  # images with a label; a threshold fitted on fewer is mostly noise
FOLDS = 5  # among the images that thresholds are fitted on


@dataclass
class MultiLabelTally:
    """What one rank has seen. Average precision needs every logit."""

    thresholds: list[float] | None  # None fits them
    fitted_rows: Sequence[int] = ()  # those that the given thresholds were fitted on
    set_labels: Sequence[int] = ()  # those whose thresholds the user has given
    rows: list[int] = field(default_factory=list)
    logits: list[np.ndarray] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    worst: list[tuple[float, int, np.ndarray]] = field(default_factory=list)  # (surprise, row, pixels)

    def add(self, rows: list[int], labels: np.ndarray, logits: torch.Tensor, pixels: list[np.ndarray]) -> None:
        self.rows += rows
        self.logits.append(logits.cpu().numpy())
        found = zip(surprise(self.logits[-1], labels).tolist(), rows, pixels, strict=True)
        self.worst = heapq.nlargest(2 * THUMBNAILS, [*self.worst, *found])


@dataclass
class MultiLabelScores:
    classes: list[str]
    count: int
    skipped: dict[str, str]
    loss: float
    map: float
    micro_f1: float
    macro_f1: float
    baseline_map: float  # of a model that ranks the images at random
    per_class: dict[str, dict[str, Any]]
    thresholds: list[float]
    mistakes: list[Mistake]  # most confident first; the labels of each are joined by |
    exclusions: Exclusions = field(default_factory=Exclusions)

    def headline(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("loss", "map", "micro_f1", "macro_f1")}

    def as_json(self) -> dict[str, Any]:
        rest = {key: getattr(self, key) for key in ("baseline_map", "per_class", "classes")}
        rest |= self.exclusions.as_json()
        return {"count": self.count, "skipped": list(self.skipped), **self.headline(), **rest}


def surprise(logits: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """For each image, the logit for the wrong answer on the label where that is largest."""
    return np.where(truth, -logits, logits).max(1)


def best_threshold(probabilities: np.ndarray, truth: np.ndarray, otherwise: float) -> float:
    """The one with the best F1, halfway between two images."""
    if truth.sum() < FEWEST_TO_FIT:
        return otherwise
    levels, hits, claimed = operating_points(probabilities, truth)
    best = int(np.argmax(hits / (claimed + truth.sum())))
    return float(np.append(levels, 0)[best : best + 2].mean())


def fit_thresholds(probabilities: np.ndarray, truth: np.ndarray) -> list[float]:
    """Rare labels share the threshold that suits all labels together."""
    shared = best_threshold(probabilities.ravel(), truth.ravel(), otherwise=0.5)
    return [best_threshold(*columns, otherwise=shared) for columns in zip(probabilities.T, truth.T, strict=True)]


def decided_by_the_others(probabilities: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Thresholds flatter the images that they were fitted on. So each fold is decided by those of the other folds."""
    said, fold_of = np.zeros_like(truth), np.arange(len(truth)) % FOLDS
    for is_own in (fold_of == fold for fold in range(FOLDS)):
        thresholds = fit_thresholds(probabilities[~is_own], truth[~is_own])
        said[is_own] = probabilities[is_own] >= np.array(thresholds, np.float32)
    return said


def average_precision(scores: np.ndarray, is_positive: np.ndarray) -> float | None:
    if not is_positive.any():
        return None
    _, hits, claimed = operating_points(scores, is_positive)
    return float(100 * np.sum(np.diff(hits, prepend=0) * hits / claimed) / hits[-1])


def average_precisions(logits: np.ndarray, truth: np.ndarray) -> list[float | None]:
    return [average_precision(*columns) for columns in zip(logits.T, truth.T, strict=True)]


def mean_of_known(values: list[float | None]) -> float:
    return float(np.mean([value for value in values if value is not None] or 0))


def mean_average_precision(logits: np.ndarray, truth: np.ndarray) -> float:
    return mean_of_known(average_precisions(logits, truth))


def combine_multi_label(
    tallies: list[MultiLabelTally], names: Any, all_labels: np.ndarray, classes: list[str]
) -> MultiLabelScores:
    """Means are over the labels that some image of the set has."""
    skipped = {name: reason for tally in tallies for name, reason in tally.skipped.items()}
    rows = [row for tally in tallies for row in tally.rows]
    refuse_if_none_read(len(rows), skipped)
    logits, truth = np.concatenate([part for tally in tallies for part in tally.logits]), all_labels[rows]
    probabilities = torch.from_numpy(logits).sigmoid().numpy()
    thresholds = tallies[0].thresholds or fit_thresholds(probabilities, truth)
    said = probabilities >= np.array(thresholds, np.float32)
    is_fitted = np.isin(rows, tallies[0].fitted_rows if tallies[0].thresholds else rows)
    is_set = np.isin(np.arange(len(classes)), tallies[0].set_labels)
    by_others = decided_by_the_others(probabilities[is_fitted], truth[is_fitted])
    said[is_fitted] = np.where(is_set, said[is_fitted], by_others)

    support, claimed, hits = truth.sum(0), said.sum(0), (said & truth).sum(0)
    f1, precisions = 200 * hits / np.maximum(support + claimed, 1), average_precisions(logits, truth)
    columns = {
        "precision": (100 * hits / np.maximum(claimed, 1)).tolist(),
        "recall": (100 * hits / np.maximum(support, 1)).tolist(),
        "f1": f1.tolist(),
        "support": support.tolist(),
        "average_precision": precisions,
        "threshold": thresholds,
    }
    pictures = {row: pixels for tally in tallies for _, row, pixels in tally.worst}
    confidence = torch.from_numpy(surprise(logits, truth)).sigmoid().tolist()
    wrong = sorted(np.flatnonzero((said != truth).any(1)), key=lambda i: -confidence[i])
    mistakes = []
    for i in wrong:
        labels, answer = joined(truth[i], classes), joined(said[i], classes)
        mistakes.append(Mistake(names[rows[i]], labels, answer, confidence[i], pictures.get(rows[i])))
    return MultiLabelScores(
        classes=classes,
        count=len(rows),
        skipped=skipped,
        loss=float(functional.binary_cross_entropy_with_logits(torch.tensor(logits), torch.tensor(truth).float())),
        map=mean_of_known(precisions),
        micro_f1=float(200 * hits.sum() / max(1, support.sum() + claimed.sum())),
        macro_f1=mean_of_known(f1[support > 0].tolist()),
        baseline_map=mean_of_known((100 * support[support > 0] / len(rows)).tolist()),
        per_class={name: {key: column[i] for key, column in columns.items()} for i, name in enumerate(classes)},
        thresholds=thresholds,
        mistakes=mistakes,
    )


def joined(has_label: np.ndarray, classes: list[str]) -> str:
    return "|".join(classes[label] for label in np.flatnonzero(has_label))


# What differs between one label an image and any number of them.
#
# One label: `labels` holds class numbers, and a softmax picks one. Several: `labels` is a bool matrix (images,
# classes), and each class has a sigmoid and a threshold of its own.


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


def losses_and_mistakes(logits: torch.Tensor, labels: torch.Tensor) -> np.ndarray:
    """(images, 2). With several labels an image, both are sums over the labels."""
    if labels.ndim == 2:
        losses = functional.binary_cross_entropy_with_logits(logits, labels.float(), reduction="none").sum(1)
        return np.column_stack([losses, ((logits > 0) != labels).sum(1)])
    return np.column_stack([functional.cross_entropy(logits, labels, reduction="none"), logits.argmax(1) != labels])


def quick_score(logits: torch.Tensor, labels: torch.Tensor) -> float:
    """Top-1 accuracy, or mean average precision."""
    if labels.ndim == 2:
        return mean_average_precision(logits.numpy(), labels.numpy())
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
    watched, thresholds = label_to_find(classifier) if watched is None else watched, numbered_thresholds(classifier)
    own = {
        "usual_temperature": classifier.usual_temperature,
        "thresholds": thresholds,
        "good_class": classifier.good_class,
    }
    return Tally(temperatures or [classifier.temperature], watched=watched, **own)


def combine(tallies: list, source: Any, classes: list[str]) -> AnyScores:
    given = tallies, source.names, source.labels, classes
    scores = combine_multi_label(*given) if source.multi_label else metrics.combine(*given, source.groups)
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
