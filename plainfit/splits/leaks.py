"""Mark the scored images that a training image gives away. train.py, evaluate.py and audit.py all find them here."""

import os
from collections import Counter, defaultdict

import numpy as np

from plainfit.data.image_table import TEST, TRAIN, VAL, ImageTable
from plainfit.errors import abbreviate, doubt, quoted
from plainfit.logs import log
from plainfit.splits.groups import Evidence

FEWEST_SCORED = 10  # images that leaks may leave
ENOUGH_WITHOUT_A_CLASS = 100  # images. With so many, of most classes, a score is worth having if it names the rest.
PARTS = {VAL: "validation", TEST: "test"}


def partners(evidence: Evidence, rows: np.ndarray, others: np.ndarray) -> dict[int, int]:
    """For each of the `rows` that belongs with any of the `others`, the first such."""
    first = dict(zip(evidence.keys[others[::-1]].tolist(), others[::-1].tolist(), strict=True))
    return {
        row: first[key] for row, key in zip(rows.tolist(), evidence.keys[rows].tolist(), strict=True) if key in first
    }


def with_leaks(table: ImageTable, evidence: list[Evidence]) -> ImageTable:
    """Fills in `leak` and `lookalike`. Held-out images give test images away too, as both came as training images.
    A given validation part only chooses the model, so a test image that it resembles is a look-alike."""
    train, val, test = (table.rows(split) for split in (TRAIN, VAL, TEST))
    training_part = np.concatenate([train, val[(table.is_first | table.is_decided | table.is_added)[val]]])
    scored = np.concatenate([val, test])
    scored = scored[~table.is_decided[scored]]
    cells = {name: getattr(table, name).copy() for name in ("group", "leak", "lookalike", "note")}
    group, leak, lookalike, note = cells.values()
    group[scored] = np.where(group[scored] == "", table.subject[scored], group[scored])
    val, test = np.intersect1d(val, scored), np.intersect1d(test, scored)

    for each in (each for each in evidence if each.is_proof):
        for row, partner in (partners(each, val, train) | partners(each, test, training_part)).items():
            if leak[row]:
                continue
            group[partner] = group[partner] or f"set of row {partner + 1}"
            leak[row] = table.whole_path(partner) if each.is_picture else table.subject[partner] or group[partner]
            group[row], note[row] = group[partner], each.name
    for each in evidence:
        for row, partner in (partners(each, val, train) | partners(each, test, table.rows(TRAIN, VAL))).items():
            if not (leak[row] or lookalike[row]):
                lookalike[row], note[row] = table.whole_path(partner), note[row] or each.name
    return table.changed(slice(None), **cells)


def without_added_leaks(table: ImageTable, evidence: list[Evidence]) -> ImageTable:
    """An image that --amend adds gives way to a scored one, so that all rounds score the same images."""
    added, proof = np.flatnonzero(table.is_added & (table.split == TRAIN)), [each for each in evidence if each.is_proof]
    if not len(added):
        return table
    scored = table.rows(VAL, TEST)
    gone = {row: partner for each in proof for row, partner in partners(each, added, scored).items()}
    if gone:
        log(f"Left out {len(gone)} added images that belong with scored ones: {abbreviate(table.path[list(gone)], 2)}")
    skipped_folds = defaultdict(list)
    for fold in range(1, table.fold.max() + 1):
        for row in {row for each in proof for row in partners(each, added, np.flatnonzero(table.fold == fold))}:
            skipped_folds[row].append(fold)
    table = table.changed(list(skipped_folds), skipped_folds=list(map(tuple, skipped_folds.values())))
    notes = [f"added, and belongs with {table.whole_path(partner)}" for partner in gone.values()]
    return table.without(np.array(list(gone), np.int64), notes)


def emptied_classes(table: ImageTable, rows: np.ndarray) -> list[str]:
    return sorted(table.class_sizes(rows).keys() - table.class_sizes(rows[table.leak[rows] == ""]).keys())


def refuse_leaking_part(table: ImageTable, split: str) -> None:
    """For a part that came with the set."""
    rows = table.rows(split)
    leaking, left = rows[table.leak[rows] != ""], rows[table.leak[rows] == ""]
    emptied = emptied_classes(table, rows)
    is_enough = len(left) >= ENOUGH_WITHOUT_A_CLASS and len(emptied) < len(table.class_sizes(left))
    if not len(leaking) or (len(left) >= FEWEST_SCORED and (table.multi_label or not emptied or is_enough)):
        return
    reasons = Counter(table.note[leaking])
    is_by_ids = not {"identical files", "copies"}.issuperset(reasons)
    training_part = table.location(TRAIN)
    anew = f"give only the training part, as --data {quoted(training_part)}, or " * os.path.exists(training_part)
    doubt(
        f"{len(leaking)} of the {len(rows)} {PARTS[split]} images of {table.location(split)} belong with training "
        f"images, by {abbreviate(reasons)}, as {table.path[leaking[0]]} does with {table.leak[leaking[0]]}. That "
        f"leaves {f'none of {abbreviate(emptied, 3)}' if emptied else 'too few'} to score. To have the split cut anew "
        f"around them, {anew}put all images in one folder or table without splits."
        + " If the ids mean other subjects in each part, add --group-column none"
        * is_by_ids
    )


def describe(table: ImageTable) -> None:
    for split, title in PARTS.items():
        rows = table.rows(split)
        if len(leaking := rows[table.leak[rows] != ""]):
            examples = abbreviate((f"{table.path[row]} ({table.leak[row]})" for row in leaking), 2)
            log(f"{len(leaking)} {title} images belong with training images, and do not count: {examples}")
        if len(leaking) and (emptied := emptied_classes(table, rows)):
            log(f"Warning: that leaves no {title} image of {abbreviate(emptied)}, so the score says nothing of those")
        if count := sum(map(bool, table.lookalike[rows])):
            log(f"{count} {title} images look like training images. They count, and a second figure leaves them out.")
        trained = set(table.group[table.rows(TRAIN)]) - {""}
        is_unmarked = (table.leak[rows] == "") & (table.lookalike[rows] == "")
        if count := sum(group in trained for group in table.group[rows[is_unmarked]]):
            log(
                f"Warning: {count} {title} images share a group with training images. As they have no leak, they count."
            )
