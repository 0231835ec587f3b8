"""The log of training steps: a line on stderr, its JSON twin, TensorBoard and the progress bar.

Losses wait on the device until a line is due, so that the host never waits for the GPU in between.
"""

import json
import math
import os
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

import runtime
from config import Config
from errors import UserError, optional_import
from metrics import Scores
from run_folder import DIVERGED, Progress


class StepLog:
    def __init__(self, cfg: Config, progress: Progress, device: torch.device, epoch_images: int) -> None:
        self.cfg, self.progress, self.device, self.epoch_images = cfg, progress, device, epoch_images
        self.step_images = cfg.batch_size * cfg.grad_accum_steps * runtime.WORLD_SIZE
        self.steps_per_epoch = math.ceil(epoch_images / self.step_images)
        self.file = Path(cfg.output_dir, progress.step_log)
        self.board: Any = None
        if runtime.RANK == 0 and self.file.exists() and self.file.stat().st_size > progress.step_log_bytes:
            os.truncate(self.file, progress.step_log_bytes)  # steps after the checkpoint are about to be repeated
        if cfg.use_tsboard and runtime.RANK == 0:
            writer = optional_import("torch.utils.tensorboard", "tensorboard").SummaryWriter
            self.board = writer(Path(cfg.output_dir, "tensorboard"), purge_step=progress.step + 1)

    def begin_epoch(self) -> None:
        title = f"Epoch {self.progress.epoch}/{self.cfg.epochs}"
        self.bar = runtime.progress_bar(title, self.epoch_images, initial=self.progress.position, unit="img")
        self.begin_window()

    def begin_window(self) -> None:
        self.losses: list[torch.Tensor] = []  # summed over each batch's images
        self.batches: list[tuple[int, int]] = []  # (step, images)
        self.data_seconds, self.began = 0.0, time.perf_counter()

    def add_batch(self, mean_loss: torch.Tensor, images: int, data_seconds: float) -> None:
        self.losses.append(mean_loss.detach() * images)
        self.batches.append((self.progress.step + 1, images))
        self.data_seconds += data_seconds

    def end_step(self, saving: bool) -> None:
        """Before a save the window is closed too, which keeps a non-finite loss out of the checkpoint."""
        self.bar.update(self.progress.position - self.bar.n)
        step = math.ceil(self.progress.position / self.step_images)
        if self.progress.position == self.epoch_images:
            self.bar.close()
        elif step % self.cfg.log_interval and not saving:
            return
        self.write(self.close_window(step))
        self.begin_window()

    def close_window(self, step: int) -> dict[str, Any]:
        losses = torch.stack(self.losses).tolist()
        seconds = time.perf_counter() - self.began
        ranks: list[tuple] = runtime.gather(
            (losses, self.batches, seconds, self.data_seconds, runtime.peak_memory_mib(self.device))
        )
        window_loss, window_images = 0.0, 0
        for i, (run_step, _) in enumerate(self.batches):  # in one fixed order, wherever the window was cut
            loss, images = sum(rank[0][i] for rank in ranks), sum(rank[1][i][1] for rank in ranks)
            if not math.isfinite(loss):
                raise UserError(
                    f"the loss became {loss} at step {run_step} (epoch {self.progress.epoch}); no checkpoint holds it. "
                    + DIVERGED
                )
            self.progress.loss_sum += loss
            self.progress.images_seen += images
            window_loss, window_images = window_loss + loss, window_images + images
        steps = self.batches[-1][0] - self.batches[0][0] + 1
        seconds, data_seconds = (sum(rank[column] for rank in ranks) / len(ranks) for column in (2, 3))
        return {
            "mode": "train",
            "epoch": self.progress.epoch,
            "iter": step,
            "lr": self.progress.lr,
            "loss": window_loss / max(1, window_images),
            "time": seconds / steps,
            "data_time": data_seconds / steps,
            "memory": max(rank[4] for rank in ranks),
            "images_per_s": window_images / seconds,
        }

    def write(self, line: dict[str, Any]) -> None:
        if runtime.RANK != 0:
            return
        steps_left = (self.cfg.epochs - line["epoch"] + 1) * self.steps_per_epoch - line["iter"]
        runtime.log(
            f"Epoch [{line['epoch']}][{line['iter']}/{self.steps_per_epoch}]  lr: {line['lr']:.1e}, "
            f"eta: {timedelta(seconds=round(steps_left * line['time']))}, step time: {line['time']:.3f}, "
            f"data time: {line['data_time']:.3f}, {line['images_per_s']:.0f} img/s, loss: {line['loss']:.4f}, "
            f"memory: {line['memory']} MiB"
        )
        with self.file.open("ab") as file:
            file.write(json.dumps(line).encode() + b"\n")
            self.progress.step_log_bytes = file.tell()
        self.to_board("train", {key: line[key] for key in ("loss", "lr", "images_per_s")})

    def end_epoch(self, scores: Scores) -> None:
        line = self.progress.history[-1]
        top5 = f", top-5: {scores.top5:.2f}%" if scores.top5 is not None else ""
        runtime.log(
            f"Epoch [{line['epoch']}] validation{' (EMA)' * self.cfg.ema}  top-1: {scores.top1:.2f}%{top5}, "
            f"balanced: {scores.balanced_accuracy:.2f}%, loss: {scores.loss:.4f}"
            + ("  (best so far)" if line["best_epoch"] == line["epoch"] else "")
        )
        self.to_board("validation", scores.headline())

    def to_board(self, group: str, scalars: dict[str, float | None]) -> None:
        if self.board:
            for name, value in scalars.items():
                if value is not None:
                    self.board.add_scalar(f"{group}/{name}", value, self.progress.step)
            self.board.flush()
