"""Find the training, validation and test parts that a set comes with."""

import os
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from plainfit.data.class_maps import as_one_class, with_classes
from plainfit.data.exclusion import Exclusion
from plainfit.data.image_set import Source
from plainfit.data.sources import LAYOUT, OTHER_LABELS, how_to_label, open_with_splits, own_table
from plainfit.errors import UserError, some
from plainfit.imaging import folders
from plainfit.imaging.folders import is_table
from plainfit.logs import log
from plainfit.names import OTHER, SPLIT_NAMES, folded, loosely, natural, without_numbers
from plainfit.options import DEFAULTS, READING_RULES, Config, completed, has_old_rules
from plainfit.splits import amend, first_format
from plainfit.tables.class_lists import read_class_map

TRAIN_NAMES = ["train", "training"]
VAL_NAMES = ["val", "valid", "validation"]
TEST_NAMES = ["test", "testing"]
NO_CLASS = re.compile(r"(all[_ -]?)?(images?|imgs?|photos|pictures|data(set)?|dcim|files|raw)", re.IGNORECASE)
SPLIT_LIKE = re.compile(r"(?:.*[\W_])?(train|val|test)(?:ing|id|idation)?[\W_]*(?:set|data|images?|imgs?|\d*)")


class Parts(NamedTuple):
    train: Source
    val: Source | None
    test: Source | None

    @property
    def present(self) -> list[Source]:
        return [part for part in (self.train, self.val, self.test) if part is not None]


def has_labels(folder: str, cfg: Config | None = None) -> bool:
    cfg = cfg or Config(**DEFAULTS)
    if cfg.label_pattern:
        return any(folders.label_match(path, cfg.label_pattern) for path in folders.walk(folder, Counter()))
    holds_more = any(folders.is_folder(entry) or entry.name.endswith(".tar") for entry in folders.visible(folder))
    return holds_more or bool(own_table(folder, cfg))


def find_part(data: str, names: list[str], avoid: str | None, labelled: Callable[[str], bool]) -> str | None:
    """The first of the named folders in `data` that has labels. Kaggle's test/ has none."""
    found = {folded(entry.name): entry.path for entry in folders.visible(data)} if os.path.isdir(data) else {}
    for path in (found[name] for name in names if os.path.isdir(found.get(name, ""))):
        if avoid and os.path.realpath(path) == os.path.realpath(avoid):
            continue
        if labelled(path):
            return path
        log(f"{path} has no class folders or other labels, so it is not taken as a split")
    return None


def named_part(data: str, part: str, labelled: Callable[[str], bool] = has_labels) -> str:
    folder = data if os.path.isdir(data) else os.path.dirname(data)
    inside = os.path.join(folder, part)
    if os.path.exists(inside) or ":" in part or os.path.exists(part):
        return inside if os.path.exists(inside) else part
    if "{" in part or "*" in part:  # shards
        return part if os.path.isdir(os.path.dirname(part)) else inside
    return find_part(folder, [folded(part)], None, labelled) or inside


def locate(cfg: Config, val_names: list[str], labelled: Callable[[str], bool]) -> tuple[str | None, str | None]:
    """Where the training and the validation part are, if the data has such."""
    by_name = cfg.data.startswith("torch/") and not os.path.exists(cfg.data)
    if by_name and cfg.train_split:
        raise UserError(f"{cfg.data} has its own training part: drop train_split")

    def place_of(given: str | None, names: list[str], avoid: str | None = None) -> str | None:
        return named_part(cfg.data, given, labelled) if given else find_part(cfg.data, names, avoid, labelled)

    train, val = place_of(cfg.train_split, TRAIN_NAMES), place_of(cfg.val_split, val_names, avoid=cfg.test_path)
    names_test_half = by_name and loosely(cfg.val_split or "") in TEST_NAMES
    if names_test_half or (by_name and not val and has_old_rules(cfg, 5) and cfg.test_path != cfg.data):
        val = cfg.data
    if val and not train and not cfg.val_split and not by_name:
        raise UserError(f"{cfg.data} has {os.path.basename(val)}/ but no train/. Name it with --train-split.")
    return train, val


def open_divided(location: str, cfg: Config, exclusion: Exclusion, training: bool = False) -> dict[str, Source]:
    """A source under the key "", or a table's rows under the values of its split column."""
    source, splits = open_with_splits(location, cfg, exclusion, training)
    if not splits or len(set(splits)) == 1:
        return {"": source}
    column, parts = np.array(splits, object), {}
    for name in sorted(set(splits)):
        part = source.subset(np.flatnonzero(column == name))
        present = [label for label, count in zip(part.classes, part.counts(), strict=True) if count]
        parts[name] = replace(with_classes(part, present), location=f"{location} ({name or 'no split'} rows)")
    return parts


def open_part(location: str, cfg: Config, exclusion: Exclusion, wanted: list[str]) -> Source:
    """Of a table with a split column, the first of the `wanted` splits that it has."""
    parts = open_divided(location, cfg, exclusion)
    if list(parts) == [""]:
        return parts[""]
    name = next((name for name in wanted if name in parts), None)
    if name is None:
        raise UserError(f"{location} has no {' or '.join(wanted)} rows. Its splits are {some(map(repr, parts))}.")
    log(f"Taking {parts[name].location}")
    return parts[name]


def open_for_evaluation(data: str, cfg: Config) -> Source:
    """Given a set with a training and a validation part, this takes the second."""
    cfg = completed(cfg, data=data)
    labelled = partial(has_labels, cfg=cfg)
    location = (
        find_part(data, VAL_NAMES + TEST_NAMES, None, labelled)
        if find_part(data, TRAIN_NAMES, None, labelled)
        else None
    )
    if location:
        log(f"Taking {location}")
    with Exclusion(cfg) as exclusion:
        return amended({"val": open_part(location or data, cfg, exclusion, ["val", "test"])}, cfg, exclusion)["val"]


def amended(parts: dict[str, Source], cfg: Config, exclusion: Exclusion) -> dict[str, Source]:
    if not cfg.amend:
        return parts
    below = folders.path_below(cfg.amend)
    return amend.amended(parts, cfg, lambda path: exclusion.leaves_out(path, below(path)))


def given_parts(cfg: Config) -> dict[str, Source]:
    """The parts under 'train', 'val' and 'test', each with its own classes.

    Up to format 4, a test part stood in for a missing validation part, and was otherwise not looked for."""
    labelled, is_old = partial(has_labels, cfg=cfg), has_old_rules(cfg, 5)
    train_at = val_at = None
    with Exclusion(cfg) as exclusion:
        # Of a table, train_split and val_split may name values of the split column, and not other files.
        rows = {}
        if is_table(cfg.data) and not is_table(cfg.train_split or ""):
            rows = open_divided(cfg.data, cfg, exclusion, training=True)
        if len(rows) < 2:
            train_at, val_at = locate(cfg, VAL_NAMES + TEST_NAMES if is_old else VAL_NAMES, labelled)
            if train_at or not rows:
                rows = open_divided(train_at or cfg.data, cfg, exclusion, training=True)
        parts = {"train": rows[""]} if len(rows) == 1 else chosen_rows(rows, cfg, has_val=bool(val_at))
        if "val" not in parts and cfg.val_split and not val_at:
            val_at = named_part(cfg.data, cfg.val_split)
        if "val" not in parts and val_at:
            parts["val"] = open_part(val_at, cfg, exclusion, ["val", "test"])
        test_at = cfg.test_path or (None if is_old else own_test_part(cfg, train_at, val_at, labelled))
        if test_at and "test" not in parts:
            test = open_part(test_at, cfg, exclusion, ["test", "val"])
            if cfg.test_path or set(map(loosely, test.classes)) & set(map(loosely, parts["train"].classes)):
                parts["test"] = test
            else:  # as a competition's test/unknown/
                log(f"{test_at} has none of the training classes, so it is not taken as a split")
        parts = amended(parts, cfg, exclusion)
    if not train_at:
        refuse_splits_as_classes(parts["train"])
    elif os.path.isdir(cfg.data):
        note_other_folders(cfg.data, [train_at, val_at, test_at])
    return parts


def own_test_part(cfg: Config, train_at: str | None, val_at: str | None, labelled: Callable[[str], bool]) -> str | None:
    if cfg.data.startswith("torch/") and not os.path.exists(cfg.data):
        return None if val_at == cfg.data else cfg.data
    found = find_part(cfg.data, TEST_NAMES, val_at, labelled)
    if found and not train_at:
        raise UserError(f"{cfg.data} has {os.path.basename(found)}/ but no train/. Name it with --train-split.")
    return None if found == train_at else found


def chosen_rows(rows: dict[str, Source], cfg: Config, has_val: bool) -> dict[str, Source]:
    given = [loosely(cfg.train_split or "train"), loosely(cfg.val_split or "val")]
    train_name, val_name = (SPLIT_NAMES.get(name, name) for name in given)
    if train_name not in rows and cfg.train_split and os.path.exists(named_part(cfg.data, cfg.train_split)):
        train_name = "train"
    if train_name not in rows:
        raise UserError(
            f"{cfg.data} has no {train_name} rows. Choose among {some(map(repr, rows))} with --train-split."
        )
    rest = dict(rows)
    parts = {"train": rest.pop(train_name)}
    if val_name in rest and not has_val:
        parts["val"] = rest.pop(val_name)
    if "test" in rest and cfg.test_path in (None, cfg.data):
        stands_in = has_old_rules(cfg, 5) and not (has_val or cfg.val_split or cfg.test_path or "val" in parts)
        parts["val" if stands_in else "test"] = rest.pop("test")
    for part in rest.values():
        log(f"Note: the {len(part)} images of {part.location} are not used")
    return parts


def note_other_folders(data: str, used: list[str | None]) -> None:
    inside = {folders.path_below([data])(path).split("/")[0] for path in used if path}
    others = [entry.name for entry in folders.visible(data) if folders.is_folder(entry) and entry.name not in inside]
    if others:
        log(f"Note: not used in {data}: {some(f'{name}/' for name in others)}. See --val-split and --test-path.")


def refuse_splits_as_classes(source: Source) -> None:
    """A class may be called train, but not one of a few beside test1."""
    found = [SPLIT_LIKE.fullmatch(name.lower()) for name in source.classes]
    kinds = {match[1] for match in found if match}
    are_splits = len(kinds) > 1 and found.count(None) < 3 and ("train" in kinds or all(found))
    if are_splits and os.path.isdir(source.location):
        raise UserError(
            f"{source.location} has the folders {some(source.classes)}, which look like splits and not classes. "
            f"{LAYOUT} Splits under other names need --train-split and --val-split. {OTHER_LABELS}"
        )


def refuse_doubtful_class(train: Source, cfg: Config) -> None:
    """One folder may also be a wrapper around the classes, or a pile."""
    (name,) = train.classes
    if loosely(name) == OTHER or cfg.multi_label:
        raise UserError(
            f"a model of one class answers with that or '{OTHER}'. Rename the class, and drop --multi-label."
        )
    inner = {os.path.basename(os.path.dirname(path)) for path in train.names} if train.store is None else set()
    may_be_classes = len(set(map(without_numbers, inner))) > 1 or inner in ({"0", "1"}, {"0", "1", "2"})
    if not cfg.class_map and os.path.isdir(train.location) and (may_be_classes or NO_CLASS.fullmatch(name)):
        raise UserError(
            f"{train.location} has only the folder '{name}', which may be no class. If it holds good parts alone, list "
            f"it in a --class-map file. {how_to_label(train.location)}"
        )


def open_parts(cfg: Config, reading_rules: int = READING_RULES, allows_one_class: bool = False) -> Parts:
    """All are numbered by the training part's classes. An older run gives the
    `reading_rules` that it began with, and goes on with what those gave it."""
    cfg = completed(cfg, reading_rules=reading_rules)
    alike: Callable[[str], str] = loosely
    if reading_rules == 1:
        train_at, val_at = locate(cfg, first_format.VAL_NAMES, first_format.has_labels)
        places = {"train": train_at or cfg.data, "val": val_at, "test": cfg.test_path}
        parts = {name: first_format.open_source(at, cfg, name == "train") for name, at in places.items() if at}
        alike = str.casefold
    else:
        parts = given_parts(cfg)
    train = parts["train"]
    if cfg.class_map:
        train = with_classes(train, read_class_map(cfg.class_map, train.classes), True, alike)
        if train.unamended and set(train.classes) & set(train.unamended.classes):
            train.unamended = with_classes(train.unamended, train.classes, drop_others=True, say=lambda _: None)
        if absent := [name for name, count in zip(train.classes, train.counts(), strict=True) if not count]:
            raise UserError(f"{cfg.class_map} lists classes that {train.location} lacks: {some(absent)}")
    first = train if len(train.classes) == 1 else train.unamended or train
    if len(first.classes) == 1 and allows_one_class and set(train.classes) <= {*first.classes, OTHER}:
        refuse_doubtful_class(first, cfg)
        parts = {name: as_one_class(part, first.classes[0]) for name, part in (parts | {"train": train}).items()}
        return Parts(parts["train"], parts.get("val"), parts.get("test"))
    if len(first.classes) == 1 < len(train.classes) and allows_one_class:
        log(
            "Note: --amend adds a class, so this is an ordinary classifier, which may miss other kinds of defect. "
            f"For a model of good parts alone, label the defects '{OTHER}'."
        )
    if len(train.classes) < 2:
        found = f"only the class '{train.classes[0]}'" if train.classes else "no classes"
        hint = "To learn from good parts alone, add --model auto. " * len(train.classes)
        raise UserError(f"{train.location} has {found}, and two are needed. {hint}{how_to_label(train.location)}")
    others = {name: part for name, part in parts.items() if name != "train"}
    others = {name: with_classes(part, train.classes, bool(cfg.class_map), alike) for name, part in others.items()}
    return Parts(train, others.get("val"), others.get("test"))


def every_part(cfg: Config) -> dict[str, Source]:
    """Every labelled split that is there, under 'train', 'val' and 'test', numbered by the classes of them all."""
    cfg = completed(cfg, only_inspects=True)
    parts = given_parts(cfg)
    classes: list[str] = []
    for part in parts.values():
        known = set(map(loosely, classes))
        classes += [name for name in part.classes if loosely(name) not in known]
    if cfg.class_map:
        classes = read_class_map(cfg.class_map, classes)
    elif classes != parts["train"].classes:
        classes.sort(key=natural)
    return {name: with_classes(part, classes, drop_others=bool(cfg.class_map)) for name, part in parts.items()}
