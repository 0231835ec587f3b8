"""Train an image classifier. The same command resumes after the last whole epoch.

    python train.py --data photos
    torchrun --nproc-per-node gpu train.py --config x.yaml --epochs 30

default.yaml describes every option.
"""

import json
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import numpy as np
import timm
import torch
from timm.data import Mixup, create_transform, resolve_data_config
from timm.optim import create_optimizer_v2, list_optimizers
from timm.utils import ModelEmaV3
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import checkpoint
import config
import loaders
from config import RANK, WORLD_SIZE, Config, fail, log
from loaders import Batch, ImageDataset, Preprocess

# Modules and tensors of your own, such as the weights of a loss. Add them in build_run. They are saved and restored
# with the run, and kept equal on all ranks.
extra_state: dict[str, Any] = {}
EPOCH_OPTIONS = ("img_size", "scale", "hflip", "aa", "no_aug", "mixup", "cutmix", "smoothing", "clip_grad")


@dataclass
class Run:
    cfg: Config
    device: torch.device
    amp_dtype: torch.dtype | None
    model: nn.Module
    ema: ModelEmaV3 | None
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler
    extra_state: dict[str, Any]

    @property
    def final_model(self) -> nn.Module:
        """The one that is validated and shipped."""
        return self.ema.module if self.ema else self.model


def build_model(cfg: Config, classes: list[str], kwargs: dict | None = None) -> tuple[nn.Module, dict[str, Any]]:
    """The model, and what a checkpoint needs beside its weights. evaluate.py and predict.py build theirs here too."""
    if not timm.is_model(cfg.model):
        fail(f"unknown model '{cfg.model}'. timm.list_models() has the names.")
    loaders.seed_all(cfg.seed)
    try:
        published = timm.get_pretrained_cfg(cfg.model) or timm.models.PretrainedCfg()
        img_size = cfg.img_size or list(published.input_size[1:])
        kwargs = kwargs or ({"img_size": img_size} if published.fixed_input_size else {})
        model = timm.create_model(cfg.model, cfg.pretrained, num_classes=len(classes), **kwargs)
    except Exception as error:  # the hub's client raises many kinds
        fail(f"cannot build {cfg.model}, or fetch its weights: {error}")
    preprocess = resolve_data_config(pretrained_cfg=published.to_dict()) | {"img_size": img_size}
    del preprocess["input_size"]
    about_model = {"model_name": cfg.model, "model_kwargs": kwargs, "classes": classes, "preprocess": preprocess}
    if cfg.ema or any(map(nn.parameter.is_lazy, model.parameters())):
        checkpoint.probe(model, about_model)  # after a first pass, lazy layers and weight norm can be copied
    return model, about_model


def begin_epoch(run: Run, epoch: int) -> dict[str, Any]:
    """Those of EPOCH_OPTIONS that differ in this epoch, such as {"mixup": 0}. Freeze or unfreeze layers here too."""
    return {}


def epoch_options(run: Run, epoch: int) -> Config:
    loaders.seed_all(run.cfg.seed, epoch)
    changes = begin_epoch(run, epoch) or {}
    if others := changes.keys() - EPOCH_OPTIONS:
        fail(f"begin_epoch cannot change {', '.join(others)}. If the loop reads it, add it to EPOCH_OPTIONS.")
    return Config(**vars(run.cfg) | changes)


def training_transform(cfg: Config, preprocess: Preprocess) -> Callable:
    """From a PIL image to uint8 pixels. They are normalised later, on the device."""
    if cfg.no_aug:
        return loaders.evaluation_transform(preprocess)
    height, width = preprocess["img_size"]
    crops = {"scale": cfg.scale, "ratio": (3 / 4 * width / height, 4 / 3 * width / height), "hflip": cfg.hflip}
    colours = {"auto_augment": cfg.aa, "color_jitter": None, "mean": preprocess["mean"]}
    return create_transform((height, width), is_training=True, normalize=False, **crops, **colours)


def epoch_dataset(cfg: Config, samples: list[loaders.Sample], preprocess: Preprocess) -> ImageDataset:
    preprocess = preprocess | ({"img_size": np.resize(cfg.img_size, 2).tolist()} if cfg.img_size else {})
    try:
        return ImageDataset(samples, preprocess, training_transform(cfg, preprocess))
    except (AssertionError, ValueError) as error:
        fail(f"cannot build the transform: {error!r}. Is aa ({cfg.aa}) a policy of timm's, such as rand-m9-mstd0.5?")


def choose_amp_dtype(amp: str, device: torch.device) -> torch.dtype | None:
    fastest = torch.bfloat16 if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else None
    if device.type == "cuda":
        fastest = torch.bfloat16 if torch.cuda.get_device_capability()[0] >= 8 else torch.float16
    dtypes = {"auto": fastest, "true": fastest, "false": None, "bf16": torch.bfloat16, "fp16": torch.float16}
    if amp.lower() not in dtypes:
        fail(f"amp must be one of {', '.join(dtypes)}, not '{amp}'")
    return dtypes[amp.lower()]


def build_run(cfg: Config, model: nn.Module, device: torch.device) -> Run:
    model.to(device)
    if device.type != "mps":  # there, BatchNorm's gradients are wrong in this layout
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    if cfg.opt not in list_optimizers():  # timm would read "typo_adamw" as adamw
        fail(f"unknown optimizer '{cfg.opt}'. timm.optim.list_optimizers() has the names.")
    fused: dict[str, Any] = {"fused": True} if cfg.opt in ("adam", "adamw") else {}
    optimizer = create_optimizer_v2(model, cfg.opt, cfg.lr, cfg.weight_decay, **fused)
    for group in optimizer.param_groups:  # the schedule keeps the groups' rates in proportion
        group["lr_scale"] = group.get("lr_scale", 1) * (group["lr"] / cfg.lr)
    ema = ModelEmaV3(model, cfg.ema_decay, use_warmup=True) if cfg.ema else None
    amp_dtype = choose_amp_dtype(cfg.amp, device)
    scaler = torch.amp.GradScaler(device.type, enabled=amp_dtype == torch.float16)
    return Run(cfg, device, amp_dtype, model, ema, optimizer, scaler, extra_state)


def extra_weights() -> list[Tensor]:
    modules = nn.ModuleList(part for part in extra_state.values() if isinstance(part, nn.Module))
    return [*modules.parameters(), *modules.buffers(), *filter(torch.is_tensor, extra_state.values())]


def share_extra_state() -> None:
    """What DDP does for the model: all ranks get rank 0's values, and the mean of the gradients."""
    for weight in extra_weights() if WORLD_SIZE > 1 else []:
        torch.distributed.broadcast(weight.data, 0)
        if any(config.gather(weight.grad is not None)):
            weight.grad = (torch.zeros_like(weight) if weight.grad is None else weight.grad) / WORLD_SIZE
            torch.distributed.all_reduce(weight.grad)
    for part in extra_state.values() if WORLD_SIZE > 1 else []:
        if not isinstance(part, Tensor | nn.Module | torch.optim.Optimizer):
            part.load_state_dict(config.gather(part.state_dict())[0])


def learning_rate(cfg: Config, step: int, steps_per_epoch: int) -> float:
    """A linear warm-up, then half a cosine. Steps count from 1."""
    warmup_steps, all_steps = cfg.warmup_epochs * steps_per_epoch, cfg.epochs * steps_per_epoch
    if step <= warmup_steps:
        return cfg.lr * step / warmup_steps
    done = max(0, step - 1 - warmup_steps) / (all_steps - warmup_steps)
    return cfg.lr * (1 + math.cos(math.pi * done)) / 2


def mix(cfg: Config, images: Tensor) -> float:
    """Mixes each image, in place, with the one at the batch's other end. Returns the share that it keeps."""
    if cfg.no_aug or not (cfg.mixup or cfg.cutmix):
        return 1.0
    return Mixup(cfg.mixup, cfg.cutmix)._mix_batch(images)  # Mixup's own call refuses an odd batch


def compute_loss(cfg: Config, network: nn.Module, batch: Batch) -> Tensor:
    """The mean over the batch, which is mixed already."""

    def mixed(loss_of: Callable, outputs: Tensor, targets: Tensor, **options: Any) -> Tensor:
        own, partners = loss_of(outputs, targets, **options), loss_of(outputs, targets.flip(0), **options)
        return batch["own_share"] * own + (1 - batch["own_share"]) * partners

    logits = network(batch["image"])
    loss = mixed(functional.cross_entropy, logits.float(), batch["label"], label_smoothing=cfg.smoothing)
    return loss


def track(cfg: Config, figures: dict[str, float]) -> None:
    """For MLflow, W&B and the like. Rank 0 calls this after each epoch, with its line of log.txt."""


@contextmanager
def span(run: Run, name: str) -> Iterator[None]:
    """With --profile, a PROFILE line for analyze_profile.py."""
    begin_us = time.time_ns() // 1000
    yield
    if run.cfg.profile:
        torch.get_device_module(run.device).synchronize()
        event, end_us = f"{name}#[train|{RANK}]", time.time_ns() // 1000
        log(f"PROFILE\tpid:{os.getpid()}\t{event}_0:{begin_us} {event}_1:{end_us}", every_rank=True)


def train_one_epoch(run: Run, dataset: ImageDataset, epoch: int) -> dict[str, float]:
    cfg, began = run.cfg, time.monotonic()
    network = run.model
    if WORLD_SIZE > 1:  # wrapped anew in each epoch, DDP sees what was unfrozen, and sums alike after a resume
        network = DistributedDataParallel(network)
    network.train()

    # Batches are evenly sized, since a last one of one or two images would upset BatchNorm just before validation.
    order = np.random.default_rng([cfg.seed, epoch]).permutation(len(dataset.samples))
    steps = math.ceil(len(order) / (cfg.batch_size * WORLD_SIZE))
    own_rows = np.array_split(order, steps * WORLD_SIZE)[RANK::WORLD_SIZE]
    mean_batch_size = len(order) / (steps * WORLD_SIZE)
    batches = loaders.load(replace(dataset, seed=(cfg.seed, epoch)), own_rows, run.device, cfg.workers)
    loss_sum, images = torch.zeros((), device=run.device), 0  # reading each loss would make the host wait for the GPU

    for batch_number in range(1, steps + 1):
        step = (epoch - 1) * steps + batch_number
        with span(run, "data"):
            batch = next(batches)
        if "image" not in batch:
            fail("a batch has no readable image. Mend or remove the skipped files, or raise --batch-size.")
        loaders.seed_all(cfg.seed, step, RANK, device=run.device)  # for mixing and dropout
        batch["own_share"] = mix(cfg, batch["image"])

        with span(run, "forward"), torch.autocast(run.device.type, run.amp_dtype, enabled=run.amp_dtype is not None):
            batch_loss = compute_loss(cfg, network, batch) * len(batch["image"])
        with span(run, "backward"):
            run.scaler.scale(batch_loss / mean_batch_size).backward()  # so every image weighs the same
        with span(run, "optimizer"):
            share_extra_state()
            lr = learning_rate(cfg, step, steps)
            for group in run.optimizer.param_groups:
                if "initial_lr" in group or group["lr"] != group.get("last_set", group["lr"]):
                    fail("this loop would overwrite your scheduler's rates. Edit learning_rate instead.")
                group["lr"] = group["last_set"] = lr * group.get("lr_scale", 1)
            if cfg.clip_grad:
                run.scaler.unscale_(run.optimizer)
                nn.utils.clip_grad_norm_([*run.model.parameters(), *extra_weights()], cfg.clip_grad)
            run.scaler.step(run.optimizer)
            run.scaler.update()
            run.optimizer.zero_grad()
            if step == 1 and any(weight.grad is not None for weight in extra_weights()):
                fail("the loss depends on a weight of extra_state that no optimizer steps. Use add_param_group.")
            if run.ema:
                run.ema.update(run.model, step=step)

        loss_sum += batch_loss.detach()
        images += len(batch["image"])
        if batch_number % cfg.log_interval == 0 or batch_number == steps:
            loss = sum(config.gather(loss_sum.item())) / sum(config.gather(images))
            seconds = time.monotonic() - began
            eta = timedelta(seconds=round(seconds / batch_number * (cfg.epochs * steps - step)))
            speed = f"{images * WORLD_SIZE / seconds:.1f} img/s"
            log(f"Epoch [{epoch}][{batch_number}/{steps}]  lr: {lr:.1e}, eta: {eta}, {speed}, loss: {loss:.4f}")
    return {"train_lr": lr, "train_loss": loss}


@torch.no_grad()
def run_model(model: nn.Module, loader: Iterator[Batch]) -> tuple[Tensor, Tensor]:
    """The outputs and labels of all readable images. Each rank does its share, and gets the whole."""
    model.eval()
    share = [(model(batch["image"]).cpu(), batch["label"].cpu()) for batch in loader if "image" in batch]
    batches = [batch for of_rank in config.gather(share) for batch in of_rank]
    if not batches:
        fail("none of the images to score could be read")
    outputs, labels = zip(*batches, strict=True)
    return torch.cat(outputs), torch.cat(labels)


def score(logits: Tensor, labels: Tensor) -> dict[str, float]:
    top1 = 100 * (logits.argmax(1) == labels).sum().item() / len(labels)
    return {"top1": top1, "loss": functional.cross_entropy(logits, labels).item()}


def validate(run: Run, loader: Iterator[Batch], epoch: int) -> dict[str, float]:
    if WORLD_SIZE > 1:  # each rank has BatchNorm statistics of its own, and rank 0's are saved
        for buffer in run.final_model.buffers():
            torch.distributed.broadcast(buffer, 0)
    scores = score(*run_model(run.final_model, loader))
    if not math.isfinite(scores["loss"]):
        fail(f"the loss became {scores['loss']} in epoch {epoch}, which is not saved. Lower --lr, or set --clip-grad.")
    log(f"Epoch [{epoch}] validation  top-1: {scores['top1']:.2f}%, loss: {scores['loss']:.4f}")
    return {f"test_{name}": value for name, value in scores.items()}


def best_of(history: list[dict[str, Any]]) -> dict[str, Any]:
    return max(history, key=lambda line: (line["test_top1"], -line["test_loss"]))


def main() -> None:
    cfg = config.parse(description=__doc__)
    device = config.start(cfg.device)
    earlier = checkpoint.earlier_state(cfg)
    train_samples, val_samples, classes = loaders.split(cfg)
    log(f"{len(train_samples)} training and {len(val_samples)} validation images. Classes: {', '.join(classes[:20])}")
    model, about_model = build_model(cfg, classes)
    run, preprocess = build_run(cfg, model, device), about_model["preprocess"]
    optimized = {weight for group in run.optimizer.param_groups for weight in group["params"]}
    if optimized.difference(model.parameters(), extra_weights()):
        fail("the optimizer has weights that are not the model's, which a resume would reset. Add them to extra_state.")
    share_extra_state()
    if cfg.profile:
        job = {"script": "train", "rank": RANK, "world_size": WORLD_SIZE, "device": device.type}
        log("profile-info " + json.dumps(job | {"batch_size": cfg.batch_size, "workers": cfg.workers}), every_rank=True)

    about_model["trained_on"], setup = checkpoint.describe_setup(cfg, classes, train_samples, val_samples)
    setup["group rates"] = [group["lr_scale"] for group in run.optimizer.param_groups]
    for epoch in range(1, len(earlier["history"]) + 1 if earlier else 1):
        epoch_options(run, epoch)  # what it has frozen may stay so
    history = checkpoint.resume(run, earlier, setup) if earlier else []
    if history:
        checkpoint.save(run, about_model, setup, history, best_of(history))

    for epoch in range(len(history) + 1, cfg.epochs + 1):
        epoch_run = replace(run, cfg=epoch_options(run, epoch))
        figures = train_one_epoch(epoch_run, epoch_dataset(epoch_run.cfg, train_samples, preprocess), epoch)
        with span(run, "evaluation"):
            val_loader = loaders.in_order(val_samples, preprocess, device, cfg.workers)
            history.append({"epoch": epoch, **figures, **validate(run, val_loader, epoch)})
        with span(run, "checkpoint"):
            checkpoint.save(run, about_model, setup, history, best_of(history))
        if RANK == 0:
            track(cfg, history[-1])
    log(f"The best model, from epoch {best_of(history)['epoch']}, is in {cfg.output_dir / 'best.pth'}")
    config.finish()


if __name__ == "__main__":
    try:
        main()
    except OSError as error:  # such as a full disk
        fail(str(error))
