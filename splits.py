"""Decide which images train, which validate and which test, and report any that are in two places."""

import hashlib
import os
from dataclasses import dataclass
from functools import cached_property

import numpy as np

import cache
import folders
import runtime
from config import DEFAULTS, Config
from duplicates import identical_images, report_duplicates
from errors import UserError, some
from runtime import log
from sources import LAYOUT, Source, composed, open_source, read_class_map, with_classes

TRAIN_NAMES = ["train", "training"]
VAL_NAMES = ["val", "valid", "validation", "test"]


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


def find_part(data: str, names: list[str], avoid: str | None = None) -> str | None:
    """The first of the named folders in `data` that has labels. Kaggle's test/ has none."""
    found = {entry.name.lower(): entry.path for entry in folders.visible(data)} if os.path.isdir(data) else {}
    for path in (found[name] for name in names if os.path.isdir(found.get(name, ""))):
        if avoid and os.path.realpath(path) == os.path.realpath(avoid):
            continue
        if any(folders.is_folder(entry) or entry.name.endswith(".tar") for entry in folders.visible(path)):
            return path
        log(f"{path} has no class folders, so it is not taken as a split")
    return None


def named_part(data: str, part: str) -> str:
    folder = data if os.path.isdir(data) else os.path.dirname(data)
    inside = os.path.join(folder, part)
    if os.path.exists(inside) or ":" in part or os.path.exists(part):
        return inside if os.path.exists(inside) else part
    if "{" in part or "*" in part:  # shards
        return part if os.path.isdir(os.path.dirname(part)) else inside
    return find_part(folder, [part.lower()]) or inside


def open_for_evaluation(data: str, cfg: Config) -> Source:
    """Given a folder with train/ and a validation part, this takes that part."""
    location = find_part(data, VAL_NAMES) if find_part(data, TRAIN_NAMES) else None
    if location:
        log(f"Taking {location}")
    return open_source(location or data, cfg)


def open_splits(cfg: Config) -> Splits:
    by_name = cfg.data.startswith("torch/") and not os.path.exists(cfg.data)
    if by_name and cfg.train_split:
        raise UserError(f"{cfg.data} has its own training part: drop train_split")
    train_part = named_part(cfg.data, cfg.train_split) if cfg.train_split else find_part(cfg.data, TRAIN_NAMES)
    val_part = named_part(cfg.data, cfg.val_split) if cfg.val_split else find_part(cfg.data, VAL_NAMES, cfg.test_path)
    if by_name and not val_part and cfg.test_path != cfg.data:
        val_part = cfg.data
    if val_part and not train_part and not cfg.val_split and not by_name:
        raise UserError(f"{cfg.data} has {os.path.basename(val_part)}/ but no train/. Name it with --train-split.")

    train = open_source(train_part or cfg.data, cfg, training=True)
    if cfg.class_map:
        train = with_classes(train, read_class_map(cfg.class_map), drop_others=True)
        if absent := [name for name, count in zip(train.classes, train.counts(), strict=True) if not count]:
            raise UserError(f"{cfg.class_map} lists classes that {train.location} lacks: {some(absent)}")
    if len(train.classes) < 2:
        raise UserError(f"{train.location} has only the class '{train.classes[0]}', and two are needed. {LAYOUT}")
    if train_part is None and {name.lower() for name in train.classes} <= {*TRAIN_NAMES, *VAL_NAMES}:
        raise UserError(f"{cfg.data} has the folders {some(train.classes)} with no classes inside. {LAYOUT}")
    val, test = (
        with_classes(open_source(part, cfg), train.classes, drop_others=bool(cfg.class_map)) if part else None
        for part in (val_part, cfg.test_path)
    )
    parts = [part for part in (train, val, test) if part is not None]
    if runtime.WORLD_SIZE > 1 and len(set(runtime.gather(tuple(map(fingerprint, parts))))) > 1:
        raise UserError(f"the machines of this job see different images in {cfg.data}. Give each the same copy.")
    key = ("copies", [part.version() for part in parts])
    copies = runtime.on_rank_0(lambda: cache.remembered(cfg, key, lambda: identical_images(parts)))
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
