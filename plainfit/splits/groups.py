"""Decide which images belong together. Evidence is of two kinds.

Proof keeps a group whole in a split that is cut, and takes a scored image out of the score. A guess keeps a group
whole unless that would skew the split, and otherwise only adds a second figure.
"""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np

from plainfit.data.image_set import label_array
from plainfit.data.image_table import ImageTable, numbers_of
from plainfit.errors import abbreviate
from plainfit.logs import log
from plainfit.options import Config, guesses_groups
from plainfit.scores import label_kinds
from plainfit.similarity.search import Links, Similar, components, sharing
from plainfit.splits import subjects

MOST_JOINED = 2  # subjects; a picture that more of them share is a blank or a placeholder, and joins none
LARGEST_GUESS = 0.4  # of a class. Holding out a larger group, or never holding it out, would skew the split.


class Evidence(NamedTuple):
    name: str
    keys: np.ndarray  # for each row of the table; equal for those that belong together
    is_proof: bool
    is_picture: bool = False  # the same picture, rather than the same subject


def evidence_of(table: ImageTable, labels: np.ndarray, similar: Similar, cfg: Config) -> list[Evidence]:
    """The strongest first. A look-alike with another label gives nothing away: to remember it gives a wrong answer."""
    label_numbers = numbers_of(map(frozenset, (own or () for own in labels)))

    def keys_of(values: Iterable[Hashable]) -> np.ndarray:
        return numbers_of(value or row for row, value in enumerate(values))

    def within_labels(keys: np.ndarray) -> np.ndarray:
        return keys * (label_numbers.max() + 1) + label_numbers

    def linked(links: Links) -> np.ndarray:
        return within_labels(components(links, len(table)))

    evidence = [
        Evidence("identical files", components(similar.identical, len(table)), is_proof=True, is_picture=True),
        Evidence("copies", linked(similar.copies), is_proof=True, is_picture=True),
        Evidence(kinds_of_subject(table), keys_of(table.subject), is_proof=True),
    ]
    lookalikes = [Evidence("look-alikes", linked(similar.copies + similar.lookalikes), is_proof=False, is_picture=True)]
    if not guesses_groups(cfg):
        return evidence + lookalikes
    evidence.append(
        Evidence("Roboflow's names", within_labels(keys_of(subjects.roboflow_photos(table))), is_proof=True)
    )
    if not any(table.subject):
        evidence.append(Evidence("numbered folders", keys_of(subjects.numbered_folders(table, cfg)), is_proof=False))
    shots = linked(similar.copies + similar.lookalikes + similar.series)
    return [*evidence, *lookalikes, Evidence("series", shots, is_proof=False)]


def kinds_of_subject(table: ImageTable) -> str:
    return abbreviate(sorted({f"{subject.partition(' ')[0]}s" for subject in set(table.subject) if subject}))


def links_of(keys: np.ndarray) -> Links:
    _, numbers, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    rows = np.flatnonzero(sizes[numbers] > 1)
    return sharing(zip(keys[rows].tolist(), rows.tolist(), strict=True))


def strata_of(labels: np.ndarray, multi_label: bool) -> np.ndarray:
    return label_kinds.strata(label_array(labels, sorted({name for own in set(labels) for name in own}), multi_label))


def grouped(table: ImageTable, rows: np.ndarray, labels: np.ndarray, similar: Similar, cfg: Config) -> ImageTable:
    """Fills in the `group` of these rows, and its `note`."""
    evidence = evidence_of(table, labels, similar, cfg)
    # Copies stay together under any labels, since a later --amend may make those agree.
    evidence[1] = evidence[1]._replace(keys=components(similar.copies, len(table)))
    strata, subject = strata_of(labels[rows], table.multi_label), table.subject[rows]
    class_sizes = np.bincount(strata)

    def skews(group: list[int]) -> bool:
        stratum, count = Counter(strata[group].tolist()).most_common(1)[0]
        return bool(count > max(2, LARGEST_GUESS * class_sizes[stratum]))

    groups, reasons = np.arange(len(rows)), np.full(len(rows), "", object)
    # Good parts that look alike are what such a model must learn, so there a guess plays no part.
    for name, keys, is_proof, is_picture in (each for each in evidence if each.is_proof or not table.has_one_class):
        links = links_of(keys[rows])
        links = [link for link in links if not (is_picture and len(set(subject[link]) - {""}) > MOST_JOINED)]
        merged = components(links_of(groups) + links, len(rows))
        for group in [] if is_proof else filter(skews, links_of(merged)):
            merged[group] = groups[group]
        has_grown = np.bincount(merged)[merged] > np.bincount(groups)[groups]
        reasons[has_grown] = [f"{reason}, {name}" if reason else name for reason in reasons[has_grown]]
        groups = merged

    names, notes = subject.copy(), np.where(subject != "", kinds_of_subject(table), "").astype(object)
    for number, group in enumerate(links_of(groups), 1):
        names[group] = min(filter(None, subject[group]), default=f"set {number}")
        notes[group] = ", ".join(dict.fromkeys(name for own in reasons[group] for name in own.split(", ")))
    notes = np.where(table.is_added[rows], table.note[rows], notes)
    return table.changed(rows, group=names, note=notes)


def describe(table: ImageTable, rows: np.ndarray) -> None:
    sizes = [size for name, size in Counter(table.group[rows]).items() if name and size > 1]
    if sizes:
        reasons = dict.fromkeys(name for note in set(table.note[rows]) if note for name in note.split(", "))
        log(
            f"{sum(sizes)} images stay together in {len(sizes)} group{'s' * (len(sizes) > 1)} of up to {max(sizes)}, "
            f"by {abbreviate(sorted(reasons))}. images.csv lists them."
        )
