"""Find the training, validation and test parts that a set comes with."""

import os

import folders
from config import Config
from errors import UserError, some
from runtime import log
from sources import LAYOUT, Source, open_source, read_class_map, with_classes

TRAIN_NAMES = ["train", "training"]
VAL_NAMES = ["val", "valid", "validation", "test"]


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


def open_parts(cfg: Config) -> tuple[Source, Source | None, Source | None]:
    """(training, validation, test), all numbered by the training part's classes."""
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
    return train, val, test
