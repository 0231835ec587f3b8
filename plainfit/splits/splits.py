"""From a set as it was read to the images that train, validate and test.

A cut is stratified, and keeps each group whole. Images are taken in the order of their random sort keys, so a change
to k of them moves about k others.
"""

import os
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from plainfit.data import image_table
from plainfit.data.checks import refuse_if_many_are_lost
from plainfit.data.image_set import Source, fingerprint, random_keys
from plainfit.data.image_table import EARLIER_RUN, TEST, TRAIN, UNREADABLE, USED, VAL, ImageTable
from plainfit.errors import UserError, abbreviate
from plainfit.job import ranks
from plainfit.job.process import RANK
from plainfit.logs import log
from plainfit.names import OTHER
from plainfit.options.options import Config, seed_of_split
from plainfit.scores import label_kinds
from plainfit.scores.exclusions import AGREEMENT, Standing
from plainfit.similarity.search import MOST_IN_ONE_BLOCK, Search, Similar, joined, sharing
from plainfit.similarity.trained_on import MOST_REMEMBERED, TrainedOn, signatures_of
from plainfit.splits import groups, leaks
from plainfit.splits.groups import with_subjects

UNSEARCHED = "not searched for copies"
NEW_IMAGES = (
    "Give new images with --val-split, or train without a score: --val-fraction 0. "
    "If ids such as patient7 mean other subjects now, start from a copy of best.pth without its images.csv."
)
FEW_TO_VALIDATE = 40  # images; on fewer, the 95% interval of a 90% score is over 20 points wide


@dataclass
class Splits:
    """A run's table, as the loaders take it. `val` and `test` include their leaks, for the second figure."""

    table: ImageTable
    record: dict = field(default_factory=dict)  # what checkpoints say of the table; see runs/run_table.py
    signatures: np.ndarray | None = None  # of the table's rows, where the search has just given them
    keeps_file: bool = False  # the run's images.csv is the user's version of this table
    is_fold: bool = False  # of a cross-validation

    def part(self, split: str) -> Source:
        return replace(self.table.source(self.table.rows(split)), knows_leaks=self.record.get("is_searched", True))

    @cached_property
    def train(self) -> Source:
        return self.part(TRAIN)

    @cached_property
    def val(self) -> Source:
        return self.part(VAL)

    @cached_property
    def test(self) -> Source | None:
        return self.part(TEST) if len(self.table.rows(TEST)) else None

    @property
    def held_out(self) -> bool:
        """Whether `val` came as no part of its own."""
        return VAL not in self.table.locations

    @property
    def has_one_class(self) -> bool:
        return self.table.has_one_class

    @cached_property
    def fingerprints(self) -> list[str]:
        return [fingerprint(self.train), fingerprint(self.val.counted())]


class EarlierRun(NamedTuple):
    """What the model that a run starts from has trained on."""

    images: TrainedOn = TrainedOn()
    subjects: frozenset[str] = frozenset()

    def standing_of(self, table: ImageTable, rows: np.ndarray, cfg: Config) -> np.ndarray:
        by_subject = [Standing.LEAK if own in self.subjects else Standing.NEW for own in table.subject[rows]]
        return np.maximum(self.images.standing_of(table.source(rows), cfg), by_subject)


def decide(table: ImageTable, cfg: Config, seen: EarlierRun, view: partial | None = None) -> Splits:
    """Group, cut, and mark the leaks. Rows of an images.csv stand, unless they are to be cut into folds.
    Call this on every rank. With the training `view`, the search also fills the cache."""
    refuse_shared_files(table)
    table = with_subjects(table, cfg)
    is_new = not table.is_decided.any()
    needs_cut = bool(cfg.folds and not table.fold.any()) or (is_new and cfg.val_fraction and VAL not in table.locations)
    search = open_search(table, cfg, bool(needs_cut), view)
    table = without_unreadable(table, search, cfg)
    first, added = np.flatnonzero(table.is_first), np.flatnonzero(table.is_added & (table.split == TRAIN))

    # Only the training part is looked at here, since nothing else may affect the model. Beside a given split, its
    # groups serve only the trials of heads, which a large set can spare.
    similar = (
        search.among(first) if search and (needs_cut or (is_new and len(first) <= MOST_IN_ONE_BLOCK)) else joined()
    )
    if is_new or needs_cut:
        table = groups.grouped(table, first, table.first_label, similar, cfg)
        groups.describe(table, first)
    if needs_cut:
        table = cut(table, first, cfg, seen)
    if len(added) and search:
        similar = joined(similar, search.among(added), search.between(added, np.setdiff1d(table.rows(*USED), added)))
    if len(added) and is_new:
        rows = np.union1d(table.rows(TRAIN), np.intersect1d(first, table.rows(VAL)))
        table = groups.grouped(table, rows, table.label, similar_within(similar, rows), cfg)
        table = with_new_classes_cut(table, cfg, seen) if cfg.val_fraction and not table.has_one_class else table
    report_conflicts(table, similar)

    similar = joined(similar, scored_like_training(table, search))
    evidence = groups.evidence_of(table, table.label, similar, cfg)
    table = leaks.without_added_leaks(table, evidence)
    table = table.of_fold(cfg.fold) if cfg.folds and cfg.fold != "all" else table
    table = with_scored_marked(without_defects(table), evidence, cfg, seen)
    if not cfg.find_copies:  # so that a later run on this table knows
        table = table.changed(
            np.isin(table.split, [VAL, TEST]) & ~table.is_decided & (table.note == ""), note=UNSEARCHED
        )
    is_remembered = RANK == 0 and is_new and len(first) <= 2 * MOST_REMEMBERED
    return Splits(table, signatures=signatures_of(search.thumbnails) if search and is_remembered else None)


def with_new_classes_cut(table: ImageTable, cfg: Config, seen: EarlierRun) -> ImageTable:
    """A class that --amend adds brings its own validation images, from those whose labels were checked."""
    scored = table.class_sizes(np.flatnonzero((table.split == VAL) | (table.fold > 0)))
    old = {name for own in set(table.first_label) for name in own or ()} | scored.keys()
    is_new = (
        table.is_added & (table.split == TRAIN) & ~table.is_guess & [not old.issuperset(own) for own in table.label]
    )
    other_groups = set(table.group[~is_new]) - {""}
    rows = np.flatnonzero(is_new & [group not in other_groups for group in table.group])
    with suppress(UserError):  # they are too few, which the log will show
        if len(rows):
            held_out = cut(table.changed(rows, first_label=table.label[rows]), rows, cfg, seen)
            return replace(held_out, first_label=table.first_label)
    return table


def open_search(
    table: ImageTable, cfg: Config, also_decided: bool = False, view: partial | None = None
) -> Search | None:
    in_use = np.isin(table.split, USED)
    if not cfg.find_copies or (table.is_decided[in_use].all() and not also_decided):
        return None
    is_first = table.is_first
    others = [np.flatnonzero((table.split == split) & ~is_first) for split in USED]
    return Search(table, [np.flatnonzero(is_first), *others], cfg, view)


def similar_within(similar: Similar, rows: np.ndarray) -> Similar:
    kept = set(rows.tolist())
    return Similar(
        *([own for link in links if len(own := [row for row in link if row in kept]) > 1] for links in similar)
    )


def scored_like_training(table: ImageTable, search: Search | None) -> Similar:
    if search is None:
        return joined()
    is_given = np.isin(table.split, [VAL, TEST]) & ~table.is_first & ~table.is_decided & ~table.is_added
    training_part = np.flatnonzero(np.isin(table.split, [TRAIN, VAL]) & ~is_given)
    val, test = (np.flatnonzero(is_given & (table.split == split)) for split in (VAL, TEST))
    return joined(search.between(val, training_part), search.between(test, training_part), search.between(test, val))


def with_other_test_part(table: ImageTable, listing: ImageTable, cfg: Config, seen: EarlierRun) -> ImageTable:
    """A run's table, with the test part of `listing` in place of its own."""
    test = listing.take(listing.rows(TEST))
    is_replaced = (table.split == TEST) | (~np.isin(table.split, USED) & np.isin(table.path, test.path))
    table = table.take(np.flatnonzero(~is_replaced)).changed(slice(None), is_decided=True)
    table = table.as_first().followed_by(test)
    table = with_subjects(replace(table, locations=listing.locations), cfg)
    similar = scored_like_training(table, open_search(table, cfg))
    return with_scored_marked(table, groups.evidence_of(table, table.label, similar, cfg), cfg, seen)


def without_unreadable(table: ImageTable, search: Search | None, cfg: Config) -> ImageTable:
    """A test image stays, since its file may be mended by the time that it is scored."""
    missing = dict.fromkeys(np.flatnonzero(table.size == 0).tolist(), "No such file, or an empty one")
    errors = search.thumbnails.errors if search else missing
    for number, rows in enumerate(filter(len, map(table.rows, USED))):
        if lost := {at: errors[row] for at, row in enumerate(rows.tolist()) if row in errors}:
            list_file = Path(cfg.output_dir, f"unreadable{number + 1 if number else ''}.csv")
            ranks.on_rank_0(partial(refuse_if_many_are_lost, table.source(rows), lost, list_file))
    rows = np.intersect1d(table.rows(TRAIN, VAL), np.array(list(errors), np.int64))
    for row in rows.tolist():
        log(f"Skipped {table.path[row]}: {errors[row]}")
    return table.without(rows, [UNREADABLE + errors[row] for row in rows.tolist()]).changed(rows, first_label=None)


def without_defects(table: ImageTable) -> ImageTable:
    rows = np.flatnonzero([table.has_one_class and own == (OTHER,) for own in table.label] & (table.split == TRAIN))
    if len(rows):
        log(f"Left out {len(rows)} training images that are labelled '{OTHER}'. evaluate.py can score them.")
    return table.without(rows, "a model of good parts learns from no defect")


def with_scored_marked(table: ImageTable, evidence: list[groups.Evidence], cfg: Config, seen: EarlierRun) -> ImageTable:
    table = leaks.with_leaks(table, evidence)
    for split in (VAL, TEST):
        rows = table.rows(split)
        if not (table.is_first | table.is_decided | table.is_added)[rows].all():
            leaks.refuse_leaking_part(table, split)
            if any(table.subject[table.rows(TRAIN)]) and not any(table.subject[rows]):
                log(
                    f"Warning: the training images have {groups.kinds_of_subject(table)}, and {table.location(split)} "
                    "names none, so a shared one would go unnoticed. See --group-pattern and --group-column."
                )
        standing = seen.standing_of(table, rows, cfg)
        if split == VAL and len(rows) and (standing >= Standing.LEAK).all():
            raise UserError(
                f"the model has trained on all {len(rows)} images of {table.location(VAL)}, or on their subjects, so "
                f"they cannot validate. {NEW_IMAGES}"
            )
        is_open = (table.leak[rows] == "") & (table.lookalike[rows] == "")
        table = table.changed(rows[is_open & (standing == Standing.LOOKALIKE)], lookalike=EARLIER_RUN)
        table = table.changed(rows[standing == Standing.TRAINED_ON], leak=EARLIER_RUN, lookalike="")
        by_subject = rows[(standing == Standing.LEAK) & (table.leak[rows] == "")]
        table = table.changed(
            by_subject, leak=table.subject[by_subject], lookalike="", note=f"trained in {EARLIER_RUN}"
        )
    return table


def report_conflicts(table: ImageTable, similar: Similar) -> None:
    conflicts = [link for link in similar.copies if len({frozenset(own) for own in table.label[link]}) > 1]
    if conflicts := [link for link in conflicts if np.isin(table.split[link], USED).all()]:
        log(f"{sum(map(len, conflicts))} images have a copy under another label. audit.py shows them:")
        log("\n".join("  " + " = ".join(table.path[link[:4]]) for link in conflicts[:5]))


def refuse_shared_files(table: ImageTable) -> None:
    """Links to one file are copies, but a link to a whole folder makes the same set twice."""
    rows, real_folder = table.rows(*USED), cache(os.path.realpath)
    places = ((real_folder(folder), name) for folder, name in map(os.path.split, table.path[rows]))
    for link in sharing(zip(places, rows.tolist(), strict=True)):
        if len(set(table.split[link])) > 1 and not any(table.leak[link]) and table.store[link[0]] is None:
            raise UserError(
                f"{table.path[link[0]]} is in two of training, validation and test. These must be separate sets."
            )


def origin_of_validation(cfg: Config, splits: Splits) -> str:
    if cfg.fold == "all":
        return f"each of {cfg.folds} folds in turn, and none for the last model"
    if not len(splits.val):
        return "none" + ", as val_fraction is 0" * (not cfg.val_fraction)
    if not splits.held_out or splits.keeps_file or image_table.is_image_table(cfg.data):
        return f"from {splits.val.location}" if not splits.held_out else f"as {image_table.FILE_NAME} has them"
    share = f"fold {cfg.fold} of {cfg.folds}" if cfg.folds else f"{cfg.val_fraction:.0%} of each class"
    if not cfg.folds and len(splits.val) > 1.5 * cfg.val_fraction * (len(splits.train) + len(splits.val)):
        share = f"at least {share}"  # groups are kept whole, and every class gives one
    return f"from {share}, held out with seed {seed_of_split(cfg)}"


def describe(splits: Splits, cfg: Config) -> None:
    train, origin = splits.train, origin_of_validation(cfg, splits)
    log(f"Training: {len(train)} images from {train.location}")
    log(f"Validation: {len(splits.val)} images {origin}" if len(splits.val) else f"Validation: {origin}")
    if splits.test is not None:
        log(f"Test: {len(splits.test)} images from {splits.test.location}, scored once at the end")
    if unused := len(splits.table) - len(splits.table.rows(*USED)):
        log(f"Not used: {unused} images. images.csv gives the reason for each.")
    leaks.describe(splits.table)
    val = splits.val.counted()
    counts = zip(train.classes, train.counts(), val.counts(), strict=True)
    log(
        f"{len(train.classes)} classes (training + validation): "
        f"{abbreviate(f'{name} {a} + {b}' for name, a, b in counts)}"
    )
    if val.has_only_guesses and len(val):
        log(AGREEMENT)
    if splits.has_one_class:  # then validation chooses nothing
        return
    if 0 < len(val) < FEW_TO_VALIDATE:
        log(
            f"Warning: {len(val)} validation images are too few to choose a model or a temperature: one image is "
            f"{100 / len(val):.0f} points. Add images, or score them all with --folds 5 --fold all."
        )
    if len(val) and (absent := [name for name, count in zip(val.classes, val.counts(), strict=True) if not count]):
        log(f"No validation images of: {abbreviate(absent)}")


# Cut a validation split or folds from a set: stratified, with each group on one side.


COPIES = {"identical files", "copies", "look-alikes"}  # the notes of groups that are one picture


class Group(NamedTuple):
    """Images that stay on one side."""

    rows: list[int]
    counts: Counter[int]  # by stratum


def cut(table: ImageTable, rows: np.ndarray, cfg: Config, seen: EarlierRun) -> ImageTable:
    """Sets the `split` or the `fold` of these rows. It goes by the labels before --amend, so that all rounds score the
    same images. No image is held out that the model has `seen` in an earlier run."""
    first = table.changed(rows, label=table.first_label[rows])
    first.classes = first.classes_in(rows)
    source, seed = first.source(rows), seed_of_split(cfg)
    has_subject = table.subject[rows] != ""
    sort_keys = source.sort_keys(seed)
    sort_keys[has_subject] = random_keys(table.subject[rows[has_subject]], seed)
    is_copy = np.array([COPIES.issuperset(note.split(", ")) for note in table.note[rows]])
    groups = sorted_groups(source, sort_keys, is_copy)

    is_seen = seen.standing_of(first, rows, cfg) >= Standing.LEAK
    fold_of = assign_folds(source, [group for group in groups if not is_seen[group.rows].any()], cfg)
    if is_seen.any() and np.count_nonzero(fold_of) < np.count_nonzero(assign_folds(source, groups, cfg)) / 2:
        raise UserError(
            f"the model has trained on {is_seen.sum()} of the {len(source)} images of {source.location}, or on their "
            f"subjects, which leaves too few to validate on. {NEW_IMAGES}"
        )
    if has_subject.any() and not (cfg.group_column or cfg.group_pattern):
        refuse_too_few_subjects(source, fold_of, table.subject[rows[has_subject]][0], cfg)
    for fold in range(1, max(1, cfg.folds) + 1):
        refuse_empty_side(source, fold_of == fold)
    in_use = table.split[rows] == TRAIN
    if cfg.folds:
        return table.changed(rows[in_use], fold=fold_of[in_use])
    return table.changed(rows[in_use & (fold_of > 0)], split=VAL)


def sorted_groups(source: Source, sort_keys: np.ndarray, is_copy: np.ndarray) -> list[Group]:
    """Mere copies come last, so that a score seldom counts one picture twice."""
    strata, members = label_kinds.strata(source.labels).tolist(), defaultdict(list)
    for row, number in enumerate(range(len(source)) if source.groups is None else source.groups.tolist()):
        members[number].append(row)

    def turn(rows: list[int]) -> tuple[bool, int]:
        key = sum({int(sort_keys[row]) for row in rows}) % 2**56  # as even as one key, whatever the group's size
        return is_copy[rows[0]], key

    return [Group(rows, Counter(strata[row] for row in rows)) for rows in sorted(members.values(), key=turn)]


def assign_folds(source: Source, groups: list[Group], cfg: Config) -> np.ndarray:
    """Each row's fold, from 1; without folds, 1 for a held-out row. It is 0 for a row that always trains."""
    if cfg.folds:
        return choose_folds(source, cfg, groups)
    class_sizes = np.bincount(label_kinds.strata(source.labels))
    at_least_one = np.maximum(1, np.round(class_sizes * cfg.val_fraction))
    quotas = np.minimum(at_least_one, class_sizes - 1).clip(min=0)  # one always trains
    fold_of = np.zeros(len(source), np.uint8)
    for group in stratified_pick(groups, quotas.tolist(), class_sizes.tolist()):
        fold_of[group.rows] = 1
    return fold_of


def choose_folds(source: Source, cfg: Config, groups: list[Group]) -> np.ndarray:
    strata, fold_of, left = label_kinds.strata(source.labels), np.zeros(len(source), np.uint8), groups
    class_sizes = np.bincount(strata[[row for group in left for row in group.rows]], minlength=strata.max() + 1)
    # Each class rounds at a point of its own, or the odd images of all classes would meet in one fold.
    rounding = random_keys([*source.classes, None][: len(class_sizes)], seed_of_split(cfg)) % 1000 / 1000
    for fold in range(1, cfg.folds + 1):
        placed = np.bincount(strata[fold_of > 0], minlength=len(class_sizes))
        quotas = np.floor(class_sizes * fold / cfg.folds + rounding) - placed
        taken = left if fold == cfg.folds else stratified_pick(left, quotas.tolist(), spare=cfg.folds - fold)
        for group in taken:
            fold_of[group.rows] = fold
        left = [group for group in left if not fold_of[group.rows[0]]]
    return fold_of


def stratified_pick(
    groups: list[Group], quotas: list[float], class_sizes: list[int] | None = None, spare: int = 0
) -> list[Group]:
    """In their order, the groups that bring the strata nearer to their `quotas`. `spare` groups are left over.
    Given the strata's `class_sizes`, every stratum that can be is on both sides."""
    counts: Counter[int] = Counter()
    taken, passed = [], []

    def gain(group: Group) -> float:
        total = 0.0
        for stratum, count in group.counts.items():
            gap = quotas[stratum] - counts[stratum]
            total += (abs(gap) - abs(gap - count)) / max(quotas[stratum], 1)
        return total

    def leaves_some(group: Group) -> bool:
        return class_sizes is None or all(
            counts[stratum] + count < class_sizes[stratum] for stratum, count in group.counts.items()
        )

    def add(group: Group) -> None:
        taken.append(group)
        counts.update(group.counts)

    for group in groups:
        if gain(group) > 0 and leaves_some(group) and len(taken) + spare < len(groups):
            add(group)
        else:
            passed.append(group)
    passed.sort(key=lambda group: len(group.rows))
    for group in passed:
        has_missing_stratum = not all(counts[stratum] for stratum in group.counts)
        if class_sizes and has_missing_stratum and leaves_some(group):
            add(group)
    if not taken and (spare or any(len(group.rows) > 1 for group in passed)):
        return passed[:1]  # groups are too large to come near the quotas, and the smallest must do
    return taken


def refuse_too_few_subjects(source: Source, fold_of: np.ndarray, example: str, cfg: Config) -> None:
    """For subjects that the user has not named."""
    scored = source.subset(np.flatnonzero(fold_of)).counts() > 0
    wanted = source.counts() > 1
    if scored.sum() < max(wanted.sum() / 2, min(2, wanted.sum())) or len(set(fold_of) - {0}) < max(1, cfg.folds):
        lacking = abbreviate((source.classes[label] for label in np.flatnonzero(wanted & ~scored)), 3)
        raise UserError(
            f"the images of {source.location} belong together by ids such as '{example}', in too few groups to hold "
            f"out {f'any of {lacking}' if lacking else 'enough'}. "
            "If they may be on both sides of the split, add --group-column none"
        )


def refuse_empty_side(source: Source, held_out: np.ndarray) -> None:
    if held_out.all() or not held_out.any():
        advice = "Add more, or train on all of them without a score: --val-fraction 0"
        what = "different images" if source.groups is None else "groups"
        raise UserError(f"{source.location} has too few {what} to hold any out for validation. {advice}")
