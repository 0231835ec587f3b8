"""Decide which images train, which validate and which test, and find those that are in two places."""

import hashlib
import os
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

import files
import label_kinds
import runtime
from config import DEFAULTS, Config
from duplicates import Place, identical_images, joined_groups, report_duplicates
from errors import UserError, has_extra, some
from layouts import TRAIN_NAMES, VAL_NAMES, find_part, named_part, open_for_evaluation, open_parts  # noqa: F401 (released here)
from runtime import log
from sources import LAYOUT, Source, composed

READING_RULES = 2  # the version of the rules that find a set's parts and labels; a run keeps its own
MOST_CHECKED, MOST_CHECKED_FROM_SCRATCH = 20_000, 5000  # images; a larger set's near copies are left to audit.py
FEW_TO_VALIDATE = 40  # images; on fewer, the 95% interval of a 90% score is over 20 points wide


@dataclass
class Splits:
    train: Source
    val: Source  # empty with val_fraction 0
    test: Source | None
    held_out: bool  # val was cut from the training images
    duplicates: list[list[str]]  # copies in two splits, or under two labels
    stored: dict = field(default_factory=dict)  # for checkpoints: `reading_rules`, and `held_out` as hexadecimal bits
    val_leaks: list[int] = field(default_factory=list)  # rows that have a copy in training
    test_leaks: list[int] = field(default_factory=list)
    checked: str = ""  # which kinds of copy were looked for

    @cached_property
    def fingerprints(self) -> list[str]:
        return [fingerprint(self.train), fingerprint(self.val)]


def open_splits(cfg: Config, stored: dict | None = None, checks: bool = True) -> Splits:
    """Given what a run has `stored` of its split, this gives that split again, even without the slow `checks`."""
    stored = stored or {"reading_rules": READING_RULES}
    rules = stored["reading_rules"]
    train, val, test = open_parts(cfg, rules)
    if val is not None and (cfg.folds or not cfg.val_fraction):
        log(
            f"Note: with {'folds' if cfg.folds else 'val_fraction 0'}, {val.location} is unused. --test-path scores it."
        )
        val = None
    elif val is not None and cfg.val_fraction != DEFAULTS["val_fraction"]:
        log("Note: val_fraction has no effect when there is a validation part")
    parts = [part for part in (train, val, test) if part is not None]
    if runtime.WORLD_SIZE > 1 and len(set(runtime.gather(tuple(map(fingerprint, parts))))) > 1:
        raise UserError(f"the machines of this job see different images in {cfg.data}. Give each the same copy.")
    identical, copies, checked = find_copies(parts, cfg, checks)
    duplicates = report_duplicates(parts, copies)
    warn_of_shared_groups(parts)

    is_held_out, origin = np.zeros(len(train), bool), val.location if val is not None else describe_cut(cfg)
    if val is None and "held_out" in stored:
        is_held_out = np.unpackbits(np.frombuffer(bytes.fromhex(stored["held_out"]), np.uint8), count=len(train)) > 0
    elif val is None:
        within_train = [[row for part, row in group if part == 0] for group in (identical if rules == 1 else copies)]
        is_held_out = hold_out(train, cfg, within_train) if rules == 1 else choose_held_out(train, cfg, within_train)
    leaks = leaked_rows(copies, is_held_out, len(parts))
    splits = Splits(train, val or train, test, val is None, duplicates, stored, checked=checked)
    if val is None:
        splits.train, splits.val = (train.subset(np.flatnonzero(mask)) for mask in (~is_held_out, is_held_out))
        splits.stored = stored | {"held_out": np.packbits(is_held_out).tobytes().hex()}
    splits.val_leaks = leaks[1] if val is not None else np.searchsorted(np.flatnonzero(is_held_out), leaks[0]).tolist()
    splits.test_leaks = leaks[-1] if test is not None else []
    describe(splits, origin)
    return splits


def splits_of_run(trained_with: dict, data: str | None = None) -> Splits:
    """From the options in a checkpoint. It may come from anyone, so a URL or `pipe:` in it is never opened."""
    safe = {"data_download": False, "cache": False, "test_path": None}
    cfg = Config(**DEFAULTS | trained_with | safe | ({"data": data} if data else {}))
    parts = (None if data else cfg.data, cfg.train_split, cfg.val_split)
    if not cfg.data or any(":" in os.path.splitdrive(part or "")[1] for part in parts):
        raise UserError("the model names no training images on this machine")
    return open_splits(cfg, trained_with.get("split"), checks="split" not in trained_with)


def describe_cut(cfg: Config) -> str:
    whole = " in whole groups" if cfg.group_column or cfg.group_pattern else ""
    share = f"fold {cfg.fold} of {cfg.folds}" if cfg.folds else f"{cfg.val_fraction:.0%} of each class"
    return f"{share}, held out{whole} with seed {cfg.seed}"


def describe(splits: Splits, origin: str) -> None:
    train, val = splits.train, splits.val
    log(f"Training: {len(train)} images from {train.location}")
    log(f"Validation: {len(val)} images from {origin}" if len(val) else "Validation: none, as val_fraction is 0")
    counts = zip(train.classes, train.counts(), val.counts(), strict=True)
    log(f"{len(train.classes)} classes (training + validation): {some(f'{name} {a} + {b}' for name, a, b in counts)}")
    if 0 < len(val) < FEW_TO_VALIDATE:
        log(
            f"Warning: {len(val)} validation images are too few to choose a model or a temperature: one image is "
            f"{100 / len(val):.0f} points. Add images, or average the scores of --folds 5 --fold 1 to 5."
        )
    for name, part, leaks in (("validation", val, splits.val_leaks), ("test", splits.test, splits.test_leaks)):
        if leaks and part is not None:
            log(f"Warning: {len(leaks)} of {len(part)} {name} images have a copy in training. audit.py shows them.")


def find_copies(parts: list[Source], cfg: Config, on_pixels: bool) -> tuple[list[list[Place]], list[list[Place]], str]:
    """(groups of identical files, groups of all the copies found, what was looked for)"""
    most = MOST_CHECKED
    if not (cfg.pretrained or cfg.init_checkpoint):  # a small model from scratch may train in less time than the check
        most = min(most, MOST_CHECKED_FROM_SCRATCH)
    is_small = sum(map(len, parts)) <= most
    versions = [part.version() for part in parts]

    def search() -> tuple[list, list]:
        identical = files.remembered(cfg, ("copies", versions), lambda: identical_images(parts))
        if not (is_small and on_pixels and has_extra("near_copies")):
            return identical, identical
        from extras import near_copies

        near = files.remembered(cfg, ("near copies", versions), lambda: near_copies.find(parts))
        return identical, joined_groups([list(map(tuple, group)) for group in identical + near])  # JSON has no tuples

    checked = "Checked on pixels for copies, also re-saved, resized, cropped, mirrored or brightened ones."
    if not is_small:
        checked = f"Only identical files were looked for, as the set has over {most:,} images."
        checked += " audit.py finds re-saved and edited copies too."
        log(f"Note: {checked}")
    elif not has_extra("near_copies"):
        checked = "Only identical files were looked for, as extras/near_copies.py is not there."
        log(f"Note: {checked}")
    return *runtime.on_rank_0(search), checked


def leaked_rows(copies: list[list[Place]], is_held_out: np.ndarray, parts: int) -> list[list[int]]:
    """For each part, the rows that are scored but have a copy in training. To the other parts, the held-out images
    count as training: they choose the model."""
    leaks: list[list[int]] = [[] for _ in range(parts)]
    for group in copies:
        in_first_part = [row for part, row in group if part == 0]
        one_trains = not is_held_out[in_first_part].all()
        for part, row in group if in_first_part else []:
            if part > 0 or (is_held_out[row] and one_trains):
                leaks[part].append(row)
    return [sorted(rows) for rows in leaks]


def warn_of_shared_groups(parts: list[Source]) -> None:
    for part in parts[1:]:
        if parts[0].groups is not None and part.groups is not None:
            shared = np.isin(part.groups, parts[0].groups).sum()
            if shared:
                log(f"Warning: {shared} images of {part.location} are in a group that is in the training part too")


def fingerprint(source: Source) -> str:
    """The same for a copy of the data in another place: file names, labels, sizes, and the bytes of a sample."""
    digest = hashlib.sha1(source.labels.tobytes() + source.stamps[:, 0].tobytes())
    for name in source.names:
        digest.update(os.fsencode(composed(os.path.basename(name))))
    sample = [source.content_hash(row) for row in range(0, len(source), len(source) // 32 + 1)]
    digest.update(repr(sample).encode())
    return digest.hexdigest()


# Cutting a validation split or folds from a set: stratified, with groups and copies kept on one side.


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
