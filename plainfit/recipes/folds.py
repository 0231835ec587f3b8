"""--folds K --fold all: score every image with a model that did not train on it, and pool those scores.

Each fold is an ordinary run, in folds/<number> of the run folder. Its last epoch is what counts: choosing an epoch
by the fold's own images would flatter the score, and the last model, which has no validation, cannot do so either.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from plainfit.data.cache import Features, Pixels
from plainfit.data.image_set import Source
from plainfit.data.image_table import TEST, TRAIN
from plainfit.features import scoring
from plainfit.features.extraction import features_of
from plainfit.files import write_output
from plainfit.job import ranks
from plainfit.job.process import batched
from plainfit.logs import log
from plainfit.models import inference
from plainfit.models.models import Classifier
from plainfit.names import JOINER
from plainfit.options.options import Config, updated
from plainfit.runs import run_folder, run_report, run_state, run_table
from plainfit.runs.ending import inspection_in_words
from plainfit.runs.run_state import Run
from plainfit.scores import answers, label_kinds
from plainfit.scores.label_kinds import AnyScores
from plainfit.scores.metrics import TEMPERATURES, interval_of
from plainfit.splits.splits import Splits
from plainfit.tables.table_cells import csv_bytes, safe_path, safe_text
from plainfit.training.loaders import validation_pixels

HEADER = ["path", "label", "predicted", "probability", "fold"]


class Answers(NamedTuple):
    """Of one fold's model, for the images that it held out. Rows are those of the whole set."""

    rows: np.ndarray  # the readable ones
    logits: torch.Tensor


@dataclass
class SharedFeatures:
    """The folds read parts of one set, whose features are then computed once."""

    whole: Source
    of_whole: Features | None = None

    def __call__(self, backbone: Classifier, source: Source, settings: inference.Settings, cfg: Config) -> Features:
        if self.of_whole is None:  # in float32, since every image validates in some fold
            self.of_whole = features_of(backbone, self.whole, replace(settings, dtype=None), cfg)
        row_of = {name: row for row, name in enumerate(self.whole.names)}
        return self.of_whole.subset([row_of[name] for name in source.names])


def each_fold(run: Run) -> Iterator[tuple[Config, Splits, dict[str, Any] | None]]:
    """The options, the images and the saved state of each fold, whose folder is held meanwhile. A run without
    `fold: all` has none, and nor has a finished one whose folds the user has cleared away."""
    if run.cfg.fold != "all" or (run.is_finished and not ranks.on_rank_0((run.folder / "folds").exists)):
        return
    if not run.progress.step:  # this pins the options and the folds, so that a resume does not choose again
        ranks.on_rank_0(lambda: run_state.save_state(run))
    run.shared_features, whole = SharedFeatures(run.splits.train), run.splits.table
    for fold in range(1, run.cfg.folds + 1):
        folder = run.folder / "folds" / str(fold)
        table = whole.of_fold(fold).without(whole.rows(TEST), "only the last model is tested")
        splits = Splits(table, run.splits.record | run_table.record_of(table), is_fold=True)
        log(f"Fold {fold} of {run.cfg.folds}: {len(splits.train)} + {len(splits.val)} images")
        with run_folder.opened(str(folder)) as saved:
            yield updated(run.cfg, fold=fold, output_dir=str(folder), test_path=None), splits, saved
            ranks.on_rank_0(partial((folder / "checkpoint.prev.pth").unlink, missing_ok=True))  # folds fill a disk


def as_part_of(run: Run, fold: Run) -> Run:
    fold.shared_features = run.shared_features
    fold.progress.processes, fold.progress.lr_processes = run.progress.processes, run.progress.lr_processes
    return fold


def pool(run: Run, folds: list[Answers]) -> None:
    """Gives `run` the scores of all folds together, and their calibration. Call this on every rank."""
    cfg, splits, whole = run.cfg, run.splits, run.splits.train
    fold_of = splits.table.fold[splits.table.rows(TRAIN)]
    temperatures = None if run.splits.has_one_class else TEMPERATURES
    scores = ranks.on_rank_0(lambda: pooled_scores(run.classifier, whole, folds, fold_of, temperatures))
    label_kinds.calibrate(run.classifier, scores)
    run.best_scores = scores
    ranks.on_rank_0(lambda: write_results(run, whole, folds, scores))
    pooled = label_kinds.in_words(scores.headline())
    if splits.has_one_class:
        pooled = inspection_in_words(scores.as_json())
    elif not whole.multi_label:
        pooled += "; 95% interval of top-1 {:.1f} to {:.1f}".format(*interval_of(vars(scores)))
    caveat = run_report.AUTO_SAW_FOLDS if run.progress.by_auto and not run.splits.has_one_class else ""
    caveat += " (agreement with guesses)" if whole.has_only_guesses else ""
    log(f"Pooled over {scores.count} images of {cfg.folds} folds  {pooled}{caveat}")


def answers_of(run: Run, outer: Run) -> Answers:
    classifier = run.classifier
    ranks.share_from_rank_0(classifier.model.buffers())
    pixels = validation_pixels(run)
    held_out = np.flatnonzero(outer.splits.table.fold[outer.splits.table.rows(TRAIN)] == run.cfg.fold)
    settings = inference.default_settings(classifier, run.device, run.cfg.validation_batch_size)
    readable, logits = scoring.outputs_of(classifier, pixels, settings, "Scoring the fold")
    return Answers(held_out[readable], logits)


def pooled_scores(
    classifier: Classifier, whole: Source, folds: list[Answers], fold_of: np.ndarray, temperatures: list[float] | None
) -> AnyScores:
    tally = label_kinds.new_tally(classifier, temperatures)
    pixels = Pixels(whole, classifier.preprocess.evaluation_view)
    for fold in folds:
        for batch in batched(range(len(fold.rows)), 64):
            rows = fold.rows[batch].tolist()
            tally.add(rows, whole.labels[rows], fold.logits[batch], [pixels[row] for row in rows])
    unreadable = np.setdiff1d(np.flatnonzero(fold_of), np.concatenate([fold.rows for fold in folds]))
    tally.skipped |= {whole.names[row]: pixels.why_unreadable(row) for row in unreadable.tolist()}
    scores = label_kinds.combine([tally], whole, classifier.classes)
    scores.exclusions.trained_on = 0 if whole.knows_leaks else None
    return scores


def write_results(run: Run, whole: Source, folds: list[Answers], scores: AnyScores) -> None:
    classifier, rows = run.classifier, {}
    by_fold: list[float | None] = []
    for number, fold in enumerate(folds, 1):
        if not len(fold.rows):
            by_fold.append(None)
            continue
        by_fold.append(label_kinds.quick_score(fold.logits, torch.from_numpy(whole.labels[fold.rows])))
        given = answers.answers(answers.calibrated(fold.logits.numpy(), classifier), classifier)
        for row, (predicted, probability) in zip(fold.rows.tolist(), given, strict=True):
            label = label_kinds.as_text(whole.labels[row], whole.classes)
            rows[row] = [safe_path(whole.names[row]), safe_text(label), *answer_cells(predicted, probability), number]
    metric = label_kinds.main_metric(scores.headline())
    figures = scores.as_json() | {f"{metric}_by_fold": by_fold, "auto_saw_folds": run.progress.by_auto}
    table = csv_bytes([HEADER, *(rows[row] for row in sorted(rows))])
    for name, content in (("folds.csv", table), ("folds.json", json.dumps(figures).encode())):
        if not ((run.folder / name).exists() and run.is_finished):
            write_output(run.folder / name, content)


def answer_cells(predicted: Any, probability: Any) -> list[str]:
    """With several labels an image, both are lists."""
    if isinstance(predicted, str):
        predicted, probability = [predicted], [probability]
    return [safe_text(JOINER.join(predicted)), JOINER.join(f"{p:.6f}" for p in probability)]
