"""Cut a validation split or folds from a set: stratified, with each group on one side.

Images are taken in the order of their random sort keys, so a change to k of them moves about k others.
"""

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from plainfit.data.image_set import Source, random_keys
from plainfit.data.image_table import TRAIN, VAL, ImageTable
from plainfit.errors import UserError, abbreviate
from plainfit.options import Config, seed_of_split
from plainfit.scores import label_kinds
from plainfit.scores.novelty import Standing
from plainfit.similarity.trained_on import TrainedOn

COPIES = {"identical files", "copies", "look-alikes"}  # the notes of groups that are one picture


class Group(NamedTuple):
    """Images that stay on one side."""

    rows: list[int]
    counts: Counter[int]  # by stratum


def cut(table: ImageTable, rows: np.ndarray, cfg: Config, seen: TrainedOn) -> ImageTable:
    """Sets the `split` or the `fold` of these rows. It goes by the labels before --amend, so that all rounds score the
    same images. No image is held out that the model has `seen` in an earlier run."""
    first = table.changed(rows, label=table.first_label[rows])
    first.classes = first.classes_in(rows)
    source, seed = first.source(rows), seed_of_split(cfg)
    has_subject = table.subject[rows] != ""
    sort_keys = source.sort_keys(seed)
    sort_keys[has_subject] = random_keys(table.subject[rows[has_subject]], seed)
    is_copy = np.array([COPIES.issuperset(note.split(", ")) for note in table.note[rows]])
    groups = sorted_groups(source, sort_keys, is_copy)

    is_seen = seen.standing_of(source, cfg) == Standing.TRAINED_ON
    fold_of = assign_folds(source, [group for group in groups if not is_seen[group.rows].any()], cfg)
    if is_seen.any() and np.count_nonzero(fold_of) < np.count_nonzero(assign_folds(source, groups, cfg)) / 2:
        raise UserError(
            f"the model has trained on {is_seen.sum()} of the {len(source)} images of {source.location}, which leaves "
            "too few to validate on. Give new images with --val-split, or train without a score: --val-fraction 0"
        )
    if has_subject.any() and not (cfg.group_column or cfg.group_pattern):
        refuse_too_few_subjects(source, fold_of, table.subject[rows[has_subject]][0], cfg)
    for fold in range(1, max(1, cfg.folds) + 1):
        refuse_empty_side(source, fold_of == fold)
    in_use = table.split[rows] == TRAIN
    if cfg.folds:
        return table.changed(rows[in_use], fold=fold_of[in_use])
    return table.changed(rows[in_use & (fold_of > 0)], split=VAL)


def sorted_groups(source: Source, sort_keys: np.ndarray, is_copy: np.ndarray) -> list[Group]:
    """Mere copies come last, so that a score seldom counts one picture twice."""
    strata, members = label_kinds.strata(source.labels).tolist(), defaultdict(list)
    for row, number in enumerate(range(len(source)) if source.groups is None else source.groups.tolist()):
        members[number].append(row)

    def turn(rows: list[int]) -> tuple[bool, int]:
        return is_copy[rows[0]], sum(
            {int(sort_keys[row]) for row in rows}
        ) % 2**56  # as even as one key, whatever its size

    return [Group(rows, Counter(strata[row] for row in rows)) for rows in sorted(members.values(), key=turn)]


def assign_folds(source: Source, groups: list[Group], cfg: Config) -> np.ndarray:
    """Each row's fold, from 1; without folds, 1 for a held-out row. It is 0 for a row that always trains."""
    if cfg.folds:
        return choose_folds(source, cfg, groups)
    class_sizes = np.bincount(label_kinds.strata(source.labels))
    at_least_one = np.maximum(1, np.round(class_sizes * cfg.val_fraction))
    quotas = np.minimum(at_least_one, class_sizes - 1).clip(min=0)  # one always trains
    fold_of = np.zeros(len(source), np.uint8)
    for group in stratified_pick(groups, quotas.tolist(), class_sizes.tolist()):
        fold_of[group.rows] = 1
    return fold_of


def choose_folds(source: Source, cfg: Config, groups: list[Group]) -> np.ndarray:
    strata, fold_of, left = label_kinds.strata(source.labels), np.zeros(len(source), np.uint8), groups
    class_sizes = np.bincount(strata[[row for group in left for row in group.rows]], minlength=strata.max() + 1)
    # Each class rounds at a point of its own, or the odd images of all classes would meet in one fold.
    rounding = random_keys([*source.classes, None][: len(class_sizes)], seed_of_split(cfg)) % 1000 / 1000
    for fold in range(1, cfg.folds + 1):
        placed = np.bincount(strata[fold_of > 0], minlength=len(class_sizes))
        quotas = np.floor(class_sizes * fold / cfg.folds + rounding) - placed
        taken = left if fold == cfg.folds else stratified_pick(left, quotas.tolist(), spare=cfg.folds - fold)
        for group in taken:
            fold_of[group.rows] = fold
        left = [group for group in left if not fold_of[group.rows[0]]]
    return fold_of


def stratified_pick(
    groups: list[Group], quotas: list[float], class_sizes: list[int] | None = None, spare: int = 0
) -> list[Group]:
    """In their order, the groups that bring the strata nearer to their `quotas`. `spare` groups are left over.
    Given the strata's `class_sizes`, every stratum that can be is on both sides."""
    counts: Counter[int] = Counter()
    taken, passed = [], []

    def gain(group: Group) -> float:
        total = 0.0
        for stratum, count in group.counts.items():
            gap = quotas[stratum] - counts[stratum]
            total += (abs(gap) - abs(gap - count)) / max(quotas[stratum], 1)
        return total

    def leaves_some(group: Group) -> bool:
        return class_sizes is None or all(
            counts[stratum] + count < class_sizes[stratum] for stratum, count in group.counts.items()
        )

    def add(group: Group) -> None:
        taken.append(group)
        counts.update(group.counts)

    for group in groups:
        if gain(group) > 0 and leaves_some(group) and len(taken) + spare < len(groups):
            add(group)
        else:
            passed.append(group)
    passed.sort(key=lambda group: len(group.rows))
    for group in passed:
        has_missing_stratum = not all(counts[stratum] for stratum in group.counts)
        if class_sizes and has_missing_stratum and leaves_some(group):
            add(group)
    if not taken and (spare or any(len(group.rows) > 1 for group in passed)):
        return passed[:1]  # groups are too large to come near the quotas, and the smallest must do
    return taken


def refuse_too_few_subjects(source: Source, fold_of: np.ndarray, example: str, cfg: Config) -> None:
    """For subjects that the user has not named."""
    scored = source.subset(np.flatnonzero(fold_of)).counts() > 0
    wanted = source.counts() > 1
    if scored.sum() < max(wanted.sum() / 2, min(2, wanted.sum())) or len(set(fold_of) - {0}) < max(1, cfg.folds):
        lacking = abbreviate((source.classes[label] for label in np.flatnonzero(wanted & ~scored)), 3)
        raise UserError(
            f"the images of {source.location} belong together by ids such as '{example}', in too few groups to hold "
            f"out {f'any of {lacking}' if lacking else 'enough'}. "
            "If they may be on both sides of the split, add --group-column none"
        )


def refuse_empty_side(source: Source, held_out: np.ndarray) -> None:
    if held_out.all() or not held_out.any():
        advice = "Add more, or train on all of them without a score: --val-fraction 0"
        what = "different images" if source.groups is None else "groups"
        raise UserError(f"{source.location} has too few {what} to hold any out for validation. {advice}")
