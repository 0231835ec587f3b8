"""Decide which images train, which validate and which test, and find those that are in two places."""

import hashlib
import os
import re
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import files
import label_kinds
import runtime
from config import DEFAULTS, READING_RULES, Config, completed
from duplicates import Place, identical_images, joined_groups, report_duplicates
from errors import UserError, some
from folders import sorted_as_before
from layouts import open_parts
from models import TrainedOn
from runtime import log
from sources import LAYOUT, Source, composed, drawn_lots

MOST_CHECKED, MOST_CHECKED_FROM_SCRATCH = 20_000, 5000  # images; a larger set's near copies are left to audit.py
FEW_TO_VALIDATE = 40  # images; on fewer, the 95% interval of a 90% score is over 20 points wide
MOST_JOINED = 2  # groups; a picture that more of them share is a blank or a placeholder, and joins none
ROBOFLOW_PATTERN = r"([^/]+)\.rf\."  # Roboflow names the augmented versions of a photo NAME.rf.HASH.jpg


@dataclass
class Splits:
    train: Source
    val: Source  # empty with val_fraction 0
    test: Source | None
    held_out: bool  # val was cut from the training images
    duplicates: list[list[str]]  # copies in two splits, or under two labels
    stored: dict = field(default_factory=dict)  # for checkpoints: `reading_rules`, `held_out`, `fold_of` and more
    val_leaks: list[int] = field(default_factory=list)  # rows that have a copy in training
    test_leaks: list[int] = field(default_factory=list)
    checked: str = ""  # which kinds of copy were looked for
    copies: list[list[int]] = field(default_factory=list)  # rows of `train`, if nothing was held out of it

    @cached_property
    def fingerprints(self) -> list[str]:
        return [fingerprint(self.train), fingerprint(self.val)]


def open_splits(cfg: Config, stored: dict | None = None, checks: bool = True, seen: TrainedOn | None = None) -> Splits:
    """Given what a run has `stored` of its split, this gives that split again, even without the slow `checks`.
    `seen` is what the model has trained on before this run."""
    stored = stored or {"reading_rules": READING_RULES}
    with sorted_as_before(stored.get("separator")):
        train, val, test = open_parts(cfg, stored["reading_rules"])
    val = validation_part(val, cfg)
    parts = [part for part in (train, val, test) if part is not None]
    if runtime.WORLD_SIZE > 1 and len(set(runtime.gather(tuple(map(fingerprint, parts))))) > 1:
        raise UserError(f"the machines of this job see different images in {cfg.data}. Give each the same copy.")
    identical, copies, checked = find_copies(parts, cfg, checks)
    if train.unamended:
        from extras import added_images

        if "left_out" not in stored:
            # Cut as if there were no --amend: added images never validate, and all rounds score the same images.
            first, cut = train.unamended, {}
            if val is None:
                first_copies = find_copies([first, *parts[1:]], cfg, checks)[:2]
                cut = new_split(first, cfg, READING_RULES, *first_copies, (seen or TrainedOn()).rows_in(first))
            stored = stored | added_images.carried_over(cut, parts, copies)
        train, copies = added_images.without(train, stored["left_out"], copies)
        parts[0] = train
    duplicates = report_duplicates(parts, copies)
    warn_of_shared_groups(parts)

    is_held_out = np.zeros(len(train), bool)
    if val is None:
        if "held_out" not in stored:
            seen_rows = (seen or TrainedOn()).rows_in(train)
            stored = stored | new_split(train, cfg, stored["reading_rules"], identical, copies, seen_rows)
        bits = np.frombuffer(bytes.fromhex(stored["held_out"]), np.uint8)
        is_held_out = np.unpackbits(bits, count=len(train)) > 0
    leaks = leaked_rows(copies, is_held_out, len(parts))

    if val is None:
        splits = Splits(*parted(train, is_held_out), test, True, duplicates, stored, checked=checked)
        splits.val_leaks = np.searchsorted(np.flatnonzero(is_held_out), leaks[0]).tolist()
    else:
        splits = Splits(train, val, test, False, duplicates, stored, val_leaks=leaks[1], checked=checked)
    if test is not None:
        splits.test_leaks = leaks[-1]
    if not is_held_out.any():
        splits.copies = rows_in_training(copies)
    describe(splits, describe_cut(cfg) if val is None else f"from {val.location}")
    return splits


def reopen_splits(cfg: Config, stored: dict, fingerprints: list[str] | None, checks: bool = True) -> Splits:
    """A run's own. An older run did not store how its system sorted the files, but its `fingerprints` tell."""
    if stored["reading_rules"] > 3 or "separator" in stored:
        return open_splits(cfg, stored, checks)
    splits = open_splits(cfg, stored | {"separator": os.sep}, checks)
    if fingerprints in (None, splits.fingerprints):
        return splits
    return open_splits(cfg, stored | {"separator": "/" if os.sep == "\\" else "\\"}, checks)


def validation_part(val: Source | None, cfg: Config) -> Source | None:
    """The one that comes with the set, unless the options set it aside."""
    if val is not None and (cfg.folds or not cfg.val_fraction):
        option = "folds" if cfg.folds else "val_fraction 0"
        log(f"Note: with {option}, {val.location} is unused. --test-path scores it.")
        return None
    if val is not None and cfg.val_fraction != DEFAULTS["val_fraction"]:
        log("Note: val_fraction has no effect when there is a validation part")
    return val


def parted(source: Source, is_held_out: np.ndarray) -> tuple[Source, Source]:
    return source.subset(np.flatnonzero(~is_held_out)), source.subset(np.flatnonzero(is_held_out))


def rows_in_training(copies: list[list[Place]]) -> list[list[int]]:
    groups = ([row for part, row in group if part == 0] for group in copies)
    return [rows for rows in groups if len(rows) > 1]


def test_part_within(data: str | None, trained_with: dict) -> str | None:
    """A run's test part matters only if it lies in the data, where it would otherwise be taken to validate."""
    test_path, old_data = trained_with.get("test_path"), trained_with.get("data")
    if not (data and test_path and old_data and Path(test_path).is_relative_to(old_data)):
        return None
    place = Path(data, Path(test_path).relative_to(old_data))
    return str(place) if place.exists() or test_path == old_data else None


def splits_of_run(
    trained_with: dict, data: str | None = None, fingerprints: list[str] | None = None, checks: bool = False
) -> Splits:
    """From the options in a checkpoint. It may come from anyone, so a URL or `pipe:` in it is never opened.
    A stored split goes by position, so it is refused unless the images still have the run's `fingerprints`."""
    safe = {"data_download": False, "cache": False}
    cfg = completed(Config(**trained_with), **safe, data=data or trained_with.get("data"))
    cfg.test_path = test_part_within(cfg.data, trained_with)
    parts = (None if data else cfg.data, cfg.train_split, cfg.val_split)
    if not cfg.data or any(":" in os.path.splitdrive(part or "")[1] for part in parts):
        raise UserError("the model names no training images on this machine")
    stored = trained_with.get("split")
    splits = reopen_splits(cfg, stored, fingerprints, checks) if stored else open_splits(cfg)
    if fingerprints is None:
        log(f"Warning: this checkpoint cannot tell whether the images in {cfg.data} are still those of its run")
    elif splits.fingerprints != fingerprints:
        raise UserError(f"the images or labels in {cfg.data} have changed since the run, so its split no longer fits")
    return splits


def describe_cut(cfg: Config) -> str:
    if cfg.fold == "all":
        return f"each of {cfg.folds} folds in turn, and none for the last model"
    if not cfg.val_fraction:
        return "none, as val_fraction is 0"
    whole = " in whole groups" if cfg.group_column or cfg.group_pattern else ""
    share = f"fold {cfg.fold} of {cfg.folds}" if cfg.folds else f"{cfg.val_fraction:.0%} of each class"
    return f"from {share}, held out{whole} with seed {cfg.seed}"


def describe(splits: Splits, origin: str) -> None:
    train, val = splits.train, splits.val
    log(f"Training: {len(train)} images from {train.location}")
    log(f"Validation: {len(val)} images {origin}" if len(val) else f"Validation: {origin}")
    counts = zip(train.classes, train.counts(), val.counts(), strict=True)
    log(f"{len(train.classes)} classes (training + validation): {some(f'{name} {a} + {b}' for name, a, b in counts)}")
    if 0 < len(val) < FEW_TO_VALIDATE:
        log(
            f"Warning: {len(val)} validation images are too few to choose a model or a temperature: one image is "
            f"{100 / len(val):.0f} points. Add images, or score them all with --folds 5 --fold all."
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
        identical = as_places(files.remembered(cfg, ("copies", versions), lambda: identical_images(parts)))
        if not (is_small and on_pixels):
            return identical, identical
        from extras import near_copies

        found = files.remembered(cfg, ("near and equal", versions), lambda: near_copies.near_and_equal(parts))
        near, warning = near_copies.trusted(parts, *map(as_places, found))
        if warning:
            log(f"Warning: {warning}")
        return identical, joined_groups(identical + near)

    checked = "Checked on pixels for copies, also re-saved, resized, cropped, mirrored or brightened ones."
    if not is_small:
        checked = f"Only identical files were looked for, as the set has over {most:,} images."
        checked += " audit.py finds re-saved and edited copies too."
        log(f"Note: {checked}")
    return *runtime.on_rank_0(search), checked


def as_places(groups: list) -> list[list[Place]]:
    """JSON has no tuples."""
    return [[(part, row) for part, row in group] for group in groups]


def leaked_rows(copies: list[list[Place]], is_held_out: np.ndarray, parts: int) -> list[list[int]]:
    """For each part, the rows that are scored but have a copy in training. To the other parts, the held-out images
    count as training: they choose the model."""
    leaks: list[list[int]] = [[] for _ in range(parts)]
    for group in copies:
        in_first_part = [row for part, row in group if part == 0]
        if not in_first_part:
            continue
        one_trains = not is_held_out[in_first_part].all()
        for part, row in group:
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
# Images are taken in the order of their lots, so a change to k of them moves about k others.


class Group(NamedTuple):
    """Images that stay on one side."""

    rows: list[int]
    counts: Counter[int]  # by stratum


def new_split(
    train: Source, cfg: Config, rules: int, identical: list[list[Place]], copies: list[list[Place]], seen: np.ndarray
) -> dict[str, str]:
    """What a run stores of it."""
    if rules == 1:
        return {"held_out": np.packbits(hold_out(train, cfg, rows_in_training(identical))).tobytes().hex()}

    def cut(copy_rows: list[list[int]]) -> dict[str, str]:
        if cfg.fold != "all":
            return {"held_out": np.packbits(choose_held_out(train, cfg, copy_rows, seen)).tobytes().hex()}
        fold_of = choose_folds(train, cfg, copy_rows, seen)
        for fold in range(1, cfg.folds + 1):
            refuse_empty_side(train, fold_of == fold)
        return {"held_out": "00", "fold_of": fold_of.tobytes().hex()}

    warn_of_versions(train)
    if copies != identical:
        with suppress(UserError):
            return cut(rows_in_training(copies))
        log("Warning: too many images look like copies to split around them, so only identical files stay together")
    return cut(rows_in_training(identical))


def warn_of_versions(train: Source) -> None:
    photos = [found[1] for name in train.names if ".rf." in name and (found := re.search(ROBOFLOW_PATTERN, name))]
    if train.groups is None and len(set(photos)) < len(photos):
        log(
            f"Warning: by their names, {len(photos)} images are versions of {len(set(photos))} photos, and a photo's "
            f"versions may be on both sides of the split. Keep them together with --group-pattern '{ROBOFLOW_PATTERN}'"
        )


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
