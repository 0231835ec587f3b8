"""--amend: tables and class folders laid over a set, in order. The readers are those of --data, and no file is changed.

An image that is already there, by path or else by content, takes the later label, unless that is a guess of
predict.py's. Any other is added to training.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

import numpy as np

from plainfit.data import sources
from plainfit.data.image_set import file_hash
from plainfit.data.image_table import TRAIN, USED, ImageTable, Labels
from plainfit.data.sources import Exclusion
from plainfit.errors import UserError, abbreviate, doubt
from plainfit.files import lie_as_sorted
from plainfit.imaging import folders
from plainfit.logs import log
from plainfit.names import LEAVE_OUT, MISSING, NO_LABEL, SET_APART, SPLIT_NAMES, Spellings, composed, folder_names
from plainfit.options.options import Config
from plainfit.tables import label_tables

UNCHECKED = (
    "keep their labels, as the others are unchecked guesses. "
    "To use one, clear its probability, or give it in a table of paths and labels"
)
MOST_CHECKED_CLASSES = 100  # new ones, for their spelling
DATE = re.compile(r"\d+[-/. ]+[^\W\d]{3,4}\.?([-/. ]\d+)?|[^\W\d]{3,4}\.?[-/ ]\d+|\d+([-/.])\d+\2\d+")  # 19-Oct, Oct-19


class Correction(NamedTuple):
    """What an amendment says of one image."""

    path: str
    labels: Labels
    subject: str = ""
    may_be_added: bool = True
    is_guess: bool = False  # then it never replaces a label


class Amendment(NamedTuple):
    rows: list[Correction]
    renamed: dict[str, Labels]  # by class, for its images that no row names


class Finder:
    """Finds the rows of a table, and those that are being added to it, by a file's path or else by its content."""

    def __init__(self, table: ImageTable) -> None:
        self.table, self.paths = table, list(table.path)
        self.by_path: dict[str, list[int]] = defaultdict(list)
        self.unhashed: dict[int, list[int]] = defaultdict(list)  # by size
        self.by_content: dict[int | None, list[int]] = defaultdict(list)
        for row in table.rows(*USED).tolist():
            self.by_path[os.path.abspath(table.path[row])].append(row)
            self.unhashed[int(table.size[row])].append(row)

    def add(self, path: str) -> int:
        self.by_path[os.path.abspath(path)].append(row := len(self.paths))
        self.unhashed[os.path.getsize(path)].append(row)
        self.paths.append(path)
        return row

    def find(self, path: str) -> list[int]:
        """For content, only files of the same size are read."""
        if os.path.abspath(path) in self.by_path or not os.path.isfile(path):
            return self.by_path.get(os.path.abspath(path), [])
        for row in self.unhashed.pop(os.path.getsize(path), []):
            content = self.table.content_hash(row) if row < len(self.table) else file_hash(self.paths[row])
            self.by_content[content or 0].append(row)
        return self.by_content.get(file_hash(path), [])


def classes_of(table: ImageTable) -> list[str]:
    return [name for name in table.classes_in(table.rows(*USED)) if name != LEAVE_OUT]


def read(location: str, cfg: Config, table: ImageTable) -> Amendment:
    classes = classes_of(table)
    if not (folders.is_table(location) or os.path.isdir(location)):
        raise UserError(f"--amend: {location} is neither a table nor a folder of class folders")
    if file := location if folders.is_table(location) else sources.own_table(location, cfg):
        return from_table(file, cfg, classes)
    splits = {entry.path: SPLIT_NAMES.get(entry.name.lower()) for entry in folders.visible(location)}
    if "train" not in splits.values() or "train" in classes:
        return Amendment(from_folder(location, cfg, classes), {})
    rows = [(row, split) for part, split in splits.items() if split for row in read(part, cfg, table).rows]
    return Amendment([row._replace(may_be_added=split == "train") for row, split in rows], {})


def amended(
    table: ImageTable, cfg: Config, exclusion: Exclusion, reader: Callable[[str, Config, ImageTable], Amendment] = read
) -> ImageTable:
    if not cfg.amend:
        return table
    below, before = folders.path_below(cfg.amend), table
    for location in cfg.amend:
        amendment = reader(location, cfg, table)
        table = lay_over(table, location, amendment, cfg, lambda path: exclusion.leaves_out(path, below(path)))
    gone = np.flatnonzero([LEAVE_OUT in labels for labels in table.label])
    old_labels = [before.label[row] if row < len(before) else () for row in gone]
    table = table.changed(gone, label=old_labels).without(gone, "left out by --amend")
    for split in USED:
        if len(before.rows(split)) and not len(table.rows(split)):
            raise UserError(f"--amend leaves no image in {table.location(split)}")
    return replace(
        table, classes=table.classes_in(table.rows(TRAIN) if TRAIN in table.locations else table.rows(*USED))
    )


def from_folder(root: str, cfg: Config, classes: list[str]) -> list[Correction]:
    """Class folders may be those of predict.py --sort-into, also for a set whose labels are in its file names."""
    paths = list(folders.walk(root, Counter()))
    if cfg.label_pattern and any(Path(path).parent.parent != Path(root) for path in paths):
        pairs = [(path, folders.label_in_name(composed(path), cfg.label_pattern)) for path in paths]
    else:
        pairs = sources.class_folder_images(root, set(SET_APART) - {NO_LABEL} if cfg.multi_label else SET_APART)[0]
    if not pairs:
        raise UserError(f"--amend: {root} holds no labelled images. {sources.LAYOUT}")
    meaning = {folder: (label,) for label, folder in folder_names(classes).items()} | {NO_LABEL: ()}
    facts = zip(pairs, lie_as_sorted([Path(path) for path, _ in pairs]), strict=True)
    return [
        Correction(path, meaning.get(composed(name), (name,)), is_guess=is_guess) for (path, name), is_guess in facts
    ]


def from_table(file: str, cfg: Config, classes: list[str]) -> Amendment:
    """Beside what a table of --data may hold, a row may name a class, or be left without a label."""
    table, cfg = label_tables.open_with_fitting_options(file, cfg)
    columns, spelt = label_tables.choose_columns(table, cfg, classes).labels, Spellings(classes)
    if len(columns) == 1 and not cfg.multi_label:
        cells = table.column(columns[0])
        blank = table.take([bool(MISSING.fullmatch(cell)) and cell not in classes for cell in cells])
        if blank.rows:
            log(
                f"Warning: {file}: {len(blank.rows)} rows have no label, and are not used: line "
                f"{abbreviate(blank.lines)}"
            )
    names = table.column(table.image_at)  # a number without a slash is an image's id
    is_class = [name.endswith(("/", "\\")) or (not name.isdecimal() and spelt(name) in classes) for name in names]
    of_classes = table.take(is_class)
    old_classes = [spelt(name.rstrip("/\\")) for name in of_classes.column(table.image_at)]
    new_labels = label_tables.labels_of(of_classes, columns, cfg, classes) if old_classes else []
    renamed = dict(zip(old_classes, map(as_tuple, new_labels), strict=True))
    if not table.rows:
        return Amendment([], renamed)

    rows = [
        Correction(row.path, as_tuple(row.label), row.subject or "", row.split not in ("val", "test"), row.is_guess)
        for row in label_tables.rows_of(table, cfg, None, known=classes).rows
    ]
    return Amendment(rows, renamed)


def as_tuple(label: str | Labels) -> Labels:
    return (label,) if isinstance(label, str) else label


def lay_over(
    table: ImageTable, location: str, amendment: Amendment, cfg: Config, is_excluded: Callable[[str], bool]
) -> ImageTable:
    classes, finder = classes_of(table), Finder(table)
    spelt = Spellings(classes)
    spelt(LEAVE_OUT)  # any other spelling of it then takes this one
    given: dict[int, Correction] = {}  # by row, also for those that are added
    problems: dict[str, list[str]] = defaultdict(list)
    unmatched = []

    for correction in amendment.rows:
        path, labels = correction.path, tuple(map(spelt, correction.labels))
        rows = finder.find(path)
        if LEAVE_OUT in labels and os.path.abspath(path) not in finder.by_path:
            rows = same_photo(path, rows, finder.paths, [other for other in cfg.amend if other != location])
        if correction.is_guess and (known := [row for row in rows if row < len(table)]):
            if any(not set(labels) <= set(table.label[row]) for row in known):
                problems[UNCHECKED].append(path)
            continue
        for row in rows:
            earlier = given[row].labels if row in given else ()
            if earlier and earlier != labels and not cfg.multi_label:
                problems["are given two labels, and take the later"].append(path)
            given[row] = correction._replace(labels=earlier + labels if cfg.multi_label else labels)
        if rows or (LEAVE_OUT in labels and os.path.isfile(path)):
            continue
        if not (os.path.isfile(path) or correction.is_guess):
            unmatched.append(path)
        elif not (os.path.isfile(path) and correction.may_be_added and TRAIN in table.locations):
            problems["fit no image of this run, and are not used"].append(path)
        elif not is_excluded(path):
            given[finder.add(path)] = correction._replace(labels=labels)

    renamed = {old: tuple(map(spelt, new)) for old, new in amendment.renamed.items()}
    unmatched += [f"{old}/" for old in renamed if old not in classes and TRAIN in table.locations]
    if unmatched:
        doubt(
            f"--amend: {len(unmatched)} rows of {location} name no image: {abbreviate(unmatched)}. Mend or delete them."
        )
    result = with_added(with_renamed(table, renamed), finder.paths[len(table) :], given, cfg)
    labels_given, are_guesses = (
        [own.labels for own in given.values()],
        np.array([own.is_guess for own in given.values()], bool),
    )
    result = result.changed(list(given), label=labels_given, is_guess=are_guesses, is_confirmed=~are_guesses)
    result.is_corrected |= not all(correction.is_guess for correction in amendment.rows)
    log_changes(location, table, result)
    for problem, paths in problems.items():
        log(f"Warning: {location}: {len(paths)} images {problem}: {abbreviate(paths)}")
    return result


def same_photo(path: str, equal_rows: list[int], paths: list[str], amendments: list[str]) -> list[int]:
    """For a file that is to be left out, and is known only by its content. To leave a copy out keeps the original."""
    if any(Path(path).absolute().is_relative_to(Path(folder).absolute()) for folder in amendments):
        return []
    named_alike = [row for row in equal_rows if os.path.basename(paths[row]) == os.path.basename(path)]
    return named_alike[:1] if len(equal_rows) > 1 and named_alike else equal_rows


def with_renamed(table: ImageTable, renamed: dict[str, Labels]) -> ImageTable:
    rows = table.rows(*USED)
    labels = {own: tuple(new for old in own for new in renamed.get(old, (old,))) for own in set(table.label[rows])}
    new_names = {old: new[0] for old, new in renamed.items() if len(new) == 1 and new != (LEAVE_OUT,)}
    merged = new_names | {old: new_names.get(name, name) for old, name in table.merged.items()}
    return replace(table.changed(rows, label=[labels[own] for own in table.label[rows]]), merged=merged)


def with_added(table: ImageTable, paths: list[str], given: dict[int, Correction], cfg: Config) -> ImageTable:
    if paths and table.store[table.rows(TRAIN)[0]] is not None:
        raise UserError(f"--amend cannot add files, such as {paths[0]}, to {table.location(TRAIN)}")
    known = set(table.subject)
    subjects = [subject_of(path, given[row].subject, cfg, known) for row, path in enumerate(paths, len(table))]
    columns = {"split": TRAIN, "subject": subjects, "is_added": True, "note": "added by --amend"}
    return table.followed_by(ImageTable.of(paths, [()] * len(paths), **columns))


def subject_of(path: str, in_table: str, cfg: Config, known: set[str]) -> str:
    """The pattern is made for paths below the data, and an added image may lie at any depth. So each end of its path
    is tried, for a group that the set has. Otherwise it is a new one."""
    if not cfg.group_pattern:
        return in_table
    parts = Path(path).absolute().parts
    ends = [folders.path_below(cfg.amend)(path), *("/".join(parts[first:]) for first in range(1, len(parts)))]
    found = list(filter(None, (sources.subject_in(composed(end), cfg.group_pattern) for end in ends)))
    return next((subject for subject in found if subject in known), found[0] if found else "")


def log_changes(location: str, before: ImageTable, after: ImageTable) -> None:
    changed = [row for row in before.rows(*USED) if set(before.label[row]) != set(after.label[row])]
    left_out, added = sum(LEAVE_OUT in after.label[row] for row in changed), after.subject[len(before) :]
    facts = f"{len(changed) - left_out} relabelled, {len(added)} added, {left_out} left out"
    if scored := sum(before.split[row] != TRAIN for row in changed):
        facts += f"; {scored} of the changes are in the validation or test part"
    old_classes = classes_of(before)
    new_classes = sorted(set(classes_of(after)) - set(old_classes))
    log(f"Amended by {location}: {facts}" + (f"; new classes: {abbreviate(new_classes)}" if new_classes else ""))
    if any(before.subject) and (alone := (added == "").sum()):
        log(f"Warning: {alone} added images name no group, so each is taken for one of its own")

    sizes = after.class_sizes(after.rows(*USED))
    for name in new_classes[:MOST_CHECKED_CLASSES]:
        if meant := respellings(name, old_classes):
            log(
                f"Warning: the new class '{name}' may be a slip, or a spreadsheet's spelling, for "
                f"{abbreviate(meant, 3)}"
            )
    if single := [name for name in new_classes if sizes[name] == 1]:
        log(f"Warning: these new classes have a single image. Check their spelling: {abbreviate(single)}")


def respellings(name: str, classes: list[str]) -> list[str]:
    """The classes that may have become `name`. A spreadsheet turns 0.50 into 0.5, and 10-19 into Oct-19."""
    if (value := as_number(name)) is not None:
        return [known for known in classes if as_number(known) == value]
    if DATE.fullmatch(name):
        digits = {int(number) for number in re.findall(r"\d+", name)}
        return [known for known in classes if digits.intersection(map(int, re.findall(r"\d+", known)))]
    return get_close_matches(name, classes, cutoff=0.85)


def as_number(name: str) -> float | None:
    with suppress(ValueError):
        return float(name.replace(",", ".").removesuffix("%")) / (100 if name.endswith("%") else 1)
    return None
