"""Sum the steps' losses into the epoch's, and stop a run whose loss is not finite.

Losses wait on the device until their window is closed, so that the host never waits for the GPU in between.
"""

import math
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

import runtime
from config import Config
from errors import UserError

if TYPE_CHECKING:
    from run_folder import Progress

DIVERGED = "Lower lr, lengthen warmup_epochs or set clip_grad, with another --output-dir; or resume with --amp false."


class Share(NamedTuple):
    """One rank's part of a window."""

    losses: list[float]
    images: list[int]
    seconds: float
    data_seconds: float
    memory: int


@dataclass
class Window:
    """The batches since the last log line or save."""

    losses: list[torch.Tensor] = field(default_factory=list)  # summed over each batch's images
    images: list[int] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    data_seconds: float = 0.0
    began: float = field(default_factory=time.perf_counter)


def add_batch(progress: "Progress", mean_loss: torch.Tensor, images: int, data_seconds: float) -> None:
    window = progress.window
    window.losses.append(mean_loss.detach() * images)
    window.images.append(images)
    window.steps.append(progress.step + 1)
    window.data_seconds += data_seconds


def steps_for(cfg: Config, images: int) -> int:
    return math.ceil(images / (cfg.batch_size * cfg.grad_accum_steps * runtime.WORLD_SIZE))


def is_due(cfg: Config, progress: "Progress", epoch_images: int) -> bool:
    """Close the window before a save too, which keeps a non-finite loss out of the checkpoint."""
    return progress.position == epoch_images or steps_for(cfg, progress.position) % cfg.log_interval == 0


def close_window(progress: "Progress", device: torch.device) -> dict[str, Any]:
    """Call this on every rank. Returns the window's figures, for a log."""
    window = progress.window
    losses = torch.stack(window.losses).tolist()
    seconds = time.perf_counter() - window.began
    shares = runtime.gather(Share(losses, window.images, seconds, window.data_seconds, runtime.peak_memory_mib(device)))
    window_loss, window_images = 0.0, 0
    for batch, step in enumerate(window.steps):  # in one fixed order, wherever the window was cut
        loss, images = sum(share.losses[batch] for share in shares), sum(share.images[batch] for share in shares)
        if not math.isfinite(loss):
            raise UserError(
                f"the loss became {loss} at step {step} (epoch {progress.epoch}); no checkpoint holds it. {DIVERGED}"
            )
        progress.loss_sum += loss
        progress.images_seen += images
        window_loss, window_images = window_loss + loss, window_images + images
    progress.window = Window()
    steps = window.steps[-1] - window.steps[0] + 1
    seconds = sum(share.seconds for share in shares) / len(shares)
    return {
        "lr": progress.lr,
        "loss": window_loss / max(1, window_images),
        "time": seconds / steps,
        "data_time": sum(share.data_seconds for share in shares) / len(shares) / steps,
        "memory": max(share.memory for share in shares),
        "images_per_s": window_images / seconds,
    }
