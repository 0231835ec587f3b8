"""The random part of pixels to model input, with the user's own transform. A run with either resumes exactly."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from timm.data import Mixup
from timm.data.mixup import cutmix_bbox_and_lam
from timm.data.random_erasing import RandomErasing
from timm.data.transforms_factory import transforms_imagenet_train
from torch.nn import functional
from torchvision.transforms import InterpolationMode, TrivialAugmentWide

from plainfit.errors import UserError
from plainfit.imaging.preprocess import Preprocess, padded
from plainfit.imaging.tensors import resized
from plainfit.job import runtime
from plainfit.options.options import Config, mixes
from plainfit.scores import label_kinds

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


def checked_transform(make: MakeTransform | None, cfg: Config, preprocess: Preprocess) -> OwnTransform | None:
    transform = OwnTransform(make, cfg, preprocess) if make else None
    if transform is None or transform.function is None:
        return None
    transform.check()
    return transform


# The random part of pixels to model input.
#
# Each place in an epoch's order owns one row of uniform numbers, and all that happens to its image is a function of
# that row. So neither workers, nor batch boundaries, nor a restart can change it.


# Columns of a row of draws. A crop gets ten tries to fit the image, as in timm and torchvision.
AREAS, ASPECTS, CORNER, SHIFT = slice(0, 10), slice(10, 20), slice(20, 22), slice(22, 24)
HFLIP, VFLIP, INTERPOLATION, SEED, ROW_LENGTH = 24, 25, 26, 27, 28
SMALL_IMAGE = 64 * 64  # up to here a call per image costs more than its pixels, so the batch is resampled at once


def draws_at(seed: int, epoch: int, position: int, count: int) -> np.ndarray:
    """The rows of `count` places from `position` on."""
    bits = np.random.PCG64([seed, epoch, 1]).advance(position * ROW_LENGTH)
    return np.random.Generator(bits).random((count, ROW_LENGTH))


def seeds_of(draws: np.ndarray) -> list[int]:
    return (draws[:, SEED] * 2**52).astype(np.int64).tolist()


def crop_boxes(cfg: Config, sizes: np.ndarray, aspect: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """RandomResizedCrop's (top, left, height, width) for images of `sizes`; `ratio` is relative to `aspect`."""
    heights, widths = sizes[:, :1], sizes[:, 1:]
    areas = heights * widths * (cfg.scale[0] + draws[:, AREAS] * (cfg.scale[1] - cfg.scale[0]))
    ratios = aspect * cfg.ratio[0] * (cfg.ratio[1] / cfg.ratio[0]) ** draws[:, ASPECTS]
    tries = np.rint(np.sqrt(np.stack([areas / ratios, areas * ratios], axis=2))).astype(np.int64)
    fits = ((tries > 0) & (tries <= sizes[:, None])).all(axis=2)
    found = fits.any(axis=1, keepdims=True)
    # When no try fits, take the largest central box of an allowed shape.
    nearest = np.clip(widths / heights, aspect * cfg.ratio[0], aspect * cfg.ratio[1])
    central = np.rint(np.hstack([widths / nearest, heights * nearest])).astype(np.int64).clip(1, sizes)
    extent = np.where(found, tries[np.arange(len(sizes)), fits.argmax(axis=1)], central)
    corner = np.where(found, draws[:, CORNER] * (sizes - extent + 1), (sizes - extent) / 2).astype(np.int64)
    return np.hstack([corner, extent])


def resample_together(images: np.ndarray, boxes: np.ndarray, height: int, width: int, mode: str) -> np.ndarray:
    """Crop and enlarge equal-sized images in one call."""
    if images.shape[1:3] == (height, width) and (boxes[:, 2:] == (height, width)).all():
        return images
    top, left, box_height, box_width = torch.from_numpy(boxes).float().T[:, :, None]
    grid = torch.empty(len(images), height, width, 2)  # pixel centres, from -1 to 1 across the image
    grid[..., 0] = ((left + box_width * (torch.arange(width) + 0.5) / width) * 2 / images.shape[2] - 1)[:, None]
    grid[..., 1] = ((top + box_height * (torch.arange(height) + 0.5) / height) * 2 / images.shape[1] - 1)[..., None]
    source = torch.from_numpy(images).permute(0, 3, 1, 2).float()
    sampled = functional.grid_sample(source, grid, mode, padding_mode="border", align_corners=False)
    planes = sampled.clamp_(0, 255).round_().numpy().astype(np.uint8)
    return np.stack(list(planes.swapaxes(0, 1)), axis=-1)  # plane by plane is several times as quick as a transpose


def shifted(batch: np.ndarray, reach: int, draws: np.ndarray) -> np.ndarray:
    height, width = batch.shape[1:3]
    border = np.pad(batch, ((0, 0), (reach, reach), (reach, reach), (0, 0)), mode="reflect")
    corners = (draws[:, SHIFT] * (2 * reach + 1)).astype(int).tolist()
    return np.stack([border[i, y : y + height, x : x + width] for i, (y, x) in enumerate(corners)])


def colour_transform(cfg: Config, preprocess: Preprocess) -> Callable | None:
    """`aa` or `color_jitter`, on a PIL image."""
    if cfg.no_aug or not (cfg.aa or cfg.color_jitter):
        return None
    fill = (preprocess.fill * 3)[:3]
    if cfg.aa in ("trivial", "trivialaugment"):
        return TrivialAugmentWide(interpolation=InterpolationMode.BILINEAR, fill=list(fill))
    try:
        _, colour, _ = transforms_imagenet_train(
            min(preprocess.img_size),
            auto_augment=cfg.aa,
            color_jitter=cfg.color_jitter,
            interpolation=cfg.train_interpolation,
            mean=tuple(value / 255 for value in fill),
            separate=True,
        )
    except (AssertionError, ValueError):
        raise UserError(f"aa '{cfg.aa}' is not a policy. Try rand-m9-mstd0.5, v0, augmix-m5 or trivial.") from None
    return colour


class Augment:
    """The loader's half: images of any size to one uint8 batch (images, height, width, channels)."""

    def __init__(self, cfg: Config, preprocess: Preprocess, own: OwnTransform | None = None) -> None:
        self.cfg, self.preprocess, self.own = cfg, preprocess, own
        self.colour = colour_transform(cfg, preprocess)

    def __call__(self, images: list[np.ndarray], draws: np.ndarray) -> np.ndarray:
        """With aug_splits the batch holds that many views of the images, one after another, the clean one first."""
        runtime.seed_all(*seeds_of(draws[:1]), 0, 3)  # for edits here that draw from the global generators
        if self.own:
            images = [self.own(image, seed) for image, seed in zip(images, seeds_of(draws), strict=True)]
        if self.cfg.no_aug:
            return np.stack(images)
        batch = self.cropped(images, draws)
        if self.cfg.translate:
            batch = shifted(batch, self.cfg.translate, draws)
        for column, probability, axis in ((HFLIP, self.cfg.hflip, 3), (VFLIP, self.cfg.vflip, 2)):
            chosen = draws[:, column] < probability
            # torch has a fast path for flipping channels_last images; numpy has none.
            batch[chosen] = torch.from_numpy(batch[chosen]).permute(0, 3, 1, 2).flip(axis).permute(0, 2, 3, 1).numpy()
        if self.cfg.aug_splits:
            return np.vstack([batch, *(self.recoloured(batch, draws, view) for view in range(1, self.cfg.aug_splits))])
        return self.recoloured(batch, draws, 0)

    def cropped(self, images: list[np.ndarray], draws: np.ndarray) -> np.ndarray:
        height, width = self.preprocess.img_size
        if self.preprocess.crop_mode == "pad":
            zooms = [max(image.shape[0] / height, image.shape[1] / width) for image in images]
            images = [
                padded(image, math.ceil(height * zoom), math.ceil(width * zoom), self.preprocess.fill)
                for image, zoom in zip(images, zooms, strict=True)
            ]
        sizes = np.array([image.shape[:2] for image in images])
        aspect = sizes[:, 1:] / sizes[:, :1] if self.preprocess.crop_mode == "squash" else np.array(width / height)
        boxes = crop_boxes(self.cfg, sizes, aspect, draws)
        modes = [self.cfg.train_interpolation] * len(images)
        if self.cfg.train_interpolation == "random":
            modes = ["bilinear" if draw < 0.5 else "bicubic" for draw in draws[:, INTERPOLATION]]

        batch = np.empty((len(images), height, width, len(self.preprocess.mean)), np.uint8)
        small = defaultdict(list)
        for i, (image, (top, left, box_height, box_width)) in enumerate(zip(images, boxes.tolist(), strict=True)):
            if height * width <= SMALL_IMAGE and image.shape[0] <= height and image.shape[1] <= width:
                small[image.shape, modes[i]].append(i)
            else:
                batch[i] = resized(image[top : top + box_height, left : left + box_width], height, width, modes[i])
        for (_, mode), rows in small.items():
            batch[rows] = resample_together(np.stack([images[i] for i in rows]), boxes[rows], height, width, mode)
        return batch

    def recoloured(self, batch: np.ndarray, draws: np.ndarray, view: int) -> np.ndarray:
        if self.colour is None:
            return batch
        results = []
        for pixels, seed in zip(batch, seeds_of(draws), strict=True):
            runtime.seed_all(seed, view)
            image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).convert("RGB")
            results.append(np.atleast_3d(np.asarray(self.preprocess.in_channels(self.colour(image)))))
        return np.stack(results)


class Erasures:
    """The boxes that random erasing fills in a batch, and their values. A loader worker draws them, since the noise
    is slow to make. For that, this stands in for the image that timm's eraser expects, and notes what it is given."""

    dtype = torch.float32

    def __init__(self, cfg: Config, shape: tuple[int, ...], seeds: list[int]) -> None:
        """`shape` is the batch's (images, channels, height, width)."""
        self.image_shape = shape[1:]
        self.boxes: list[tuple[int, slice, slice, torch.Size]] = []  # image, rows, columns, shape of the values
        self.fills = [torch.empty(0)]
        eraser = RandomErasing(1.0, mode=cfg.remode, max_count=cfg.recount, device="cpu")
        spared = shape[0] // (cfg.aug_splits or 2) if cfg.resplit else 0
        for row in range(spared, shape[0]):
            view, image = divmod(row, len(seeds))
            if random.Random(seeds[image] + view).random() < cfg.reprob:
                runtime.seed_all(seeds[image], view, 1)
                self.row_under_way = row
                eraser(self)

    def size(self) -> tuple[int, ...]:
        return self.image_shape

    def __setitem__(self, box: tuple[slice, slice, slice], values: torch.Tensor) -> None:
        self.boxes.append((self.row_under_way, box[1], box[2], values.shape))
        self.fills.append(values.flatten())


def draw_erasures(cfg: Config, shape: tuple[int, ...], seeds: list[int]) -> tuple[list, torch.Tensor | None]:
    """(boxes, all their values in a row), for `fill_boxes`."""
    if not cfg.reprob or cfg.no_aug:
        return [], None
    erasures = Erasures(cfg, shape, seeds)
    return erasures.boxes, torch.cat(erasures.fills)


def fill_boxes(inputs: torch.Tensor, boxes: Sequence[tuple], values: torch.Tensor | None) -> None:
    if values is not None and boxes:
        fills = values.to(inputs.device).split([math.prod(shape) for *_, shape in boxes])
        for (image, rows, columns, shape), fill in zip(boxes, fills, strict=True):
            inputs[image, :, rows, columns] = fill.view(shape)


def mix(cfg: Config, inputs: torch.Tensor, labels: torch.Tensor, classes: int) -> tuple[torch.Tensor, torch.Tensor]:
    """timm's mixup and cutmix, if on. Returns the inputs and a row of smoothed class shares for each."""
    targets = label_kinds.targets(labels, classes, cfg.smoothing)
    if not mixes(cfg):
        return inputs, targets
    if len(inputs) % 2 == 0:
        return mix_pairs(cfg, inputs, targets)
    # timm pairs the two ends of an even batch. The middle image of an odd one is paired with a copy of itself.
    middle = len(inputs) // 2
    mixed = mix_pairs(cfg, *(torch.cat([rows[: middle + 1], rows[middle:]]) for rows in (inputs, targets)))
    inputs, targets = (torch.cat([rows[:middle], rows[middle + 1 :]]) for rows in mixed)
    return inputs, targets


def mix_pairs(cfg: Config, inputs: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    mixer = Mixup(cfg.mixup, cfg.cutmix, cfg.cutmix_minmax, cfg.mixup_prob, cfg.mixup_switch_prob)
    if cfg.mixup_mode == "batch":
        own_share = mixer._mix_batch(inputs)
    else:
        inputs, own_share = mix_each(mixer, inputs, both_ways=cfg.mixup_mode == "pair")
    return inputs, targets * own_share + targets.flip(0) * (1 - own_share)


def mix_each(mixer: Mixup, inputs: torch.Tensor, both_ways: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """The draws and results of timm's elem and pair modes, which would make the host wait for the GPU at each step."""
    shares, is_cut = mixer._params_per_elem(len(inputs) // 2 if both_ways else len(inputs))
    blend, boxes = np.where(is_cut, np.float32(1), shares), {}
    for image in np.flatnonzero(is_cut & (shares != 1)).tolist():
        boxes[image], shares[image] = cutmix_bbox_and_lam(inputs.shape, shares[image], mixer.cutmix_minmax, True)
    if both_ways:
        blend, shares = (np.concatenate([half, half[::-1]]) for half in (blend, shares))
        boxes |= {len(inputs) - 1 - image: box for image, box in boxes.items()}
    on_host = torch.from_numpy(np.stack([blend, shares]))
    on_host = on_host.pin_memory() if inputs.is_cuda else on_host
    own_pixels, own_share = on_host.to(inputs.device, non_blocking=inputs.device.type != "mps")
    partners, own_pixels = inputs.flip(0), own_pixels.view(-1, 1, 1, 1)
    inputs.mul_(own_pixels).add_(partners * (1 - own_pixels))
    for image, (top, bottom, left, right) in boxes.items():
        inputs[image, :, top:bottom, left:right] = partners[image, :, top:bottom, left:right]
    return inputs, own_share[:, None]
