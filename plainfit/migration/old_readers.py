"""Folders, tables and amendments as runs of formats 2 to 4 read them, also where that was a misreading."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import zip_longest

from plainfit.data import amend, layouts, shards, sources
from plainfit.data.amend import Amendment, Correction, Finder, classes_of
from plainfit.data.image_set import file_hash
from plainfit.data.image_table import TEST, TRAIN, VAL, ImageTable, Labels
from plainfit.data.sources import Exclusion
from plainfit.errors import UserError
from plainfit.imaging import folders
from plainfit.imaging.images import is_image
from plainfit.names import (
    JOINER,
    LEAVE_OUT,
    MISSING,
    NAMED_GROUP,
    NO_LABEL,
    SET_APART,
    Spellings,
    composed,
    folded,
    folder_names,
    subject_name,
)
from plainfit.options.options import NO_GROUPS, Config, updated
from plainfit.tables import label_tables, table_columns, table_paths
from plainfit.tables.table_cells import Table, column_named, read_table, simple
from plainfit.tables.table_paths import files_ending_in


def read_amended(cfg: Config, version: int, separator: str) -> ImageTable:
    """Up to format 3, paths were sorted with their system's `separator`, and --exclude compared names as they stood."""
    cfg = updated(cfg, group_column=cfg.group_column or NO_GROUPS)
    with Exclusion(cfg.exclude, folded if version > 3 else str) as exclusion:
        read = partial(layouts.read_parts, exclusion=exclusion, opener=partial(open_images, version, separator))
        table = read(cfg)
        if VAL not in table.locations:
            table = with_test_as_validation(table, read(updated(cfg, test_path=None)) if cfg.test_path else table, cfg)
        table = table if cfg.test_path else table.without(table.rows(TEST), "this run has no test part")
        return amend.amended(table, cfg, exclusion, read_amendment if version > 3 else read_format_3_amendment)


def with_test_as_validation(table: ImageTable, without_test_path: ImageTable, cfg: Config) -> ImageTable:
    """A set's own test part stood in for a missing validation part."""
    place = without_test_path.locations.get(TEST)
    if not place or (cfg.test_path and (folders.is_table(cfg.data) or is_same_place(place, table.location(TEST)))):
        return table
    val = without_test_path.take(without_test_path.rows(TEST)).changed(slice(None), split=VAL)
    table = table if cfg.test_path else table.take((table.split != TEST).nonzero()[0])
    return replace(table.followed_by(val), locations=table.locations | {VAL: place})


def is_same_place(one: str, other: str) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)


def read_amendment(location: str, cfg: Config, table: ImageTable) -> amend.Amendment:
    """In format 4, a guess of predict.py's replaced a label."""
    amendment = amend.read(location, cfg, table)
    return amendment._replace(rows=[row._replace(is_guess=False) for row in amendment.rows])


def open_images(
    version: int, separator: str, location: str, cfg: Config, exclusion: Exclusion, training: bool
) -> ImageTable:
    if not os.path.exists(location) or shards.is_shards(location):
        return sources.open_images(location, cfg, exclusion, training)
    below = folders.path_below([cfg.data, cfg.image_dir, location])

    def excluded(path: str) -> bool:
        return exclusion.leaves_out(path, below(path))

    if (
        file := location
        if folders.is_table(location)
        else sources.own_table(location, cfg) or table_of_guesses(location)
    ):
        found = from_table(file, cfg, excluded, version)
    else:
        pairs = sorted(folder_images(location, cfg, version), key=lambda pair: sort_key(pair[0], version, separator))
        kept, spelt = (pair for pair in pairs if not excluded(pair[0])), composed if version > 3 else str
        found = sources.from_pairs(
            (path, own or folders.label_in_name(spelt(path), cfg.label_pattern)) for path, own in kept
        )
    if cfg.group_pattern:
        subjects = [sources.subject_in(composed(below(path)), cfg.group_pattern) for path in found.path]
        found = found.changed(slice(None), subject=subjects)
    return replace(found, multi_label=cfg.multi_label, locations={TRAIN: location})


def table_of_guesses(folder: str) -> str | None:
    """predict.py's table labelled the folder that it lay in."""
    entries = folders.visible(folder)
    tables = [entry.path for entry in entries if folders.is_table(entry.path) and not entry.name.endswith(".txt")]
    is_flat = sum(map(folders.is_folder, entries)) < 2
    return next((file for file in tables if is_flat and any(label_tables.guessed_rows(read_table(file)))), None)


def sort_key(path: str, version: int, separator: str) -> str:
    return folders.sort_key(path) if version > 3 else path.replace(os.sep, separator)


def folder_images(root: str, cfg: Config, version: int) -> list[tuple[str, str]]:
    if cfg.label_pattern:
        return [(path, "") for path in folders.walk(root, Counter())]
    set_apart = {2: (), 3: SET_APART, 4: (*SET_APART, LEAVE_OUT)}[version]
    return [(path, name) for path, name in sources.class_folder_images(root, ())[0] if name not in set_apart]


def from_table(file: str, cfg: Config, excluded: sources.Excluded, version: int) -> ImageTable:
    table = label_tables.open_table(file, cfg)
    columns = label_tables.choose_columns(table, cfg)
    if version < 3 and len(columns.labels) > 1 and not cfg.label_column:  # a column with -1 or ? held no labels
        columns.labels = [at for at in columns.labels if table_columns.holds_flags(table.column(at), uncertain=())]
    filters: list = [label_tables.unlabelled_test_rows, *[label_tables.undecided_rows] * (version > 3)]
    label_tables.take_unused(table, columns, filters, cfg)
    if version > 3 and len(columns.labels) == 1:
        table.take([cell == LEAVE_OUT for cell in table.column(columns.labels[0])])

    files = label_tables.images_of(table, cfg, excluded)[0]
    if version < 4:
        files = as_found_before(table, files, cfg, version)
    is_excluded = [bool(excluded and excluded(path)) for path, _ in files]
    table.take(is_excluded)
    files = [own for own, is_gone in zip(files, is_excluded, strict=True) if not is_gone]
    paths = [path for path, _ in files]
    labels = (
        labels_of(table, columns.labels, cfg, version) if columns.labels else label_tables.labels_in_names(paths, cfg)
    )
    labels = (
        labels if label_tables.is_own_listing(table) else label_tables.respelled(table, labels, cfg, training=False)
    )

    facts = zip_longest(files, labels, columns.splits(table), label_tables.subjects_of(table, columns, paths, False))
    rows = [label_tables.Row(path, stamp, label, split, own, False) for (path, stamp), label, split, own in facts]
    return sources.from_rows(label_tables.one_row_an_image(table, rows) if cfg.multi_label else rows, file, cfg)


def as_found_before(table: Table, files: list, cfg: Config, version: int) -> list:
    """A row that only a later release's search finds was a missing file."""
    folder, cells = os.path.normpath(cfg.image_dir or os.path.dirname(table.file)), label_tables.image_cells(table)
    direct = [os.path.normpath(os.path.join(folder, cell)) for cell in cells]
    is_lost = [table_paths.file_stamp(path) is table_paths.NO_FILE for path in direct]
    was_searched = sum(is_lost) >= len(cells) / 2
    spellings = [folded, *[table_paths.without_additions] * (version > 2)]

    def ends_in(path: str, cell: str) -> bool:
        endings = (os.sep + spelt(os.path.normpath(cell).removesuffix(".0")) for spelt in spellings)
        return any(
            form.endswith(ending)
            for spelt, ending in zip(spellings, endings, strict=True)
            for form in (os.sep + spelt(path), os.sep + spelt(os.path.splitext(path)[0]))
        )

    return [
        own if own[1] is None or not lost or (was_searched and ends_in(own[0], cell)) else (path, table_paths.NO_FILE)
        for own, cell, path, lost in zip(files, cells, direct, is_lost, strict=True)
    ]


def labels_of(table: Table, columns: list[int], cfg: Config, version: int) -> list:
    """Format 2 did not know Label Studio's lists, and formats 2 and 3 guessed the separator of our own tables."""
    if len(columns) > 1 or version > 3 or label_tables.is_own_listing(table):
        return label_tables.labels_of(table, columns, cfg, known=())
    cells = label_tables.label_cells(table, columns[0])
    if version > 2 and any(cell[:1] == "{" for cell in cells):
        return label_tables.labels_of(table, columns, cfg, known=())
    lists = table_columns.label_lists(cells)
    return [lists[cell] for cell in cells] if cfg.multi_label else cells


# --amend as runs of checkpoint format 3 read it, so that they resume with their own images and labels.
#
# These rules are frozen. They need few refusals: the run's fingerprint tells whether the data is still what it was.


def read_format_3_amendment(location: str, cfg: Config, images: ImageTable) -> Amendment:
    classes, known = classes_of(images), Finder(images).by_path.keys()
    table = location if folders.is_table(location) else sources.own_table(location, cfg)
    rows = table_rows(table, cfg) if table else folder_rows(location, classes, cfg.multi_label)
    found = files_of([row.path for row in rows], os.path.dirname(table) if table else location, location, known)
    spelt, amendment = Spellings(classes), Amendment([], {})
    for row, files in zip(rows, found, strict=True):
        row = row._replace(labels=tuple(map(spelt, row.labels)))
        paths = set(map(os.path.abspath, files))
        is_ambiguous = len(paths) > 1 and len({file_hash(at) if os.path.isfile(at) else at for at in paths}) > 1
        if is_ambiguous or (len(row.labels) != 1 and not cfg.multi_label):
            continue
        amendment.rows.extend(row._replace(path=path) for path in sorted(paths & known) or files[:1])
        if not files and not row.path.isdecimal() and (old_class := spelt(row.path.rstrip("/"))) in classes:
            amendment.renamed[old_class] = row.labels
    return amendment


def folder_rows(root: str, classes: list[str], multi_label: bool) -> list[Correction]:
    class_of = {folder: label for label, folder in folder_names(classes).items()}
    found: dict[object, Correction] = {}
    for path, folder in sources.class_folder_images(root, set(SET_APART) - ({NO_LABEL} if multi_label else set()))[0]:
        labels = () if folder == NO_LABEL else (class_of.get(composed(folder), folder),)
        key = file_hash(path) if os.path.isfile(path) else path
        earlier = found.get(key, Correction(path, ()))
        found[key] = earlier._replace(labels=tuple(dict.fromkeys(earlier.labels + labels)))
    return list(found.values())


def open_table(file: str, cfg: Config) -> tuple[Table, list[int]]:
    """(the table, its label columns)"""

    def with_columns(table: Table, chosen: str | None) -> tuple[Table, list[int]]:
        others = [column_named(table.header, [name]) for name in (cfg.group_column, "probability", "in_split") if name]
        taken = [at for at in (table.image_at, *others, table_columns.split_column(table, [])[0]) if at is not None]
        if columns := table_columns.label_columns(table, chosen, cfg.multi_label, taken):
            return table, columns
        raise UserError(f"--amend: {file} needs a column of images and one of labels")

    with suppress(UserError):
        table = read_table(file)
        if simple(table.header[0]) == "path" and (at := column_named(table.header, ["label", "labels"])):
            return table, [at]
    with suppress(UserError):
        return with_columns(read_table(file, cfg.path_column, cfg.label_column), cfg.label_column)
    return with_columns(read_table(file), None)


def table_rows(file: str, cfg: Config) -> list[Correction]:
    table, columns = open_table(file, cfg)
    lists: list[Labels]
    if len(columns) > 1:
        lists = table_columns.flagged_labels(table, columns)
    else:
        cells = ["" if MISSING.fullmatch(cell) else cell for cell in label_tables.label_cells(table, columns[0])]
        is_ours = table.header[0] == "path" and {"probabilities", "in_split"} & set(table.header)
        by_cell = table_columns.label_lists(cells, JOINER if is_ours else None)
        if not cfg.multi_label:
            by_cell = {cell: (cell,) if cell else () for cell in cells}
        lists = [by_cell[cell] for cell in cells]
    split_at, meanings = table_columns.split_column(table, [table.image_at, *columns])
    splits = table.named_column("in_split") if split_at is None else [meanings[cell] for cell in table.column(split_at)]
    groups, errors = table.named_column(cfg.group_column), table.named_column("error")
    return [
        Correction(name, lists[row], subject_name(NAMED_GROUP, groups[row]), splits[row] not in ("val", "test"))
        for row, name in enumerate(label_tables.image_cells(table))
        if lists[row] or not errors[row]
    ]


def files_of(names: list[str], folder: str, table: str, known: Collection[str]) -> list[list[str]]:
    """The files that each name may mean: from the table's or the working folder, or else as the end of a path."""

    def is_there(path: str) -> bool:
        return os.path.abspath(path) in known or (os.path.isfile(path) and is_image(path))

    places = [map(os.path.normpath, [os.path.join(folder, name), name]) for name in names]
    found = [list(filter(is_there, of_name))[:1] for of_name in places]
    lost = [row for row, name in enumerate(names) if not (found[row] or name.endswith("/") or os.path.isabs(name))]
    if lost:
        by_ending = defaultdict(list)
        for path in known:
            parts = folded(os.path.normpath(path)).split(os.sep)
            for ending in (os.sep.join(parts[first:]) for first in range(len(parts))):
                for key in {ending, os.path.splitext(ending)[0]}:
                    by_ending[key].append(path)
        endings = [os.path.normpath(names[row]) for row in lost]
        for row, ending, below in zip(lost, endings, files_ending_in(endings, folder or os.curdir, table), strict=True):
            found[row] = below + by_ending[folded(ending)]
    return found
