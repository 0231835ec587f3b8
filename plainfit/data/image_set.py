"""`Source`, a numbered list of labelled images, which is how every script holds a set."""

import hashlib
import os
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from plainfit.data import shards
from plainfit.errors import UserError
from plainfit.imaging.images import Encoded
from plainfit.job import ranks
from plainfit.job.process import WORLD_SIZE, in_chunks
from plainfit.names import JOINER, composed, natural
from plainfit.scores import label_kinds
from plainfit.scores.exclusions import Standing
from plainfit.tables.table_paths import file_stamp

PIECE_IMAGES = 256
MAX_CLASSES = 100_000
MAX_LABEL_CELLS = 2**30  # images times classes, with multi_label: a byte each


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
    labels: np.ndarray  # indices into `classes`; with multi_label, a bool matrix of (images, classes)
    classes: list[str]
    stamps: np.ndarray  # (size, modification time) of a file; (size, hash) of an image in `store`
    store: np.ndarray | shards.Shards | None = None  # holds the images when they are not files
    groups: np.ndarray | None = None  # equal for images that belong together
    standing: np.ndarray | None = None  # of each image before a model, as a `Standing`; None if all are new to it
    knows_leaks: bool = True  # otherwise images that stand as new may not be
    has_only_guesses: bool = False  # its labels are a table of predict.py's

    @property
    def multi_label(self) -> bool:
        return self.labels.ndim == 2

    @property
    def group_of(self) -> np.ndarray:
        """Without groups, each image is one of its own."""
        return np.arange(len(self)) if self.groups is None else self.groups

    def __len__(self) -> int:
        return len(self.labels)

    def read(self, row: int) -> Encoded:
        return self.names[row] if self.store is None else self.store[row]

    def label_names(self, row: int) -> tuple[str, ...]:
        numbers = np.flatnonzero(self.labels[row]) if self.multi_label else [self.labels[row]]
        return tuple(self.classes[number] for number in numbers)

    def whole_path(self, row: int) -> str:
        """For lists that work from any folder."""
        return os.path.abspath(self.names[row]) if self.store is None else self.names[row]

    def subset(self, rows: np.ndarray) -> "Source":
        store = self.store
        if store is not None:
            store = store.subset(rows) if isinstance(store, shards.Shards) else store[rows]
        names = Names(self.names[row] for row in rows)
        columns = {key: getattr(self, key) for key in ("labels", "stamps", "groups", "standing")}
        kept = {key: column[rows] for key, column in columns.items() if column is not None}
        return replace(self, names=names, store=store, **kept)

    def pieces(self) -> list[np.ndarray]:
        """Its rows, in runs that can be read at the same time. A shard is one, since it is read from its start."""
        starts: Any = range(PIECE_IMAGES, len(self), PIECE_IMAGES)
        if isinstance(self.store, shards.Shards):
            starts = np.flatnonzero(np.diff(self.store.places[:, 0])) + 1
        return np.split(np.arange(len(self)), starts) if len(self) else []

    def counted(self) -> "Source":
        """Without the images that a score leaves out."""
        return self if self.standing is None else self.subset(np.flatnonzero(self.standing < Standing.LEAK))

    def counts(self) -> np.ndarray:
        return self.labels.sum(0) if self.multi_label else np.bincount(self.labels, minlength=len(self.classes))

    def class_weights(self) -> torch.Tensor:
        """Every class weighs the same in sum, and the mean image weighs 1."""
        return torch.tensor(len(self) / len(self.classes) / np.maximum(self.counts(), 1), dtype=torch.float32)

    def version(self, rows: np.ndarray) -> str:
        """Changes whenever an image of this run of rows is added, removed, renamed or touched."""
        names = self.names.buffer[self.names.ends[rows[0]] : self.names.ends[rows[-1] + 1]]
        return hashlib.sha1(
            os.fsencode(os.path.abspath(self.location)) + names + self.stamps[rows].tobytes()
        ).hexdigest()

    def content_hash(self, row: int) -> int | None:
        if self.store is not None:
            return int(self.stamps[row, 1])
        return file_hash(self.names[row])

    @cached_property
    def content_hashes(self) -> np.ndarray:
        """Of every image's bytes; 0 for a file that cannot be read."""
        hashes = in_chunks(self.content_hash, range(len(self)), threads=8)  # a remote disk answers several at once
        return np.array([found or 0 for found in hashes], np.int64)

    def sort_keys(self, seed: int) -> np.ndarray:
        """A random number for each image, which stays the same when it is moved, or other images come and go."""
        if self.store is not None:  # there, a name may be only a position
            return random_keys(self.stamps[:, 1].tolist(), seed)
        names = (composed(os.path.basename(name)) for name in self.names)
        return random_keys(zip(names, self.stamps[:, 0].tolist(), strict=True), seed)


def file_hash(path: str) -> int | None:
    if os.path.isfile(path):  # reading a pipe would hang
        with suppress(OSError), open(path, "rb") as file:
            return shards.content_stamp(file.read())[1]
    return None  # it is named when it is decoded


def random_keys(keys: Iterable[object], seed: int) -> np.ndarray:
    return np.array([shards.content_stamp(ascii((seed, key)).encode())[1] for key in keys], np.int64)


def checked_classes(classes: list[str]) -> list[str]:
    if len(classes) > MAX_CLASSES:
        raise UserError(f"{len(classes)} classes is over the limit of {MAX_CLASSES}. Is this the right label column?")
    return classes


def label_matrix(images: int, classes: int) -> np.ndarray:
    if images * classes > MAX_LABEL_CELLS:
        raise UserError(
            f"{images} images times {classes} labels is over the limit of {MAX_LABEL_CELLS:,} for multi_label. "
            "Is this the right label column?"
        )
    return np.zeros((images, classes), bool)


def label_array(lists: Sequence[Sequence[str]] | np.ndarray, classes: list[str], multi_label: bool) -> np.ndarray:
    """`Source.labels`, from the names of each image's labels."""
    number = {name: i for i, name in enumerate(classes)}
    numbers = np.array([number[name] for labels in lists for name in labels], np.int64)
    if not multi_label:
        return numbers
    if joined := [name for name in classes if JOINER in name]:
        raise UserError(f"the label '{joined[0]}' holds '{JOINER}', which parts the labels of an image. Rename it.")
    matrix = label_matrix(len(lists), len(classes))
    matrix[np.repeat(np.arange(len(lists)), [len(labels) for labels in lists]), numbers] = True
    return matrix


def from_files(location: str, labelled_paths: Iterable[tuple[str, str]]) -> Source:
    listed = [(path, composed(label)) for path, label in labelled_paths]
    classes = sorted({label for _, label in listed}, key=natural)
    labels = label_array([(label,) for _, label in listed], classes, multi_label=False)
    stamps = np.array([file_stamp(path) for path, _ in listed], np.int64).reshape(-1, 2)
    return Source(location, Names(path for path, _ in listed), labels, classes, stamps)


def fingerprint(source: Source) -> str:
    """The same for a copy of the data in another place: file names, labels, sizes, and the bytes of a sample."""
    digest = hashlib.sha1(source.labels.tobytes() + source.stamps[:, 0].tobytes())
    for name in source.names:
        digest.update(os.fsencode(composed(os.path.basename(name))))
    sample = [source.content_hash(row) for row in range(0, len(source), len(source) // 32 + 1)]
    digest.update(repr(sample).encode())
    return digest.hexdigest()


def refuse_other_images(parts: dict[str, Source]) -> None:
    """The machines of a job must have the same images and classes. Call this on every rank."""
    if WORLD_SIZE > 1:
        facts: dict[str, object] = {f"{name} images": fingerprint(part)[:12] for name, part in parts.items()}
        ranks.refuse_differences(facts | {"classes": next(iter(parts.values())).classes})


def sample_rows(source: Source, most: int, seed: int) -> np.ndarray:
    """Up to `most` rows, with the classes in their own proportions and none left out. Adding images changes few."""
    strata = label_kinds.strata(source.labels)
    order = np.lexsort((source.sort_keys(seed), strata))
    counts = np.bincount(strata)
    place_in_class = np.arange(len(source)) - np.repeat(np.cumsum(counts) - counts, counts)
    return np.sort(order[np.argsort(place_in_class / np.repeat(counts, counts), kind="stable")[:most]])
