"""Find the training, validation and test parts that a set comes with, and read them into one numbered table."""

import os
import re
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from plainfit.data import amend, image_table, remote, shards
from plainfit.data.image_set import Source, label_matrix
from plainfit.data.image_table import NONE, TEST, TRAIN, VAL, ImageTable
from plainfit.data.sources import (
    LAYOUT,
    OTHER_LABELS,
    Exclusion,
    NoLabels,
    how_to_label,
    is_torchvision,
    open_images,
    own_table,
)
from plainfit.errors import UserError, abbreviate, only_warning, suggestion
from plainfit.imaging import folders
from plainfit.imaging.folders import is_table
from plainfit.logs import log
from plainfit.names import GOOD, OTHER, SPLIT_NAMES, folded, loosely, natural, without_numbers
from plainfit.options.options import DEFAULTS, Config, completed
from plainfit.tables.class_lists import read_class_map

TRAIN_NAMES = ["train", "training"]
VAL_NAMES = ["val", "valid", "validation"]
TEST_NAMES = ["test", "testing"]
NO_CLASS = re.compile(r"(all[_ -]?)?(images?|imgs?|photos|pictures|data(set)?|dcim|files|raw)", re.IGNORECASE)
SPLIT_LIKE = re.compile(r"(?:.*[\W_])?(train|val|test)(?:ing|id|idation)?[\W_]*(?:set|data|images?|imgs?|\d*)")

Opener = Callable[[str, Config, Exclusion, bool], ImageTable]  # such as `open_images`


def read_for_training(cfg: Config, allows_one_class: bool = False) -> ImageTable:
    """The set as it came, amended, and in the classes that the model will have. Nothing is searched or cut yet."""
    cfg = completed(cfg)
    return numbered(without_validation_part(with_model_classes(read_amended(cfg), cfg, allows_one_class), cfg))


@only_warning()
def read_for_audit(cfg: Config) -> ImageTable:
    """Every labelled part that is there, with the classes of them all."""
    cfg = completed(cfg)
    table = read_amended(cfg)
    classes = list(table.classes)
    for split in (VAL, TEST):
        known = set(map(loosely, classes))
        classes += [name for name in table.classes_in(table.rows(split)) if loosely(name) not in known]
    if cfg.class_map:
        classes = read_class_map(cfg.class_map, classes)
    elif classes != table.classes:
        classes.sort(key=natural)
    return in_classes(table, classes, drop_others=bool(cfg.class_map))


def read_for_evaluation(data: str, cfg: Config) -> ImageTable:
    """Its rows are all `test`. Given a set with a training and a validation part, this takes the second."""
    cfg = completed(cfg, data=data)
    labelled = partial(has_labels, cfg=cfg)
    has_parts = find_part(data, TRAIN_NAMES, None, labelled)
    location = find_part(data, VAL_NAMES + TEST_NAMES, None, labelled) if has_parts else None
    if location:
        log(f"Taking {location}")
    with Exclusion(cfg.exclude) as exclusion:
        part = one_part(open_images(location or data, cfg, exclusion, False), [VAL, TEST])
        table = amend.amended(joined({TEST: part}), cfg, exclusion)
    return table.take(table.rows(TEST))


def read_amended(cfg: Config) -> ImageTable:
    with Exclusion(cfg.exclude) as exclusion:
        table = amend.amended(read_parts(cfg, exclusion), cfg, exclusion)
    table = table.followed_by(ImageTable.of_unused(dict.fromkeys(sorted(exclusion.left_out), "left out by --exclude")))
    is_unused = table.split == NONE
    listed = set(map(os.path.abspath, table.path[~is_unused])) if is_unused.any() else set()
    is_kept = ~is_unused | table.is_first
    for row in np.flatnonzero(~is_kept).tolist():  # another part, or --amend, may have taken it after all
        is_kept[row] = (path := os.path.abspath(table.path[row])) not in listed
        listed.add(path)
    return table.take(np.flatnonzero(is_kept))


def numbered(table: ImageTable) -> ImageTable:
    """The test part comes last, since a resume may bring another."""
    rows = np.concatenate([table.rows(TRAIN, VAL), table.rows(TEST)])
    return table.changed(slice(None), number=0).changed(rows, number=np.arange(1, len(rows) + 1))


def has_labels(folder: str, cfg: Config | None = None) -> bool:
    cfg = cfg or Config(**DEFAULTS)
    if cfg.label_pattern:
        return any(folders.label_match(path, cfg.label_pattern) for path in folders.walk(folder, Counter()))
    holds_more = any(folders.is_folder(entry) or entry.name.endswith(".tar") for entry in folders.visible(folder))
    return holds_more or shards.is_shards(folder) or bool(own_table(folder, cfg))


def find_part(data: str, names: list[str], avoid: str | None, labelled: Callable[[str], bool]) -> str | None:
    """The first of the named folders in `data` that has labels. Kaggle's test/ has none."""
    if patterns := shards.parts_of(data):
        return next((patterns[name] for name in names if patterns.get(name, avoid) != avoid), None)
    found = {folded(entry.name): entry.path for entry in folders.visible(data)} if os.path.isdir(data) else {}
    for path in (found[name] for name in names if os.path.isdir(found.get(name, ""))):
        if avoid and os.path.realpath(path) == os.path.realpath(avoid):
            continue
        if labelled(path):
            return path
        log(f"{path} has no class folders or other labels, so it is not taken as a split")
    return None


def named_part(data: str, part: str, labelled: Callable[[str], bool] = has_labels) -> str:
    if pattern := shards.parts_of(data).get(folded(part)):
        return pattern
    folder = data if os.path.isdir(data) else os.path.dirname(data)
    inside = os.path.join(folder, part)
    if remote.is_in_bucket(data) and ":" not in part and not os.path.exists(part):
        return f"{data.rpartition('/')[0] if data.lower().endswith(shards.ENDINGS) else data.rstrip('/')}/{part}"
    if os.path.exists(inside) or ":" in part or os.path.exists(part):
        return inside if os.path.exists(inside) else part
    if "{" in part or "*" in part:  # shards
        return part if os.path.isdir(os.path.dirname(part)) else inside
    return find_part(folder, [folded(part)], None, labelled) or inside


def locate(cfg: Config, val_names: list[str], labelled: Callable[[str], bool]) -> tuple[str | None, str | None]:
    """Where the training and the validation part are, if the data has such."""
    by_name = is_torchvision(cfg.data)
    if by_name and cfg.train_split:
        raise UserError(f"{cfg.data} has its own training part: drop train_split")

    def place_of(given: str | None, names: list[str], avoid: str | None = None) -> str | None:
        return named_part(cfg.data, given, labelled) if given else find_part(cfg.data, names, avoid, labelled)

    train, val = place_of(cfg.train_split, TRAIN_NAMES), place_of(cfg.val_split, val_names, avoid=cfg.test_path)
    if by_name and loosely(cfg.val_split or "") in TEST_NAMES:
        val = cfg.data
    if val and not train and not cfg.val_split and not by_name:
        raise UserError(f"{cfg.data} has {os.path.basename(val)}/ but no train/. Name it with --train-split.")
    return train, val


def splits_in(table: ImageTable) -> list[str]:
    """The values of a table's split column."""
    return sorted(set(table.split) - {NONE})


def rows_named(table: ImageTable, split: str) -> ImageTable:
    """The table's other rows are not used, unless another part takes them."""
    rows, location = table.rows(split), f"{table.location(TRAIN)} ({split or 'no split'} rows)"
    others = np.flatnonzero((table.split != split) & (table.split != NONE))
    part = table.without(others, [f"its split is {name or 'empty'}" for name in table.split[others]])
    return replace(part, classes=table.classes_in(rows), locations={TRAIN: location})


def one_part(table: ImageTable, wanted: list[str]) -> ImageTable:
    """Of a table with a split column, the first of the `wanted` splits that it has. It is searched like any part."""
    table, splits = table.changed(slice(None), is_decided=False, leak="", lookalike="", fold=0), splits_in(table)
    if len(splits) == 1:
        return table
    name = next((name for name in wanted if name in splits), None)
    if name is None:
        raise UserError(
            f"{table.location(TRAIN)} has no {' or '.join(wanted)} rows. Its splits are "
            f"{abbreviate(map(repr, splits))}."
        )
    part = rows_named(table, name)
    log(f"Taking {part.location(TRAIN)}")
    return part


def joined(parts: dict[str, ImageTable]) -> ImageTable:
    first, *others = (part.changed(part.split != NONE, split=split) for split, part in parts.items())
    table = replace(first.followed_by(*others), locations={split: parts[split].location(TRAIN) for split in parts})
    return table.as_first()


def read_parts(cfg: Config, exclusion: Exclusion, opener: Opener = open_images) -> ImageTable:
    """Its classes are those of the training part, and the labels of the others are still as they were spelt."""

    def open_part(location: str, wanted: list[str]) -> ImageTable:
        return one_part(opener(location, cfg, exclusion, False), wanted)

    labelled = partial(has_labels, cfg=cfg)
    train_at = val_at = data = None
    # Of a table, train_split and val_split may name values of the split column, and not other files.
    if is_table(cfg.data) and not is_table(cfg.train_split or ""):
        data = opener(cfg.data, cfg, exclusion, True)
    if data is not None and data.is_decided.any():
        return as_it_stands(data, cfg, joined({TEST: open_part(cfg.test_path, [TEST, VAL])}) if cfg.test_path else None)
    if data is None or len(splits_in(data)) < 2:
        train_at, val_at = locate(cfg, VAL_NAMES, labelled)
    if data is None or train_at:
        data = opener(train_at or cfg.data, cfg, exclusion, True).changed(slice(None), is_decided=False)

    parts = {TRAIN: data} if len(splits_in(data)) == 1 else chosen_rows(data, cfg, has_val=bool(val_at))
    if VAL not in parts and cfg.val_split and not val_at:
        val_at = named_part(cfg.data, cfg.val_split)
    if VAL not in parts and val_at:
        with suppress(*[] if cfg.val_split else [NoLabels]):
            parts[VAL] = open_part(val_at, [VAL, TEST])
    test_at = cfg.test_path or own_test_part(cfg, train_at, val_at, labelled)
    if test_at and TEST not in parts:
        test = None
        with suppress(*[] if cfg.test_path else [NoLabels]):
            test = open_part(test_at, [TEST, VAL])
        if test and (cfg.test_path or set(map(loosely, test.classes)) & set(map(loosely, parts[TRAIN].classes))):
            parts[TEST] = test
        else:  # as a competition's test/unknown/
            log(f"{test_at} has none of the training classes, so it is not taken as a split")
            test_at = None
    if not train_at:
        refuse_splits_as_classes(parts[TRAIN])
    has_folders = train_at and os.path.isdir(cfg.data) and not shards.parts_of(cfg.data)
    unused = other_folders(cfg.data, [train_at, val_at, test_at]) if has_folders else {}
    return joined(parts).followed_by(ImageTable.of_unused(unused))


def as_it_stands(table: ImageTable, cfg: Config, test: ImageTable | None) -> ImageTable:
    """An images.csv. Only the options that ask for another split change it."""
    log(f"Taking {cfg.data} as it stands, with its splits, groups and leaks")
    is_cut_anew = cfg.folds and table.fold.max() != cfg.folds
    for key in ("train_split", "val_split", "label_pattern", *([] if is_cut_anew or test else ["group_pattern"])):
        if getattr(cfg, key):
            log(f"Note: {key} has no effect with {image_table.FILE_NAME}")
    if not len(table.rows(TRAIN)):
        raise UserError(f"{cfg.data} has no row whose split is train")
    if cfg.folds or not cfg.val_fraction:
        table = table.changed(table.rows(VAL), split=TRAIN, leak="", lookalike="")
    if table.fold.max() != cfg.folds:
        table = table.changed(slice(None), fold=0, skipped_folds=())
    table = table.as_first()
    if test is None:
        return table
    table = table.without(table.rows(TEST), "test_path names another test part")
    return replace(table.followed_by(test), locations=table.locations | test.locations)


def own_test_part(cfg: Config, train_at: str | None, val_at: str | None, labelled: Callable[[str], bool]) -> str | None:
    if is_torchvision(cfg.data):
        return None if val_at == cfg.data else cfg.data
    found = find_part(cfg.data, TEST_NAMES, val_at, labelled)
    if found and not train_at:
        raise UserError(f"{cfg.data} has {os.path.basename(found)}/ but no train/. Name it with --train-split.")
    return None if found == train_at else found


def chosen_rows(table: ImageTable, cfg: Config, has_val: bool) -> dict[str, ImageTable]:
    given, splits = [loosely(cfg.train_split or TRAIN), loosely(cfg.val_split or VAL)], splits_in(table)
    train_name, val_name = (SPLIT_NAMES.get(name, name) for name in given)
    if train_name not in splits and cfg.train_split and os.path.exists(named_part(cfg.data, cfg.train_split)):
        train_name = TRAIN
    if train_name not in splits:
        raise UserError(
            f"{cfg.data} has no {train_name} rows. Choose among {abbreviate(map(repr, splits))} with --train-split."
        )
    names = {TRAIN: train_name}
    if val_name in splits and val_name != train_name and not has_val:
        names[VAL] = val_name
    if TEST in splits and TEST not in names.values() and cfg.test_path in (None, cfg.data):
        names[TEST] = TEST
    for name in (name for name in splits if name not in names.values()):
        log(f"Note: the {len(table.rows(name))} images of {rows_named(table, name).location(TRAIN)} are not used")
    return {split: rows_named(table, name) for split, name in names.items()}


def other_folders(data: str, used: list[str | None]) -> dict[str, str]:
    """The images beside the parts, each with a note."""
    inside = {folders.path_below([data])(path).split("/")[0] for path in used if path}
    others = [entry for entry in folders.visible(data) if folders.is_folder(entry) and entry.name not in inside]
    if others:
        names = abbreviate(f"{entry.name}/" for entry in others)
        log(f"Note: not used in {data}: {names}. See --val-split and --test-path.")
    return {
        path: f"{entry.name}/ is not taken as a split"
        for entry in others
        for path in folders.walk(entry.path, Counter(), strict=False)
    }


def refuse_splits_as_classes(table: ImageTable) -> None:
    """A class may be called train, but not one of a few beside test1."""
    location = table.location(TRAIN)
    found = [SPLIT_LIKE.fullmatch(name.lower()) for name in table.classes]
    kinds = {match[1] for match in found if match}
    are_splits = len(kinds) > 1 and found.count(None) < 3 and ("train" in kinds or all(found))
    if are_splits and os.path.isdir(location):
        raise UserError(
            f"{location} has the folders {abbreviate(table.classes)}, which look like splits and not classes. "
            f"{LAYOUT} Splits under other names need --train-split and --val-split. {OTHER_LABELS}"
        )


def refuse_doubtful_class(table: ImageTable, name: str, cfg: Config) -> None:
    """One folder may also be a wrapper around the classes, or hold images without labels."""
    location, rows = table.location(TRAIN), table.is_first
    if loosely(name) == OTHER or cfg.multi_label:
        raise UserError(
            f"a model of one class answers with that or '{OTHER}'. Rename the class, and drop --multi-label."
        )
    inner = {os.path.basename(os.path.dirname(path)) for path in table.path[rows]}
    may_be_classes = len(set(map(without_numbers, inner))) > 1 or inner in ({"0", "1"}, {"0", "1", "2"})
    if not cfg.class_map and os.path.isdir(location) and (may_be_classes or NO_CLASS.fullmatch(name)):
        raise UserError(
            f"{location} has only the folder '{name}', which may be no class. If it holds good parts alone, list "
            f"it in a --class-map file. {how_to_label(location)}"
        )


def listed_classes(class_map: str, table: ImageTable) -> list[str]:
    """A class that --amend has renamed may be listed by either name."""
    new_names = {loosely(old): new for old, new in table.merged.items() if old not in table.classes}
    listed = read_class_map(class_map, [*table.classes, *table.merged])
    return list(dict.fromkeys(new_names.get(loosely(name), name) for name in listed))


def with_model_classes(table: ImageTable, cfg: Config, allows_one_class: bool) -> ImageTable:
    location, training = table.location(TRAIN), table.rows(TRAIN)
    if cfg.class_map:
        classes = listed_classes(cfg.class_map, table)
        scored = table.rows(VAL, TEST)  # their other classes are settled below
        mapped = in_classes(table.changed(scored, split=NONE), classes, drop_others=True)
        table, training = mapped.changed(scored, split=table.split[scored]), mapped.rows(TRAIN)
        if absent := sorted(set(classes) - set(table.classes_in(training)), key=natural):
            raise UserError(f"{cfg.class_map} lists classes that {location} lacks: {abbreviate(absent)}")
        still_used = set(table.first_label[training])
        table = table.changed(np.array([own not in still_used for own in table.first_label]), first_label=None)

    trained = table.classes_in(training)
    first = trained if len(trained) == 1 else sorted({name for own in set(table.first_label) for name in own or ()})
    if len(first) == 1 and allows_one_class and set(trained) <= {*first, OTHER}:
        refuse_doubtful_class(table, first[0], cfg)
        return as_one_class(table, first[0])
    if len(first) == 1 < len(trained) and allows_one_class:
        log(
            "Note: --amend adds a class, so this is an ordinary classifier, which may miss other kinds of defect. "
            f"For a model of good parts alone, label the defects '{OTHER}'."
        )
    elif len(trained) == 2 and OTHER in trained and allows_one_class and table.is_decided.any():
        log(
            f"Note: images of '{OTHER}' train, so this is an ordinary classifier. For a model of good parts alone, "
            "give them the split val or none."
        )
    if len(trained) < 2:
        found = f"only the class '{trained[0]}'" if trained else "no classes"
        hint = "To learn from good parts alone, add --model auto. " * len(trained)
        raise UserError(f"{location} has {found}, and two are needed. {hint}{how_to_label(location)}")
    return in_classes(table, table.classes, drop_others=bool(cfg.class_map))


def without_validation_part(table: ImageTable, cfg: Config) -> ImageTable:
    """If the options set aside the one that comes with the set."""
    if len(table.rows(VAL)) and (cfg.folds or not cfg.val_fraction):
        option = "folds" if cfg.folds else "val_fraction 0"
        log(f"Note: with {option}, {table.location(VAL)} is unused. --test-path scores it.")
        locations = {split: place for split, place in table.locations.items() if split != VAL}
        return replace(
            table.without(table.rows(VAL), f"the validation part is unused with {option}"), locations=locations
        )
    for key in ("val_fraction", "split_seed"):
        if len(table.rows(VAL)) and getattr(cfg, key) != DEFAULTS[key]:
            log(f"Note: {key} has no effect when there is a validation part")
    return table


# Number a set by a list of classes.


def matched(location: str, names: Collection[str], classes: list[str], drop_others: bool) -> dict[str, str]:
    """The class that each name means, if any. Letter case, outer spaces and the .0 of a whole number count only where
    they tell two classes apart."""
    spellings, exact = Counter(map(loosely, classes)), set(classes)
    by_spelling = {loosely(name): name for name in classes if spellings[loosely(name)] == 1}
    meant = {name: name if name in exact else by_spelling.get(loosely(name)) for name in names}
    unknown = [name for name in names if meant[name] is None]
    if unknown and (not drop_others or len(unknown) == len(names)):
        raise UserError(
            f"{location} has classes that the model does not: {abbreviate(unknown)}. The model's are "
            f"{abbreviate(classes)}.{suggestion(unknown[0], classes)} Rename them, merge them with --amend, or pick "
            "classes with --class-map."
        )
    return {name: known for name, known in meant.items() if known is not None}


def in_classes(table: ImageTable, classes: list[str], drop_others: bool = False) -> ImageTable:
    """With several labels, `drop_others` drops labels and keeps their images."""
    for split in ("train", "val", "test"):
        rows = table.rows(split)
        names = table.classes_in(rows)
        meant = matched(table.location(split), names, classes, drop_others)
        labels = {own: tuple(meant[name] for name in own if name in meant) for own in set(table.label[rows])}
        is_kept = np.array([table.multi_label or bool(labels[own]) for own in table.label[rows]], bool)
        if unknown := [name for name in names if name not in meant]:
            lost = "the labels" if table.multi_label else f"{(~is_kept).sum()} images of"
            log(f"{table.location(split)}: class_map leaves out {lost} {abbreviate(unknown)}")
        table = table.changed(rows[is_kept], label=[labels[own] for own in table.label[rows[is_kept]]])
        table = table.without(rows[~is_kept], "its class is not in class_map")
    return replace(table, classes=classes)


def with_classes(source: Source, classes: list[str], drop_others: bool = False) -> Source:
    """A source in a model's numbers. With one label an image, `drop_others` drops the images of other classes."""
    present = np.flatnonzero(source.counts()).tolist()
    meant = matched(source.location, [source.classes[old] for old in present], classes, drop_others)
    number = {name: i for i, name in enumerate(classes)}
    new_number = np.array([number[meant[name]] if name in meant else -1 for name in source.classes], np.int64)
    if source.multi_label:
        labels = label_matrix(len(source), len(classes))
        for old in np.flatnonzero(new_number >= 0):
            labels[:, new_number[old]] |= source.labels[:, old]
        return replace(source, labels=labels, classes=classes)
    renumbered = replace(source, labels=new_number[source.labels], classes=classes)
    return renumbered if len(meant) == len(present) else renumbered.subset(np.flatnonzero(renumbered.labels >= 0))


def as_one_class(table: ImageTable, name: str, other: str = OTHER) -> ImageTable:
    """Labelled `name` and `other`, which every further class counts as."""
    for split in ("train", "val", "test"):
        rows, location = table.rows(split), table.location(split)
        classes = table.classes_in(rows)
        others = [own for own in classes if loosely(own) != loosely(name)]
        if others == classes and (alike := list(filter(GOOD.fullmatch, classes))):
            raise UserError(f"{location} has '{alike[0]}', and the model's good parts are '{name}'. Rename the class.")
        if renamed := [own for own in others if own != other]:
            log(f"{location}: counted as '{other}', since they are not '{name}': {abbreviate(renamed)}")
        table = table.changed(rows, label=[(other if own in others else name,) for (own,) in table.label[rows]])
    return replace(table, classes=[name, other], has_one_class=True)
