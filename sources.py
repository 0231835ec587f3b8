"""A folder, a CSV file, tar shards or a torchvision set, as one numbered list of labelled images.

For a source of your own, add a branch to `open_source` that gives `from_files` its (path, class name) pairs.
"""

import hashlib
import os
import re
import unicodedata
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torchvision import datasets

import cache_entries
import folders
import shards
from config import Config
from errors import UserError, read_text, some, suggestion
from images import Encoded
from runtime import log
from tables import read_labels

LAYOUT = "Expected one folder of images for each class (DIR/cat/1.jpg, DIR/dog/2.jpg), or train/ and val/ with those."
TORCHVISION_SETS = {
    "torch/cifar10": datasets.CIFAR10,
    "torch/cifar100": datasets.CIFAR100,
    "torch/fashion_mnist": datasets.FashionMNIST,
    "torch/kmnist": datasets.KMNIST,
    "torch/mnist": datasets.MNIST,
}
MAX_CLASSES = 100_000


class Names:
    """Many strings in one buffer. A list of them would be copied into every loader worker as it reads them."""

    def __init__(self, names: Iterable[str]) -> None:
        self.buffer, self.ends = bytearray(), array("q", [0])
        for name in names:
            self.buffer += os.fsencode(name)
            self.ends.append(len(self.buffer))

    def __len__(self) -> int:
        return len(self.ends) - 1

    def __getitem__(self, row: int) -> str:
        return os.fsdecode(bytes(self.buffer[self.ends[row] : self.ends[row + 1]]))

    def __iter__(self) -> Iterator[str]:
        return (self[row] for row in range(len(self)))


@dataclass
class Source:
    location: str
    names: Names  # paths, for files
    labels: np.ndarray  # indices into `classes`
    classes: list[str]
    stamps: np.ndarray  # (size, modification time) of a file; (size, hash) of an image in `store`
    store: np.ndarray | shards.Shards | None = None  # holds the images when they are not files

    def __len__(self) -> int:
        return len(self.labels)

    def read(self, row: int) -> Encoded:
        return self.names[row] if self.store is None else self.store[row]

    def subset(self, rows: np.ndarray) -> "Source":
        store = self.store
        if store is not None:
            store = store.subset(rows) if isinstance(store, shards.Shards) else store[rows]
        names = Names(self.names[row] for row in rows)
        return Source(self.location, names, self.labels[rows], self.classes, self.stamps[rows], store)

    def counts(self) -> np.ndarray:
        return np.bincount(self.labels, minlength=len(self.classes))

    def class_weights(self) -> torch.Tensor:
        """Every class weighs the same in sum, and the mean image weighs 1."""
        return torch.tensor(len(self) / len(self.classes) / np.maximum(self.counts(), 1), dtype=torch.float32)

    def version(self) -> str:
        """Changes whenever an image is added, removed, renamed or touched."""
        where = os.fsencode(os.path.abspath(self.location))
        return hashlib.sha1(where + self.names.buffer + self.stamps.tobytes()).hexdigest()

    def content_hash(self, row: int, most_bytes: int = -1) -> int | None:
        if self.store is not None:
            return int(self.stamps[row, 1])
        try:
            with open(self.names[row], "rb") as file:
                return shards.content_stamp(file.read(most_bytes))[1]
        except OSError:
            return None  # it is named when it is decoded


def open_source(location: str, cfg: Config, training: bool = False) -> Source:
    """`training` picks the half of a torchvision set."""
    if location.startswith("torch/") and not os.path.exists(location):
        source = from_torchvision(location, cfg, training)
    elif shards.is_shards(location):
        source = from_shards(location, cfg)
    elif os.path.isdir(location):
        source = from_files(location, class_folder_images(location))
    elif location.lower().endswith((".csv", ".tsv", ".txt")):
        source = from_files(location, read_labels(location, cfg))
        spellings = Counter(name.casefold() for name in source.classes)
        if not cfg.class_map and (alike := [name for name in source.classes if spellings[name.casefold()] > 1]):
            raise UserError(
                f"{location}: the labels {some(alike)} differ only in letter case. "
                "Spell them one way, or list the classes that you mean in a --class-map file."
            )
    else:
        problem = "is not a folder, a CSV file or tar shards" if os.path.exists(location) else "does not exist"
        raise UserError(f"{location} {problem}. {LAYOUT}")
    if not len(source):
        raise UserError(f"{location} holds no labelled images. {LAYOUT}")
    return source


def class_folder_images(root: str) -> Iterator[tuple[str, str]]:
    passed_over: Counter[str] = Counter()
    empty, loose = [], []
    for entry in folders.visible(root):
        if folders.is_folder(entry):
            paths = list(folders.walk(entry.path, passed_over))
            yield from ((path, entry.name) for path in paths)
            empty += [] if paths else [entry.name]
        elif os.path.isfile(entry) and folders.is_image(entry.path):
            loose.append(entry.name)
        else:
            passed_over[folders.kind_of(entry)] += 1
    if passed_over:
        log(f"{root}: {folders.passed_over_note(passed_over)}")
    if loose:
        log(f"{root}: left out {len(loose)} images that are in no class folder: {some(loose)}")
    if empty:
        log(f"{root}: these folders hold no images, so they are not classes: {some(empty)}")


def natural(name: str) -> tuple[list[int | str], str]:
    """A sort key that puts 2 before 10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))], name


def composed(name: str) -> str:
    """macOS stores an accent apart from its letter; others store them as one."""
    return unicodedata.normalize("NFC", name)


def numbered(labels: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    classes = sorted({composed(label) for label in set(labels)}, key=natural)
    if len(classes) > MAX_CLASSES:
        raise UserError(f"{len(classes)} classes is over the limit of {MAX_CLASSES}. Is this the right label column?")
    number = {name: i for i, name in enumerate(classes)}
    return np.array([number[composed(label)] for label in labels], np.int64), classes


def from_files(location: str, labelled_paths: Iterable[tuple[str, str]]) -> Source:
    labels, stamps = [], array("q")

    def paths() -> Iterator[str]:
        for path, label in labelled_paths:
            labels.append(label)
            try:
                status = os.stat(path)
                stamps.extend((status.st_size, status.st_mtime_ns))
            except OSError:
                stamps.extend((0, 0))
            yield path

    names = Names(paths())
    return Source(location, names, *numbered(labels), np.array(stamps, np.int64).reshape(-1, 2))


def from_shards(location: str, cfg: Config) -> Source:
    urls = shards.expand(location)
    on_disk = [
        (os.path.abspath(url), os.path.getsize(url), os.path.getmtime(url)) for url in urls if os.path.exists(url)
    ]
    found = cache_entries.remembered(cfg, ("shards", urls, on_disk), lambda: shards.index(urls))
    stamps, places = (np.array(found[key], np.int64).reshape(-1, 2) for key in ("stamps", "places"))
    store = shards.Shards(urls, places, stamps[:, 0])
    return Source(location, Names(found["names"]), *numbered(found["labels"]), stamps, store)


def from_torchvision(name: str, cfg: Config, training: bool) -> Source:
    key = name.lower().replace("-", "_")
    if key not in TORCHVISION_SETS:
        raise UserError(
            f"unknown set '{name}'. These work: {some(TORCHVISION_SETS)}.{suggestion(key, TORCHVISION_SETS)}"
        )
    try:
        with cache_entries.download_lock(cfg):
            dataset = TORCHVISION_SETS[key](cfg.data_root, train=training, download=cfg.data_download)
    except (RuntimeError, OSError) as error:
        fix = f"The download failed: {error}" if cfg.data_download else "Add --data-download true."
        raise UserError(f"{name} is not in the folder '{cfg.data_root}' (--data-root). {fix}") from None
    images, location = np.asarray(dataset.data), f"{key}/{'train' if training else 'test'}"
    names = Names(f"{location}/{row}" for row in range(len(images)))
    stamps = np.array([shards.content_stamp(image.tobytes()) for image in images], np.int64)
    return Source(location, names, np.asarray(dataset.targets, np.int64), list(dataset.classes), stamps, images)


def read_class_map(file: str) -> list[str]:
    classes = [composed(line.strip()) for line in read_text(file).splitlines() if line.strip()]
    if repeated := [name for name, count in Counter(classes).items() if count > 1]:
        raise UserError(f"{file} lists {some(repeated)} more than once")
    if not classes:
        raise UserError(f"{file} is empty. It needs one class name a line.")
    return classes


def with_classes(source: Source, classes: list[str], drop_others: bool = False) -> Source:
    """Renumber a source to `classes`, by name. Letter case counts only where it tells two classes apart."""
    spellings = Counter(name.casefold() for name in classes)
    number = {name.casefold(): i for i, name in enumerate(classes) if spellings[name.casefold()] == 1}
    number |= {name: i for i, name in enumerate(classes)}
    new_number = np.array([number.get(name, number.get(name.casefold(), -1)) for name in source.classes])
    labels = new_number[source.labels]
    unknown = [source.classes[old] for old in np.unique(source.labels[labels < 0])]
    if unknown and (not drop_others or (labels < 0).all()):
        raise UserError(
            f"{source.location} has classes that the model does not: {some(unknown)}. The model's are {some(classes)}."
            f"{suggestion(unknown[0], classes)} Rename them, or pick classes with --class-map."
        )
    renumbered = Source(source.location, source.names, labels, classes, source.stamps, source.store)
    if unknown:
        log(f"{source.location}: class_map leaves out {(labels < 0).sum()} images of {some(unknown)}")
        return renumbered.subset(np.flatnonzero(labels >= 0))
    return renumbered
