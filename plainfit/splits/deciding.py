"""Decide a new run's split, so that nothing that trains gives a scored image away."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from plainfit import ranks
from plainfit.data.image_set import Source
from plainfit.data.lost_images import refuse_if_many_are_lost
from plainfit.data.trained_on import TrainedOn
from plainfit.errors import UserError
from plainfit.logs import log
from plainfit.names import OTHER
from plainfit.options import Config
from plainfit.splits import first_format, together
from plainfit.splits.cut import Cut
from plainfit.splits.cutting import choose_sides
from plainfit.splits.layouts import Parts
from plainfit.splits.leaks import giving_away
from plainfit.splits.survey import Survey, survey
from plainfit.splits.together import Clue


def decide_split(parts: Parts, found: Survey, cfg: Config, seen: TrainedOn) -> dict[str, Any]:
    """What a run stores, so that it always gets the same images. `seen` is what the model has trained on before."""
    train = parts.train
    if cfg.reading_rules == 1:
        held_out = first_format.hold_out(
            train, cfg, [[row for part, row in group if not part] for group in found.identical]
        )
        return Cut(held_out, np.zeros(len(train), bool)).as_stored()
    for number, part in enumerate(parts.present):
        lost = {row: reason for (of_part, row), reason in found.lost.items() if of_part == number}
        list_file = Path(cfg.output_dir, f"unreadable{number + 1 if number else ''}.csv")
        ranks.on_rank_0(partial(refuse_if_many_are_lost, part, lost, list_file))

    evidence, rows_before = together.clues(parts.present, found, cfg), rows_before_amending(train)
    is_added, sides = rows_before < 0, np.zeros(len(train), np.uint8)
    if parts.val is None and cfg.val_fraction:
        sides[~is_added] = sides_before_amending(parts, evidence, cfg, seen)[rows_before[~is_added]]

    others = sum(map(len, parts.present)) - len(train)
    is_given = np.pad(np.zeros(len(train), bool), (0, others), constant_values=True)
    is_unused = giving_away(train, evidence, is_given, may_go=np.ones(len(train), bool))
    if train.has_one_class and (is_defect := (train.labels == 1) & (sides != cfg.fold) & ~is_unused).any():
        log(f"Left out {is_defect.sum()} training images that are labelled '{OTHER}'. evaluate.py can score them.")
        is_unused |= is_defect

    def added_rows_giving_away(is_held_out: np.ndarray, fold: int = 0) -> np.ndarray:
        if not is_added.any():
            return is_added
        return giving_away(train, evidence, np.pad(is_held_out, (0, others)), is_added & ~is_unused, fold)

    if cfg.fold == "all":
        folds = range(1, cfg.folds + 1)
        by_fold = [np.flatnonzero(added_rows_giving_away(sides == fold, fold)).tolist() for fold in folds]
        cut = Cut(np.zeros(len(train), bool), is_unused, np.where(is_unused, 0, sides).astype(np.uint8), by_fold)
    else:
        cut = Cut(sides == cfg.fold, is_unused | added_rows_giving_away(sides == cfg.fold))
    describe_amending(train, cut, rows_before)
    seen_in_val = [] if parts.val is None else seen_in_validation(parts.val, seen)
    return cut.as_stored() | {"seen_in_val": seen_in_val, "guesses": train.has_only_guesses}


def rows_before_amending(train: Source) -> np.ndarray:
    """Each row's number in the set as it came; -1 for an added image."""
    if train.unamended is None:
        return np.arange(len(train))
    row_before = {name: row for row, name in enumerate(train.unamended.names)}
    return np.array([row_before.get(name, -1) for name in train.names])


def sides_before_amending(parts: Parts, evidence: list[Clue], cfg: Config, seen: TrainedOn) -> np.ndarray:
    """Cut as if there were no --amend, so that all rounds score the same images.

    Added images may carry a model's own guesses, so they never validate."""
    first = parts.train.unamended
    if first is None:
        return choose_sides(parts.train, cfg, evidence, seen.rows_in(parts.train))
    as_they_came = parts._replace(train=first).present
    evidence = together.clues(as_they_came, survey(as_they_came, cfg), cfg)
    return choose_sides(first, cfg, evidence, seen.rows_in(first))


def seen_in_validation(val: Source, seen: TrainedOn) -> list[int]:
    rows = seen.rows_in(val).tolist()
    if len(rows) == len(val):
        raise UserError(
            f"the model has trained on all {len(val)} images of {val.location}, so they cannot validate. "
            "Give new images with --val-split, or train without a score: --val-fraction 0"
        )
    if rows:
        log(f"Left out {len(rows)} validation images that the model has trained on before")
    return rows


def describe_amending(train: Source, cut: Cut, rows_before: np.ndarray) -> None:
    if train.unamended is None:
        return
    if (rows_before < 0).any():
        log("Added images only train, so the score says nothing of a class that has no other images")
    label_before = train.unamended.label_names
    if changed := sum(train.label_names(row) != label_before(rows_before[row]) for row in cut.held_out_rows):
        log(f"Note: --amend relabels {changed} validation images. evaluate.py --amend scores an earlier run on those.")
