"""images.csv: the image table as a file that people read, edit and save with a spreadsheet."""

import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from plainfit.data.image_table import NONE, TRAIN, USED, VAL, ImageTable, Labels
from plainfit.errors import UserError, read_text
from plainfit.imaging.folders import is_table
from plainfit.names import JOINER, SPLIT_NAMES, Spellings, loosely, natural, without_zero_fraction
from plainfit.tables import label_tables, table_labels
from plainfit.tables.table_cells import HEADER_LINES, SEPARATORS, Table, column_named, named_header, read_table
from plainfit.tables.writing import listing_bytes

NAME = "images.csv"
MAIN_COLUMNS = ["path", "label", "split", "group", "leak", "note"]  # the others are written if they are in use


def as_bytes(table: ImageTable) -> bytes:
    def numbers(column: np.ndarray) -> list[str]:
        return [str(number or "") for number in column.tolist()]

    columns = {
        "path": list(map(table.whole_path, range(len(table)))),
        "label": list(map(JOINER.join, table.label)),
        **{name: getattr(table, name) for name in (*MAIN_COLUMNS[2:], "lookalike", "subject")},
        "fold": numbers(table.fold),
        "skipped_folds": [JOINER.join(map(str, folds)) for folds in table.skipped_folds],
        "guess": ["yes" if is_guess else "" for is_guess in table.is_guess],
        "size": numbers(table.size),
        "number": numbers(table.number),
    }
    header = [name for name, cells in columns.items() if name in MAIN_COLUMNS or any(cells)]
    return listing_bytes(zip(*(columns[name] for name in header), strict=True), header)


def is_image_table(file: str) -> bool:
    """By its columns, since a spreadsheet may have saved it under any name."""
    if not (is_table(file) and os.path.isfile(file)):
        return False
    start = named_header(read_text(file).split("\n", HEADER_LINES)[:HEADER_LINES], SEPARATORS, ["path"], ["leak"])
    return start is not None and all(column_named(start[2], [name]) is not None for name in ("label", "split", "leak"))


def read(file: str, multi_label: bool, classes: Sequence[str] = ()) -> ImageTable:
    """As it stands, without a look at any image. `classes` are those of its run, where they are known."""
    cells = read_table(file, "path", "label")

    def column(name: str) -> list[str]:
        at = column_named(cells.header, [name])
        return label_tables.unescaped(cells, label_tables.label_cells(cells, len(cells.header) if at is None else at))

    def number(row: int, cell: str, name: str) -> int:
        if not (digits := without_zero_fraction(cell) or "0").isdecimal() or len(digits) > 15:
            raise UserError(f"{cells.where(row)}: the {name} must be a whole number or empty, not '{cell}'")
        return int(digits)

    def numbers(name: str) -> list[int]:
        return [number(row, cell, name) for row, cell in enumerate(column(name))]

    paths, splits = label_tables.image_cells(cells), splits_in(cells)
    labels = [
        tuple(filter(None, map(str.strip, cell.split(JOINER)) if multi_label else [cell])) for cell in column("label")
    ]
    for row, (own, split) in enumerate(zip(labels, splits, strict=True)):
        if not (own or multi_label or split == NONE):
            raise UserError(
                f"{cells.where(row)} has no label. Give it one, or the split none. "
                "If an image can have any number of labels, add --multi-label true"
            )
    skipped_folds = [
        tuple(number(row, fold, "fold") for fold in cell.split(JOINER) if fold)
        for row, cell in enumerate(column("skipped_folds"))
    ]
    table = ImageTable.of(
        paths,
        respelled(cells, paths, labels, classes),
        [(size, 0) for size in numbers("size")],
        split=splits,
        **{name: column(name) for name in ("group", "leak", "note", "lookalike", "subject")},
        **{name: numbers(name) for name in ("fold", "number")},
        skipped_folds=skipped_folds,
        is_guess=[loosely(cell) not in label_tables.NOT_MARKED for cell in column("guess")],
        is_decided=True,
        multi_label=multi_label,
        locations={TRAIN: file},
    )
    in_use = set(table.classes_in(table.rows(TRAIN, VAL)))
    ordered = [*(name for name in classes if name in in_use), *sorted(in_use.difference(classes), key=natural)]
    return replace(table, classes=ordered)


def splits_in(cells: Table) -> list[str]:
    splits = [SPLIT_NAMES.get(loosely(cell), loosely(cell)) for cell in cells.named_column("split")]
    for row, split in enumerate(splits):
        if split not in (*USED, NONE):
            raise UserError(f"{cells.where(row)}: the split must be train, val, test or none, not '{split}'")
    return splits


def respelled(cells: Table, paths: list[str], labels: list[Labels], classes: Sequence[str]) -> list[Labels]:
    """A spreadsheet turns 007 into 7 and true into TRUE. The run's classes, or else the folders, still tell."""
    if not classes:
        folders = {(os.path.basename(os.path.dirname(path)), *own) for path, own in zip(paths, labels, strict=True)}
        classes = list({own[0] for own in folders if Spellings.key(own[0]) in map(Spellings.key, own[1:])})
    spelt, is_exact = Spellings(classes), [mark == "yes" for mark in cells.named_column("escaped")]
    typed = {
        own: tuple(map(spelt.among_classes, own)) for own, exact in zip(labels, is_exact, strict=True) if not exact
    }
    meant = table_labels.one_spelling(cells.file, {name for own in typed.values() for name in own}, has_class_map=False)
    typed = {own: tuple(meant[name] for name in names) for own, names in typed.items()}
    return [own if exact else typed[own] for own, exact in zip(labels, is_exact, strict=True)]
