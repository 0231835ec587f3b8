"""Open a run's images as those that train, those that validate and those that test."""

import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from plainfit import agreement
from plainfit.data.image_set import Source, fingerprint
from plainfit.data.trained_on import TrainedOn
from plainfit.errors import UserError, some
from plainfit.imaging.folders import sorted_as_before
from plainfit.job import WORLD_SIZE
from plainfit.logs import log
from plainfit.moved_paths import relocated
from plainfit.options import DEFAULTS, READING_RULES, Config, completed, has_old_rules, seed_of_split
from plainfit.scores.novelty import AGREEMENT
from plainfit.splits import near_copies, together
from plainfit.splits.cut import Cut
from plainfit.splits.deciding import decide_split
from plainfit.splits.duplicates import joined_groups, report_duplicates
from plainfit.splits.layouts import Parts, open_parts
from plainfit.splits.leaks import linked_to
from plainfit.splits.survey import survey
from plainfit.splits.together import Clue, Trust

FEW_TO_VALIDATE = 40  # images; on fewer, the 95% interval of a 90% score is over 20 points wide


@dataclass
class Splits:
    train: Source
    val: Source  # empty with val_fraction 0
    test: Source | None
    held_out: bool  # val was cut from the training images
    duplicates: list[list[str]] = field(default_factory=list)  # copies in two splits, or under two labels
    stored: dict = field(default_factory=dict)  # for checkpoints: `reading_rules`, and the `Cut`
    uncut: Source | None = None  # the training part, with the images that the cut takes out of it
    test_leaks: list[int] = field(default_factory=list)  # rows that a training image gives away

    @property
    def has_one_class(self) -> bool:
        return bool(self.stored.get("one_class"))

    @cached_property
    def fingerprints(self) -> list[str]:
        return [fingerprint(self.train), fingerprint(self.val)]


def open_splits(
    cfg: Config,
    stored: dict | None = None,
    checks: bool = True,
    seen: TrainedOn | None = None,
    allows_one_class: bool = False,
) -> Splits:
    """Given what a run has `stored` of its split, this gives that split again, even without the slow `checks`.

    `seen` is what the model has trained on before this run."""
    stored = stored or {"reading_rules": READING_RULES}
    cfg = completed(cfg, reading_rules=stored["reading_rules"])
    parts = read_parts(cfg, stored, allows_one_class or "one_class" in stored)
    if parts.train.has_one_class:
        stored = stored | {"one_class": True}
    is_decided = "held_out" in stored or (parts.val is not None and has_old_rules(cfg, 5))
    if is_decided and not checks:
        return apply_split(parts, stored)

    found = survey(parts.present, cfg)
    alike = near_copies.by_kind(parts.train, found.near, found.equal)
    frames = [row for group in alike.frames for part, row in group if part == 0]
    parts.train.signatures, parts.train.is_frame = found.signatures, np.isin(np.arange(len(parts.train)), frames)
    duplicates = report_duplicates(parts.present, joined_groups(found.identical + alike.copies))
    stored = stored if is_decided else stored | decide_split(parts, found, cfg, seen or TrainedOn())
    evidence = together.clues(parts.present, found, cfg)
    parts.train.groups = together.groups_of(evidence, len(parts.train))  # trials of heads keep these whole too
    splits = replace(
        apply_split(parts, stored), duplicates=duplicates, test_leaks=leaks_in_test(parts, stored, evidence)
    )
    describe(splits, describe_cut(cfg, splits) if splits.held_out else f"from {splits.val.location}")
    return splits


def read_parts(cfg: Config, stored: dict, allows_one_class: bool) -> Parts:
    with sorted_as_before(stored.get("separator")):
        parts = open_parts(cfg, stored["reading_rules"], allows_one_class)
    parts = parts._replace(val=validation_part(parts.val, cfg))
    if WORLD_SIZE > 1:
        found = {name: part for name, part in parts._asdict().items() if part is not None}
        agreement.refuse_differences({f"{name} images": fingerprint(part)[:12] for name, part in found.items()})
    return parts


def apply_split(parts: Parts, stored: dict) -> Splits:
    cut = Cut.from_stored(stored, parts.train)
    if parts.val is None:
        val = parts.train.subset(cut.held_out_rows)
    else:
        val = parts.val.subset(np.setdiff1d(np.arange(len(parts.val)), stored.get("seen_in_val", [])))
    train = parts.train.subset(cut.training_rows)
    return Splits(train, val, parts.test, held_out=parts.val is None, stored=stored, uncut=parts.train)


def leaks_in_test(parts: Parts, stored: dict, evidence: list[Clue]) -> list[int]:
    """Test images that belong with a validation image, or, in an older run or after a resume, with a training one."""
    if parts.test is None:
        return []
    is_used = ~Cut.from_stored(stored, parts.train).is_unused  # held-out images count, since they choose the model
    is_used = np.concatenate([is_used, np.ones(len(parts.val or ()), bool), np.zeros(len(parts.test), bool)])
    sure = [clue for clue in evidence if clue.trust > Trust.GUESS]
    return np.flatnonzero(linked_to(sure, is_used)[-len(parts.test) :]).tolist()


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
    for key in ("val_fraction", "split_seed"):
        if val is not None and getattr(cfg, key) != DEFAULTS[key]:
            log(f"Note: {key} has no effect when there is a validation part")
    return val


def test_part_within(data: str | None, trained_with: dict) -> str | None:
    """A run's test part matters only if it lies in the data, where an older run would otherwise take it to validate."""
    test_path, old_data = trained_with.get("test_path"), trained_with.get("data")
    if not (data and test_path and old_data and Path(test_path).is_relative_to(old_data)):
        return None
    place = Path(data, Path(test_path).relative_to(old_data))
    return str(place) if place.exists() or test_path == old_data else None


def splits_of_run(
    trained_with: dict, model_file: str, fingerprints: list[str] | None, data: str | None = None, checks: bool = False
) -> Splits:
    """From the options in a checkpoint. It may come from anyone, so a URL or `pipe:` in it is never opened.
    A stored split goes by position, so it is refused unless the images still have the run's `fingerprints`."""
    safe = {"data_download": False, "cache": False}
    moved = relocated(trained_with, model_file, data)
    cfg = completed(Config(**moved), **safe, data=data or moved.get("data"))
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


def describe_cut(cfg: Config, splits: Splits) -> str:
    if cfg.fold == "all":
        return f"each of {cfg.folds} folds in turn, and none for the last model"
    if not cfg.val_fraction:
        return "none, as val_fraction is 0"
    share = f"fold {cfg.fold} of {cfg.folds}" if cfg.folds else f"{cfg.val_fraction:.0%} of each class"
    if not cfg.folds and len(splits.val) > 1.5 * cfg.val_fraction * (len(splits.train) + len(splits.val)):
        share = f"at least {share}"  # groups are kept whole, and every class gives one
    return f"from {share}, held out with seed {seed_of_split(cfg)}"


def describe(splits: Splits, origin: str) -> None:
    train, val = splits.train, splits.val
    log(f"Training: {len(train)} images from {train.location}")
    log(f"Validation: {len(val)} images {origin}" if len(val) else f"Validation: {origin}")
    if splits.test is not None:
        log(f"Test: {len(splits.test)} images from {splits.test.location}, scored once at the end")
    counts = zip(train.classes, train.counts(), val.counts(), strict=True)
    log(f"{len(train.classes)} classes (training + validation): {some(f'{name} {a} + {b}' for name, a, b in counts)}")
    if val.has_only_guesses and len(val):
        log(AGREEMENT)
    if splits.has_one_class:  # then validation chooses nothing
        return
    if 0 < len(val) < FEW_TO_VALIDATE:
        log(
            f"Warning: {len(val)} validation images are too few to choose a model or a temperature: one image is "
            f"{100 / len(val):.0f} points. Add images, or score them all with --folds 5 --fold all."
        )
    if len(val) and (absent := [name for name, count in zip(val.classes, val.counts(), strict=True) if not count]):
        log(f"No validation images of: {some(absent)}")
