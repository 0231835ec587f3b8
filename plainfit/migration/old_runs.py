"""Turn a run of formats 1 to 5 into a table. Such a run stored its split as masks by position, so its set is read
once more by the rules of its own release. Those need few refusals: its fingerprints tell whether the data is the same.
"""

import csv
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from plainfit.data import amend, layouts, shards, sources
from plainfit.data.amend import Amendment, Correction, Finder, classes_of
from plainfit.data.image_set import Source, file_hash
from plainfit.data.image_table import TEST, TRAIN, VAL, ImageTable, Labels
from plainfit.data.sources import Exclusion
from plainfit.errors import UserError, only_warning, optional_import, read_text
from plainfit.imaging import folders
from plainfit.imaging.images import EXTENSIONS, is_image
from plainfit.names import (
    FORMULA,
    JOINER,
    LEAVE_OUT,
    MISSING,
    NAMED_GROUP,
    NO_LABEL,
    SET_APART,
    Spellings,
    composed,
    folded,
    folder_names,
    subject_name,
)
from plainfit.options.options import NO_GROUPS, Config, updated
from plainfit.privacy import public_name
from plainfit.similarity.search import sharing
from plainfit.splits.groups import with_subjects
from plainfit.splits.splits import EarlierRun, Splits, refuse_empty_side, with_other_test_part
from plainfit.tables import label_tables, table_columns, table_paths
from plainfit.tables.table_cells import Table, column_named, read_table, simple
from plainfit.tables.table_paths import files_ending_in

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
        table = layouts.read_amended(cfg) if version == 5 else read_amended(cfg, version, separator)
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


# Folders, tables and amendments as runs of formats 2 to 4 read them, also where that was a misreading.


def read_amended(cfg: Config, version: int, separator: str) -> ImageTable:
    """Up to format 3, paths were sorted with their system's `separator`, and --exclude compared names as they stood."""
    cfg = updated(cfg, group_column=cfg.group_column or NO_GROUPS)
    with Exclusion(cfg.exclude, folded if version > 3 else str) as exclusion:
        read = partial(layouts.read_parts, exclusion=exclusion, opener=partial(open_in_format, version, separator))
        table = read(cfg)
        if VAL not in table.locations:
            table = with_test_as_validation(table, read(updated(cfg, test_path=None)) if cfg.test_path else table, cfg)
        table = table if cfg.test_path else table.without(table.rows(TEST), "this run has no test part")
        return amend.amended(table, cfg, exclusion, read_amendment if version > 3 else read_format_3_amendment)


def with_test_as_validation(table: ImageTable, without_test_path: ImageTable, cfg: Config) -> ImageTable:
    """A set's own test part stood in for a missing validation part."""
    place = without_test_path.locations.get(TEST)
    if not place or (cfg.test_path and (folders.is_table(cfg.data) or is_same_place(place, table.location(TEST)))):
        return table
    val = without_test_path.take(without_test_path.rows(TEST)).changed(slice(None), split=VAL)
    table = table if cfg.test_path else table.take((table.split != TEST).nonzero()[0])
    return replace(table.followed_by(val), locations=table.locations | {VAL: place})


def is_same_place(one: str, other: str) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)


def read_amendment(location: str, cfg: Config, table: ImageTable) -> amend.Amendment:
    """In format 4, a guess of predict.py's replaced a label."""
    amendment = amend.read(location, cfg, table)
    return amendment._replace(rows=[row._replace(is_guess=False) for row in amendment.rows])


def open_in_format(
    version: int, separator: str, location: str, cfg: Config, exclusion: Exclusion, training: bool
) -> ImageTable:
    if not os.path.exists(location) or shards.is_shards(location):
        return sources.open_images(location, cfg, exclusion, training)
    below = folders.path_below([cfg.data, cfg.image_dir, location])

    def excluded(path: str) -> bool:
        return exclusion.leaves_out(path, below(path))

    if (
        file := location
        if folders.is_table(location)
        else sources.own_table(location, cfg) or table_of_guesses(location)
    ):
        found = from_table(file, cfg, excluded, version)
    else:
        pairs = sorted(folder_images(location, cfg, version), key=lambda pair: sort_key(pair[0], version, separator))
        kept, spelt = (pair for pair in pairs if not excluded(pair[0])), composed if version > 3 else str
        found = sources.from_pairs(
            (path, own or folders.label_in_name(spelt(path), cfg.label_pattern)) for path, own in kept
        )
    if cfg.group_pattern:
        subjects = [sources.subject_in(composed(below(path)), cfg.group_pattern) for path in found.path]
        found = found.changed(slice(None), subject=subjects)
    return replace(found, multi_label=cfg.multi_label, locations={TRAIN: location})


def table_of_guesses(folder: str) -> str | None:
    """predict.py's table labelled the folder that it lay in."""
    entries = folders.visible(folder)
    tables = [entry.path for entry in entries if folders.is_table(entry.path) and not entry.name.endswith(".txt")]
    is_flat = sum(map(folders.is_folder, entries)) < 2
    return next((file for file in tables if is_flat and any(label_tables.guessed_rows(read_table(file)))), None)


def sort_key(path: str, version: int, separator: str) -> str:
    return folders.sort_key(path) if version > 3 else path.replace(os.sep, separator)


def folder_images(root: str, cfg: Config, version: int) -> list[tuple[str, str]]:
    if cfg.label_pattern:
        return [(path, "") for path in folders.walk(root, Counter())]
    set_apart = {2: (), 3: SET_APART, 4: (*SET_APART, LEAVE_OUT)}[version]
    return [(path, name) for path, name in sources.class_folder_images(root, ())[0] if name not in set_apart]


def from_table(file: str, cfg: Config, excluded: sources.Excluded, version: int) -> ImageTable:
    table = label_tables.open_table(file, cfg)
    columns = label_tables.choose_columns(table, cfg)
    if version < 3 and len(columns.labels) > 1 and not cfg.label_column:  # a column with -1 or ? held no labels
        columns.labels = [at for at in columns.labels if table_columns.holds_flags(table.column(at), uncertain=())]
    filters: list = [label_tables.unlabelled_test_rows, *[label_tables.undecided_rows] * (version > 3)]
    label_tables.take_unused(table, columns, filters, cfg)
    if version > 3 and len(columns.labels) == 1:
        table.take([cell == LEAVE_OUT for cell in table.column(columns.labels[0])])

    files = label_tables.images_of(table, cfg, excluded)[0]
    if version < 4:
        files = as_found_before(table, files, cfg, version)
    is_excluded = [bool(excluded and excluded(path)) for path, _ in files]
    table.take(is_excluded)
    files = [own for own, is_gone in zip(files, is_excluded, strict=True) if not is_gone]
    paths = [path for path, _ in files]
    labels = (
        labels_of(table, columns.labels, cfg, version) if columns.labels else label_tables.labels_in_names(paths, cfg)
    )
    labels = (
        labels if label_tables.is_own_listing(table) else label_tables.respelled(table, labels, cfg, training=False)
    )

    facts = zip_longest(files, labels, columns.splits(table), label_tables.subjects_of(table, columns, paths, False))
    rows = [label_tables.Row(path, stamp, label, split, own, False) for (path, stamp), label, split, own in facts]
    return sources.from_rows(label_tables.one_row_an_image(table, rows) if cfg.multi_label else rows, file, cfg)


def as_found_before(table: Table, files: list, cfg: Config, version: int) -> list:
    """A row that only a later release's search finds was a missing file."""
    folder, cells = os.path.normpath(cfg.image_dir or os.path.dirname(table.file)), label_tables.image_cells(table)
    direct = [os.path.normpath(os.path.join(folder, cell)) for cell in cells]
    is_lost = [table_paths.file_stamp(path) is table_paths.NO_FILE for path in direct]
    was_searched = sum(is_lost) >= len(cells) / 2
    spellings = [folded, *[table_paths.without_additions] * (version > 2)]

    def ends_in(path: str, cell: str) -> bool:
        endings = (os.sep + spelt(os.path.normpath(cell).removesuffix(".0")) for spelt in spellings)
        return any(
            form.endswith(ending)
            for spelt, ending in zip(spellings, endings, strict=True)
            for form in (os.sep + spelt(path), os.sep + spelt(os.path.splitext(path)[0]))
        )

    return [
        own if own[1] is None or not lost or (was_searched and ends_in(own[0], cell)) else (path, table_paths.NO_FILE)
        for own, cell, path, lost in zip(files, cells, direct, is_lost, strict=True)
    ]


def labels_of(table: Table, columns: list[int], cfg: Config, version: int) -> list:
    """Format 2 did not know Label Studio's lists, and formats 2 and 3 guessed the separator of our own tables."""
    if len(columns) > 1 or version > 3 or label_tables.is_own_listing(table):
        return label_tables.labels_of(table, columns, cfg, known=())
    cells = label_tables.label_cells(table, columns[0])
    if version > 2 and any(cell[:1] == "{" for cell in cells):
        return label_tables.labels_of(table, columns, cfg, known=())
    lists = table_columns.label_lists(cells)
    return [lists[cell] for cell in cells] if cfg.multi_label else cells


# --amend as runs of checkpoint format 3 read it, so that they resume with their own images and labels.
#
# These rules are frozen. They need few refusals: the run's fingerprint tells whether the data is still what it was.


def read_format_3_amendment(location: str, cfg: Config, images: ImageTable) -> Amendment:
    classes, known = classes_of(images), Finder(images).by_path.keys()
    table = location if folders.is_table(location) else sources.own_table(location, cfg)
    rows = corrections_in(table, cfg) if table else folder_rows(location, classes, cfg.multi_label)
    found = files_of([row.path for row in rows], os.path.dirname(table) if table else location, location, known)
    spelt, amendment = Spellings(classes), Amendment([], {})
    for row, files in zip(rows, found, strict=True):
        row = row._replace(labels=tuple(map(spelt, row.labels)))
        paths = set(map(os.path.abspath, files))
        is_ambiguous = len(paths) > 1 and len({file_hash(at) if os.path.isfile(at) else at for at in paths}) > 1
        if is_ambiguous or (len(row.labels) != 1 and not cfg.multi_label):
            continue
        amendment.rows.extend(row._replace(path=path) for path in sorted(paths & known) or files[:1])
        if not files and not row.path.isdecimal() and (old_class := spelt(row.path.rstrip("/"))) in classes:
            amendment.renamed[old_class] = row.labels
    return amendment


def folder_rows(root: str, classes: list[str], multi_label: bool) -> list[Correction]:
    class_of = {folder: label for label, folder in folder_names(classes).items()}
    found: dict[object, Correction] = {}
    for path, folder in sources.class_folder_images(root, set(SET_APART) - ({NO_LABEL} if multi_label else set()))[0]:
        labels = () if folder == NO_LABEL else (class_of.get(composed(folder), folder),)
        key = file_hash(path) if os.path.isfile(path) else path
        earlier = found.get(key, Correction(path, ()))
        found[key] = earlier._replace(labels=tuple(dict.fromkeys(earlier.labels + labels)))
    return list(found.values())


def open_table(file: str, cfg: Config) -> tuple[Table, list[int]]:
    """(the table, its label columns)"""

    def with_columns(table: Table, chosen: str | None) -> tuple[Table, list[int]]:
        others = [column_named(table.header, [name]) for name in (cfg.group_column, "probability", "in_split") if name]
        taken = [at for at in (table.image_at, *others, table_columns.split_column(table, [])[0]) if at is not None]
        if columns := table_columns.label_columns(table, chosen, cfg.multi_label, taken):
            return table, columns
        raise UserError(f"--amend: {file} needs a column of images and one of labels")

    with suppress(UserError):
        table = read_table(file)
        if simple(table.header[0]) == "path" and (at := column_named(table.header, ["label", "labels"])):
            return table, [at]
    with suppress(UserError):
        return with_columns(read_table(file, cfg.path_column, cfg.label_column), cfg.label_column)
    return with_columns(read_table(file), None)


def corrections_in(file: str, cfg: Config) -> list[Correction]:
    table, columns = open_table(file, cfg)
    lists: list[Labels]
    if len(columns) > 1:
        lists = table_columns.flagged_labels(table, columns)
    else:
        cells = ["" if MISSING.fullmatch(cell) else cell for cell in label_tables.label_cells(table, columns[0])]
        is_ours = table.header[0] == "path" and {"probabilities", "in_split"} & set(table.header)
        by_cell = table_columns.label_lists(cells, JOINER if is_ours else None)
        if not cfg.multi_label:
            by_cell = {cell: (cell,) if cell else () for cell in cells}
        lists = [by_cell[cell] for cell in cells]
    split_at, meanings = table_columns.split_column(table, [table.image_at, *columns])
    splits = table.named_column("in_split") if split_at is None else [meanings[cell] for cell in table.column(split_at)]
    groups, errors = table.named_column(cfg.group_column), table.named_column("error")
    return [
        Correction(name, lists[row], subject_name(NAMED_GROUP, groups[row]), splits[row] not in ("val", "test"))
        for row, name in enumerate(label_tables.image_cells(table))
        if lists[row] or not errors[row]
    ]


def files_of(names: list[str], folder: str, table: str, known: Collection[str]) -> list[list[str]]:
    """The files that each name may mean: from the table's or the working folder, or else as the end of a path."""

    def is_there(path: str) -> bool:
        return os.path.abspath(path) in known or (os.path.isfile(path) and is_image(path))

    places = [map(os.path.normpath, [os.path.join(folder, name), name]) for name in names]
    found = [list(filter(is_there, of_name))[:1] for of_name in places]
    lost = [row for row, name in enumerate(names) if not (found[row] or name.endswith("/") or os.path.isabs(name))]
    if lost:
        by_ending = defaultdict(list)
        for path in known:
            parts = folded(os.path.normpath(path)).split(os.sep)
            for ending in (os.sep.join(parts[first:]) for first in range(len(parts))):
                for key in {ending, os.path.splitext(ending)[0]}:
                    by_ending[key].append(path)
        endings = [os.path.normpath(names[row]) for row in lost]
        for row, ending, below in zip(lost, endings, files_ending_in(endings, folder or os.curdir, table), strict=True):
            found[row] = below + by_ending[folded(ending)]
    return found
