"""--amend: tables and class folders laid over a set, in order. No file is changed.

An image that is already there, by path or else by content, takes the later label. Any other is added to training.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

import folders
import shards
import sources
from config import Config
from errors import UserError, some
from extras import label_tables, table_labels
from extras.prediction_files import folder_names
from extras.table_cells import Table, column_named, read_table, simple
from extras.table_paths import files_ending_in, folded
from images import is_image
from label_kinds import JOINER, LEAVE_OUT, MISSING, NO_LABEL, SET_APART, loosely
from runtime import log
from sources import Names, Source, composed

Labels = tuple[str, ...]


@dataclass(eq=False)
class Entry:
    """One image of the set."""

    part: str
    path: str
    labels: Labels
    size: int
    row: int | None = None  # in its part as it came; None for an added image
    group: int | None = None


class Row(NamedTuple):
    """What an amendment says of one image, or of a class or folder."""

    name: str  # as it is written
    labels: Labels
    where: str  # for messages
    group: str | None = None
    may_be_added: bool = True


class Catalogue:
    """The images of all parts, found by path, by the end of a path, or by content."""

    def __init__(self, parts: dict[str, Source]) -> None:
        self.parts = parts
        self.entries: list[Entry] = []
        self.by_path: dict[str, list[Entry]] = defaultdict(list)
        self.by_stem: dict[str, list[Entry]] = defaultdict(list)
        self.unhashed: dict[int, list[Entry]] = defaultdict(list)  # by size
        self.by_content: dict[tuple[int, int], list[Entry]] = defaultdict(list)
        for name, part in parts.items():
            for row, path in enumerate(part.names):
                numbers = np.flatnonzero(part.labels[row]) if part.multi_label else [part.labels[row]]
                labels = tuple(part.classes[number] for number in numbers)
                group = None if part.groups is None else int(part.groups[row])
                self.add(Entry(name, path, labels, int(part.stamps[row, 0]), row, group))

    def add(self, entry: Entry) -> None:
        self.entries.append(entry)
        self.by_path[os.path.abspath(entry.path)].append(entry)
        self.by_stem[stem_of(entry.path)].append(entry)
        self.unhashed[entry.size].append(entry)

    def with_content_of(self, file: str) -> list[Entry]:
        """Only files of the same size are read."""
        stamp = content_of(file)
        for entry in self.unhashed.pop(stamp[0], []):
            content = content_of(entry.path)[1] if entry.row is None else self.parts[entry.part].content_hash(entry.row)
            self.by_content[entry.size, content or 0].append(entry)
        return self.by_content.get(stamp, [])

    def ending_in(self, name: str) -> list[Entry]:
        """For a bare name, an id or the end of a path."""
        ending = os.sep + folded(os.path.normpath(name))
        stems = {stem_of(name), folded(os.path.basename(name))}  # an id may hold a dot
        found = []
        for entry in (entry for stem in stems for entry in self.by_stem.get(stem, [])):
            path = os.sep + folded(os.path.normpath(entry.path))
            if path.endswith(ending) or os.path.splitext(path)[0].endswith(ending):
                found.append(entry)
        return found

    def classes(self) -> list[str]:
        return sorted({label for entry in self.entries for label in entry.labels} - {LEAVE_OUT})


def stem_of(path: str) -> str:
    return folded(os.path.splitext(os.path.basename(path))[0])


def content_of(file: str) -> tuple[int, int]:
    with open(file, "rb") as stream:
        return shards.content_stamp(stream.read())


def amended(parts: dict[str, Source], cfg: Config, is_excluded: Callable[[str], bool]) -> dict[str, Source]:
    catalogue = Catalogue(parts)
    for location in cfg.amend:
        table = location if folders.is_table(location) else sources.own_table(location, cfg)
        if table:
            rows, folder = table_rows(table, cfg), os.path.dirname(table)
        elif os.path.isdir(location):
            rows, folder = folder_rows(location, catalogue.classes(), cfg.multi_label), location
        else:
            raise UserError(f"--amend: {location} is neither a table nor a folder of class folders")
        lay_over(catalogue, location, rows, folder, cfg, is_excluded)
    return {name: rebuilt(name, part, catalogue) for name, part in parts.items()}


def folder_rows(root: str, classes: list[str], multi_label: bool) -> list[Row]:
    """As predict.py --sort-into names the folders. With several labels, it puts an image into several of them."""
    class_of = {folder: label for label, folder in folder_names(classes).items()}
    skipped = set(SET_APART) - ({NO_LABEL} if multi_label else set())
    found: dict[object, Row] = {}
    for path, folder in sources.class_folder_images(root, skipped):
        labels = () if folder == NO_LABEL else (class_of.get(composed(folder), folder),)
        key = content_of(path) if os.path.isfile(path) else path
        earlier = found.get(key, Row(path, (), path))
        found[key] = earlier._replace(labels=tuple(dict.fromkeys(earlier.labels + labels)))
    if not found:
        raise UserError(f"--amend: {root} holds no labelled images. {sources.LAYOUT}")
    return list(found.values())


def open_amendment(file: str, cfg: Config) -> tuple[Table, list[int]]:
    """(the table, its label columns). It has the columns of our own tables, or those that the options name."""
    with suppress(UserError):
        table = read_table(file)
        if simple(table.header[0]) == "path" and (at := column_named(table.header, ["label", "labels"])):
            return table, [at]
    with suppress(UserError):
        table = read_table(file, cfg.path_column, cfg.label_column)
        return table, label_columns_of(table, cfg.label_column, cfg)
    table = read_table(file)
    return table, label_columns_of(table, None, cfg)


def label_columns_of(table: Table, chosen: str | None, cfg: Config) -> list[int]:
    no_labels = [column_named(table.header, [name]) for name in (cfg.group_column, "probability", "in_split") if name]
    taken = [at for at in (table.image_at, *no_labels, table_labels.split_column(table, [])[0]) if at is not None]
    columns = table_labels.label_columns(table, chosen, cfg.multi_label, taken)
    if not columns:
        raise UserError(f"--amend: {table.file} needs a column of images and one of labels, such as path and label")
    return columns


def table_rows(file: str, cfg: Config) -> list[Row]:
    table, columns = open_amendment(file, cfg)

    def optional_column(name: str | None) -> list[str]:
        at = column_named(table.header, [name]) if name else None
        return table.column(len(table.header) if at is None else at)

    if len(columns) > 1:
        lists = table_labels.flagged_labels(table, columns)
    else:
        cells = ["" if MISSING.fullmatch(cell) else cell for cell in label_tables.label_cells(table, columns[0])]
        is_ours = table.header[0] == "path" and {"probabilities", "in_split"} & set(table.header)
        by_cell = table_labels.label_lists(cells, JOINER if is_ours else None)
        if not cfg.multi_label:
            by_cell = {cell: (cell,) if cell else () for cell in cells}
        lists = [by_cell[cell] for cell in cells]
    splits = table_labels.split_column(table, [table.image_at, *columns])[1] or optional_column("in_split")
    groups, errors = optional_column(cfg.group_column), optional_column("error")
    rows = []
    for row, name in enumerate(label_tables.image_cells(table)):
        if lists[row] or not errors[row]:  # predict.py gives an unreadable file no label
            may_be_added = splits[row] not in ("val", "test")
            rows.append(Row(name, lists[row], f"line {table.lines[row]} ({name})", groups[row] or None, may_be_added))
    return rows


class Spellings:
    """Gives a label the spelling of the class that it means. A spreadsheet turns 007 into 7, and true into TRUE."""

    def __init__(self, classes: list[str]) -> None:
        self.exact = set(classes)
        keys = Counter(map(self.key, classes))
        self.by_key = {self.key(name): name for name in classes if keys[self.key(name)] == 1}

    @staticmethod
    def key(label: str) -> str:
        return re.sub(r"^0+(?=\d+$)", "", loosely(composed(label)))

    def __call__(self, label: str) -> str:
        return label if label in self.exact else self.by_key.setdefault(self.key(label), composed(label))


def lay_over(
    catalogue: Catalogue, location: str, rows: list[Row], folder: str, cfg: Config, is_excluded: Callable[[str], bool]
) -> None:
    before = {entry: entry.labels for entry in catalogue.entries}
    classes = catalogue.classes()
    spelt = Spellings(classes)
    unfit: dict[str, list[str]] = defaultdict(list)  # rows, by what is wrong with them
    renamed: dict[str, Labels] = {}
    named: set[Entry] = set()

    for row, files in zip(rows, files_of(rows, folder, location, catalogue), strict=True):
        labels, entries = tuple(map(spelt, row.labels)), entries_of(files, catalogue)
        may_be_class = not files and not row.name.isdecimal()  # a number without a slash is an image's id
        if len(labels) != 1 and not cfg.multi_label:
            unfit["have several labels" if labels else "have no label"].append(row.where)
        elif entries is None:
            unfit["fit several images"].append(row.where)
        elif entries:
            for entry in entries:
                has_earlier_row = cfg.multi_label and entry in named  # a table may have a row for each label
                entry.labels = entry.labels + labels if has_earlier_row else labels
            named.update(entries)
        elif files and row.may_be_added:
            if LEAVE_OUT not in labels and not is_excluded(files[0]):
                added = Entry("train", files[0], labels, os.path.getsize(files[0]), group=group_of(row, files[0], cfg))
                catalogue.add(added)
                named.add(added)
        elif may_be_class and (old_class := spelt(row.name.rstrip("/"))) in classes:
            renamed[old_class] = labels
        else:
            unfit["fit no image of this run"].append(row.where)

    for entry in before.keys() - named:
        entry.labels = tuple(label for old in entry.labels for label in renamed.get(old, (old,)))
    log_changes(location, catalogue, before, classes)
    for problem, places in unfit.items():
        log(f"Warning: {location}: {len(places)} rows {problem}, and are not used: {some(places)}")


def files_of(rows: list[Row], folder: str, table: str, catalogue: Catalogue) -> list[list[str]]:
    """The files that each row may mean. A path is relative to the table or, as predict.py writes it, to the working
    folder. Other names are looked up in the set, and below the table."""

    def is_there(path: str) -> bool:
        return os.path.abspath(path) in catalogue.by_path or (os.path.isfile(path) and is_image(path))

    found, lost = [], []
    for number, row in enumerate(rows):
        places = map(os.path.normpath, [os.path.join(folder, row.name), row.name])
        found.append([place for place in places if is_there(place)][:1])
        if not (found[-1] or row.name.endswith("/") or os.path.isabs(row.name)):
            lost.append(number)
    if lost:
        endings = [os.path.normpath(rows[number].name) for number in lost]
        for number, matches in zip(lost, files_ending_in(endings, folder or os.curdir, table), strict=True):
            found[number] = matches + [entry.path for entry in catalogue.ending_in(rows[number].name)]
    return found


def entries_of(files: list[str], catalogue: Catalogue) -> list[Entry] | None:
    """The set's images that a row means; None if it could mean different ones. A path says more than content."""
    paths = set(map(os.path.abspath, files))
    if len(paths) > 1 and len({content_of(path) if os.path.isfile(path) else path for path in paths}) > 1:
        return None
    by_path = [entry for path in sorted(paths) for entry in catalogue.by_path.get(path, [])]
    return by_path or (catalogue.with_content_of(files[0]) if files else [])


def group_of(row: Row, file: str, cfg: Config) -> int | None:
    found = re.search(cfg.group_pattern, folders.path_below(cfg.amend)(file)) if cfg.group_pattern else None
    name = found[1] if found else row.group
    return sources.group_number(name) if name else None


def log_changes(location: str, catalogue: Catalogue, before: dict[Entry, Labels], old_classes: list[str]) -> None:
    changed = [entry for entry, labels in before.items() if set(entry.labels) != set(labels)]
    relabelled = [entry for entry in changed if LEAVE_OUT not in entry.labels]
    added = catalogue.entries[len(before) :]
    facts = f"{len(relabelled)} relabelled, {len(added)} added, {len(changed) - len(relabelled)} left out"
    if scored := sum(entry.part != "train" for entry in changed):
        facts += f"; {scored} of the changes are in the validation or test part"
    if new_classes := set(catalogue.classes()) - set(old_classes):
        facts += f"; new classes: {some(sorted(new_classes))}"
    log(f"Amended by {location}: {facts}")
    if catalogue.parts["train"].groups is not None and (alone := sum(entry.group is None for entry in added)):
        log(f"Warning: {alone} added images name no group, so each is taken for one of its own")


def rebuilt(name: str, part: Source, catalogue: Catalogue) -> Source:
    entries = [entry for entry in catalogue.entries if entry.part == name and LEAVE_OUT not in entry.labels]
    if not entries:
        raise UserError(f"--amend leaves no image in {part.location}")
    kept = part.subset(np.array([entry.row for entry in entries if entry.row is not None], np.int64))
    added = sources.from_files(part.location, ((entry.path, "") for entry in entries if entry.row is None))
    if len(added) and part.store is not None:
        raise UserError(f"--amend cannot add files such as {added.names[0]} to {part.location}, which is not of files")
    lists = [entry.labels for entry in entries]
    labels, classes = sources.numbered_lists(lists) if part.multi_label else sources.numbered([one for (one,) in lists])
    if part.groups is not None:
        kept.groups = np.array([entry.group or sources.group_number(entry.path) for entry in entries], np.int64)
    names, stamps = Names(entry.path for entry in entries), np.vstack([kept.stamps, added.stamps])
    return replace(kept, names=names, labels=labels, classes=classes, stamps=stamps)
