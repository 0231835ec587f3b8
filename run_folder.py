"""A run's state and its folder: where the run stands, how that is saved, and whether a command may resume it."""

import json
import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from filelock import FileLock, Timeout
from timm.utils import ModelEmaV3
from torch import nn

import checkpoint
import config
import label_kinds
import runtime
import scoring
from cache import Pixels
from config import Config
from errors import UserError, by_product, some
from files import RECORD, Writer, disown, is_output, keep_as_backup, set_aside_on_drive, write_output
from label_kinds import AnyScores
from models import Classifier
from runtime import log
from sources import Source
from splits import Splits
from tables import listing_bytes

DIVERGED = "Lower lr, lengthen warmup_epochs or set clip_grad, with another --output-dir; or resume with --amp false."
LOCK_WAIT_SECONDS = 10  # the ranks of a killed torchrun need a moment to save and leave
UNSAVED = ".unsaved"  # lies in the folder from a run's start to its first checkpoint, and holds the data's fingerprints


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
    best_sections: dict[str, str] = field(default_factory=dict)  # unused; format 1 kept HTML here
    head_fit_top1: float | None = None
    skipped: dict[str, str] = field(default_factory=dict)  # unreadable images, and why
    step_log: str = field(default_factory=lambda: time.strftime("%Y%m%d_%H%M%S.log.json"))
    step_log_bytes: int = 0
    head_fit: dict[str, Any] | None = None  # its scores
    by_auto: bool = False  # whether model: auto chose the options

    def __post_init__(self) -> None:
        self.window = Window()  # no field, since it is empty at every save

    def epochs_done(self, epoch_images: int) -> float:
        return self.epoch - 1 + self.position / epoch_images

    def add_batch(self, mean_loss: torch.Tensor, images: int, data_seconds: float) -> None:
        window = self.window
        window.losses.append(mean_loss.detach() * images)
        window.images.append(images)
        window.steps.append(self.step + 1)
        window.data_seconds += data_seconds

    def close_window(self, device: torch.device) -> dict[str, Any]:
        """Call this on every rank. Returns the window's figures, for a log."""
        window = self.window
        losses = torch.stack(window.losses).tolist()
        seconds = time.perf_counter() - window.began
        shares = runtime.gather(
            Share(losses, window.images, seconds, window.data_seconds, runtime.peak_memory_mib(device))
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
    device: torch.device
    dtype: torch.dtype | None  # of mixed precision
    classifier: Classifier  # its model is the one that is evaluated and shipped: the moving average, if there is one
    model: nn.Module  # the one that learns
    ema: ModelEmaV3 | None
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler
    progress: Progress
    saved_at: float = field(default_factory=time.monotonic)
    split: dict = field(default_factory=dict)  # `Splits.stored`
    best_scores: AnyScores | None = None  # in full, if this process saw the best epoch
    writer: Writer = field(default_factory=Writer)
    with_features: Callable[..., Pixels] = scoring.with_features  # for a frozen backbone; folds share theirs

    @property
    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters())

    @property
    def folder(self) -> Path:
        return Path(self.cfg.output_dir)


def is_finished(cfg: Config, progress: Progress) -> bool:
    done = len(progress.history)
    return done >= cfg.epochs or bool(cfg.patience and progress.best and done - progress.best["epoch"] >= cfg.patience)


def steps_for(cfg: Config, images: int) -> int:
    return math.ceil(images / (cfg.batch_size * cfg.grad_accum_steps * runtime.WORLD_SIZE))


def is_log_due(cfg: Config, position: int, epoch_images: int) -> bool:
    return position == epoch_images or steps_for(cfg, position) % cfg.log_interval == 0


@contextmanager
def lock(folder: Path) -> Iterator[None]:
    """The system releases this lock when its process dies, so a dead run never blocks a resume."""

    def acquire() -> None:
        if not folder.exists():
            folder.mkdir(parents=True, exist_ok=True)
            held.callback(remove_if_unused)
        try:
            held.enter_context(FileLock(folder / ".lock", timeout=LOCK_WAIT_SECONDS))
        except Timeout:
            raise UserError(
                f"another run is using {folder}. Stop it, or choose another --output-dir. If its machine has died "
                f"and the disk has kept the lock, delete {folder / '.lock'}."
            ) from None

    def remove_if_unused() -> None:
        with suppress(OSError):
            if {path.name for path in folder.iterdir()} <= {".lock"}:
                (folder / ".lock").unlink(missing_ok=True)
                folder.rmdir()

    with ExitStack() as held:
        runtime.on_rank_0(acquire)
        yield


def latest_checkpoint(folder: Path) -> dict[str, Any] | None:
    """The newest intact state, or None for a new run."""
    if set_aside_on_drive(folder / "best.pth").exists() and not (folder / "best.pth").exists():
        set_aside_on_drive(folder / "best.pth").rename(folder / "best.pth")  # the run died between two renames
    numbered = sorted(folder.glob("checkpoint[0-9][0-9][0-9][0-9]*.pth"), reverse=True)
    damaged: list[Path] = []
    for path in filter(Path.exists, [folder / "checkpoint.pth", folder / "checkpoint.prev.pth", *numbered]):
        try:
            saved = checkpoint.read(path)
        except checkpoint.DamagedCheckpoint as error:
            log(f"Warning: {error}")
            damaged.append(path)
            continue
        if "minimal" in saved:
            raise UserError(f"{folder} holds a run of minimal/train.py, which alone resumes it. {start_afresh(folder)}")
        if not checkpoint.is_ours(saved) or "training" not in saved:
            raise UserError(f"{path} is not the state of a run. Choose another --output-dir.")
        if damaged:
            log(f"Falling back to {path}")
        for bad in damaged:  # or the next save would keep it as the fallback
            bad.replace(bad.with_suffix(".damaged"))
        return saved
    if damaged or (folder / "log.txt").exists() or ((folder / "best.pth").exists() and not died_unsaved(folder)):
        raise UserError(f"{folder} holds results but no intact checkpoint to resume. {start_afresh(folder)}")
    return None


def died_unsaved(folder: Path) -> bool:
    """Whether the folder's best.pth is from a run that died in its first epoch, and not someone's result."""
    if (folder / UNSAVED).exists():
        return True
    best = checkpoint.read(folder)  # format 1 left no mark, so `clear_for_new_run` keeps the file as a backup
    was_written_here = Path(best.get("config", {}).get("output_dir", "")).resolve() == folder.resolve()
    return best.get("format_version") == 1 and was_written_here and best["epoch"] < 2


def fingerprints_of_run(path: str | Path) -> list[str] | None:
    """Of the training and validation images. A best.pth of format 1 or 2 has none, but the state beside it has."""
    file = checkpoint.file_of_model(Path(path))
    content, state = checkpoint.read(file), file.with_name("checkpoint.pth")
    if "fingerprints" in content:
        return content["fingerprints"]
    if "training" not in content and state.exists():
        with suppress(UserError):
            beside = checkpoint.read(state)
            content = beside if is_same_run(content.get("config", {}), beside.get("config", {})) else content
    return content["training"]["progress"]["data"] if "training" in content else None


def start_afresh(folder: Path | str) -> str:
    return f"To start afresh, choose another --output-dir or delete {folder}."


# A resume takes these from its own command. Where the data lies is among them, because its content is compared.
LOCAL_OPTIONS = {
    *("output_dir", "device", "compile", "deterministic", "workers", "pin_memory", "cache", "cache_dir"),
    *("log_interval", "checkpoint_freq", "checkpoint_minutes", "use_tsboard", "profile", "trace_steps", "preview"),
    *("data", "train_split", "val_split", "class_map", "image_dir", "data_root", "data_download", "test_path"),
    "validation_batch_size",
}
# These may differ on a resume. Those that are not local keep the run's value until the command gives another.
FREE_OPTIONS = LOCAL_OPTIONS | {"amp", "patience", "path_column", "label_column", "label_pattern", "exclude", "amend"}


def with_stored_options(cfg: Config, stored_options: dict[str, Any], format_version: float = math.inf) -> Config:
    """What the run resolved at its start, under what this command gives. No default of today plays a part."""
    given = config.chosen_by_user(cfg)
    kept = {
        key: stored
        for key, stored in stored_options.items()
        if key not in LOCAL_OPTIONS and (key not in given or stands_for(key, given[key], stored, format_version))
    }
    return config.updated(cfg, **kept)


def stands_for(key: str, given: Any, stored: Any, format_version: float = math.inf) -> bool:
    """Whether `stored` is what `given` was resolved to."""
    if key in ("model", "freeze_bn_stats"):
        return given == "auto"
    if key in ("img_size", "mean", "std"):  # one number stands for all
        return len(given) == 1 and set(stored) == set(given)
    if key in config.OPEN_LISTS and format_version < 4:  # of a flag that was given twice, only the second counted
        return given[-len(stored) :] == stored
    return False


def differs(key: str, value: Any, other: Any) -> bool:
    if key == "init_checkpoint":  # it may have moved, and once training has begun it may be gone
        return Path(value or "").name != Path(other or "").name
    return value != other


def is_same_run(options: dict[str, Any], others: dict[str, Any]) -> bool:
    fixed = options.keys() & others.keys() - FREE_OPTIONS - {"epochs", "batch_size", "grad_accum_steps"}
    return bool(others) and not any(differs(key, options[key], others[key]) for key in fixed)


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
        if key not in free and differs(key, getattr(cfg, key), before[key])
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


def restore(run: Run, saved: dict[str, Any]) -> None:
    training = saved["training"]
    run.model.load_state_dict(training["live_model"] or saved["model"])
    run.optimizer.load_state_dict(training["optimizer"])
    # Fused optimizers assume one layout, and another device may have saved another.
    for parameter, state in run.optimizer.state.items():
        for key, value in state.items():
            is_per_weight = isinstance(value, torch.Tensor) and value.shape == parameter.shape
            if is_per_weight and value.stride() != parameter.stride():
                state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
    if training["scaler"]:
        run.scaler.load_state_dict(training["scaler"])
    run.progress = Progress(**training["progress"] | {"best_sections": {}})


def begin(run: Run, splits: Splits) -> None:
    """Record how the run is set up, and see that its best model is still there."""

    def write_setup() -> None:
        disown(config.input_files(run.cfg), run.folder)
        if not run.progress.step and not (run.folder / "checkpoint.pth").exists():
            clear_for_new_run(run, holds_out=splits.held_out and len(splits.val) > 0)
        elif (run.folder / "best.pth").exists() and best_on_disk(run) is None:
            keep_as_backup(run.folder / "best.pth")
        write_output(run.folder / "config.yaml", config.to_yaml(run.cfg).encode())
        if splits.held_out and len(splits.val):
            with by_product("writing val_split.csv"):  # it may be open in a spreadsheet
                write_output(run.folder / "val_split.csv", listing_of(splits.val))

    runtime.on_rank_0(write_setup)
    if run.progress.step:
        log(f"Resuming {run.folder} in epoch {run.progress.epoch}, after step {run.progress.step}")
    if run.progress.best and runtime.on_rank_0(lambda: best_on_disk(run)) is None:
        log("Warning: best.pth is missing, damaged or another run's. The best of the epochs from here on replaces it.")
        run.progress.best = None


def listing_of(part: Source) -> bytes:
    labels = (label_kinds.as_text(label, part.classes) for label in part.labels)
    return listing_bytes(zip(map(part.whole_path, range(len(part))), labels, strict=True))


def adopt_old_outputs(folder: Path, splits: Splits, format_version: int) -> None:
    """Formats 1 to 3 kept no record of their outputs. Without this, those would be kept like a user's files."""
    if format_version < 4 and not (folder / RECORD).exists():
        from extras import old_outputs

        old_outputs.record(folder, listing_of(splits.val))


def clear_for_new_run(run: Run, holds_out: bool = True) -> None:
    """What an earlier start of this very run left is made again. Any other model is kept."""
    best, mark, data = run.folder / "best.pth", run.folder / UNSAVED, " ".join(run.progress.data)
    is_same_start = mark.exists() and mark.read_text() == data and best_on_disk(run) is not None
    if best.exists() and not is_same_start:
        keep_as_backup(best)
    best.unlink(missing_ok=True)
    mark.write_text(data)
    if not (run.folder / "config.yaml").exists():  # then no run has been here
        return
    inputs = config.input_files(run.cfg)
    for name in ("test.json", "report.html", "folds.json", "folds.csv", *([] if holds_out else ["val_split.csv"])):
        if (path := run.folder / name).exists() and path.resolve() not in inputs:
            if name.endswith(".csv") or not is_output(path, run.folder):  # a list of images cannot be made again
                keep_as_backup(path)
            path.unlink()
    for step_log in run.folder.glob("*_*.log.json"):  # other programs name theirs as we do
        if is_output(step_log.name.encode(), run.folder):
            step_log.unlink()


def best_on_disk(run: Run) -> dict[str, Any] | None:
    """The epoch and scores of best.pth, if it is intact and this run's."""
    try:
        best = checkpoint.read(run.folder)
    except UserError:
        return None
    has_our_options = is_same_run(vars(run.cfg), best.get("config", {}))
    if has_our_options and best.get("classes") == run.classifier.classes and "scores" in best:
        return {"epoch": best["epoch"], **best["scores"]}
    return None


def model_record(run: Run, epoch: int) -> dict[str, Any]:
    """What best.pth and the checkpoints have in common."""
    options = {key: getattr(run.cfg, key) for key in config.DEFAULTS}
    split = {"split": run.split} if run.split else {}
    about_run = {"epoch": epoch, "config": options, "fingerprints": run.progress.data}
    return checkpoint.describe(run.classifier) | about_run | split


def save_state(run: Run, numbered: bool = False) -> None:
    """Takes a snapshot, which `run.writer` saves while training goes on."""
    training = {
        "live_model": run.model.state_dict() if run.ema else None,
        "optimizer": run.optimizer.state_dict(),
        "scaler": run.scaler.state_dict(),
        "world_size": runtime.WORLD_SIZE,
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
    with by_product("writing log.txt"):
        if lines:
            write_output(path, lines)
