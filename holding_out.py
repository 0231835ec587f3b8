"""Cut a validation split or folds from a set: stratified, with groups and copies kept on one side."""

from collections import Counter

import numpy as np

import label_kinds
from config import Config
from duplicates import joined_groups
from errors import UserError, some
from runtime import log
from sources import LAYOUT, Source


def choose_held_out(source: Source, cfg: Config, copies: list[list[int]]) -> np.ndarray:
    """A mask of validation rows. No group, and no image and its copy, is on both sides."""
    if not cfg.val_fraction:
        return np.zeros(len(source), bool)
    copied = [row for group in copies if len(group) > 1 for row in group]
    if source.groups is None and source.labels.ndim == 1 and not cfg.folds:
        singles = np.bincount(np.delete(source.labels, copied), minlength=len(source.classes))
        if (singles >= source.counts() * max(cfg.val_fraction, 0.5)).all():
            return hold_out(source, cfg, copies)
    groups = groups_with_copies(source.groups, len(source), copies)
    if cfg.folds:
        held_out = assign_folds(source.labels, groups, cfg.folds, cfg.seed) == cfg.fold - 1
    else:
        held_out = share_out(source.labels, groups, [1 - cfg.val_fraction, cfg.val_fraction], cfg.seed) == 1
    check_held_out(source, held_out)
    return held_out


def groups_with_copies(groups: np.ndarray | None, count: int, copies: list[list[int]]) -> np.ndarray:
    """A group number for each row, with the groups that share a copy made one."""
    numbers = np.arange(count) if groups is None else np.unique(groups, return_inverse=True)[1]
    renumbered = np.arange(count)
    for linked in joined_groups([numbers[rows].tolist() for rows in copies if rows]):
        renumbered[linked] = linked[0]
    return renumbered[numbers]


def hold_out(source: Source, cfg: Config, copies: list[list[int]]) -> np.ndarray:
    """A stratified mask of validation rows. Every class keeps a training image, and copies all stay in training.
    Runs of format 1 did not store their split, and resume by repeating this."""
    order = np.random.default_rng([cfg.seed, 0]).permutation(len(source))
    order = order[~np.isin(order, [row for group in copies if len(group) > 1 for row in group])]
    order = order[np.argsort(source.labels[order], kind="stable")]
    starts = np.searchsorted(source.labels[order], np.arange(len(source.classes) + 1))
    held_out = np.zeros(len(source), bool)
    for label, count in enumerate(source.counts()):
        wanted = min(max(1, round(count * cfg.val_fraction)), max(0, count - 1))
        held_out[order[starts[label] : starts[label + 1]][:wanted]] = True
    check_held_out(source, held_out)
    return held_out


def check_held_out(source: Source, held_out: np.ndarray) -> None:
    if held_out.all() or not held_out.any():
        what = "different images" if source.groups is None else "groups"
        raise UserError(f"{source.location} has too few {what} to hold any out for validation. {LAYOUT}")
    for side, purpose in ((held_out, "validate"), (~held_out, "train on")):
        present = set(label_kinds.memberships(source.labels[side])[1].tolist())
        if absent := [name for label, name in enumerate(source.classes) if label not in present]:
            log(f"Too few different images to {purpose}: {some(absent)}")


def assign_folds(labels: np.ndarray, groups: np.ndarray | None, folds: int, seed: int) -> np.ndarray:
    """A fold for each row, from 0. Groups stay whole, and the classes are spread as evenly as that allows."""
    if labels.ndim == 2 or (groups is not None and len(np.unique(groups)) < len(groups)):
        return share_out(labels, np.arange(len(labels)) if groups is None else groups, [1 / folds] * folds, seed)
    order = np.random.default_rng([seed, 0]).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    fold_of = np.empty(len(labels), np.int64)
    fold_of[order] = np.arange(len(labels)) % folds
    return fold_of


def share_out(labels: np.ndarray, groups: np.ndarray, shares: list[float], seed: int) -> np.ndarray:
    """A side for each row. Each group in turn goes to the side that has the least of its due of the group's classes.
    The groups that hold most of a class go first, while there is room to make up for them."""
    groups = np.unique(groups, return_inverse=True)[1]
    rows, classes = label_kinds.memberships(labels)
    unlabelled = np.setdiff1d(np.arange(len(labels)), rows)  # spread like one more class
    rows = np.append(rows, unlabelled)
    classes = np.append(classes, np.full(len(unlabelled), classes.max(initial=0) + 1))
    contents: list[Counter[int]] = [Counter() for _ in range(groups.max() + 1)]
    for group, label in zip(groups[rows].tolist(), classes.tolist(), strict=True):
        contents[group][label] += 1
    totals = np.bincount(classes).tolist()
    left, placed = totals.copy(), [[0] * len(totals) for _ in shares]

    def crowding(side: int, content: Counter[int]) -> tuple[float, float]:
        fullness = 0.0
        for label, count in content.items():
            is_last_chance = left[label] == count < totals[label] and not placed[side][label]
            fill = (placed[side][label] + count / 2) / totals[label] / shares[side]
            fullness += (-1 if is_last_chance else fill) * count / totals[label]
        return fullness, sizes[side] / shares[side]

    order = np.random.default_rng([seed, 0]).permutation(len(contents)).tolist()
    order.sort(key=lambda group: -max(count / totals[label] for label, count in contents[group].items()))
    side_of, sizes = np.zeros(len(contents), np.int64), [0] * len(shares)
    for group in order:
        side_of[group] = side = min(range(len(shares)), key=lambda side: crowding(side, contents[group]))
        sizes[side] += contents[group].total()
        for label, count in contents[group].items():
            placed[side][label] += count
            left[label] -= count
    return side_of[groups]
