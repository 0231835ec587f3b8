"""Judge each epoch of a run, and keep the best model as best.pth."""

import math
from typing import Any

import torch

from plainfit.data.checks import refuse_if_many_are_lost
from plainfit.errors import UserError
from plainfit.features import unfamiliar
from plainfit.features.extraction import training_features_dtype
from plainfit.features.prediction import evaluate_set
from plainfit.files import remove_output
from plainfit.job import ranks
from plainfit.logs import log
from plainfit.migration import old_checkpoints
from plainfit.models import checkpoint, inference
from plainfit.models.models import Classifier, optimized
from plainfit.options.options import Config
from plainfit.runs.run_folder import best_on_disk
from plainfit.runs.run_state import Progress, Run, model_record, refuse_if_not_finite
from plainfit.scores import label_kinds
from plainfit.scores.label_kinds import AnyScores
from plainfit.splits.splits import Splits

MISTAKE_LOSS = 3  # about what one wrong answer adds to the summed loss
# What --unfamiliar needs may cost this share of a run's arithmetic, but is never measured on fewer images than these.
FAMILIAR_SHARE, FEWEST_FAMILIAR = 0.03, 100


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
        peak = max([candidate["top1"], *(line["test_top1"] for line in history_from_head_fit(progress))])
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
        ranks.on_rank_0(lambda: save_best(run, scores))


def save_best(run: Run, scores: AnyScores | None) -> None:
    assert run.progress.best is not None
    epoch, step = run.progress.best["epoch"], run.progress.step
    figures = figures_to_choose_by(run.cfg, scores, epoch)
    content = model_record(run, epoch) | {"scores": figures}
    content |= {"familiar": run.classifier.familiar} if run.classifier.familiar else {}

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
    offer_as_best(run, scores, epoch=0)
    log(f"Head fit  {label_kinds.in_words(run.progress.head_fit)}  (saved as best.pth)")


def record_epoch(run: Run, scores: AnyScores | None, skipped_here: dict[str, str]) -> None:
    """Judge the epoch, add it to the history, and move on to the next."""
    progress = run.progress
    if not progress.images_seen:
        raise UserError(f"no training image in {run.splits.train.location} could be read")
    headline, skipped_in_validation = (scores.headline(), scores.skipped) if scores else ({}, {})
    for name in skipped_in_validation.keys() - progress.skipped.keys():
        log(f"Skipped {name}: {skipped_in_validation[name]}")
    for skipped in [*ranks.gather(skipped_here), skipped_in_validation]:
        progress.skipped |= skipped
    if progress.epoch == 1 and progress.skipped:  # with find_copies false, this shows only now
        lost = {
            row: progress.skipped[name] for row, name in enumerate(run.splits.train.names) if name in progress.skipped
        }
        ranks.on_rank_0(lambda: refuse_if_many_are_lost(run.splits.train, lost, run.folder / "unreadable.csv"))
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
    if scores and (as_given := scores.exclusions.other_figures.get("as_given")):
        line[f"test_{metric}_as_given"] = as_given[metric]
    if progress.epoch == 1 and progress.head_fit:
        line[f"head_fit_{metric}"] = progress.head_fit[metric]
    progress.history.append(line)
    progress.epoch += 1
    progress.position, progress.loss_sum, progress.images_seen = 0, 0.0, 0


def history_from_head_fit(progress: Progress) -> list[dict[str, Any]]:
    if progress.head_fit is None:
        return progress.history
    epoch_0 = {"epoch": 0} | {f"test_{name}": value for name, value in progress.head_fit.items()}
    return [epoch_0, *progress.history]


def origin(epoch: int) -> str:
    return f"epoch {epoch}" if epoch else "the head fit"


def unscored(run: Run) -> str:
    return "not scored" if run.classifier.usual_temperature else "neither scored nor calibrated"


def load_best(cfg: Config, device: torch.device) -> tuple[Classifier, inference.Settings]:
    """best.pth as it is on the disk, ready to be scored. Call this on every rank."""
    best = ranks.on_rank_0(lambda: checkpoint.read(cfg.output_dir))
    classifier = optimized(checkpoint.restore(best, cfg.output_dir), device)
    return classifier, inference.default_settings(classifier, device, cfg.validation_batch_size)


def score_best_on_test(cfg: Config, splits: Splits, device: torch.device) -> AnyScores:
    assert splits.test is not None
    classifier, settings = load_best(cfg, device)
    return evaluate_set(classifier, splits.test, settings, cache_dir=cfg.cache_dir)


def add_familiar(run: Run) -> None:
    """Store what --unfamiliar needs. Call this on every rank, once the run is finished."""
    with ranks.best_effort("storing what --unfamiliar needs"):
        best = ranks.on_rank_0(lambda: checkpoint.read(run.folder))
        if "familiar" in best or old_checkpoints.is_left_as_it_is(best):
            return
        passes = sum(line["train_images"] for line in run.progress.history) * (1 if run.cfg.freeze_backbone else 3)
        images = min(unfamiliar.MOST_IMAGES, max(FEWEST_FAMILIAR, round(FAMILIAR_SHARE * passes)))
        classifier = checkpoint.restore(best, run.folder)
        dtype = training_features_dtype(run.cfg, run.device)
        best["familiar"] = unfamiliar.measure(classifier, run.splits, images, run.device, run.cfg, dtype)
        ranks.on_rank_0(lambda: checkpoint.save(best, run.folder / "best.pth"))
