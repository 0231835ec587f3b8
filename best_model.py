"""Judge each epoch of a run, keep the best model as best.pth, and say why it won."""

import math
from typing import Any

import checkpoint
import label_kinds
import runtime
from config import Config
from errors import UserError, loss_of_images
from files import remove_output
from label_kinds import AnyScores
from run_folder import Progress, Run, best_on_disk, model_record, refuse_if_not_finite
from runtime import log
from scoring import log_honest_scores
from splits import Splits

MISTAKE_LOSS = 3  # about what one wrong answer adds to the summed loss


def ranking_key(cfg: Config, scores: dict[str, Any]) -> tuple[float, float]:
    """Larger is better. Small validation sets often tie, and the loss then decides."""
    sign = -1 if cfg.eval_metric.endswith("loss") else 1
    return sign * scores[cfg.eval_metric], -scores["loss"]


def figures_to_choose_by(cfg: Config, scores: AnyScores | None, epoch: int) -> dict[str, Any]:
    """The figures by which a model may be chosen.

    steady_loss is the loss at the model's own temperature, since label smoothing alone raises the plain one.
    The luckiest of many early epochs is seldom the best. So it adds what chance can do to a loss on so few images,
    times the share of the run that is still to come.
    """
    if scores is None:
        return {}
    if cfg.eval_metric != "steady_loss":
        return scores.headline()
    loss = getattr(scores, "calibrated_loss", scores.loss)
    one_mistake = MISTAKE_LOSS / scores.count
    by_chance = one_mistake * math.sqrt(loss / one_mistake + 1)  # a count of mistakes varies by its root
    return scores.headline() | {"steady_loss": loss + by_chance * (1 - epoch / cfg.epochs)}


def is_clearly_worse(top1: float, other_top1: float, images: int) -> bool:
    """Whether it makes more mistakes than chance would explain."""
    mistakes, other_mistakes = ((100 - score) * images / 100 for score in (top1, other_top1))
    return mistakes - other_mistakes > math.sqrt(mistakes + other_mistakes) + 1e-6


def replaces_best(cfg: Config, progress: Progress, candidate: dict[str, Any], images: int) -> bool:
    """With steady_loss, the best model is also never clearly less accurate than any that the run has had."""
    assert progress.best is not None
    if cfg.eval_metric == "steady_loss" and "top1" in candidate:
        peak = max(candidate["top1"], progress.head_fit_top1 or 0, *(line["test_top1"] for line in progress.history))
        if is_clearly_worse(candidate["top1"], peak, images):
            return False
        if is_clearly_worse(progress.best["top1"], peak, images):
            return True
    return ranking_key(cfg, candidate) > ranking_key(cfg, progress.best)


def offer_as_best(run: Run, scores: AnyScores | None, epoch: int) -> None:
    """Without scores, the latest model counts as the best."""
    progress, candidate = run.progress, {"epoch": epoch, **figures_to_choose_by(run.cfg, scores, epoch)}
    if progress.best is None or scores is None or replaces_best(run.cfg, progress, candidate, scores.count):
        progress.best = candidate
        run.best_scores = scores or run.best_scores  # with fold: all, those of the folds stand for the last model
        runtime.on_rank_0(lambda: save_best(run, scores))


def save_best(run: Run, scores: AnyScores | None) -> None:
    assert run.progress.best is not None
    epoch, step = run.progress.best["epoch"], run.progress.step
    figures = figures_to_choose_by(run.cfg, scores, epoch)
    content = model_record(run, epoch) | {"scores": figures}

    def write() -> None:
        refuse_if_not_finite(content["model"], step)
        on_disk = best_on_disk(run)  # after a kill or a fallback, it can be ahead of the checkpoint that was resumed
        is_ahead = on_disk is not None and on_disk["epoch"] >= epoch
        if on_disk and is_ahead and figures and ranking_key(run.cfg, on_disk) > ranking_key(run.cfg, figures):
            return
        remove_output(run.folder / "test.json")  # those are another model's
        checkpoint.save(content, run.folder / "best.pth")

    run.writer.submit(write)


def record_head_fit(run: Run, scores: AnyScores) -> None:
    run.progress.head_fit = scores.headline()
    run.progress.head_fit_top1 = run.progress.head_fit.get("top1")
    offer_as_best(run, scores, epoch=0)
    log(f"Head fit  {label_kinds.in_words(run.progress.head_fit)}  (saved as best.pth)")


def record_epoch(run: Run, splits: Splits, scores: AnyScores | None, skipped_here: dict[str, str]) -> None:
    """Judge the epoch, add it to the history, and move on to the next."""
    progress = run.progress
    if not progress.images_seen:
        raise UserError(f"no training image in {splits.train.location} could be read")
    headline, skipped_in_validation = (scores.headline(), scores.skipped) if scores else ({}, {})
    for name in skipped_in_validation.keys() - progress.skipped.keys():
        log(f"Skipped {name}: {skipped_in_validation[name]}")
    for skipped in [*runtime.gather(skipped_here), skipped_in_validation]:
        progress.skipped |= skipped
    offer_as_best(run, scores, progress.epoch)
    assert progress.best is not None
    metric = label_kinds.main_metric(progress.best)
    line = {
        "epoch": progress.epoch,
        "n_parameters": run.parameter_count,
        "train_lr": progress.lr,
        "train_loss": progress.loss_sum / progress.images_seen,
        "train_images": progress.images_seen,
        **{f"test_{name}": value for name, value in headline.items()},
        "best_epoch": progress.best["epoch"],
        f"best_{metric}": progress.best.get(metric),
    }
    head_fit = (progress.head_fit or {}).get(metric, progress.head_fit_top1)
    if progress.epoch == 1 and head_fit is not None:
        line[f"head_fit_{metric}"] = head_fit
    progress.history.append(line)
    progress.epoch += 1
    progress.position, progress.loss_sum, progress.images_seen = 0, 0.0, 0


def history_from_head_fit(progress: Progress) -> list[dict[str, Any]]:
    head_fit = progress.head_fit
    if head_fit is None and progress.head_fit_top1 is not None:  # all that format 1 kept
        head_fit = {"top1": progress.head_fit_top1}
    if head_fit is None:
        return progress.history
    epoch_0 = {"epoch": 0} | {f"test_{name}": value for name, value in head_fit.items()}
    return [epoch_0, *progress.history]


def origin(epoch: int) -> str:
    return f"epoch {epoch}" if epoch else "the head fit"


def unscored(run: Run) -> str:
    return "not scored" if run.classifier.usual_temperature else "neither scored nor calibrated"


def describe_best(run: Run) -> str:
    best, metric, path = run.progress.best, run.cfg.eval_metric, run.folder / "best.pth"
    assert best is not None
    if run.cfg.fold == "all":
        return f"The model that trained on all images is in {path}, calibrated on the folds"
    if metric not in best:
        return f"The last epoch's model is in {path}. It is {unscored(run)}, as val_fraction is 0"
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


def log_outcome(run: Run, splits: Splits) -> None:
    cfg, progress = run.cfg, run.progress
    if len(progress.history) < cfg.epochs:
        log(f"Stopped early: no better model in {cfg.patience} epochs")
    if progress.best and progress.best["epoch"] == 0 and not (progress.by_auto and cfg.freeze_backbone):
        next_try = "--model auto, with another --output-dir"
        if progress.by_auto or "dinov2" in cfg.model:
            next_try = "more images, a larger --img-size, or audit.py to find wrong labels"
        how = "loss, at an accuracy as good" if cfg.eval_metric == "steady_loss" else cfg.eval_metric
        log(f"No epoch beat the head fit in {how}, so that is kept. Next, try {next_try}.")
    if progress.best and (reason := why_lower_score_won(cfg, progress)):
        log(f"best.pth is from {origin(progress.best['epoch'])}: {reason}")
    if scores := run.best_scores:
        log_honest_scores("validation", scores.count, scores.without_leaks, scores.without_trained_on)
    if warning := loss_of_images(progress.skipped, len(splits.train) + len(splits.val)):
        log(warning)
