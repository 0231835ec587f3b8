"""A run's state: its model, its optimizer and where it stands, and how that is saved while training goes on."""

import json
import math
import time
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from timm.utils import ModelEmaV3
from torch import nn

from plainfit.data.cache import Features
from plainfit.errors import UserError, best_effort
from plainfit.files import Writer, write_output
from plainfit.job import devices, ranks
from plainfit.job.process import WORLD_SIZE
from plainfit.models import checkpoint
from plainfit.models.models import Classifier
from plainfit.options.options import DEFAULTS, Config, without_secrets
from plainfit.scores.label_kinds import AnyScores
from plainfit.splits.splits import Splits

UNSAVED = ".unsaved"  # holds the record of the table from a run's start to its first checkpoint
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
    """The batches since the last log line or save. Their losses wait on the device, so that the host never waits."""

    losses: list[torch.Tensor] = field(default_factory=list)  # summed over each batch's images
    images: list[int] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    data_seconds: float = 0.0
    began: float = field(default_factory=time.perf_counter)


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
    skipped: dict[str, str] = field(default_factory=dict)  # unreadable images, and why
    step_log: str = field(default_factory=lambda: time.strftime("%Y%m%d_%H%M%S.log.json"))
    step_log_bytes: int = 0
    head_fit: dict[str, Any] | None = None  # its scores
    # Of a bank's training images: whether each is left out, and its patch scores without its own patches
    oddest: dict[str, tuple[bool, list]] = field(default_factory=dict)
    by_auto: bool = False  # whether model: auto chose the options
    processes: int = WORLD_SIZE  # for which batch_size and grad_accum_steps are meant
    lr_processes: int = WORLD_SIZE  # for which lr_scaling gives the rate of that total batch
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)  # for a tracker

    def __post_init__(self) -> None:
        self.window = Window()  # no field, since it is empty at every save

    def epochs_done(self, epoch_images: int) -> float:
        return self.epoch - 1 + self.position / epoch_images

    def add_batch(self, mean_loss: torch.Tensor, images: int) -> None:
        window = self.window
        window.losses.append(mean_loss.detach() * images)
        window.images.append(images)
        window.steps.append(self.step + 1)

    def close_window(self, device: torch.device) -> dict[str, Any]:
        """Call this on every rank. Returns the window's figures, for a log."""
        window = self.window
        losses = torch.stack(window.losses).tolist()
        seconds = time.perf_counter() - window.began
        shares = ranks.gather(
            Share(losses, window.images, seconds, window.data_seconds, devices.peak_memory_mib(device))
        )
        window_loss, window_images = 0.0, 0
        for batch, step in enumerate(window.steps):  # in one fixed order, wherever the window was cut
            loss, images = sum(share.losses[batch] for share in shares), sum(share.images[batch] for share in shares)
            if not math.isfinite(loss):
                raise UserError(
                    f"the loss became {loss} at step {step} (epoch {self.epoch}); no checkpoint holds it. {DIVERGED}"
                )
            self.loss_sum += loss
            self.images_seen += images
            window_loss, window_images = window_loss + loss, window_images + images
        self.window = Window()
        steps = window.steps[-1] - window.steps[0] + 1
        seconds = sum(share.seconds for share in shares) / len(shares)
        return {
            "lr": self.lr,
            "loss": window_loss / max(1, window_images),
            "time": seconds / steps,
            "data_time": sum(share.data_seconds for share in shares) / len(shares) / steps,
            "memory": max(share.memory for share in shares),
            "images_per_s": window_images / seconds,
        }


@dataclass
class Run:
    cfg: Config
    splits: Splits
    device: torch.device
    dtype: torch.dtype | None  # of mixed precision
    classifier: Classifier  # its model is the one that is evaluated and shipped: the moving average, if there is one
    model: nn.Module  # the one that learns
    ema: ModelEmaV3 | None
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler
    extra_state: dict[str, Any] = field(default_factory=dict)  # the user's own objects; see build_run in train.py
    needs_head_fit: bool = False
    shared_features: Callable[..., Features] | None = None  # in place of `features_of`, since folds share theirs
    saved_at: float = field(default_factory=time.monotonic)
    best_scores: AnyScores | None = None  # in full, if this process saw the best epoch
    writer: Writer = field(default_factory=Writer)

    def __post_init__(self) -> None:
        self.progress = Progress(self.splits.fingerprints, skipped=self.splits.table.unreadable())
        self.epoch_cfg = self.cfg  # with what train.py's `begin_epoch` has changed

    @property
    def is_finished(self) -> bool:
        done, best, patience = len(self.progress.history), self.progress.best, self.cfg.patience
        return done >= self.cfg.epochs or bool(patience and best and done - best["epoch"] >= patience)

    @property
    def extra_weights(self) -> list[torch.Tensor]:
        """Those of `extra_state` that are not the model's."""
        parts = self.extra_state.values()
        weights = [part for part in parts if isinstance(part, torch.Tensor)]
        weights += [weight for part in parts if isinstance(part, nn.Module) for weight in part.parameters()]
        own = set(self.model.parameters()) if weights else set()
        return [weight for weight in dict.fromkeys(weights) if weight not in own]

    def autocast(self) -> AbstractContextManager:
        return devices.autocast(self.device, self.dtype)

    @property
    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters())

    @property
    def folder(self) -> Path:
        return Path(self.cfg.output_dir)

    @property
    def id(self) -> str:
        """For a tracker. It differs between runs, and a resume keeps it."""
        return self.progress.run_id

    @property
    def options(self) -> dict[str, Any]:
        return without_secrets({key: getattr(self.cfg, key) for key in DEFAULTS})


def state_of(part: Any) -> Any:
    """Of an entry of `extra_state`."""
    return part.detach() if isinstance(part, torch.Tensor) else part.state_dict()


def load_state(part: Any, state: Any) -> None:
    if not isinstance(part, torch.Tensor):
        part.load_state_dict(state)
    elif part.requires_grad or part.shape == state.shape:
        part.detach().copy_(state)
    else:  # it has grown, as a queue does
        part.data = state.to(part.device)


def steps_for(cfg: Config, images: int) -> int:
    return math.ceil(images / (cfg.batch_size * cfg.grad_accum_steps * WORLD_SIZE))


def is_log_due(cfg: Config, position: int, epoch_images: int) -> bool:
    return position == epoch_images or steps_for(cfg, position) % cfg.log_interval == 0


# Save a run's state, while training goes on.


def model_record(run: Run, epoch: int) -> dict[str, Any]:
    """What best.pth and the checkpoints have in common."""
    options = {key: getattr(run.cfg, key) for key in DEFAULTS}
    about_run = {"epoch": epoch, "config": options, "fingerprints": run.progress.data, "split": run.splits.record}
    return checkpoint.describe(run.classifier) | about_run


def save_state(run: Run, numbered: bool = False) -> None:
    """Takes a snapshot, which `run.writer` saves while training goes on."""
    training = {
        "live_model": run.model.state_dict() if run.ema else None,
        "optimizer": run.optimizer.state_dict(),
        "scaler": run.scaler.state_dict(),
        "extra_state": {name: state_of(part) for name, part in run.extra_state.items()},
        "world_size": WORLD_SIZE,
    }
    progress = asdict(run.progress)
    content = model_record(run, len(run.progress.history)) | {"training": on_cpu(training) | {"progress": progress}}

    def write() -> None:
        # The last step can spoil the weights after its own loss was fine.
        refuse_if_not_finite(content["training"]["live_model"] or content["model"], progress["step"])
        if numbered:
            checkpoint.save(content, run.folder / f"checkpoint{content['epoch']:04d}.pth")
        checkpoint.save(content, run.folder / "checkpoint.pth", keep_old_as=run.folder / "checkpoint.prev.pth")
        (run.folder / UNSAVED).unlink(missing_ok=True)
        write_epoch_log(run.folder, Progress(**progress))

    run.writer.submit(write)
    run.saved_at = time.monotonic()


def refuse_if_not_finite(weights: dict[str, torch.Tensor], step: int) -> None:
    # Not with torch: on the writer's thread it would start a second OpenMP team, which slows every later CPU step.
    floats = (tensor.float().numpy() for tensor in weights.values() if tensor.is_floating_point())
    if not all(np.isfinite(values).all() for values in floats):
        raise UserError(f"the weights are not finite after step {step}, and were not saved. {DIVERGED}")


def on_cpu(value: Any) -> Any:
    """A copy, which also opens on a machine without a GPU."""
    if isinstance(value, dict):
        return {key: on_cpu(item) for key, item in value.items()}
    if isinstance(value, list):
        return [on_cpu(item) for item in value]
    return value.to("cpu", copy=True) if isinstance(value, torch.Tensor) else value


def write_epoch_log(folder: Path, progress: Progress) -> None:
    """log.txt is a copy of the checkpoint's history, so no kill can repeat or lose a line."""
    path, lines = folder / "log.txt", "".join(json.dumps(line) + "\n" for line in progress.history).encode()
    with best_effort("writing log.txt"):
        if lines:
            write_output(path, lines)
