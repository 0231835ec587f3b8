"""--model auto: compare a few pretrained models on a sample of the training images, and choose a recipe for the best.

A least-squares head on frozen features has leave-one-out scores in closed form, so each question costs one pass
over the sample: which model, which crop, and whether flips and colour changes keep an image's class.
Validation and test images are never opened.
"""

import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import classifiers
import config
import inference
import label_kinds
import runtime
from config import Config
from errors import UserError
from extras import feature_cache
from head_fit import sample_rows
from images import UnreadableImage, decode
from inference import Classifier, Settings
from runtime import log
from sources import Source

SAMPLE_IMAGES = (200, 1000)  # the least and the most; between them, ten a class
CHANGED_IMAGES = 80  # of the sample are also looked at flipped and grey
PENALTY = 0.1  # on the squared weights, for features of unit length
# On a CPU, a run may cost this many passes of the smallest model over its images, or over a tiny set's worth.
PASSES, TINY_SET = 8, 160
FEWEST_EPOCHS, MOST_EPOCHS = 3, 15
GPU_EPOCHS = 10
TRAINING_COST = 3.5  # of an image, in forward passes
TRANSFORMER_RECIPE = {
    **{"lr": 5e-5, "layer_decay": 0.85, "batch_size": 16, "clip_grad": 1.0, "smoothing": 0.1},
    **{"scale": [0.7, 1.0], "aa": "rand-m5-mstd0.5-inc1", "train_interpolation": "bicubic"},
    "ema": True,  # in mid-run the live weights score up to 15 points less than their average
}
FEW_IMAGES = 500
SMALLER_STEPS = {"batch_size": 8, "lr": 3e-5}  # few images cannot teach back what large steps undo
# Where the base model is this good already, a few epochs on a few images do it more harm than good.
GOOD_FROZEN_SCORE = 90
FROZEN_RECIPE = {"freeze_backbone": True, "no_aug": True, "epochs": 1, "lr": 5e-5, "smoothing": 0.1}
# An option that the user gives, and those of the recipe that would clash with it or have no effect.
RULED_OUT_BY = {
    "freeze_backbone": ["lr", "layer_decay"],
    "no_aug": ["aa", "scale", "train_interpolation"],
    "color_jitter": ["aa"],
    "multi_label": ["smoothing", "eval_metric"],
    "opt": ["lr"],
}


class Candidate(NamedTuple):
    model: str
    size: int
    cost: float  # of an image, relative to the first candidate's
    handicap: float = 1.0  # on its loss: a slower model gets fewer epochs, and a larger one must earn its size
    needs_side: int = 0  # what enlarging smaller images gains on frozen features, fine-tuning gains too


SMALL, BASE = "grid_small_patch14_dinov2", "grid_base_patch14_dinov2"
CANDIDATES = [
    Candidate(SMALL, 126, 1),
    Candidate(SMALL, 224, 3.3, 1.2, needs_side=168),
    Candidate(BASE, 126, 3.7, 1.35),
]
GPU_CANDIDATES = [Candidate(SMALL, 336, 8, 1.3, needs_side=280), Candidate(BASE, 224, 12, 1.4, needs_side=168)]
FALLBACK = Candidate(config.DEFAULTS["model"], 224, 1)  # if none of the others can be had


@dataclass
class Trial:
    """A candidate's frozen features of the sample, and how well a head does on them."""

    candidate: Candidate
    options: dict[str, Any]
    backbone: Classifier
    settings: Settings
    sample: Source  # its readable images
    features: Tensor
    score: float = 0.0  # top-1, or mean average precision
    loss: float = 0.0


def choose(cfg: Config, train: Source, device: torch.device) -> Config:
    """`cfg` with the winner's options, under those that the user gave. Call this on every rank."""
    given = {key: value for key, value in config.chosen_by_user(cfg).items() if key != "model"}
    sample = train.subset(sample_rows(train, int(np.clip(10 * len(train.classes), *SAMPLE_IMAGES)), cfg.seed))
    trials = compare(cfg, given, sample, device)
    best = min(trials, key=lambda trial: trial.loss * trial.candidate.handicap)

    options = best.options | recipe(best.candidate, given, len(train), device)
    if suits_a_frozen_run(cfg, given, best, len(train), device):
        options = best.options | without_clashes(FROZEN_RECIPE | {"eval_metric": "steady_loss"}, given)
    elif not cfg.no_aug:
        options |= augmentation(cfg, trials[0], undecided={"hflip", "vflip", *options} - given.keys())
    log("Chosen: " + ", ".join(f"{key}: {value}" for key, value in options.items() if key not in given))
    chosen = config.updated(cfg, **options | given)
    log_duration(chosen, best, len(train))
    return chosen


def compare(cfg: Config, given: dict[str, Any], sample: Source, device: torch.device) -> list[Trial]:
    """A trial of each candidate that can be had, the cheapest first."""
    candidates = CANDIDATES + (GPU_CANDIDATES if device.type == "cuda" else [])
    if "img_size" in given:  # then each model is tried once
        names = [candidate.model for candidate in candidates]
        candidates = [at_size(candidates[names.index(name)], given["img_size"]) for name in dict.fromkeys(names)]
    side, stretch = usual_shape(sample)
    candidates = [candidate for candidate in candidates if side >= candidate.needs_side]
    crop_modes = ["squash", "center"] if stretch > 1.2 else ["squash"]
    if "crop_mode" in given:
        crop_modes = [given["crop_mode"]]

    log(f"Comparing models by leave-one-out head fits on {len(sample)} training images")
    log(f"  {'model':26} size crop    file, MB  relative cost {'mAP' if cfg.multi_label else 'top-1':>6}   loss")
    trials: list[Trial] = []
    for candidate in [*candidates, FALLBACK]:
        if candidate is FALLBACK and trials:
            break
        for crop_mode in crop_modes:
            options = {"model": candidate.model, "img_size": given.get("img_size", [candidate.size])}
            if trial := run_trial(cfg, candidate, options | {"crop_mode": crop_mode}, sample, device):
                trials.append(trial)
        if trials:  # the cheapest settles the crop for the others
            crop_modes = [min(trials, key=lambda trial: trial.loss).options["crop_mode"]]
    if not trials:
        raise UserError(
            "model: auto could try none of its models. Check the connection to huggingface.co, or name one."
        )
    return [trial for trial in trials if trial.options["crop_mode"] in crop_modes]


def at_size(candidate: Candidate, img_size: list[int]) -> Candidate:
    return candidate._replace(cost=candidate.cost * img_size[0] * img_size[-1] / candidate.size**2)


def usual_shape(sample: Source) -> tuple[float, float]:
    """The median of the images' longer sides, and of that side over the shorter one."""
    sizes = []
    for row in range(0, len(sample), len(sample) // 32 + 1):
        with suppress(UnreadableImage):
            sizes.append(decode(sample.read(row), shortest_side=512).size)
    shorter, longer = np.sort(sizes or [(1, 1)], axis=1).T
    return float(np.median(longer)), float(np.median(longer / shorter))


def run_trial(
    cfg: Config, candidate: Candidate, options: dict[str, Any], sample: Source, device: torch.device
) -> Trial | None:
    """None if the model cannot be had."""
    problem = None
    try:
        classifier = classifiers.for_training(config.updated(cfg, **options), sample.classes)[0]
    except UserError as error:
        problem = str(error).splitlines()[0]
    if problems := [problem for problem in runtime.gather(problem) if problem]:
        log(f"  Skipped {candidate.model}: {problems[0]}")
        return None
    megabytes = sum(weight.nbytes for weight in classifier.model.parameters()) / 1e6
    classifier.model.reset_classifier(0)  # type: ignore[operator]
    settings = inference.default_settings(classifier, device, cfg.validation_batch_size)
    settings.dtype = runtime.amp_dtype(cfg.amp, device)
    rows, features = feature_cache.features_of(classifier, sample, settings, cfg)
    if not len(rows):
        raise UserError(f"no training image in {sample.location} could be read")

    trial = Trial(candidate, options, classifier, settings, sample.subset(rows), features)
    labels = torch.from_numpy(trial.sample.labels)
    scores = runtime.on_rank_0(lambda: held_out_scores(trial, features))
    trial.score = label_kinds.quick_score(scores, labels)
    trial.loss = runtime.on_rank_0(lambda: float(losses_by_confidence(scores, labels).min()))
    log(
        f"  {candidate.model:26} {options['img_size'][0]:4} {options['crop_mode']:7} {megabytes:8.0f} "
        f"{candidate.cost:14.1f} {trial.score:6.1f} {trial.loss:6.3f}"
    )
    return trial


def held_out_scores(trial: Trial, asked: Tensor) -> Tensor:
    """Each row of `asked` is one view of the sample's image of that row. It is scored by a ridge regression on the
    sample without that image and its group: above 0 for a class that fits, and below for one that does not."""
    sample, centre = trial.sample, trial.features.mean(0)
    seen, asked = (trial.features - centre).double(), (asked - centre).double()
    spread = seen.square().sum(1).mean().clamp(min=1e-12)
    targets = label_kinds.targets(torch.from_numpy(sample.labels), len(sample.classes), smoothing=0).double()
    # The 1 gives the head a bias.
    inverse = torch.linalg.inv(seen @ seen.T / spread + 1 + PENALTY * torch.eye(len(seen)))
    influence = (asked @ seen.T / spread + 1) @ inverse  # of each image's label on each answer
    targets -= targets.mean(0)
    scores, misfits = influence @ targets, inverse @ targets
    group_of = np.arange(len(sample)) if sample.groups is None else sample.groups
    for group in np.unique(group_of):
        rows = torch.from_numpy(np.flatnonzero(group_of == group))
        scores[rows] -= influence[rows][:, rows] @ torch.linalg.solve(inverse[rows][:, rows], misfits[rows])
    return scores.float()


def losses_by_confidence(scores: Tensor, labels: Tensor) -> Tensor:
    """The loss as the scores are trusted more and more. The first is that of guessing by the classes' shares."""
    classes = scores.shape[1]
    shares = label_kinds.targets(labels, classes, smoothing=1 / len(labels)).mean(0)
    guess = shares.logit() if labels.ndim == 2 else shares.log()
    trusts = [0, *(2 ** (step / 4) for step in range(21))]
    losses = [label_kinds.summed_loss(guess + trust * scores, labels, torch.ones(classes)) for trust in trusts]
    return torch.stack(losses) / len(labels)


def mirrored(pixels: np.ndarray) -> np.ndarray:
    return pixels[:, ::-1]


def upside_down(pixels: np.ndarray) -> np.ndarray:
    return pixels[::-1]


def grey(pixels: np.ndarray) -> np.ndarray:
    return pixels.mean(2, keepdims=True).astype(np.uint8).repeat(pixels.shape[2], axis=2)


class Check(NamedTuple):
    change: feature_cache.Change
    least_kept: float  # share of the head's lead over guessing, for the change to count as harmless
    if_harmless: Any
    otherwise: Any


CHECKS = {
    "hflip": Check(mirrored, 0.85, 0.5, 0.0),
    "vflip": Check(upside_down, 0.95, 0.5, 0.0),  # few subjects come upside down, so this takes more evidence
    "aa": Check(grey, 0.85, TRANSFORMER_RECIPE["aa"], None),
}


def augmentation(cfg: Config, trial: Trial, undecided: set[str]) -> dict[str, Any]:
    """A change is used in training only if the head still knows the changed images."""
    options = {}
    for key, check in CHECKS.items():
        if key in undecided:
            kept, kind = kept_skill(cfg, trial, check.change), check.change.__name__.replace("_", "-")
            options[key] = check.if_harmless if kept >= check.least_kept else check.otherwise
            log(f"  On {kind} images, the head keeps {kept:.0%} of its lead over guessing: {key} {options[key]}")
    return options


def kept_skill(cfg: Config, trial: Trial, change: feature_cache.Change) -> float:
    rows = sample_rows(trial.sample, CHANGED_IMAGES, cfg.seed)
    readable, features = feature_cache.features_of(
        trial.backbone, trial.sample.subset(rows), trial.settings, cfg, change
    )
    rows, changed = rows[readable], trial.features.clone()
    changed[rows] = features
    labels = torch.from_numpy(trial.sample.labels[rows])

    def lead_over_guessing(views: Tensor) -> float:
        losses = losses_by_confidence(held_out_scores(trial, views)[rows], labels)
        return float(losses[0] - losses.min())

    return runtime.on_rank_0(lambda: lead_over_guessing(changed) / max(lead_over_guessing(trial.features), 1e-6))


def recipe(candidate: Candidate, given: dict[str, Any], images: int, device: torch.device) -> dict[str, Any]:
    affordable = PASSES * max(1, TINY_SET / images) / candidate.cost
    epochs = int(np.clip(np.ceil(affordable), GPU_EPOCHS if device.type == "cuda" else FEWEST_EPOCHS, MOST_EPOCHS))
    options: dict[str, Any] = {"epochs": epochs, "eval_metric": "steady_loss"}
    if candidate is not FALLBACK:
        options |= TRANSFORMER_RECIPE | {"warmup_epochs": given.get("epochs", epochs) / 4}
        options |= SMALLER_STEPS if images <= FEW_IMAGES else {}
    if candidate.model == BASE:
        options["lr"] /= 2
    return without_clashes(options, given)


def suits_a_frozen_run(cfg: Config, given: dict[str, Any], trial: Trial, images: int, device: torch.device) -> bool:
    """Never if the user has given an option of fine-tuning or augmentation."""
    is_costly = trial.candidate.model == BASE and device.type != "cuda"
    gains_little = images <= FEW_IMAGES and trial.score >= GOOD_FROZEN_SCORE
    would_be_idle = config.idle_options(config.updated(cfg, **FROZEN_RECIPE))
    would_clash = given.keys() & {*FROZEN_RECIPE, "layer_decay", "drop", "drop_path"}
    return is_costly and gains_little and not (would_be_idle or would_clash)


def without_clashes(options: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    causes = [cause for cause in RULED_OUT_BY if given.get(cause) not in (None, config.DEFAULTS[cause])]
    unwanted = [key for cause in causes for key in RULED_OUT_BY[cause]]
    return {key: value for key, value in options.items() if key not in unwanted}


def log_duration(cfg: Config, trial: Trial, images: int) -> None:
    """From the time of one batch."""
    classifier, settings = inference.optimized(trial.backbone, trial.settings.device, True), trial.settings
    shape = (settings.batch_size, *classifier.preprocess.img_size, len(classifier.preprocess.mean))
    for _ in range(2):  # the first warms up
        began = time.perf_counter()
        inference.logits_of(classifier, torch.zeros(shape, dtype=torch.uint8, device=settings.device), settings).cpu()
    minutes_an_image = (time.perf_counter() - began) / settings.batch_size / runtime.WORLD_SIZE / 60
    first = minutes_an_image * min(images, cfg.head_fit_images or images) * 2  # with validation, in float32
    passes = cfg.epochs * (1.5 if cfg.freeze_backbone else TRAINING_COST + 0.5)
    if cfg.freeze_backbone and cfg.no_aug:  # features are computed once
        passes = 0
    whole = first + minutes_an_image * images * passes
    first, whole = (max(minutes, 0.1) for minutes in (first, whole))
    log(f"A first model should be on disk in about {first:.1f} min, and the run should end in about {whole:.1f} min")
