"""Turn a run of formats 1 to 5 into a table. Such a run stored its split as masks by position, so its set is read
once more by the rules of its own release. Those need few refusals: its fingerprints tell whether the data is the same.
"""

import os
from pathlib import Path
from typing import Any

import numpy as np

from plainfit.data import layouts
from plainfit.data.image_table import TEST, TRAIN, VAL, ImageTable
from plainfit.doubts import only_warning
from plainfit.migration import first_format, old_readers
from plainfit.options import Config, updated
from plainfit.similarity.trained_on import TrainedOn
from plainfit.splits.splits import Splits, with_other_test_part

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
    table = table.changed(slice(None), group=table.subject, first_label=None)
    if len(table.rows(TEST)):
        table = with_other_test_part(table, table, cfg, TrainedOn())
    if listing is None:
        return table.changed(slice(None), number=0)
    number_of = dict(zip(listing.path, listing.number.tolist(), strict=True))
    is_same_reading = stored["reading_rules"] > 1 or not any(store is not None for store in table.store)
    return table.changed(slice(None), number=[number_of.get(path, 0) * is_same_reading for path in table.path])


@only_warning()
def read_set(cfg: Config, stored: dict[str, Any], separator: str) -> ImageTable:
    version = stored["reading_rules"]
    if version == 1:
        table = first_format.read_parts(cfg)
    else:
        table = layouts.read_amended(cfg) if version == 5 else old_readers.read_amended(cfg, version, separator)
    return layouts.without_validation_part(layouts.with_model_classes(table, cfg, "one_class" in stored), cfg)


def with_stored_split(table: ImageTable, stored: dict[str, Any], cfg: Config) -> ImageTable:
    rows, val = table.rows(TRAIN), table.rows(VAL)
    table = table.without(val[[row for row in stored.get("seen_in_val", []) if row < len(val)]], LEFT_OUT)
    if stored["reading_rules"] == 1 and "held_out" not in stored and not len(val):
        return table.changed(rows[first_format.hold_out(table.source(rows), cfg)], split=VAL)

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
