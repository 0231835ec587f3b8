"""Train an image classifier. The same command resumes a run that was stopped.

    python train.py --data photos
    torchrun --nproc-per-node gpu train.py --config configs/finetune.yaml --data photos --epochs 30

default.yaml describes every option.
"""

import gc

import config
from plainfit.errors import UserError, explained, some, suggestion
from plainfit.from_python import answer_caller
from plainfit.options import DEFAULTS, Config, updated

if __name__ == "__main__":
    with explained():
        CFG = config.parse(description=__doc__)
        config.apply_extras(CFG)
        answer_caller(CFG)
    gc.disable()  # until runtime.start: the imports below make a million objects, and no garbage

import importlib
import math
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from timm.layers import convert_sync_batchnorm
from timm.loss import JsdCrossEntropy
from timm.optim import create_optimizer_v2, get_optimizer_info, list_optimizers
from timm.utils import ModelEmaV3
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

from plainfit import agreement, devices, ranks, runtime, stopping
from plainfit.data.cache import Pixels
from plainfit.features.reader import FeatureReader
from plainfit.features.scoring import evaluate
from plainfit.imaging.images import configure_process
from plainfit.imaging.tensors import memory_format, normalized
from plainfit.job import RANK, WORLD_SIZE
from plainfit.logs import log
from plainfit.migration import old_checkpoints, old_outputs
from plainfit.models import checkpoint, classifiers, extra_import, heads, inference, models
from plainfit.models.backbones import traits_of
from plainfit.ranks import on_rank_0
from plainfit.scores import label_kinds
from plainfit.scores.label_kinds import AnyScores
from plainfit.scores.metrics import TEMPERATURES
from plainfit.spans import Spans, trace_window
from plainfit.splits.splits import Splits
from plainfit.training import (
    auto,
    best_model,
    ending,
    folds,
    freezing,
    one_class,
    pile,
    resuming,
    run_folder,
    run_table,
    views,
)
from plainfit.training.edits import keep_rates_in_proportion, refuse_unoptimized_weights, refusing_changes_to, set_rates
from plainfit.training.loaders import Batch, FeatureLoader, TrainLoader, epoch_length, open_inputs
from plainfit.training.new_head import fit_head
from plainfit.training.own_transform import checked
from plainfit.training.preparing import prepare
from plainfit.training.preview import save_preview
from plainfit.training.run_report import write_report
from plainfit.training.run_state import Progress, Run, Window, is_finished, is_log_due
from plainfit.training.saving import save_state
from plainfit.training.step_log import StepLog, announce_options, announce_run, announce_training

# The model has three names here. `run.model` holds the weights that learn. `network` is that model as the loop calls
# it, inside DDP and torch.compile. `run.classifier.model` is the one that is validated and saved: the moving average
# with --ema, and otherwise `run.model` itself.


def own_transform(cfg: Config) -> Callable | None:
    """A function of your own for each training image, such as torchvision's or Albumentations' transforms are.

    It gets a PIL image of up to decode_scale times img_size, before the random crop, and gives one back.
    The global generators are seeded for each image."""
    return None


def track(run: Run, figures: dict[str, float]) -> None:
    """For MLflow, W&B and the like. Rank 0 calls this at each log line and validation; see docs/editing.md."""


def resolve(typed: Config, saved: dict | None, device: torch.device) -> tuple[Config, Splits]:
    """Every option gets its final value here, and nothing changes one afterwards."""
    if saved:
        cfg = resuming.with_stored_options(old_checkpoints.as_first_meant(typed, saved), saved["config"])
        cfg = one_class.with_recipe(cfg) if saved["split"]["one_class"] else cfg
        return cfg, run_table.for_resume(cfg, saved["split"], saved["fingerprints"])
    splits = run_table.for_new_run(typed, one_class.is_allowed(typed))
    classifiers.check_start(typed, splits.train.classes, holds_out=splits.held_out and typed.val_fraction > 0)
    cfg = views.with_pixel_range(classifiers.without_false_pretraining(typed), splits.train)
    if splits.has_one_class:
        cfg = one_class.with_recipe(cfg)
    elif cfg.model == "auto":
        cfg = auto.choose(cfg, splits.train, device)
    else:
        cfg = views.with_crop_mode(cfg, splits.train, device)
    by_task = {
        "lr": cfg.lr or default_lr(cfg, len(splits.train)),
        "freeze_bn_stats": freezing.freezes_bn_stats(cfg, len(splits.train)),
        "eval_metric": "map" if cfg.multi_label and cfg.eval_metric == "top1" else cfg.eval_metric,
    }
    return updated(cfg, **by_task, **classifiers.model_options(cfg)), splits


def default_lr(cfg: Config, images: int) -> float:
    if cfg.opt != "adamw":
        log(f"Note: lr is not set, and its default suits adamw. {cfg.opt} may need quite another.")
    if cfg.freeze_backbone or not (cfg.pretrained or cfg.init_checkpoint):
        return 1e-3
    return 5e-5 if images <= freezing.SMALL_SET else 3e-4  # a small set cannot teach back what large steps undo


def learning_rate(cfg: Config, epochs_before: float, epochs_after: float) -> float:
    """The rate of the step that runs between these two points of the run."""
    scaling = {"none": 1, "linear": WORLD_SIZE, "sqrt": math.sqrt(WORLD_SIZE)}[cfg.lr_scaling]
    peak = cfg.lr * scaling
    done = max(0, epochs_before - cfg.warmup_epochs) / (
        cfg.epochs - cfg.warmup_epochs or 1
    )  # after the warm-up, 0 to 1
    schedules = {
        "cosine": cfg.min_lr + (peak - cfg.min_lr) * (1 + math.cos(math.pi * done)) / 2,
        "step": peak * cfg.decay_rate ** (epochs_before // cfg.decay_epochs),
        "constant": peak,
    }
    if cfg.sched not in schedules:
        raise UserError(f"sched must be one of {some(schedules)}, not '{cfg.sched}'. train.py has the schedules.")
    return peak * epochs_after / cfg.warmup_epochs if epochs_after <= cfg.warmup_epochs else schedules[cfg.sched]


def run_muon_in_float32() -> None:
    """Muon orthogonalises its updates in bfloat16, which most CPUs emulate slowly. timm has no option for that, so
    this replaces the function in timm's module by one with another default."""
    muon = importlib.import_module("timm.optim.muon")
    in_float32 = partial(muon.zeropower_via_newtonschulz, dtype=torch.float32)
    muon.zeropower_via_newtonschulz = in_float32  # type: ignore[attr-defined]


def build_optimizer(cfg: Config, model: nn.Module, device: torch.device, skips_steps: bool) -> torch.optim.Optimizer:
    name = cfg.opt.lower().removeprefix("lookahead_")
    if name not in list_optimizers():  # timm would read "typo_adamw" as adamw
        raise UserError(f"unknown optimizer '{cfg.opt}'.{suggestion(name, map(str, list_optimizers()))}")
    if get_optimizer_info(name).second_order:
        raise UserError(f"{name} needs second derivatives, which this loop does not compute. Choose another opt.")
    if cfg.momentum != DEFAULTS["momentum"] and not get_optimizer_info(name).has_momentum:
        log(f"Note: momentum has no effect with {name}")
    if "muon" in name and device.type == "cpu" and not devices.has_fast_bf16(device):
        run_muon_in_float32()
    # Fused SGD leaves its momentum uninitialised if the fp16 scaler skips the first step.
    # On MPS, older versions of torch take a fused step in spite of an overflow.
    can_skip = name != "sgd" and device.type != "mps"
    fused = name in ("adamw", "adam", "sgd") and (can_skip or not skips_steps)
    kwargs = ({"fused": True} if fused else {}) | cfg.opt_kwargs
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


def build_run(cfg: Config, classifier: models.Classifier, progress: Progress, device: torch.device) -> Run:
    model = classifier.model
    if cfg.freeze_backbone:
        model.requires_grad_(False)
        for parameter in heads.head_parameters(model).values():
            parameter.requires_grad_(True)
    if cfg.sync_bn and device.type != "cuda":
        raise UserError("sync_bn works only on CUDA devices. Set --sync-bn false.")
    if cfg.sync_bn and WORLD_SIZE > 1:
        model = convert_sync_batchnorm(model)
    model = model.to(device).to(memory_format=memory_format(device))  # type: ignore[call-overload]
    ema = ModelEmaV3(model, cfg.ema_decay, use_warmup=True) if cfg.ema else None
    classifier.model = ema.module if ema else model
    dtype = devices.amp_dtype(cfg.amp, device)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    optimizer = build_optimizer(cfg, model, device, scaler.is_enabled())
    keep_rates_in_proportion(optimizer, cfg)
    transform = checked(own_transform, cfg, classifier.preprocess)
    return Run(cfg, device, dtype, classifier, model, ema, optimizer, scaler, progress, FeatureReader(cfg), transform)


def wrap(run: Run, loader: TrainLoader) -> nn.Module:
    """The model as the loop calls it. Everything else uses the bare model."""
    preprocess = run.classifier.preprocess
    blank = torch.zeros(2, *preprocess.img_size, len(preprocess.mean), dtype=torch.uint8, device=run.device)
    network, example = run.model, normalized(blank, preprocess.mean, preprocess.std)
    if isinstance(loader, FeatureLoader):
        network, example = loader.head_of(run.model)
    if WORLD_SIZE > 1:
        # Each rank keeps its own BatchNorm statistics; rank 0's are the ones that are evaluated and saved.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # torch 2.9 lacks the newer name of broadcast_buffers
            network = DistributedDataParallel(network, broadcast_buffers=False, gradient_as_bucket_view=True)
        # DDP regroups its gradients after the first backward pass, which changes the order of the sums. A rehearsal
        # gets that over with, so that the first step after a resume rounds like any other.
        # Every weight takes part, also those that only the loss or the training mode uses.
        outputs = [output for output in tree_leaves(network.eval()(example)) if torch.is_tensor(output)]
        torch.stack([tensor.sum() for tensor in (*outputs, *network.parameters())]).sum().backward()
        network.zero_grad()
    return torch.compile(network, dynamic=False) if run.cfg.compile else network  # type: ignore[return-value]


@contextmanager
def batch_mode(cfg: Config, network: nn.Module, images: int, ends_step: bool) -> Iterator[None]:
    with ExitStack() as modes:
        if cfg.compile and images < cfg.batch_size * max(1, cfg.aug_splits):  # another shape would be compiled anew
            modes.enter_context(torch.compiler.set_stance("force_eager"))
        if WORLD_SIZE > 1 and not ends_step:  # the ranks sum their gradients once a step
            modes.enter_context(network.no_sync())  # type: ignore[operator]
        yield


def train_one_epoch(
    run: Run, network: nn.Module, loader: TrainLoader, steps: StepLog, spans: Spans, after_step: Callable[[], None]
) -> None:
    """Runs from `run.progress.position`, which counts images, to the end of the epoch."""
    cfg, device, progress = run.cfg, run.device, run.progress
    length = epoch_length(cfg, loader.source)
    class_weights = label_kinds.class_weights(loader.source, balanced=cfg.balance == "weights").to(device)
    freezing.set_training(run.model, cfg, len(loader.source))
    steps.begin_epoch()
    progress.window = Window()
    batches = loader.batches(progress.epoch, progress.position, progress.shard_lanes)

    while progress.position < length:
        waiting_since = time.perf_counter()
        with spans("data"), stopping.waiting_for_input():
            batch = next(batches)
        waited = time.perf_counter() - waiting_since
        request = batch.request  # what the sampler asked for: which images, and their place in the step

        with spans("transfer", on_device=True):
            inputs, targets = loader.model_input(batch, progress.step)

        with batch_mode(cfg, network, len(inputs), request.ends_step):
            with spans("forward", on_device=True):
                with devices.autocast(device, run.dtype):
                    logits = network(inputs)
                loss = compute_loss(cfg, logits.float(), batch.labels, targets, class_weights, inputs, run, batch)
            with spans("backward", on_device=True):
                # Every image of a step weighs the same, whatever the size of its batch. DDP divides by WORLD_SIZE.
                images = batch.readable  # without any that could not be read
                share_of_step = images * WORLD_SIZE / request.step_images
                run.scaler.scale(loss * share_of_step).backward()
        progress.add_batch(loss, images, waited)
        if not request.ends_step:
            continue

        epochs_before = progress.epochs_done(length)
        progress.position += request.step_images
        progress.step += 1
        progress.lr = learning_rate(cfg, epochs_before, progress.epochs_done(length))
        if is_log_due(cfg, progress.position, length):
            refuse_unoptimized_weights(run)
        with spans("optimizer", on_device=True):
            set_rates(run.optimizer, progress.lr)
            if cfg.clip_grad:
                run.scaler.unscale_(run.optimizer)
                nn.utils.clip_grad_norm_(run.model.parameters(), cfg.clip_grad)
            run.scaler.step(run.optimizer)
            run.scaler.update()
            run.optimizer.zero_grad()
            if run.ema:
                run.ema.update(run.model, step=progress.step)
        after_step()
    spans.flush()


def validate(run: Run, pixels: Pixels, signals: list[int]) -> AnyScores:
    """Also fits the model's temperature, or its thresholds."""
    ranks.share_from_rank_0(run.classifier.model.buffers())
    settings = inference.default_settings(run.classifier, run.device, run.cfg.validation_batch_size)
    settings.profile = "evaluate" if run.cfg.profile else None
    classifier = models.optimized(run.classifier, run.device, share_weights=True)
    scores = evaluate(classifier, pixels, settings, TEMPERATURES, signals)
    label_kinds.calibrate(run.classifier, scores)
    return scores


def save_now(run: Run, spans: Spans) -> None:
    with spans("checkpoint"):
        on_rank_0(lambda: save_state(run))
        on_rank_0(run.writer.wait)


def end_step(
    run: Run, epoch_images: int, steps: StepLog, spans: Spans, signals: list[int], mark_trace_step: Callable[[], None]
) -> None:
    """The ranks agree here on whether to log, to save or to stop."""
    mark_trace_step()
    with spans("sync"):
        overdue = RANK == 0 and time.monotonic() - run.saved_at > 60 * run.cfg.checkpoint_minutes
        signalled, saving, write_failed = ranks.on_any_rank(bool(signals), overdue, run.writer.has_failed)
        # Reading the losses before a save keeps one that is not finite out of the checkpoint.
        is_due = signalled or saving or is_log_due(run.cfg, run.progress.position, epoch_images)
        steps.show_step(run.progress.close_window(run.device) if is_due else None)
    if signalled:
        raise InterruptedError  # `saving_on_signal` catches it
    if saving or write_failed:  # waiting raises that failure on every rank
        save_now(run, spans)


@contextmanager
def saving_on_signal(run: Run, spans: Spans) -> Iterator[list[int]]:
    """Gives the list in which stop signals collect. Work that finds one there raises InterruptedError at a point
    where the state is whole, and this then saves and exits."""
    with stopping.deferred_signals() as signals, run.writer.in_background():
        try:
            yield signals
        except InterruptedError:
            save_now(run, spans)
            (signal,) = ranks.largest(max(signals, default=0))
            log(f"Stopped by signal {signal} and saved at step {run.progress.step}. The same command resumes.")
            runtime.finish()
            sys.exit(128 + signal)
        on_rank_0(run.writer.wait)


def fit(run: Run, splits: Splits, new_head: bool) -> None:
    """Train and validate until the run is finished, or a signal stops it."""
    cfg, progress, length = run.cfg, run.progress, epoch_length(run.cfg, splits.train)
    if is_finished(cfg, progress):
        return
    loader, val_pixels = open_inputs(run, splits.train, splits.val)
    progress.shard_lanes = loader.shard_lanes(progress.shard_lanes, resuming=progress.step > 0)
    steps = StepLog(cfg, progress, length, partial(track, run))
    spans = Spans(cfg.profile, "train", device=run.device)
    if cfg.profile:
        announce_training(run, loader, splits.held_out)

    if new_head and cfg.head_fit_images:
        is_fitted = fit_head(run, splits.train, loader.pixels.features)
        if is_fitted and len(splits.val):
            best_model.record_head_fit(run, validate(run, val_pixels, signals=[]))
    network = wrap(run, loader)

    tracing = trace_window(cfg.trace_steps, progress.step, run.folder / "traces")
    with saving_on_signal(run, spans) as signals, tracing as mark_trace_step:
        after_step = partial(end_step, run, length, steps, spans, signals, mark_trace_step)
        while not is_finished(cfg, progress):
            with traits_of(run.classifier.name).training_mode(run.model, run.device, run.dtype):
                train_one_epoch(run, network, loader, steps, spans, after_step)
            with spans("evaluation"):
                scores = validate(run, val_pixels, signals) if len(splits.val) else None
            with spans("checkpoint"):  # this takes snapshots, which are written during the next epoch
                on_rank_0(run.writer.wait)
                best_model.record_epoch(run, splits, scores, loader.skipped)
                numbered = bool(cfg.checkpoint_freq) and len(progress.history) % cfg.checkpoint_freq == 0
                on_rank_0(partial(save_state, run, numbered))
            steps.end_epoch(scores)
            write_report(run, splits)  # every rank must call this, since it may score a model


@contextmanager
def opened_run(typed: Config, device: torch.device, fold: Splits | None = None) -> Iterator[tuple[Run, Splits, bool]]:
    """Holds the run's folder. Gives the run as it stands, its splits, and whether its head is still to be fitted.
    A `fold` of a cross-validation comes with its splits, and with options that are resolved already."""
    folder = Path(typed.output_dir)
    with run_folder.lock(folder):
        saved = on_rank_0(lambda: run_folder.latest_checkpoint(folder))
        cfg, splits = (typed, fold) if fold else resolve(typed, saved, device)
        if saved:
            agreement.refuse_other_options(cfg)  # again, since what one machine leaves out now has the run's value
            resuming.refuse_changes(cfg, saved, splits)
            on_rank_0(partial(old_outputs.adopt, folder, saved, partial(run_table.listing_of, splits.val)))
        if saved and saved["training"]["progress"]["step"]:
            classifier, new_head = checkpoint.restore(saved, folder), False
        else:
            classifier, new_head = classifiers.for_training(cfg, splits.train.classes)
        classifiers.refuse_other_models(classifier)
        best_model.set_usual_temperature(classifier, cfg)
        if saved:
            classifier.trained_on = checkpoint.trained_on_in(saved)
        else:  # a fold's model is passed on to nobody, and needs no signatures
            classifier.trained_on = run_table.remembering(
                classifier.trained_on, splits, cfg, cfg.find_copies and not fold
            )
        progress = Progress(splits.fingerprints, skipped=splits.table.unreadable(), by_auto=typed.model == "auto")
        with refusing_changes_to(classifier, cfg):
            run = build_run(cfg, classifier, progress, device)
        run.split = splits.record
        if saved:
            resuming.restore(run, saved)
            on_rank_0(partial(run_folder.bring_up_to_date, run, splits, saved["split"], save_state))
        del saved  # a second copy of all the weights
        yield run, splits, new_head


def train(cfg: Config, device: torch.device) -> None:
    with opened_run(cfg, device) as (run, splits, new_head):
        announce_run(run)
        run_folder.begin(run, splits)
        fit_model = one_class.fit if splits.has_one_class else fit
        if run.cfg.fold == "all":
            folds.cross_validate(run, splits, opened_run, fit_model)
        fit_model(run, splits, new_head)
        ending.finish_training(run, splits)


def main(typed: Config) -> None:
    configure_process()
    learning_rate(updated(typed, lr=1, epochs=1), 0, 1)  # refuses an unknown sched before any work is done
    extra_import.import_files(typed.ExtraImport)
    device = runtime.start(typed.device, typed.deterministic)
    announce_options(typed)
    agreement.refuse_other_options(typed)
    cfg = pile.with_amendment_as_data(pile.with_stored_options(typed))
    if not typed.amend and pile.starts_from_names(cfg):
        pile.train(cfg, device)
    elif not (cfg.epochs or cfg.preview):
        prepare(cfg, device, resolve)
    elif cfg.preview:
        save_preview(*resolve(cfg, None, device), own_transform)
    else:
        train(cfg, device)
    runtime.finish()


if __name__ == "__main__":
    with explained():
        main(CFG)
