"""--folds K --fold all: score every image with a model that did not train on it, and pool those scores.

Each fold is an ordinary run, in folds/<number> of the run folder. Its last epoch is what counts: choosing an epoch
by the fold's own images would flatter the score, and the last model, which has no validation, cannot do so either.
"""

import json
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import torch

from plainfit import ranks
from plainfit.data.cache import Pixels
from plainfit.data.image_set import Source
from plainfit.data.image_table import TEST, TRAIN
from plainfit.features import scoring
from plainfit.features.reader import FeatureReader
from plainfit.files import write_output
from plainfit.logs import log
from plainfit.models import inference
from plainfit.models.models import Classifier
from plainfit.names import JOINER
from plainfit.options import updated
from plainfit.scores import answers, label_kinds
from plainfit.scores.label_kinds import AnyScores
from plainfit.scores.metrics import TEMPERATURES, interval
from plainfit.splits.splits import Splits
from plainfit.tables.writing import csv_bytes, safe_path, safe_text
from plainfit.threads import batched
from plainfit.training import run_folder, run_report, run_table, saving
from plainfit.training.loaders import open_inputs
from plainfit.training.run_state import Run, is_finished

OpenRun = Callable[..., AbstractContextManager[tuple[Run, Splits, bool]]]  # train.py's opened_run
Fit = Callable[[Run, Splits, bool], None]  # and its fit
HEADER = ["path", "label", "predicted", "probability", "fold"]


class Answers(NamedTuple):
    """Of one fold's model, for the images that it held out. Rows are those of the whole set."""

    rows: np.ndarray  # the readable ones
    logits: torch.Tensor


def cross_validate(run: Run, splits: Splits, open_run: OpenRun, fit: Fit) -> None:
    """Runs or resumes every fold, and gives `run` the pooled scores and their calibration. Call this on every rank."""
    cfg, whole = run.cfg, splits.train
    if is_finished(cfg, run.progress) and not ranks.on_rank_0((run.folder / "folds").exists):
        return  # the user has cleared the folds away, and their scores stand
    if not run.progress.step:  # this pins the options and the folds, so that a resume does not choose again
        ranks.on_rank_0(lambda: saving.save_state(run))
    run.feature_reader = FeatureReader(cfg, whole=splits.train)
    fold_of = splits.table.fold[splits.table.rows(TRAIN)]
    folds = [
        run_fold(run, splits, fold, np.flatnonzero(fold_of == fold), open_run, fit) for fold in range(1, cfg.folds + 1)
    ]

    temperatures = None if splits.has_one_class else TEMPERATURES
    scores = ranks.on_rank_0(lambda: pooled_scores(run.classifier, whole, folds, fold_of, temperatures))
    label_kinds.calibrate(run.classifier, scores)
    run.best_scores = scores
    ranks.on_rank_0(lambda: write_results(run, whole, folds, scores))
    pooled = label_kinds.in_words(scores.headline())
    if not whole.multi_label:
        pooled += "; 95% interval of top-1 {:.1f} to {:.1f}".format(*interval(scores.headline()["top1"], scores.count))
    caveat = run_report.AUTO_SAW_FOLDS if run.progress.by_auto and not splits.has_one_class else ""
    caveat += " (agreement with guesses)" if whole.has_only_guesses else ""
    log(f"Pooled over {scores.count} images of {cfg.folds} folds  {pooled}{caveat}")


def run_fold(outer: Run, whole: Splits, fold: int, held_out: np.ndarray, open_run: OpenRun, fit: Fit) -> Answers:
    folder = outer.folder / "folds" / str(fold)
    cfg = updated(outer.cfg, fold=fold, output_dir=str(folder), test_path=None)
    table = whole.table.of_fold(fold).without(whole.table.rows(TEST), "only the last model is tested")
    splits = Splits(table, whole.record | run_table.record_of(table))
    log(f"Fold {fold} of {cfg.folds}: {len(splits.train)} + {len(splits.val)} images")
    with open_run(cfg, outer.device, splits) as (run, _, new_head):
        run.feature_reader = outer.feature_reader
        run_folder.begin(run, splits)
        fit(run, splits, new_head)
        ranks.on_rank_0(lambda: (folder / "checkpoint.prev.pth").unlink(missing_ok=True))  # folds fill a disk
    return answers_of(run, splits, held_out)


def answers_of(run: Run, splits: Splits, held_out: np.ndarray) -> Answers:
    classifier = run.classifier
    ranks.share_from_rank_0(classifier.model.buffers())
    _, pixels = open_inputs(run, splits.train, splits.val)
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
    scores.novelty.trained_on = 0 if whole.knows_leaks else None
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
        if not ((run.folder / name).exists() and is_finished(run.cfg, run.progress)):
            write_output(run.folder / name, content)


def answer_cells(predicted: Any, probability: Any) -> list[str]:
    """With several labels an image, both are lists."""
    if isinstance(predicted, str):
        predicted, probability = [predicted], [probability]
    return [safe_text(JOINER.join(predicted)), JOINER.join(f"{p:.6f}" for p in probability)]
