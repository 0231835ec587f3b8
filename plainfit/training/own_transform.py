"""Apply the transform that the user has put into train.py, so that a run with it still resumes exactly."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image

from plainfit import runtime
from plainfit.errors import UserError
from plainfit.imaging.preprocess import Preprocess
from plainfit.imaging.tensors import resized
from plainfit.options import Config

MakeTransform = Callable[[Config], Callable | None]  # train.py's `own_transform`
TRIAL_SEEDS = 8


class OwnTransform:
    def __init__(self, make: MakeTransform, cfg: Config, preprocess: Preprocess) -> None:
        self.make, self.cfg, self.preprocess = make, cfg, preprocess
        self.function: Any = make(cfg)

    def __reduce__(self) -> tuple:
        return OwnTransform, (self.make, self.cfg, self.preprocess)  # a lambda cannot travel to a spawned worker

    def __call__(self, pixels: np.ndarray, seed: int) -> np.ndarray:
        runtime.seed_all(seed, 0, 2)
        if hasattr(self.function, "set_random_seed"):  # Albumentations has generators of its own, and takes arrays
            self.function.set_random_seed(seed % 2**32)
            changed = self.function(image=pixels.copy())["image"]
        else:
            changed = self.function(Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).copy())
        pixels = self.as_pixels(changed)
        height, width = self.preprocess.img_size
        is_left_uncropped = self.cfg.no_aug and pixels.shape[:2] != (height, width)
        return resized(pixels, height, width, "bilinear") if is_left_uncropped else pixels

    def as_pixels(self, changed: Any) -> np.ndarray:
        if isinstance(changed, torch.Tensor) and changed.ndim == 3:
            changed = changed.permute(1, 2, 0).numpy()
        if isinstance(changed, np.ndarray) and changed.dtype == np.uint8 and np.atleast_3d(changed).shape[2] in (1, 3):
            changed = Image.fromarray(changed.squeeze(2) if changed.shape[2:] == (1,) else changed)
        if not isinstance(changed, Image.Image):
            raise UserError(
                f"own_transform in train.py must give a PIL image or uint8 pixels, and gave "
                f"{getattr(changed, 'dtype', type(changed).__name__)}. Drop ToTensor and Normalize: the loop does that."
            )
        return np.atleast_3d(np.array(self.preprocess.in_channels(changed.convert("RGB"))))

    def check(self) -> None:
        """Before training: that it gives pixels, and the same ones for the same seed."""
        scale = 1 if self.cfg.no_aug else self.cfg.decode_scale
        shape = (*(round(side * scale) for side in self.preprocess.img_size), len(self.preprocess.mean))
        pixels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
        if not all(np.array_equal(self(pixels, seed), self(pixels, seed)) for seed in range(TRIAL_SEEDS)):
            raise UserError(
                "own_transform in train.py draws from a generator of its own, so the run could not be repeated or "
                "resumed exactly. Use torch.rand, random.random or np.random.rand, which are seeded for each image."
            )


def checked(make: MakeTransform | None, cfg: Config, preprocess: Preprocess) -> OwnTransform | None:
    transform = OwnTransform(make, cfg, preprocess) if make else None
    if transform is None or transform.function is None:
        return None
    transform.check()
    return transform
