"""A run's state and its folder: where the run stands, whether a command may resume it, and what is saved."""

import hashlib
import json
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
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
import inference
import label_kinds
import report
import runtime
from cache import Pixels
from config import FREE_OPTIONS, Config
from errors import UserError, by_product, has_extra, loss_of_images, some
from files import RECORD, Writer, disown, is_output, keep_as_backup, remove_output, set_aside_on_drive, write_output
from inference import Classifier
from label_kinds import AnyScores
from runtime import log
from sources import Source
from splits import Splits, fingerprint
from tables import listing_bytes

DIVERGED = "Lower lr, lengthen warmup_epochs or set clip_grad, with another --output-dir; or resume with --amp false."
AUTO_SAW_FOLDS = " (auto chose the model and its options on images of all folds, so this flatters a little)"
MISTAKE_LOSS = 3  # about what one wrong answer adds to the summed loss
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
    with_features: Callable[..., Pixels] = inference.with_features  # for a frozen backbone; folds share theirs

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


def start_afresh(folder: Path | str) -> str:
    return f"To start afresh, choose another --output-dir or delete {folder}."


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
        if key not in free and config.differs(key, getattr(cfg, key), before[key])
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


def adopt_old_outputs(folder: Path, splits: Splits) -> None:
    """Formats 1 to 3 kept no record of their outputs. Without this, those would be kept like a user's files."""
    if not (folder / RECORD).exists() and has_extra("old_outputs"):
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
    has_our_options = config.is_same_run(vars(run.cfg), best.get("config", {}))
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


def ranking_key(cfg: Config, scores: dict[str, Any]) -> tuple[float, float]:
    """Larger is better. Small validation sets often tie, and the loss then decides."""
    sign = -1 if cfg.eval_metric.endswith("loss") else 1
    return sign * scores[cfg.eval_metric], -scores["loss"]


def figures_to_choose_by(cfg: Config, scores: AnyScores | None, epoch: int) -> dict[str, Any]:
    """The figures by which a model may be chosen.

    steady_loss is the loss at the model's own temperature, since label smoothing alone raises the plain one.
    The luckiest of many early epochs is seldom the best. So it adds what chance can do to a loss on so few images,
    times the share of the run that is still to come.
    """
    if scores is None:
        return {}
    if cfg.eval_metric != "steady_loss":
        return scores.headline()
    loss = getattr(scores, "calibrated_loss", scores.loss)
    one_mistake = MISTAKE_LOSS / scores.count
    by_chance = one_mistake * math.sqrt(loss / one_mistake + 1)  # a count of mistakes varies by its root
    return scores.headline() | {"steady_loss": loss + by_chance * (1 - epoch / cfg.epochs)}


def is_clearly_worse(top1: float, other_top1: float, images: int) -> bool:
    """Whether it makes more mistakes than chance would explain."""
    mistakes, other_mistakes = ((100 - score) * images / 100 for score in (top1, other_top1))
    return mistakes - other_mistakes > math.sqrt(mistakes + other_mistakes) + 1e-6


def replaces_best(cfg: Config, progress: Progress, candidate: dict[str, Any], images: int) -> bool:
    """With steady_loss, the best model is also never clearly less accurate than any that the run has had."""
    assert progress.best is not None
    if cfg.eval_metric == "steady_loss" and "top1" in candidate:
        peak = max(candidate["top1"], progress.head_fit_top1 or 0, *(line["test_top1"] for line in progress.history))
        if is_clearly_worse(candidate["top1"], peak, images):
            return False
        if is_clearly_worse(progress.best["top1"], peak, images):
            return True
    return ranking_key(cfg, candidate) > ranking_key(cfg, progress.best)


def offer_as_best(run: Run, scores: AnyScores | None, epoch: int) -> None:
    """Without scores, the latest model counts as the best."""
    progress, candidate = run.progress, {"epoch": epoch, **figures_to_choose_by(run.cfg, scores, epoch)}
    if progress.best is None or scores is None or replaces_best(run.cfg, progress, candidate, scores.count):
        progress.best = candidate
        run.best_scores = scores or run.best_scores  # with fold: all, those of the folds stand for the last model
        runtime.on_rank_0(lambda: save_best(run, scores))


def save_best(run: Run, scores: AnyScores | None) -> None:
    assert run.progress.best is not None
    epoch, step = run.progress.best["epoch"], run.progress.step
    figures = figures_to_choose_by(run.cfg, scores, epoch)
    content = model_record(run, epoch) | {"scores": figures}

    def write() -> None:
        refuse_if_not_finite(content["model"], step)
        on_disk = best_on_disk(run)  # after a kill or a fallback, it can be ahead of the checkpoint that was resumed
        is_ahead = on_disk is not None and on_disk["epoch"] >= epoch
        if on_disk and is_ahead and figures and ranking_key(run.cfg, on_disk) > ranking_key(run.cfg, figures):
            return
        remove_output(run.folder / "test.json")  # those are another model's
        checkpoint.save(content, run.folder / "best.pth")

    run.writer.submit(write)


def unscored(run: Run) -> str:
    return "not scored" if run.classifier.usual_temperature else "neither scored nor calibrated"


def describe_best(run: Run) -> str:
    best, metric, path = run.progress.best, run.cfg.eval_metric, run.folder / "best.pth"
    assert best is not None
    if run.cfg.fold == "all":
        return f"The model that trained on all images is in {path}, calibrated on the folds"
    if metric not in best:
        return f"The last epoch's model is in {path}. It is {unscored(run)}, as val_fraction is 0"
    main_metric = label_kinds.main_metric(best)
    accuracy = label_kinds.in_words({main_metric: best[main_metric]})
    if metric == "steady_loss":
        return f"The model from {origin(best['epoch'])} ({accuracy}), chosen by steady_loss, is in {path}"
    score = f"{best[metric]:.4f} ({accuracy})" if metric == "loss" else f"{best[metric]:.2f}%"
    return f"Best {metric} {score}, from {origin(best['epoch'])}, is in {path}"


def why_lower_score_won(cfg: Config, progress: Progress) -> str | None:
    assert progress.best is not None
    metric = label_kinds.main_metric(progress.best)
    peak = max(line.get(f"test_{metric}") or 0 for line in history_from_head_fit(progress))
    if peak <= progress.best.get(metric, peak):
        return None
    if cfg.eval_metric != "steady_loss":
        return f"another model scored {peak:.2f}%, but eval_metric is {cfg.eval_metric}"
    return f"another model scored {peak:.2f}%, but so small a lead may be chance, and this one's loss is as low"


def log_outcome(run: Run, splits: Splits) -> None:
    cfg, progress = run.cfg, run.progress
    if len(progress.history) < cfg.epochs:
        log(f"Stopped early: no better model in {cfg.patience} epochs")
    if progress.best and progress.best["epoch"] == 0 and not (progress.by_auto and cfg.freeze_backbone):
        next_try = "--model auto, with another --output-dir"
        if progress.by_auto or "dinov2" in cfg.model:
            next_try = "more images, a larger --img-size, or audit.py to find wrong labels"
        how = "loss, at an accuracy as good" if cfg.eval_metric == "steady_loss" else cfg.eval_metric
        log(f"No epoch beat the head fit in {how}, so that is kept. Next, try {next_try}.")
    if progress.best and (reason := why_lower_score_won(cfg, progress)):
        log(f"best.pth is from {origin(progress.best['epoch'])}: {reason}")
    if scores := run.best_scores:
        log_honest_scores("validation", scores.count, scores.without_leaks, scores.without_trained_on)
    if warning := loss_of_images(progress.skipped, len(splits.train) + len(splits.val)):
        log(warning)


def origin(epoch: int) -> str:
    return f"epoch {epoch}" if epoch else "the head fit"


def record_head_fit(run: Run, scores: AnyScores) -> None:
    run.progress.head_fit = scores.headline()
    run.progress.head_fit_top1 = run.progress.head_fit.get("top1")
    offer_as_best(run, scores, epoch=0)
    log(f"Head fit  {label_kinds.in_words(run.progress.head_fit)}  (saved as best.pth)")


def record_epoch(run: Run, splits: Splits, scores: AnyScores | None, skipped_here: dict[str, str]) -> None:
    """Judge the epoch, add it to the history, and move on to the next."""
    progress = run.progress
    if not progress.images_seen:
        raise UserError(f"no training image in {splits.train.location} could be read")
    headline, skipped_in_validation = (scores.headline(), scores.skipped) if scores else ({}, {})
    for name in skipped_in_validation.keys() - progress.skipped.keys():
        log(f"Skipped {name}: {skipped_in_validation[name]}")
    for skipped in [*runtime.gather(skipped_here), skipped_in_validation]:
        progress.skipped |= skipped
    offer_as_best(run, scores, progress.epoch)
    assert progress.best is not None
    metric = label_kinds.main_metric(progress.best)
    line = {
        "epoch": progress.epoch,
        "n_parameters": run.parameter_count,
        "train_lr": progress.lr,
        "train_loss": progress.loss_sum / progress.images_seen,
        "train_images": progress.images_seen,
        **{f"test_{name}": value for name, value in headline.items()},
        "best_epoch": progress.best["epoch"],
        f"best_{metric}": progress.best.get(metric),
    }
    head_fit = (progress.head_fit or {}).get(metric, progress.head_fit_top1)
    if progress.epoch == 1 and head_fit is not None:
        line[f"head_fit_{metric}"] = head_fit
    progress.history.append(line)
    progress.epoch += 1
    progress.position, progress.loss_sum, progress.images_seen = 0, 0.0, 0


def write_epoch_log(folder: Path, progress: Progress) -> None:
    """log.txt is a copy of the checkpoint's history, so no kill can repeat or lose a line."""
    path, lines = folder / "log.txt", "".join(json.dumps(line) + "\n" for line in progress.history).encode()
    with by_product("writing log.txt"):
        if lines:
            write_output(path, lines)


def write_report(run: Run, splits: Splits, is_final: bool = False, test_scores: AnyScores | None = None) -> None:
    """report.html, from a snapshot. Training works without it. Call this on every rank.
    The final one has heat maps and the test set's results, and is written unless it is there already."""
    path, mark = run.folder / "report.html", b""
    test = runtime.on_rank_0(lambda: earlier_result(run.folder / "test.json")) if is_final else {}
    if is_final:
        mark = b"<!-- final: %s -->" % hashlib.sha1(repr((run.progress.history, test)).encode()).hexdigest().encode()
        if runtime.on_rank_0(lambda: path.is_file() and mark in path.read_bytes()):
            return
    if run.best_scores is None and len(splits.val):  # the best epoch came before this process began
        run.best_scores = score_best(run, splits.val, splits.val_leaks)
    if is_final and splits.test is not None:
        test_scores = test_scores or score_best(run, splits.test, splits.test_leaks)
    if runtime.RANK != 0:
        return
    progress, scores = deepcopy(run.progress), run.best_scores
    if run.cfg.fold == "all":
        subject = f"Each image as scored by the one of {run.cfg.folds} models that did not train on it"
        subject, where = f"{subject}{AUTO_SAW_FOLDS if progress.by_auto else ''}:", ", over the folds"
    else:
        where = ", on the validation split"
        subject = f"The best model, from {origin(progress.best['epoch'] if progress.best else 0)}{where}:"

    def headline() -> str:
        if scores:
            return report.headline(scores, subject)
        if run.cfg.fold == "all" and "count" in (pooled := earlier_result(run.folder / "folds.json")):
            return report.pooled_headline(pooled, subject)  # the folds' own runs have been deleted
        is_unscored = not (len(splits.val) or run.cfg.fold == "all")
        return f"<p>Trained on every image, so the model is {unscored(run)}.</p>" if is_unscored else ""

    def sections() -> dict[str, str]:
        shown, details = test_scores or scores, {}
        if shown:
            # Each heat map costs about as much as training on its image, so they are drawn only once.
            has_maps = is_final and (test_scores or run.cfg.fold != "all")
            heat_maps = report.heat_maps_of_mistakes(checkpoint.load(run.folder), shown) if has_maps else []
            details = report.scores_sections(shown, "", heat_maps, ", on the test set" if test_scores else where)
        return details | {"headline": headline()}

    def write() -> None:
        with by_product("the report"):
            page = report.page(
                f"{run.classifier.name} on {os.path.basename(run.cfg.data)}",
                sections() | {"test": report.test_headline(test) if "count" in test else ""},
                history=history_from_head_fit(progress),
                skipped=progress.skipped,
                duplicates=splits.duplicates,
                options=config.changed(run.cfg),
                checked=splits.checked,
            )
            write_output(path, page + mark)

    run.writer.submit(write)


def history_from_head_fit(progress: Progress) -> list[dict[str, Any]]:
    head_fit = progress.head_fit
    if head_fit is None and progress.head_fit_top1 is not None:  # all that format 1 kept
        head_fit = {"top1": progress.head_fit_top1}
    if head_fit is None:
        return progress.history
    epoch_0 = {"epoch": 0} | {f"test_{name}": value for name, value in head_fit.items()}
    return [epoch_0, *progress.history]


def score_best(run: Run, part: Source, leaks: Sequence[int]) -> AnyScores | None:
    """For the report. Call this on every rank."""
    with by_product("scoring the best model for the report"):
        return score_saved(runtime.on_rank_0(lambda: checkpoint.read(run.folder)), run.cfg, part, leaks, run.device)
    return None


def score_saved(best: dict, cfg: Config, source: Source, leaks: Sequence[int], device: torch.device) -> AnyScores:
    classifier = inference.optimized(checkpoint.restore(best, cfg.output_dir), device)
    settings = inference.default_settings(classifier, device, cfg.validation_batch_size)
    return inference.evaluate(classifier, Pixels(source, classifier.preprocess.evaluation_view), settings, leaks=leaks)


def score_test_set(cfg: Config, splits: Splits, device: torch.device) -> AnyScores | None:
    """Once for each best model, and never for choosing it. Returns None if that was done before."""
    assert splits.test is not None
    best = runtime.on_rank_0(lambda: checkpoint.read(cfg.output_dir))
    path, about = Path(cfg.output_dir, "test.json"), {"epoch": best["epoch"], "data": fingerprint(splits.test)}
    result, scores = runtime.on_rank_0(lambda: earlier_result(path)), None
    if not about.items() <= result.items():
        scores = score_saved(best, cfg, splits.test, splits.test_leaks, device)
        if warning := loss_of_images(scores.skipped, len(splits.test)):
            log(warning)
        result = about | scores.as_json()
        result["leaks"] = [splits.test.names[row] for row in splits.test_leaks]
        runtime.on_rank_0(lambda: write_output(path, json.dumps(result).encode()))
    metric = label_kinds.main_metric(result)
    score = label_kinds.in_words({metric: result[metric]})
    log(f"Test set  {score} of {result['count']} images, {len(result['skipped'])} skipped: {path}")
    log_honest_scores("test", result["count"], result.get("without_leaks"), result.get("without_trained_on"))
    return scores


def earlier_result(path: Path) -> dict:
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def log_honest_scores(split: str, count: int, without_leaks: dict | None, without_trained_on: dict | None) -> None:
    if without_leaks and without_leaks["count"]:
        score = label_kinds.in_words(without_leaks)
        log(f"On the {without_leaks['count']} {split} images that have no copy in training: {score}")
    elif without_leaks:
        log(f"Warning: every {split} image has a copy in training, so this score says nothing about new images")
    if without_trained_on:
        log(f"Warning: {label_kinds.trained_on_in_words(f'{split} images', count, without_trained_on)}")


# For programs written against release 0.1. The scripts do not use these.

shipped, merit = model_record, ranking_key


def check_resumable(cfg: Config, saved: dict[str, Any], splits: Splits) -> None:
    vars(cfg).update(vars(config.with_stored_options(cfg, saved["config"])))
    refuse_changes(cfg, saved, splits)


def close_epoch(run: Run, splits: Splits, scores: AnyScores, skipped_here: dict[str, str]) -> None:
    record_epoch(run, splits, scores, skipped_here)
    write_report(run, splits)
