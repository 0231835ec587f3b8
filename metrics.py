"""Logits and labels to scores, and the temperature that makes the probabilities honest."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from errors import UserError, some

TEMPERATURES = [2 ** (step / 16) for step in range(-48, 49)]  # the candidates for a fit: 1/8 to 8, 4% apart
THUMBNAILS = 24
CALIBRATION_BINS = 15


class Mistake(NamedTuple):
    path: str
    label: str
    predicted: str
    probability: float
    pixels: np.ndarray | None  # kept for the most confident few


@dataclass
class Tally:
    """What one rank has seen: a few numbers for each image, from which any of `temperatures` can be judged."""

    temperatures: Sequence[float]
    columns: dict[str, list[np.ndarray]] = field(default_factory=lambda: defaultdict(list))
    skipped: dict[str, str] = field(default_factory=dict)
    worst: list[tuple[float, int, np.ndarray]] = field(default_factory=list)  # (confidence, row, pixels)

    def add(self, rows: list[int], labels: np.ndarray, logits: torch.Tensor, pixels: list[np.ndarray]) -> None:
        truth = torch.from_numpy(labels).to(logits.device)[:, None]
        top, predicted = logits.max(1)
        shifted = logits - top[:, None]  # the predicted class is now at 0
        scaled = shifted[:, None] / torch.tensor(self.temperatures, device=logits.device)[:, None]
        measured = {
            "predicted": predicted,
            "in_top5": (logits.topk(min(5, logits.shape[1])).indices == truth).any(1),
            "true_logit": shifted.gather(1, truth)[:, 0],
            "mean_logit": shifted.mean(1),
            "log_sum": shifted.logsumexp(1),
            "log_sums": scaled.logsumexp(2),
        }
        batch = {name: values.cpu().numpy() for name, values in measured.items()} | {"row": np.array(rows)}
        for name, values in batch.items():
            self.columns[name].append(values)
        wrong = np.flatnonzero(batch["predicted"] != labels)
        found = [(-float(batch["log_sum"][i]), rows[i], pixels[i]) for i in wrong]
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

    def headline(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("loss", "top1", "top5", "balanced_accuracy", "macro_f1", "ece")}

    def confusion(self) -> list[list[int]]:
        matrix = [[0] * len(self.classes) for _ in self.classes]
        for (true, predicted), count in self.pairs.items():
            matrix[true][predicted] = count
        return matrix

    def as_json(self) -> dict[str, Any]:
        rest = {key: getattr(self, key) for key in ("ece_uncalibrated", "temperature", "per_class", "classes")}
        return {
            "count": self.count,
            "skipped": list(self.skipped),
            **self.headline(),
            **rest,
            "confusion": self.confusion(),
        }


def combine(tallies: list[Tally], names: Any, all_labels: np.ndarray, classes: list[str]) -> Scores:
    """All ranks' tallies to scores, at the best of their temperatures. The loss is always at temperature 1."""
    skipped = {name: reason for tally in tallies for name, reason in tally.skipped.items()}
    if not any(tally.columns for tally in tallies):
        raise UserError(f"no image could be read: {some((f'{name} ({why})' for name, why in skipped.items()), 3)}")
    seen = {
        name: np.concatenate([part for tally in tallies for part in tally.columns.get(name, [])])
        for name in next(tally.columns for tally in tallies if tally.columns)
    }
    labels, predicted = all_labels[seen["row"]], seen["predicted"]
    right = predicted == labels
    best = best_temperature(seen, np.array(tallies[0].temperatures))
    confidence = np.exp(-seen["log_sums"][:, best].astype(np.float64))

    support, claimed, hits = (np.bincount(x, minlength=len(classes)) for x in (labels, predicted, labels[right]))
    precision, recall = 100 * hits / np.maximum(claimed, 1), 100 * hits / np.maximum(support, 1)
    f1 = 200 * hits / np.maximum(support + claimed, 1)
    table = zip(precision.tolist(), recall.tolist(), f1.tolist(), support.tolist(), strict=True)
    pictures = {row: pixels for tally in tallies for _, row, pixels in tally.worst}
    wrong = sorted(np.flatnonzero(~right), key=lambda i: -confidence[i])
    return Scores(
        classes=classes,
        count=len(labels),
        skipped=skipped,
        loss=float(np.mean(seen["log_sum"] - seen["true_logit"], dtype=np.float64)),
        top1=100 * int(right.sum()) / len(labels),
        top5=100 * int(seen["in_top5"].sum()) / len(labels) if len(classes) > 5 else None,
        balanced_accuracy=float(recall[support > 0].mean()),
        macro_f1=float(f1[support > 0].mean()),
        per_class={
            name: dict(zip(("precision", "recall", "f1", "support"), row, strict=True))
            for name, row in zip(classes, table, strict=True)
        },
        pairs=Counter(zip(labels.tolist(), predicted.tolist(), strict=True)),
        temperature=tallies[0].temperatures[best],
        ece=calibration_error(confidence, right),
        ece_uncalibrated=calibration_error(np.exp(-seen["log_sum"]), right),
        coverage=coverage(confidence, right),
        mistakes=[
            Mistake(names[row], classes[labels[i]], classes[predicted[i]], float(confidence[i]), pictures.get(row))
            for i, row in zip(wrong, seen["row"][wrong].tolist(), strict=True)
        ],
    )


def best_temperature(seen: dict[str, np.ndarray], temperatures: np.ndarray) -> int:
    """Which temperature has the least cross-entropy. As in Platt scaling, n images can only support a certainty of
    about (n + 1) / (n + 2); without that, a set with no mistakes would drive the temperature to zero."""
    doubt = 2 / (len(seen["row"]) + 2)
    target_logit = (1 - doubt) * seen["true_logit"].mean(dtype=np.float64) + doubt * seen["mean_logit"].mean()
    return int(np.argmin(seen["log_sums"].mean(axis=0, dtype=np.float64) - target_logit / temperatures))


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


def interval(percent: float, count: int) -> tuple[float, float]:
    """Wilson's 95% interval of an accuracy."""
    share, z = percent / 100, 1.959964
    centre, spread = share + z * z / (2 * count), z * math.sqrt(share * (1 - share) / count + z * z / (4 * count**2))
    return 100 * (centre - spread) / (1 + z * z / count), 100 * (centre + spread) / (1 + z * z / count)
