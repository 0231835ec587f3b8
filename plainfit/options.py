"""The options of default.yaml: what each may be, and which go together. Never imports torch."""

import math
import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import yaml

from plainfit.commands import SCRIPTS
from plainfit.errors import UserError, read_text, suggestion
from plainfit.privacy import without_secrets
from plainfit.rules import (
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


class Config(SimpleNamespace):
    """Options as attributes. `typed`, which is no option, names those that came from a flag or the user's file."""

    __slots__ = ("typed",)
    typed: set[str]


DEFAULT_TEXT = read_text(SCRIPTS / "default.yaml")
SECTIONS = {name: keys for name, keys in yaml.load(DEFAULT_TEXT, ValueLoader).items() if keys}
DEFAULTS = {key: value for keys in SECTIONS.values() for key, value in keys.items()}
HEADINGS = {name.lower(): name for name in [*SECTIONS, "ImportConfig", "ExtraImport", "ExtraPath", "ExtraEnv"]}
NO_GROUPS = "none"  # as group_column, it turns the guessing of groups off
OPEN_LISTS = ("exclude", "amend")  # of any length, so such a flag given twice adds up
NO_RESUME = (
    "there is no option resume, because the same command resumes a run by itself. Drop it, and name the run's folder "
    "with --output-dir. To start a new run from a model, use --init-checkpoint."
)
NULLS = ("", "~", "null", "none")

RULES: dict[str, Rule] = {
    **dict.fromkeys(["output_dir", "preview", "class_map", "image_dir", "data_root", "cache_dir"], path),
    **dict.fromkeys(["data", "train_split", "val_split", "test_path", "init_checkpoint"], path),
    **dict.fromkeys(["batch_size", "validation_batch_size", "grad_accum_steps", "log_interval"], count),
    **dict.fromkeys(["hflip", "vflip", "reprob", "mixup_prob", "mixup_switch_prob", "bce_target_thresh"], share),
    **dict.fromkeys(["smoothing", "drop", "drop_path", "momentum", "ema_decay"], number(float, 0, 0.999999)),
    **dict.fromkeys(["lr", "clip_grad", "decay_epochs", "checkpoint_minutes", "head_penalty"], positive),
    **dict.fromkeys(["crop_pct", "layer_decay", "decay_rate"], positive_share),
    **dict.fromkeys(["cache", "freeze_bn_stats"], choice("auto", True, False)),
    **dict.fromkeys(["checkpoint_freq", "translate", "aug_repeats", "aug_splits", "epoch_repeats"], number(int)),
    **dict.fromkeys(["epochs", "head_fit_images", "patience"], number(int)),
    **dict.fromkeys(["color_jitter", "mixup", "cutmix", "weight_decay", "warmup_epochs", "min_lr"], number(float)),
    "folds": number(int, 0, 100),
    "fold": fold_number,
    **dict.fromkeys(["seed", "split_seed"], number(int, 0, 2**32 - 1)),
    "amp": choice("auto", True, False, "bf16", "fp16", bfloat16="bf16", float16="fp16"),
    "trace_steps": numbers(count, 2, rising=True),
    "val_fraction": number(float, 0, 0.9),
    "workers": number(int, 0, 512),
    "decode_scale": number(float, 1),
    "img_size": image_size,
    "in_chans": number(int, 1, 3),
    "mean": numbers(share, 1, 3),
    "std": numbers(positive_share, 1, 3),
    "crop_mode": crop_mode,
    "pixel_range": numbers(number(float, -math.inf), 2, rising=True),
    "exclude": several(text),
    "amend": several(path),
    **dict.fromkeys(["label_pattern", "group_pattern"], pattern),
    **dict.fromkeys(["path_column", "label_column", "group_column", "aa"], text),
    "interpolation": choice("nearest", "bilinear", "bicubic"),
    "scale": numbers(positive_share, 2, rising=True),
    "ratio": numbers(positive, 2, rising=True),
    "train_interpolation": choice("nearest", "bilinear", "bicubic", "random"),
    "remode": choice("const", "rand", "pixel"),
    "recount": count,
    "cutmix_minmax": numbers(positive_share, 2, rising=True),
    "mixup_mode": choice("batch", "pair", "elem"),
    "balance": choice("none", "weights", "sampling"),
    "lr_scaling": choice("none", "linear", "sqrt"),
    "sched": lambda raw: text(raw).strip().lower(),  # train.py has the schedules
    "eval_metric": choice("top1", "balanced_accuracy", "macro_f1", "loss", "steady_loss", "map", "micro_f1"),
}


# For these, null means "choose for me". For the others it is a value like any other, and means "off".
CHOSEN_IF_NULL = {"lr", "img_size", "in_chans", "mean", "std", "crop_pct", "crop_mode", "interpolation", "pixel_range"}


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
        return (RULES.get(key) or rule_like(DEFAULTS[key]))(raw)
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
    return {key: value for key, value in values.items() if value is not None or key not in CHOSEN_IF_NULL}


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


def idle_options(cfg: Config) -> list[str]:
    """Notes on options that were set but that another option switches off."""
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
    return [
        f"{key} has no effect {why}" for is_off, keys, why in switched_off for key in keys if is_off and key in given
    ]


def to_yaml(cfg: Config) -> str:
    """Without secrets, since people pass run folders on."""
    values = without_secrets({key: getattr(cfg, key) for key in DEFAULTS})
    sections = {section: {key: values[key] for key in keys} for section, keys in SECTIONS.items()}
    extras = {"ExtraPath": cfg.ExtraPath} | ({"ExtraImport": cfg.ExtraImport} if cfg.ExtraImport else {})
    text = yaml.safe_dump(extras | sections, sort_keys=False, allow_unicode=True)
    if cfg.ExtraEnv:
        return f"# ExtraEnv set {list(cfg.ExtraEnv)}. Their values are not stored.\n{text}"
    return text
