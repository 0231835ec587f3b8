"""--model auto: compare a few pretrained models on a sample of the training images, and choose a recipe for the best.

Each candidate's frozen features are scored by cross-validated head fits. Validation and test images are never opened.
"""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from timm.models.vision_transformer import global_pool_nlc
from torch import nn

import classifiers
import config
import inference
import label_kinds
import runtime
from cache import Pixels
from config import Config
from errors import UserError
from extras import dinov2
from head_fit import out_of_fold_logits, sample_rows
from images import UnreadableImage, decode
from runtime import log
from sources import Source
from splits import assign_folds

SAMPLE_IMAGES = (300, 1000)  # the least and the most; between them, ten a class
FOLDS = 5
PENALTIES = (1.0, 0.1, 10.0)
POOLS = ("token", "avgmax")  # a transformer's class token, or the mean and maximum of its patches
MOST_EPOCHS, FEWEST_EPOCHS = 10, 3
# Frozen scores do not show what fine-tuning adds, so with 3 epochs in place of 10 a loss must be a quarter lower.
HANDICAP = 0.25
# Fine-tuning adds far more to DINOv2 than to ResNet-18, so that can win only where its head fit leaves little to add.
GOOD_FROZEN_SCORE = 90
TRANSFORMER_RECIPE = {
    **{"lr": 5e-5, "layer_decay": 0.85, "batch_size": 16, "clip_grad": 1.0, "smoothing": 0.1},
    **{"scale": [0.7, 1.0], "aa": "rand-m5-mstd0.5-inc1", "train_interpolation": "bicubic"},
    "ema": True,  # in mid-run the live weights score up to 15 points less than their average
}


class Candidate(NamedTuple):
    model: str
    size: int
    cost: float  # of training on an image, relative to the default model's
    needs_side: int = 0  # smaller images have no detail to gain from it


SMALL, DEFAULT = dinov2.ARCHITECTURE, config.DEFAULTS["model"]
CANDIDATES = [Candidate(SMALL, 126, 1.1), Candidate(SMALL, 224, 3.4, needs_side=168), Candidate(DEFAULT, 224, 1)]
GPU_CANDIDATES = [Candidate(SMALL, 336, 8.5, needs_side=280), Candidate("vit_base_patch14_dinov2.lvd142m", 224, 13)]


class Trial(NamedTuple):
    options: dict[str, Any]
    features: torch.Tensor
    labels: torch.Tensor
    fold_of: np.ndarray
    parameters: int
    score: float = 0.0
    loss: float = math.inf

    @property
    def merit(self) -> float:
        """Lower is better."""
        if self.options["model"] == DEFAULT and self.score < GOOD_FROZEN_SCORE:
            return math.inf
        return self.loss * (MOST_EPOCHS / self.options["epochs"]) ** HANDICAP


class EveryPool(nn.Module):
    """A transformer's features under each of POOLS, side by side, from one pass."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        tokens = self.model.forward_features(inputs)
        return torch.cat([global_pool_nlc(tokens, pool, self.model.num_prefix_tokens) for pool in POOLS], dim=1)


def choose(cfg: Config, train: Source, device: torch.device) -> Config:
    """`cfg` with the winner's options, under those that the user gave. Call this on every rank."""
    given = {key: value for key, value in config.chosen_by_user(cfg).items() if key != "model"}
    sample = train.subset(sample_rows(train, int(np.clip(10 * len(train.classes), *SAMPLE_IMAGES)), cfg.seed))
    side, stretch = usual_shape(sample)
    candidates = CANDIDATES + (GPU_CANDIDATES if device.type == "cuda" else [])
    if "img_size" in given:
        candidates = list({candidate.model: at_size(candidate, given["img_size"]) for candidate in candidates}.values())
    crop_modes = [given["crop_mode"]] if "crop_mode" in given else ["squash", "center"] if stretch > 1.2 else ["squash"]

    log(f"Comparing models by {FOLDS}-fold head fits on {len(sample)} training images")
    metric = "mAP" if cfg.multi_label else "top-1"
    log(f"  {'model':32} {'size':>5} {'crop':7} {'pool':7} parameters epochs {metric:>6}   loss")
    trials: list[Trial] = []
    for candidate in (candidate for candidate in candidates if side >= candidate.needs_side):
        for crop_mode in crop_modes:
            options = recipe(candidate, crop_mode, given, device)
            trials += tried(cfg, options, given, sample, device)
        if trials:  # the first candidate is the cheapest, and settles the crop for the others
            crop_modes = [min(trials, key=lambda trial: trial.merit).options["crop_mode"]]
    if not trials:
        raise UserError(
            "model: auto could try none of its models. Check the connection to huggingface.co, or name one."
        )

    best = min(trials, key=lambda trial: trial.merit)
    if "head_penalty" not in given:
        others = [best._replace(options=best.options | {"head_penalty": penalty}) for penalty in PENALTIES[1:]]
        best = min([best, *(scored(other, train) for other in others)], key=lambda trial: trial.loss)
    log("Chosen: " + ", ".join(f"{key}: {value}" for key, value in best.options.items() if key not in given))
    return config.updated(cfg, **best.options | given)


def usual_shape(sample: Source) -> tuple[float, float]:
    """The median of the images' longer sides, and of that side over the shorter one."""
    sides = [(1, 1)]
    for row in range(0, len(sample), len(sample) // 32 + 1):
        with suppress(UnreadableImage):
            sides.append(decode(sample.read(row), shortest_side=512).size)
    longer, shorter = np.max(sides[1:] or sides, axis=1), np.min(sides[1:] or sides, axis=1)
    return float(np.median(longer)), float(np.median(longer / shorter))


def at_size(candidate: Candidate, img_size: list[int]) -> Candidate:
    return Candidate(candidate.model, img_size[0], candidate.cost * img_size[0] * img_size[-1] / candidate.size**2)


def recipe(candidate: Candidate, crop_mode: str, given: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """On a CPU, the epochs keep the run near the time of the default one."""
    affordable = int(np.clip(MOST_EPOCHS / candidate.cost, FEWEST_EPOCHS, MOST_EPOCHS))
    epochs = MOST_EPOCHS if device.type == "cuda" else affordable
    options: dict[str, Any] = {"model": candidate.model, "img_size": [candidate.size], "crop_mode": crop_mode}
    options |= {"epochs": epochs, "eval_metric": "steady_loss"}
    if candidate.model != DEFAULT:
        options |= TRANSFORMER_RECIPE | {"warmup_epochs": min(1.0, given.get("epochs", epochs) / 4)}
    ruled_out = {"freeze_backbone": ["lr", "layer_decay"], "no_aug": ["aa", "scale", "train_interpolation"]}
    ruled_out |= {"color_jitter": ["aa"], "multi_label": ["smoothing", "eval_metric"], "opt": ["lr"]}
    causes = [cause for cause in ruled_out if given.get(cause) not in (None, config.DEFAULTS[cause])]
    unwanted = [key for cause in causes for key in ruled_out[cause]]
    return {key: value for key, value in options.items() if key not in unwanted}


def tried(
    cfg: Config, options: dict[str, Any], given: dict[str, Any], sample: Source, device: torch.device
) -> list[Trial]:
    """A trial for each way of pooling the model's features; none if the model cannot be had."""
    options = options | {key: value for key, value in given.items() if key in ("img_size", "head_penalty")}
    problem = None
    try:
        classifier = classifiers.for_training(config.updated(cfg, **options), sample.classes)[0]
    except UserError as error:
        problem = str(error).splitlines()[0]
    if problems := [problem for problem in runtime.gather(problem) if problem]:
        log(f"  Skipped {options['model']}: {problems[0]}")
        return []
    is_transformer = hasattr(classifier.model, "num_prefix_tokens")
    backbone = (
        replace(classifier, model=EveryPool(classifier.model)) if is_transformer else inference.backbone_of(classifier)
    )
    assert backbone is not None
    settings = inference.default_settings(classifier, device, cfg.validation_batch_size)
    settings.dtype = runtime.amp_dtype(cfg.amp, device)
    rows, vectors = inference.features_of(backbone, Pixels(sample, classifier.preprocess.evaluation_view), settings)
    if not len(rows):
        raise UserError(f"no training image in {sample.location} could be read")
    labels, groups = sample.labels[rows], None if sample.groups is None else sample.groups[rows]
    fold_of = assign_folds(labels, groups, FOLDS, cfg.seed)
    parameters = sum(weight.numel() for weight in classifier.model.parameters())
    pools = POOLS if is_transformer else ("",)
    trials = []
    for pool, pooled in zip(pools, vectors.chunk(len(pools), dim=1), strict=True):
        # Without fc_norm: false, timm would put a new, untrained norm after the pooling.
        pooling = {"model_kwargs": {"global_pool": pool, "fc_norm": False}} if pool else {}
        trial = scored(Trial(options | pooling, pooled, torch.from_numpy(labels), fold_of, parameters), sample)
        trials.append(trial)
        log(
            f"  {options['model']:32} {options['img_size'][0]:5} {options['crop_mode']:7} {pool:7} {parameters:10,} "
            f"{given.get('epochs', options['epochs']):6} {trial.score:6.1f} {trial.loss:6.3f}"
        )
    return trials


def scored(trial: Trial, source: Source) -> Trial:
    """The loss is taken at its best temperature, so that being sure of itself neither helps nor harms a head."""

    def cross_validate() -> tuple[float, float]:
        classes, penalty = len(source.classes), trial.options.get("head_penalty", PENALTIES[0])
        logits = out_of_fold_logits(trial.features, trial.labels, classes, trial.fold_of, penalty)
        losses = [
            label_kinds.summed_loss(logits * 2 ** (step / 4), trial.labels, torch.ones(classes))
            for step in range(-8, 9)
        ]
        return label_kinds.quick_score(logits, trial.labels), float(min(losses)) / len(logits)

    score, loss = runtime.on_rank_0(cross_validate)
    return trial._replace(score=score, loss=loss)
