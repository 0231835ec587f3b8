"""Decide which images belong together, from all the evidence: named groups, copies, file names and series."""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from itertools import chain

import numpy as np

from plainfit.data.image_set import Source
from plainfit.data.thumbnails import Place
from plainfit.imaging.folders import path_below
from plainfit.names import SPLIT_NAMES, SUBJECT, loosely, without_numbers
from plainfit.options import Config, guesses_groups
from plainfit.splits import near_copies
from plainfit.splits.survey import Survey

MOST_JOINED = 2  # groups; a picture that more of them share is a blank or a placeholder, and joins none
FEWEST_NUMBERED, MANY_NUMBERED = 3, 20  # folders whose names differ only in their numbers
SUBJECT_FOLDER = re.compile(rf"(?:{SUBJECT.pattern})[\W_]*(?:id[\W_]*)?\d+")  # how such a name begins
LONGEST_SERIES, SERIES_SHARE = 24, 0.1  # in images, and of the set; or a chain of links could take in most of it
ROBOFLOW_PHOTO = re.compile(r"(.+)\.rf\.")  # Roboflow names the augmented versions of a photo NAME.rf.HASH.jpg


class Trust(IntEnum):
    """What happens if following a clue would starve the set."""

    HINT = 0  # it is followed only in cutting a split, and only where it does not
    GUESS = 1  # it is followed where it does not
    STRONG = 2  # leaving out so many training images stops the command
    NAMED = 3  # so does a split that cannot be cut
    CERTAIN = 4  # it is always followed


@dataclass
class Clue:
    name: str
    links: list[list[int]]  # images that belong together, numbered through all the parts
    trust: Trust
    is_picture: bool = False  # the same picture, rather than the same subject
    largest_group: float = math.inf


def clues(parts: list[Source], found: Survey, cfg: Config) -> list[Clue]:
    """The strongest first. The labels of the validation and test parts play no part."""
    train, starts = parts[0], np.cumsum([0, *map(len, parts)]).tolist()

    def numbered(groups: list[list[Place]]) -> list[list[int]]:
        return [[starts[part] + row for part, row in group] for group in groups]

    alike = near_copies.by_kind(train, found.near, found.equal)
    is_guessing = guesses_groups(cfg)
    evidence = []
    if train.groups is not None:
        keys = chain(*([None] * len(part) if part.groups is None else part.groups.tolist() for part in parts))
        name, trust = (
            (f"the column '{train.guessed_column}'", Trust.NAMED)
            if train.guessed_column
            else ("their group", Trust.CERTAIN)
        )
        evidence.append(Clue(name, sharing(keys), trust))
    elif is_guessing:
        evidence += [
            numbered_folders(parts),
            Clue("Roboflow's file names", sharing(roboflow_photos(parts)), Trust.GUESS),
        ]
    of_lookalikes = Trust.STRONG if is_guessing else Trust.GUESS
    evidence += [
        Clue("identical files", numbered(found.identical), Trust.CERTAIN, is_picture=True),
        Clue("copies", numbered(alike.copies), of_lookalikes, is_picture=True),
        Clue("near-equal frames", numbered(alike.frames), of_lookalikes, is_picture=True),
    ]
    if is_guessing:
        evidence.append(Clue("a shared view", numbered(alike.views), Trust.HINT))
    if is_guessing and not alike.is_fixed_view:
        longest = min(LONGEST_SERIES, max(4, SERIES_SHARE * len(train)))
        evidence.append(Clue("series of one subject", numbered(found.series), Trust.GUESS, largest_group=longest))
        evidence.append(Clue("likely series", numbered(found.likely_series), Trust.HINT, largest_group=longest))
    return [clue for clue in evidence if clue.links]


def sharing(keys: Iterable[Hashable]) -> list[list[int]]:
    """The numbers of the images that share a key. None is no key."""
    members = defaultdict(list)
    for number, key in enumerate(keys):
        if key is not None:
            members[key].append(number)
    return [numbers for numbers in members.values() if len(numbers) > 1]


def roboflow_photos(parts: list[Source]) -> list[Hashable]:
    """Photos of two classes may have had one name. Only the training part's labels may tell them apart."""
    matches = [ROBOFLOW_PHOTO.match(os.path.basename(name)) for part in parts for name in part.names]
    photos = [found[1] if found else None for found in matches]
    labels = defaultdict(set)
    for row, photo in enumerate(photos[: len(parts[0])]):
        labels[photo].add(parts[0].label_names(row) if photo else None)

    def key(row: int, photo: str | None) -> Hashable:
        if len(labels[photo]) < 2 or not photo:
            return photo
        return (photo, parts[0].label_names(row)) if row < len(parts[0]) else None

    return [key(row, photo) for row, photo in enumerate(photos)]


def numbered_folders(parts: list[Source]) -> Clue:
    """Folders such as ill/patient7 or patient7/ill hold one subject each, while dog/beagle is a subclass."""
    classes = set(map(loosely, parts[0].classes))
    places = [place for part in parts for place in folders_of(part)]
    distinct_places, alike = set(places), defaultdict(set)
    holders = Counter(name for place in distinct_places for name in set(place))
    for name in holders.keys() - classes:
        alike[without_numbers(name)].add(name)
    kinds = {stem: (len(names) >= MANY_NUMBERED, are_counted(names)) for stem, names in alike.items()}

    def subject_of(place: tuple[str, ...]) -> tuple[str, ...] | None:
        above: list[str] = []
        for depth, name in enumerate(place):
            if name in classes:
                above = []
            elif (named := SUBJECT_FOLDER.match(name)) and holders[name] < len(distinct_places):
                return (*above, named[0])
            else:
                are_many, is_count = kinds[without_numbers(name)]
                if are_many or (is_count and classes.intersection(place[:depth])):
                    return (*above, name)
                above.append(name)
        return None

    subjects = {place: subject_of(place) for place in distinct_places}
    distinct = set(filter(None, subjects.values()))
    example = min(distinct, default=("",))[-1]
    labelled = {(subjects[places[row]], parts[0].label_names(row)) for row in range(len(parts[0]))}
    repeats_labels = len(labelled) == len({label for _, label in labelled})  # as ImageNet's n01440764/ does
    links = sharing(map(subjects.get, places)) if len(distinct) >= FEWEST_NUMBERED and not repeats_labels else []
    return Clue(f"folders such as {example}/", links, Trust.NAMED if SUBJECT_FOLDER.match(example) else Trust.GUESS)


def are_counted(names: set[str]) -> bool:
    """As p1, p2 and p4 are, and the aircraft 737, 747 and 777 are not. Eight or more always pass."""
    numbers = [int((re.findall(r"\d+", name) or ["0"])[-1][-18:]) for name in names]
    return len(names) >= 8 or (len(names) >= FEWEST_NUMBERED and max(numbers) - min(numbers) < 3 * len(names))


def folders_of(part: Source) -> Iterator[tuple[str, ...]]:
    """For each image, the folders from the set's own down to it, without those of the splits."""
    below = path_below([part.location])

    @cache
    def of_folder(folder: str) -> tuple[str, ...]:
        names = map(loosely, below(os.path.join(folder, "image")).split("/")[:-1])
        return tuple(name for name in names if name not in SPLIT_NAMES)

    return (of_folder(os.path.dirname(name)) for name in part.names)


def groups_of(evidence: list[Clue], images: int) -> np.ndarray:
    """A number for each of the first so many `images`, which is the same for those that belong together."""
    sizes = np.ones(images, np.int64)
    parent: dict[int, int] = {}
    has_subjects = any(not clue.is_picture and clue.trust >= Trust.NAMED for clue in evidence)

    def root(number: int) -> int:
        while number in parent:
            number = parent[number]
        return number

    for clue in evidence:
        for link in clue.links:
            roots = sorted({root(number) for number in link if number < images}, key=sizes.__getitem__)
            is_placeholder = has_subjects and clue.is_picture and len(roots) > MOST_JOINED
            if len(roots) > 1 and sizes[roots].sum() <= clue.largest_group and not is_placeholder:
                sizes[roots[-1]] = sizes[roots].sum()
                parent |= dict.fromkeys(roots[:-1], roots[-1])
    groups = np.arange(images)
    groups[list(parent)] = list(map(root, parent))
    return groups
