"""Open a folder, a table, tar shards or a torchvision set as a `Source`.

For a source of your own, add a branch to `open_with_splits` that gives `from_files` its (path, class name) pairs.
"""

import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
from torchvision import datasets

from plainfit.data import doubtful_folders, shards
from plainfit.data.cache_folder import download_lock, remembered
from plainfit.data.exclusion import Exclusion
from plainfit.data.image_set import Names, Source, from_files, label_matrix, numbered, numbered_lists
from plainfit.downloads import conversion_advice
from plainfit.errors import UserError, quoted, some, suggestion
from plainfit.files import RECORD, lie_as_sorted
from plainfit.imaging import folders
from plainfit.imaging.folders import STORED_IMAGE, is_table, label_in_name
from plainfit.imaging.images import is_image
from plainfit.logs import log
from plainfit.names import LEAVE_OUT, SET_APART, composed, loosely, without_leading_zeros
from plainfit.options import Config, has_old_rules, named_group_column
from plainfit.privacy import public_name
from plainfit.tables import label_tables

LAYOUT = "Expected one folder of images for each class (DIR/cat/1.jpg, DIR/dog/2.jpg), or train/ and val/ with those."
OTHER_LABELS = "For labels in file names, give --label-pattern, such as '^([a-z]+)' for cat.1.jpg. Or name a table."
TORCHVISION_SETS = {
    "torch/cifar10": datasets.CIFAR10,
    "torch/cifar100": datasets.CIFAR100,
    "torch/fashion_mnist": datasets.FashionMNIST,
    "torch/kmnist": datasets.KMNIST,
    "torch/mnist": datasets.MNIST,
}


def open_with_splits(
    location: str, cfg: Config, exclusion: Exclusion, training: bool
) -> tuple[Source, list[str] | None]:
    """The source, and each row's split if a table has a column for that."""
    if named_group_column(cfg) and cfg.group_pattern:
        raise UserError("give --group-column or --group-pattern, not both")
    below = folders.path_below([cfg.data, cfg.image_dir, location])
    excluded = (lambda path: exclusion.leaves_out(path, below(path))) if cfg.exclude else None
    splits = groups = None
    if location.startswith("torch/") and not os.path.exists(location):
        source = filtered(from_torchvision(location, cfg, training), cfg, excluded)
    elif shards.is_shards(location):
        source = filtered(from_shards(location, cfg), cfg, excluded)
    elif table := location if is_table(location) else own_table(location, cfg):
        try:
            source, splits, groups = from_table(table, cfg, excluded, training)
        except UserError as error:
            raise UserError(conversion_advice(table) or str(error)) from None
        source.location = location
        if table != location:
            note_unlisted(source, table, excluded)
    elif os.path.isdir(location):
        source = from_folder(location, cfg, excluded, training)
    else:
        problem = "is not a folder, a CSV file or tar shards" if os.path.exists(location) else "does not exist"
        raise UserError(conversion_advice(location) or f"{location} {problem}. {LAYOUT}")
    if not len(source):
        advice = "Check --exclude." if exclusion.left_out else how_to_label(location)
        raise UserError(f"{location} holds no labelled images. {advice}")
    if source.store is None and not source.stamps.any():
        raise UserError(f"none of the images of {location} is there, such as {os.path.abspath(source.names[0])}")
    if cfg.multi_label and not source.multi_label:
        matrix = label_matrix(len(source), len(source.classes))
        matrix[np.arange(len(source)), source.labels] = True
        source.labels = matrix
    try:
        if cfg.group_pattern:
            groups = [group_in_path(composed(below(name)), cfg.group_pattern) for name in source.names]
        if named_group_column(cfg) and not groups:
            raise UserError(f"--group-column needs a table, and {location} is none. Use --group-pattern for paths.")
    except UserError:
        if training:  # the other parts need not name any
            raise
    if groups:
        number = {name: group_number(name) for name in set(groups)}
        source.groups = np.array([number[name] for name in groups], np.int64)
    return source, splits


def how_to_label(location: str) -> str:
    from_names = (
        "For images without labels, list the classes in classes.txt, one a line, and run: "
        f"python train.py --data {quoted(location)} --class-map classes.txt --model auto"
    )
    return " ".join(filter(None, [conversion_advice(location), LAYOUT, OTHER_LABELS, from_names]))


def group_number(name: str) -> int:
    """A spreadsheet turns patient 007 into 7."""
    return shards.content_stamp(os.fsencode(without_leading_zeros(loosely(name))))[1]


def group_in_path(path: str, pattern: str) -> str:
    found = re.search(pattern, path)
    if not found or not found[1]:
        raise UserError(f"--group-pattern '{pattern}' finds no group in {path}. Mend it, or --exclude such files.")
    return found[1]


def filtered(source: Source, cfg: Config, excluded: Callable[[str], bool] | None) -> Source:
    """For images that are not files, whose names are known only once they are listed."""
    if cfg.label_pattern:
        raise UserError(f"--label-pattern is for files, and {source.location} carries its own labels. Drop it.")
    return source.subset(np.flatnonzero([not excluded(name) for name in source.names])) if excluded else source


def own_table(folder: str, cfg: Config) -> str | None:
    """The table that lies in a folder and labels its images, if there is one."""
    if cfg.label_pattern or not os.path.isdir(folder):
        return None
    entries = folders.visible(folder)
    tables = [entry.path for entry in entries if is_table(entry.path) and os.path.isfile(entry)]
    if not tables:
        return None
    with_images = (entry for entry in entries if folders.is_folder(entry) and any(folders.walk(entry.path, Counter())))
    names = [entry.name.lower() for entry in islice(with_images, 20)]
    has_classes = len(names) > 1 and not {"images", "imgs", "jpegimages"}.intersection(names)
    return label_tables.table_of_folder(folder, tables, has_classes, cfg)


def note_unlisted(source: Source, table: str, excluded: Callable[[str], bool] | None) -> None:
    listed = set(map(os.path.abspath, source.names))
    found = (os.path.normpath(path) for path in folders.walk(source.location, Counter()))
    if unlisted := [
        path for path in found if os.path.abspath(path) not in listed and not (excluded and excluded(path))
    ]:
        log(f"{source.location}: left out {len(unlisted)} images that {table} does not list: {some(unlisted, 3)}")


def from_folder(root: str, cfg: Config, excluded: Callable[[str], bool] | None, training: bool) -> Source:
    passed_over: Counter[str] = Counter()
    if cfg.label_pattern:
        found: Iterator[tuple[str, str]] = ((path, "") for path in folders.walk(root, passed_over))
    else:
        set_apart = SET_APART if has_old_rules(cfg, 4) else (*SET_APART, LEAVE_OUT)
        found = class_folder_images(root, () if has_old_rules(cfg) else set_apart, not has_old_rules(cfg, 5))
    kept = ((path, label) for path, label in found if not (excluded and excluded(path)))
    spelt = str if has_old_rules(cfg, 4) else composed
    source = from_files(root, ((path, label or label_in_name(spelt(path), cfg.label_pattern)) for path, label in kept))
    if passed_over:
        log(f"{root}: {folders.passed_over_note(passed_over)}")
    doubtful_folders.check(source, cfg, training)
    is_sorted = len(source) and os.path.exists(os.path.join(os.path.dirname(source.names[0]), RECORD))
    source.has_only_guesses = bool(is_sorted) and all(lie_as_sorted([*map(Path, source.names)]))
    return source


def from_table(
    file: str, cfg: Config, excluded: Callable[[str], bool] | None, training: bool
) -> tuple[Source, list[str], list[str]]:
    """The source, and each row's split and group, if the table has those."""
    rows, guessed_column = label_tables.read_rows(file, cfg, excluded, training)
    labels, classes = (numbered_lists if cfg.multi_label else numbered)([row.label for row in rows])
    stamps = np.array([row.stamp for row in rows if row.stamp is not None], np.int64).reshape(-1, 2)
    source = Source(file, Names(row.path for row in rows), labels, classes, stamps, guessed_column=guessed_column)
    source.has_only_guesses = all(row.is_guess for row in rows)
    if 0 < (guesses := sum(row.is_guess for row in rows)) < len(rows):
        log(f"Note: {guesses} of these {len(rows)} labels are unchecked guesses. On those, a score measures agreement.")
    if len(stamps) < len(rows):
        source = with_store(source, cfg)
    splits = [row.split for row in rows if row.split is not None]
    return source, splits, [row.group for row in rows if row.group is not None]


def with_store(listed: Source, cfg: Config) -> Source:
    """For a run's val_split.csv that names the samples of shards, or of a torchvision set."""
    places = [found for name in listed.names if (found := STORED_IMAGE.match(name))]
    if places[0][1]:
        whole = from_torchvision(places[0][1], cfg, training=places[0][2] == "train")
    else:
        urls = list(dict.fromkeys(found[3] for found in places))
        if absent := [url for url in urls if not os.path.isfile(url)]:  # a table may not name a URL or a command
            raise UserError(f"{listed.location} lists samples of {absent[0]}, which is not a file on this machine")
        whole = indexed_shards(listed.location, urls, cfg)
    row_of = {name: row for row, name in enumerate(whole.names)}
    if unknown := [name for name in listed.names if name not in row_of]:
        raise UserError(f"{listed.location} lists samples that are not there: {some(unknown, 3)}")
    rows = np.array([row_of[name] for name in listed.names])
    order = np.argsort(rows)  # shards are read in order
    return replace(whole.subset(rows[order]), labels=listed.labels[order], classes=listed.classes)


def class_folder_images(
    root: str, set_apart: Collection[str] = (), any_case: bool = False
) -> Iterator[tuple[str, str]]:
    passed_over: Counter[str] = Counter()
    empty, loose = [], []
    for entry in folders.visible(root):
        if (entry.name.lower() if any_case else entry.name) in set_apart:
            log(f"{root}: left out {entry.name}/, which is for images without a class")
        elif folders.is_folder(entry):
            paths = list(folders.walk(entry.path, passed_over))
            yield from ((path, entry.name) for path in paths)
            if not paths:
                empty.append(entry.name)
        elif os.path.isfile(entry) and is_image(entry.path):
            loose.append(entry.name)
        else:
            passed_over[folders.kind_of(entry)] += 1
    if passed_over:
        log(f"{root}: {folders.passed_over_note(passed_over)}")
    if loose:
        log(f"{root}: left out {len(loose)} images that are in no class folder: {some(loose)}")
    if empty:
        log(f"{root}: these folders hold no images, so they are not classes: {some(empty)}")


def from_shards(location: str, cfg: Config, reader: shards.Reader | None = None) -> Source:
    return indexed_shards(location, shards.expand(location), cfg, reader)


def indexed_shards(location: str, urls: list[str], cfg: Config, reader: shards.Reader | None = None) -> Source:
    on_disk = [
        (os.path.abspath(url), os.path.getsize(url), os.path.getmtime(url)) for url in urls if os.path.exists(url)
    ]
    key = ("shard index", (reader or shards.stream).__name__, urls, on_disk)
    found = remembered(cfg, key, lambda: shards.index(urls, reader))
    stamps, places = (np.array(found[key], np.int64).reshape(-1, 2) for key in ("stamps", "places"))
    store = shards.Shards(urls, places, stamps[:, 0], reader)
    return Source(public_name(location), Names(found["names"]), *numbered(found["labels"]), stamps, store)


def from_torchvision(name: str, cfg: Config, training: bool) -> Source:
    key = name.lower().replace("-", "_")
    if key not in TORCHVISION_SETS:
        raise UserError(
            f"unknown set '{name}'. These work: {some(TORCHVISION_SETS)}.{suggestion(key, TORCHVISION_SETS)}"
        )
    try:
        with download_lock(cfg):
            dataset = TORCHVISION_SETS[key](cfg.data_root, train=training, download=cfg.data_download)
    except (RuntimeError, OSError) as error:
        fix = f"The download failed: {error}" if cfg.data_download else "Add --data-download true."
        raise UserError(f"{name} is not in the folder '{cfg.data_root}' (--data-root). {fix}") from None
    images, location = np.asarray(dataset.data), f"{key}/{'train' if training else 'test'}"
    names = Names(f"{location}/{row}" for row in range(len(images)))
    stamps = np.array([shards.content_stamp(image.tobytes()) for image in images], np.int64)
    return Source(location, names, np.asarray(dataset.targets, np.int64), list(dataset.classes), stamps, images)
