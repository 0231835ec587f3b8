"""A run's report.html. Every rank helps to gather its facts, and rank 0 writes the page. Training works without it."""

import hashlib
import os
from collections import defaultdict
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from plainfit.data.cache import Pixels
from plainfit.data.image_set import Source
from plainfit.data.image_table import NONE, UNREADABLE, ImageTable
from plainfit.errors import UnreadableImage, abbreviate, best_effort
from plainfit.features.scoring import evaluate
from plainfit.files import write_output
from plainfit.imaging.preprocess import Preprocess
from plainfit.job import ranks
from plainfit.job.process import RANK
from plainfit.models import checkpoint, patch_maps
from plainfit.options.options import Config, changed
from plainfit.pages import report
from plainfit.privacy import public_name
from plainfit.runs.best_model import history_from_head_fit, load_best, origin, score_best_on_test, unscored
from plainfit.runs.run_folder import earlier_result
from plainfit.runs.run_state import Progress, Run
from plainfit.scores.label_kinds import AnyScores
from plainfit.splits.splits import Splits

CHECKED = "The pixels were searched for copies and series. images.csv has a row for every image."
MOST_LEAKS_SHOWN = 100
AUTO_SAW_FOLDS = " (auto chose the model and its options on images of all folds, so this flatters a little)"


@dataclass
class Outcome:
    """What a run of any kind has come to so far. It is a snapshot, since pages are written while training goes on."""

    cfg: Config
    device: torch.device
    splits: Splits
    model_name: str
    progress: Progress
    scores: AnyScores | None  # of the best model on the validation split, or pooled over the folds
    why_unscored: str  # for a run that has neither

    @property
    def folder(self) -> Path:
        return Path(self.cfg.output_dir)


@dataclass
class Final:
    """What only the last report of a run has."""

    test_result: dict[str, Any]  # the content of test.json
    test_scores: AnyScores | None
    mark: bytes  # ends the page, and tells whether it is up to date


def outcome_of(run: Run) -> Outcome:
    why_unscored = f"Trained on every image, so the model is {unscored(run)}."
    progress = deepcopy(run.progress)
    return Outcome(run.cfg, run.device, run.splits, run.classifier.name, progress, run.best_scores, why_unscored)


def write_report(run: Run) -> None:
    """After an epoch. Call this on every rank."""
    if run.best_scores is None:  # the best epoch came before this process began
        run.best_scores = rescored(run.cfg, run.splits.val, run.device)
    if RANK == 0:
        run.writer.submit(partial(write_page, outcome_of(run), final=None))


def write_final_report(outcome: Outcome, test_scores: AnyScores | None) -> None:
    """With heat maps and the test set's results, unless that page is there already. Call this on every rank."""
    cfg, splits, path = outcome.cfg, outcome.splits, outcome.folder / "report.html"
    test_result = ranks.on_rank_0(lambda: earlier_result(outcome.folder / "test.json"))
    state = repr((outcome.progress.history, test_result))
    mark = f"<!-- final: {hashlib.sha1(state.encode()).hexdigest()} -->".encode()
    if ranks.on_rank_0(lambda: path.is_file() and mark in path.read_bytes()):
        return
    scores = outcome.scores or rescored(cfg, splits.val, outcome.device)
    if splits.test is not None and test_scores is None:
        with ranks.best_effort("scoring the test set for the report"):
            test_scores = score_best_on_test(cfg, splits, outcome.device)
    if RANK == 0:
        write_page(replace(outcome, scores=scores), Final(test_result, test_scores, mark))


def rescored(cfg: Config, val: Source, device: torch.device) -> AnyScores | None:
    if len(val):
        with ranks.best_effort("scoring the best model for the report"):
            classifier, settings = load_best(cfg, device)
            return evaluate(classifier, Pixels(val, classifier.preprocess.evaluation_view), settings)
    return None


def write_page(outcome: Outcome, final: Final | None) -> None:
    with best_effort("the report"):
        sections = details(outcome, final) | {"headline": headline(outcome)}
        if final and "count" in final.test_result:
            sections["test"] = report.test_headline(final.test_result)
        if final and outcome.progress.oddest:
            sections["oddest"] = oddest_images(outcome)
        page = report.page(
            f"{outcome.model_name} on {os.path.basename(public_name(outcome.cfg.data))}",
            sections,
            history=[] if outcome.splits.has_one_class else history_from_head_fit(outcome.progress),
            skipped=outcome.progress.skipped,
            findings=findings(outcome.splits.table),
            options=changed(outcome.cfg),
            checked=CHECKED
            if outcome.splits.record.get("is_searched")
            else "No copies were looked for. audit.py does that.",
        )
        write_output(outcome.folder / "report.html", page + (final.mark if final else b""))


def oddest_images(outcome: Outcome) -> str:
    preprocess, train, shown = Preprocess(**checkpoint.read(outcome.folder)["preprocess"]), outcome.splits.train, []
    row_of = {name: row for row, name in enumerate(train.names) if name in outcome.progress.oddest}
    for name, (is_fenced, patch_scores) in outcome.progress.oddest.items():
        with suppress(KeyError, UnreadableImage):  # the set has been moved or changed since
            view = preprocess.evaluation_view(train.read(row_of[name]))
            remark = "left out of the bank" if is_fenced else ""
            shown.append((name, view, patch_maps.of_view(view, np.array(patch_scores, np.float32)), remark))
    return report.oddest_section(shown)


def findings(table: ImageTable) -> list[tuple[str, str]]:
    """(files, what was found)"""
    leaks = np.flatnonzero(table.leak != "")[:MOST_LEAKS_SHOWN]
    found = [(table.path[row], f"does not count, as it belongs with {table.leak[row]}") for row in leaks]
    by_note = defaultdict(list)
    for row in np.flatnonzero(table.note != "").tolist():
        note = table.note[row]
        if not note.startswith(UNREADABLE):
            by_note[f"not used: {note}" if table.split[row] == NONE else note].append(table.path[row])
    commonest = sorted(by_note.items(), key=lambda item: -len(item[1]))[:MOST_LEAKS_SHOWN]
    return found + [(abbreviate(paths, 4), note) for note, paths in commonest]


def headline(outcome: Outcome) -> str:
    cfg, progress = outcome.cfg, outcome.progress
    if cfg.fold == "all":
        caveat = AUTO_SAW_FOLDS if progress.by_auto else ""
        subject = f"Each image as scored by the one of {cfg.folds} models that did not train on it{caveat}:"
        if outcome.scores:
            return report.headline(outcome.scores, subject)
        pooled = earlier_result(outcome.folder / "folds.json")  # the folds' own runs have been deleted
        return report.pooled_headline(pooled, subject) if "count" in pooled else ""
    if outcome.scores and outcome.splits.has_one_class:
        return report.headline(outcome.scores, "A model of good parts alone, on the validation split:")
    if outcome.scores:
        epoch = progress.best["epoch"] if progress.best else 0
        return report.headline(outcome.scores, f"The best model, from {origin(epoch)}, on the validation split:")
    return "" if len(outcome.splits.val) else report.html.paragraph(outcome.why_unscored)


def details(outcome: Outcome, final: Final | None) -> dict[str, str]:
    """Mistakes, classes and confidence: of the test set if there is one."""
    if final and final.test_scores:
        scores, where = final.test_scores, ", on the test set"
    elif outcome.scores and outcome.cfg.fold == "all":  # the mistakes are not those of best.pth, so no heat maps
        return report.scores_sections(outcome.scores, [], ", over the folds")
    elif outcome.scores:
        scores, where = outcome.scores, ", on the validation split"
    else:
        return {}
    # Each heat map costs about as much as training on its image, so they are drawn only once.
    heat_maps = report.heat_maps_of_mistakes(checkpoint.load(outcome.folder), scores) if final else []
    return report.scores_sections(scores, heat_maps, where)
