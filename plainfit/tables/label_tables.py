"""A table of labels, as people save it, to each row's image, label, split and group."""

import os
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import compress, zip_longest
from typing import Any, NamedTuple
from urllib.parse import unquote

from plainfit.errors import UserError, abbreviate, doubt
from plainfit.imaging.folders import STORED_IMAGE, label_in_name
from plainfit.logs import log
from plainfit.names import (
    FORMULA,
    JOINER,
    LEAVE_OUT,
    LISTING_HEADER,
    MISSING,
    NAMED_GROUP,
    SUBJECT,
    loosely,
    subject_name,
)
from plainfit.options.options import Config, completed, guesses_groups, named_group_column, updated
from plainfit.tables import table_columns
from plainfit.tables.table_cells import (
    LABEL_COLUMNS,
    PATH_COLUMNS,
    Table,
    column_chosen,
    column_named,
    read_table,
    simple,
)
from plainfit.tables.table_paths import find_images

Labels = list  # for each row its label or, with multi_label, a tuple of all its labels
Known = Collection[str]  # the classes of the set that a table amends, which settle how its cells are meant
NOT_MARKED = {"", "0", "false", "no", "falsch", "faux", "falso", "onwaar"}  # a spreadsheet translates false
PUBLISHED_TABLES = ("metadata.csv", "metadata.jsonl", "_classes.csv")  # as Hugging Face and Roboflow name theirs


class Row(NamedTuple):
    """What a table says of one image."""

    path: str
    stamp: tuple[int, int] | None  # size and modification time; None for an image that is no file
    label: Any  # with multi_label, a tuple of all its labels
    split: str | None  # from a split column
    subject: str | None  # from group_column, or a column of patients
    is_guess: bool  # predict.py wrote it, and nobody has marked it as checked


def is_own_listing(table: Table) -> bool:
    """Written by `listing_bytes`, so its labels are exact, and the options for the user's tables do not apply."""
    folder, name = os.path.split(table.file)
    in_run = name == "val_split.csv" and os.path.exists(os.path.join(folder, "config.yaml"))
    return table.header == LISTING_HEADER or (in_run and table.header == LISTING_HEADER[:2])


def guessed_rows(table: Table) -> list[bool]:
    """In a table of predict.py's, a row is a guess for as long as it has its probability."""
    at = column_named(table.header, ["probability", "probabilities"])
    names = set(map(simple, table.header))
    if at is None or not (names & {"path", "error"} and names & {"label", "labels"}):
        return [False] * len(table.rows)
    labels = table.named_column("labels")  # with several, no probability goes with no label
    return [
        bool(cell) or (table.header[at] == "probabilities" and not own)
        for cell, own in zip(table.column(at), labels, strict=True)
    ]


def open_table(file: str, cfg: Config) -> Table:
    if os.path.basename(file) == "val_split.csv" and cfg.path_column:
        with suppress(UserError):
            if is_own_listing(table := read_table(file)):
                return table
    return read_table(file, cfg.path_column, getattr(cfg, "label_column", None))


def open_with_fitting_options(file: str, cfg: Config) -> tuple[Table, Config]:
    """The options name the columns of the data's table. Another table need not have those, and may have our own."""
    try:
        table = open_table(file, cfg)
    except UserError:
        cfg = updated(cfg, path_column=None)
        table = open_table(file, cfg)
    has_usual_labels = column_named(table.header, LABEL_COLUMNS) is not None
    if table.header[:2] in (["path", "label"], ["path", "labels"]) and not has_columns(table, cfg.label_column, False):
        cfg = updated(cfg, path_column=None, label_column=None)
        table.image_at = 0
    named = {"label_column": cfg.label_column, "group_column": named_group_column(cfg)}
    absent = {key: None for key, name in named.items() if name and not has_columns(table, name)}
    return table, updated(cfg, **absent, label_pattern=None if has_usual_labels else cfg.label_pattern)


def has_columns(table: Table, option: str | None, by_number: bool = True) -> bool:
    names = [option] if option and column_chosen(table.header, option) is not None else (option or "").split(",")
    return all(column_chosen(table.header, name) is not None and (by_number or not name.isdecimal()) for name in names)


def unescaped(table: Table, cells: list[str], tidy: Callable[[str], str] = str) -> list[str]:
    marks = table.column(column_named(table.header, LISTING_HEADER[2:]) or len(table.header))
    return [
        unquote(cell, errors="surrogateescape") if mark == "yes" else tidy(cell)
        for cell, mark in zip(cells, marks, strict=True)
    ]


def image_cells(table: Table) -> list[str]:
    cells = table.column(table.image_at)
    if "" in cells:
        lines = [line for line, cell in zip(table.lines, cells, strict=True) if not cell]
        raise UserError(
            f"{table.file}: {table.title(table.image_at)} is empty in line{'s' * (len(lines) > 1)} "
            f"{abbreviate(lines)}. Each row needs one image: name it, delete the row, or choose another column with "
            "--path-column."
        )
    paths = unescaped(table, cells, lambda cell: cell.replace("\\", "/"))
    return [os.path.expanduser(path) if path.startswith("~/") else path for path in paths]  # as the pages save them


def incomplete_row(table: Table, row: int, advice: str) -> UserError:
    cells = abbreviate(map(repr, table.rows[row]), 4)
    return UserError(f"{table.where(row)}: needs one image and one label, but has {cells}{advice}")


def label_cells(table: Table, at: int) -> list[str]:
    cells = table.column(at)
    guarded = {cell: cell[1:] for cell in set(cells) if cell[:1] == "'" and FORMULA.match(cell[1:])}
    cells = [guarded.get(cell, cell) for cell in cells] if guarded else cells
    return unescaped(table, cells) if table.header == LISTING_HEADER else cells


@dataclass
class Columns:
    labels: list[int]  # none with label_pattern
    split: int | None = None
    split_meanings: dict[str, str] = field(default_factory=dict)  # for the cells of that column that need one
    group: int | None = None
    is_group_guessed: bool = False

    def splits(self, table: Table) -> list[str]:
        """Each row's, or an empty list if there is no such column."""
        cells = [] if self.split is None else table.column(self.split)
        return [self.split_meanings.get(cell, cell) for cell in cells]


def choose_columns(table: Table, cfg: Config, known: Known = ()) -> Columns:
    if not table.rows:
        raise UserError(f"{table.file} has no rows{' below its header' * table.has_header}")
    if is_own_listing(table) and not named_group_column(cfg):
        return Columns(labels=[1])
    group = table.chosen(cfg.group_column, "--group-column") if named_group_column(cfg) else None
    label = column_named(table.header, [cfg.label_column]) if cfg.label_column else None
    split, meanings = table_columns.split_column(table, [at for at in (table.image_at, label) if at is not None])
    if known and split is None:  # the audit's column keeps a test image that this run does not use out of training
        split = column_named(table.header, ["in_split"])
    is_guessed = group is None and guesses_groups(cfg) and not cfg.group_pattern
    if is_guessed:
        label = column_named(table.header, LABEL_COLUMNS) if label is None and not cfg.label_pattern else label
        is_the_labels = label is None and not cfg.label_pattern and len(table.header) - (split is not None) < 3
        group = None if is_the_labels else table_columns.subject_column(table, [table.image_at, label])
    if cfg.label_pattern:
        return Columns([], split, meanings, group, is_guessed)
    taken = [at for at in (table.image_at, split, group) if at is not None]
    labels = table_columns.label_columns(table, cfg.label_column, cfg.multi_label, taken, known)
    if not labels:
        raise UserError(
            f"{table.file}: no image column ({abbreviate(PATH_COLUMNS, 5)}) with a label column "
            f"({abbreviate(LABEL_COLUMNS, 3)}). Its first row is {table.separator.join(table.rows[0])[:100]!r}. Add a "
            "header, give the columns by name or number with --path-column and --label-column, or take labels from "
            "file names with --label-pattern."
        )
    return Columns(labels, split, meanings, None if group in labels and is_guessed else group, is_guessed)


def holds_labels(file: str, cfg: Config, by_name: bool) -> bool:
    """Whether a file that lies among images is their table, and not a README, a list of classes or a checksum file.
    `by_name` asks for a column that is named as the labels."""
    try:
        table = read_table(file, cfg.path_column, cfg.label_column)
    except UserError:  # a spreadsheet's file with a fault is still the table, and reading it names the fault
        return not by_name and not file.lower().endswith(".txt")
    if any(guessed_rows(table)):
        return False
    named = column_named(table.header, [cfg.label_column] if cfg.label_column else LABEL_COLUMNS)
    if named is not None:
        return any(table.column(named))
    others = [table.column(at) for at in range(len(table.header)) if at != table.image_at]
    return not by_name and any(any(cells) and (len(set(cells)) < len(cells) or table.has_header) for cells in others)


def crosses_folders(file: str, cfg: Config) -> bool:
    """Whether the table gives different labels to the images of one folder."""
    table = open_table(file, cfg)
    labels = table.column(choose_columns(table, cfg).labels[0])
    pairs = {(path.split("/")[0], label) for path, label in zip(image_cells(table), labels, strict=True)}
    return len(pairs) > len(dict(pairs))


def table_of_folder(folder: str, tables: list[str], has_classes: bool, cfg: Config) -> str | None:
    """Which of a folder's `tables` labels its images. Class folders come first, unless a well-known table gainsays."""
    published = [path for path in tables if os.path.basename(path).lower() in PUBLISHED_TABLES]
    if len(tables) > 20:  # captions or boxes, a file for each image
        tables = [path for path in tables if path in published or not path.lower().endswith(".txt")][:20]
    tables = [path for path in tables if holds_labels(path, cfg, by_name=has_classes)]
    published = [path for path in published if path in tables and (not has_classes or crosses_folders(path, cfg))]
    if has_classes and not published:
        return None
    candidates = published or tables
    if len(candidates) > 1:
        raise UserError(f"{folder} holds several tables of labels: {abbreviate(candidates)}. Name the one to use.")
    return candidates[0] if candidates else None


def labels_of(table: Table, columns: list[int], cfg: Config, known: Known) -> Labels:
    if len(columns) > 1:
        lists = table_columns.flagged_labels(table, columns)
        if cfg.multi_label:
            return lists
        for row, labels in enumerate(lists):
            if len(labels) != 1:
                raise UserError(
                    f"{table.where(row)} has {len(labels)} labels in its 0/1 columns ({abbreviate(labels) or 'none'}). "
                    "If an image can have any number, add --multi-label true. Otherwise give --label-column."
                )
        return [labels[0] for labels in lists]
    cells, exact = label_cells(table, columns[0]), is_own_listing(table)
    as_written = cells
    if not exact:
        cells = [table_columns.without_choices(cell) if cell[:1] == "{" else cell for cell in cells]
    missing = {cell for cell in set(cells) if MISSING.fullmatch(cell) or "\n" in cell}.difference(known)
    if exact or cfg.class_map:  # which says what is a class
        missing &= {""}
    if cfg.multi_label:
        missing -= {""}
    if missing:
        row = next(row for row, cell in enumerate(cells) if cell in missing)
        advice = f". '{cells[row]}' is a missing value: give the label, or list it as a class in a --class-map file."
        if not cells[row]:
            advice = ". Give the label, or add --multi-label true if an image can have none."
        raise incomplete_row(table, row, "" if "\n" in cells[row] else advice)
    if not cfg.multi_label:
        return cells
    if exact:
        return [tuple(filter(None, cell.split(JOINER))) for cell in cells]
    # Beside Label Studio's lists, a bare cell is one choice, whatever spaces it holds.
    has_choices = cells != as_written
    is_ours = table.header[0] == "path" and {"probabilities", "in_split"} & set(table.header)
    by_cell = table_columns.label_lists(cells, JOINER if is_ours else None, known)
    if has_choices:
        by_cell |= {cell: (cell,) for cell in set(cells) if cell[:1] not in ("[", "")}
    return [by_cell[cell] for cell in cells]


def respelled(table: Table, labels: Labels, cfg: Config, training: bool) -> Labels:
    distinct: set = set(labels)
    names = {name for several in distinct for name in several} if cfg.multi_label else distinct
    spelling: dict = table_columns.one_spelling(table.file, names, bool(cfg.class_map))
    if cfg.multi_label:
        spelling |= {several: tuple(spelling[name] for name in several) for several in distinct}
    elif training and not cfg.class_map:  # which says what is a class
        finding = table_columns.doubt_of_classes(table.file, set(spelling.values()), len(labels))
        if finding:
            doubt(finding)
    return [spelling[label] for label in labels]


def unlabelled_test_rows(table: Table, columns: Columns) -> list[str]:
    """A competition's table lists its test images without their labels."""
    is_test = [split == "test" for split in columns.splits(table)]
    cells = {cell for at in columns.labels for cell in compress(table.column(at), is_test)}
    if not cells or not all(map(MISSING.fullmatch, cells)):
        return [""] * len(table.rows)
    log(f"{table.file}: left out the {sum(is_test)} test rows, which have no labels")
    return ["no label" if flag else "" for flag in is_test]


def undecided_rows(table: Table, columns: Columns) -> list[str]:
    """Those that predict.py has marked, and the tasks that nobody has answered in Label Studio."""
    reasons = [""] * len(table.rows)
    for name in ("unsure", "unfamiliar"):
        if (at := column_named(table.header, [name])) is not None and at not in columns.labels:
            is_marked = [loosely(cell) not in NOT_MARKED for cell in table.column(at)]
            reasons = [name if marked else reason for marked, reason in zip(is_marked, reasons, strict=True)]
    if len(columns.labels) == 1:
        errors = table.named_column("error")
        annotations = table.named_column("annotation_id")
        is_label_studio = "annotation_id" in table.header or table.header[columns.labels[0]] == "choice"
        for row, label in enumerate(table.column(columns.labels[0])):
            if is_label_studio and not (label or annotations[row]):
                reasons[row] = "unanswered"
            if label in ("_unsure", "_unfamiliar") or (errors[row] and not label):
                reasons[row] = label[1:] or "unreadable"
    for reason, count in Counter(filter(None, reasons)).items():
        advice = "" if reason in ("unreadable", "unanswered") else " To use one, check its label and clear that mark."
        log(f"{table.file}: left out {count} rows that are marked {reason}.{advice}")
    return [reason and f"marked {reason}" for reason in reasons]


def uncertain_rows(table: Table, columns: Columns) -> list[str]:
    is_uncertain = table_columns.uncertain_rows(table, columns.labels) if len(columns.labels) > 1 else []
    lines = list(compress(table.lines, is_uncertain))
    finding = f"{len(lines)} rows in which a label is marked as uncertain, with -1 or ?"
    if len(lines) > len(table.rows) / 2:
        raise UserError(
            f"{table.file} has {finding}, which is most of them. "
            "Write 0 or 1 in those cells, or take only the columns that you need: --label-column a,b,c"
        )
    if not lines:
        return [""] * len(table.rows)
    log(f"{table.file}: left out {finding}: line {abbreviate(lines, 5)}")
    return ["a label is uncertain" if flag else "" for flag in is_uncertain]


def unwanted_rows(table: Table, columns: Columns) -> list[str]:
    cells = table.column(columns.labels[0]) if len(columns.labels) == 1 else [""] * len(table.rows)
    reasons = [f"labelled {LEAVE_OUT}" if cell.lower() == LEAVE_OUT else "" for cell in cells]
    if count := sum(map(bool, reasons)):
        log(f"{table.file}: left out {count} rows that are labelled {LEAVE_OUT}")
    return reasons


Filter = Callable[[Table, Columns], list[str]]  # for each row, why it is left out, or nothing
FILTERS: list[Filter] = [unlabelled_test_rows, undecided_rows, uncertain_rows]


class Listing(NamedTuple):
    rows: list[Row]
    unused: dict[str, str]  # the paths of the other rows, and why


def rows_of(
    table: Table, cfg: Config, excluded: Callable[[str], bool] | None, training: bool = False, known: Known = ()
) -> Listing:
    """A file that is not there keeps its place, and is later named as unreadable."""
    if not training and named_group_column(cfg) and column_chosen(table.header, cfg.group_column) is None:
        cfg = updated(cfg, group_column=None)  # only the training part must name its groups
    columns = choose_columns(table, cfg, known)
    # In an amendment, a row that is labelled _leave_out takes its image out of the set.
    unused = take_unused(table, columns, FILTERS if known else [*FILTERS, unwanted_rows], cfg)
    files, folder = images_of(table, cfg, excluded)
    if excluded:
        table.take([excluded(path) for path, _ in files])
        files = [(path, stamp) for path, stamp in files if not excluded(path)]
    paths = [path for path, _ in files]

    labels = labels_of(table, columns.labels, cfg, known) if columns.labels else labels_in_names(paths, cfg)
    log(description(table, columns, folder))
    if not (is_own_listing(table) or known):
        labels = respelled(table, labels, cfg, training)

    splits, subjects = columns.splits(table), subjects_of(table, columns, paths, must_be_whole=training)
    if training and not cfg.train_split:
        refuse_unknown_splits(table, splits)

    facts = zip_longest(files, labels, splits, subjects, guessed_rows(table))
    rows = [Row(path, stamp, label, split, own, bool(guess)) for (path, stamp), label, split, own, guess in facts]
    return Listing(one_row_an_image(table, rows) if cfg.multi_label else rows, unused)


def take_unused(table: Table, columns: Columns, filters: list[Filter], cfg: Config) -> dict[str, str]:
    """Moves rows out of the table, and gives the path and the reason of each."""
    unused: dict[str, str] = {}
    for reasons in (reasons_of(table, columns) for reasons_of in filters):
        cells = table.take(list(map(bool, reasons))).column(table.image_at)
        unused |= {cell.replace("\\", "/"): why for cell, why in zip(cells, filter(None, reasons), strict=True) if cell}
    paths = [os.path.join(cfg.image_dir or os.path.dirname(table.file), cell) for cell in unused]
    with suppress(UserError):  # such images need not be there
        paths = find_images(table.file, list(unused), cfg.image_dir)[0]
    return dict(zip(paths, unused.values(), strict=True))


def labels_in_names(paths: list[str], cfg: Config) -> Labels:
    labels = [label_in_name(path, cfg.label_pattern) for path in paths]
    return [(label,) for label in labels] if cfg.multi_label else labels


def images_of(table: Table, cfg: Config, excluded: Callable[[str], bool] | None) -> tuple[list[tuple[str, Any]], str]:
    """Each row's path and stamp, and the images' folder. Samples of shards or of a torchvision set have no stamp."""
    cells = image_cells(table)
    is_stored = table.header[:2] == LISTING_HEADER[:2] and all(map(STORED_IMAGE.match, cells))
    if cells and is_stored and not os.path.exists(os.path.join(os.path.dirname(table.file), cells[0])):
        return [(cell, None) for cell in cells], os.path.dirname(cells[0])
    paths, stamps, folder = find_images(table.file, cells, cfg.image_dir, excluded)
    return list(zip(paths, stamps, strict=True)), folder


def subjects_of(table: Table, columns: Columns, paths: list[str], must_be_whole: bool) -> list[str]:
    if columns.group is None:
        return []
    header, cells = table.header[columns.group], table.column(columns.group)
    word = SUBJECT.fullmatch(simple(header)) if columns.is_group_guessed else None
    name_of = {cell: subject_name(word[1] if word else NAMED_GROUP, cell) for cell in set(cells)}
    subjects = [name_of[cell] for cell in cells]
    if must_be_whole and not word and "" in subjects:
        row = subjects.index("")
        raise UserError(f"{table.where(row)}: {paths[row]} has no group in '{header}'. Give every row one.")
    return subjects


def refuse_unknown_splits(table: Table, splits: list[str]) -> None:
    for row, split in enumerate(splits):
        if split not in ("train", "val", "test", "none"):
            raise UserError(
                f"{table.where(row)}: the split '{split}' is not train, val or test. Mend it, or say "
                "which values you mean with --train-split and --val-split."
            )


def one_row_an_image(table: Table, rows: list[Row]) -> list[Row]:
    """A table may have a row for each label. Then an image's first row gets all its labels."""
    if len({row.path for row in rows}) == len({(row.path, frozenset(row.label)) for row in rows}):
        return rows
    joined: dict[str, Row] = {}
    for row in rows:
        first = joined.get(row.path)
        joined[row.path] = first._replace(label=first.label + row.label) if first else row
    log(f"{table.file}: the rows of one image are joined, which leaves {len(joined)} images")
    return list(joined.values())


def description(table: Table, columns: Columns, folder: str) -> str:
    """Everything that was inferred, in one line."""
    labels = (
        f"the {len(columns.labels)} columns of 0 and 1 ({abbreviate((table.header[at] for at in columns.labels), 30)})"
    )
    if len(columns.labels) < 2:
        labels = table.title(columns.labels[0]) if columns.labels else "the file names"
    facts = [f"{len(table.rows)} rows"]
    if not table.has_header:
        facts[0] += f" from line {abbreviate(table.lines[:1])}, with {len(table.header)} columns and no header"
    facts += [f"images from {table.title(table.image_at)}, in {folder}", f"labels from {labels}"]
    facts += [] if columns.split is None else [f"splits from {table.title(columns.split)}"]
    facts += [] if columns.group is None else [f"groups from {table.title(columns.group)}"]
    return f"{table.file}: {'; '.join(facts)}"


def listed_paths(file: str, cfg: Config) -> list[str]:
    """The images of a table or plain list, in its order, whether or not it has labels."""
    table = open_table(file, completed(cfg))
    if not table.rows:
        raise UserError(f"{file} lists no images")
    paths, _, folder = find_images(file, image_cells(table), getattr(cfg, "image_dir", None))
    log(f"{file}: {len(paths)} rows from line {table.lines[0]}; images from {table.title(table.image_at)}, in {folder}")
    return paths
