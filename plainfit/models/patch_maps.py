"""The heat maps of a model of good parts, on one scale for all images. Nothing here may import torch."""

import math
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from plainfit.imaging.images import decode
from plainfit.imaging.preprocess import Preprocess
from plainfit.scores import answers

LONGEST_SIDE = 1024
# By patch score: nothing where good parts usually are, yellow just below the threshold, and red from there on.
LEVELS = [0.8, 0.99, 1.0, 1.3]
TINTS = np.array([[255, 220, 0, 0], [255, 220, 0, 90], [255, 30, 0, 110], [255, 0, 0, 170]])  # RGBA
PASSED, REJECTED = (20, 130, 70), (200, 30, 30)


def threshold_level(model: answers.Answering, steepness: float) -> float:
    """Where a --threshold lies on the scale that has 1 at the model's own."""
    for name, threshold in model.set_thresholds.items():
        defective = np.clip(1 - threshold if name == model.good_class else threshold, 1e-9, 1 - 1e-9)
        return max(1 + math.log(defective / (1 - defective)) / steepness, 1e-3)
    return 1.0


def seen_share(photo: Image.Image, view: Preprocess) -> np.ndarray:
    """Of the photo's width and height, by the model's input. It is over 1 where that is padded."""
    zooms = np.array(view.img_size[::-1]) / photo.size
    zoom = {"squash": zooms, "center": zooms.max(), "pad": zooms.min()}[view.crop_mode]
    return view.crop_pct * zooms / zoom


def tinted(photo: Image.Image, patch_scores: np.ndarray, share: Any = 1.0) -> Image.Image:
    grid = np.array(patch_scores.shape[::-1])
    edges = (*grid / 2 * (1 - 1 / share), *grid / 2 * (1 + 1 / share))  # the photo's, counted in patches
    scores = Image.fromarray(patch_scores).transform(
        photo.size, Image.Transform.EXTENT, edges, Image.Resampling.BILINEAR
    )
    tint = np.stack([np.interp(np.asarray(scores), LEVELS, channel) for channel in TINTS.T], axis=2).astype(np.uint8)
    return Image.alpha_composite(photo.convert("RGBA"), Image.fromarray(tint)).convert("RGB")


def with_verdict(picture: Image.Image, verdict: str, is_good: bool) -> Image.Image:
    colour, draw, size = PASSED if is_good else REJECTED, ImageDraw.Draw(picture), max(8, max(picture.size) // 24)
    draw.rectangle((0, 0, picture.width - 1, picture.height - 1), outline=colour, width=size // 6)
    draw.rectangle((0, 0, draw.textlength(verdict, font_size=size) + size / 2, 1.3 * size), fill=colour)
    draw.text((size / 4, 0), verdict, "white", font_size=size)
    return picture


def of_view(pixels: np.ndarray, patch_scores: np.ndarray) -> np.ndarray:
    """For an image as the model saw it."""
    return np.asarray(tinted(Image.fromarray(np.squeeze(pixels)), patch_scores))


def column(model: Any, paths: list[str], errors: dict[str, str], probabilities: np.ndarray) -> dict[str, list]:
    """For a batch of predict.py: each readable photo at its own shape, with its answer."""
    view, found, readable = model.preprocess, [], [path for path in paths if path not in errors]
    for path, label in zip(readable, answers.decided(probabilities, model) if readable else [], strict=True):
        scores, name = model.patch_scores(view.evaluation_view(path)[None])[0], model.classes[label]
        photo = decode(path, LONGEST_SIDE // 2, view.pixel_range)
        photo.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
        picture = tinted(photo, scores, seen_share(photo, view))
        verdict = name if name.isascii() else "OK" if name == model.good_class else "NG"  # the font has few letters
        found.append(np.asarray(with_verdict(picture, verdict, name == model.good_class)))
    return {"heat_map": found}
