"""The log of training steps: a line on stderr, its JSON twin, TensorBoard and the progress bar. It only logs."""

import json
import os
import uuid
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

from plainfit.errors import best_effort, optional_import
from plainfit.files import record_output
from plainfit.job import ranks
from plainfit.job.process import RANK
from plainfit.job.spans import announce, startup
from plainfit.logs import log, progress_bar
from plainfit.models import inference
from plainfit.options.options import Config, changed, idle_options, without_secrets
from plainfit.privacy import each_text, without_home
from plainfit.runs.ending import why_lower_score_won
from plainfit.runs.run_state import Progress, Run, steps_for
from plainfit.scores import label_kinds
from plainfit.scores.label_kinds import AnyScores
from plainfit.training.loaders import TrainLoader


def announce_options(cfg: Config) -> None:
    log("Options: " + ", ".join(f"{key}: {value}" for key, value in without_secrets(changed(cfg)).items()))
    for key, why in idle_options(cfg).items():
        log(f"Note: {key} has no effect {why}")


def announce_training(run: Run, loader: TrainLoader) -> None:
    """Tell analyze_profile.py which of its advice applies to this run. Call this on every rank."""
    cfg = run.epoch_cfg
    options = each_text(without_home, without_secrets(changed(run.cfg)))
    about = {
        "attempt": ranks.gather(uuid.uuid4().hex)[0],
        "began_us": startup.began_us,
        "grad_accum_steps": cfg.grad_accum_steps,
        **{f"option {key}": str(value) for key, value in options.items() if key not in ("output_dir", "profile")},
        **{key: getattr(cfg, key) for key in ("compile", "checkpoint_freq", "checkpoint_minutes")},
        "amp": bool(run.dtype),
        "held_out": run.splits.held_out,
        "val_fraction": None if cfg.folds else cfg.val_fraction,
        "validation_batch_size": inference.default_settings(
            run.classifier, run.device, cfg.validation_batch_size
        ).batch_size,
        "cached": bool(loader.pixels.file),
        "cache_mode": cfg.cache,
        "decode_scale": None if cfg.no_aug else cfg.decode_scale,
    }
    announce("train", cfg.batch_size, loader.workers, run.device, **about)


class StepLog:
    def __init__(self, cfg: Config, progress: Progress, epoch_images: int, track: Callable[[dict], None]) -> None:
        self.cfg, self.progress, self.epoch_images, self.track = cfg, progress, epoch_images, track
        self.file = Path(cfg.output_dir, progress.step_log)
        self.board: Any = None
        if RANK == 0 and not self.file.exists():
            record_output(self.file.name.encode(), self.file.parent)  # by its name, since it grows
        if RANK == 0 and self.file.exists() and self.file.stat().st_size > progress.step_log_bytes:
            with best_effort("the step log"):  # steps after the checkpoint are about to be repeated
                os.truncate(self.file, progress.step_log_bytes)
        if cfg.use_tsboard and RANK == 0:
            writer = optional_import("torch.utils.tensorboard", "tensorboard").SummaryWriter
            with best_effort("TensorBoard"):
                self.board = writer(Path(cfg.output_dir, "tensorboard"), purge_step=progress.step + 1)

    def begin_epoch(self, cfg: Config) -> None:
        self.cfg, self.steps_per_epoch = cfg, steps_for(cfg, self.epoch_images)
        title = f"Epoch {self.progress.epoch}/{self.cfg.epochs}"
        self.bar = progress_bar(title, self.epoch_images, initial=self.progress.position, unit="img")

    def show_step(self, figures: dict[str, Any] | None) -> None:
        """`figures` are those of a window of steps, if one has just closed."""
        self.bar.update(self.progress.position - self.bar.n)
        if self.progress.position == self.epoch_images:
            self.bar.close()
        if figures:
            self.write(self.line_of(figures))

    def line_of(self, figures: dict[str, Any]) -> dict[str, Any]:
        step = steps_for(self.cfg, self.progress.position)
        return {"mode": "train", "epoch": self.progress.epoch, "iter": step, **figures}

    def write(self, line: dict[str, Any]) -> None:
        if RANK != 0:
            return
        steps_left = (self.cfg.epochs - line["epoch"] + 1) * self.steps_per_epoch - line["iter"]
        digits = 0 if line["images_per_s"] >= 10 else 2
        log(
            f"Epoch [{line['epoch']}][{line['iter']}/{self.steps_per_epoch}]  lr: {line['lr']:.1e}, "
            f"eta: {timedelta(seconds=round(steps_left * line['time']))}, step time: {line['time']:.3f}, "
            f"data time: {line['data_time']:.3f}, {line['images_per_s']:.{digits}f} img/s, loss: {line['loss']:.4f}, "
            f"memory: {line['memory']} MiB"
        )
        with best_effort("the step log"), self.file.open("ab") as file:
            file.write(json.dumps(line).encode() + b"\n")
            self.progress.step_log_bytes = file.tell()
        self.publish("train", {key: line[key] for key in ("loss", "lr", "images_per_s")})

    def end_epoch(self, scores: AnyScores | None) -> None:
        if scores is None:
            return
        line, headline = self.progress.history[-1], scores.headline()
        best = ""
        if line["best_epoch"] == line["epoch"]:
            best = "  (saved as best.pth)" if self.cfg.eval_metric == "steady_loss" else "  (best so far)"
            if reason := why_lower_score_won(self.cfg, self.progress):
                best = f"  (saved as best.pth: {reason})"
        average = " (EMA)" if self.cfg.ema else ""
        best += "  (agreement with guesses)" if scores.exclusions.is_agreement else ""
        log(f"Epoch [{line['epoch']}] validation{average}  {label_kinds.in_words(headline)}{best}")
        self.publish("validation", headline)

    def publish(self, group: str, scalars: dict[str, float | None]) -> None:
        figures = {f"{group}/{name}": value for name, value in scalars.items() if value is not None}
        if RANK == 0:
            with best_effort("track in train.py"):
                self.track(figures)
        board, self.board = self.board, None  # after a failure it stays off
        if board:
            with best_effort("TensorBoard"):
                for name, value in figures.items():
                    board.add_scalar(name, value, self.progress.step)
                board.flush()
                self.board = board
