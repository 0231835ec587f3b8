"""A run's state and its folder: who owns the folder, what is saved there, and whether a command may resume it."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from timm.utils import ModelEmaV3
from torch import nn

import checkpoint
import config
import report
import runtime
from checkpoint import write_atomically
from config import Config
from errors import UserError, some
from metrics import Scores
from models import Classifier
from runtime import log
from splits import Splits
from tables import csv_bytes, safe_text

DIVERGED = "Lower lr, lengthen warmup_epochs or set clip_grad, with another --output-dir; or resume with --amp false."
LOCK_WAIT_SECONDS = 10  # the ranks of a killed torchrun need a moment to save and leave
# These may differ on a resume. Where the data lies is among them, because its content is compared instead.
FREE_OPTIONS = {
    *("output_dir", "device", "amp", "compile", "deterministic", "workers", "pin_memory", "cache", "cache_dir"),
    *("log_interval", "checkpoint_freq", "checkpoint_minutes", "use_tsboard", "profile", "trace_steps", "preview"),
    *("data", "train_split", "val_split", "class_map", "path_column", "label_column", "image_dir", "data_root"),
    *("data_download", "test_path", "validation_batch_size", "patience"),
}


@dataclass
class Progress:
    """Where a run stands. With the seed, this decides all that happens next: no generator is saved."""

    data: list[str]  # fingerprints of the training and validation images
    shard_lanes: list[int] | None = None
    epoch: int = 1  # the one under way
    position: int = 0  # images of it that are done, over all ranks
    step: int = 0  # optimizer steps since the start
    lr: float = 0.0  # of the latest step
    loss_sum: float = 0.0
    images_seen: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)  # the lines of log.txt
    best: dict[str, Any] | None = None  # `epoch` (0 is the head fit) and the scores
    best_sections: dict[str, str] = field(default_factory=dict)  # its part of report.html
    head_fit_top1: float | None = None
    skipped: dict[str, str] = field(default_factory=dict)  # unreadable images, and why
    step_log: str = field(default_factory=lambda: time.strftime("%Y%m%d_%H%M%S.log.json"))
    step_log_bytes: int = 0


@dataclass
class Run:
    cfg: Config
    device: torch.device
    dtype: torch.dtype | None  # of mixed precision
    classifier: Classifier  # its model is the one that is evaluated and shipped: the moving average, if there is one
    model: nn.Module  # the one that learns
    ema: ModelEmaV3 | None
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler
    progress: Progress
    saved_at: float = field(default_factory=time.monotonic)

    @property
    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters())

    @property
    def folder(self) -> Path:
        return Path(self.cfg.output_dir)


@contextmanager
def lock(folder: Path) -> Iterator[None]:
    """The system releases this lock when its process dies, so a dead run never blocks a resume."""

    def acquire() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            held.enter_context(FileLock(folder / ".lock", timeout=LOCK_WAIT_SECONDS))
        except Timeout:
            raise UserError(f"another run is using {folder}. Stop it, or choose another --output-dir.") from None

    with ExitStack() as held:
        runtime.on_rank_0(acquire)
        yield


def latest_checkpoint(folder: Path) -> dict[str, Any] | None:
    """The newest intact state, or None for a new run."""
    numbered = sorted(folder.glob("checkpoint[0-9][0-9][0-9][0-9]*.pth"), reverse=True)
    damaged: list[Path] = []
    for path in filter(Path.exists, [folder / "checkpoint.pth", folder / "checkpoint.prev.pth", *numbered]):
        try:
            saved = checkpoint.read(path)
        except checkpoint.DamagedCheckpoint as error:
            log(f"Warning: {error}")
            damaged.append(path)
            continue
        if not checkpoint.is_ours(saved) or "training" not in saved:
            raise UserError(f"{path} is not the state of a run. Choose another --output-dir.")
        if damaged:
            log(f"Falling back to {path}")
        for bad in damaged:  # or the next save would keep it as the fallback
            bad.replace(bad.with_suffix(".damaged"))
        return saved
    # A run that died in its first epoch leaves only what a new start makes again. Anything else is someone's result.
    best = folder / "best.pth"
    is_leftover = not best.exists() or ((folder / "config.yaml").exists() and checkpoint.read(best).get("epoch", 2) < 2)
    if damaged or (folder / "log.txt").exists() or not is_leftover:
        raise UserError(f"{folder} holds results but no intact checkpoint to resume. {start_afresh(folder)}")
    for leftover in [*folder.glob("[0-9]" * 8 + "_" + "[0-9]" * 6 + ".log.json"), best]:
        leftover.unlink(missing_ok=True)
    return None


def start_afresh(folder: Path | str) -> str:
    return f"To start afresh, choose another --output-dir or delete {folder}."


def check_resumable(cfg: Config, saved: dict[str, Any], splits: Splits) -> None:
    """Refuse what would make this another run. Options that the first start resolved keep their values."""
    before, classes = config.DEFAULTS | saved["config"], splits.train.classes
    if cfg.init_checkpoint and Path(cfg.init_checkpoint).name == Path(before["init_checkpoint"] or "").name:
        cfg.init_checkpoint = before["init_checkpoint"]  # it is not read again, so it may have moved or gone
    if cfg.init_checkpoint and cfg.model == config.DEFAULTS["model"]:
        cfg.model = before["model"]
    vars(cfg).update({key: before[key] for key in [*saved["preprocess"], "in_chans"] if getattr(cfg, key) is None})
    for key in ("img_size", "mean", "std"):  # one number stands for all
        if getattr(cfg, key) * len(before[key]) == before[key]:
            setattr(cfg, key, before[key])
    free = FREE_OPTIONS | ({"epochs"} if cfg.epochs > before["epochs"] else set())
    step_images_before = before["batch_size"] * before["grad_accum_steps"] * saved["training"]["world_size"]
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
    if saved["training"]["world_size"] != runtime.WORLD_SIZE:
        log(f"The run had {saved['training']['world_size']} processes and now has {runtime.WORLD_SIZE}")


def restore(run: Run, saved: dict[str, Any]) -> None:
    training = saved["training"]
    run.model.load_state_dict(training["live_model"] or saved["model"])
    run.optimizer.load_state_dict(training["optimizer"])
    if training["scaler"]:
        run.scaler.load_state_dict(training["scaler"])
    run.progress = Progress(**training["progress"])


def begin(run: Run, splits: Splits) -> None:
    """Record how the run is set up, and see that its best model is still there."""

    def write_setup() -> None:
        write_atomically(run.folder / "config.yaml", config.to_yaml(run.cfg).encode())
        if splits.held_out:
            labels = (safe_text(splits.val.classes[label]) for label in splits.val.labels)
            rows = zip(splits.val.names, labels, strict=True)
            write_atomically(run.folder / "val_split.csv", csv_bytes([("path", "label"), *rows]))

    runtime.on_rank_0(write_setup)
    if run.progress.step:
        log(f"Resuming {run.folder} in epoch {run.progress.epoch}, after step {run.progress.step}")
    if run.progress.best and runtime.on_rank_0(lambda: best_on_disk(run)) is None:
        log("Warning: best.pth is missing or damaged. The best of the epochs from here on will replace it.")
        run.progress.best = None


def best_on_disk(run: Run) -> dict[str, Any] | None:
    try:
        return checkpoint.read(run.folder)["scores"]
    except UserError:
        return None


def shipped(run: Run, epoch: int) -> dict[str, Any]:
    options = {key: getattr(run.cfg, key) for key in config.DEFAULTS}
    return checkpoint.describe(run.classifier) | {"epoch": epoch, "config": options}


def save_state(run: Run, numbered: bool = False) -> None:
    training = {
        "live_model": run.model.state_dict() if run.ema else None,
        "optimizer": run.optimizer.state_dict(),
        "scaler": run.scaler.state_dict(),
        "progress": asdict(run.progress),
        "world_size": runtime.WORLD_SIZE,
    }
    content = shipped(run, len(run.progress.history)) | {"training": on_cpu(training)}
    # The last step can spoil the weights after its own loss was fine.
    if not all(tensor.isfinite().all() for tensor in run.model.state_dict().values()):
        raise UserError(f"the weights are not finite after step {run.progress.step}, and were not saved. {DIVERGED}")
    if numbered:
        checkpoint.save(content, run.folder / f"checkpoint{content['epoch']:04d}.pth")
    checkpoint.save(content, run.folder / "checkpoint.pth", keep_old_as=run.folder / "checkpoint.prev.pth")
    run.saved_at = time.monotonic()


def on_cpu(value: Any) -> Any:
    """So that the file opens on a machine without a GPU."""
    if isinstance(value, dict):
        return {key: on_cpu(item) for key, item in value.items()}
    if isinstance(value, list):
        return [on_cpu(item) for item in value]
    return value.cpu() if isinstance(value, torch.Tensor) else value


def merit(cfg: Config, scores: dict[str, Any]) -> tuple[float, float]:
    """Larger is better. Small validation sets often tie, and the loss then decides."""
    return (0 if cfg.eval_metric == "loss" else scores[cfg.eval_metric]), -scores["loss"]


def offer_as_best(run: Run, scores: Scores, epoch: int) -> None:
    progress, candidate = run.progress, {"epoch": epoch, **scores.headline()}
    if progress.best is None or merit(run.cfg, candidate) > merit(run.cfg, progress.best):
        progress.best = candidate
        runtime.on_rank_0(lambda: save_best(run, scores))


def save_best(run: Run, scores: Scores) -> None:
    assert run.progress.best is not None
    epoch, path = run.progress.best["epoch"], run.folder / "best.pth"
    subject = f"The best model, from {origin(epoch)}, on the validation split:"
    run.progress.best_sections = report.scores_sections(scores, subject)
    # After a kill or a fallback, the file can be ahead of the checkpoint that this process resumed.
    on_disk = best_on_disk(run)
    if on_disk is None or merit(run.cfg, scores.headline()) >= merit(run.cfg, on_disk):
        checkpoint.save(shipped(run, epoch) | {"scores": scores.headline()}, path)


def describe_best(run: Run) -> str:
    best, metric = run.progress.best, run.cfg.eval_metric
    assert best is not None
    score = f"{best[metric]:.4f}" if metric == "loss" else f"{best[metric]:.2f}%"
    return f"Best {metric} {score}, from {origin(best['epoch'])}, is in {run.folder / 'best.pth'}"


def origin(epoch: int) -> str:
    return f"epoch {epoch}" if epoch else "the head fit"


def close_epoch(run: Run, splits: Splits, scores: Scores, skipped_here: dict[str, str]) -> None:
    """Judge the epoch, add it to the history and the report, and move on to the next."""
    progress = run.progress
    if not progress.images_seen:
        raise UserError(f"no training image in {splits.train.location} could be read")
    for name in scores.skipped.keys() - progress.skipped.keys():
        log(f"Skipped {name}: {scores.skipped[name]}")
    for skipped in [*runtime.gather(skipped_here), scores.skipped]:
        progress.skipped |= skipped
    offer_as_best(run, scores, progress.epoch)
    assert progress.best is not None
    line = {
        "epoch": progress.epoch,
        "n_parameters": run.parameter_count,
        "train_lr": progress.lr,
        "train_loss": progress.loss_sum / progress.images_seen,
        "train_images": progress.images_seen,
        **{f"test_{name}": value for name, value in scores.headline().items()},
        "best_epoch": progress.best["epoch"],
        "best_top1": progress.best["top1"],
    }
    if progress.epoch == 1 and progress.head_fit_top1 is not None:
        line["head_fit_top1"] = progress.head_fit_top1
    progress.history.append(line)
    progress.epoch += 1
    progress.position, progress.loss_sum, progress.images_seen = 0, 0.0, 0
    runtime.on_rank_0(lambda: write_report(run, splits))


def write_report(run: Run, splits: Splits) -> None:
    page = report.page(
        f"{run.classifier.name} on {os.path.basename(run.cfg.data)}",
        run.progress.best_sections,
        history=run.progress.history,
        skipped=run.progress.skipped,
        duplicates=splits.duplicates,
        options=config.changed(run.cfg),
    )
    write_atomically(run.folder / "report.html", page)


def write_epoch_log(folder: Path, progress: Progress) -> None:
    """log.txt is a copy of the checkpoint's history, so no kill can repeat or lose a line."""
    path, lines = folder / "log.txt", "".join(json.dumps(line) + "\n" for line in progress.history).encode()
    if (path.read_bytes() if path.exists() else b"") != lines:
        write_atomically(path, lines)
