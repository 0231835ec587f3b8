"""Which of a table's columns hold the labels, splits and groups, and what their cells mean."""

import ast
import json
import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import compress

from plainfit.errors import UserError, some
from plainfit.logs import log
from plainfit.names import JOINER, SPLIT_NAMES, loosely, without_zero_fraction
from plainfit.tables.table_cells import LABEL_COLUMNS, PATH_COLUMNS, SPACES, Table, column_chosen, column_named, simple

FLAGS = dict.fromkeys(["1", "true", "yes", "x"], True) | dict.fromkeys(["0", "false", "no", ""], False)
UNCERTAIN = {"-1", "?", "uncertain", "unknown", "unsure"}  # among flags, as in chest X-ray sets; taken for absent
FRACTION = re.compile(r"-?\d*[.,]\d+([eE][-+]?\d+)?")
SPLIT_COLUMNS = ["split", "set", "subset", "dataset", "partition", "phase", "usage", "isvalid", "istrain", "istest"]
FLAG_SPLITS = {"isvalid": ("train", "val"), "istrain": ("test", "train"), "istest": ("train", "test")}  # if 0, if 1
SUBJECT = re.compile(r"^(patient|subject|person|lesion|case|study|slide|specimen|video|group)(id|no|number)?$")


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
    knows_uncertain: bool = True,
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
    uncertain = UNCERTAIN if knows_uncertain else ()
    flags = [at for at in others if at in of_classes or holds_flags(table.column(at), uncertain)]
    if len(flags) > 1 and (table.has_header or (flags == others and all(table.column(flags[-1])))):
        if unused := [table.header[at] for at in others if at not in flags]:
            log(f"Note: {table.file}: not taken for labels, as they hold more than 0 and 1: {some(unused)}")
        return flags
    if len(others) < 2:
        return others
    if table.has_header:
        raise UserError(
            f"{table.file}: no label column ({some(LABEL_COLUMNS, 3)}). "
            f"Choose among {some((table.header[at] for at in others), 30)} with --label-column."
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


def holds_flags(cells: list[str], uncertain: Collection[str]) -> bool:
    """A few other cells do not hide such a column: they are refused by line."""
    counts = Counter(loosely(cell) for cell in cells if cell)
    flags = sum(count for cell, count in counts.items() if cell in FLAGS)
    unsure = sum(count for cell, count in counts.items() if cell in uncertain)
    return flags > 0 and flags + unsure > 0.8 * counts.total()


def flagged_labels(table: Table, columns: list[int]) -> list[tuple[str, ...]]:
    labels: list[tuple[str, ...]] = [()] * len(table.rows)
    for at in columns:
        cells = table.column(at)
        meanings = {cell: FLAGS.get(loosely(cell)) for cell in set(cells)}
        if unsure := sorted(cell for cell in meanings if loosely(cell) in UNCERTAIN):
            meanings |= dict.fromkeys(unsure, False)
            count = sum(cell in unsure for cell in cells)
            log(f"Note: {table.file}: {some(unsure)} in {table.title(at)} is taken for absent, in {count} rows")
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
            f"{file}: the labels {some(alike)} differ only in letter case. "
            "Spell them one way, or list the classes that you mean in a --class-map file."
        )
    numbers = Counter(map(without_zero_fraction, labels))
    return {label: whole if numbers[whole := without_zero_fraction(label)] > 1 else label for label in labels}


def warn_of_doubtful_classes(file: str, classes: set[str]) -> None:
    fractions = sorted(name for name in classes if FRACTION.fullmatch(without_zero_fraction(name)))
    if fractions and all(FRACTION.fullmatch(name) or name.lstrip("-").isdecimal() for name in classes):
        log(
            f"Warning: {file}: the labels look like amounts ({some(fractions, 3)}), and are taken as {len(classes)} "
            "classes with no order. To predict amounts, group them into a few grades, or use a regression tool."
        )
        return
    lists = label_lists(classes)
    several = sorted(name for name, parts in lists.items() if len(parts) > 1)
    # 'rust scab' beside 'rust' and 'scab' is a list, and 'sea lion' beside 'lion' is a name.
    recombined = len({part for parts in lists.values() for part in parts}) < len(classes)
    if telling := [name for name in several if recombined or {*lists[name]} <= classes or re.search(r"[|;]|^\[", name)]:
        log(
            f"Warning: {file}: '{telling[0]}' looks like several labels, and is taken as one class. "
            "If an image can have several, add --multi-label true."
        )


def suggest_groups(table: Table, taken: list[int], classes: int) -> None:
    for at, name in enumerate(table.header):
        subject = SUBJECT.search(simple(name))
        if at in taken or not (subject or re.search(r"[\W_](?i:id)$|[a-z]I[dD]$", name)):
            continue
        groups = len(set(table.column(at)))
        if (1 if subject else classes) < groups < len(table.rows):  # a class's own number is no group
            log(
                f"Note: {len(table.rows)} rows share {groups} values of '{name}'. If images with one value show the "
                f"same subject, keep them on one side of the split: --group-column {shlex.quote(name)}"
            )
            return
