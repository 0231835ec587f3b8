"""Turn a run of formats 1 to 5 into a table. Such a run stored its split as masks by position, so its set is read
once more by the rules of its own release. Those need few refusals: its fingerprints tell whether the data is the same.
"""

import csv
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from plainfit.data import layouts, shards, sources
from plainfit.data.image_set import Source
from plainfit.data.image_table import TEST, TRAIN, VAL, ImageTable
from plainfit.errors import UserError, only_warning, optional_import, read_text
from plainfit.imaging import folders
from plainfit.imaging.images import EXTENSIONS
from plainfit.migration import old_readers
from plainfit.names import FORMULA
from plainfit.options.options import Config, updated
from plainfit.privacy import public_name
from plainfit.similarity.search import sharing
from plainfit.splits.groups import with_subjects
from plainfit.splits.splits import EarlierRun, Splits, refuse_empty_side, with_other_test_part
from plainfit.tables.table_cells import column_named

LEFT_OUT = "left out by the release that began this run"


def table_of(
    cfg: Config, stored: dict[str, Any], fingerprints: list[str] | None, listing: ImageTable | None
) -> ImageTable:
    """`stored` is the old checkpoint's `split`. The rows get their numbers from the `listing` of today's readers."""
    # An early run did not store how its system sorted the files, but its fingerprints tell.
    other_separator = ["/" if os.sep == "\\" else "\\"] * (stored["reading_rules"] in (2, 3))
    for separator in [stored["separator"]] if "separator" in stored else [os.sep, *other_separator]:
        table = with_stored_split(read_set(cfg, stored, separator), stored, cfg)
        if fingerprints in (None, Splits(table).fingerprints):
            break
    table = with_subjects(table, cfg)
    table = table.changed(slice(None), group=table.subject, first_label=None)
    if len(table.rows(TEST)):
        with only_warning():  # its test part must not keep a run from going on
            table = with_other_test_part(table, table, cfg, EarlierRun())
    if listing is None:
        return table.changed(slice(None), number=0)
    number_of = dict(zip(listing.path, listing.number.tolist(), strict=True))
    is_same_reading = stored["reading_rules"] > 1 or not any(store is not None for store in table.store)
    return table.changed(slice(None), number=[number_of.get(path, 0) * is_same_reading for path in table.path])


@only_warning()
def read_set(cfg: Config, stored: dict[str, Any], separator: str) -> ImageTable:
    version = stored["reading_rules"]
    if version == 1:
        table = read_format_1_parts(cfg)
    else:
        table = layouts.read_amended(cfg) if version == 5 else old_readers.read_amended(cfg, version, separator)
    return layouts.without_validation_part(layouts.with_model_classes(table, cfg, "one_class" in stored), cfg)


def with_stored_split(table: ImageTable, stored: dict[str, Any], cfg: Config) -> ImageTable:
    rows, val = table.rows(TRAIN), table.rows(VAL)
    table = table.without(val[[row for row in stored.get("seen_in_val", []) if row < len(val)]], LEFT_OUT)
    if stored["reading_rules"] == 1 and "held_out" not in stored and not len(val):
        return table.changed(rows[hold_out(table.source(rows), cfg)], split=VAL)

    unused = rows[unpacked(stored.get("unused", ""), len(rows))]
    unused_in_folds = [rows[[row for row in own if row < len(rows)]] for own in stored.get("unused_in_folds", [])]
    if "left_out" in stored:  # format 4 named unused images by content, and its other entries skip them
        unused = added_rows_with(table, stored["left_out"])
        unused_in_folds = [added_rows_with(table, contents) for contents in stored.get("left_out_of_folds", [])]
        rows = np.setdiff1d(rows, unused)
    table = table.changed(rows[unpacked(stored.get("held_out", ""), len(rows))], split=VAL)
    if "fold_of" in stored:
        table = table.changed(
            rows, fold=np.resize(np.frombuffer(bytes.fromhex(stored["fold_of"]), np.uint8), len(rows))
        )
    for fold, skipped in enumerate(unused_in_folds, 1):
        table = table.changed(skipped, skipped_folds=[(*folds, fold) for folds in table.skipped_folds[skipped]])
    table = table.without(unused, LEFT_OUT)
    return table.of_fold(cfg.fold) if "fold_of" in stored and cfg.fold != "all" else table


def unpacked(text: str, count: int) -> np.ndarray:
    return np.unpackbits(np.frombuffer(bytes.fromhex(text or "00"), np.uint8), count=count) > 0


def added_rows_with(table: ImageTable, contents: list[int]) -> np.ndarray:
    added, wanted = np.flatnonzero(table.is_added & (table.split == TRAIN)), set(contents)
    return added[[bool(wanted) and table.content_hash(row) in wanted for row in added.tolist()]]


def with_test_part(cfg: Config, run: dict[str, Any]) -> Config:
    """A run's test part matters only if it lies in the data, where it would otherwise be taken to validate."""
    test_path, old_data = run.get("test_path"), run.get("data")
    if not (test_path and old_data and Path(test_path).is_relative_to(old_data)):
        return cfg
    place = Path(cfg.data, Path(test_path).relative_to(old_data))
    return updated(cfg, test_path=str(place)) if place.exists() or test_path == old_data else cfg


# The data as runs of checkpoint format 1 saw it, so that they resume with their own images, order and labels.
#
# These rules are frozen. They need few refusals: the run's fingerprint tells whether the data is still what it was.


PATH_COLUMNS = ["path", "filepath", "imagepath", "filename", "file", "image", "imagename", "img", "imageid", "id"]
LABEL_COLUMNS = ["label", "class", "classname", "category", "target", "labels", "species", "breed"]
VAL_NAMES = ["val", "valid", "validation", "test"]


def has_labels(folder: str) -> bool:
    return any(folders.is_folder(entry) or entry.name.endswith(".tar") for entry in folders.visible(folder))


def read_format_1_parts(cfg: Config) -> ImageTable:
    train_at, val_at = layouts.locate(cfg, VAL_NAMES, has_labels)
    if sources.is_torchvision(cfg.data) and not val_at and cfg.test_path != cfg.data:
        val_at = cfg.data
    places = {TRAIN: train_at or cfg.data, VAL: val_at, TEST: cfg.test_path}
    return layouts.joined({split: open_images(at, cfg, split == TRAIN) for split, at in places.items() if at})


def open_images(location: str, cfg: Config, training: bool) -> ImageTable:
    if sources.is_torchvision(location):
        return sources.from_torchvision(location, cfg, training)
    if shards.is_shards(location):
        return sources.from_shards(location, cfg, first_images)
    pairs = sources.class_folder_images(location, ())[0] if os.path.isdir(location) else table_images(location, cfg)
    return replace(sources.from_pairs(pairs), locations={TRAIN: location})


def first_images(url: str) -> Iterator[tuple[str, bytes, str]]:
    """Each sample's first image, of as much of the shard as there is."""
    try:
        for sample in optional_import("webdataset", "webdataset").tariterators.tarfile_samples([{"url": url}]):
            image = next((sample[key] for key in sample if "." + key.rsplit(".")[-1] in EXTENSIONS), b"")
            yield f"{public_name(url)}/{sample['__key__']}", image, sample["cls"].decode("utf-8-sig").strip()
    except Exception as error:
        raise UserError(f"cannot read the shard {url}: {error}") from None


def table_rows(file: str, cfg: Config) -> Iterator[tuple[str, str]]:
    lines = [line + "\n" for line in read_text(file).split("\n")]
    for above, line in enumerate(lines[:100]):
        for separator in ",;\t|":
            header = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), [])
            image_at = column_named(header, [cfg.path_column] if cfg.path_column else PATH_COLUMNS)
            label_at = column_named(header, [cfg.label_column] if cfg.label_column else LABEL_COLUMNS)
            if image_at is None or label_at is None or image_at == label_at:
                continue
            for row in csv.reader(lines[above + 1 :], delimiter=separator, skipinitialspace=True):
                cells = [cell.strip() for cell in row] + [""] * len(header)
                if any(cells) and cells[: len(header)] != [name.strip() for name in header]:
                    label = cells[label_at]
                    yield cells[image_at], label[1:] if label[:1] == "'" and FORMULA.match(label[1:]) else label
            return


def table_images(file: str, cfg: Config) -> Iterator[tuple[str, str]]:
    folder = cfg.image_dir or os.path.dirname(file) or "."
    rows = [(os.path.join(folder, image.replace("\\", "/")), label) for image, label in table_rows(file, cfg)]
    lost = {path for path, _ in rows if not os.path.isfile(path)}
    by_name = defaultdict(list)
    are_most_lost = sum(path in lost for path, _ in rows) >= len(rows) / 2
    files = folders.walk(folder, Counter()) if are_most_lost else []
    for path in files:
        for name in {os.path.basename(path), os.path.splitext(os.path.basename(path))[0]}:
            by_name[name].append(path)
    own = os.path.join(folder, os.path.splitext(os.path.basename(file))[0])
    has_own = any(match.startswith(own) for name in set(map(os.path.basename, lost)) for match in by_name[name])
    for path, label in rows:
        if path in lost:
            parent, name = os.path.split(os.path.relpath(path, folder))
            matches = (
                found for found in by_name[name] if not parent or os.path.dirname(found).endswith(os.sep + parent)
            )
            path = next((found for found in matches if found.startswith(own) or not has_own), path)
        yield os.path.normpath(path), label


def hold_out(source: Source, cfg: Config) -> np.ndarray:
    """A stratified mask of validation rows. Every class keeps a training image, and copies all stay in training.
    Runs of format 1 did not store their split, and resume by repeating this."""
    contents = source.content_hashes.tolist()
    copies = sharing((content, row) for row, content in enumerate(contents) if content and source.stamps[row, 0])
    order = np.random.default_rng([cfg.seed, 0]).permutation(len(source))
    order = order[~np.isin(order, [row for group in copies for row in group])]
    order = order[np.argsort(source.labels[order], kind="stable")]
    starts = np.searchsorted(source.labels[order], np.arange(len(source.classes) + 1))
    held_out = np.zeros(len(source), bool)
    for label, count in enumerate(source.counts()):
        wanted = min(max(1, round(count * cfg.val_fraction)), max(0, count - 1))
        held_out[order[starts[label] : starts[label + 1]][:wanted]] = True
    refuse_empty_side(source, held_out)
    return held_out
