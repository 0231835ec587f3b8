"""Learn from good parts alone: an image is `other` if some patch of it is far from a bank of good patches."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from plainfit.data.cache import Pixels
from plainfit.data.image_set import sample_rows
from plainfit.data.image_table import TEST, TRAIN, VAL
from plainfit.errors import UserError, abbreviate
from plainfit.features import head_fit, unfamiliar
from plainfit.features.scoring import evaluate
from plainfit.job import ranks
from plainfit.job.process import batched
from plainfit.logs import log
from plainfit.models import dinov2, hub, inference
from plainfit.models.backbones import BANK
from plainfit.options.options import DEFAULTS, Config, Stage, changed, keys_of, updated
from plainfit.runs import best_model, run_state
from plainfit.runs.run_state import Run
from plainfit.splits.splits import Splits

FALSE_ALARMS = 0.05
FEWEST_GROUPS, MOST_IMAGES = 5, 200
FENCE = 3  # robust standard deviations above the median, of the scores' logarithms
MOST_FENCED = 0.25  # a larger share of odd images is a second kind of part
TRUSTED_SHARE = 0.8  # of the images, the least odd. Only these give chosen patches, or the choice would favour defects.
CANDIDATE_PATCHES = 4096  # those furthest from the random ones
NEAR_THRESHOLD = 0.9  # of it; a confirmed image must score less, whatever the rounding
ODDEST_SHOWN = 12
ROUNDS, ROUNDING = 3, 1e-4
VIEW = {"img_size": [224], "crop_mode": "squash"}
RECIPE = {"model": BANK.name, "epochs": 1, "freeze_backbone": True, "no_aug": True, "lr": 1e-3}
OF_TRAINING = {*keys_of(Stage.SETUP, Stage.AUGMENTING, Stage.LOOP), "trace_steps"} - {"freeze_bn_stats"}


class Bank(NamedTuple):
    patches: Tensor  # of unit length
    images: Tensor  # which each is from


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
    fenced = [name for name, (is_fenced, _) in run.progress.oddest.items() if is_fenced]
    if run.splits.is_fold:
        return
    if fenced:
        log(
            "Warning: the training images below are so unlike the rest that they may be defective. The report shows "
            "them. If one is good, confirm it with --amend, or the model will reject parts like it."
        )
    for name in fenced:
        log(f"  Left out of the bank: {name}")
    log(in_words(run.progress.history[-1]["train_images"] - len(fenced), run.splits))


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
    groups = sample.group_of[found.rows]
    if (count := len(set(groups))) < FEWEST_GROUPS:
        raise UserError(
            f"this split of {sample.location} leaves {count} different parts to train on, "
            f"and a threshold needs {FEWEST_GROUPS}. Add images. "
            "If each image does show another part, add --group-column none"
        )
    patches, distances, is_fenced = ranks.on_rank_0(lambda: clean_bank(found.tokens, groups, cfg.seed))
    anomaly_scores = scores_of(distances)
    usual, threshold = usual_and_threshold(anomaly_scores[~is_fenced])
    patches, confirmed = with_confirmed(run, patches, usual, threshold)
    set_answers(classifier.model, patches, usual, threshold)
    classifier.kwargs["bank_patches"] = len(patches)
    features = torch.cat([found.whole, torch.from_numpy(anomaly_scores)[:, None]], 1)
    classifier.familiar = unfamiliar.among(features[~is_fenced], groups[~is_fenced])

    model: Any = classifier.model
    names, grid = [sample.names[row] for row in found.rows], model.patch_embed.grid_size
    oddest = [at for at in np.argsort(-anomaly_scores) if names[at] not in confirmed]
    progress.oddest = {
        names[at]: (bool(is_fenced[at]), (distances[at] / threshold).view(grid).tolist())
        for at in oddest[: max(ODDEST_SHOWN, is_fenced.sum())]
    }

    val_pixels = Pixels(run.splits.val, classifier.preprocess.evaluation_view)
    scores = evaluate(classifier, val_pixels, settings) if len(run.splits.val) else None
    progress.step, progress.images_seen = 1, len(found.rows)
    best_model.record_epoch(run, scores, skipped)
    ranks.on_rank_0(lambda: run_state.save_state(run))


def random_patches(tokens: Tensor, count: int, seed: int) -> Bank:
    order = torch.randperm(tokens.shape[0] * tokens.shape[1], generator=torch.Generator().manual_seed(seed))[:count]
    return Bank(functional.normalize(tokens.flatten(0, 1)[order]), order // tokens.shape[1])


def farthest_first(candidates: Tensor, distances: Tensor, most: int, enough: float) -> list[int]:
    """Each one is the farthest from a bank and from the earlier ones, until no distance is over `enough`."""
    chosen: list[int] = []
    while len(chosen) < most and distances.max() > enough:
        chosen.append(int(distances.argmax()))
        distances = torch.minimum(distances, 1 - candidates @ candidates[chosen[-1]])
    return chosen


def with_rare_patches(bank: Bank, tokens: Tensor, images: Tensor) -> Bank:
    """Random patches miss what is rare in good parts, such as an edge. These `images` fill the gaps."""
    distances = torch.cat([dinov2.distances_to(bank.patches, tokens[image]) for image in images])
    distances, places = distances.topk(min(CANDIDATE_PATCHES, len(distances)))
    owners = images[places // tokens.shape[1]]
    candidates = functional.normalize(tokens[owners, places % tokens.shape[1]])
    chosen = farthest_first(candidates, distances, dinov2.BANK_PATCHES // 2, enough=ROUNDING)
    return Bank(torch.cat([bank.patches, candidates[chosen]]), torch.cat([bank.images, owners[chosen]]))


def held_out_distances(bank: Bank, tokens: Tensor, groups: np.ndarray) -> Tensor:
    """Of each image's patches, to the bank without its own group's."""
    group_of_patch = groups[bank.images.numpy()]
    each = (
        dinov2.distances_to(bank.patches[group_of_patch != group], own)
        for own, group in zip(tokens, groups, strict=True)
    )
    return torch.stack(list(each))


def scores_of(distances: Tensor) -> np.ndarray:
    return dinov2.anomaly_score(distances).numpy()


def beyond_fence(anomaly_scores: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """In logarithms, since the scores of good parts have a long upper tail."""
    logs = np.log(anomaly_scores.clip(ROUNDING))
    deviation = 1.4826 * np.median(np.abs(logs - np.median(logs)))
    is_fenced = logs > np.median(logs) + FENCE * deviation + ROUNDING
    return is_fenced & (is_fenced.mean() <= MOST_FENCED and len(set(groups[~is_fenced])) >= FEWEST_GROUPS)


def clean_bank(tokens: Tensor, groups: np.ndarray, seed: int) -> tuple[Tensor, Tensor, np.ndarray]:
    """(its patches, each image's held-out distances, whether the image is so odd that it is left out).
    Good parts are never all good, and a few bad ones would set the threshold."""

    def without(bank: Bank, is_fenced: np.ndarray) -> Bank:
        return Bank(*(column[~is_fenced[bank.images.numpy()]] for column in bank))

    bank = random_patches(tokens, dinov2.BANK_PATCHES // 2, seed)
    anomaly_scores = scores_of(held_out_distances(bank, tokens, groups))
    trusted = torch.from_numpy(np.flatnonzero(anomaly_scores <= np.quantile(anomaly_scores, TRUSTED_SHARE)))
    bank = with_rare_patches(bank, tokens, trusted)
    is_fenced = np.zeros(len(tokens), bool)
    for _ in range(ROUNDS):  # a bad image hides others like it for as long as it is in the bank
        is_fenced = beyond_fence(scores_of(held_out_distances(without(bank, is_fenced), tokens, groups)), groups)
    bank = without(bank, is_fenced)
    return bank.patches, held_out_distances(bank, tokens, groups), is_fenced


def usual_and_threshold(anomaly_scores: np.ndarray) -> tuple[float, float]:
    """A later image exceeds the k-th highest of n with the chance k / (n + 1). Weibull's quantile is made for that."""
    usual, threshold = np.quantile(anomaly_scores, [0.5, 1 - FALSE_ALARMS], method="weibull").clip(ROUNDING)
    return float(usual), float(threshold) + ROUNDING


def with_confirmed(run: Run, patches: Tensor, usual: float, threshold: float) -> tuple[Tensor, set[str]]:
    """Every image that --amend calls good is then answered so. Also returns their names. Call this on every rank."""
    table, train, mended = run.splits.table, run.splits.train, []
    settings = inference.default_settings(run.classifier, run.device, run.cfg.validation_batch_size)
    confirmed, enough = np.flatnonzero(table.is_confirmed[table.rows(TRAIN)]), min(usual, NEAR_THRESHOLD * threshold)
    for rows in batched(confirmed.tolist(), MOST_IMAGES):
        found = head_fit.read_patches(run.classifier, train.subset(np.array(rows)), settings, run.cfg)
        for row, tokens in zip(found.rows, found.tokens, strict=True):
            distances, own = dinov2.distances_to(patches, tokens), functional.normalize(tokens)
            if dinov2.anomaly_score(distances[None]) > NEAR_THRESHOLD * threshold:
                patches = torch.cat([patches, own[farthest_first(own, distances, len(own), enough)]])
                mended.append(train.names[rows[row]])
    if mended:
        log(
            f"The bank has learnt {len(mended)} images of --amend that it would reject, or nearly: {abbreviate(mended)}"
        )
    is_scored_good = np.isin(table.split, [VAL, TEST]) & [own == (train.classes[0],) for own in table.label]
    if (scored := table.path[table.is_confirmed & is_scored_good].tolist()) and not run.splits.is_fold:
        log(
            f"Warning: the bank cannot learn these images of --amend, since they are kept for a score: "
            f"{abbreviate(scored)}. With --val-fraction 0, none is held out."
        )
    return ranks.on_rank_0(lambda: patches), {train.names[row] for row in confirmed.tolist()}


@torch.no_grad()
def set_answers(model: Any, patches: Tensor, usual: float, threshold: float) -> None:
    """`other` gets the probability 50% at the threshold, and FALSE_ALARMS at the usual anomaly score of a good part."""
    slope = math.log(1 / FALSE_ALARMS - 1) / max(threshold - usual, 1e-3)
    model.bank = nn.Buffer(patches.to(model.bank.device))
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
