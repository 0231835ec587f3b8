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
from pathlib import Path
from typing import IO, Any

import numpy as np
import timm
import torch
from timm.data import Mixup, create_transform, resolve_data_config
from timm.optim import create_optimizer_v2, list_optimizers
from timm.utils import ModelEmaV3
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import config
import loaders
from config import RANK, WORLD_SIZE, Config, fail, log
from evaluate import read_checkpoint, run_model, score
from loaders import Batch, ImageDataset, Preprocess

FORMAT_VERSION = 3  # of plainfit's checkpoints
FREE_OPTIONS = {"data", "output_dir", "device", "amp", "workers", "log_interval", "profile", "epochs"}  # on a resume
STATEFUL_PARTS = ("model", "ema", "optimizer", "scaler")  # of a Run


@dataclass
class Run:
    cfg: Config
    device: torch.device
    amp_dtype: torch.dtype | None
    model: nn.Module
    ema: ModelEmaV3 | None
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler

    @property
    def final_model(self) -> nn.Module:
        """The one that is validated and shipped."""
        return self.ema.module if self.ema else self.model


def build_model(cfg: Config, classes: list[str]) -> tuple[nn.Module, dict[str, Any]]:
    """The model, and what a checkpoint needs beside its weights to build and feed it again."""
    if not timm.is_model(cfg.model):
        fail(f"unknown model '{cfg.model}'. timm.list_models() has the names.")
    loaders.seed_all(cfg.seed)
    try:
        published = timm.get_pretrained_cfg(cfg.model) or timm.models.PretrainedCfg()
        img_size = cfg.img_size or list(published.input_size[1:])
        kwargs: dict[str, Any] = {"img_size": img_size} if published.fixed_input_size else {}
        model = timm.create_model(cfg.model, cfg.pretrained, num_classes=len(classes), **kwargs)
    except Exception as error:  # the hub's client raises many kinds
        fail(f"cannot build {cfg.model}, or fetch its weights: {error}")
    preprocess = resolve_data_config(pretrained_cfg=published.to_dict()) | {"img_size": img_size}
    del preprocess["input_size"]
    return model, {"model_name": cfg.model, "model_kwargs": kwargs, "classes": classes, "preprocess": preprocess}


def training_transform(cfg: Config, preprocess: Preprocess) -> Callable:
    if cfg.no_aug:
        return loaders.evaluation_transform(preprocess)
    height, width = preprocess["img_size"]
    crops = {"scale": cfg.scale, "ratio": (3 / 4 * width / height, 4 / 3 * width / height), "hflip": cfg.hflip}
    colours = {"auto_augment": cfg.aa, "color_jitter": None, "mean": preprocess["mean"]}
    return create_transform((height, width), is_training=True, normalize=False, **crops, **colours)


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
    ema = ModelEmaV3(model, cfg.ema_decay, use_warmup=True) if cfg.ema else None
    amp_dtype = choose_amp_dtype(cfg.amp, device)
    scaler = torch.amp.GradScaler(device.type, enabled=amp_dtype == torch.float16)
    return Run(cfg, device, amp_dtype, model, ema, optimizer, scaler)


def learning_rate(cfg: Config, step: int, steps_per_epoch: int) -> float:
    """A linear warm-up, then half a cosine. Steps count from 1."""
    warmup_steps, all_steps = cfg.warmup_epochs * steps_per_epoch, cfg.epochs * steps_per_epoch
    if step <= warmup_steps:
        return cfg.lr * step / warmup_steps
    done = max(0, step - 1 - warmup_steps) / (all_steps - warmup_steps)
    return cfg.lr * (1 + math.cos(math.pi * done)) / 2


def compute_loss(cfg: Config, network: nn.Module, batch: Batch) -> Tensor:
    """The mean over the batch."""
    own_share = 1.0
    if (cfg.mixup or cfg.cutmix) and not cfg.no_aug:
        # Mixes each image, in place, with the one at the batch's other end. Mixup's own call refuses an odd batch.
        own_share = Mixup(cfg.mixup, cfg.cutmix)._mix_batch(batch["image"])

    def mixed(loss_of: Callable, outputs: Tensor, targets: Tensor, **options: Any) -> Tensor:
        own, partners = loss_of(outputs, targets, **options), loss_of(outputs, targets.flip(0), **options)
        return own_share * own + (1 - own_share) * partners

    logits = network(batch["image"])
    loss = mixed(functional.cross_entropy, logits.float(), batch["label"], label_smoothing=cfg.smoothing)
    return loss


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

        with span(run, "forward"), torch.autocast(run.device.type, run.amp_dtype, enabled=run.amp_dtype is not None):
            batch_loss = compute_loss(cfg, network, batch) * len(batch["image"])
        with span(run, "backward"):
            run.scaler.scale(batch_loss / mean_batch_size).backward()  # so every image weighs the same
        with span(run, "optimizer"):
            lr = learning_rate(cfg, step, steps)
            for group in run.optimizer.param_groups:
                group["lr"] = lr
            if cfg.clip_grad:
                run.scaler.unscale_(run.optimizer)
                nn.utils.clip_grad_norm_(run.model.parameters(), cfg.clip_grad)
            run.scaler.step(run.optimizer)
            run.scaler.update()
            run.optimizer.zero_grad()
            if run.ema:
                run.ema.update(run.model, step=step)

        loss_sum += batch_loss.detach()
        images += len(batch["image"])
        if batch_number % cfg.log_interval == 0 or batch_number == steps:
            loss = sum(config.gather(loss_sum.item())) / sum(config.gather(images))
            refuse_divergence(loss, epoch)
            seconds = time.monotonic() - began
            eta = timedelta(seconds=round(seconds / batch_number * (cfg.epochs * steps - step)))
            speed = f"{images * WORLD_SIZE / seconds:.1f} img/s"
            log(f"Epoch [{epoch}][{batch_number}/{steps}]  lr: {lr:.1e}, eta: {eta}, {speed}, loss: {loss:.4f}")
    return {"train_lr": lr, "train_loss": loss}


def refuse_divergence(loss: float, epoch: int) -> None:
    if not math.isfinite(loss):
        fail(f"the loss became {loss} in epoch {epoch}, which is not saved. Lower --lr, or set --clip-grad.")


def validate(run: Run, loader: Iterator[Batch], epoch: int) -> dict[str, float]:
    if WORLD_SIZE > 1:  # each rank has BatchNorm statistics of its own, and rank 0's are saved
        for buffer in run.final_model.buffers():
            torch.distributed.broadcast(buffer, 0)
    scores = score(*run_model(run.final_model, loader))
    refuse_divergence(scores["loss"], epoch)
    log(f"Epoch [{epoch}] validation  top-1: {scores['top1']:.2f}%, loss: {scores['loss']:.4f}")
    return {f"test_{name}": value for name, value in scores.items()}


def best_of(history: list[dict[str, Any]]) -> dict[str, Any]:
    return max(history, key=lambda line: (line["test_top1"], -line["test_loss"]))


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write aside and rename: whenever the process dies, the old file or the new one is there, whole."""
    aside = path.with_name(f".{path.name}.part")
    with aside.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    aside.replace(path)


def save(run: Run, about_model: dict[str, Any], setup: dict[str, Any], history: list[dict[str, Any]]) -> None:
    """checkpoint.pth comes first. If the process dies after it, a resume writes the other two."""
    if RANK > 0:
        return
    folder, weights = run.cfg.output_dir, run.final_model.state_dict()
    shipped = {"format_version": FORMAT_VERSION, "model": weights, "temperature": 1.0, **about_model}
    states = {name: getattr(run, name).state_dict() for name in STATEFUL_PARTS if getattr(run, name)}
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / "checkpoint.pth") as file:
        torch.save(shipped | {"minimal": {"setup": setup, "history": history, "states": states}}, file)
    if best_of(history) is history[-1]:
        with replacing(folder / "best.pth") as file:
            torch.save(shipped, file)
    with replacing(folder / "log.txt") as file:
        file.writelines(json.dumps(line).encode() + b"\n" for line in history)


def keep_options_of_run(cfg: Config) -> None:
    """On a resume, an option that is left out keeps the run's value, whatever the default is now."""
    path = cfg.output_dir / "checkpoint.pth"
    setup = read_checkpoint(path).get("minimal", {}).get("setup", {}) if path.exists() else {}
    if setup and "val_split" not in setup:  # before that option, test/ stood in for a missing val/
        val_folder = loaders.find_part(cfg.data, loaders.VAL_NAMES + loaders.TEST_NAMES)
        cfg.val_split = val_folder.name if val_folder and loaders.find_part(cfg.data, ["train", "training"]) else None
    vars(cfg).update({key: setup[key] for key in setup.keys() & config.DEFAULTS.keys() - cfg.given})


def resume(run: Run, setup: dict[str, Any]) -> list[dict[str, Any]]:
    """Load the run folder's state, if it has one. Returns the lines of the epochs that are done."""
    folder = run.cfg.output_dir
    if not any(folder.glob("*.pth")) and not (folder / "log.txt").exists():
        return []
    path = folder / "checkpoint.pth"
    saved = read_checkpoint(path).get("minimal") if path.exists() else None
    if saved is None:
        fail(f"{folder} holds results that this script cannot resume. Choose another --output-dir.")
    for key, before in saved["setup"].items():
        if setup.get(key) != before:
            fail(f"the run in {folder} has {key} {before}, not {setup.get(key)}. Undo that, or change --output-dir.")
    for name, state in saved["states"].items():
        if state:  # a scaler has none unless it was used
            getattr(run, name).load_state_dict(state)
    log(f"Resuming {folder} after epoch {len(saved['history'])} of {run.cfg.epochs}")
    return saved["history"]


def main() -> None:
    cfg = config.parse(description=__doc__)
    device = config.start(cfg.device)
    keep_options_of_run(cfg)
    train_samples, val_samples, classes = loaders.split(cfg.data, cfg.val_split, cfg.seed)
    log(f"{len(train_samples)} training and {len(val_samples)} validation images, in {len(classes)} classes")
    model, about_model = build_model(cfg, classes)
    run = build_run(cfg, model, device)

    preprocess = about_model["preprocess"]
    dataset = ImageDataset(train_samples, preprocess, training_transform(cfg, preprocess))
    if cfg.profile:
        job = {"script": "train", "rank": RANK, "world_size": WORLD_SIZE, "device": device.type}
        log("profile-info " + json.dumps(job | {"batch_size": cfg.batch_size, "workers": cfg.workers}), every_rank=True)

    options = {key: getattr(cfg, key) for key in config.DEFAULTS if key not in FREE_OPTIONS}
    setup = {"classes": classes, "images": [len(train_samples), len(val_samples)], **options}
    history = resume(run, setup)
    if history:
        save(run, about_model, setup, history)

    for epoch in range(len(history) + 1, cfg.epochs + 1):
        figures = train_one_epoch(run, dataset, epoch)
        with span(run, "evaluation"):
            val_loader = loaders.in_order(val_samples, preprocess, device, cfg.workers)
            history.append({"epoch": epoch, **figures, **validate(run, val_loader, epoch)})
        with span(run, "checkpoint"):
            save(run, about_model, setup, history)
    log(f"The best model, from epoch {best_of(history)['epoch']}, is in {cfg.output_dir / 'best.pth'}")
    config.finish()


if __name__ == "__main__":
    main()
