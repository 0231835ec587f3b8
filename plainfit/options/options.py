"""The options of default.yaml: what each may be, and which go together. Never imports torch."""

import math
import os
from enum import Enum
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import yaml

from plainfit.commands import SCRIPTS
from plainfit.errors import UserError, read_text, suggestion
from plainfit.options.rules import (
    Rule,
    ValueLoader,
    choice,
    count,
    crop_mode,
    fold_number,
    image_size,
    number,
    numbers,
    path,
    pattern,
    positive,
    positive_share,
    rule_like,
    several,
    share,
    text,
)
from plainfit.privacy import public_name


class Config(SimpleNamespace):
    """Options as attributes. `typed`, which is no option, names those that came from a flag or the user's file."""

    __slots__ = ("typed",)
    typed: set[str]


DEFAULT_TEXT = read_text(SCRIPTS / "default.yaml")
SECTIONS = {name: keys for name, keys in yaml.load(DEFAULT_TEXT, ValueLoader).items() if keys}
DEFAULTS = {key: value for keys in SECTIONS.values() for key, value in keys.items()}
HEADINGS = {name.lower(): name for name in [*SECTIONS, "ImportConfig", "ExtraImport", "ExtraPath", "ExtraEnv"]}
NO_GROUPS = "none"  # as group_column, it turns the guessing of groups off
NO_RESUME = (
    "there is no option resume, because the same command resumes a run by itself. Drop it, and name the run's folder "
    "with --output-dir. To start a new run from a model, use --init-checkpoint."
)
NULLS = ("", "~", "null", "none")


class Stage(Enum):
    """Where an option acts. The first two alter no result, apart from its rounding."""

    MACHINE = "each machine of a job may have its own"
    LOGGING = "the same on all machines, as they log, validate and save together"
    PARTS = "where the images are"
    READING = "which of them are used, and their labels"
    SPLITTING = "which train and which validate"
    MODEL = "what is trained"
    PREPROCESSING = "how the model sees an image; null takes the model's own value"
    SETUP = "read once, when training begins"
    AUGMENTING = "the random part of a batch"
    LOOP = "read at every step"


class Option(NamedTuple):
    stage: Stage = Stage.LOOP
    rule: Rule | None = None  # None goes by the type of its default
    is_path: bool = False
    adds_up: bool = False  # a list of any length, so that a flag which is given twice extends it


def rows(stage: Stage, rule: Rule | None, keys: str, **properties: bool) -> dict[str, Option]:
    return dict.fromkeys(keys.split(), Option(stage, rule, **properties))


whole, amount, below_one = number(int), number(float), number(float, 0, 0.999999)
PROPERTIES = {
    **rows(Stage.MACHINE, path, "output_dir cache_dir", is_path=True),
    **rows(Stage.MACHINE, None, "device compile pin_memory data_download profile use_tsboard"),
    **rows(Stage.MACHINE, number(int, 0, 512), "workers"),
    **rows(Stage.MACHINE, choice("auto", True, False), "cache"),
    **rows(Stage.MACHINE, positive, "checkpoint_minutes"),
    **rows(Stage.LOGGING, path, "preview", is_path=True),
    **rows(Stage.LOGGING, None, "deterministic"),
    **rows(Stage.LOGGING, count, "log_interval validation_batch_size"),
    **rows(Stage.LOGGING, whole, "checkpoint_freq"),
    **rows(Stage.LOGGING, numbers(count, 2, rising=True), "trace_steps"),
    **rows(Stage.PARTS, path, "data train_split val_split test_path", is_path=True),
    **rows(Stage.READING, path, "class_map image_dir data_root", is_path=True),
    **rows(Stage.READING, several(text), "exclude", is_path=True, adds_up=True),
    **rows(Stage.READING, several(path), "amend", is_path=True, adds_up=True),
    **rows(Stage.READING, text, "path_column label_column"),
    **rows(Stage.READING, pattern, "label_pattern"),
    **rows(Stage.SPLITTING, number(float, 0, 0.9), "val_fraction"),
    **rows(Stage.SPLITTING, number(int, 0, 2**32 - 1), "split_seed"),
    **rows(Stage.SPLITTING, number(int, 0, 100), "folds"),
    **rows(Stage.SPLITTING, fold_number, "fold"),
    **rows(Stage.SPLITTING, text, "group_column"),
    **rows(Stage.SPLITTING, pattern, "group_pattern"),
    **rows(Stage.SPLITTING, None, "find_copies"),
    **rows(Stage.MODEL, None, "model model_kwargs multi_label"),
    **rows(Stage.MODEL, number(int, 0, 2**32 - 1), "seed"),
    **rows(Stage.MODEL, choice("auto", True, False, "bf16", "fp16", bfloat16="bf16", float16="fp16"), "amp"),
    **rows(Stage.PREPROCESSING, image_size, "img_size"),
    **rows(Stage.PREPROCESSING, number(int, 1, 3), "in_chans"),
    **rows(Stage.PREPROCESSING, numbers(share, 1, 3), "mean"),
    **rows(Stage.PREPROCESSING, numbers(positive_share, 1, 3), "std"),
    **rows(Stage.PREPROCESSING, positive_share, "crop_pct"),
    **rows(Stage.PREPROCESSING, crop_mode, "crop_mode"),
    **rows(Stage.PREPROCESSING, choice("nearest", "bilinear", "bicubic"), "interpolation"),
    **rows(Stage.PREPROCESSING, numbers(number(float, -math.inf), 2, rising=True), "pixel_range"),
    **rows(Stage.SETUP, path, "init_checkpoint", is_path=True),
    **rows(Stage.SETUP, None, "pretrained sync_bn opt opt_kwargs ema"),
    **rows(Stage.SETUP, whole, "epochs epoch_repeats head_fit_images patience"),
    **rows(Stage.SETUP, below_one, "drop drop_path momentum ema_decay"),
    **rows(Stage.SETUP, amount, "weight_decay"),
    **rows(Stage.SETUP, positive, "head_penalty"),
    **rows(Stage.SETUP, positive_share, "layer_decay"),
    **rows(Stage.SETUP, number(float, 1), "decode_scale"),
    **rows(Stage.SETUP, choice("none", "weights", "sampling"), "balance"),
    **rows(
        Stage.SETUP,
        choice("top1", "balanced_accuracy", "macro_f1", "loss", "steady_loss", "map", "micro_f1"),
        "eval_metric",
    ),
    **rows(Stage.AUGMENTING, None, "no_aug resplit"),
    **rows(Stage.AUGMENTING, numbers(positive_share, 2, rising=True), "scale cutmix_minmax"),
    **rows(Stage.AUGMENTING, numbers(positive, 2, rising=True), "ratio"),
    **rows(Stage.AUGMENTING, whole, "translate aug_repeats aug_splits"),
    **rows(Stage.AUGMENTING, share, "hflip vflip reprob mixup_prob mixup_switch_prob"),
    **rows(Stage.AUGMENTING, amount, "color_jitter mixup cutmix"),
    **rows(Stage.AUGMENTING, text, "aa"),
    **rows(Stage.AUGMENTING, count, "recount"),
    **rows(Stage.AUGMENTING, choice("nearest", "bilinear", "bicubic", "random"), "train_interpolation"),
    **rows(Stage.AUGMENTING, choice("const", "rand", "pixel"), "remode"),
    **rows(Stage.AUGMENTING, choice("batch", "pair", "elem"), "mixup_mode"),
    **rows(Stage.LOOP, count, "batch_size grad_accum_steps"),
    **rows(Stage.LOOP, positive, "lr clip_grad decay_epochs"),
    **rows(Stage.LOOP, amount, "warmup_epochs min_lr"),
    **rows(Stage.LOOP, positive_share, "decay_rate"),
    **rows(Stage.LOOP, below_one, "smoothing"),
    **rows(Stage.LOOP, share, "bce_target_thresh"),
    **rows(Stage.LOOP, choice("auto", True, False), "freeze_bn_stats"),
    **rows(Stage.LOOP, choice("none", "linear", "sqrt"), "lr_scaling"),
    **rows(Stage.LOOP, lambda raw: text(raw).strip().lower(), "sched"),  # train.py has the schedules
}
OPTIONS = {key: PROPERTIES.get(key, Option()) for key in DEFAULTS}  # one that you add to default.yaml needs no row


def keys_of(*stages: Stage) -> list[str]:
    return [key for key, option in OPTIONS.items() if option.stage in stages]


def convert(key: str, raw: Any, where: str) -> Any:
    if key == "resume":
        raise UserError(f"{where}: {NO_RESUME}")
    if key not in DEFAULTS:
        raise UserError(f"{where}: unknown option '{key}'.{suggestion(key, [*DEFAULTS, *HEADINGS.values()])}")
    if key == "group_column" and raw in (NO_GROUPS, NO_GROUPS.upper()):  # Python's None is null here too
        return NO_GROUPS
    if DEFAULTS[key] is None and str(raw).lower() in NULLS:
        return None
    try:
        return (OPTIONS[key].rule or rule_like(DEFAULTS[key]))(raw)
    except ValueError as wanted:
        raise UserError(f"{where}: {key} must be {wanted}, not {raw!r}") from None


def from_python(key: str, value: Any) -> Any:
    """An option that a program gives as an argument, checked like a flag."""
    if isinstance(value, dict) or value is None:
        return value
    return convert(key, list(map(str, value)) if isinstance(value, list | tuple) else str(value), key)


def is_list_file(name: str) -> bool:
    return name.lower().endswith((".csv", ".tsv", ".txt", ".jsonl")) and os.path.isfile(name)


def input_files(cfg: Config) -> set[Path]:
    """The files that a command's options give it to read."""
    given = [value for key, value in vars(cfg).items() if key not in ("output", "embeddings", "preview", "review")]
    names = [name for value in given for name in (value if isinstance(value, list) else [value])]
    return {Path(name).resolve() for name in names if isinstance(name, str) and os.path.isfile(name)}


def chosen_by_user(cfg: Config) -> dict[str, Any]:
    """The options that the user gave a value, even if it is the default's."""
    keys = {*changed(cfg), *getattr(cfg, "typed", ())}
    values = {key: getattr(cfg, key) for key in DEFAULTS if key in keys}
    chosen_if_null = {"lr", *keys_of(Stage.PREPROCESSING)}  # for the others, null is a value and means "off"
    return {key: value for key, value in values.items() if value is not None or key not in chosen_if_null}


def updated(cfg: Config, **options: Any) -> Config:
    """A copy: options are never changed in place."""
    copy = Config(**vars(cfg) | options)
    copy.typed = getattr(cfg, "typed", set())
    return copy


def completed(cfg: Config, **options: Any) -> Config:
    """Likewise, with defaults for the options that another script's, or a program's, `cfg` lacks."""
    return Config(**DEFAULTS | vars(cfg) | options)


def mixes(cfg: Config) -> bool:
    return bool(cfg.mixup or cfg.cutmix or cfg.cutmix_minmax) and not cfg.no_aug


def named_group_column(cfg: Config) -> str | None:
    return None if cfg.group_column == NO_GROUPS else cfg.group_column


def seed_of_split(cfg: Config) -> int:
    return cfg.seed if cfg.split_seed is None else cfg.split_seed


def guesses_groups(cfg: Config) -> bool:
    return cfg.group_column != NO_GROUPS


def check_combinations(cfg: Config) -> None:
    has_weights = cfg.pretrained or cfg.init_checkpoint
    if not cfg.data:
        raise UserError("no data was given. Pass --data DIR, with one folder of images for each class")
    for key in ("output_dir", "cache_dir"):
        if "://" in (getattr(cfg, key) or ""):
            raise UserError(f"{key} must be a folder, and not a URL. Give one on a disk that outlives the machine.")
    if cfg.in_chans == 2:
        raise UserError("in_chans must be 1 (grey) or 3 (colour)")
    if cfg.aug_splits == 1:
        raise UserError("aug_splits must be 0, or at least 2")
    if cfg.aug_splits and (cfg.no_aug or not (cfg.aa or cfg.color_jitter or cfg.reprob)):
        raise UserError("aug_splits needs views that differ: set aa, color_jitter or reprob, and not no_aug")
    if cfg.aug_splits and (mixes(cfg) or cfg.bce_loss or cfg.balance == "weights"):
        raise UserError("aug_splits has a loss of its own: turn off mixup, cutmix, bce_loss and balance: weights")
    if mixes(cfg) and cfg.batch_size < 2:
        raise UserError("mixup and cutmix need a batch_size of at least 2")
    if (cfg.freeze_backbone or cfg.freeze_bn_stats is True) and not has_weights:
        raise UserError("there are only random weights to freeze: set pretrained or init_checkpoint")
    if cfg.freeze_backbone and cfg.layer_decay:
        raise UserError("layer_decay has no layers to act on with freeze_backbone: drop one")
    folds_needed = 2 if cfg.fold == "all" else cfg.fold
    if cfg.folds == 1 or folds_needed > max(1, cfg.folds):
        raise UserError("folds must be at least 2, and fold one of 1 to folds, or all")
    if cfg.patience and cfg.fold == "all":
        raise UserError("patience needs a validation split, and the last model of fold: all has none")
    if cfg.folds and not cfg.val_fraction:
        raise UserError("folds and val_fraction: 0 exclude each other")
    if cfg.patience and not cfg.val_fraction:
        raise UserError("patience needs a validation split, and val_fraction is 0")
    if named_group_column(cfg) and cfg.group_pattern:
        raise UserError("give group_column or group_pattern, not both")
    if cfg.pixel_range and len(set(cfg.pixel_range)) == 1:
        raise UserError("pixel_range needs two different values")
    if cfg.model == "auto" and (not cfg.pretrained or cfg.init_checkpoint or cfg.model_kwargs):
        raise UserError(
            "model: auto compares pretrained models: drop pretrained: false, init_checkpoint and model_kwargs"
        )
    if cfg.multi_label and (cfg.aug_splits or cfg.balance == "sampling"):
        raise UserError("multi_label does not work with aug_splits or balance: sampling. Use balance: weights")
    if cfg.multi_label and chosen_by_user(cfg).get("eval_metric") in ("top1", "balanced_accuracy"):
        raise UserError("with multi_label, eval_metric is one of map, micro_f1, macro_f1, loss and steady_loss")
    if cfg.eval_metric in ("map", "micro_f1") and not cfg.multi_label:
        raise UserError(f"eval_metric: {cfg.eval_metric} needs multi_label")
    if cfg.min_lr > (cfg.lr or 0):
        raise UserError("min_lr needs an lr that is at least as high")


def changed(cfg: Config) -> dict[str, Any]:
    return {key: getattr(cfg, key) for key, default in DEFAULTS.items() if getattr(cfg, key) != default}


def idle_options(cfg: Config) -> dict[str, str]:
    """The options that were set but that another option switches off, each with the reason."""
    crops = ["scale", "ratio", "translate", "hflip", "vflip", "train_interpolation", "decode_scale"]
    switched_off = [  # when, which options, and why
        (cfg.no_aug, [*crops, "color_jitter", "aa", "reprob", "mixup", "cutmix", "cutmix_minmax"], "with no_aug"),
        (cfg.aa and "3a" not in cfg.aa, ["color_jitter"], "with aa, as in timm"),
        (not cfg.reprob, ["remode", "recount", "resplit"], "without reprob"),
        (not mixes(cfg), ["mixup_prob", "mixup_switch_prob", "mixup_mode"], "without mixup or cutmix"),
        (cfg.sched != "step", ["decay_epochs", "decay_rate"], "without sched: step"),
        (cfg.sched in ("step", "constant"), ["min_lr"], f"with sched: {cfg.sched}"),
        (not cfg.val_fraction, ["split_seed"], "without a validation split"),
        (cfg.freeze_backbone, ["freeze_bn_stats"], "with freeze_backbone"),
        (not (cfg.pretrained or cfg.init_checkpoint), ["head_fit_images"], "without pretrained or init_checkpoint"),
        (not (cfg.head_fit_images and (cfg.pretrained or cfg.init_checkpoint)), ["head_penalty"], "without a head fit"),
        (cfg.folds, ["val_fraction"], "with folds"),
        (not cfg.val_fraction or cfg.fold == "all", ["eval_metric"], "without a validation split"),
        (cfg.multi_label, ["bce_loss"], "with multi_label, which always uses it"),
        (not cfg.ema, ["ema_decay"], "without ema"),
        (not (cfg.bce_loss or cfg.multi_label), ["bce_target_thresh"], "without bce_loss"),
        (cfg.bce_loss and not (mixes(cfg) or cfg.smoothing), ["bce_target_thresh"], "without mixing or smoothing"),
    ]
    given = changed(cfg)
    return {key: why for is_off, keys, why in switched_off for key in keys if is_off and key in given}


def without_secrets(options: dict[str, Any]) -> dict[str, Any]:
    return options | {key: public_name(options[key]) for key in keys_of(Stage.PARTS) if options.get(key)}


def to_yaml(cfg: Config) -> str:
    """Without secrets, since people pass run folders on."""
    values = without_secrets({key: getattr(cfg, key) for key in DEFAULTS})
    sections = {section: {key: values[key] for key in keys} for section, keys in SECTIONS.items()}
    extras = {"ExtraPath": cfg.ExtraPath} | ({"ExtraImport": cfg.ExtraImport} if cfg.ExtraImport else {})
    text = yaml.safe_dump(extras | sections, sort_keys=False, allow_unicode=True)
    if cfg.ExtraEnv:
        return f"# ExtraEnv set {list(cfg.ExtraEnv)}. Their values are not stored.\n{text}"
    return text
