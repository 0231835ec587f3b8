"""Folders and tables as runs of formats 2 to 4 read them, also where that was a misreading."""

import os
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import zip_longest

from plainfit.data import amend, layouts, shards, sources
from plainfit.data.exclusion import Exclusion
from plainfit.data.image_table import TEST, TRAIN, VAL, ImageTable
from plainfit.imaging import folders
from plainfit.migration import third_format
from plainfit.names import LEAVE_OUT, SET_APART, composed, folded
from plainfit.options import NO_GROUPS, Config, updated
from plainfit.tables import label_tables, table_labels, table_paths
from plainfit.tables.table_cells import Table, read_table


def read_amended(cfg: Config, version: int, separator: str) -> ImageTable:
    """Up to format 3, paths were sorted with their system's `separator`, and --exclude compared names as they stood."""
    cfg = updated(cfg, group_column=cfg.group_column or NO_GROUPS)
    with Exclusion(cfg.exclude, folded if version > 3 else str) as exclusion:
        read = partial(layouts.read_parts, exclusion=exclusion, opener=partial(open_images, version, separator))
        table = read(cfg)
        if VAL not in table.locations:
            table = with_test_as_validation(table, read(updated(cfg, test_path=None)) if cfg.test_path else table, cfg)
        table = table if cfg.test_path else table.without(table.rows(TEST), "this run has no test part")
        return amend.amended(table, cfg, exclusion, read_amendment if version > 3 else third_format.read_amendment)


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
        columns.labels = [at for at in columns.labels if table_labels.holds_flags(table.column(at), uncertain=())]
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
    lists = table_labels.label_lists(cells)
    return [lists[cell] for cell in cells] if cfg.multi_label else cells
