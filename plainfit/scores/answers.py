"""A model's probabilities to its answers, with what a user may change of them: names, classes and thresholds.

This needs no torch, so a checkpoint and its ONNX file share it.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from difflib import get_close_matches
from typing import Any, Protocol, TypeVar

import numpy as np

from plainfit.errors import UnreadableImage, UserError, abbreviate, read_text
from plainfit.imaging.images import Encoded, without_stream
from plainfit.logs import log
from plainfit.names import DEFECTIVE, GOOD, loosely
from plainfit.options.arguments import class_number
from plainfit.options.options import Config
from plainfit.tables.class_lists import read_class_map


class Answering(Protocol):
    """A `Classifier` or an `ExportedModel`."""

    classes: list[str]
    descriptions: list[str] | None
    preprocess: Any
    temperature: float
    thresholds: list[float] | None  # one for each class, if an image can have several labels
    set_thresholds: dict[str, float]  # by class, those that the user has given
    good_class: str | None  # of a model of good parts, whose only other class is for all else


def label_names(model: Answering) -> list[str]:
    return model.descriptions or model.classes


def numbered_thresholds(model: Answering) -> dict[int, float]:
    return {model.classes.index(name): value for name, value in model.set_thresholds.items() if name in model.classes}


def label_to_find(model: Answering) -> int | None:
    """The class whose recall a threshold is about. Of good parts and one other class, it is the other."""
    thresholded, good = list(numbered_thresholds(model)), good_class_among(model.classes, model.good_class)
    if good and len(model.classes) == 2 and model.thresholds is None and (thresholded or model.good_class):
        return 1 - model.classes.index(good)
    return thresholded[0] if len(thresholded) == 1 else None


def good_class_among(classes: list[str], known: str | None) -> str | None:
    named = [known] if known else list(filter(GOOD.fullmatch, classes))
    return named[0] if len(named) == 1 else None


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


# What a user may change of a trained model's answers: its classes' names, which of them count, and thresholds.


Model = TypeVar("Model", bound=Any)  # a Classifier or an ExportedModel
MOST_COMPARED = 100  # new names


def as_asked(model: Model, args: Config) -> Model:
    return with_thresholds(with_class_map(model, args.class_map), getattr(args, "threshold", []))


def with_thresholds(model: Model, given: list[tuple[str, float]]) -> Model:
    if not given:
        return model
    names = {name: model.classes if name in model.classes else label_names(model) for name, _ in given}
    by_number = {class_number(name, names[name]): value for name, value in given}
    thresholds = model.thresholds and [by_number.get(label, stored) for label, stored in enumerate(model.thresholds)]
    set_thresholds = model.set_thresholds | {model.classes[label]: value for label, value in by_number.items()}
    if not thresholds and len(set_thresholds) == len(model.classes):
        raise UserError("an image that reaches no threshold needs a class without one. Drop one --threshold.")
    return replace(model, thresholds=thresholds, set_thresholds=set_thresholds)


def with_class_map(model: Model, file: str | None) -> Model:
    if not file:
        return model
    listed = read_class_map(file, [*model.classes, *label_names(model)])
    if listed == model.classes:
        return model
    name_of = dict(zip(labels_of(listed, model, file), listed, strict=True))
    if model.thresholds is None and len(name_of) < 2:
        raise UserError(f"{file} leaves one class, which would be the answer for every image. List two or more.")
    if model.thresholds is None and model.set_thresholds and len(name_of) < len(model.classes):
        raise UserError("this file's threshold was chosen among all its classes. Export it again with --class-map.")
    name_of |= {label: label_names(model)[label] for label, name in name_of.items() if name == model.classes[label]}
    if renamed := [
        f"{label_names(model)[label]} to {name}" for label, name in name_of.items() if name != label_names(model)[label]
    ]:
        log(f"{file} renames {abbreviate(renamed)}")

    class_of = {
        model.classes[label]: model.classes[label] if model.descriptions else name_of[label] for label in name_of
    }
    good = model.good_class and class_of[model.good_class]
    if good and swaps_meanings(good, *set(class_of.values()) - {good}) and good != model.good_class:
        raise UserError(
            f"{file} would call the good parts '{good}'. List the new names in this order: {abbreviate(model.classes)}"
        )
    return replace(
        model,
        good_class=good,
        kept_outputs=list(name_of),
        classes=list(class_of.values()),  # where those are ids, as ImageNet's, they stay
        descriptions=model.descriptions and list(name_of.values()),
        thresholds=model.thresholds and [model.thresholds[label] for label in name_of],
        set_thresholds={class_of[name]: value for name, value in model.set_thresholds.items() if name in class_of},
    )


def swaps_meanings(good: str, other: str) -> bool:
    return bool(DEFECTIVE.fullmatch(good) or (GOOD.fullmatch(other) and not GOOD.fullmatch(good)))


def labels_of(listed: list[str], model: Any, file: str) -> list[int]:
    """A name that the model knows means that class, wherever it stands. A new name takes the class of its line."""
    meanings = defaultdict(set)
    for label, names in enumerate(zip(model.classes, label_names(model), strict=True)):
        synonyms = names[1].split(",") if model.descriptions else []
        for name in (*names, *synonyms):
            meanings[loosely(name)].add(label)
    exact = {name: {label} for label, name in enumerate(model.classes)}
    fitting = [exact.get(name) or meanings.get(loosely(name), set()) for name in listed]
    known = {line: min(labels) for line, labels in enumerate(fitting) if len(labels) == 1}
    new = [line for line in range(len(listed)) if line not in known]
    if len(set(known.values())) < len(known):
        raise UserError(f"{file} names one class twice")
    if not new:
        return list(known.values())
    if len(listed) != len(model.classes):
        raise UserError(
            f"{file} lists {abbreviate((listed[line] for line in new), 3)}, which fits none or several of the classes "
            f"({abbreviate(label_names(model))}). To pick some classes, use those names. "
            f"To rename one, list all {len(model.classes)}."
        )

    unnamed = sorted(set(range(len(listed))) - set(known.values()))
    if len(new) > 1 and seems_reordered(listed, known, label_names(model), file):
        raise UserError(
            f"{file} seems to be in another order than the model's classes, so renaming could swap them. "
            f"List the new names in this order: {abbreviate(label_names(model))}"
        )
    by_line = known | dict(zip(new, unnamed, strict=True))
    return [by_line[line] for line in range(len(listed))]


def seems_reordered(listed: list[str], known: dict[int, int], old_names: list[str], file: str) -> bool:
    """A list that renames several classes goes by its order alone. It is refused at any sign of another order, since a
    swap would be silent: a known name on another's line, numbers that do not rise, or a name like another line's."""
    numbers = [int(number) for number in re.findall(r"(?m)^\s*(\d+)[.):]? ", read_text(file))]
    if numbers != sorted(numbers) or any(line != label for line, label in known.items()):
        return True
    renamed = {line: loosely(old) for line, old in enumerate(old_names) if line not in known}
    for line in list(renamed)[:MOST_COMPARED]:
        name = loosely(listed[line])
        held = [
            old for old in renamed.values() if old in re.findall(r"[^\W_]+", name) or (len(old) > 2 and old in name)
        ]
        good = [old for old in renamed.values() if GOOD.fullmatch(old) and GOOD.fullmatch(name)]
        alike = held or good or get_close_matches(name, renamed.values(), n=1)
        if alike and renamed[line] not in alike:
            return True
    return False
