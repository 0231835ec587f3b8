"""Learn from good parts alone: an image is `other` if some patch of it is far from a bank of good patches."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from plainfit.data.cache import Pixels
from plainfit.data.image_set import sample_rows
from plainfit.errors import UserError, abbreviate
from plainfit.features import head_fit, unfamiliar
from plainfit.features.scoring import evaluate
from plainfit.job import ranks
from plainfit.logs import log
from plainfit.models import dinov2, hub, inference
from plainfit.models.backbones import BANK
from plainfit.options.options import DEFAULTS, Config, Stage, changed, keys_of, updated
from plainfit.runs import best_model, run_state
from plainfit.runs.run_state import Run
from plainfit.splits.splits import Splits

FALSE_ALARMS = 0.05
FEWEST_GROUPS, MOST_IMAGES = 5, 200
VIEW = {"img_size": [224], "crop_mode": "squash"}
RECIPE = {"model": BANK.name, "epochs": 1, "freeze_backbone": True, "no_aug": True, "lr": 1e-3}
OF_TRAINING = {*keys_of(Stage.SETUP, Stage.AUGMENTING, Stage.LOOP), "trace_steps"} - {"freeze_bn_stats"}


def is_allowed(cfg: Config) -> bool:
    return cfg.model in ("auto", BANK.name)  # a run's config.yaml has the second


def with_recipe(cfg: Config) -> Config:
    given = changed(cfg)
    if idle := sorted(key for key in given.keys() & OF_TRAINING if given[key] != RECIPE.get(key)):
        log(f"Note: with one class no weights are trained, so these have no effect: {abbreviate(idle)}")
    hub.announce_downloads([BANK.name])
    unused = {key: DEFAULTS[key] for key in OF_TRAINING}
    return updated(cfg, **unused | RECIPE | {key: getattr(cfg, key) or value for key, value in VIEW.items()})


def in_place_of_fit(run: Run, own_transform: Callable, begin_epoch: Callable) -> Callable[[Run], None]:
    if own_transform(run.cfg) or begin_epoch(run, 1):
        log("Note: with one class no weights are trained, so own_transform and begin_epoch have no effect")
    return fit


def fit(run: Run) -> None:
    """The run has one epoch, which fills the bank. Call this on every rank."""
    if not run.is_finished:
        fill_bank(run)
    if not run.splits.is_fold:
        log(in_words(run.progress.history[-1]["train_images"], run.splits))


def fill_bank(run: Run) -> None:
    cfg, classifier, progress = run.cfg, run.classifier, run.progress
    sample = run.splits.train.subset(sample_rows(run.splits.train, MOST_IMAGES, cfg.seed))
    settings = inference.default_settings(classifier, run.device, cfg.validation_batch_size)
    found = head_fit.read_patches(classifier, sample, settings, cfg)  # in float32, as the model will be used
    pixels = Pixels(sample, classifier.preprocess.evaluation_view)
    skipped = {
        sample.names[row]: pixels.why_unreadable(row)
        for row in np.setdiff1d(np.arange(len(sample)), found.rows).tolist()
    }
    for name, reason in skipped.items():
        log(f"Skipped {name}: {reason}")
    if len(sample) < len(run.splits.train):
        log(f"The bank is drawn from {len(sample)} of the {len(run.splits.train)} training images. More add little.")
    groups = found.rows if sample.groups is None else sample.groups[found.rows]
    if (count := len(set(groups))) < FEWEST_GROUPS:
        raise UserError(
            f"this split of {sample.location} leaves {count} different parts to train on, "
            f"and a threshold needs {FEWEST_GROUPS}. Add images. "
            "If each image does show another part, add --group-column none"
        )
    bank, anomaly_scores = ranks.on_rank_0(
        lambda: bank_and_anomaly_scores(found.tokens, torch.from_numpy(groups), cfg.seed)
    )
    set_answers(classifier.model, bank, anomaly_scores)
    classifier.familiar = unfamiliar.among(torch.cat([found.whole, anomaly_scores[:, None]], 1), groups)

    val_pixels = Pixels(run.splits.val, classifier.preprocess.evaluation_view)
    scores = evaluate(classifier, val_pixels, settings) if len(run.splits.val) else None
    progress.step, progress.images_seen = 1, len(found.rows)
    best_model.record_epoch(run, scores, skipped)
    ranks.on_rank_0(lambda: run_state.save_state(run))


def bank_and_anomaly_scores(tokens: Tensor, groups: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    """Random patches do as well as chosen ones. Each image is scored without its own group's patches."""
    order = torch.randperm(tokens.shape[0] * tokens.shape[1], generator=torch.Generator().manual_seed(seed))
    chosen = order[torch.arange(dinov2.BANK_PATCHES) % len(order)]
    images, places = chosen // tokens.shape[1], chosen % tokens.shape[1]
    bank = functional.normalize(tokens[images, places])
    each = (
        dinov2.anomaly_score(own[None], bank[groups[images] != group])
        for own, group in zip(tokens, groups, strict=True)
    )
    return bank, torch.cat(list(each))[:, 0]


@torch.no_grad()
def set_answers(model: Any, bank: Tensor, anomaly_scores: Tensor) -> None:
    """`other` gets the probability 50% at the threshold, and FALSE_ALARMS at the usual anomaly score of a good part."""
    # A later image exceeds the k-th highest of n with the chance k / (n + 1). Weibull's quantile is made for that.
    threshold = float(np.quantile(anomaly_scores.numpy(), 1 - FALSE_ALARMS, method="weibull")) + 1e-4
    slope = math.log(1 / FALSE_ALARMS - 1) / max(threshold - float(anomaly_scores.median()), 1e-3)
    model.bank.copy_(bank)
    model.head.weight.zero_()[1, -1] = slope
    model.head.bias.zero_()[1] = -slope * threshold


def in_words(images: int, splits: Splits) -> str:
    parts = images if splits.train.groups is None else min(images, len(set(splits.train.groups)))
    expected = max(FALSE_ALARMS, 1 / (parts + 1))
    of_parts = f" of {parts} parts" * (parts < images)
    unknown = "It knows nothing yet of how many defects it catches: give some to evaluate.py."
    has_defects = any(part is not None and part.counts()[1] for part in (splits.val, splits.test))
    return (
        f"The threshold is set for about {expected:.0%} false alarms, on {images} good images{of_parts} that were each "
        f"held out of the bank. {'No defect has played a part in that.' if has_defects else unknown}"
    )
