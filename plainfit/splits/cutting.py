"""Cut a validation split or folds from a set: stratified, with groups and copies kept on one side.

Images are taken in the order of their lots, so a change to k of them moves about k others.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from plainfit.data.image_set import Source, drawn_lots
from plainfit.data.sources import LAYOUT
from plainfit.errors import UserError, some
from plainfit.logs import log
from plainfit.options import Config
from plainfit.scores import label_kinds
from plainfit.splits.duplicates import joined_groups

MOST_JOINED = 2  # groups; a picture that more of them share is a blank or a placeholder, and joins none


# Cutting a validation split or folds from a set: stratified, with groups and copies kept on one side.
# Images are taken in the order of their lots, so a change to k of them moves about k others.


@dataclass(frozen=True)
class Cut:
    """Which rows of a training part validate. A checkpoint stores this by position, as text."""

    is_held_out: np.ndarray
    fold_of: np.ndarray | None = None  # with fold: all, each row's fold from 1; 0 for a row that always trains

    @classmethod
    def from_stored(cls, stored: dict[str, Any], images: int) -> "Cut":
        bits = np.frombuffer(bytes.fromhex(stored.get("held_out", "00")), np.uint8)
        fold_of = np.frombuffer(bytes.fromhex(stored["fold_of"]), np.uint8) if "fold_of" in stored else None
        return cls(np.unpackbits(bits, count=images) > 0, fold_of)

    def as_stored(self) -> dict[str, str]:
        folds = {} if self.fold_of is None else {"fold_of": self.fold_of.tobytes().hex()}
        return {"held_out": np.packbits(self.is_held_out).tobytes().hex()} | folds

    def subset(self, rows: np.ndarray) -> "Cut":
        """The row -1 stands for an image that was not there, and that always trains."""
        fold_of = None if self.fold_of is None else np.where(rows < 0, 0, self.fold_of[rows]).astype(np.uint8)
        return Cut(self.is_held_out[rows] & (rows >= 0), fold_of)

    def parted(self, source: Source) -> tuple[Source, Source]:
        """(training, validation)"""
        return source.subset(np.flatnonzero(~self.is_held_out)), source.subset(np.flatnonzero(self.is_held_out))


class Group(NamedTuple):
    """Images that stay on one side."""

    rows: list[int]
    counts: Counter[int]  # by stratum


def choose_cut(source: Source, cfg: Config, copies: list[list[int]], seen: np.ndarray) -> Cut:
    """`seen` are the rows that the model has trained on before."""
    if cfg.fold != "all":
        return Cut(choose_held_out(source, cfg, copies, seen))
    fold_of = choose_folds(source, cfg, copies, seen)
    for fold in range(1, cfg.folds + 1):
        refuse_empty_side(source, fold_of == fold)
    return Cut(np.zeros(len(source), bool), fold_of)


def choose_held_out(source: Source, cfg: Config, copies: list[list[int]], seen: Any = ()) -> np.ndarray:
    """A mask of validation rows. No group, and no image and its copy, is on both sides."""
    held_out = np.zeros(len(source), bool)
    if not cfg.val_fraction:
        return held_out
    class_sizes = np.bincount(label_kinds.strata(source.labels))
    if cfg.folds:
        held_out, asked = choose_folds(source, cfg, copies, seen) == cfg.fold, len(source) / cfg.folds
    else:
        at_least_one = np.maximum(1, np.round(class_sizes * cfg.val_fraction))
        quotas = np.minimum(at_least_one, class_sizes - 1).clip(min=0)  # one always trains
        groups, asked = whole_groups(source, copies, cfg.seed), quotas.sum()
        for group in stratified_pick(
            untrained_groups(groups, seen, needed=asked / 2), quotas.tolist(), class_sizes.tolist()
        ):
            held_out[group.rows] = True
    check_held_out(source, held_out)
    if abs(held_out.sum() - asked) > max(2, asked / 3):
        largest = max(len(group.rows) for group in whole_groups(source, copies, cfg.seed))
        cause = f"Groups and copies stay whole, and the largest such group has {largest} images"
        if len(seen):
            cause = f"The model has trained on {len(seen)} of the images before"
        log(f"Warning: {held_out.sum()} images are held out, and not about {asked:.0f}. {cause}.")
    return held_out


def choose_folds(source: Source, cfg: Config, copies: list[list[int]], seen: Any = ()) -> np.ndarray:
    """Each row's fold, from 1. It is 0 for a row that always trains."""
    strata, fold_of = label_kinds.strata(source.labels), np.zeros(len(source), np.uint8)
    left = untrained_groups(whole_groups(source, copies, cfg.seed), seen, needed=max(cfg.folds, len(source) / 2))
    class_sizes = np.bincount(strata[[row for group in left for row in group.rows]], minlength=strata.max() + 1)
    # Each class rounds at a point of its own, or the odd images of all classes would meet in one fold.
    rounding = drawn_lots([*source.classes, None][: len(class_sizes)], cfg.seed) % 1000 / 1000
    for fold in range(1, cfg.folds + 1):
        placed = np.bincount(strata[fold_of > 0], minlength=len(class_sizes))
        quotas = np.floor(class_sizes * fold / cfg.folds + rounding) - placed
        taken = left if fold == cfg.folds else stratified_pick(left, quotas.tolist(), spare=cfg.folds - fold)
        for group in taken:
            fold_of[group.rows] = fold
        left = [group for group in left if not fold_of[group.rows[0]]]
    return fold_of


def whole_groups(source: Source, copies: list[list[int]], seed: int) -> list[Group]:
    """In the order of their lots. Sets of copies come last, so that they stay in training where they can."""
    group_of = groups_with_copies(source.groups, len(source), copies)
    lots = source.lots(seed) if source.groups is None else drawn_lots(source.groups.tolist(), seed)
    members = defaultdict(list)
    for row in np.argsort(lots, kind="stable").tolist():
        members[group_of[row]].append(row)
    strata = label_kinds.strata(source.labels).tolist()
    groups = [Group(rows, Counter(strata[row] for row in rows)) for rows in members.values()]
    return sorted(groups, key=lambda group: len(group.rows) > 1) if source.groups is None else groups


def groups_with_copies(groups: np.ndarray | None, count: int, copies: list[list[int]]) -> np.ndarray:
    """A group number for each row, with the groups that share a copy made one."""
    numbers = np.arange(count) if groups is None else np.unique(groups, return_inverse=True)[1]
    links = [sorted(set(numbers[rows].tolist())) for rows in copies if rows]
    renumbered = np.arange(count)
    for linked in joined_groups([link for link in links if groups is None or len(link) <= MOST_JOINED]):
        renumbered[linked] = linked[0]
    return renumbered[numbers]


def untrained_groups(groups: list[Group], seen: Any, needed: float) -> list[Group]:
    """Those that the model has not trained on; or all, if those hold fewer images than are `needed`."""
    seen_rows = set(seen)
    fresh = [group for group in groups if seen_rows.isdisjoint(group.rows)]
    images = sum(len(group.rows) for group in fresh)
    if seen_rows and images < needed:
        log(f"Warning: the model has trained on all but {images} images, too few to hold out. Its score will flatter.")
        return groups
    return fresh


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
        what = "different images" if source.groups is None else "groups"
        raise UserError(f"{source.location} has too few {what} to hold any out for validation. {LAYOUT}")


def check_held_out(source: Source, held_out: np.ndarray) -> None:
    refuse_empty_side(source, held_out)
    for side, purpose in ((held_out, "validate"), (~held_out, "train on")):
        present = set(label_kinds.memberships(source.labels[side])[1].tolist())
        if absent := [name for label, name in enumerate(source.classes) if label not in present]:
            log(f"Too few different images to {purpose}: {some(absent)}")
