"""Cut a validation split or folds from a set: stratified, with each group on one side.

Images are taken in the order of their lots, so a change to k of them moves about k others.
"""

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from plainfit.data.image_set import Source, drawn_lots
from plainfit.errors import UserError, some
from plainfit.logs import log
from plainfit.options import Config, seed_of_split
from plainfit.scores import label_kinds
from plainfit.splits.together import Clue, Trust, groups_of


class Group(NamedTuple):
    """Images that stay on one side."""

    rows: list[int]
    counts: Counter[int]  # by stratum


def choose_sides(source: Source, cfg: Config, evidence: list[Clue], seen: np.ndarray) -> np.ndarray:
    """Each row's fold, from 1; without folds, 1 for a held-out row. It is 0 for a row that always trains.

    A guess is followed as far as it leaves a split that is worth having. The model has trained on the rows `seen`."""
    followed = [clue for clue in evidence if clue.trust == Trust.CERTAIN]
    sides = plainest = sides_by(source, cfg, followed, seen)
    if len(followed) < len(evidence) and is_as_good(
        source, with_all := sides_by(source, cfg, evidence, seen), plainest
    ):
        followed, sides = evidence, with_all
    for guess in [clue for clue in evidence if clue not in followed]:
        tried = [clue for clue in evidence if clue in followed or clue is guess]
        if is_as_good(source, with_guess := sides_by(source, cfg, tried, seen), plainest):
            followed, sides = tried, with_guess
        elif guess.trust == Trust.NAMED:
            scored = {name for row in np.flatnonzero(with_guess).tolist() for name in source.label_names(row)}
            lacking = some((name for name in source.classes if name not in scored), 3)
            raise UserError(
                f"the images of {source.location} belong together by {guess.name}, in too few groups to hold out "
                f"{f'any of {lacking}' if lacking else 'enough'}. "
                "If they may be on both sides of the split, add --group-column none"
            )
        else:
            log(f"Note: the split ignores {guess.name}, as too little would be left to train or validate on")

    if len(seen) and np.count_nonzero(sides) < np.count_nonzero(sides_by(source, cfg, followed, seen[:0])) / 2:
        raise UserError(
            f"the model has trained on {len(seen)} of the {len(source)} images of {source.location}, which leaves too "
            "few to validate on. Give new images with --val-split, or train without a score: --val-fraction 0"
        )
    for fold in range(1, max(1, cfg.folds) + 1):
        refuse_empty_side(source, sides == fold)
    describe_groups(followed, len(source))
    return sides


def sides_by(source: Source, cfg: Config, evidence: list[Clue], seen: np.ndarray) -> np.ndarray:
    strata, seen_rows = label_kinds.strata(source.labels), set(seen.tolist())
    class_sizes = np.bincount(strata)
    groups = [group for group in whole_groups(source, evidence, seed_of_split(cfg)) if seen_rows.isdisjoint(group.rows)]
    if any(clue.trust < Trust.CERTAIN for clue in evidence):
        most_held_out = class_sizes - 1 if cfg.folds else class_sizes / 2  # a guess must not starve a class
        groups = [group for group in groups if len(group.rows) == 1 or is_within(group, most_held_out)]
    if cfg.folds:
        return choose_folds(source, cfg, groups)
    at_least_one = np.maximum(1, np.round(class_sizes * cfg.val_fraction))
    quotas = np.minimum(at_least_one, class_sizes - 1).clip(min=0)  # one always trains
    sides = np.zeros(len(source), np.uint8)
    for group in stratified_pick(groups, quotas.tolist(), class_sizes.tolist()):
        sides[group.rows] = 1
    return sides


def is_within(group: Group, most: np.ndarray) -> bool:
    return all(count <= most[stratum] for stratum, count in group.counts.items())


def is_as_good(source: Source, sides: np.ndarray, plainest: np.ndarray) -> bool:
    """Whether it validates at least half as many images and classes, in as many folds."""
    strata = label_kinds.strata(source.labels)
    classes, plainest_classes = (len(set(strata[found > 0])) for found in (sides, plainest))
    has_classes = classes >= max(plainest_classes / 2, min(2, plainest_classes))
    has_images = bool(np.count_nonzero(sides) >= np.count_nonzero(plainest) / 2)
    return has_classes and has_images and set(plainest[plainest > 0]) <= set(sides)


def choose_folds(source: Source, cfg: Config, groups: list[Group]) -> np.ndarray:
    strata, fold_of, left = label_kinds.strata(source.labels), np.zeros(len(source), np.uint8), groups
    class_sizes = np.bincount(strata[[row for group in left for row in group.rows]], minlength=strata.max() + 1)
    # Each class rounds at a point of its own, or the odd images of all classes would meet in one fold.
    rounding = drawn_lots([*source.classes, None][: len(class_sizes)], seed_of_split(cfg)) % 1000 / 1000
    for fold in range(1, cfg.folds + 1):
        placed = np.bincount(strata[fold_of > 0], minlength=len(class_sizes))
        quotas = np.floor(class_sizes * fold / cfg.folds + rounding) - placed
        taken = left if fold == cfg.folds else stratified_pick(left, quotas.tolist(), spare=cfg.folds - fold)
        for group in taken:
            fold_of[group.rows] = fold
        left = [group for group in left if not fold_of[group.rows[0]]]
    return fold_of


def whole_groups(source: Source, evidence: list[Clue], seed: int) -> list[Group]:
    """In the order of their lots. Mere copies come last, so that a score seldom counts one picture twice."""
    group_of, strata = groups_of(evidence, len(source)).tolist(), label_kinds.strata(source.labels).tolist()
    members = defaultdict(list)
    for row, number in enumerate(group_of):
        members[number].append(row)
    lots = (source.lots(seed) if source.groups is None else drawn_lots(source.groups.tolist(), seed)).tolist()
    pictures = groups_of([clue for clue in evidence if clue.is_picture], len(source))

    def turn(rows: list[int]) -> tuple[bool, int]:
        is_one_picture = source.groups is None and len(rows) > 1 and len(set(pictures[rows])) == 1
        return is_one_picture, sum({lots[row] for row in rows}) % 2**56  # as even as one lot, whatever its size

    return [Group(rows, Counter(strata[row] for row in rows)) for rows in sorted(members.values(), key=turn)]


def describe_groups(followed: list[Clue], images: int) -> None:
    sizes = np.bincount(groups_of(followed, images))
    sizes = sizes[sizes > 1]
    if len(sizes):
        names = [clue.name for clue in followed if groups_of([clue], images).tolist() != list(range(images))]
        is_guess = any(clue.trust < Trust.CERTAIN and not clue.is_picture for clue in followed)
        log(
            f"{sizes.sum()} images stay together in {len(sizes)} group{'s' * (len(sizes) > 1)} of up to {sizes.max()}, "
            f"by {some(names)}." + (" --group-column none turns the guesses off." if is_guess else "")
        )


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


def refuse_empty_side(source: Source, held_out: np.ndarray) -> None:
    if held_out.all() or not held_out.any():
        advice = "Add more, or train on all of them without a score: --val-fraction 0"
        what = "different images" if source.groups is None else "groups"
        raise UserError(f"{source.location} has too few {what} to hold any out for validation. {advice}")
