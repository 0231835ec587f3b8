"""The plumbing around train.py's loop: the model on its device and in DDP, signals, validation and saves."""

import gc
import importlib
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from timm.layers import convert_sync_batchnorm
from timm.optim import get_optimizer_info, list_optimizers
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from plainfit.data.cache import Pixels
from plainfit.errors import UserError, suggestion
from plainfit.features.scoring import evaluate
from plainfit.imaging.tensors import memory_format, normalized
from plainfit.job import devices, ranks, runtime
from plainfit.job.process import RANK, WORLD_SIZE
from plainfit.job.ranks import on_rank_0
from plainfit.job.spans import Spans, now_us, startup, tell, trace_window
from plainfit.logs import log
from plainfit.models import inference, models
from plainfit.models.backbones import traits_of
from plainfit.options.options import DEFAULTS, Config
from plainfit.runs import best_model
from plainfit.runs.resuming import with_total_batch
from plainfit.runs.run_report import write_report
from plainfit.runs.run_state import Run, Window, is_log_due, save_state
from plainfit.scores import label_kinds
from plainfit.scores.label_kinds import AnyScores
from plainfit.scores.metrics import TEMPERATURES
from plainfit.training import edits, step_costs
from plainfit.training.augment import MakeTransform, checked_transform
from plainfit.training.loaders import (
    Batch,
    FeatureLoader,
    TrainLoader,
    epoch_length,
    training_batches,
    validation_pixels,
)
from plainfit.training.new_head import fit_head
from plainfit.training.step_log import StepLog, announce_training

SMALL_SET = 5000  # images


@dataclass
class Loop:
    """What the loop works with, beside its run. Nothing in here is saved."""

    run: Run
    steps: StepLog
    spans: Spans
    own_transform: MakeTransform
    begin_epoch: edits.BeginEpoch
    loader: TrainLoader = field(init=False)
    val_pixels: Pixels = field(init=False)
    network: Any = None  # the model as the loop calls it, inside DDP and torch.compile
    signals: list[int] = field(default_factory=list)  # stop signals collect here
    mark_trace_step: Callable[[], None] = lambda: None
    answer: Callable[[], list[int]] = lambda: [0, 0, 0]  # the `wishes` of all ranks

    def __post_init__(self) -> None:
        self.at_start = deepcopy((vars(self.run.cfg), self.run.classifier.preprocess))
        self.could_learn = [weight.requires_grad for weight in self.run.model.parameters()]
        self.epochs_begun, self.frozen_for_epoch = 0, list[nn.Parameter]()
        self.prepared_for: tuple | None = None  # the options and the learning weights of `loader` and `network`


def on_device(model: nn.Module, cfg: Config, device: torch.device) -> nn.Module:
    if cfg.freeze_backbone:
        freeze_backbone(model)
    if cfg.sync_bn and device.type != "cuda":
        raise UserError("sync_bn works only on CUDA devices. Set --sync-bn false.")
    if cfg.sync_bn and WORLD_SIZE > 1:
        model = convert_sync_batchnorm(model)
    return model.to(device).to(memory_format=memory_format(device))  # type: ignore[call-overload]


def freeze_backbone(model: nn.Module) -> None:
    model.requires_grad_(False)
    for parameter in models.head_parameters(model).values():
        parameter.requires_grad_(True)


def freezes_bn_stats(cfg: Config, images: int) -> bool:
    """New BatchNorm statistics change every feature, and a small set has too few steps to recover from that."""
    fine_tunes_on_little = bool(cfg.pretrained or cfg.init_checkpoint) and images <= SMALL_SET
    return fine_tunes_on_little if cfg.freeze_bn_stats == "auto" else cfg.freeze_bn_stats


def set_training(model: nn.Module, cfg: Config, images: int) -> None:
    model.train()
    freezes_all = cfg.freeze_backbone or freezes_bn_stats(cfg, images)
    for module in model.modules():
        is_norm = isinstance(module, nn.modules.batchnorm._BatchNorm)
        if is_norm and (freezes_all or any(not weight.requires_grad for weight in module.parameters())):
            module.eval()


def mixed_precision(cfg: Config, device: torch.device) -> tuple[torch.dtype | None, torch.amp.GradScaler]:
    dtype = runtime.shared_amp_dtype(cfg.amp, device)
    return dtype, torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)


def optimizer_kwargs(cfg: Config, device: torch.device, skips_steps: bool) -> dict[str, Any]:
    """Checks the optimizer's name, and makes it quick on this device."""
    name = cfg.opt.lower().removeprefix("lookahead_")
    if name not in list_optimizers():  # timm would read "typo_adamw" as adamw
        raise UserError(f"unknown optimizer '{cfg.opt}'.{suggestion(name, map(str, list_optimizers()))}")
    if get_optimizer_info(name).second_order:
        raise UserError(f"{name} needs second derivatives, which this loop does not compute. Choose another opt.")
    if cfg.momentum != DEFAULTS["momentum"] and not get_optimizer_info(name).has_momentum:
        log(f"Note: momentum has no effect with {name}")
    if "muon" in name and device.type == "cpu" and not devices.has_fast_bf16(device):
        # Muon orthogonalises in bfloat16, which most CPUs emulate slowly, and timm has no option for that.
        muon: Any = importlib.import_module("timm.optim.muon")
        muon.zeropower_via_newtonschulz = partial(muon.zeropower_via_newtonschulz, dtype=torch.float32)
    # Fused SGD leaves its momentum uninitialised if the fp16 scaler skips the first step.
    # On MPS, older versions of torch take a fused step in spite of an overflow.
    can_skip = name != "sgd" and device.type != "mps"
    fused = name in ("adamw", "adam", "sgd") and (can_skip or not skips_steps)
    return ({"fused": True} if fused else {}) | cfg.opt_kwargs


@contextmanager
def started(run: Run, own_transform: MakeTransform, begin_epoch: edits.BeginEpoch, track: Callable) -> Iterator[Loop]:
    """Opens the images and fits a new head. Within this, a stop signal saves the run and ends the process."""
    cfg, progress = run.cfg, run.progress
    steps = StepLog(cfg, progress, epoch_length(cfg, run.splits.train), partial(track, run))
    loop = Loop(run, steps, Spans(cfg.profile, "train", device=run.device), own_transform, begin_epoch)
    with startup("cache"):
        set_up_epoch(loop)
    progress.shard_lanes = loop.loader.shard_lanes(progress.shard_lanes, progress.step > 0, progress.position)
    if cfg.profile:
        announce_training(run, loop.loader)
    if run.needs_head_fit and cfg.head_fit_images:
        with startup("head_fit"):
            if fit_head(run, loop.loader.pixels.features) and len(run.splits.val):
                best_model.record_head_fit(run, validate(loop))

    tracing = trace_window(cfg.trace_steps, progress.step, run.folder / "traces")
    with runtime.deferred_signals() as loop.signals, run.writer.in_background():
        try:
            with tracing as loop.mark_trace_step:
                yield loop
        except InterruptedError:  # work that finds a signal raises this, at a point where the state is whole
            save_now(loop)
            (signal,) = ranks.largest(max(loop.signals, default=0))
            log(f"Stopped by signal {signal} and saved at step {progress.step}. The same command resumes.")
            runtime.finish()
            sys.exit(128 + signal)
        on_rank_0(run.writer.wait)
    startup.began_us = now_us()  # of the next fold


def set_up_epoch(loop: Loop) -> None:
    """Follows train.py's `begin_epoch`. A resume calls that for the earlier epochs too, whose effects may last."""
    run = loop.run
    while loop.epochs_begun < run.progress.epoch:
        loop.epochs_begun += 1
        for weight in loop.frozen_for_epoch:
            weight.requires_grad_(True)
        is_repeated = loop.epochs_begun < run.progress.epoch or run.progress.position > 0
        changed = edits.options_of_epoch(run, edits.begin(run, loop.begin_epoch, loop.epochs_begun, is_repeated))
        run.epoch_cfg = with_total_batch(changed, run.progress)
        learning_before = [weight for weight in run.model.parameters() if weight.requires_grad]
        if changed.freeze_backbone and not run.cfg.freeze_backbone:
            freeze_backbone(run.model)
        loop.frozen_for_epoch = [weight for weight in learning_before if not weight.requires_grad]
    if (vars(run.cfg), run.classifier.preprocess) != loop.at_start:
        raise UserError(
            "the run's options or preprocessing were changed in mid-run, which loader workers and a resume would not "
            "see. Return the new values from begin_epoch in train.py."
        )
    learning = [weight.requires_grad for weight in run.model.parameters()]
    unfreezes = any(now > before for now, before in zip(learning, loop.could_learn, strict=True))
    if run.cfg.freeze_backbone and (unfreezes or not run.epoch_cfg.freeze_backbone):
        raise UserError(f"with freeze_backbone, the backbone is not in the optimizer. {edits.UNFREEZING}")
    wanted = (run.epoch_cfg, learning)
    if wanted == loop.prepared_for:
        return
    loop.prepared_for, loop.network = wanted, None
    preprocess = replace(run.classifier.preprocess, img_size=run.epoch_cfg.img_size)
    if preprocess != run.classifier.preprocess:
        try:
            models.check_runs(replace(run.classifier, preprocess=preprocess))
        except UserError as error:
            raise UserError(str(error).replace("--img-size", "the img_size of begin_epoch")) from None
    loop.loader = training_batches(run, checked_transform(loop.own_transform, run.epoch_cfg, preprocess))
    loop.val_pixels = validation_pixels(run)


@contextmanager
def epoch(loop: Loop) -> Iterator[Iterator[Batch]]:
    """Gives the rest of the epoch's batches, with the model ready to train on them."""
    run, progress = loop.run, loop.run.progress
    set_up_epoch(loop)
    loop.network = wrapped(run, loop.loader) if loop.network is None else loop.network
    set_training(run.model, run.epoch_cfg, len(run.splits.train))
    loop.steps.begin_epoch(run.epoch_cfg)
    progress.shard_lanes = loop.loader.shard_lanes(progress.shard_lanes, progress.step > 0, progress.position)
    progress.window = Window()
    with traits_of(run.classifier.name).training_mode(run.model, run.device, run.dtype):
        yield timed(loop, loop.loader.batches(progress.epoch, progress.position, progress.shard_lanes))
    loop.spans.flush()


def timed(loop: Loop, batches: Iterator[Batch]) -> Iterator[Batch]:
    progress = loop.run.progress
    while progress.position < loop.loader.length:
        waiting_since = time.perf_counter()
        with loop.spans("data"), runtime.waiting_for_input():
            batch = next(batches)
        progress.window.data_seconds += time.perf_counter() - waiting_since
        yield batch


def wrapped(run: Run, loader: TrainLoader) -> nn.Module:
    preprocess = run.classifier.preprocess
    size = run.epoch_cfg.img_size
    blank = torch.zeros(2, *size, len(preprocess.mean), dtype=torch.uint8, device=run.device)
    network, example = run.model, normalized(blank, preprocess.mean, preprocess.std)
    if isinstance(loader, FeatureLoader):
        network, example = loader.head_of(run.model)
    if WORLD_SIZE > 1:
        gc.collect()  # an earlier wrapper would go on summing gradients
        # Each rank keeps its own BatchNorm statistics; rank 0's are the ones that are evaluated and saved.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # torch 2.9 lacks the newer name of broadcast_buffers
            network = DistributedDataParallel(network, broadcast_buffers=False, gradient_as_bucket_view=True)
        # DDP regroups its gradients after the first backward pass, which changes the order of the sums. A rehearsal
        # gets that over with, so that the first step after a resume rounds like any other.
        step_costs.rehearsal(network, example).backward()
        network.zero_grad()
    if run.cfg.profile:
        with startup("trials"):
            tell("train", began_us=startup.began_us, **step_costs.measure(run, network, example, loader.length))
    return torch.compile(network, dynamic=False) if run.cfg.compile else network  # type: ignore[return-value]


@contextmanager
def batch_mode(loop: Loop, images: int, ends_step: bool) -> Iterator[None]:
    cfg = loop.run.epoch_cfg
    with ExitStack() as modes:
        if cfg.compile and images < cfg.batch_size * max(1, cfg.aug_splits):  # another shape would be compiled anew
            modes.enter_context(torch.compiler.set_stance("force_eager"))
        if WORLD_SIZE > 1 and not ends_step:  # the ranks sum their gradients once a step
            modes.enter_context(loop.network.no_sync())
        yield


def end_backward(run: Run, epoch_images: int) -> None:
    """Once the gradients of a step are all there."""
    edits.sum_extra_gradients(run)
    if is_log_due(run.epoch_cfg, run.progress.position, epoch_images):
        edits.refuse_unoptimized_weights(run)


def end_step(loop: Loop) -> None:
    """The ranks agree here on whether to log, to save or to stop."""
    run = loop.run
    loop.mark_trace_step()
    with loop.spans("sync"):
        edits.share_extra_state(run)
        # With other ranks, the answer is that of the step before, so that no step waits for it.
        signalled, saving, write_failed = loop.answer() if WORLD_SIZE > 1 else wishes(loop)
        # Reading the losses before a save keeps one that is not finite out of the checkpoint.
        is_due = signalled or saving or is_log_due(run.epoch_cfg, run.progress.position, loop.loader.length)
        loop.steps.show_step(run.progress.close_window(run.device) if is_due else None)
        if is_due:
            edits.refuse_idle_optimizers(run)
        if run.cfg.profile and (is_due or run.progress.step == 3):
            tell("train", began_us=startup.began_us, peak_mib=devices.peak_memory_mib(run.device))
    if signalled:
        raise InterruptedError
    if saving or write_failed:  # waiting raises that failure on every rank
        save_now(loop)
    loop.answer = ranks.largest_soon(*wishes(loop))


def wishes(loop: Loop) -> list[int]:
    """Whether this rank wants to stop, wants to save, and has failed to write."""
    overdue = RANK == 0 and time.monotonic() - loop.run.saved_at > 60 * loop.run.cfg.checkpoint_minutes
    return [bool(loop.signals), overdue, loop.run.writer.has_failed]


def save_now(loop: Loop) -> None:
    with loop.spans("checkpoint"):
        on_rank_0(lambda: save_state(loop.run))
        on_rank_0(loop.run.writer.wait)


def validate(loop: Loop) -> AnyScores:
    """Also fits the model's temperature, or its thresholds."""
    run = loop.run
    ranks.share_from_rank_0(run.classifier.model.buffers())
    settings = inference.default_settings(run.classifier, run.device, run.cfg.validation_batch_size)
    settings.profile = "evaluate" if run.cfg.profile else None
    classifier = models.optimized(run.classifier, run.device, share_weights=True)
    scores = evaluate(classifier, loop.val_pixels, settings, TEMPERATURES, loop.signals)
    label_kinds.calibrate(run.classifier, scores)
    return scores


def end_epoch(loop: Loop) -> None:
    """Validates, keeps the best model, saves the run and writes its report."""
    run = loop.run
    with loop.spans("evaluation"):
        scores = validate(loop) if len(run.splits.val) else None
    with loop.spans("checkpoint"):  # this takes snapshots, which are written during the next epoch
        on_rank_0(run.writer.wait)
        best_model.record_epoch(run, scores, loop.loader.skipped)
        numbered = bool(run.cfg.checkpoint_freq) and len(run.progress.history) % run.cfg.checkpoint_freq == 0
        on_rank_0(partial(save_state, run, numbered))
    loop.steps.end_epoch(scores)
    write_report(run)  # every rank must call this, since it may score a model
