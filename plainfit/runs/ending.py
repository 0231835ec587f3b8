"""How every run ends: the test score, the report, the last lines of the log, and likely causes of a bad score."""

import json
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch

from plainfit.data.image_set import Source, fingerprint
from plainfit.errors import UnreadableImage, quoted
from plainfit.files import write_output
from plainfit.imaging.images import decode
from plainfit.job import ranks
from plainfit.job.process import BEGAN
from plainfit.logs import log
from plainfit.models import checkpoint
from plainfit.models.backbones import BACKBONES, traits_of
from plainfit.options.options import DEFAULTS, Config
from plainfit.pages.report import inspection_cards
from plainfit.runs import best_model, run_state
from plainfit.runs.best_model import history_from_head_fit, origin, unscored
from plainfit.runs.run_folder import earlier_result
from plainfit.runs.run_report import Outcome, outcome_of, write_final_report
from plainfit.runs.run_state import Progress, Run
from plainfit.scores import label_kinds
from plainfit.scores.exclusions import exclusions_in_words
from plainfit.scores.label_kinds import AnyScores
from plainfit.scores.metrics import Scores
from plainfit.splits.splits import Splits

COLLAPSE_POINTS = 10
FEW_FOR_DEFAULT = 5000  # images


def finish(outcome: Outcome) -> None:
    """The ending of any run whose best.pth is final. Call this on every rank."""
    test_scores = None if outcome.splits.test is None else score_test_set(outcome.cfg, outcome.splits, outcome.device)
    write_final_report(outcome, test_scores)


def finish_training(run: Run, splits: Splits) -> None:
    """The same, for a run that has trained."""
    ranks.on_rank_0(lambda: run_state.write_epoch_log(run.folder, run.progress))
    best_model.add_familiar(run)
    finish(outcome_of(run))
    log_outcome(run, len(splits.val.counted()))
    if run.best_scores and run.best_scores.exclusions.other_figures:
        log(f"Validation: {exclusions_in_words(run.best_scores.as_json())}")
    if not splits.has_one_class:
        warn_if_nothing_was_learnt(run.cfg, splits.train, run.best_scores)
    caveat = " Its score measures agreement with guesses." if len(splits.val) and splits.val.has_only_guesses else ""
    log(f"{describe_best(run)}.{caveat} Total time {timedelta(seconds=round(time.monotonic() - BEGAN))}.")
    cfg = run.cfg
    is_default = cfg.model == DEFAULTS["model"] and cfg.pretrained and not (cfg.init_checkpoint or run.progress.by_auto)
    if is_default and "model" not in getattr(cfg, "typed", ()) and len(splits.train) <= FEW_FOR_DEFAULT:
        log("On a set this small, --model auto is often much better. Try it with another --output-dir.")
    log(f"See {run.folder / 'report.html'}. To label new images: python predict.py {quoted(run.folder)} FOLDER")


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
    score = f"{label_kinds.in_words({metric: result[metric]})} of"
    score = f"{inspection_in_words(result)}, on" if "good_class" in result else score
    title = "Training score" if result.get("training_score") else "Test set"
    log(f"{title}  {score} {result['count']} images, {len(result['skipped'])} skipped: {path}")
    if words := exclusions_in_words(result):
        log(words)
    return scores


def inspection_in_words(result: dict) -> str:
    return ", ".join(f"{title.lower()}: {figure}" for title, figure, _ in inspection_cards(result)[:2])


def describe_best(run: Run) -> str:
    best, metric, path = run.progress.best, run.cfg.eval_metric, run.folder / "best.pth"
    assert best is not None
    if run.splits.has_one_class:
        checked = run.best_scores and f". Validation: {inspection_in_words(run.best_scores.as_json())}"
        return f"The model is in {path}{checked or ''}"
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
    return f"another model scored {peak:.2f}%, but so small a lead may be chance, and this one is steadier"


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


# When a run has scored badly, name the likely causes.


INSPECTED_IMAGES = 32
NEAR_CHANCE = 0.2  # of the way from guessing to 100%
MIXED_UP_SHARE, FEWEST_MIXED_UP = 0.35, 12  # of two classes' images together; chance would give half


def warn_if_nothing_was_learnt(cfg: Config, train: Source, scores: AnyScores | None) -> None:
    """If the score is near chance, or two classes are hardly told apart, this names the likely causes."""
    if not isinstance(scores, Scores) or scores.baseline_top1 == 100:
        return
    share, pair = most_mixed_up(scores)
    names = " and ".join(f"'{scores.classes[label]}'" for label in pair)
    if scores.top1 - scores.baseline_top1 <= NEAR_CHANCE * (100 - scores.baseline_top1):
        finding = f"{scores.top1:.0f}% is near the {scores.baseline_top1:.0f}% of guessing"
    elif share >= MIXED_UP_SHARE:
        finding = f"the model hardly tells {names} apart"
    else:
        return
    flips = [(option, axis) for option, axis in (("hflip", 1), ("vflip", 0)) if getattr(cfg, option) and not cfg.no_aug]
    for option, axis in flips:
        if pair and are_mirrored(train, pair, axis):
            return log(
                f"Warning: {finding}. {names} are mirror images, and a flip turns each into the other: add --{option} 0"
            )
    causes = [f"a flip may change an image's class (--{option} 0)" for option, _ in flips]
    if cfg.crop_mode == "center" or not cfg.no_aug:
        causes.append("a crop may cut off what matters (--crop-mode squash --scale 0.9 1; look with --preview)")
    causes.append("the folders or the column may not be the classes (--label-pattern, --label-column; see audit.py)")
    causes.append("training may be too short (--epochs), or the detail too small (--img-size)")
    log(f"Warning: {finding}. Likely causes: {'; '.join(causes)}.")


def most_mixed_up(scores: Scores) -> tuple[float, tuple[int, ...]]:
    """The two classes whose images are most often taken for the other, and how often."""
    supports = [row["support"] for row in scores.per_class.values()]
    shares = [
        ((count + scores.pairs[other, one]) / (supports[one] + supports[other]), (one, other))
        for (one, other), count in scores.pairs.items()
        if one != other and supports[one] + supports[other] >= FEWEST_MIXED_UP
    ]
    return max(shares, default=(0.0, ()))


def are_mirrored(train: Source, pair: tuple[int, ...], axis: int) -> bool:
    """Then a flip turns the difference between the two classes' mean images into its opposite."""
    means = []
    for label in pair:
        thumbnails = [np.zeros((16, 16))]
        for row in np.flatnonzero(train.labels == label)[: 2 * INSPECTED_IMAGES].tolist():
            with suppress(UnreadableImage):
                grey = np.asarray(decode(train.read(row), shortest_side=32).convert("L").resize((16, 16)), float)
                thumbnails.append(grey - grey.mean())
        means.append(np.mean(thumbnails, axis=0))
    difference = means[0] - means[1]
    return bool(np.sum(difference * np.flip(difference, axis)) < -0.6 * np.sum(difference**2))
