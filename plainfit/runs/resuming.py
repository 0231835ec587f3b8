"""Resume a run: with which options, and whether the command would make it another run."""

import os
import re
from pathlib import Path
from typing import Any

import torch

from plainfit.errors import UserError
from plainfit.imaging.folders import is_table
from plainfit.job.process import WORLD_SIZE
from plainfit.logs import log
from plainfit.options import arguments
from plainfit.options.moved_paths import PATH_OPTIONS, relocated
from plainfit.options.options import DEFAULTS, Config, Stage, chosen_by_user, keys_of, seed_of_split, updated
from plainfit.runs.run_state import Progress, Run, load_state
from plainfit.splits.splits import Splits


def start_afresh(folder: Path | str) -> str:
    return f"To start afresh, choose another --output-dir or delete {folder}."


# A resume takes these from its own command. Where the data lies is among them, because its content is compared.
LOCAL_OPTIONS = {*keys_of(Stage.MACHINE, Stage.LOGGING), "data"}
# These may differ on a resume. Those that are not local keep the run's value until the command gives another.
FREE_OPTIONS = {*LOCAL_OPTIONS, *keys_of(Stage.PARTS, Stage.READING), "amp", "patience"}


def with_stored_options(cfg: Config, stored_options: dict[str, Any]) -> Config:
    """What the run resolved at its start, under what this command gives. No default of today plays a part."""
    given = chosen_by_user(cfg)
    kept = {
        key: stored
        for key, stored in relocated(stored_options, cfg.output_dir, cfg.data).items()
        if key not in LOCAL_OPTIONS and (key not in given or stands_for(key, given[key], stored))
    }
    for key in kept.keys() & PATH_OPTIONS:
        paths = kept[key] if isinstance(kept[key], list) else [kept[key] or ""]
        for path in (path for path in paths if os.path.isabs(path) and not re.search(r"[*?{]", path)):
            if not os.path.exists(path) and (key != "exclude" or is_table(path)):
                raise UserError(f"the run's {key}, {path}, is gone. Give its new place with {arguments.flag(key)}.")
    return updated(cfg, **kept)


def stands_for(key: str, given: Any, stored: Any) -> bool:
    """Whether `stored` is what `given` was resolved to."""
    if key in ("model", "freeze_bn_stats"):
        return given == "auto"
    if key in ("img_size", "mean", "std"):  # one number stands for all
        return len(given) == 1 and set(stored) == set(given)
    return False


def differs(key: str, value: Any, other: Any) -> bool:
    if key == "init_checkpoint":  # it may have moved, and once training has begun it may be gone
        return Path(value or "").name != Path(other or "").name
    return value != other


def is_same_run(options: dict[str, Any], others: dict[str, Any]) -> bool:
    fixed = options.keys() & others.keys() - FREE_OPTIONS - {"epochs", "batch_size", "grad_accum_steps"}
    fixed -= {"split_seed"} if None in (options.get("split_seed"), others.get("split_seed")) else set()
    return bool(others) and not any(differs(key, options[key], others[key]) for key in fixed)


def altered(cfg: Config, changes: list[str]) -> UserError:
    return UserError(
        f"{cfg.output_dir} holds a run that this command would alter: {'; '.join(changes)}. "
        f"To resume it, undo the change. {start_afresh(cfg.output_dir)}"
    )


def refuse_changes(cfg: Config, saved: dict[str, Any], splits: Splits) -> None:
    """Refuse what would make this another run."""
    before = DEFAULTS | saved["config"]
    free = FREE_OPTIONS | ({"epochs"} if cfg.epochs > before["epochs"] else set())
    free |= {"split_seed"} if seed_of_split(cfg) == seed_of_split(Config(**before)) else set()
    if processes_meant(cfg, saved):
        free |= {"batch_size", "grad_accum_steps"}
    changes = [
        f"{key} ({before[key]} is now {getattr(cfg, key)})"
        for key in DEFAULTS
        if key not in free and differs(key, getattr(cfg, key), before[key])
    ]
    if splits.fingerprints != saved["training"]["progress"]["data"]:
        changes.append(f"data (the images or labels are no longer those of {before['data']} at the start)")
    if changes:
        raise altered(cfg, changes)


def processes_meant(cfg: Config, saved: dict[str, Any]) -> int | None:
    """With how many processes the batch of `cfg` makes the run's total batch: the run's own number, or today's."""
    training, before = saved["training"], DEFAULTS | saved["config"]
    processes = training["progress"].get("processes", training["world_size"])
    total = before["batch_size"] * before["grad_accum_steps"] * processes
    fitting = (count for count in (processes, WORLD_SIZE) if cfg.batch_size * cfg.grad_accum_steps * count == total)
    return next(fitting, None)


def with_total_batch(cfg: Config, progress: Progress) -> Config:
    """After an elastic change, accumulation keeps the total batch of the run, where that divides."""
    steps, rest = divmod(cfg.grad_accum_steps * progress.processes, WORLD_SIZE)
    if rest or progress.processes == progress.lr_processes == WORLD_SIZE:
        return cfg
    scaling = {"none": 0, "linear": 1, "sqrt": 0.5}[cfg.lr_scaling]  # the same total batch takes the same rate
    return updated(cfg, grad_accum_steps=steps, lr=cfg.lr * (progress.lr_processes / WORLD_SIZE) ** scaling)


def describe_total_batch(run: Run, processes_before: int) -> None:
    cfg, processes = run.cfg, run.progress.processes
    steps = with_total_batch(cfg, run.progress).grad_accum_steps
    was, total = cfg.batch_size * cfg.grad_accum_steps * processes, cfg.batch_size * steps * WORLD_SIZE
    effect = f"stays {total}, with grad_accum_steps {steps}" if total == was else f"was {was} and is now {total}"
    if processes_before != WORLD_SIZE or total != was:
        log(f"The run had {processes_before} processes and now has {WORLD_SIZE}. The total batch {effect}.")


def restore(run: Run, saved: dict[str, Any]) -> None:
    training = saved["training"]
    run.model.load_state_dict(training["live_model"] or saved["model"])
    now, before = (
        [(len(group["params"]), group.get("lr_scale", 1)) for group in groups]
        for groups in (run.optimizer.param_groups, training["optimizer"]["param_groups"])
    )
    if now != before:
        raise UserError(f"train.py now gives other parameter groups than this run had. {start_afresh(run.folder)}")
    run.optimizer.load_state_dict(training["optimizer"])
    # Fused optimizers assume one layout, and another device may have saved another.
    for parameter, state in run.optimizer.state.items():
        for key, value in state.items():
            is_per_weight = isinstance(value, torch.Tensor) and value.shape == parameter.shape
            if is_per_weight and value.stride() != parameter.stride():
                state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
    if training["scaler"]:
        run.scaler.load_state_dict(training["scaler"])
    extra = training.get("extra_state", {})
    if extra.keys() != run.extra_state.keys():
        raise UserError(
            f"this run's extra_state had {list(extra)}, and train.py now gives another. {start_afresh(run.folder)}"
        )
    for name, state in extra.items():
        try:
            load_state(run.extra_state[name], state)
        except (RuntimeError, ValueError, KeyError) as error:
            raise UserError(
                f"extra_state['{name}'] no longer fits this run: {error} {start_afresh(run.folder)}"
            ) from None
    run.progress = Progress(
        **{"lr_processes": training["world_size"]}
        | training["progress"]
        | {"processes": processes_meant(run.cfg, saved)}
    )
    describe_total_batch(run, training["world_size"])
