"""--model auto: compare a few pretrained models on a sample of the training images, and choose a recipe for the best.

Each question costs one pass over the sample: which model, which crop, whether flips help, and whether colour
matters. A close call between a frozen model and fine-tuning costs a short fine-tuning.
The models, and what is done with each, are in plainfit/models/backbones.py.
Validation and test images are never opened.
"""

import copy
import math
import time
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from timm.optim import create_optimizer_v2
from torch import Tensor, nn

from plainfit.data.cache import Pixels
from plainfit.data.image_set import Source, sample_rows
from plainfit.errors import UserError, abbreviate
from plainfit.features import class_names, head_fit
from plainfit.features.extraction import Change, features_of, unchanged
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
PATCH_HEAD_SHARES = (0.1, 0.2, 0.4, 0.7, 1.0)  # a trial takes the best, since that head can be far too sure
# On a CPU, a run may cost this many passes of the smallest model over its images, or over a tiny set's worth.
PASSES, TINY_SET = 8, 160
FEWEST_EPOCHS, MOST_EPOCHS = 3, 15
GPU_EPOCHS = 10
# Where the head fit leaves this share of the loss of guessing, fine-tuning goes on gaining for so many images.
# With half of that share, it is a quarter as many.
HARD_SHARE, HARD_SET_IMAGES = 0.5, 1900
FLOPS_OF_COST, EFFICIENCY = 3.6e9, 0.5  # of an image at the cost 1; the share of the matrix rate that models reach
TRAINING_COST = 3.5  # of an image, in forward passes
TRANSFORMER_RECIPE = {
    **{"lr": 5e-5, "layer_decay": 0.85, "batch_size": 16, "clip_grad": 1.0, "smoothing": 0.1},
    **{"scale": [0.7, 1.0], "aa": "rand-m5-mstd0.5-inc1", "train_interpolation": "bicubic"},
    "ema": True,  # in mid-run the live weights score up to 15 points less than their average
}
FEW_IMAGES = 500
FOR_SMALL_DEFECTS = {"scale": [0.9, 1.0], "aa": None}  # stronger changes crop them away or erase them
# A frozen model that leads by more than this factor in loss, or is this good already, is not caught up with.
HOPELESS_LEAD, GOOD_ENOUGH = 4, 97
FURTHER_GAIN = 1.2  # what fine-tuning can be trusted to gain without a trial, in loss
SECOND_GAIN_DOUBT = 1.1  # since that gain is estimated, and the frozen model's loss is measured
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
    needs_side: int = 0
    has_patch_head: bool = False

    def __str__(self) -> str:
        return f"{self.model} at {self.size} px"

    @property
    def traits(self) -> Backbone:
        return traits_of(self.model)


def candidates_of(backbones: list[Backbone], needing_gpu: bool) -> list[Candidate]:
    """The cheapest first."""
    found = [
        Candidate(backbone.name, size.side, size.cost, size.needs_side, size.has_patch_head)
        for backbone in backbones
        for size in backbone.sizes
        if size.needs_gpu == needing_gpu
    ]
    return sorted(found, key=lambda candidate: candidate.cost)


CANDIDATES = candidates_of(BACKBONES, needing_gpu=False)
GPU_CANDIDATES = candidates_of(BACKBONES, needing_gpu=True)
FALLBACK = Candidate(DEFAULTS["model"], 224, 1)  # if none of the others can be had


View = tuple[Tensor, Any]  # of the sample: the features of its images, and of their patches or None


class Evidence(NamedTuple):
    """How a head does on images whose groups it has not learnt from."""

    score: float  # top-1, or mean average precision
    loss: float
    share_left: float  # of the loss of guessing
    by_group: np.ndarray  # (groups, 2): the summed loss and the mistakes


@dataclass
class Trial:
    """A candidate's frozen features of the sample, and how well a head does on them."""

    candidate: Candidate
    options: dict[str, Any]
    backbone: Classifier
    settings: Settings
    sample: Source  # its readable images
    features: Tensor
    tokens: Tensor | None  # of the patches, for a patch head
    evidence: Evidence = field(init=False)

    @property
    def view(self) -> View:
        return self.features, self.tokens


def choose(cfg: Config, train: Source, device: torch.device) -> Config:
    """`cfg` with the winner's options, under those that the user gave. Call this on every rank."""
    given = {key: value for key, value in chosen_by_user(cfg).items() if key != "model"}
    sample = train.subset(sample_rows(train, int(np.clip(10 * len(train.classes), *SAMPLE_IMAGES)), cfg.seed))
    best = winner(cfg, compare(cfg, given, sample, len(train), device))

    if best.candidate.traits.stays_frozen:
        options = best.options | without_clashes(FROZEN_RECIPE, given)
    else:
        epochs = epochs_for(best.candidate, len(train), device, best.evidence)
        options = best.options | recipe(best, given, len(train), epochs)
        if not cfg.no_aug:
            options |= {key: flip_probability(cfg, best, key) for key in FLIPS if key not in given}
            if options.get("aa") and "aa" not in given and needs_colour(cfg, best):
                options["aa"] = None
    log("Chosen: " + ", ".join(f"{key}: {value}" for key, value in options.items() if key not in given))
    chosen = updated(cfg, **options | given)
    log_duration(chosen, best, len(train))
    return chosen


def lead_over(rival: Evidence, other: Evidence) -> np.ndarray:
    """In the loss and in the mistakes, each in standard errors of the difference. Up to 1, it could well be chance."""
    gains = other.by_group - rival.by_group
    return gains.sum(0) / np.maximum(math.sqrt(len(gains)) * gains.std(0), 1e-6)


def best_of(trials: list[Trial]) -> Trial:
    """Among those that trail the lowest loss by no more than chance, the cheapest. Where no head does well, the
    detail that matters may be small, and so it is the one that sees the most."""
    leader = min(trials, key=lambda trial: trial.evidence.loss)
    as_good = [trial for trial in trials if lead_over(leader.evidence, trial.evidence).max() <= 1]
    is_hard = leader.evidence.share_left > HARD_SHARE
    return min(as_good, key=lambda trial: (-trial.candidate.size * is_hard, trial.candidate.cost))


def winner(cfg: Config, trials: list[Trial]) -> Trial:
    """A model that stays frozen must also beat what fine-tuning would make of the best other."""
    leader = min(trials, key=lambda trial: trial.evidence.loss)
    tunable = [trial for trial in trials if not trial.candidate.traits.stays_frozen]
    if not tunable or cfg.freeze_backbone:
        return best_of(trials)
    if leader.candidate.traits.stays_frozen and leader.evidence.score >= GOOD_ENOUGH:
        return leader
    rival = best_of(tunable)
    if not leader.candidate.traits.stays_frozen:
        if rival is not leader:
            log(f"  The difference between {leader.candidate} and {rival.candidate} could be chance")
        return rival
    expected = rival.evidence.loss / FURTHER_GAIN
    if leader.evidence.loss <= expected and rival.evidence.loss <= HOPELESS_LEAD * leader.evidence.loss:
        ratio = ranks.on_rank_0(lambda: loss_ratio(rival, cfg.seed))
        # A whole run has several times the steps, and gains nearly as much again.
        expected = rival.evidence.loss * ratio * min(1, SECOND_GAIN_DOUBT * ratio)
        log(f"  By a short fine-tuning, a whole run would take the loss of {rival.candidate} to about {expected:.3f}")
    return rival if expected < leader.evidence.loss else leader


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
        own_crop_mode = candidate.traits.crop_mode
        options = {"model": candidate.model, "img_size": given.get("img_size", [candidate.size])}
        if candidate.has_patch_head and len(sample.classes) <= head_fit.MOST_CLASSES and not cfg.freeze_backbone:
            options["model_kwargs"] = {"spots": len(sample.classes)}
            own_crop_mode = "squash"  # a later defect may lie outside the centre, even if the sample's do not
        by_crop = (
            run_trial(cfg, candidate, options | {"crop_mode": crop_mode}, sample, device)
            for crop_mode in ([own_crop_mode] if own_crop_mode and "crop_mode" not in given else crop_modes)
        )
        if tried := list(filter(None, by_crop)):
            trials.append(best_of(tried))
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
        * (2 + (TRAINING_COST + 0.5) * chosen_by_user(cfg).get("epochs", epochs_for(each, images, device)))
        for each in candidates or [FALLBACK]
    ]
    work = sample * 1.5 * sum(each.cost for each in candidates), images * min(passes), images * max(passes)
    choosing, least, most = (max(1, round(FLOPS_OF_COST * units / rate / 60)) for units in work)
    training = f"{least} to {most} min, depending on the model" if most > least else f"{most} min"
    log(f"Choosing a model should take about {choosing} min, and training it about {training}")


def at_size(candidate: Candidate, img_size: list[int]) -> Candidate:
    cost = candidate.cost * img_size[0] * img_size[-1] / candidate.size**2
    has_patch_head = any(size.has_patch_head and size.needs_side <= max(img_size) for size in candidate.traits.sizes)
    return candidate._replace(size=img_size[0], cost=cost, has_patch_head=has_patch_head)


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
    rows, features, tokens = read(cfg, classifier, sample, settings, "model_kwargs" in options)
    if not len(rows):
        raise UserError(f"no training image in {sample.location} could be read")
    if tokens is not None:
        classifier.model.spots = None  # type: ignore[assignment]  # from here on it gives the whole image's features

    trial = Trial(candidate, options, classifier, settings, sample.subset(rows), features, tokens)
    trial.evidence = ranks.on_rank_0(lambda: held_out_evidence(cfg, trial, [trial.view], trial.view))
    log(
        f"  {candidate.model:33} {options['img_size'][0]:4} {options['crop_mode']:7} {megabytes:8.0f} "
        f"{candidate.cost:14.1f} {trial.evidence.score:6.1f} {trial.evidence.loss:6.3f}"
    )
    return trial


def read(
    cfg: Config,
    backbone: Classifier,
    sample: Source,
    settings: Settings,
    with_patches: bool,
    change: Change = unchanged,
) -> tuple[np.ndarray, Tensor, Tensor | None]:
    """(the readable rows, their features, those of their patches)"""
    if with_patches:
        return head_fit.read_patches(backbone, sample, settings, cfg, change)
    return *features_of(backbone, sample, settings, cfg, change).readable(), None


def held_out_evidence(cfg: Config, trial: Trial, taught: list[View], asked: View) -> Evidence:
    """The heads learn from some views of the sample, and are judged on one."""
    sample, features, labels = trial.sample, trial.features, torch.from_numpy(trial.sample.labels)
    scores = head_fit.held_out_scores(sample, torch.cat([whole for whole, _ in taught]), asked[0])
    prior = class_names.prior(cfg, trial.candidate.traits, sample, features)
    hints = [torch.zeros(()) if prior is None else (features - features.mean(0)) @ prior.T]
    if trial.tokens is not None:
        patch_logits = head_fit.held_out_patch_logits(sample, [tokens for _, tokens in taught], asked[1])
        hints = [share * patch_logits for share in PATCH_HEAD_SHARES]
    loss, logit_scale, hint = min(
        (
            (loss, logit_scale, hint)
            for hint in hints
            for logit_scale, loss in head_fit.losses_by_logit_scale(scores, labels, hint).items()
        ),
        key=lambda blend: blend[0],
    )
    logits = head_fit.logits_of_guessing(labels, len(sample.classes)) + hint + max(logit_scale, 1e-3) * scores
    numbers = np.unique(sample.group_of, return_inverse=True)[1]
    by_group = np.column_stack(
        [np.bincount(numbers, each) for each in label_kinds.losses_and_mistakes(logits, labels).T]
    )
    share_left = loss / head_fit.losses_by_logit_scale(scores, labels)[0]
    return Evidence(label_kinds.quick_score(logits, labels), loss, share_left, by_group)


def mirrored(pixels: np.ndarray) -> np.ndarray:
    return pixels[:, ::-1]


def upside_down(pixels: np.ndarray) -> np.ndarray:
    return pixels[::-1]


def grey(pixels: np.ndarray) -> np.ndarray:
    return pixels.mean(2, keepdims=True).astype(np.uint8).repeat(pixels.shape[2], axis=2)


# The share of its lead over guessing that a head must keep on changed images, for the change to count as harmless.
# Few subjects come upside down, so that takes more.
FLIPS = {"hflip": (mirrored, 0.85), "vflip": (upside_down, 0.95)}
KEPT_IN_GREY = 0.85
CLEAR_LEAD = 2  # standard errors. Mirrored digits have given a head a lead of 1, and then cost fine-tuning 5 points.


def changed_view(cfg: Config, trial: Trial, change: Change) -> View:
    settings = replace(trial.settings, purpose="Trying flips and colours")
    return read(cfg, trial.backbone, trial.sample, settings, trial.tokens is not None, change)[1:]


def kept_lead(cfg: Config, trial: Trial, changed: View) -> float:
    """A head that has next to no lead cannot show that a change is harmless."""
    evidence = ranks.on_rank_0(lambda: held_out_evidence(cfg, trial, [trial.view], changed))
    return (1 - evidence.share_left) / max(1 - trial.evidence.share_left, views.LEAST_LEAD)


def flip_probability(cfg: Config, trial: Trial, key: str) -> float:
    """A flip is used if learning from flipped images too helps a head on the plain ones of other groups.
    Where the difference could be chance, it is used if it is harmless."""
    flip, least_kept = FLIPS[key]
    flipped, kind = changed_view(cfg, trial, flip), flip.__name__.replace("_", "-")
    evidence = ranks.on_rank_0(lambda: held_out_evidence(cfg, trial, [trial.view, flipped], trial.view))
    lead = lead_over(evidence, trial.evidence)[0]
    is_used, reason = lead > 0, f"That {'helps' if lead > 0 else 'does harm'}"
    if abs(lead) < CLEAR_LEAD:
        is_used = kept_lead(cfg, trial, flipped) >= least_kept
        reason = f"That could be chance, and they look {'alike' if is_used else 'different'} to the model"
    probability = 0.5 if is_used else 0.0
    log(f"  Learning from {kind} images too gives the loss {evidence.loss:.3f}. {reason} ({key}: {probability})")
    return probability


def needs_colour(cfg: Config, trial: Trial) -> bool:
    """Then RandAugment would do harm."""
    if is_needed := kept_lead(cfg, trial, changed_view(cfg, trial, grey)) < KEPT_IN_GREY:
        log("  On grey images the model does worse, so training leaves the colours alone (aa: None)")
    return is_needed


def epochs_for(candidate: Candidate, images: int, device: torch.device, evidence: Evidence | None = None) -> int:
    """More where the head fit leaves much to learn. Without `evidence`, the most that it can come to."""
    if evidence and evidence.score >= GOOD_ENOUGH:
        return FEWEST_EPOCHS
    affordable = PASSES * max(images, TINY_SET) / candidate.cost
    needed = HARD_SET_IMAGES * min(1, evidence.share_left / HARD_SHARE if evidence else 1) ** 2
    fewest = GPU_EPOCHS if device.type == "cuda" else FEWEST_EPOCHS
    return int(np.clip(math.ceil(max(affordable, needed) / images), fewest, MOST_EPOCHS))


def recipe(trial: Trial, given: dict[str, Any], images: int, epochs: int) -> dict[str, Any]:
    options: dict[str, Any] = {"epochs": epochs, "eval_metric": "steady_loss"}
    if trial.candidate is not FALLBACK:
        options |= TRANSFORMER_RECIPE | {"warmup_epochs": given.get("epochs", epochs) / 4}
        options |= SMALLER_STEPS if images <= FEW_IMAGES else {}
        if trial.tokens is not None:
            options |= FOR_SMALL_DEFECTS
            if trial.evidence.share_left > HARD_SHARE / 2:  # then there is more to learn than to undo
                options["lr"] = TRANSFORMER_RECIPE["lr"]
        options["lr"] *= trial.candidate.traits.lr_scale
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


def loss_ratio(trial: Trial, seed: int) -> float:
    """The loss after fine-tuning, over that of the frozen heads, on the same held-out groups."""
    backbone, sample, settings = trial.backbone, trial.sample, trial.settings
    is_held_out = head_fit.folds_of(sample, FOLDS) == 0
    if is_held_out.all() or not is_held_out.any():
        return 1.0
    labels, rows, held_out = torch.from_numpy(sample.labels), np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)
    model = with_heads(trial, rows).to(settings.device, memory_format=memory_format(settings.device))
    tuned = replace(backbone, model=model)
    pixels = Pixels(sample, backbone.preprocess.evaluation_view)
    images = torch.from_numpy(np.stack([pixels[row] for row in range(len(sample))])).to(settings.device)

    @torch.no_grad()
    def held_out_loss() -> float:
        model.eval()
        with devices.autocast(settings.device, settings.dtype):
            logits = torch.cat([tuned.logits(few).float().cpu() for few in images[held_out].split(BATCH_SIZE)])
        return min(head_fit.losses_by_logit_scale(logits / 8, labels[held_out]).values())

    before = held_out_loss()
    runtime.seed_all(seed, device=settings.device)
    fine_tune(tuned, images[rows], labels[rows].to(settings.device), settings)
    after = held_out_loss()
    return after / max(before, 1e-6) if math.isfinite(after) else 1.0


def with_heads(trial: Trial, rows: np.ndarray) -> Any:
    """A copy of its backbone, and then a head that is fitted to these rows of the sample."""
    body, classes = copy.deepcopy(trial.backbone.model), len(trial.sample.classes)
    labels, class_weights = torch.from_numpy(trial.sample.labels[rows]), torch.ones(classes)
    if trial.tokens is None:
        weight, bias = logistic_regression(trial.features[rows], labels, class_weights)
    else:
        fitted = head_fit.both_heads(trial.features[rows], trial.tokens[rows], labels, class_weights)
        weight, bias, body.spots = (
            fitted.pop("head.weight"),
            fitted.pop("head.bias"),
            nn.Linear(trial.tokens.shape[2], classes),
        )
        body.load_state_dict(fitted, strict=False)
    head = nn.Linear(weight.shape[1], classes)
    head.load_state_dict({"weight": weight, "bias": bias})
    return nn.Sequential(body, head)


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
