"""What the model would see: one augmented batch as a labelled picture, and warnings of what it would miss."""

import math
import os
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw

import classifiers
import runtime
from config import Config
from errors import UserError
from files import save_picture
from images import UnreadableImage, decode, warn_of_mixed_ranges
from label_kinds import AnyScores
from loaders import TrainLoader
from metrics import Scores
from preprocess import Preprocess
from sources import Source
from splits import Splits

MOST_IMAGES, CELL, CAPTION = 64, 160, 18
INSPECTED_IMAGES = 32
LEAST_KEPT_SHARE = 0.6  # of an image, by the crop: 16:9 keeps 0.56, and 3:2 keeps 0.67
NEAR_CHANCE = 0.2  # of the way from guessing to 100%
MIXED_UP_SHARE, FEWEST_MIXED_UP = 0.35, 12  # of two classes' images together; chance would give half


def warn_of_lost_content(source: Source, preprocess: Preprocess) -> None:
    spread = range(0, len(source), len(source) // INSPECTED_IMAGES + 1)
    rows = spread if source.store is None else range(len(spread))  # shards can only be read from their start
    sample, kept_shares = [source.read(row) for row in rows], []
    if preprocess.pixel_range is None and (warning := warn_of_mixed_ranges(sample)):
        runtime.log(warning)
    if preprocess.crop_mode != "center":
        return
    for encoded in sample:
        with suppress(UnreadableImage):
            width, height = decode(encoded, shortest_side=32).size
            relative_shape = (height / width) / (preprocess.img_size[0] / preprocess.img_size[1])
            kept_shares.append(min(relative_shape, 1 / relative_shape))
    if kept_shares and np.median(kept_shares) <= LEAST_KEPT_SHARE:
        runtime.log(
            f"Warning: the images are wide or tall, and the crop loses {1 - np.median(kept_shares):.0%} of each. "
            "To keep all of it, use --crop-mode squash or pad, or an --img-size of their shape."
        )


def warn_if_nothing_was_learnt(cfg: Config, train: Source, scores: AnyScores | None) -> None:
    """If the score is near chance, or two classes are hardly told apart, this names the likely causes."""
    if not isinstance(scores, Scores) or scores.baseline_top1 == 100:
        return
    share, pair = most_mixed_up(scores)
    names = " and ".join(f"'{scores.classes[label]}'" for label in pair)
    if scores.top1 - scores.baseline_top1 <= NEAR_CHANCE * (100 - scores.baseline_top1):
        finding = f"{scores.top1:.0f}% is near the {scores.baseline_top1:.0f}% of guessing"
    elif share >= MIXED_UP_SHARE:
        finding = f"the model hardly tells {names} apart"
    else:
        return
    flips = [(option, axis) for option, axis in (("hflip", 1), ("vflip", 0)) if getattr(cfg, option) and not cfg.no_aug]
    for option, axis in flips:
        if pair and are_mirrored(train, pair, axis):
            return runtime.log(
                f"Warning: {finding}. {names} are mirror images, and a flip turns each into the other: add --{option} 0"
            )
    causes = [f"a flip may change an image's class (--{option} 0)" for option, _ in flips]
    if cfg.crop_mode == "center":
        causes.append("the crop may cut off what matters (--crop-mode squash --scale 0.9 1; look with --preview)")
    causes.append("the folders or the column may not be the classes (--label-pattern, --label-column; see audit.py)")
    causes.append("training may be too short (--epochs), or the detail too small (--img-size)")
    runtime.log(f"Warning: {finding}. Likely causes: {'; '.join(causes)}.")


def most_mixed_up(scores: Scores) -> tuple[float, tuple[int, ...]]:
    """The two classes whose images are most often taken for the other, and how often."""
    supports = [row["support"] for row in scores.per_class.values()]
    shares = [
        ((count + scores.pairs[other, one]) / (supports[one] + supports[other]), (one, other))
        for (one, other), count in scores.pairs.items()
        if one != other and supports[one] + supports[other] >= FEWEST_MIXED_UP
    ]
    return max(shares, default=(0.0, ()))


def are_mirrored(train: Source, pair: tuple[int, ...], axis: int) -> bool:
    """Then a flip turns the difference between the two classes' mean images into its opposite."""
    means = []
    for label in pair:
        thumbnails = [np.zeros((16, 16))]
        for row in np.flatnonzero(train.labels == label)[: 2 * INSPECTED_IMAGES].tolist():
            with suppress(UnreadableImage):
                grey = np.asarray(decode(train.read(row), shortest_side=32).convert("L").resize((16, 16)), float)
                thumbnails.append(grey - grey.mean())
        means.append(np.mean(thumbnails, axis=0))
    difference = means[0] - means[1]
    return bool(np.sum(difference * np.flip(difference, axis)) < -0.6 * np.sum(difference**2))


def save_preview(cfg: Config, splits: Splits) -> None:
    target, classes = Path(cfg.preview), splits.train.classes
    picture_format = Image.registered_extensions().get(target.suffix.lower())
    if picture_format not in ("PNG", "JPEG", "WEBP"):
        raise UserError(f"preview must name a .png, .jpg or .webp file, not {target}")
    if target.exists() and target.resolve().is_relative_to(os.path.realpath(cfg.image_dir or cfg.data)):
        raise UserError(f"preview would overwrite {target}, which is among the data. Choose another name.")
    cfg = Config(
        **vars(cfg) | {"pretrained": False, "cache": False, "workers": 0, "smoothing": 0}
    )  # the weights play no part
    preprocess = classifiers.for_training(cfg, classes)[0].preprocess
    loader = TrainLoader(cfg, splits.train, preprocess, torch.device("cpu"))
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
    runtime.on_rank_0(lambda: save_picture(sheet, target))
    runtime.log(f"Saved {len(pixels)} augmented images in {target}")
