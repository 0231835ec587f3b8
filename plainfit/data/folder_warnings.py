"""Warnings of class folders that may not hold what they seem to, each with the option that mends it."""

import glob
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import islice, pairwise
from pathlib import Path

from plainfit.errors import some
from plainfit.logs import log

MASK_WORD = re.compile(r"[-_. ]?(?<![a-z])(masks?|seg|segmentations?|gt|labels?|annotations?)(?![a-z])", re.IGNORECASE)
UNLABELLED = re.compile(r"no[ _-]?(label|class)|un(labell?ed|sorted|classified|annotated)", re.IGNORECASE)


def warn(root: str, paths: Iterable[str], labels: list[int], classes: list[str], may_be_nested: bool) -> None:
    if masks := likely_masks(zip(paths, labels, strict=True)):
        pattern, mask, photo = masks
        log(
            f"Warning: {root}: files such as {mask} look like masks or copies of others ({os.path.basename(photo)}), "
            f"and are taken as images of their class. To leave them out, add --exclude '{pattern}'"
        )
    for name in filter(UNLABELLED.fullmatch, classes):
        log(
            f"Warning: {root}: '{name}' is taken as a class. If its images are not labelled yet, add --exclude '{name}'"
        )
    if may_be_nested and (warning := nested_folders_warning(root, paths)):
        log(warning)


def likely_masks(labelled_paths: Iterable[tuple[str, int]], sample: int = 20_000) -> tuple[str, str, str] | None:
    """(a pattern for them, one of them, its photo), if many images have a namesake in their class: 1.png beside
    1.jpg, 1_mask.png, or masks/1.png."""
    namesakes = defaultdict(list)
    for path, label in islice(labelled_paths, sample):
        namesakes[label, MASK_WORD.sub("", os.path.splitext(os.path.basename(path))[0])].append(path)
    found = defaultdict(list)
    for paths in namesakes.values():
        for pair in pairwise(paths):
            for mask, photo in (pair, pair[::-1]):
                if pattern := mask_pattern(mask, photo):
                    found[pattern].append((pattern, mask, photo))
                    break
    commonest: list = max(found.values(), key=len, default=[])
    return commonest[0] if len(commonest) > len(namesakes) / 20 else None


def mask_pattern(mask: str, photo: str) -> str | None:
    (folder, name), (photo_folder, photo_name) = os.path.split(mask), os.path.split(photo)
    if (word := MASK_WORD.search(name)) and not MASK_WORD.search(photo_name):
        return f"*{word[0]}*"
    if folder != photo_folder:
        return f"{os.path.basename(folder)}/*" if MASK_WORD.search(os.path.basename(folder)) else None
    (stem, extension), (photo_stem, photo_extension) = os.path.splitext(name), os.path.splitext(photo_name)
    mask_formats = [".tif", ".tiff", ".bmp", ".png", ".gif"]  # the later, the likelier
    ranks = [mask_formats.index(e.lower()) if e.lower() in mask_formats else -1 for e in (extension, photo_extension)]
    return f"*{extension}" if stem == photo_stem and ranks[0] > ranks[1] else None


def nested_folders_warning(root: str, paths: Iterable[str]) -> str | None:
    """If the class folders hold folders of their own, those may be the classes that were meant."""
    below = defaultdict(set)
    for folder in {os.path.dirname(path) for path in paths}:
        top, *deeper = Path(os.path.relpath(folder, root)).parts
        below[top].add(folder if deeper else None)
    deep = sorted(folder for found in below.values() for folder in found if folder)
    for top, found in below.items():
        inner = {os.path.basename(folder) for folder in found if folder}
        if len(inner) >= len(below) - 1 > 1 and below.keys() - {top} <= inner:
            copy = os.path.abspath(os.path.join(root, top))
            return (
                f"Warning: {copy} holds the same class folders as the folder above it, so it seems to repeat the set. "
                f'It is taken as a class. To leave it out, add --exclude "{glob.escape(copy)}"'
            )
    if not deep or len(deep) < 1.5 * len(below):
        return None
    names = Counter(os.path.basename(folder) for folder in deep)
    finding = f"their images lie in {len(deep)} folders further down, such as {some(deep, 2)}"
    one_of_them = ""
    if len(below) > 1 and set(names.values()) == {len(below)}:
        finding = f"each holds the same folders ({some(sorted(names), 5)})"
        one_of_them = f", or take one with --data {os.path.dirname(deep[0])}"
    return (
        f"Warning: the {len(below)} top folders of {root} are taken as its classes, but {finding}. If those are the "
        f"classes, add --label-pattern '([^/]+)/[^/]+$'{one_of_them}. If they are subjects, such as patients, add "
        "--group-pattern '(.+)/'"
    )
