"""Which of a table's columns hold the labels, splits and groups, and what their cells mean."""

import ast
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import compress

from plainfit.errors import UserError, abbreviate
from plainfit.logs import log
from plainfit.names import JOINER, MISSING, SPLIT_NAMES, SUBJECT, SUBJECTS, loosely, without_zero_fraction
from plainfit.tables.table_cells import LABEL_COLUMNS, PATH_COLUMNS, SPACES, Table, column_chosen, column_named, simple

FLAGS = dict.fromkeys(["1", "true", "yes", "x"], True) | dict.fromkeys(["0", "false", "no", ""], False)
UNCERTAIN = {"-1", "?", "uncertain", "unknown", "unsure"}  # among flags, as in chest X-ray sets
FEWEST_SUBJECTS = 3  # a column with two values says what kind an image is, and names no patients
LEAST_SHARE_OF_LISTS = 0.1  # of the classes; ImageNet has a few names that are made of its others
FEWEST_BESIDE_A_NAME = 5  # classes, for a single such name to be taken for one
MOST_GRADES = 10  # more different fractions than these are amounts
AMOUNT = re.compile(r"[$€£]? ?-?(\d*[.,])?\d+([eE][-+]?\d+)? ?[$€£%]?")
SPLIT_COLUMNS = ["split", "set", "subset", "dataset", "partition", "phase", "usage", "isvalid", "istrain", "istest"]
FLAG_SPLITS = {"isvalid": ("train", "val"), "istrain": ("test", "train"), "istest": ("train", "test")}  # if 0, if 1


def split_column(table: Table, taken: list[int]) -> tuple[int | None, dict[str, str]]:
    """The column, and which of 'train', 'val' and 'test' each of its values means. Other values stay as they are."""
    for name in SPLIT_COLUMNS:
        at = column_named(table.header, [name])
        if at is None or at in taken:
            continue
        cells = table.column(at)
        meanings = {flag: FLAG_SPLITS[name][on] for flag, on in FLAGS.items() if flag} if name in FLAG_SPLITS else {}
        splits = {cell: (SPLIT_NAMES | meanings).get(loosely(cell), loosely(cell)) for cell in set(cells)}
        if name == "split" or "train" in splits.values():  # the other names may mean something else
            return at, splits
    return None, {}


def label_columns(
    table: Table,
    chosen: str | None,
    multi_label: bool,
    taken: list[int],
    known: Collection[str] = (),
) -> list[int]:
    """One column of labels, or several: one of 0 and 1 for each class. Empty if the table has only images."""
    if chosen:
        is_list = "," in chosen and column_chosen(table.header, chosen) is None
        return [table.chosen(name.strip(), "--label-column") for name in (chosen.split(",") if is_list else [chosen])]
    named = column_named(table.header, LABEL_COLUMNS)
    if named is not None and named not in taken:
        return [named]
    classes = {loosely(name) for name in known if table.has_header}
    of_classes = [at for at, name in enumerate(table.header) if loosely(name) in classes]  # perhaps left empty
    others = [at for at in range(len(table.header)) if at not in taken and (at in of_classes or any(table.column(at)))]
    others = [at for at in others if simple(table.header[at]) not in ("", "unnamed0", "index", *PATH_COLUMNS)]
    flags = [at for at in others if at in of_classes or holds_flags(table.column(at))]
    if len(flags) > 1 and (table.has_header or (flags == others and all(table.column(flags[-1])))):
        if unused := [table.header[at] for at in others if at not in flags]:
            log(f"Note: {table.file}: not taken for labels, as they hold more than 0 and 1: {abbreviate(unused)}")
        return flags
    if len(others) < 2:
        return others
    if table.has_header:
        raise UserError(
            f"{table.file}: no label column ({abbreviate(LABEL_COLUMNS, 3)}). "
            f"Choose among {abbreviate((table.header[at] for at in others), 30)} with --label-column."
        )
    after = [at for at in others if at > table.image_at]
    if not after:
        return others[-1:]
    last_cells = table.column(after[-1])
    if multi_label or (table.separator == SPACES and not all(last_cells)):  # the rest of the line is one cell
        joiner, first = (SPACES if table.separator == SPACES else JOINER), after[0]
        table.rows = [(*row[:first], joiner.join(row[first:]), *row[first + 1 :]) for row in table.rows]
    elif not all(last_cells) and not all(table.column(after[1])):
        longer = next(row for row, cell in enumerate(last_cells) if cell)
        raise UserError(
            f"{table.where(longer)} has more cells than other rows. If they are all labels, add --multi-label true. "
            "Otherwise give the label's column by number, with --label-column."
        )
    return after[:1]


def holds_flags(cells: list[str], uncertain: Collection[str] = UNCERTAIN) -> bool:
    """A few other cells do not hide such a column: they are refused by line."""
    counts = Counter(loosely(cell) for cell in cells if cell)
    flags = sum(count for cell, count in counts.items() if cell in FLAGS)
    unsure = sum(count for cell, count in counts.items() if cell in uncertain)
    return flags > 0 and flags + unsure > 0.8 * counts.total()


def uncertain_rows(table: Table, columns: list[int]) -> list[bool]:
    """Those that do not say whether a label is there. Where a table has only 1 and -1, that is its word for absent."""
    meanings = {cell: loosely(cell) for at in columns for cell in set(table.column(at))}
    has_own_absent = any(meaning and FLAGS.get(meaning) is False for meaning in meanings.values())
    marks = UNCERTAIN if has_own_absent or "" in meanings else UNCERTAIN - {"-1"}
    by_column = ([meanings[cell] in marks for cell in table.column(at)] for at in columns)
    return list(map(any, zip(*by_column, strict=True)))


def flagged_labels(table: Table, columns: list[int]) -> list[tuple[str, ...]]:
    labels: list[tuple[str, ...]] = [()] * len(table.rows)
    for at in columns:
        cells = table.column(at)
        meanings = {cell: FLAGS.get(loosely(cell)) for cell in set(cells)}
        if unsure := sorted(cell for cell in meanings if loosely(cell) in UNCERTAIN):
            meanings |= dict.fromkeys(unsure, False)  # see `uncertain_rows`
        if None in meanings.values():
            row = next(row for row, cell in enumerate(cells) if meanings[cell] is None)
            raise UserError(
                f"{table.where(row)}: {table.title(at)} needs 0 or 1, but has '{cells[row]}'. "
                "If it is no class, name the columns that are: --label-column a,b,c."
            )
        for row in compress(range(len(cells)), map(meanings.get, cells)):
            labels[row] += (table.header[at],)
    return labels


def without_choices(cell: str) -> str:
    """Label Studio writes one choice bare, and several as {"choices": [...]}."""
    found = re.fullmatch(r'\{\s*"choices"\s*:\s*(\[.*\])\s*\}', cell)
    return found[1] if found else cell


def written_list(cell: str) -> list[str] | None:
    """The items of a JSON or Python list, or of [a, b] and NumPy's ['a' 'b']. None for other cells."""
    if cell[:1] + cell[-1:] not in ("[]", "{}") and not re.fullmatch(r"\((['\"].*|[\d, ]*)\)", cell):
        return None
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError):
            items = parse(re.sub(r"'\s+'", "', '", cell))
            if isinstance(items, list | tuple | set):
                return [str(item) for item in items]
    return [item.strip(" '\"") for item in cell[1:-1].split("," if "," in cell else None)]


def label_lists(
    cells: Iterable[str], separator: str | None = None, known: Collection[str] = ()
) -> dict[str, tuple[str, ...]]:
    """Each distinct cell's labels. One separator holds for the whole column, so 'Film Noir' beside 'a|b' is one.
    A few cells cannot show that, so given the `known` classes, spaces part only those."""
    lists = {cell: written_list(cell) if separator is None else None for cell in set(cells)}
    classes = set(map(loosely, known))
    for cell in (cell for cell, items in lists.items() if classes and items is None and not separator):
        is_new_name = not re.search(r"[|;,]", cell) and not classes.issuperset(map(loosely, cell.split()))
        if loosely(cell) in classes or is_new_name:
            lists[cell] = [cell]
    plain = "".join(cell for cell, items in lists.items() if items is None)
    separator = separator or next((mark for mark in JOINER + ";," if mark in plain), None)
    lists = {cell: cell.split(separator) if items is None else items for cell, items in lists.items()}
    return {cell: tuple(filter(None, map(str.strip, items or []))) for cell, items in lists.items()}


def one_spelling(file: str, labels: set[str], has_class_map: bool) -> dict[str, str]:
    """What each label is called. 1.0 beside 1 is 1, but Cat beside cat may be a slip or a class."""
    spellings = Counter(label.casefold() for label in labels)
    if not has_class_map and (alike := sorted(label for label in labels if spellings[label.casefold()] > 1)):
        raise UserError(
            f"{file}: the labels {abbreviate(alike)} differ only in letter case. "
            "Spell them one way, or list the classes that you mean in a --class-map file."
        )
    numbers = Counter(map(without_zero_fraction, labels))
    return {label: whole if numbers[whole := without_zero_fraction(label)] > 1 else label for label in labels}


def doubt_of_classes(file: str, classes: set[str], rows: int) -> str | None:
    """Why a column's cells may not be single classes."""
    confirm = "If they are your classes, list them in a --class-map file."
    if all(map(AMOUNT.fullmatch, classes)):
        are_whole = all(without_zero_fraction(name).lstrip("-").isdecimal() for name in classes)  # perhaps ids
        if len(classes) <= (max(2 * MOST_GRADES, rows / 2) if are_whole else min(MOST_GRADES, max(3, rows / 3))):
            return None
        return (
            f"{file}: the labels look like amounts ({abbreviate(sorted(classes), 3)}), and would be {len(classes)} "
            f"classes with no order. Group them into a few grades, or use a regression tool. {confirm}"
        )
    lists = label_lists(classes)
    uses = Counter(part for parts in lists.values() for part in set(parts))

    def is_list(name: str) -> bool:
        """'rust scab' beside 'rust' and 'scab' is one. 'red apple' beside 'red pear' and 'apple' is a name."""
        parts = lists[name]
        is_reused = sum(uses[part] > 1 for part in parts) >= (1 if re.search(r"[|;]", name) else len(parts))
        return len(parts) > 1 and (
            {*parts} <= classes or name[0] == "[" or (is_reused and bool(re.search(r"[|;,]", name)))
        )

    found = sorted(filter(is_list, classes))
    marked = [name for name in found if re.search(r"[|;]|^\[", name)]  # no name holds those by chance
    fewest = 1 if len(classes) < FEWEST_BESIDE_A_NAME else max(2, LEAST_SHARE_OF_LISTS * len(classes))
    if marked or len(found) >= fewest:
        example = (marked or found)[0]
        return f"{file}: cells such as '{example}' look like several labels. {confirm} Otherwise add --multi-label true"
    return None


def are_ids(values: Collection[str]) -> bool:
    """As P7 and B are, and `portrait` is not."""
    return sum(len(value) < 3 or any(map(str.isdecimal, value)) for value in values) > len(values) / 2


def subject_column(table: Table, taken: list[int | None]) -> int | None:
    """One that names a patient or the like. Other ids, such as a hospital's or a class's, are no such thing, and
    neither is a column that says whether there is a person. Of several, one that is mostly filled
    with ids comes first."""
    ranks = {}
    for at, name in enumerate(table.header):
        if at not in taken and (word := SUBJECT.fullmatch(simple(name))):
            cells = [cell for cell in table.column(at) if not MISSING.fullmatch(cell)]
            are_flags = not word[2] and all(loosely(cell) in FLAGS or loosely(cell) in UNCERTAIN for cell in set(cells))
            if cells and not are_flags:
                are_kinds = len(set(cells)) < FEWEST_SUBJECTS or not are_ids(set(cells))
                ranks[at] = (len(cells) < len(table.rows) / 2, are_kinds, [*SUBJECTS, "group"].index(word[1]))
    return min(ranks, key=ranks.__getitem__, default=None)
