"""Train an image classifier. The same command resumes a run that was stopped.

    python train.py --data photos
    torchrun --nproc-per-node gpu train.py --config configs/finetune.yaml --data photos --epochs 30

default.yaml describes every option.
"""

import gc

import config
from config import Config
from errors import UserError, explained, suggestion

if __name__ == "__main__":
    with explained():
        CFG = config.parse(description=__doc__)
        config.apply_extras(CFG)
    gc.disable()  # until runtime.start: the imports below make a million objects, and no garbage

import importlib
import json
import math
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
from timm.layers import convert_sync_batchnorm
from timm.loss import JsdCrossEntropy
from timm.optim import create_optimizer_v2, get_optimizer_info, list_optimizers
from timm.utils import ModelEmaV3
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import cache
import checkpoint
import classifiers
import inference
import models
import run_folder
import runtime
from evaluate import evaluate
from head_fit import fit_head
from loaders import TrainLoader, epoch_length
from metrics import TEMPERATURES, Scores
from preview import save_preview
from run_folder import Progress, Run
from runtime import RANK, WORLD_SIZE, log, on_rank_0
from spans import Spans, announce, trace_window
from splits import Splits, fingerprint, open_splits
from step_log import StepLog


def default_lr(cfg: Config, images: int) -> float:
    if cfg.opt != "adamw":
        log(f"Note: lr is not set, and its default suits adamw. {cfg.opt} may need quite another.")
    if cfg.freeze_backbone or not (cfg.pretrained or cfg.init_checkpoint):
        return 1e-3
    return 5e-5 if images <= models.SMALL_SET else 3e-4  # a small set cannot teach back what large steps undo


def learning_rate(cfg: Config, epochs_before: float, epochs_after: float) -> float:
    """The rate of the step that runs between these two points of the run."""
    scaling = {"none": 1, "linear": WORLD_SIZE, "sqrt": math.sqrt(WORLD_SIZE)}[cfg.lr_scaling]
    peak = cfg.lr * scaling
    if epochs_after <= cfg.warmup_epochs:
        return peak * epochs_after / cfg.warmup_epochs
    if cfg.sched == "step":
        return peak * cfg.decay_rate ** (epochs_before // cfg.decay_epochs)
    if cfg.sched == "cosine":
        done = max(0, epochs_before - cfg.warmup_epochs) / (cfg.epochs - cfg.warmup_epochs)
        return cfg.min_lr + (peak - cfg.min_lr) * (1 + math.cos(math.pi * done)) / 2
    return peak


def build_optimizer(cfg: Config, model: nn.Module, device: torch.device, skips_steps: bool) -> torch.optim.Optimizer:
    name = cfg.opt.lower().removeprefix("lookahead_")
    if name not in list_optimizers():  # timm would read "typo_adamw" as adamw
        raise UserError(f"unknown optimizer '{cfg.opt}'.{suggestion(name, map(str, list_optimizers()))}")
    if get_optimizer_info(name).second_order:
        raise UserError(f"{name} needs second derivatives, which this loop does not compute. Choose another opt.")
    if cfg.momentum != config.DEFAULTS["momentum"] and not get_optimizer_info(name).has_momentum:
        log(f"Note: momentum has no effect with {name}")
    if "muon" in name and device.type == "cpu" and not runtime.has_fast_bf16(device):
        muon = importlib.import_module("timm.optim.muon")  # it has no option for this, and emulated bf16 is slow
        vars(muon)["zeropower_via_newtonschulz"] = partial(muon.zeropower_via_newtonschulz, dtype=torch.float32)
    # Fused SGD leaves its momentum uninitialised if the fp16 scaler skips the first step.
    fused = name in ("adamw", "adam") or (name == "sgd" and not skips_steps)
    kwargs = ({"fused": True} if fused else {}) | cfg.opt_kwargs
    try:
        return create_optimizer_v2(
            model, cfg.opt, cfg.lr, cfg.weight_decay, cfg.momentum, layer_decay=cfg.layer_decay, **kwargs
        )
    except (TypeError, ValueError, ImportError, AssertionError) as error:
        raise UserError(f"the optimizer {cfg.opt} cannot be built with opt_kwargs {cfg.opt_kwargs}: {error}") from None


def compute_loss(
    cfg: Config, logits: torch.Tensor, labels: torch.Tensor, targets: torch.Tensor, class_weights: torch.Tensor
) -> torch.Tensor:
    """The mean over a batch. `targets` has each image's class shares, after mixing and smoothing."""
    if cfg.aug_splits:
        return JsdCrossEntropy(cfg.aug_splits, smoothing=cfg.smoothing)(logits, labels)
    if cfg.bce_loss:
        wanted = targets if cfg.bce_target_thresh is None else (targets > cfg.bce_target_thresh).float()
        losses = functional.binary_cross_entropy_with_logits(logits, wanted, reduction="none").mean(1)
    else:
        losses = functional.cross_entropy(logits, targets, reduction="none")
    return (losses * (targets * class_weights).sum(1)).mean()


def build_run(cfg: Config, classifier: models.Classifier, progress: Progress, device: torch.device) -> Run:
    model = classifier.model
    if cfg.freeze_backbone:
        model.requires_grad_(False)
        for parameter in models.head_parameters(model).values():
            parameter.requires_grad_(True)
    if cfg.sync_bn and device.type != "cuda":
        raise UserError("sync_bn works only on CUDA devices. Set --sync-bn false.")
    if cfg.sync_bn and WORLD_SIZE > 1:
        model = convert_sync_batchnorm(model)
    model = model.to(device).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    ema = ModelEmaV3(model, cfg.ema_decay, use_warmup=True) if cfg.ema else None
    classifier.model = ema.module if ema else model
    dtype = runtime.amp_dtype(cfg.amp, device)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    optimizer = build_optimizer(cfg, model, device, scaler.is_enabled())
    return Run(cfg, device, dtype, classifier, model, ema, optimizer, scaler, progress)


def wrap(run: Run) -> nn.Module:
    """The model as the loop calls it. Everything else uses the bare model."""
    network: nn.Module = run.model
    if WORLD_SIZE > 1:
        # Each rank keeps its own BatchNorm statistics; rank 0's are the ones that are evaluated and saved.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # torch 2.9 lacks the newer name of broadcast_buffers
            network = DistributedDataParallel(network, broadcast_buffers=False, gradient_as_bucket_view=True)
        # DDP regroups its gradients after the first backward pass, which changes the order of the sums. A rehearsal
        # gets that over with, so that the first step after a resume rounds like any other.
        preprocess = run.classifier.preprocess
        blank = torch.zeros(2, *preprocess.img_size, len(preprocess.mean), dtype=torch.uint8, device=run.device)
        network.eval()(preprocess.normalize(blank)).sum().backward()
        network.zero_grad()
    return torch.compile(network) if run.cfg.compile else network  # type: ignore[return-value]


def train_one_epoch(
    run: Run, network: nn.Module, loader: TrainLoader, steps: StepLog, spans: Spans, after_step: Callable[[], None]
) -> None:
    """Runs from `run.progress.position` to the end of the epoch."""
    cfg, device, progress = run.cfg, run.device, run.progress
    length, classes = epoch_length(cfg, loader.source), len(run.classifier.classes)
    class_weights = (loader.source.class_weights() if cfg.balance == "weights" else torch.ones(classes)).to(device)
    models.set_training(run.model, cfg, len(loader.source))
    steps.begin_epoch()
    batches = loader.batches(progress.epoch, progress.position, progress.shard_lanes)

    while progress.position < length:
        waiting_since = time.perf_counter()
        with spans("data"):
            batch = next(batches)
        waited, request = time.perf_counter() - waiting_since, batch.request

        with spans("transfer", on_device=True):
            inputs, targets = loader.model_input(batch, progress.step)

        with nullcontext() if request.ends_step or WORLD_SIZE == 1 else network.no_sync():  # type: ignore[operator]
            with spans("forward", on_device=True):
                with torch.autocast(device.type, run.dtype) if run.dtype else nullcontext():
                    logits = network(inputs)
                loss = compute_loss(cfg, logits.float(), batch.labels, targets, class_weights)
            with spans("backward", on_device=True):
                # Every image of a step weighs the same, whatever the size of its batch. DDP divides by WORLD_SIZE.
                run.scaler.scale(loss * (batch.readable * WORLD_SIZE / request.step_images)).backward()
        steps.add_batch(loss, batch.readable, waited)
        if not request.ends_step:
            continue

        before = progress.epoch - 1 + progress.position / length
        progress.position += request.step_images
        progress.step += 1
        progress.lr = learning_rate(cfg, before, progress.epoch - 1 + progress.position / length)
        with spans("optimizer", on_device=True):
            for group in run.optimizer.param_groups:
                group["lr"] = progress.lr * group.get("lr_scale", 1)  # layer_decay sets the scale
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


def validate(run: Run, pixels: cache.Pixels, signals: list[int]) -> Scores:
    """Also fits the model's temperature."""
    runtime.share_from_rank_0(run.classifier.model.buffers())
    settings = inference.default_settings(run.classifier, run.device, run.cfg.validation_batch_size)
    settings.profile = "evaluate" if run.cfg.profile else None
    scores = evaluate(inference.optimized(run.classifier, run.device), pixels, settings, TEMPERATURES, signals)
    run.classifier.temperature = scores.temperature
    return scores


def is_finished(cfg: Config, progress: Progress) -> bool:
    done = len(progress.history)
    return done >= cfg.epochs or bool(cfg.patience and progress.best and done - progress.best["epoch"] >= cfg.patience)


def fit(run: Run, splits: Splits, new_head: bool) -> None:
    """Train and validate until the run is finished, or a signal stops it."""
    cfg, progress = run.cfg, run.progress
    loader = TrainLoader(cfg, splits.train, run.classifier.preprocess, run.device)
    val_pixels = cache.cached(splits.val, run.classifier.preprocess.evaluation_view, cfg)
    progress.shard_lanes = loader.shard_lanes(progress.shard_lanes, resuming=progress.step > 0)
    steps = StepLog(cfg, progress, run.device, epoch_length(cfg, splits.train))
    spans = Spans(cfg.profile, "train", device=run.device)
    if cfg.profile:
        announce("train", cfg.batch_size, loader.workers, run.device)

    if new_head and cfg.head_fit_images and fit_head(run, splits.train):
        scores = validate(run, val_pixels, [])
        progress.head_fit_top1 = scores.top1
        run_folder.offer_as_best(run, scores, epoch=0)
        log(f"Head fit  top-1: {scores.top1:.2f}%, loss: {scores.loss:.4f}  (saved as best.pth)")
    network = wrap(run)

    def save(numbered: bool = False) -> None:
        with spans("checkpoint"):
            on_rank_0(lambda: run_folder.save_state(run, numbered))

    def after_step() -> None:
        mark_trace_step()
        with spans("sync"):
            overdue = time.monotonic() - run.saved_at > 60 * cfg.checkpoint_minutes
            stopping, saving = runtime.largest(bool(signals), RANK == 0 and overdue)
            steps.end_step(saving=bool(stopping or saving))
        if stopping:
            raise InterruptedError
        if saving:
            save()

    with (
        runtime.deferred_signals() as signals,
        trace_window(cfg.trace_steps, progress.step, run.folder / "traces") as mark_trace_step,
    ):
        try:
            while not is_finished(cfg, progress):
                train_one_epoch(run, network, loader, steps, spans, after_step)
                with spans("evaluation"):
                    scores = validate(run, val_pixels, signals)
                run_folder.close_epoch(run, splits, scores, loader.skipped)
                steps.end_epoch(scores)
                save(numbered=bool(cfg.checkpoint_freq) and len(progress.history) % cfg.checkpoint_freq == 0)
                on_rank_0(lambda: run_folder.write_epoch_log(run.folder, progress))
        except InterruptedError:
            save()
            (signal,) = runtime.largest(max(signals, default=0))
            log(f"Stopped by signal {signal} and saved at step {progress.step}. The same command resumes.")
            runtime.finish()
            sys.exit(128 + signal)


def score_test_set(cfg: Config, splits: Splits, device: torch.device) -> None:
    """Once for each best model, and never for choosing it."""
    assert splits.test is not None
    best = on_rank_0(lambda: checkpoint.read(cfg.output_dir))
    path, about = Path(cfg.output_dir, "test.json"), {"epoch": best["epoch"], "data": fingerprint(splits.test)}
    result: dict = on_rank_0(lambda: json.loads(path.read_text()) if path.exists() else {})
    if not about.items() <= result.items():
        classifier = inference.optimized(checkpoint.restore(best, cfg.output_dir), device)
        pixels = cache.Pixels(splits.test, classifier.preprocess.evaluation_view)
        settings = inference.default_settings(classifier, device, cfg.validation_batch_size)
        result = about | evaluate(classifier, pixels, settings).as_json()
        on_rank_0(lambda: checkpoint.write_atomically(path, json.dumps(result).encode()))
    log(f"Test set  top-1: {result['top1']:.2f}% of {result['count']} images, {len(result['skipped'])} skipped: {path}")


def main(cfg: Config) -> None:
    began = time.monotonic()
    device = runtime.start(cfg.device, cfg.deterministic)
    log("Options: " + ", ".join(f"{key}: {value}" for key, value in config.changed(cfg).items()))
    for note in config.idle_options(cfg):
        log(f"Note: {note}")
    splits = open_splits(cfg)
    if cfg.preview:
        return save_preview(cfg, splits)

    cfg.lr = cfg.lr or default_lr(cfg, len(splits.train))
    folder = Path(cfg.output_dir)
    with run_folder.lock(folder):
        saved = on_rank_0(lambda: run_folder.latest_checkpoint(folder))
        if saved:
            run_folder.check_resumable(cfg, saved, splits)
            classifier, new_head = checkpoint.restore(saved, folder), False
        else:
            classifier, new_head = classifiers.for_training(cfg, splits.train.classes)
        vars(cfg).update(vars(classifier.preprocess), in_chans=len(classifier.preprocess.mean))  # for config.yaml
        run = build_run(cfg, classifier, Progress(splits.fingerprints), device)
        if saved:
            run_folder.restore(run, saved)
        del saved  # a second copy of all the weights
        progress = run.progress

        if is_finished(cfg, progress):
            log(f"{folder} is finished. Raise --epochs (or --patience, if it stopped early) to extend it.")
        else:
            precision = str(run.dtype or torch.float32).removeprefix("torch.")
            log(f"Model: {classifier.name}, {run.parameter_count:,} parameters, input {cfg.img_size}")
            log(f"Device: {device.type}, {precision}, {WORLD_SIZE} process{'es' * (WORLD_SIZE > 1)}")
            run_folder.begin(run, splits)
            fit(run, splits, new_head)
            if len(progress.history) < cfg.epochs:
                log(f"Stopped early: no better model in {cfg.patience} epochs")
        on_rank_0(lambda: run_folder.write_epoch_log(folder, progress))
        if splits.test is not None:
            score_test_set(cfg, splits, device)
        log(f"{run_folder.describe_best(run)}. Total time {timedelta(seconds=round(time.monotonic() - began))}.")
    runtime.finish()


if __name__ == "__main__":
    with explained():
        main(CFG)
