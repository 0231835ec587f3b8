"""Scores that need no threshold: how well a probability ranks a class's images above the others."""

from dataclasses import dataclass, field

import numpy as np
import torch

EXACT_LIMIT = 2**22  # images x classes; beyond this, probabilities are counted in bins instead of kept
MOST_BINS = 4096
CURVE_POINTS = 200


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


def average_precision(scores: np.ndarray, is_positive: np.ndarray) -> float | None:
    if not is_positive.any():
        return None
    _, hits, claimed = operating_points(scores, is_positive)
    return float(100 * np.sum(np.diff(hits, prepend=0) * hits / claimed) / hits[-1])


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
        if self.held > EXACT_LIMIT and logits.shape[1] > 2:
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
            classes = np.arange(logits.shape[1])
            if self.bins is None:
                self.bins = np.zeros((2, len(classes), min(MOST_BINS, EXACT_LIMIT // len(classes))), np.int32)
            logs = log_probabilities(logits, self.binning_temperature).clip(max=-1e-300)
            odds = logs - np.log(-np.expm1(logs))
            # Between 0 and 1. Bins that are even in the probability would lump all unlikely classes together.
            place = (1 + odds / (np.abs(odds) + 8)) / 2
            bin_of = (place * self.bins.shape[2]).astype(int).clip(max=self.bins.shape[2] - 1)
            cells = np.ravel_multi_index(((labels[:, None] == classes).astype(int), classes, bin_of), self.bins.shape)
            np.add.at(self.bins.reshape(-1), cells.reshape(-1), np.int32(1))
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
