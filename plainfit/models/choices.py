"""What a user may change of a trained model's answers: its classes' names, which of them count, and thresholds."""

import re
from collections import defaultdict
from dataclasses import replace
from difflib import get_close_matches
from typing import Any, TypeVar

from plainfit.arguments import class_number
from plainfit.errors import UserError, abbreviate, read_text
from plainfit.logs import log
from plainfit.names import GOOD, loosely
from plainfit.options import Config
from plainfit.scores.answers import label_names
from plainfit.tables.class_lists import read_class_map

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
    return replace(
        model,
        kept_outputs=list(name_of),
        classes=list(class_of.values()),  # where those are ids, as ImageNet's, they stay
        descriptions=model.descriptions and list(name_of.values()),
        thresholds=model.thresholds and [model.thresholds[label] for label in name_of],
        set_thresholds={class_of[name]: value for name, value in model.set_thresholds.items() if name in class_of},
    )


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
