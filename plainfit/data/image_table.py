"""`ImageTable`: every image of a set, with all that is decided about it. A run stores it as images.csv.

Reading, amending, grouping and splitting each take a table and give one. What comes later only asks it for the
`Source` of some rows.
"""

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from plainfit.data import shards
from plainfit.data.image_set import Names, Source, checked_classes, file_hash, label_array
from plainfit.errors import UserError, read_text
from plainfit.imaging.folders import STORED_IMAGE, is_table
from plainfit.imaging.images import Encoded
from plainfit.names import JOINER, SPLIT_NAMES, Spellings, composed, loosely, natural, without_zero_fraction
from plainfit.scores.exclusions import Standing
from plainfit.tables import label_tables, table_columns
from plainfit.tables.table_cells import (
    HEADER_LINES,
    SEPARATORS,
    Table,
    column_named,
    listing_bytes,
    named_header,
    read_table,
)
from plainfit.tables.table_paths import file_stamp

Labels = tuple[str, ...]  # of one image
TRAIN, VAL, TEST, NONE = "train", "val", "test", "none"
USED = (TRAIN, VAL, TEST)
EARLIER_RUN = "init_checkpoint"  # as a leak: the model that the run starts from has trained on the image
UNREADABLE = "unreadable: "  # begins the note of such a row
BLANKS: dict[str, Any] = {
    **dict.fromkeys(["path", "split", "group", "leak", "lookalike", "note", "subject"], ""),
    **dict.fromkeys(["label", "skipped_folds"], ()),
    **dict.fromkeys(["fold", "number", "place", "size", "version"], 0),
    **dict.fromkeys(["is_guess", "is_confirmed", "is_added", "is_decided"], False),
    **dict.fromkeys(["store", "first_label"], None),
}


def objects(values: Iterable[Any]) -> np.ndarray:
    """np.array would make a matrix of tuples."""
    return np.fromiter(values, object)


def repeated(value: Any, count: int) -> np.ndarray:
    column = np.empty(count, type(value) if isinstance(value, int) else object)
    column.fill(value)
    return column.astype(np.int64) if column.dtype.kind == "i" else column


@dataclass
class ImageTable:
    path: np.ndarray
    label: np.ndarray  # of `Labels`
    split: np.ndarray  # one of USED, or NONE. While a set is read, whatever its table calls a part.
    group: np.ndarray  # equal for images that belong together
    leak: np.ndarray  # for a scored row that does not count: the image or subject that gives it away
    lookalike: np.ndarray  # for a scored row that counts: the image that a guess links it to
    note: np.ndarray  # why a row is NONE, or what its group rests on
    subject: np.ndarray  # the patient or the like, as in "patient 7"
    fold: np.ndarray  # from 1; 0 for a row that no fold scores
    skipped_folds: np.ndarray  # of an added image: the folds whose scored images it would give away
    is_guess: np.ndarray  # its label is an unchecked answer of predict.py
    is_confirmed: np.ndarray  # a person has given its label with --amend
    number: np.ndarray  # from 1, in the set as it was read. This finds the image again where the set has moved.
    size: np.ndarray
    # The columns from here on are not stored.
    version: np.ndarray  # a file's modification time, or the hash of an image in a store
    store: np.ndarray  # the shards or the array that holds an image which is no file
    place: np.ndarray  # and its row there
    first_label: np.ndarray  # of a row that the split is cut from: its label before --amend
    is_added: np.ndarray  # by --amend
    is_decided: np.ndarray  # it comes from an images.csv, and stands

    classes: list[str] = field(default_factory=list)
    multi_label: bool = False
    locations: dict[str, str] = field(default_factory=dict)  # of the parts that the set came with
    has_one_class: bool = False  # the second is `other`, whose images never train
    is_corrected: bool = False  # --amend has brought labels that are no guesses
    merged: dict[str, str] = field(default_factory=dict)  # the classes that --amend has renamed

    @classmethod
    def of(cls, paths: Iterable[str], labels: Iterable[Labels], stamps: Any = None, **others: Any) -> "ImageTable":
        """A further column may be one value for all rows. Without `stamps`, the files are looked up."""
        path, shared = objects(paths), dict[Labels, Labels]()
        label = objects(shared.get(own) or shared.setdefault(own, tuple(map(composed, own))) for own in labels)
        size, version = np.array(list(map(file_stamp, path)) if stamps is None else stamps, np.int64).reshape(-1, 2).T
        columns = {name: repeated(blank, len(path)) for name, blank in BLANKS.items()}
        table = cls(**columns | {"path": path, "label": label, "size": size, "version": version})  # type: ignore[arg-type]
        table.classes = table.classes_in(np.arange(len(table)))
        own_columns = {name: others.pop(name) for name in BLANKS.keys() & others.keys()}
        return replace(table, **others).changed(slice(None), **own_columns)

    @classmethod
    def of_unused(cls, notes: dict[str, str]) -> "ImageTable":
        """From the paths of images that were passed over, each with the reason."""
        return cls.of(notes, [()] * len(notes), [(0, 0)] * len(notes), split=NONE, note=list(notes.values()))

    def __len__(self) -> int:
        return len(self.path)

    @property
    def is_first(self) -> np.ndarray:
        """Whether a row is of the training part as it came, from which a split is cut."""
        return np.array([labels is not None for labels in self.first_label], bool)

    def as_first(self) -> "ImageTable":
        return self.changed(self.rows(TRAIN), first_label=self.label[self.rows(TRAIN)])

    def rows(self, *splits: str) -> np.ndarray:
        return np.flatnonzero(np.any([self.split == split for split in splits], axis=0))

    def take(self, rows: np.ndarray) -> "ImageTable":
        return replace(self, **{name: getattr(self, name)[rows] for name in BLANKS})

    def followed_by(self, *others: "ImageTable") -> "ImageTable":
        columns = {name: np.concatenate([getattr(table, name) for table in (self, *others)]) for name in BLANKS}
        return replace(self, **columns)  # type: ignore[arg-type]

    def changed(self, rows: Any, **cells: Any) -> "ImageTable":
        """A copy. Each keyword is a column, with a list or an array of the values of `rows`, or one value for all."""
        columns = {name: getattr(self, name).copy() for name in cells}
        for name, values in cells.items():
            if not isinstance(values, np.ndarray):
                values = objects(values if isinstance(values, list) else [values])
            columns[name][rows] = values
        return replace(self, **columns)

    def without(self, rows: np.ndarray, note: str | list[str]) -> "ImageTable":
        return self.changed(rows, split=NONE, note=note, fold=0, leak="", lookalike="")

    def classes_in(self, rows: np.ndarray) -> list[str]:
        return checked_classes(sorted({name for labels in set(self.label[rows]) for name in labels}, key=natural))

    def class_sizes(self, rows: np.ndarray) -> Counter[str]:
        return Counter(name for labels in self.label[rows] for name in labels)

    def location(self, split: str) -> str:
        return self.locations.get(split) or next(iter(self.locations.values()))

    def read(self, row: int) -> Encoded:
        return self.path[row] if self.store[row] is None else self.store[row][self.place[row]]

    def whole_path(self, row: int) -> str:
        """For lists that work from any folder."""
        is_file = self.store[row] is None and not STORED_IMAGE.match(self.path[row])
        return os.path.abspath(self.path[row]) if is_file else self.path[row]

    def content_hash(self, row: int) -> int | None:
        return file_hash(self.path[row]) if self.store[row] is None else int(self.version[row])

    def unreadable(self) -> dict[str, str]:
        notes = ((path, note) for path, note in zip(self.path, self.note, strict=True) if note.startswith(UNREADABLE))
        return {path: note.removeprefix(UNREADABLE) for path, note in notes}

    def images(self, rows: np.ndarray) -> Source:
        """For reading pixels. The labels are left out."""
        stores = list({id(store): store for store in self.store[rows]}.values()) or [None]
        location = self.location(self.split[rows[0]] if len(rows) else TRAIN)
        if len(stores) > 1:
            raise UserError(f"{location}: one part cannot hold both files and the samples of shards or of another set")
        store, places = stores[0], self.place[rows]
        if store is not None:
            store = store.subset(places) if isinstance(store, shards.Shards) else store[places]
        stamps = np.column_stack([self.size[rows], self.version[rows]])
        return Source(location, Names(self.path[rows]), np.zeros(len(rows), np.int64), [""], stamps, store)

    def source(self, rows: np.ndarray) -> Source:
        source = self.images(rows)
        source.classes, source.labels = self.classes, label_array(self.label[rows], self.classes, self.multi_label)
        source.has_only_guesses = bool(len(rows) and self.is_guess[rows].all())
        if any(self.group[rows]):
            source.groups = numbers_of([self.group[row] or row for row in rows.tolist()])
        if any(self.leak[rows]) or any(self.lookalike[rows]):
            source.standing = self.standing(rows)
        return source

    def standing(self, rows: np.ndarray) -> np.ndarray:
        trained_on = {EARLIER_RUN, *map(self.whole_path, self.rows(TRAIN))}
        conditions = [
            [leak in trained_on for leak in self.leak[rows]],
            self.leak[rows] != "",
            self.lookalike[rows] != "",
        ]
        return np.select(conditions, [Standing.TRAINED_ON, Standing.LEAK, Standing.LOOKALIKE], Standing.NEW)  # type: ignore[arg-type]

    def digest(self, *splits: str, with_sizes: bool = False) -> str:
        """Of what a run depends on. It is the same in any order of the rows, and wherever the images lie."""
        rows = self.rows(*splits)
        names = (composed(path.replace("\\", "/").rpartition("/")[2]) for path in self.path[rows])
        columns = (self.split, self.size * with_sizes, self.fold, self.skipped_folds, self.leak != "")
        facts = zip(names, map(sorted, self.label[rows]), *(column[rows].tolist() for column in columns), strict=True)
        return hashlib.sha1("".join(sorted(map(ascii, facts))).encode()).hexdigest()

    def located_in(self, listing: "ImageTable") -> "ImageTable":
        """With each image where `listing`, the set as it has just been read, has it."""
        row_of = {number: row for row, number in enumerate(listing.number.tolist()) if number}
        pairs = [
            (own, row_of[number])
            for own, number in enumerate(self.number.tolist())
            if number in row_of and same_name(self.path[own], listing.path[row_of[number]])
        ]
        own, listed = np.array(pairs, np.int64).reshape(-1, 2).T
        found = {name: getattr(listing, name)[listed] for name in ("size", "version", "store", "place")}
        return replace(self.moved(own, listing.path[listed]).changed(own, **found), locations=listing.locations)

    def moved(self, rows: np.ndarray, paths: Sequence[str] | np.ndarray) -> "ImageTable":
        table = self.changed(rows, path=objects(paths))
        if not (any(self.leak) or any(self.lookalike)):
            return table
        new_path = {self.path[row]: table.whole_path(row) for row in rows.tolist()}
        links = {
            name: objects(new_path.get(cell, cell) for cell in getattr(self, name)) for name in ("leak", "lookalike")
        }
        return replace(table, **links)  # type: ignore[arg-type]

    def of_fold(self, fold: int) -> "ImageTable":
        leaking = np.flatnonzero([fold in folds for folds in self.skipped_folds])
        table = self.without(leaking, "added, and belongs with a scored image").changed(self.fold == fold, split=VAL)
        return table.changed(table.split == TRAIN, leak="", lookalike="")


def same_name(one: str, other: str) -> bool:
    return one == other or len({composed(path.replace("\\", "/").rpartition("/")[2]) for path in (one, other)}) == 1


def numbers_of(keys: Iterable[Any]) -> np.ndarray:
    """From 0, and equal for equal keys."""
    known: dict[Any, int] = {}
    return np.array([known.setdefault(key, len(known)) for key in keys], np.int64)


# images.csv: the image table as a file that people read, edit and save with a spreadsheet.


FILE_NAME = "images.csv"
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
        "confirmed": ["yes" if is_confirmed else "" for is_confirmed in table.is_confirmed],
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


def read_file(file: str, multi_label: bool, classes: Sequence[str] = ()) -> ImageTable:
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

    def marks(name: str) -> list[bool]:
        return [loosely(cell) not in label_tables.NOT_MARKED for cell in column(name)]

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
        is_guess=marks("guess"),
        is_confirmed=marks("confirmed"),
        is_decided=True,
        multi_label=multi_label,
        locations={TRAIN: file},
    )
    table = table.changed(table.rows(TEST, NONE), fold=0, skipped_folds=())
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
    meant = table_columns.one_spelling(
        cells.file, {name for own in typed.values() for name in own}, has_class_map=False
    )
    typed = {own: tuple(meant[name] for name in names) for own, names in typed.items()}
    return [own if exact else typed[own] for own, exact in zip(labels, is_exact, strict=True)]
