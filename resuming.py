"""Which options a resumed run has, and whether a command may resume it at all."""

from pathlib import Path
from typing import Any

import config
import runtime
from config import Config
from errors import UserError, some
from runtime import log
from splits import Splits

# A resume takes these from its own command. Where the data lies is among them, because its content is compared.
LOCAL_OPTIONS = {
    *("output_dir", "device", "compile", "deterministic", "workers", "pin_memory", "cache", "cache_dir"),
    *("log_interval", "checkpoint_freq", "checkpoint_minutes", "use_tsboard", "profile", "trace_steps", "preview"),
    *("data", "train_split", "val_split", "class_map", "image_dir", "data_root", "data_download", "test_path"),
    "validation_batch_size",
}
# These may differ on a resume. Those that are not local keep the run's value until the command gives another.
FREE_OPTIONS = LOCAL_OPTIONS | {"amp", "patience", "path_column", "label_column", "label_pattern", "exclude"}


def start_afresh(folder: Path | str) -> str:
    return f"To start afresh, choose another --output-dir or delete {folder}."


def with_stored_options(cfg: Config, saved: dict[str, Any]) -> Config:
    """What the run resolved at its start, under what this command gives. No default of today plays a part."""
    given = config.chosen_by_user(cfg)
    kept = {
        key: stored
        for key, stored in saved["config"].items()
        if key not in LOCAL_OPTIONS and (key not in given or stands_for(key, given[key], stored))
    }
    return config.updated(cfg, **kept)


def stands_for(key: str, given: Any, stored: Any) -> bool:
    """Whether `stored` is what `given` was resolved to."""
    if key in ("model", "freeze_bn_stats"):
        return given == "auto"
    if key == "init_checkpoint":  # it is not read again, so it may have moved or gone
        return Path(given).name == Path(stored or "").name
    if key in ("img_size", "mean", "std"):  # one number stands for all
        return len(given) == 1 and set(stored) == set(given)
    return False


def refuse_changes(cfg: Config, saved: dict[str, Any], splits: Splits) -> None:
    """Refuse what would make this another run."""
    before, world_size = config.DEFAULTS | saved["config"], saved["training"]["world_size"]
    classes = splits.train.classes
    free = FREE_OPTIONS | ({"epochs"} if cfg.epochs > before["epochs"] else set())
    step_images_before = before["batch_size"] * before["grad_accum_steps"] * world_size
    if cfg.batch_size * cfg.grad_accum_steps * runtime.WORLD_SIZE == step_images_before:
        free |= {"batch_size", "grad_accum_steps"}
    changes = [
        f"{key} ({before[key]} is now {getattr(cfg, key)})"
        for key in config.DEFAULTS
        if key not in free and getattr(cfg, key) != before[key]
    ]
    if classes != saved["classes"]:
        changes.append(f"classes ({some(saved['classes'], 5)} are now {some(classes, 5)})")
    elif splits.fingerprints != saved["training"]["progress"]["data"]:
        changes.append(f"data (the images or labels are no longer those of {before['data']} at the start)")
    if changes:
        raise UserError(
            f"{cfg.output_dir} holds a run that this command would alter: {'; '.join(changes)}. "
            f"To resume it, undo the change. {start_afresh(cfg.output_dir)}"
        )
    if world_size != runtime.WORLD_SIZE:
        log(f"The run had {world_size} processes and now has {runtime.WORLD_SIZE}")


def is_same_run(options: dict[str, Any], others: dict[str, Any]) -> bool:
    fixed = options.keys() & others.keys() - FREE_OPTIONS - {"epochs", "batch_size", "grad_accum_steps"}
    return bool(others) and all(options[key] == others[key] for key in fixed)
