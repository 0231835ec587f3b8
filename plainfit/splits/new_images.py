"""Which images of a set are new to a finished model."""

import os
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from plainfit.data import image_table, sources
from plainfit.data.image_set import Source
from plainfit.data.image_table import TEST, TRAIN, USED, VAL, ImageTable, numbers_of
from plainfit.errors import UserError
from plainfit.logs import say_once
from plainfit.options.moved_paths import relocated
from plainfit.options.options import Config, updated
from plainfit.scores.exclusions import Standing
from plainfit.similarity.trained_on import MOST_REMEMBERED, TrainedOn
from plainfit.splits import groups, leaks
from plainfit.splits.groups import with_subjects
from plainfit.splits.splits import open_search, scored_like_training


def table_beside(model_file: str, run: dict[str, Any]) -> ImageTable | None:
    """The images.csv that the model was trained from, if it is there. `run` holds its options and its `split`."""
    record, file = run.get("split", {}), os.path.join(os.path.dirname(model_file), image_table.FILE_NAME)
    if "table" not in record or not os.path.isfile(file):
        return None
    with suppress(UserError):
        table = image_table.read_file(file, run["multi_label"], record["classes"])
        if table.digest(TRAIN, VAL) == record["table"][0]:
            has_own_test = table.digest(TEST) == record["table"][1]
            return table.take(table.rows(*USED) if has_own_test else table.rows(TRAIN, VAL))
    say_once(f"Note: {file} has changed since the run, so it does not say what the model has trained on")
    return None


def with_files(table: ImageTable, model_file: str, run: dict[str, Any], cfg: Config) -> ImageTable | None:
    """The table with its images as they are on this machine, if those that trained are all still there."""
    data = relocated(run, model_file, None)["data"]
    places = {"image_dir": data if os.path.isdir(data) else None, "data_root": run["data_root"], "data_download": False}
    with suppress(UserError):
        rows = table.rows(TRAIN)
        found = sources.with_images(table.take(rows), np.arange(len(rows)), model_file, updated(cfg, **places))
        return found if sorted(found.size) == sorted(table.size[rows]) else None
    return None


def standing_before(
    images: ImageTable, trained_on: TrainedOn, model_file: str, run: dict[str, Any], cfg: Config
) -> tuple[np.ndarray, bool]:
    """(each image's `Standing`, whether those that stand as new are known to be).

    The run's table speaks for the images that it lists, and the others are searched as a test part is. Without the
    table or its images, the model's own memory serves."""
    record, source = run.get("split", {}), images.source(np.arange(len(images)))
    table, is_searched = table_beside(model_file, run), record.get("is_searched", True)
    standing, others = np.zeros(len(images), np.int64), np.arange(len(images))
    if table is not None:
        standing, others = standing_in_table(images, table, trained_on, source)
    if not len(others):
        return standing, is_searched

    is_affordable = table is not None and is_searched and len(table.rows(TRAIN)) <= MOST_REMEMBERED
    training = with_files(table, model_file, run, cfg) if table is not None and is_affordable else None
    unknown, knows_subjects = source.subset(others), not record.get("has_subjects")
    if run.get("data") and "has_subjects" not in record:  # an earlier release did not store its subjects
        knows_subjects = not any(with_subjects(images.changed(slice(None), split=TRAIN).as_first(), cfg).subject)
    by_pixels = np.zeros(len(others), np.int64)
    if table is not None:
        known = table.take(table.rows(TRAIN)) if training is None else training
        by_pixels, has_subjects = searched(known, images.take(others), updated(cfg, find_copies=training is not None))
        knows_subjects |= has_subjects
    # Where the pixels have been compared, they overrule the signatures, which cannot see a small difference.
    remembered = trained_on.standing_of(unknown, cfg)
    is_overruled = training is not None and not run.get("init_checkpoint")
    standing[others] = np.maximum(by_pixels, trained_on.standing_by_content(unknown) if is_overruled else remembered)

    # Frames of a fixed camera cannot be told from copies that were saved again.
    undecided = np.count_nonzero((remembered != Standing.NEW) & (standing[others] < Standing.LEAK))
    found = np.count_nonzero(standing == Standing.TRAINED_ON)
    knows_pictures = undecided <= found and (found or (trained_on.is_complete and is_searched))
    return standing, bool(knows_pictures and (knows_subjects or (standing >= Standing.LEAK).all()))


def groups_of(images: ImageTable, model_file: str, run: dict[str, Any], cfg: Config) -> np.ndarray | None:
    """Of the images that are scored: their subjects, or else the groups that the run's table has for them."""
    named = with_subjects(images.changed(slice(None), split=TRAIN).as_first(), cfg).subject
    named = np.where(
        [subject.startswith(("patient ", "participant ")) for subject in images.subject], images.subject, named
    )
    table = table_beside(model_file, run)
    listed = {} if table is None else dict(zip(table.path, table.group, strict=True))
    keys = [named[row] or images.group[row] or listed.get(images.whole_path(row)) for row in range(len(images))]
    return numbers_of(key or row for row, key in enumerate(keys)) if any(keys) else None


def standing_in_table(
    images: ImageTable, table: ImageTable, trained_on: TrainedOn, source: Source
) -> tuple[np.ndarray, np.ndarray]:
    """(the standing of the images that the table lists, the rows of the others)"""
    row_of = {place: row for row, place in enumerate(zip(table.path, table.size.tolist(), strict=True))}
    places = zip(map(images.whole_path, range(len(images))), images.size.tolist(), strict=True)
    rows = np.array([row_of.get(place, -1) for place in places])
    has_trained, is_listed = table.split[rows] == TRAIN, rows >= 0
    if trained_on.is_complete and len(trained := np.flatnonzero(is_listed & has_trained)):  # it may be another file now
        is_listed[trained] = trained_on.standing_by_content(source.subset(trained)) == Standing.TRAINED_ON
    standing = np.where(has_trained, Standing.TRAINED_ON, table.standing(rows))
    return np.where(is_listed, standing, Standing.NEW), np.flatnonzero(~is_listed)


def searched(training: ImageTable, new: ImageTable, cfg: Config) -> tuple[np.ndarray, bool]:
    """(the standing of the `new` images, whether they name their subjects)"""
    training = training.as_first()
    table = replace(training.followed_by(new), locations=training.locations | new.locations)
    table = with_subjects(table, cfg)
    similar = scored_like_training(table, open_search(table, cfg))
    table, rows = leaks.with_leaks(table, groups.evidence_of(table, table.label, similar, cfg)), table.rows(TEST)
    return table.standing(rows), any(table.subject[rows])
