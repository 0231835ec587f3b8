"""--amend: tables and class folders laid over a set, in order. The readers are those of --data, and no file is changed.

An image that is already there, by path or else by content, takes the later label, unless that is a guess of
predict.py's. Any other is added to training.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path

from plainfit.data import sources
from plainfit.data.image_set import Source, from_files
from plainfit.errors import UserError, some
from plainfit.files import lie_as_sorted
from plainfit.imaging import folders
from plainfit.logs import log
from plainfit.names import LEAVE_OUT, MISSING, NO_LABEL, SET_APART, SPLIT_NAMES, composed, folder_names
from plainfit.options import Config, has_old_rules
from plainfit.splits import third_format
from plainfit.splits.catalogue import Amendment, Catalogue, Entry, Labels, Row, Spellings
from plainfit.tables import label_tables

UNCHECKED = (
    "keep their labels, as the others are unchecked guesses. "
    "To use one, clear its probability, or give it in a table of paths and labels"
)
MOST_CHECKED_CLASSES = 100  # new ones, for their spelling
DATE = re.compile(r"\d+[-/. ]+[^\W\d]{3,4}\.?([-/. ]\d+)?|[^\W\d]{3,4}\.?[-/ ]\d+|\d+([-/.])\d+\2\d+")  # 19-Oct, Oct-19


def amended(parts: dict[str, Source], cfg: Config, is_excluded: Callable[[str], bool]) -> dict[str, Source]:
    catalogue = Catalogue(parts)
    for location in cfg.amend:
        if has_old_rules(cfg, 4):
            amendment = third_format.read_amendment(location, cfg, catalogue)
        else:
            amendment = read(location, cfg, catalogue.classes())
        lay_over(catalogue, location, amendment, cfg, is_excluded)
    result = {name: catalogue.source(name) for name in parts}
    if "train" in parts and not has_old_rules(cfg, 4):
        result["train"].unamended = parts["train"]
    return result


def read(location: str, cfg: Config, classes: list[str]) -> Amendment:
    if not (folders.is_table(location) or os.path.isdir(location)):
        raise UserError(f"--amend: {location} is neither a table nor a folder of class folders")
    if table := location if folders.is_table(location) else sources.own_table(location, cfg):
        return from_table(table, cfg, classes)
    splits = {entry.path: SPLIT_NAMES.get(entry.name.lower()) for entry in folders.visible(location)}
    if "train" not in splits.values() or "train" in classes:
        return Amendment(from_folder(location, cfg, classes), {})
    rows = [(row, split) for part, split in splits.items() if split for row in read(part, cfg, classes).rows]
    return Amendment([row._replace(may_be_added=split == "train") for row, split in rows], {})


def from_folder(root: str, cfg: Config, classes: list[str]) -> list[Row]:
    """Class folders may be those of predict.py --sort-into, also for a set whose labels are in its file names."""
    has_class_folders = all(Path(path).parent.parent == Path(root) for path in folders.walk(root, Counter()))
    if cfg.label_pattern and not has_class_folders:
        found = sources.from_folder(root, cfg, None, training=False)
    else:
        set_apart = set(SET_APART) - {NO_LABEL} if cfg.multi_label else SET_APART
        found = from_files(root, sources.class_folder_images(root, set_apart, not has_old_rules(cfg, 5)))
    if not len(found):
        raise UserError(f"--amend: {root} holds no labelled images. {sources.LAYOUT}")
    meaning = {folder: (label,) for label, folder in folder_names(classes).items()} | {NO_LABEL: ()}
    labels = map(found.label_names, range(len(found)))
    facts = zip(found.names, labels, lie_as_sorted([*map(Path, found.names)]), strict=True)
    return [Row(path, meaning.get(label[0], label), is_guess=is_guess) for path, label, is_guess in facts]


def from_table(file: str, cfg: Config, classes: list[str]) -> Amendment:
    """Beside what a table of --data may hold, a row may name a class, or be left without a label."""
    table, cfg = label_tables.open_with_fitting_options(file, cfg)
    columns, spelt = label_tables.choose_columns(table, cfg, classes).labels, Spellings(classes)
    if len(columns) == 1 and not cfg.multi_label:
        cells = table.column(columns[0])
        blank = table.take([bool(MISSING.fullmatch(cell)) and cell not in classes for cell in cells])
        if blank.rows:
            log(f"Warning: {file}: {len(blank.rows)} rows have no label, and are not used: line {some(blank.lines)}")
    names = table.column(table.image_at)  # a number without a slash is an image's id
    is_class = [name.endswith(("/", "\\")) or (not name.isdecimal() and spelt(name) in classes) for name in names]
    of_classes = table.take(is_class)
    old_classes = [spelt(name.rstrip("/\\")) for name in of_classes.column(table.image_at)]
    new_labels = label_tables.labels_of(of_classes, columns, cfg, classes) if old_classes else []
    renamed = dict(zip(old_classes, map(as_tuple, new_labels), strict=True))
    if not table.rows:
        return Amendment([], renamed)

    rows = [
        Row(row.path, as_tuple(row.label), row.group or "", row.split not in ("val", "test"), row.is_guess)
        for row in label_tables.rows_of(table, cfg, None, known=classes).rows
    ]
    return Amendment(rows, renamed)


def as_tuple(label: str | Labels) -> Labels:
    return (label,) if isinstance(label, str) else label


def lay_over(
    catalogue: Catalogue, location: str, amendment: Amendment, cfg: Config, is_excluded: Callable[[str], bool]
) -> None:
    before, classes = {entry: entry.labels for entry in catalogue.entries}, catalogue.classes()
    spelt, groups = Spellings(classes), {entry.group for entry in before}
    is_old = has_old_rules(cfg, 5)
    if not is_old:
        spelt(LEAVE_OUT)  # any other spelling of it then takes this one
    named: set[Entry] = set()
    problems: dict[str, list[str]] = defaultdict(list)

    for row in amendment.rows:
        labels, entries = tuple(map(spelt, row.labels)), catalogue.find(row.path)
        if row.is_guess and not is_old and any(entry in before for entry in entries):
            if any(not set(labels) <= set(entry.labels) for entry in entries):
                problems[UNCHECKED].append(row.path)
            continue
        catalogue.is_checked |= not row.is_guess
        for entry in entries:
            if entry in named and not cfg.multi_label and entry.labels != labels:
                problems["are given two labels, and take the later"].append(row.path)
            entry.labels = entry.labels + labels if entry in named and cfg.multi_label else labels
        named.update(entries)
        if entries or (LEAVE_OUT in labels and os.path.isfile(row.path)):
            continue
        if not (os.path.isfile(row.path) and row.may_be_added and "train" in catalogue.parts):
            problems["fit no image of this run, and are not used"].append(row.path)
        elif not is_excluded(row.path):
            group = group_of(row, cfg, groups)
            named.add(catalogue.add(Entry("train", row.path, labels, os.path.getsize(row.path), group=group)))

    renamed = {old: tuple(map(spelt, new)) for old, new in amendment.renamed.items()}
    new_names = {old: new[0] for old, new in renamed.items() if len(new) == 1 and new != (LEAVE_OUT,)}
    catalogue.merged = new_names | {old: new_names.get(name, name) for old, name in catalogue.merged.items()}
    if absent := [old for old in renamed if old not in classes]:
        log(f"Note: {location} renames classes that this set lacks: {some(absent)}")
    for entry in before.keys() - named:
        entry.labels = tuple(label for old in entry.labels for label in renamed.get(old, (old,)))
    log_changes(location, catalogue, before, classes)
    for problem, paths in problems.items():
        log(f"Warning: {location}: {len(paths)} images {problem}: {some(paths)}")


def group_of(row: Row, cfg: Config, known: set[int | None]) -> int | None:
    """The pattern is made for paths below the data, and an added image may lie at any depth. So each end of its path
    is tried, for a group that the set has. Otherwise it is a new one."""
    names = [row.group] if row.group and not MISSING.fullmatch(row.group) else []
    if cfg.group_pattern:
        parts = Path(row.path).absolute().parts
        ends = [folders.path_below(cfg.amend)(row.path), *("/".join(parts[first:]) for first in range(1, len(parts)))]
        names = [found[1] for end in ends if (found := re.search(cfg.group_pattern, composed(end))) and found[1]]
    numbers = list(map(sources.group_number, names))
    return next((number for number in numbers if number in known), numbers[0] if numbers else None)


def log_changes(location: str, catalogue: Catalogue, before: dict[Entry, Labels], old_classes: list[str]) -> None:
    changed = [entry for entry, labels in before.items() if set(entry.labels) != set(labels)]
    relabelled = [entry for entry in changed if LEAVE_OUT not in entry.labels]
    added = catalogue.entries[len(before) :]
    facts = f"{len(relabelled)} relabelled, {len(added)} added, {len(changed) - len(relabelled)} left out"
    if scored := sum(entry.part != "train" for entry in changed):
        facts += f"; {scored} of the changes are in the validation or test part"
    new_classes = sorted(set(catalogue.classes()) - set(old_classes))
    log(f"Amended by {location}: {facts}" + (f"; new classes: {some(new_classes)}" if new_classes else ""))
    if any(entry.group for entry in before) and (alone := sum(entry.group is None for entry in added)):
        log(f"Warning: {alone} added images name no group, so each is taken for one of its own")

    sizes = Counter(label for entry in catalogue.entries for label in entry.labels)
    for name in new_classes[:MOST_CHECKED_CLASSES]:
        if meant := respellings(name, old_classes):
            log(f"Warning: the new class '{name}' may be a slip, or a spreadsheet's spelling, for {some(meant, 3)}")
    if single := [name for name in new_classes if sizes[name] == 1]:
        log(f"Warning: these new classes have a single image. Check their spelling: {some(single)}")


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
