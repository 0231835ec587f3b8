"""Train an image classifier. The same command resumes a run that was stopped.

    python train.py --data photos
    torchrun --nproc-per-node gpu train.py --config configs/finetune.yaml --data photos --epochs 30

default.yaml describes every option.
"""

import gc

import config
from plainfit.errors import UserError, reporting_errors
from plainfit.options.options import Config

if __name__ == "__main__":
    with reporting_errors():
        CFG = config.of_this_process(description=__doc__)
    gc.disable()  # until the job starts: the imports below make a million objects, and no garbage

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from timm.loss import JsdCrossEntropy
from timm.optim import create_optimizer_v2
from timm.utils import ModelEmaV3
from torch import nn
from torch.nn import functional

from plainfit.job.process import WORLD_SIZE
from plainfit.models.models import Classifier
from plainfit.recipes import choosing, folds, one_class, zero_shot
from plainfit.runs import ending, run_folder
from plainfit.runs.run_state import Run
from plainfit.splits.splits import Splits
from plainfit.training import loop
from plainfit.training.edits import check_extra_state, keep_rates_in_proportion, refusing_changes_to, set_rates
from plainfit.training.loop import Batch

# The model has three names here. `run.model` holds the weights that learn. `job.network` is that model as the loop
# calls it, inside DDP and torch.compile. `run.classifier.model` is the one that is validated and saved: the
# moving average with --ema, and otherwise `run.model` itself.


def own_transform(cfg: Config) -> Callable | None:
    """A function of your own for each training image, such as torchvision's or Albumentations' transforms are.

    It gets a PIL image of up to decode_scale times img_size, before the random crop, and gives one back.
    The global generators are seeded for each image."""
    return None


def begin_epoch(run: Run, epoch: int) -> dict[str, Any]:
    """The options that differ in this epoch, such as {"img_size": 128, "mixup": 0} or {"freeze_backbone": epoch < 3}.

    This is also the place to freeze or unfreeze single layers. docs/editing.md has examples."""
    return {}


def track(run: Run, figures: dict[str, float]) -> None:
    """For MLflow, W&B and the like. Rank 0 calls this at each log line and validation; see docs/editing.md."""


def schedules(cfg: Config, peak: float, epochs_before: float) -> dict[str, float]:
    """The rate after the warm-up, for each value of `sched`."""
    decaying_epochs = cfg.epochs - cfg.warmup_epochs or 1
    done = max(0, epochs_before - cfg.warmup_epochs) / decaying_epochs  # from 0 to 1
    return {
        "cosine": cfg.min_lr + (peak - cfg.min_lr) * (1 + math.cos(math.pi * done)) / 2,
        "step": peak * cfg.decay_rate ** (epochs_before // cfg.decay_epochs),
        "constant": peak,
    }


def learning_rate(cfg: Config, epochs_before: float, epochs_after: float) -> float:
    """The rate of the step that runs between these two points of the run."""
    scaling = {"none": 1, "linear": WORLD_SIZE, "sqrt": math.sqrt(WORLD_SIZE)}[cfg.lr_scaling]
    peak = cfg.lr * scaling
    if epochs_after <= cfg.warmup_epochs:
        return peak * epochs_after / cfg.warmup_epochs
    return schedules(cfg, peak, epochs_before)[cfg.sched]


def build_optimizer(cfg: Config, model: nn.Module, device: torch.device, skips_steps: bool) -> torch.optim.Optimizer:
    kwargs = loop.optimizer_kwargs(cfg, device, skips_steps)
    parameters: Any = model  # or a list of torch's parameter groups, which may have rates of their own
    try:
        return create_optimizer_v2(
            parameters, cfg.opt, cfg.lr, cfg.weight_decay, cfg.momentum, layer_decay=cfg.layer_decay, **kwargs
        )
    except (TypeError, ValueError, ImportError, AssertionError) as error:
        raise UserError(f"the optimizer {cfg.opt} cannot be built with opt_kwargs {cfg.opt_kwargs}: {error}") from None


def compute_loss(
    cfg: Config,
    logits: torch.Tensor,
    labels: torch.Tensor,
    targets: torch.Tensor,
    class_weights: torch.Tensor,
    inputs: torch.Tensor,
    run: Run,
    batch: Batch,
) -> torch.Tensor:
    """The mean over a batch. `targets` has each image's class shares, after mixing and smoothing.
    `inputs`, as the model saw them, `run` and `batch` are here for terms of your own: see docs/editing.md."""
    if cfg.aug_splits:
        losses = JsdCrossEntropy(cfg.aug_splits, smoothing=cfg.smoothing)(logits, labels)
    elif cfg.bce_loss or cfg.multi_label:
        wanted = targets if cfg.bce_target_thresh is None else (targets > cfg.bce_target_thresh).float()
        on_positives = class_weights if cfg.multi_label else None
        losses = functional.binary_cross_entropy_with_logits(logits, wanted, pos_weight=on_positives, reduction="none")
        losses = losses.mean(1)
    else:
        losses = functional.cross_entropy(logits, targets, reduction="none")
    image_weights = 1 if cfg.multi_label or cfg.aug_splits else (targets * class_weights).sum(1)
    return (losses * image_weights).mean()


def build_run(cfg: Config, splits: Splits, classifier: Classifier, device: torch.device) -> Run:
    model = loop.on_device(classifier.model, cfg, device)
    ema = ModelEmaV3(model, cfg.ema_decay, use_warmup=True) if cfg.ema else None
    classifier.model = ema.module if ema else model
    dtype, scaler = loop.mixed_precision(cfg, device)
    optimizer = build_optimizer(cfg, model, device, scaler.is_enabled())
    # Modules, tensors and other objects of your own with a state_dict, such as the weights of a loss. They are saved
    # and restored with the run, and kept equal on all ranks. compute_loss finds them in run.extra_state.
    extra_state: dict[str, Any] = {}
    keep_rates_in_proportion(optimizer, cfg)
    return Run(cfg, splits, device, dtype, classifier, model, ema, optimizer, scaler, extra_state)


def train_one_epoch(run: Run, job: loop.Loop, batches: Iterator[Batch]) -> None:
    """Runs from `run.progress.position`, which counts images, to the end of the epoch."""
    cfg, progress, loader, spans = run.epoch_cfg, run.progress, job.loader, job.spans
    for batch in batches:
        request = batch.request  # what the sampler asked for: which images, and their place in the step
        with spans("transfer", on_device=True):
            inputs, targets = loader.model_input(batch, progress.step)

        with loop.batch_mode(job, len(inputs), request.ends_step):
            with spans("forward", on_device=True):
                with run.autocast():
                    logits = job.network(inputs)
                loss = compute_loss(
                    cfg, logits.float(), batch.labels, targets, loader.class_weights, inputs, run, batch
                )
            with spans("backward", on_device=True):
                # Every image of a step weighs the same, whatever the size of its batch. DDP divides by WORLD_SIZE.
                share_of_step = batch.readable * WORLD_SIZE / request.step_images
                run.scaler.scale(loss * share_of_step).backward()
        progress.add_batch(loss, batch.readable)
        if not request.ends_step:
            continue

        epochs_before = progress.epochs_done(loader.length)
        progress.position += request.step_images
        progress.step += 1
        progress.lr = learning_rate(cfg, epochs_before, progress.epochs_done(loader.length))
        loop.end_backward(run, loader.length)
        with spans("optimizer", on_device=True):
            set_rates(run.optimizer, progress.lr)
            if cfg.clip_grad:
                run.scaler.unscale_(run.optimizer)
                nn.utils.clip_grad_norm_([*run.model.parameters(), *run.extra_weights], cfg.clip_grad)
            run.scaler.step(run.optimizer)
            run.scaler.update()
            run.optimizer.zero_grad()
            if run.ema:
                run.ema.update(run.model, step=progress.step)
        loop.end_step(job)  # logs, saves now and then, and obeys a stop signal


def fit(run: Run) -> None:
    """Train and validate until the run is finished, or a signal stops it."""
    if run.is_finished:
        return
    with loop.started(run, own_transform, begin_epoch, track) as job:
        while not run.is_finished:
            with loop.epoch(job) as batches:
                train_one_epoch(run, job, batches)
            loop.end_epoch(job)  # validates, keeps best.pth, saves the run and writes its report


def open_run(cfg: Config, splits: Splits, saved: dict | None, device: torch.device, by_auto: bool = False) -> Run:
    """A new run, or the `saved` one as it stands."""
    classifier, needs_head_fit = run_folder.model_of(cfg, splits, saved)
    with refusing_changes_to(classifier, cfg):
        run = build_run(cfg, splits, classifier, device)
    run.needs_head_fit, run.progress.by_auto = needs_head_fit, by_auto
    check_extra_state(run)
    run_folder.begin(run, saved)
    return run


def main(typed: Config) -> None:
    if typed.sched not in (known := schedules(typed, peak=1, epochs_before=0)):
        raise UserError(f"sched must be one of {', '.join(known)}, not '{typed.sched}'. train.py has the schedules.")
    with choosing.job(typed) as (typed, device):  # joins the other ranks
        if not typed.amend and zero_shot.starts_from_names(typed):  # no labels: the class names alone make the model
            zero_shot.make_model(typed, device)
        elif typed.preview:
            choosing.preview(typed, device, own_transform)
        elif typed.epochs == 0:
            choosing.prepare(typed, device)
        else:
            with run_folder.opened(typed.output_dir) as saved:
                cfg, splits = choosing.resolve(typed, saved, device)  # reads the images, and settles every option
                run = open_run(cfg, splits, saved, device, by_auto=typed.model == "auto")
                fit_model = one_class.in_place_of_fit(run, own_transform, begin_epoch) if splits.has_one_class else fit

                answers = []  # with --fold all, each fold trains first
                for fold in folds.each_fold(run):
                    fold_run = folds.as_part_of(run, open_run(*fold, device))
                    fit_model(fold_run)
                    answers.append(folds.answers_of(fold_run, run))
                if answers:
                    folds.pool(run, answers)

                fit_model(run)
                ending.finish_training(run, splits)  # the test score and the final report


if __name__ == "__main__":
    with reporting_errors():
        main(CFG)
