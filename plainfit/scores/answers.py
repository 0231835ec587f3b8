"""A model's probabilities to its answers. This needs no torch, so a checkpoint and its ONNX file share it."""

import os
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from plainfit.errors import UnreadableImage
from plainfit.imaging.images import Encoded, without_stream


class Answering(Protocol):
    """A `Classifier` or an `ExportedModel`."""

    classes: list[str]
    descriptions: list[str] | None
    temperature: float
    thresholds: list[float] | None  # one for each class, if an image can have several labels
    set_thresholds: dict[str, float]  # by class, those that the user has given


def label_names(model: Answering) -> list[str]:
    return model.descriptions or model.classes


def numbered_thresholds(model: Answering) -> dict[int, float]:
    return {model.classes.index(name): value for name, value in model.set_thresholds.items() if name in model.classes}


def calibrated(logits: np.ndarray, model: Answering) -> np.ndarray:
    scaled = logits / np.float32(model.temperature)
    if model.thresholds is not None:
        return np.exp(-np.logaddexp(0, -scaled))  # the sigmoid, without an overflow
    weights = np.exp(scaled - scaled.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


def ranked_labels(probabilities: np.ndarray, topk: int, thresholds: dict[int, float]) -> np.ndarray:
    """By probability; but a class with a threshold comes first if it reaches that, and otherwise never first."""
    claim = probabilities.astype(np.float64)
    for label, threshold in thresholds.items():
        claim[:, label] += np.where(probabilities[:, label] >= np.float32(threshold), 2, -2)
    first = claim.argmax(1)[:, None]
    if topk == 1:
        return first
    is_first = np.arange(probabilities.shape[1]) == first
    return np.argsort(np.where(is_first, -2, -probabilities), axis=1, kind="stable")[:, :topk]


def decided(probabilities: np.ndarray, model: Answering) -> np.ndarray:
    """A class number for each image, or a row of flags."""
    if model.thresholds is None:
        return ranked_labels(probabilities, 1, numbered_thresholds(model))[:, 0]
    return probabilities >= np.array(model.thresholds, np.float32)


def answers(probabilities: np.ndarray, model: Answering) -> list[tuple[Any, Any]]:
    """(label, probability) for each image; with several labels, (labels, probabilities), the likeliest first."""
    names = label_names(model)
    found: list[tuple[Any, Any]] = []
    for row, decision in zip(probabilities, decided(probabilities, model), strict=True):
        if model.thresholds is None:
            found.append((names[decision], float(row[decision])))
        else:
            labels = [label for label in np.argsort(-row, kind="stable").tolist() if decision[label]]
            found.append(([names[label] for label in labels], row[labels].tolist()))
    return found


def listed_images(images: Sequence[Encoded]) -> list:
    """What a Python caller gives as a list, with open files read."""
    is_one_array = isinstance(images, np.ndarray) and images.ndim in (2, 3) and np.atleast_3d(images).shape[2] <= 4
    if isinstance(images, str | bytes) or hasattr(images, "read") or is_one_array or not isinstance(images, Iterable):
        raise TypeError(f"expected a list of images, not one {type(images).__name__}")
    return list(map(without_stream, images))


def refuse_unreadable(images: list, errors: dict[int, str]) -> None:
    """To a Python caller, that is an exception."""
    for index, reason in errors.items():
        name = f" ({images[index]})" if isinstance(images[index], str | os.PathLike) else ""
        raise UnreadableImage(f"item {index} of the list{name}: {reason}" if len(images) > 1 else reason)
