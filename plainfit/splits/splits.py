"""Decide which images train, which validate and which test, and find those that are in two places."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from plainfit import ranks
from plainfit.data.cache_folder import remembered
from plainfit.data.image_set import Source, fingerprint
from plainfit.data.trained_on import TrainedOn
from plainfit.errors import UserError, some
from plainfit.imaging.folders import sorted_as_before
from plainfit.job import WORLD_SIZE
from plainfit.logs import log
from plainfit.options import DEFAULTS, READING_RULES, Config, completed
from plainfit.splits import added_images, first_format, near_copies
from plainfit.splits.cutting import Cut, choose_cut
from plainfit.splits.duplicates import Place, identical_images, joined_groups, report_duplicates
from plainfit.splits.layouts import Parts, open_parts

MOST_CHECKED, MOST_CHECKED_FROM_SCRATCH = 20_000, 5000  # images; a larger set's near copies are left to audit.py
FEW_TO_VALIDATE = 40  # images; on fewer, the 95% interval of a 90% score is over 20 points wide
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


class Copies(NamedTuple):
    """Groups of places in `Parts.present`."""

    identical: list[list[Place]]
    of_any_kind: list[list[Place]]
    checked: str  # which kinds were looked for


def open_splits(cfg: Config, stored: dict | None = None, checks: bool = True, seen: TrainedOn | None = None) -> Splits:
    """Given what a run has `stored` of its split, this gives that split again, even without the slow `checks`.

    `seen` is what the model has trained on before this run."""
    stored = stored or {"reading_rules": READING_RULES}
    parts = read_parts(cfg, stored)
    copies = find_copies(parts.present, cfg, checks)
    if not is_decided(stored, parts):
        stored = stored | decide_split(parts, copies, cfg, stored["reading_rules"], seen or TrainedOn())
    splits = apply_split(parts, copies, stored)
    describe(splits, describe_cut(cfg) if splits.held_out else f"from {splits.val.location}")
    return splits


def read_parts(cfg: Config, stored: dict) -> Parts:
    with sorted_as_before(stored.get("separator")):
        parts = open_parts(cfg, stored["reading_rules"])
    parts = parts._replace(val=validation_part(parts.val, cfg))
    if WORLD_SIZE > 1 and len(set(ranks.gather(tuple(map(fingerprint, parts.present))))) > 1:
        raise UserError(f"the machines of this job see different images in {cfg.data}. Give each the same copy.")
    return parts


def is_decided(stored: dict, parts: Parts) -> bool:
    has_validation = parts.val is not None or "held_out" in stored
    has_placed_added_images = parts.train.unamended is None or "left_out" in stored
    return has_validation and has_placed_added_images


def decide_split(parts: Parts, copies: Copies, cfg: Config, rules: int, seen: TrainedOn) -> dict[str, Any]:
    """What a run stores, so that `apply_split` always gives the same images."""
    first = parts.train.unamended
    if first is None:
        return new_cut(parts.train, copies, cfg, rules, seen).as_stored()
    # Cut as if there were no --amend: added images never validate, and all rounds score the same images.
    cut = None
    if parts.val is None:
        copies_at_first = find_copies(parts._replace(train=first).present, cfg, on_pixels=True)
        cut = new_cut(first, copies_at_first, cfg, rules, seen)
    return added_images.carried_over(cut, parts.present, copies.of_any_kind)


def new_cut(train: Source, copies: Copies, cfg: Config, rules: int, seen: TrainedOn) -> Cut:
    if rules == 1:
        return Cut(first_format.hold_out(train, cfg, rows_in_training(copies.identical)))
    warn_of_versions(train)
    seen_rows = seen.rows_in(train)
    if copies.of_any_kind != copies.identical:
        with suppress(UserError):
            return choose_cut(train, cfg, rows_in_training(copies.of_any_kind), seen_rows)
        log("Warning: too many images look like copies to split around them, so only identical files stay together")
    return choose_cut(train, cfg, rows_in_training(copies.identical), seen_rows)


def apply_split(parts: Parts, found: Copies, stored: dict) -> Splits:
    copies = found.of_any_kind
    if parts.train.unamended:
        train, copies = added_images.without(parts.train, stored["left_out"], copies)
        parts = parts._replace(train=train)
    duplicates = report_duplicates(parts.present, copies)
    warn_of_shared_groups(parts.present)

    if parts.val is None:
        cut = Cut.from_stored(stored, len(parts.train))
        train, val = cut.parted(parts.train)
        val_leaks = held_out_leaks(copies, cut.is_held_out)
    else:
        train, val = parts.train, parts.val
        val_leaks = leaks_of_part(copies, part=1)
    return Splits(
        train,
        val,
        parts.test,
        held_out=parts.val is None,
        duplicates=duplicates,
        stored=stored,
        val_leaks=val_leaks,
        test_leaks=[] if parts.test is None else leaks_of_part(copies, part=len(parts.present) - 1),
        checked=found.checked,
        copies=rows_in_training(copies) if len(train) == len(parts.train) else [],
    )


def held_out_leaks(copies: list[list[Place]], is_held_out: np.ndarray) -> list[int]:
    """The rows of the validation split that have a copy in training."""
    on_both_sides = [rows for rows in rows_in_training(copies) if not is_held_out[rows].all()]
    leaks = sorted(row for rows in on_both_sides for row in rows if is_held_out[row])
    return np.searchsorted(np.flatnonzero(is_held_out), leaks).tolist()


def leaks_of_part(copies: list[list[Place]], part: int) -> list[int]:
    """Its rows that have a copy in the training part. Held-out images count too, since they choose the model."""
    in_training = [group for group in copies if any(number == 0 for number, _ in group)]
    return sorted(row for group in in_training for number, row in group if number == part)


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
    trained_with: dict, fingerprints: list[str] | None, data: str | None = None, checks: bool = False
) -> Splits:
    """From the options in a checkpoint. It may come from anyone, so a URL or `pipe:` in it is never opened.
    A stored split goes by position, so it is refused unless the images still have the run's `fingerprints`."""
    safe = {"data_download": False, "cache": False}
    cfg = completed(Config(**trained_with), **safe, data=data or trained_with.get("data"))
    cfg.test_path = test_part_within(cfg.data, trained_with)
    parts = (None if data else cfg.data, cfg.train_split, cfg.val_split)
    if not cfg.data or any(":" in os.path.splitdrive(part or "")[1] for part in parts):
        raise UserError("the model names no training images on this machine")
    splits = reopen_splits(cfg, trained_with["split"], fingerprints, checks)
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


def find_copies(parts: list[Source], cfg: Config, on_pixels: bool) -> Copies:
    most = MOST_CHECKED
    if not (cfg.pretrained or cfg.init_checkpoint):  # a small model from scratch may train in less time than the check
        most = min(most, MOST_CHECKED_FROM_SCRATCH)
    is_small = sum(map(len, parts)) <= most
    versions = [part.version() for part in parts]

    def search() -> tuple[list, list]:
        identical = as_places(remembered(cfg, ("copies", versions), lambda: identical_images(parts)))
        if not (is_small and on_pixels):
            return identical, identical
        found = remembered(cfg, ("near and equal", versions), lambda: near_copies.near_and_equal(parts))
        near, warning = near_copies.trusted(parts, *map(as_places, found))
        if warning:
            log(f"Warning: {warning}")
        return identical, joined_groups(identical + near)

    checked = "Checked on pixels for copies, also re-saved, resized, cropped, mirrored or brightened ones."
    if not is_small:
        checked = f"Only identical files were looked for, as the set has over {most:,} images."
        checked += " audit.py finds re-saved and edited copies too."
        log(f"Note: {checked}")
    identical, of_any_kind = ranks.on_rank_0(search)
    return Copies(identical, of_any_kind, checked)


def as_places(groups: list) -> list[list[Place]]:
    """JSON has no tuples."""
    return [[(part, row) for part, row in group] for group in groups]


def warn_of_shared_groups(parts: list[Source]) -> None:
    for part in parts[1:]:
        if parts[0].groups is not None and part.groups is not None:
            shared = np.isin(part.groups, parts[0].groups).sum()
            if shared:
                log(f"Warning: {shared} images of {part.location} are in a group that is in the training part too")


def warn_of_versions(train: Source) -> None:
    photos = [found[1] for name in train.names if ".rf." in name and (found := re.search(ROBOFLOW_PATTERN, name))]
    if train.groups is None and len(set(photos)) < len(photos):
        log(
            f"Warning: by their names, {len(photos)} images are versions of {len(set(photos))} photos, and a photo's "
            f"versions may be on both sides of the split. Keep them together with --group-pattern '{ROBOFLOW_PATTERN}'"
        )
