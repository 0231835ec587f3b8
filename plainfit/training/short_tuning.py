"""What fine-tuning would gain for a backbone, from a minute of it. Frozen features do not show that."""

import copy
import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from timm.optim import create_optimizer_v2
from torch import Tensor, nn

from plainfit import devices, runtime
from plainfit.data.cache import Pixels
from plainfit.data.image_set import Source
from plainfit.features import ridge
from plainfit.features.head_fit import logistic_regression
from plainfit.imaging.tensors import memory_format
from plainfit.logs import progress_bar
from plainfit.models.backbones import traits_of
from plainfit.models.inference import Settings
from plainfit.models.models import Classifier
from plainfit.scores import label_kinds

FOLDS = 3  # one of them is held out
STEPS, BATCH_SIZE, RATE, LAYER_DECAY = 64, 8, 5e-5, 0.85


def loss_ratio(backbone: Classifier, sample: Source, features: Tensor, settings: Settings, seed: int) -> float:
    """The loss after fine-tuning, over that of the frozen head, on the same held-out groups of a readable sample."""
    is_held_out = ridge.folds_of(sample, FOLDS) == 0
    if is_held_out.all() or not is_held_out.any():
        return 1.0
    labels, classes = torch.from_numpy(sample.labels), len(sample.classes)
    rows, held_out = np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)
    head = nn.Linear(features.shape[1], classes)
    weight, bias = logistic_regression(features[rows], labels[rows], torch.ones(classes))
    head.load_state_dict({"weight": weight, "bias": bias})
    frozen_logits = features[held_out] @ weight.T + bias

    model: Any = nn.Sequential(copy.deepcopy(backbone.model), head)
    tuned = replace(backbone, model=model.to(settings.device, memory_format=memory_format(settings.device)))
    pixels = Pixels(sample, backbone.preprocess.evaluation_view)
    images = torch.from_numpy(np.stack([pixels[row] for row in range(len(sample))])).to(settings.device)
    runtime.seed_all(seed, device=settings.device)
    fine_tune(tuned, images[rows], labels[rows].to(settings.device), settings)
    with torch.no_grad(), devices.autocast(settings.device, settings.dtype):
        model.eval()
        tuned_logits = torch.cat([tuned.logits(few).float().cpu() for few in images[held_out].split(BATCH_SIZE)])

    before, after = (
        min(ridge.losses_by_logit_scale(logits / 8, labels[held_out]).values())
        for logits in (frozen_logits, tuned_logits)
    )
    return after / max(before, 1e-6) if math.isfinite(after) else 1.0


def fine_tune(classifier: Classifier, images: Tensor, labels: Tensor, settings: Settings) -> None:
    model: Any = classifier.model.train()
    (body, head), device = model, settings.device
    optimizer = create_optimizer_v2(body, "adamw", RATE, 0.05, layer_decay=LAYER_DECAY, fused=True)
    optimizer.add_param_group({"params": list(head.parameters())})
    scaler = torch.amp.GradScaler(device.type, enabled=settings.dtype == torch.float16 and device.type != "mps")
    passes = math.ceil(STEPS * BATCH_SIZE / len(images))
    batches = torch.cat([torch.randperm(len(images)) for _ in range(passes)]).split(BATCH_SIZE)[:STEPS]
    weights = torch.ones(len(classifier.classes), device=device)
    with traits_of(classifier.name).training_mode(body, device, settings.dtype):
        for step, rows in enumerate(progress_bar("Trying fine-tuning", STEPS, batches)):
            for group in optimizer.param_groups:
                group["lr"] = RATE * min((step + 1) / (STEPS / 8), 1 - step / STEPS) * group.get("lr_scale", 1)
            with devices.autocast(device, settings.dtype):
                logits = classifier.logits(images[rows])
            scaler.scale(label_kinds.summed_loss(logits.float(), labels[rows], weights) / len(rows)).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
