"""A run's images.csv: made once, and read again by every resume.

A checkpoint holds no path of an image. Its `split` is a record of the table: digests of its training and validation
rows and of its test rows, and the same two for the set as it was read. The first tell whether the table is still the
run's, and the others whether the data is.
"""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from plainfit.data import image_table, layouts, sources
from plainfit.data.image_set import Source, refuse_other_images
from plainfit.data.image_table import TEST, TRAIN, USED, VAL, ImageTable
from plainfit.errors import UserError, abbreviate, only_warning, quoted
from plainfit.files import is_output, remove_output, write_output
from plainfit.job import ranks
from plainfit.job.process import WORLD_SIZE
from plainfit.job.spans import startup
from plainfit.logs import log
from plainfit.migration import old_runs
from plainfit.models import checkpoint, loading
from plainfit.options.moved_paths import relocated
from plainfit.options.options import Config, Stage, completed, keys_of, seed_of_split
from plainfit.runs import resuming
from plainfit.runs.run_state import UNSAVED
from plainfit.scores import label_kinds
from plainfit.similarity.thumbnails import cached_thumbnails
from plainfit.similarity.trained_on import MOST_REMEMBERED, TrainedOn, signatures_of
from plainfit.splits.new_images import table_beside
from plainfit.splits.splits import (
    UNSEARCHED,
    EarlierRun,
    Splits,
    decide,
    describe,
    refuse_shared_files,
    with_other_test_part,
    without_defects,
)
from plainfit.tables.table_cells import listing_bytes


def digests(table: ImageTable, with_sizes: bool = False) -> list[str]:
    return [table.digest(TRAIN, VAL, with_sizes=with_sizes), table.digest(TEST, with_sizes=with_sizes)]


def earlier_run(init_checkpoint: str | None) -> EarlierRun:
    """Its subjects are known if its images.csv lies beside it."""
    start = loading.start_of(init_checkpoint)
    run = start["config"] | {"split": start["split"]} if checkpoint.is_ours(start) and "split" in start else {}
    has_subjects = init_checkpoint and run and run["split"].get("has_subjects")
    table = table_beside(str(checkpoint.file_of_model(Path(str(init_checkpoint)))), run) if has_subjects else None
    subjects = frozenset() if table is None else frozenset(table.subject[table.rows(TRAIN)]) - {""}
    return EarlierRun(checkpoint.trained_on_in(start), subjects)


def record_of(table: ImageTable) -> dict[str, Any]:
    val = table.rows(VAL)
    return {
        "table": digests(table),
        "classes": table.classes,
        "one_class": table.has_one_class,
        "has_subjects": any(table.subject),
        "guesses": bool(len(val) and table.is_guess[val].all()),
    }


@startup("listing")
def read_set(cfg: Config, allows_one_class: bool) -> ImageTable:
    listing = layouts.read_for_training(cfg, allows_one_class)
    if WORLD_SIZE > 1:
        refuse_other_images({split: listing.source(rows) for split in USED if len(rows := listing.rows(split))})
    return listing


def from_rank_0(make: Callable[[], Any], listing: ImageTable | None) -> Any:
    """Rank 0's `Splits`, or None. The others find the images where their machine has them."""
    if WORLD_SIZE == 1:
        return make()
    own: list[Splits] = []

    def to_send() -> tuple[ImageTable | None, dict]:
        own.append(splits := make())
        if splits is None:
            return None, {}
        return splits.table.changed(splits.table.number > 0 if listing else [], store=None), splits.record

    table, record = ranks.on_rank_0(to_send)
    if own or table is None:
        return own[0] if own else None
    return Splits(table.located_in(listing) if listing else table, record)


def for_new_run(cfg: Config, allows_one_class: bool = False, view: partial | None = None) -> Splits:
    """Call this on every rank. A table that this command has made before, as with --epochs 0, is taken as it stands."""
    listing, file = read_set(cfg, allows_one_class), Path(cfg.output_dir, image_table.FILE_NAME)
    options = [getattr(cfg, key) for key in (*keys_of(Stage.SPLITTING), "init_checkpoint")]
    options += [seed_of_split(cfg), sorted(set(listing.subject))]
    origin: dict[str, Any] = {
        "set": digests(listing, with_sizes=True),
        "options": ranks.digest_of([*options, listing.classes]),
    }
    origin |= {"is_searched": cfg.find_copies and UNSEARCHED not in listing.note}

    def made_before() -> Splits | None:
        earlier = unsaved_record(file.parent) if file.exists() and not is_data(file, cfg) else {}
        is_edited = bool(earlier) and not is_output(file, file.parent)
        if origin.items() <= earlier.items():
            table = with_images(image_table.read_file(str(file), cfg.multi_label, listing.classes), listing, cfg)
            table = replace(table, classes=listing.classes, has_one_class=listing.has_one_class)
            table = as_edited(table, cfg, allows_one_class) if is_edited else table
            return Splits(table, origin | record_of(table), keeps_file=is_edited)
        if is_edited:
            raise UserError(
                f"{file} has been edited, but it was made for other images or options than this command's. "
                f"To train on it, give --data {quoted(file)}. Otherwise move it away."
            )
        return None

    if (splits := from_rank_0(made_before, listing)) is None:
        with startup("search"):
            decided = decide(listing, cfg, ranks.on_rank_0(lambda: earlier_run(cfg.init_checkpoint)), view)
        decided = replace(decided, record=origin | record_of(decided.table), keeps_file=is_data(file, cfg))
        splits = from_rank_0(lambda: decided, listing)
    describe(splits, cfg)
    return splits


def as_edited(table: ImageTable, cfg: Config, allows_one_class: bool) -> ImageTable:
    if cfg.fold == "all" and len(table.rows(VAL)):
        raise UserError(
            f"with --fold all, the column fold of {image_table.FILE_NAME} says what validates. Set val to train."
        )
    refuse_shared_files(table)
    table = without_defects(table).as_first()
    in_use = table.classes_in(table.rows(TRAIN, VAL))
    classes = [name for name in table.classes if name in in_use] + [
        name for name in in_use if name not in table.classes
    ]
    return layouts.with_model_classes(replace(table, classes=classes, has_one_class=False), cfg, allows_one_class)


def unsaved_record(folder: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / UNSAVED).read_bytes()))
    return {}


def is_data(file: Path, cfg: Config) -> bool:
    return file.resolve() == Path(cfg.data).resolve()


def with_images(table: ImageTable, listing: ImageTable | None, cfg: Config) -> ImageTable:
    """Rows that the user has added, or that the listing lacks, go by their own paths."""
    table = table.located_in(listing) if listing else table
    rows = table.rows(*USED)
    return sources.with_images(
        table, rows[table.version[rows] == 0], str(Path(cfg.output_dir, image_table.FILE_NAME)), cfg
    )


def for_resume(cfg: Config, record: dict[str, Any], fingerprints: list[str] | None) -> Splits:
    """Call this on every rank. The set is listed, to find it and to see that it is unchanged, and not searched.
    The caller compares the fingerprints."""
    file, listing = Path(cfg.output_dir, image_table.FILE_NAME), None
    try:
        with only_warning():
            listing = read_set(cfg, record["one_class"])
    except UserError:
        if "set" in record:  # otherwise only the rules of its own release can read it
            raise

    def seen() -> EarlierRun:
        """A resume does not need the model that the run started from, which may be gone."""
        with suppress(UserError):
            return earlier_run(cfg.init_checkpoint)
        log(f"Warning: {cfg.init_checkpoint} is gone, so the images that it trained on cannot be looked for")
        return EarlierRun()

    def make_again() -> Splits:
        if "old_split" in record:
            return Splits(old_runs.table_of(cfg, record["old_split"], fingerprints, listing))
        assert listing is not None
        splits = decide(listing, cfg, seen())
        if cfg.amend and splits.table.digest(TRAIN, VAL) != record["table"][0]:  # the test part may have come later
            return decide(listing.take(np.flatnonzero(listing.split != TEST)), cfg, seen())
        return splits

    def make() -> Splits:
        now = {"set": digests(listing, with_sizes=True)} if listing else {}
        is_same_table = listing and listing.is_decided.any() and digests(listing)[0] == record.get("table", [""])[0]
        if "set" in record and now["set"][0] != record["set"][0] and not is_same_table:
            raise changed_data(cfg, record, listing)
        splits = own_table(file, listing, cfg, record) if "set" in record and not is_data(file, cfg) else None
        if splits is None or splits.fingerprints != fingerprints:
            is_kept = is_data(file, cfg) or bool(splits and splits.keeps_file)
            splits = replace(make_again(), keeps_file=is_kept)
            if "table" in record and splits.table.digest(TRAIN, VAL) != record["table"][0]:
                raise UserError(
                    f"{file} is lost, and making it again gives another split. Bring it back, or start afresh."
                )
        table = replace(splits.table, classes=record["classes"], has_one_class=record["one_class"])
        if (
            listing
            and "set" in record
            and (now["set"][1], table.digest(TEST)) != (record["set"][1], record["table"][1])
        ):
            table = with_other_test_part(table, listing, cfg, seen())
            splits.keeps_file = is_data(file, cfg)
        return Splits(table, record | record_of(table) | now, keeps_file=splits.keeps_file)

    splits = from_rank_0(make, listing)
    describe(splits, cfg)
    return splits


def changed_data(cfg: Config, record: dict[str, Any], listing: ImageTable | None) -> UserError:
    change = "data (the images or labels are no longer those at the start)"
    if listing and listing.classes != record["classes"]:
        change = f"classes ({abbreviate(record['classes'], 5)} are now {abbreviate(listing.classes, 5)})"
    return resuming.altered(cfg, [change])


def own_table(file: Path, listing: ImageTable | None, cfg: Config, record: dict[str, Any]) -> Splits | None:
    """The one in the run's folder, unless it is lost or its images cannot be found."""
    table, is_edited = None, file.exists() and not is_output(file, file.parent)
    with suppress(UserError):
        table = image_table.read_file(str(file), cfg.multi_label, record["classes"])
    if table is None or table.digest(TRAIN, VAL) != record["table"][0]:
        if not is_edited:
            return None
        raise UserError(
            f"{file} has been edited or damaged since the run began. To train on it, give --data {quoted(file)} and "
            "another --output-dir. To resume this run, move the file away, and it is made again."
        )
    with suppress(UserError):
        return Splits(with_images(replace(table, classes=record["classes"]), listing, cfg), keeps_file=is_edited)
    return None


def for_model(model: str, run: dict[str, Any], data: str | None = None) -> Splits:
    """The images of a finished model, from the options and the `split` in `run`. Its checkpoint may come from anyone,
    so a URL or a `pipe:` in it is never opened."""
    file = checkpoint.file_of_model(Path(model))
    moved = relocated(run, model, data)
    safe = {"data_download": False, "cache": False, "output_dir": str(file.parent), "test_path": None}
    cfg = completed(Config(**moved), **safe, data=data or moved.get("data"))
    parts = (None if data else cfg.data, cfg.train_split, cfg.val_split)
    if not cfg.data or any(":" in os.path.splitdrive(part or "")[1] for part in parts):
        raise UserError("the model names no training images on this machine")
    record, fingerprints = run["split"], fingerprints_of(file)
    with suppress(UserError):
        splits = own_table(file.with_name(image_table.FILE_NAME), None, cfg, record) if "table" in record else None
        if splits and not data and splits.fingerprints == fingerprints:
            return splits
    if "old_split" in record:
        splits = Splits(old_runs.table_of(old_runs.with_test_part(cfg, run), record["old_split"], fingerprints, None))
    else:
        splits = for_resume(cfg, record, fingerprints)
    if fingerprints is None:
        log(f"Warning: this checkpoint cannot tell whether the images in {cfg.data} are still those of its run")
    elif splits.fingerprints != fingerprints:
        raise UserError(f"the images or labels in {cfg.data} have changed since the run, so its split no longer fits")
    return splits


def fingerprints_of(file: Path) -> list[str] | None:
    """Of the training and validation images. If a best.pth lacks them, the state beside it may have them."""
    content, state = checkpoint.read(file), file.with_name("checkpoint.pth")
    if "fingerprints" not in content and state.exists():
        with suppress(UserError):
            beside = checkpoint.read(state)
            content = beside if resuming.is_same_run(content.get("config", {}), beside.get("config", {})) else content
    return content.get("fingerprints")


def write(splits: Splits, folder: Path) -> None:
    if not splits.keeps_file:
        write_output(folder / image_table.FILE_NAME, image_table.as_bytes(splits.table))


def mark_unsaved(splits: Splits, folder: Path) -> None:
    """The mark must never vouch for the table of another start."""
    if not splits.keeps_file and unsaved_record(folder) != splits.record:
        remove_output(folder / image_table.FILE_NAME)
    (folder / UNSAVED).write_text(json.dumps(splits.record))


def write_val_split(splits: Splits, folder: Path) -> None:
    if splits.held_out and len(splits.val):
        write_output(folder / "val_split.csv", listing_of(splits.val.counted()))


def listing_of(part: Source) -> bytes:
    labels = (label_kinds.as_text(label, part.classes) for label in part.labels)
    return listing_bytes(zip(map(part.whole_path, range(len(part))), labels, strict=True))


def remembering(earlier: TrainedOn, splits: Splits, cfg: Config) -> TrainedOn:
    """What the model will have trained on, so that no later score counts it. Call this on every rank.
    A fold's model is passed on to nobody, and needs no signatures."""

    def signatures() -> np.ndarray | None:
        if not cfg.find_copies or splits.is_fold or len(splits.train) > MOST_REMEMBERED:
            return None
        if splits.signatures is None:
            return signatures_of(cached_thumbnails(splits.train, cfg))
        return splits.signatures[splits.table.rows(TRAIN)]

    return ranks.on_rank_0(lambda: earlier.and_also(splits.train, splits.val.counted(), signatures()))
