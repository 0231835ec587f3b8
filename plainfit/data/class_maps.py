"""Number a set by a list of classes."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from plainfit.data.image_set import Source, label_matrix
from plainfit.data.image_table import ImageTable
from plainfit.errors import UserError, abbreviate, suggestion
from plainfit.logs import log
from plainfit.names import GOOD, OTHER, loosely


def matched(location: str, names: Collection[str], classes: list[str], drop_others: bool) -> dict[str, str]:
    """The class that each name means, if any. Letter case, outer spaces and the .0 of a whole number count only where
    they tell two classes apart."""
    spellings, exact = Counter(map(loosely, classes)), set(classes)
    by_spelling = {loosely(name): name for name in classes if spellings[loosely(name)] == 1}
    meant = {name: name if name in exact else by_spelling.get(loosely(name)) for name in names}
    unknown = [name for name in names if meant[name] is None]
    if unknown and (not drop_others or len(unknown) == len(names)):
        raise UserError(
            f"{location} has classes that the model does not: {abbreviate(unknown)}. The model's are "
            f"{abbreviate(classes)}.{suggestion(unknown[0], classes)} Rename them, merge them with --amend, or pick "
            "classes with --class-map."
        )
    return {name: known for name, known in meant.items() if known is not None}


def in_classes(table: ImageTable, classes: list[str], drop_others: bool = False) -> ImageTable:
    """With several labels, `drop_others` drops labels and keeps their images."""
    for split in ("train", "val", "test"):
        rows = table.rows(split)
        names = table.classes_in(rows)
        meant = matched(table.location(split), names, classes, drop_others)
        labels = {own: tuple(meant[name] for name in own if name in meant) for own in set(table.label[rows])}
        is_kept = np.array([table.multi_label or bool(labels[own]) for own in table.label[rows]], bool)
        if unknown := [name for name in names if name not in meant]:
            lost = "the labels" if table.multi_label else f"{(~is_kept).sum()} images of"
            log(f"{table.location(split)}: class_map leaves out {lost} {abbreviate(unknown)}")
        table = table.changed(rows[is_kept], label=[labels[own] for own in table.label[rows[is_kept]]])
        table = table.without(rows[~is_kept], "its class is not in class_map")
    return replace(table, classes=classes)


def with_classes(source: Source, classes: list[str], drop_others: bool = False) -> Source:
    """A source in a model's numbers. With one label an image, `drop_others` drops the images of other classes."""
    present = np.flatnonzero(source.counts()).tolist()
    meant = matched(source.location, [source.classes[old] for old in present], classes, drop_others)
    number = {name: i for i, name in enumerate(classes)}
    new_number = np.array([number[meant[name]] if name in meant else -1 for name in source.classes], np.int64)
    if source.multi_label:
        labels = label_matrix(len(source), len(classes))
        for old in np.flatnonzero(new_number >= 0):
            labels[:, new_number[old]] |= source.labels[:, old]
        return replace(source, labels=labels, classes=classes)
    renumbered = replace(source, labels=new_number[source.labels], classes=classes)
    return renumbered if len(meant) == len(present) else renumbered.subset(np.flatnonzero(renumbered.labels >= 0))


def as_one_class(table: ImageTable, name: str, other: str = OTHER) -> ImageTable:
    """Labelled `name` and `other`, which every further class counts as."""
    for split in ("train", "val", "test"):
        rows, location = table.rows(split), table.location(split)
        classes = table.classes_in(rows)
        others = [own for own in classes if loosely(own) != loosely(name)]
        if others == classes and (alike := list(filter(GOOD.fullmatch, classes))):
            raise UserError(f"{location} has '{alike[0]}', and the model's good parts are '{name}'. Rename the class.")
        if renamed := [own for own in others if own != other]:
            log(f"{location}: counted as '{other}', since they are not '{name}': {abbreviate(renamed)}")
        table = table.changed(rows, label=[(other if own in others else name,) for (own,) in table.label[rows]])
    return replace(table, classes=[name, other], has_one_class=True)
