"""Class folders to batches on the device. A batch depends on the seed and the epoch, and never on the workers."""

import hashlib
import math
import os
import random
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from timm.data import create_transform
from timm.utils import natural_key
from torch.utils.data import DataLoader, Dataset, default_collate
from torchvision.transforms.functional import pil_to_tensor

from config import RANK, WORLD_SIZE, Config, fail, log

Sample = tuple[Path, int]  # an image and its class number
Batch = dict[str, Any]  # what ImageDataset gives, stacked; and under `skipped`, why the other images could not be read
Preprocess = dict[str, Any]  # img_size, mean, std, crop_pct, crop_mode and interpolation

EXTENSIONS = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".heic", ".ppm"}
TRAIN_NAMES, VAL_NAMES, TEST_NAMES = ["train", "training"], ["val", "valid", "validation"], ["test", "testing"]
SPLIT_LIKE = re.compile(r"(?:.*[\W_])?(train|val|test)(?:ing|id|idation)?[\W_]*(?:set|data|images?|\d*)")
TURNS: dict[Any, int] = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}  # EXIF's orientation to Image.Transpose
HELD_OUT_SHARE = 0.2
EVALUATION_BATCH = 32


def seed_all(*keys: int, device: torch.device | None = None) -> None:
    """Make the generators that timm and torch draw from a function of `keys`. A resume then needs none saved."""
    seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def find_images(folder: Path, follows_links: bool = True) -> list[Path]:
    images, seen = [], {folder.resolve(), *folder.resolve().parents}  # a link to a folder above would be a loop
    for parent, inner, names in os.walk(folder, followlinks=follows_links):
        inner[:] = [name for name in sorted(inner) if name[0] != "." and Path(parent, name).resolve() not in seen]
        seen.update(Path(parent, name).resolve() for name in inner)
        images += [Path(parent, name) for name in names if name[0] != "." and Path(name).suffix.lower() in EXTENSIONS]
    return sorted(images)


def find_part(data: Path, names: list[str]) -> Path | None:
    """The first of the named folders that has class folders. A competition's test/ has none."""
    parts = {path.name.lower(): path for path in data.glob("*") if any(map(Path.is_dir, path.glob("*")))}
    return next((parts[name] for name in names if name in parts), None)


def images_by_class(folder: Path, follows_links: bool = True) -> dict[str, list[Path]]:
    # macOS stores an accent apart from its letter; others store them as one.
    names = {path: unicodedata.normalize("NFC", path.name) for path in sorted(folder.glob("[!.]*"))}
    found = {name: find_images(path, follows_links) for path, name in names.items()}
    if not any(found.values()):
        fail(f"{folder} is missing, or lacks a folder of images for each class, as in {folder / 'cat' / '1.jpg'}")
    return {name: paths for name, paths in found.items() if paths}


def labelled(images: dict[str, list[Path]], classes: list[str]) -> list[Sample]:
    if unknown := sorted(images.keys() - set(classes)):
        fail(f"the classes {unknown} are not among the model's, which are {classes}")
    return [(path, classes.index(name)) for name, paths in images.items() for path in paths]


def content_hash(path: Path) -> int:
    return int.from_bytes(hashlib.sha1(path.read_bytes()).digest()[:7], "big") if os.access(path, os.R_OK) else 0


def hold_out(images: dict[str, list[Path]], seed: int, joins_copies: bool) -> tuple[dict, dict]:
    """(training, validation), with a fifth of each class in the second. Identical files stay on one side."""
    train, val, generator, is_held_out = {}, {}, random.Random(seed), dict[int | Path, bool]()
    for name, paths in images.items():
        generator.shuffle(paths)
        content = {path: (joins_copies and content_hash(path)) or path for path in paths}
        new = [key for key in dict.fromkeys(content.values()) if key not in is_held_out]
        is_held_out |= {key: place < round(HELD_OUT_SHARE * len(new)) for place, key in enumerate(new)}
        train[name], val[name] = ([path for path in paths if is_held_out[content[path]] == side] for side in (0, 1))
    return train, val


def split(cfg: Config) -> tuple[list[Sample], list[Sample], list[str]]:
    """(training, validation, classes). Without a validation folder, a fifth of each class is held out."""
    data, val_split, train_folder = cfg.data, cfg.val_split, find_part(cfg.data, TRAIN_NAMES)
    train = images_by_class(train_folder or data, cfg.follows_links)
    kinds = {found[1] for name in train if (found := SPLIT_LIKE.fullmatch(name.lower()))}
    if len(kinds) > 1 or (not train_folder and find_part(data, VAL_NAMES + TEST_NAMES)):
        fail(
            f"the folders {list(train)} look like splits. Name them train/, val/ and test/, with class folders in each."
        )
    val_folder = data / val_split if val_split else find_part(data, VAL_NAMES)
    if val_split and not train_folder:
        fail(f"val_split needs the training images in {data / 'train'}")
    if train_folder and val_folder:
        val = images_by_class(val_folder, cfg.follows_links)
    else:
        train, val = hold_out(train, cfg.seed, cfg.joins_copies)
    classes = sorted(train, key=natural_key)
    if len(classes) < 2 or not any(val.values()):
        fail(f"{data} needs at least two classes, and enough images to validate on some")
    return labelled(train, classes), labelled(val, classes), classes


def read_image(path: Path, preprocess: Preprocess) -> Image.Image:
    """Upright, and with transparent parts on white."""
    side = 2 * math.floor(max(preprocess["img_size"]) / preprocess["crop_pct"])
    with Image.open(path) as file:
        file.draft(None, (side, side))  # a large JPEG decodes several times as fast at a reduced size
        image, turn = file.copy(), TURNS.get(file.getexif().get(274))
    image = image if turn is None else image.transpose(Image.Transpose(turn))
    if image.mode.startswith(("I", "F")):
        raise ValueError("it has over 8 bits a channel, which Pillow would clip to white")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("L" if len(preprocess["mean"]) == 1 else "RGB")


def evaluation_transform(preprocess: Preprocess) -> Callable:
    """Resize and take the centre. The pixels stay uint8 until they are on the device."""
    resizing = {key: preprocess[key] for key in ("crop_pct", "interpolation", "mean")}
    crop_mode = preprocess["crop_mode"].replace("pad", "border")  # timm's name for it
    return create_transform(tuple(preprocess["img_size"]), crop_mode=crop_mode, normalize=False, **resizing)


@dataclass
class ImageDataset(Dataset):
    samples: list[Sample]
    preprocess: Preprocess
    transform: Callable
    seed: tuple[int, ...] = ()

    def __getitem__(self, row: int) -> dict[str, Any]:
        path, label = self.samples[row]
        try:
            image = read_image(path, self.preprocess)
        except Exception as error:  # damaged files make Pillow's decoders raise nearly anything
            log(f"Skipped {path}: {error}", every_rank=True)
            return {"path": str(path), "error": str(error)}
        seed_all(*self.seed, row)
        pixels = self.transform(image)
        pixels = pil_to_tensor(pixels) if isinstance(pixels, Image.Image) else pixels
        return {"path": str(path), "image": pixels, "label": label}


def collate(items: list[dict[str, Any]]) -> Batch:
    readable = [item for item in items if "error" not in item]
    skipped = {item["path"]: item["error"] for item in items if "error" in item}
    return (default_collate(readable) if readable else {}) | {"skipped": skipped}


def load(dataset: ImageDataset, batches: Sequence, device: torch.device, workers: int) -> Iterator[Batch]:
    """For each list of rows in `batches`, a normalised batch on the device."""
    mean, std = (255 * torch.tensor(dataset.preprocess[key], device=device).view(-1, 1, 1) for key in ("mean", "std"))
    is_cuda = device.type == "cuda"
    loader = DataLoader(dataset, batch_sampler=batches, collate_fn=collate, num_workers=workers, pin_memory=is_cuda)
    for batch in loader:
        batch |= {key: value.to(device, non_blocking=is_cuda) for key, value in batch.items() if torch.is_tensor(value)}
        if "image" in batch:
            if batch["image"].dtype != torch.uint8 or batch["image"].shape[1] != len(mean):
                fail(
                    "a transform must give a PIL image or uint8 (channels, height, width). Drop ToTensor and Normalize."
                )
            batch["image"] = batch["image"].float().sub_(mean).div_(std)
        yield batch


def in_order(samples: list[Sample], preprocess: Preprocess, device: torch.device, workers: int) -> Iterator[Batch]:
    """This rank's share, for evaluation. Nothing is padded, so each image counts once, and a share may be empty."""
    rows = range(RANK, len(samples), WORLD_SIZE)
    batches = [rows[first : first + EVALUATION_BATCH] for first in range(0, len(rows), EVALUATION_BATCH)]
    return load(ImageDataset(samples, preprocess, evaluation_transform(preprocess)), batches, device, workers)
