"""Where the images that --amend adds go. They may carry a model's own guesses, so they never validate, and they do not
train where that would give a scored image away."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from plainfit.data.image_set import Source
from plainfit.errors import some
from plainfit.logs import log
from plainfit.splits.cutting import Cut
from plainfit.splits.duplicates import Place


def carried_over(cut: Cut | None, parts: list[Source], copies: list[list[Place]]) -> dict[str, Any]:
    """What a run stores of its split. `cut` is that of the training part before --amend, if it has one.

    Images that must not train are stored by content."""
    train, first = parts[0], parts[0].unamended
    assert first is not None
    row_before = {name: row for row, name in enumerate(first.names)}
    rows_before = np.array([row_before.get(name, -1) for name in train.names])
    is_added = rows_before < 0
    amended_cut = (cut or Cut(np.zeros(len(first), bool))).subset(rows_before)

    def barred_by(is_scored: np.ndarray, scored_parts: list[Source]) -> np.ndarray:
        return np.flatnonzero(is_added & gives_away(train, is_scored, scored_parts, copies))

    def contents(rows: np.ndarray) -> list[int]:
        return [train.content_hash(row) or 0 for row in rows.tolist()]

    barred = barred_by(amended_cut.is_held_out, parts[1:])
    stored: dict[str, Any] = {"left_out": contents(barred)}
    if cut:
        stored |= amended_cut.subset(kept_rows(train, stored["left_out"])).as_stored()
    if cut and cut.fold_of is not None and amended_cut.fold_of is not None:
        folds = range(1, cut.fold_of.max() + 1)
        stored["left_out_of_folds"] = [contents(barred_by(amended_cut.fold_of == fold, [])) for fold in folds]
        if count := len(set().union(*stored["left_out_of_folds"])):
            log(f"{count} added images are left out of the fold that holds out their group, or a copy of them")
    if len(barred):
        names = some((train.names[row] for row in barred), 5)
        log(f"Left out {len(barred)} added images that are copies of scored images, or in their groups: {names}")
    if is_added.any():
        log("Added images only train, so the score says nothing of a class that has no other images")
    held_out = np.flatnonzero(amended_cut.is_held_out).tolist()
    if changed := sum(train.label_names(row) != first.label_names(rows_before[row]) for row in held_out):
        log(f"Note: --amend relabels {changed} validation images. evaluate.py --amend scores an earlier run on those.")
    return stored


def gives_away(train: Source, is_scored: np.ndarray, others: list[Source], copies: list[list[Place]]) -> np.ndarray:
    """A mask of the rows that share a group or a picture with a scored row, or with an image of the `others`."""
    found = np.zeros(len(train), bool)
    if train.groups is not None:
        scored_groups = [train.groups[is_scored], *(part.groups for part in others if part.groups is not None)]
        found = np.isin(train.groups, np.concatenate(scored_groups))
    for group in copies:
        if any(is_scored[row] if part == 0 else bool(others) for part, row in group):
            found[[row for part, row in group if part == 0]] = True
    return found


def kept_rows(train: Source, left_out: Sequence[int]) -> np.ndarray:
    assert train.unamended is not None
    first, unwanted = set(train.unamended.names), set(left_out)
    added = [row for row, name in enumerate(train.names) if unwanted and name not in first]
    return np.delete(np.arange(len(train)), [row for row in added if train.content_hash(row) in unwanted])


def without(
    train: Source, left_out: Sequence[int], copies: Sequence[list[Place]] = ()
) -> tuple[Source, list[list[Place]]]:
    """The training part without those images, and the copies with its new row numbers."""
    kept = kept_rows(train, left_out)
    new_row = {old: new for new, old in enumerate(kept.tolist())}
    groups = [
        [(part, row if part else new_row[row]) for part, row in group if part or row in new_row] for group in copies
    ]
    return train.subset(kept), [group for group in groups if len(group) > 1]
