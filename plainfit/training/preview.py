"""What the model would see: one augmented batch, as a labelled picture."""

import math
import os
from pathlib import Path

import torch
from PIL import Image, ImageDraw

from plainfit import ranks
from plainfit.errors import UserError
from plainfit.files import save_picture
from plainfit.logs import log
from plainfit.models import classifiers
from plainfit.options import Config, updated
from plainfit.splits.splits import Splits
from plainfit.training.loaders import TrainLoader
from plainfit.training.own_transform import MakeTransform, checked

MOST_IMAGES, CELL, CAPTION = 64, 160, 18


def save_preview(cfg: Config, splits: Splits, make_transform: MakeTransform) -> None:
    target, classes = Path(cfg.preview), splits.train.classes
    picture_format = Image.registered_extensions().get(target.suffix.lower())
    if picture_format not in ("PNG", "JPEG", "WEBP"):
        raise UserError(f"preview must name a .png, .jpg or .webp file, not {target}")
    if target.exists() and target.resolve().is_relative_to(os.path.realpath(cfg.image_dir or cfg.data)):
        raise UserError(f"preview would overwrite {target}, which is among the data. Choose another name.")
    cfg = updated(cfg, pretrained=False, cache=False, workers=0, smoothing=0)  # the weights play no part
    preprocess = classifiers.for_training(cfg, classes)[0].preprocess
    loader = TrainLoader(cfg, splits.train, preprocess, torch.device("cpu"), checked(make_transform, cfg, preprocess))
    batch = next(loader.batches(epoch=1))
    inputs, targets = loader.model_input(batch, step=0)
    mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (preprocess.mean, preprocess.std))
    pixels = ((inputs * std + mean) * 255).round().clamp(0, 255).byte().expand(-1, 3, -1, -1)[:MOST_IMAGES]

    columns, height = math.ceil(math.sqrt(len(pixels))), max(1, round(CELL * pixels.shape[2] / pixels.shape[3]))
    sheet = Image.new("RGB", (columns * (CELL + 4), math.ceil(len(pixels) / columns) * (height + CAPTION)), "white")
    for i, image in enumerate(pixels.permute(0, 2, 3, 1).numpy()):
        left, top = i % columns * (CELL + 4), i // columns * (height + CAPTION)
        sheet.paste(Image.fromarray(image).resize((CELL, height)), (left, top))
        shares = targets[i % len(targets)]
        named = [(classes[label], float(shares[label])) for label in shares.topk(2).indices if shares[label] > 0.005]
        caption = named[0][0] if len(named) == 1 else ", ".join(f"{name[:9]} {share:.0%}" for name, share in named)
        ImageDraw.Draw(sheet).text((left + 2, top + height + 2), caption[:30], fill="black")
    ranks.on_rank_0(lambda: save_picture(sheet, target))
    log(f"Saved {len(pixels)} augmented images in {target}")
