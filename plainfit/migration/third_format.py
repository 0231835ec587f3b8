"""--amend as runs of checkpoint format 3 read it, so that they resume with their own images and labels.

These rules are frozen. They need few refusals: the run's fingerprint tells whether the data is still what it was.
"""

import os
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress

from plainfit.data import sources
from plainfit.data.amend import Amendment, Correction, Finder, classes_of
from plainfit.data.image_set import file_hash
from plainfit.data.image_table import ImageTable, Labels
from plainfit.errors import UserError
from plainfit.imaging import folders
from plainfit.imaging.images import is_image
from plainfit.names import (
    JOINER,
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
from plainfit.options import Config
from plainfit.tables import label_tables, table_labels
from plainfit.tables.table_cells import Table, column_named, read_table, simple
from plainfit.tables.table_paths import files_ending_in


def read_amendment(location: str, cfg: Config, images: ImageTable) -> Amendment:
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
        taken = [at for at in (table.image_at, *others, table_labels.split_column(table, [])[0]) if at is not None]
        if columns := table_labels.label_columns(table, chosen, cfg.multi_label, taken):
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
        lists = table_labels.flagged_labels(table, columns)
    else:
        cells = ["" if MISSING.fullmatch(cell) else cell for cell in label_tables.label_cells(table, columns[0])]
        is_ours = table.header[0] == "path" and {"probabilities", "in_split"} & set(table.header)
        by_cell = table_labels.label_lists(cells, JOINER if is_ours else None)
        if not cfg.multi_label:
            by_cell = {cell: (cell,) if cell else () for cell in cells}
        lists = [by_cell[cell] for cell in cells]
    split_at, meanings = table_labels.split_column(table, [table.image_at, *columns])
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
