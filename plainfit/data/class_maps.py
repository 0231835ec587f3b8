"""Number a set by a list of classes."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from plainfit.data.image_set import Source, label_matrix
from plainfit.errors import UserError, some, suggestion
from plainfit.logs import log
from plainfit.names import GOOD, OTHER, loosely


def with_classes(
    source: Source,
    classes: list[str],
    drop_others: bool = False,
    alike: Callable[[str], str] = loosely,
    say: Callable[[str], object] = log,
) -> Source:
    """Renumber a source to `classes`, by name. Letter case, outer spaces and the .0 of a whole number count only
    where they tell two classes apart. With several labels, `drop_others` drops labels and keeps their images."""
    spellings = Counter(map(alike, classes))
    number = {alike(name): i for i, name in enumerate(classes) if spellings[alike(name)] == 1}
    number |= {name: i for i, name in enumerate(classes)}
    new_number = np.array([number.get(name, number.get(alike(name), -1)) for name in source.classes], np.int64)
    present = np.flatnonzero(source.counts())
    unknown = [source.classes[old] for old in present if new_number[old] < 0]
    if unknown and (not drop_others or len(unknown) == len(present)):
        raise UserError(
            f"{source.location} has classes that the model does not: {some(unknown)}. The model's are {some(classes)}."
            f"{suggestion(unknown[0], classes)} Rename them, merge them with --amend, or pick classes with --class-map."
        )
    if source.multi_label:
        labels = label_matrix(len(source), len(classes))
        for old in present[new_number[present] >= 0]:
            labels[:, new_number[old]] |= source.labels[:, old]
        if unknown:
            say(f"{source.location}: class_map leaves out the labels {some(unknown)}")
        return replace(source, labels=labels, classes=classes)
    labels = new_number[source.labels]
    renumbered = replace(source, labels=labels, classes=classes)
    if unknown:
        say(f"{source.location}: class_map leaves out {(labels < 0).sum()} images of {some(unknown)}")
        return renumbered.subset(np.flatnonzero(labels >= 0))
    return renumbered


def as_one_class(source: Source, name: str, other: str = OTHER) -> Source:
    """Numbered as `name` and `other`, which every further class counts as."""
    is_other = np.array([loosely(own) != loosely(name) for own in source.classes])
    if is_other.all() and (alike := list(filter(GOOD.fullmatch, source.classes))):
        raise UserError(
            f"{source.location} has '{alike[0]}', and the model's good parts are '{name}'. Rename the class."
        )
    if others := [own for own, flag in zip(source.classes, is_other, strict=True) if flag and own != other]:
        log(f"{source.location}: counted as '{other}', since they are not '{name}': {some(others)}")
    return replace(source, labels=is_other[source.labels].astype(np.int64), classes=[name, other], has_one_class=True)
