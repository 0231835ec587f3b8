"""--init-checkpoint with one of our own models: the update is made as that model was."""

import os
from contextlib import suppress
from typing import Any

from plainfit.errors import UserError
from plainfit.logs import log
from plainfit.models import checkpoint, loading
from plainfit.models.backbones import traits_of
from plainfit.options.options import (
    DEFAULTS,
    Config,
    Stage,
    check_combinations,
    chosen_by_user,
    keys_of,
    seed_of_split,
    updated,
)
from plainfit.recipes import auto

# The others depend on the machine, or on the size of the set.
RECIPE = [
    key
    for key in keys_of(Stage.SETUP, Stage.AUGMENTING, Stage.LOOP)
    if key not in ("init_checkpoint", "pretrained", "sync_bn", "freeze_bn_stats")
]


def with_earlier_split(typed: Config) -> Config:
    """On the same set, the same images are held out and the same groups are kept together."""
    start, given = loading.start_of(typed.init_checkpoint), chosen_by_user(typed)
    earlier = DEFAULTS | (start.get("config", {}) if checkpoint.is_ours(start) else {})
    if not (earlier["data"] and typed.data) or os.path.abspath(earlier["data"]) != os.path.abspath(typed.data):
        return typed
    kept: dict[str, Any] = {}
    if not given.keys() & {"group_column", "group_pattern"}:
        kept |= {key: earlier[key] for key in ("group_column", "group_pattern") if earlier[key]}
    if earlier["val_fraction"] and not (earlier["folds"] or given.keys() & {"val_fraction", "split_seed", "folds"}):
        seed = seed_of_split(updated(typed, seed=earlier["seed"], split_seed=earlier["split_seed"]))
        kept |= {"split_seed": seed} if seed != typed.seed else {}
        kept |= {"val_fraction": earlier["val_fraction"]} if earlier["val_fraction"] != typed.val_fraction else {}
    if kept:
        log(f"Splitting as the earlier run did: {', '.join(f'{key}: {value}' for key, value in kept.items())}")
    return updated(typed, **kept)


def with_bank_made_anew(typed: Config, is_resumed: bool) -> Config:
    """A model of good parts has no weights to go on from. Its bank is filled again, at the same image size."""
    try:
        start = loading.start_of(typed.init_checkpoint)
    except UserError:
        if not is_resumed:
            raise
        return typed  # a resume does not need the file, which may be gone
    if not (checkpoint.is_ours(start) and traits_of(start["model_name"]).knows_one_class):
        return typed
    log(
        f"{typed.init_checkpoint} is a model of good parts, so its bank is filled again from this command's images. "
        "To keep the earlier ones in it, give those as --data and the new ones with --amend."
    )
    view = {
        key: getattr(typed, key) or start["preprocess"].get(key) for key in ("img_size", "crop_mode", "pixel_range")
    }
    return updated(typed, model="auto", init_checkpoint=None, **view)


def with_earlier_recipe(cfg: Config, classes: list[str]) -> Config:
    """Under the options that the user gave. A model for quite other classes is only a start, and brings no recipe."""
    start, given = loading.start_of(cfg.init_checkpoint), chosen_by_user(cfg)
    if not (checkpoint.is_ours(start) and "config" in start):
        return cfg
    earlier = DEFAULTS | start["config"] | (auto.FROZEN_RECIPE if "pile" in start else {})
    is_frozen = earlier["freeze_backbone"]
    if given.get("freeze_backbone", is_frozen) != is_frozen or not (is_frozen or set(classes) & set(start["classes"])):
        return cfg
    recipe = {key: earlier[key] for key in RECIPE if key not in given and earlier[key] != DEFAULTS[key]}
    if "epochs" in given and "warmup_epochs" in recipe:
        recipe["warmup_epochs"] *= (cfg.epochs or DEFAULTS["epochs"]) / earlier["epochs"]
    if any(given.get(key) for key in keys_of(Stage.AUGMENTING)):
        recipe.pop("no_aug", None)
    kept: dict[str, Any] = {}
    for key, value in auto.without_clashes(recipe, given).items():
        with suppress(UserError):  # it does not go with this command's options
            check_combinations(updated(cfg, **kept, **{key: value}))
            kept[key] = value
    if kept:
        how = "Its backbone stays frozen" if is_frozen else "It is fine-tuned"
        log(f"{how}, with its own recipe: {', '.join(f'{key}: {value}' for key, value in kept.items())}")
    return updated(cfg, **kept)
