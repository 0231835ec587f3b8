"""How every run ends: the test score, the report, and the last lines of the log."""

import json
import time
from datetime import timedelta
from pathlib import Path

import torch

from plainfit import ranks
from plainfit.data.image_set import fingerprint
from plainfit.files import write_output
from plainfit.job import BEGAN
from plainfit.logs import log
from plainfit.models import checkpoint
from plainfit.models.backbones import BACKBONES, traits_of
from plainfit.options import Config
from plainfit.scores import label_kinds
from plainfit.scores.label_kinds import AnyScores
from plainfit.scores.novelty import exclusions_in_words
from plainfit.splits.splits import Splits
from plainfit.training import best_model, diagnoses, saving
from plainfit.training.best_model import history_from_head_fit, origin, unscored
from plainfit.training.run_folder import earlier_result
from plainfit.training.run_report import Outcome, outcome_of, write_final_report
from plainfit.training.run_state import Progress, Run

COLLAPSE_POINTS = 10


def finish(outcome: Outcome) -> None:
    """The ending of any run whose best.pth is final. Call this on every rank."""
    test_scores = None if outcome.splits.test is None else score_test_set(outcome.cfg, outcome.splits, outcome.device)
    write_final_report(outcome, test_scores)


def finish_training(run: Run) -> None:
    """The same, for a run that has trained."""
    ranks.on_rank_0(lambda: saving.write_epoch_log(run.folder, run.progress))
    best_model.add_familiar(run)
    finish(outcome_of(run))
    log_outcome(run, len(run.splits.val.counted()))
    if run.best_scores and run.best_scores.exclusions.other_figures:
        log(f"Validation: {exclusions_in_words(run.best_scores.as_json())}")
    if not run.splits.has_one_class:
        diagnoses.warn_if_nothing_was_learnt(run.cfg, run.splits.train, run.best_scores)
    caveat = (
        " Its score measures agreement with guesses." if len(run.splits.val) and run.splits.val.has_only_guesses else ""
    )
    log(f"{describe_best(run)}.{caveat} Total time {timedelta(seconds=round(time.monotonic() - BEGAN))}.")


def score_test_set(cfg: Config, splits: Splits, device: torch.device) -> AnyScores | None:
    """Once for each best model, and never for choosing it. Returns None if that was done before."""
    assert splits.test is not None
    path = Path(cfg.output_dir, "test.json")
    epoch = ranks.on_rank_0(lambda: checkpoint.read(cfg.output_dir)["epoch"])
    about = {"epoch": epoch, "data": fingerprint(splits.test)}
    result, scores = ranks.on_rank_0(lambda: earlier_result(path)), None
    if not about.items() <= result.items():
        scores = best_model.score_best_on_test(cfg, splits, device)
        result = about | scores.as_json()
        result["leaks"] = [name for name in splits.test.names if name in scores.exclusions.left_out]
        ranks.on_rank_0(lambda: write_output(path, json.dumps(result).encode()))
    metric = label_kinds.main_metric(result)
    score = label_kinds.in_words({metric: result[metric]})
    title = "Training score" if result.get("training_score") else "Test set"
    log(f"{title}  {score} of {result['count']} images, {len(result['skipped'])} skipped: {path}")
    if words := exclusions_in_words(result):
        log(words)
    return scores


def describe_best(run: Run) -> str:
    best, metric, path = run.progress.best, run.cfg.eval_metric, run.folder / "best.pth"
    assert best is not None
    if run.splits.has_one_class:
        right = (
            f", and is right on {best['top1']:.1f}% of {len(run.splits.val.counted())} validation images"
            if "top1" in best
            else ""
        )
        return f"The model is in {path}{right}"
    if run.cfg.fold == "all":
        return f"The model that trained on all images is in {path}, calibrated on the folds"
    if metric not in best:
        return f"The last epoch's model is in {path}. It is {unscored(run)}, as no image validates"
    main_metric = label_kinds.main_metric(best)
    accuracy = label_kinds.in_words({main_metric: best[main_metric]})
    if metric == "steady_loss":
        return f"The model from {origin(best['epoch'])} ({accuracy}), chosen by steady_loss, is in {path}"
    score = f"{best[metric]:.4f} ({accuracy})" if metric == "loss" else f"{best[metric]:.2f}%"
    return f"Best {metric} {score}, from {origin(best['epoch'])}, is in {path}"


def why_lower_score_won(cfg: Config, progress: Progress) -> str | None:
    assert progress.best is not None
    metric = label_kinds.main_metric(progress.best)
    peak = max(line.get(f"test_{metric}") or 0 for line in history_from_head_fit(progress))
    if peak <= progress.best.get(metric, peak):
        return None
    if cfg.eval_metric != "steady_loss":
        return f"another model scored {peak:.2f}%, but eval_metric is {cfg.eval_metric}"
    return f"another model scored {peak:.2f}%, but so small a lead may be chance, and this one's loss is as low"


def collapse_in_words(run: Run, images: int) -> str | None:
    """If fine-tuning has ended far below the head fit that it began from."""
    progress = run.progress
    if not (progress.head_fit and progress.history):
        return None
    metric = label_kinds.main_metric(progress.head_fit)
    first, last = progress.head_fit[metric], progress.history[-1][f"test_{metric}"]
    if first - last < COLLAPSE_POINTS or not best_model.is_clearly_worse(last, first, images):
        return None
    return (
        f"Fine-tuning ended at {last:.1f}%, far below the {first:.1f}% of the head fit that it began from. "
        f"Try a lower rate, such as --lr {run.cfg.lr / 10:.2g}, with another --output-dir."
    )


def log_outcome(run: Run, val_images: int) -> None:
    cfg, progress = run.cfg, run.progress
    if len(progress.history) < cfg.epochs:
        log(f"Stopped early: no better model in {cfg.patience} epochs")
    if collapse := collapse_in_words(run, val_images):
        log(collapse)
    elif progress.best and progress.best["epoch"] == 0 and not (progress.by_auto and cfg.freeze_backbone):
        next_try = "--model auto, with another --output-dir"
        if progress.by_auto or traits_of(cfg.model) in BACKBONES:
            next_try = "more images, a larger --img-size, or audit.py to find wrong labels"
        how = "loss, at an accuracy as good" if cfg.eval_metric == "steady_loss" else cfg.eval_metric
        log(f"No epoch beat the head fit in {how}, so that is kept. Next, try {next_try}.")
    if progress.best and (reason := why_lower_score_won(cfg, progress)):
        log(f"best.pth is from {origin(progress.best['epoch'])}: {reason}")
    if progress.skipped:
        log(f"{len(progress.skipped)} images could not be read, and were left out. The report lists them.")
