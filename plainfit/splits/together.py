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
from plainfit.names import SUBJECT, loosely, without_numbers
from plainfit.options import Config, guesses_groups
from plainfit.splits import near_copies
from plainfit.splits.survey import Survey

MOST_JOINED = 2  # groups; a picture that more of them share is a blank or a placeholder, and joins none
FEWEST_NUMBERED = 3  # folders whose names differ only in their numbers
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
            Clue("Roboflow's file names", sharing(roboflow_photos(train)), Trust.GUESS),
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


def roboflow_photos(train: Source) -> Iterator[Hashable]:
    """Roboflow makes versions of training photos only."""
    for row, name in enumerate(train.names):
        found = ROBOFLOW_PHOTO.match(os.path.basename(name))
        yield (found[1], train.label_names(row)) if found else None


def numbered_folders(parts: list[Source]) -> Clue:
    """Folders such as ill/patient7 hold one subject each, while dog/beagle is a subclass."""
    classes = set(map(loosely, parts[0].classes))
    folders = [folder for part in parts for folder in folders_below_class(part, classes)]
    stems = Counter(without_numbers(name) for name in {name for names in set(folders) for name in names})

    def subject_of(names: tuple[str, ...]) -> tuple[str, ...] | None:
        numbered = (depth for depth, name in enumerate(names, 1) if stems[without_numbers(name)] >= FEWEST_NUMBERED)
        return names[: next(numbered, 0)] or None

    subjects = {names: subject_of(names) for names in set(folders)}
    example = min(filter(None, subjects.values()), default=("",))[-1]
    trust = Trust.NAMED if SUBJECT.fullmatch(re.sub(r"[\W\d_]", "", example)) else Trust.GUESS
    return Clue(f"folders such as {example}/", sharing(map(subjects.get, folders)), trust)


def folders_below_class(part: Source, classes: set[str]) -> Iterator[tuple[str, ...]]:
    below = path_below([part.location])

    @cache
    def of_folder(folder: str) -> tuple[str, ...]:
        names = [loosely(name) for name in below(os.path.join(folder, "image")).split("/")[:-1]]
        return next((tuple(names[depth:]) for depth, name in enumerate(names, 1) if name in classes), ())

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
