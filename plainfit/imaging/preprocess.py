"""The fixed part of pixels to model input: how a model sees an image when nothing is random."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from plainfit.imaging.images import Encoded, decode, enough_memory


@dataclass(frozen=True)
class Preprocess:
    """Travels in every checkpoint. The number of channels is the length of `mean`."""

    img_size: list[int]  # height, width
    mean: list[float]
    std: list[float]
    crop_pct: float
    crop_mode: str  # center, squash or pad
    interpolation: str
    pixel_range: list[float] | None = None  # black and white in 16-bit and float images; None guesses for each file

    @property
    def fill(self) -> tuple[int, ...]:
        return tuple(round(255 * value) for value in self.mean)

    def in_channels(self, image: Image.Image) -> Image.Image:
        return image.convert("L") if len(self.mean) == 1 else image

    @enough_memory()
    def evaluation_view(self, encoded: Encoded) -> np.ndarray:
        """Resize and take the centre, as timm does. Returns uint8 (height, width, channels)."""
        height, width = self.img_size
        full_height, full_width = math.floor(height / self.crop_pct), math.floor(width / self.crop_pct)
        image = self.in_channels(decode(encoded, 2 * max(full_height, full_width), self.pixel_range))
        if self.crop_mode != "squash":
            zoom = (max if self.crop_mode == "center" else min)(full_height / image.height, full_width / image.width)
            sides = [image.height * zoom, image.width * zoom]
            truncates = self.crop_mode == "center" and height == width  # as timm does; otherwise it rounds
            full_height, full_width = (max(1, int(side + 1e-6) if truncates else round(side)) for side in sides)
        # Resampling only the part that is kept is quicker, and a long strip cannot fill the memory.
        kept_height, kept_width = min(height, full_height), min(width, full_width)
        top, left = round((full_height - kept_height) / 2), round((full_width - kept_width) / 2)
        box = (
            left * image.width / full_width,
            top * image.height / full_height,
            (left + kept_width) * image.width / full_width,
            (top + kept_height) * image.height / full_height,
        )
        image = image.resize((kept_width, kept_height), Image.Resampling[self.interpolation.upper()], box)
        return padded(np.atleast_3d(np.array(image)), height, width, self.fill)

    @enough_memory()
    def training_view(self, encoded: Encoded, scale: float) -> np.ndarray:
        """The whole image, shrunk until it just covers `scale` times the input size. Crops are taken from this."""
        from plainfit.imaging.tensors import resized  # only training needs torch

        height, width = self.img_size
        image = self.in_channels(decode(encoded, math.ceil(scale * max(height, width)), self.pixel_range))
        pixels = np.atleast_3d(np.array(image))
        zoom = scale * (min if self.crop_mode == "pad" else max)(height / image.height, width / image.width)
        if zoom >= 1:
            return pixels
        return resized(pixels, max(1, round(image.height * zoom)), max(1, round(image.width * zoom)), "bicubic")


def padded(pixels: np.ndarray, height: int, width: int, fill: tuple[int, ...]) -> np.ndarray:
    if pixels.shape[:2] == (height, width):
        return pixels
    canvas = np.full((height, width, len(fill)), fill, np.uint8)
    top, left = (height - pixels.shape[0]) // 2, (width - pixels.shape[1]) // 2
    canvas[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
    return canvas
