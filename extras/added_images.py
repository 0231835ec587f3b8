"""Where the images that --amend adds go. They may carry a model's own guesses, so they never validate, and they do not
train where that would give a scored image away."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from duplicates import Place
from errors import some
from runtime import log
from sources import Source


def carried_over(cut: dict[str, str], parts: list[Source], copies: list[list[Place]]) -> dict[str, Any]:
    """What a run stores of its split. `cut` is that of the training part before --amend, if it has one.
    Images that must not train are stored by content."""
    train, first = parts[0], parts[0].unamended
    assert first is not None
    row_before = {name: row for row, name in enumerate(first.names)}
    rows_before = np.array([row_before.get(name, -1) for name in train.names])
    is_added = rows_before < 0

    def column(stored: np.ndarray) -> np.ndarray:
        return np.where(is_added, 0, stored[rows_before]).astype(np.uint8)

    def barred_by(is_scored: np.ndarray, scored_parts: list[Source]) -> np.ndarray:
        return np.flatnonzero(is_added & gives_away(train, is_scored, scored_parts, copies))

    def contents(rows: np.ndarray) -> list[int]:
        return [train.content_hash(row) or 0 for row in rows.tolist()]

    bits = np.frombuffer(bytes.fromhex(cut.get("held_out", "00")), np.uint8)
    is_held_out = column(np.unpackbits(bits, count=len(first))) > 0
    barred = barred_by(is_held_out, parts[1:])
    stored: dict[str, Any] = {"left_out": contents(barred)}
    kept = kept_rows(train, stored["left_out"])
    if cut:
        stored["held_out"] = np.packbits(is_held_out[kept]).tobytes().hex()
    if "fold_of" in cut:
        fold_of = column(np.frombuffer(bytes.fromhex(cut["fold_of"]), np.uint8))
        folds = range(1, max(bytes.fromhex(cut["fold_of"])) + 1)
        stored["fold_of"] = fold_of[kept].tobytes().hex()
        stored["left_out_of_folds"] = [contents(barred_by(fold_of == fold, [])) for fold in folds]
        if count := len(set().union(*stored["left_out_of_folds"])):
            log(f"{count} added images are left out of the fold that holds out their group, or a copy of them")

    if len(barred):
        names = some((train.names[row] for row in barred), 5)
        log(f"Left out {len(barred)} added images that are copies of scored images, or in their groups: {names}")
    if is_added.any():
        log("Added images only train, so the score says nothing of a class that has no other images")
    held_out = np.flatnonzero(is_held_out).tolist()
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
