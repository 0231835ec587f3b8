"""Decide which images train, which validate and which test, and report any that are in two places."""

import hashlib
import os
from dataclasses import dataclass
from functools import cached_property

import numpy as np

import cache_entries
import runtime
from config import DEFAULTS, Config
from duplicates import identical_images, report_duplicates
from errors import UserError, some
from layouts import TRAIN_NAMES, VAL_NAMES, find_part, named_part, open_for_evaluation, open_parts  # noqa: F401
from runtime import log
from sources import LAYOUT, Source, composed


@dataclass
class Splits:
    train: Source
    val: Source
    test: Source | None
    held_out: bool  # val was cut from the training images
    duplicates: list[list[str]]  # identical files in two splits, or under two labels

    @cached_property
    def fingerprints(self) -> list[str]:
        return [fingerprint(self.train), fingerprint(self.val)]


def open_splits(cfg: Config) -> Splits:
    train, val, test = open_parts(cfg)
    val_part = val.location if val else None
    parts = [part for part in (train, val, test) if part is not None]
    if runtime.WORLD_SIZE > 1 and len(set(runtime.gather(tuple(map(fingerprint, parts))))) > 1:
        raise UserError(f"the machines of this job see different images in {cfg.data}. Give each the same copy.")
    key = ("copies", [part.version() for part in parts])
    copies = runtime.on_rank_0(lambda: cache_entries.remembered(cfg, key, lambda: identical_images(parts)))
    duplicates = report_duplicates(parts, copies)
    if val is None:
        held_out = hold_out(train, cfg, [[row for part, row in group if part == 0] for group in copies])
        train, val = train.subset(np.flatnonzero(~held_out)), train.subset(np.flatnonzero(held_out))
    elif cfg.val_fraction != DEFAULTS["val_fraction"]:
        log("Note: val_fraction has no effect when there is a validation part")
    drawn = f"{cfg.val_fraction:.0%} of each class, held out with seed {cfg.seed}"
    log(f"Training: {len(train)} images from {train.location}")
    log(f"Validation: {len(val)} images from {val_part or drawn}")
    counts = zip(train.classes, train.counts(), val.counts(), strict=True)
    log(f"{len(train.classes)} classes (training + validation): {some(f'{name} {a} + {b}' for name, a, b in counts)}")
    return Splits(train, val, test, not val_part, duplicates)


def hold_out(source: Source, cfg: Config, copies: list[list[int]]) -> np.ndarray:
    """A stratified mask of validation rows. Every class keeps a training image, and copies all stay in training."""
    order = np.random.default_rng([cfg.seed, 0]).permutation(len(source))
    order = order[~np.isin(order, [row for group in copies if len(group) > 1 for row in group])]
    order = order[np.argsort(source.labels[order], kind="stable")]
    starts = np.searchsorted(source.labels[order], np.arange(len(source.classes) + 1))
    held_out = np.zeros(len(source), bool)
    for label, count in enumerate(source.counts()):
        wanted = min(max(1, round(count * cfg.val_fraction)), max(0, count - 1))
        held_out[order[starts[label] : starts[label + 1]][:wanted]] = True
    if not held_out.any():
        raise UserError(f"{source.location} has too few different images to hold any out for validation. {LAYOUT}")
    if unchecked := sorted(set(range(len(source.classes))) - set(source.labels[held_out].tolist())):
        log(f"Too few different images to validate: {some(source.classes[label] for label in unchecked)}")
    return held_out


def fingerprint(source: Source) -> str:
    """The same for a copy of the data in another place: file names, labels, sizes, and the bytes of a sample."""
    digest = hashlib.sha1(source.labels.tobytes() + source.stamps[:, 0].tobytes())
    for name in source.names:
        digest.update(os.fsencode(composed(os.path.basename(name))))
    sample = [source.content_hash(row) for row in range(0, len(source), len(source) // 32 + 1)]
    digest.update(repr(sample).encode())
    return digest.hexdigest()
