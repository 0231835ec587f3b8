"""Logits and labels to scores, and the temperature that makes probabilities honest."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from plainfit.errors import UserError, abbreviate
from plainfit.scores.answers import ranked_labels
from plainfit.scores.exclusions import Exclusions

TEMPERATURES = [2 ** (step / 16) for step in range(-48, 49)]  # the candidates for a fit: 1/8 to 8, 4% apart
USUAL_SPREAD = 0.15  # of the best temperature's log, among sets with one recipe
THUMBNAILS = 24
CALIBRATION_BINS = 15
MOST_DENSE_CLASSES = 2000  # with more, the confusions are written as a list of the pairs that occur
SCRATCH_NUMBERS = 2**18  # scaled logits at a time
MOST_EXACT_CLASSES = 64  # with more, temperatures are compared on a histogram of each image's logits
GAP_BINS, BINS_A_ROOT = 768, 48  # that histogram is even in the square root of a logit's gap to the highest
EXACT_LIMIT = 2**22  # images x classes; beyond this, probabilities are counted in bins instead of kept
MOST_BINS = 1024
CURVE_POINTS = 200


class Mistake(NamedTuple):
    path: str
    label: str
    predicted: str
    probability: float
    pixels: np.ndarray | None  # kept for the most confident few


class Watched(NamedTuple):
    """What any threshold for one class would answer."""

    label: int
    probabilities: np.ndarray  # of that class, by image, as are the others
    best_other: np.ndarray
    labels: np.ndarray
    groups: np.ndarray | None


def log_sums(shifted: torch.Tensor, temperatures: tuple[float, ...]) -> torch.Tensor:
    """The log of the softmax's denominator, for each image and temperature. A row's highest logit is 0."""
    if shifted.shape[1] <= MOST_EXACT_CLASSES or len(temperatures) == 1:
        at_once = max(1, SCRATCH_NUMBERS // shifted.numel())
        chunks = torch.tensor(temperatures).split(at_once)
        return torch.cat([(shifted[:, None] / chunk[:, None]).logsumexp(2) for chunk in chunks], dim=1)
    bins = shifted.neg().sqrt_().mul_(BINS_A_ROOT).add_(0.5).clamp_(max=GAP_BINS - 1).long()
    counts = torch.zeros(len(shifted), GAP_BINS).scatter_add_(1, bins, torch.ones(1).expand_as(bins))
    return (counts @ weights_of_bins(temperatures)).log()


@cache
def weights_of_bins(temperatures: tuple[float, ...]) -> torch.Tensor:
    gaps = (torch.arange(GAP_BINS) / BINS_A_ROOT) ** 2
    return (-gaps[:, None] / torch.tensor(temperatures)).clamp(min=-60).exp()  # smaller numbers are slow


@dataclass
class Tally:
    """What one rank has seen: a few numbers for each image, from which any of `temperatures` can be judged."""

    temperatures: Sequence[float]
    columns: dict[str, list[np.ndarray]] = field(default_factory=lambda: defaultdict(list))
    skipped: dict[str, str] = field(default_factory=dict)
    worst: list[tuple[float, int, np.ndarray]] = field(default_factory=list)  # (confidence, row, pixels)
    watched: int | None = None  # a class whose probability is kept, for choosing its threshold
    usual_temperature: float | None = None
    thresholds: dict[int, float] = field(default_factory=dict)  # by class; they decide the answers
    good_class: str | None = None

    def __post_init__(self) -> None:
        self.ranking = Ranking(self.temperatures[0] if len(self.temperatures) == 1 else 1.0)

    def add(self, rows: list[int], labels: np.ndarray, logits: torch.Tensor, pixels: list[np.ndarray]) -> None:
        truth = torch.from_numpy(labels).to(logits.device)[:, None]
        top, predicted = logits.max(1)
        shifted = logits - top[:, None]  # the likeliest class is now at 0
        if self.thresholds:
            probabilities = (logits / self.temperatures[0]).softmax(1).cpu().numpy()
            predicted = torch.from_numpy(ranked_labels(probabilities, 1, self.thresholds)[:, 0]).to(logits.device)
        measured = {
            "predicted": predicted,
            "predicted_logit": shifted.gather(1, predicted[:, None])[:, 0],
            "in_top5": (logits.topk(min(5, logits.shape[1]), sorted=False).indices == truth).any(1),
            "true_logit": shifted.gather(1, truth)[:, 0],
            "mean_logit": shifted.mean(1),
            "log_sum": shifted.logsumexp(1),
            "log_sums": log_sums(shifted.cpu(), tuple(self.temperatures)),
        }
        if self.watched is not None:
            measured["watched"] = (logits / self.temperatures[0]).softmax(1)[:, self.watched].clone()
            measured["best_other"] = logits.index_fill(1, truth.new_tensor([self.watched]), -math.inf).argmax(1)
        self.ranking.add(logits.cpu().numpy(), labels)
        # Copies, since small tensors that live on would pin the heap's holes: a megabyte a batch at 1,000 classes.
        batch = {name: values.cpu().numpy().copy() for name, values in measured.items()} | {"row": np.array(rows)}
        for name, values in batch.items():
            self.columns[name].append(values)
        wrong = np.flatnonzero(batch["predicted"] != labels)
        found = [(float(batch["predicted_logit"][i] - batch["log_sum"][i]), rows[i], pixels[i]) for i in wrong]
        self.worst = heapq.nlargest(2 * THUMBNAILS, self.worst + found)


@dataclass
class Scores:
    classes: list[str]
    count: int
    skipped: dict[str, str]  # path to reason
    loss: float
    top1: float
    top5: float | None
    balanced_accuracy: float
    macro_f1: float
    per_class: dict[str, dict[str, Any]]
    pairs: Counter[tuple[int, int]]  # (true, predicted): the confusion matrix without its zeros
    temperature: float
    ece: float
    ece_uncalibrated: float
    coverage: list[dict[str, float]]
    mistakes: list[Mistake]  # most confident first
    baseline_top1: float = 0.0  # of always answering the set's commonest class
    auc: float | None = None
    roc: list[list[float]] | None = None  # with two classes, for finding the second
    watched: Watched | None = None
    thresholds: dict[str, float] = field(default_factory=dict)  # those that the answers followed
    target_recall: dict[str, Any] | None = None  # what `thresholds.at_recall` found
    good_class: str | None = None  # of a model of good parts
    calibrated_loss: float | None = None  # at `temperature`
    effective_count: float | None = None  # where images come in groups
    exclusions: Exclusions = field(default_factory=Exclusions)

    def headline(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("loss", "top1", "top5", "balanced_accuracy", "macro_f1", "ece")}

    def confusion(self) -> list[list[int]]:
        matrix = [[0] * len(self.classes) for _ in self.classes]
        for (true, predicted), count in self.pairs.items():
            matrix[true][predicted] = count
        return matrix

    def confused_pairs(self) -> list[list[int]]:
        return [[true, predicted, count] for (true, predicted), count in sorted(self.pairs.items())]

    def as_json(self) -> dict[str, Any]:
        keys = ["baseline_top1", "auc", "ece_uncalibrated", "temperature", "per_class", "classes"]
        keys += [key for key in ("roc", "target_recall", "effective_count", "good_class") if getattr(self, key)]
        is_dense = len(self.classes) <= MOST_DENSE_CLASSES
        return {
            "count": self.count,
            "skipped": list(self.skipped),
            **self.headline(),
            **{key: getattr(self, key) for key in keys},
            **self.exclusions.as_json(),
            "confusion": self.confusion() if is_dense else None,
            **({} if is_dense else {"confusion_pairs": self.confused_pairs()}),
        }


def refuse_if_none_read(count: int, skipped: dict[str, str]) -> None:
    if not count:
        raise UserError(
            f"no image could be read: {abbreviate((f'{name} ({why})' for name, why in skipped.items()), 3)}"
        )


def combine(
    tallies: list[Tally], names: Any, all_labels: np.ndarray, classes: list[str], groups: np.ndarray | None = None
) -> Scores:
    """All ranks' tallies to scores, at the best of their temperatures. The loss is always at temperature 1."""
    skipped = {name: reason for tally in tallies for name, reason in tally.skipped.items()}
    refuse_if_none_read(sum(len(tally.columns) for tally in tallies), skipped)
    seen = {
        name: np.concatenate([part for tally in tallies for part in tally.columns.get(name, [])])
        for name in next(tally.columns for tally in tallies if tally.columns)
    }
    labels, predicted = all_labels[seen["row"]], seen["predicted"]
    right = predicted == labels
    best = best_temperature(seen, np.array(tallies[0].temperatures), tallies[0].usual_temperature)
    temperature, ranking = tallies[0].temperatures[best], Ranking(tallies[0].ranking.binning_temperature)
    confidence = np.exp(seen["predicted_logit"] / temperature - seen["log_sums"][:, best].astype(np.float64))

    for tally in tallies:
        ranking.absorb(tally.ranking)
    groups, watched = None if groups is None else groups[seen["row"]], tallies[0].watched
    per_class = class_table(labels, predicted, ranking.class_aucs(temperature), groups)
    present = [row for row in per_class if row["support"]]
    aucs = [row["auc"] for row in per_class if row["auc"] is not None]
    pictures = {row: pixels for tally in tallies for _, row, pixels in tally.worst}
    wrong = sorted(np.flatnonzero(~right), key=lambda i: -confidence[i])
    return Scores(
        classes=classes,
        count=len(labels),
        effective_count=None if groups is None else effective_count(right, groups),
        skipped=skipped,
        loss=float(np.mean(seen["log_sum"] - seen["true_logit"], dtype=np.float64)),
        top1=100 * int(right.sum()) / len(labels),
        top5=100 * int(seen["in_top5"].sum()) / len(labels) if len(classes) > 5 else None,
        balanced_accuracy=float(np.mean([row["recall"] for row in present])),
        macro_f1=float(np.mean([row["f1"] for row in present])),
        per_class=dict(zip(classes, per_class, strict=True)),
        pairs=Counter(zip(labels.tolist(), predicted.tolist(), strict=True)),
        temperature=temperature,
        ece=calibration_error(confidence, right),
        ece_uncalibrated=calibration_error(np.exp(seen["predicted_logit"] - seen["log_sum"]), right),
        coverage=coverage(confidence, right),
        mistakes=[
            Mistake(names[row], classes[labels[i]], classes[predicted[i]], float(confidence[i]), pictures.get(row))
            for i, row in zip(wrong, seen["row"][wrong].tolist(), strict=True)
        ],
        baseline_top1=100 * max(row["support"] for row in present) / len(labels),
        auc=float(np.mean(aucs)) if aucs else None,
        roc=roc_curve(ranking.kept(temperature)[0][:, 1], labels == 1) if len(classes) == 2 else None,
        calibrated_loss=float(np.mean(seen["log_sums"][:, best] - seen["true_logit"] / temperature, dtype=np.float64)),
        watched=None if watched is None else Watched(watched, seen["watched"], seen["best_other"], labels, groups),
        thresholds={classes[label]: threshold for label, threshold in tallies[0].thresholds.items()},
        good_class=tallies[0].good_class,
    )


def class_table(
    labels: np.ndarray, predicted: np.ndarray, aucs: Sequence[float | None], groups: np.ndarray | None = None
) -> list[dict[str, Any]]:
    """A row for each class, as one class against the rest."""
    counts = (np.bincount(x, minlength=len(aucs)).tolist() for x in (labels, predicted, labels[labels == predicted]))
    table = []
    for label, (support, claimed, hits, auc) in enumerate(zip(*counts, aucs, strict=True)):
        others, recall, independent = len(labels) - support, 100 * hits / max(support, 1), support
        if groups is not None and support:
            independent = effective_count(predicted[labels == label] == label, groups[labels == label])
        table.append(
            {
                "precision": 100 * hits / max(claimed, 1),
                "recall": recall,
                "f1": 200 * hits / max(support + claimed, 1),
                "support": support,
                "specificity": 100 * (others - (claimed - hits)) / others if others else None,
                "auc": auc,
                "recall_interval": list(interval(recall, independent)) if support else None,
            }
        )
    return table


def best_temperature(seen: dict[str, np.ndarray], temperatures: np.ndarray, usual: float | None = None) -> int:
    """Which temperature has the least cross-entropy. As in Platt scaling, n images can only support a certainty of
    about (n + 1) / (n + 2); without that, a set with no mistakes would drive the temperature to zero.
    A `usual` temperature is a prior, which counts for about a hundred images."""
    doubt = 2 / (len(seen["row"]) + 2)
    target_logit = (1 - doubt) * seen["true_logit"].mean(dtype=np.float64) + doubt * seen["mean_logit"].mean()
    losses = seen["log_sums"].mean(axis=0, dtype=np.float64) - target_logit / temperatures
    if usual:
        losses += (np.log(temperatures / usual) / USUAL_SPREAD) ** 2 / 2 / len(seen["row"])
    return int(np.argmin(losses))


def calibration_error(confidence: np.ndarray, right: np.ndarray) -> float:
    """The mean gap between confidence and accuracy over equal-width bins, in percentage points."""
    bins = np.minimum(confidence * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    return 100 * float(np.abs(np.bincount(bins, confidence - right)).sum()) / len(right)


def coverage(confidence: np.ndarray, right: np.ndarray) -> list[dict[str, float]]:
    """For rising thresholds: the share of images at or above it, and the accuracy on those."""
    kept = {percent / 100: confidence >= percent / 100 for percent in range(100)}
    return [
        {"threshold": threshold, "coverage": 100 * float(mask.mean()), "accuracy": 100 * float(right[mask].mean())}
        for threshold, mask in kept.items()
        if mask.any()
    ]


def effective_count(is_right: np.ndarray, groups: np.ndarray) -> float:
    """How many independent images would give an accuracy as sure, after Korn and Graubard."""
    _, numbers, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    images, share = len(is_right), is_right.mean()
    if len(sizes) in (1, images):
        return float(len(sizes))
    if_alike = images**2 / np.square(sizes).sum()  # if the images of a group were all right or all wrong
    variance = (
        np.square(np.bincount(numbers, is_right) - share * sizes).sum() / images**2 * len(sizes) / (len(sizes) - 1)
    )
    if not 0 < share < 1:
        return float(if_alike)
    widening = 1 + 1.21 / (len(sizes) - 1) + 1.44 / (len(sizes) - 1) ** 2  # Student's t over the normal quantile
    return float(np.clip(share * (1 - share) / max(variance, 1e-12) / widening**2, if_alike, images))


def interval_of(figures: dict[str, Any]) -> tuple[float, float]:
    """Of `top1`, from the figures of `Scores`."""
    return interval(figures["top1"], figures.get("effective_count") or figures["count"])


def interval(percent: float, count: float) -> tuple[float, float]:
    """Wilson's 95% interval of an accuracy."""
    share, z = percent / 100, 1.959964
    centre, spread = share + z * z / (2 * count), z * math.sqrt(share * (1 - share) / count + z * z / (4 * count**2))
    scale = 100 / (1 + z * z / count)
    return max(0.0, scale * (centre - spread)), min(100.0, scale * (centre + spread))


# Scores that need no threshold: how well a probability ranks a class's images above the others.


def auc(positives: np.ndarray, negatives: np.ndarray) -> float | None:
    """The share of (positive, negative) pairs that are in the right order, in percent. A tie counts half."""
    if not len(positives) or not len(negatives):
        return None
    ordered = np.sort(negatives)
    below, not_above = (np.searchsorted(ordered, positives, side).sum() for side in ("left", "right"))
    return float(50 * (below + not_above) / (len(positives) * len(negatives)))


def operating_points(scores: np.ndarray, is_positive: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each distinct score, from the highest down: (that score, the positives and the images that reach it)."""
    order = np.argsort(-scores, kind="stable")
    ends = np.flatnonzero(np.append(scores[order][1:] != scores[order][:-1], True))
    return scores[order][ends], np.cumsum(is_positive[order])[ends], ends + 1


def roc_curve(scores: np.ndarray, is_positive: np.ndarray) -> list[list[float]] | None:
    """Points of (false positive rate, recall), in percent."""
    if is_positive.all() or not is_positive.any():
        return None
    _, hits, claimed = operating_points(scores, is_positive)
    points = 100 * np.column_stack([(claimed - hits) / (~is_positive).sum(), hits / is_positive.sum()])
    kept = np.unique(np.linspace(0, len(points) - 1, CURVE_POINTS).round().astype(int))
    return [[0.0, 0.0], *points[kept].tolist()]


def log_probabilities(logits: np.ndarray, temperature: float) -> np.ndarray:
    return (torch.from_numpy(logits).double() / temperature).log_softmax(1).numpy()


@dataclass
class Ranking:
    """Collects what each class's AUC against the rest needs, in bounded memory."""

    binning_temperature: float
    batches: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)  # (logits, labels) not yet in `bins`
    held: int = 0  # numbers in `batches`
    bins: np.ndarray | None = None  # counts by (whether the image is of the class, class, probability)

    def add(self, logits: np.ndarray, labels: np.ndarray) -> None:
        self.batches.append((logits, labels))
        self.held += logits.size
        # Once there are bins, each batch goes there while it is still in the processor's cache.
        if (self.held > EXACT_LIMIT or self.bins is not None) and logits.shape[1] > 2:
            self.move_to_bins()

    def absorb(self, other: "Ranking") -> None:
        if other.bins is not None:
            self.bins = other.bins.copy() if self.bins is None else self.bins + other.bins
        for batch in other.batches:
            self.add(*batch)

    def kept(self, temperature: float) -> tuple[np.ndarray, np.ndarray]:
        """(log-probabilities, labels) of the images that are not in bins."""
        logits, labels = (np.concatenate(column) for column in zip(*self.batches, strict=True))
        return log_probabilities(logits, temperature), labels

    def move_to_bins(self) -> None:
        for logits, labels in self.batches:
            classes = logits.shape[1]
            if self.bins is None:
                self.bins = np.zeros((2, classes, min(MOST_BINS, EXACT_LIMIT // classes)), np.int32)
            bins = self.bins.shape[2]
            chances = (torch.from_numpy(logits) / self.binning_temperature).softmax(1)
            odds = chances.clamp_(1e-30, 1 - 2**-24).logit_()
            # From -1 to 1. Bins that are even in the probability would lump all unlikely classes together.
            place = odds.div_(odds.abs().add_(8))
            cells = place.add_(1).mul_(bins / 2).long().add_(bins * torch.arange(classes))
            cells[range(len(labels)), labels] += classes * bins  # the half for the images of the class
            np.add.at(self.bins.reshape(-1), cells.numpy().reshape(-1), np.int32(1))
        self.batches, self.held = [], 0

    def class_aucs(self, temperature: float) -> list[float | None]:
        if self.bins is None:
            logs, labels = self.kept(temperature)
            return [auc(column[labels == label], column[labels != label]) for label, column in enumerate(logs.T)]
        self.move_to_bins()
        negatives, positives = self.bins.astype(np.float64)
        in_order = (positives * (negatives.cumsum(1) - negatives / 2)).sum(1)
        pairs = positives.sum(1) * negatives.sum(1)
        return [float(100 * right / count) if count else None for right, count in zip(in_order, pairs, strict=True)]
