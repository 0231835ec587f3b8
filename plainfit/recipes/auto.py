"""--model auto: compare a few pretrained models on a sample of the training images, and choose a recipe for the best.

Each question costs one pass over the sample: which model, which crop, and whether flips and colour changes keep an
image's class. A close call between a frozen model and fine-tuning costs a short fine-tuning.
The models, and what is done with each, are in plainfit/models/backbones.py.
Validation and test images are never opened.
"""

import copy
import math
import time
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from timm.optim import create_optimizer_v2
from torch import Tensor, nn

from plainfit.data.cache import Pixels
from plainfit.data.image_set import Source, sample_rows
from plainfit.errors import UserError, abbreviate
from plainfit.features import class_names, head_fit
from plainfit.features.extraction import Change, features_of
from plainfit.features.head_fit import logistic_regression
from plainfit.imaging.tensors import memory_format
from plainfit.job import devices, ranks, runtime
from plainfit.job.process import WORLD_SIZE
from plainfit.logs import log, progress_bar
from plainfit.models import hub, inference, loading, models
from plainfit.models.backbones import BACKBONES, Backbone, traits_of
from plainfit.models.inference import Settings
from plainfit.models.models import Classifier
from plainfit.options.options import DEFAULTS, Config, chosen_by_user, idle_options, updated
from plainfit.recipes import views
from plainfit.scores import label_kinds

SAMPLE_IMAGES = (200, 1000)  # the least and the most; between them, ten a class
CHANGED_IMAGES = 80  # of the sample are also looked at flipped and grey
# On a CPU, a run may cost this many passes of the smallest model over its images, or over a tiny set's worth.
PASSES, TINY_SET = 8, 160
FEWEST_EPOCHS, MOST_EPOCHS = 3, 15
GPU_EPOCHS = 10
FLOPS_OF_COST, EFFICIENCY = 3.6e9, 0.5  # of an image at the cost 1; the share of the matrix rate that models reach
TRAINING_COST = 3.5  # of an image, in forward passes
TRANSFORMER_RECIPE = {
    **{"lr": 5e-5, "layer_decay": 0.85, "batch_size": 16, "clip_grad": 1.0, "smoothing": 0.1},
    **{"scale": [0.7, 1.0], "aa": "rand-m5-mstd0.5-inc1", "train_interpolation": "bicubic"},
    "ema": True,  # in mid-run the live weights score up to 15 points less than their average
}
FEW_IMAGES = 500
# A frozen model that leads by more than this factor in loss, or is this good already, is not caught up with.
HOPELESS_LEAD, GOOD_ENOUGH = 4, 97
FURTHER_GAIN = 1.2  # what a whole run of fine-tuning can be trusted to gain beyond the trials, in loss
SMALLER_STEPS = {"batch_size": 8, "lr": 3e-5}  # few images cannot teach back what large steps undo
FROZEN_RECIPE = {"freeze_backbone": True, "no_aug": True, "epochs": 1, "lr": 5e-5, "eval_metric": "steady_loss"}
FROZEN_RECIPE["head_penalty"] = 0.1  # the default suits a head that fine-tuning goes on to sharpen
# An option that the user gives, and those of the recipe that would clash with it or have no effect.
RULED_OUT_BY = {
    "freeze_backbone": ["lr", "layer_decay"],
    "no_aug": ["aa", "scale", "train_interpolation"],
    "color_jitter": ["aa"],
    "multi_label": ["smoothing", "eval_metric"],
    "opt": ["lr"],
}


class Candidate(NamedTuple):
    """A backbone at one of its sizes. `backbones.Size` explains the fields."""

    model: str
    size: int
    cost: float
    handicap: float = 1.0
    needs_side: int = 0
    has_patch_head: bool = False

    @property
    def traits(self) -> Backbone:
        return traits_of(self.model)


def candidates_of(backbones: list[Backbone], needing_gpu: bool) -> list[Candidate]:
    """The cheapest first."""
    found = [
        Candidate(backbone.name, size.side, size.cost, size.handicap, size.needs_side, size.has_patch_head)
        for backbone in backbones
        for size in backbone.sizes
        if size.needs_gpu == needing_gpu
    ]
    return sorted(found, key=lambda candidate: candidate.cost)


CANDIDATES = candidates_of(BACKBONES, needing_gpu=False)
GPU_CANDIDATES = candidates_of(BACKBONES, needing_gpu=True)
FALLBACK = Candidate(DEFAULTS["model"], 224, 1)  # if none of the others can be had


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
    given = {key: value for key, value in chosen_by_user(cfg).items() if key != "model"}
    sample = train.subset(sample_rows(train, int(np.clip(10 * len(train.classes), *SAMPLE_IMAGES)), cfg.seed))
    trials = compare(cfg, given, sample, len(train), device)
    best = winner(cfg, trials)

    if best.candidate.traits.stays_frozen:
        options = best.options | without_clashes(FROZEN_RECIPE, given)
    else:
        options = best.options | recipe(best.candidate, given, len(train), device)
        if not cfg.no_aug:
            options |= augmentation(cfg, trials[0], undecided={"hflip", "vflip", *options} - given.keys())
    log("Chosen: " + ", ".join(f"{key}: {value}" for key, value in options.items() if key not in given))
    chosen = updated(cfg, **options | given)
    log_duration(chosen, best, len(train))
    return chosen


def winner(cfg: Config, trials: list[Trial]) -> Trial:
    """A model that stays frozen must also beat what fine-tuning would make of the best other."""
    ranked = sorted(trials, key=lambda trial: trial.loss * trial.candidate.handicap)
    leader, tunable = ranked[0], [trial for trial in ranked if not trial.candidate.traits.stays_frozen]
    if not tunable or leader is tunable[0] or cfg.freeze_backbone:
        return leader
    cheapest = min(tunable, key=lambda trial: trial.candidate.cost)
    if leader.score >= GOOD_ENOUGH:
        return leader
    expected = tunable[0].loss
    if expected >= FURTHER_GAIN * leader.loss and cheapest.loss <= HOPELESS_LEAD * leader.loss:
        evidence = (cheapest.backbone, cheapest.sample, cheapest.features, cheapest.settings, cfg.seed)
        expected = cheapest.loss * ranks.on_rank_0(lambda: loss_ratio(*evidence))
        log(f"  A short fine-tuning takes the loss of {cheapest.candidate.model} to about {expected:.3f}")
    return tunable[0] if expected < FURTHER_GAIN * leader.loss else leader


def compare(cfg: Config, given: dict[str, Any], sample: Source, images: int, device: torch.device) -> list[Trial]:
    """A trial of each candidate that can be had, the cheapest first."""
    candidates = CANDIDATES + (GPU_CANDIDATES if device.type == "cuda" else [])
    if "img_size" in given:  # then each model is tried once
        names = [candidate.model for candidate in candidates]
        candidates = [at_size(candidates[names.index(name)], given["img_size"]) for name in dict.fromkeys(names)]
    if clashing := options_of_fine_tuning(cfg, given):
        for name in {candidate.model for candidate in candidates if candidate.traits.stays_frozen}:
            log(
                f"Note: {name} is not tried, as it would stay frozen, and that leaves no part for "
                f"{abbreviate(clashing)}"
            )
        candidates = [candidate for candidate in candidates if not candidate.traits.stays_frozen]
    side, stretch = usual_shape(sample)
    candidates = [candidate for candidate in candidates if side >= candidate.needs_side]
    crop_modes = ["squash", "center"] if stretch > views.MOST_STRETCH else ["squash"]
    if "crop_mode" in given:
        crop_modes = [given["crop_mode"]]

    hub.announce_downloads(candidate.model for candidate in candidates)
    log_expected_time(cfg, candidates, len(sample), images, device)
    log(f"Trying each model on {len(sample)} training images, with only its last layer trained. A low loss is good.")
    log(f"  {'model':33} size crop    file, MB  relative cost {'mAP' if cfg.multi_label else 'top-1':>6}   loss")
    trials: list[Trial] = []
    for candidate in [*candidates, FALLBACK]:
        if candidate is FALLBACK and trials:
            break
        own_crop_mode = None if "crop_mode" in given else candidate.traits.crop_mode
        options = {"model": candidate.model, "img_size": given.get("img_size", [candidate.size])}
        if candidate.has_patch_head and len(sample.classes) <= head_fit.MOST_CLASSES and not cfg.freeze_backbone:
            options["model_kwargs"] = {"spots": len(sample.classes)}
        by_crop = (
            run_trial(cfg, candidate, options | {"crop_mode": crop_mode}, sample, device)
            for crop_mode in ([own_crop_mode] if own_crop_mode else crop_modes)
        )
        if best := min(filter(None, by_crop), key=lambda trial: trial.loss, default=None):
            trials.append(best)
            crop_modes = [trials[0].options["crop_mode"]]  # the cheapest settles the crop for the others
    if not trials:
        raise UserError(
            "model: auto could try none of its models. Check the connection to huggingface.co, or name one."
        )
    return trials


def log_expected_time(cfg: Config, candidates: list[Candidate], sample: int, images: int, device: torch.device) -> None:
    """Before any model has run, from the device's speed."""
    rate = EFFICIENCY * devices.matrix_flops(device, runtime.shared_amp_dtype(cfg.amp, device)) * WORLD_SIZE
    passes = [
        2 * each.cost
        if each.traits.stays_frozen
        else each.cost
        * (2 + (TRAINING_COST + 0.5) * chosen_by_user(cfg).get("epochs", recipe(each, {}, images, device)["epochs"]))
        for each in candidates or [FALLBACK]
    ]
    work = sample * 1.5 * sum(each.cost for each in candidates), images * min(passes), images * max(passes)
    choosing, least, most = (max(1, round(FLOPS_OF_COST * units / rate / 60)) for units in work)
    training = f"{least} to {most} min, depending on the model" if most > least else f"{most} min"
    log(f"Choosing a model should take about {choosing} min, and training it about {training}")


def at_size(candidate: Candidate, img_size: list[int]) -> Candidate:
    cost = candidate.cost * img_size[0] * img_size[-1] / candidate.size**2
    has_patch_head = any(size.has_patch_head and size.needs_side <= max(img_size) for size in candidate.traits.sizes)
    return candidate._replace(cost=cost, has_patch_head=has_patch_head)


def usual_shape(sample: Source) -> tuple[float, float]:
    """The median of the images' longer sides, and of that side over the shorter one."""
    shorter, longer = np.sort(views.sizes_of(sample), axis=1).T
    return float(np.median(longer)), float(np.median(longer / shorter))


def run_trial(
    cfg: Config, candidate: Candidate, options: dict[str, Any], sample: Source, device: torch.device
) -> Trial | None:
    """None if the model cannot be had."""
    problem = None
    try:
        classifier = loading.for_training(updated(cfg, **options), sample.classes)[0]
    except UserError as error:
        problem = str(error).splitlines()[0]
    if problems := [problem for problem in ranks.gather(problem) if problem]:
        log(f"  Skipped {candidate.model}: {problems[0]}")
        return None
    megabytes = sum(weight.nbytes for weight in classifier.model.parameters()) / 1e6
    classifier.model.reset_classifier(0)  # type: ignore[operator]
    settings = inference.default_settings(classifier, device, cfg.validation_batch_size)
    settings.dtype = runtime.shared_amp_dtype(cfg.amp, device)
    settings.purpose = f"Trying {candidate.model}"
    if "model_kwargs" in options:
        rows, features, tokens = head_fit.read_patches(classifier, sample, settings, cfg)
        classifier.model.spots = None  # type: ignore[assignment]  # from here on it gives the whole image's features
    else:
        (rows, features), tokens = features_of(classifier, sample, settings, cfg).readable(), None
    if not len(rows):
        raise UserError(f"no training image in {sample.location} could be read")

    trial = Trial(candidate, options, classifier, settings, sample.subset(rows), features)
    trial.score, trial.loss = ranks.on_rank_0(lambda: held_out_figures(cfg, trial, tokens))
    log(
        f"  {candidate.model:33} {options['img_size'][0]:4} {options['crop_mode']:7} {megabytes:8.0f} "
        f"{candidate.cost:14.1f} {trial.score:6.1f} {trial.loss:6.3f}"
    )
    return trial


def held_out_figures(cfg: Config, trial: Trial, tokens: Tensor | None) -> tuple[float, float]:
    """(score, loss). Given the `tokens` of its patches, a patch head takes part."""
    labels, features = torch.from_numpy(trial.sample.labels), trial.features
    scores, hints = head_fit.held_out_scores(trial.sample, features, features), torch.zeros(())
    prior = class_names.prior(cfg, trial.candidate.traits, trial.sample, features)
    if prior is not None:
        hints = (features - features.mean(0)) @ prior.T
    if tokens is not None:
        hints = head_fit.PATCH_HEAD_SHARE * head_fit.held_out_patch_logits(trial.sample, tokens)
    losses = head_fit.losses_by_logit_scale(scores, labels, hints)
    logit_scale = min(losses, key=losses.__getitem__)
    return label_kinds.quick_score(hints + max(logit_scale, 1e-3) * scores, labels), losses[logit_scale]


def mirrored(pixels: np.ndarray) -> np.ndarray:
    return pixels[:, ::-1]


def upside_down(pixels: np.ndarray) -> np.ndarray:
    return pixels[::-1]


def grey(pixels: np.ndarray) -> np.ndarray:
    return pixels.mean(2, keepdims=True).astype(np.uint8).repeat(pixels.shape[2], axis=2)


class Check(NamedTuple):
    change: Change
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
            effect = (
                "still knows them, so training uses" if kept >= check.least_kept else "does worse, so training avoids"
            )
            log(f"  On {kind} images the model {effect} such changes ({key}: {options[key]})")
    return options


def kept_skill(cfg: Config, trial: Trial, change: Change) -> float:
    settings = replace(trial.settings, purpose="Testing flips and colours")
    rows = sample_rows(trial.sample, CHANGED_IMAGES, cfg.seed)
    readable, features = features_of(trial.backbone, trial.sample.subset(rows), settings, cfg, change).readable()
    rows, changed = rows[readable], trial.features.clone()
    changed[rows] = features
    labels = torch.from_numpy(trial.sample.labels[rows])

    def lead_over_guessing(asked: Tensor) -> float:
        """As a share of the loss of guessing."""
        losses = head_fit.losses_by_logit_scale(
            head_fit.held_out_scores(trial.sample, trial.features, asked)[rows], labels
        )
        return 1 - min(losses.values()) / losses[0]

    # A head that has next to no lead cannot show that a change is harmless.
    return ranks.on_rank_0(
        lambda: lead_over_guessing(changed) / max(lead_over_guessing(trial.features), views.LEAST_LEAD)
    )


def recipe(candidate: Candidate, given: dict[str, Any], images: int, device: torch.device) -> dict[str, Any]:
    affordable = PASSES * max(1, TINY_SET / images) / candidate.cost
    epochs = int(np.clip(np.ceil(affordable), GPU_EPOCHS if device.type == "cuda" else FEWEST_EPOCHS, MOST_EPOCHS))
    options: dict[str, Any] = {"epochs": epochs, "eval_metric": "steady_loss"}
    if candidate is not FALLBACK:
        options |= TRANSFORMER_RECIPE | {"warmup_epochs": given.get("epochs", epochs) / 4}
        options |= SMALLER_STEPS if images <= FEW_IMAGES else {}
        options["lr"] *= candidate.traits.lr_scale
    if WORLD_SIZE > 1:  # the same total batch, or a small set would get too few steps
        options["batch_size"] = math.ceil(options.get("batch_size", DEFAULTS["batch_size"]) / WORLD_SIZE)
    return without_clashes(options, given)


def options_of_fine_tuning(cfg: Config, given: dict[str, Any]) -> list[str]:
    """Those that the user gave, and that a frozen model without augmentation would ignore or undo."""
    frozen = updated(cfg, freeze_backbone=True, no_aug=True)
    idle = [key for key, why in idle_options(frozen).items() if idle_options(cfg).get(key) != why]
    turned_off = [key for key in ("freeze_backbone", "no_aug", "head_fit_images") if key in given and not given[key]]
    return idle + turned_off + [key for key in ("layer_decay", "drop", "drop_path") if given.get(key)]


def without_clashes(options: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    causes = [cause for cause in RULED_OUT_BY if given.get(cause) not in (None, DEFAULTS[cause])]
    unwanted = [key for cause in causes for key in RULED_OUT_BY[cause]]
    return {key: value for key, value in options.items() if key not in unwanted}


def log_duration(cfg: Config, trial: Trial, images: int) -> None:
    """From the time of one batch."""
    classifier, settings = models.optimized(trial.backbone, trial.settings.device, True), trial.settings
    batch_size = min(4, settings.batch_size) if settings.device.type == "cpu" else settings.batch_size
    shape = (batch_size, *classifier.preprocess.img_size, len(classifier.preprocess.mean))
    for _ in range(2):  # the first warms up
        began = time.perf_counter()
        inference.logits_of(classifier, torch.zeros(shape, dtype=torch.uint8, device=settings.device), settings).cpu()
    minutes_an_image = (time.perf_counter() - began) / batch_size / WORLD_SIZE / 60
    if cfg.freeze_backbone and cfg.no_aug:  # features are computed once, for validation too
        known = len(trial.sample) if trial.candidate.traits.mixed_precision_features and cfg.cache else 0
        first = whole = minutes_an_image * (1.25 * images - known)
    else:
        first = minutes_an_image * min(images, cfg.head_fit_images or images) * 2  # with validation, in float32
        whole = first + minutes_an_image * images * cfg.epochs * (1.5 if cfg.freeze_backbone else TRAINING_COST + 0.5)
    first, whole = (max(minutes, 0.1) for minutes in (first, whole))
    log(f"A first model should be on disk in about {first:.1f} min, and the run should end in about {whole:.1f} min")


# What fine-tuning would gain for a backbone, from a minute of it. Frozen features do not show that.


FOLDS = 3  # one of them is held out
STEPS, BATCH_SIZE, RATE, LAYER_DECAY = 64, 8, 5e-5, 0.85


def loss_ratio(backbone: Classifier, sample: Source, features: Tensor, settings: Settings, seed: int) -> float:
    """The loss after fine-tuning, over that of the frozen head, on the same held-out groups of a readable sample."""
    is_held_out = head_fit.folds_of(sample, FOLDS) == 0
    if is_held_out.all() or not is_held_out.any():
        return 1.0
    labels, classes = torch.from_numpy(sample.labels), len(sample.classes)
    rows, held_out = np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)
    head = nn.Linear(features.shape[1], classes)
    weight, bias = logistic_regression(features[rows], labels[rows], torch.ones(classes))
    head.load_state_dict({"weight": weight, "bias": bias})
    frozen_logits = features[held_out] @ weight.T + bias

    model: Any = nn.Sequential(copy.deepcopy(backbone.model), head)
    tuned = replace(backbone, model=model.to(settings.device, memory_format=memory_format(settings.device)))
    pixels = Pixels(sample, backbone.preprocess.evaluation_view)
    images = torch.from_numpy(np.stack([pixels[row] for row in range(len(sample))])).to(settings.device)
    runtime.seed_all(seed, device=settings.device)
    fine_tune(tuned, images[rows], labels[rows].to(settings.device), settings)
    with torch.no_grad(), devices.autocast(settings.device, settings.dtype):
        model.eval()
        tuned_logits = torch.cat([tuned.logits(few).float().cpu() for few in images[held_out].split(BATCH_SIZE)])

    before, after = (
        min(head_fit.losses_by_logit_scale(logits / 8, labels[held_out]).values())
        for logits in (frozen_logits, tuned_logits)
    )
    return after / max(before, 1e-6) if math.isfinite(after) else 1.0


def fine_tune(classifier: Classifier, images: Tensor, labels: Tensor, settings: Settings) -> None:
    model: Any = classifier.model.train()
    (body, head), device = model, settings.device
    optimizer = create_optimizer_v2(body, "adamw", RATE, 0.05, layer_decay=LAYER_DECAY, fused=True)
    optimizer.add_param_group({"params": list(head.parameters())})
    scaler = torch.amp.GradScaler(device.type, enabled=settings.dtype == torch.float16 and device.type != "mps")
    passes = math.ceil(STEPS * BATCH_SIZE / len(images))
    batches = torch.cat([torch.randperm(len(images)) for _ in range(passes)]).split(BATCH_SIZE)[:STEPS]
    weights = torch.ones(len(classifier.classes), device=device)
    with traits_of(classifier.name).training_mode(body, device, settings.dtype):
        for step, rows in enumerate(progress_bar("Trying fine-tuning", STEPS, batches)):
            for group in optimizer.param_groups:
                group["lr"] = RATE * min((step + 1) / (STEPS / 8), 1 - step / STEPS) * group.get("lr_scale", 1)
            with devices.autocast(device, settings.dtype):
                logits = classifier.logits(images[rows])
            scaler.scale(label_kinds.summed_loss(logits.float(), labels[rows], weights) / len(rows)).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
