"""Which patient, video or the like each image shows, as far as a column or its path says so."""

import os
import re
from collections import defaultdict
from collections.abc import Callable
from functools import cache

import numpy as np

from plainfit.data.image_table import USED, ImageTable
from plainfit.imaging.folders import path_below
from plainfit.logs import log
from plainfit.names import SPLIT_NAMES, SUBJECTS, loosely, subject_name, without_numbers
from plainfit.options import Config
from plainfit.tables.table_labels import FEWEST_SUBJECTS, are_ids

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
    below, words = below_part(table, cfg), " ".join(map(loosely, table.classes))
    named = [row for row in rows.tolist() if PLAIN_ID.search(table.path[row].lower())]
    paths = [below(table.path[row]).lower() for row in named]
    stems = [os.path.splitext(path.rpartition("/")[2])[0] for path in paths]
    # case1.jpg and case2.jpg only count the files, and person_3.jpg may be named for its class.
    ids_alone = {found[1] for stem in stems if (found := PLAIN_ID.fullmatch(stem))}
    ids_and_more = {found[1] for stem in stems for found in PLAIN_ID.finditer(stem) if found[0] != stem}
    no_ids = (ids_alone - ids_and_more) | {word for word in SUBJECTS if word in words}
    return with_borne_out(table.changed(named, subject=[id_in(path, no_ids) for path in paths]))[0]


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
