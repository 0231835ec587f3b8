"""Decide which images belong together. Evidence is of two kinds.

Proof keeps a group whole in a split that is cut, and takes a scored image out of the score. A guess keeps a group
whole unless that would skew the split, and otherwise only adds a second figure.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from functools import cache
from typing import NamedTuple

import numpy as np

from plainfit.data.image_set import label_array
from plainfit.data.image_table import USED, ImageTable, numbers_of
from plainfit.errors import abbreviate
from plainfit.imaging.folders import path_below
from plainfit.logs import log
from plainfit.names import SPLIT_NAMES, SUBJECTS, loosely, subject_name, without_numbers
from plainfit.options.options import Config, guesses_groups
from plainfit.scores import label_kinds
from plainfit.similarity.search import Links, Similar, components, sharing
from plainfit.tables.table_columns import FEWEST_SUBJECTS, are_ids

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
    evidence.append(Evidence("Roboflow's names", within_labels(keys_of(roboflow_photos(table))), is_proof=True))
    if not any(table.subject):
        evidence.append(Evidence("numbered folders", keys_of(numbered_folders(table, cfg)), is_proof=False))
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

    standing = np.where(table.is_decided[rows], table.group[rows], "")  # the groups of an images.csv only grow
    groups = components(sharing((name, at) for at, name in enumerate(standing) if name), len(rows))
    reasons = np.full(len(rows), "", object)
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


# Which patient, video or the like each image shows, as far as a column or its path says so.


PLAIN_ID = re.compile(rf"(?<![a-z])({'|'.join(SUBJECTS)})[-_ .#]*(?:(?:id|no|nr)[-_ .#]*)?(\d+)")
PEOPLE = ("patient", "participant", "subject", "person")  # the others may be counted afresh for each of these
AMBIGUOUS = ("subject", "case", "study", "lesion", "group")  # such a column may hold kinds, as upper and lower case
FEWEST_NAMES = 10  # in such a column, if they are words and not ids
MANY_NUMBERED = 20  # folders whose names differ only in their numbers
ROBOFLOW_PHOTO = re.compile(r"(.+)\.rf\.")  # Roboflow names the augmented versions of a photo NAME.rf.HASH.jpg


def with_subjects(table: ImageTable, cfg: Config) -> ImageTable:
    """A column comes before the paths. Either counts only if the training part bears it out."""
    if cfg.group_pattern or cfg.group_column:
        return table
    table, ignored = with_borne_out(table)
    if ignored:
        log(f"Note: the column of {ignored[0]}s seems to hold kinds, not ids. To keep each whole, use --group-column")
    rows = np.flatnonzero(np.isin(table.split, USED) & (table.subject == "") & ~table.is_decided)
    below = below_part(table, cfg)
    named = [row for row in rows.tolist() if PLAIN_ID.search(table.path[row].lower())]
    paths = [below(table.path[row]).lower() for row in named]
    no_ids = counters(table.path[named], table.label[named])
    return with_borne_out(table.changed(named, subject=[id_in(path, no_ids) for path in paths]))[0]


def counters(paths: np.ndarray, labels: np.ndarray) -> set[str]:
    """The words whose numbers only count the files, as in case1.jpg, person_3_small.jpg of the class `person`, or
    phone-case-1.jpg in every class. A number that two files of a folder share is never such a count."""
    uses = defaultdict(list)
    for path, own in zip(paths, labels, strict=True):
        folder, name = os.path.split(path)
        for found in PLAIN_ID.finditer(os.path.splitext(name)[0].lower()):
            uses[found[1]].append((folder, own, found))

    def counts_files(word: str) -> bool:
        folders, classes, found = zip(*uses[word], strict=True)
        numbers = [at[2] for at in found]
        if len(set(zip(folders, numbers, strict=True))) < len(numbers):
            return False
        is_whole_name = all(at[0] == at.string for at in found)
        # Files of the class `person` may be numbered like that, but those of the class `patient` name patients.
        names_class = word != "patient" and any(word == loosely(name) for own in set(classes) for name in own)
        starts_afresh = len(set(zip(classes, numbers, strict=True))) > 1.5 * len(set(numbers))
        ends_name = all(at.end() == len(at.string) for at in found)
        return is_whole_name or names_class or (ends_name and starts_afresh and word not in PEOPLE)

    return set(filter(counts_files, uses))


def id_in(path: str, not_in_file_names: set[str]) -> str:
    name_begins = path.rfind("/") + 1
    found = [at for at in PLAIN_ID.finditer(path) if at.start() < name_begins or at[1] not in not_in_file_names]
    if not found:
        return ""
    widest = min(found, key=lambda at: SUBJECTS.index(at[1]))
    above = [] if widest[1] in PEOPLE else path[: widest.start()].split("/")[:-1]
    return "/".join([subject_name(widest[1], widest[2]), *(name for name in above if re.search(r"\d", name))])


def with_borne_out(table: ImageTable) -> tuple[ImageTable, list[str]]:
    """Without the kinds of subject that have too few values, or that say no more than the labels do, as when the
    task is to tell the subjects apart. Also gives those kinds."""
    labelled = defaultdict(set)
    rows = np.flatnonzero(table.is_first & (table.subject != ""))
    for subject, labels in set(zip(table.subject[rows], table.first_label[rows], strict=True)):
        kind, _, value = subject.partition(" ")
        labelled[kind].add((value, labels))
    kinds = {subject.partition(" ")[0] for subject in set(table.subject[table.is_decided])}
    for kind, pairs in labelled.items():
        values, labels = map(set, zip(*pairs, strict=True))
        fewest = FEWEST_NAMES if kind in AMBIGUOUS and not are_ids(values) else FEWEST_SUBJECTS
        if len(values) >= fewest and len(pairs) > len(labels):
            kinds.add(kind)
    is_void = np.array([subject.partition(" ")[0] not in kinds for subject in table.subject], bool)
    return table.changed(is_void, subject=""), sorted(labelled.keys() - kinds)


def below_part(table: ImageTable, cfg: Config) -> Callable[[str], str]:
    """The folders above a set say nothing of its images."""
    places = [place.rpartition(" (")[0] if place.endswith(" rows)") else place for place in table.locations.values()]
    places += [cfg.image_dir, *cfg.amend]
    files = [path for path in table.path[table.rows(*USED)] if os.path.isabs(path)]
    shared_folder = os.path.commonprefix(files)  # noqa: RUF071 (commonpath is ten times as slow)
    return path_below([*sorted(filter(None, places), key=len, reverse=True), shared_folder])


def roboflow_photos(table: ImageTable) -> list[str | None]:
    matches = (".rf." in path and ROBOFLOW_PHOTO.match(os.path.basename(path)) for path in table.path)
    return [found[1] if found else None for found in matches]


def numbered_folders(table: ImageTable, cfg: Config) -> list[tuple[str, ...] | None]:
    """Folders such as ill/007 may hold one subject each, while dog/beagle is a subclass."""
    below, classes, is_first = below_part(table, cfg), set(map(loosely, table.classes)), table.is_first

    @cache
    def names_down_to(folder: str) -> tuple[str, ...]:
        names = map(loosely, below(os.path.join(folder, "image")).split("/")[:-1])
        return tuple(name for name in names if name not in SPLIT_NAMES)

    places = [names_down_to(os.path.dirname(path)) for path in table.path]
    labelled = {(places[row], table.first_label[row]) for row in np.flatnonzero(is_first).tolist()}
    alike = defaultdict(set)
    for name in {name for place, _ in labelled for name in place} - classes:
        alike[without_numbers(name)].add(name)
    kinds = {stem: (len(names) >= MANY_NUMBERED, are_counted(names)) for stem, names in alike.items()}

    @cache
    def subject_of(place: tuple[str, ...]) -> tuple[str, ...] | None:
        above: list[str] = []
        for depth, name in enumerate(place):
            are_many, is_count = kinds.get(without_numbers(name), (False, False))
            if name not in classes and (are_many or (is_count and classes.intersection(place[:depth]))):
                return (*above, name)
            above = [] if name in classes else [*above, name]
        return None

    subjects = {(subject_of(place), labels) for place, labels in labelled}
    repeats_labels = len(subjects) == len({labels for _, labels in subjects})  # as ImageNet's n01440764/ does
    return [None] * len(table) if repeats_labels else list(map(subject_of, places))


def are_counted(names: set[str]) -> bool:
    """As p1, p2 and p4 are, and the aircraft 737, 747 and 777 are not. Eight or more always pass."""
    numbers = [int((re.findall(r"\d+", name) or ["0"])[-1][-18:]) for name in names]
    return len(names) >= 8 or (len(names) >= FEWEST_SUBJECTS and max(numbers) - min(numbers) < 3 * len(names))
